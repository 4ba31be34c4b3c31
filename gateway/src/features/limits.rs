//! What each agent may take of one replica: calls under way, calls a minute, a part of each commit, and records of
//! calls that were turned away. These come before any work in the store, and hold whatever the agent's status, so that
//! one agent cannot take the memory, the connections or the audit queue from the rest.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandgate_adapters::wire::Body;
use sandgate_adapters::{Kind, Refusal};
use sandgate_policies::Agent;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::memory::{self, Budget, Meter};
use super::quotas::{OverQuota, quotas_of};
use crate::config::Config;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
/// While other agents are calling, each may have one decision waiting for the store for every so much time that the
/// quickest commit takes. A record costs the store less than this, so no agent can make a commit twice as long.
const COMMIT_TIME_FOR_A_RECORD: Duration = Duration::from_micros(100);
const FEWEST_WAITING: u32 = 4;
/// An agent's part of a commit, of which each waiting decision holds a fraction.
const COMMIT_SHARE: u32 = 1024;
/// The store counts as contended for this long after a call from another agent.
const CONTENDED_FOR: Duration = Duration::from_secs(10);
/// Of an agent's calls that are turned away before they are read, this many are recorded at once, then one a second.
const RECORDED_AT_ONCE: u32 = 10;

pub struct Limits {
    pub memory: Budget,
    config: Arc<Config>,
    calls: Mutex<Calls>,
    /// By quota bucket.
    rates: Mutex<Allowances>,
    /// By agent.
    records: Mutex<Allowances>,
}

#[derive(Default)]
struct Calls {
    /// Each call under way holds a copy of its agent's share.
    by_agent: HashMap<String, Arc<Share>>,
    last_agent: String,
    /// When a call last came from another agent than the one before it.
    agent_changed: Option<Instant>,
}

struct Share {
    commits: Arc<Semaphore>,
    memory: Arc<Semaphore>,
}

/// One call's place among those that its agent has under way.
pub struct Slot {
    share: Arc<Share>,
    is_contended: bool,
}

/// Token buckets, each kept as the time at which it will be full again.
#[derive(Default)]
struct Allowances(HashMap<String, Instant>);

impl Limits {
    pub fn new(config: Arc<Config>) -> Self {
        let memory = Budget::new(config.limits.memory_mib);
        Self { memory, config, calls: Mutex::default(), rates: Mutex::default(), records: Mutex::default() }
    }

    pub fn take_slot(&self, agent: &str) -> Result<Slot, Refusal> {
        let limit = self.config.limits.calls_per_agent.get();
        let Calls { by_agent, last_agent, agent_changed } = &mut *self.calls.lock();
        if last_agent != agent {
            *agent_changed = (!last_agent.is_empty()).then(Instant::now);
            agent.clone_into(last_agent);
        }
        let share = by_agent.entry(agent.to_owned()).or_insert_with(|| {
            let memory = memory::share(self.config.limits.memory_mib_per_agent);
            Arc::new(Share { commits: Semaphore::new(COMMIT_SHARE as usize).into(), memory })
        });
        if Arc::strong_count(share) > limit {
            let message =
                format!("this agent has {limit} calls under way, which is the limit. Try again when one has ended");
            return Err(Refusal { kind: Kind::Limited, message, retry_after: Some(SECOND) });
        }
        let is_contended = agent_changed.is_some_and(|changed| changed.elapsed() < CONTENDED_FOR);
        Ok(Slot { share: share.clone(), is_contended })
    }

    pub fn meter(&self, slot: &Slot, body: Body) -> (Body, Meter) {
        self.memory.meter(&slot.share.memory, body)
    }

    pub fn has_rates(&self) -> bool {
        self.config.quotas.values().any(|quota| quota.calls_per_minute.is_some())
    }

    /// Counts a call against each `calls_per_minute`, or against none if it is over one. A minute's calls may come at
    /// once, and the allowance then refills evenly.
    pub fn count_call(&self, agent: &Agent) -> Result<(), OverQuota> {
        let mut rates = self.rates.lock();
        let mut charged = Vec::new();
        for (bucket, quota) in quotas_of(&self.config, agent) {
            let Some(limit) = quota.calls_per_minute else { continue };
            match rates.after(&bucket, MINUTE.checked_div(limit).unwrap_or(2 * MINUTE), MINUTE) {
                Ok(full_at) => charged.push((bucket, full_at)),
                Err(wait) => {
                    let wait = Duration::from_secs(wait.as_secs() + 1);
                    return Err(OverQuota::new(&bucket, format!("the limit is {limit} calls a minute"), Some(wait)));
                }
            }
        }
        rates.0.extend(charged);
        Ok(())
    }

    /// Whether a call that is being turned away unread may still cost work in the store.
    pub fn may_record(&self, agent: &str) -> bool {
        let mut records = self.records.lock();
        let Ok(full_at) = records.after(agent, SECOND, RECORDED_AT_ONCE * SECOND) else { return false };
        records.0.insert(agent.to_owned(), full_at);
        true
    }

    pub fn sweep(&self) {
        self.calls.lock().by_agent.retain(|_, share| Arc::strong_count(share) > 1);
        for allowances in [&self.rates, &self.records] {
            allowances.lock().0.retain(|_, full_at| *full_at > Instant::now());
        }
    }
}

impl Allowances {
    /// When the bucket would be full again after `cost` is taken, or else how long until it can be.
    fn after(&self, name: &str, cost: Duration, size: Duration) -> Result<Instant, Duration> {
        let now = Instant::now();
        let full_at = self.0.get(name).map_or(now, |full_at| now.max(*full_at)) + cost;
        if full_at > now + size { Err(full_at - now - size) } else { Ok(full_at) }
    }
}

impl Slot {
    /// To be held while the call's decision is committed.
    pub async fn commit_slot(&self, quickest_commit: Duration) -> Option<OwnedSemaphorePermit> {
        if !self.is_contended {
            return None;
        }
        let waiting =
            (quickest_commit.div_duration_f32(COMMIT_TIME_FOR_A_RECORD) as u32).clamp(FEWEST_WAITING, COMMIT_SHARE);
        self.share.commits.clone().acquire_many_owned(COMMIT_SHARE / waiting).await.ok()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn commits_are_rationed_only_under_contention_and_for_each_agent_alone() {
        let limits = Limits::new(Arc::default());
        let granted = |agent, micros| -> Vec<_> {
            let slot = || limits.take_slot(agent).unwrap().commit_slot(Duration::from_micros(micros)).now_or_never();
            (0..100).map_while(|_| slot()).collect()
        };
        assert_eq!(granted("first", 300).len(), 100);
        let held = granted("second", 300);
        assert_eq!((held.len(), granted("second", 300).len(), granted("first", 300).len()), (4, 0, 4));
        assert_eq!(granted("first", 1_650).len(), 16);
        assert_eq!(granted("first", 20_000).len(), 100);
    }
}
