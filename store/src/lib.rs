//! Opens Postgres or SQLite and brings its schema up to date.

mod migrations;
#[cfg(feature = "testing")]
pub mod testing;

use std::path::Path;
use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, PgPool, SqlitePool};

/// How long a statement waits for a connection or a lock.
const WAIT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub enum Store {
    Postgres(PgPool),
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
}

impl Store {
    /// A relative SQLite path starts at `base`.
    pub async fn open(url: &str, base: &Path) -> Result<Self, OpenError> {
        match url.split_once(':') {
            Some(("postgres" | "postgresql", _)) => Self::postgres(url).await,
            Some(("sqlite", path)) => Self::sqlite(&base.join(path.strip_prefix("//").unwrap_or(path))).await,
            _ => Err(OpenError::Scheme),
        }
    }

    async fn postgres(url: &str) -> Result<Self, OpenError> {
        let options = url.parse::<PgConnectOptions>().map_err(OpenError::Connect)?.disable_statement_logging();
        // A pool would hide the cause of a failure behind its own time-out.
        let timed_out = |_| OpenError::Connect(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into()));
        let mut first = tokio::time::timeout(WAIT_TIMEOUT, options.connect())
            .await
            .map_err(timed_out)?
            .map_err(OpenError::Connect)?;
        // Even a migration with nothing to do needs rights that an append-only role lacks.
        let migrations = migrations::postgres();
        let applied = sqlx::query_scalar("SELECT checksum FROM _sqlx_migrations WHERE success ORDER BY version");
        let applied: Vec<Vec<u8>> = applied.fetch_all(&mut first).await.unwrap_or_default();
        if !migrations.iter().map(|migration| &*migration.checksum).eq(&applied) {
            // sqlx holds an advisory lock while it migrates, so replicas may start together.
            migrations.run(&mut first).await.map_err(OpenError::Migrate)?;
        }
        first.close().await.map_err(OpenError::Connect)?;

        let pool = PgPoolOptions::new()
            .max_connections(10)
            .acquire_timeout(WAIT_TIMEOUT)
            // A ping before every statement would double the cost of a commit.
            .test_before_acquire(false)
            .before_acquire(|connection, state| {
                Box::pin(
                    async move { Ok(state.idle_for < Duration::from_millis(100) || connection.ping().await.is_ok()) },
                )
            })
            .after_connect(|connection, _| {
                // "Recorded first" needs a commit that has reached the disk. Stronger settings are left alone.
                const DURABLE: &str = "SELECT set_config('synchronous_commit', 'on', false) \
                                       WHERE current_setting('synchronous_commit') = 'off'";
                Box::pin(async move { sqlx::query(DURABLE).execute(connection).await.map(drop) })
            })
            .connect_lazy_with(options);
        Ok(Self::Postgres(pool))
    }

    async fn sqlite(path: &Path) -> Result<Self, OpenError> {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(WAIT_TIMEOUT)
            .disable_statement_logging();
        // SQLite has no advisory lock, so two processes that open a new file would both try to migrate it.
        let _alone = lock_beside(path).await.map_err(|error| {
            OpenError::Connect(sqlx::Error::Configuration(format!("{}: {error}", path.display()).into()))
        })?;
        let pool =
            SqlitePoolOptions::new().max_connections(4).acquire_timeout(WAIT_TIMEOUT).connect_with(options).await;
        let pool = pool.map_err(OpenError::Connect)?;
        migrations::sqlite().run(&pool).await.map_err(OpenError::Migrate)?;
        Ok(Self::Sqlite(pool))
    }

    /// An SQL expression for the database's own clock, in microseconds. Replicas' clocks may disagree; this one cannot.
    pub fn clock(&self) -> &'static str {
        match self {
            Self::Postgres(_) => "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint",
            Self::Sqlite(_) => "CAST(unixepoch('subsec') * 1000000 AS INTEGER)",
        }
    }

    /// An SQL table of the `key` and `value` pairs in a JSON object, which lets one statement change many rows.
    pub fn json_pairs(&self, placeholder: &str) -> String {
        match self {
            Self::Postgres(_) => format!("json_each_text({placeholder}::json)"),
            Self::Sqlite(_) => format!("json_each({placeholder})"),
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
        let Self::Postgres(pool) = self else { return std::future::pending().await };
        loop {
            if let Ok(mut listener) = PgListener::connect_with(pool).await
                && listener.listen(channel).await.is_ok()
            {
                while let Ok(message) = listener.recv().await {
                    heard(message.payload());
                }
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    pub async fn is_up(&self) -> bool {
        let ping = async { on_pool!(self, |pool| sqlx::query("SELECT 1").execute(pool).await.is_ok()) };
        tokio::time::timeout(Duration::from_secs(1), ping).await.unwrap_or(false)
    }
}

async fn lock_beside(database: &Path) -> std::io::Result<std::fs::File> {
    let file = std::fs::File::create(database.with_added_extension("lock"))?;
    tokio::task::spawn_blocking(move || file.lock().map(|()| file)).await?
}
