//! Drops whole months, and limits the role that gateways use.

use std::time::Duration;

use chrono::{DateTime, Utc};
use sandgate_store::{Store, on_pool};
use sqlx::AssertSqlSafe;

use crate::Error;
use crate::chain::START;
use crate::checkpoint::{Checkpoint, RETENTION};
use crate::feed::{HAS_MORE, UNDRAINED};
use crate::keys::Signer;
use crate::month::Month;

/// Months that are ready to be dropped.
pub struct Expired(Month);

/// The months that ended by `cutoff` and come before any hold, if the store has some. With `must_be_forwarded`, only those before the first that
/// the forwarder has yet to finish.
pub async fn expired(store: &Store, cutoff: DateTime<Utc>, must_be_forwarded: bool) -> Result<Option<Expired>, Error> {
    let mut first_kept = Month::of(cutoff.timestamp_micros());
    if let Some(held) =
        crate::holds(store).await?.values().filter_map(|month| Month::named(month)).min_by_key(|it| it.start)
    {
        first_kept = Month::of(first_kept.start.min(held.start));
    }
    if must_be_forwarded {
        let waiting = AssertSqlSafe(format!(
            "SELECT min((SELECT time FROM audit_records r WHERE r.chain = p.chain ORDER BY seq LIMIT 1))
             FROM chain_progress p WHERE month < $1 AND {UNDRAINED} AND {HAS_MORE}"
        ));
        let month = first_kept.to_string();
        let waiting: Option<i64> =
            on_pool!(store, |pool| sqlx::query_scalar(waiting).bind(month).fetch_one(pool).await?);
        first_kept = waiting.map_or(first_kept, Month::of);
    }
    let statement = "SELECT EXISTS (SELECT 1 FROM audit_checkpoints WHERE month < $1 AND chain <> $2)";
    let any: bool = on_pool!(store, |pool| {
        sqlx::query_scalar(statement).bind(first_kept.to_string()).bind(RETENTION).fetch_one(pool).await?
    });
    Ok(any.then_some(Expired(first_kept)))
}

/// The start of the first month that retention has kept, if it has dropped any.
pub async fn kept_from(store: &Store) -> Result<Option<DateTime<Utc>>, Error> {
    let statement = "SELECT max(month) FROM audit_checkpoints WHERE chain = $1";
    let month: Option<String> =
        on_pool!(store, |pool| sqlx::query_scalar(statement).bind(RETENTION).fetch_one(pool).await?);
    Ok(month.and_then(|month| DateTime::from_timestamp_micros(Month::named(&month)?.start)))
}

/// The time that retention goes by. A gateway whose clock is set ahead must not drop the log, so this is Postgres's time.
/// SQLite's clock is the gateway's own, and there it is the time of the last checkpoint that is over a day old.
pub async fn trusted_time(store: &Store) -> Result<Option<DateTime<Utc>>, Error> {
    let Store::Sqlite(pool) = store else { return Ok(DateTime::from_timestamp_micros(store.now().await?)) };
    let statement = "SELECT max(time) FROM audit_checkpoints WHERE unixepoch(time) < unixepoch() - 86400";
    let time: Option<String> = sqlx::query_scalar(statement).fetch_one(pool).await?;
    Ok(time.and_then(|time| time.parse().ok()))
}

impl Expired {
    /// As in `2026-01`.
    pub fn first_kept(&self) -> String {
        self.0.to_string()
    }

    /// When the last of them ended.
    pub fn end(&self) -> DateTime<Utc> {
        DateTime::from_timestamp_micros(self.0.start).unwrap_or_default()
    }

    /// Returns the signed notice that tells these months from ones that somebody removed.
    pub async fn remove(self, store: &Store, signer: &Signer) -> Result<Checkpoint, Error> {
        let notice = Checkpoint::sign(signer, RETENTION, self.0, 0, &START);
        let month = &notice.month;
        match store {
            Store::Postgres(pool) => {
                let mut all = pool.begin().await?;
                sqlx::query("SELECT audit_drop_before($1)").bind(month).execute(&mut *all).await?;
                // The notice excuses missing months, so it is stored only once the drop is known to be permitted.
                notice.save(store).await?;
                all.commit().await?;
            }
            Store::Sqlite(pool) => {
                notice.save(store).await?;
                // In parts, because SQLite has one writer at a time and calls are waiting. From the chains' ends, so that
                // what is left at any moment can be verified.
                let some = "DELETE FROM audit_records WHERE rowid IN (
                                SELECT rowid FROM audit_records WHERE time < $1 AND chain IN (
                                    SELECT chain FROM audit_checkpoints WHERE month < $2)
                                ORDER BY chain DESC, seq DESC LIMIT 2000)";
                while sqlx::query(some).bind(self.0.start).bind(month).execute(pool).await?.rows_affected() > 0 {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                let checkpoints = sqlx::query("DELETE FROM audit_checkpoints WHERE month < $1 AND chain <> $2");
                checkpoints.bind(month).bind(RETENTION).execute(pool).await?;
            }
        }
        on_pool!(store, |pool| {
            sqlx::query("DELETE FROM chain_progress WHERE month < $1").bind(month).execute(pool).await?;
        });
        Ok(notice)
    }
}

/// Lets `role` run a gateway. It can only add to the log, and drop months that are older than `keep`.
pub async fn grant(store: &Store, role: &str, keep: Option<Duration>) -> Result<(), Error> {
    let Store::Postgres(pool) = store else {
        return Err(Error::Invalid("SQLite has no roles; this needs Postgres".into()));
    };
    let call = sqlx::query("SELECT sandgate_grant($1, make_interval(secs => $2))");
    call.bind(role).bind(keep.map(|keep| keep.as_secs_f64())).execute(pool).await?;
    Ok(())
}
