//! Hands a warm pool's sandbox to an agent in two steps, so that it is nobody's to use while its network is being
//! changed: a claim takes it out of the pool, and a transfer changes its owner.

use std::sync::Arc;

use chrono::{TimeDelta, Utc};
use sandgate_adapters::Refusal;
use sandgate_registry::{Ready, Registry, SandboxDetails, SandboxRecord};

use crate::state::{Vault, Vaults, store_failed};

/// A sandbox whose claimant has died is ended after this.
const HAND_OVER_TIMEOUT: TimeDelta = TimeDelta::minutes(2);

/// The oldest that fits. Of any number of callers on any replicas, the store lets one have it.
pub async fn claim(
    registry: &Registry,
    account: &str,
    shape: &str,
    ttl_seconds: Option<u64>,
) -> Option<Arc<SandboxRecord>> {
    let fits = |ready: &Ready| ready.shape == shape && ttl_seconds.is_none_or(|ttl| ttl <= ready.lifetime_seconds);
    let mut fitting = registry.live_sandboxes();
    fitting.retain(|sandbox| {
        sandbox.provider == account && sandbox.details.ready.as_ref().is_some_and(fits) && is_usable(sandbox)
    });
    fitting.sort_by_key(|sandbox| sandbox.details.ends);
    for sandbox in fitting {
        // Another call on this replica may have taken it since.
        if registry.live_sandbox(account, &sandbox.details.sandbox.id).is_none_or(|it| it.details.ready.is_none()) {
            continue;
        }
        let mut claimed = Arc::unwrap_or_clone(sandbox);
        claimed.details.ready = None;
        claimed.details.ends = Some(Utc::now() + HAND_OVER_TIMEOUT);
        if let Some(claimed) = registry.replace_sandbox(&claimed).await.ok()? {
            return Some(claimed);
        }
    }
    None
}

/// Gives a claimed sandbox these details and variables, and these secrets on top of those that it has.
pub async fn transfer(
    vaults: &Vaults,
    claimed: &SandboxRecord,
    details: &SandboxDetails,
    new: &Vault,
) -> Result<Arc<SandboxRecord>, Refusal> {
    let record = vaults.edit(claimed, |record, vault| {
        if is_usable(record) {
            record.details = details.clone();
            vault.env = new.env.clone();
            vault.secrets.extend(new.secrets.clone());
        }
    });
    let record = record.await?;
    if record.details.sandbox.owner != details.sandbox.owner {
        return Err(Refusal::unavailable("the pool's sandbox was ended as it was being handed over"));
    }
    // The pool's agent stops paying for it.
    vaults.registry.end_usage(&record.provider, &details.sandbox.id).await.map_err(store_failed)?;
    Ok(record)
}

pub async fn discard(vaults: &Vaults, claimed: &SandboxRecord, cause: &Refusal) {
    let id = &claimed.details.sandbox.id;
    tracing::warn!(provider = claimed.provider, sandbox = id, "cannot hand over a pool's sandbox: {cause}");
    // If this fails too, the claim lapses.
    let _ = vaults.edit(claimed, |record, _| record.details.ends = Some(Utc::now())).await;
}

fn is_usable(record: &SandboxRecord) -> bool {
    !record.ended && !record.details.kill_requested && !record.details.is_over(Utc::now())
}
