//! Reads, decides and writes under locks that every replica respects, in two round trips.

use std::collections::BTreeSet;

use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Error, FromRow, raw_sql};

use crate::Store;

impl Store {
    /// Runs `read`, and then commits the statement that `decide` makes of its rows. SQLite has one lock for all.
    ///
    /// Statements that travel together can have no parameters, so text goes into them by [`Self::literal`].
    pub async fn in_turn<T, Refused>(
        &self,
        locks: &BTreeSet<i64>,
        read: &str,
        decide: impl FnOnce(Vec<T>) -> Result<String, Refused>,
    ) -> Result<Result<(), Refused>, Error>
    where
        T: for<'r> FromRow<'r, PgRow> + for<'r> FromRow<'r, SqliteRow>,
    {
        match self {
            Self::Postgres(pool) => {
                let locking: String =
                    locks.iter().map(|lock| format!("PERFORM pg_advisory_xact_lock({lock});")).collect();
                let (turn, rows) = pool.begin_with(&format!("DO $$ BEGIN {locking} END $$; {read}")).await?;
                match decide(rows.iter().map(T::from_row).collect::<Result<_, _>>()?) {
                    Ok(write) => turn.commit_with(&write).await.map(Ok),
                    Err(refused) => turn.rollback().await.map(|()| Err(refused)),
                }
            }
            Self::Sqlite(pool) => {
                let mut turn = pool.begin_with("BEGIN IMMEDIATE").await?;
                let rows = raw_sql(AssertSqlSafe(read)).fetch_all(&mut *turn).await?;
                match decide(rows.iter().map(T::from_row).collect::<Result<_, _>>()?) {
                    Ok(write) => {
                        raw_sql(AssertSqlSafe(write)).execute(&mut *turn).await?;
                        turn.commit().await.map(Ok)
                    }
                    Err(refused) => turn.rollback().await.map(|()| Err(refused)),
                }
            }
        }
    }

    /// An SQL expression for a text. It is in hex, so nothing in the text can end it.
    pub fn literal(&self, text: &str) -> String {
        match self {
            Self::Postgres(_) => format!("convert_from(decode('{}', 'hex'), 'UTF8')", hex::encode(text)),
            Self::Sqlite(_) => format!("CAST(x'{}' AS TEXT)", hex::encode(text)),
        }
    }
}
