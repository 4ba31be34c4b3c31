//! Keeps the audit log signed, and no longer than the config says.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use sandgate_audit::{DecisionRecord, HEARTBEAT, Outcome, expired, trusted_time};
use sandgate_policies::Verdict;
use sandgate_store::LONG_DEADLINE;

use crate::jobs::{Jobs, SECOND};
use crate::pipeline::Gateway;
use crate::state::Records;

/// After this, only the audit log knows of them.
const APPROVALS_LISTED: Duration = Duration::from_secs(30 * 86_400);
/// How long after a month's end it is archived. A record that comes later still is archived then.
const LAST_RECORDS: Duration = Duration::from_secs(3600);
const LAST_CHECKPOINT: Duration = Duration::from_secs(3);

pub fn start(jobs: &mut Jobs, gateway: &Arc<Gateway>) {
    let records = &gateway.records;
    jobs.refresh("the audit log's retention", 3600 * SECOND, gateway, |gateway| async move {
        archive_ended(&gateway).await?;
        drop_expired(gateway).await
    });
    jobs.refresh("the audit checkpoints", gateway.config.audit.checkpoint_every, records, |records| async move {
        records.checkpoint().await
    });
    jobs.refresh("the audit heartbeat", HEARTBEAT, records, |records| async move {
        Ok(records.audit.notary().heartbeat().await?)
    });
    jobs.refresh("the list of approvals", 3600 * SECOND, records, |records| async move {
        Ok(records.registry.forget_approvals(Utc::now() - APPROVALS_LISTED).await?)
    });
}

/// Signs the last records of a gateway that is stopping.
pub async fn close_log(records: &Records) {
    let closing = async { tokio::join!(records.checkpoint(), records.audit.notary().leave()).0 };
    if let Err(error) = tokio::time::timeout(LAST_CHECKPOINT, closing).await.unwrap_or_else(|late| Err(late.into())) {
        tracing::error!("the last audit checkpoint was not delivered: {error:#}");
    }
}

async fn archive_ended(gateway: &Gateway) -> anyhow::Result<()> {
    let records = &gateway.records;
    let Some(archive) = records.archive(&gateway.config).await? else { return Ok(()) };
    archive
        .save(&records.store.within(LONG_DEADLINE), records.proof.signer()?, Utc::now() - LAST_RECORDS, false)
        .await?;
    Ok(())
}

async fn drop_expired(gateway: Arc<Gateway>) -> anyhow::Result<()> {
    let (settings, records) = (&gateway.config.audit, &gateway.records);
    let (Some(keep), store) = (settings.retention, records.store.within(LONG_DEADLINE)) else { return Ok(()) };
    let Some(now) = trusted_time(&store).await? else { return Ok(()) };
    let Some(months) = expired(&store, now - keep, settings.forward.is_some()).await? else { return Ok(()) };
    if let Some(archive) = records.archive(&gateway.config).await? {
        archive.save(&store, records.proof.signer()?, months.end(), true).await?;
    }
    let summary = format!("the months before {}", months.first_kept());
    let record = DecisionRecord {
        decision: Verdict::Allow,
        policies: vec!["sandgate.retention".into()],
        ..DecisionRecord::new("", "sandgate", "dropRecords", summary)
    };
    let id = record.id;
    records.audit.decision(record)?.committed().await?;
    let dropped = months.remove(&store, records.proof.signer()?).await;
    records.audit.outcome(id, Outcome { error: dropped.as_ref().err().map(ToString::to_string), ..Outcome::default() });
    records.proof.publish(dropped?);
    records.checkpoint().await
}
