//! The Docker Engine API, served under `/providers/docker`. A container is a sandbox.

mod archive;
mod containers;
mod create;
mod exec;
mod host;
mod network;
mod stream;

use async_trait::async_trait;
use http::Method;
use http::request::Parts;
use sandgate_policies::Operation;
use serde_json::json;

use crate::wire::ask::{self, Ask, done_or_gone};
use crate::wire::{Request, Response, empty, encode, json, outbound, relay};
use crate::{Adapter, Call, Caller, Client, Description, InternalCalls, Recognised, Refusal, Restate, Site};

const KIND: &str = "docker";

pub struct Docker;

#[async_trait]
impl Adapter for Docker {
    fn describe(&self) -> Description<'_> {
        Description { kind: KIND, default_api_url: "", gaps: &["network"], options: &["network"] }
    }

    fn needs_key(&self) -> bool {
        false
    }

    /// `DOCKER_HOST` would take over every other use of Docker too, and no variable gives the Python SDK a token.
    fn sdk_env(&self, _: &Site, _: &str) -> Vec<(String, String)> {
        Vec::new()
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        ask::recognise(KIND, head, site, refuse)
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        let (head, body) = request.into_parts();
        let ask = Ask::new(KIND, head)?;
        let (method, path) = (ask.head.method.clone(), ask.path.clone());
        let path: Vec<&str> = path.iter().map(String::as_str).collect();
        let unversioned = match path.as_slice() {
            [first, others @ ..] if is_version(first) => others,
            all => all,
        };
        match (method.as_str(), unversioned) {
            ("GET" | "HEAD", ["_ping"]) => Ok(Call::new(Operation::Inspect, async move |link| {
                Ok(relay(link.send(ask.request(&*link)?).await?, &["api-version", "ostype"]))
            })),
            ("GET", ["version"] | ["images", _, .., "json"]) => Ok(ask.with_query(&[])?.relayed(Operation::Inspect)),
            ("POST", ["images", "create"]) => pull(ask.with_query(&["fromImage", "tag", "platform"])?),
            ("GET", ["containers", "json"]) => containers::list(ask),
            ("POST", ["containers", "create"]) => create::decode(ask, body, caller).await,
            (_, ["containers", name, route @ ..]) if *name != "prune" => {
                containers::decode(ask, body, name, route, caller).await
            }
            (_, ["exec", name, verb]) => exec::decode(ask, body, name, verb, caller).await,
            _ => Err(ask.unknown()),
        }
    }
}

#[async_trait]
impl InternalCalls for Docker {
    async fn restate_network(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let mut request = outbound(Method::POST, route(sandbox), "/network", empty())?;
        request.extensions_mut().insert(Restate);
        json::succeeded(client.call(request).await?).await.map(drop)
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::GET, &format!("{}/json", route(sandbox))).await
    }

    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::DELETE, &format!("{}?force=1&v=1", route(sandbox))).await
    }
}

fn route(sandbox: &str) -> String {
    format!("/providers/{KIND}/containers/{}", encode(sandbox))
}

fn is_version(part: &str) -> bool {
    part.strip_prefix("v1.").is_some_and(|minor| minor.bytes().all(|digit| digit.is_ascii_digit()))
}

/// The engine fetches from whatever host the name has, outside any network rule, so a pull needs policy's leave.
fn pull(ask: Ask) -> Result<Call, Refusal> {
    let image = ask.query.get("fromImage").ok_or_else(|| Refusal::invalid("the pull names no image"))?;
    let tag = ask.query.get("tag").map(|tag| format!("{}{tag}", if tag.contains(':') { '@' } else { ':' }));
    let route = format!("pull {image}{}", tag.unwrap_or_default());
    Ok(ask.relayed(Operation::ManageProvider { route }))
}

/// Puts the id that was decided on in place of the name that the agent gave, `after` parts from the path's end.
fn aim(ask: &mut Ask, id: &str, after: usize) {
    ask.path.iter_mut().rev().skip(after).take(1).for_each(|part| id.clone_into(part));
}

fn refuse(refusal: &Refusal) -> Response {
    json::response(refusal.status(), &json!({"message": refusal.for_agent()}))
}
