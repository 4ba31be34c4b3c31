//! The store and what lives in it. Administration needs no more than this.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use sandgate_adapters::Refusal;
use sandgate_audit::{AuditLog, DecisionRecord, Outcome, Pending, Spool, Unavailable};
use sandgate_policies::Verdict;
use sandgate_registry::Registry;
use sandgate_store::{OpenError, Store};

use super::proof::Proof;
use crate::config::Config;

/// What the records of the gateway's own administration have in place of a provider.
pub const ADMINISTRATION: &str = "sandgate";

pub struct Records {
    pub store: Store,
    /// For searches and reports, which must not hold up calls. It may be a replica, and so a little behind.
    pub reader: Store,
    pub registry: Arc<Registry>,
    pub audit: AuditLog,
    pub proof: Proof,
}

impl Records {
    pub async fn open(config: &Config) -> anyhow::Result<Arc<Self>> {
        Self::open_with(config, config.open_store().await?, None).await
    }

    /// With the spool, if the config has one, and with all that signing the log takes.
    pub async fn open_for_serving(config: &Config) -> anyhow::Result<Arc<Self>> {
        let mut spool = None;
        if config.audit.spools() {
            let opened =
                Spool::open(&config.path(&config.audit.spool_file), u64::from(config.audit.spool_mib) << 20).await;
            spool = Some(opened.context("audit.spool_file, which each replica needs one of its own")?);
        }
        let store = wait_for_store(config).await?;
        store.fit_for_serving().await?;
        let records = Self::open_with(config, store, spool).await?;
        records.proof.check_serving()?;
        Ok(records)
    }

    async fn open_with(config: &Config, store: Store, spool: Option<Spool>) -> anyhow::Result<Arc<Self>> {
        let reader = config.reader_beside(&store).await?;
        let proof = Proof::open(config, &store).await?;
        let audit = AuditLog::start_with(store.clone(), config.redactor()?, proof.writing_key()?, spool);
        Ok(Arc::new(Self { registry: Registry::load(store.clone()).await?, store, reader, audit, proof }))
    }

    /// Records something that is over once it is decided, such as a sign-in.
    pub fn note(&self, record: DecisionRecord) -> Result<Pending, Unavailable> {
        let (id, is_allowed) = (record.id, record.decision == Verdict::Allow);
        let pending = self.audit.decision(record)?;
        if is_allowed {
            self.audit.outcome(id, Outcome::default());
        }
        Ok(pending)
    }

    /// Signs what this process has committed, and sends that out.
    pub async fn checkpoint(&self) -> anyhow::Result<()> {
        let stored = self.audit.notary().checkpoint(|checkpoint| self.proof.publish(checkpoint)).await;
        self.proof.deliver().await.and(stored.map_err(Into::into))
    }
}

async fn wait_for_store(config: &Config) -> anyhow::Result<Store> {
    let (began, mut is_told) = (Instant::now(), false);
    loop {
        match config.open_store().await {
            Err(error)
                if error.downcast_ref().is_some_and(OpenError::is_transient) && began.elapsed() < config.store.wait =>
            {
                if !std::mem::replace(&mut is_told, true) {
                    tracing::warn!("waiting up to {:?} for the database: {error}", config.store.wait);
                }
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            opened => return opened,
        }
    }
}

/// The cause is for the operator's log. The agent learns only that it can try again.
pub fn store_failed(error: impl std::fmt::Display) -> Refusal {
    tracing::warn!(%error, "a call needed the store");
    Refusal::unavailable("the gateway's store is unavailable")
}
