//! Keeps the in-memory copy in step with the store: at once on a notification, and by a poll in case one is missed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use parking_lot::Mutex;
use sandgate_store::{DEADLINE, LONG_DEADLINE, Store, on_pool};
use sqlx::AssertSqlSafe;
use tokio::sync::Notify;

use crate::{AgentRecord, Error, Registry, SandboxRecord, agents, sandboxes};

/// Short enough that a suspension takes effect within a second with no notification at all.
const POLL: Duration = Duration::from_millis(500);
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// Notifications that come faster than this share one read.
const REST: Duration = Duration::from_millis(20);
/// A row is stamped before its commit, so each read goes back this far, in microseconds.
const OVERLAP: i64 = 3_000_000;
/// Repairs a row whose commit took even longer.
const REREAD_AGENTS: Duration = Duration::from_secs(60);

/// A replica decides by its own copy of a sandbox's marks only if that is younger than this. So after this long, a
/// mark holds on every replica.
const MARKS_SPREAD: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Progress {
    wanted: Notify,
    last: Mutex<Option<Read>>,
    /// Held during a read.
    reading: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy)]
struct Read {
    store_time: i64,
    at: Instant,
    all_agents_at: Instant,
}

impl Registry {
    /// Runs until it is dropped.
    pub async fn follow(self: Arc<Self>) {
        let changed = &self.progress.wanted;
        let poll = async {
            let mut failing = false;
            loop {
                let _ = tokio::time::timeout(POLL - REST, changed.notified()).await;
                let result = self.catch_up().await;
                if let (Err(error), false) = (&result, failing) {
                    tracing::warn!(%error, "cannot refresh the registry");
                }
                failing = result.is_err();
                self.agents.review(Utc::now(), false);
                tokio::time::sleep(REST).await;
            }
        };
        tokio::join!(poll, self.store.listen("sandgate_registry", |_| changed.notify_one()));
    }

    /// A live sandbox with every mark that has [spread](Self::spread_marks). `None` if it is better read by itself.
    pub async fn with_current_marks(&self, provider: &str, id: &str) -> Option<Arc<SandboxRecord>> {
        let age = Some(self.staleness()).filter(|_| matches!(self.store, Store::Postgres(_)))?;
        if age > MARKS_SPREAD / 4 {
            self.progress.wanted.notify_one();
        }
        if age >= MARKS_SPREAD {
            // Many calls that each read their own would hold up the read that serves them all.
            self.progress.reading.try_lock().err()?;
            self.catch_up().await.ok()?;
        }
        self.live_sandbox(provider, id)
    }

    /// Waits until no replica can decide without these marks.
    pub async fn spread_marks(&self, sandbox: &SandboxRecord) {
        let left = MARKS_SPREAD.saturating_sub(sandbox.marks_seen.elapsed());
        if matches!(self.store, Store::Postgres(_)) && !left.is_zero() {
            tokio::time::sleep(left).await;
        }
    }

    /// How long ago the copy was last known to be current.
    pub fn staleness(&self) -> Duration {
        self.progress.last.lock().map_or(Duration::MAX, |read| read.at.elapsed())
    }

    /// Reads what has changed in the store. Callers that come during one read share the next.
    pub async fn catch_up(&self) -> Result<(), Error> {
        let asked = Instant::now();
        let reading = tokio::time::timeout(READ_TIMEOUT, self.progress.reading.lock()).await;
        let _reading = reading.map_err(|_| Error::Store(sqlx::Error::PoolTimedOut))?;
        let last = *self.progress.last.lock();
        if last.is_some_and(|last| last.at >= asked) {
            return Ok(());
        }
        self.read_changes(last).await
    }

    async fn read_changes(&self, last: Option<Read>) -> Result<(), Error> {
        let at = Instant::now();
        let since = last.map_or(0, |last| last.store_time - OVERLAP);
        let all_agents_at = last.map(|last| last.all_agents_at).filter(|read| read.elapsed() < REREAD_AGENTS);
        let store_time = self.store.now().await?;
        // The more there may be to read, the longer a silent connection can hold it up.
        let store = self.store.within(match last {
            None => LONG_DEADLINE,
            Some(last) if last.at.elapsed() > REREAD_AGENTS => REREAD_AGENTS,
            Some(_) if all_agents_at.is_none() => READ_TIMEOUT,
            Some(_) => DEADLINE,
        });
        let agents = AssertSqlSafe(format!("SELECT {} FROM agents WHERE changed_at >= $1", agents::COLUMNS));
        let sandboxes = format!("SELECT {} FROM sandboxes WHERE changed_at >= $1", sandboxes::COLUMNS);
        let sandboxes = AssertSqlSafe(if last.is_some() { sandboxes } else { sandboxes + " AND NOT ended" });
        let (agents, sandboxes): (Vec<agents::Row>, Vec<sandboxes::Row>) = on_pool!(&store, |pool| (
            sqlx::query_as(agents).bind(all_agents_at.map_or(0, |_| since)).fetch_all(pool).await?,
            sqlx::query_as(sandboxes).bind(since).fetch_all(pool).await?,
        ));
        let agents: Result<Vec<_>, _> =
            agents.into_iter().map(|row| AgentRecord::from_row(row).map(Arc::new)).collect();
        self.agents.apply(agents?);
        sandboxes.into_iter().try_for_each(|row| self.sandboxes.apply(row).map(drop))?;
        *self.progress.last.lock() = Some(Read { store_time, at, all_agents_at: all_agents_at.unwrap_or(at) });
        Ok(())
    }
}
