//! Sends every record on to a SIEM, at least once.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use sandgate_audit::export::Format;
use sandgate_audit::{Call, DecisionRecord, Feed};
use sandgate_store::Store;
use uuid::Uuid;

use crate::config::{Config, ForwardFormat};
use crate::jobs::{Jobs, SECOND};
use crate::telemetry::METRICS;
use crate::upstream::{Answered, Webhook};

const REJECTIONS: [u16; 3] = [400, 413, 422];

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
    let feed = Feed::new(store.clone(), 2 * Webhook::TIMEOUT);
    jobs.refresh("the SIEM's copy of the audit log", SECOND, &Arc::new(Forwarder { feed, format, siem }), forward);
    Ok(())
}

/// Returns once nothing is waiting, or to show that it makes progress. What fails stays in the store for the next time.
async fn forward(forwarder: Arc<Forwarder>) -> anyhow::Result<()> {
    let (feed, began) = (&forwarder.feed, Instant::now());
    feed.set_aside_drained().await?;
    while began.elapsed() < 20 * SECOND
        && let Some(mut batch) = feed.take().await?
    {
        let sent = forwarder.deliver(std::mem::take(&mut batch.calls)).await;
        feed.settle(batch, sent.is_ok()).await?;
        sent?;
    }
    Ok(())
}

impl Forwarder {
    /// What the SIEM rejects is sent again in halves. A single record is then sent without its long parts, and at last as a
    /// stub with none of an agent's text. A SIEM that rejects that too takes nothing, and no record is passed over.
    async fn deliver(&self, calls: Vec<Call>) -> anyhow::Result<()> {
        let mut unsent = vec![calls];
        while let Some(mut calls) = unsent.pop() {
            if calls.is_empty() || self.takes(&calls).await? {
                continue;
            }
            let [call] = calls.as_mut_slice() else {
                let later = calls.split_off(calls.len() / 2);
                unsent.extend([later, calls]);
                continue;
            };
            let id = call.record.id;
            call.lighten();
            if !self.takes(std::slice::from_ref(call)).await? {
                let DecisionRecord { time, agent, provider, action, decision, .. } = &call.record;
                let stub =
                    DecisionRecord::new(agent, provider, action, format!("see `sandgate audit query --id {id}`"));
                (call.record, call.outcome) = (DecisionRecord { id, time: *time, decision: *decision, ..stub }, None);
                ensure!(self.takes(&calls).await?, "it rejects every form of record {id}");
            }
            tracing::warn!(%id, "the SIEM rejected a record, and got it in short");
            METRICS.shortened();
        }
        Ok(())
    }

    /// False if it rejects what it was sent, and an error if it fails in any other way.
    async fn takes(&self, calls: &[Call]) -> anyhow::Result<bool> {
        match self.siem.post(&Uuid::now_v7().to_string(), self.format.content_type(), self.format.encode(calls)).await {
            Err(error) if matches!(error.downcast_ref(), Some(Answered(status)) if REJECTIONS.contains(&status.as_u16())) => {
                Ok(false)
            }
            posted => posted.map(|()| true),
        }
    }
}
