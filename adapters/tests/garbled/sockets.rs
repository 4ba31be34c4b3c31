//! Commands that run over a WebSocket, which a conversation's text cannot hold.

use cbor4ii::core::Value as Cbor;
use cbor4ii::core::enc::Encode;
use cbor4ii::core::utils::BufWriter;
use futures_util::{FutureExt, SinkExt, StreamExt};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use sandgate_adapters::wire::BoxError;
use sandgate_adapters::wire::in_memory::upgraded_pair;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::Role;

use self::Sent::{ByAgent, ByProvider};
use crate::assert_transcript;
use crate::conversation::Conversation;

type Socket = WebSocketStream<TokioIo<Upgraded>>;

enum Sent {
    ByAgent(Message),
    ByProvider(Message),
}

#[tokio::test]
async fn a_sprites_command() {
    let messages = [
        ByAgent(Message::binary(&b"\0ls\n"[..])),
        ByProvider(Message::binary(&b"\x01out"[..])),
        ByProvider(Message::binary(&b"\x03\x07"[..])),
    ];
    let route = "/providers/sprites/v1/sprites/web/exec?cmd=bash&cmd=-l&env=A%3D1&stdin=true";
    assert_transcript("sprites-socket", &play(None, route, messages).await.unwrap());
}

#[tokio::test]
async fn a_daytona_terminal() {
    let messages = [
        ByProvider(Message::text(r#"{"status":"connected"}"#)),
        ByAgent(Message::binary(&b"ls\r"[..])),
        ByProvider(Message::binary(&b"out"[..])),
        ByProvider(Message::text(r#"{"exitCode":7}"#)),
    ];
    let route = "/daytona/v0/toolbox/00000000-0000-4000-8000-000000000001/process/pty/create-connect?id=t";
    assert_transcript("daytona-socket", &play(None, route, messages).await.unwrap());
}

#[tokio::test]
async fn a_codesandbox_command() {
    let packed = |fields: Vec<(&str, rmpv::Value)>| {
        let mut bytes = Vec::new();
        rmpv::encode::write_value(&mut bytes, &msgpack(fields)).unwrap();
        Message::binary(bytes)
    };
    let notice = |method: &str, name, value| {
        packed(vec![("method", method.into()), ("params", msgpack(vec![("shellId", "s".into()), (name, value)]))])
    };
    let command = msgpack(vec![("command", "ls -l".into())]);
    let messages = [
        ByAgent(packed(vec![("id", 1.into()), ("method", "shell/create".into()), ("params", command)])),
        ByProvider(packed(vec![("id", 1.into()), ("result", msgpack(vec![("shellId", "s".into())]))])),
        ByProvider(notice("shell/out", "out", "out".into())),
        ByProvider(notice("shell/exit", "exitCode", 7.into())),
    ];
    let start = "POST /providers/codesandbox/vm/a/start\n---\n\
                 {\"data\":{\"pitcher_url\":\"wss://a.test/a\",\"pitcher_token\":\"t\"}}";
    let transcript = play(Some(start), "/providers/codesandbox/pitcher/default", messages).await.unwrap();
    assert_transcript("codesandbox-socket", &transcript);
}

#[tokio::test]
async fn a_microsandbox_command() {
    let text = |text: &str| Cbor::Text(text.into());
    let range_of_numbers = [0; 8];
    let command = vec![("cmd", text("ls")), ("args", Cbor::Array(vec![text("-l")]))];
    let messages = [
        ByProvider(Message::binary([&range_of_numbers, guest_frame("ready", Vec::new()).as_slice()].concat())),
        ByAgent(Message::binary(guest_frame("exec.request", command))),
        ByProvider(Message::binary(guest_frame("exec.stdout", vec![("data", Cbor::Bytes("out".into()))]))),
        ByProvider(Message::binary(guest_frame("exec.exited", vec![("code", Cbor::Integer(7))]))),
    ];
    let route = "/providers/microsandbox/v1/sandboxes/by-name/a/agent";
    assert_transcript("microsandbox-socket", &play(None, route, messages).await.unwrap());
}

/// Plays the call `before`, opens a socket at `route`, and sends each message once the last has had its effect.
async fn play(
    before: Option<&str>,
    route: &str,
    messages: impl IntoIterator<Item = Sent>,
) -> Result<Vec<String>, BoxError> {
    let conversation = Conversation::default();
    if let Some(call) = before {
        conversation.play(call.as_bytes(), http::Extensions::new()).await?;
    }
    let (agents_end, mut agent) = connection(Role::Client).await?;
    let (providers_end, mut provider) = connection(Role::Server).await?;
    conversation.state.lock().upgrade = Some(providers_end);
    let handshake = format!("GET {route}\nupgrade: websocket\nsec-websocket-key: a2V5");
    conversation.play(handshake.as_bytes(), agents_end).await?;
    for message in messages {
        match message {
            ByAgent(message) => agent.send(message).await?,
            ByProvider(message) => provider.send(message).await?,
        }
        // Everything is in memory and on this thread, so the relay has done all that it can after these turns.
        for _ in 0..100 {
            tokio::task::yield_now().await;
        }
        for (name, socket) in [("provider", &mut provider), ("agent", &mut agent)] {
            while let Some(Some(message)) = socket.next().now_or_never() {
                conversation.state.lock().transcript.push(format!("the {name} got {:?}", message?.into_data()));
            }
        }
    }
    Ok(conversation.take_transcript())
}

/// An upgraded connection in memory: the extensions that give the adapter its end, and the other end.
async fn connection(role: Role) -> Result<(http::Extensions, Socket), BoxError> {
    let (adapters_end, other_end) = upgraded_pair().await?;
    let mut extensions = http::Extensions::new();
    extensions.insert(adapters_end);
    Ok((extensions, WebSocketStream::from_raw_socket(other_end, role, None).await))
}

fn msgpack(fields: Vec<(&str, rmpv::Value)>) -> rmpv::Value {
    rmpv::Value::Map(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

/// A frame of Microsandbox's guest protocol, for request number 1.
fn guest_frame(kind: &str, payload: Vec<(&str, Cbor)>) -> Vec<u8> {
    let encode = |fields: Vec<(&str, Cbor)>| {
        let map = Cbor::Map(fields.into_iter().map(|(name, value)| (Cbor::Text(name.into()), value)).collect());
        let mut bytes = BufWriter::new(Vec::new());
        assert!(map.encode(&mut bytes).is_ok());
        bytes.into_inner()
    };
    let kind = Cbor::Text(format!("core.{kind}"));
    let body = encode(vec![("v", Cbor::Integer(7)), ("t", kind), ("p", Cbor::Bytes(encode(payload)))]);
    [&(5 + body.len() as u32).to_be_bytes()[..], &[0, 0, 0, 1, 0], &body].concat()
}
