//! Tools for the people who write policies: tests, drafts, formatting and proofs.

mod cases;
mod format;
#[cfg(feature = "prove")]
mod prove;
mod suggest;

pub use cases::{DEMO_AGENT, TestResult, TestRun, run_tests};
pub use format::formatted;
#[cfg(feature = "prove")]
pub use prove::{Counterexample, ProveError, prove, prove_under_ceiling};
pub use suggest::Draft;
