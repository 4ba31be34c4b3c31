//! The pipeline, driven in process over SQLite and a scripted provider.
#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic)]

mod activity;
mod architecture;
mod features;
mod limits;
mod policies;
mod provider;
mod releases;
mod rig;
mod roles;
mod shortcuts;
mod steps;
mod upkeep;
