//! The sequences that every provider needs, and that are unsafe to get wrong. An adapter describes its provider's part of
//! each step, and a driver runs the steps in order.

pub mod build;
pub mod exec;
pub mod firewall;
pub mod guard;
pub mod links;
pub mod owned;
pub mod paths;
pub mod provision;
pub mod refused;
pub mod screen;
pub mod uploads;
pub mod written;
