//! The Connect protocol as envd speaks it, in JSON only: what cannot be read cannot be decided.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http::Method;
use http::request::Parts;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::port::Port;
use crate::wire::frames::{Frame, Frames};
use crate::wire::{Body, Response, full, header, json, read, relay, streamed, typed};
use crate::{Heartbeat, Kind as Cause, Link, Refusal};

pub const STREAM: &str = "application/connect+json";
/// The flag of the frame that closes a stream.
pub const END: u8 = 2;
pub const FRAME_LIMIT: usize = 16 << 20;

#[derive(PartialEq)]
pub enum Kind {
    Unary,
    Stream,
}

pub fn kind(head: &Parts) -> Option<Kind> {
    let streaming =
        head.headers.get("content-type").is_some_and(|value| value.as_bytes().starts_with(b"application/connect+"));
    let rpc =
        ["/process.Process/", "/filesystem.Filesystem/"].iter().any(|service| head.uri.path().starts_with(service));
    rpc.then_some(if streaming { Kind::Stream } else { Kind::Unary })
}

pub fn expect(head: &Parts, content_type: &str) -> Result<(), Refusal> {
    let given = header(&head.headers, "content-type")?.and_then(|value| value.split(';').next()).map(str::trim);
    if head.method == Method::POST && given == Some(content_type) {
        return Ok(());
    }
    Err(Refusal::invalid(format!("{:.100} takes only a POST of {content_type}", head.uri.path())))
}

pub async fn unary_message<T: DeserializeOwned>(head: &Parts, body: Body) -> Result<T, Refusal> {
    expect(head, "application/json")?;
    json::parse(&read(&head.headers, body).await?)
}

/// The one message of a call whose reply is a stream.
pub async fn stream_message<T: DeserializeOwned>(head: &Parts, body: Body) -> Result<T, Refusal> {
    expect(head, STREAM)?;
    json::parse(&Frame::only(read(&head.headers, body).await?)?.message())
}

pub fn frame(flags: u8, message: &impl serde::Serialize) -> Bytes {
    Frame::new(flags, &serde_json::to_vec(message).unwrap_or_default()).into_bytes()
}

pub async fn unary(link: &dyn Link, port: &Port, head: &Parts, message: Body) -> Result<Response, Refusal> {
    Ok(relay(link.send(port.request(link, head, head.uri.path(), message)?).await?, &[]))
}

/// Looks at each frame of a stream before the agent gets it.
pub trait Observer: Send + 'static {
    /// Returns any frame to put ahead of this one.
    fn observe(&mut self, frame: &Frame) -> impl Future<Output = Result<Option<Bytes>, Refusal>> + Send;
}

impl Observer for () {
    async fn observe(&mut self, _: &Frame) -> Result<Option<Bytes>, Refusal> {
        Ok(None)
    }
}

/// Relays a reply stream. However it breaks, the agent's stream ends with a frame that says why.
pub async fn stream(
    link: Arc<dyn Link>,
    port: &Port,
    head: &Parts,
    message: Bytes,
    observer: impl Observer,
) -> Result<Response, Refusal> {
    let mut request = port.request(&*link, head, head.uri.path(), full(message))?;
    // envd pings a quiet stream as often as it is asked to, which tells a quiet command from a dead sandbox.
    let interval = (link.account().silence / 2).as_secs().max(1);
    request.headers_mut().insert("keepalive-ping-interval", interval.into());
    request.extensions_mut().insert(Heartbeat(std::time::Duration::from_secs(4 * interval)));
    let reply = relay(link.send(request).await?, &[]);
    if !reply.status().is_success() {
        return Ok(reply);
    }
    let (mut head, body) = reply.into_parts();
    head.headers.remove("content-length");
    let frames = stream::unfold(Some((link, Frames::new(body, FRAME_LIMIT), observer)), async |state| {
        let (link, mut frames, mut observer) = state?;
        let next = async {
            let frame = frames.next().await?.ok_or_else(|| Refusal::failed("the provider ended the stream early"))?;
            let last = frame.flags() & END != 0;
            if last {
                closed(&*link, &frame);
                // Reading to the end returns the connection to the pool.
                let _ = frames.next().await;
            }
            Ok(match observer.observe(&frame).await? {
                Some(ahead) => ([ahead, frame.into_bytes()].concat().into(), last),
                None => (frame.into_bytes(), last),
            })
        };
        let (bytes, last) = next.await.unwrap_or_else(|refusal| {
            link.failed(&refusal);
            (last_frame(&refusal), true)
        });
        Some((Ok(bytes), (!last).then_some((link, frames, observer))))
    });
    Ok(Response::from_parts(head, streamed(frames)))
}

pub fn last_frame(refusal: &Refusal) -> Bytes {
    frame(END, &json!({"error": error(refusal)}))
}

fn closed(link: &dyn Link, frame: &Frame) {
    let message = serde_json::from_slice::<Value>(&frame.message()).unwrap_or_default();
    if let Some(code) = message.pointer("/error/code").and_then(Value::as_str) {
        link.failed(&Refusal::failed(format!("the provider ended the stream with {code:.50}")));
    }
}

pub fn refuse_unary(refusal: &Refusal) -> Response {
    json::response(refusal.status(), &error(refusal))
}

pub fn refuse_stream(refusal: &Refusal) -> Response {
    typed(STREAM, frame(END, &json!({"error": error(refusal)})))
}

fn error(refusal: &Refusal) -> Value {
    let code = match refusal.kind {
        Cause::Invalid | Cause::TooLarge => "invalid_argument",
        Cause::Unauthenticated => "unauthenticated",
        Cause::Forbidden => "permission_denied",
        Cause::NotFound => "not_found",
        Cause::Limited => "resource_exhausted",
        Cause::Unavailable => "unavailable",
        Cause::Failed | Cause::Broken => "internal",
    };
    json!({"code": code, "message": refusal.for_agent()})
}
