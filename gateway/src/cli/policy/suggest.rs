//! `sandgate policy suggest`

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use chrono::{DateTime, Utc};
use sandgate_policies::workbench::Draft;
use serde_json::json;

use super::history::History;
use super::{Common, print};
use crate::cli::api::Api;
use crate::cli::time;

#[derive(clap::Args)]
pub struct Args {
    /// The agent whose allowed calls to draft from
    #[arg(long, value_name = "ID", required_unless_present = "group")]
    agent: Option<String>,
    /// Draft for a whole group, from the calls of the agents that were in it
    #[arg(long, value_name = "NAME", conflicts_with = "agent")]
    group: Option<String>,
    /// How far back to go: 30d, 12h, or a date [default: all of the log]
    #[arg(long, value_name = "WHEN", value_parser = time::past)]
    since: Option<DateTime<Utc>>,
    /// Write a policy directory here, instead of printing. No file is overwritten
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub async fn run(common: &Common, args: &Args) -> anyhow::Result<ExitCode> {
    let (api, whose) =
        (Api::open(common).await?, args.agent.as_ref().or(args.group.as_ref()).cloned().unwrap_or_default());
    let filter = [("agent", args.agent.clone()), ("group", args.group.clone()), ("decision", Some("allow".into()))];
    let mut draft = if args.group.is_some() { Draft::for_group(&whose)? } else { Draft::new(&whose)? };
    let (mut history, mut calls) = (History::new(&api, args.since, &filter), 0_u64);
    while let Some((_, question)) = history.next().await? {
        draft.allow(&question);
        calls += 1;
    }
    ensure!(calls > 0, "{whose} has no allowed call on record to draft from");

    let (policy, allowlists) = (draft.policy(), draft.allowlists());
    if let Some(directory) = &args.out {
        let lists = allowlists.as_ref().map(|text| ("allowlists.toml".to_owned(), text));
        let files: Vec<_> = lists.into_iter().chain([(format!("{}.cedar", draft.name()), &policy)]).collect();
        write(directory, &files).with_context(|| format!("cannot write the draft to {}", directory.display()))?;
    }
    if common.json {
        print::json(&json!({ "calls": calls, "policy": policy, "allowlists": allowlists }));
    } else if let Some(directory) = &args.out {
        print::line(format_args!("drafted {} from {calls} calls", directory.display()));
    } else {
        // As comments, the lists leave the output a valid .cedar file.
        let lists =
            allowlists.map(|text| format!("\n// allowlists.toml:\n// {}", text.trim_end().replace('\n', "\n// ")));
        print::line(policy + &lists.unwrap_or_default());
    }
    Ok(ExitCode::SUCCESS)
}

fn write(directory: &Path, files: &[(String, &String)]) -> anyhow::Result<()> {
    fs::create_dir_all(directory)?;
    for (name, _) in files {
        ensure!(!directory.join(name).exists(), "{name} is already there");
    }
    Ok(files.iter().try_for_each(|(name, text)| fs::write(directory.join(name), text))?)
}
