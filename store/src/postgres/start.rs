//! What is done once, before a Postgres is used.

use sqlx::{Error, PgConnection, Row};
use tokio::time::timeout;

use super::{Postgres, timed_out};
use crate::{OpenError, WAIT_TIMEOUT, migrations};

/// The writer's, two that listen, one for searches and one for all else.
const FEWEST_CONNECTIONS: usize = 5;

impl Postgres {
    /// Brings the schema up to date, unless a pooler would keep the gateway from working.
    pub(crate) async fn start(&self) -> Result<(), OpenError> {
        let mut lease = self.acquire().await?;
        let Some(live) = &mut lease.live else { return Ok(()) };
        let first = &mut live.connection;
        let looking = async {
            // With no room for a second connection, the question stays open.
            let is_shared = match self.open().await {
                Ok(mut second) => share_a_session(first, &mut second.connection).await?,
                Err(_) => false,
            };
            Ok::<_, Error>((is_shared, if is_shared { None } else { migrations::stored!(&mut *first) }))
        };
        let patience = 2 * WAIT_TIMEOUT;
        match timeout(patience, looking).await.map_err(|_| timed_out("reading the schema", patience))?? {
            (true, _) => Err(OpenError::Pooler),
            // sqlx holds an advisory lock while it migrates, so replicas may start together.
            (_, stored) => match migrations::pending(migrations::postgres(), stored)? {
                Some(migrator) => migrator.run(first).await.map_err(OpenError::Migrate),
                None => Ok(()),
            },
        }
    }

    /// Leaves room for the gateway's other connections, where its role has a limit.
    pub(crate) async fn fit_to_role(&self) -> Result<(), OpenError> {
        let limit =
            sqlx::query_scalar("SELECT rolconnlimit FROM pg_roles WHERE rolname = session_user AND NOT rolsuper");
        let Some(limit) = limit.fetch_optional(self).await?.and_then(|limit: i32| usize::try_from(limit).ok()) else {
            return Ok(());
        };
        let spare =
            limit.checked_sub(FEWEST_CONNECTIONS).ok_or(OpenError::ConnectionLimit(limit, FEWEST_CONNECTIONS))?;
        self.pool.places.forget_permits(self.pool.places.available_permits().saturating_sub(spare + 1));
        Ok(())
    }
}

/// Behind a pooler that shares sessions, the second's transaction takes the first's session, or the first gets another.
async fn share_a_session(first: &mut PgConnection, second: &mut PgConnection) -> Result<bool, Error> {
    async fn session(connection: &mut PgConnection, statement: &'static str) -> Result<i32, Error> {
        sqlx::raw_sql(statement).fetch_one(connection).await?.try_get(0)
    }
    let before = session(first, "SELECT pg_backend_pid()").await?;
    if session(second, "BEGIN; SELECT pg_backend_pid()").await? == before {
        return Ok(true);
    }
    Ok(session(first, "SELECT pg_backend_pid()").await? != before)
}
