//! The first generation: Python's `daytona` 0.x, and the JavaScript SDK.

mod code;
mod commands;
pub mod control;
mod network;
mod terminals;

pub fn toolbox() -> axum::Router {
    commands::routes().merge(terminals::routes()).merge(code::routes())
}
