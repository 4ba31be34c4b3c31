//! Modal: a gRPC control plane, and for each sandbox's task a command router.

mod api;
mod control;
mod create;
mod files;
mod guest;
mod images;
mod input;
mod internal_calls;
mod listing;
mod mounts;
mod network;
mod open_files;
mod outbound;
mod pooled;
mod proto;
mod router;
mod screened;
mod secrets;
mod tunnels;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use http::HeaderValue;
use http::request::Parts;

use self::api::AuthTokens;
use self::proto::{Any, RpcRetryPolicy, RpcStatus};
use crate::drivers::firewall::Firewall;
use crate::drivers::links::Visit;
use crate::drivers::uploads;
use crate::wire::proto::Message;
use crate::wire::{Request, Response, grpc, header};
use crate::{Account, Adapter, Call, Caller, Credential, Description, Guest, Kind, Network, Recognised, Refusal, Site};

const CONTROL: &str = "modal.client.ModalClient";
const ROUTER: &str = "modal.task_command_router.TaskCommandRouter";
/// Names the stored router access, and the purpose of the token that the gateway issues in its place.
const ROUTER_ACCESS: &str = "router";
const RESOURCE_EXHAUSTED: u64 = 8;
const RETRY_POLICY: &str = "type.modal.com/modal.client.RPCRetryPolicy";
/// The SDKs sleep for as long as they are told, so a longer wait is left to their caller.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Modal {
    tokens: Arc<AuthTokens>,
}

#[async_trait]
impl Adapter for Modal {
    fn describe(&self) -> Description<'_> {
        Description {
            kind: "modal",
            default_api_url: "https://api.modal.com",
            gaps: &["ports", "dns", "builds"],
            options: &[],
        }
    }

    fn guest(&self) -> Option<&dyn Guest> {
        Some(self)
    }

    fn sdk_env(&self, site: &Site, token: &str) -> Vec<(String, String)> {
        let variables =
            [("MODAL_SERVER_URL", site.url.as_str()), ("MODAL_TOKEN_ID", "sandgate"), ("MODAL_TOKEN_SECRET", token)];
        variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
    }

    fn check_create(&self, _: &str, network: &Network, account: &Account) -> Result<(), Refusal> {
        network::ModalFirewall { injection: Default::default(), is_blocked: false }.render(network, account).map(drop)
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        if let Some(visit) = Visit::of(&head.uri, &head.headers, site, tunnels::TAG) {
            return Some(visit.recognised());
        }
        if uploads::is_one(head, site, "modal") {
            return Some(uploads::recognised(head));
        }
        if site.names_a_port(&head.uri, &head.headers) {
            return None;
        }
        let text = |name| header(&head.headers, name).ok().flatten();
        let credential = match head.uri.path().strip_prefix('/')?.split_once('/')?.0 {
            CONTROL => text("x-modal-token-secret").map(|token| Credential::Identity(token.to_owned())),
            ROUTER => {
                let token = text("authorization").and_then(|value| value.strip_prefix("Bearer "));
                token.map(|token| Credential::Issued { token: token.to_owned(), purpose: ROUTER_ACCESS })
            }
            _ => return None,
        };
        Some(Recognised { credential, render: Box::new(refuse) })
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        if let Some(visit) = Visit::of(request.uri(), request.headers(), caller.site(), tunnels::TAG) {
            return tunnels::visit(visit, request, caller).await;
        }
        let (head, body) = request.into_parts();
        if uploads::is_one(&head, caller.site(), "modal") {
            return uploads::decode(Request::from_parts(head, body), caller);
        }
        let rpc = api::parse(self.tokens.clone(), head)?;
        match (rpc.is_for_router(), rpc.method.as_str()) {
            (true, input::STREAM) => input::stream(rpc, body, caller).await,
            (true, _) => router::decode(rpc.read(body).await?, caller).await,
            (false, open_files::STEP) => open_files::step(rpc, body, caller).await,
            (false, _) => control::decode(rpc.read(body).await?, caller).await,
        }
    }
}

/// The SDKs try again after any status that comes with a retry policy.
fn refuse(refusal: &Refusal) -> Response {
    let mut response = grpc::refuse(refusal);
    if let Some(wait) = refusal.retry_after.filter(|wait| refusal.kind == Kind::Limited && *wait <= LONGEST_WAIT) {
        let policy = Message::of(RpcRetryPolicy::RETRY_AFTER_SECS, wait.as_secs_f32());
        let details = Message::of(RpcStatus::CODE, RESOURCE_EXHAUSTED)
            .with(RpcStatus::MESSAGE, &refusal.for_agent())
            .with(RpcStatus::DETAILS, Message::of(Any::TYPE_URL, RETRY_POLICY).with(Any::VALUE, policy));
        if let Ok(details) = HeaderValue::try_from(BASE64_STANDARD_NO_PAD.encode(details.encode())) {
            response.headers_mut().insert("grpc-status-details-bin", details);
        }
    }
    response
}
