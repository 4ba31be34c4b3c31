//! Findings as SARIF 2.1.0, which code hosts show beside the lines of a pull request.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sandgate_policies::Problem;
use serde_json::{Value, json};

const IN_A_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

/// Its id, its level and what it means.
pub type Kind = (&'static str, &'static str, &'static str);

pub const ERROR: Kind = ("invalid-policy", "error", "The policies cannot be loaded");
pub const WARNING: Kind = ("doubtful-policy", "warning", "This is valid, and unlikely to be meant");
pub const FAILED: Kind = ("failed-test", "error", "A policy test fails");
pub const UNCOVERED: Kind = ("untested-rule", "note", "No test covers this rule");

/// A problem's file is in `directory`, unless it is a file of its own such as `agents.yaml`.
pub fn write(out: &Path, directory: &Path, findings: &[(Kind, Problem)]) -> anyhow::Result<()> {
    let kinds: BTreeMap<_, _> = findings.iter().map(|((id, _, meaning), _)| (id, meaning)).collect();
    let rules: Vec<_> =
        kinds.iter().map(|(id, meaning)| json!({"id": id, "shortDescription": {"text": meaning}})).collect();
    let results: Vec<_> = findings.iter().map(|(kind, problem)| result(directory, kind, problem)).collect();
    let log = json!({
        "$schema": "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": {"driver": {"name": "Sandgate", "version": env!("CARGO_PKG_VERSION"), "rules": rules}},
            "columnKind": "unicodeCodePoints",
            "results": results,
        }],
    });
    std::fs::write(out, format!("{log:#}\n")).with_context(|| format!("cannot write {}", out.display()))
}

fn result(directory: &Path, (id, level, _): &Kind, problem: &Problem) -> Value {
    let text = problem.help.as_ref().map_or(problem.message.clone(), |help| format!("{}; {help}", problem.message));
    // SARIF reads `{0}` as a placeholder, and `[text](target)` as a link.
    let text = text.replace('{', "{{").replace('}', "}}").replace("](", "] (");
    let file = [directory.join(&problem.file), PathBuf::from(&problem.file)].into_iter().find(|path| path.exists());
    let region = json!({"startLine": problem.line.filter(|_| file.is_some()).unwrap_or(1), "startColumn": problem.column.unwrap_or(1)});
    let place = json!({"artifactLocation": {"uri": uri(file.as_deref().unwrap_or(directory))}, "region": region});
    json!({"ruleId": id, "level": level, "message": {"text": text}, "locations": [{"physicalLocation": place}]})
}

/// From the working directory, where that holds it, since a code host looks it up in the repository.
fn uri(path: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    let path = path.strip_prefix(&here).or_else(|_| path.strip_prefix(".")).unwrap_or(path);
    let encoded = utf8_percent_encode(&path.to_string_lossy(), IN_A_PATH).to_string();
    if path.is_absolute() { format!("file://{encoded}") } else { encoded }
}
