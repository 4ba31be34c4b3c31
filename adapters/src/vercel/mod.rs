//! Vercel Sandbox. A sandbox has a name, and runs as one session after another; commands and files go to a session.

mod commands;
mod internal_calls;
mod network;
mod sandboxes;

use std::sync::Arc;

use async_trait::async_trait;
use http::request::Parts;
use sandgate_policies::{Access, Operation, Sandbox};
use serde_json::json;

use crate::drivers::firewall::Firewall;
use crate::wire::archive::Archive;
use crate::wire::rest::{self, JsonRequest};
use crate::wire::{Body, Query, Request, Response, empty, header, json, relay, secret_header};
use crate::{Account, Adapter, Call, Caller, Description, Kind, Network, Recognised, Refusal, Site, manage, names};

const KIND: &str = "vercel";
const SANDBOXES: &str = "/v2/sandboxes";

pub struct Vercel;

#[async_trait]
impl Adapter for Vercel {
    fn describe(&self) -> Description<'_> {
        Description {
            kind: KIND,
            default_api_url: "https://api.vercel.com",
            gaps: &["ports", "dns"],
            options: &["team_id", "project_id"],
        }
    }

    fn check_create(&self, _: &str, network: &Network, account: &Account) -> Result<(), Refusal> {
        own_query(account)?;
        network::VercelFirewall.render(network, account).map(drop)
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        rest::recognise(KIND, head, site, refuse)
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        let (head, body) = request.into_parts();
        let mut request = JsonRequest::new(KIND, head)?;
        let (method, path) = (request.head.method.clone(), request.path.clone());
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        if let ["v2", "sandboxes", "sessions", session, rest @ ..] = path.as_slice() {
            let sandbox = select_owner_of(caller, "session", session).await?;
            return in_session(request, body, rest, sandbox, caller).await;
        }
        request.read(body).await?;
        let (operation, query): (_, &[&str]) = match (method.as_str(), path.as_slice()) {
            ("POST", ["v3", "sandboxes"]) => return sandboxes::create(request, None, caller).await,
            ("GET", ["v2", "sandboxes"]) => return sandboxes::list(request, caller),
            (_, ["v2", "sandboxes", "drives", ..] | ["v2", "sandboxes", "snapshots", "tree"]) => {
                return Err(request.unknown_route());
            }
            ("GET", ["v2", "sandboxes", "sessions" | "snapshots"]) => {
                let name = request
                    .query
                    .get("name")
                    .ok_or_else(|| Refusal::forbidden("name the sandbox to list these for"))?;
                let id = names::select(caller, name).await?.id.clone();
                request.query.0.insert("name".into(), id);
                (Operation::Inspect, &["name", "limit", "cursor", "sortOrder"])
            }
            (method @ ("GET" | "DELETE"), ["v2", "sandboxes", "snapshots", snapshot]) => {
                select_owner_of(caller, "snapshot", snapshot).await?;
                (if method == "GET" { Operation::Inspect } else { manage("delete-snapshot") }, &[])
            }
            (method, ["v2", "sandboxes", name, rest @ ..]) => {
                let sandbox = names::select(caller, name).await?;
                request.set_path_part(2, &sandbox.id);
                return match (method, rest) {
                    ("POST", ["fork"]) => sandboxes::create(request, Some(sandbox), caller).await,
                    ("GET" | "DELETE", []) => sandboxes::get_or_delete(request, sandbox.id.clone(), caller),
                    ("PATCH", []) => sandboxes::update(request, sandbox.id.clone(), caller),
                    _ => Err(request.unknown_route()),
                };
            }
            _ => return Err(request.unknown_route()),
        };
        confine(&mut request, caller, query, &[])?;
        Ok(request.relayed(operation))
    }
}

async fn in_session(
    mut request: JsonRequest,
    body: Body,
    rest: &[&str],
    sandbox: Arc<Sandbox>,
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    let method = request.head.method.clone();
    if (method.as_str(), rest) == ("POST", &["fs", "write"]) {
        confine(&mut request, caller, &[], &[])?;
        return upload(request, body).await;
    }
    request.read(body).await?;
    let (operation, fields): (_, &[&str]) = match (method.as_str(), rest) {
        (_, ["cmd", rest @ ..]) => return commands::decode(request, rest, sandbox.home.clone(), caller).await,
        ("POST", ["network-policy"]) => return network::update_session(request, sandbox.id.clone(), caller),
        ("POST", ["fs", verb @ ("read" | "mkdir")]) => {
            confine(&mut request, caller, &[], &["path", "cwd", "recursive"])?;
            let access = if *verb == "read" { Access::Read } else { Access::Write };
            let (path, base): (String, Option<String>) = (request.required("path")?, request.get("cwd")?);
            request.set("path", sandbox.decided_path(None, base.as_deref(), &path));
            return Ok(request.relayed(Operation::File { access, path, user: None, base, bytes: None }));
        }
        ("GET", []) => (Operation::Inspect, &[]),
        ("POST", ["stop"]) => (manage("pause"), &[]),
        ("POST", ["extend-timeout"]) => (manage("extend"), &["duration"]),
        ("POST", ["snapshot"]) => (Operation::Snapshot, &["expiration"]),
        ("POST", ["interactive"]) => {
            return Err(Refusal::forbidden(
                "an interactive session leads around the gateway; run a command with stdin",
            ));
        }
        _ => return Err(request.unknown_route()),
    };
    confine(&mut request, caller, &[], fields)?;
    Ok(Call::new(operation, async move |link| {
        sandboxes::disguise(&*link, &sandbox.id, request.send(&*link).await?).await
    }))
}

async fn upload(request: JsonRequest, body: Body) -> Result<Call, Refusal> {
    let base = header(&request.head.headers, "x-cwd")?.filter(|base| base.starts_with('/'));
    let base = base.ok_or_else(|| Refusal::invalid("x-cwd must be an absolute path"))?.to_owned();
    let (archive, first) = Archive::open(body, true, Some(base.clone())).await?;
    Ok(Call::new(first, async move |link| {
        let mut upstream = request.upload(&*link, "application/gzip", empty())?;
        secret_header(upstream.headers_mut(), "x-cwd", &base)?;
        Ok(relay(archive.send(&*link, upstream).await?, &[]))
    }))
}

/// Selects the sandbox that a session or a snapshot is of.
async fn select_owner_of(caller: &mut dyn Caller, what: &str, id: &str) -> Result<Arc<Sandbox>, Refusal> {
    let unknown = || Refusal::new(Kind::NotFound, format!("no {what} {id:.100} was made through this gateway"));
    let claim = caller.lookup_name(&format!("{what}:{id}")).await?.ok_or_else(unknown)?;
    caller.select(&claim.value).await
}

/// Refuses what else the call holds, and keeps it to the account's team and project, whichever it names.
fn confine(request: &mut JsonRequest, caller: &dyn Caller, query: &[&str], fields: &[&str]) -> Result<(), Refusal> {
    let account = caller.account()?;
    // It asks for the URL of the interactive port, which the agent never gets.
    request.query.0.remove("__includeSystemRoutes");
    request.only_or_accepted(&account, &[query, &["teamId", "projectId", "project"]].concat(), fields)?;
    request.query.0.retain(|name, _| !name.starts_with("project"));
    request.query.0.insert("teamId".into(), option(&account, "team_id")?);
    let project = match request.path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["v3", ..] | [_, _, "sessions" | "snapshots", _, ..] => return Ok(()),
        [_, _] | [_, _, "sessions" | "snapshots"] => "project",
        _ => "projectId",
    };
    request.query.0.insert(project.into(), option(&account, "project_id")?);
    Ok(())
}

/// For a request of the gateway's own.
fn own_query(account: &Account) -> Result<String, Refusal> {
    let pairs = [("teamId".into(), option(account, "team_id")?), ("projectId".into(), option(account, "project_id")?)];
    Ok(Query(pairs.into()).to_string())
}

fn option(account: &Account, name: &str) -> Result<String, Refusal> {
    account.option(name).map(str::to_owned)
}

fn refuse(refusal: &Refusal) -> Response {
    let code = if refusal.kind == Kind::NotFound { "not_found" } else { "sandgate" };
    json::response(refusal.status(), &json!({"error": {"code": code, "message": refusal.for_agent()}}))
}
