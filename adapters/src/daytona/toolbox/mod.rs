//! The toolbox's routes.

mod commands;
mod files;
mod git;
mod output;
mod processes;
mod refused;
mod screened;
mod sessions;
mod shell;
mod socket;
mod terminals;
mod wrapper;

use http::Method;
use sandgate_policies::{Exec, Operation};
use serde_json::json;

use super::api::{DaytonaRequest, Endpoint, Generation};
use super::guest::withhold_early_variables;
use crate::drivers::exec::Env;
use crate::wire::{Request, json};
use crate::{Call, Caller, Link, Refusal, manage};

/// Where the variables set by `POST /env` are kept, which later commands inherit.
pub const CHANGED_ENV: &str = "env";

pub async fn decode(
    generation: Generation,
    rest: &str,
    request: Request,
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    let (id, path) =
        rest.split_once('/').ok_or_else(|| Refusal::unknown_route(request.method(), request.uri().path()))?;
    let sandbox = caller.select(id).await?;
    generation.check(&sandbox.id)?;
    let (mut request, body) = Endpoint { generation, toolbox: Some(sandbox.id.clone()) }.parse(path, request)?;
    if request.path.iter().any(|part| part.contains(['/', '\\'])) {
        // The daemon decodes a path before it picks the route.
        return Err(Refusal::invalid("a part of the URL's path holds an encoded slash"));
    }
    let path = request.path.clone();
    let path: Vec<&str> = path.iter().map(String::as_str).collect();
    if let ("POST", ["files", "upload" | "upload-v2" | "bulk-upload"]) = (request.head.method.as_str(), path.as_slice())
    {
        return files::upload(request, sandbox, body).await;
    }
    request.read(body).await?;
    if let Some(call) = refused::later_call(&request, &path, caller).await? {
        return Ok(call);
    }
    match (generation, request.head.method.as_str(), path.as_slice()) {
        (_, _, ["files", rest @ ..]) => files::decode(request, sandbox, rest),
        (_, _, ["lsp", _]) => files::language_server(request),
        (_, _, ["git", rest @ ..]) => {
            git::decode(request, rest, caller).await.map(|call| screened::output(call, false))
        }
        (Generation::V0, _, ["process", "pty", rest @ ..]) => terminals::decode(request, rest, caller).await,
        (Generation::V0, _, ["process", rest @ ..]) => {
            commands::decode(request, rest, caller).await.map(|call| screened::output(call, false))
        }
        (Generation::V2, _, ["processes" | "processes:kill" | "sessions", ..]) => {
            let is_base64 = request.query.get("encoding") == Some("base64");
            processes::decode(request, &path, caller).await.map(|call| screened::output(call, is_base64))
        }
        (_, "POST", ["env"]) => change_env(request, caller).await,
        (
            _,
            "GET",
            ["version" | "user-home-dir" | "work-dir"] | ["port", ..] | ["system", "metrics"] | ["docker", "status"],
        ) => Ok(request.relayed(Operation::Inspect)),
        (_, "POST", ["volumes", _, "pull"]) => Ok(request.relayed(manage("pull-volume"))),
        // A keyboard can type any command, and a screen can show any file.
        (_, _, ["computeruse", ..]) => {
            let operation = request.manage_provider();
            Ok(request.relayed(operation))
        }
        (_, _, ["mcp" | "init", ..]) => {
            Err(Refusal::forbidden("this route of the sandbox's daemon would lead around policy"))
        }
        _ => Err(request.unknown_route()),
    }
}

/// `exec` with the variables that earlier calls set for the whole sandbox.
async fn inheriting(mut exec: Exec, caller: &mut dyn Caller) -> Result<Exec, Refusal> {
    exec.env = changed_env(caller).await?.into_iter().chain(exec.env).collect();
    Ok(exec)
}

async fn changed_env(caller: &mut dyn Caller) -> Result<Env, Refusal> {
    json::parse(caller.secret(CHANGED_ENV).await?.unwrap_or_default().as_bytes())
}

/// Decided as a command that does nothing with those variables, so that rules about `env_names` apply.
async fn change_env(mut request: DaytonaRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let field = request.generation().pick("set", "env");
    request.only(&[], &[field, "unset", "unsetValuePrefix"])?;
    let (set, unset): (Env, Vec<String>) = (request.get_or_default(field)?, request.get_or_default("unset")?);
    let mut env = changed_env(caller).await?;
    env.retain(|name, _| !unset.contains(name));
    env.extend(set.clone());
    if caller.has_guard() {
        withhold_early_variables(&mut request, field)?;
    }
    let operations = vec![manage("set-env"), Operation::Exec(Exec { env: set, ..Exec::line("true") })];
    Ok(Call::new(operations, async move |link| {
        link.sandboxes().store_secrets([(CHANGED_ENV.to_owned(), json!(env).to_string())].into()).await?;
        request.send(&*link).await
    }))
}

/// For a v2 call that starts a process but has no field for its variables.
async fn lend_env(link: &dyn Link, request: &DaytonaRequest, env: Env) -> Result<(), Refusal> {
    if env.is_empty() {
        return Ok(());
    }
    let mut change = DaytonaRequest::internal_to(request.api.clone(), Method::POST, &["env"]);
    change.set("env", json!(env));
    change.fetch(link).await.map(drop)
}
