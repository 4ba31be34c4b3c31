//! The checks of one API of one account, in order, and the sandboxes that they make.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandgate_adapters::{Adapter, Refusal};
use sandgate_policies::HostPattern;
use sandgate_registry::SandboxRecord;
use tokio_util::sync::CancellationToken;

use super::Args;
use super::network::Probe;
use super::report::{Finding, Report};
use super::tap::{Heard, Tap};
use crate::config::GuardMode;
use crate::pipeline::{DOCTOR, Gateway, InternalClient, Provider};
use crate::state::Secret;

/// The lifetime of a sandbox, in case the doctor does not live to delete it.
pub const TTL_SECONDS: u32 = 900;
/// For one check. A create may have to pull an image.
const TIMEOUT: Duration = Duration::from_secs(300);
/// How long a change may take to show.
const PATIENCE: Duration = Duration::from_secs(10);

pub type Checked = Result<Finding, Refusal>;

pub struct Examination<'a> {
    pub gateway: &'a Arc<Gateway>,
    pub provider: &'a Provider,
    pub adapter: &'a dyn Adapter,
    pub api: &'static str,
    pub heard: Heard,
    template: Option<&'a str>,
    probe: Option<Probe>,
    made: Mutex<Vec<String>>,
    checks: Mutex<Vec<(&'static str, Finding)>>,
}

impl<'a> Examination<'a> {
    pub fn new(gateway: &'a Arc<Gateway>, provider: &'a Provider, api: &'static str, args: &'a Args) -> Self {
        Self {
            gateway,
            provider,
            adapter: &*provider.adapter,
            api,
            heard: Heard::default(),
            template: args.template.as_deref(),
            probe: Probe::choose(args.probe.as_ref(), &gateway.config, &provider.account),
            made: Mutex::default(),
            checks: Mutex::default(),
        }
    }

    pub async fn run(self, interrupted: &CancellationToken) -> Report {
        interrupted.run_until_cancelled(self.examine()).await;
        let (account, secrets) = (&self.provider.account, self.secrets().await);
        if !self.made.lock().is_empty() {
            self.check("replies", async { Ok(self.replies(&secrets)) }).await;
            self.check("delete", self.delete()).await;
        }
        let settings =
            account.options.values().filter(|value| value.len() > "self-hosted".len() || value.contains('_'));
        let private = settings.cloned().chain(self.template.map(str::to_owned)).chain(self.made.into_inner());
        Report {
            account: account.name.clone(),
            kind: self.adapter.describe().kind.to_owned(),
            api: self.api,
            secrets,
            private: private.chain(self.probe.map(|probe| probe.host.to_string())).collect(),
            checks: self.checks.into_inner(),
        }
    }

    async fn examine(&self) {
        self.check("grants", async { Ok(self.grants()) }).await;
        let elsewhere = self.elsewhere(self.probe.as_ref());
        let Some(sandbox) = self.first_sandbox(&elsewhere).await else { return };
        if !self.check("exec", self.exec(&sandbox)).await {
            return;
        }
        self.check("files", self.files(&sandbox)).await;
        self.check("stdin", self.stdin(&sandbox)).await;
        self.check("refusal", self.refusal(&sandbox)).await;
        if self.proxy_address().is_some() {
            self.check("proxy", self.proxy(&sandbox)).await;
        }
        if self.gateway.config.guard.mode != GuardMode::Off {
            self.check("guard", self.guard(&sandbox)).await;
        }
        self.network(&sandbox, self.probe.as_ref(), &elsewhere).await;
    }

    async fn first_sandbox(&self, hosts: &[HostPattern]) -> Option<String> {
        let made = within_time(self.create(hosts)).await;
        let mut checks = self.checks.lock();
        match made {
            Ok(sandbox) => {
                checks.extend([
                    ("credentials", Finding::Ok("accepted".into())),
                    ("create", Finding::Ok(sandbox.clone())),
                ]);
                return Some(sandbox);
            }
            Err(refusal) if is_about_credentials(&refusal) => checks.push(("credentials", refusal.into())),
            Err(refusal) => checks.push(("create", refusal.into())),
        }
        None
    }

    /// Notes what `work` finds. Returns whether that is good.
    pub async fn check(&self, name: &'static str, work: impl Future<Output = Checked>) -> bool {
        let finding = within_time(Box::pin(work)).await.unwrap_or_else(Finding::from);
        let is_ok = finding.is_ok();
        self.note(name, finding);
        is_ok
    }

    pub fn note(&self, name: &'static str, finding: Finding) {
        self.checks.lock().push((name, finding));
    }

    /// For calls after which a sandbox may reach only these hosts.
    pub fn granting(&self, hosts: &[HostPattern]) -> Tap {
        Tap { client: InternalClient::for_doctor(self.gateway, self.provider, hosts), heard: self.heard.clone() }
    }

    /// For calls that leave the rules as they are.
    pub fn client(&self, sandbox: &str) -> Tap {
        self.granting(
            &self.record(sandbox).and_then(|record| record.details.requested_hosts.clone()).unwrap_or_default(),
        )
    }

    pub async fn create(&self, hosts: &[HostPattern]) -> Result<String, Refusal> {
        self.keep(self.adapter.create_to_examine(&self.granting(hosts), self.api, self.template, TTL_SECONDS).await?)
            .await
    }

    /// Has a new sandbox deleted at the end, and waits until it runs.
    pub async fn keep(&self, sandbox: String) -> Result<String, Refusal> {
        if !self.made.lock().contains(&sandbox) {
            self.made.lock().push(sandbox.clone());
        }
        self.adapter.until_running(&self.client(&sandbox), &sandbox).await.map(|()| sandbox)
    }

    /// Where the doctor chose a sandbox's name, its id starts with that.
    pub fn record(&self, sandbox: &str) -> Option<Arc<SandboxRecord>> {
        self.gateway.records.registry.live_sandboxes().into_iter().find(|record| {
            let known = &record.details.sandbox;
            record.provider == self.provider.account.name && known.owner == DOCTOR && known.id.starts_with(sandbox)
        })
    }

    pub fn accepts(&self, gap: &str) -> bool {
        self.provider.account.accept_gaps.contains(gap)
    }

    /// The account's key, and the tokens that the provider gave for these sandboxes.
    async fn secrets(&self) -> Vec<String> {
        let (config, mut secrets) = (&self.gateway.config, Vec::new());
        if let Some(source) = config.providers.get(&self.provider.account.name).and_then(|it| it.api_key.as_ref()) {
            secrets.extend(Secret::open(source, &config.dir).await.map(|key| key.get().to_string()));
        }
        let records: Vec<_> = self.made.lock().iter().filter_map(|sandbox| self.record(sandbox)).collect();
        for opened in records.into_iter().filter_map(|record| self.gateway.vaults.open(record).ok()) {
            secrets.extend(opened.vault.secrets.iter().filter_map(|(name, value)| token_in(name, value)));
        }
        secrets.retain(|secret| secret.len() >= 8);
        secrets
    }

    fn replies(&self, secrets: &[String]) -> Finding {
        let heard = self.heard.text();
        match secrets.iter().filter(|secret| heard.contains(*secret)).count() {
            _ if secrets.is_empty() => Finding::Skipped("the account has no key or token to look for".into()),
            0 => Finding::Ok(format!("{} bytes of replies hold no key or token of the provider's", heard.len())),
            _ => Finding::Failed("a reply, or the sandbox's variables, held a key or token of the provider's".into()),
        }
    }

    async fn delete(&self) -> Checked {
        let (made, mut outcome) = (self.made.lock().clone(), Ok(()));
        for sandbox in made.iter().rev() {
            let deleted = self.adapter.delete_examined(&self.client(sandbox), sandbox).await;
            outcome = outcome.and(deleted.map_err(|cause| Refusal { message: format!("{sandbox}: {cause}"), ..cause }));
        }
        outcome.map(|()| Finding::Ok(made.join(", ")))
    }
}

/// Asks until the answer is yes or patience ends, and gives the last answer.
pub async fn soon<F: Future<Output = Result<bool, Refusal>>>(ask: impl Fn() -> F) -> Result<bool, Refusal> {
    let began = Instant::now();
    loop {
        let is_last = began.elapsed() > PATIENCE;
        match ask().await? {
            false if !is_last => tokio::time::sleep(Duration::from_millis(250)).await,
            answer => return Ok(answer),
        }
    }
}

async fn within_time<T>(work: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
    let late = |_| Err(Refusal::failed(format!("there was no answer within {} seconds", TIMEOUT.as_secs())));
    tokio::time::timeout(TIMEOUT, work).await.unwrap_or_else(late)
}

/// The token in one of the things that adapters keep with a sandbox: alone, before a URL, or in a URL's query.
fn token_in(name: &str, value: &str) -> Option<String> {
    let holds_one = ["token", "router", "pitcher"].iter().any(|word| name.to_lowercase().contains(word));
    value.rsplit("?token=").next()?.split(' ').next().filter(|_| holds_one).map(str::to_owned)
}

/// HTTP's 401 or gRPC's `UNAUTHENTICATED`, as the adapters word a provider's answer.
fn is_about_credentials(refusal: &Refusal) -> bool {
    ["answered 401", "answered with status 16"].iter().any(|words| refusal.message.contains(words))
}
