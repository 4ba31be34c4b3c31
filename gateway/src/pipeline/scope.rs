//! Whose call it is and what it is about, as an adapter learns and the later steps use.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use sandgate_adapters::{Account, Adapter, Caller, Kind, NameClaim, Network, NetworkRequest, Refusal, Site};
use sandgate_policies::{Auth, Sandbox};
use sandgate_registry::{Admitted, SandboxRecord};
use tokio::sync::OwnedSemaphorePermit;
use uuid::Uuid;

use super::share::Place;
use super::{Vault, network};
use crate::state::{Gateway, Provider, StandIn};
use crate::telemetry::Trace;

#[derive(Clone)]
pub struct Principal {
    pub admitted: Admitted,
    pub auth: Auth,
    /// What its credential said.
    pub claims: Arc<StandIn>,
    /// Set when the gateway acts by its own authority, named here, and policy is not asked.
    pub mandate: Option<&'static str>,
}

#[derive(Clone)]
pub struct Scope {
    pub gateway: Arc<Gateway>,
    pub adapter: Arc<dyn Adapter>,
    pub principal: Principal,
    pub source_ip: IpAddr,
    pub site: Arc<Site>,
    pub trace: Trace,
    /// What names the call if it cannot be read.
    pub route: String,
    /// The record of the call that this one is part of.
    pub parent: Option<Uuid>,
    pub sandbox: Option<Selected>,
    /// Its place among its agent's calls under way.
    pub(super) place: Option<Arc<Place>>,
    pub approval: Option<super::approval::Settled>,
    /// The marks of the snapshots that the call names, for whatever it makes of them.
    pub(super) inherited: Arc<Mutex<BTreeSet<String>>>,
}

#[derive(Clone)]
pub struct Selected {
    pub record: Arc<SandboxRecord>,
    pub vault: Arc<Vault>,
}

impl Principal {
    pub fn new(admitted: Admitted, auth: Auth, claims: StandIn) -> Self {
        Self { admitted, auth, claims: Arc::new(claims), mandate: None }
    }
}

impl Selected {
    pub fn open(gateway: &Gateway, record: Arc<SandboxRecord>) -> Result<Self, Refusal> {
        Ok(Self { vault: Arc::new(Vault::open(&gateway.keys, &record)?), record })
    }

    pub fn id(&self) -> &str {
        &self.record.details.sandbox.id
    }
}

impl Scope {
    pub fn new(
        gateway: Arc<Gateway>,
        adapter: Arc<dyn Adapter>,
        principal: Principal,
        source_ip: IpAddr,
        trace: Trace,
    ) -> Self {
        Self {
            site: gateway.site.clone(),
            trace,
            gateway,
            adapter,
            principal,
            source_ip,
            route: String::new(),
            parent: None,
            sandbox: None,
            place: None,
            approval: None,
            inherited: Arc::default(),
        }
    }

    /// Counts this call as under way for as long as any copy of the scope lives.
    pub async fn take_place(&mut self) -> Result<(), Refusal> {
        match self.gateway.shares.take(self.agent(), self.gateway.config.limits.calls_per_agent.get()) {
            Ok(place) => self.place = Some(Arc::new(place)),
            Err(full) if full.is_to_be_recorded => return Err(super::refuse(self, full.refusal).await),
            Err(full) => return Err(full.refusal),
        }
        Ok(())
    }

    pub(super) async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        self.place.as_ref()?.turn().await
    }

    /// The sandbox's account, or else the credential's, or else the agent's.
    pub fn provider(&self) -> Result<&Arc<Provider>, Refusal> {
        let name = self.sandbox.as_ref().map_or(&self.principal.claims.account, |sandbox| &sandbox.record.provider);
        match self.gateway.providers.named(name) {
            Some(provider) => Ok(provider),
            None => self.gateway.providers.for_agent(self.adapter.describe().kind, &self.principal.admitted.agent),
        }
    }

    /// Reads the selected sandbox from the store, where another replica may just have changed it.
    pub async fn refresh(&mut self) -> Result<(), Refusal> {
        let Some(known) = &self.sandbox else { return Ok(()) };
        let fetched = self.gateway.records.registry.fetch_sandbox(&known.record.provider, known.id()).await;
        if let Some(record) = fetched.map_err(store_failed)? {
            self.sandbox = Some(Selected::open(&self.gateway, record)?);
        }
        Ok(())
    }

    async fn find(&self, id: &str) -> Result<Option<Arc<SandboxRecord>>, Refusal> {
        let (registry, bound) = (&self.gateway.records.registry, &self.principal.claims.account);
        let accounts =
            self.gateway.providers.of_kind(self.adapter.describe().kind).map(|provider| provider.account.name.as_str());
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
}

#[async_trait]
impl Caller for Scope {
    fn agent(&self) -> &str {
        &self.principal.admitted.agent.id
    }

    fn site(&self) -> &Site {
        &self.site
    }

    fn account(&self) -> Result<Arc<Account>, Refusal> {
        Ok(self.provider()?.account.clone())
    }

    fn bound_sandbox(&self) -> Option<&str> {
        self.principal.claims.sandbox.as_deref()
    }

    async fn select(&mut self, id: &str) -> Result<Arc<Sandbox>, Refusal> {
        if self.bound_sandbox().or(self.sandbox.as_ref().map(Selected::id)).is_some_and(|named| named != id) {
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
        Ok(self.sandbox.insert(Selected::open(&self.gateway, record)?).record.details.sandbox.clone())
    }

    async fn secret(&mut self, name: &str) -> Result<Option<String>, Refusal> {
        let stored = |scope: &Self| scope.sandbox.as_ref()?.vault.secrets.get(name).cloned();
        if stored(self).is_none() {
            self.refresh().await?;
        }
        Ok(stored(self))
    }

    async fn lookup_name(&self, name: &str) -> Result<Option<NameClaim>, Refusal> {
        let note =
            self.gateway.records.registry.recall(&self.provider()?.account.name, name).await.map_err(store_failed)?;
        if note.is_some() {
            self.pick_up_marks(name).await?;
        }
        Ok(note.map(|note| NameClaim { owner: note.owner, value: note.value }))
    }

    fn new_network(&self, wish: Option<NetworkRequest>) -> Result<Network, Refusal> {
        network::plan(self, &self.principal.admitted.agent, None, wish)
    }

    fn network(&self, wish: Option<NetworkRequest>) -> Result<Network, Refusal> {
        let sandbox =
            &self.sandbox.as_ref().ok_or_else(|| Refusal::invalid("the call names no sandbox"))?.record.details.sandbox;
        network::plan(self, &self.gateway.records.registry.principal(&sandbox.owner), Some(&sandbox.id), wish)
    }
}

pub fn store_failed(error: sandgate_registry::Error) -> Refusal {
    tracing::warn!(%error, "a call needed the registry's store");
    Refusal::unavailable("the gateway's store is unavailable")
}
