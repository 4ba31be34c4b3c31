//! Builds the guard by itself. It has to be static and small whatever the gateway's own profile is, and Cargo cannot yet
//! say that of one dependency.

use std::env::var;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    for input in ["../src", "../protocol/src", "../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let (target, out) = (var("TARGET")?, PathBuf::from(var("OUT_DIR")?));
    // Shared by `build`, `test` and `clippy`, which each have an OUT_DIR of their own below it.
    let cache = out.ancestors().nth(3).unwrap_or(&out).join("guard");
    let status = Command::new(var("CARGO")?)
        .args(["build", "--quiet", "--manifest-path", "../Cargo.toml", "--profile", "guard", "--target", &target])
        .env("CARGO_TARGET_DIR", &cache)
        .env("CARGO_BUILD_BUILD_DIR", &cache)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err(
            "cannot build the guard. It needs the C library's static archive (libc6-dev, or glibc-static)".into()
        );
    }
    let binary = out.join("sandgate-guard");
    std::fs::copy(cache.join(target).join("guard/sandgate-guard"), &binary)?;
    println!("cargo::rustc-env=SANDGATE_GUARD_BINARY={}", binary.display());
    Ok(())
}
