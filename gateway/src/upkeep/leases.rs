//! Sandboxes that outlive what was reserved for them: each is paid for a little longer, or ended. So it does not matter
//! how an agent gets its provider to extend one.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use sandgate_registry::{Error, Lease};

use crate::pipeline::{Gateway, InternalClient, Mandate};

/// The provider gets this long to end a sandbox by itself.
const GRACE: Duration = Duration::from_secs(1);
/// How long a create may take before the lease that it never used is freed.
const LONGEST_CREATE: Duration = Duration::from_secs(600);
const RENEWAL_MICROS: i64 = 60_000_000;

pub async fn renew(gateway: Arc<Gateway>) -> anyhow::Result<()> {
    if !gateway.config.quotas.is_empty() {
        let lapsed = gateway.records.registry.lapsed_leases(Utc::now() - GRACE).await?;
        for some in lapsed.chunks(8) {
            futures_util::future::try_join_all(some.iter().map(|lease| settle(&gateway, lease))).await?;
        }
    }
    Ok(())
}

async fn settle(gateway: &Arc<Gateway>, lease: &Lease) -> Result<(), Error> {
    let (registry, now) = (&gateway.records.registry, Utc::now());
    let Some(id) = &lease.sandbox else {
        let abandoned = lease.started < (now - LONGEST_CREATE).timestamp_micros();
        return if abandoned { registry.close_lease(lease).await } else { Ok(()) };
    };
    let live =
        async || Ok::<_, Error>(registry.fetch_sandbox(&lease.provider, id).await?.filter(|sandbox| !sandbox.ended));
    if let Some((sandbox, provider)) =
        live().await?.filter(|sandbox| !sandbox.details.kill_requested).zip(gateway.providers.named(&lease.provider))
    {
        let _ = provider
            .adapter
            .look(&InternalClient::mandated(gateway, provider, &sandbox.details.sandbox.owner, Mandate::Reconcile), id)
            .await;
    }
    let Some(sandbox) = live().await? else { return registry.end_usage(&lease.provider, id).await };
    if sandbox.details.kill_requested {
        return Ok(());
    }
    let buckets = gateway.quotas.buckets(&registry.principal(&sandbox.details.sandbox.owner));
    let renewed = Lease { ends: now.timestamp_micros() + RENEWAL_MICROS, ..lease.clone() };
    let Err(exceeded) = registry.reserve(&buckets, &[renewed], now).await? else {
        return registry.close_lease(lease).await;
    };
    tracing::warn!(
        provider = lease.provider,
        sandbox = id,
        "ending a sandbox that is over budget: {}",
        exceeded.detail
    );
    let end = |sandbox: &mut sandgate_registry::SandboxRecord| {
        sandbox.details.kill_requested = true;
        sandbox.details.over_quota = true;
        Ok(())
    };
    registry.edit_sandbox(&sandbox, end).await.map(drop)
}
