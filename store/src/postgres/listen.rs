//! Hears what other replicas broadcast, on a connection of its own.

use std::time::Duration;

use sqlx::Error;
use sqlx::postgres::{PgListener, PgPoolOptions};
use tokio::time::timeout;

use super::{Postgres, target, timed_out};
use crate::DEADLINE;

/// After this long with no message, the connection is checked.
const QUIET: Duration = Duration::from_millis(1500);

impl Postgres {
    pub(crate) async fn listen(&self, channel: &str, heard: impl Fn(&str)) {
        loop {
            if let Err(error) = self.listen_until_lost(channel, &heard).await {
                tracing::debug!(%error, channel, "cannot listen");
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    async fn listen_until_lost(&self, channel: &str, heard: &impl Fn(&str)) -> Result<(), Error> {
        let (late, options) = (|_| timed_out("listening", DEADLINE), self.target().connect().await?.options);
        let own = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
        let own = own.acquire_timeout(DEADLINE).connect_lazy_with(options);
        let mut listener = PgListener::connect_with(&own).await?;
        listener.eager_reconnect(false);
        timeout(DEADLINE, listener.listen(channel)).await.map_err(late)??;
        loop {
            match timeout(QUIET, listener.try_recv()).await {
                Ok(Ok(Some(message))) => heard(message.payload()),
                Ok(lost) => return lost.map(drop),
                // A former primary hears nothing.
                Err(_) if timeout(DEADLINE, target::is_read_only(&mut listener)).await.map_err(late)?? => return Ok(()),
                Err(_) => {}
            }
        }
    }
}
