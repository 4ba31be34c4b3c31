//! Sandgate, the gateway. A module uses only those listed before it, and `tests/gateway/architecture.rs` checks that.

// Foundations: settings, sockets, and what is known of the world.
pub mod config;

pub mod net;

pub mod upstream;

mod telemetry;

mod trust;

pub mod jobs;

pub mod state;

// The centre: what can limit or change a call, and the steps that every call takes.
mod features;

pub mod pipeline;

// The ways in, and the work that goes on beside them.
mod egress;

mod mcp;

pub mod admin;

mod sidecar;

pub mod upkeep;

mod server;

pub mod cli;
