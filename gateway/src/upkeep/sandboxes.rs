//! Brings live sandboxes in line with what is true now: policy, their owner's status, the keys, and the provider.
//!
//! The work runs in three lanes that never wait for each other, so that the kill switch is not held up by a policy that
//! narrows ten thousand sandboxes, nor that by routine checks. A replica claims each task in the sandbox's row first.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use sandgate_adapters::Refusal;
use sandgate_audit::DecisionRecord;
use sandgate_policies::{Severity, Verdict};
use sandgate_registry::{NotAdmitted, SandboxRecord, StepState, TaskClaim};

use crate::features::firewall::Grants;
use crate::pipeline::{DOCTOR, Gateway, InternalClient, Mandate};
use crate::state::ADMINISTRATION;

const FIRST_RETRY: Duration = Duration::from_secs(5);
const LAST_RETRY: Duration = Duration::from_secs(3600);
/// How long other replicas leave a claimed task alone. It is no longer than the first retry.
const CLAIM_LIFE: Duration = Duration::from_secs(4);

pub struct Lane {
    /// A sandbox gets the first of these that it needs.
    tasks: &'static [Task],
    at_once: usize,
    /// Between two looks over the sandboxes.
    pause: Duration,
}

pub const LANES: [Lane; 3] = [
    Lane { tasks: &[Task::Kill, Task::Contain], at_once: 64, pause: Duration::from_millis(100) },
    Lane {
        tasks: &[Task::EndOverQuota, Task::EndOrphan, Task::Expire, Task::Narrow],
        at_once: 8,
        pause: Duration::from_millis(500),
    },
    Lane { tasks: &[Task::Reseal, Task::Confirm], at_once: 8, pause: Duration::from_millis(500) },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Task {
    Kill,
    /// It is in quarantine, and its provider has yet to do a part of that.
    Contain,
    /// It is past its lifetime or its budget.
    EndOverQuota,
    /// Its owner has retired or expired.
    EndOrphan,
    /// Its time in a pool, or the lifetime that the gateway keeps for it, is over.
    Expire,
    Narrow,
    /// It was sealed with a key that is on its way out.
    Reseal,
    /// The provider may have ended it.
    Confirm,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Job {
    account: String,
    sandbox: String,
    task: Task,
}

/// A job that has been started, and has not yet succeeded.
struct Attempt {
    /// `None` while it runs.
    retry_at: Option<Instant>,
    next_pause: Duration,
}

/// Runs until it is dropped.
pub async fn keep_in_line(gateway: Arc<Gateway>, lane: Lane) {
    let mut attempts = HashMap::<Job, Attempt>::new();
    let mut waiting = Vec::new();
    let mut running = FuturesUnordered::new();
    let mut next_look = Instant::now();
    loop {
        if next_look <= Instant::now() {
            let began = Instant::now();
            attempts.retain(|job, _| gateway.records.registry.live_sandbox(&job.account, &job.sandbox).is_some());
            waiting = tokio::task::block_in_place(|| due(&gateway, lane.tasks, &attempts));
            // However many sandboxes there are, a lane spends at most a fiftieth of a core on looking them over.
            next_look = Instant::now() + lane.pause.max(50 * began.elapsed());
            // The runtime may have stopped meanwhile, and then its timers panic. A stopped one ends this task here.
            tokio::task::yield_now().await;
        }
        while running.len() < lane.at_once
            && let Some(job) = waiting.pop()
        {
            attempts.entry(job.clone()).or_insert(Attempt { retry_at: None, next_pause: FIRST_RETRY }).retry_at = None;
            running.push(async { (perform(&gateway, &job).await, job) });
        }
        let (result, job) = tokio::select! {
            Some(ended) = running.next() => ended,
            () = tokio::time::sleep_until(next_look.into()) => continue,
        };
        match (result, attempts.get_mut(&job)) {
            (Err(refusal), Some(attempt)) => {
                tracing::warn!(provider = job.account, sandbox = job.sandbox, "{}: {refusal}", job.task.failure());
                attempt.retry_at = Some(Instant::now() + attempt.next_pause);
                attempt.next_pause = LAST_RETRY.min(attempt.next_pause * 2);
            }
            _ => drop(attempts.remove(&job)),
        }
    }
}

fn due(gateway: &Gateway, tasks: &[Task], attempts: &HashMap<Job, Attempt>) -> Vec<Job> {
    let mut grants = gateway.grants();
    let mut job_for = |sandbox: &Arc<SandboxRecord>| {
        for &task in tasks.iter().filter(|task| task.is_needed(gateway, sandbox, &mut grants)) {
            let job = Job { account: sandbox.provider.clone(), sandbox: sandbox.details.sandbox.id.clone(), task };
            match attempts.get(&job).map(|attempt| attempt.retry_at) {
                Some(None) => return None,
                Some(Some(retry_at)) if retry_at > Instant::now() => {}
                _ => return Some(job),
            }
        }
        None
    };
    gateway.records.registry.live_sandboxes().iter().filter_map(&mut job_for).collect()
}

async fn perform(gateway: &Arc<Gateway>, job: &Job) -> Result<(), Refusal> {
    let Some(sandbox) = claim(gateway, job).await? else { return Ok(()) };
    let provider =
        gateway.providers.named(&job.account).ok_or_else(|| Refusal::failed("its account is not in the config"))?;
    let (adapter, id) = (&provider.adapter, &job.sandbox);
    let client = |mandate| InternalClient::mandated(gateway, provider, &sandbox.details.sandbox.owner, mandate);
    match job.task {
        Task::Kill => adapter.delete(&client(Mandate::KillSwitch), id).await,
        Task::Contain => keeping_claim(gateway, job, super::incidents::contain(gateway, provider, &sandbox)).await,
        Task::EndOverQuota => adapter.delete(&client(Mandate::OverQuota), id).await,
        Task::EndOrphan => adapter.delete(&client(Mandate::Orphaned), id).await,
        Task::Expire => adapter.delete(&client(Mandate::Expired), id).await,
        Task::Narrow => {
            let narrowed = adapter.restate_network(&client(Mandate::PolicyNarrowed), id).await;
            let too_wide = narrowed.as_ref().err().map(|refusal| refusal.message.clone());
            if let Some(cause) = too_wide.as_ref().filter(|_| sandbox.details.too_wide.is_none()) {
                alert_too_wide(gateway, &sandbox, cause);
            }
            let note = gateway.vaults.edit(&sandbox, |record, _| {
                record.details.too_wide = too_wide.clone();
                // Policy may narrow again at once.
                record.details.task.take_if(|claim| too_wide.is_none() && claim.task == Task::Narrow.name());
            });
            note.await.and(narrowed)
        }
        Task::Reseal => gateway.vaults.edit(&sandbox, |_, _| ()).await.map(drop),
        Task::Confirm => adapter.look(&client(Mandate::Reconcile), id).await,
    }
}

/// For work that can outlast a claim, and that a second replica must not start meanwhile.
async fn keeping_claim<T>(gateway: &Gateway, job: &Job, work: impl Future<Output = T>) -> T {
    let renewing = async {
        loop {
            tokio::time::sleep(CLAIM_LIFE / 2).await;
            let Some(sandbox) = gateway.records.registry.live_sandbox(&job.account, &job.sandbox) else { continue };
            let renew = |record: &mut SandboxRecord| {
                record.details.task = Some(TaskClaim { task: job.task.name(), until: Utc::now() + CLAIM_LIFE });
                Ok::<_, sandgate_registry::Error>(())
            };
            let _ = gateway.records.registry.edit_sandbox(&sandbox, renew).await;
        }
    };
    tokio::select! {
        done = work => done,
        never = renewing => never,
    }
}

fn alert_too_wide(gateway: &Gateway, sandbox: &SandboxRecord, cause: &str) {
    const RULE: &str = "sandgate.firewall-too-wide";
    let (facts, summary) = (&sandbox.details.sandbox, format!("{}: {cause}", Task::Narrow.failure()));
    let _ = gateway.records.note(DecisionRecord {
        decision: Verdict::Allow,
        sandbox: Some(facts.id.clone()),
        alerts: [(RULE.into(), Severity::High)].into(),
        policies: vec![RULE.into()],
        ..DecisionRecord::new(&facts.owner, ADMINISTRATION, "raiseAlert", summary)
    });
}

/// `None` if the job is no longer needed, or another replica has it. The claim fails if the row has changed, and makes a
/// claim on the older row fail, so a pool's sandbox is never both handed to an agent and ended.
async fn claim(gateway: &Gateway, job: &Job) -> Result<Option<Arc<SandboxRecord>>, Refusal> {
    let registry = &gateway.records.registry;
    let Some(sandbox) = registry.live_sandbox(&job.account, &job.sandbox) else { return Ok(None) };
    let now = Utc::now();
    let is_taken =
        sandbox.details.task.as_ref().is_some_and(|claim| claim.task == job.task.name() && claim.until > now);
    if is_taken || !job.task.is_needed(gateway, &sandbox, &mut gateway.grants()) {
        return Ok(None);
    }
    let mut claimed = SandboxRecord::clone(&sandbox);
    match job.task {
        Task::Reseal => return Ok(Some(sandbox)),
        Task::Confirm => claimed.details.confirmed = now,
        task => claimed.details.task = Some(TaskClaim { task: task.name(), until: now + CLAIM_LIFE }),
    }
    match registry.replace_sandbox(&claimed).await {
        // With a spool, a kill can be recorded while the store is away. Doing it twice does no harm.
        Err(_) if job.task == Task::Kill => Ok(Some(sandbox)),
        stored => stored.map_err(Refusal::unavailable),
    }
}

impl Task {
    fn is_needed(self, gateway: &Gateway, sandbox: &SandboxRecord, grants: &mut Grants) -> bool {
        let (details, registry, now) = (&sandbox.details, &gateway.records.registry, Utc::now());
        let owner = || registry.principal(&details.sandbox.owner);
        match self {
            Self::Kill => details.kill_requested && !details.over_quota,
            Self::Contain => {
                let is_owed =
                    |it: &sandgate_registry::Quarantine| it.has(StepState::Pending) || it.has(StepState::Failed);
                details.quarantine.as_ref().is_some_and(is_owed)
            }
            // Only a person ends a sandbox that is in quarantine.
            Self::EndOverQuota | Self::EndOrphan | Self::Expire | Self::Narrow if details.quarantine.is_some() => false,
            Self::EndOverQuota => {
                let is_too_old = || {
                    gateway
                        .quotas
                        .lifetime(&owner())
                        .is_some_and(|(_, limit)| (now - details.created).to_std().is_ok_and(|age| age > limit))
                };
                details.over_quota || (!gateway.config.quotas.is_empty() && is_too_old())
            }
            Self::EndOrphan => {
                let standing = registry.enrolment(&details.sandbox.owner).map(|owner| owner.admits(now));
                !details.kill_requested && matches!(standing, Some(Err(NotAdmitted::Retired | NotAdmitted::Expired)))
            }
            Self::Expire => details.is_over(now),
            Self::Narrow => details.sandbox.owner != DOCTOR && grants.are_exceeded_by(details, owner),
            Self::Reseal => gateway.vaults.has_old_key(sandbox),
            Self::Confirm => details.confirmed.max(details.created) + gateway.config.reconcile_every < now,
        }
    }

    fn name(self) -> String {
        format!("{self:?}")
    }

    fn failure(self) -> &'static str {
        match self {
            Self::Kill | Self::EndOverQuota | Self::EndOrphan | Self::Expire => "cannot end a sandbox",
            Self::Contain => "cannot contain a sandbox that is in quarantine",
            Self::Narrow => "a sandbox can still reach more than policy grants",
            Self::Reseal => "cannot encrypt a sandbox's tokens with the new key",
            Self::Confirm => "cannot tell whether a sandbox still exists",
        }
    }
}
