//! Daytona: two generations of a REST control plane, and in each sandbox a daemon (the toolbox).
//!
//! The gateway serves each generation under `/daytona/v0` or `/daytona/v2`, with `toolbox/<id>` and
//! `preview/<id>/<port>` beneath it.

mod api;
mod contexts;
mod control;
mod guest;
mod internal_calls;
mod preview;
mod signed;
mod toolbox;

use async_trait::async_trait;
use http::request::Parts;
use serde_json::json;

use self::api::{Endpoint, Generation};
use crate::drivers::firewall::Firewall;
use crate::drivers::links::{self, Visit};
use crate::drivers::uploads;
use crate::wire::{Request, Response, header, json, with_reason};
use crate::{Account, Adapter, Call, Caller, Credential, Description, Guest, Network, Recognised, Refusal, Site};

const PREFIX: &str = "/daytona";
const DEFAULT_API_URL: &str = "https://api.daytona.com";
/// Tells a token that the gateway issued from an agent's own, as both come as `Authorization: Bearer`.
const ISSUED_PREFIX: &str = "sandgate_";
const TOOLBOX: &str = "toolbox";
const PREVIEW: &str = "preview";

pub struct Daytona;

#[async_trait]
impl Adapter for Daytona {
    fn describe(&self) -> Description<'_> {
        Description {
            kind: "daytona",
            default_api_url: DEFAULT_API_URL,
            gaps: &["ports", "dns", "addresses", "names", "wildcards", "network", "builds"],
            options: &["v0_api_url", "v0_plan"],
        }
    }

    fn check_options(&self, account: &Account) -> Result<(), Refusal> {
        control::Plan::of(account).map(drop)
    }

    fn guest(&self) -> Option<&dyn Guest> {
        Some(self)
    }

    fn sdk_env(&self, site: &Site, token: &str) -> Vec<(String, String)> {
        let variables = [
            ("DAYTONA_API_KEY", token.to_owned()),
            ("DAYTONA_API_URL", Generation::V0.url(site)),
            ("DAYTONA_V0_API_URL", Generation::V0.url(site)),
            ("DAYTONA_V2_API_URL", Generation::V2.url(site)),
            // The event streams tell of the whole account's sandboxes, so the SDKs poll instead.
            ("DAYTONA_SANDBOX_EVENTS", "0".into()),
            ("DAYTONA_USE_DEPRECATED_POLLING", "true".into()),
        ];
        variables.map(|(name, value)| (name.to_owned(), value)).into()
    }

    fn check_create(&self, api: &str, network: &Network, account: &Account) -> Result<(), Refusal> {
        api::Generation::named(api).render(network, account).map(drop)
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        if let Some(visit) = Visit::of(&head.uri, &head.headers, site, signed::TAG) {
            return Some(visit.recognised());
        }
        if uploads::is_one(head, site, "daytona") {
            return Some(uploads::recognised(head));
        }
        let (_, rest) = Generation::of(head.uri.path())?;
        if site.names_a_port(&head.uri, &head.headers) {
            return None;
        }
        if rest.split_once('/').is_some_and(|(root, _)| root == contexts::v0::STORAGE) {
            return Some(contexts::v0::recognised(head));
        }
        let text = |name| header(&head.headers, name).ok().flatten();
        let issued = |token: &str, purpose| {
            Some(Credential::Issued { token: token.strip_prefix(ISSUED_PREFIX)?.to_owned(), purpose })
        };
        let bearer = text("authorization").and_then(|value| value.strip_prefix("Bearer "));
        let identity = || bearer.map(|token| Credential::Identity(token.to_owned()));
        let credential = match rest.split('/').next() {
            // `Authorization` belongs to the sandbox's own server there.
            Some(PREVIEW) => text(preview::TOKEN_HEADER).and_then(|token| issued(token, PREVIEW)),
            Some(TOOLBOX) => {
                signed::credential(head, rest).or(bearer.and_then(|token| issued(token, TOOLBOX))).or_else(identity)
            }
            _ => identity(),
        };
        let render = if rest.ends_with("/files/bulk-download") { refuse_in_status_line } else { refuse };
        Some(Recognised { credential, render: Box::new(render) })
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        if let Some(visit) = Visit::of(request.uri(), request.headers(), caller.site(), signed::TAG) {
            return signed::visit(visit, request, caller).await;
        }
        let (head, body) = request.into_parts();
        let (is_upload, path) = (uploads::is_one(&head, caller.site(), "daytona"), head.uri.path().to_owned());
        let request = Request::from_parts(head, body);
        if is_upload {
            return contexts::v2::upload(request, caller).await;
        }
        let (generation, rest) =
            Generation::of(&path).ok_or_else(|| Refusal::unknown_route(request.method(), &path))?;
        match rest.split_once('/') {
            Some((PREVIEW, rest)) => preview::decode(generation, rest, request, caller).await,
            Some((contexts::v0::STORAGE, below)) => contexts::v0::decode(below, request, caller),
            Some((TOOLBOX, below)) => {
                let (mut head, body) = request.into_parts();
                let is_signed = signed::credential(&head, rest).is_some();
                if is_signed {
                    links::without_parameters(&mut head, &["expires", "signature"])?;
                }
                let call = toolbox::decode(generation, below, Request::from_parts(head, body), caller).await?;
                Ok(if is_signed { links::for_browsers(call) } else { call })
            }
            _ => {
                let (mut request, body) = Endpoint { generation, toolbox: None }.parse(rest, request)?;
                request.read(body).await?;
                control::decode(request, caller).await
            }
        }
    }
}

fn refuse(refusal: &Refusal) -> Response {
    let status = refusal.status();
    let code = status.canonical_reason().unwrap_or_default().to_uppercase().replace(' ', "_");
    let mut body =
        json!({"statusCode": status.as_u16(), "code": code, "message": refusal.for_agent(), "source": "SANDGATE"});
    // The v2 SDKs show their caller only the body's hint.
    if let Some((body, wait)) = body.as_object_mut().zip(refusal.retry_after) {
        body.insert("retry_after_seconds".into(), wait.as_secs().max(1).into());
    }
    json::response(status, &body)
}

/// The v0 SDK for Python drops the body of a failed download, and shows only the status line.
fn refuse_in_status_line(refusal: &Refusal) -> Response {
    with_reason(refuse(refusal), &refusal.for_agent())
}
