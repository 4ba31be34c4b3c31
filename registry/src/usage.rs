//! What sandboxes hold and cost, by quota. A sandbox is paid for ahead, and checking and reserving are one transaction,
//! so a limit holds exactly however many replicas create at once.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use chrono::{DateTime, Datelike, Days, Months, NaiveTime, Utc};
use sandgate_store::{Store, on_pool};
use tokio::sync::{Mutex, MutexGuard};

use crate::{Error, Registry};

pub(crate) const HOUR: f64 = 3.6e9;
const LONGEST_QUEUE: Duration = Duration::from_secs(20);

/// The limits on one agent, or on a group that shares them.
#[derive(Clone, Debug, Default)]
pub struct Bucket {
    pub name: String,
    pub live_sandboxes: Option<u64>,
    pub cpus: Option<u64>,
    pub memory_mib: Option<u64>,
    pub gpus: Option<u64>,
    pub usd_per_day: Option<f64>,
    pub usd_per_month: Option<f64>,
}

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

struct Held {
    pool: String,
    lease: Lease,
}

sandgate_store::from_row!(Held { pool; lease });

#[derive(Debug, PartialEq)]
pub struct Exceeded {
    pub bucket: String,
    /// The limit, and how much is taken or asked for.
    pub detail: String,
    /// When there may be room. `None` if waiting cannot help.
    pub retry_at: Option<DateTime<Utc>>,
}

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

/// The statement that puts each lease in each bucket.
fn taking(store: &Store, buckets: &[Bucket], leases: &[Lease]) -> String {
    let row =
        |bucket: &Bucket,
         Lease { id, provider, sandbox, cpus, memory_mib, gpus, hourly, started, ends, .. }: &Lease| {
            let [pool, id, provider] = [&bucket.name, id, provider].map(|text| store.literal(text));
            let sandbox = sandbox.as_ref().map_or("NULL".into(), |sandbox| store.literal(sandbox));
            let hourly = hourly.min(f64::MAX);
            format!(
                "({pool}, {id}, {provider}, {sandbox}, true, {cpus}, {memory_mib}, {gpus}, {hourly:e}, {started}, {ends})"
            )
        };
    let rows: Vec<_> = buckets.iter().flat_map(|bucket| leases.iter().map(move |lease| row(bucket, lease))).collect();
    format!(
        "INSERT INTO usage (pool, {COLUMNS}) VALUES {}
         ON CONFLICT (id, pool) DO UPDATE SET ends = excluded.ends WHERE usage.live",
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
        let held_in = |bucket: &Bucket| {
            let since = bucket.windows(now).map(|window| window.start).min().unwrap_or(now).timestamp_micros();
            let pool = self.store.literal(&bucket.name);
            format!("SELECT pool, {COLUMNS} FROM usage WHERE pool = {pool} AND (ends >= {since} OR live)")
        };
        let decide = |held: Vec<Held>| {
            let mut others = HashMap::<_, Vec<_>>::new();
            for Held { pool, lease } in held.into_iter().filter(|held| leases.iter().all(|it| it.id != held.lease.id)) {
                others.entry(pool).or_default().push(lease);
            }
            let check = |bucket: &Bucket| bucket.check(&others.remove(&bucket.name).unwrap_or_default(), leases, now);
            buckets.iter().find_map(check).map_or_else(|| Ok(taking(&self.store, buckets, leases)), Err)
        };
        // Callers queue here, where they hold no connection.
        let locks: BTreeSet<i64> = buckets.iter().map(|bucket| lock_number(&bucket.name)).collect();
        let _turns = self.turns.take(&locks).await?;
        let read = buckets.iter().map(held_in).collect::<Vec<_>>().join("; ");
        Ok(self.store.in_turn(&locks, &read, decide).await?)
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
            sqlx::AssertSqlSafe(format!("SELECT DISTINCT {COLUMNS} FROM usage WHERE live AND ends < $1 LIMIT 1000"));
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

struct Window {
    name: &'static str,
    limit: f64,
    start: DateTime<Utc>,
    end: DateTime<Utc>,
}

impl Bucket {
    pub fn is_limited(&self) -> bool {
        self.counts().iter().any(|(_, limit, _)| limit.is_some()) || self.usd_per_day.or(self.usd_per_month).is_some()
    }

    #[allow(clippy::type_complexity)]
    fn counts(&self) -> [(&'static str, Option<u64>, fn(&Lease) -> i64); 4] {
        [
            ("live sandboxes", self.live_sandboxes, |_| 1),
            ("CPUs", self.cpus, |lease| lease.cpus),
            ("MiB of memory", self.memory_mib, |lease| lease.memory_mib),
            ("GPUs", self.gpus, |lease| lease.gpus),
        ]
    }

    /// Calendar days and months, in UTC.
    fn windows(&self, now: DateTime<Utc>) -> impl Iterator<Item = Window> {
        let day = now.date_naive().and_time(NaiveTime::MIN).and_utc();
        let month = day - Days::new(u64::from(now.day0()));
        let all = [
            ("day", self.usd_per_day, day, day + Days::new(1)),
            ("month", self.usd_per_month, month, month + Months::new(1)),
        ];
        all.into_iter().filter_map(|(name, limit, start, end)| Some(Window { name, limit: limit?, start, end }))
    }

    fn check(&self, others: &[Lease], wanted: &[Lease], now: DateTime<Utc>) -> Option<Exceeded> {
        let exceeded = |detail, retry_at| Some(Exceeded { bucket: self.name.clone(), detail, retry_at });
        let live = || others.iter().filter(|lease| lease.live);
        // A sandbox that exists keeps its place, and has only to be paid for.
        for (what, limit, amount) in
            self.counts().into_iter().filter(|_| wanted.iter().all(|lease| lease.sandbox.is_none()))
        {
            let total = |sum: u64, lease: &Lease| sum.saturating_add(amount(lease).unsigned_abs());
            let (taken, asked) = (live().fold(0, total), wanted.iter().fold(0, total));
            if let Some(limit) = limit.filter(|limit| asked > 0 && taken.saturating_add(asked) > *limit) {
                let soonest = live().map(|lease| lease.ends).min().and_then(DateTime::from_timestamp_micros);
                return exceeded(
                    format!("the limit is {limit} {what}, {taken} are in use and this asks for {asked}"),
                    soonest.filter(|_| asked <= limit),
                );
            }
        }
        for Window { name, limit, start, end } in self.windows(now) {
            // What is paid ahead counts now, even if it runs into the next window, which could not refuse it.
            let cost = |leases: &[Lease]| {
                leases
                    .iter()
                    .map(|lease| {
                        lease.hourly * (lease.ends - lease.started.max(start.timestamp_micros())).max(0) as f64 / HOUR
                    })
                    .sum::<f64>()
                    .abs()
            };
            let (taken, asked) = (cost(others), cost(wanted));
            if taken + asked > limit + 1e-9 {
                let detail = format!(
                    "the limit is ${limit:.2} a {name}, ${taken:.2} is spent or reserved and this lifetime would cost ${asked:.2}"
                );
                return exceeded(detail, Some(end).filter(|_| asked <= limit));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time(text: &str) -> DateTime<Utc> {
        format!("2030-{text}:00:00Z").parse().unwrap()
    }

    fn at_a_dollar_an_hour(from: &str, to: &str) -> Lease {
        Lease {
            hourly: 1.0,
            started: time(from).timestamp_micros(),
            ends: time(to).timestamp_micros(),
            ..Lease::default()
        }
    }

    #[test]
    fn a_budget_counts_only_its_own_window_and_says_when_the_next_begins() {
        let (past, now) = ([at_a_dollar_an_hour("01-30T20", "01-31T03")], time("01-31T10"));
        let check = |bucket: &Bucket, to| {
            bucket.check(&past, &[at_a_dollar_an_hour("01-31T10", to)], now).map(|over| over.retry_at)
        };
        let daily = Bucket { usd_per_day: Some(5.0), ..Bucket::default() };
        assert_eq!(
            ["01-31T12", "01-31T13", "01-31T16"].map(|to| check(&daily, to)),
            [None, Some(Some(time("02-01T00"))), Some(None)]
        );
        let monthly = Bucket { usd_per_month: Some(8.0), ..Bucket::default() };
        assert_eq!(["01-31T11", "01-31T12"].map(|to| check(&monthly, to)), [None, Some(Some(time("02-01T00")))]);
    }
}
