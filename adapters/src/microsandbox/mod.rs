//! Microsandbox's cloud: a JSON API for sandboxes, and a WebSocket to the agent inside each one for commands and files.

mod create;
mod frame;
mod guest;
mod internal_calls;
mod network;

use async_trait::async_trait;
use http::request::Parts;
use http::{Method, StatusCode};
use sandgate_policies::Operation;
use serde_json::{Value, json};

use self::guest::Guest;
use crate::drivers::firewall::Firewall;
use crate::listing::retain_visible;
use crate::wire::json::{self, text};
use crate::wire::rest::{self, JsonRequest};
use crate::wire::socket::Handshake;
use crate::wire::{Request, Response};
use crate::{Account, Adapter, Call, Caller, Description, Network, Recognised, Refusal, Site, manage, names};

const KIND: &str = "microsandbox";
/// Where the provider's own id for a sandbox is kept. The agent is shown the gateway's.
const CLOUD_ID: &str = "id";
const WAITING: [&str; 3] = ["start", "wait_for", "wait_timeout"];

pub struct Microsandbox;

#[async_trait]
impl Adapter for Microsandbox {
    fn describe(&self) -> Description<'_> {
        Description { kind: KIND, default_api_url: "https://api.microsandbox.dev", gaps: &[], options: &[] }
    }

    fn check_create(&self, _: &str, network: &Network, account: &Account) -> Result<(), Refusal> {
        network::MicrosandboxFirewall.render(network, account).map(drop)
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        rest::recognise(KIND, head, site, refuse)
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        let (head, body) = request.into_parts();
        let mut request = JsonRequest::new(KIND, head)?;
        request.read(body).await?;
        let (method, path) = (request.head.method.clone(), request.path.clone());
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        match (method.as_str(), path.as_slice()) {
            ("POST", ["v1", "sandboxes"]) => create::decode(request, caller),
            ("GET", ["v1", "sandboxes"]) => list(request, caller),
            (_, ["v1", "sandboxes", "by-name", name, rest @ ..]) => {
                request.set_path_part(3, &names::select(caller, name).await?.id);
                about(request, rest, caller)
            }
            (_, ["v1", "sandboxes", id, rest @ ..]) => {
                caller.select(id).await?;
                request.set_path_part(
                    2,
                    &caller.secret(CLOUD_ID).await?.ok_or_else(|| Refusal::failed("the sandbox's id is lost"))?,
                );
                about(request, rest, caller)
            }
            _ => Err(request.unknown_route()),
        }
    }
}

fn about(request: JsonRequest, rest: &[&str], caller: &dyn Caller) -> Result<Call, Refusal> {
    request.only_or_accepted(&*caller.account()?, &[WAITING.as_slice(), &["sources"]].concat(), &[])?;
    let operation = match (request.head.method.as_str(), rest) {
        ("GET", ["agent"]) => {
            let (handshake, guest) = (Handshake::of(&request.head)?, Guest::default());
            return Ok(Call::new(Operation::Inspect, async move |link| {
                let upstream = request.to_upstream(&*link)?;
                handshake.relay(link, upstream, guest.clone(), guest).await
            }));
        }
        ("GET", ["logs"]) => {
            return Ok(request.relayed(Operation::Inspect));
        }
        ("GET", []) => Operation::Inspect,
        ("DELETE", []) => Operation::DeleteSandbox,
        ("POST", ["start"]) => manage("resume"),
        ("POST", ["stop"]) => manage("pause"),
        _ => return Err(request.unknown_route()),
    };
    Ok(Call::new(operation, async move |link| {
        let reply = request.open(&*link).await?;
        let (status, method) = (reply.response.status(), request.head.method);
        if (status == StatusCode::NOT_FOUND && method != Method::POST)
            || (status.is_success() && method == Method::DELETE)
        {
            link.sandboxes().ended().await;
        }
        Ok(reply.edited(show))
    }))
}

fn list(request: JsonRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    request.only_or_accepted(&*caller.account()?, &["cursor", "limit", "labels"], &[])?;
    Ok(Call::new(Operation::Inspect, async move |link| {
        let mut reply = request.open(&*link).await?;
        if let Some(page) = &mut reply.value {
            retain_visible(&*link, page.get_mut("data"), |sandbox| text(sandbox, "/name")).await;
            page.get_mut("data").and_then(Value::as_array_mut).into_iter().flatten().for_each(show);
        }
        Ok(reply.close())
    }))
}

/// Its name at the provider is its id in the gateway.
fn show(sandbox: &mut Value) {
    if let Some((name, id)) = sandbox.get("name").cloned().zip(sandbox.get_mut("id")) {
        *id = name;
    }
    names::show(sandbox);
}

fn refuse(refusal: &Refusal) -> Response {
    json::response(refusal.status(), &json!({"error": {"code": "sandgate", "message": refusal.for_agent()}}))
}
