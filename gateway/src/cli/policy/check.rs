//! `sandgate policy check`

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use sandgate_policies::workbench::DEMO_AGENT;
use sandgate_policies::{Agent, Decision, Exec, Operation, PolicySet, Question, Verdict};
use serde_json::{Value, json};

use super::{Common, Directory, print};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    directory: Directory,
    /// The shell line to decide
    #[arg(long, value_name = "LINE", allow_hyphen_values = true, required_unless_present = "exec_file")]
    exec: Option<String>,
    /// A file of shell lines, one JSON string a line. Exits 0 whatever the decisions
    #[arg(long, value_name = "FILE", conflicts_with = "exec")]
    exec_file: Option<PathBuf>,
    /// The agent that asks, in a sandbox of its own
    #[arg(long, value_name = "ID", default_value = DEMO_AGENT)]
    agent: String,
    /// A group that the agent is in; the registry is not read
    #[arg(long = "group", value_name = "NAME")]
    groups: Vec<String>,
    /// The working directory [default: the user's home, /home/user]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// The user that runs it
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// A variable in the call's environment
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Decide it as under an enforcing guard
    #[arg(long)]
    guarded: bool,
}

pub fn run(common: &Common, args: &Args) -> anyhow::Result<ExitCode> {
    let set = args.directory.load()?;
    let agent =
        Arc::new(Agent { id: args.agent.clone(), groups: args.groups.iter().cloned().collect(), ..Agent::default() });
    for slip in args.groups.iter().filter_map(|group| set.group_slip(group)) {
        eprintln!("warning: {}", print::plain(&slip));
    }
    set.warnings().iter().for_each(|warning| eprintln!("warning: {}", print::plain(&warning.to_string())));
    let decide = |line: &str| {
        let exec = Exec {
            user: args.user.clone(),
            cwd: args.cwd.clone(),
            env: args.env.iter().cloned().collect(),
            ..Exec::line(line)
        };
        set.decide_in_effect(&Question {
            guarded: args.guarded,
            ..Question::new(Arc::clone(&agent), vec![Operation::Exec(exec)])
        })
    };

    if let Some(file) = &args.exec_file {
        for line in read_lines(file).with_context(|| file.display().to_string())? {
            let decision = decide(&line);
            match common.json {
                true => print::json(&to_json(&set, &decision)?),
                false => print::line(format_args!(
                    "{:5}  {}",
                    decision.verdict,
                    print::plain(decision.reason.as_ref().unwrap_or(&line))
                )),
            }
        }
        return Ok(ExitCode::SUCCESS);
    }
    let decision = decide(args.exec.as_deref().unwrap_or(""));
    if common.json {
        print::json(&to_json(&set, &decision)?)
    } else {
        explain(&set, &decision)
    }
    Ok(ExitCode::from(match decision.verdict {
        Verdict::Allow => 0,
        Verdict::Deny => 1,
        Verdict::Ask => 3,
    }))
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

fn read_lines(file: &Path) -> anyhow::Result<Vec<String>> {
    let text = std::fs::read_to_string(file)?;
    let lines = text.trim_start_matches('\u{feff}').lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    lines
        .map(|(at, line)| {
            serde_json::from_str(line).ok().with_context(|| format!("line {} is not one JSON string", at + 1))
        })
        .collect()
}

/// The decision, with each request's `rules`: where its policies are written.
fn to_json(set: &PolicySet, decision: &Decision) -> anyhow::Result<Value> {
    let mut json = serde_json::to_value(decision)?;
    let requests = json.get_mut("requests").and_then(Value::as_array_mut).into_iter().flatten();
    for (fields, request) in requests.filter_map(Value::as_object_mut).zip(&decision.requests) {
        let rules = request.policies.iter().filter_map(|id| Some((id, set.place_of(id)?)));
        fields.insert(
            "rules".into(),
            rules.map(|(id, (file, line))| json!({ "id": id, "file": file, "line": line })).collect(),
        );
    }
    Ok(json)
}

fn explain(set: &PolicySet, decision: &Decision) {
    let places = |ids: &[String]| {
        let rules =
            ids.iter().map(|id| set.place_of(id).map_or(id.clone(), |(file, line)| format!("{id} ({file}:{line})")));
        if ids.is_empty() { "no rule permits it".into() } else { rules.collect::<Vec<_>>().join(", ") }
    };
    match &decision.reason {
        Some(reason) if decision.verdict == Verdict::Allow => {
            print::line(format_args!("allow, in observe mode. If it were enforced: {}", print::plain(reason)))
        }
        Some(reason) => print::line(format_args!("{}: {}", decision.verdict, print::plain(reason))),
        None => print::line(decision.verdict),
    }
    if let Some(advice) = &decision.advice {
        print::line(format_args!("advice: {advice}"));
    }
    if !decision.shadowed.is_empty() {
        print::line(format_args!("matched in shadow mode: {}", places(&decision.shadowed)));
    }
    print::line("");
    decision.requests.iter().for_each(|request| {
        print::line(format_args!("  {:5}  {:10}  {}", request.verdict, request.action, print::plain(&request.part)));
        print::line(format_args!("{:21}{}", "", places(&request.policies)))
    })
}
