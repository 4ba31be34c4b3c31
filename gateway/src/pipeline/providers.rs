//! The configured accounts, each with its adapter, credential and connections.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Context;
use http::request::Parts;
use sandgate_adapters::{Account, Adapter, Recognised, Refusal, Site};
use sandgate_policies::Agent;

use super::permit::ProviderAccess;
use crate::config::{self, Config};
use crate::upstream::Transport;

pub struct Providers {
    accounts: Vec<Arc<Provider>>,
    /// Those with no account too, so that their SDKs get a refusal that they can read.
    adapters: Vec<Arc<dyn Adapter>>,
}

pub struct Provider {
    pub adapter: Arc<dyn Adapter>,
    pub account: Arc<Account>,
    pub uses_egress_proxy: bool,
    pub(super) access: ProviderAccess,
    groups: BTreeSet<String>,
}

impl Providers {
    pub(super) async fn open(config: &Config, transport: Option<Arc<dyn Transport>>) -> anyhow::Result<Self> {
        let mut accounts = Vec::new();
        for (name, settings) in &config.providers {
            accounts.push(Arc::new(
                Provider::open(config, name, settings, transport.clone())
                    .await
                    .with_context(|| format!("[providers.{name}]"))?,
            ));
        }
        let declared = config.providers.values().filter_map(|settings| settings.declared.clone());
        let declared = declared.map(|adapter| Arc::new(adapter) as Arc<dyn Adapter>);
        Ok(Self { accounts, adapters: declared.chain(sandgate_adapters::built_in()).collect() })
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Provider>> {
        self.accounts.iter()
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Provider>> {
        self.all().find(|provider| provider.account.name == name)
    }

    pub fn of_kind(&self, kind: &str) -> impl Iterator<Item = &Arc<Provider>> {
        self.all().filter(move |provider| provider.adapter.describe().kind == kind)
    }

    pub fn recognise(&self, head: &Parts, site: &Site) -> Option<(Arc<dyn Adapter>, Recognised)> {
        self.adapters.iter().find_map(|adapter| adapter.recognise(head, site).map(|found| (adapter.clone(), found)))
    }

    /// The first account, by name, that is for one of the agent's groups, or else the first that is for everyone.
    pub fn for_agent(&self, kind: &str, agent: &Agent) -> Result<&Arc<Provider>, Refusal> {
        let own = self.of_kind(kind).find(|provider| !provider.groups.is_disjoint(&agent.groups));
        own.or_else(|| self.of_kind(kind).find(|provider| provider.groups.is_empty()))
            .ok_or_else(|| Refusal::forbidden(format!("this gateway has no {kind} account for this agent")))
    }

    pub async fn refresh(&self) -> anyhow::Result<()> {
        let each = self.all().map(async |provider| {
            provider.access.refresh().await.with_context(|| format!("[providers.{}]", provider.account.name))
        });
        futures_util::future::join_all(each).await.into_iter().collect()
    }
}

impl Provider {
    async fn open(
        config: &Config,
        name: &str,
        settings: &config::Provider,
        transport: Option<Arc<dyn Transport>>,
    ) -> anyhow::Result<Self> {
        let adapter = settings.adapter(name)?;
        let account = settings.account(name, &*adapter, config.upstream.silence)?;
        Ok(Self {
            access: ProviderAccess::open(config, settings, &*adapter, transport).await?,
            adapter,
            account: Arc::new(account),
            uses_egress_proxy: settings.egress_proxy.unwrap_or(true),
            groups: settings.groups.clone(),
        })
    }
}
