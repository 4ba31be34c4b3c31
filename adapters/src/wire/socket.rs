//! WebSockets, relayed message by message so that each from the agent can be decided.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{SinkExt, StreamExt};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::sync::Mutex;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};

use super::{CONTROL_LIMIT, Request, Response, empty, header, secret_header};
use crate::drivers::screen::{Field, Piece, Screening, text_of};
use crate::{Link, Refusal};

pub use tokio_tungstenite::tungstenite::Message;

pub const PROTOCOL: &str = "sec-websocket-protocol";
/// How long the agent gets to answer a close, so that it reads all that came before.
const LINGER: Duration = Duration::from_secs(5);
const ASK_AGAIN: Duration = Duration::from_secs(1);

pub type Socket = WebSocketStream<TokioIo<Upgraded>>;

/// What the agent's text and binary messages mean.
pub trait Script: Send + 'static {
    /// The messages to decide in this one's place, for a protocol whose own are cut differently from the socket's.
    fn split(&mut self, message: Message) -> Result<Vec<Message>, Refusal> {
        Ok(vec![message])
    }

    fn decide(&mut self, link: &dyn Link, message: &Message) -> impl Future<Output = Verdict> + Send;
}

/// Follows the provider's text and binary messages.
pub trait Watcher: Send + 'static {
    /// The messages that the agent gets in this one's place.
    fn split(&mut self, message: Message) -> Result<Vec<Message>, Refusal> {
        Ok(vec![message])
    }

    /// What output the message holds. Unless a protocol says otherwise, a message is output, or an event in JSON.
    fn piece(&self, message: &Message) -> Piece<Message> {
        let Message::Text(text) = message else {
            return Piece::output("", message.clone().into_data(), Message::binary);
        };
        let as_text = |bytes| Message::text(text_of(bytes));
        let Ok(event @ serde_json::Value::Object(_)) = serde_json::from_str(text) else {
            return Piece::output("", text.as_bytes(), as_text);
        };
        let stream = super::json::text(&event, "/type").filter(|kind| ["stdout", "stderr"].contains(kind));
        let field = stream.map(|stream| Field::text(stream, "/text"));
        let output = field.and_then(|field| Piece::in_json(event, field, |event| Message::text(event.to_string())));
        output.unwrap_or_else(|| Piece::Closing { bytes: text.as_bytes().into(), wrap: Box::new(as_text) })
    }

    /// Gives anything to tell the agent before this message.
    fn see(
        &mut self,
        link: &Arc<dyn Link>,
        message: &Message,
    ) -> impl Future<Output = Result<Option<Message>, Refusal>> + Send;
}

pub enum Verdict {
    /// The link is dropped once the message is sent.
    Pass(Arc<dyn Link>),
    /// Sends this in its place, with the link of any decision that it needed.
    Send(Option<Arc<dyn Link>>, Message),
    Replace(String),
    Ignore,
    /// Tells the agent this in its place.
    Answer(Message),
    AnswerAll(Vec<Message>),
    /// Tells the agent these, and ends the socket.
    Close(Vec<Message>, Refusal),
    /// Tells the agent this, and closes the socket as the provider would after its last word.
    Finish(Message),
}

/// A socket that only carries output.
impl Script for () {
    async fn decide(&mut self, _: &dyn Link, _: &Message) -> Verdict {
        Verdict::Close(Vec::new(), Refusal::invalid("this socket takes no input"))
    }
}

impl Watcher for () {
    async fn see(&mut self, _: &Arc<dyn Link>, _: &Message) -> Result<Option<Message>, Refusal> {
        Ok(None)
    }
}

/// An agent's request for a socket.
#[derive(Clone)]
pub struct Handshake {
    upgrade: OnUpgrade,
    answer: HeaderMap,
}

impl Handshake {
    pub fn of(head: &Parts) -> Result<Self, Refusal> {
        let asked = head.extensions.get::<OnUpgrade>().cloned().zip(header(&head.headers, "sec-websocket-key")?);
        let (upgrade, key) =
            asked.ok_or_else(|| Refusal::invalid("this route takes only a WebSocket, over HTTP/1.1"))?;
        let mut answer = HeaderMap::new();
        switch(&mut answer);
        secret_header(&mut answer, "sec-websocket-accept", &derive_accept_key(key.as_bytes()))?;
        // The provider's choice could be one that holds a credential. Clients insist on one that they offered.
        if let Some(first) = header(&head.headers, PROTOCOL)?.and_then(|offered| offered.split(',').next()) {
            secret_header(&mut answer, PROTOCOL, first.trim())?;
        }
        Ok(Self { upgrade, answer })
    }

    /// Opens a socket of the gateway's own with `request`, with no extension, and joins it to the agent's.
    pub async fn relay(
        self,
        link: Arc<dyn Link>,
        mut request: Request,
        script: impl Script,
        watcher: impl Watcher,
    ) -> Result<Response, Refusal> {
        switch(request.headers_mut());
        request.headers_mut().insert("sec-websocket-version", HeaderValue::from_static("13"));
        secret_header(request.headers_mut(), "sec-websocket-key", &generate_key())?;
        let mut reply = link.send(request).await?;
        if reply.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(super::relay(reply, &[]));
        }
        let provider = hyper::upgrade::on(&mut reply);
        Ok(self.accept(async move |agent| {
            let Ok(provider) = provider.await else { return };
            let provider = WebSocketStream::from_raw_socket(TokioIo::new(provider), Role::Client, None).await;
            join(link, agent, provider, script, watcher).await;
        }))
    }

    /// For a client that shows nothing of a failed handshake: opens the socket only to say why it is refused.
    pub fn refuse(self, messages: Vec<Message>, refusal: &Refusal) -> Response {
        self.say_and_close(messages, close_frame(refusal))
    }

    /// For a socket whose whole output the gateway has.
    pub fn replay(self, messages: Vec<Message>) -> Response {
        self.say_and_close(messages, normal_close())
    }

    fn say_and_close(self, messages: Vec<Message>, close: CloseFrame) -> Response {
        let messages = messages.into_iter().chain([Message::Close(Some(close))]);
        self.accept(async move |mut agent: Socket| {
            let telling = async {
                let _ = agent.send_all(&mut futures_util::stream::iter(messages.map(Ok))).await;
                while let Some(Ok(_)) = agent.next().await {}
            };
            let _ = tokio::time::timeout(LINGER, telling).await;
        })
    }

    fn accept<F: Future<Output = ()> + Send>(self, serve: impl FnOnce(Socket) -> F + Send + 'static) -> Response {
        tokio::spawn(async move {
            let Ok(agent) = self.upgrade.await else { return };
            let limits =
                WebSocketConfig::default().max_message_size(Some(CONTROL_LIMIT)).max_frame_size(Some(CONTROL_LIMIT));
            serve(WebSocketStream::from_raw_socket(TokioIo::new(agent), Role::Server, Some(limits)).await).await;
        });
        let mut response = Response::new(empty());
        *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        *response.headers_mut() = self.answer;
        response
    }
}

fn switch(headers: &mut HeaderMap) {
    headers.insert("connection", HeaderValue::from_static("upgrade"));
    headers.insert("upgrade", HeaderValue::from_static("websocket"));
}

async fn join(
    link: Arc<dyn Link>,
    agent: Socket,
    provider: Socket,
    mut script: impl Script,
    mut watcher: impl Watcher,
) {
    let ((to_agent, mut from_agent), (mut to_provider, mut from_provider)) = (agent.split(), provider.split());
    let to_agent = Mutex::new(to_agent);
    let tell = async |message| to_agent.lock().await.send(message).await.map_err(|_| broke_off());

    let inward = async {
        while let Some(message) = from_agent.next().await {
            let message = match message.map_err(|_| broke_off())? {
                message @ (Message::Text(_) | Message::Binary(_)) => message,
                Message::Close(_) => break,
                _ => continue,
            };
            link.moved(message.len() as u64, 0);
            for message in script.split(message)? {
                let (part, message) = match script.decide(&*link, &message).await {
                    Verdict::Pass(part) => (Some(part), message),
                    Verdict::Send(part, message) => (part, message),
                    Verdict::Replace(text) => (None, Message::text(text)),
                    Verdict::Ignore => continue,
                    Verdict::Answer(answer) => {
                        tell(answer).await?;
                        continue;
                    }
                    Verdict::AnswerAll(answers) => {
                        for answer in answers {
                            tell(answer).await?;
                        }
                        continue;
                    }
                    Verdict::Finish(last) => return tell(last).await.map(|()| Some(normal_close())),
                    Verdict::Close(last, refusal) => {
                        for message in last {
                            tell(message).await?;
                        }
                        return Err(refusal);
                    }
                };
                let mut unsent = Unsent(part);
                to_provider.send(message).await.map_err(|_| broke_off())?;
                unsent.0 = None;
            }
        }
        Ok(None)
    };
    let outward = async {
        let (mut screening, mut asked) = (Screening::of(&*link), Instant::now());
        // `None` is the socket's end.
        let screened = async |screening: &mut Option<Screening<_>>, next: Option<(Message, Piece<Message>)>| {
            let Some(screening) = screening else { return Ok(()) };
            let relayed = match next {
                Some((message, piece)) => screening.relay(message, piece).await,
                None => screening.rest("").await,
            };
            for message in relayed.clone().unwrap_or_else(|refusal| Vec::from_iter(screening.last_words(&refusal))) {
                tell(message).await?;
            }
            relayed.map(drop)
        };
        loop {
            let message = match from_provider.next().await.and_then(Result::ok).ok_or_else(broke_off)? {
                message @ (Message::Text(_) | Message::Binary(_)) => message,
                Message::Close(frame) => return screened(&mut screening, None).await.map(|()| frame),
                _ => continue,
            };
            link.moved(0, message.len() as u64);
            for message in watcher.split(message)? {
                if let Some(first) = watcher.see(&link, &message).await? {
                    tell(first).await?;
                }
                // A socket can be open for hours, and a rule may come meanwhile.
                if screening.is_none() && asked.elapsed() > ASK_AGAIN {
                    (screening, asked) = (Screening::of(&*link), Instant::now());
                }
                match screening.is_some().then(|| watcher.piece(&message)) {
                    Some(piece) => screened(&mut screening, Some((message, piece))).await?,
                    None => tell(message).await?,
                }
            }
        }
    };
    let ending = tokio::select! {
        ending = inward => ending,
        ending = outward => ending,
        refusal = link.cut() => Err(refusal),
    };
    let frame = ending.unwrap_or_else(|refusal| {
        link.failed(&refusal);
        Some(close_frame(&refusal))
    });
    drop((link, script, watcher));
    let closing = async {
        let _ = tokio::join!(to_provider.close(), tell(Message::Close(frame)));
        while let Some(Ok(_)) = from_agent.next().await {}
    };
    let _ = tokio::time::timeout(LINGER, closing).await;
}

/// Input that may or may not have arrived, unless it is emptied.
pub struct Unsent(pub Option<Arc<dyn Link>>);

impl Drop for Unsent {
    fn drop(&mut self) {
        if let Some(part) = &self.0 {
            part.failed(&broke_off());
        }
    }
}

pub fn broke_off() -> Refusal {
    Refusal::failed("the connection broke off")
}

fn normal_close() -> CloseFrame {
    CloseFrame { code: CloseCode::Normal, reason: "".into() }
}

fn close_frame(refusal: &Refusal) -> CloseFrame {
    CloseFrame { code: CloseCode::Policy, reason: shortened(&refusal.for_agent()).into() }
}

/// A close frame's reason holds 123 bytes. The start says what was refused, and the end has the audit id.
fn shortened(message: &str) -> String {
    let ascii: Vec<char> = message.chars().map(|c| if c.is_ascii() { c } else { '?' }).collect();
    match ascii.len().checked_sub(50).filter(|_| ascii.len() > 123) {
        Some(tail) => ascii.iter().take(70).chain(&['.'; 3]).chain(ascii.iter().skip(tail)).collect(),
        None => ascii.into_iter().collect(),
    }
}
