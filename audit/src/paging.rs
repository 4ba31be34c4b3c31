//! Every reader of the log takes it a page at a time, and a page is bounded by bytes as well as by rows.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::stream::BoxStream;
use futures_util::{FutureExt, TryStreamExt};
use sandgate_store::Store;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Error, FromRow};

pub const PAGE_BYTES: usize = 4 << 20;

static ROWS_READ: AtomicU64 = AtomicU64::new(0);

pub struct Page<T> {
    pub items: Vec<T>,
    /// It ended at its limit of rows or of bytes, so more may follow.
    pub is_full: bool,
}

pub struct Bounds<T> {
    /// The statement's own `LIMIT`.
    pub rows: usize,
    /// A page ends with the row that takes it past this.
    pub bytes: usize,
    pub size: fn(&T) -> usize,
}

impl<T> Bounds<T> {
    /// For rows that are all small, or few.
    pub const NONE: Self = Self { rows: usize::MAX, bytes: usize::MAX, size: |_| 0 };
}

/// How many of the log's rows this process has read, which shows a long command's progress.
pub fn rows_read() -> u64 {
    ROWS_READ.load(Relaxed)
}

/// The statement is not kept, so it is planned for these very values: a rare term needs another plan than a common one.
pub async fn fetch<T>(store: &Store, sql: String, texts: Vec<String>, bounds: Bounds<T>) -> Result<Page<T>, Error>
where
    T: for<'r> FromRow<'r, PgRow> + for<'r> FromRow<'r, SqliteRow> + Send + Unpin + 'static,
{
    macro_rules! query {
        () => {
            texts.into_iter().fold(sqlx::query_as(AssertSqlSafe(sql)).persistent(false), |query, text| query.bind(text))
        };
    }
    let (items, is_cut) = match store {
        Store::Sqlite(pool) => read(query!().fetch(pool), bounds.bytes, bounds.size).await?,
        Store::Postgres(pool) => {
            let (mut lease, bytes, size) = (pool.acquire().await?, bounds.bytes, bounds.size);
            let (items, is_cut) = lease.run(|it, _| read(query!().fetch(it), bytes, size).boxed()).await?;
            if is_cut {
                lease.close();
            }
            (items, is_cut)
        }
    };
    ROWS_READ.fetch_add(items.len() as u64, Relaxed);
    Ok(Page { is_full: is_cut || items.len() >= bounds.rows, items })
}

/// Also says whether rows were left unread.
async fn read<T>(
    mut rows: BoxStream<'_, Result<T, Error>>,
    limit: usize,
    size: fn(&T) -> usize,
) -> Result<(Vec<T>, bool), Error> {
    let (mut items, mut bytes) = (Vec::new(), 0);
    while let Some(row) = rows.try_next().await? {
        if bytes > limit {
            return Ok((items, true));
        }
        bytes += size(&row);
        items.push(row);
    }
    Ok((items, false))
}
