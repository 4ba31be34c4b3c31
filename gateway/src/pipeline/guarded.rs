//! What an exec's guard needs beside decisions: its watch list, and a record of what it reports.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use sandgate_adapters::Refusal;
use sandgate_audit::{Activity, DecisionRecord, Filter, Pending, query};
use sandgate_guard_protocol::{LONGEST_HOLD, WatchList};
use sandgate_policies::{Agent, Question, Sandbox};
use uuid::Uuid;

use super::CallContext;
use super::decide::question;

/// Lasts as long as the exec has a process, so it holds no slot, and outlives its agent's suspension.
pub struct GuardedExec {
    context: CallContext,
    watched: Option<Basis>,
}

/// What a watch list is compiled from. `agent` is `None` while it is not admitted.
#[derive(PartialEq)]
struct Basis {
    policy_version: String,
    agent: Option<Arc<Agent>>,
    sandbox: Arc<Sandbox>,
    owner: Arc<Agent>,
}

impl GuardedExec {
    pub fn new(context: CallContext) -> Self {
        Self { context: CallContext { slot: None, ..context }, watched: None }
    }

    /// By the policies and the registry as they are now, if those have changed since it was last asked for.
    pub fn newer_watch_list(&mut self) -> Result<Option<WatchList>, Refusal> {
        let (context, ended) = (&self.context, || Refusal::failed("its sandbox has ended"));
        let (registry, known) = (&context.gateway.records.registry, context.sandbox().ok_or_else(ended)?);
        // A caller's own machine never counts as live.
        let is_proxied = context.provider()?.adapter.is_proxied();
        let live = registry.live_sandbox(&known.provider, &known.details.sandbox.id);
        let sandbox = live.or_else(|| (!is_proxied).then(|| known.clone())).ok_or_else(ended)?.details.sandbox.clone();
        let (id, policies) = (&context.caller().id, context.gateway.policies.current());
        let is_admitted = registry.standing(id, Utc::now()).is_ok();
        let basis = Basis {
            policy_version: policies.version().to_owned(),
            agent: is_admitted.then(|| registry.principal(id)),
            owner: registry.principal(&sandbox.owner),
            sandbox,
        };
        if self.watched.as_ref() == Some(&basis) {
            return Ok(None);
        }
        let list = match (question(context, Some(basis.sandbox.clone()), Vec::new()), basis.agent.clone()) {
            (Ok(question), Some(agent)) => policies.watch_list(&Question { agent, ..question }),
            _ => WatchList::everything(),
        };
        self.watched = Some(basis);
        Ok(Some(list))
    }

    /// Ends once that call, which may be another replica's, has its outcome or its hold has lapsed.
    pub fn end_of_file_call(&self, call: Uuid) -> impl Future<Output = ()> + use<> {
        let store = self.context.gateway.records.store.clone();
        let sandbox = self.context.sandbox.as_ref().map(|sandbox| sandbox.id().to_owned());
        let filter = Filter { id: Some(call), sandbox, ..Filter::default() };
        let waiting = async move {
            let mut pause = Duration::from_millis(10);
            while !query(&store, &filter, 1).await.is_ok_and(|calls| calls.iter().all(|it| it.outcome.is_some())) {
                tokio::time::sleep(pause).await;
                pause = (2 * pause).min(Duration::from_millis(500));
            }
        };
        async { tokio::time::timeout(LONGEST_HOLD, waiting).await.unwrap_or_default() }
    }

    pub fn record(&self, activity: Activity) -> Result<Pending, Refusal> {
        let context = &self.context;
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
