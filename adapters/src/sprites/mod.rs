//! Fly Sprites, served under `/providers/sprites`: a REST API, with a WebSocket for each command.

mod commands;
mod control;
mod files;
mod internal_calls;
mod network;

use async_trait::async_trait;
use http::Method;
use http::request::Parts;
use serde_json::json;

use crate::drivers::firewall::Firewall;
use crate::wire::rest::{self, JsonRequest};
use crate::wire::socket::Handshake;
use crate::wire::{Request, Response, json};
use crate::{Account, Adapter, Call, Caller, Description, Kind, Network, Recognised, Refusal, Site, names};

const KIND: &str = "sprites";

pub struct Sprites;

#[async_trait]
impl Adapter for Sprites {
    fn describe(&self) -> Description<'_> {
        Description { kind: KIND, default_api_url: "https://api.sprites.dev", gaps: &["ports"], options: &[] }
    }

    /// The SDK reads no variable.
    fn sdk_env(&self, _: &Site, _: &str) -> Vec<(String, String)> {
        Vec::new()
    }

    fn check_create(&self, _: &str, network: &Network, account: &Account) -> Result<(), Refusal> {
        network::SpritesFirewall.render(network, account).map(drop)
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        let plain = rest::recognise(KIND, head, site, refuse)?;
        let is_exec = rest::own_path(KIND, &head.uri)?.split('/').nth(4) == Some("exec");
        let socket = is_exec.then(|| Handshake::of(head).ok()).flatten();
        let has_terminal = commands::shows_terminal(&head.uri);
        let render = move |refusal: &Refusal| match socket.clone() {
            Some(socket) => socket.refuse(commands::last_words(refusal, has_terminal), refusal),
            None => refuse(refusal),
        };
        Some(Recognised { render: Box::new(render), ..plain })
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        let (mut head, body) = request.into_parts();
        let repeated = commands::take_repeated(&mut head.uri)?;
        let mut request = JsonRequest::new(KIND, head)?;
        let (method, path) = (request.head.method.clone(), request.path.clone());
        let path: Vec<&str> = path.iter().map(String::as_str).collect();
        let (name, route) = match (method.as_str(), path.as_slice()) {
            ("GET", ["v1", "sprites"]) => return control::list(request),
            ("POST", ["v1", "sprites"]) => return control::create(request, body, caller).await,
            (_, ["v1", "sprites", name, route @ ..]) => (name, route),
            _ => return Err(request.unknown_route()),
        };
        request.set_path_part(2, &names::select(caller, name).await?.id);
        match route {
            ["exec", route @ ..] => commands::decode(request, repeated, route, caller).await,
            ["fs", verb] => files::decode(request, body, verb).await,
            ["policy", "network"] if method == Method::POST => network::update(request, body, caller).await,
            _ => control::decode(request, body, route).await,
        }
    }
}

/// The SDK's file calls read `error` and `code`, and the others `message`.
fn refuse(refusal: &Refusal) -> Response {
    let code = if refusal.kind == Kind::Forbidden { "EACCES" } else { "EIO" };
    let (message, wait) = (refusal.for_agent(), refusal.retry_after.map(|wait| wait.as_secs().max(1)));
    json::response(
        refusal.status(),
        &json!({"error": message, "message": message, "code": code, "retry_after_seconds": wait}),
    )
}
