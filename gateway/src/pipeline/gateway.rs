//! The parts that the steps of a call draw on, put together from a config.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use sandgate_adapters::Site;
use sandgate_scanner::Scanner;
use tokio_util::task::TaskTracker;

use super::permit::PendingExecs;
use super::providers::Providers;
use crate::config::Config;
use crate::features::approvals::Approvals;
use crate::features::decoys::Decoys;
use crate::features::firewall::Grants;
use crate::features::judge::Judge;
use crate::features::limits::Limits;
use crate::features::proxy_credentials::ProxyCredentials;
use crate::features::quotas::Quotas;
use crate::features::shell_input::ShellInput;
use crate::features::signed_urls::SignedUrls;
use crate::net::Lifecycle;
use crate::state::{Keys, Policies, Records, Starts, Vaults};
use crate::trust::Trust;
use crate::upstream::Transport;

/// With no word from the store for this long, a suspension could have been missed.
const STALE: Duration = Duration::from_secs(30);

pub struct Gateway {
    pub config: Arc<Config>,
    pub site: Arc<Site>,
    pub lifecycle: Lifecycle,
    pub records: Arc<Records>,
    pub trust: Arc<Trust>,
    pub policies: Arc<Policies>,
    pub keys: Arc<Keys>,
    pub vaults: Vaults,
    pub providers: Providers,
    pub quotas: Quotas,
    pub judge: Option<Judge>,
    pub proxy_credentials: Option<ProxyCredentials>,
    pub(super) limits: Limits,
    pub(super) scanner: Arc<Scanner>,
    pub(super) decoys: Decoys,
    pub(super) approvals: Approvals,
    pub(super) shell_input: ShellInput,
    pub(super) starts: Starts,
    pub(super) signed_urls: SignedUrls,
    pub(super) pending_execs: PendingExecs,
    /// The calls whose outcome is yet to be written.
    pub(super) calls: TaskTracker,
}

/// The addresses that were really bound, as the config may say port 0.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub gateway: SocketAddr,
    pub egress: Option<SocketAddr>,
}

impl Gateway {
    pub async fn open(config: Config, addresses: Addresses) -> anyhow::Result<Arc<Self>> {
        Self::open_over(config, addresses, None).await
    }

    /// With a `transport`, every account's calls go to it, and not to the network.
    pub async fn open_over(
        config: Config,
        addresses: Addresses,
        transport: Option<Arc<dyn Transport>>,
    ) -> anyhow::Result<Arc<Self>> {
        config.check_complete()?;
        let config = Arc::new(config);
        let providers = Providers::open(&config, transport).await?;
        let records = Records::open_for_serving(&config).await?;
        let judge = match &config.judge {
            Some(settings) => Some(Judge::open(&config, settings).await?),
            None => None,
        };
        let trust = Trust::open(&config).await?;
        let policies = Arc::new(Policies::open(&config, &records, addresses.gateway.port()).await?);
        let keys = Arc::new(Keys::open(&config, &records.store).await.context("keys")?);
        let vaults = Vaults::new(records.registry.clone(), keys.clone());
        let lifecycle = Lifecycle::default();
        let (decoys, scanner) = Decoys::open(&config).await?;
        let egress = config.egress.as_ref().zip(addresses.egress);
        Ok(Arc::new(Self {
            site: Arc::new(config.site(addresses.gateway)),
            limits: Limits::new(config.clone()),
            approvals: Approvals::open(&config, &records, &keys, lifecycle.halt.clone()).await?,
            quotas: Quotas {
                config: config.clone(),
                registry: records.registry.clone(),
                tasks: lifecycle.tasks.clone(),
            },
            shell_input: ShellInput { vaults: vaults.clone(), tasks: lifecycle.tasks.clone() },
            proxy_credentials: egress.map(|(settings, bound)| ProxyCredentials::new(settings, bound, &keys, &records)),
            starts: Starts::new(vaults.clone()),
            signed_urls: SignedUrls::new(vaults.clone(), keys.clone()),
            pending_execs: PendingExecs::new(config.limits.pending_execs_per_agent.get()),
            calls: TaskTracker::new(),
            config,
            lifecycle,
            records,
            trust,
            policies,
            keys,
            vaults,
            providers,
            judge,
            scanner,
            decoys,
        }))
    }

    /// Whether the registry is too old to decide by. With a spool, a dead store no longer stops calls by itself.
    pub fn is_out_of_date(&self) -> bool {
        self.records.registry.staleness() > if self.config.audit.spools() { self.config.audit.spool_for } else { STALE }
    }

    /// The hosts that today's policies grant.
    pub fn grants(&self) -> Grants {
        Grants::new(self.policies.current(), self.config.policies.shadow)
    }

    pub fn open_calls(&self) -> usize {
        self.calls.len()
    }

    /// Drops what is kept of past calls and no longer needed.
    pub fn sweep(&self) {
        self.limits.sweep();
        self.vaults.sweep();
        self.pending_execs.sweep(|account, sandbox| {
            let is_proxied = self.providers.named(account).is_none_or(|provider| provider.adapter.is_proxied());
            is_proxied && self.records.registry.live_sandbox(account, sandbox).is_none()
        });
        if let Some(credentials) = &self.proxy_credentials {
            credentials.execs.sweep();
        }
    }

    /// Gives up on the execs that await an exit code, and ends once every call has its outcome.
    pub async fn finish_calls(&self) {
        self.pending_execs.sweep(|_, _| true);
        self.calls.close();
        self.calls.wait().await;
    }
}
