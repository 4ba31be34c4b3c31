//! The guard as a static binary, for the gateway to carry into sandboxes. It is for the gateway's own architecture.

pub static BINARY: &[u8] = include_bytes!(env!("SANDGATE_GUARD_BINARY"));
