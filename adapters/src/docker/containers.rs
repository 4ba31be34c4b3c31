//! Containers that exist: finding one, showing it, and its routes.

use std::sync::Arc;

use futures_util::TryStreamExt;
use http::StatusCode;
use sandgate_policies::Operation;
use serde_json::{Value, json};

use super::{aim, archive, entrypoint, execs, network, stream};
use crate::drivers::exec::Execution;
use crate::drivers::firewall;
use crate::listing::retain_visible;
use crate::wire::json::{text, text_at};
use crate::wire::rest::JsonRequest;
use crate::wire::{Body, Response, chunks, streamed};
use crate::{Call, Caller, Link, Refusal, manage, names};

const ID_LENGTH: usize = 64;
/// What tells of the engine's host, and not of the container.
const HOST_PATHS: [&str; 5] = ["GraphDriver", "HostnamePath", "HostsPath", "LogPath", "ResolvConfPath"];

pub async fn decode(
    mut request: JsonRequest,
    body: Body,
    name: &str,
    route: &[&str],
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    let sandbox =
        if name.len() == ID_LENGTH { caller.select(name).await? } else { names::select(caller, name).await? };
    aim(&mut request, &sandbox.id, route.len());
    let (query, operation): (&[&str], _) = match (request.head.method.clone().as_str(), route) {
        ("POST", ["exec"]) => return execs::create(request, body, sandbox, caller).await,
        ("GET" | "HEAD" | "PUT", ["archive"]) => return archive::decode(request, body).await,
        ("POST", ["attach"]) => return stream::attach(request),
        ("POST", ["wait"]) => {
            let request = request.with_query(&["condition"])?;
            return Ok(Call::new(Operation::Inspect, async move |link| wait(link, request).await));
        }
        ("POST", ["network"]) if firewall::is_restated(&request.head) => {
            return network::restate(caller).await;
        }
        ("GET", ["json"]) => return Ok(inspect(request.with_query(&["size"])?)),
        ("DELETE", []) => return Ok(delete(request.with_query(&["v", "force", "link"])?)),
        ("GET", ["logs"]) => {
            let query = ["follow", "stdout", "stderr", "since", "until", "timestamps", "tail", "details"];
            return Ok(super::screened::body(request.with_query(&query)?.relayed(Operation::Inspect)));
        }
        ("GET", ["stats"]) => (&["stream", "one-shot"], Operation::Inspect),
        // `ps_args` would be run on the engine's host.
        ("GET", ["top" | "changes"]) => (&[], Operation::Inspect),
        ("POST", ["start"]) => return Ok(start(request.with_query(&[])?)),
        ("POST", ["pause"]) => (&[], manage("pause")),
        ("POST", ["unpause"]) => (&[], manage("resume")),
        ("POST", [verb @ ("stop" | "restart")]) => (&["t", "signal"], manage(verb)),
        ("POST", ["kill"]) => (&["signal"], manage("signal")),
        ("POST", ["resize"]) => (&["h", "w"], manage("resize")),
        _ => return Err(request.unknown_route()),
    };
    Ok(request.with_query(query)?.relayed(operation))
}

pub fn list(request: JsonRequest) -> Result<Call, Refusal> {
    let mut request = request.with_query(&["all", "limit", "size", "filters", "trunc_cmd"])?;
    // The engine would count other agents' containers. A limit takes in stopped ones too.
    let limit = request.query.0.remove("limit").and_then(|limit| limit.parse().ok()).filter(|limit| *limit > 0);
    request.query.0.extend(limit.map(|_| ("all".into(), "1".into())));
    Ok(Call::new(Operation::Inspect, async move |link| {
        let mut reply = request.open(&*link).await?;
        if let Some(value) = &mut reply.value {
            retain_visible(&*link, Some(value), |one| text(one, "/Id")).await;
            let all = value.as_array_mut().ok_or_else(|| Refusal::failed("the engine's list is not a list"))?;
            all.truncate(limit.unwrap_or(usize::MAX));
            all.iter_mut().for_each(disguise);
        }
        Ok(reply.close())
    }))
}

/// The guard can be tried only in a container that runs.
fn start(request: JsonRequest) -> Call {
    Call::new(manage("start"), async move |link| {
        let reply = request.send(&*link).await?;
        if reply.status().is_success() {
            link.install_guard().await;
        }
        Ok(reply)
    })
}

fn inspect(request: JsonRequest) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        let reply = request.open(&*link).await?;
        if reply.response.status() == StatusCode::NOT_FOUND {
            link.sandboxes().ended().await;
        }
        Ok(reply.edited(disguise))
    })
}

fn delete(mut request: JsonRequest) -> Call {
    // With it, the call would succeed and the container live on.
    request.query.0.remove("link");
    Call::new(Operation::DeleteSandbox, async move |link| {
        let reply = request.send(&*link).await?;
        if reply.status().is_success() || reply.status() == StatusCode::NOT_FOUND {
            link.sandboxes().ended().await;
        }
        Ok(reply)
    })
}

/// The reply's head comes at once, and clients wait for it before they start the container.
async fn wait(link: Arc<dyn Link>, request: JsonRequest) -> Result<Response, Refusal> {
    let until_removed = request.query.get("condition") == Some("removed");
    Ok(request.send(&*link).await?.map(|body| {
        streamed(chunks(body).and_then(move |chunk| {
            let (link, end) = (link.clone(), serde_json::from_slice::<Value>(&chunk).unwrap_or_default());
            async move {
                if let Some(code) = end.get("StatusCode").and_then(Value::as_i64) {
                    Execution::of(&*link).exited(code);
                    if until_removed && text_at(&end, "/Error/Message").is_empty() {
                        link.sandboxes().ended().await;
                    }
                }
                Ok(chunk)
            }
        }))
    }))
}

/// Gives a container the name that its agent chose, and takes out its addresses and the guard.
fn disguise(container: &mut Value) {
    entrypoint::unwrap(container);
    let Some(container) = container.as_object_mut() else { return };
    container.retain(|name, _| !HOST_PATHS.contains(&name.as_str()));
    if let Some(network) = container.get_mut("NetworkSettings") {
        *network = json!({"Ports": network.get("Ports"), "Networks": {}});
    }
    let restore = |name: &mut Value| *name = names::shown(text_at(name, "")).into();
    if let Some(name) = container.get_mut("Name") {
        restore(name);
    }
    container.get_mut("Names").and_then(Value::as_array_mut).into_iter().flatten().for_each(restore);
}
