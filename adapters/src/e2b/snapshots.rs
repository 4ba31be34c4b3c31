//! Snapshots. E2B keeps them among the team's templates, so the gateway stores whose each one is.

use std::sync::Arc;

use http::{Method, StatusCode};
use sandgate_policies::{Operation, Own, Sandbox};
use serde_json::Value;

use super::api::{self, ControlRequest};
use super::control::{manage_provider, route};
use crate::drivers::owned::{self, Catalogue, Made};
use crate::wire::json::field;
use crate::{Call, Caller, Link, Refusal};

pub static TEMPLATES: Catalogue = Catalogue { kind: Own::Image, key, id: "templateID", hide: |_, _| {} };

/// `team/name:tag` and `name` are the same template.
fn bare(template: &str) -> String {
    let untagged = template.split(':').next().unwrap_or_default();
    untagged.rsplit('/').next().unwrap_or_default().trim().to_lowercase()
}

fn key(template: &str) -> String {
    format!("snapshot:{}", bare(template))
}

pub fn take(request: ControlRequest, sandbox: Arc<Sandbox>) -> Result<Call, Refusal> {
    let name: Option<String> = field(&request.body, "name")?;
    if request.body.keys().any(|name| name != "name" && name != "memory") {
        return Err(Refusal::invalid("a snapshot takes only name and memory"));
    }
    Ok(Call::new(Operation::Snapshot, async move |link| {
        if let Some(name) = &name {
            claim(&*link, name, &sandbox.id).await?;
        }
        let reply = request.open(&*link).await?;
        if let Some(snapshot) = &reply.value {
            let names = snapshot.get("names").and_then(Value::as_array).into_iter().flatten();
            let names: Vec<_> =
                snapshot.get("snapshotID").into_iter().chain(names).filter_map(Value::as_str).map(key).collect();
            for name in names {
                link.sandboxes().claim_name(&name, &sandbox.id).await?;
            }
        }
        Ok(reply.close())
    }))
}

/// A snapshot under an existing name replaces that template for everyone who starts from it.
async fn claim(link: &dyn Link, name: &str, sandbox: &str) -> Result<(), Refusal> {
    if link.sandboxes().lookup_name(&key(name)).await?.is_none() {
        let name = bare(name);
        let by_alias = api::internal(Method::GET, &["templates", "aliases", &name]);
        let by_id = api::internal(Method::GET, &["templates", &name]);
        if by_alias.send(link).await?.status() != StatusCode::NOT_FOUND || by_id.send(link).await?.status().is_success()
        {
            return Err(Refusal::forbidden("a template already has that name; choose another"));
        }
    }
    link.sandboxes().claim_name(&key(name), sandbox).await
}

pub fn list(request: ControlRequest) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        let mut reply = request.open(&*link).await?;
        if let Some(all) = &mut reply.value {
            let mut own = Vec::new();
            for snapshot in all.as_array_mut().map(std::mem::take).unwrap_or_default() {
                let id = snapshot.get("snapshotID").and_then(Value::as_str).unwrap_or_default();
                if link.sandboxes().lookup_name(&key(id)).await?.is_some_and(|claimed| claimed.owner == link.agent()) {
                    own.push(snapshot);
                }
            }
            *all = own.into();
        }
        Ok(reply.close())
    })
}

/// Deleting a snapshot is decided on the sandbox that it was taken of. A template that no agent built is the account's.
pub async fn delete(mut request: ControlRequest, at: usize, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let found = TEMPLATES.find(caller, request.path.get(at).map_or("", String::as_str)).await?;
    let Some(claimed) = &found.claim else { return Ok(manage_provider(request)) };
    request.set_path_part(at, &found.name);
    let operation = match Made::of(claimed) {
        Some(_) => owned::operation(Own::Image, found.is_own, &route(&request)),
        None => caller.select(&claimed.value).await.map(|_| crate::manage("delete-snapshot"))?,
    };
    Ok(request.relayed(operation))
}
