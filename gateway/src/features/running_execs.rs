//! The execs that this replica relays, and what the proxy has to tell each. Tools hide the body of a refused CONNECT,
//! so the refusal is added to the exec's stderr.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandgate_adapters::Refusal;
use sandgate_audit::{Filter, query};
use sandgate_store::Store;
use uuid::Uuid;

use crate::state::{ExecClaim, store_failed};

const CHANNEL: &str = "sandgate_notices";
/// The most notices for one exec. A tool that retries would bury its own output.
const NOTICES: usize = 10;

pub struct RunningExecs {
    /// Tells this process's credentials from other replicas'.
    pub replica: u32,
    longest_life: Duration,
    store: Store,
    live: Mutex<HashMap<Uuid, Exec>>,
}

struct Exec {
    began: Instant,
    ended: bool,
    /// The destinations that it has been told about.
    told: Vec<String>,
    unread: Vec<String>,
}

impl RunningExecs {
    pub fn new(store: Store, longest_life: Duration) -> Self {
        Self { replica: Uuid::new_v4().as_fields().0, longest_life, store, live: Mutex::default() }
    }

    pub fn begin(&self, id: Uuid) {
        self.live.lock().insert(id, Exec { began: Instant::now(), ended: false, told: Vec::new(), unread: Vec::new() });
    }

    pub async fn is_running(&self, claim: &ExecClaim) -> Result<bool, Refusal> {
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

    /// Takes in the notices that other replicas have for this one's execs, until it is dropped.
    pub async fn hear_notices(&self) {
        let hear = |message: &str| {
            if let [exec, destination, notice] = message.splitn(3, ' ').collect::<Vec<_>>().as_slice()
                && let Ok(exec) = exec.parse()
            {
                self.tell(exec, destination, notice);
            }
        };
        self.store.listen(CHANNEL, hear).await;
    }
}
