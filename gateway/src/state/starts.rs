//! Processes that take input are noted in their sandbox's row. Those that start in one sandbox at the same time share a
//! write, where each would otherwise lose the race for the row again and again.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sandgate_adapters::Refusal;
use sandgate_audit::Guarded;
use sandgate_registry::SandboxRecord;
use tokio::sync::oneshot;

use super::vault::row_name;
use super::{Process, Vaults};

#[derive(Clone)]
pub struct Starts {
    vaults: Vaults,
    /// By row. A row is here for as long as a task is writing to it.
    waiting: Arc<Mutex<HashMap<String, Group>>>,
}

pub struct Start {
    pub name: String,
    pub process: Process,
    pub guarded: Option<Guarded>,
}

type Group = Vec<(Start, Waiter)>;
type Waiter = oneshot::Sender<Result<Arc<SandboxRecord>, Refusal>>;

impl Starts {
    pub fn new(vaults: Vaults) -> Self {
        Self { vaults, waiting: Arc::default() }
    }

    /// Returns a stored record that has the process.
    pub async fn note(&self, known: Arc<SandboxRecord>, start: Start) -> Result<Arc<SandboxRecord>, Refusal> {
        let (row, (waiter, stored)) = (row_name(&known.provider, &known.details.sandbox.id), oneshot::channel());
        let begin_writing = || {
            tokio::spawn(self.clone().write(row.clone(), known));
            Vec::new()
        };
        self.waiting.lock().entry(row.clone()).or_insert_with(begin_writing).push((start, waiter));
        stored.await.map_err(|_| Refusal::unavailable("the gateway is stopping"))?
    }

    async fn write(self, row: String, mut known: Arc<SandboxRecord>) {
        while let Some(group) = self.next_group(&row) {
            known = self.vaults.registry.live_sandbox(&known.provider, &known.details.sandbox.id).unwrap_or(known);
            let adding = self.vaults.edit(&known, |_, vault| {
                for (Start { name, process, guarded }, _) in &group {
                    vault.add_process(name, process.clone(), *guarded);
                }
            });
            let stored = adding.await;
            for (_, waiter) in group {
                let _ = waiter.send(stored.clone());
            }
        }
    }

    fn next_group(&self, row: &str) -> Option<Group> {
        let mut waiting = self.waiting.lock();
        let group = std::mem::take(waiting.get_mut(row)?);
        if group.is_empty() {
            waiting.remove(row);
            return None;
        }
        Some(group)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::try_join_all;
    use sandgate_registry::{Registry, SandboxDetails};
    use sandgate_store::Store;

    use super::*;
    use crate::config::Config;
    use crate::state::Keys;

    #[tokio::test]
    async fn processes_that_start_together_share_a_write_and_the_oldest_are_forgotten() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open("sqlite:test.db", dir.path()).await.unwrap();
        let keys = Keys::open(&Config { dir: dir.path().into(), ..Config::default() }, &store).await.unwrap();
        let vaults = Vaults::new(Registry::load(store.clone()).await.unwrap(), keys.into());
        let first = vaults.registry.add_sandbox("e2b", &SandboxDetails::default(), &[], None).await.unwrap();
        let starts = Starts::new(vaults.clone());
        let start = async |number: u32| {
            let start = Start { name: number.to_string(), process: Process::Plain, guarded: Some(Guarded::Enforce) };
            let vault = vaults.open(starts.note(first.clone(), start).await?)?.vault;
            assert!(vault.process(&number.to_string()).is_some());
            Ok::<_, Refusal>(vault)
        };
        try_join_all((0..200).map(start)).await.unwrap();
        let last = try_join_all((200..300).map(start)).await.unwrap().pop().unwrap();
        let kept = |name| (last.process(name).is_some(), last.guard_of(name).is_some());
        assert_eq!([kept("43"), kept("44")], [(false, false), (true, true)]);

        let revision = sqlx::query_scalar::<_, i64>("SELECT revision FROM sandboxes");
        let Store::Sqlite(pool) = &store else { unreachable!() };
        assert!(revision.fetch_one(pool).await.unwrap() < 10);
    }
}
