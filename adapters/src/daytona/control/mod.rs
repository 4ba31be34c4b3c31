//! The control plane's routes.

mod builds;
mod create;
mod disguise;
mod network;
mod pooled;
mod rules;
mod snapshots;
mod volumes;

use std::sync::Arc;

use http::{Method, StatusCode};
use sandgate_policies::{Operation, Sandbox};
use serde_json::json;

use self::disguise::{disguise, own_name};
use super::api::{DaytonaRequest, Generation, text_in};
use super::{contexts, preview, signed};
use crate::{Call, Caller, Kind, Refusal, account_wide, manage};

pub use self::create::{HARMLESS_V0, HARMLESS_V2};
pub use self::pooled::is_running;
pub use self::rules::Plan;

/// What the whole account shares, and policy may grant.
const SHARED: [&str; 14] = [
    "audit",
    "config",
    "images",
    "mac-catalog",
    "mac-models",
    "orgs",
    "registries",
    "reservations",
    "secret",
    "secrets",
    "shared-regions",
    "snapshots",
    "usage",
    "warm-pools",
];
/// Where Daytona hands out or manages credentials, or runs its own fleet.
const ADMINISTRATION: [&str; 10] = [
    "api-keys",
    "docker-registry",
    "health",
    "jobs",
    "organizations",
    "preview",
    "regions",
    "runners",
    "users",
    "webhooks",
];

pub async fn decode(request: DaytonaRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let path = request.path.clone();
    let path: Vec<&str> = path.iter().map(String::as_str).collect();
    let sandboxes = request.generation().pick("sandbox", "sandboxes");
    let is_v0 = request.generation() == Generation::V0;
    match (request.head.method.as_str(), path.as_slice()) {
        ("GET", ["object-storage", "push-access"]) if is_v0 => Ok(contexts::v0::push_access(&request)),
        ("POST", ["build-contexts"]) if !is_v0 => contexts::v2::create(request),
        ("POST", ["build-contexts", id, "complete"]) if !is_v0 => contexts::v2::complete(request, id, caller).await,
        ("GET", [kind, name, "build-logs-url"]) => builds::logs(request, (kind, name), true, caller).await,
        ("GET", [builds::LOGS, kind, name]) => builds::logs(request, (kind, name), false, caller).await,
        (_, ["object-storage" | "build-contexts", ..] | [.., "build-logs-url"]) => Err(direct()),
        (_, ["events" | "socket.io", ..]) => {
            Err(Refusal::new(Kind::NotFound, "Daytona's event stream tells of the whole account, so it is not served"))
        }
        (_, ["sandbox", "for-runner"] | ["sandbox", "ssh-access", "validate"]) => Err(administration()),
        ("POST", [root] | [root, "from-snapshot" | "gpu" | "macos"]) if *root == sandboxes => {
            create::create(request, caller).await
        }
        ("GET", [root] | [root, "search" | "batch-wait" | "paginated"]) if *root == sandboxes => {
            Ok(disguise::list(request))
        }
        (_, [root, name, rest @ ..]) if *root == sandboxes => about_sandbox(request, name, rest, caller).await,
        ("GET", ["snapshots" | "images"] | ["snapshots" | "images", "search"]) => Ok(snapshots::list(request)),
        ("GET" | "DELETE", ["snapshots" | "images", name]) => snapshots::one(request, name, caller).await,
        ("POST", ["snapshots"]) if is_v0 => builds::snapshot(request, caller),
        ("POST", ["images"]) if !is_v0 => builds::image(request, caller).await,
        ("POST", ["snapshots" | "images", _, "activate" | "deactivate"]) => {
            let route = request.route();
            snapshots::IMAGES.one(request, (1, &route), caller).await
        }
        (_, ["volumes", rest @ ..]) => volumes::decode(request, rest, caller).await,
        (_, [root, ..]) if SHARED.contains(root) => {
            let operation = request.manage_provider();
            Ok(request.relayed(operation))
        }
        (_, [root, ..]) if ADMINISTRATION.contains(root) => Err(administration()),
        _ => Err(request.unknown_route()),
    }
}

async fn about_sandbox(
    mut request: DaytonaRequest,
    name: &str,
    rest: &[&str],
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    let sandbox = select(name, caller).await?;
    request.generation().check(&sandbox.id)?;
    // Daytona would take a name too, and must act on the very sandbox that was decided on.
    request.set_path_part(1, &sandbox.id);
    let operations = match (request.head.method.as_str(), rest) {
        (_, ["ports", rest @ ..]) => return preview::control(request, sandbox.id.clone(), rest, caller),
        ("POST", ["fork"]) => return create::fork(request, sandbox, caller).await,
        ("POST", ["start" | "resume" | "restart" | "recover"]) => return network::resume(request, sandbox, caller),
        ("POST", ["network-settings"]) | ("PUT", ["network-policy"]) => {
            return network::update(request, sandbox, caller);
        }
        ("POST", ["snapshot" | "snapshots" | "images"]) => return snapshots::take(request, sandbox),
        ("POST", ["access-token"]) => return disguise::access_token(request, sandbox),
        ("GET", ["toolbox-proxy-url"]) => {
            return Ok(Call::new(Operation::Inspect, async move |link| {
                let url = disguise::toolbox_url(request.generation(), &*link);
                Ok(crate::wire::json::response(StatusCode::OK, &json!({"url": url})))
            }));
        }
        ("GET", ["network-policy" | "logs" | "build-logs"] | ["telemetry", ..]) => {
            return Ok(request.relayed(Operation::Inspect));
        }
        ("GET", ["signing-key"]) => return Ok(signed::signing_key(sandbox.id.clone(), false)),
        ("POST", ["signing-key", "rotate"]) => return Ok(signed::signing_key(sandbox.id.clone(), true)),
        ("POST", ["files", "sign"]) => return signed::sign_file(request, sandbox.id.clone()),
        ("POST", ["signed-preview-urls", "revoke"]) => return Ok(signed::revoke_links(request)),
        // In v0 this gives the secrets' values.
        ("GET", ["secrets"]) if request.generation() == Generation::V0 => return Err(administration()),
        (_, ["organization" | "region-quota" | "state" | "ancestors" | "forks" | "parent"]) => {
            return Err(administration());
        }
        (_, ["nodes" | "membership-operations", ..]) => {
            return Err(Refusal::forbidden("sandboxes of several nodes are not governed"));
        }

        ("GET", [] | ["secrets"]) => vec![Operation::Inspect],
        ("DELETE", []) => vec![Operation::DeleteSandbox],
        ("POST", [verb @ ("stop" | "pause" | "archive")]) => vec![manage(verb)],
        ("POST", ["backup"]) => vec![Operation::Snapshot],
        ("POST", ["resize"]) => vec![manage("scale")],
        ("PUT", ["labels"]) => vec![manage("set-labels")],
        (
            "POST",
            ["autostop" | "autopause" | "autoarchive" | "autodelete" | "ttl", _]
            | ["last-activity" | "reset-idle-timer"],
        )
        | ("PATCH", ["lifecycle-policy"]) => vec![manage("extend")],
        ("POST", ["public", "false"]) | ("DELETE", ["ssh-access"]) => {
            vec![manage("close-port")]
        }
        // Each of these needs the operator's leave: a shell that the gateway never sees, all ports at once, the account's secrets.
        ("POST", ["ssh-access"]) => vec![Operation::ExposePort { port: 22 }, account_wide("ssh-access")],
        ("POST", ["public", _]) => vec![manage("publish-port"), account_wide("update with public")],
        ("PUT", ["secrets"]) => vec![manage("set-secrets"), account_wide("update with secrets")],
        _ => return Err(request.unknown_route()),
    };
    let itself = rest.is_empty();
    Ok(Call::new(operations, async move |link| {
        // Daytona goes on describing a sandbox for a while after its end.
        let mut deleted = false;
        let edit = async |reply: &mut serde_json::Value| {
            deleted =
                matches!(text_in(reply, request.generation().pick("state", "status")), Some("destroyed" | "deleted"));
            link.sandboxes().store_secrets(disguise(request.generation(), &*link, reply)?).await
        };
        let reply = request.rewrite(&*link, edit).await?;
        deleted |= request.head.method == Method::DELETE && reply.status().is_success();
        if itself && (deleted || reply.status() == StatusCode::NOT_FOUND) {
            link.sandboxes().ended().await;
        }
        Ok(reply)
    }))
}

/// By id, or by the name that this agent gave it.
async fn select(name: &str, caller: &mut dyn Caller) -> Result<Arc<Sandbox>, Refusal> {
    match caller.select(name).await {
        Err(unknown) if unknown.kind == Kind::NotFound => {
            let id = caller.lookup_name(&name_key(&own_name(caller.agent(), name))).await?.ok_or(unknown)?.value;
            caller.select(&id).await
        }
        selected => selected,
    }
}

fn name_key(name: &str) -> String {
    format!("name:{name}")
}

fn direct() -> Refusal {
    Refusal::forbidden("this call gives a key or URL that reaches Daytona directly, which no agent is given")
}

fn administration() -> Refusal {
    Refusal::forbidden("Daytona's administrative routes are not served by the gateway")
}
