//! What a call that its provider has accepted tells the gateway about the sandbox.

use chrono::{DateTime, TimeDelta, Utc};
use sandgate_policies::Operation;
use sandgate_registry::SandboxDetails;

use super::Permit;
use crate::features::staged_input;

/// Each number is the seconds from now until the provider ends the sandbox, if the call says.
#[derive(Clone, Copy)]
pub enum Effect {
    None,
    Makes(Option<u64>),
    Pauses,
    Resumes(Option<u64>),
    Extends(Option<u64>),
    /// So it is running, whatever was known of it.
    RunsSomething,
}

impl Effect {
    pub fn of(operations: &[Operation], lives_for: Option<u64>) -> Self {
        match operations.first() {
            Some(Operation::CreateSandbox(create)) => Self::Makes(create.ttl_seconds),
            Some(Operation::Exec(_) | Operation::RunCode { .. }) => Self::RunsSomething,
            Some(Operation::ManageSandbox { verb }) => match verb.as_str() {
                "pause" | "stop" | "archive" => Self::Pauses,
                "resume" | "start" | "restart" => Self::Resumes(lives_for),
                "extend" => Self::Extends(lives_for),
                _ => Self::None,
            },
            _ => Self::None,
        }
    }

    /// Whether the sandbox is paused after it, and when it times out.
    pub fn on(self, details: &SandboxDetails) -> (bool, Option<DateTime<Utc>>) {
        let now = Utc::now();
        let after = |seconds: Option<u64>| now.checked_add_signed(TimeDelta::try_seconds(seconds?.try_into().ok()?)?);
        let still_ahead = details.times_out.filter(|time| *time > now);
        match self {
            Self::None => (details.paused, details.times_out),
            Self::Makes(seconds) => (false, after(seconds.filter(|seconds| *seconds > 0))),
            Self::Pauses => (true, None),
            Self::Resumes(seconds) => (false, after(seconds).max(still_ahead)),
            Self::Extends(seconds) => (details.paused, after(seconds)),
            Self::RunsSomething => (false, still_ahead),
        }
    }
}

impl Permit {
    /// The call has succeeded whether or not this can be stored.
    pub(in crate::pipeline) async fn note_effect(&self) {
        let call = &self.call;
        let Some(sandbox) = call.context.sandbox().filter(|_| !call.makes_something) else { return };
        let staged = call.progress.lock().staged.take();
        let (paused, times_out) = call.effect.on(&sandbox.details);
        if staged.is_none() && (paused, times_out) == (sandbox.details.paused, sandbox.details.times_out) {
            return;
        }
        let noted = Box::pin(call.edit(|record, vault| {
            (record.details.paused, record.details.times_out) = call.effect.on(&record.details);
            staged.iter().for_each(|(file, content)| staged_input::keep(vault, file, content));
        }));
        if let Err(refusal) = noted.await {
            tracing::debug!(call = %self.id(), "cannot note the sandbox's state: {refusal}");
        }
    }
}
