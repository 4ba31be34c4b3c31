//! E2B: a REST control plane, and in each sandbox a daemon (envd) and a code interpreter.

mod api;
mod connect;
mod control;
mod create;
mod files;
mod guest;
mod internal_calls;
mod interpreter;
mod kernels;
mod network;
mod pooled;
mod port;
mod process;
mod snapshots;

use async_trait::async_trait;
use http::HeaderValue;
use http::request::Parts;
use serde_json::json;

use self::port::{ENVD, INTERPRETER, Port};
use crate::wire::{Request, Response, header, json};
use crate::{Adapter, Call, Caller, Credential, Description, Guest, Recognised, Refusal, Site};

/// The names of a sandbox's two tokens in E2B's replies. They also name the stored secrets and the purposes of the
/// tokens that the gateway issues in their place.
const ENVD_TOKEN: &str = "envdAccessToken";
const TRAFFIC_TOKEN: &str = "trafficAccessToken";

pub struct E2b;

#[async_trait]
impl Adapter for E2b {
    fn describe(&self) -> Description<'_> {
        Description { kind: "e2b", default_api_url: "https://api.e2b.app", gaps: &["ports", "dns"], options: &[] }
    }

    fn guest(&self) -> Option<&dyn Guest> {
        Some(self)
    }

    fn sdk_env(&self, site: &Site, token: &str) -> Vec<(String, String)> {
        let variables = [
            ("E2B_API_KEY", token),
            ("E2B_API_URL", &site.url),
            ("E2B_SANDBOX_URL", &site.url),
            ("E2B_VOLUME_API_URL", &site.url),
            ("E2B_DOMAIN", &site.sandbox_domain),
            ("E2B_VALIDATE_API_KEY", "false"),
        ];
        variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        let text = |name| header(&head.headers, name).ok().flatten().map(str::to_owned);
        let port = Port::of(head, site).ok().flatten().map(|port| port.number);
        // The traffic token may be handed to a port's visitors, so it must not run anything.
        let (name, purpose) = match (port, head.uri.path()) {
            (Some(ENVD), _) | (Some(INTERPRETER), "/execute") => ("x-access-token", ENVD_TOKEN),
            _ => ("e2b-traffic-access-token", TRAFFIC_TOKEN),
        };
        let issued = text(name).filter(|_| port.is_some()).map(|token| Credential::Issued { token, purpose });
        let credential = issued.or_else(|| text("x-api-key").map(|key| Credential::Identity(unwrap_key(key))));
        let render = match connect::kind(head) {
            Some(connect::Kind::Stream) => connect::refuse_stream,
            Some(connect::Kind::Unary) => connect::refuse_unary,
            None => refuse,
        };
        Some(Recognised { credential, render: Box::new(render) })
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        let (head, body) = request.into_parts();
        let Some(port) = Port::of(&head, caller.site())? else { return control::decode(head, body, caller).await };
        caller.select(&port.sandbox).await?;
        match (port.number, head.uri.path()) {
            (ENVD, path) if path.starts_with("/process.Process/") => process::decode(port, head, body).await,
            (ENVD, _) => files::decode(port, head, body).await,
            (INTERPRETER, _) => interpreter::decode(port, head, body, caller).await,
            _ => Ok(port.expose(Request::from_parts(head, body))),
        }
    }
}

/// Some SDK releases accept only `e2b_` and hex digits as a key, so a token may come spelled that way.
fn unwrap_key(key: String) -> String {
    let token = key.strip_prefix("e2b_").and_then(|digits| String::from_utf8(hex::decode(digits).ok()?).ok());
    token.unwrap_or(key)
}

fn refuse(refusal: &Refusal) -> Response {
    let status = refusal.status();
    let mut response = json::response(status, &json!({"code": status.as_u16(), "message": refusal.for_agent()}));
    if refusal.retry_after.is_none() {
        response.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
    }
    response
}
