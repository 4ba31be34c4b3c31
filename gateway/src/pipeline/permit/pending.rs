//! Execs whose exit code the provider will report in a later call. They hold no slot among an agent's calls, so they
//! have a limit of their own, and reaching it costs the oldest its exit code and the agent nothing.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandgate_adapters::Refusal;
use sandgate_audit::Outcome;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::OpenCall;

const MOST_IN_ALL: usize = 100_000;
const LONGEST_WAIT: Duration = Duration::from_secs(86_400);

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExecName {
    pub account: String,
    pub sandbox: String,
    /// The adapter's name for it.
    pub process: String,
}

pub struct PendingExecs {
    most_per_agent: usize,
    execs: Mutex<Execs>,
}

#[derive(Default)]
struct Execs {
    by_name: HashMap<ExecName, Arc<OpenCall>>,
    /// Records' ids sort by time, so each agent's oldest is first.
    by_agent: HashMap<String, BTreeMap<Uuid, ExecName>>,
    /// Those whose exit has been dealt with. An SDK may ask after one again and again.
    exited: HashSet<ExecName>,
}

impl PendingExecs {
    pub fn new(most_per_agent: usize) -> Self {
        Self { most_per_agent, execs: Mutex::default() }
    }

    pub(super) fn insert(&self, name: ExecName, exec: Arc<OpenCall>) {
        let mut execs = self.execs.lock();
        let replaced = execs.remove(&name);
        execs.exited.remove(&name);
        let is_full = execs.by_name.len() >= MOST_IN_ALL;
        execs.by_name.insert(name.clone(), exec.clone());
        let own = execs.by_agent.entry(exec.context.caller().id.clone()).or_default();
        own.insert(exec.id, name);
        let oldest = own.values().next().filter(|_| is_full || own.len() > self.most_per_agent).cloned();
        let evicted = oldest.and_then(|oldest| execs.remove(&oldest));
        drop(execs);
        give_up(evicted.into_iter().chain(replaced.filter(|replaced| replaced.id != exec.id)));
    }

    pub(super) fn get(&self, name: &ExecName) -> Option<Arc<OpenCall>> {
        self.execs.lock().by_name.get(name).cloned()
    }

    /// False if its exit was known already.
    pub(super) fn exited(&self, name: &ExecName) -> bool {
        let mut execs = self.execs.lock();
        let exec = execs.remove(name);
        if execs.exited.len() >= MOST_IN_ALL {
            execs.exited.clear();
        }
        let is_news = execs.exited.insert(name.clone());
        drop((execs, exec));
        is_news
    }

    /// Gives up on those that have waited too long, or whose account and sandbox `is_gone`.
    pub fn sweep(&self, is_gone: impl Fn(&str, &str) -> bool) {
        let mut execs = self.execs.lock();
        let is_lost = |(name, exec): &(&ExecName, &Arc<OpenCall>)| {
            exec.began.elapsed() > LONGEST_WAIT || is_gone(&name.account, &name.sandbox)
        };
        let names: Vec<_> = execs.by_name.iter().filter(is_lost).map(|(name, _)| name.clone()).collect();
        let lost: Vec<_> = names.iter().filter_map(|name| execs.remove(name)).collect();
        drop(execs);
        give_up(lost);
    }
}

impl Execs {
    fn remove(&mut self, name: &ExecName) -> Option<Arc<OpenCall>> {
        let exec = self.by_name.remove(name)?;
        let agent = &exec.context.caller().id;
        if let Some(own) = self.by_agent.get_mut(agent) {
            own.remove(&exec.id);
            if own.is_empty() {
                self.by_agent.remove(agent);
            }
        }
        Some(exec)
    }
}

/// Dropping them writes their outcomes.
fn give_up(lost: impl IntoIterator<Item = Arc<OpenCall>>) {
    for exec in lost {
        exec.failed(&Refusal::failed(Outcome::NOT_SEEN));
    }
}
