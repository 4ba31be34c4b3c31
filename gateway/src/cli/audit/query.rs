//! `sandgate audit query`

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde_json::Value;

use super::Filter;
use crate::cli::api::Api;
use crate::cli::print;

const POLL: Duration = Duration::from_millis(500);
/// A record is stamped before its commit, and by its own gateway's clock, so each look goes back this far.
const OVERLAP: Duration = Duration::from_secs(10);
const COLUMNS: [(&str, &str); 9] = [
    ("TIME", "/time"),
    ("AGENT", "/agent"),
    ("SANDBOX", "/sandbox"),
    ("ACTION", "/action"),
    ("DECISION", "/decision"),
    ("RULES", "/policies"),
    ("GUARD", "/guard"),
    ("EXIT", "/exit"),
    ("SUMMARY", "/summary"),
];

#[derive(Default, clap::Args)]
pub struct Query {
    #[command(flatten)]
    filter: Filter,
    /// [default: 100]
    #[arg(long)]
    limit: Option<usize>,
    /// Go on printing calls as they are decided
    #[arg(long, short, conflicts_with = "until")]
    follow: bool,
}

pub async fn run(api: &Api, json: bool, Query { filter, limit, follow }: Query) -> anyhow::Result<()> {
    let mut looked = Utc::now();
    let newest = |filter: Filter, limit| async move {
        let mut calls = api.list("/v1/audit/calls", &filter.pairs(), limit).await?;
        calls.reverse();
        anyhow::Ok(
            calls.into_iter().map(|call| if json { call } else { with_would_be(with_exit(call)) }).collect::<Vec<_>>(),
        )
    };
    let (limit, calls) = (limit.unwrap_or(100), newest(filter.clone(), limit.unwrap_or(100)).await?);
    print::list(json, &calls, &COLUMNS);
    if !follow {
        if let Some(parent) = filter.parent.filter(|_| !json) {
            super::activity::print(api, parent, limit).await?;
        }
        return Ok(());
    }
    let mut seen: BTreeSet<_> = calls.iter().map(place).collect();
    // What the limit left out is not news.
    let floor = (calls.len() == limit).then(|| seen.first().map_or(looked, |(time, _)| *time));
    let mut failing = false;
    loop {
        tokio::time::sleep(POLL).await;
        let (now, mut recent) = (Utc::now(), filter.clone());
        recent.since = [Some(looked - OVERLAP), floor, filter.since].into_iter().flatten().max();
        seen.retain(|(time, _)| Some(*time) >= recent.since);
        match newest(recent, usize::MAX).await {
            Ok(calls) => {
                for call in calls.iter().filter(|call| seen.insert(place(call))) {
                    if json { print::json(call) } else { print::row(call, &COLUMNS) }
                }
                (looked, failing) = (now, false);
            }
            Err(error) if !std::mem::replace(&mut failing, true) => eprintln!("warning: {error:#}; trying again"),
            Err(_) => {}
        }
    }
}

fn place(call: &Value) -> (DateTime<Utc>, String) {
    let text = |name| call.get(name).and_then(Value::as_str).unwrap_or_default();
    (text("time").parse().unwrap_or_default(), text("id").to_owned())
}

/// A refusal that was not enforced is shown beside the decision, with its own rules.
fn with_would_be(mut call: Value) -> Value {
    let text = |pointer| call.pointer(pointer).and_then(Value::as_str);
    let Some((decision, would_be)) = text("/decision").zip(text("/would_be/decision")) else { return call };
    let rules = call.pointer("/would_be/policies").filter(|rules| rules.get(0).is_some()).cloned();
    let shown = [
        ("decision", format!("{decision} (would {would_be})").into()),
        ("policies", rules.unwrap_or("no permit".into())),
    ];
    if let Some(fields) = call.as_object_mut() {
        fields.extend(shown.map(|(name, value)| (name.to_owned(), value)));
    }
    call
}

/// The exit code, or why there is none yet.
fn with_exit(mut call: Value) -> Value {
    let open = call.get("state").filter(|state| ["running", "detached", "unknown"].iter().any(|open| state == open));
    let exit = open.or(call.pointer("/outcome/exit_code")).cloned().unwrap_or_default();
    call.as_object_mut().map(|fields| fields.insert("exit".into(), exit));
    call
}
