//! v0 terminals.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sandgate_policies::{Command, Exec, Operation};
use serde_json::json;

use super::socket::Terminal;
use super::{inheriting, sessions};
use crate::daytona::api::{DaytonaRequest, text_in};
use crate::daytona::guest::launch_shell;
use crate::drivers::exec::Env;
use crate::drivers::guard;
use crate::wire::{Response, header, json};
use crate::{Call, Caller, Link, Refusal, manage};

const EXIT_PROTOCOL: &str = "X-Daytona-Pty-Exit-Control";
/// Followed by the terminal's variables, as JSON in base64.
const ENV_PROTOCOL: &str = "X-Daytona-Pty-Envs~";

pub async fn decode(request: DaytonaRequest, rest: &[&str], caller: &mut dyn Caller) -> Result<Call, Refusal> {
    match (request.head.method.as_str(), rest) {
        ("POST", []) => create(request, caller).await,
        ("GET", ["create-connect"]) => create_and_connect(request, caller).await,
        ("GET", [id, "connect"]) => {
            request.only(&[], &[])?;
            let terminal = Terminal::running(process(id));
            Ok(Call::new(Operation::Inspect, async move |link| attach(link, request, None, terminal).await))
        }
        ("GET", [] | [_]) => Ok(Call::new(Operation::Inspect, async move |link| show(&*link, request).await)),
        ("POST", [_, "resize"]) => Ok(Call::new(manage("resize"), async move |link| show(&*link, request).await)),
        ("DELETE", [_]) => Ok(request.relayed(manage("signal"))),
        _ => Err(request.unknown_route()),
    }
}

fn process(id: &str) -> String {
    format!("terminal:{id}")
}

async fn shell(cwd: Option<String>, env: Env, caller: &mut dyn Caller) -> Result<Operation, Refusal> {
    let exec = Exec { cwd, env, interactive: true, ..Exec::new(Command::Argv(vec!["bash".into(), "-i".into()])) };
    Ok(Operation::Exec(inheriting(exec, caller).await?))
}

async fn create(mut request: DaytonaRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    request.only(&[], &["id", "cwd", "envs", "cols", "rows", "lazyStart"])?;
    let operation = shell(request.text("cwd")?, request.get_or_default("envs")?, caller).await?;
    let call = Call::new(operation, async move |link| {
        let exec = request.launch_shell(&*link, true)?;
        request
            .rewrite(&*link, async |reply| {
                let process = process(text_in(reply, "sessionId").unwrap_or_default());
                exec.detached(&process, true).await
            })
            .await
    });
    Ok(call.taking_guard())
}

async fn create_and_connect(request: DaytonaRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    request.only(&["id", "cwd", "cols", "rows"], &[])?;
    let encoded = offered(&request)?.find_map(|protocol| protocol.strip_prefix(ENV_PROTOCOL)).unwrap_or_default();
    let decoded = BASE64_URL_SAFE_NO_PAD
        .decode(encoded)
        .map_err(|_| Refusal::invalid("the terminal's variables are not base64"))?;
    let env: Env = json::parse(&decoded)?;
    let terminal =
        Terminal::starting(process(request.query.get("id").ok_or_else(|| Refusal::invalid("the terminal has no id"))?));
    let operation = shell(request.query.get("cwd").map(String::from), env.clone(), caller).await?;
    let call = Call::new(operation, async move |link| {
        let mut env = launch_shell(&*link, env, true)?.env;
        guard::shorten(&mut env);
        let variables = (!env.is_empty())
            .then(|| format!("{ENV_PROTOCOL}{}", BASE64_URL_SAFE_NO_PAD.encode(json!(env).to_string())));
        attach(link, request, variables, terminal).await
    });
    Ok(call.taking_guard())
}

async fn attach(
    link: Arc<dyn Link>,
    request: DaytonaRequest,
    variables: Option<String>,
    terminal: Terminal,
) -> Result<Response, Refusal> {
    let exit = offered(&request)?.any(|protocol| protocol == EXIT_PROTOCOL).then(|| EXIT_PROTOCOL.to_owned());
    terminal.relay(link, request, exit.into_iter().chain(variables).collect()).await
}

fn offered(request: &DaytonaRequest) -> Result<impl Iterator<Item = &str>, Refusal> {
    Ok(header(&request.head.headers, "sec-websocket-protocol")?.unwrap_or_default().split(',').map(str::trim))
}

async fn show(link: &dyn Link, request: DaytonaRequest) -> Result<Response, Refusal> {
    request
        .rewrite(link, async |reply| {
            sessions::restore(reply);
            Ok(())
        })
        .await
}
