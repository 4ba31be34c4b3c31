//! For providers that know a sandbox by a name which its agent chose. The account is shared and a name can be used again,
//! so the provider gets the name with a suffix, which is also the sandbox's id in the gateway. The agent sees no suffix.

use std::sync::Arc;

use http::{Method, StatusCode};
use sandgate_policies::Sandbox;
use serde_json::Value;

use crate::wire::rest::api_request;
use crate::wire::{encode, scoped};
use crate::{Caller, Link, Refusal};

const MARK: &str = "-sg";
const SUFFIX: usize = 12;

/// The id for a new sandbox.
pub fn fresh(chosen: Option<String>) -> Result<String, Refusal> {
    let random = |length| uuid::Uuid::new_v4().simple().to_string().chars().take(length).collect::<String>();
    let name = chosen.unwrap_or_else(|| format!("sandbox-{}", random(8)));
    // The gateway has to be able to name it in a path, to delete it.
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if !is_plain || !(1..=100).contains(&name.len()) || shown(&name) != name {
        return Err(Refusal::invalid("a name is up to 100 letters, digits and - _ . and is not another sandbox's id"));
    }
    Ok(format!("{name}{MARK}{}", random(SUFFIX)))
}

pub fn shown(id: &str) -> &str {
    let is_suffix = |text: &str| text.len() == SUFFIX && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    id.rsplit_once(MARK).filter(|(_, suffix)| is_suffix(suffix)).map_or(id, |(name, _)| name)
}

/// Takes the suffix off a sandbox's `name`.
pub fn show(sandbox: &mut Value) {
    if let Some(Value::String(name)) = sandbox.get_mut("name") {
        *name = shown(name).to_owned();
    }
}

/// The agent's own sandbox of that name, or else the sandbox with that id.
pub async fn select(caller: &mut dyn Caller, name: &str) -> Result<Arc<Sandbox>, Refusal> {
    let own = if shown(name) == name { caller.lookup_name(&key(caller.agent(), name)).await? } else { None };
    caller.select(own.as_ref().map_or(name, |claimed| &claimed.value)).await
}

/// Refuses the new sandbox's name if the agent's last one of that name is still at `route` followed by its id.
pub async fn check_free(link: &dyn Link, id: &str, route: &str, query: &str) -> Result<(), Refusal> {
    let Some(last) = link.sandboxes().lookup_name(&key(link.agent(), shown(id))).await? else { return Ok(()) };
    let request = api_request(link, Method::GET, &format!("{route}/{}{query}", encode(&last.value)), None)?;
    match link.send(request).await?.status() {
        StatusCode::NOT_FOUND => Ok(()),
        status if status.is_success() => {
            Err(Refusal::invalid(format!("this agent already has a sandbox named {:.100}", shown(id))))
        }
        status => Err(Refusal::unavailable(format!("the provider answered {status} when asked if the name is free"))),
    }
}

pub async fn claim(link: &dyn Link, id: &str) -> Result<(), Refusal> {
    alias(link, shown(id), id).await
}

/// For a provider that gives a sandbox an id beside its name.
pub async fn alias(link: &dyn Link, name: &str, id: &str) -> Result<(), Refusal> {
    link.sandboxes().claim_name(&key(link.agent(), name), id).await
}

fn key(agent: &str, name: &str) -> String {
    format!("name:{}", scoped(agent, name))
}
