//! `sandgate policy draft`: a Cedar rule and its tests from plain words, checked and printed. It writes no file.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use sandgate_policies::workbench::run_tests;
use sandgate_policies::{PolicySet, SCHEMA, Sources};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Common, judged, print};
use crate::features::judge::read;

const TRIES: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// What the rule should say
    words: String,
}

#[derive(Serialize, Deserialize)]
struct Draft {
    cedar: String,
    tests: String,
}

pub async fn run(common: &Common, Args { words }: &Args) -> anyhow::Result<ExitCode> {
    let judge = judged::open(common).await?;
    let mut messages = vec![("system", include_str!("draft.txt").replace("{schema}", SCHEMA)), ("user", words.clone())];
    let mut fault = String::new();
    for _ in 0..TRIES {
        let so_far: Vec<_> = messages.iter().map(|(role, text)| (*role, text.as_str())).collect();
        let fields = json!({"cedar": {"type": "string"}, "tests": {"type": "string"}});
        let answer =
            judge.complete(&so_far, fields, Duration::from_secs(300)).await.context("the model did not answer")?;
        match check(&answer) {
            Ok(draft) if common.json => print::json(&json!(draft)),
            Ok(Draft { cedar, tests }) => {
                let text = format!(
                    "// A model's draft. It is valid and passes its own tests; read it before you use it.\n{}\n\n# tests/draft.toml\n{}",
                    cedar.trim(),
                    tests.trim()
                );
                text.lines().for_each(|line| print::line(print::plain(line)));
            }
            Err(error) => {
                fault = format!("{error:#}");
                messages.extend([
                    ("assistant", answer),
                    ("user", format!("That is wrong: {fault:.2000}\nAnswer again, corrected.")),
                ]);
                continue;
            }
        }
        return Ok(ExitCode::SUCCESS);
    }
    bail!("the model gave no valid draft in {TRIES} tries. The last one's fault: {}", print::plain(&fault))
}

fn check(answer: &str) -> anyhow::Result<Draft> {
    let draft: Draft = read(answer).context("the answer is not a JSON object with cedar and tests")?;
    let files =
        [("packs.toml", "packs = ['baseline']"), ("draft.cedar", &draft.cedar), ("tests/draft.toml", &draft.tests)];
    let set = PolicySet::from_sources(Sources::from_files(files)?)?;
    ensure!(set.rules().iter().any(|rule| rule.file == "draft.cedar"), "cedar holds no rule");
    let run = run_tests(&set, &[])?;
    if let Some((test, failure)) = run.results.iter().find_map(|result| Some((&result.name, result.failure.as_ref()?)))
    {
        bail!("the test `{test}` fails: {failure}");
    }
    ensure!(run.uncovered.is_empty(), "no test covers {}", run.uncovered.join(", "));
    Ok(draft)
}
