//! The control plane's routes, and the hiding of what its replies must not show.

use std::collections::BTreeMap;
use std::time::Duration;

use http::request::Parts;
use http::{Method, StatusCode};
use sandgate_policies::{Operation, Own};
use serde_json::Value;

use super::api::{ControlApi, ControlRequest, NEXT_PAGE};
use super::{ENVD_TOKEN, TRAFFIC_TOKEN, create, network, snapshots, templates};
use crate::drivers::owned::{self, Catalogue, Made};
use crate::wire::json::{Object, Reply};
use crate::wire::{Body, Response, header};
use crate::{Call, Caller, Link, Refusal, account_wide, manage};

/// The SDK keeps a sandbox's first tokens for as long as it holds the sandbox.
const TOKEN_LIFE: Duration = Duration::from_secs(366 * 86_400);
/// The most pages of the team's list that are read to fill one page of the agent's.
const PAGES: usize = 20;

pub static VOLUMES: Catalogue =
    Catalogue { kind: Own::Volume, key: owned::volume_key, id: "volumeID", hide: hide_volume_token };

pub async fn decode(head: Parts, body: Body, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let path = head.uri.path().to_owned();
    let mut request = ControlRequest::parse(ControlApi, head, &path)?;
    let path = request.path.clone();
    let path: Vec<&str> = path.iter().map(String::as_str).collect();
    if path.first() == Some(&"volumecontent") {
        return Err(Refusal::forbidden("this call needs a token that reaches E2B directly, which no agent is given"));
    }
    request.read(body).await?;
    let (method, route) = (request.head.method.clone(), route(&request));
    match (method.as_str(), path.strip_prefix(&["v2"]).unwrap_or(&path)) {
        ("POST", ["sandboxes"]) => create::create(request, caller).await,
        ("GET", ["sandboxes"]) => Ok(Call::new(Operation::Inspect, async move |link| list(&*link, request).await)),
        ("GET", ["sandboxes", "metrics"]) => {
            Ok(Call::new(Operation::Inspect, async move |link| metrics(&*link, request).await))
        }
        (_, ["sandboxes", id, rest @ ..]) => about_sandbox(request, id, rest, caller).await,
        ("GET", ["unstable", "sandboxes", _, "record"]) => {
            Err(Refusal::forbidden("E2B's unstable routes are not governed"))
        }
        ("GET", ["snapshots"]) => Ok(snapshots::list(request)),
        (_, ["templates", rest @ ..] | ["v3", "templates", rest @ ..]) => {
            templates::decode(request, rest, caller).await
        }
        ("GET", ["volumes"]) => Ok(VOLUMES.list(request, &route, caller)),
        ("POST", ["volumes"]) if !owned::acts_for_account(caller, &route) => {
            request.only(&[], &["name"])?;
            VOLUMES.make(request, (&route, Vec::new()), Made::default(), caller)
        }
        ("GET" | "DELETE", ["volumes", _]) => {
            let last = request.path.len() - 1;
            VOLUMES.one(request, (last, &route), caller).await
        }
        (_, ["default-templates" | "volumes" | "secrets", ..]) => Ok(manage_provider(request)),
        _ => Err(request.unknown_route()),
    }
}

async fn about_sandbox(
    request: ControlRequest,
    id: &str,
    rest: &[&str],
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    let sandbox = caller.select(id).await?;

    let operation = match (request.head.method.as_str(), rest) {
        ("POST", ["fork"]) => return create::fork(request, sandbox, caller),
        ("POST", ["connect" | "resume"]) => return create::resume(request, sandbox, caller),
        ("POST", ["snapshots"]) => return snapshots::take(request, sandbox),
        ("PUT", ["network"]) => return network::update(request, sandbox, caller).await,
        ("GET", [] | ["logs" | "metrics"]) => Operation::Inspect,
        ("DELETE", []) => Operation::DeleteSandbox,
        ("POST", ["pause"]) => manage("pause"),
        ("POST", ["timeout" | "refreshes"]) | ("PUT", ["paused-retention"]) => manage("extend"),
        _ => return Err(request.unknown_route()),
    };
    let itself = rest.is_empty();
    let lives_for = ["timeout", "duration"].iter().find_map(|name| request.body.get(*name)?.as_u64());
    Ok(Call::new(crate::Intent { lives_for, ..operation.into() }, async move |link| {
        let reply = request.send(&*link).await?;
        let deleted = request.head.method == Method::DELETE && reply.status().is_success();
        if itself && (deleted || reply.status() == StatusCode::NOT_FOUND) {
            link.sandboxes().ended().await;
        }
        if !itself {
            return Ok(reply);
        }
        let mut reply = Reply::open(reply, &[]).await?;
        for detail in reply.objects() {
            link.sandboxes().store_secrets(disguise(&*link, &sandbox.id, detail)?).await?;
        }
        Ok(reply.close())
    }))
}

pub fn route(request: &ControlRequest) -> String {
    format!("{} {}", request.head.method, request.head.uri.path())
}

pub fn manage_provider(request: ControlRequest) -> Call {
    let operation = account_wide(&route(&request));
    VOLUMES.shown(request, operation)
}

fn hide_volume_token(link: &dyn Link, volume: &mut Object) {
    if volume.contains_key("token") {
        volume.insert("token".into(), "withheld".into());
        volume.insert("domain".into(), link.site().sandbox_domain.as_str().into());
    }
}

/// Swaps a sandbox's tokens and domain for the gateway's own, and returns what the gateway has to keep.
pub fn disguise(link: &dyn Link, id: &str, sandbox: &mut Object) -> Result<BTreeMap<String, String>, Refusal> {
    let (signer, envd_token) = link.issue_signing_token(id, ENVD_TOKEN, TOKEN_LIFE)?;
    let mut real = BTreeMap::from([(signer, envd_token.clone())]);
    let traffic_token = link.issue_token(Some(id), TRAFFIC_TOKEN, TOKEN_LIFE)?;
    let domain = link.site().sandbox_domain.clone();
    for (name, ours) in [(ENVD_TOKEN, envd_token), (TRAFFIC_TOKEN, traffic_token), ("domain", domain)] {
        if let Some(Value::String(theirs)) = sandbox.insert(name.into(), ours.into()) {
            real.insert(name.to_owned(), theirs);
        }
    }
    if let Some(network) = sandbox.get_mut("network").and_then(Value::as_object_mut) {
        network.retain(|name, _| name != "egressProxy" && name != "rules");
    }
    Ok(real)
}

/// The provider lists the whole team's sandboxes.
async fn list(link: &dyn Link, mut request: ControlRequest) -> Result<Response, Refusal> {
    let wanted = request.query.get("limit").and_then(|limit| limit.parse().ok()).unwrap_or(100);
    let (mut found, mut pages) = (Vec::new(), 1..PAGES);
    loop {
        let mut page = request.open(link).await?;
        if page.value.is_none() {
            return Ok(page.close());
        }
        let id = |sandbox: &Object| sandbox.get("sandboxID").and_then(Value::as_str).unwrap_or_default().to_owned();
        let ids = page.objects().into_iter().map(|sandbox| id(sandbox)).collect();
        let visible = link.sandboxes().visible(ids).await;
        for sandbox in page.objects().into_iter().filter(|sandbox| visible.contains(&id(sandbox))) {
            sandbox.retain(|name, _| ![ENVD_TOKEN, TRAFFIC_TOKEN, "domain", "network"].contains(&name.as_str()));
            found.push(Value::from(std::mem::take(sandbox)));
        }
        match header(page.response.headers(), NEXT_PAGE)? {
            Some(next) if found.len() < wanted && pages.next().is_some() => {
                request.query.0.extend([
                    ("nextToken".into(), next.to_owned()),
                    ("limit".into(), (wanted - found.len()).to_string()),
                ]);
            }
            _ => return Ok(Reply { value: Some(found.into()), ..page }.close()),
        }
    }
}

async fn metrics(link: &dyn Link, request: ControlRequest) -> Result<Response, Refusal> {
    let mut reply = request.open(link).await?;
    if let Some(value) = &mut reply.value {
        let mut all = value.get("sandboxes").and_then(Value::as_object).cloned().unwrap_or_default();
        let visible = link.sandboxes().visible(all.keys().cloned().collect()).await;
        all.retain(|id, _| visible.contains(id));
        *value = serde_json::json!({"sandboxes": all});
    }
    Ok(reply.close())
}
