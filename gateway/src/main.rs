//! The `sandgate` binary.

mod admin;
mod cli;
mod config;
mod egress;
mod judge;
mod mcp;
mod pipeline;
mod server;
mod sidecar;
mod state;
mod telemetry;
mod trust;
mod upkeep;
mod upstream;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    #[cfg(feature = "local")]
    sandgate_local::run_guest_if_asked();
    cli::main()
}
