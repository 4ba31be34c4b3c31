//! The vocabulary of operations, and the Cedar engine that decides them.

mod allowlists;
mod bundle;
mod decision;
mod engine;
mod error;
mod host;
mod operation;
mod packs;
mod path;
mod question;
mod semantic;
mod shell;
mod sources;
pub mod workbench;

pub use bundle::Bundle;
pub use decision::{Decision, Request, Verdict};
pub use engine::floor::RULE as RUNTIME_FLOOR;
pub use engine::{PolicySet, Reach, Rule, SCHEMA};
pub use error::{LoadError, Problem};
pub use host::{Host, HostError, HostPattern};
pub use operation::{Access, Command, Connect, CreateSandbox, Exec, ExecCause, Operation};
pub use question::{Agent, Auth, Question, Risk, Sandbox};
pub use semantic::{Example, SemanticRule};
pub use shell::Terminal;
pub use sources::Sources;
