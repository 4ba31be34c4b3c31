//! Step 5: whether the call may go on. [`deliberate`] lists who has a say, in order.

mod guard;
mod policy;

use std::sync::Arc;
use std::time::Duration;

use sandgate_adapters::{Intent, Refusal};
use sandgate_audit::{ApprovalNote, Filter, Guarded, Judgement, query};
use sandgate_policies::{Decision, Operation, PolicySet, Question, Verdict};

use self::policy::waive_if_unenforced;
pub(super) use self::policy::{deny, evaluate, may_inspect, question, text_length, would_deny};
use super::CallContext;
use crate::features::shell_input::InputLock;
use crate::features::{decoys, judge, marks, quarantine, staged_input};
use crate::state::store_failed;

/// A call that nothing has refused. It is not on record yet, and cannot reach a provider.
pub struct Allowed(Box<Ruling>);

/// A call that goes no further. All that can be done with it is to record it.
pub struct Denied(Grounds);

pub(super) enum Grounds {
    Ruled(Box<Ruling>),
    /// It failed before there was a decision.
    Undecided(Box<CallContext>, Refusal),
}

/// All that went into a decision, for its record.
pub(super) struct Ruling {
    pub context: CallContext,
    pub policies: Arc<PolicySet>,
    pub question: Question,
    pub decision: Decision,
    pub findings: Findings,
}

/// What the features found, beside Cedar's decision.
#[derive(Default)]
pub(super) struct Findings {
    pub network: Option<serde_json::Value>,
    pub judgements: Vec<Judgement>,
    pub approval: Option<ApprovalNote>,
    /// What the approval was spent on, so that a call which is decided again does not need another.
    approved_fingerprint: Option<String>,
    pub input_lock: Option<InputLock>,
    pub snapshot: Option<String>,
    /// For the record, where the operations would say too little.
    pub summary: Option<String>,
    pub lives_for: Option<u64>,
    pub guarded: Option<Guarded>,
    /// The call starts a process, and is not input to one.
    pub launches: bool,
    /// For a refusal that time will lift.
    pub retry_after: Option<Duration>,
}

pub async fn decide(mut context: CallContext, mut intent: Intent) -> Result<Allowed, Denied> {
    let mut findings = Findings {
        network: intent.network.take(),
        launches: intent.input.is_none(),
        lives_for: intent.lives_for,
        ..Findings::default()
    };
    loop {
        let policies = context.gateway.policies.current();
        let (question, decision) = match deliberate(&mut context, &policies, &intent, &mut findings).await {
            Ok(Some(decided)) => decided,
            Ok(None) => continue,
            Err(refusal) => return Err(Denied::undecided(context, refusal)),
        };
        let ruling = Ruling { context, policies, question, decision, findings };
        return match ruling.decision.verdict {
            Verdict::Allow => Ok(Allowed(Box::new(ruling))),
            Verdict::Ask | Verdict::Deny => Err(Denied(Grounds::Ruled(Box::new(ruling)))),
        };
    }
}

/// `None` if other input reached the shell first, so that this input now means something else.
async fn deliberate(
    context: &mut CallContext,
    policies: &PolicySet,
    intent: &Intent,
    findings: &mut Findings,
) -> Result<Option<(Question, Decision)>, Refusal> {
    if context.gateway.is_out_of_date() {
        return Err(Refusal::unavailable("the gateway has not heard from its store for too long"));
    }
    if let Some(sandbox) = context.sandbox.as_mut().filter(|_| policies.has_marks()) {
        marks::refresh(&context.gateway.vaults, sandbox).await?;
    }
    let (operations, answers) = read_input(context, policies, intent, findings).await?;
    let Framed { mut question, guarded, objection } = frame(context, intent, operations)?;
    findings.guarded = guarded;
    question.answers = answers;
    let turn = context.gateway.limits.memory.turn_to_read(text_length(&question)).await;
    let mut decision = evaluate(context, policies, &question);
    drop(turn);
    if decision.verdict != Verdict::Allow && Box::pin(inherit_exceptions(context, policies, &mut question)).await? {
        decision = evaluate(context, policies, &question);
    }
    decoys::alert(&question.operations, &mut decision);
    if let Some((rule, reason)) = objection {
        deny(&mut decision, rule, reason);
        return Ok(Some((question, decision)));
    }
    consult_judge(context, policies, &question, &mut decision, findings).await;
    seek_approval(context, policies, &mut question, &mut decision, findings).await?;
    if let Some(lock) = &mut findings.input_lock
        && !if decision.verdict == Verdict::Allow { lock.take().await? } else { lock.refuse().await? }
    {
        return Ok(None);
    }
    Ok(Some((question, decision)))
}

/// A call as policy is to see it.
pub(super) struct Framed {
    pub question: Question,
    guarded: Option<Guarded>,
    /// The gateway's own rule that refuses it whatever policy says, and why.
    pub objection: Option<(&'static str, String)>,
}

pub(super) fn frame(context: &CallContext, intent: &Intent, operations: Vec<Operation>) -> Result<Framed, Refusal> {
    let cover = guard::cover(context, context.provider()?, intent, &operations);
    let mut question = question(context, context.sandbox.as_ref().map(|it| it.facts().clone()), operations)?;
    question.guarded |= cover.guarded == Some(Guarded::Enforce);
    let objection = match context.principal.mandate().is_none() && context.is_quarantined() {
        true => Some((quarantine::RULE, quarantine::REASON.into())),
        false => cover.objection.map(|reason| (crate::features::guard::RULE, reason)),
    };
    Ok(Framed { question, guarded: cover.guarded, objection })
}

/// What the gateway makes of an intent. Nothing is recorded or changed, and neither a judge nor a person is asked.
pub(super) async fn preview(context: &CallContext, intent: &Intent) -> Result<(Decision, Option<Guarded>), Refusal> {
    let Framed { question, guarded, objection } = frame(context, intent, intent.operations.clone())?;
    let _turn = context.gateway.limits.memory.turn_to_read(text_length(&question)).await;
    let mut decision = evaluate(context, &context.gateway.policies.current(), &question);
    if let Some((rule, reason)) = objection {
        deny(&mut decision, rule, reason);
    }
    Ok((decision, guarded))
}

/// Hands the exceptions that are pinned to a command on to what the guard or the proxy sees it do. False if there are none.
async fn inherit_exceptions(
    context: &CallContext,
    policies: &PolicySet,
    question: &mut Question,
) -> Result<bool, Refusal> {
    let pinned =
        || policies.exceptions().iter().filter(|it| it.is_pinned() && it.is_for(&question.agent, question.now));
    let ([Operation::Connect(_) | Operation::Runtime(_), ..], Some(exec), Some(_)) =
        (question.operations.as_slice(), context.parent, pinned().next())
    else {
        return Ok(false);
    };
    let of_exec = Filter { id: Some(exec), ..Filter::default() };
    let calls = query(&context.gateway.records.store, &of_exec, 1).await.map_err(store_failed)?;
    let allowed_by: Vec<_> = calls.into_iter().flat_map(|call| call.record.policies).collect();
    question.inherited = pinned().map(|it| it.id.clone()).filter(|id| allowed_by.contains(id)).collect();
    Ok(!question.inherited.is_empty())
}

/// The call's operations, after those that its input to a shell amounts to, and the lines of that which answer a prompt.
async fn read_input(
    context: &mut CallContext,
    policies: &PolicySet,
    intent: &Intent,
    findings: &mut Findings,
) -> Result<(Vec<Operation>, Vec<String>), Refusal> {
    let Some(input) = &intent.input else {
        let Some(staged) = staged_input::Reader::of(&intent.operations, context.caller(), policies) else {
            return Ok((intent.operations.clone(), Vec::new()));
        };
        // Another replica may have taken the upload.
        context.refresh().await?;
        return Ok((vec![staged.fed_from(context.sandbox.as_ref())], Vec::new()));
    };
    let reading = Box::pin(context.gateway.shell_input.read(context.sandbox.as_mut(), input, policies)).await?;
    findings.input_lock = reading.lock;
    Ok((reading.operations.into_iter().chain(intent.operations.iter().cloned()).collect(), reading.answers))
}

async fn consult_judge(
    context: &CallContext,
    policies: &PolicySet,
    question: &Question,
    decision: &mut Decision,
    findings: &mut Findings,
) {
    let is_finding = matches!(question.operations.as_slice(), [Operation::Disclose(_)]);
    if policies.semantic_rules().is_empty() || is_finding || context.principal.mandate().is_some() {
        return;
    }
    let gateway = &context.gateway;
    let purpose = &context.principal.admitted().record.profile.purpose;
    let review = judge::review(gateway.judge.as_ref(), &gateway.records, purpose, policies, question, decision);
    findings.judgements = Box::pin(review).await;
    waive_if_unenforced(context, policies, question, decision);
}

/// Turns an `ask` into an allow if a person has approved it, or does while the call waits.
async fn seek_approval(
    context: &CallContext,
    policies: &PolicySet,
    question: &mut Question,
    decision: &mut Decision,
    findings: &mut Findings,
) -> Result<(), Refusal> {
    if decision.verdict != Verdict::Ask {
        findings.approval = None;
        findings.approved_fingerprint = None;
        return Ok(());
    }
    let approvals = &context.gateway.approvals;
    let need = approvals.need(question, decision)?;
    if findings.approved_fingerprint.as_ref() != Some(&need.fingerprint) {
        let of_exec = match (question.operations.as_slice(), context.parent) {
            ([Operation::Connect(_) | Operation::Runtime(_), ..], Some(exec)) => {
                Box::pin(approvals.of_exec(exec, &need, policies)).await?
            }
            _ => None,
        };
        let answer = match of_exec {
            Some(answer) => answer,
            None => Box::pin(approvals.obtain(&need, || still_stands(context, policies, question))).await?,
        };
        findings.approval = Some(answer.note());
        findings.approved_fingerprint = answer.is_granted.then_some(need.fingerprint);
        if !answer.is_granted {
            answer.explain(decision);
            return Ok(());
        }
    }
    question.approved = true;
    let asked = std::mem::replace(decision, evaluate(context, policies, question));
    decision.marks.extend(asked.marks);
    decision.snapshot_first |= asked.snapshot_first;
    decision.shadowed = asked.shadowed;
    decision.would_be = asked.would_be;
    Ok(())
}

/// Whether nothing that a decision rests on has changed during a wait. A suspension meanwhile refuses the call.
async fn still_stands(context: &CallContext, policies: &PolicySet, question: &Question) -> Result<bool, Refusal> {
    let mut current = context.clone();
    current.principal = context.principal.renewed(&context.gateway, &context.origin).await?;
    current.refresh().await?;
    Ok(*current.caller() == question.agent
        && !current.is_quarantined()
        && context.gateway.policies.current().version() == policies.version()
        && current.sandbox.as_ref().map(|sandbox| sandbox.facts()) == question.sandbox.as_ref())
}

impl Allowed {
    /// Refuses what policy allowed, by one of the gateway's own rules.
    pub fn overrule(self, rule: &str, reason: String) -> Denied {
        Denied::overruled(*self.0, rule, reason)
    }

    /// Whether this finding is to be overwritten.
    pub(super) fn masks(&self, finding: &str) -> bool {
        self.0.decision.masks.contains(finding)
    }

    pub(super) fn summarised(mut self, summary: String) -> Self {
        self.0.findings.summary = Some(summary);
        self
    }

    pub(super) fn into_ruling(self) -> Ruling {
        *self.0
    }
}

impl Denied {
    /// The same for refusals that an agent would answer in the same way: the rules, and any request for approval.
    pub fn cause(&self) -> String {
        let Grounds::Ruled(ruling) = &self.0 else { return String::new() };
        let Ruling { question, decision, findings, .. } = &**ruling;
        match decision.policies.is_empty() {
            true => question.operations.first().map_or("", Operation::action).to_owned(),
            false => format!("{:?} {:?}", decision.policies, findings.approval.as_ref().map(|note| note.id)),
        }
    }

    pub(super) fn overruled(mut ruling: Ruling, rule: &str, reason: String) -> Self {
        deny(&mut ruling.decision, rule, reason);
        Self(Grounds::Ruled(Box::new(ruling)))
    }

    pub(super) fn undecided(context: CallContext, refusal: Refusal) -> Self {
        Self(Grounds::Undecided(Box::new(context), refusal))
    }

    pub(super) fn into_grounds(self) -> Grounds {
        self.0
    }
}
