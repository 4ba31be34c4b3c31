//! Connections that have shown no valid credential. They may hold a quarter of the process's descriptors, on all ports
//! together; past that the oldest is closed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio_util::sync::CancellationToken;

/// Each also holds buffers.
const MOST: u64 = 4_096;

static STRANGERS: Mutex<BTreeMap<u64, CancellationToken>> = Mutex::new(BTreeMap::new());

tokio::task_local! {
    static CURRENT: Option<Arc<Place>>;
}

/// A connection's place in the order of arrival. `0` once it has been welcomed.
struct Place(AtomicU64);

/// Runs a new connection until it ends, or is the oldest of too many strangers.
pub fn admit(connection: impl Future<Output = ()>) -> impl Future<Output = ()> {
    static ARRIVALS: AtomicU64 = AtomicU64::new(1);
    let most = getrlimit(Resource::Nofile).current.map_or(MOST, |limit| MOST.min(limit / 4));
    let (number, evicted) = (ARRIVALS.fetch_add(1, Relaxed), CancellationToken::new());
    let mut strangers = STRANGERS.lock();
    strangers.insert(number, evicted.clone());
    if strangers.len() as u64 > most {
        strangers.pop_first().inspect(|(_, oldest)| oldest.cancel());
    }
    let running = async move { evicted.run_until_cancelled(connection).await.unwrap_or_default() };
    CURRENT.scope(Some(Arc::new(Place(number.into()))), running)
}

/// The connection that is being served has shown a valid credential.
pub fn welcome() {
    let _ = CURRENT.try_with(|place| place.iter().for_each(|place| place.leave()));
}

/// For a request, which HTTP/2 serves in a task of its own.
pub fn of_this_connection<F: Future>(request: F) -> impl Future<Output = F::Output> {
    CURRENT.scope(CURRENT.try_with(Clone::clone).ok().flatten(), request)
}

impl Place {
    fn leave(&self) {
        let number = self.0.swap(0, Relaxed);
        if number != 0 {
            STRANGERS.lock().remove(&number);
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.leave();
    }
}
