//! The execs that this replica relays, and what the proxy has to tell each. Tools hide the body of a refused CONNECT,
//! so the refusal is added to the exec's stderr.
//!
//! A guarded exec counts as running for as long as its guard is connected, so a process that it left behind keeps its network.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandgate_adapters::Refusal;
use sandgate_audit::{Filter, query};
use sandgate_store::Store;
use uuid::Uuid;

use crate::state::{ExecClaim, store_failed};

const CHANNEL: &str = "sandgate_notices";
const ALIVE: &str = "alive";
/// How often the other replicas are told of an exec that lives on. They believe it for three times as long.
pub const ANNOUNCE_EVERY: Duration = Duration::from_secs(5);
/// The most notices for one exec. A tool that retries would bury its own output.
const NOTICES: usize = 10;

pub struct RunningExecs {
    /// Tells this process's credentials from other replicas'.
    pub replica: u32,
    longest_life: Duration,
    store: Store,
    live: Mutex<HashMap<Uuid, Exec>>,
    /// How many connections each exec's guard has to this replica.
    guarded_here: Mutex<HashMap<Uuid, usize>>,
    /// Until when each exec is known to have a guard at another replica.
    guarded_elsewhere: Mutex<HashMap<Uuid, Instant>>,
}

/// Keeps an exec running until it is dropped.
pub struct KeptAlive<'a>(&'a RunningExecs, Uuid);

struct Exec {
    began: Instant,
    ended: bool,
    /// The destinations that it has been told about.
    told: Vec<String>,
    unread: Vec<String>,
}

impl RunningExecs {
    pub fn new(store: Store, longest_life: Duration) -> Self {
        Self {
            replica: Uuid::new_v4().as_fields().0,
            longest_life,
            store,
            live: Mutex::default(),
            guarded_here: Mutex::default(),
            guarded_elsewhere: Mutex::default(),
        }
    }

    pub fn begin(&self, id: Uuid) {
        self.live.lock().insert(id, Exec { began: Instant::now(), ended: false, told: Vec::new(), unread: Vec::new() });
    }

    pub fn keep_alive(&self, id: Uuid) -> KeptAlive<'_> {
        *self.guarded_here.lock().entry(id).or_default() += 1;
        KeptAlive(self, id)
    }

    /// Tells the other replicas whether an exec whose command has ended still has a process.
    pub async fn announce(&self, id: Uuid, is_alive: bool) {
        self.store.broadcast(CHANNEL, &format!("{id} {}", if is_alive { ALIVE } else { "gone" })).await;
    }

    /// `may_have_guard` allows a moment for word from a guard, whose process can be quicker to connect than it is.
    pub async fn is_running(&self, claim: &ExecClaim, may_have_guard: bool) -> Result<bool, Refusal> {
        if self.has_guard(claim.record) || self.is_relayed(claim).await? {
            return Ok(true);
        }
        for _ in (0..10).filter(|_| may_have_guard) {
            tokio::time::sleep(Duration::from_millis(50)).await;
            if self.has_guard(claim.record) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn has_guard(&self, id: Uuid) -> bool {
        self.guarded_here.lock().contains_key(&id)
            || self.guarded_elsewhere.lock().get(&id).is_some_and(|until| *until > Instant::now())
    }

    async fn is_relayed(&self, claim: &ExecClaim) -> Result<bool, Refusal> {
        if claim.replica == self.replica {
            return Ok(self.live.lock().get(&claim.record).is_some_and(|exec| !exec.ended));
        }
        // Another replica relays that exec, and its outcome is how this one learns of its end.
        let calls = query(&self.store, &Filter { id: Some(claim.record), ..Filter::default() }, 1).await;
        let calls = calls.map_err(store_failed)?;
        let mut outcomes = calls.iter().flat_map(|call| &call.outcome);
        Ok(outcomes.all(|outcome| outcome.exit_code.is_none() && outcome.error.is_some()))
    }

    /// Unread notices outlast the exec, until they are taken or swept.
    pub fn end(&self, id: Uuid) {
        let mut live = self.live.lock();
        if let Some(exec) = live.remove(&id).filter(|exec| !exec.unread.is_empty()) {
            live.insert(id, Exec { ended: true, ..exec });
        }
    }

    pub fn take_notices(&self, id: Uuid) -> Vec<String> {
        self.live.lock().get_mut(&id).map(|exec| std::mem::take(&mut exec.unread)).unwrap_or_default()
    }

    pub fn sweep(&self) {
        self.live.lock().retain(|_, exec| exec.began.elapsed() < self.longest_life);
        self.guarded_elsewhere.lock().retain(|_, until| *until > Instant::now());
    }

    /// False if the exec is not this replica's.
    fn tell(&self, id: Uuid, destination: &str, notice: &str) -> bool {
        let mut live = self.live.lock();
        let Some(exec) = live.get_mut(&id) else { return false };
        if exec.told.len() < NOTICES && !exec.told.iter().any(|told| told == destination) {
            exec.told.push(destination.to_owned());
            exec.unread.push(format!("{notice}\n"));
        }
        true
    }

    /// Adds a line to an exec's stderr, once for each destination, whichever replica relays it.
    pub async fn notify(&self, exec: Uuid, destination: &str, notice: &str) {
        if !self.tell(exec, destination, notice) {
            self.store.broadcast(CHANNEL, &format!("{exec} {destination} {notice:.1500}")).await;
        }
    }

    /// Takes in what other replicas have to say of execs, until it is dropped.
    pub async fn hear_notices(&self) {
        let hear = |message: &str| {
            let Some((Ok(exec), rest)) = message.split_once(' ').map(|(exec, rest)| (exec.parse(), rest)) else {
                return;
            };
            match (rest, rest.split_once(' ')) {
                (_, Some((destination, notice))) => drop(self.tell(exec, destination, notice)),
                (ALIVE, None) => drop(self.guarded_elsewhere.lock().insert(exec, Instant::now() + 3 * ANNOUNCE_EVERY)),
                _ => drop(self.guarded_elsewhere.lock().remove(&exec)),
            }
        };
        self.store.listen(CHANNEL, hear).await;
    }
}

impl Drop for KeptAlive<'_> {
    fn drop(&mut self) {
        let mut guarded = self.0.guarded_here.lock();
        if let Some(connections) = guarded.remove(&self.1).filter(|connections| *connections > 1) {
            guarded.insert(self.1, connections - 1);
        }
    }
}
