//! What can limit or change a call, beside Cedar. Each feature has its own module and is given only what it needs. None
//! knows of the pipeline, which decides when each is asked.

pub mod approvals;
pub mod auto_suspend;
pub mod decoys;
pub mod firewall;
pub mod guard;
pub mod judge;
pub mod limits;
pub mod marks;
pub mod memory;
pub mod pools;
mod prompts;
pub mod proxy_credentials;
pub mod quarantine;
pub mod quotas;
pub mod running_execs;
pub mod shell_input;
pub mod signed_urls;
pub mod staged_input;
