//! Whether what a call runs will be under the guard. Policy is told, so this is settled before the decision.

use sandgate_adapters::Intent;
use sandgate_audit::Guarded;
use sandgate_guard_protocol::Presence;
use sandgate_policies::Operation;

use crate::config::GuardMode;
use crate::features::guard;
use crate::pipeline::{CallContext, Provider};

#[derive(Default)]
pub struct Cover {
    /// For the record. `None` if the guard is off, or the call runs nothing.
    pub guarded: Option<Guarded>,
    /// Why the call is refused, whatever policy says.
    pub objection: Option<String>,
}

pub fn cover(context: &CallContext, provider: &Provider, intent: &Intent, operations: &[Operation]) -> Cover {
    let under = match context.gateway.config.guard.mode {
        GuardMode::Off => return Cover::default(),
        GuardMode::Observe => Guarded::Observe,
        GuardMode::Enforce => Guarded::Enforce,
    };
    let runs = intent.takes_guard
        || operations.iter().any(|operation| matches!(operation, Operation::Exec(_) | Operation::RunCode { .. }));
    let mut objection = guard::reserved_variable(operations);
    if let Some(files) = context.guarded_files(context.sandbox()) {
        objection = objection.or_else(|| files.off_limits(operations));
    }
    let guarded = match (why_missing(context, provider), &intent.input) {
        _ if !runs && intent.input.is_none() => return Cover { guarded: None, objection },
        // A guard would ask on behalf of an agent, and policy does not apply to these calls.
        _ if context.principal.mandate().is_some() => Guarded::Unguarded,
        (Some(why), _) => {
            if runs && under == Guarded::Enforce && !provider.account.accept_gaps.contains(guard::GAP) {
                objection = Some(guard::missing(&provider.account.name, why));
            }
            Guarded::Unguarded
        }
        (None, Some(input)) => {
            let process = context.sandbox.as_ref().and_then(|sandbox| sandbox.vault.guard_of(&input.process));
            process.unwrap_or(Guarded::Unguarded)
        }
        // A caller's own machine is a sandbox only from its first call on. A proxied call with none is making one.
        (None, None) if intent.takes_guard && (context.sandbox.is_some() || provider.adapter.is_proxied()) => under,
        (None, None) => Guarded::Unguarded,
    };
    Cover { guarded: Some(guarded), objection }
}

fn why_missing<'a>(context: &'a CallContext, provider: &Provider) -> Option<&'a str> {
    match context.sandbox().map(|sandbox| &sandbox.details.guard) {
        // A caller of the decision API runs its own commands.
        _ if !provider.adapter.is_proxied() => None,
        _ if provider.adapter.guest().is_none() => Some("the gateway cannot install it at this provider"),
        _ if !provider.uses_egress_proxy => Some("it needs the egress port, and the account has egress_proxy = false"),
        Some(None) => Some("the sandbox was made before the guard was turned on"),
        Some(Some(Presence::Missing { why })) => Some(why),
        Some(Some(Presence::Pending | Presence::Ready(_))) | None => None,
    }
}
