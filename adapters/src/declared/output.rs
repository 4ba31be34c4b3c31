//! An exec's output and exit code, in a reply that is one JSON object, JSON lines or server-sent events.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use sandgate_policies::Channel;
use serde_json::Value;

use super::definition::{Action, Route};
use super::place::{Place, Side};
use crate::drivers::exec::Execution;
use crate::drivers::screen::{self, Field};
use crate::wire::json::Object;
use crate::wire::{Response, lines};
use crate::{Link, Refusal};

pub struct Output {
    route: Arc<Route>,
    exec: Execution,
    /// Whether the server-sent event that is being read holds output.
    is_in_output_event: bool,
}

impl Output {
    /// `None` if the route says nothing of its output or its end.
    pub fn of(route: &Arc<Route>, link: &dyn Link) -> Option<Self> {
        let is_described = ["exit_code", "stdout", "stderr"].iter().any(|name| route.fields.contains_key(*name));
        is_described.then(|| Self { route: route.clone(), exec: Execution::of(link), is_in_output_event: false })
    }

    pub fn read_whole(&self, reply: &mut Object) {
        self.read(reply);
        self.add_notices(reply);
    }

    pub fn follow(mut self, reply: Response) -> Response {
        lines::map(reply, move |line| std::future::ready(Ok(self.read_line(line))))
    }

    fn read_line(&mut self, line: Bytes) -> Bytes {
        if let Some(name) = line.strip_prefix(b"event:") {
            let is_output = self.streams(Side::Event).any(|place| place.name.as_bytes() == name.trim_ascii());
            self.is_in_output_event = is_output;
            return match self.notices_event() {
                Some(event) => [event.as_bytes(), &line].concat().into(),
                None => line,
            };
        }
        let (prefix, data) = line.strip_prefix(b"data:").map_or(("", &line[..]), |data| ("data: ", data));
        if line.trim_ascii().is_empty() {
            self.is_in_output_event = false;
        } else if self.is_in_output_event && !prefix.is_empty() {
            self.exec.output(|| BASE64_STANDARD.decode(data.trim_ascii()).unwrap_or_default());
        } else if let Ok(mut event) = serde_json::from_slice(data)
            && self.read(&event)
            && self.add_notices(&mut event)
        {
            return format!("{prefix}{}\n", Value::Object(event)).into();
        }
        line
    }

    /// Returns whether the exec has exited.
    fn read(&self, event: &Object) -> bool {
        for text in self.streams(Side::Reply).filter_map(|place| place.find(event)?.as_str()) {
            self.exec.output(|| text);
        }
        let code = self.route.fields.get("exit_code").and_then(|place| place.find(event)?.as_i64());
        code.inspect(|code| self.exec.exited(*code)).is_some()
    }

    /// Returns whether there were any.
    fn add_notices(&self, event: &mut Object) -> bool {
        let Some(place) = self.streams(Side::Reply).last() else { return false };
        let Some(notices) = self.exec.notices() else { return false };
        let text = format!("{}{notices}", place.find(event).and_then(Value::as_str).unwrap_or_default());
        place.put(event, text.into());
        true
    }

    fn notices_event(&self) -> Option<String> {
        let name = &self.streams(Side::Event).last()?.name;
        Some(format!("event: {name}\ndata: {}\n\n", BASE64_STANDARD.encode(self.exec.notices()?)))
    }

    /// The places of stdout and then of stderr, as far as they are on this side.
    fn streams(&self, side: Side) -> impl Iterator<Item = &Place> {
        ["stdout", "stderr"]
            .into_iter()
            .filter_map(|name| self.route.fields.get(name))
            .filter(move |place| place.side == side)
    }
}

/// Any route but a file's may show output: a process's log is often only a look at it. The gateway screens files itself.
pub async fn screened(route: Arc<Route>, link: &dyn Link, reply: Response) -> Result<Response, Refusal> {
    if route.action == Action::ReadFile {
        return Ok(reply);
    }
    if !lines::is_stream(&reply) {
        return screen::reply(link, Channel::Output, reply).await;
    }
    Ok(screen::events(link, reply, move |name, event| {
        ["stdout", "stderr"].into_iter().find_map(|stream| match route.fields.get(stream)? {
            Place { side: Side::Event, name: own } => {
                (own == name).then(|| Field { is_base64: true, ..Field::text(stream, "") })
            }
            place => place
                .find(event.as_object()?)
                .map(|_| Field::text(stream, &format!("/{}", place.name.replace('.', "/")))),
        })
    }))
}
