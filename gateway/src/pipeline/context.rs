//! Step 4: the adapter reads the call, and learns on the way which sandbox it is about.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use async_trait::async_trait;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sandgate_adapters::wire::Request;
use sandgate_adapters::{
    Account, Adapter, Call, Caller, Kind, LINKS, NameClaim, Network, NetworkRequest, Refusal, Site,
};
use sandgate_guard_protocol::Presence;
use sandgate_policies::{Agent, HostPattern, Operation, Sandbox};
use sandgate_registry::{SandboxDetails, SandboxRecord};
use uuid::Uuid;

use super::admit::Principal;
use super::decide::would_deny;
use super::record::record_unread;
use super::{Gateway, Provider};
use crate::config::GuardMode;
use crate::features::guard::Files;
use crate::features::limits::Slot;
use crate::features::marks::Inherited;
use crate::features::memory::Meter;
use crate::features::proxy_credentials::ProxyCredentials;
use crate::features::quarantine;
use crate::net::Peer;
use crate::state::{ExecClaim, OpenSandbox, store_failed};
use crate::telemetry::Trace;

/// How a call came in.
#[derive(Clone)]
pub struct Origin {
    pub(super) adapter: Arc<dyn Adapter>,
    pub(super) source_ip: IpAddr,
    pub(super) site: Arc<Site>,
    pub(super) trace: Trace,
    /// What names the call if it cannot be read.
    pub(super) route: String,
}

/// An admitted caller, and what is known of its call before the decision.
#[derive(Clone)]
pub struct CallContext {
    pub(super) gateway: Arc<Gateway>,
    pub(super) principal: Principal,
    pub(super) origin: Origin,
    /// The record of the call that this one is part of.
    pub(super) parent: Option<Uuid>,
    pub(super) sandbox: Option<OpenSandbox>,
    /// The call counts as under way for as long as any copy of this lives.
    pub(super) slot: Option<Arc<Slot>>,
    pub(super) inherited: Inherited,
    /// The hosts that `doctor` gives its sandboxes, in place of policy's.
    pub(super) own_grant: Option<Arc<[HostPattern]>>,
}

impl Origin {
    pub fn of_request(request: &Request, adapter: Arc<dyn Adapter>, peer: &Peer, site: Arc<Site>) -> Self {
        Self { adapter, source_ip: peer.ip, site, trace: Trace::continuing(request.headers()), route: route(request) }
    }

    /// For what does not come from an SDK. `what` names it in a record.
    pub fn new(gateway: &Gateway, provider: &Provider, source_ip: IpAddr, what: &str) -> Self {
        let (adapter, site) = (provider.adapter.clone(), gateway.site.clone());
        Self { adapter, source_ip, site, trace: Trace::default(), route: what.to_owned() }
    }

    pub(super) fn internal(gateway: &Gateway, provider: &Provider) -> Self {
        Self::new(gateway, provider, Ipv4Addr::LOCALHOST.into(), "a call through the gateway's own client")
    }

    pub(super) fn kind(&self) -> &str {
        self.adapter.describe().kind
    }
}

pub(super) fn route(request: &Request) -> String {
    // A link's label is a credential.
    let path = request.uri().path();
    format!("{} {}", request.method(), if path.starts_with(LINKS) { LINKS } else { path })
}

fn expects_guard(sandbox: &SandboxDetails) -> bool {
    matches!(sandbox.guard, Some(Presence::Pending | Presence::Ready(_)))
}

impl CallContext {
    pub(super) fn new(gateway: Arc<Gateway>, principal: Principal, origin: Origin, slot: Option<Slot>) -> Self {
        let parent = principal.claims().exec.as_ref().map(|exec| exec.record);
        Self {
            gateway,
            principal,
            origin,
            parent,
            sandbox: None,
            slot: slot.map(Arc::new),
            inherited: Inherited::default(),
            own_grant: None,
        }
    }

    /// What the call would do, as its adapter reads it. One that cannot be read is refused on the record.
    pub(super) async fn decode(&mut self, request: Request) -> Result<(Call, Meter), Refusal> {
        let (head, body) = request.into_parts();
        let (body, meter) = match &self.slot {
            Some(slot) => self.gateway.limits.meter(slot, body),
            None => (body, Meter::default()),
        };
        let decoded = self.origin.adapter.clone().decode(Request::from_parts(head, body), self).await;
        match meter.stop().and(decoded) {
            Ok(call) => Ok((call, meter)),
            Err(refusal) => Err(Box::pin(record_unread(self, refusal)).await),
        }
    }

    /// Records `what` as refused with no part for policy, and adds the record's id to the refusal.
    pub async fn refuse(&self, what: String, refusal: Refusal) -> Refusal {
        let mut context = self.clone();
        context.origin.route = what;
        record_unread(&context, refusal).await
    }

    /// The caller as policy sees it.
    pub fn caller(&self) -> &Arc<Agent> {
        &self.principal.admitted().agent
    }

    /// The exec whose credential made the call.
    pub fn exec(&self) -> Option<&ExecClaim> {
        self.principal.claims().exec.as_ref()
    }

    pub fn sandbox(&self) -> Option<&Arc<SandboxRecord>> {
        self.sandbox.as_ref().map(|sandbox| &sandbox.record)
    }

    pub fn is_quarantined(&self) -> bool {
        self.sandbox().is_some_and(|sandbox| quarantine::holds(&self.gateway.records.registry, sandbox))
    }

    /// The sandbox's account, or else the credential's, or else the agent's.
    pub(super) fn provider(&self) -> Result<&Arc<Provider>, Refusal> {
        let name = self.sandbox().map_or(&self.principal.claims().account, |sandbox| &sandbox.provider);
        match self.gateway.providers.named(name) {
            Some(provider) => Ok(provider),
            None => self.gateway.providers.for_agent(self.origin.kind(), self.caller()),
        }
    }

    /// The egress proxy's credentials, if the account uses the proxy.
    pub(super) fn proxy_credentials(&self) -> Option<&ProxyCredentials> {
        self.gateway.proxy_credentials.as_ref().filter(|_| self.provider().is_ok_and(|it| it.uses_egress_proxy))
    }

    /// The files of a sandbox in which an enforcing guard holds every process, so that a file call must not undo that.
    pub(super) fn guarded_files<'a>(&'a self, sandbox: Option<&'a Arc<SandboxRecord>>) -> Option<Files<'a>> {
        let sandbox = &sandbox.filter(|_| self.gateway.config.guard.mode == GuardMode::Enforce)?.details;
        let guest = self.provider().ok()?.adapter.guest()?;
        expects_guard(sandbox).then_some(Files { guest, sandbox })
    }

    pub(super) fn seal(&self, purpose: &str, text: &str) -> Result<String, Refusal> {
        let sealed = self.gateway.keys.seal(&self.place(purpose), text.into());
        sealed.map(|sealed| BASE64_URL_SAFE_NO_PAD.encode(sealed)).ok_or_else(|| Refusal::failed("cannot encrypt"))
    }

    fn place(&self, purpose: &str) -> String {
        format!("{}\0{}\0{purpose}", self.origin.kind(), self.agent())
    }

    /// Reads the selected sandbox from the store, where another replica may just have changed it.
    pub(super) async fn refresh(&mut self) -> Result<(), Refusal> {
        if let Some(known) = &mut self.sandbox {
            *known = self.gateway.vaults.refresh(known).await?;
        }
        Ok(())
    }

    async fn find(&self, id: &str) -> Result<Option<Arc<SandboxRecord>>, Refusal> {
        let registry = &self.gateway.records.registry;
        let bound = &self.principal.claims().account;
        let accounts =
            self.gateway.providers.of_kind(self.origin.kind()).map(|provider| provider.account.name.as_str());
        let accounts: Vec<_> = accounts.filter(|name| bound.is_empty() || name == bound).collect();
        if let Some(live) = accounts.iter().find_map(|account| registry.live_sandbox(account, id)) {
            return Ok(Some(live));
        }
        for account in accounts {
            if let Some(stored) = registry.fetch_sandbox(account, id).await.map_err(store_failed)? {
                return Ok(Some(stored));
            }
        }
        Ok(None)
    }

    /// `id` is `None` for a sandbox that is yet to be made.
    fn plan_network(
        &self,
        owner: &Arc<Agent>,
        id: Option<&str>,
        request: Option<NetworkRequest>,
    ) -> Result<Network, Refusal> {
        let existing: Option<&SandboxDetails> = self.sandbox().map(|sandbox| &sandbox.details);
        let (hosts, request) = match &self.own_grant {
            Some(hosts) => (Some(hosts.to_vec()), NetworkRequest { only: Some(hosts.to_vec()), except: Vec::new() }),
            None => self.gateway.grants().plan(owner, existing, request)?,
        };
        // What its owner asked for is kept, for the day that it is released.
        if id.is_some() && self.is_quarantined() {
            return Ok(Network { requested: request, ..Network::default() });
        }
        let account = &self.provider()?.account.name;
        // The guard needs the egress port even in a sandbox that asked for no network, whose every host the proxy refuses.
        let is_needed = request != NetworkRequest::off() || self.guard_program().is_some();
        let credentials = self.proxy_credentials().filter(|_| is_needed);
        Ok(Network {
            hosts,
            proxy: credentials.map(|credentials| credentials.for_sandbox(account, id)),
            requested: request,
        })
    }
}

#[async_trait]
impl Caller for CallContext {
    fn wants_results(&self) -> bool {
        CallContext::wants_results(self)
    }

    fn agent(&self) -> &str {
        &self.caller().id
    }

    fn site(&self) -> &Site {
        &self.origin.site
    }

    fn account(&self) -> Result<Arc<Account>, Refusal> {
        Ok(self.provider()?.account.clone())
    }

    fn guard_program(&self) -> Option<&'static [u8]> {
        let can_have_it = self.provider().is_ok_and(|it| it.uses_egress_proxy && it.adapter.guest().is_some());
        (can_have_it && self.gateway.config.guard.mode != GuardMode::Off).then_some(sandgate_guard_embedded::BINARY)
    }

    fn has_guard(&self) -> bool {
        self.guard_program().is_some() && self.sandbox().is_some_and(|sandbox| expects_guard(&sandbox.details))
    }

    fn bound_sandbox(&self) -> Option<&str> {
        self.principal.claims().sandbox.as_deref()
    }

    async fn select(&mut self, id: &str) -> Result<Arc<Sandbox>, Refusal> {
        if self.bound_sandbox().or(self.sandbox.as_ref().map(OpenSandbox::id)).is_some_and(|named| named != id) {
            return Err(Refusal::forbidden(
                "the call names one sandbox, and its token or another part of it a different one",
            ));
        }
        let unknown = || Refusal::new(Kind::NotFound, format!("no sandbox {id:.100} was made through this gateway"));
        let record = self.find(id).await?.ok_or_else(unknown)?;
        // Whatever policy allows, nobody may leave something in a sandbox that another agent will get as new.
        let owner = &record.details.sandbox.owner;
        if owner != self.agent() && self.gateway.config.is_pool_agent(owner) {
            return Err(unknown());
        }
        Ok(self.sandbox.insert(self.gateway.vaults.open(record)?).facts().clone())
    }

    async fn secret(&mut self, name: &str) -> Result<Option<String>, Refusal> {
        let stored = |context: &Self| context.sandbox.as_ref()?.vault.secrets.get(name).cloned();
        if stored(self).is_none() {
            self.refresh().await?;
        }
        Ok(stored(self))
    }

    async fn lookup_name(&self, name: &str) -> Result<Option<NameClaim>, Refusal> {
        let registry = &self.gateway.records.registry;
        let account = &self.provider()?.account.name;
        let Some(claim) = registry.lookup_name(account, name).await.map_err(store_failed)? else { return Ok(None) };
        if self.gateway.policies.current().has_marks() {
            self.inherited.load(registry, account, name).await?;
        }
        Ok(Some(NameClaim { owner: claim.owner, value: claim.value }))
    }

    fn would_deny(&self, operations: Vec<Operation>) -> bool {
        would_deny(self, operations)
    }

    fn unseal(&self, purpose: &str, sealed: &str) -> Result<String, Refusal> {
        let sealed = BASE64_URL_SAFE_NO_PAD.decode(sealed).unwrap_or_default();
        let text = self.gateway.keys.unseal(&self.place(purpose), &sealed).and_then(|it| String::from_utf8(it.0).ok());
        text.ok_or_else(|| Refusal::invalid(format!("that {purpose} is not one that the gateway gave this agent")))
    }

    fn new_network(&self, request: Option<NetworkRequest>) -> Result<Network, Refusal> {
        self.plan_network(self.caller(), None, request)
    }

    fn network(&self, request: Option<NetworkRequest>) -> Result<Network, Refusal> {
        let sandbox = self.sandbox.as_ref().ok_or_else(|| Refusal::invalid("the call names no sandbox"))?.facts();
        self.plan_network(&self.gateway.records.registry.principal(&sandbox.owner), Some(&sandbox.id), request)
    }
}
