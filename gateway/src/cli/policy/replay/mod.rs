//! `sandgate policy replay`

mod markdown;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::process::ExitCode;

use chrono::{DateTime, Utc};
use sandgate_audit::DecisionRecord;
use sandgate_policies::{Decision, PolicySet, Verdict};
use serde::Serialize;
use serde_json::json;

use super::history::{History, SHADOW_MODE, stored_set};
use super::{Common, answer, print};
use crate::cli::api::Api;
use crate::cli::time;

const EXAMPLES: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// The policy directory to try
    #[arg(long, value_name = "DIR")]
    policies: PathBuf,
    /// How far back to go: 7d, 12h, or a date
    #[arg(long, value_name = "WHEN", default_value = "7d", value_parser = time::past)]
    since: DateTime<Utc>,
    /// Only this agent's calls
    #[arg(long, value_name = "ID")]
    agent: Option<String>,
    /// Only the calls of agents that were in this group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Print a summary in Markdown, for a pull request
    #[arg(long)]
    markdown: bool,
    /// Exit 1 if any decision would change
    #[arg(long)]
    fail_on_change: bool,
}

/// What a group of changed calls has in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Change {
    agent: String,
    from: Verdict,
    to: Verdict,
    /// The new rules that decide them. None means that no rule permits them.
    policies: Vec<String>,
}

#[derive(Default)]
struct Calls {
    count: u64,
    examples: Vec<Example>,
}

#[derive(Serialize)]
struct Example {
    id: uuid::Uuid,
    action: String,
    summary: String,
    reason: Option<String>,
}

pub async fn run(common: &Common, args: &Args) -> anyhow::Result<ExitCode> {
    let new = PolicySet::load(&args.policies)?;
    let api = Api::open(common).await?;
    let mut history =
        History::new(&api, Some(args.since), &[("agent", args.agent.clone()), ("group", args.group.clone())]);
    let (mut changes, mut old_sets) = (BTreeMap::<Change, Calls>::new(), HashMap::new());
    let (mut replayed, mut inexact) = (0_u64, 0_u64);
    while let Some((record, question)) = history.next().await? {
        replayed += 1;
        let decision = new.decide_in_effect(&question);
        if decision.verdict == record.decision {
            continue;
        }
        if !old_sets.contains_key(&record.policy_version) {
            old_sets.insert(record.policy_version.clone(), stored_set(&api, &record.policy_version).await?);
        }
        // If the old rules now say the same, the difference comes from what the record leaves out.
        let old = old_sets.get(&record.policy_version).and_then(Option::as_ref);
        if record.policies != [SHADOW_MODE]
            && old.is_some_and(|old| old.decide_in_effect(&question).verdict == decision.verdict)
        {
            inexact += 1;
        } else {
            note(&mut changes, record, decision);
        }
    }

    let changed: u64 = changes.values().map(|calls| calls.count).sum();
    let mut summary = format!("{changed} of {replayed} calls would change");
    if inexact > 0 {
        summary +=
            &format!("; {inexact} more differ under their own rules too, as when redaction removed what decided them");
    }
    if args.markdown {
        print::line(markdown::summary(&summary, &changes));
    } else {
        changes.iter().for_each(|(change, calls)| report(common.json, change, calls));
        if common.json { eprintln!("{summary}") } else { print::line(summary) }
    }
    Ok(answer(changed == 0 || !args.fail_on_change))
}

fn note(changes: &mut BTreeMap<Change, Calls>, record: DecisionRecord, decision: Decision) {
    let change =
        Change { agent: record.agent, from: record.decision, to: decision.verdict, policies: decision.policies };
    let calls = changes.entry(change).or_default();
    calls.count += 1;
    if calls.examples.len() < EXAMPLES {
        let DecisionRecord { id, action, summary, .. } = record;
        calls.examples.push(Example { id, action, summary, reason: decision.reason });
    }
}

fn report(is_json: bool, change: &Change, calls: &Calls) {
    let Change { agent, from, to, policies } = change;
    if is_json {
        let Calls { count, examples } = calls;
        return print::json(
            &json!({ "agent": agent, "from": from, "to": to, "loosens": to < from, "policies": policies, "count": count, "examples": examples }),
        );
    }
    let rules = if policies.is_empty() { "no rule permits them".into() } else { policies.join(", ") };
    print::line(print::plain(&format!("{agent}: {} from {from} to {to} ({rules})", calls.count)));
    for Example { id, action, summary, .. } in &calls.examples {
        print::line(print::plain(&format!("  {id}  {action}  {summary:.100}")));
    }
}
