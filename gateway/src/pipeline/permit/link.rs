//! What a permit lets its adapter do.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use chrono::Utc;
use sandgate_adapters::wire::{Request, Response};
use sandgate_adapters::{
    Account, ApiKey, Caller, ExecHandle, Intent, Kind, Link, NameClaim, Network, NewSandbox, Refusal, Sandboxes, Site,
};
use sandgate_policies::{Operation, Sandbox, Terminal, Verdict};
use sandgate_registry::{SandboxDetails, SandboxRecord};

use super::{Permit, after_the_fact};
use crate::pipeline::input::Process;
use crate::pipeline::scope::{Selected, store_failed};
use crate::pipeline::{Scope, Vault, admit, authorize, commit, decide, parked, pooled, refuse};
use crate::state::StandIn;
use crate::upstream::Cuts;

#[async_trait]
impl Link for Permit {
    fn audit_id(&self) -> String {
        self.id.to_string()
    }

    fn agent(&self) -> &str {
        self.scope.agent()
    }

    fn site(&self) -> &Site {
        self.scope.site()
    }

    fn account(&self) -> &Account {
        &self.provider.account
    }

    fn api_key(&self) -> ApiKey {
        self.provider.api_key()
    }

    async fn send(&self, mut request: Request) -> Result<Response, Refusal> {
        self.scope.trace.pass_on(request.headers_mut());
        // A create that is under way has to be seen through, or its sandbox would have no owner and no end.
        let cuts =
            if self.makes_something { Cuts { suspended: Default::default(), ..self.cuts() } } else { self.cuts() };
        self.provider.upstream.exchange(request, cuts, self.moved.clone()).await
    }

    async fn admit(&self, intent: Intent) -> Result<Arc<dyn Link>, Refusal> {
        let mut scope = self.part();
        if scope.principal.mandate.is_none() {
            // A stream can outlast a change to the agent's groups or status.
            scope.principal.admitted =
                admit(&scope.gateway, &scope.principal.claims, &self.account().name, &scope.route).await?;
        }
        Ok(commit(decide(scope, intent).await?).await?)
    }

    async fn refuse(&self, what: &str, refusal: Refusal) -> Refusal {
        refuse(&Scope { route: format!("{what:.200}"), ..self.part() }, refusal).await
    }

    async fn cut(&self) -> Refusal {
        self.cuts().any().await
    }

    fn issue_token(&self, sandbox: Option<&str>, purpose: &str, ttl: Duration) -> Result<String, Refusal> {
        self.scope
            .gateway
            .keys
            .sign(self.claims(sandbox, format!("{}:{purpose}", self.scope.adapter.describe().kind)), ttl)
    }

    fn moved(&self, sent: u64, received: u64) {
        self.moved.sent.fetch_add(sent, Relaxed);
        self.moved.received.fetch_add(received, Relaxed);
    }

    fn failed(&self, cause: &Refusal) {
        let mut progress = self.progress.lock();
        progress.in_doubt |= cause.kind != Kind::Unavailable;
        progress.outcome.error.get_or_insert_with(|| cause.message.clone());
    }

    fn sandboxes(&self) -> &dyn Sandboxes {
        self
    }

    #[allow(clippy::expect_used)]
    fn exec(&self) -> Arc<dyn ExecHandle> {
        self.this.upgrade().expect("a permit lives in an Arc")
    }
}

#[async_trait]
impl Sandboxes for Permit {
    async fn adopt(&self, new: NewSandbox) -> Result<(), Refusal> {
        let (gateway, account) = (&self.scope.gateway, &self.account().name);
        let NewSandbox { id, template, tags, home, env, secrets, network, ends_after } = new;
        let inherited = self.scope.sandbox.iter().flat_map(|parent| parent.vault.env.clone());
        let vault = Vault { secrets, env: inherited.chain(env).collect(), processes: Vec::new() };
        let marks = self.scope.marks_to_pass_on().await.map_err(after_the_fact)?;
        let sandbox = Arc::new(Sandbox { id: id.clone(), owner: self.agent().to_owned(), template, tags, home, marks });
        let mut details = SandboxDetails { sandbox, created: Utc::now(), ..SandboxDetails::default() };
        apply(&network, &mut details);
        details.ends = ends_after.map(|life| details.created + life);
        let sealed = vault.seal(&gateway.keys, account, &id)?;
        let claimed = self.progress.lock().claimed.take();
        let record = match &claimed {
            Some(claimed) => pooled::transfer(&self.scope, claimed, &details, &vault).await?,
            None => {
                let added = gateway.records.registry.add_sandbox(account, &details, &sealed).await;
                added.map_err(store_failed).map_err(after_the_fact)?
            }
        };
        if record.details.sandbox.owner != self.agent() {
            return Err(Refusal::forbidden("the provider answered with another agent's sandbox"));
        }
        let repeated = claimed.is_none() && record.sealed != sealed;
        {
            let mut progress = self.progress.lock();
            (progress.sandbox, progress.outcome.sandbox) = (Some(Selected::open(gateway, record)?), Some(id.clone()));
        }
        if repeated {
            self.store_secrets(vault.secrets).await?;
        } else {
            self.charge_to(&id).await?;
        }
        match network.proxy {
            Some(proxy) => self.claim_name(&proxy.username, &id).await,
            None => Ok(()),
        }
    }

    async fn claim_warm(&self, shape: &str, ttl_seconds: Option<u64>) -> Option<String> {
        let claimed = pooled::claim(&self.scope, shape, ttl_seconds).await?;
        let selected = Selected::open(&self.scope.gateway, claimed.clone()).ok()?;
        let mut progress = self.progress.lock();
        progress.claimed = Some(claimed);
        Some(progress.sandbox.insert(selected).id().to_owned())
    }

    async fn discard_warm(&self, cause: &Refusal) {
        let Some(claimed) = self.progress.lock().claimed.take() else { return };
        self.progress.lock().sandbox = None;
        pooled::discard(&self.scope, &claimed, cause).await;
    }

    async fn network_applied(&self, network: &Network) -> Result<(), Refusal> {
        self.edit(|record, _| apply(network, &mut record.details)).await
    }

    async fn ended(&self) {
        let Ok(sandbox) = self.sandbox() else { return };
        let ending = self.scope.gateway.records.registry.edit_sandbox(&sandbox.record, |record| {
            record.ended = true;
            Ok(())
        });
        let _ = ending.await.map_err(store_failed);
        let _ = self.scope.gateway.records.registry.end_usage(&self.account().name, sandbox.id()).await;
    }

    async fn store_secrets(&self, secrets: BTreeMap<String, String>) -> Result<(), Refusal> {
        if secrets.iter().all(|(name, value)| self.secret(name).unwrap_or_default() == *value) {
            return Ok(());
        }
        self.edit(|_, vault| {
            vault.secrets.extend(secrets.clone());
            vault.secrets.retain(|_, value| !value.is_empty());
        })
        .await
    }

    fn secret(&self, name: &str) -> Option<String> {
        self.progress.lock().sandbox.as_ref()?.vault.secrets.get(name).cloned()
    }

    async fn claim_name(&self, name: &str, value: &str) -> Result<(), Refusal> {
        let note = sandgate_registry::Note { owner: self.agent().to_owned(), value: value.to_owned() };
        match self.scope.gateway.records.registry.note(&self.account().name, name, &note).await {
            Ok(true) => self.scope.leave_marks(name).await.map_err(after_the_fact),
            Ok(false) => Err(Refusal::forbidden("that name is another agent's, or too long; choose another")),
            Err(error) => Err(after_the_fact(store_failed(error))),
        }
    }

    async fn lookup_name(&self, name: &str) -> Result<Option<NameClaim>, Refusal> {
        self.scope.lookup_name(name).await
    }

    async fn visible(&self, sandboxes: Vec<String>) -> HashSet<String> {
        let (registry, policies) = (&self.scope.gateway.records.registry, self.scope.gateway.policies.current());
        let known = |id: &String| registry.live_sandbox(&self.account().name, id);
        if sandboxes.iter().any(|id| known(id).is_none()) {
            let _ = registry.catch_up().await;
        }
        let allowed = |id: &String| {
            let question =
                authorize::question(&self.scope, Some(known(id)?.details.sandbox.clone()), vec![Operation::Inspect])
                    .ok()?;
            Some(authorize::ask(&self.scope, &policies, &question).verdict == Verdict::Allow)
        };
        sandboxes.into_iter().filter(|id| allowed(id) == Some(true)).collect()
    }

    fn pending_exec(&self, process: &str) -> Option<Arc<dyn ExecHandle>> {
        Some(self.scope.gateway.parked.get(&self.parking_key(process)?)?)
    }
}

#[async_trait]
impl ExecHandle for Permit {
    fn started_by(&self) -> &str {
        self.agent()
    }

    fn env(&self) -> BTreeMap<String, String> {
        let gateway = &self.scope.gateway;
        let egress = gateway.egress.as_ref().filter(|_| self.provider.uses_egress_proxy);
        let (Some(egress), Ok(sandbox)) = (egress, self.sandbox()) else { return BTreeMap::new() };
        let claims = self.claims(Some(sandbox.id()), String::new());
        egress.exec_env(&gateway.keys, claims, &self.scope.principal.admitted.agent, self.id, &self.programs)
    }

    async fn started(&self, name: &str, terminal: bool) -> Result<(), Refusal> {
        let process = match &self.interactive {
            Some((exec, true)) => {
                Process::Shell(Box::new(if terminal { Terminal::new(exec) } else { Terminal::piped(exec) }))
            }
            Some((_, false)) => Process::Plain,
            None => return Ok(()),
        };
        self.edit(|_, vault| vault.set_process(name, Some(process.clone()))).await
    }

    fn await_exit(self: Arc<Self>, process: &str) {
        if let Some(key) = self.parking_key(process) {
            self.progress.lock().parked_as = Some(key.clone());
            self.scope.gateway.parked.insert(key, self.clone());
        }
    }

    fn notices(&self) -> Vec<String> {
        self.scope.gateway.egress.as_ref().map(|egress| egress.execs.take_notices(self.id)).unwrap_or_default()
    }

    fn printed(&self, output: &mut dyn FnMut() -> Vec<u8>) {
        self.progress.lock().output.add(output);
    }

    fn exited(&self, code: i32) {
        let parked_as = {
            let mut progress = self.progress.lock();
            progress.outcome.exit_code = Some(code);
            progress.parked_as.take()
        };
        self.scope.gateway.egress.iter().for_each(|egress| egress.execs.end(self.id));
        parked_as.iter().for_each(|key| self.scope.gateway.parked.remove(key));
    }
}

impl Permit {
    /// The scope of something that is decided within this call.
    fn part(&self) -> Scope {
        let (trace, sandbox) = (self.scope.trace.child(), self.sandbox().ok());
        Scope { parent: Some(self.id), trace, sandbox, approval: None, ..self.scope.clone() }
    }

    fn cuts(&self) -> Cuts {
        Cuts { suspended: self.scope.principal.admitted.cut.clone(), halt: self.scope.gateway.life.halt.clone() }
    }

    fn sandbox(&self) -> Result<Selected, Refusal> {
        self.progress.lock().sandbox.clone().ok_or_else(|| Refusal::failed("the call has no sandbox"))
    }

    async fn edit(&self, edit: impl FnMut(&mut SandboxRecord, &mut Vault) + Send) -> Result<(), Refusal> {
        let record = Vault::edit(&self.scope.gateway, &self.sandbox()?.record, edit).await.map_err(after_the_fact)?;
        self.progress.lock().sandbox = Some(Selected::open(&self.scope.gateway, record)?);
        Ok(())
    }

    fn claims(&self, sandbox: Option<&str>, purpose: String) -> StandIn {
        let (account, sandbox) = (self.provider.account.name.clone(), sandbox.map(str::to_owned));
        StandIn {
            agent: self.agent().to_owned(),
            purpose,
            account,
            sandbox,
            exec: None,
            ..StandIn::clone(&self.scope.principal.claims)
        }
    }

    fn parking_key(&self, process: &str) -> Option<parked::Key> {
        Some((self.provider.account.name.clone(), self.sandbox().ok()?.id().to_owned(), process.to_owned()))
    }
}

fn apply(network: &Network, details: &mut SandboxDetails) {
    (details.wished_hosts, details.shunned_hosts) = (network.wish.only.clone(), network.wish.except.clone());
    (details.allowed_hosts, details.too_wide) = (network.hosts.clone(), None);
}
