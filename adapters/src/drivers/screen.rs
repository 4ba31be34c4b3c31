//! Screening of what a sandbox gives back. The gateway scans and decides, and this knows how output is framed.
//!
//! An adapter says of each message which [`Piece`] it is. The end of a piece may be held back, and then comes in a message
//! of its own, made like the last one of its stream. With no rule on `disclose` there is no screen, and nothing is parsed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use sandgate_policies::Channel;
use serde_json::Value;

use crate::wire::frames::{Frame, Frames};
use crate::wire::{Body, BoxError, Response, chunks, full, streamed};
use crate::{Call, Link, Refusal, Screen};

/// This much of a body is screened before any of it is sent, so that most refusals can be an answer of their own.
const READ_AHEAD: usize = 1 << 20;
const MESSAGE_LIMIT: usize = 64 << 20;

/// Makes a message like the one that some bytes came in.
pub type Wrap<T> = Box<dyn Fn(Vec<u8>) -> T + Send + Sync>;

pub enum Piece<T> {
    Part {
        channel: Channel,
        stream: String,
        bytes: Vec<u8>,
        wrap: Wrap<T>,
    },
    /// All of some output or file.
    Whole {
        channel: Channel,
        bytes: Vec<u8>,
        wrap: Wrap<T>,
    },
    /// A message that ends every stream, and that may quote output itself, as a result or an error can.
    Closing {
        bytes: Vec<u8>,
        wrap: Wrap<T>,
    },
    /// The streams whose names start so have ended.
    End(String),
    Other,
}

/// The screening of one reply, whose messages are of type `T`.
pub struct Screening<T> {
    output: Option<Box<dyn Screen>>,
    file: Option<Box<dyn Screen>>,
    open: BTreeMap<String, (Channel, Wrap<T>)>,
}

/// Where a JSON event has output.
pub struct Field {
    pub stream: String,
    pub pointer: String,
    pub is_base64: bool,
}

impl Field {
    pub fn text(stream: &str, pointer: &str) -> Self {
        Self { stream: stream.to_owned(), pointer: pointer.to_owned(), is_base64: false }
    }
}

impl<T> Piece<T> {
    /// One whole that a message has in several parts.
    pub fn joined(
        channel: Channel,
        parts: Vec<Vec<u8>>,
        wrap: impl Fn(Vec<Vec<u8>>) -> T + Send + Sync + 'static,
    ) -> Self {
        Self::Whole { channel, bytes: parts.concat(), wrap: Box::new(move |whole| wrap(cut_like(whole, &parts))) }
    }

    pub fn output(
        stream: impl ToString,
        bytes: impl Into<Vec<u8>>,
        wrap: impl Fn(Vec<u8>) -> T + Send + Sync + 'static,
    ) -> Self {
        Self::Part { channel: Channel::Output, stream: stream.to_string(), bytes: bytes.into(), wrap: Box::new(wrap) }
    }

    /// `None` if the event has no such text.
    pub fn in_json(event: Value, field: Field, wrap: impl Fn(Value) -> T + Send + Sync + 'static) -> Option<Self> {
        let Field { stream, pointer, is_base64 } = field;
        let text = event.pointer(&pointer)?.as_str()?;
        let bytes = if is_base64 { BASE64_STANDARD.decode(text).ok()? } else { text.into() };
        Some(Self::output(stream, bytes, move |bytes| {
            let mut event = event.clone();
            if let Some(place) = event.pointer_mut(&pointer) {
                *place = if is_base64 { BASE64_STANDARD.encode(bytes) } else { text_of(bytes) }.into();
            }
            wrap(event)
        }))
    }
}

impl<T> Screening<T> {
    pub fn of(link: &dyn Link) -> Option<Self> {
        let (output, file) = (link.screen(Channel::Output), link.screen(Channel::File));
        (output.is_some() || file.is_some()).then(|| Self { output, file, open: BTreeMap::new() })
    }

    /// The messages to send in this one's place.
    pub async fn relay(&mut self, message: T, piece: Piece<T>) -> Result<Vec<T>, Refusal> {
        Ok(match piece {
            Piece::Other => vec![message],
            Piece::End(streams) => self.rest(&streams).await?.into_iter().chain([message]).collect(),
            Piece::Closing { bytes, wrap } => {
                let rest = self.rest("").await?;
                rest.into_iter().chain([wrap(self.pass(Channel::Output, WHOLE, bytes, true).await?)]).collect()
            }
            Piece::Whole { channel, bytes, wrap } => vec![wrap(self.pass(channel, WHOLE, bytes, true).await?)],
            Piece::Part { channel, stream, bytes, wrap } => {
                self.open.insert(stream.clone(), (channel, wrap));
                let bytes = Some(self.pass(channel, &stream, bytes, false).await?).filter(|bytes| !bytes.is_empty());
                Vec::from_iter(self.open.get(&stream).zip(bytes).map(|((_, wrap), bytes)| wrap(bytes)))
            }
        })
    }

    /// What is still held back of the streams whose names start so.
    pub async fn rest(&mut self, streams: &str) -> Result<Vec<T>, Refusal> {
        let ended: Vec<_> = self.open.extract_if(.., |name, _| name.starts_with(streams)).collect();
        let mut messages = Vec::new();
        for (stream, (channel, wrap)) in ended {
            let bytes = self.pass(channel, &stream, Vec::new(), true).await?;
            messages.extend((!bytes.is_empty()).then(|| wrap(bytes)));
        }
        Ok(messages)
    }

    /// The refusal as the last of the output, for a protocol with no better place for it.
    pub fn last_words(&self, refusal: &Refusal) -> Option<T> {
        let (_, wrap) = self.open.values().find(|(channel, _)| *channel == Channel::Output)?;
        Some(wrap(format!("\n{}\n", refusal.for_agent()).into()))
    }

    async fn pass(
        &mut self,
        channel: Channel,
        stream: &str,
        bytes: Vec<u8>,
        is_last: bool,
    ) -> Result<Vec<u8>, Refusal> {
        match if channel == Channel::File { &mut self.file } else { &mut self.output } {
            Some(screen) => screen.pass(stream, &bytes, is_last).await,
            None => Ok(bytes),
        }
    }
}

/// No adapter names a stream so.
const WHOLE: &str = "\0";

pub fn text_of(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}

/// The screened form of these parts, which were joined.
pub fn cut_like(whole: Vec<u8>, parts: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut bytes = whole.into_iter();
    parts.iter().map(|part| bytes.by_ref().take(part.len()).collect()).collect()
}

impl Call {
    /// Has `step` make over the call's reply.
    pub(crate) fn then<F>(mut self, step: impl FnOnce(Arc<dyn Link>, Response) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Response, Refusal>> + Send + 'static,
    {
        let forward = self.forward;
        self.forward = Box::new(|link| Box::pin(async move { step(link.clone(), forward(link).await?).await }));
        self
    }
}

/// Screens each text in a JSON value.
pub async fn texts(screen: &mut dyn Screen, value: &mut Value) -> Result<(), Refusal> {
    let mut unseen = vec![value];
    while let Some(value) = unseen.pop() {
        match value {
            Value::String(text) => *text = text_of(screen.pass(WHOLE, text.as_bytes(), true).await?),
            Value::Array(items) => unseen.extend(items),
            Value::Object(fields) => unseen.extend(fields.values_mut()),
            _ => {}
        }
    }
    Ok(())
}

/// A reply whose body has the file or the output as it is, or as plain text inside JSON, a tar or a form. Masks keep the
/// length, and so the framing.
pub async fn reply(link: &dyn Link, channel: Channel, reply: Response) -> Result<Response, Refusal> {
    let Some(screen) = link.screen(channel).filter(|_| reply.status().is_success()) else { return Ok(reply) };
    if reply.headers().get("content-encoding").is_some_and(|encoding| encoding != "identity") {
        return Err(Refusal::failed("the provider sent a compressed reply unasked, which cannot be screened"));
    }
    // Output of no known length may be a stream that is followed.
    let may_wait = channel == Channel::File || http_body::Body::size_hint(reply.body()).exact().is_some();
    let (head, unscreened) = reply.into_parts();
    Ok(Response::from_parts(head, body(screen, unscreened, may_wait).await?))
}

/// If it `may_wait`, it screens the start of the body before it returns.
pub async fn body(screen: Box<dyn Screen>, body: Body, may_wait: bool) -> Result<Body, Refusal> {
    let mut screened = Box::pin(stream::try_unfold(Some((screen, chunks(body))), async |state| {
        let Some((mut screen, mut chunks)) = state else { return Ok(None) };
        let chunk = chunks.try_next().await?;
        let bytes = screen.pass("", chunk.as_deref().unwrap_or_default(), chunk.is_none()).await?;
        Ok::<_, Refusal>(Some((Bytes::from(bytes), chunk.map(|_| (screen, chunks)))))
    }));
    let mut start = BytesMut::new();
    while may_wait && start.len() < READ_AHEAD {
        match screened.try_next().await? {
            Some(bytes) => start.extend(bytes),
            None => return Ok(full(start)),
        }
    }
    let all = stream::iter([Ok(start.freeze())]).chain(screened);
    Ok(streamed(all.try_filter(|bytes| std::future::ready(!bytes.is_empty()))))
}

/// A body of messages. `cut` takes the next whole one off the front of what has come.
pub fn messages(
    screening: Screening<Bytes>,
    mut reply: Response,
    cut: impl FnMut(&mut BytesMut) -> Option<Bytes> + Send + 'static,
    piece: impl FnMut(&Bytes) -> Piece<Bytes> + Send + 'static,
) -> Response {
    reply.headers_mut().remove("content-length");
    reply.map(|body| {
        let start = Some((screening, chunks(body), BytesMut::new(), cut, piece));
        let batches = stream::unfold(start, async |state| {
            let (mut screening, mut chunks, mut held, mut cut, mut piece) = state?;
            let mut has_ended = false;
            let next = async {
                let message = loop {
                    if let Some(message) = cut(&mut held) {
                        break message;
                    }
                    match chunks.try_next().await? {
                        Some(_) if held.len() > MESSAGE_LIMIT => {
                            return Err(Refusal::failed("a message is too large to screen"));
                        }
                        Some(chunk) => held.extend_from_slice(&chunk),
                        None if held.is_empty() => {
                            has_ended = true;
                            return screening.rest("").await;
                        }
                        None => break held.split().freeze(),
                    }
                };
                let piece = piece(&message);
                screening.relay(message, piece).await
            };
            Some(match next.await {
                Ok(out) => {
                    (out.into_iter().map(Ok).collect(), (!has_ended).then_some((screening, chunks, held, cut, piece)))
                }
                Err(refusal) => {
                    (screening.last_words(&refusal).map(Ok).into_iter().chain([Err(refusal)]).collect::<Vec<_>>(), None)
                }
            })
        });
        // A server drops what it has not yet written when a body fails.
        let paced = batches.flat_map(stream::iter).then(async |next| {
            if next.is_err() {
                tokio::task::yield_now().await;
            }
            next
        });
        streamed(paced.try_filter(|bytes| std::future::ready(!bytes.is_empty())))
    })
}

/// Lines of JSON, or server-sent events. `locate` is given an event's name, and its data as JSON or else as a text.
pub fn events(
    link: &dyn Link,
    reply: Response,
    locate: impl Fn(&str, &Value) -> Option<Field> + Send + 'static,
) -> Response {
    let Some(screening) = Screening::of(link).filter(|_| reply.status().is_success()) else { return reply };
    let is_sse =
        reply.headers().get("content-type").is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
    let mut searched = 0_usize;
    let cut = move |held: &mut BytesMut| {
        let is_end = |at: &usize| {
            let before = held.get(..=*at).unwrap_or_default();
            before.ends_with(b"\n") && (!is_sse || before.ends_with(b"\n\n") || before.ends_with(b"\n\r\n"))
        };
        let end = (searched..held.len()).find(is_end);
        searched = if end.is_some() { 0 } else { held.len() };
        Some(held.split_to(end? + 1).freeze())
    };
    messages(screening, reply, cut, move |message| {
        let text = String::from_utf8_lossy(message).into_owned();
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let Some(data) = if is_sse { field("data:") } else { Some(text.trim()) }.filter(|data| !data.is_empty()) else {
            return Piece::Other;
        };
        let event = serde_json::from_str(data).ok().filter(Value::is_object).unwrap_or_else(|| data.into());
        let around =
            text.rsplit_once(data).map(|(before, after)| (before.to_owned(), after.to_owned())).unwrap_or_default();
        let wrap = move |event: Value| {
            let data = event.as_str().map_or_else(|| event.to_string(), String::from);
            Bytes::from([around.0.as_str(), &data, &around.1].concat())
        };
        let output =
            locate(field("event:").unwrap_or_default(), &event).and_then(|place| Piece::in_json(event, place, wrap));
        output.unwrap_or_else(|| Piece::Closing { bytes: message.to_vec(), wrap: Box::new(Bytes::from) })
    })
}

/// A gRPC or Connect stream. `fail` gives the frame or the trailers that end it with a refusal.
pub fn frames(
    link: &dyn Link,
    reply: Response,
    piece: impl Fn(&Frame) -> Piece<Bytes> + Send + 'static,
    fail: fn(&Refusal) -> http_body::Frame<Bytes>,
) -> Response {
    let Some(screening) = Screening::of(link).filter(|_| reply.status().is_success()) else { return reply };
    if http_body::Body::is_end_stream(reply.body()) {
        return reply;
    }
    reply.map(|body| {
        let batches =
            stream::unfold(Some((screening, Frames::new(body, MESSAGE_LIMIT), piece)), move |state| async move {
                let (mut screening, mut frames, piece) = state?;
                let (screened, has_ended) = match frames.next().await {
                    Ok(Some(frame)) => {
                        let piece = piece(&frame);
                        (screening.relay(frame.into_bytes(), piece).await, false)
                    }
                    Ok(None) => (screening.rest("").await, true),
                    Err(refusal) => (Err(refusal), true),
                };
                let mut out: VecDeque<_> = match screened {
                    Ok(messages) => messages.into_iter().map(http_body::Frame::data).collect(),
                    Err(refusal) => return Some((VecDeque::from([fail(&refusal)]), None)),
                };
                out.extend(frames.trailers.take().map(http_body::Frame::trailers));
                Some((out, (!has_ended).then_some((screening, frames, piece))))
            });
        StreamBody::new(batches.flat_map(stream::iter).map(Ok::<_, BoxError>)).boxed_unsync()
    })
}
