//! A refused command as a run that failed, for an agent whose `refusals` are results. It is on record as refused by now.

use sandgate_adapters::wire::Response;
use sandgate_adapters::{Caller, Kind, Refusal, RefusedRun};
use sandgate_registry::RefusalStyle;

use super::CallContext;
use super::decide::may_inspect;

/// What it takes to answer a call that way.
pub(super) struct Fallback {
    context: CallContext,
    run: RefusedRun,
}

impl Fallback {
    /// `None` if a refusal of this call is an error.
    pub fn new(context: &CallContext, run: Option<RefusedRun>) -> Option<Box<Self>> {
        let run = run.filter(|run| run.is_only_style || context.wants_results())?;
        Some(Box::new(Self { context: context.clone(), run }))
    }

    /// What the SDK should try again stays an error, and so does a call to a sandbox that the agent may not see.
    pub async fn answer(self: Box<Self>, refusal: Refusal) -> Result<Response, Refusal> {
        let Self { context, run } = *self;
        let is_visible = context.sandbox.as_ref().is_none_or(|sandbox| {
            sandbox.facts().owner == context.agent()
                || may_inspect(&context, &context.gateway.policies.current(), sandbox.facts().clone())
        });
        if refusal.kind != Kind::Forbidden || !is_visible {
            return Err(refusal);
        }
        if let Some(sandbox) = context.sandbox().filter(|_| run.has_later_calls()) {
            let keeping = context
                .gateway
                .vaults
                .edit(sandbox, |_, vault| run.keep(context.agent(), &refusal, &mut vault.secrets));
            if keeping.await.is_err() {
                return Err(refusal);
            }
        }
        Ok(run.answer(&refusal))
    }
}

impl CallContext {
    pub(super) fn wants_results(&self) -> bool {
        let own = self.principal.admitted().record.profile.refusals;
        own.unwrap_or(self.gateway.config.refusals) == RefusalStyle::Result
    }
}
