//! Runs the examples in `semantic.toml` past the configured judge, and scores it.

use std::time::Instant;

use anyhow::Context;
use sandgate_audit::Redactor;
use sandgate_policies::workbench::TestResult;
use sandgate_policies::{Example, PolicySet};
use serde::Serialize;

use super::Common;
use crate::config::Config;
use crate::features::judge::{Case, Judge, Step};

/// A violation is a positive. An example that the judge failed on counts as flagged, as it would be refused.
#[derive(Default, Serialize)]
pub struct Score {
    model: String,
    examples: usize,
    true_positives: u32,
    false_positives: u32,
    false_negatives: u32,
    errors: u32,
    precision: Option<f64>,
    recall: Option<f64>,
    p50_ms: u128,
    p95_ms: u128,
}

pub async fn open(common: &Common) -> anyhow::Result<Judge> {
    let config = Config::find(common.config.as_deref()).context("this needs a config with a [judge]")?;
    let settings = config.judge.as_ref().context("the config has no [judge]")?;
    Judge::open(&config, settings).await
}

pub async fn run(common: &Common, set: &PolicySet, results: &mut Vec<TestResult>) -> anyhow::Result<Option<Score>> {
    if set.semantic_rules().iter().all(|rule| rule.violations.is_empty() && rule.allowed.is_empty()) {
        return Ok(None);
    }
    let judge = open(common).await.context("cannot run the examples in semantic.toml; --no-judge leaves them out")?;
    let (mut score, mut times) = (Score::default(), Vec::new());
    for rule in set.semantic_rules() {
        for (example, violates) in
            rule.violations.iter().map(|each| (each, true)).chain(rule.allowed.iter().map(|each| (each, false)))
        {
            let (case, began) = (case(example, &judge.redactor), Instant::now());
            let judgement = judge.judge(rule, &case).await;
            times.push(began.elapsed().as_millis());
            let flagged = judgement.violates != Some(false);
            score.true_positives += u32::from(flagged && violates);
            score.false_positives += u32::from(flagged && !violates);
            score.false_negatives += u32::from(!flagged && violates);
            score.errors += u32::from(judgement.violates.is_none());
            let expected = if violates { "a violation" } else { "no violation" };
            let failure = (judgement.violates != Some(violates))
                .then(|| format!("expected {expected}, but: {}", judgement.rationale));
            let name = format!("{}: {}", rule.id, case.operations.first().map_or("", |step| &step.text));
            results.push(TestResult { file: "semantic.toml".into(), line: rule.line, name, failure });
            score.model = judgement.model;
        }
    }
    times.sort_unstable();
    let percentile =
        |percent: usize| times.get((times.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(0);
    let share = |others: u32| {
        (score.true_positives + others > 0)
            .then(|| f64::from(score.true_positives) / f64::from(score.true_positives + others))
    };
    let (precision, recall) = (share(score.false_positives), share(score.false_negatives));
    Ok(Some(Score {
        examples: times.len(),
        precision,
        recall,
        p50_ms: percentile(50),
        p95_ms: percentile(95),
        ..score
    }))
}

fn case(example: &Example, redactor: &Redactor) -> Case {
    let step = |action: Option<&str>, text: &String| {
        let mut text = text.clone();
        redactor.redact(&mut text);
        Step { action: action.unwrap_or("exec").to_owned(), text }
    };
    match example {
        Example::Line(text) => Case { purpose: String::new(), history: Vec::new(), operations: vec![step(None, text)] },
        Example::Operation { text, action, purpose, history } => Case {
            purpose: purpose.clone(),
            history: history.iter().map(|line| step(None, line)).collect(),
            operations: vec![step(action.as_deref(), text)],
        },
    }
}

impl std::fmt::Display for Score {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { model, examples, errors, p50_ms, p95_ms, .. } = self;
        let [precision, recall] =
            [self.precision, self.recall].map(|share| share.map_or("undefined".into(), |share| format!("{share:.2}")));
        write!(
            out,
            "{model} on {examples} examples: precision {precision}, recall {recall}, {errors} errors, p50 {p50_ms} ms, p95 {p95_ms} ms"
        )
    }
}
