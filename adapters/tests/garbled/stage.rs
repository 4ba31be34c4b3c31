//! A gateway that allows everything, in front of a provider that says what it is told to. It writes down all that an
//! adapter does with it.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use sandgate_adapters::wire::{Request, Response, full};
use sandgate_adapters::{
    Account, ApiKey, Caller, ExecHandle, Guard, Intent, IssuedLink, Link, NameClaim, Network, NetworkRequest,
    NewSandbox, Refusal, Sandboxes, Site,
};
use sandgate_policies::{Operation, Sandbox};
use serde_json::json;

use super::text;

const AGENT: &str = "spiffe://corp.test/agent";

/// What lasts from one call of a conversation to the next.
#[derive(Default)]
pub struct State {
    pub transcript: Vec<String>,
    /// The provider's next replies. The last one is repeated.
    pub replies: VecDeque<(http::StatusCode, Bytes)>,
    /// If set, the provider's next reply switches protocols, and has these extensions.
    pub upgrade: Option<http::Extensions>,
    /// If set, what [`Sandboxes::adopt`] answers.
    pub adopt_error: Option<Refusal>,
    /// If set, what [`Sandboxes::claim_name`] answers.
    pub claim_error: Option<Refusal>,
    /// If set, every sandbox has the guard, and a call that takes it gets this.
    pub guard: Option<Guard>,
    /// If set, policy denies what is the whole account's, and links that lead around the gateway.
    pub is_held_to_its_own: bool,
    takes_guard: bool,
    secrets: BTreeMap<String, String>,
    names: BTreeMap<String, String>,
    /// The unread notices of each exec that awaits its exit code.
    pending: HashMap<String, Arc<Mutex<Vec<String>>>>,
}

#[derive(Clone)]
pub struct Stage {
    pub site: Site,
    pub account: Arc<Account>,
    pub state: Arc<Mutex<State>>,
    /// Every exec that is given a proxy credential has one connection refused.
    pub notices: Arc<Mutex<Vec<String>>>,
}

impl Stage {
    pub fn log(&self, line: impl Into<String>) {
        self.state.lock().transcript.push(line.into());
    }

    pub fn decide(&self, intent: &Intent) {
        for operation in &intent.operations {
            drop(operation.summary());
            self.log(format!("decided {}", text::json(&json!(operation))));
        }
        let is_guarded = intent.takes_guard && self.has_guard();
        self.state.lock().takes_guard = is_guarded;
        if is_guarded {
            self.log("decided as guarded");
        }
        if let Some(input) = &intent.input {
            self.log(format!("decided input to {}: {:?}, eof {}", input.process, input.data, input.eof));
        }
        if let Some(rules) = &intent.network {
            self.log(format!("recorded network {}", text::json(rules)));
        }
    }
}

#[async_trait]
impl Caller for Stage {
    fn wants_results(&self) -> bool {
        false
    }

    fn agent(&self) -> &str {
        AGENT
    }

    fn site(&self) -> &Site {
        &self.site
    }

    fn account(&self) -> Result<Arc<Account>, Refusal> {
        Ok(self.account.clone())
    }

    fn guard_program(&self) -> Option<&'static [u8]> {
        self.has_guard().then_some(b"the guard")
    }

    fn has_guard(&self) -> bool {
        self.state.lock().guard.is_some()
    }

    fn bound_sandbox(&self) -> Option<&str> {
        // CodeSandbox's socket names its sandbox in no other way.
        (self.account.name == "codesandbox").then_some("a")
    }

    async fn select(&mut self, id: &str) -> Result<Arc<Sandbox>, Refusal> {
        self.log(format!("selected {id}"));
        Ok(Arc::new(Sandbox { id: id.into(), owner: AGENT.into(), home: "/home/user".into(), ..Sandbox::default() }))
    }

    async fn secret(&mut self, name: &str) -> Result<Option<String>, Refusal> {
        let secret = Sandboxes::secret(self, name);
        if secret.is_none() {
            self.log(format!("read the database for the secret {name}"));
        }
        Ok(secret)
    }

    async fn lookup_name(&self, name: &str) -> Result<Option<NameClaim>, Refusal> {
        Sandboxes::lookup_name(self, name).await
    }

    fn would_deny(&self, _: Vec<Operation>) -> bool {
        self.state.lock().is_held_to_its_own
    }

    fn unseal(&self, purpose: &str, sealed: &str) -> Result<String, Refusal> {
        sealed.strip_prefix(&format!("{purpose}:")).map(String::from).ok_or_else(|| Refusal::invalid("not sealed"))
    }

    fn new_network(&self, request: Option<NetworkRequest>) -> Result<Network, Refusal> {
        let request = request.unwrap_or_default();
        Ok(Network { hosts: request.only.clone(), proxy: None, requested: request })
    }

    fn network(&self, request: Option<NetworkRequest>) -> Result<Network, Refusal> {
        // A request that says nothing keeps what the sandbox has, which here is no network.
        self.new_network(request.or(Some(NetworkRequest::off())))
    }
}

#[async_trait]
impl Link for Stage {
    fn audit_id(&self) -> String {
        "id".into()
    }

    fn agent(&self) -> &str {
        AGENT
    }

    fn site(&self) -> &Site {
        &self.site
    }

    fn account(&self) -> &Account {
        &self.account
    }

    fn api_key(&self) -> ApiKey {
        ApiKey { id: Some("id".into()), secret: "key".into() }
    }

    async fn send(&self, request: Request) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(Refusal::failed)?.to_bytes();
        self.log(format!("sent {}", text::request(&head, &body)));

        let mut state = self.state.lock();
        let next = if state.replies.len() > 1 { state.replies.pop_front() } else { state.replies.front().cloned() };
        let (status, body) = next.unwrap_or_default();
        let trailers = http::HeaderMap::from_iter([(http::HeaderName::from_static("grpc-status"), 0.into())]);
        let mut reply = Response::new(full(body).with_trailers(async { Some(Ok(trailers)) }).boxed_unsync());
        *reply.status_mut() = status;
        let content_type = head.headers.get("accept").or(head.headers.get("content-type")).cloned();
        let content_type = content_type.unwrap_or(http::HeaderValue::from_static("application/json"));
        reply.headers_mut().insert("content-type", content_type);
        if let Some(extensions) = state.upgrade.take() {
            *reply.status_mut() = http::StatusCode::SWITCHING_PROTOCOLS;
            *reply.extensions_mut() = extensions;
        }
        Ok(reply)
    }

    async fn admit(&self, intent: Intent) -> Result<Arc<dyn Link>, Refusal> {
        self.decide(&intent);
        Ok(Arc::new(Self { notices: Arc::default(), ..self.clone() }))
    }

    async fn record_part(&self, exec: Operation) -> Result<Arc<dyn Link>, Refusal> {
        self.log(format!("recorded the part {}", exec.summary()));
        Ok(Arc::new(Self { notices: Arc::default(), ..self.clone() }))
    }

    async fn refuse(&self, _: &str, refusal: Refusal) -> Refusal {
        refusal
    }

    fn wants_results(&self) -> bool {
        false
    }

    async fn cut(&self) -> Refusal {
        std::future::pending().await
    }

    fn issue_token(&self, _: Option<&str>, purpose: &str, _: Duration) -> Result<String, Refusal> {
        Ok(format!("issued-{purpose}"))
    }

    fn issue_signing_token(&self, _: &str, purpose: &str, _: Duration) -> Result<(String, String), Refusal> {
        Ok(("signer:agent".into(), format!("issued-{purpose}")))
    }

    async fn issue_link(&self, prefix: &str, _: Duration) -> Result<IssuedLink, Refusal> {
        Ok(IssuedLink { label: format!("{prefix}-secret"), url: format!("https://{prefix}-secret.sandbox.test") })
    }

    fn seal(&self, purpose: &str, text: &str) -> Result<String, Refusal> {
        Ok(format!("{purpose}:{text}"))
    }

    fn moved(&self, _: u64, _: u64) {}

    fn screen(&self, _: sandgate_policies::Channel) -> Option<Box<dyn sandgate_adapters::Screen>> {
        None
    }

    fn wrote(&self, _: sandgate_adapters::Written) {}

    fn failed(&self, cause: &Refusal) {
        self.log(format!("failed: {cause}"));
    }

    async fn install_guard(&self) {
        if self.has_guard() {
            self.log("asked for the guard to be installed");
        }
    }

    fn sandboxes(&self) -> &dyn Sandboxes {
        self
    }

    fn exec(&self) -> Arc<dyn ExecHandle> {
        Arc::new(self.clone())
    }
}

#[async_trait]
impl Sandboxes for Stage {
    async fn adopt(&self, sandbox: NewSandbox) -> Result<(), Refusal> {
        let NewSandbox { id, template, tags, home, env, secrets, network, .. } = sandbox;
        let details = json!({
            "template": template, "tags": tags, "home": home, "env": env, "secrets": secrets, "hosts": network.hosts,
        });
        let mut state = self.state.lock();
        if let Some(refusal) = state.adopt_error.clone() {
            state.transcript.push(format!("could not adopt {id}"));
            return Err(refusal);
        }
        state.transcript.push(format!("adopted {id} {}", text::json(&details)));
        state.secrets.extend(secrets);
        Ok(())
    }

    async fn claim_warm(&self, _: &str, _: Option<u64>) -> Option<String> {
        None
    }

    async fn discard_warm(&self, _: &Refusal) {}

    async fn network_applied(&self, network: &Network) -> Result<(), Refusal> {
        self.log(format!("network applied {}", json!(network.hosts)));
        Ok(())
    }

    async fn ended(&self) {
        self.log("ended");
    }

    async fn store_secrets(&self, mut secrets: BTreeMap<String, String>) -> Result<(), Refusal> {
        secrets.retain(|name, value| Sandboxes::secret(self, name).unwrap_or_default() != *value);
        if !secrets.is_empty() {
            self.log(format!("stored {}", json!(secrets)));
        }
        self.state.lock().secrets.extend(secrets);
        Ok(())
    }

    async fn forget_secrets(&self, prefix: &str) -> Result<(), Refusal> {
        self.state.lock().secrets.retain(|name, _| !name.starts_with(prefix));
        Ok(())
    }

    fn secret(&self, name: &str) -> Option<String> {
        self.state.lock().secrets.get(name).filter(|value| !value.is_empty()).cloned()
    }

    async fn claim_name(&self, name: &str, value: &str) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        if let Some(refusal) = state.claim_error.clone() {
            return Err(refusal);
        }
        state.transcript.push(format!("claimed {name} = {value}"));
        state.names.insert(name.into(), value.into());
        Ok(())
    }

    async fn lookup_name(&self, name: &str) -> Result<Option<NameClaim>, Refusal> {
        self.log(format!("read the database for the name {name}"));
        Ok(self.state.lock().names.get(name).map(|value| NameClaim { owner: AGENT.into(), value: value.clone() }))
    }

    /// Every second sandbox is another agent's.
    async fn visible(&self, sandboxes: Vec<String>) -> HashSet<String> {
        sandboxes.into_iter().step_by(2).collect()
    }

    fn pending_exec(&self, process: &str) -> Option<Arc<dyn ExecHandle>> {
        let notices = self.state.lock().pending.get(process)?.clone();
        Some(Arc::new(Self { notices, ..self.clone() }))
    }

    fn exec_exited(&self, process: &str, code: i32) {
        if let Some(exec) = self.pending_exec(process) {
            exec.exited(code);
        }
    }
}

#[async_trait]
impl ExecHandle for Stage {
    fn started_by(&self) -> &str {
        AGENT
    }

    fn env(&self) -> BTreeMap<String, String> {
        *self.notices.lock() = vec!["refused a.test\n".into()];
        [("HTTPS_PROXY".into(), "http://proxy.test".into())].into()
    }

    fn guard(&self) -> Option<Guard> {
        let state = self.state.lock();
        state.guard.clone().filter(|_| state.takes_guard)
    }

    async fn started(&self, process: &str, terminal: bool) -> Result<(), Refusal> {
        self.log(format!("exec started as {process}, terminal {terminal}"));
        Ok(())
    }

    fn await_exit(self: Arc<Self>, process: &str) {
        self.log(format!("exec awaits its exit as {process}"));
        self.state.lock().pending.insert(process.into(), self.notices.clone());
    }

    fn notices(&self) -> Vec<String> {
        std::mem::take(&mut self.notices.lock())
    }

    fn printed(&self, output: &mut dyn FnMut() -> Vec<u8>) {
        let output = Bytes::from(output());
        if !output.is_empty() {
            self.log(format!("exec printed {output:?}"));
        }
    }

    fn exited(&self, code: i32) {
        self.log(format!("exec exited {code}"));
        self.state.lock().pending.retain(|_, notices| !Arc::ptr_eq(notices, &self.notices));
    }
}
