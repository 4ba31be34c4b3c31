//! Commands. Each has a WebSocket, on which a terminal's bytes go bare and a pipe's after a byte that names the stream.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use http::Uri;
use sandgate_policies::{Exec, Operation};
use serde_json::{Value, json};

use crate::drivers::exec::{self, Execution, Launch};
use crate::drivers::refused;
use crate::drivers::screen::Piece;
use crate::wire::json::{self, field, text_at};
use crate::wire::rest::JsonRequest;
use crate::wire::socket::{Handshake, Message, Script, Verdict, Watcher};
use crate::wire::{Query, encode, variables};
use crate::{Call, Caller, Input, Link, Refusal, manage};

pub const STDIN: u8 = 0;
pub const STDOUT: u8 = 1;
pub const STDERR: u8 = 2;
pub const EXIT: u8 = 3;
pub const STDIN_EOF: u8 = 4;
const OPTIONS: [&str; 8] = ["cols", "detachable", "dir", "max_run_after_disconnect", "path", "rows", "stdin", "tty"];

#[derive(Clone)]
struct Session {
    /// The gateway's own name for it, since input may come before Fly has said its id.
    process: String,
    has_terminal: bool,
    /// Where its name is kept for those who attach later.
    key: Option<String>,
}

/// The parts of a query that come once for each word, and for each variable.
#[derive(Default)]
pub struct Repeated {
    argv: Vec<String>,
    env: Vec<String>,
}

pub fn take_repeated(uri: &mut Uri) -> Result<Repeated, Refusal> {
    let (mut repeated, mut others) = (Repeated::default(), form_urlencoded::Serializer::new(String::new()));
    for (name, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
        match &*name {
            "cmd" => repeated.argv.push(value.into_owned()),
            "env" => repeated.env.push(value.into_owned()),
            _ => _ = others.append_pair(&name, &value),
        }
    }
    *uri = format!("{}?{}", uri.path(), others.finish()).parse().map_err(too_long)?;
    Ok(repeated)
}

fn too_long(_: http::uri::InvalidUri) -> Refusal {
    Refusal::invalid("the URL is too long")
}

pub async fn decode(
    request: JsonRequest,
    repeated: Repeated,
    route: &[&str],
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    match (request.head.method.clone().as_str(), route) {
        ("GET", []) if !request.head.headers.contains_key("upgrade") => {
            Ok(request.with_query(&[])?.relayed(Operation::Inspect))
        }
        ("GET", []) => start(request, repeated),
        ("GET", [id]) => {
            let (socket, request, key) =
                (Handshake::of(&request.head)?, request.with_query(&["stdin"])?, session_key(id));
            let process = caller.secret(&key).await?;
            let process = process.ok_or_else(|| {
                Refusal::forbidden("only a terminal that was started through the gateway can be attached to")
            })?;
            let session = Session { process, has_terminal: true, key: Some(key) };
            Ok(Call::new(Operation::Inspect, async move |link| {
                let upstream = request.to_upstream(&*link)?;
                socket.relay(link, upstream, session.clone(), session).await
            }))
        }
        ("POST", [_, "kill"]) => Ok(request.with_query(&["signal", "timeout"])?.relayed(manage("signal"))),
        ("POST", []) => {
            Err(Refusal::forbidden("exec over plain HTTP has no framing that survives a proxy; use execFile"))
        }
        _ => Err(request.unknown_route()),
    }
}

fn start(request: JsonRequest, Repeated { argv, env }: Repeated) -> Result<Call, Refusal> {
    let (socket, mut request, env) =
        (Handshake::of(&request.head)?, request.with_query(&OPTIONS)?, variables::parse(env));
    let program = argv.first().ok_or_else(|| Refusal::invalid("the call names no command"))?;
    if request.query.0.get("path").is_some_and(|path| path != program) {
        return Err(Refusal::invalid("the command's path is not its first word"));
    }
    let (has_terminal, takes_input) = (flag(&request.query, "tty")?, flag(&request.query, "stdin")?);
    let exec = Exec {
        cwd: request.query.get("dir").map(String::from),
        env: env.clone(),
        interactive: has_terminal || takes_input,
        ..Exec::new(exec::argv(argv.clone())?)
    };
    Ok(Call::new(Operation::Exec(exec), async move |link| {
        let Launch { command: argv, env, exec } = exec::launch(&*link, argv, env);
        request.query.0.insert("path".into(), argv.first().cloned().unwrap_or_default());
        let repeated = argv.iter().map(|word| ("cmd", word.clone()));
        let repeated = repeated.chain(variables::list(env).into_iter().map(|entry| ("env", entry)));
        let repeated: String = repeated.map(|(name, value)| format!("&{name}={}", encode(&value))).collect();
        let mut upstream = request.to_upstream(&*link)?;
        *upstream.uri_mut() = format!("{}{repeated}", upstream.uri()).parse().map_err(too_long)?;
        let session = Session { process: link.audit_id(), has_terminal, key: None };
        exec.started(&session.process, has_terminal).await?;
        socket.relay(link, upstream, session.clone(), session).await
    }))
}

/// Fly may read any other value either way.
fn flag(options: &Query, name: &str) -> Result<bool, Refusal> {
    options.get(name).map_or(Ok(false), str::parse).map_err(|_| Refusal::invalid(format!("{name} is true or false")))
}

fn session_key(id: &str) -> String {
    format!("session:{id}")
}

/// Whether the SDK will read this socket as a terminal's.
pub fn shows_terminal(uri: &Uri) -> bool {
    !uri.path().ends_with("/exec") || uri.query().unwrap_or_default().split('&').any(|pair| pair == "tty=true")
}

/// The SDK shows nothing of a failed handshake, so a refusal comes as the command's own failure.
pub fn last_words(refusal: &Refusal, has_terminal: bool) -> Vec<Message> {
    let exit = (!has_terminal).then(|| Message::binary(vec![EXIT, refused::EXIT_CODE]));
    [said(&format!("{}\n", refusal.for_agent()), has_terminal)].into_iter().chain(exit).collect()
}

/// On stderr, or the screen.
fn said(text: &str, has_terminal: bool) -> Message {
    Message::binary(if has_terminal {
        text.replace('\n', "\r\n").into()
    } else {
        [&[STDERR], text.as_bytes()].concat()
    })
}

impl Script for Session {
    /// A terminal lives on after a refusal. A pipe ends there, since the rest of a script may depend on what was refused.
    async fn decide(&mut self, link: &dyn Link, message: &Message) -> Verdict {
        let verdict = match message {
            Message::Text(text) => control(link, text).await,
            _ => self.input(link, message.clone().into_data()).await,
        };
        verdict.unwrap_or_else(|refusal| match self.has_terminal {
            true => Verdict::Answer(said(&format!("\n{}\n", refusal.for_agent()), true)),
            false => Verdict::Close(last_words(&refusal, false), refusal),
        })
    }
}

impl Session {
    async fn input(&self, link: &dyn Link, data: Bytes) -> Result<Verdict, Refusal> {
        let data = match data.as_ref() {
            _ if self.has_terminal => data,
            [STDIN, ..] | [STDIN_EOF] => data.slice(1..),
            _ => return Err(Refusal::invalid("a message is not for the command's standard input")),
        };
        // Hanging up may close a pipe, which cannot be refused. So each input is decided as if it were the last.
        let input = Input { process: self.process.clone(), data, eof: !self.has_terminal };
        link.admit(input.into()).await.map(Verdict::Pass)
    }
}

/// Written anew, since a terminal could take text that is not a control message as typed.
async fn control(link: &dyn Link, text: &str) -> Result<Verdict, Refusal> {
    let asked = json::object(text.as_bytes())?;
    let size = |name| field::<u16>(&asked, name).map(Option::unwrap_or_default);
    let signal = field::<String>(&asked, "signal")?.filter(|name| name.bytes().all(|c| c.is_ascii_alphanumeric()));
    let (verb, message) = match (field::<String>(&asked, "type")?.as_deref(), signal) {
        (Some("resize"), _) => ("resize", json!({"type": "resize", "cols": size("cols")?, "rows": size("rows")?})),
        (Some("signal"), Some(signal)) => ("signal", json!({"type": "signal", "signal": signal})),
        _ => return Err(Refusal::invalid("a control message is unknown to this gateway")),
    };
    link.admit(manage(verb).into()).await.map(|_| Verdict::Replace(message.to_string()))
}

impl Watcher for Session {
    fn piece(&self, message: &Message) -> Piece<Message> {
        match message.clone().into_data().as_ref() {
            text if message.is_text() => match text_at(&serde_json::from_slice(text).unwrap_or_default(), "/type") {
                "exit" => Piece::End(String::new()),
                _ => Piece::Other,
            },
            output if self.has_terminal => Piece::output("", output, Message::binary),
            &[stream @ (STDOUT | STDERR), ref output @ ..] => {
                Piece::output(stream, output, move |bytes| Message::binary([&[stream], &bytes[..]].concat()))
            }
            _ => Piece::End(String::new()),
        }
    }

    async fn see(&mut self, link: &Arc<dyn Link>, message: &Message) -> Result<Option<Message>, Refusal> {
        let exec = Execution::of(&**link);
        let data = message.clone().into_data();
        // They go ahead of this message, which may be the last.
        let notices = exec.notices();
        match data.as_ref() {
            text if message.is_text() => {
                self.follow(&**link, &serde_json::from_slice(text).unwrap_or_default()).await?
            }
            output if self.has_terminal => exec.output(|| output),
            [STDOUT | STDERR, output @ ..] => exec.output(|| output),
            [EXIT, code @ ..] => exec.exited(code.first().copied().unwrap_or(0).into()),
            _ => {}
        }
        Ok(notices.map(|notices| said(&notices, self.has_terminal)))
    }
}

impl Session {
    async fn follow(&mut self, link: &dyn Link, event: &Value) -> Result<(), Refusal> {
        match text_at(event, "/type") {
            // Fly uses ids again, so one that is not a terminal's must not keep an earlier terminal's name.
            "session_info" if self.key.is_none() => {
                let id = event.get("session_id").map(Value::to_string).unwrap_or_default();
                let key = self.key.insert(session_key(id.trim_matches('"'))).clone();
                link.sandboxes()
                    .store_secrets([(key, if self.has_terminal { self.process.clone() } else { String::new() })].into())
                    .await
            }
            "exit" => {
                if let Some(code) = event.get("exit_code").and_then(Value::as_i64) {
                    Execution::of(link).exited(code);
                }
                link.sandboxes()
                    .store_secrets(BTreeMap::from_iter(self.key.clone().map(|key| (key, String::new()))))
                    .await
            }
            _ => Ok(()),
        }
    }
}
