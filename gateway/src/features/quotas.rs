//! Quotas and budgets: what an agent's sandboxes may hold and cost. A create reserves its part before it is recorded.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use sandgate_adapters::Refusal;
use sandgate_policies::{Agent, CreateSandbox, Operation};
use sandgate_registry::{Bucket, Exceeded, Lease, Registry};
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use crate::config::{Config, Quota};
use crate::state::store_failed;

/// A quota's name follows this, where a record has a rule's id.
pub const RULE_PREFIX: &str = "sandgate.quota.";
/// What a create that does not say is taken to ask for.
const USUAL_TTL: u64 = 300;
const USUAL_CPUS: u64 = 1;
const USUAL_MEMORY_MIB: u64 = 1024;
const LONGEST_TTL: u64 = 10 * 365 * 86_400;

pub struct Quotas {
    pub config: Arc<Config>,
    pub registry: Arc<Registry>,
    pub tasks: TaskTracker,
}

/// A limit that a call ran into.
pub struct OverQuota {
    pub rule: String,
    pub reason: String,
    /// `None` if waiting cannot help.
    pub retry_after: Option<Duration>,
}

pub enum NotReserved {
    Over(OverQuota),
    Failed(Refusal),
}

/// Leases for sandboxes that are yet to be made. Dropping it gives back those that none came of.
pub struct Reservation {
    registry: Arc<Registry>,
    tasks: TaskTracker,
    leases: Vec<String>,
}

/// Each quota that is for this agent, with the name of the bucket that the agent draws on.
pub fn quotas_of<'a>(config: &'a Config, agent: &'a Agent) -> impl Iterator<Item = (String, &'a Quota)> {
    let own = config.quotas.iter().filter(|(_, quota)| agent.is_among(&quota.agents, &quota.groups));
    own.map(|(name, quota)| (if quota.shared { name.clone() } else { format!("{name} {}", agent.id) }, quota))
}

impl Quotas {
    /// `None` if the operations create nothing, or no quota counts it.
    pub async fn reserve(
        &self,
        agent: &Agent,
        account: &str,
        operations: &[Operation],
    ) -> Result<Option<Reservation>, NotReserved> {
        let creates = operations.iter().filter_map(|operation| match operation {
            Operation::CreateSandbox(create) => Some(create),
            _ => None,
        });
        let creates: Vec<_> = creates.collect();
        if creates.is_empty() {
            return Ok(None);
        }
        let lifetime = self.lifetime(agent);
        if let Some((bucket, limit)) = &lifetime
            && let Some(asked) = creates.iter().filter_map(|create| create.ttl_seconds).max()
            && asked > limit.as_secs()
        {
            let detail = format!("a sandbox may live for {} s, and this asks for {asked} s", limit.as_secs());
            return Err(NotReserved::Over(OverQuota::new(bucket, detail, None)));
        }
        let buckets = self.buckets(agent);
        if buckets.is_empty() {
            return Ok(None);
        }
        let now = Utc::now();
        let longest = lifetime.map_or(LONGEST_TTL, |(_, limit)| limit.as_secs().min(LONGEST_TTL));
        let leases: Vec<_> = creates.iter().map(|create| self.lease(account, create, longest, now)).collect();
        // Made first, so that a call which is dropped during the commit gives its leases back.
        let reservation = Reservation {
            registry: self.registry.clone(),
            tasks: self.tasks.clone(),
            leases: leases.iter().map(|lease| lease.id.clone()).collect(),
        };
        match self.registry.reserve(&buckets, &leases, now).await {
            Ok(Ok(())) => Ok(Some(reservation)),
            Ok(Err(Exceeded { bucket, detail, retry_at })) => {
                let wait =
                    |time: DateTime<Utc>| Duration::from_secs((time - now).num_seconds().max(0).unsigned_abs() + 2);
                Err(NotReserved::Over(OverQuota::new(&bucket, detail, retry_at.map(wait))))
            }
            Err(error) => Err(NotReserved::Failed(store_failed(error))),
        }
    }

    pub fn buckets(&self, agent: &Agent) -> Vec<Bucket> {
        let buckets = quotas_of(&self.config, agent).map(|(name, quota)| {
            let Quota { live_sandboxes, cpus, memory_mib, gpus, usd_per_day, usd_per_month, .. } = *quota;
            Bucket { name, live_sandboxes, cpus, memory_mib, gpus, usd_per_day, usd_per_month }
        });
        buckets.filter(Bucket::is_limited).collect()
    }

    /// The shortest of the agent's limits on a sandbox's life, and its bucket.
    pub fn lifetime(&self, agent: &Agent) -> Option<(String, Duration)> {
        quotas_of(&self.config, agent)
            .filter_map(|(bucket, quota)| Some((bucket, quota.lifetime?)))
            .min_by_key(|(_, lifetime)| *lifetime)
    }

    fn lease(&self, account: &str, create: &CreateSandbox, longest_ttl: u64, now: DateTime<Utc>) -> Lease {
        let cpus = create.cpus.unwrap_or(USUAL_CPUS);
        let memory_mib = create.memory_mib.unwrap_or(USUAL_MEMORY_MIB);
        let gpu_count = create.gpu_count.unwrap_or(1);
        let gpu = create.gpu.as_ref().map(|name| format!("{name}:{}", gpu_count.min(u32::MAX.into())));
        let sized = CreateSandbox { cpus: Some(cpus), memory_mib: Some(memory_mib), gpu, ..create.clone() };
        let ttl = create.ttl_seconds.filter(|ttl| *ttl > 0).unwrap_or(USUAL_TTL).min(longest_ttl);
        let signed = |amount: u64| amount.try_into().unwrap_or(i64::MAX);
        Lease {
            id: Uuid::now_v7().to_string(),
            provider: account.to_owned(),
            cpus: signed(cpus),
            memory_mib: signed(memory_mib),
            gpus: if create.gpu.is_some() { signed(gpu_count.max(1)) } else { 0 },
            hourly: self.config.prices.get(account).map_or(0.0, |prices| prices.hourly(&sized)),
            started: now.timestamp_micros(),
            ends: (now + Duration::from_secs(ttl)).timestamp_micros(),
            ..Lease::default()
        }
    }
}

impl OverQuota {
    pub fn new(bucket: &str, detail: String, retry_after: Option<Duration>) -> Self {
        let advice = retry_after.map_or("Ask for less".into(), |wait| format!("Try again in {} s", wait.as_secs()));
        Self {
            rule: format!("{RULE_PREFIX}{}", bucket.split(' ').next().unwrap_or(bucket)),
            reason: format!("{detail}. {advice}."),
            retry_after,
        }
    }
}

impl Reservation {
    /// The lease for the next sandbox that is made.
    pub fn next(&self) -> Option<String> {
        self.leases.last().cloned()
    }

    /// That one is no longer given back.
    pub fn keep_next(&mut self) {
        self.leases.pop();
    }

    /// A sandbox may have been made after all, so its lease is left to run out.
    pub fn let_run_out(mut self) {
        self.leases.clear();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for id in std::mem::take(&mut self.leases) {
            let registry = self.registry.clone();
            self.tasks.spawn(async move { registry.cancel_lease(&id).await });
        }
    }
}
