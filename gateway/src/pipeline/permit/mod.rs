//! A call that is allowed and on record: the adapter's one way to the provider. Dropping it writes the outcome.

mod link;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use http::StatusCode;
use parking_lot::Mutex;
use sandgate_adapters::{Link, Refusal};
use sandgate_audit::{Capture, Outcome};
use sandgate_policies::{Decision, Exec, Operation};
use sandgate_registry::SandboxRecord;
use tokio_util::task::task_tracker::TaskTrackerToken;
use uuid::Uuid;

use super::input::Turn;
use super::quota::Reserved;
use super::record::OnRecord;
use super::scope::{Selected, store_failed};
use super::{Scope, parked};
use crate::state::Provider;
use crate::upstream::Moved;

pub struct Permit {
    pub id: Uuid,
    this: std::sync::Weak<Self>,
    pub scope: Scope,
    pub began: Instant,
    pub(super) makes_something: bool,
    provider: Arc<Provider>,
    programs: BTreeSet<String>,
    /// The exec that takes input later, and whether that input is commands.
    interactive: Option<(Exec, bool)>,
    moved: Arc<Moved>,
    progress: Mutex<Progress>,
    _open: TaskTrackerToken,
}

#[derive(Default)]
struct Progress {
    /// The call's sandbox, or the one that it made, with this call's changes.
    sandbox: Option<Selected>,
    /// A warm pool's sandbox that this call has taken, and has yet to adopt.
    claimed: Option<Arc<SandboxRecord>>,
    outcome: Outcome,
    output: Capture,
    /// The call failed in a way that leaves open whether the provider acted on it.
    in_doubt: bool,
    /// Its record is durable, and its caller was still there to go on.
    released: bool,
    turn: Option<Turn>,
    reserved: Option<Reserved>,
    parked_as: Option<parked::Key>,
}

impl Permit {
    pub(super) fn new(
        _: OnRecord,
        id: Uuid,
        scope: Scope,
        operations: &[Operation],
        decision: Decision,
        turn: Option<Turn>,
        reserved: Option<Reserved>,
    ) -> Result<Arc<Self>, Refusal> {
        let interactive = operations.iter().find_map(|operation| match operation {
            Operation::Exec(exec) if exec.interactive => Some((exec.clone(), decision.opens_shell)),
            _ => None,
        });
        let output = Capture::new(scope.gateway.config.audit.capture_output_bytes, operations);
        let provider = scope.provider()?.clone();
        Ok(Arc::new_cyclic(|this| Self {
            id,
            this: this.clone(),
            began: Instant::now(),
            makes_something: operations
                .iter()
                .any(|operation| matches!(operation, Operation::CreateSandbox(_) | Operation::Snapshot)),
            provider,
            programs: decision.programs,
            interactive,
            moved: Arc::default(),
            progress: Mutex::new(Progress {
                sandbox: scope.sandbox.clone(),
                turn,
                output,
                reserved,
                ..Progress::default()
            }),
            _open: scope.gateway.calls.token(),
            scope,
        }))
    }

    pub(super) fn release(&self) {
        self.progress.lock().released = true;
        self.scope.trace.recorded();
    }

    pub fn answered(&self, status: StatusCode) {
        self.progress.lock().outcome.status = Some(status.as_u16());
    }

    /// An SDK may hang up as soon as it has the exit code, which is no failure.
    pub(super) fn abandoned(&self) {
        if self.progress.lock().outcome.exit_code.is_none() {
            self.failed(&Refusal::failed("the agent disconnected"));
        }
    }

    /// Ties what this call reserved of its agent's quotas to the sandbox that it got.
    pub(super) async fn charge_to(&self, sandbox: &str) -> Result<(), Refusal> {
        let Some(lease) = self.progress.lock().reserved.as_mut().and_then(Reserved::take) else { return Ok(()) };
        self.scope
            .gateway
            .records
            .registry
            .assign_lease(&lease, sandbox)
            .await
            .map_err(store_failed)
            .map_err(after_the_fact)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let Progress { mut outcome, output, in_doubt, released, turn, reserved, .. } =
            std::mem::take(self.progress.get_mut());
        outcome.error =
            outcome.error.or_else(|| (!released).then(|| "the agent disconnected before it was forwarded".into()));
        reserved.filter(|_| in_doubt && outcome.sandbox.is_none()).into_iter().for_each(Reserved::keep);
        let accepted = outcome.error.is_none() && outcome.status.is_none_or(|status| status < 400);
        match turn {
            Some(mut turn) if accepted => turn.delivered(),
            Some(mut turn)
                if in_doubt || outcome.status.is_some_and(|status| status >= 500 && outcome.error.is_none()) =>
            {
                turn.perhaps_delivered()
            }
            _ => {}
        }
        // An exec that the agent walked away from runs on, and keeps its credential until that expires.
        if let Some(egress) = self.scope.gateway.egress.as_ref().filter(|_| !in_doubt) {
            egress.execs.end(self.id);
        }
        outcome.duration_ms = self.began.elapsed().as_millis() as u64;
        (outcome.bytes_sent, outcome.bytes_received) =
            (self.moved.sent.load(Relaxed), self.moved.received.load(Relaxed));
        outcome.output = output.finish(&self.scope.gateway.records.audit);
        self.scope.trace.ended(&self.provider.account.name, &outcome);
        self.scope.gateway.records.audit.outcome(self.id, outcome);
    }
}

/// The provider has acted by now, so the call is no longer safe to repeat.
fn after_the_fact(refusal: Refusal) -> Refusal {
    Refusal::failed(refusal.message)
}
