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
mod paused;
mod pooled;
mod port;
mod process;
mod screened;
mod signed;
mod snapshots;
mod templates;

use async_trait::async_trait;
use http::HeaderValue;
use http::request::Parts;
use serde_json::json;

use self::port::{ENVD, INTERPRETER, Port};
use crate::drivers::firewall::Firewall;
use crate::drivers::uploads;
use crate::wire::{Request, Response, header, json};
use crate::{Account, Adapter, Call, Caller, Credential, Description, Guest, Network, Recognised, Refusal, Site};

/// The names of a sandbox's two tokens in E2B's replies. They also name the stored secrets and the purposes of the
/// tokens that the gateway issues in their place.
const ENVD_TOKEN: &str = "envdAccessToken";
const TRAFFIC_TOKEN: &str = "trafficAccessToken";

pub struct E2b;

#[async_trait]
impl Adapter for E2b {
    fn describe(&self) -> Description<'_> {
        Description {
            kind: "e2b",
            default_api_url: "https://api.e2b.app",
            gaps: &["ports", "dns", port::TOKEN_GAP, "builds"],
            options: &["egress", interpreter::TEMPLATES],
        }
    }

    fn check_options(&self, account: &Account) -> Result<(), Refusal> {
        network::uses_socks(account).map(drop)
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

    fn check_create(&self, _: &str, network: &Network, account: &Account) -> Result<(), Refusal> {
        network::E2bFirewall.render(network, account).map(drop)
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        if uploads::is_one(head, site, "e2b") {
            return Some(uploads::recognised(head));
        }
        let text = |name| header(&head.headers, name).ok().flatten().map(str::to_owned);
        let port = Port::of(head, site).ok().flatten();
        if let Some(credential) = signed::credential(head, port.as_ref()) {
            return Some(Recognised { credential: Some(credential), render: Box::new(refuse) });
        }
        let port = port.map(|port| port.number);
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
        if uploads::is_one(&head, caller.site(), "e2b") {
            return uploads::decode(Request::from_parts(head, body), caller);
        }
        let port = Port::of(&head, caller.site())?;
        if signed::credential(&head, port.as_ref()).is_some() {
            return signed::decode(head, body, caller).await;
        }
        let Some(port) = port else { return control::decode(head, body, caller).await };
        let (sandbox, id) = (caller.select(&port.sandbox).await?, port.sandbox.clone());
        let call = match (port.number, head.uri.path()) {
            (ENVD, path) if path.starts_with("/process.Process/") => {
                screened::process(process::decode(port, sandbox, head, body).await?)
            }
            (ENVD, _) => files::decode(port, sandbox, head, body).await?,
            (INTERPRETER, _) => {
                interpreter::check_template(&sandbox.template, &*caller.account()?)?;
                screened::interpreter(interpreter::decode(port, head, body, caller).await?)
            }
            _ => port.expose(Request::from_parts(head, body)),
        };
        Ok(call.after(async move |link| paused::before_traffic(&*link, id).await))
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
