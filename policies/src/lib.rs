//! The vocabulary of operations, and the Cedar engine that decides them.

mod allowlists;
mod bundle;
mod decision;
mod engine;
mod error;
mod exceptions;
mod groups;
mod host;
mod layout;
mod operation;
mod organisation;
mod packs;
mod particulars;
mod path;
mod question;
mod semantic;
mod shell;
mod sources;
mod time;
pub mod workbench;

pub use bundle::Bundle;
pub use decision::{Decision, Request, Severity, Verdict, WouldBe};
pub use engine::floor::RULE as RUNTIME_FLOOR;
pub use engine::outline::Invocation;
pub use engine::{MISSPELT_GROUP, OBSERVE_MODE, PolicySet, Reach, Rights, Rule, SCHEMA};
pub use error::{LoadError, Problem};
pub use exceptions::{Exception, Holder};
pub use host::{Host, HostError, HostPattern};
pub use operation::{Access, Channel, Command, Connect, CreateSandbox, Disclose, Exec, ExecCause, Operation, Own};
pub use particulars::Particulars;
pub use question::{Agent, Auth, Question, Risk, Sandbox};
pub use semantic::{Example, SemanticRule};
pub use shell::{Terminal, Unwrapped, is_about_size, is_staged_input, quote, shape};
pub use sources::Sources;
pub use time::parse_time;
