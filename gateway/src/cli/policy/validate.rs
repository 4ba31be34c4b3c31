//! `sandgate policy validate`

use std::process::ExitCode;

use sandgate_policies::workbench::run_tests;
use serde_json::json;

use super::{Common, Directory, answer, print};

pub fn run(common: &Common, directory: &Directory) -> anyhow::Result<ExitCode> {
    if let Some(path) = directory.path() {
        anyhow::ensure!(path.is_dir(), "{} is not a directory", path.display());
    }
    // The tests are read too, though whether they pass is for `policy test` to say.
    let loaded = directory.load().and_then(|set| run_tests(&set).map(|_| set));
    let (errors, warnings) = match &loaded {
        Ok(set) => (&[][..], set.warnings()),
        Err(error) => (error.problems(), &[][..]),
    };
    let set = loaded.as_ref().ok();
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
