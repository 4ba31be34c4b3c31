//! v0 commands, sessions and code.

use std::sync::Arc;

use sandgate_policies::{Exec, Operation};
use serde_json::{Value, json};

use super::sessions::{self, SessionCommand};
use super::shell::ShellCall;
use super::{inheriting, refused, socket, wrapper};
use crate::daytona::api::{DaytonaRequest, Generation, text_in};
use crate::drivers::exec::{self, AsIs, Env, Execution, Launch};
use crate::drivers::refused::{ERROR_NAME, as_result};
use crate::wire::socket::{Message, Script, Verdict};
use crate::wire::{json, scoped};
use crate::{Call, Caller, Input, Link, Refusal, manage};

pub async fn decode(request: DaytonaRequest, rest: &[&str], caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let is_socket = request.head.headers.contains_key("upgrade");
    match (request.head.method.as_str(), rest) {
        ("POST", ["execute"]) => execute(request, caller).await,
        ("POST", ["code-run"]) => run_code(request),
        ("POST", ["session"]) => open_session(request),
        ("DELETE", ["session", id]) => Ok(sessions::delete(request, manage("delete-session"), id)),
        ("POST", ["session", id, "exec"]) => execute_in_session(request, id, caller).await,
        ("POST", ["session", _, "command", id, "input"]) => {
            request.only(&[], &["data"])?;
            // The daemon ends the input with a new line.
            let text: String = request.get_or_default("data")?;
            let data = format!("{}\n", text.strip_suffix('\n').unwrap_or(&text)).into();
            Ok(request.relayed(Input { process: process(id), data, eof: false }))
        }
        ("GET", ["session", .., "logs"]) if is_socket => {
            Ok(Call::new(Operation::Inspect, async move |link| socket::relay(link, request, ()).await))
        }
        ("GET", ["session", .., "logs"]) => Ok(request.relayed(Operation::Inspect)),
        ("GET", ["session", ..]) => Ok(Call::new(Operation::Inspect, async move |link| {
            request
                .rewrite(&*link, async |reply| {
                    report_exits(&*link, reply);
                    sessions::restore(reply);
                    Ok(())
                })
                .await
        })),
        ("POST", ["interpreter", "context"]) => {
            request.only(&[], &["cwd", "language"])?;
            if request.text("language")?.is_some_and(|language| language != "python") {
                return Err(Refusal::invalid("the v0 interpreter is governed for Python only"));
            }
            Ok(request.relayed(manage("create-context")))
        }
        ("GET", ["interpreter", "context"]) => Ok(request.relayed(Operation::Inspect)),
        ("DELETE", ["interpreter", "context", _]) => Ok(request.relayed(manage("delete-context"))),
        ("GET", ["interpreter", "execute"]) => {
            request.only(&[], &[])?;
            Ok(Call::new(Operation::Inspect, async move |link| {
                socket::relay(link, request, Interpreter::default()).await
            }))
        }
        _ => Err(request.unknown_route()),
    }
}

fn process(command: &str) -> String {
    format!("command:{command}")
}

async fn execute(mut request: DaytonaRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    request.only(&[], &["command", "cwd", "envs", "timeout"])?;
    let sent: String = request.get_or_default("command")?;
    let mut env: Env = request.get_or_default("envs")?;
    let (line, wrapped) = wrapper::unwrap(&sent).unwrap_or_else(|| (sent.clone(), Env::new()));
    env.extend(wrapped);
    let exec = inheriting(Exec { cwd: request.text("cwd")?, env, ..Exec::line(line) }, caller).await?;
    let call = Call::new(Operation::Exec(exec), async move |link| {
        let sent = ShellCall { line: Some(sent), ..ShellCall::default() };
        let Launch { command, exec, .. } = request.launch(&*link, sent, "envs")?;
        request.set("command", in_bash(&command.line.unwrap_or_default()));
        Ok(request.open(&*link).await?.edited(|reply| finish(&exec, reply, &["result"])))
    });
    Ok(call.taking_guard().or_result(refused::result))
}

/// Policy reads a line as bash, and the daemon prefers zsh where the image has it. The daemon gives its shell a line as
/// input, whatever its length, and so does this.
fn in_bash(line: &str) -> String {
    let end = format!("END_{}", scoped("", line));
    format!("exec \"$([ -x /bin/bash ] && echo /bin/bash || echo /bin/sh)\" <<'{end}'\n{line}\n{end}\n")
}

fn run_code(mut request: DaytonaRequest) -> Result<Call, Refusal> {
    request.only(&[], &["code", "language", "argv", "envs", "timeout"])?;
    let mut operations = vec![Operation::RunCode {
        language: language(&request.get_or_default::<String>("language")?)?,
        code: request.get_or_default("code")?,
    }];
    // The daemon starts the interpreter through a shell, which these could speak to.
    let (arguments, env) =
        (request.get_or_default::<Vec<String>>("argv")?.join(" "), request.get_or_default::<Env>("envs")?);
    if !env.is_empty() || arguments.contains(['$', '`', ';', '&', '|', '<', '>', '(', '\n']) {
        operations.push(Operation::Exec(Exec { env, ..Exec::line(format!("true {arguments}")) }));
    }
    let call = Call::new(operations, async move |link| {
        let exec = request.launch_shell(&*link, false)?;
        Ok(request.open(&*link).await?.edited(|reply| finish(&exec, reply, &["result"])))
    });
    Ok(call.taking_guard().or_result(refused::result))
}

pub fn language(name: &str) -> Result<String, Refusal> {
    match name {
        "python" | "javascript" | "typescript" => Ok(name.to_owned()),
        _ => Err(Refusal::invalid("the language must be python, javascript or typescript")),
    }
}

fn open_session(request: DaytonaRequest) -> Result<Call, Refusal> {
    request.only(&[], &["sessionId"])?;
    let id: String = request.get_or_default("sessionId")?;
    Ok(Call::new(manage("create-session"), async move |link| {
        let reply = request.send(&*link).await?;
        if reply.status().is_success() {
            sessions::save(&*link, &id, &Exec::line("")).await?;
        }
        Ok(reply)
    }))
}

async fn execute_in_session(
    mut request: DaytonaRequest,
    session: &str,
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    request.only(&[], &["command", "runAsync", "async", "suppressInputEcho"])?;
    let (line, is_async) = (
        request.get_or_default::<String>("command")?,
        request.get_or_default::<bool>("runAsync")? || request.get_or_default("async")?,
    );
    let step = SessionCommand::new(session, &line, is_async, caller).await?;
    let call = Call::new(Operation::Exec(step.exec.clone()), async move |link| {
        let exec = sessions::launch(&*link, &mut request, "command", line);
        request
            .rewrite(&*link, async |reply| {
                step.ran(&*link).await?;
                match text_in(reply, "cmdId").map(process).filter(|_| is_async) {
                    Some(process) => exec.detached(&process, false).await?,
                    None => finish(&exec, reply, &["output", "stderr"]),
                }
                Ok(())
            })
            .await
    });
    Ok(refused::in_session(call.taking_guard(), is_async))
}

/// Reports a command's output and end, and adds the egress proxy's refusals to these outputs.
fn finish(exec: &Execution, reply: &mut Value, outputs: &[&str]) {
    exec.output(|| outputs.first().and_then(|name| text_in(reply, name)).unwrap_or_default().to_owned());
    let notices = exec.finish(reply.get("exitCode").and_then(Value::as_i64).unwrap_or(0));
    if let (Some(fields), Some(notices)) = (reply.as_object_mut(), notices) {
        for name in outputs {
            let text = fields.get(*name).and_then(Value::as_str).unwrap_or_default();
            fields.insert((*name).to_owned(), format!("{text}{notices}").into());
        }
    }
}

/// A background command's end shows only when the agent asks about it or its session.
fn report_exits(link: &dyn Link, reply: &Value) {
    let commands = reply.get("commands").and_then(Value::as_array).map_or(std::slice::from_ref(reply), Vec::as_slice);
    for command in commands {
        if let Some((id, code)) = text_in(command, "id").zip(command.get("exitCode").and_then(Value::as_i64)) {
            exec::exited(link, &process(id), code);
        }
    }
}

/// The interpreter's socket, on which each message is a piece of code.
#[derive(Default)]
struct Interpreter {
    /// Held until the socket closes, as its proxy credential lasts no longer.
    running: Option<Arc<dyn Link>>,
}

impl Script for Interpreter {
    async fn decide(&mut self, link: &dyn Link, message: &Message) -> Verdict {
        let admitted = async {
            let mut run = Generation::V0.internal(http::Method::GET, &[]);
            run.body = json::object(&message.clone().into_data())?;
            run.only(&[], &["code", "contextId", "envs", "timeout"])?;
            let part = link
                .admit(Operation::RunCode { language: "python".into(), code: run.get_or_default("code")? }.into())
                .await?;
            run.launch(&*part, AsIs, "envs")?;
            self.running = Some(part);
            Ok::<_, Refusal>(Value::from(run.body).to_string())
        };
        match admitted.await {
            Ok(message) => Verdict::Replace(message),
            Err(refusal) => {
                let error = json!({"type": "error", "name": ERROR_NAME, "value": refusal.for_agent(), "traceback": ""});
                match as_result(link, &refusal) {
                    Some(_) => Verdict::Finish(Message::text(error.to_string())),
                    None => Verdict::Close(vec![Message::text(error.to_string())], refusal),
                }
            }
        }
    }
}
