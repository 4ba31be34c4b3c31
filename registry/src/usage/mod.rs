//! What sandboxes hold and cost, by quota. A sandbox is paid for ahead, and one statement checks and reserves under a
//! lock, so a limit holds exactly however many replicas create at once.

mod bucket;

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{DateTime, Utc};
use sandgate_store::{Store, on_pool};
use sqlx::AssertSqlSafe;
use tokio::sync::{Mutex, MutexGuard};

use self::bucket::Limit;
pub use self::bucket::{Bucket, Exceeded};
use crate::{Error, Registry};

pub(crate) const HOUR: f64 = 3.6e9;
const LONGEST_QUEUE: Duration = Duration::from_secs(20);

/// One sandbox's share. Times are in microseconds.
#[derive(Clone, Debug, Default)]
pub struct Lease {
    pub id: String,
    pub provider: String,
    pub sandbox: Option<String>,
    pub live: bool,
    pub cpus: i64,
    pub memory_mib: i64,
    pub gpus: i64,
    pub hourly: f64,
    pub started: i64,
    pub ends: i64,
}

sandgate_store::from_row!(Lease { id, provider, sandbox, live, cpus, memory_mib, gpus, hourly, started, ends });

const COLUMNS: &str = "id, provider, sandbox, live, cpus, memory_mib, gpus, hourly, started, ends";

/// This replica's queues for the quotas. A few quotas may share one.
pub(crate) struct Turns([Mutex<()>; 256]);

impl Default for Turns {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }
}

impl Turns {
    async fn take(&self, locks: &BTreeSet<i64>) -> Result<Vec<MutexGuard<'_, ()>>, Error> {
        let (places, mut held) =
            (locks.iter().map(|lock| usize::from(*lock as u8)).collect::<BTreeSet<_>>(), Vec::new());
        for queue in places.into_iter().filter_map(|place| self.0.get(place)) {
            held.push(tokio::time::timeout(LONGEST_QUEUE, queue.lock()).await.map_err(|_| sqlx::Error::PoolTimedOut)?);
        }
        Ok(held)
    }
}

/// Every replica must get the same number for a bucket, in every release. This is FNV-1a.
fn lock_number(bucket: &str) -> i64 {
    let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    (bucket.bytes().fold(0xcbf2_9ce4_8422_2325, mix) >> 1) as i64
}

/// The statement that puts each lease in each bucket, if all of these limits have room.
fn taking(store: &Store, buckets: &[Bucket], leases: &[Lease], limits: &[Limit]) -> String {
    let row = |bucket: &Bucket, lease: &Lease| {
        let Lease { id, provider, sandbox, cpus, memory_mib, gpus, hourly, started, ends, .. } = lease;
        let [pool, id, provider] = [&bucket.name, id, provider].map(|text| store.literal(text));
        let sandbox = sandbox.as_ref().map_or("NULL".into(), |sandbox| store.literal(sandbox));
        let hourly = bucket::number(*hourly);
        format!(
            "({pool}, {id}, {provider}, {sandbox}, true, {cpus}, {memory_mib}, {gpus}, {hourly}, {started}, {ends})"
        )
    };
    let rows: Vec<_> = buckets.iter().flat_map(|bucket| leases.iter().map(move |lease| row(bucket, lease))).collect();
    let room: String = limits.iter().map(|limit| format!(" AND {}", limit.has_room())).collect();
    // A renewal counts as a change even if its lease has ended, so no change means no room.
    format!(
        "INSERT INTO usage (pool, {COLUMNS}) SELECT * FROM (VALUES {}) AS wanted WHERE true{room}
         ON CONFLICT (id, pool) DO UPDATE SET ends = CASE WHEN usage.live THEN excluded.ends ELSE usage.ends END",
        rows.join(", ")
    )
}

impl Registry {
    /// Takes these leases in every bucket, or none of them. One that is already held is given its new end.
    pub async fn reserve(
        &self,
        buckets: &[Bucket],
        leases: &[Lease],
        now: DateTime<Utc>,
    ) -> Result<Result<(), Exceeded>, Error> {
        if buckets.is_empty() || leases.is_empty() {
            return Ok(Ok(()));
        }
        let limits: Vec<_> = buckets.iter().flat_map(|bucket| bucket.limits(&self.store, leases, now)).collect();
        let locks: BTreeSet<i64> = buckets.iter().map(|bucket| lock_number(&bucket.name)).collect();
        let mut take = taking(&self.store, buckets, leases, &limits);
        // Statements that are sent together are one transaction, in one round trip. SQLite has one lock for all writes.
        if matches!(self.store, Store::Postgres(_)) {
            let each: String = locks.iter().map(|lock| format!("PERFORM pg_advisory_xact_lock({lock}); ")).collect();
            take = format!("DO $$ BEGIN {each} END $$; {take}");
        }
        // Callers queue here, where they hold no connection.
        let _turns = self.turns.take(&locks).await?;
        // It goes round again only if room was freed between its two statements.
        loop {
            let statement = sqlx::raw_sql(AssertSqlSafe(take.as_str()));
            if on_pool!(&self.store, |pool| statement.execute(pool).await?.rows_affected()) > 0 {
                return Ok(Ok(()));
            }
            if let Some(exceeded) = bucket::first_exceeded(&self.store, &limits).await? {
                return Ok(Err(exceeded));
            }
        }
    }

    /// Says which sandbox a lease was for.
    pub async fn assign_lease(&self, id: &str, sandbox: &str) -> Result<(), Error> {
        let statement = "UPDATE usage SET sandbox = $2 WHERE id = $1";
        Ok(on_pool!(&self.store, |pool| sqlx::query(statement).bind(id).bind(sandbox).execute(pool).await.map(drop))?)
    }

    /// Gives back a lease that no sandbox came of.
    pub async fn cancel_lease(&self, id: &str) -> Result<(), Error> {
        Ok(on_pool!(&self.store, |pool| sqlx::query("DELETE FROM usage WHERE id = $1")
            .bind(id)
            .execute(pool)
            .await
            .map(drop))?)
    }

    /// Frees what a sandbox holds, and what was paid for the time that it will not use.
    pub async fn end_usage(&self, provider: &str, sandbox: &str) -> Result<(), Error> {
        let statement = "UPDATE usage SET live = false, ends = CASE WHEN ends > $3 THEN $3 ELSE ends END
                         WHERE provider = $1 AND sandbox = $2 AND live";
        let now = Utc::now().timestamp_micros();
        Ok(on_pool!(&self.store, |pool| sqlx::query(statement)
            .bind(provider)
            .bind(sandbox)
            .bind(now)
            .execute(pool)
            .await
            .map(drop))?)
    }

    /// The leases that had run out by `time`, and still hold their place.
    pub async fn lapsed_leases(&self, time: DateTime<Utc>) -> Result<Vec<Lease>, Error> {
        let statement =
            AssertSqlSafe(format!("SELECT DISTINCT {COLUMNS} FROM usage WHERE live AND ends < $1 LIMIT 1000"));
        Ok(on_pool!(&self.store, |pool| sqlx::query_as(statement).bind(time.timestamp_micros()).fetch_all(pool).await)?)
    }

    /// Frees a lease in the buckets that it was not renewed in, or that no sandbox is known for.
    pub async fn close_lease(&self, lease: &Lease) -> Result<(), Error> {
        let statement = "UPDATE usage SET live = false WHERE id = $1 AND ends <= $2";
        Ok(on_pool!(&self.store, |pool| sqlx::query(statement)
            .bind(&lease.id)
            .bind(lease.ends)
            .execute(pool)
            .await
            .map(drop))?)
    }
}
