//! A gateway that allows everything, in front of a provider that says what it is told to.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use sandgate_adapters::wire::{Request, Response, full};
use sandgate_adapters::{
    Account, ApiKey, Caller, ExecHandle, Intent, Link, NameClaim, Network, NetworkRequest, NewSandbox, Refusal,
    Sandboxes, Site,
};
use sandgate_policies::Sandbox;

const AGENT: &str = "spiffe://corp.test/agent";

#[derive(Clone)]
pub struct Stage {
    pub site: Site,
    pub account: Arc<Account>,
    /// The provider's next replies, last first. The one that is left is repeated.
    pub replies: Arc<Mutex<Vec<Bytes>>>,
    pub kept: Arc<Mutex<BTreeMap<String, String>>>,
}

#[async_trait]
impl Caller for Stage {
    fn agent(&self) -> &str {
        AGENT
    }
    fn site(&self) -> &Site {
        &self.site
    }
    fn account(&self) -> Result<Arc<Account>, Refusal> {
        Ok(self.account.clone())
    }
    fn bound_sandbox(&self) -> Option<&str> {
        None
    }
    async fn select(&mut self, id: &str) -> Result<Arc<Sandbox>, Refusal> {
        Ok(Arc::new(Sandbox { id: id.into(), owner: AGENT.into(), home: "/home/user".into(), ..Sandbox::default() }))
    }
    async fn secret(&mut self, name: &str) -> Result<Option<String>, Refusal> {
        Ok(Sandboxes::secret(self, name))
    }
    async fn lookup_name(&self, name: &str) -> Result<Option<NameClaim>, Refusal> {
        Sandboxes::lookup_name(self, name).await
    }
    fn new_network(&self, wish: Option<NetworkRequest>) -> Result<Network, Refusal> {
        let wish = wish.unwrap_or_default();
        Ok(Network { hosts: wish.only.clone(), proxy: None, wish })
    }
    fn network(&self, wish: Option<NetworkRequest>) -> Result<Network, Refusal> {
        self.new_network(wish)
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
        body.collect().await.map_err(Refusal::failed)?;
        let mut replies = self.replies.lock();
        let body = if replies.len() > 1 { replies.pop() } else { replies.first().cloned() };
        let status = http::HeaderMap::from_iter([(http::HeaderName::from_static("grpc-status"), 0.into())]);
        let mut reply =
            Response::new(full(body.unwrap_or_default()).with_trailers(async { Some(Ok(status)) }).boxed_unsync());
        let content_type = head.headers.get("accept").or(head.headers.get("content-type")).cloned();
        reply
            .headers_mut()
            .insert("content-type", content_type.unwrap_or(http::HeaderValue::from_static("application/json")));
        Ok(reply)
    }

    async fn admit(&self, _: Intent) -> Result<Arc<dyn Link>, Refusal> {
        Ok(Arc::new(self.clone()))
    }

    async fn refuse(&self, _: &str, refusal: Refusal) -> Refusal {
        refusal
    }

    async fn cut(&self) -> Refusal {
        std::future::pending().await
    }

    fn issue_token(&self, _: Option<&str>, purpose: &str, _: Duration) -> Result<String, Refusal> {
        Ok(purpose.into())
    }

    fn moved(&self, _: u64, _: u64) {}

    fn failed(&self, _: &Refusal) {}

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
        self.store_secrets(sandbox.secrets).await
    }

    async fn claim_warm(&self, _: &str, _: Option<u64>) -> Option<String> {
        None
    }

    async fn discard_warm(&self, _: &Refusal) {}

    async fn network_applied(&self, _: &Network) -> Result<(), Refusal> {
        Ok(())
    }

    async fn ended(&self) {}

    async fn store_secrets(&self, secrets: BTreeMap<String, String>) -> Result<(), Refusal> {
        self.kept.lock().extend(secrets);
        Ok(())
    }

    fn secret(&self, name: &str) -> Option<String> {
        self.kept.lock().get(name).filter(|value| !value.is_empty()).cloned()
    }

    async fn claim_name(&self, name: &str, value: &str) -> Result<(), Refusal> {
        self.store_secrets([(name.into(), value.into())].into()).await
    }

    async fn lookup_name(&self, name: &str) -> Result<Option<NameClaim>, Refusal> {
        Ok(Sandboxes::secret(self, name).map(|value| NameClaim { owner: AGENT.into(), value }))
    }

    async fn visible(&self, sandboxes: Vec<String>) -> HashSet<String> {
        sandboxes.into_iter().step_by(2).collect()
    }

    fn pending_exec(&self, _: &str) -> Option<Arc<dyn ExecHandle>> {
        None
    }
}

#[async_trait]
impl ExecHandle for Stage {
    fn started_by(&self) -> &str {
        AGENT
    }

    fn env(&self) -> BTreeMap<String, String> {
        [("HTTPS_PROXY".into(), "http://proxy.test".into())].into()
    }

    async fn started(&self, _: &str, _: bool) -> Result<(), Refusal> {
        Ok(())
    }

    fn await_exit(self: Arc<Self>, _: &str) {}

    fn notices(&self) -> Vec<String> {
        Vec::new()
    }

    fn printed(&self, output: &mut dyn FnMut() -> Vec<u8>) {
        output();
    }

    fn exited(&self, _: i32) {}
}
