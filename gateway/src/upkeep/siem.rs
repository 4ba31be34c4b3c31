//! Sends every record on to a SIEM, at least once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use http::StatusCode;
use parking_lot::Mutex;
use sandgate_audit::export::Format;
use sandgate_audit::{Call, DecisionRecord, Feed};
use sandgate_store::Store;
use serde_json::Value;

use crate::config::{Config, ForwardFormat};
use crate::jobs::{Jobs, SECOND};
use crate::telemetry::METRICS;
use crate::upstream::{Answered, Webhook};

const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);

struct Forwarder {
    feed: Feed,
    format: Format,
    siem: Webhook,
    failure: Mutex<Option<Failure>>,
}

/// The last delivery's, if it failed.
#[derive(Clone)]
struct Failure {
    cause: String,
    /// It doubles with each failure in a row.
    pause: Duration,
    retry_at: Instant,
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
        ForwardFormat::Splunk => Format::Splunk,
        ForwardFormat::Elastic => Format::Elastic,
        ForwardFormat::Datadog => Format::Datadog,
    };
    let feed = Feed::new(store.clone(), 2 * Webhook::TIMEOUT);
    let forwarder = Arc::new(Forwarder { feed, format, siem, failure: Mutex::default() });
    jobs.refresh("the SIEM's copy of the audit log", SECOND, &forwarder, forward);
    Ok(())
}

/// Returns once nothing is waiting, or to show that it makes progress. What fails stays in the store for the next time.
async fn forward(forwarder: Arc<Forwarder>) -> anyhow::Result<()> {
    let (feed, began) = (&forwarder.feed, Instant::now());
    if let Some(failure) = forwarder.failure.lock().as_ref().filter(|failure| failure.retry_at > began) {
        bail!("{}", failure.cause);
    }
    feed.set_aside_drained().await?;
    while began.elapsed() < 20 * SECOND
        && let Some(mut batch) = feed.take().await?
    {
        let sent = forwarder.deliver(std::mem::take(&mut batch.calls)).await;
        forwarder.note(sent.as_ref().err());
        feed.settle(batch, sent.is_ok()).await?;
        sent?;
    }
    Ok(())
}

impl Forwarder {
    fn note(&self, error: Option<&anyhow::Error>) {
        let mut last = self.failure.lock();
        *last = error.map(|error| {
            let pause = last.as_ref().map_or(SECOND / 2, |last| LONGEST_PAUSE.min(2 * last.pause));
            let asked = error.downcast_ref().and_then(|it: &Answered| it.retry_after).unwrap_or_default();
            let retry_at = Instant::now() + pause.max(asked.min(LONGEST_RETRY_AFTER));
            Failure { cause: format!("{error:#}"), pause, retry_at }
        });
    }

    /// What the SIEM rejects is sent again in halves. A single record is then sent without its long parts, and at last as a
    /// stub with none of an agent's text. A SIEM that rejects that too takes nothing, and no record is passed over.
    async fn deliver(&self, calls: Vec<Call>) -> anyhow::Result<()> {
        let mut unsent = vec![calls];
        while let Some(mut calls) = unsent.pop() {
            if calls.is_empty() || self.objection(&calls).await?.is_none() {
                continue;
            }
            let [call] = calls.as_mut_slice() else {
                let later = calls.split_off(calls.len() / 2);
                unsent.extend([later, calls]);
                continue;
            };
            let id = call.record.id;
            call.lighten();
            if self.objection(std::slice::from_ref(call)).await?.is_some() {
                let DecisionRecord { time, agent, provider, action, decision, .. } = &call.record;
                let stub =
                    DecisionRecord::new(agent, provider, action, format!("see `sandgate audit query --id {id}`"));
                (call.record, call.outcome) = (DecisionRecord { id, time: *time, decision: *decision, ..stub }, None);
                if let Some(objection) = self.objection(&calls).await? {
                    bail!("it rejects every form of record {id}: {objection}");
                }
            }
            tracing::warn!(%id, "the SIEM rejected a record, and got it in short");
            METRICS.shortened();
        }
        Ok(())
    }

    /// Why it rejects what it was sent. It is an error if it fails in any other way.
    async fn objection(&self, calls: &[Call]) -> anyhow::Result<Option<Answered>> {
        let body = self.format.encode(calls);
        let id = format!("{:.32}", hex::encode(digest(&SHA256, &body)));
        let mut posted = self.siem.exchange(&id, self.format.content_type(), body).await;
        if matches!(self.format, Format::Elastic) {
            posted = posted.and_then(|reply| check_bulk(&reply, calls.len()).map(|()| reply));
        }
        match posted {
            Err(error) if error.downcast_ref().is_some_and(Answered::is_about_the_request) => Ok(error.downcast().ok()),
            posted => posted.map(|_| None),
        }
    }
}

/// Elasticsearch answers 200, and gives each document a status of its own. A conflict means that it has it already.
fn check_bulk(reply: &[u8], sent: usize) -> anyhow::Result<()> {
    let reply: Value = serde_json::from_slice(reply).unwrap_or_default();
    let items = reply.get("items").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    ensure!(items.len() == sent, "it did not answer as Elasticsearch's _bulk does");
    let failure = |item: &Value| {
        let code = item.pointer("/create/status").and_then(Value::as_u64).unwrap_or(500);
        let status = u16::try_from(code).ok().and_then(|code| StatusCode::from_u16(code).ok());
        let status = status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let said = || item.pointer("/create/error").map(Value::to_string).unwrap_or_default();
        (!status.is_success() && status != StatusCode::CONFLICT).then(|| Answered::saying(status, said()))
    };
    items.iter().filter_map(failure).min_by_key(Answered::is_about_the_request).map_or(Ok(()), |it| Err(it.into()))
}
