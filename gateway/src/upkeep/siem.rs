//! Sends every record on to a SIEM, at least once.

use std::sync::Arc;

use anyhow::Context;
use sandgate_audit::Feed;
use sandgate_audit::export::Format;
use sandgate_store::Store;
use uuid::Uuid;

use crate::config::{Config, ForwardFormat};
use crate::jobs::{Jobs, SECOND};
use crate::upstream::Webhook;

struct Forwarder {
    feed: Feed,
    format: Format,
    siem: Webhook,
}

pub async fn start(jobs: &mut Jobs, config: &Config, store: &Store) -> anyhow::Result<()> {
    let Some(settings) = &config.audit.forward else { return Ok(()) };
    let Some(siem) = Webhook::open(config, Some(settings.webhook())).await.context("[audit.forward]")? else {
        return Ok(());
    };
    let format = match settings.format {
        ForwardFormat::Jsonl => Format::Jsonl,
        ForwardFormat::Ocsf => Format::Ocsf,
        ForwardFormat::Otlp => Format::Otlp,
    };
    let feed = Feed { store: store.clone(), lease: 2 * Webhook::TIMEOUT };
    jobs.refresh("the SIEM's copy of the audit log", SECOND, &Arc::new(Forwarder { feed, format, siem }), forward);
    Ok(())
}

/// Returns once nothing is waiting. What fails stays in the store for the next time.
async fn forward(forwarder: Arc<Forwarder>) -> anyhow::Result<()> {
    let Forwarder { feed, format, siem } = &*forwarder;
    while let Some(batch) = feed.take().await? {
        let sent = match batch.calls.is_empty() {
            true => Ok(()),
            false => siem.post(&Uuid::now_v7().to_string(), format.content_type(), format.encode(&batch.calls)).await,
        };
        feed.settle(batch, sent.is_ok()).await?;
        sent?;
    }
    Ok(())
}
