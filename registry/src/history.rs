//! Keeps what has ended from piling up, so that no cost grows with the gateway's age.

use std::collections::BTreeMap;
use std::time::Duration;

use sandgate_store::on_pool;
use sqlx::{AssertSqlSafe, QueryBuilder};

use crate::usage::HOUR;
use crate::{Error, Registry};

const DAY: i64 = 86_400_000_000;
/// No budget looks further back than the start of the month.
const BUDGETS_REACH: i64 = 32 * DAY;
/// A renewal that was under way as its lease ended is over after this many microseconds.
const SETTLED: i64 = 3_000_000;
const AT_ONCE: usize = 1_000;
/// The notes whose value is a sandbox's id, and that mean nothing without it: its names, its task and its proxy's user.
const OF_A_SANDBOX: &str =
    "(n.name LIKE 'name:%' OR n.name LIKE 'task:%' OR n.name LIKE 'session:%' OR n.name LIKE '%.new.%')";

impl Registry {
    /// Replaces some ended leases by one row for each quota and day: a lease of one hour, at all that they cost that day.
    /// Returns false if there were none.
    pub async fn total_ended_leases(&self, now: i64) -> Result<bool, Error> {
        let ended = "NOT live AND provider <> '' AND ends < $1";
        let remove = format!(
            "DELETE FROM usage WHERE {ended} AND (id, pool) IN (SELECT id, pool FROM usage WHERE {ended} ORDER BY ends LIMIT {AT_ONCE})
             RETURNING pool, hourly, started, ends"
        );
        on_pool!(&self.store, |pool| {
            let any = sqlx::query(AssertSqlSafe(format!("SELECT 1 FROM usage WHERE {ended} LIMIT 1")));
            if any.bind(now - SETTLED).fetch_optional(pool).await?.is_none() {
                return Ok(false);
            }
            let mut all = pool.begin().await?;
            let leases = sqlx::query_as(AssertSqlSafe(remove)).bind(now - SETTLED).fetch_all(&mut *all).await?;
            for totals in Vec::from_iter(by_day(leases, now - BUDGETS_REACH)).chunks(AT_ONCE) {
                let mut add = QueryBuilder::new(
                    "INSERT INTO usage (id, pool, hourly, started, ends, provider, live, cpus, memory_mib, gpus) ",
                );
                add.push_values(totals, |mut row, ((bucket, day), dollars)| {
                    row.push_bind(day.to_string()).push_bind(bucket).push_bind(dollars);
                    row.push_bind(day).push_bind(day + HOUR as i64).push("'', false, 0, 0, 0");
                });
                add.push(" ON CONFLICT (id, pool) DO UPDATE SET hourly = usage.hourly + excluded.hourly");
                add.build().persistent(false).execute(&mut *all).await?;
            }
            all.commit().await?;
        });
        Ok(true)
    }

    /// Forgets the totals that no budget reads any more.
    pub async fn forget_totals(&self, now: i64) -> Result<(), Error> {
        let statement = "DELETE FROM usage WHERE provider = '' AND ends < $1";
        on_pool!(&self.store, |pool| sqlx::query(statement).bind(now - BUDGETS_REACH).execute(pool).await.map(drop))?;
        Ok(())
    }

    /// Forgets some of an account's sandboxes that ended more than `age` ago, with their notes. One that a snapshot was made
    /// of stays. Returns false if there were none.
    pub async fn forget_sandboxes(&self, account: &str, age: Duration) -> Result<bool, Error> {
        let before = self.store.now().await?.saturating_sub(age.as_micros().try_into().unwrap_or(i64::MAX));
        let about = "n.provider = s.provider AND n.value = s.id";
        let old = format!(
            "SELECT id FROM sandboxes s WHERE provider = $1 AND ended AND changed_at < $2
             AND NOT EXISTS (SELECT 1 FROM notes n WHERE {about} AND NOT {OF_A_SANDBOX})
             ORDER BY changed_at, id LIMIT {AT_ONCE}"
        );
        let notes = format!("SELECT name FROM notes n WHERE provider = $1 AND {OF_A_SANDBOX} AND value IN ({old})");
        let statements = [
            format!(
                "DELETE FROM notes WHERE provider = $1 AND name IN (SELECT 'marks ' || name FROM ({notes}) AS own)"
            ),
            format!("DELETE FROM notes WHERE provider = $1 AND name IN ({notes})"),
            format!("DELETE FROM sandboxes WHERE provider = $1 AND id IN ({old})"),
        ];
        let (store, mut forgotten) = (self.store.within(Duration::from_secs(30)), 0);
        for statement in statements.map(AssertSqlSafe) {
            forgotten = on_pool!(&store, |pool| {
                sqlx::query(statement).bind(account).bind(before).execute(pool).await?.rows_affected()
            });
        }
        Ok(forgotten > 0)
    }
}

/// What these leases cost each bucket on each day from `since` on.
fn by_day(leases: Vec<(String, f64, i64, i64)>, since: i64) -> BTreeMap<(String, i64), f64> {
    let mut totals = BTreeMap::new();
    for (bucket, hourly, started, ends) in leases.into_iter().filter(|lease| lease.1 > 0.0) {
        for day in (started.max(since) / DAY..=ends / DAY).map(|day| day * DAY) {
            let time = ends.min(day + DAY) - started.max(day);
            *totals.entry((bucket.clone(), day)).or_default() += hourly * time.max(0) as f64 / HOUR;
        }
    }
    totals
}
