//! Hides what a sandbox's description must not show, and other agents' sandboxes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use sandgate_policies::{Operation, Sandbox};
use serde_json::{Value, json};

use crate::daytona::api::{DaytonaRequest, Generation, text_in};
use crate::daytona::{ISSUED_PREFIX, TOOLBOX, preview};
use crate::drivers::exec;
use crate::wire::{json, scoped};
use crate::{Call, Link, Refusal};

/// The SDK asks for a new token before this is over.
const TOKEN_LIFE: Duration = Duration::from_secs(3600);
const ADDRESSES: [&str; 6] =
    ["ssh_gateway_host", "ssh_gateway_port", "outboundProxyUrl", "runnerId", "nodes", "otelEndpointOverride"];

/// Names are unique in the whole account, so each agent's get a suffix of its own.
pub fn own_name(agent: &str, name: &str) -> String {
    format!("{name}-{:.8}", scoped(agent, "name"))
}

pub fn toolbox_url(generation: Generation, link: &dyn Link) -> String {
    format!("{}/{TOOLBOX}", generation.url(link.site()))
}

/// Swaps a sandbox's addresses and token for the gateway's own, and returns what the gateway has to keep.
pub fn disguise(
    generation: Generation,
    link: &dyn Link,
    reply: &mut Value,
) -> Result<BTreeMap<String, String>, Refusal> {
    let (id, mut real) = (text_in(reply, "id").unwrap_or_default().to_owned(), BTreeMap::new());
    let Some(sandbox) = reply.as_object_mut() else { return Ok(real) };
    sandbox.retain(|name, _| !ADDRESSES.contains(&name.as_str()));
    for (name, value) in sandbox.iter_mut().filter(|(_, value)| !value.is_null()) {
        match (name.as_str(), value) {
            ("toolbox_proxy_url" | "toolboxProxyUrl", Value::String(url)) if !url.is_empty() => {
                real.insert(TOOLBOX.to_owned(), std::mem::replace(url, toolbox_url(generation, link)));
            }
            ("access_token", token) => *token = toolbox_token(link, &id)?.into(),
            ("access_token_expires_at", time) => *time = expiry(),
            ("port_map", ports) => *ports = json!([]),
            ("env", Value::Object(env)) => env.retain(|name, _| !exec::is_credential_variable(name)),
            ("name", Value::String(name)) => {
                name.truncate(name.strip_suffix(&own_name(link.agent(), "")).map_or(name.len(), str::len));
            }
            _ => {}
        }
    }
    Ok(real)
}

/// Daytona lists the whole account's sandboxes, so a page may come back shorter than asked, with more to follow.
pub fn list(request: DaytonaRequest) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        request
            .rewrite(&*link, async |page| {
                let all = take_items(page, request.generation().pick("items", "sandboxes"))?;
                let id = |sandbox: &Value| text_in(sandbox, "id").unwrap_or_default().to_owned();
                let visible = link.sandboxes().visible(all.iter().map(id).collect()).await;
                let mut own: Vec<_> = all.into_iter().filter(|sandbox| visible.contains(&id(sandbox))).collect();
                own.iter_mut().try_for_each(|sandbox| disguise(request.generation(), &*link, sandbox).map(drop))?;
                put_items(page, request.generation().pick("items", "sandboxes"), own);
                Ok(())
            })
            .await
    })
}

/// A page's items. Old servers send a bare list.
pub fn take_items(page: &mut Value, name: &str) -> Result<Vec<Value>, Refusal> {
    let items = if page.is_array() { Some(page) } else { page.get_mut(name) };
    items
        .and_then(Value::as_array_mut)
        .map(std::mem::take)
        .ok_or_else(|| Refusal::failed("the provider's reply is not a list"))
}

/// Keeps only what paging needs of the rest, and counts only these items.
pub fn put_items(page: &mut Value, name: &str, items: Vec<Value>) {
    let Some(fields) = page.as_object_mut() else { return *page = items.into() };
    fields.retain(|name, _| ["next_cursor", "nextCursor", "page", "totalPages"].contains(&name.as_str()));
    let relation = if fields.get("next_cursor").is_some_and(Value::is_string) { "gte" } else { "eq" };
    fields.extend([
        ("total".into(), items.len().into()),
        ("total_relation".into(), relation.into()),
        (name.into(), items.into()),
    ]);
}

/// Answered by the gateway: a token for the toolbox or, with no operations, for previews.
pub fn access_token(request: DaytonaRequest, sandbox: Arc<Sandbox>) -> Result<Call, Refusal> {
    request.only(&[], &["operations", "ports", "ttl_seconds"])?;
    let operations: Option<Vec<String>> = request.get_or_default("operations")?;
    if operations.as_ref().is_some_and(|operations| !operations.is_empty()) {
        return Err(Refusal::forbidden(
            "the gateway issues no tokens for chosen operations, nor for the sandbox's MCP server",
        ));
    }
    Ok(Call::new(Operation::Inspect, async move |link| {
        let token = if operations.is_some() {
            preview::token(&*link, &sandbox.id)
        } else {
            toolbox_token(&*link, &sandbox.id)
        }?;
        let operations = operations.unwrap_or(vec![TOOLBOX.into()]);
        let reply =
            json!({"access_token": token, "token_type": "Bearer", "expires_at": expiry(), "operations": operations});
        Ok(json::response(StatusCode::OK, &reply))
    }))
}

fn toolbox_token(link: &dyn Link, sandbox: &str) -> Result<String, Refusal> {
    Ok(format!("{ISSUED_PREFIX}{}", link.issue_token(Some(sandbox), TOOLBOX, TOKEN_LIFE)?))
}

fn expiry() -> Value {
    (chrono::Utc::now() + TOKEN_LIFE).to_rfc3339_opts(chrono::SecondsFormat::Secs, true).into()
}
