//! Plays calls and the provider's replies, written as text, through whichever adapters claim them.
//!
//! A line of `===` parts calls. A call is a request line, headers, a blank line and a body, with a line of `---` before
//! each reply. A reply's status is 200, unless its first line is like `status 404`. In a framed body each line is a
//! message, and gRPC's are JSON with field numbers for keys.

#[path = "stage.rs"]
pub mod stage;
#[path = "text.rs"]
mod text;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use prost::encoding::{bytes as proto_bytes, uint64};
use sandgate_adapters::wire::frames::Frame;
use sandgate_adapters::wire::{Request, Response, full};
use sandgate_adapters::{Account, Adapter, Refusal, Site};
use serde_json::Value;
use stage::{Stage, State};

pub struct Conversation {
    pub adapters: Vec<Arc<dyn Adapter>>,
    pub state: Arc<Mutex<State>>,
}

/// The transcript of all that the adapters did, in which a call that failed has a line that starts with `refused`.
pub async fn play(text: &[u8]) -> Vec<String> {
    let conversation = Conversation::default();
    for call in calls(text) {
        let _ = conversation.play(call, http::Extensions::new()).await;
    }
    conversation.take_transcript()
}

pub fn calls(text: &[u8]) -> Vec<&[u8]> {
    split(text, b"\n===\n")
}

impl Default for Conversation {
    fn default() -> Self {
        Self { adapters: sandgate_adapters::built_in(), state: Arc::default() }
    }
}

impl Conversation {
    /// Plays one call, whose request has these extensions.
    pub async fn play(&self, call: &[u8], extensions: http::Extensions) -> Result<(), Refusal> {
        let title = String::from_utf8_lossy(call).lines().next().unwrap_or_default().to_owned();
        self.state.lock().transcript.push(format!("## {title}"));
        let answer = async {
            let mut request = self.read(call)?;
            *request.extensions_mut() = extensions;
            let (head, body) = self.answer(request).await?.into_parts();
            let body = body.collect().await.map_err(Refusal::failed)?.to_bytes();
            Ok::<_, Refusal>(format!("{} {}", head.status.as_u16(), text::body(&head.headers, &body)))
        };
        let answer = answer.await;
        self.state.lock().transcript.push(match &answer {
            Ok(answer) => format!("answered {answer}"),
            Err(refusal) => format!("refused as {:?}: {refusal}", refusal.kind),
        });
        answer.map(drop)
    }

    pub fn take_transcript(&self) -> Vec<String> {
        let lines = std::mem::take(&mut self.state.lock().transcript);
        lines.iter().map(|line| text::without_random_names(line.trim_end())).collect()
    }

    /// Gives the call's request, and has the provider ready with its replies.
    fn read(&self, call: &[u8]) -> Result<Request, Refusal> {
        let parts = split(call, b"\n---\n");
        let (request, replies) = parts.split_first().ok_or_else(|| Refusal::invalid("no request"))?;
        let head = split(request, b"\n\n").first().copied().unwrap_or_default();
        let body = request.get(head.len() + 2..).unwrap_or_default();
        let head = read_head(&String::from_utf8_lossy(head)).map_err(Refusal::invalid)?;
        let content_type = head.headers.get("content-type").map(|value| value.as_bytes().to_vec()).unwrap_or_default();
        let replies = replies.iter().map(|reply| with_status(reply));
        self.state.lock().replies = replies.map(|(status, body)| (status, on_the_wire(body, &content_type))).collect();
        Ok(Request::from_parts(head, full(on_the_wire(body, &content_type))))
    }

    pub async fn answer(&self, request: Request) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let site = Site { url: "https://gateway.test".into(), sandbox_domain: "sandbox.test".into() };
        let found = self.adapters.iter().find_map(|adapter| Some((adapter, adapter.recognise(&head, &site)?)));
        let (adapter, recognised) = found.ok_or_else(|| Refusal::invalid("no adapter"))?;
        let url: url::Url = "https://api.provider.test".parse().map_err(Refusal::invalid)?;
        let account = Arc::new(Account {
            name: adapter.describe().kind.into(),
            sandbox_url: Some(url.clone()),
            api_url: url,
            accept_gaps: adapter.describe().gaps.iter().map(ToString::to_string).collect(),
            accept_fields: Default::default(),
            options: ["team_id", "project_id", "runtime"].map(|name| (name.into(), "any".into())).into(),
            silence: Duration::from_secs(30),
        });
        let mut stage = Stage { site, account, state: self.state.clone(), notices: Arc::default() };
        let answer = async {
            let call = adapter.decode(Request::from_parts(head, body), &mut stage).await?;
            stage.decide(&call.intent);
            (call.forward)(Arc::new(stage)).await
        };
        answer.await.inspect_err(|refusal| drop((recognised.render)(refusal)))
    }
}

fn with_status(reply: &[u8]) -> (StatusCode, &[u8]) {
    let status = reply.strip_prefix(b"status ").and_then(|rest| StatusCode::from_bytes(rest.get(..3)?).ok());
    match status {
        Some(status) => (status, reply.get("status 404\n".len()..).unwrap_or_default()),
        None => (StatusCode::OK, reply),
    }
}

fn read_head(text: &str) -> Result<http::request::Parts, http::Error> {
    let mut lines = text.lines();
    let (method, uri) = lines.next().and_then(|line| line.split_once(' ')).unwrap_or_default();
    let request = http::Request::builder().method(method).uri(uri);
    let headers = lines.filter_map(|line| line.split_once(": "));
    Ok(headers.fold(request, |request, (name, value)| request.header(name, value)).body(())?.into_parts().0)
}

fn on_the_wire(body: &[u8], content_type: &[u8]) -> Bytes {
    let lines = split(body, b"\n").into_iter();
    let frame = |line: &[u8]| match serde_json::from_slice::<Value>(line) {
        Ok(message) if content_type == b"application/grpc" => Frame::new(0, &protobuf(&message)).into_bytes(),
        Ok(message) => Frame::new(if message == serde_json::json!({}) { 2 } else { 0 }, line).into_bytes(),
        Err(_) => Bytes::copy_from_slice(line),
    };
    match content_type {
        b"application/grpc" | b"application/connect+json" => lines.flat_map(frame).collect(),
        _ if content_type.starts_with(b"multipart/") => lines.collect::<Vec<_>>().join(&b"\r\n"[..]).into(),
        _ => Bytes::copy_from_slice(body),
    }
}

fn protobuf(message: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (key, value) in message.as_object().into_iter().flatten() {
        let tag = key.parse::<u16>().unwrap_or(1).max(1).into();
        for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            match value {
                Value::String(text) => proto_bytes::encode(tag, &text.clone().into_bytes(), &mut bytes),
                Value::Object(_) => proto_bytes::encode(tag, &protobuf(value), &mut bytes),
                _ => uint64::encode(tag, &value.as_u64().unwrap_or(u64::MAX), &mut bytes),
            }
        }
    }
    bytes
}

fn split<'a>(mut text: &'a [u8], separator: &[u8]) -> Vec<&'a [u8]> {
    let mut parts = Vec::new();
    while let Some(at) = text.windows(separator.len()).position(|window| window == separator) {
        let (part, rest) = text.split_at(at);
        parts.push(part);
        text = rest.split_at(separator.len()).1;
    }
    parts.push(text);
    parts
}
