//! Snapshots and captured images. Daytona shares them across the account, so the gateway stores whose each one is.

use std::sync::Arc;

use http::{Method, StatusCode};
use sandgate_policies::{Operation, Own, Sandbox};

use super::disguise::{disguise, put_items, take_items};
use crate::daytona::api::{DaytonaRequest, Generation, text_in};
use crate::drivers::owned::{self, Catalogue};
use crate::{Call, Caller, Link, Refusal, manage};

pub static IMAGES: Catalogue = Catalogue { kind: Own::Image, key, id: "id", hide: |_, _| {} };

fn key(name: &str) -> String {
    format!("snapshot:{}", name.trim().to_lowercase())
}

pub fn take(request: DaytonaRequest, sandbox: Arc<Sandbox>) -> Result<Call, Refusal> {
    request.only(&[], &["name", "includeMemory", "idle_expiry_seconds"])?;
    let name = request.text("name")?;
    Ok(Call::new(Operation::Snapshot, async move |link| {
        if let Some(name) = &name {
            claim(request.generation(), &*link, name, &sandbox.id).await?;
        }
        request
            .rewrite(&*link, async |reply| match (request.generation(), text_in(reply, "id")) {
                (Generation::V2, Some(id)) => link.sandboxes().claim_name(&key(id), &sandbox.id).await,
                // v0 answers with the sandbox.
                _ => disguise(request.generation(), &*link, reply).map(drop),
            })
            .await
    }))
}

/// Otherwise an agent could take the name of an image that everyone starts from.
async fn claim(generation: Generation, link: &dyn Link, name: &str, sandbox: &str) -> Result<(), Refusal> {
    if link.sandboxes().lookup_name(&key(name)).await?.is_none() {
        for kind in generation.pick(["snapshots"].as_slice(), &["snapshots", "images"]) {
            if generation.internal(Method::GET, &[kind, name]).send(link).await?.status() != StatusCode::NOT_FOUND {
                return Err(Refusal::forbidden("a snapshot or image already has that name; choose another"));
            }
        }
    }
    link.sandboxes().claim_name(&key(name), sandbox).await
}

/// The account's own and the agent's, without other agents'.
pub fn list(request: DaytonaRequest) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        let name = request.generation().pick("items", request.path.first().map_or("", String::as_str));
        request
            .rewrite(&*link, async |page| {
                let mut shown = Vec::new();
                for mut item in take_items(page, name)? {
                    if is_shown(&*link, &item).await? {
                        IMAGES.show(&*link, &mut item);
                        shown.push(item);
                    }
                }
                put_items(page, name, shown);
                Ok(())
            })
            .await
    })
}

/// An agent's snapshot is decided on the sandbox that it was taken of. One that no agent built is the account's.
pub async fn one(mut request: DaytonaRequest, name: &str, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let found = IMAGES.find(caller, name).await?;
    if found.made().is_some() {
        let operation = owned::operation(Own::Image, found.is_own, &request.route());
        request.set_path_part(1, &found.name);
        return Ok(IMAGES.shown(request, operation));
    }
    let claimed = found.claim;
    if let Some(claimed) = &claimed {
        caller.select(&claimed.value).await?;
    }
    if request.head.method == Method::DELETE {
        let operation = if claimed.is_some() { manage("delete-snapshot") } else { request.manage_provider() };
        return Ok(request.relayed(operation));
    }
    Ok(Call::new(Operation::Inspect, async move |link| {
        request
            .rewrite(&*link, async |item| match (claimed, text_in(item, "id")) {
                // v0 shows a snapshot's id only now.
                (Some(claimed), Some(id)) if claimed.owner == link.agent() => {
                    link.sandboxes().claim_name(&key(id), &claimed.value).await
                }
                (None, _) if !is_shown(&*link, item).await? => {
                    Err(Refusal::forbidden("that snapshot is another agent's"))
                }
                _ => Ok(()),
            })
            .await
    }))
}

async fn is_shown(link: &dyn Link, item: &serde_json::Value) -> Result<bool, Refusal> {
    for name in [text_in(item, "id"), text_in(item, "name")].into_iter().flatten() {
        if link.sandboxes().lookup_name(&key(name)).await?.is_some_and(|claimed| claimed.owner != link.agent()) {
            return Ok(false);
        }
    }
    Ok(true)
}
