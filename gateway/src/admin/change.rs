//! Every administrative change is on record before it is made, and every export before it is sent.

use std::time::Instant;

use sandgate_audit::{DecisionRecord, Outcome};
use sandgate_policies::Verdict;

use super::{Admin, Administrator, Problem};
use crate::state::ADMINISTRATION;

impl Admin {
    /// Records `action` on `agent`, runs `change`, and records how it went.
    pub async fn change<T>(
        &self,
        by: &Administrator,
        (action, agent, summary): (&str, &str, String),
        change: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        self.recorded(by.allowed(action, agent, summary), change).await
    }

    pub async fn recorded<T>(
        &self,
        record: DecisionRecord,
        change: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        self.records.proof.signer().map_err(Problem::unavailable)?;
        let (id, audit, began) = (record.id, &self.records.audit, Instant::now());
        audit.decision(record).map_err(Problem::unavailable)?.committed().await.map_err(Problem::unavailable)?;
        let result = change.await;
        let (status, error) = result
            .as_ref()
            .map_or_else(|problem| (problem.status.as_u16(), Some(problem.detail.clone())), |_| (200, None));
        audit.outcome(
            id,
            Outcome {
                status: Some(status),
                error,
                duration_ms: began.elapsed().as_millis() as u64,
                ..Outcome::default()
            },
        );
        result
    }

    /// Inside the command line's process, somebody who can only read the database can still export, with no record.
    pub async fn exporting(&self, by: &Administrator, what: String) -> Result<(), Problem> {
        if self.access.is_none() && self.records.proof.signer().is_err() {
            return Ok(());
        }
        let pending = self.records.note(by.allowed("exportAudit", "", what)).map_err(Problem::unavailable)?;
        pending.committed().await.map_err(Problem::unavailable)?;
        self.records.audit.flush().await.map_err(Problem::unavailable)
    }
}

impl Administrator {
    pub(super) fn allowed(&self, action: &str, agent: &str, summary: String) -> DecisionRecord {
        DecisionRecord { decision: Verdict::Allow, reason: None, ..self.refused(action, agent, summary, "") }
    }

    pub(super) fn refused(&self, action: &str, agent: &str, summary: String, reason: &str) -> DecisionRecord {
        DecisionRecord {
            person: Some(self.name.clone()),
            person_groups: self.groups.clone(),
            reason: Some(reason.to_owned()),
            ..DecisionRecord::new(agent, ADMINISTRATION, action, summary)
        }
    }
}
