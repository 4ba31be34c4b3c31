//! An allowed call from the moment that its record is sent to the store. Dropping it writes the outcome, however the
//! call ended, and settles what it held. It cannot reach the provider: that takes a [`super::Permit`].

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;
use sandgate_adapters::{Guard, Kind, Refusal};
use sandgate_audit::{Capture, Guarded, Outcome};
use sandgate_policies::{Exec, Operation};
use sandgate_registry::SandboxRecord;
use tokio_util::task::task_tracker::TaskTrackerToken;
use uuid::Uuid;

use super::effect::Effect;
use super::files::FileUse;
use super::guard::{Launching, Needs};
use super::pending::ExecName;
use crate::features::proxy_credentials::GIT_SSH;
use crate::features::quotas::Reservation;
use crate::features::shell_input::InputLock;
use crate::pipeline::decide::Ruling;
use crate::pipeline::{CallContext, Provider};
use crate::state::{Claims, OpenSandbox, Vault};
use crate::upstream::ByteCounts;

pub struct OpenCall {
    pub(super) id: Uuid,
    pub(super) began: Instant,
    pub(super) context: CallContext,
    pub(super) provider: Arc<Provider>,
    pub(super) makes_something: bool,
    pub(super) programs: BTreeSet<String>,
    /// The command that its exec tells git to use for SSH.
    pub(super) ssh: Option<String>,
    pub(super) takes_input: Option<TakesInput>,
    pub(super) guarded: Option<Guarded>,
    pub(super) files: FileUse,
    pub(super) effect: Effect,
    pub(super) moved: Arc<ByteCounts>,
    pub(super) progress: Mutex<Progress>,
    _counted: TaskTrackerToken,
}

/// What later input means to the process that the call starts.
pub(super) enum TakesInput {
    Data,
    Commands(Exec),
}

#[derive(Default)]
pub(super) struct Progress {
    /// The call's sandbox, or the one that it made, with this call's changes.
    pub sandbox: Option<OpenSandbox>,
    /// A warm pool's sandbox that this call has taken, and has yet to adopt.
    pub claimed: Option<Arc<SandboxRecord>>,
    pub outcome: Outcome,
    pub output: Capture,
    pub reservation: Option<Reservation>,
    pub pending_as: Option<ExecName>,
    /// The path and text of an upload that is a command's input.
    pub staged: Option<(String, String)>,
    /// What is left to do for the guard before the call is forwarded.
    pub needs: Option<Box<Needs>>,
    /// A create's, until its sandbox is adopted.
    pub launching: Option<Box<Launching>>,
    pub guard: Option<Box<Guard>>,
    input_lock: Option<InputLock>,
    /// The call failed in a way that leaves open whether the provider acted on it.
    in_doubt: bool,
    /// Its record is durable, and its caller was still there to go on.
    is_recorded: bool,
}

impl OpenCall {
    pub fn new(id: Uuid, ruling: Ruling, reservation: Option<Reservation>) -> Result<Arc<Self>, Refusal> {
        let needs = Needs::of(&ruling);
        let Ruling { context, question, decision, findings, .. } = ruling;
        let progress = Progress {
            sandbox: context.sandbox.clone(),
            output: Capture::new(context.gateway.config.audit.capture_output_bytes, &question.operations),
            input_lock: findings.input_lock,
            reservation,
            needs,
            ..Progress::default()
        };
        let makes = |operation: &Operation| matches!(operation, Operation::CreateSandbox(_) | Operation::Snapshot);
        let makes_something = question.operations.iter().any(makes);
        let files = FileUse::of(&question);
        let effect = Effect::of(&question.operations, findings.lives_for);
        let ssh = question.operations.iter().find_map(|operation| match operation {
            Operation::Exec(exec) => exec.env.get(GIT_SSH).cloned(),
            _ => None,
        });
        let takes_input = question.operations.into_iter().find_map(|operation| match operation {
            Operation::Exec(exec) if exec.interactive && decision.opens_shell => Some(TakesInput::Commands(exec)),
            Operation::Exec(exec) if exec.interactive => Some(TakesInput::Data),
            _ => None,
        });
        Ok(Arc::new(Self {
            id,
            began: Instant::now(),
            provider: context.provider()?.clone(),
            makes_something,
            programs: decision.programs,
            ssh,
            takes_input,
            guarded: findings.guarded,
            files,
            effect,
            moved: Arc::default(),
            progress: Mutex::new(progress),
            _counted: context.gateway.calls.token(),
            context,
        }))
    }

    pub fn failed(&self, cause: &Refusal) {
        let mut progress = self.progress.lock();
        progress.in_doubt |= cause.kind != Kind::Unavailable;
        progress.outcome.error.get_or_insert_with(|| cause.message.clone());
    }

    pub(super) fn recorded(&self) {
        self.progress.lock().is_recorded = true;
        self.context.origin.trace.recorded();
    }

    pub(super) fn sandbox(&self) -> Result<OpenSandbox, Refusal> {
        self.progress.lock().sandbox.clone().ok_or_else(|| Refusal::failed("the call has no sandbox"))
    }

    pub(super) async fn edit(&self, edit: impl FnMut(&mut SandboxRecord, &mut Vault) + Send) -> Result<(), Refusal> {
        let vaults = &self.context.gateway.vaults;
        let record = vaults.edit(&self.sandbox()?.record, edit).await.map_err(after_the_fact)?;
        self.progress.lock().sandbox = Some(vaults.open(record)?);
        Ok(())
    }

    /// For a token that the gateway issues to this call's agent.
    pub(super) fn claims(&self, sandbox: Option<&str>, purpose: String) -> Claims {
        Claims {
            purpose,
            account: self.provider.account.name.clone(),
            sandbox: sandbox.map(str::to_owned),
            exec: None,
            ..self.context.principal.claims().clone()
        }
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        let Progress { mut outcome, output, reservation, input_lock, in_doubt, is_recorded, .. } =
            std::mem::take(self.progress.get_mut());
        if !is_recorded {
            outcome.error.get_or_insert_with(|| "the agent disconnected before it was forwarded".into());
        }
        outcome.process.take_if(|_| outcome.exit_code.is_some());
        if let Some(reservation) = reservation
            && in_doubt
            && outcome.sandbox.is_none()
        {
            reservation.let_run_out();
        }
        if let Some(lock) = input_lock {
            settle_input(lock, &outcome, in_doubt);
        }
        // An exec that the agent walked away from runs on, and keeps its credential until that expires.
        if let Some(credentials) = &self.context.gateway.proxy_credentials
            && !in_doubt
        {
            credentials.execs.end(self.id);
        }

        let audit = &self.context.gateway.records.audit;
        outcome.duration_ms = self.began.elapsed().as_millis() as u64;
        outcome.bytes_sent = self.moved.sent.load(Relaxed);
        outcome.bytes_received = self.moved.received.load(Relaxed);
        (outcome.output, outcome.frames) = output.finish(audit.redactor());
        self.context.origin.trace.ended(&self.provider.account.name, &outcome);
        audit.outcome(self.id, outcome);
    }
}

fn settle_input(mut lock: InputLock, outcome: &Outcome, in_doubt: bool) {
    let status = outcome.status.unwrap_or(200);
    if outcome.error.is_none() && status < 400 {
        lock.delivered();
    } else if in_doubt || (outcome.error.is_none() && status >= 500) {
        lock.perhaps_delivered();
    }
}

/// The provider has acted by now, so the call is no longer safe to repeat.
pub(super) fn after_the_fact(refusal: Refusal) -> Refusal {
    Refusal::failed(refusal.message)
}
