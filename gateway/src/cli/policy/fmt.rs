//! `sandgate policy fmt`

use std::process::ExitCode;

use anyhow::Context;
use sandgate_policies::Sources;
use sandgate_policies::workbench::formatted;
use serde_json::json;

use super::{Common, Directory, answer, print, replace};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    directory: Directory,
    /// Change nothing, and exit 1 if a file would change
    #[arg(long)]
    check: bool,
}

pub fn run(common: &Common, args: &Args) -> anyhow::Result<ExitCode> {
    let directory = args.directory.path().context("name the policy directory to format")?;
    let sources = Sources::read(directory)?;
    let changed = formatted(&sources)?;
    for (name, text) in &changed {
        if !args.check {
            // A link stays a link.
            let path = directory.join(name).canonicalize().with_context(|| format!("cannot find {name}"))?;
            replace(&path, text.as_bytes(), path.metadata()?.permissions())?;
        }
        match (common.json, args.check) {
            (true, _) => print::json(&json!({ "file": name, "written": !args.check })),
            (false, true) => print::line(format_args!("would format {}", print::plain(name))),
            (false, false) => print::line(format_args!("formatted {}", print::plain(name))),
        }
    }
    Ok(answer(changed.is_empty() || !args.check))
}
