//! `sandgate policy keygen` and `sandgate policy bundle`

use std::fs;
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use sandgate_policies::Bundle;
use sandgate_policies::workbench::run_tests;
use serde_json::json;

use super::workspace::{self, Workspace};
use super::{Common, answer, print, replace};

#[derive(clap::Args)]
pub struct KeygenArgs {
    /// Where to write the secret key. It must not exist yet
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

#[derive(clap::Args)]
pub struct BundleArgs {
    #[command(flatten)]
    workspace: workspace::Inputs,
    /// The secret key, from `policy keygen`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// A gateway refuses a lower serial than it has loaded [default: the time, in milliseconds since 1970]
    #[arg(long, value_parser = clap::value_parser!(u64).range(..=i64::MAX.unsigned_abs()))]
    serial: Option<u64>,
    /// Exit 1, and sign nothing, unless there are tests and they all pass
    #[arg(long)]
    require_tests: bool,
    /// Where to write the bundle
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn keygen(common: &Common, args: &KeygenArgs) -> anyhow::Result<ExitCode> {
    let (secret, public) = Bundle::generate_keys()?;
    let file = fs::File::options().write(true).create_new(true).mode(0o600).open(&args.out);
    file.and_then(|mut file| writeln!(file, "{secret}"))
        .with_context(|| format!("cannot write {}", args.out.display()))?;
    if common.json {
        print::json(&json!({ "public_key": public }))
    } else {
        print::line(public)
    }
    Ok(ExitCode::SUCCESS)
}

pub fn sign(common: &Common, args: &BundleArgs) -> anyhow::Result<ExitCode> {
    args.workspace.directory.path().context("name the policy directory to sign")?;
    let workspace = args.workspace.load()?;
    let (set, failures) = (&workspace.set, test_failures(&workspace, args.require_tests));
    for warning in workspace.warnings.iter().map(ToString::to_string).chain(failures.clone()) {
        eprintln!("warning: {}", print::plain(&warning));
    }
    if args.require_tests && !failures.is_empty() {
        eprintln!("nothing was signed, because of --require-tests");
        return Ok(answer(false));
    }
    let key = fs::read_to_string(&args.key).with_context(|| format!("cannot read {}", args.key.display()))?;
    let serial = args.serial.unwrap_or_else(|| chrono::Utc::now().timestamp_millis().unsigned_abs());
    replace(&args.out, &Bundle::sign(set.sources(), serial, &key)?, fs::Permissions::from_mode(0o644))?;
    match common.json {
        true => print::json(&json!({ "version": set.version(), "serial": serial, "failures": failures })),
        false => print::line(format_args!("signed version {} with serial {serial}", set.version())),
    }
    Ok(ExitCode::SUCCESS)
}

/// What is wrong with the directory's tests.
fn test_failures(Workspace { set, agents, .. }: &Workspace, are_required: bool) -> Vec<String> {
    match run_tests(set, agents) {
        Err(error) => vec![format!("the tests cannot be run: {error}")],
        Ok(run) if are_required && run.results.is_empty() => vec!["there is no test".into()],
        Ok(run) => (run.results.into_iter())
            .filter_map(|it| Some(format!("the test at {}:{} fails: {}: {}", it.file, it.line, it.name, it.failure?)))
            .collect(),
    }
}
