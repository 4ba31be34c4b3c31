//! Step 6: the decision goes on record, whichever way it went. Only a finished commit makes a permit.

use std::sync::Arc;

use sandgate_adapters::{Kind, Refusal, off_runtime_if_long};
use sandgate_audit::{DecisionRecord, Pending, Unavailable};
use sandgate_policies::Verdict;
use tokio::sync::OwnedSemaphorePermit;
use uuid::Uuid;

use super::decide::{Grounds, Ruling, text_length};
use super::permit::OpenCall;
use super::prepare::{Prepared, leave_marks, prepare};
use super::{Allowed, CallContext, Denied, Gateway, Origin, Permit};
use crate::features::{auto_suspend, quarantine};
use crate::state::Claims;
use crate::telemetry::Trace;

pub async fn record(decided: Result<Allowed, Denied>) -> Result<Arc<Permit>, Refusal> {
    let prepared = match decided {
        Ok(allowed) => prepare(allowed).await,
        Err(denied) => Err(denied),
    };
    match prepared {
        Ok(prepared) => commit(prepared).await,
        Err(denied) => Err(Box::pin(record_denied(denied)).await),
    }
}

async fn commit(prepared: Prepared) -> Result<Arc<Permit>, Refusal> {
    let (mut ruling, reservation) = prepared.into_parts();
    let _commit_slot = commit_slot(&ruling.context).await;
    let record = DecisionRecord { network: ruling.findings.network.take(), ..describe(&ruling) };
    let id = record.id;
    let slot = ruling.context.slot.take();
    let quarantine = quarantine_by_rule(&ruling, id);
    let pending =
        enqueue(&ruling.context.gateway, &ruling.context.origin.trace, record).map_err(Refusal::unavailable)?;
    // The record is on its way whatever happens now, so from here on it is owed an outcome.
    let call = OpenCall::new(id, ruling, reservation)?;
    match pending.committed().await {
        Ok(durable) => {
            quarantine.await;
            Ok(Permit::new(durable, call, slot))
        }
        Err(unavailable) => {
            let refusal = Refusal::unavailable(unavailable);
            call.failed(&refusal);
            Err(refusal)
        }
    }
}

async fn record_denied(denied: Denied) -> Refusal {
    let mut ruling = match denied.into_grounds() {
        Grounds::Ruled(ruling) => *ruling,
        Grounds::Undecided(context, refusal) => return record_unread(&context, refusal).await,
    };
    // What only a permit marks has not happened, since the call goes no further.
    let rules = ruling.policies.rules();
    ruling.decision.marks.retain(|mark| rules.iter().any(|rule| rule.forbids && rule.mark.as_ref() == Some(mark)));
    if let Err(refusal) = leave_marks(&mut ruling).await {
        return record_unread(&ruling.context, refusal).await;
    }

    let Ruling { context, decision, findings, .. } = &ruling;
    let message =
        decision.reason.iter().chain(&decision.advice).map(|text| sentence(text)).collect::<Vec<_>>().join(" ");
    let kind = if findings.retry_after.is_some() { Kind::Limited } else { Kind::Forbidden };
    let refusal = Refusal { kind, message, retry_after: findings.retry_after };
    let _commit_slot = commit_slot(context).await;
    let record = describe(&ruling);
    let quarantine = quarantine_by_rule(&ruling, record.id);
    let refusal = store_refusal(&context.gateway, &context.origin.trace, record, refusal).await;
    quarantine.await;
    if kind == Kind::Forbidden && context.gateway.config.auto_suspend.is_some() {
        context.gateway.lifecycle.tasks.spawn(count_refusal(context.gateway.clone(), context.caller().id.clone()));
    }
    refusal
}

/// It goes on even if the agent hangs up. Reaching for another agent's sandbox never takes that from its owner.
fn quarantine_by_rule(
    Ruling { context, question, decision, .. }: &Ruling,
    cause: Uuid,
) -> impl Future<Output = ()> + use<> {
    let wanted = decision.quarantine.as_ref().filter(|_| !question.is_about_anothers() && !context.is_quarantined());
    let task = wanted.zip(context.sandbox()).map(|(rule, sandbox)| {
        let gateway = &context.gateway;
        gateway.lifecycle.tasks.spawn(quarantine::by_rule(
            gateway.records.clone(),
            sandbox.clone(),
            rule.clone(),
            cause,
        ))
    });
    async {
        if let Some(task) = task {
            let _ = task.await;
        }
    }
}

async fn count_refusal(gateway: Arc<Gateway>, agent: String) {
    if let Some(limit) = &gateway.config.auto_suspend
        && let Err(error) = auto_suspend::count_refusals(limit, &gateway.records, &agent).await
    {
        tracing::warn!("cannot count refusals: {error:#}");
    }
}

/// Records an admitted agent's call that was refused before policy saw it.
pub(super) async fn record_unread(context: &CallContext, refusal: Refusal) -> Refusal {
    let _commit_slot = commit_slot(context).await;
    let record = blank(context, "unknown", context.origin.route.clone());
    store_refusal(&context.gateway, &context.origin.trace, record, refusal).await
}

/// Records a caller that was not let in: it is past a limit, or not active in the registry.
pub(super) async fn turn_away(
    gateway: &Gateway,
    claims: &Claims,
    origin: &Origin,
    rule: Option<String>,
    refusal: Refusal,
) -> Refusal {
    let provider = if claims.account.is_empty() { origin.kind() } else { &claims.account };
    let record = DecisionRecord {
        person: claims.person.clone(),
        sandbox: claims.sandbox.clone(),
        policies: rule.into_iter().collect(),
        ..DecisionRecord::new(&claims.agent, provider, "unknown", origin.route.clone())
    };
    store_refusal(gateway, &origin.trace, record, refusal).await
}

/// Returns the refusal with its record's id.
async fn store_refusal(gateway: &Gateway, trace: &Trace, mut record: DecisionRecord, mut refusal: Refusal) -> Refusal {
    record.reason.get_or_insert_with(|| refusal.message.clone());
    if record.policy_version.is_empty() {
        record.policy_version = gateway.policies.current().version().to_owned();
    }
    gateway.records.audit.redact(&mut refusal.message);
    match async { enqueue(gateway, trace, record)?.committed().await }.await {
        Ok(durable) => refusal.with_audit_id(durable.id()),
        Err(Unavailable) => Refusal::unavailable(Unavailable),
    }
}

fn enqueue(gateway: &Gateway, trace: &Trace, mut record: DecisionRecord) -> Result<Pending, Unavailable> {
    trace.decided(&mut record);
    off_runtime_if_long(record.question.as_ref().map_or(0, text_length), || gateway.records.audit.decision(record))
}

async fn commit_slot(context: &CallContext) -> Option<OwnedSemaphorePermit> {
    context.slot.as_ref()?.commit_slot(context.gateway.records.audit.quickest_commit()).await
}

fn describe(Ruling { context, policies, question, decision, findings }: &Ruling) -> DecisionRecord {
    let (action, summary) = question.described().unwrap_or_else(|| ("unknown", context.origin.route.clone()));
    let blank = blank(context, action, findings.summary.clone().unwrap_or(summary));
    DecisionRecord {
        decision: decision.verdict,
        policies: decision.policies.clone(),
        policy_version: policies.version().to_owned(),
        reason: decision.reason.clone(),
        shadowed: decision.shadowed.clone(),
        would_be: decision.would_be.clone().filter(|would_be| would_be.decision > decision.verdict),
        hosts: sandgate_audit::hosts_of(decision),
        marks: decision.marks.iter().cloned().collect(),
        alerts: decision.alerts.clone(),
        masked: decision.masks.iter().filter(|_| decision.verdict == Verdict::Allow).cloned().collect(),
        judgements: findings.judgements.clone(),
        approval: findings.approval.clone(),
        snapshot: findings.snapshot.clone(),
        guard: findings.guarded,
        question: Some(question.clone()),
        ..blank
    }
}

fn blank(context: &CallContext, action: &str, summary: String) -> DecisionRecord {
    let provider = context.provider().map_or(context.origin.kind(), |provider| &provider.account.name);
    DecisionRecord {
        person: context.principal.claims().person.clone(),
        sandbox: context.sandbox.as_ref().map(|sandbox| sandbox.id().to_owned()),
        parent: context.parent,
        ..DecisionRecord::new(&context.caller().id, provider, action, summary)
    }
}

fn sentence(text: &str) -> String {
    if text.ends_with(['.', '!', '?']) { text.to_owned() } else { format!("{text}.") }
}
