//! The tamper-evident record of every call. `docs/audit.md` describes the stored format.

mod activity;
mod alerts;
mod capture;
mod chain;
mod checkpoint;
pub mod export;
mod feed;
mod judgement;
mod keys;
mod month;
mod notary;
mod oversized;
mod paging;
mod policy_versions;
mod proof;
mod query;
mod record;
mod redact;
mod retention;
mod rollout;
mod scope;
mod spool;
mod table;
mod tree;
mod verify;
mod writer;

pub use activity::{Activity, Guarded};
pub use alerts::{Acknowledgement, Alert, AlertStatus, Alerts};
pub use capture::{Capture, Frame};
pub use checkpoint::Checkpoint;
pub use feed::{Batch, Feed};
pub use judgement::Judgement;
pub use keys::{Keyring, PublicKey, Signer};
pub use notary::{HEARTBEAT, Notary};
pub use paging::{Page, rows_read};
pub use policy_versions::{highest_serial, policy_sources, save_policy_version};
pub use proof::{export_proof, verify_export};
pub use query::{
    Call, Count, Filter, NO_PERMIT, NOT_DECIDED, State, Steps, count, count_as_enforced, last_calls, page, pages, query,
};
pub use record::{ApprovalNote, DecisionRecord, Outcome, WrittenFile, hosts_of};
pub use redact::{MASK, Redactor, may_mask_value};
pub use retention::{Expired, expired, grant, trusted_time};
pub use rollout::{Release, Replica};
pub use scope::Scope;
pub use spool::Spool;
pub use tree::{Line, Tree, trees};
pub use verify::{Break, Verification, verify};
pub use writer::{AuditLog, Durable, Pending, Unavailable};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the audit store failed: {0}")]
    Store(#[from] sqlx::Error),
    #[error("a stored record cannot be read ({0}); run `sandgate audit verify`")]
    Unreadable(#[from] serde_json::Error),
    #[error("{0}")]
    Invalid(String),
}
