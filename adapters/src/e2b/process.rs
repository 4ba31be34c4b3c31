//! envd's process service: commands, terminals and their input.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::request::Parts;
use parking_lot::Mutex;
use sandgate_policies::{Command, Exec, Operation, Sandbox};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::connect::{self, Observer, frame, stream_message, unary, unary_message};
use super::guest;
use super::port::{Port, set_user, user};
use crate::drivers::exec::{self, Execution, Launch};
use crate::drivers::paths::Locator;
use crate::drivers::{guard, refused};
use crate::wire::frames::{Frame, Frames};
use crate::wire::json::{self, Object, Reply};
use crate::wire::{Body, CONTROL_LIMIT, Response, relay, streamed, typed};
use crate::{Call, Input, Link, Refusal};

pub async fn decode(port: Port, sandbox: Arc<Sandbox>, head: Parts, body: Body) -> Result<Call, Refusal> {
    match head.uri.path().trim_start_matches("/process.Process/") {
        "Start" => start(port, sandbox, stream_message(&head, body).await?, head),
        "StreamInput" => stream_input(port, head, body).await,
        "Connect" => {
            let message = frame(0, &stream_message::<Object>(&head, body).await?);
            Ok(Call::new(Operation::Inspect, async move |link| {
                let events = Events { exec: Execution::of(&*link), role: Role::Follows(link.clone(), None) };
                connect::stream(link, &port, &head, message, events).await
            }))
        }
        "List" => {
            let message: Object = unary_message(&head, body).await?;
            Ok(Call::new(Operation::Inspect, async move |link| {
                Reply::open(unary(&*link, &port, &head, json::body(&message)).await?, &[])
                    .await
                    .map(as_the_agent_sent_them)
            }))
        }
        method @ ("SendInput" | "CloseStdin") => {
            let eof = method == "CloseStdin";
            let message: SendInput = unary_message(&head, body).await?;
            if message.process.pid == refused::PID {
                return Ok(Call::answered(json::response(http::StatusCode::OK, &json!({}))));
            }
            let input = Input { process: message.process.pid.to_string(), data: data(message.input.as_ref())?, eof };
            Ok(Call::new(input, async move |link| unary(&*link, &port, &head, json::body(&message)).await))
        }
        method @ ("Update" | "SendSignal") => {
            let verb = if method == "Update" { "resize" } else { "signal" }.to_owned();
            let message: Object = unary_message(&head, body).await?;
            Ok(Call::new(Operation::ManageSandbox { verb }, async move |link| {
                unary(&*link, &port, &head, json::body(&message)).await
            }))
        }
        _ => Err(Refusal::unknown_route(&head.method, head.uri.path())),
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    process: Process,
    #[serde(skip_serializing_if = "Option::is_none")]
    pty: Option<Object>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<String>,
    /// Absent means true.
    #[serde(skip_serializing_if = "Option::is_none")]
    stdin: Option<bool>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Process {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

fn start(port: Port, sandbox: Arc<Sandbox>, mut start: Start, mut head: Parts) -> Result<Call, Refusal> {
    let Process { cmd, args, envs, cwd } = &start.process;
    let command = match (cmd.as_str(), args.as_slice()) {
        ("/bin/bash", [login, flag, line]) if login == "-l" && flag == "-c" && !line.starts_with(['-', '+']) => {
            Command::Line(line.clone())
        }
        _ => exec::argv(std::iter::once(cmd).chain(args).cloned().collect())?,
    };
    let interactive = start.pty.is_some() || start.stdin != Some(false);
    let exec = Exec {
        command,
        user: user(&head)?,
        cwd: cwd.clone().filter(|cwd| !cwd.is_empty()),
        env: envs.clone(),
        interactive,
    };
    let (user, has_terminal) = (exec.user.clone(), start.pty.is_some());
    // Policy only guesses at the home of any user but root.
    let is_guessed = user.as_deref().is_some_and(|user| user != "root");
    let directory = exec.cwd.clone().or_else(|| is_guessed.then(|| "~".into()));
    let supposed = Operation::Exec(Exec { cwd: directory.clone(), ..exec.clone() });
    let locator = Locator { sandbox, user: user.clone(), provider: port.clone() };
    let call = Call::new(Operation::Exec(exec), async move |link| {
        let Process { cmd, args, envs, mut cwd } = start.process;
        if let Some(directory) = directory {
            locator.confirm(&*link, &[supposed]).await?;
            cwd = Some(locator.absolute(&*link, &directory).await?);
        }
        let mut as_root = false;
        let run_as = |guard: &_| guest::run_as(guard, user, &mut cwd).inspect(|_| as_root = true);
        let Launch { command: argv, env: envs, exec } =
            exec::launch_as(&*link, [vec![cmd], args].concat(), envs, run_as);
        if as_root {
            set_user(&mut head.headers, "root")?;
        }
        let mut argv = argv.into_iter();
        start.process = Process { cmd: argv.next().unwrap_or_default(), args: argv.collect(), envs, cwd };
        let events = Events { exec, role: Role::Starts { has_terminal } };
        connect::stream(link, &port, &head, frame(0, &start), events).await
    });
    Ok(call.taking_guard().or_result(move |stderr| refused_process(stderr, has_terminal)))
}

fn refused_process(stderr: &str, has_terminal: bool) -> Response {
    let (stream, text) = if has_terminal { ("pty", stderr.replace('\n', "\r\n")) } else { ("stderr", stderr.into()) };
    let status = format!("exit status {}", refused::EXIT_CODE);
    let events = [
        json!({"start": {"pid": refused::PID}}),
        json!({"data": {stream: BASE64_STANDARD.encode(text)}}),
        json!({"end": {"exitCode": refused::EXIT_CODE, "exited": true, "status": status, "error": status}}),
    ];
    let frames = events.map(|event| frame(0, &json!({"event": event})));
    typed(connect::STREAM, [frames.concat(), frame(connect::END, &json!({})).into()].concat())
}

/// Watches a process's events for its id and its exit.
struct Events {
    exec: Execution,
    role: Role,
}

enum Role {
    Starts {
        has_terminal: bool,
    },
    /// An earlier call started it. The first event gives its id.
    Follows(Arc<dyn Link>, Option<String>),
}

impl Observer for Events {
    async fn observe(&mut self, event: &Frame) -> Result<Option<Bytes>, Refusal> {
        let message = event.message();
        let parsed = || serde_json::from_slice::<Value>(&message).unwrap_or_default();
        let opens_with = |key: &[u8]| message.windows(key.len()).take(32).any(|window| window == key);
        // Output is the bulk of a stream, and is passed on unparsed.
        if opens_with(b"\"data\"") {
            self.exec.output(|| output(&parsed()).map(|(_, bytes)| bytes).unwrap_or_default());
        } else if let Some(event) = parsed().get("event") {
            if let Some(pid) = event.pointer("/start/pid") {
                match &mut self.role {
                    Role::Starts { has_terminal } => self.exec.started(&pid.to_string(), *has_terminal).await?,
                    Role::Follows(_, process) => *process = Some(pid.to_string()),
                }
                return Ok(None);
            }
            if let Some(end) = event.get("end") {
                let code = end.get("exitCode").and_then(Value::as_i64).unwrap_or(0);
                self.exec.exited(code);
                if let Role::Follows(link, Some(process)) = &self.role {
                    exec::exited(&**link, process, code);
                }
            }
        }
        let stderr = self.exec.notices().map(|notices| BASE64_STANDARD.encode(notices));
        Ok(stderr.map(|stderr| frame(0, &json!({"event": {"data": {"stderr": stderr}}}))))
    }
}

/// The name of the stream that an event holds output of, and that output.
pub fn output(message: &Value) -> Option<(&str, Vec<u8>)> {
    let (name, text) = message.pointer("/event/data")?.as_object()?.iter().next()?;
    Some((name, BASE64_STANDARD.decode(text.as_str()?).ok()?))
}

/// Each exec has its own credentials, which others must not learn from the list.
fn as_the_agent_sent_them(mut reply: Reply) -> Response {
    let processes =
        reply.value.as_mut().and_then(|list| list.get_mut("processes")?.as_array_mut()).into_iter().flatten();
    for config in processes.filter_map(|process| process.get_mut("config")?.as_object_mut()) {
        guard::unwrap_command(config, "cmd", "args");
        if let Some(envs) = config.get_mut("envs").and_then(Value::as_object_mut) {
            guard::restore(envs);
            envs.retain(|name, _| !exec::is_credential_variable(name));
        }
    }
    reply.close()
}

/// A tag could name any process, so input must go by pid.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Selector {
    pid: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SendInput {
    process: Selector,
    #[serde(skip_serializing_if = "Option::is_none")]
    input: Option<Data>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Data {
    Stdin(String),
    Pty(String),
}

fn data(input: Option<&Data>) -> Result<Bytes, Refusal> {
    let Some(Data::Stdin(text) | Data::Pty(text)) = input else { return Ok(Bytes::new()) };
    BASE64_STANDARD.decode(text).map(Bytes::from).map_err(|_| Refusal::invalid("the input is not base64"))
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
enum InputEvent {
    Start { process: Selector },
    Data { input: Data },
    Keepalive {},
}

/// Each message of the stream is decided by itself, and a refused one ends the stream.
async fn stream_input(port: Port, head: Parts, body: Body) -> Result<Call, Refusal> {
    connect::expect(&head, connect::STREAM)?;
    let mut frames = Frames::new(body, CONTROL_LIMIT);
    let Some(first @ InputEvent::Start { process: Selector { pid } }) = next_event(&mut frames).await? else {
        return Err(Refusal::invalid("the stream's first message must name the process"));
    };
    let input = move |data| Input { process: pid.to_string(), data, eof: false };
    Ok(Call::new(Operation::SendInput { bytes: 0 }, async move |link| {
        let refused = Arc::new(Mutex::new(None));
        let rest = stream::try_unfold((link.clone(), frames), move |(link, mut frames)| async move {
            let Some(event) = next_event(&mut frames).await? else { return Ok(None) };
            match &event {
                InputEvent::Data { input: given } => drop(link.admit(input(data(Some(given))?).into()).await?),
                InputEvent::Start { .. } => return Err(Refusal::invalid("the stream names a second process")),
                InputEvent::Keepalive {} => {}
            }
            Ok(Some((frame(0, &event), (link, frames))))
        });
        let slot = refused.clone();
        let rest = rest.inspect(move |next| *slot.lock() = next.as_ref().err().cloned());
        let body = streamed(stream::iter([Ok(frame(0, &first))]).chain(rest));
        let reply = link.send(port.request(&*link, &head, head.uri.path(), body)?).await;
        let refused = refused.lock().take();
        refused.map_or(reply, Err).map(|reply| relay(reply, &[]))
    }))
}

async fn next_event(frames: &mut Frames) -> Result<Option<InputEvent>, Refusal> {
    frames.next().await?.map(|frame| json::parse(&Frame::only(frame.into_bytes())?.message())).transpose()
}
