//! A quota's limits as SQL, so that the store can check them as it reserves.

use chrono::{DateTime, Datelike, Days, Months, NaiveTime, Utc};
use sandgate_store::{Store, on_pool};
use sqlx::AssertSqlSafe;

use super::{HOUR, Lease};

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

#[derive(Debug, PartialEq)]
pub struct Exceeded {
    pub bucket: String,
    /// The limit, and how much is taken or asked for.
    pub detail: String,
    /// When there may be room. `None` if waiting cannot help.
    pub retry_at: Option<DateTime<Utc>>,
}

/// One limit of a bucket, and what is asked of it.
pub(super) struct Limit<'a> {
    bucket: &'a str,
    unit: Unit,
    most: f64,
    asked: f64,
    /// The SQL for what one row of `usage` takes, and for the rows that count.
    amount: String,
    rows: String,
}

enum Unit {
    Held(&'static str),
    /// Dollars, in a period of this name that ends then.
    Spent(&'static str, DateTime<Utc>),
}

type Amount = fn(&Lease) -> i64;

impl Bucket {
    pub fn is_limited(&self) -> bool {
        self.counts().iter().any(|(limit, ..)| limit.is_some()) || self.usd_per_day.or(self.usd_per_month).is_some()
    }

    /// Each with its name in words, and its amount in SQL and in a lease.
    fn counts(&self) -> [(Option<u64>, &'static str, &'static str, Amount); 4] {
        [
            (self.live_sandboxes, "live sandboxes", "1", |_| 1),
            (self.cpus, "CPUs", "cpus", |lease| lease.cpus),
            (self.memory_mib, "MiB of memory", "memory_mib", |lease| lease.memory_mib),
            (self.gpus, "GPUs", "gpus", |lease| lease.gpus),
        ]
    }

    /// Those that these leases have to fit.
    pub(super) fn limits(&self, store: &Store, wanted: &[Lease], now: DateTime<Utc>) -> Vec<Limit<'_>> {
        let ids: Vec<_> = wanted.iter().map(|lease| store.literal(&lease.id)).collect();
        let others = format!("usage WHERE pool = {} AND id NOT IN ({})", store.literal(&self.name), ids.join(", "));

        // A sandbox that exists keeps its place, and has only to be paid for.
        let are_new = wanted.iter().all(|lease| lease.sandbox.is_none());
        let held = self.counts().into_iter().filter_map(|(most, what, column, amount)| {
            let asked: f64 = wanted.iter().map(|lease| amount(lease) as f64).sum();
            let most = most.filter(|_| are_new && asked > 0.0)? as f64;
            let (amount, rows) = (column.to_owned(), format!("{others} AND live"));
            Some(Limit { bucket: &self.name, unit: Unit::Held(what), most, asked, amount, rows })
        });

        // Calendar days and months, in UTC. What is paid ahead counts now, even if it runs into the next period, which
        // could not refuse it.
        let day = now.date_naive().and_time(NaiveTime::MIN).and_utc();
        let month = day - Days::new(u64::from(now.day0()));
        let periods = [
            (self.usd_per_day, "day", day, day + Days::new(1)),
            (self.usd_per_month, "month", month, month + Months::new(1)),
        ];
        let spent = periods.into_iter().filter_map(|(most, name, start, end)| {
            let start = start.timestamp_micros();
            let cost = |lease: &Lease| lease.hourly * (lease.ends - lease.started.max(start)).max(0) as f64 / HOUR;
            Some(Limit {
                bucket: &self.name,
                unit: Unit::Spent(name, end),
                most: most?,
                asked: wanted.iter().map(cost).sum(),
                amount: format!(
                    "hourly * (ends - CASE WHEN started > {start} THEN started ELSE {start} END) / {HOUR:e}"
                ),
                rows: format!("{others} AND ends > {start} AND ends > started"),
            })
        });
        held.chain(spent).collect()
    }
}

impl Limit<'_> {
    /// An SQL condition. Its margin is for the rounding of sums.
    pub fn has_room(&self) -> String {
        format!("{} + {} <= {}", self.taken(), number(self.asked), number(self.most + 1e-9))
    }

    fn taken(&self) -> String {
        format!("(SELECT coalesce(sum(CAST({} AS DOUBLE PRECISION)), 0.0) FROM {})", self.amount, self.rows)
    }

    fn exceeded(&self, taken: f64, first_end: Option<i64>) -> Exceeded {
        let Self { most, asked, .. } = self;
        let (detail, retry_at) = match self.unit {
            Unit::Held(what) => (
                format!("the limit is {most} {what}, {taken} are in use and this asks for {asked}"),
                first_end.and_then(DateTime::from_timestamp_micros),
            ),
            Unit::Spent(period, end) => (
                format!(
                    "the limit is ${most:.2} a {period}, ${taken:.2} is spent or reserved and this lifetime would cost ${asked:.2}"
                ),
                Some(end),
            ),
        };
        Exceeded { bucket: self.bucket.to_owned(), detail, retry_at: retry_at.filter(|_| asked <= most) }
    }
}

pub(super) async fn first_exceeded(store: &Store, limits: &[Limit<'_>]) -> sqlx::Result<Option<Exceeded>> {
    let row = |(place, limit): (usize, &Limit)| {
        let (taken, rows, has_room) = (limit.taken(), &limit.rows, limit.has_room());
        format!("SELECT {place}, {taken}, (SELECT min(ends) FROM {rows}) WHERE NOT {has_room}")
    };
    let statement = limits.iter().enumerate().map(row).collect::<Vec<_>>().join(" UNION ALL ") + " ORDER BY 1 LIMIT 1";
    let found: Option<(i32, f64, Option<i64>)> =
        on_pool!(store, |pool| sqlx::query_as(AssertSqlSafe(statement)).persistent(false).fetch_optional(pool).await?);
    Ok(found.and_then(|(place, taken, first_end)| Some(limits.get(place as usize)?.exceeded(taken, first_end))))
}

/// As SQL, and small enough that no sum of such overflows.
pub(super) fn number(value: f64) -> String {
    format!("{:e}", value.min(1e100))
}
