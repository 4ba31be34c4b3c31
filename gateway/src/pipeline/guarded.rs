//! What an exec's guard needs beside decisions: its watch list, and a record of what it reports.

use chrono::Utc;
use sandgate_adapters::Refusal;
use sandgate_audit::{Activity, DecisionRecord, Pending};
use sandgate_guard_protocol::WatchList;
use sandgate_policies::Question;

use super::CallContext;
use super::decide::question;

/// Lasts as long as the exec has a process, so it holds no slot, and outlives its agent's suspension.
pub struct GuardedExec(CallContext);

impl GuardedExec {
    pub fn new(context: CallContext) -> Self {
        Self(CallContext { slot: None, ..context })
    }

    /// By the policies and the registry as they are now. `None` once the sandbox has ended.
    pub fn watch_list(&self) -> Option<WatchList> {
        let (gateway, known) = (&self.0.gateway, self.0.sandbox()?);
        let registry = &gateway.records.registry;
        // A caller's own machine never counts as live.
        let is_proxied = self.0.provider().ok()?.adapter.is_proxied();
        let live = registry.live_sandbox(&known.provider, &known.details.sandbox.id);
        let sandbox = live.or_else(|| (!is_proxied).then(|| known.clone()))?.details.sandbox.clone();
        let id = &self.0.caller().id;
        let is_admitted = registry.enrolment(id).is_some_and(|entry| entry.admits(Utc::now()).is_ok());
        Some(match question(&self.0, Some(sandbox), Vec::new()) {
            Ok(question) if is_admitted => {
                gateway.policies.current().watch_list(&Question { agent: registry.principal(id), ..question })
            }
            _ => WatchList::everything(),
        })
    }

    pub fn record(&self, activity: Activity) -> Result<Pending, Refusal> {
        let context = &self.0;
        let record = DecisionRecord {
            person: context.principal.claims().person.clone(),
            sandbox: context.sandbox.as_ref().map(|sandbox| sandbox.id().to_owned()),
            parent: context.parent,
            policy_version: context.gateway.policies.current().version().to_owned(),
            ..DecisionRecord::activity(&context.caller().id, &context.provider()?.account.name, activity)
        };
        context.gateway.records.audit.decision(record).map_err(Refusal::unavailable)
    }
}
