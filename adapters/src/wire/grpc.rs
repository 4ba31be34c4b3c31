//! gRPC replies and statuses.

use futures_util::stream;
use http::{HeaderMap, HeaderValue};
use http_body_util::{BodyExt, StreamBody};

use super::frames::{Frame, Frames};
use super::proto::Message;
use super::{Body, BoxError, Response, copy_headers, empty, encode, full};
use crate::{Kind, Refusal};

pub const CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/grpc");
const STATUS: [&str; 3] = ["grpc-status", "grpc-message", "grpc-status-details-bin"];
const MESSAGE_LIMIT: usize = 64 << 20;

/// A reply of one message, read whole.
pub struct Answer {
    /// `None` if the call failed.
    pub message: Option<Message>,
    status: HeaderMap,
}

/// Watches a streamed reply go by.
pub trait Observer: Send + 'static {
    fn message(&mut self, _: &Frame) {}

    /// A message to add before a successful end.
    fn last(&mut self) -> impl Future<Output = Result<Option<Message>, Refusal>> + Send {
        async { Ok(None) }
    }
}

impl Observer for () {}

pub fn body(message: &Message) -> Body {
    full(Frame::new(0, &message.encode()).into_bytes())
}

/// The SDKs try again after `UNAVAILABLE`.
pub fn refuse(refusal: &Refusal) -> Response {
    ended(refusal_status(refusal))
}

pub fn reply(message: Message) -> Response {
    Answer { message: Some(message), status: status(0, "") }.into_response()
}

/// Ends a stream that has begun.
pub fn last_frame(refusal: &Refusal) -> http_body::Frame<bytes::Bytes> {
    http_body::Frame::trailers(refusal_status(refusal))
}

pub fn no_messages() -> Response {
    ended(status(0, ""))
}

impl Answer {
    pub async fn read(reply: Response) -> Result<Self, Refusal> {
        let (status, mut frames) = open(reply)?;
        if let Some(status) = status {
            return Ok(Self { message: None, status });
        }
        let mut message = None;
        while let Some(frame) = frames.next().await? {
            message = Some(
                Message::parse(frame.message())
                    .map_err(|cause| Refusal::failed(format!("from the provider, {cause}")))?,
            );
        }
        let status = final_status(&frames)?;
        Ok(Self { message: message.filter(|_| code(&status) == Some("0")), status })
    }

    pub fn is_not_found(&self) -> bool {
        code(&self.status) == Some("5")
    }

    /// For a call of the gateway's own, with the provider's error as a refusal.
    pub fn succeeded(self) -> Result<Message, Refusal> {
        self.message.ok_or_else(|| failure(&self.status))
    }

    /// For a call about something that may be gone already.
    pub fn done_or_gone(self) -> Result<(), Refusal> {
        if self.is_not_found() { Ok(()) } else { self.succeeded().map(drop) }
    }

    pub fn into_response(self) -> Response {
        let Some(message) = self.message else { return ended(self.status) };
        respond(body(&message).with_trailers(std::future::ready(Some(Ok(self.status)))).boxed_unsync())
    }
}

/// Passes a reply's messages on as they come. If it breaks off, the status says why.
pub fn stream(reply: Response, observer: impl Observer) -> Result<Response, Refusal> {
    let (status, frames) = open(reply)?;
    if let Some(status) = status {
        return Ok(ended(status));
    }
    let parts = stream::unfold(Some((frames, observer)), async |state| {
        let (mut frames, mut observer) = state?;
        let part = match next(&mut frames, &mut observer).await {
            Ok(Some(frame)) => return Some((http_body::Frame::data(frame.into_bytes()), Some((frames, observer)))),
            Ok(None) => final_status(&frames),
            Err(refusal) => Err(refusal),
        };
        Some((http_body::Frame::trailers(part.unwrap_or_else(|refusal| refusal_status(&refusal))), None))
    });
    Ok(respond(StreamBody::new(futures_util::StreamExt::map(parts, Ok::<_, BoxError>)).boxed_unsync()))
}

async fn next(frames: &mut Frames, observer: &mut impl Observer) -> Result<Option<Frame>, Refusal> {
    if frames.trailers.is_some() {
        return Ok(None);
    }
    match frames.next().await? {
        Some(frame) => {
            observer.message(&frame);
            Ok(Some(frame))
        }
        None if frames.trailers.as_ref().and_then(code) == Some("0") => {
            Ok(observer.last().await?.map(|message| Frame::new(0, &message.encode())))
        }
        None => Ok(None),
    }
}

/// All of a streamed reply's messages, for a call of the gateway's own.
pub async fn collect(reply: Response) -> Result<Vec<Message>, Refusal> {
    let ((status, mut frames), mut messages) = (open(reply)?, Vec::new());
    while let Some(frame) = frames.next().await? {
        messages.push(Message::parse(frame.message())?);
    }
    let status = status.map_or_else(|| final_status(&frames), Ok)?;
    if code(&status) == Some("0") { Ok(messages) } else { Err(failure(&status)) }
}

/// The status too, if the reply is nothing else.
fn open(reply: Response) -> Result<(Option<HeaderMap>, Frames), Refusal> {
    if !reply.status().is_success() {
        // gRPC's own mapping makes these `UNAVAILABLE`.
        let kind = if [429, 502, 503, 504].contains(&reply.status().as_u16()) { Kind::Broken } else { Kind::Failed };
        return Err(Refusal::new(kind, format!("the provider answered {}", reply.status())));
    }
    Ok((only_status(reply.headers()), Frames::new(reply.into_body(), MESSAGE_LIMIT)))
}

fn final_status(frames: &Frames) -> Result<HeaderMap, Refusal> {
    frames
        .trailers
        .as_ref()
        .and_then(only_status)
        .ok_or_else(|| Refusal::broken("the provider's reply ended with no status"))
}

/// Other metadata could hold a token.
fn only_status(headers: &HeaderMap) -> Option<HeaderMap> {
    let mut status = HeaderMap::new();
    copy_headers(headers, &mut status, &STATUS);
    code(&status).is_some().then_some(status)
}

fn code(status: &HeaderMap) -> Option<&str> {
    status.get("grpc-status")?.to_str().ok()
}

fn failure(status: &HeaderMap) -> Refusal {
    let message = status.get("grpc-message").map_or(&[][..], HeaderValue::as_bytes);
    let message = percent_encoding::percent_decode(message).decode_utf8_lossy();
    Refusal::failed(format!("the provider answered with status {}: {message:.500}", code(status).unwrap_or_default()))
}

fn refusal_status(refusal: &Refusal) -> HeaderMap {
    let code = match refusal.kind {
        Kind::Invalid | Kind::TooLarge => 3,
        Kind::NotFound => 5,
        Kind::Forbidden => 7,
        Kind::Limited => 8,
        Kind::Failed => 10,
        Kind::Unavailable | Kind::Broken => 14,
        Kind::Unauthenticated => 16,
    };
    status(code, &refusal.for_agent())
}

fn status(code: u16, message: &str) -> HeaderMap {
    let mut status = HeaderMap::new();
    status.insert("grpc-status", code.into());
    status.extend(
        HeaderValue::try_from(encode(message).to_string())
            .map(|text| (http::HeaderName::from_static("grpc-message"), text)),
    );
    status
}

fn ended(status: HeaderMap) -> Response {
    let mut response = respond(empty());
    response.headers_mut().extend(status);
    response
}

fn respond(body: Body) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert("content-type", CONTENT_TYPE);
    response
}
