//! The second generation: Python's `daytona` 2.x.

mod code;
pub mod control;
mod logs;
mod network;
mod processes;

pub fn toolbox() -> axum::Router {
    processes::routes().merge(logs::routes()).merge(code::routes())
}
