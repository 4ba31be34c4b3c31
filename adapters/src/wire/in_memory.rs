//! Upgraded connections with no network under them, for the gateway's own calls that an SDK would make over a socket.

use futures_util::StreamExt;
use http::{HeaderValue, StatusCode};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::json::succeeded;
use super::socket::{Message, Socket, broke_off};
use super::{BoxError, Request, empty, secret_header};
use crate::{Client, Refusal};

/// Both ends of one: as a server finds it in a request's extensions, and as the client has it.
pub async fn upgraded_pair() -> Result<(OnUpgrade, TokioIo<Upgraded>), BoxError> {
    let (near, far) = tokio::io::duplex(1 << 16);
    let (hand_over, mut handed) = futures_channel::mpsc::unbounded::<OnUpgrade>();
    let switch = hyper::service::service_fn(move |request| {
        let _ = hand_over.unbounded_send(hyper::upgrade::on(request));
        std::future::ready(http::Response::builder().status(101).header("upgrade", "any").body(empty()))
    });
    let server = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(far), switch);
    tokio::spawn(server.with_upgrades());
    let (mut sender, client) = hyper::client::conn::http1::handshake(TokioIo::new(near)).await?;
    tokio::spawn(client.with_upgrades());
    let reply = sender.send_request(http::Request::builder().header("upgrade", "any").body(empty())?).await?;
    let servers_end = handed.next().await.ok_or("the server saw no request")?;
    Ok((servers_end, TokioIo::new(hyper::upgrade::on(reply).await?)))
}

/// Makes a call that switches to `protocol`.
pub(crate) async fn upgrade(
    client: &dyn Client,
    mut request: Request,
    protocol: &'static str,
) -> Result<TokioIo<Upgraded>, Refusal> {
    let (adapters_end, own_end) = upgraded_pair().await.map_err(Refusal::failed)?;
    request.extensions_mut().insert(adapters_end);
    request.headers_mut().insert("upgrade", HeaderValue::from_static(protocol));
    let reply = client.call(request).await?;
    if reply.status() != StatusCode::SWITCHING_PROTOCOLS {
        succeeded(reply).await?;
        return Err(Refusal::failed("the provider did not switch protocols"));
    }
    Ok(own_end)
}

/// A WebSocket to an adapter.
pub(crate) struct OwnSocket(Socket);

impl OwnSocket {
    pub async fn open(client: &dyn Client, mut request: Request) -> Result<Self, Refusal> {
        secret_header(request.headers_mut(), "sec-websocket-key", &generate_key())?;
        let connection = upgrade(client, request, "websocket").await?;
        Ok(Self(WebSocketStream::from_raw_socket(connection, Role::Client, None).await))
    }

    pub async fn send(&mut self, message: Message) -> Result<(), Refusal> {
        futures_util::SinkExt::send(&mut self.0, message).await.map_err(|_| broke_off())
    }

    /// The next text or binary message.
    pub async fn receive(&mut self) -> Result<Message, Refusal> {
        loop {
            match self.0.next().await.and_then(Result::ok).ok_or_else(broke_off)? {
                message @ (Message::Text(_) | Message::Binary(_)) => return Ok(message),
                Message::Close(Some(frame)) if !frame.reason.is_empty() => return Err(Refusal::failed(frame.reason)),
                _ => {}
            }
        }
    }

    /// Without this, the call's record would say that the connection broke off.
    pub async fn close(mut self) {
        let _ = self.0.close(None).await;
    }
}
