//! What a call asks approval for, and which approvals cover that.

use std::collections::BTreeSet;

use chrono::Utc;
use sandgate_adapters::{Kind, Refusal};
use sandgate_audit::{ApprovalNote, DecisionRecord, Outcome, Redactor, hosts_of};
use sandgate_guard_protocol::Request;
use sandgate_policies::{Decision, Exec, Operation, Question, Verdict};
use sandgate_registry::{Approval, ApprovalRequest, ApprovalStatus};
use uuid::Uuid;

use super::{Approvals, notify};
use crate::state::{Keys, store_failed};

const PENDING_PER_AGENT: usize = 20;
/// A person is shown all of what they approve.
const LONGEST_TEXT: usize = 64 << 10;
const LONGEST_UNNAMED_VALUE: usize = 500;

pub struct Need {
    pub fingerprint: String,
    pub hosts: Vec<String>,
    pub agent: String,
    request: ApprovalRequest,
    /// The programs and files that need approval.
    parts: Vec<sandgate_policies::Request>,
}

impl Need {
    pub(super) fn new(
        keys: &Keys,
        redactor: &Redactor,
        question: &Question,
        decision: &Decision,
    ) -> Result<Self, Refusal> {
        let sandbox = question.sandbox.as_ref().map(|sandbox| sandbox.id.clone());
        let mut operations = question.operations.clone();
        for operation in &mut operations {
            // A command that is run again is a new exec, making the same connection.
            if let Operation::Connect(connect) = operation
                && let Some(exec) = &mut connect.exec
            {
                exec.id.clear();
            }
            // What is approved is this program's use of the file. Its arguments often hold a new temporary name.
            if let Operation::Runtime(Request::File { by, .. }) = operation {
                by.arguments.clear();
            }
        }
        let rules = (&decision.policies, &decision.approvers);
        let call = (&question.agent.id, &question.person, &question.account, &sandbox, &operations, rules);
        // Keyed, because the call's secrets go into it.
        let fingerprint = keys.tag(&serde_json::to_string(&call).map_err(Refusal::failed)?);

        let mut shown = DecisionRecord {
            reason: decision.reason.clone(),
            question: Some(question.clone()),
            ..DecisionRecord::new("", "", "", String::new())
        };
        let redactor = redactor.showing_lengths();
        redactor.decision(&mut shown);
        let operations = shown.question.map(|question| question.operations).unwrap_or_default();
        let context = |(shown, given): (&Operation, &Operation)| match given {
            Operation::Exec(exec) => [details(shown, question), variables(exec, &redactor)].concat(),
            _ => details(shown, question),
        };
        let asked = || decision.requests.iter().filter(|request| request.verdict == Verdict::Ask);
        let request = ApprovalRequest {
            created: Utc::now(),
            person: question.person.clone(),
            provider: question.account.clone(),
            sandbox,
            action: operations.first().map_or("unknown", Operation::action).to_owned(),
            summary: operations.iter().map(text).collect::<Vec<_>>().join("\n"),
            context: operations.iter().zip(&question.operations).flat_map(context).collect(),
            reason: shown.reason,
            policies: decision.policies.clone(),
            approvers: decision.approvers.clone(),
            similar: similar(decision).unwrap_or_default(),
            parts: asked().map(|request| keys.tag(&format!("{} {}", request.action, request.part))).collect(),
        };
        let parts = asked().filter(|request| request.action != "connect").cloned().collect();
        Ok(Self { parts, fingerprint, hosts: hosts_of(decision), agent: question.agent.id.clone(), request })
    }

    pub fn is_covered_by(&self, approval: &Approval) -> bool {
        let (own, other) = (&self.request, &approval.request);
        let is_similar = (&own.person, &own.provider, &own.sandbox) == (&other.person, &other.provider, &other.sandbox)
            && !own.similar.is_empty()
            && own.similar.is_subset(&other.similar)
            && self.has_the_rules_of(approval);
        approval.status == ApprovalStatus::Approved
            && (approval.fingerprint == self.fingerprint || (approval.answer.widened && is_similar))
    }

    /// Whether it is that call again, or asks in the same sandbox about a command or a host that it asked about.
    pub fn repeats(&self, other: &Approval) -> bool {
        let (own, fingerprint, other) = (&self.request, &other.fingerprint, &other.request);
        *fingerprint == self.fingerprint || (own.sandbox == other.sandbox && !own.parts.is_disjoint(&other.parts))
    }

    /// Whether a line asked about each of these parts: the same program and subcommand, or a path that holds the file.
    pub fn is_part_of(&self, line: impl FnOnce() -> Decision) -> bool {
        if self.parts.is_empty() {
            return true;
        }
        let line = line();
        self.parts.iter().all(|part| {
            let asked = line.requests.iter().filter(|it| it.verdict == Verdict::Ask && it.action == part.action);
            asked.into_iter().any(|it| match part.action {
                "exec" => it.family.is_some() && it.family == part.family,
                _ => std::path::Path::new(&part.part).starts_with(&it.part),
            })
        })
    }

    /// An approval lifts only the rules that its approver saw.
    pub fn has_the_rules_of(&self, approval: &Approval) -> bool {
        self.request.policies.iter().all(|rule| approval.request.policies.contains(rule))
            && self.request.approvers.iter().all(|group| approval.answer.approved_for.contains(group))
    }
}

impl Approvals {
    /// Stores the request, records it and tells people. `open` is what the agent has asked for so far.
    pub(super) async fn submit(&self, need: &Need, open: &[Approval]) -> Result<Approval, Refusal> {
        let request = need.request.clone();
        if open.iter().filter(|known| known.status == ApprovalStatus::Pending).count() >= PENDING_PER_AGENT {
            let cause =
                format!("the call needs approval, and this agent already has {PENDING_PER_AGENT} requests waiting");
            return Err(Refusal::new(Kind::Limited, cause));
        }
        if request.summary.len() + request.context.iter().map(String::len).sum::<usize>() > LONGEST_TEXT {
            return Err(Refusal::new(
                Kind::TooLarge,
                "the call needs approval, and is over 64 KiB; send that part by itself",
            ));
        }
        let (id, registry) = (Uuid::now_v7(), &self.records.registry);
        let new = Approval {
            id: id.to_string(),
            agent: need.agent.clone(),
            fingerprint: need.fingerprint.clone(),
            status: ApprovalStatus::Pending,
            expires: Utc::now() + self.config.approvals.expire_after,
            request,
            answer: Default::default(),
        };
        registry.request_approval(&new).await.map_err(store_failed)?;
        let open = registry.open_approvals(&need.agent).await.map_err(store_failed)?;
        let stored = open.into_iter().find(|known| known.fingerprint == need.fingerprint);
        let stored = stored.ok_or_else(|| Refusal::unavailable("the approval request could not be stored"))?;
        if stored.id == new.id {
            // The call itself is recorded when its wait ends, which is never if the agent hangs up.
            let record = DecisionRecord {
                decision: Verdict::Allow,
                person: new.request.person.clone(),
                sandbox: new.request.sandbox.clone(),
                approval: Some(ApprovalNote { id, approver: None }),
                ..DecisionRecord::new(&need.agent, "sandgate", "requestApproval", new.request.summary.clone())
            };
            let (record_id, audit) = (record.id, &self.records.audit);
            audit.decision(record).map_err(Refusal::unavailable)?;
            audit.outcome(record_id, Outcome::default());
            if let Some(webhook) = &self.webhook {
                let console = self.config.admin.as_ref().and_then(|admin| admin.public_url.clone());
                tokio::spawn(notify::announce(webhook.clone(), console, new));
            }
        }
        Ok(stored)
    }
}

/// The programs and hosts that the asking rules are about, unless any is about something else.
fn similar(decision: &Decision) -> Option<BTreeSet<String>> {
    let asking = || decision.requests.iter().filter(|request| request.verdict == Verdict::Ask);
    let explained = decision.policies.iter().all(|rule| asking().any(|request| request.policies.contains(rule)));
    asking().map(|request| request.family.clone()).collect::<Option<_>>().filter(|_| explained)
}

fn text(operation: &Operation) -> String {
    match operation {
        Operation::Exec(_) | Operation::Runtime(Request::Exec { .. }) | Operation::RunCode { .. } => {
            operation.summary()
        }
        _ => format!("{} {}", operation.action(), operation.summary()).trim_end().to_owned(),
    }
}

/// A command's user and directory are shown even where the call leaves them to the sandbox.
fn details(operation: &Operation, question: &Question) -> Vec<String> {
    let details = match (operation, &question.sandbox) {
        (Operation::Exec(exec), Some(sandbox)) => {
            let cwd = sandbox.decided_path(exec.user.as_deref(), exec.cwd.as_deref(), ".");
            let user = exec.user.clone().unwrap_or_else(|| "the sandbox's default".into());
            Operation::Exec(Exec { user: Some(user), cwd: Some(cwd), ..exec.clone() }).details()
        }
        _ => operation.details(),
    };
    details.into_iter().map(|(name, value)| format!("{name}: {value}")).collect()
}

/// With their secrets masked. A value that the command does not name is cut short.
fn variables(exec: &Exec, redactor: &Redactor) -> Vec<String> {
    let text = exec.command.text();
    let shown = exec.env.keys().filter_map(|name| {
        let mut value = redactor.variable(exec, name)?;
        if value.len() > LONGEST_UNNAMED_VALUE && !text.contains(name) {
            value = format!("{value:.LONGEST_UNNAMED_VALUE$}… ({} bytes)", value.len());
        }
        Some(format!("{name}={value}"))
    });
    shown.collect()
}
