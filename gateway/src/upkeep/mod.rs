//! The work that goes on beside calls: following files and the store, and keeping sandboxes in line.

mod alerts;
mod audit;
mod incidents;
mod leases;
mod pools;
mod sandboxes;
mod siem;
mod store;

use std::sync::Arc;

pub use self::audit::close_log;
use crate::jobs::{Jobs, SECOND};
use crate::pipeline::Gateway;

pub async fn start(gateway: &Arc<Gateway>) -> anyhow::Result<Jobs> {
    let mut jobs = Jobs::default();
    jobs.run(gateway.records.registry.clone().follow());
    siem::start(&mut jobs, &gateway.config, &gateway.records.store).await?;
    alerts::start(&mut jobs, gateway).await?;
    audit::start(&mut jobs, gateway);
    jobs.refresh("administrators' orders", SECOND / 2, gateway, incidents::take_orders);
    store::start(&mut jobs, gateway);
    for lane in sandboxes::LANES {
        jobs.run(sandboxes::keep_in_line(gateway.clone(), lane));
    }
    for name in gateway.config.pools.keys() {
        jobs.run(pools::keep_full(gateway.clone(), name.clone()));
    }
    jobs.run(hear_notices(gateway.clone()));
    jobs.run(gateway.clone().hear_exits());
    jobs.follow_trust(&gateway.trust);
    jobs.refresh("the quotas' leases", SECOND, gateway, leases::renew);
    jobs.refresh("the judge's key", SECOND, gateway, |gateway| async move {
        futures_util::future::try_join_all(gateway.judge.iter().map(|judge| judge.refresh())).await.map(drop)
    });
    jobs.refresh("the policies", SECOND / 4, gateway, |gateway| async move {
        gateway.policies.refresh(&gateway.config, &gateway.records).await
    });
    jobs.refresh("the list of replicas", SECOND / 4, gateway, |gateway| async move {
        gateway.policies.announce(&gateway.records.store).await
    });
    jobs.refresh("a provider's key", SECOND, gateway, |gateway| async move { gateway.providers.refresh().await });
    jobs.refresh("the gateway's keys", SECOND, gateway, |gateway| async move { gateway.keys.refresh().await });
    jobs.refresh("when agents were last seen", 15 * SECOND, gateway, |gateway| async move {
        Ok(gateway.records.registry.save_visits().await?)
    });
    jobs.refresh("what is kept of past calls", 5 * SECOND, gateway, |gateway| async move {
        gateway.sweep();
        // The allocator gives freed memory back only when it is next busy, which an idle gateway never is.
        mimalloc::collect(false);
        Ok(())
    });
    Ok(jobs)
}

async fn hear_notices(gateway: Arc<Gateway>) {
    if let Some(credentials) = &gateway.proxy_credentials {
        credentials.execs.hear_notices().await;
    }
}
