//! What an allowed call may change in the gateway's knowledge of sandboxes.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use chrono::Utc;
use sandgate_adapters::{Caller, ExecHandle, NameClaim, Network, NewSandbox, Refusal, Sandboxes};
use sandgate_guard_protocol::Presence;
use sandgate_policies::Sandbox;
use sandgate_registry::{Registry, SandboxDetails};

use super::open_call::{OpenCall, after_the_fact};
use crate::features::pools;
use crate::features::quotas::Reservation;
use crate::pipeline::decide::may_inspect;
use crate::state::{Vault, Vaults, store_failed};

#[async_trait]
impl Sandboxes for OpenCall {
    async fn adopt(&self, new: NewSandbox) -> Result<(), Refusal> {
        let NewSandbox { id, template, tags, home, env, secrets, network, ends_after, unguardable } = new;
        let parent = self.context.sandbox.as_ref();
        let inherited_env = parent.into_iter().flat_map(|parent| parent.vault.env.clone());
        let vault = Vault::new(secrets, inherited_env.chain(env).collect());
        let marks = self.context.inherited.with_those_of(self.vaults(), parent).await.map_err(after_the_fact)?;
        let owner = self.context.agent();
        let sandbox = Arc::new(Sandbox { id: id.clone(), owner: owner.to_owned(), template, tags, home, marks });
        let created = Utc::now();
        let ends = ends_after.map(|life| created + life);
        let mut details = SandboxDetails { sandbox, created, ends, ..SandboxDetails::default() };
        (_, details.times_out) = self.effect.on(&details);
        apply(&network, &mut details);

        let sealed = self.vaults().seal(&vault, self.account(), &id)?;
        let claimed = self.progress.lock().claimed.take();
        if self.context.guard_program().is_some() {
            let warm = claimed.as_ref().and_then(|claimed| claimed.details.guard.clone());
            details.guard = unguardable.map(|why| Presence::Missing { why }).or(warm).or(Some(Presence::Pending));
        }
        let lease = self.progress.lock().reservation.as_ref().and_then(Reservation::next);
        let record = match &claimed {
            Some(claimed) => {
                // This ends every lease on the sandbox, so the new owner's comes after it.
                let record = pools::transfer(self.vaults(), claimed, &details, &vault).await?;
                if let Some(lease) = &lease {
                    self.registry().assign_lease(lease, &id).await.map_err(store_failed).map_err(after_the_fact)?;
                }
                record
            }
            None => {
                let added = self.registry().add_sandbox(self.account(), &details, &sealed, lease.as_deref()).await;
                added.map_err(store_failed).map_err(after_the_fact)?
            }
        };
        if record.details.sandbox.owner != owner {
            return Err(Refusal::forbidden("the provider answered with another agent's sandbox"));
        }
        let was_known = claimed.is_none() && record.sealed != sealed;
        let opened = self.vaults().open(record)?;
        {
            let mut progress = self.progress.lock();
            progress.sandbox = Some(opened);
            progress.outcome.sandbox = Some(id.clone());
        }
        let launching = self.progress.lock().launching.take();
        if let Some(launching) = launching {
            self.prepare_launch(*launching)?;
        }
        if was_known {
            self.store_secrets(vault.secrets).await?;
        } else {
            self.progress.lock().reservation.iter_mut().for_each(Reservation::keep_next);
        }
        match network.proxy {
            Some(proxy) => self.claim_name(&proxy.username, &id).await,
            None => Ok(()),
        }
    }

    async fn claim_warm(&self, shape: &str, ttl_seconds: Option<u64>) -> Option<String> {
        let config = &self.context.gateway.config;
        let is_gateways_own = config.is_pool_agent(self.context.agent()) || self.context.principal.mandate().is_some();
        if config.pools.is_empty() || is_gateways_own {
            return None;
        }
        let claimed = pools::claim(self.registry(), self.account(), shape, ttl_seconds).await?;
        let opened = self.vaults().open(claimed.clone()).ok()?;
        let mut progress = self.progress.lock();
        progress.claimed = Some(claimed);
        Some(progress.sandbox.insert(opened).id().to_owned())
    }

    async fn discard_warm(&self, cause: &Refusal) {
        let Some(claimed) = self.progress.lock().claimed.take() else { return };
        self.progress.lock().sandbox = None;
        pools::discard(self.vaults(), &claimed, cause).await;
    }

    async fn network_applied(&self, network: &Network) -> Result<(), Refusal> {
        self.edit(|record, _| apply(network, &mut record.details)).await
    }

    async fn ended(&self) {
        let Ok(sandbox) = self.sandbox() else { return };
        let ending = self.registry().edit_sandbox(&sandbox.record, |record| {
            record.ended = true;
            Ok::<_, sandgate_registry::Error>(())
        });
        let _ = ending.await.map_err(store_failed);
        let _ = self.registry().end_usage(self.account(), sandbox.id()).await;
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

    async fn forget_secrets(&self, prefix: &str) -> Result<(), Refusal> {
        self.edit(|_, vault| vault.secrets.retain(|name, _| !name.starts_with(prefix))).await
    }

    fn secret(&self, name: &str) -> Option<String> {
        self.progress.lock().sandbox.as_ref()?.vault.secrets.get(name).cloned()
    }

    async fn claim_name(&self, name: &str, value: &str) -> Result<(), Refusal> {
        let context = &self.context;
        let claim = sandgate_registry::NameClaim { owner: context.agent().to_owned(), value: value.to_owned() };
        let claimed = self.registry().claim_name(self.account(), name, &claim).await;
        if !claimed.map_err(store_failed).map_err(after_the_fact)? {
            return Err(Refusal::forbidden("that name is another agent's, or too long; choose another"));
        }
        if context.gateway.policies.current().has_marks() {
            let stored = context.inherited.store(self.vaults(), context.sandbox.as_ref(), self.account(), name);
            stored.await.map_err(after_the_fact)?;
        }
        Ok(())
    }

    async fn lookup_name(&self, name: &str) -> Result<Option<NameClaim>, Refusal> {
        self.context.lookup_name(name).await
    }

    async fn visible(&self, sandboxes: Vec<String>) -> HashSet<String> {
        let policies = self.context.gateway.policies.current();
        let known = |id: &String| self.registry().live_sandbox(self.account(), id);
        if sandboxes.iter().any(|id| known(id).is_none()) {
            let _ = self.registry().catch_up().await;
        }
        let is_visible =
            |id: &String| known(id).is_some_and(|it| may_inspect(&self.context, &policies, it.details.sandbox.clone()));
        sandboxes.into_iter().filter(is_visible).collect()
    }

    fn pending_exec(&self, process: &str) -> Option<Arc<dyn ExecHandle>> {
        Some(self.context.gateway.pending_execs.get(&self.name_of(process)?)?)
    }

    fn exec_exited(&self, process: &str, code: i32) {
        if let Some(name) = self.name_of(process) {
            self.context.gateway.exec_exited(name, code);
        }
    }
}

impl OpenCall {
    fn account(&self) -> &str {
        &self.provider.account.name
    }

    fn registry(&self) -> &Registry {
        &self.context.gateway.records.registry
    }

    fn vaults(&self) -> &Vaults {
        &self.context.gateway.vaults
    }
}

fn apply(network: &Network, details: &mut SandboxDetails) {
    details.requested_hosts = network.requested.only.clone();
    details.excluded_hosts = network.requested.except.clone();
    details.allowed_hosts = network.hosts.clone();
    details.too_wide = None;
}
