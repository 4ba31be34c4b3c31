//! v0 terminals.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sandgate_policies::{Command, Exec, Operation};
use serde_json::json;

use super::socket::Terminal;
use super::{Env, inheriting, sessions};
use crate::daytona::ask::{Ask, text_in};
use crate::wire::{Response, header, json};
use crate::{Call, Caller, Link, Refusal, manage};

const EXIT_PROTOCOL: &str = "X-Daytona-Pty-Exit-Control";
/// Followed by the terminal's variables, as JSON in base64.
const ENV_PROTOCOL: &str = "X-Daytona-Pty-Envs~";

pub async fn decode(ask: Ask, rest: &[&str], caller: &mut dyn Caller) -> Result<Call, Refusal> {
    match (ask.head.method.as_str(), rest) {
        ("POST", []) => create(ask, caller).await,
        ("GET", ["create-connect"]) => create_and_connect(ask, caller).await,
        ("GET", [id, "connect"]) => {
            ask.only(&[], &[])?;
            let terminal = Terminal::running(process(id));
            Ok(Call::new(Operation::Inspect, async move |link| attach(link, ask, None, terminal).await))
        }
        ("GET", [] | [_]) => Ok(Call::new(Operation::Inspect, async move |link| show(&*link, ask).await)),
        ("POST", [_, "resize"]) => Ok(Call::new(manage("resize"), async move |link| show(&*link, ask).await)),
        ("DELETE", [_]) => Ok(ask.relayed(manage("signal"))),
        _ => Err(ask.unknown()),
    }
}

fn process(id: &str) -> String {
    format!("terminal:{id}")
}

async fn shell(cwd: Option<String>, env: Env, caller: &mut dyn Caller) -> Result<Operation, Refusal> {
    let exec = Exec { cwd, env, interactive: true, ..Exec::new(Command::Argv(vec!["bash".into(), "-i".into()])) };
    Ok(Operation::Exec(inheriting(exec, caller).await?))
}

async fn create(mut ask: Ask, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    ask.only(&[], &["id", "cwd", "envs", "cols", "rows", "lazyStart"])?;
    Ok(Call::new(shell(ask.text("cwd")?, ask.get("envs")?, caller).await?, async move |link| {
        ask.add_env("envs", link.exec().env())?;
        ask.rewrite(&*link, async |reply| {
            let process = process(text_in(reply, "sessionId").unwrap_or_default());
            link.exec().started(&process, true).await.map(|()| link.exec().await_exit(&process))
        })
        .await
    }))
}

async fn create_and_connect(ask: Ask, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    ask.only(&["id", "cwd", "cols", "rows"], &[])?;
    let encoded = offered(&ask)?.find_map(|protocol| protocol.strip_prefix(ENV_PROTOCOL)).unwrap_or_default();
    let decoded = BASE64_URL_SAFE_NO_PAD
        .decode(encoded)
        .map_err(|_| Refusal::invalid("the terminal's variables are not base64"))?;
    let mut env: Env = json::parse(&decoded)?;
    let terminal =
        Terminal::starting(process(ask.query.get("id").ok_or_else(|| Refusal::invalid("the terminal has no id"))?));
    Ok(Call::new(shell(ask.query.get("cwd").map(String::from), env.clone(), caller).await?, async move |link| {
        env.extend(link.exec().env());
        let variables = (!env.is_empty())
            .then(|| format!("{ENV_PROTOCOL}{}", BASE64_URL_SAFE_NO_PAD.encode(json!(env).to_string())));
        attach(link, ask, variables, terminal).await
    }))
}

async fn attach(
    link: Arc<dyn Link>,
    ask: Ask,
    variables: Option<String>,
    terminal: Terminal,
) -> Result<Response, Refusal> {
    let exit = offered(&ask)?.any(|protocol| protocol == EXIT_PROTOCOL).then(|| EXIT_PROTOCOL.to_owned());
    terminal.relay(link, ask, exit.into_iter().chain(variables).collect()).await
}

fn offered(ask: &Ask) -> Result<impl Iterator<Item = &str>, Refusal> {
    Ok(header(&ask.head.headers, "sec-websocket-protocol")?.unwrap_or_default().split(',').map(str::trim))
}

async fn show(link: &dyn Link, ask: Ask) -> Result<Response, Refusal> {
    ask.rewrite(link, async |reply| {
        sessions::restore(reply);
        Ok(())
    })
    .await
}
