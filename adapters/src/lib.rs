//! Translates each provider's wire format to operations and back. An adapter decides nothing, and reaches the
//! provider only through the [`Link`] that it is given once a call is on record.

mod account;
mod adapter;
mod beam;
mod blocking;
mod codesandbox;
mod daytona;
mod declared;
mod docker;
mod drivers;
mod e2b;
mod external;
mod gateway;
mod google;
mod implicit;
mod internal_calls;
mod listing;
mod microsandbox;
mod modal;
mod names;
mod network;
mod pool;
mod refusal;
mod sprites;
mod tombstone;
mod vercel;
pub mod wire;

use std::sync::Arc;

pub use account::{Account, ApiKey, Site};
pub use adapter::{Adapter, Call, Credential, Description, Forward, Input, Intent, Recognised};
use adapter::{account_wide, manage, publish};
pub use blocking::{LONG_TEXT, off_runtime_if_long};
pub use declared::{Declared, Definition, Trial};
pub use drivers::guard::{Guard, Guest, Inside, Job, Lookup, acts_early, inert};
pub use drivers::links::{LINKS, SIGNER};
pub use drivers::refused::RefusedRun;
pub use gateway::{Caller, ExecHandle, Heartbeat, IssuedLink, Link, NameClaim, NewSandbox, Sandboxes};
pub use internal_calls::{Client, InternalCalls, Ran};
pub use network::{Network, NetworkRequest, Proxy};
pub use pool::{SHAPE, Warm};
pub use refusal::{Kind, Refusal};
pub use {drivers::screen, drivers::written::Written, gateway::Screen};

/// Every adapter, in the order that they are asked to recognise a request. E2B's routes have no prefix, so it is last.
pub fn built_in() -> Vec<Arc<dyn Adapter>> {
    let declared = declared::SHIPPED.iter().map(|adapter| Arc::new(adapter.clone()) as Arc<dyn Adapter>);
    let written: Vec<Arc<dyn Adapter>> = vec![
        Arc::new(external::External),
        Arc::new(codesandbox::CodeSandbox),
        Arc::new(microsandbox::Microsandbox),
        Arc::new(google::Google),
        Arc::new(vercel::Vercel),
        Arc::new(daytona::Daytona),
        Arc::new(modal::Modal::default()),
        Arc::new(docker::Docker),
        Arc::new(sprites::Sprites),
        Arc::new(beam::Beam),
        Arc::new(e2b::E2b),
    ];
    declared.chain(written).collect()
}
