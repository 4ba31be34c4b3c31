//! `sandgate policy validate`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use sandgate_policies::workbench::run_tests;
use serde_json::json;

use super::{Common, answer, print, sarif, workspace};
use crate::config::Config;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workspace: workspace::Inputs,
    /// Also write the errors and warnings as SARIF
    #[arg(long, value_name = "FILE")]
    sarif: Option<PathBuf>,
}

pub fn run(common: &Common, args: &Args) -> anyhow::Result<ExitCode> {
    let directory = args.workspace.directory.path();
    if let Some(path) = directory {
        anyhow::ensure!(path.is_dir(), "{} is not a directory", path.display());
    }
    // The tests are read too, though whether they pass is for `policy test` to say.
    let mut loaded = args.workspace.load().and_then(|loaded| run_tests(&loaded.set, &loaded.agents).map(|_| loaded));
    if let Ok(loaded) = &mut loaded {
        // The config says which hosts are inspected. A directory can be checked where there is none that loads.
        let config = Config::find(common.config.as_deref());
        let config = if common.config.is_some() { config? } else { config.unwrap_or_default() };
        loaded.warnings.extend(config.rule_warnings(&loaded.set));
    }
    let (errors, warnings) = match &loaded {
        Ok(loaded) => (&[][..], &loaded.warnings[..]),
        Err(error) => (error.problems(), &[][..]),
    };
    if let Some(out) = &args.sarif {
        let findings = (errors.iter().map(|error| (sarif::ERROR, error.clone())))
            .chain(warnings.iter().map(|warning| (sarif::WARNING, warning.clone())));
        sarif::write(out, directory.map_or(Path::new("."), PathBuf::as_path), &findings.collect::<Vec<_>>())?;
    }
    let set = loaded.as_ref().ok().map(|loaded| &loaded.set);
    if common.json {
        let (version, rules) = (set.map(|set| set.version()), set.map(|set| set.rules().len()));
        print::json(
            &json!({ "valid": set.is_some(), "version": version, "rules": rules, "errors": errors, "warnings": warnings }),
        );
        return Ok(answer(set.is_some()));
    }
    errors.iter().for_each(|error| eprintln!("error:\n{}", error.render()));
    warnings.iter().for_each(|warning| eprintln!("warning:\n{}", warning.render()));
    if let Some(set) = &set {
        print::line(format_args!("{} rules are valid; version {}", set.rules().len(), set.version()));
    }
    Ok(answer(set.is_some()))
}
