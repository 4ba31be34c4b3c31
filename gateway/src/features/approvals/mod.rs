//! Approvals: a person lifts the rules that ask about a call, before it is sent or while it waits.

mod notify;
mod request;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use sandgate_adapters::Refusal;
use sandgate_audit::{ApprovalNote, Filter, query};
use sandgate_policies::{Decision, PolicySet, Question, Verdict};
use sandgate_registry::{Approval, ApprovalStatus};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

pub use self::request::Need;
use crate::config::Config;
use crate::state::{Keys, Records, store_failed};
use crate::upstream::Webhook;

const POLL: Duration = Duration::from_millis(250);
/// Each waiting call polls the store, so past this many a call is refused at once.
const MOST_WAITING: usize = 256;

pub struct Approvals {
    config: Arc<Config>,
    records: Arc<Records>,
    keys: Arc<Keys>,
    webhook: Option<Arc<Webhook>>,
    waiting: Semaphore,
    halt: CancellationToken,
}

/// The approval that lets a call go on, or else the request that says why not.
pub struct Answer {
    approval: Approval,
    pub is_granted: bool,
}

impl Approvals {
    pub async fn open(
        config: &Arc<Config>,
        records: &Arc<Records>,
        keys: &Arc<Keys>,
        halt: CancellationToken,
    ) -> anyhow::Result<Self> {
        let webhook = Webhook::open(config, config.approvals.webhook.clone()).await.context("[approvals.webhook]")?;
        Ok(Self {
            config: config.clone(),
            records: records.clone(),
            keys: keys.clone(),
            webhook: webhook.map(Arc::new),
            waiting: Semaphore::new(MOST_WAITING),
            halt,
        })
    }

    /// What a person has to approve for this `ask` to go on.
    pub fn need(&self, question: &Question, decision: &Decision) -> Result<Need, Refusal> {
        Need::new(&self.keys, self.records.audit.redactor(), question, decision)
    }

    /// Spends an approval that covers the need, or asks for one and waits as long as the config says. An approval that
    /// comes during the wait is spent only if the decision `still_stands`.
    pub async fn obtain<F>(&self, need: &Need, still_stands: impl Fn() -> F) -> Result<Answer, Refusal>
    where
        F: Future<Output = Result<bool, Refusal>>,
    {
        let registry = &self.records.registry;
        let place = self.waiting.try_acquire();
        let until = Instant::now() + self.config.approvals.hold;
        let mut has_waited = false;
        loop {
            let open = registry.open_approvals(&need.agent).await.map_err(store_failed)?;
            for approval in open.iter().filter(|approval| need.is_covered_by(approval)) {
                if self.is_overruled(need, approval).await? {
                    continue;
                }
                if has_waited && !still_stands().await? {
                    return Ok(Answer { approval: approval.clone(), is_granted: false });
                }
                let used = Approval { status: ApprovalStatus::Used, ..approval.clone() };
                if approval.answer.lasting || registry.replace_approval(approval, &used).await.map_err(store_failed)? {
                    return Ok(Answer { approval: used, is_granted: true });
                }
            }
            let is_own =
                |known: &&Approval| known.fingerprint == need.fingerprint && known.status != ApprovalStatus::Approved;
            let own = match open.iter().find(is_own) {
                Some(own) => own.clone(),
                // Its request has expired, or another call has used the approval.
                None => self.submit(need, &open).await?,
            };
            let can_wait = place.is_ok() && Instant::now() < until && !self.halt.is_cancelled();
            if own.status != ApprovalStatus::Pending || !can_wait {
                return Ok(Answer { approval: own, is_granted: false });
            }
            has_waited = true;
            tokio::time::sleep(POLL).await;
        }
    }

    /// A widened approval does not cover what somebody has rejected by name, before it was given or since.
    async fn is_overruled(&self, need: &Need, approval: &Approval) -> Result<bool, Refusal> {
        if approval.fingerprint == need.fingerprint {
            return Ok(false);
        }
        let rejections = self.records.registry.rejections(&need.agent, approval.request.created).await;
        Ok(rejections.map_err(store_failed)?.iter().any(|rejected| need.repeats(rejected)))
    }

    /// An approved command need not be approved again when it does what its line said: when it connects to a host that it
    /// names, and when the guard asks about a program or a file that it names.
    pub async fn of_exec(&self, exec: Uuid, need: &Need, policies: &PolicySet) -> Result<Option<Answer>, Refusal> {
        let calls = query(&self.records.store, &Filter { id: Some(exec), ..Filter::default() }, 1).await;
        let Some(record) = calls.map_err(store_failed)?.pop().map(|call| call.record) else { return Ok(None) };
        let (Some(note), Some(line)) = (record.approval, record.question) else { return Ok(None) };
        let asked_of_line = || policies.decide(&Question { approved: false, ..line });
        let approval = self.records.registry.approval(&note.id.to_string()).await.map_err(store_failed)?;
        let is_named = need.hosts.iter().all(|host| record.hosts.contains(host)) && need.is_part_of(asked_of_line);
        let covering = approval.filter(|approval| {
            approval.status != ApprovalStatus::Rejected && need.has_the_rules_of(approval) && is_named
        });
        Ok(covering.map(|approval| Answer { approval, is_granted: true }))
    }
}

impl Answer {
    /// For the call's record.
    pub fn note(&self) -> ApprovalNote {
        let Approval { id, status, answer, .. } = &self.approval;
        let approver = match (status, answer.history.last()) {
            (ApprovalStatus::Pending, _) => None,
            (ApprovalStatus::Rejected, Some(rejection)) => Some(rejection.person.clone()),
            _ => Some(answer.answered_by.join(", ")),
        };
        ApprovalNote { id: id.parse().unwrap_or_default(), approver }
    }

    /// Tells the agent where its request stands, and what to do next.
    pub fn explain(&self, decision: &mut Decision) {
        let approval = &self.approval;
        let Approval { id, answer, .. } = approval;
        let next = match approval.status {
            ApprovalStatus::Rejected => {
                decision.verdict = Verdict::Deny;
                let comment = answer.comment.as_ref().map(|comment| format!(": {comment}")).unwrap_or_default();
                format!("Approval request {id} was rejected{comment}")
            }
            ApprovalStatus::Approved => format!("Approval request {id} is approved. Send the same call again."),
            _ => format!(
                "Approval request {id} is waiting until {}. Once a person has run `sandgate approvals approve {id}`, send the same call again.",
                approval.expires.format("%Y-%m-%d %H:%M UTC")
            ),
        };
        decision.advice =
            Some(decision.advice.take().map_or_else(|| next.clone(), |advice| format!("{advice} {next}")));
    }
}
