//! Agents, and the sandboxes they own. Calls read an in-memory copy, which follows the store.

mod agents;
mod approvals;
mod follow;
mod history;
mod incidents;
mod leader;
mod names;
mod profile;
mod sandboxes;
mod sessions;
mod usage;

use std::sync::Arc;

use sandgate_store::Store;

pub use agents::{Admitted, AgentRecord, NotAdmitted, Status};
pub use approvals::{Answer, Approval, ApprovalRequest, ApprovalStatus, Response};
pub use incidents::{Order, OrderResult, OrderedTask, Quarantine, Snapshot, Step, StepState};
pub use names::NameClaim;
pub use profile::{McpServer, Profile, RefusalStyle};
pub use sandboxes::{Ready, SandboxDetails, SandboxRecord, TaskClaim};
pub use sessions::Session;
pub use usage::{Bucket, Exceeded, Lease};

pub struct Registry {
    store: Store,
    agents: agents::Agents,
    sandboxes: sandboxes::Sandboxes,
    progress: follow::Progress,
    turns: usage::Turns,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the registry's store failed: {0}")]
    Store(#[from] sqlx::Error),
    #[error("a registry entry cannot be read: {0}")]
    Unreadable(#[from] serde_json::Error),
}

impl Registry {
    /// Reads the agents and the live sandboxes. `follow` keeps them fresh.
    pub async fn load(store: Store) -> Result<Arc<Self>, Error> {
        let (agents, sandboxes, progress, turns) = Default::default();
        let registry = Self { store, agents, sandboxes, progress, turns };
        registry.catch_up().await?;
        Ok(Arc::new(registry))
    }
}
