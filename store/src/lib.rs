//! Opens Postgres or SQLite and brings its schema up to date.

mod migrations;
mod postgres;
#[cfg(feature = "testing")]
pub mod testing;

use std::path::Path;
use std::time::Duration;

use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, SqlitePool};

pub use self::postgres::Postgres;

/// How long a statement waits for a connection, or in SQLite for a lock.
const WAIT_TIMEOUT: Duration = Duration::from_secs(5);
/// For a statement to Postgres, unless [`Store::within`] gives another. It is also how soon a silent connection is left.
pub const DEADLINE: Duration = Duration::from_secs(3);
/// For work whose size depends on the data, such as a report.
pub const LONG_DEADLINE: Duration = Duration::from_secs(600);
const CONNECTIONS: usize = 10;
const SQLITE_CONNECTIONS: usize = 4;
/// How many rows SQLite reads ahead, each of which may be megabytes long.
const ROWS_AHEAD: usize = 4;

#[derive(Clone)]
pub enum Store {
    Postgres(Postgres),
    Sqlite(SqlitePool),
}

/// Evaluates the same expression against whichever pool the store has. Both dialects take `$1` placeholders.
#[macro_export]
macro_rules! on_pool {
    ($store:expr, |$pool:ident| $body:expr) => {
        match $store {
            $crate::Store::Postgres($pool) => $body,
            $crate::Store::Sqlite($pool) => $body,
        }
    };
}

/// Reads a struct's fields from the columns of the same names, in either store. Fields after a `;` are structs that
/// are read from the same row.
#[macro_export]
macro_rules! from_row {
    ($name:ident { $($column:ident),* $(; $nested:ident)? }) => {
        $crate::from_row!(sqlx::postgres::PgRow, $name { $($column),* $(; $nested)? });
        $crate::from_row!(sqlx::sqlite::SqliteRow, $name { $($column),* $(; $nested)? });
    };
    ($row:ty, $name:ident { $($column:ident),* $(; $nested:ident)? }) => {
        impl sqlx::FromRow<'_, $row> for $name {
            fn from_row(row: &$row) -> sqlx::Result<Self> {
                Ok(Self {
                    $($column: sqlx::Row::try_get(row, stringify!($column))?,)*
                    $($nested: sqlx::FromRow::from_row(row)?,)?
                })
            }
        }
    };
}

/// No variant shows the URL, which may hold a password.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("the database URL must start with postgres://, postgresql:// or sqlite:")]
    Scheme,
    #[error("cannot open the database: {0}")]
    Connect(sqlx::Error),
    #[error("cannot bring the database's schema up to date: {0}")]
    Migrate(sqlx::migrate::MigrateError),
    #[error(
        "the database's schema is from a later release, and this one cannot run on it. Use that release, or a backup"
    )]
    TooNew,
    #[error(
        "a pooler shares the database's sessions between clients, and the gateway needs its own. In PgBouncer, set \
         pool_mode = session for this database or user"
    )]
    Pooler,
    #[error("the database's role may have {0} connections, and a gateway needs {1}. Raise its CONNECTION LIMIT")]
    ConnectionLimit(usize, usize),
}

// Not as sources, since the messages hold the causes already.
impl From<sqlx::Error> for OpenError {
    fn from(error: sqlx::Error) -> Self {
        Self::Connect(error)
    }
}

impl OpenError {
    /// Whether the server may just not be up yet.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Connect(sqlx::Error::Io(error)) => {
                !matches!(error.kind(), std::io::ErrorKind::InvalidData | std::io::ErrorKind::PermissionDenied)
            }
            // It is starting, stopping, full, or behind a pooler that cannot reach it.
            Self::Connect(sqlx::Error::Database(error)) => {
                error.code().is_some_and(|code| ["57P", "533", "080"].iter().any(|class| code.starts_with(class)))
            }
            _ => false,
        }
    }
}

impl Store {
    /// A relative SQLite path starts at `base`.
    pub async fn open(url: &str, base: &Path) -> Result<Self, OpenError> {
        match url.split_once(':') {
            Some(("postgres" | "postgresql", _)) => {
                let postgres = Postgres::new(url, CONNECTIONS)?;
                postgres.start().await.map(|()| Self::Postgres(postgres))
            }
            Some(("sqlite", path)) => Self::sqlite(&base.join(path.strip_prefix("//").unwrap_or(path))).await,
            _ => Err(OpenError::Scheme),
        }
    }

    /// Whether it names a Postgres. Nothing is opened.
    pub fn check_url(url: &str) -> Result<bool, OpenError> {
        match url.split_once(':') {
            Some(("postgres" | "postgresql", _)) => Self::replica(url).map(|_| true),
            Some(("sqlite", _)) => Ok(false),
            _ => Err(OpenError::Scheme),
        }
    }

    /// A Postgres that only answers searches. It is not connected to until the first.
    pub fn replica(url: &str) -> Result<Self, OpenError> {
        match url.split_once(':') {
            Some(("postgres" | "postgresql", _)) => Ok(Self::Postgres(Postgres::new(url, 0)?)),
            _ => Err(OpenError::Scheme),
        }
    }

    /// Refuses a role with too few connections for a gateway.
    pub async fn fit_for_serving(&self) -> Result<(), OpenError> {
        if let Self::Postgres(postgres) = self { postgres.fit_to_role().await } else { Ok(()) }
    }

    /// The same database on one connection that nothing else uses.
    pub fn for_writer(&self) -> Self {
        match self {
            Self::Postgres(postgres) => Self::Postgres(postgres.apart(1, false)),
            Self::Sqlite(pool) => Self::Sqlite(sqlite_pool(1, WAIT_TIMEOUT, (*pool.connect_options()).clone())),
        }
    }

    /// The same database for searches, which queue for their own few connections.
    pub fn for_readers(&self, connections: usize) -> Self {
        match self {
            Self::Postgres(postgres) => Self::Postgres(postgres.apart(connections, true).within(LONG_DEADLINE)),
            Self::Sqlite(pool) => {
                Self::Sqlite(sqlite_pool(connections, LONG_DEADLINE, (*pool.connect_options()).clone()))
            }
        }
    }

    /// The same connections, with another deadline for each statement.
    pub fn within(&self, deadline: Duration) -> Self {
        if let Self::Postgres(postgres) = self { Self::Postgres(postgres.within(deadline)) } else { self.clone() }
    }

    /// Takes a Postgres URL that may have changed, as it does when its password is rotated.
    pub fn follow(&self, url: &str) -> Result<(), OpenError> {
        if let Self::Postgres(postgres) = self { Ok(postgres.follow(url)?) } else { Ok(()) }
    }

    /// Whether the last attempt to connect failed.
    pub fn is_refusing(&self) -> bool {
        matches!(self, Self::Postgres(postgres) if postgres.is_refusing())
    }

    pub async fn sqlite(path: &Path) -> Result<Self, OpenError> {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(WAIT_TIMEOUT)
            .row_buffer_size(ROWS_AHEAD)
            .disable_statement_logging();
        // SQLite has no advisory lock, so two processes that open a new file would both try to migrate it.
        let _alone = lock_beside(path).await.map_err(|error| {
            OpenError::Connect(sqlx::Error::Configuration(format!("{}: {error}", path.display()).into()))
        })?;
        let pool = sqlite_pool(SQLITE_CONNECTIONS, WAIT_TIMEOUT, options);
        drop(pool.acquire().await?);
        if let Some(migrator) = migrations::pending(migrations::sqlite(), migrations::stored!(&pool))? {
            // `run` would make this a future that cannot be sent between threads.
            migrator.run_direct(None, &mut *pool.acquire().await?, false).await.map_err(OpenError::Migrate)?;
        }
        Ok(Self::Sqlite(pool))
    }

    /// An SQL expression for the database's own clock, in microseconds. Replicas' clocks may disagree; this one cannot.
    pub fn clock(&self) -> &'static str {
        match self {
            Self::Postgres(_) => "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint",
            Self::Sqlite(_) => "CAST(unixepoch('subsec') * 1000000 AS INTEGER)",
        }
    }

    /// That clock's time.
    pub async fn now(&self) -> Result<i64, sqlx::Error> {
        let clock = sqlx::AssertSqlSafe(format!("SELECT {}", self.clock()));
        on_pool!(self, |pool| sqlx::query_scalar(clock).fetch_one(pool).await)
    }

    /// An SQL table of the `key` and `value` pairs in a JSON object, which lets one statement change many rows.
    pub fn json_pairs(&self, placeholder: &str) -> String {
        match self {
            Self::Postgres(_) => format!("json_each_text({placeholder}::json)"),
            Self::Sqlite(_) => format!("json_each({placeholder})"),
        }
    }

    /// An SQL expression for a text, for statements that travel together and so can have no parameters. It is in hex, so
    /// nothing in the text can end it.
    pub fn literal(&self, text: &str) -> String {
        match self {
            Self::Postgres(_) => format!("convert_from(decode('{}', 'hex'), 'UTF8')", hex::encode(text)),
            Self::Sqlite(_) => format!("CAST(x'{}' AS TEXT)", hex::encode(text)),
        }
    }

    /// Tells the other replicas, if there can be any. Delivery is not certain.
    pub async fn broadcast(&self, channel: &str, message: &str) {
        if let Self::Postgres(pool) = self {
            let _ = sqlx::query("SELECT pg_notify($1, $2)").bind(channel).bind(message).execute(pool).await;
        }
    }

    /// Hands on each message of a channel, reconnecting as needed, until it is dropped.
    pub async fn listen(&self, channel: &str, heard: impl Fn(&str)) {
        let Self::Postgres(postgres) = self else { return std::future::pending().await };
        postgres.listen(channel, heard).await;
    }

    pub async fn is_up(&self) -> bool {
        let ping = async { on_pool!(self, |pool| sqlx::query("SELECT 1").execute(pool).await.is_ok()) };
        tokio::time::timeout(Duration::from_secs(1), ping).await.unwrap_or(false)
    }
}

fn sqlite_pool(connections: usize, patience: Duration, options: SqliteConnectOptions) -> SqlitePool {
    SqlitePoolOptions::new().max_connections(connections as u32).acquire_timeout(patience).connect_lazy_with(options)
}

async fn lock_beside(database: &Path) -> std::io::Result<std::fs::File> {
    let file = std::fs::File::create(database.with_added_extension("lock"))?;
    tokio::task::spawn_blocking(move || file.lock().map(|()| file)).await?
}
