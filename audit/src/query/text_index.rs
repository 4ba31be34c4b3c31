//! An optional trigram index on Postgres, by which a search for rare text need not read the whole period.

use std::time::Duration;

use chrono::DateTime;
use sandgate_store::{Postgres, Store};
use sqlx::{AssertSqlSafe, raw_sql};
use uuid::Uuid;

use super::CLOCK_STEP;
use super::filter::{Filter, Sql};
use crate::Error;
use crate::paging::Bounds;

/// So many calls are read one by one before the index is asked, since it is slow for text that most records have.
pub(super) const NEARBY: usize = 2_000;
/// Text that is common among those is read on for, up to this many calls.
pub(super) const FARTHEST: usize = 50_000;
/// Text in more records than this is not rare.
const MOST_FOUND: usize = 20_000;
const LONGEST_BUILD: Duration = Duration::from_secs(7 * 86_400);
const LOCK_NOT_AVAILABLE: &str = "55P03";
const LOCK_TRIES: u32 = 60;

/// The fields that a search looks in, as the body spells them. Postgres cannot parse JSON that holds a NUL.
const FUNCTION: &str = r#"
    CREATE OR REPLACE FUNCTION audit_text(body TEXT) RETURNS TEXT LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE COST 5000 AS $$
    DECLARE
        parsed JSONB;
    BEGIN
        IF strpos(body, chr(92) || 'u0000') = 0 THEN
            parsed := body;
            body := concat(parsed -> 'summary', parsed -> 'reason', parsed -> 'question' -> 'operations',
                parsed -> 'activity', parsed -> 'output', parsed -> 'files');
        END IF;
        RETURN lower(body COLLATE "C");
    END $$"#;
/// Most outcomes have no text.
const HAS_TEXT: &str = r#"(kind = 'decision' OR strpos(body, '"output":') > 0 OR strpos(body, '"files":') > 0)"#;

pub async fn has_text_index(store: &Store) -> Result<bool, Error> {
    let Store::Postgres(pool) = store else { return Ok(false) };
    let is_whole =
        "SELECT EXISTS (SELECT FROM pg_index WHERE indexrelid = to_regclass('audit_by_text') AND indisvalid)";
    Ok(sqlx::query_scalar(is_whole).fetch_one(pool).await?)
}

/// Indexes one month after another while calls go on. If it is cut off, running it again carries on.
pub async fn build_text_index(store: &Store) -> Result<(), Error> {
    let pool = &postgres(store)?;
    raw_sql("CREATE EXTENSION IF NOT EXISTS pg_trgm").execute(pool).await?;
    let schema = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'pg_trgm'";
    let schema: String = sqlx::query_scalar(schema).fetch_one(pool).await?;
    // The commit that fills the list of pending entries has to merge it, so the list is kept short.
    let definition = format!(
        "USING gin (audit_text(body) {schema}.gin_trgm_ops) WITH (gin_pending_list_limit = 256) WHERE {HAS_TEXT}"
    );
    briefly(pool, &format!("{FUNCTION}; CREATE INDEX IF NOT EXISTS audit_by_text ON ONLY audit_records {definition}"))
        .await?;

    let months = "SELECT inhrelid::regclass::text, quote_ident(relname || '_by_text')
                  FROM pg_inherits JOIN pg_class ON oid = inhrelid
                  WHERE inhparent = 'audit_records'::regclass AND inhrelid NOT IN (
                      SELECT indrelid FROM pg_inherits JOIN pg_index ON indexrelid = inhrelid
                      WHERE inhparent = 'audit_by_text'::regclass)";
    for (month, index) in sqlx::query_as::<_, (String, String)>(months).fetch_all(pool).await? {
        raw_sql(AssertSqlSafe(format!("DROP INDEX CONCURRENTLY IF EXISTS {index}"))).execute(pool).await?;
        raw_sql(AssertSqlSafe(format!("CREATE INDEX CONCURRENTLY {index} ON {month} {definition}")))
            .execute(pool)
            .await?;
        briefly(pool, &format!("ALTER INDEX audit_by_text ATTACH PARTITION {index}")).await?;
    }
    Ok(())
}

pub async fn drop_text_index(store: &Store) -> Result<(), Error> {
    briefly(&postgres(store)?, "DROP FUNCTION IF EXISTS audit_text CASCADE").await
}

fn postgres(store: &Store) -> Result<Postgres, Error> {
    match store.within(LONGEST_BUILD) {
        Store::Postgres(pool) => Ok(pool),
        Store::Sqlite(_) => Err(Error::Invalid("SQLite has no index for text; this needs Postgres".into())),
    }
}

/// A statement that waits for a long search holds up every commit behind it, so this one gives way and tries again.
async fn briefly(pool: &Postgres, statements: &str) -> Result<(), Error> {
    for _ in 0..LOCK_TRIES {
        match raw_sql(AssertSqlSafe(format!("SET LOCAL lock_timeout = '200ms'; {statements}"))).execute(pool).await {
            Err(sqlx::Error::Database(error)) if error.code().is_some_and(|code| code == LOCK_NOT_AVAILABLE) => {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            done => return Ok(done.map(drop)?),
        }
    }
    Err(Error::Invalid("a long search or export is using the log; run this again when it has ended".into()))
}

/// The filter for only so many calls that come first, if the index can find the rest.
pub(super) async fn nearby(store: &Store, filter: &Filter, calls: usize) -> Result<Option<Filter>, Error> {
    let has_trigram = |text: &String| text.as_bytes().windows(3).any(|it| it.iter().all(u8::is_ascii_alphanumeric));
    let is_narrow = filter.id.is_some() || filter.sandbox.is_some();
    if is_narrow || !filter.text.as_ref().is_some_and(has_trigram) || !has_text_index(store).await? {
        return Ok(None);
    }
    let (period, way) = (filter.period().join(" AND "), if filter.oldest_first { "ASC" } else { "DESC" });
    let edge = format!("SELECT time FROM audit_records WHERE {period} ORDER BY time {way} OFFSET {calls} LIMIT 1");
    let edge = Sql::new(store).fetch::<(i64,)>(edge, Bounds::NONE).await?.items.pop();
    Ok(edge.and_then(|(time,)| DateTime::from_timestamp_micros(time)).map(|edge| match filter.oldest_first {
        true => Filter { until: Some(edge), ..filter.clone() },
        false => Filter { since: Some(edge), ..filter.clone() },
    }))
}

/// The ids of all calls that may have the filter's text. `None` if they are too many.
pub(super) async fn mentions(store: &Store, filter: &Filter) -> Result<Option<Vec<Uuid>>, Error> {
    let text = filter.stored_text().unwrap_or_default().replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_");
    let mut sql = Sql::new(store);
    let (pattern, period) = (sql.text(format!("%{text}%")), filter.period().join(" AND "));
    let earliest = filter.since.map_or(0, |since| since.timestamp_micros() - CLOCK_STEP);
    // Under a plain LIMIT, Postgres may bet on finding enough early, and read the whole table.
    let statement = format!(
        "WITH found AS MATERIALIZED (
             SELECT id FROM audit_records WHERE audit_text(body) LIKE {pattern} AND {HAS_TEXT}
                 AND time >= {earliest} AND (kind = 'outcome' OR {period}))
         SELECT id FROM found LIMIT {MOST_FOUND}"
    );
    let found = sql.fetch::<(String,)>(statement, Bounds { rows: MOST_FOUND, ..Bounds::NONE }).await?;
    Ok((!found.is_full).then(|| found.items.iter().filter_map(|(id,)| id.parse().ok()).collect()))
}
