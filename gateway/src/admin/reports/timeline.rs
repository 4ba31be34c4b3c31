//! One sandbox's calls in order of time, with each call's parts right after it.

use std::collections::HashMap;

use sandgate_audit::{Activity, Call, Filter, Line, State, Tree, trees};
use sandgate_policies::Verdict;
use sandgate_store::Store;
use serde_json::Value;
use uuid::Uuid;

use super::traffic::listed;
use super::{Table, row};
use crate::admin::Problem;

/// How many of an exec's processes, and of its files, the report lists.
const LISTED_LINES: usize = 50;
const COLUMNS: &[&str] =
    &["time", "action", "summary", "decision", "rules", "state", "exit_code", "duration_ms", "id", "parent", "guard"];

pub async fn table(store: &Store, filter: Filter) -> Result<Table, Problem> {
    if filter.sandbox.is_none() {
        return Err(Problem::invalid("a timeline is of one sandbox: name it"));
    }
    let batches = Filter {
        sandbox: filter.sandbox.clone(),
        since: filter.since,
        until: filter.until,
        scope: filter.scope.clone(),
        ..Filter::default()
    };
    let trees = trees(store, batches).await?;
    let (mut calls, note) = listed(store, filter, |_| true).await?;
    let times: HashMap<_, _> = calls.iter().map(|call| (call.record.id, call.record.time)).collect();
    let parent = |call: &Call| call.record.parent.and_then(|id| Some((*times.get(&id)?, id)));
    calls.sort_by_key(|call| (parent(call).unwrap_or((call.record.time, call.record.id)), parent(call).is_some()));
    let mut rows = Vec::new();
    for call in &calls {
        rows.push(call_row(call));
        rows.extend(trees.get(&call.record.id).map(|tree| activity_row(call.record.id, tree)));
    }
    Ok(Table {
        name: "timeline",
        title: "Sandbox timeline",
        note: format!("Each command is followed by what the guard saw it do, and the connections that it made.{note}"),
        columns: COLUMNS,
        rows,
        bars: &[],
    })
}

fn call_row(Call { record, state, outcome }: &Call) -> Vec<Value> {
    let (exit_code, duration) =
        outcome.as_ref().map(|outcome| (outcome.exit_code, Some(outcome.duration_ms))).unwrap_or_default();
    row![
        record.time,
        record.action,
        record.summary,
        record.decision,
        record.policies,
        state,
        exit_code,
        duration,
        record.id,
        record.parent,
        record.guard
    ]
}

/// All of an exec's batches as one row.
fn activity_row(exec: Uuid, tree: &Tree) -> Vec<Value> {
    let mut text = vec![tree.summary.clone()];
    for lines in [&tree.processes, &tree.files] {
        text.extend(lines.iter().take(LISTED_LINES).map(Line::to_string));
        if lines.len() > LISTED_LINES {
            text.push(format!("… and {} more: sandgate audit query --parent {exec}", lines.len() - LISTED_LINES));
        }
    }
    let (rules, none) = (Vec::<String>::new(), Value::Null);
    row![
        tree.time,
        Activity::ACTION,
        text.join("\n"),
        Verdict::Allow,
        rules,
        State::Ended,
        none,
        none,
        none,
        exec,
        none
    ]
}
