//! Suspends an agent that policy keeps refusing. It counts in the audit log, and so across replicas.

use chrono::Utc;
use sandgate_audit::{DecisionRecord, Filter, query};
use sandgate_policies::{Severity, Verdict};
use sandgate_registry::Status;

use super::quotas;
use crate::config::AutoSuspend;
use crate::state::Records;

const RULE: &str = "sandgate.auto-suspend";

pub async fn count_refusals(limit: &AutoSuspend, records: &Records, agent: &str) -> anyhow::Result<()> {
    let since = chrono::Duration::from_std(limit.within).ok().and_then(|within| Utc::now().checked_sub_signed(within));
    let recent = Filter { agent: Some(agent.to_owned()), since, ..Filter::default() };
    let resumed = query(&records.store, &Filter { action: Some("resumeAgent".into()), ..recent.clone() }, 1).await?;
    let since = resumed.first().map(|call| call.record.time).or(since);
    let refusals = Filter { decision: Some(Verdict::Deny), since, ..recent };
    let refusals = query(&records.store, &refusals, 4 * u32::from(limit.refusals.get())).await?;
    let is_by_policy = |record: &DecisionRecord| {
        record.question.is_some() && !record.policies.iter().any(|rule| rule.starts_with(quotas::RULE_PREFIX))
    };
    let count = refusals.iter().filter(|call| is_by_policy(&call.record)).count();
    let Some(entry) = records.registry.enrolment(agent) else { return Ok(()) };
    if entry.status != Status::Active || count < limit.refusals.get().into() {
        return Ok(());
    }
    let summary = format!("{count} refusals within {}", humantime::format_duration(limit.within));
    let record = DecisionRecord {
        decision: Verdict::Allow,
        policies: vec![RULE.into()],
        alerts: [(RULE.into(), Severity::High)].into(),
        ..DecisionRecord::new(agent, "sandgate", "suspendAgent", summary)
    };
    let durable = records.audit.decision(record)?.committed().await?;
    records.registry.save_agent(agent, &entry.profile, Some(Status::Suspended)).await?;
    records.audit.outcome(durable.id(), Default::default());
    tracing::warn!(agent, "suspended an agent after repeated refusals");
    Ok(())
}
