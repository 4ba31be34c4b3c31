//! The Docker Engine API, served under `/providers/docker`. A container is a sandbox.

mod archive;
mod containers;
mod create;
mod entrypoint;
mod execs;
mod guest;
mod host;
mod internal_calls;
mod network;
mod screened;
mod stream;

use async_trait::async_trait;
use http::request::Parts;
use sandgate_policies::Operation;
use serde_json::json;

use crate::drivers::firewall::Firewall;
use crate::wire::rest::{self, JsonRequest};
use crate::wire::{Request, Response, json, relay};
use crate::{Account, Adapter, Call, Caller, Description, Guest, Network, Recognised, Refusal, Site};

const KIND: &str = "docker";

pub struct Docker;

#[async_trait]
impl Adapter for Docker {
    fn describe(&self) -> Description<'_> {
        Description { kind: KIND, default_api_url: "", gaps: &["network"], options: &["network"] }
    }

    fn guest(&self) -> Option<&dyn Guest> {
        Some(self)
    }

    fn needs_key(&self) -> bool {
        false
    }

    /// `DOCKER_HOST` would take over every other use of Docker too, and no variable gives the Python SDK a token.
    fn sdk_env(&self, _: &Site, _: &str) -> Vec<(String, String)> {
        Vec::new()
    }

    fn check_create(&self, _: &str, network: &Network, account: &Account) -> Result<(), Refusal> {
        network::DockerFirewall(String::new()).render(network, account).map(drop)
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        rest::recognise(KIND, head, site, refuse)
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        let (head, body) = request.into_parts();
        let request = JsonRequest::new(KIND, head)?;
        let (method, path) = (request.head.method.clone(), request.path.clone());
        let path: Vec<&str> = path.iter().map(String::as_str).collect();
        let unversioned = match path.as_slice() {
            [first, others @ ..] if is_version(first) => others,
            all => all,
        };
        match (method.as_str(), unversioned) {
            ("GET" | "HEAD", ["_ping"]) => Ok(Call::new(Operation::Inspect, async move |link| {
                Ok(relay(link.send(request.to_upstream(&*link)?).await?, &["api-version", "ostype"]))
            })),
            ("GET", ["version"] | ["images", _, .., "json"]) => {
                Ok(request.with_query(&[])?.relayed(Operation::Inspect))
            }
            ("POST", ["images", "create"]) => pull(request.with_query(&["fromImage", "tag", "platform"])?),
            ("GET", ["containers", "json"]) => containers::list(request),
            ("POST", ["containers", "create"]) => create::decode(request, body, caller).await,
            (_, ["containers", name, route @ ..]) if *name != "prune" => {
                containers::decode(request, body, name, route, caller).await
            }
            (_, ["exec", name, verb]) => execs::decode(request, body, name, verb, caller).await,
            _ => Err(request.unknown_route()),
        }
    }
}

fn is_version(part: &str) -> bool {
    part.strip_prefix("v1.").is_some_and(|minor| minor.bytes().all(|digit| digit.is_ascii_digit()))
}

/// The engine fetches from whatever host the name has, outside any network rule, so a pull needs policy's leave.
fn pull(request: JsonRequest) -> Result<Call, Refusal> {
    let image = request.query.get("fromImage").ok_or_else(|| Refusal::invalid("the pull names no image"))?;
    let tag = request.query.get("tag").map(|tag| format!("{}{tag}", if tag.contains(':') { '@' } else { ':' }));
    let route = format!("pull {image}{}", tag.unwrap_or_default());
    Ok(request.relayed(crate::account_wide(&route)))
}

/// Puts the id that was decided on in place of the name that the agent gave, `after` parts from the path's end.
fn aim(request: &mut JsonRequest, id: &str, after: usize) {
    if let Some(part) = request.path.iter_mut().nth_back(after) {
        id.clone_into(part);
    }
}

fn refuse(refusal: &Refusal) -> Response {
    json::response(refusal.status(), &json!({"message": refusal.for_agent()}))
}
