//! `sandgate policy test`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use sandgate_policies::workbench::{TestResult, TestRun, run_tests};
use sandgate_policies::{PolicySet, Problem};
use serde_json::json;

use super::workspace::{self, Workspace};
use super::{Common, answer, judged, print, sarif};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workspace: workspace::Inputs,
    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Also write the failures and the untested rules as SARIF
    #[arg(long, value_name = "FILE")]
    sarif: Option<PathBuf>,
    /// Fail if any rule decides no test
    #[arg(long)]
    require_coverage: bool,
    /// Leave out the examples in semantic.toml, which need a [judge]
    #[arg(long)]
    no_judge: bool,
}

pub async fn run(common: &Common, args: &Args) -> anyhow::Result<ExitCode> {
    let directory = args.workspace.directory.path().context("name the policy directory to test")?;
    let Workspace { set, agents, warnings } = args.workspace.load()?;
    warnings.iter().for_each(|warning| eprintln!("warning: {}", print::plain(&warning.to_string())));
    let mut run = run_tests(&set, &agents)?;
    let score = if args.no_judge { None } else { judged::run(common, &set, &mut run.results).await? };
    ensure!(!run.results.is_empty(), "{} has no [[test]] in any tests/*.toml", directory.display());
    let failed = run.results.iter().filter(|result| result.failure.is_some()).count();
    if let Some(file) = &args.junit {
        std::fs::write(file, junit(&run.results, failed))
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    if let Some(out) = &args.sarif {
        sarif::write(out, directory, &findings(&set, &run))?;
    }

    let passed = run.results.len() - failed;
    if common.json {
        print::json(
            &json!({ "passed": passed, "failed": failed, "uncovered": run.uncovered, "tests": run.results, "judge": score }),
        );
    } else {
        for (result, failure) in run.results.iter().filter_map(|result| Some((result, result.failure.as_ref()?))) {
            print::line(format_args!(
                "FAILED {}:{}: {}\n  {}",
                result.file,
                result.line,
                print::plain(&result.name),
                print::plain(failure)
            ));
        }
        for rule in run.uncovered.iter().filter_map(|id| set.rule(id)) {
            print::line(format_args!("no test covers {} ({}:{})", rule.id, rule.file, rule.line));
        }
        if let Some(score) = &score {
            print::line(score);
        }
        print::line(format_args!("{passed} passed, {failed} failed"));
    }
    Ok(answer(failed == 0 && (run.uncovered.is_empty() || !args.require_coverage)))
}

fn findings(set: &PolicySet, run: &TestRun) -> Vec<(sarif::Kind, Problem)> {
    let at = |file: &str, line, message: String| {
        let mut problem = Problem::new(file, message);
        problem.line = Some(line);
        problem
    };
    let failed = run.results.iter().filter_map(|result| {
        Some((sarif::FAILED, at(&result.file, result.line, format!("{}: {}", result.name, result.failure.as_ref()?))))
    });
    let uncovered = run.uncovered.iter().filter_map(|id| set.rule(id));
    failed
        .chain(
            uncovered.map(|rule| (sarif::UNCOVERED, at(&rule.file, rule.line, format!("no test covers {}", rule.id)))),
        )
        .collect()
}

fn junit(results: &[TestResult], failed: usize) -> String {
    let escape = |text: &str| {
        print::plain(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
    };
    let cases = results.iter().map(|result| {
        let (name, file, line) = (escape(&result.name), escape(&result.file), result.line);
        let failure =
            result.failure.as_ref().map(|text| format!("<failure message=\"{}\"/>", escape(text))).unwrap_or_default();
        format!(
            "    <testcase name=\"{name}\" classname=\"{file}\" file=\"{file}\" line=\"{line}\">{failure}</testcase>\n"
        )
    });
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  \
         <testsuite name=\"policies\" tests=\"{}\" failures=\"{failed}\">\n{}  </testsuite>\n</testsuites>\n",
        results.len(),
        cases.collect::<String>(),
    )
}
