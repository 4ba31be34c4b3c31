//! A sandbox's quarantine, and the orders by which an administrator has a running gateway act on a sandbox. The
//! command line may have the store and no provider's key, so it asks through the store.

use std::time::Duration;

use chrono::{DateTime, Utc};
use sandgate_store::on_pool;
use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use crate::{Error, Registry, SandboxRecord};

const MOST_SNAPSHOTS: usize = 100;

/// From the moment that it is stored, the gateway refuses every call about the sandbox and every connection from it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quarantine {
    /// A person, or a rule.
    pub by: String,
    pub reason: Option<String>,
    pub time: DateTime<Utc>,
    /// The provider's firewall lets nothing out.
    pub network: Step,
    /// Nothing runs.
    pub processes: Step,
    /// No time-out at the provider takes the files.
    pub files: Step,
}

/// A part of a quarantine that the provider has to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub state: StepState,
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StepState {
    #[default]
    Pending,
    Done,
    /// It is tried again.
    Failed,
    Unsupported,
}

/// A snapshot that the gateway took.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    pub time: DateTime<Utc>,
    /// The gateway's own rule that it was taken under.
    pub rule: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub provider: String,
    pub sandbox: String,
    pub task: OrderedTask,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OrderedTask {
    Snapshot,
    Restore { snapshot: String, ttl_seconds: u32 },
    Release,
}

/// The id of what an order made, or why it failed.
pub type OrderResult = Result<String, String>;

impl Quarantine {
    pub fn new(by: String, reason: Option<String>) -> Self {
        let (network, processes, files) = Default::default();
        Self { by, reason, time: Utc::now(), network, processes, files }
    }

    pub fn has(&self, state: StepState) -> bool {
        [&self.network, &self.processes, &self.files].iter().any(|step| step.state == state)
    }
}

impl Step {
    pub fn is_owed(&self) -> bool {
        matches!(self.state, StepState::Pending | StepState::Failed)
    }
}

impl Registry {
    /// An earlier quarantine stands.
    pub async fn quarantine(
        &self,
        sandbox: &SandboxRecord,
        new: &Quarantine,
    ) -> Result<std::sync::Arc<SandboxRecord>, Error> {
        let set = |record: &mut SandboxRecord| {
            record.details.quarantine.get_or_insert_with(|| new.clone());
            // So that the lanes of upkeep take it at once.
            record.details.task.take_if(|_| sandbox.details.quarantine.is_none());
            Ok(())
        };
        self.edit_sandbox(sandbox, set).await
    }

    pub async fn note_snapshot(&self, sandbox: &SandboxRecord, id: &str, rule: &str) -> Result<(), Error> {
        let add = |record: &mut SandboxRecord| {
            let snapshots = &mut record.details.snapshots;
            snapshots.push(Snapshot { id: id.to_owned(), time: Utc::now(), rule: rule.to_owned() });
            snapshots.drain(..snapshots.len().saturating_sub(MOST_SNAPSHOTS));
            Ok(())
        };
        self.edit_sandbox(sandbox, add).await.map(drop)
    }

    pub async fn give_order(&self, id: &str, order: &Order) -> Result<(), Error> {
        let clock = self.store.clock();
        let forget = AssertSqlSafe(format!("DELETE FROM sandbox_orders WHERE given < {clock} - 86400000000"));
        let insert = AssertSqlSafe(format!("INSERT INTO sandbox_orders VALUES ($1, {clock}, $2, false, NULL)"));
        let order = serde_json::to_string(order)?;
        on_pool!(&self.store, |pool| {
            sqlx::query(forget).execute(pool).await?;
            sqlx::query(insert).bind(id).bind(order).execute(pool).await?;
        });
        Ok(())
    }

    /// Each order goes to one replica, once. One that is older than `life` is left, since nobody waits for it.
    pub async fn take_orders(&self, life: Duration) -> Result<Vec<(String, Order)>, Error> {
        let open = format!("NOT is_taken AND given > {} - {}", self.store.clock(), life.as_micros());
        let any = AssertSqlSafe(format!("SELECT 1 FROM sandbox_orders WHERE {open} LIMIT 1"));
        let take =
            AssertSqlSafe(format!("UPDATE sandbox_orders SET is_taken = true WHERE {open} RETURNING id, request"));
        let rows: Vec<(String, String)> =
            on_pool!(&self.store, |pool| match sqlx::query(any).fetch_optional(pool).await? {
                Some(_) => sqlx::query_as(take).fetch_all(pool).await?,
                None => Vec::new(),
            });
        rows.into_iter().map(|(id, order)| Ok((id, serde_json::from_str(&order)?))).collect()
    }

    pub async fn finish_order(&self, id: &str, result: &OrderResult) -> Result<(), Error> {
        let (statement, result) =
            ("UPDATE sandbox_orders SET result = $2 WHERE id = $1", serde_json::to_string(result)?);
        Ok(on_pool!(&self.store, |pool| sqlx::query(statement).bind(id).bind(result).execute(pool).await.map(drop))?)
    }

    pub async fn order_result(&self, id: &str) -> Result<Option<OrderResult>, Error> {
        let statement = "SELECT result FROM sandbox_orders WHERE id = $1 AND result IS NOT NULL";
        let result: Option<String> =
            on_pool!(&self.store, |pool| sqlx::query_scalar(statement).bind(id).fetch_optional(pool).await?);
        Ok(result.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// False if a gateway has taken it.
    pub async fn withdraw_order(&self, id: &str) -> Result<bool, Error> {
        let statement = "DELETE FROM sandbox_orders WHERE id = $1 AND NOT is_taken";
        Ok(on_pool!(&self.store, |pool| sqlx::query(statement).bind(id).execute(pool).await?.rows_affected() == 1))
    }
}
