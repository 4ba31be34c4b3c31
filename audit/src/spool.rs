//! Where records wait while Postgres is away: an embedded database of whole groups, already chained, oldest first.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteLockingMode, SqlitePoolOptions, SqliteSynchronous};
use tokio::sync::Notify;

use crate::Error;
use crate::chain::Row;

pub struct Spool {
    pool: SqlitePool,
    limit: u64,
    bytes: AtomicU64,
    filled: Notify,
}

impl Spool {
    /// It may hold what an earlier process left. Only one process can have it open.
    pub async fn open(path: &Path, limit: u64) -> Result<Self, Error> {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .locking_mode(SqliteLockingMode::Exclusive);
        let options = options.journal_mode(SqliteJournalMode::Wal).synchronous(SqliteSynchronous::Full);
        let pool = SqlitePoolOptions::new()
            .max_connections(1)
            .idle_timeout(None)
            .max_lifetime(None)
            .connect_with(options)
            .await?;
        sqlx::query("CREATE TABLE IF NOT EXISTS spool_v1 (n INTEGER PRIMARY KEY AUTOINCREMENT, rows BLOB NOT NULL)")
            .execute(&pool)
            .await?;
        let bytes: i64 =
            sqlx::query_scalar("SELECT coalesce(sum(length(rows)), 0) FROM spool_v1").fetch_one(&pool).await?;
        Ok(Self { pool, limit, bytes: AtomicU64::new(bytes.unsigned_abs()), filled: Notify::new() })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.load(SeqCst) == 0
    }

    /// False if it is full.
    pub(crate) async fn push(&self, rows: &[Row]) -> Result<bool, Error> {
        if self.bytes.load(SeqCst) >= self.limit {
            return Ok(false);
        }
        let group = serde_json::to_vec(rows)?;
        // Counted first, so that nothing can overtake it on the way to the store.
        self.bytes.fetch_add(group.len() as u64, SeqCst);
        let stored = sqlx::query("INSERT INTO spool_v1 (rows) VALUES ($1)").bind(&group).execute(&self.pool).await;
        stored.inspect_err(|_| _ = self.bytes.fetch_sub(group.len() as u64, SeqCst))?;
        self.filled.notify_one();
        Ok(true)
    }

    /// Waits for the oldest groups, and returns their rows with the place of the last.
    pub(crate) async fn oldest(&self) -> Result<(i64, Vec<Row>), Error> {
        loop {
            // Up to 16 groups, and none that starts past 4 MiB.
            let first = "SELECT n, rows FROM spool_v1 WHERE n IN (
                             SELECT n FROM (SELECT n, sum(size) OVER (ORDER BY n) - size AS start
                                            FROM (SELECT n, length(rows) AS size FROM spool_v1 ORDER BY n LIMIT 16))
                             WHERE start < 4194304) ORDER BY n";
            let groups: Vec<(i64, Vec<u8>)> = sqlx::query_as(first).fetch_all(&self.pool).await?;
            if let Some((last, _)) = groups.last() {
                let rows = groups.iter().map(|(_, group)| serde_json::from_slice::<Vec<Row>>(group)).collect::<Result<
                    Vec<_>,
                    _,
                >>(
                )?;
                return Ok((*last, rows.into_iter().flatten().collect()));
            }
            self.filled.notified().await;
        }
    }

    pub(crate) async fn remove_through(&self, last: i64) -> Result<(), Error> {
        let sizes: Vec<i64> = sqlx::query_scalar("DELETE FROM spool_v1 WHERE n <= $1 RETURNING length(rows)")
            .bind(last)
            .fetch_all(&self.pool)
            .await?;
        self.bytes.fetch_sub(sizes.iter().sum::<i64>().unsigned_abs(), SeqCst);
        Ok(())
    }
}
