//! The `sandgate` binary.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    #[cfg(feature = "local")]
    sandgate_local::run_guest_if_asked();
    sandgate::cli::main()
}
