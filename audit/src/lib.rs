//! The tamper-evident record of every call. `docs/audit.md` describes the stored format.

mod activity;
mod alerts;
mod archive;
mod capture;
mod chain;
mod checkpoint;
mod erase;
pub mod export;
mod feed;
mod hold;
mod judgement;
mod keys;
mod month;
mod notary;
mod notice;
mod oversized;
mod pace;
mod paging;
mod policy_versions;
mod proof;
mod query;
mod record;
mod redact;
mod restore;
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
pub use archive::{Archive, Archived, Extract};
pub use capture::{Capture, Frame};
pub use checkpoint::Checkpoint;
pub use erase::{ERASED, Eraser};
pub use feed::{Batch, Feed};
pub use hold::{hold, holds, release};
pub use judgement::Judgement;
pub use keys::{Keyring, PublicKey, Signer};
pub use month::Period;
pub use notary::{HEARTBEAT, Notary};
pub use notice::{Erasure, Restore};
pub use paging::{Page, rows_read};
pub use policy_versions::{highest_serial, policy_sources, save_policy_version};
pub use proof::{export_proof, verify_export};
pub use query::{
    Call, Count, Filter, NO_PERMIT, NOT_DECIDED, State, Steps, build_text_index, count, count_as_enforced,
    drop_text_index, has_text_index, last_calls, page, pages, query,
};
pub use record::{ApprovalNote, DecisionRecord, Outcome, WrittenFile, hosts_of, time_of_id};
pub use redact::{MASK, Redactor, may_mask_value};
pub use restore::restored;
pub use retention::{Expired, expired, grant, kept_from, trusted_time};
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
    #[error("the archive's storage failed: {0}")]
    Storage(#[from] object_store::Error),
    #[error("the archive is damaged: {0}")]
    Damaged(String),
    #[error("{0}")]
    Invalid(String),
}
