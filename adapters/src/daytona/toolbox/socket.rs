//! The toolbox's WebSockets.

use std::sync::Arc;

use serde_json::Value;
use tokio::sync::watch;

use crate::daytona::api::{DaytonaRequest, text_in};
use crate::drivers::exec::Execution;
use crate::wire::socket::{Handshake, Message, PROTOCOL, Script, Verdict, Watcher};
use crate::wire::{Response, secret_header};
use crate::{Input, Link, Refusal};

/// A terminal's socket. A refused input is answered on the screen, and the terminal lives on.
#[derive(Clone)]
pub struct Terminal {
    process: String,
    /// Input waits for a new terminal to be there. Were its id taken, that terminal's state must stay as it is.
    is_open: watch::Sender<bool>,
}

impl Terminal {
    pub fn running(process: String) -> Self {
        Self { process, is_open: watch::Sender::new(true) }
    }

    pub fn starting(process: String) -> Self {
        Self { process, is_open: watch::Sender::new(false) }
    }

    pub async fn relay(
        self,
        link: Arc<dyn Link>,
        request: DaytonaRequest,
        protocols: Vec<String>,
    ) -> Result<Response, Refusal> {
        let mut upstream = request.without_body(&*link)?;
        if !protocols.is_empty() {
            secret_header(upstream.headers_mut(), PROTOCOL, &protocols.join(", "))?;
        }
        Handshake::of(&request.head)?.relay(link, upstream, self.clone(), self).await
    }
}

pub async fn relay(link: Arc<dyn Link>, request: DaytonaRequest, script: impl Script) -> Result<Response, Refusal> {
    let upstream = request.without_body(&*link)?;
    Handshake::of(&request.head)?.relay(link, upstream, script, ()).await
}

impl Script for Terminal {
    async fn decide(&mut self, link: &dyn Link, message: &Message) -> Verdict {
        drop(self.is_open.subscribe().wait_for(|is_open| *is_open).await);
        let input = Input { process: self.process.clone(), data: message.clone().into_data(), eof: false };
        match link.admit(input.into()).await {
            Ok(part) => Verdict::Pass(part),
            Err(refusal) => Verdict::Answer(Message::binary(format!("\r\n{}\r\n", refusal.for_agent()))),
        }
    }
}

/// Follows a terminal's life in the control messages of v0, and gives the egress proxy's refusals for its screen.
impl Watcher for Terminal {
    async fn see(&mut self, link: &Arc<dyn Link>, message: &Message) -> Result<Option<Message>, Refusal> {
        let control: Value = if let Message::Text(text) = message {
            serde_json::from_str(text).unwrap_or_default()
        } else {
            Value::Null
        };
        if text_in(&control, "status") == Some("connected") && !*self.is_open.borrow() {
            Execution::of(&**link).detached(&self.process, true).await?;
            self.is_open.send_replace(true);
        }
        let Some(exec) = Execution::pending(&**link, &self.process) else { return Ok(None) };
        if message.is_binary() {
            exec.output(|| message.clone().into_data());
        }
        let notices = match control.get("exitCode").and_then(Value::as_i64) {
            Some(code) => exec.finish(code),
            None => exec.notices(),
        };
        Ok(notices.map(|notices| Message::binary(notices.replace('\n', "\r\n"))))
    }
}
