//! `[store]`: how the database is used, beside where it is.

use std::num::NonZeroU8;
use std::time::Duration;

use anyhow::{Context, ensure};
use sandgate_store::Store;
use serde::Deserialize;

use super::{Config, Text};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoreSettings {
    /// Answers searches and reports in the database's place.
    pub replica: Option<Text>,
    /// How many of those run at once.
    pub readers: NonZeroU8,
    /// How long `serve` waits for a database that is not up yet.
    #[serde(with = "humantime_serde")]
    pub wait: Duration,
    /// How long an ended sandbox is remembered outside the audit log.
    #[serde(with = "humantime_serde")]
    pub keep_ended: Duration,
}

impl Default for StoreSettings {
    fn default() -> Self {
        Self {
            replica: None,
            readers: NonZeroU8::MIN.saturating_add(1),
            wait: Duration::from_secs(120),
            keep_ended: Duration::from_secs(90 * 86_400),
        }
    }
}

impl StoreSettings {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        ensure!(self.keep_ended.as_secs() >= 86_400, "store.keep_ended must be at least 1d; `m` is minutes");
        Ok(())
    }
}

impl Config {
    pub async fn open_store(&self) -> anyhow::Result<Store> {
        Ok(Store::open(&self.database.read(&self.dir).await.context("database")?, &self.dir).await?)
    }

    /// For a command that only searches the log.
    pub async fn open_reader(&self) -> anyhow::Result<Store> {
        self.reader_beside(&self.open_store().await?).await
    }

    pub async fn reader_beside(&self, store: &Store) -> anyhow::Result<Store> {
        let readers = self.store.readers.get().into();
        let Some(url) = &self.store.replica else { return Ok(store.for_readers(readers)) };
        ensure!(matches!(store, Store::Postgres(_)), "store.replica needs a Postgres as the database");
        let replica = async { anyhow::Ok(Store::replica(&url.read(&self.dir).await?)?) };
        Ok(replica.await.context("store.replica")?.for_readers(readers))
    }
}
