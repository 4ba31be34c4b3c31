//! v2 processes: commands, terminals, shell sessions and code.

use base64::prelude::{BASE64_STANDARD, Engine};
use sandgate_policies::{Command, Exec, Operation};
use serde_json::Value;

use super::commands::language;
use super::output::{self, observe};
use super::sessions::{self, SessionCommand};
use super::shell::ShellCall;
use super::socket::Terminal;
use super::{inheriting, lend_env, refused};
use crate::daytona::api::{DaytonaRequest, text_in};
use crate::daytona::guest::withhold_early_variables;
use crate::drivers::exec::{self, Env, Execution, Launch};
use crate::wire::Response;
use crate::{Call, Caller, Input, Link, Refusal, manage};

const FIELDS: [&str; 17] = [
    "argv",
    "code",
    "cwd",
    "env",
    "keepLogs",
    "kind",
    "language",
    "login",
    "name",
    "sessionId",
    "shell",
    "shellCommand",
    "stdin",
    "tag",
    "terminal",
    "timeoutMs",
    "user",
];

pub async fn decode(request: DaytonaRequest, path: &[&str], caller: &mut dyn Caller) -> Result<Call, Refusal> {
    match (request.head.method.as_str(), path) {
        // A session is no command, and nothing would read its output.
        ("POST", ["processes"]) if request.text("kind")?.as_deref() == Some("session") => start(request, caller).await,
        ("POST", ["processes"]) => {
            let or_refused = refused::process(&request);
            start(request, caller).await.map(or_refused)
        }
        ("GET", ["processes"]) => Ok(output::inspect(request, None)),
        ("GET", ["processes", id] | ["processes", id, "wait" | "logs"]) => {
            Ok(output::inspect(request, Some((*id).to_owned())))
        }
        ("POST", ["processes", id, "stdin"]) => {
            request.only(&[], &["data", "encoding", "eof"])?;
            let text: String = request.get_or_default("data")?;
            let data = match request.text("encoding")?.as_deref() {
                Some("base64") => {
                    BASE64_STANDARD.decode(text).map_err(|_| Refusal::invalid("the input is not base64"))?
                }
                None | Some("text") => text.into(),
                Some(_) => return Err(Refusal::invalid("the encoding must be text or base64")),
            };
            let input =
                Input { process: by_id(id, caller).await?, data: data.into(), eof: request.get_or_default("eof")? };
            Ok(request.relayed(input))
        }
        ("GET", ["processes", id, "attach"]) => {
            request.only(&["cursor"], &[])?;
            let terminal = Terminal::running(by_id(id, caller).await?);
            Ok(Call::new(Operation::Inspect, async move |link| terminal.relay(link, request, Vec::new()).await))
        }
        ("POST", ["processes", _, "signals"] | ["processes:kill"]) => Ok(request.relayed(manage("signal"))),
        ("POST", ["processes", _, "resize"]) => Ok(request.relayed(manage("resize"))),
        ("DELETE", ["processes", id]) => Ok(sessions::delete(request, manage("signal"), id)),
        ("POST", ["sessions"]) => open_context(request),
        ("GET", ["sessions"]) => Ok(request.relayed(Operation::Inspect)),
        ("DELETE", ["sessions", _]) => Ok(request.relayed(manage("delete-context"))),
        _ => Err(request.unknown_route()),
    }
}

/// A name can pass from one process to another, so input must go by id.
async fn by_id(process: &str, caller: &mut dyn Caller) -> Result<String, Refusal> {
    match caller.secret(&name_key(process)).await? {
        Some(_) => Err(Refusal::invalid("address the process by its id, not by its name")),
        None => Ok(process.to_owned()),
    }
}

fn name_key(name: &str) -> String {
    format!("named:{name}")
}

async fn start(mut request: DaytonaRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    request.only(&["waitMs", "logs"], &FIELDS)?;
    let (argv, line, code): (Option<Vec<String>>, Option<String>, Option<String>) =
        (request.get_or_default("argv")?, request.get_or_default("shellCommand")?, request.get_or_default("code")?);
    let kind = request.text("kind")?.unwrap_or(if code.is_some() { "code" } else { "exec" }.into());
    let (shell, interactive) =
        (request.text("shell")?, kind == "pty" || request.text("stdin")?.as_deref() == Some("open"));
    let program = || shell.clone().unwrap_or("bash".into());
    let command = match (kind.as_str(), argv, line, code, request.text("sessionId")?) {
        ("code", None, None, Some(code), context) => return run_code(request, code, context, caller).await,
        ("exec", None, Some(line), None, Some(session)) => {
            return run_in_session(request, line, &session, interactive, caller).await;
        }
        ("exec" | "pty", Some(argv), None, None, None) if shell.is_none() => exec::argv(argv)?,
        ("exec" | "pty", None, Some(line), None, None) if shell.is_none() => Command::Line(line),
        ("exec" | "pty", None, Some(line), None, None) => Command::Argv(vec![program(), "-c".into(), line]),
        ("pty", None, None, None, None) => Command::Argv(vec![program(), "-i".into()]),
        ("session", None, None, None, None) => Command::Argv(vec![program(), "-c".into(), "true".into()]),
        _ => return Err(Refusal::invalid("a process takes one of argv, shellCommand and code, as fits its kind")),
    };
    let exec = Exec {
        command,
        user: request.text("user")?,
        cwd: request.text("cwd")?,
        env: request.get_or_default("env")?,
        interactive,
    };
    if kind == "session" {
        // Its shell runs outside the guard, so it must be the daemon's own and read nothing of the agent's.
        if caller.has_guard() {
            withhold_early_variables(&mut request, "env")?;
            request.body.retain(|name, _| name != "shell" && name != "login");
        }
        let operations = vec![manage("create-session"), Operation::Exec(inheriting(exec.clone(), caller).await?)];
        return Ok(Call::new(operations, async move |link| {
            reserve_name(&*link, &request).await?;
            request
                .rewrite(&*link, async |reply| {
                    sessions::save(&*link, text_in(reply, "id").unwrap_or_default(), &exec).await
                })
                .await
        }));
    }
    let call = Call::new(Operation::Exec(inheriting(exec, caller).await?), async move |link| {
        let exec = launch(&*link, &mut request)?;
        send(&*link, request, exec).await
    });
    Ok(call.taking_guard())
}

async fn run_in_session(
    mut request: DaytonaRequest,
    line: String,
    session: &str,
    interactive: bool,
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    if ["cwd", "env", "shell", "user"].iter().any(|name| request.body.get(*name).is_some_and(|value| !value.is_null()))
    {
        return Err(Refusal::invalid("a command in a session takes no cwd, env, shell or user"));
    }
    let step = SessionCommand::new(session, &line, interactive, caller).await?;
    let call = Call::new(Operation::Exec(step.exec.clone()), async move |link| {
        let exec = sessions::launch(&*link, &mut request, "shellCommand", line);
        let reply = send(&*link, request, exec).await?;
        if reply.status().is_success() {
            step.ran(&*link).await?;
        }
        Ok(reply)
    });
    Ok(call.taking_guard())
}

async fn run_code(
    request: DaytonaRequest,
    code: String,
    context: Option<String>,
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    let stored = match &context {
        Some(id) => caller.secret(&context_key(id)).await?,
        None => None,
    };
    // A context that the gateway did not see made can only be one that the daemon named after its language.
    let own = stored.or_else(|| Some(context.as_ref()?.strip_prefix("code-")?.to_owned()));
    let language = match (own, request.text("language")?, &context) {
        (Some(own), Some(asked), _) if own != asked => {
            return Err(Refusal::invalid("the language is not the context's"));
        }
        (Some(name), _, _) | (None, Some(name), None) => language(&name)?,
        _ => return Err(Refusal::invalid("code needs a language, or a context that was made through this gateway")),
    };
    // An interpreter's variables are fixed when it starts, so it gets the proxy credential of the sandbox as a whole.
    let env = caller.network(None)?.proxy.map(|proxy| proxy.env()).unwrap_or_default();
    Ok(Call::new(with_variables(Operation::RunCode { language, code }, &request)?, async move |link| {
        lend_env(&*link, &request, env).await?;
        send(&*link, request, Execution::of(&*link)).await
    }))
}

fn open_context(request: DaytonaRequest) -> Result<Call, Refusal> {
    request.only(&[], &["id", "kernel", "cwd", "env"])?;
    let kernel = language(&request.get_or_default::<String>("kernel")?)?;
    if request
        .text("id")?
        .as_deref()
        .and_then(|id| id.strip_prefix("code-"))
        .is_some_and(|name| name != kernel && language(name).is_ok())
    {
        return Err(Refusal::invalid("that id belongs to another language's context"));
    }
    Ok(Call::new(with_variables(manage("create-context"), &request)?, async move |link| {
        request
            .rewrite(&*link, async |reply| {
                let kernel = text_in(reply, "kernel").unwrap_or(&kernel).to_owned();
                link.sandboxes()
                    .store_secrets([(context_key(text_in(reply, "id").unwrap_or_default()), kernel)].into())
                    .await
            })
            .await
    }))
}

fn context_key(id: &str) -> String {
    format!("context:{id}")
}

/// An interpreter's own variables are decided as those of a command that does nothing.
fn with_variables(operation: Operation, request: &DaytonaRequest) -> Result<Vec<Operation>, Refusal> {
    let env: Env = request.get_or_default("env")?;
    let variables = (!env.is_empty()).then(|| Operation::Exec(Exec { env, ..Exec::line("true") }));
    Ok([operation].into_iter().chain(variables).collect())
}

async fn reserve_name(link: &dyn Link, request: &DaytonaRequest) -> Result<(), Refusal> {
    link.sandboxes()
        .store_secrets(request.text("name")?.map(|name| (name_key(&name), "yes".into())).into_iter().collect())
        .await
}

/// A terminal may name no command, and then has the daemon's shell.
fn launch(link: &dyn Link, request: &mut DaytonaRequest) -> Result<Execution, Refusal> {
    if let Some(argv) = request.get::<Vec<String>>("argv")? {
        let Launch { command, exec, .. } = request.launch(link, argv, "env")?;
        if exec.is_guarded() {
            request.body.remove("login");
        }
        request.set("argv", command);
        return Ok(exec);
    }
    let login = request.body.get("login") == Some(&true.into());
    let call = ShellCall { shell: request.text("shell")?, login, line: request.get("shellCommand")? };
    let Launch { command, exec, .. } = request.launch(link, call, "env")?;
    if exec.is_guarded() {
        command.put_in(&mut request.body);
    }
    Ok(exec)
}

async fn send(link: &dyn Link, request: DaytonaRequest, exec: Execution) -> Result<Response, Refusal> {
    reserve_name(link, &request).await?;
    request
        .rewrite(link, async |reply: &mut Value| {
            let id = text_in(reply, "id")
                .ok_or_else(|| Refusal::failed("the provider's reply names no process"))?
                .to_owned();
            if text_in(reply, "state") != Some("terminal") {
                exec.started(&id, request.text("kind")?.as_deref() == Some("pty")).await?;
            }
            exec.await_exit(&id);
            observe(link, &id, reply).await
        })
        .await
}
