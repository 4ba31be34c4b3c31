//! v0 commands, sessions and code.

use std::sync::Arc;

use sandgate_policies::{Exec, Operation};
use serde_json::{Value, json};

use super::sessions::{self, Step};
use super::{Env, inheriting, socket, wrapper};
use crate::daytona::ask::{Ask, text_in};
use crate::wire::json;
use crate::wire::socket::{Message, Script, Verdict};
use crate::{Call, Caller, Input, Link, Refusal, manage};

pub async fn decode(ask: Ask, rest: &[&str], caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let is_socket = ask.head.headers.contains_key("upgrade");
    match (ask.head.method.as_str(), rest) {
        ("POST", ["execute"]) => execute(ask, caller).await,
        ("POST", ["code-run"]) => run_code(ask),
        ("POST", ["session"]) => open_session(ask),
        ("DELETE", ["session", id]) => Ok(sessions::delete(ask, manage("delete-session"), id)),
        ("POST", ["session", id, "exec"]) => execute_in_session(ask, id, caller).await,
        ("POST", ["session", _, "command", id, "input"]) => {
            ask.only(&[], &["data"])?;
            // The daemon ends the input with a new line.
            let text: String = ask.get("data")?;
            let data = format!("{}\n", text.strip_suffix('\n').unwrap_or(&text)).into();
            Ok(ask.relayed(Input { process: process(id), data, eof: false }))
        }
        ("GET", ["session", .., "logs"]) if is_socket => {
            Ok(Call::new(Operation::Inspect, async move |link| socket::relay(link, ask, ()).await))
        }
        ("GET", ["session", .., "logs"]) => Ok(ask.relayed(Operation::Inspect)),
        ("GET", ["session", ..]) => Ok(Call::new(Operation::Inspect, async move |link| {
            ask.rewrite(&*link, async |reply| {
                note_exits(&*link, reply);
                sessions::restore(reply);
                Ok(())
            })
            .await
        })),
        ("POST", ["interpreter", "context"]) => {
            ask.only(&[], &["cwd", "language"])?;
            if ask.text("language")?.is_some_and(|language| language != "python") {
                return Err(Refusal::invalid("the v0 interpreter is governed for Python only"));
            }
            Ok(ask.relayed(manage("create-context")))
        }
        ("GET", ["interpreter", "context"]) => Ok(ask.relayed(Operation::Inspect)),
        ("DELETE", ["interpreter", "context", _]) => Ok(ask.relayed(manage("delete-context"))),
        ("GET", ["interpreter", "execute"]) => {
            ask.only(&[], &[])?;
            Ok(Call::new(Operation::Inspect, async move |link| socket::relay(link, ask, Interpreter::default()).await))
        }
        _ => Err(ask.unknown()),
    }
}

fn process(command: &str) -> String {
    format!("command:{command}")
}

async fn execute(mut ask: Ask, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    ask.only(&[], &["command", "cwd", "envs", "timeout"])?;
    let (line, mut env): (String, Env) = (ask.get("command")?, ask.get("envs")?);
    let (line, wrapped) = wrapper::unwrap(&line).unwrap_or((line, Env::new()));
    env.extend(wrapped);
    let exec = inheriting(Exec { cwd: ask.text("cwd")?, env, ..Exec::line(line) }, caller).await?;
    Ok(Call::new(Operation::Exec(exec), async move |link| {
        ask.add_env("envs", link.exec().env())?;
        ask.rewrite(&*link, async |reply| finish(&*link, reply, &["result"])).await
    }))
}

fn run_code(mut ask: Ask) -> Result<Call, Refusal> {
    ask.only(&[], &["code", "language", "argv", "envs", "timeout"])?;
    let mut operations =
        vec![Operation::RunCode { language: language(&ask.get::<String>("language")?)?, code: ask.get("code")? }];
    // The daemon starts the interpreter through a shell, which these could speak to.
    let (arguments, env) = (ask.get::<Vec<String>>("argv")?.join(" "), ask.get::<Env>("envs")?);
    if !env.is_empty() || arguments.contains(['$', '`', ';', '&', '|', '<', '>', '(', '\n']) {
        operations.push(Operation::Exec(Exec { env, ..Exec::line(format!("true {arguments}")) }));
    }
    Ok(Call::new(operations, async move |link| {
        ask.add_env("envs", link.exec().env())?;
        ask.rewrite(&*link, async |reply| finish(&*link, reply, &["result"])).await
    }))
}

pub fn language(name: &str) -> Result<String, Refusal> {
    match name {
        "python" | "javascript" | "typescript" => Ok(name.to_owned()),
        _ => Err(Refusal::invalid("the language must be python, javascript or typescript")),
    }
}

fn open_session(ask: Ask) -> Result<Call, Refusal> {
    ask.only(&[], &["sessionId"])?;
    let id: String = ask.get("sessionId")?;
    Ok(Call::new(manage("create-session"), async move |link| {
        let reply = ask.send(&*link).await?;
        if reply.status().is_success() {
            sessions::keep(&*link, &id, &Exec::line("")).await?;
        }
        Ok(reply)
    }))
}

async fn execute_in_session(mut ask: Ask, session: &str, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    ask.only(&[], &["command", "runAsync", "async", "suppressInputEcho"])?;
    let (line, is_async) = (ask.get::<String>("command")?, ask.get::<bool>("runAsync")? || ask.get("async")?);
    let step = Step::new(session, &line, is_async, caller).await?;
    Ok(Call::new(Operation::Exec(step.exec.clone()), async move |link| {
        ask.body.insert("command".into(), sessions::with_env(&line, &link.exec().env()).into());
        ask.rewrite(&*link, async |reply| {
            step.taken(&*link).await?;
            match text_in(reply, "cmdId").map(process).filter(|_| is_async) {
                Some(process) => link.exec().started(&process, false).await.map(|()| link.exec().await_exit(&process)),
                None => finish(&*link, reply, &["output", "stderr"]),
            }
        })
        .await
    }))
}

/// Notes a command's end, and adds the egress proxy's refusals to these outputs.
fn finish(link: &dyn Link, reply: &mut Value, outputs: &[&str]) -> Result<(), Refusal> {
    link.exec().printed(&mut || outputs.first().and_then(|name| text_in(reply, name)).unwrap_or_default().into());
    let notices = link.exec().notices().concat();
    link.exec().exited(reply.get("exitCode").and_then(Value::as_i64).unwrap_or(0) as i32);
    if let Some(fields) = reply.as_object_mut().filter(|_| !notices.is_empty()) {
        for name in outputs {
            let text = fields.get(*name).and_then(Value::as_str).unwrap_or_default();
            fields.insert((*name).to_owned(), format!("{text}{notices}").into());
        }
    }
    Ok(())
}

/// A background command's end shows only when the agent asks about it or its session.
fn note_exits(link: &dyn Link, reply: &Value) {
    let commands = reply.get("commands").and_then(Value::as_array).map_or(std::slice::from_ref(reply), Vec::as_slice);
    for command in commands {
        let exec = text_in(command, "id").and_then(|id| link.sandboxes().pending_exec(&process(id)));
        if let Some((exec, code)) = exec.zip(command.get("exitCode").and_then(Value::as_i64)) {
            exec.exited(code as i32);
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
            let mut run = Ask::own(crate::daytona::ask::Generation::V0, http::Method::GET, &[]);
            run.body = json::object(&message.clone().into_data())?;
            run.only(&[], &["code", "contextId", "envs", "timeout"])?;
            let part =
                link.admit(Operation::RunCode { language: "python".into(), code: run.get("code")? }.into()).await?;
            run.add_env("envs", part.exec().env())?;
            self.running = Some(part);
            Ok::<_, Refusal>(Value::from(run.body).to_string())
        };
        match admitted.await {
            Ok(message) => Verdict::Replace(message),
            Err(refusal) => {
                let error =
                    json!({"type": "error", "name": "PermissionError", "value": refusal.for_agent(), "traceback": ""});
                Verdict::Close(vec![Message::text(error.to_string())], refusal)
            }
        }
    }
}
