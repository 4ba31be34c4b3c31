//! Answers for a command whose cargo feature is off, so that its user learns why it is missing.

use std::ffi::OsString;

#[derive(clap::Args)]
pub struct Args {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    ignored: Vec<OsString>,
}

pub fn error(feature: &str) -> anyhow::Error {
    anyhow::anyhow!(
        "this command needs the cargo feature `{feature}`, which this build leaves out, as the container image does. \
         `cargo install --locked --path gateway` builds every command"
    )
}
