//! Tools for the people who write policies: tests, drafts and proofs.

mod cases;
#[cfg(feature = "prove")]
mod prove;
mod suggest;

pub use cases::{DEMO_AGENT, TestResult, TestRun, run_tests};
#[cfg(feature = "prove")]
pub use prove::{Counterexample, ProveError, prove};
pub use suggest::Draft;
