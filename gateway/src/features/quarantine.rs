//! A quarantined sandbox takes no call and makes no connection. `upkeep` has its provider do the rest.

use std::sync::Arc;
use std::time::Duration;

use sandgate_adapters::Refusal;
use sandgate_audit::{DecisionRecord, Outcome};
use sandgate_policies::Verdict;
use sandgate_registry::{Quarantine, Registry, SandboxRecord};
use uuid::Uuid;

use crate::state::{ADMINISTRATION, Records};

pub const RULE: &str = "sandgate.quarantine";
pub const REASON: &str = "this sandbox is in quarantine, and only an administrator can release it.";
const LOOK_EVERY: Duration = Duration::from_millis(500);

/// By the registry as it is now: a stream may have held `known` for a long time.
pub fn holds(registry: &Registry, known: &SandboxRecord) -> bool {
    let live = registry.live_sandbox(&known.provider, &known.details.sandbox.id);
    live.as_deref().unwrap_or(known).details.quarantine.is_some()
}

/// Ends once the sandbox is in quarantine.
pub async fn begins(registry: &Registry, known: &SandboxRecord) -> Refusal {
    while !holds(registry, known) {
        tokio::time::sleep(LOOK_EVERY).await;
    }
    Refusal::forbidden(REASON)
}

/// `cause` is the record of the call that the rule matched.
pub async fn by_rule(records: Arc<Records>, sandbox: Arc<SandboxRecord>, rule: String, cause: Uuid) {
    let (id, owner) = (&sandbox.details.sandbox.id, &sandbox.details.sandbox.owner);
    let quarantine = Quarantine::new(format!("rule {rule}"), Some(format!("see the audit record {cause}")));
    let record = DecisionRecord {
        decision: Verdict::Allow,
        policies: vec![rule.clone()],
        sandbox: Some(id.clone()),
        parent: Some(cause),
        ..DecisionRecord::new(owner, ADMINISTRATION, "quarantineSandbox", format!("by rule {rule}"))
    };
    let done = async {
        let durable = records.audit.decision(record)?.committed().await?;
        let stored = records.registry.quarantine(&sandbox, &quarantine).await;
        let error = stored.as_ref().err().map(ToString::to_string);
        records.audit.outcome(durable.id(), Outcome { error, ..Outcome::default() });
        anyhow::Ok(stored?)
    };
    if let Err(error) = done.await {
        tracing::error!(sandbox = id, rule, "cannot quarantine a sandbox: {error:#}");
    }
}
