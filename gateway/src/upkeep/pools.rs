//! Keeps each warm pool at its size. One replica at a time does, or each would make the missing sandboxes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use sandgate_adapters::{Refusal, SHAPE};
use sandgate_registry::{Ready, SandboxRecord};
use tokio::task::JoinSet;

use crate::config::Pool;
use crate::pipeline::{Gateway, InternalClient};
use crate::state::Vault;
use crate::telemetry::METRICS;

const PAUSE: Duration = Duration::from_millis(250);
const TERM: Duration = Duration::from_secs(6);
const AT_ONCE: usize = 8;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(300);

pub async fn keep_full(gateway: Arc<Gateway>, name: String) {
    let Some(pool) = gateway.config.pools.get(&name) else { return };
    let (registry, recipe, replica) = (&gateway.records.registry, pool.recipe(&name), uuid::Uuid::new_v4().to_string());
    let (mut making, mut leads, mut renew_at) = (JoinSet::new(), false, Instant::now());
    let (mut retry_at, mut wait) = (Instant::now(), FIRST_RETRY);
    while !gateway.lifecycle.leaving.is_cancelled() {
        if renew_at <= Instant::now() {
            leads = registry.lead(&format!("pool:{name}"), &replica, TERM).await.unwrap_or(false);
            renew_at = Instant::now() + TERM / 3;
        }
        while let Some(made) = making.try_join_next() {
            match made.unwrap_or_else(|_| Err(Refusal::failed("the call broke off"))) {
                Ok(()) => wait = FIRST_RETRY,
                Err(_) if retry_at > Instant::now() => {}
                Err(refusal) => {
                    tracing::warn!(pool = name, "cannot fill a pool: {refusal}");
                    retry_at = Instant::now() + wait;
                    wait = LAST_RETRY.min(wait * 2);
                }
            }
        }
        let now = Utc::now();
        let is_ours = |ready: &Ready| ready.recipe == recipe;
        let mut ready = registry.live_sandboxes();
        ready.retain(|sandbox| sandbox.details.ready.as_ref().is_some_and(is_ours) && !sandbox.details.is_over(now));
        METRICS.pool(&name, ready.len(), pool.size);
        let missing = if leads && retry_at <= Instant::now() { pool.size.saturating_sub(ready.len()) } else { 0 };
        for _ in making.len()..missing.min(AT_ONCE) {
            let (gateway, name) = (gateway.clone(), name.clone());
            making.spawn(async move {
                match gateway.config.pools.get(&name) {
                    Some(pool) => make(&gateway, &name, pool).await,
                    None => Ok(()),
                }
            });
        }
        tokio::time::sleep(PAUSE).await;
    }
    while making.join_next().await.is_some() {}
}

async fn make(gateway: &Arc<Gateway>, name: &str, pool: &Pool) -> Result<(), Refusal> {
    let provider = gateway.providers.named(&pool.provider).ok_or_else(|| Refusal::failed("it has no account"))?;
    let client = InternalClient::by_policy(gateway, provider, &pool.agent).await?;
    let id = provider.adapter.create_warm(&client, &pool.warm()).await?;
    let sandbox = gateway.records.registry.live_sandbox(&pool.provider, &id);
    let sandbox = sandbox.ok_or_else(|| Refusal::failed("the new sandbox has already ended"))?;
    let ends = sandbox.details.created + pool.max_age;
    // With an end on record, it is deleted whatever happens next.
    let sandbox = gateway.vaults.edit(&sandbox, |record, _| record.details.ends = Some(ends)).await?;
    let started = provider.adapter.until_running(&client, &id).await;
    let shelve =
        |record: &mut SandboxRecord, vault: &mut Vault| match vault.secrets.get(SHAPE).filter(|_| started.is_ok()) {
            Some(shape) => {
                let lifetime_seconds = pool.lifetime.as_secs();
                record.details.ready =
                    Some(Ready { recipe: pool.recipe(name), shape: shape.clone(), lifetime_seconds });
            }
            None => record.details.ends = Some(Utc::now()),
        };
    let is_late = gateway.vaults.edit(&sandbox, shelve).await?.details.is_over(Utc::now());
    started?;
    if is_late { Err(Refusal::failed("a sandbox took longer than max_age to start")) } else { Ok(()) }
}
