//! How a call reaches Modal: the credentials for its control plane, and for each task's command router.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method};
use parking_lot::Mutex;
use sandgate_policies::Sandbox;

use super::proto::{AuthTokenGetResponse, CommandRouterAccess, SandboxGetCommandRouterAccessRequest};
use super::{CONTROL, ROUTER, ROUTER_ACCESS};
use crate::wire::proto::Message;
use crate::wire::rpc::{GrpcApi, GrpcRequest};
use crate::wire::{copy_headers, header, scoped, secret_header};
use crate::{Call, Caller, Kind, Link, Refusal, account_wide};

/// The names of what is kept with a sandbox.
pub const TASK: &str = "task";
pub const SANDBOX_TOKEN: &str = "sandbox-token";
/// The SDKs fetch a new token when one that the gateway issued is refused as expired.
const TOKEN_LIFE: Duration = Duration::from_secs(86_400);
/// The agent's headers that are about one call, and so not about others that the gateway makes on the way to it.
const PER_CALL: [&str; 3] = ["grpc-timeout", "x-retry-attempt", "x-throttle-retry-attempt"];
const IDEMPOTENCY_KEY: &str = "x-idempotency-key";
/// A token this close to its end is replaced.
const MARGIN_SECONDS: i64 = 60;
/// What the gateway's own calls say that they are: the Python SDK that its reading of the protocol follows.
const CLIENT: [(&str, &str); 2] = [("x-modal-client-type", "1"), ("x-modal-client-version", "1.7.1")];

/// Modal's short-lived token for each of the accounts' keys.
pub type AuthTokens = Mutex<HashMap<String, String>>;

pub type ModalRequest = GrpcRequest<ModalApi>;

#[derive(Clone)]
pub struct ModalApi {
    /// The sandbox that the call is about, once selected.
    pub sandbox: String,
    tokens: Arc<AuthTokens>,
}

/// The message is still to be read.
pub fn parse(tokens: Arc<AuthTokens>, head: Parts) -> Result<ModalRequest, Refusal> {
    let rpc = GrpcRequest::parse(ModalApi { sandbox: String::new(), tokens }, head)?;
    let is_plain = rpc.head.method == Method::POST && rpc.method.chars().all(|c| c.is_ascii_alphanumeric());
    if !is_plain || ![CONTROL, ROUTER].contains(&rpc.service.as_str()) {
        return Err(rpc.unknown_route());
    }
    if !matches!(header(&rpc.head.headers, "content-type")?, Some("application/grpc" | "application/grpc+proto")) {
        return Err(Refusal::invalid("the call must be application/grpc"));
    }
    Ok(rpc)
}

#[async_trait]
impl GrpcApi for ModalApi {
    async fn address(rpc: &ModalRequest, link: &dyn Link) -> Result<(String, HeaderMap), Refusal> {
        let (base, mut metadata) =
            if rpc.is_for_router() { rpc.to_router(link).await? } else { rpc.to_control(link).await? };
        copy_headers(&rpc.head.headers, &mut metadata, &PER_CALL);
        if let Some(key) = header(&rpc.head.headers, IDEMPOTENCY_KEY)? {
            secret_header(&mut metadata, IDEMPOTENCY_KEY, &scoped(link.agent(), key))?;
        }
        Ok((base, metadata))
    }
}

impl ModalRequest {
    pub fn is_for_router(&self) -> bool {
        self.service == ROUTER
    }

    /// Makes the call about the sandbox whose id is in this field.
    pub async fn select(&mut self, tag: u32, caller: &mut dyn Caller) -> Result<Arc<Sandbox>, Refusal> {
        self.api.sandbox = self.message.text(tag)?;
        caller.select(&self.api.sandbox).await
    }

    /// Makes the call about the sandbox that has this task.
    pub async fn select_task(&mut self, task: &str, caller: &mut dyn Caller) -> Result<(), Refusal> {
        let unknown = || {
            Refusal::new(
                Kind::NotFound,
                format!("the task {task:.100} is not that of a sandbox which this call may name"),
            )
        };
        self.api.sandbox = match caller.bound_sandbox() {
            Some(id) => id.to_owned(),
            None => caller.lookup_name(&task_key(task)).await?.ok_or_else(unknown)?.value,
        };
        caller.select(&self.api.sandbox).await?;
        if caller.secret(TASK).await?.as_deref() == Some(task) { Ok(()) } else { Err(unknown()) }
    }

    pub fn manage_provider(self) -> Call {
        let operation = account_wide(&self.method);
        self.relayed(operation)
    }

    /// A call of the gateway's own, on the way to this one.
    pub fn beside(&self, service: &str, method: &str, message: Message) -> Self {
        let mut rpc = Self::internal(self.api.clone(), service, method, message);
        rpc.head.headers.clone_from(&self.head.headers);
        for name in PER_CALL.into_iter().chain([IDEMPOTENCY_KEY]) {
            rpc.head.headers.remove(name);
        }
        rpc
    }

    /// The gateway's own `jwt` and `url` in place of those in `access`, which are kept.
    pub async fn disguise_access(&self, link: &dyn Link, sandbox: &str, access: &Message) -> Result<Message, Refusal> {
        link.sandboxes().store_secrets([stored_access(access)?].into()).await?;
        // The JavaScript SDK insists on `https`, and on loopback then connects without TLS.
        let is_javascript = header(&self.head.headers, "user-agent")?.is_some_and(|agent| agent.contains("grpc-node"));
        let url = if is_javascript { link.site().url.replacen("http:", "https:", 1) } else { link.site().url.clone() };
        Ok(Message::of(CommandRouterAccess::JWT, &issue_token(link, Some(sandbox), ROUTER_ACCESS)?)
            .with(CommandRouterAccess::URL, &url))
    }

    async fn to_control(&self, link: &dyn Link) -> Result<(String, HeaderMap), Refusal> {
        let key = link.api_key();
        let id = key.id.ok_or_else(|| {
            Refusal::failed(format!("[providers.{}] needs a token id beside its secret", link.account().name))
        })?;
        let mut metadata = HeaderMap::new();
        for (name, value) in CLIENT {
            metadata.insert(name, HeaderValue::from_static(value));
        }
        copy_headers(
            &self.head.headers,
            &mut metadata,
            &["x-modal-client-", "x-modal-libmodal-version", "x-modal-python-version"],
        );
        secret_header(&mut metadata, "x-modal-token-id", &id)?;
        secret_header(&mut metadata, "x-modal-token-secret", &key.secret)?;
        if self.method.starts_with("Sandbox") {
            secret_header(&mut metadata, "x-modal-auth-token", &self.auth_token(link).await?)?;
            if let Some(token) = link.sandboxes().secret(SANDBOX_TOKEN) {
                secret_header(&mut metadata, "x-modal-sandbox-token", &token)?;
            }
        }
        Ok((link.account().api_url.to_string(), metadata))
    }

    async fn to_router(&self, link: &dyn Link) -> Result<(String, HeaderMap), Refusal> {
        let mut access = link.sandboxes().secret(ROUTER_ACCESS).unwrap_or_default();
        if !access.split(' ').next().is_some_and(is_fresh) {
            let (method, id) = match is_v1(&self.api.sandbox) {
                true => ("TaskGetCommandRouterAccess", link.sandboxes().secret(TASK).unwrap_or_default()),
                false => ("SandboxGetCommandRouterAccess", self.api.sandbox.clone()),
            };
            let lookup =
                self.beside(CONTROL, method, Message::of(SandboxGetCommandRouterAccessRequest::SANDBOX_ID, &id));
            let fresh = stored_access(&lookup.fetch(link).await?)?;
            access.clone_from(&fresh.1);
            link.sandboxes().store_secrets([fresh].into()).await?;
        }
        let (jwt, url) = access.split_once(' ').unwrap_or_default();
        // As in the SDKs, the URL's path is dropped.
        let url = url::Url::parse(url)
            .ok()
            .filter(|url| url.scheme() == "https" || link.account().api_url.scheme() == "http");
        let url = link
            .account()
            .sandbox_url
            .clone()
            .or(url)
            .ok_or_else(|| Refusal::failed("Modal's address for this sandbox is not https"))?;
        let mut metadata = HeaderMap::new();
        secret_header(&mut metadata, "authorization", &format!("Bearer {jwt}"))?;
        Ok((url.origin().ascii_serialization(), metadata))
    }

    async fn auth_token(&self, link: &dyn Link) -> Result<String, Refusal> {
        let key = scoped(&link.account().name, link.api_key().secret);
        if let Some(token) = self.api.tokens.lock().get(&key).filter(|token| is_fresh(token)) {
            return Ok(token.clone());
        }
        let reply = self.beside(CONTROL, "AuthTokenGet", Message::default()).fetch(link).await?;
        let token = reply.text(AuthTokenGetResponse::TOKEN)?;
        let mut tokens = self.api.tokens.lock();
        tokens.retain(|_, token| is_fresh(token));
        tokens.insert(key, token.clone());
        Ok(token)
    }
}

/// Router calls name a task and not its sandbox.
pub async fn learn_task(link: &dyn Link, sandbox: &str, task: &str) -> Result<(), Refusal> {
    if task.is_empty() || link.sandboxes().secret(TASK).as_deref() == Some(task) {
        return Ok(());
    }
    link.sandboxes().claim_name(&task_key(task), sandbox).await?;
    link.sandboxes().store_secrets([(TASK.to_owned(), task.to_owned())].into()).await
}

pub fn issue_token(link: &dyn Link, sandbox: Option<&str>, purpose: &str) -> Result<String, Refusal> {
    link.issue_token(sandbox, purpose, TOKEN_LIFE)
}

/// The SDKs choose their methods by the shape of the id.
pub fn is_v1(sandbox: &str) -> bool {
    sandbox.strip_prefix("sb-").is_some_and(|rest| rest.len() == 22 && rest.chars().all(|c| c.is_ascii_alphanumeric()))
}

/// A method's name for this sandbox's generation.
pub fn versioned(method: &str, sandbox: &str) -> String {
    format!("{method}{}", if is_v1(sandbox) { "" } else { "V2" })
}

fn task_key(task: &str) -> String {
    format!("task:{task}")
}

fn stored_access(access: &Message) -> Result<(String, String), Refusal> {
    Ok((
        ROUTER_ACCESS.to_owned(),
        format!("{} {}", access.text(CommandRouterAccess::JWT)?, access.text(CommandRouterAccess::URL)?),
    ))
}

fn is_fresh(jwt: &str) -> bool {
    let claims = jwt.split('.').nth(1).and_then(|part| BASE64_URL_SAFE_NO_PAD.decode(part.trim_end_matches('=')).ok());
    let expiry = claims.and_then(|json| serde_json::from_slice::<serde_json::Value>(&json).ok()?.get("exp")?.as_f64());
    expiry.is_some_and(|expiry| expiry > (chrono::Utc::now().timestamp() + MARGIN_SECONDS) as f64)
}
