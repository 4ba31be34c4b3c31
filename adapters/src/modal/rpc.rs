//! A call as the gateway has read it, and the credentials that it reaches Modal with.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::request::Parts;
use http::{HeaderValue, Method, Version};
use parking_lot::Mutex;
use sandgate_policies::Sandbox;

use super::{CONTROL, ROUTER, ROUTER_ACCESS};
use crate::wire::frames::Frame;
use crate::wire::grpc::{self, Answer};
use crate::wire::proto::Message;
use crate::wire::{Body, Request, Response, copy_headers, header, outbound, read, scoped, secret_header};
use crate::{Call, Caller, Intent, Kind, Link, Refusal, account_wide};

/// The names of what is kept with a sandbox.
pub const TASK: &str = "task";
pub const SANDBOX_TOKEN: &str = "sandbox-token";
/// The SDKs fetch a new stand-in when this one is refused as expired.
const STAND_IN_LIFE: Duration = Duration::from_secs(86_400);
/// A token this close to its end is replaced.
const MARGIN_SECONDS: i64 = 60;
/// What the gateway's own calls say that they are: the Python SDK that its reading of the protocol follows.
const CLIENT: [(&str, &str); 2] = [("x-modal-client-type", "1"), ("x-modal-client-version", "1.7.1")];

/// Modal's short-lived token for each of the accounts' keys.
pub type AuthTokens = Mutex<HashMap<String, String>>;

#[derive(Clone)]
pub struct Rpc {
    pub is_for_router: bool,
    pub method: String,
    pub head: Parts,
    pub message: Message,
    /// The sandbox that it is about, once selected.
    pub sandbox: String,
    tokens: Arc<AuthTokens>,
}

impl Rpc {
    pub fn new(tokens: Arc<AuthTokens>, head: Parts) -> Result<Self, Refusal> {
        let path = head.uri.path();
        let method = path.strip_prefix(ROUTER).or_else(|| path.strip_prefix(CONTROL));
        let method =
            method.filter(|name| head.method == Method::POST && name.chars().all(|c| c.is_ascii_alphanumeric()));
        let method = method.ok_or_else(|| Refusal::unknown_route(&head.method, path))?.to_owned();
        if !matches!(header(&head.headers, "content-type")?, Some("application/grpc" | "application/grpc+proto")) {
            return Err(Refusal::invalid("the call must be application/grpc"));
        }
        Ok(Self {
            is_for_router: path.starts_with(ROUTER),
            method,
            head,
            message: Message::default(),
            sandbox: String::new(),
            tokens,
        })
    }

    pub async fn read(mut self, body: Body) -> Result<Self, Refusal> {
        self.message = Message::parse(Frame::only(read(&self.head.headers, body).await?)?.message())?;
        Ok(self)
    }

    /// Makes the call about the sandbox whose id is in this field.
    pub async fn select(&mut self, tag: u32, caller: &mut dyn Caller) -> Result<Arc<Sandbox>, Refusal> {
        self.sandbox = self.message.text(tag)?;
        caller.select(&self.sandbox).await
    }

    /// Makes the call about the sandbox that has this task.
    pub async fn select_task(&mut self, task: &str, caller: &mut dyn Caller) -> Result<(), Refusal> {
        let unknown = || {
            Refusal::new(
                Kind::NotFound,
                format!("the task {task:.100} is not that of a sandbox which this call may name"),
            )
        };
        self.sandbox = match caller.bound_sandbox() {
            Some(id) => id.to_owned(),
            None => caller.lookup_name(&task_key(task)).await?.ok_or_else(unknown)?.value,
        };
        caller.select(&self.sandbox).await?;
        if caller.secret(TASK).await?.as_deref() == Some(task) { Ok(()) } else { Err(unknown()) }
    }

    pub fn unknown(&self) -> Refusal {
        Refusal::unknown_route(&self.head.method, self.head.uri.path())
    }

    /// A call whose reply, one message or many, has nothing to hide.
    pub fn relayed(self, intent: impl Into<Intent>) -> Call {
        Call::new(intent, async move |link| grpc::stream(self.send(&*link, grpc::body(&self.message)).await?, ()))
    }

    pub fn manage_provider(self) -> Call {
        let operation = account_wide(&self.method);
        self.relayed(operation)
    }

    pub async fn call(&self, link: &dyn Link) -> Result<Answer, Refusal> {
        Answer::read(self.send(link, grpc::body(&self.message)).await?).await
    }

    /// Makes the call, and lets `edit` change a successful reply.
    pub async fn rewrite(
        &self,
        link: &dyn Link,
        edit: impl AsyncFnOnce(Message) -> Result<Message, Refusal>,
    ) -> Result<Response, Refusal> {
        let mut answer = self.call(link).await?;
        if let Some(message) = answer.message.take() {
            answer.message = Some(edit(message).await?);
        }
        Ok(answer.into_response())
    }

    pub async fn send(&self, link: &dyn Link, body: Body) -> Result<Response, Refusal> {
        let mut request = match self.is_for_router {
            true => self.to_router(link, body).await?,
            false => self.to_control(link, &self.method, body).await?,
        };
        copy_headers(
            &self.head.headers,
            request.headers_mut(),
            &["grpc-timeout", "x-retry-attempt", "x-throttle-retry-attempt"],
        );
        if let Some(key) = header(&self.head.headers, "x-idempotency-key")? {
            secret_header(request.headers_mut(), "x-idempotency-key", &scoped(link.agent(), key))?;
        }
        link.send(request).await
    }

    /// A control call of the gateway's own, on the way to this one.
    pub async fn aside(&self, link: &dyn Link, method: &str, message: &Message) -> Result<Message, Refusal> {
        Answer::read(link.send(self.to_control(link, method, grpc::body(message)).await?).await?).await?.succeeded()
    }

    /// The gateway's own `jwt` and `url` (fields 1 and 2) in place of those in `access`, which are kept.
    pub async fn disguise_access(&self, link: &dyn Link, sandbox: &str, access: &Message) -> Result<Message, Refusal> {
        link.sandboxes().store_secrets([stored_access(access)?].into()).await?;
        // The JavaScript SDK insists on `https`, and on loopback then connects without TLS.
        let is_javascript = header(&self.head.headers, "user-agent")?.is_some_and(|agent| agent.contains("grpc-node"));
        let url = if is_javascript { link.site().url.replacen("http:", "https:", 1) } else { link.site().url.clone() };
        Ok(Message::of(1, &stand_in(link, Some(sandbox), ROUTER_ACCESS)?).with(2, &url))
    }

    async fn to_control(&self, link: &dyn Link, method: &str, body: Body) -> Result<Request, Refusal> {
        let mut request = self.with_key(link, method, body)?;
        if method.starts_with("Sandbox") {
            secret_header(request.headers_mut(), "x-modal-auth-token", &self.auth_token(link).await?)?;
            if let Some(token) = link.sandboxes().secret(SANDBOX_TOKEN) {
                secret_header(request.headers_mut(), "x-modal-sandbox-token", &token)?;
            }
        }
        Ok(request)
    }

    async fn to_router(&self, link: &dyn Link, body: Body) -> Result<Request, Refusal> {
        let mut access = link.sandboxes().secret(ROUTER_ACCESS).unwrap_or_default();
        if !access.split(' ').next().is_some_and(is_fresh) {
            let (method, id) = match is_v1(&self.sandbox) {
                true => ("TaskGetCommandRouterAccess", link.sandboxes().secret(TASK).unwrap_or_default()),
                false => ("SandboxGetCommandRouterAccess", self.sandbox.clone()),
            };
            let fresh = stored_access(&self.aside(link, method, &Message::of(1, &id)).await?)?;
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
        let mut request = request(&url.origin().ascii_serialization(), ROUTER, &self.method, body)?;
        secret_header(request.headers_mut(), "authorization", &format!("Bearer {jwt}"))?;
        Ok(request)
    }

    fn with_key(&self, link: &dyn Link, method: &str, body: Body) -> Result<Request, Refusal> {
        let (mut request, key) = (request(link.account().api_url.as_str(), CONTROL, method, body)?, link.api_key());
        let id = key.id.ok_or_else(|| {
            Refusal::failed(format!("[providers.{}] needs a token id beside its secret", link.account().name))
        })?;
        let headers = request.headers_mut();
        for (name, value) in CLIENT {
            headers.insert(name, HeaderValue::from_static(value));
        }
        copy_headers(
            &self.head.headers,
            headers,
            &["x-modal-client-", "x-modal-libmodal-version", "x-modal-python-version"],
        );
        secret_header(headers, "x-modal-token-id", &id)?;
        secret_header(headers, "x-modal-token-secret", &key.secret)?;
        Ok(request)
    }

    async fn auth_token(&self, link: &dyn Link) -> Result<String, Refusal> {
        let key = scoped(&link.account().name, link.api_key().secret);
        if let Some(token) = self.tokens.lock().get(&key).filter(|token| is_fresh(token)) {
            return Ok(token.clone());
        }
        let reply = link.send(self.with_key(link, "AuthTokenGet", grpc::body(&Message::default()))?).await?;
        let token = Answer::read(reply).await?.succeeded()?.text(1)?;
        let mut tokens = self.tokens.lock();
        tokens.retain(|_, token| is_fresh(token));
        tokens.insert(key, token.clone());
        Ok(token)
    }
}

/// An errand's `base` is empty.
pub fn request(base: &str, service: &str, method: &str, body: Body) -> Result<Request, Refusal> {
    let mut request = outbound(Method::POST, base, &format!("{service}{method}"), body)?;
    *request.version_mut() = Version::HTTP_2;
    request.headers_mut().insert("content-type", grpc::CONTENT_TYPE);
    request.headers_mut().insert("te", HeaderValue::from_static("trailers"));
    Ok(request)
}

/// Router calls name a task and not its sandbox.
pub async fn learn_task(link: &dyn Link, sandbox: &str, task: &str) -> Result<(), Refusal> {
    if task.is_empty() || link.sandboxes().secret(TASK).as_deref() == Some(task) {
        return Ok(());
    }
    link.sandboxes().claim_name(&task_key(task), sandbox).await?;
    link.sandboxes().store_secrets([(TASK.to_owned(), task.to_owned())].into()).await
}

pub fn stand_in(link: &dyn Link, sandbox: Option<&str>, purpose: &str) -> Result<String, Refusal> {
    link.issue_token(sandbox, purpose, STAND_IN_LIFE)
}

/// The SDKs choose their methods by the shape of the id.
pub fn is_v1(sandbox: &str) -> bool {
    sandbox.strip_prefix("sb-").is_some_and(|rest| rest.len() == 22 && rest.chars().all(|c| c.is_ascii_alphanumeric()))
}

fn task_key(task: &str) -> String {
    format!("task:{task}")
}

fn stored_access(access: &Message) -> Result<(String, String), Refusal> {
    Ok((ROUTER_ACCESS.to_owned(), format!("{} {}", access.text(1)?, access.text(2)?)))
}

fn is_fresh(jwt: &str) -> bool {
    let claims = jwt.split('.').nth(1).and_then(|part| BASE64_URL_SAFE_NO_PAD.decode(part.trim_end_matches('=')).ok());
    let expiry = claims.and_then(|json| serde_json::from_slice::<serde_json::Value>(&json).ok()?.get("exp")?.as_f64());
    expiry.is_some_and(|expiry| expiry > (chrono::Utc::now().timestamp() + MARGIN_SECONDS) as f64)
}
