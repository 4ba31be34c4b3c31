//! An exit code that a later call learns goes on its exec's own record, whichever replica relayed the exec.

use std::sync::Arc;

use chrono::Utc;
use sandgate_adapters::ExecHandle;
use sandgate_audit::{Filter, Outcome, query};

use super::pending::ExecName;
use crate::pipeline::Gateway;

const CHANNEL: &str = "sandgate_exits";
/// How many of the sandbox's latest execs are searched for it.
const SEARCHED: u32 = 200;

impl Gateway {
    pub(super) fn exec_exited(self: &Arc<Self>, name: ExecName, code: i32) {
        if let Some(exec) = self.pending_execs.get(&name) {
            return exec.exited(code);
        }
        if !self.pending_execs.exited(&name) {
            return;
        }
        let gateway = self.clone();
        self.lifecycle.tasks.spawn(async move {
            gateway.records.store.broadcast(CHANNEL, &serde_json::json!([name, code]).to_string()).await;
            if let Err(error) = gateway.amend_outcome(name, code).await {
                tracing::warn!("cannot record an exit code: {error:#}");
            }
        });
    }

    /// For an exec whose outcome was written while it still ran.
    async fn amend_outcome(&self, name: ExecName, code: i32) -> anyhow::Result<()> {
        self.records.audit.flush().await?;
        let (provider, sandbox, action) = (Some(name.account), Some(name.sandbox), Some("exec".into()));
        let execs =
            query(&self.records.store, &Filter { provider, sandbox, action, ..Filter::default() }, SEARCHED).await?;
        let outcomes = execs.into_iter().filter_map(|call| Some((call.record, call.outcome?)));
        let named = outcomes.filter(|(_, outcome)| outcome.process.as_ref() == Some(&name.process));
        if let Some((record, outcome)) = named.max_by_key(|(record, _)| record.time) {
            let duration_ms = (Utc::now() - record.time).num_milliseconds().max(0) as u64;
            let ended = Outcome { exit_code: Some(code), process: None, error: None, duration_ms, ..outcome };
            self.records.audit.outcome(record.id, ended);
        }
        Ok(())
    }

    /// Ends the pending execs whose exits other replicas see, until it is dropped.
    pub async fn hear_exits(self: Arc<Self>) {
        let hear = |message: &str| {
            if let Ok((name, code)) = serde_json::from_str(message)
                && let Some(exec) = self.pending_execs.get(&name)
            {
                exec.exited(code);
            }
        };
        self.records.store.listen(CHANNEL, hear).await;
    }
}
