//! A call that is allowed and on record. It is an adapter's one way to the provider and to the provider's key.

mod access;
mod effect;
mod exec;
mod files;
mod google;
mod guard;
mod late_exit;
mod open_call;
mod pending;
mod sandboxes;
mod screen;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use http::StatusCode;
use sandgate_adapters::wire::{Request, Response};
use sandgate_adapters::{
    Account, ApiKey, Caller, ExecHandle, Intent, IssuedLink, LINKS, Link, Refusal, Sandboxes, Screen, Site, Written,
};
use sandgate_audit::{Durable, Outcome};
use sandgate_policies::{Channel, Disclose, Operation};
use uuid::Uuid;

pub(super) use self::access::ProviderAccess;
pub(super) use self::open_call::OpenCall;
pub(super) use self::pending::PendingExecs;
use super::authenticate::LINK;
use super::{CallContext, Mandate, decide, record};
use crate::features::limits::Slot;
use crate::features::quarantine;
use crate::state::Claims;
use crate::upstream::Interrupts;

pub struct Permit {
    record: Durable,
    call: Arc<OpenCall>,
    /// Held here and not in the call, so that an exec which awaits its exit code is no longer under way.
    slot: Option<Arc<Slot>>,
}

impl Permit {
    pub(super) fn new(record: Durable, call: Arc<OpenCall>, slot: Option<Arc<Slot>>) -> Arc<Self> {
        call.recorded();
        Arc::new(Self { record, call, slot })
    }

    /// The id of its audit record.
    pub fn id(&self) -> Uuid {
        self.record.id()
    }

    pub(super) fn answered(&self, status: StatusCode) {
        self.call.progress.lock().outcome.status = Some(status.as_u16());
    }

    /// An SDK may hang up as soon as it has the exit code, which is no failure.
    pub(super) fn abandoned(&self) {
        if self.call.progress.lock().outcome.exit_code.is_none() {
            self.call.failed(&Refusal::failed(Outcome::DISCONNECTED));
        }
    }

    /// Runs the adapter's part. If the agent leaves during a create, what it made must still get its owner.
    pub(super) async fn see_through(
        &self,
        sending: impl Future<Output = Result<Response, Refusal>> + Send + 'static,
    ) -> Result<Response, Refusal> {
        if !self.call.makes_something {
            return sending.await;
        }
        let task = self.call.context.gateway.lifecycle.tasks.spawn(sending);
        task.await.unwrap_or_else(|_| Err(Refusal::failed("the call broke off")))
    }

    /// The context of something that is decided within this call.
    fn part(&self) -> CallContext {
        let mut part = CallContext {
            parent: Some(self.id()),
            sandbox: self.call.sandbox().ok(),
            slot: self.slot.clone(),
            ..self.call.context.clone()
        };
        part.origin.trace = part.origin.trace.child();
        part
    }

    fn claims(&self, sandbox: Option<&str>, purpose: &str) -> Claims {
        self.call.claims(sandbox, format!("{}:{purpose}", self.call.context.origin.kind()))
    }

    fn interrupts(&self) -> Interrupts {
        let CallContext { principal, gateway, .. } = &self.call.context;
        Interrupts { suspended: principal.admitted().cut.clone(), halt: gateway.lifecycle.halt.clone() }
    }
}

#[async_trait]
impl Link for Permit {
    fn audit_id(&self) -> String {
        self.id().to_string()
    }

    fn agent(&self) -> &str {
        self.call.context.agent()
    }

    fn site(&self) -> &Site {
        self.call.context.site()
    }

    fn account(&self) -> &Account {
        &self.call.provider.account
    }

    fn api_key(&self) -> ApiKey {
        self.call.provider.access.api_key()
    }

    async fn send(&self, mut request: Request) -> Result<Response, Refusal> {
        self.call.context.origin.trace.pass_on(request.headers_mut());
        let mut interrupts = self.interrupts();
        // A create that is under way has to be seen through, or its sandbox would have no owner and no end.
        if self.call.makes_something {
            interrupts.suspended = Default::default();
        }
        self.call
            .provider
            .access
            .transport()
            .exchange(self.watch_files(request), interrupts, self.call.moved.clone())
            .await
    }

    async fn admit(&self, intent: Intent) -> Result<Arc<dyn Link>, Refusal> {
        let mut part = self.part();
        part.principal = part.principal.renewed(&part.gateway, &part.origin).await?;
        let part = record(decide(part, intent).await).await?;
        part.plant_decoys().await;
        part.satisfy_guard().await.inspect_err(|refusal| part.failed(refusal))?;
        Ok(part)
    }

    async fn record_part(&self, exec: Operation) -> Result<Arc<dyn Link>, Refusal> {
        let mut part = self.part();
        part.principal = part.principal.under(Mandate::PartOfCall);
        Ok(record(decide(part, exec.into()).await).await?)
    }

    async fn refuse(&self, what: &str, refusal: Refusal) -> Refusal {
        self.part().refuse(format!("{what:.200}"), refusal).await
    }

    fn wants_results(&self) -> bool {
        self.call.context.wants_results()
    }

    async fn cut(&self) -> Refusal {
        let CallContext { principal, gateway, .. } = &self.call.context;
        let interrupts = self.interrupts();
        let Some(sandbox) = self.call.context.sandbox().filter(|_| principal.mandate().is_none()) else {
            return interrupts.any().await;
        };
        tokio::select! {
            refusal = interrupts.any() => refusal,
            refusal = quarantine::begins(&gateway.records.registry, sandbox) => refusal,
        }
    }

    fn issue_token(&self, sandbox: Option<&str>, purpose: &str, ttl: Duration) -> Result<String, Refusal> {
        self.call.context.gateway.keys.sign(self.claims(sandbox, purpose), ttl)
    }

    fn issue_signing_token(&self, sandbox: &str, purpose: &str, ttl: Duration) -> Result<(String, String), Refusal> {
        let vault = self.call.sandbox().ok().map(|sandbox| sandbox.vault);
        self.call.context.gateway.signed_urls.signing_token(vault.as_deref(), self.claims(Some(sandbox), purpose), ttl)
    }

    /// It names the gateway itself, and not a relay on the agent's machine.
    async fn issue_link(&self, prefix: &str, ttl: Duration) -> Result<IssuedLink, Refusal> {
        let (gateway, claims) = (&self.call.context.gateway, self.claims(Some(self.call.sandbox()?.id()), LINK));
        let label = gateway.signed_urls.issue_link(prefix, claims, ttl).await?;
        let url = match gateway.config.sandbox_domain.as_ref().zip(gateway.site.url.split_once("://")) {
            Some((domain, (scheme, _))) => format!("{scheme}://{label}.{domain}"),
            None => format!("{}{LINKS}{label}", gateway.site.url),
        };
        Ok(IssuedLink { label, url })
    }

    fn seal(&self, purpose: &str, text: &str) -> Result<String, Refusal> {
        self.call.context.seal(purpose, text)
    }

    fn moved(&self, sent: u64, received: u64) {
        self.call.moved.sent.fetch_add(sent, Relaxed);
        self.call.moved.received.fetch_add(received, Relaxed);
    }

    fn screen(&self, channel: Channel) -> Option<Box<dyn Screen>> {
        let path = self.call.files.read.clone().filter(|_| channel == Channel::File).unwrap_or_default();
        self.screen_at(Disclose { channel, path, ..Disclose::default() })
    }

    fn wrote(&self, file: Written) {
        self.call.wrote(file);
    }

    fn failed(&self, cause: &Refusal) {
        self.call.failed(cause);
    }

    async fn install_guard(&self) {
        if let Err(refusal) = Box::pin(self.install()).await {
            tracing::debug!(call = %self.id(), "{refusal}");
        }
    }

    fn sandboxes(&self) -> &dyn Sandboxes {
        &*self.call
    }

    fn exec(&self) -> Arc<dyn ExecHandle> {
        self.call.clone()
    }
}
