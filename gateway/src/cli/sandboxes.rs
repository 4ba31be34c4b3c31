//! `sandgate sandboxes`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use http::Method;
use sandgate_adapters::wire::encode;
use serde_json::Value;

use super::api::Api;
use super::{Common, print};
use crate::admin::Instruction;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the live sandboxes
    List {
        /// An agent's id, or a fleet's pattern
        #[arg(long)]
        agent: Option<String>,
        /// Only those in quarantine
        #[arg(long)]
        quarantined: bool,
    },
    /// Show a sandbox with its quarantine and snapshots, even if it has ended
    Show(Name),
    /// Close its network, stop its processes and keep its files. Exits 1 if the provider has not done a part
    Quarantine(Target),
    /// Lift a quarantine, and let the sandbox run on as it was
    Release(Target),
    /// Take a snapshot, and print its id
    Snapshot(Target),
    /// Make a new sandbox for the same agent from a snapshot, and print its id
    Restore {
        #[command(flatten)]
        target: Target,
        /// [default: the latest from before any quarantine]
        #[arg(long, value_name = "ID")]
        snapshot: Option<String>,
        #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
        ttl: Duration,
    },
    /// End a sandbox and delete its files, even if it is in quarantine
    Kill(Target),
}

#[derive(clap::Args)]
pub struct Name {
    id: String,
    /// Its account, if two have a sandbox of this id
    #[arg(long)]
    provider: Option<String>,
}

#[derive(clap::Args)]
pub struct Target {
    #[command(flatten)]
    name: Name,
    /// For the audit log
    #[arg(long)]
    reason: Option<String>,
}

const COLUMNS: [(&str, &str); 8] = [
    ("ID", "/id"),
    ("PROVIDER", "/provider"),
    ("OWNER", "/owner"),
    ("TEMPLATE", "/template"),
    ("CREATED", "/created"),
    ("MARKS", "/marks"),
    ("QUARANTINED", "/quarantine/time"),
    ("STATE", "/state"),
];

pub async fn run(common: &Common, command: Command) -> anyhow::Result<ExitCode> {
    let (api, json) = (Api::open(common).await?, common.json);
    let send = async |target: &Target, verb: &str, given: Instruction| {
        let given = Instruction { reason: target.reason.clone(), ..given };
        let sandbox: Value = api.send(Method::POST, &target.name.path(verb), &given).await?;
        if json {
            print::json(&sandbox);
        }
        anyhow::Ok(sandbox)
    };
    let say = |text: &str| {
        if !json {
            print::line(print::plain(text));
        }
    };
    match command {
        Command::List { agent, quarantined } => {
            let mut sandboxes = api.list("/v1/sandboxes", &[("agent", agent)], usize::MAX).await?;
            sandboxes.retain(|sandbox| !quarantined || sandbox.get("quarantine").is_some());
            print::list(json, &sandboxes, &COLUMNS);
        }
        Command::Show(name) => show(json, api.get(&name.path("")).await?),
        Command::Quarantine(target) => {
            let sandbox = send(&target, "/quarantine", Instruction::default()).await?;
            if !json {
                print_quarantine(&sandbox);
            }
            return Ok(if is_contained(&sandbox) { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Command::Release(target) => {
            send(&target, "/release", Instruction::default()).await?;
            say(&format!("{} is released.", target.name.id));
        }
        Command::Snapshot(target) => {
            let sandbox = send(&target, "/snapshot", Instruction::default()).await?;
            say(snapshots(&sandbox).last().map_or("", |snapshot| text(snapshot, "/id")));
        }
        Command::Restore { target, snapshot, ttl } => {
            let ttl_seconds = Some(ttl.as_secs().try_into()?);
            say(text(&send(&target, "/restore", Instruction { snapshot, ttl_seconds, reason: None }).await?, "/id"));
        }
        Command::Kill(target) => {
            let sandbox = send(&target, "/kill", Instruction::default()).await?;
            ensure!(
                sandbox.get("ended") == Some(&Value::Bool(true)),
                "it has not ended yet. A running gateway keeps trying; its log says what is in the way"
            );
            say(&format!("{} has ended.", target.name.id));
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Name {
    fn path(&self, verb: &str) -> String {
        let query = self.provider.as_ref().map(|name| format!("?provider={}", encode(name))).unwrap_or_default();
        format!("/v1/sandboxes/{}{verb}{query}", encode(&self.id))
    }
}

fn show(json: bool, sandbox: Value) {
    const SHOWN: [&str; 10] =
        ["id", "provider", "owner", "template", "created", "ended", "tags", "marks", "allowed_hosts", "too_wide"];
    if json {
        return print::json(&sandbox);
    }
    print::object(false, &SHOWN.iter().filter_map(|name| Some((*name, sandbox.get(name)?.clone()))).collect());
    if sandbox.get("quarantine").is_some() {
        print::line("");
        print_quarantine(&sandbox);
    }
    if !snapshots(&sandbox).is_empty() {
        print::line("");
        print::list(false, snapshots(&sandbox), &[("SNAPSHOT", "/id"), ("TIME", "/time"), ("TAKEN UNDER", "/rule")]);
    }
}

const PARTS: [(&str, &str); 3] = [("network", "closed"), ("processes", "stopped"), ("files", "kept")];

pub fn print_quarantine(sandbox: &Value) {
    let (id, by) = (text(sandbox, "/id"), text(sandbox, "/quarantine/by"));
    print::line(print::plain(&format!(
        "{id} is in quarantine, by {by}. The gateway refuses its calls and connections."
    )));
    for (part, done) in PARTS {
        let detail = text(sandbox, &format!("/quarantine/{part}/detail"));
        let state = match text(sandbox, &format!("/quarantine/{part}/state")) {
            "done" => format!("{done} {detail}"),
            "pending" => format!("NOT {done} yet: a running gateway sees to it"),
            "failed" => format!("NOT {done} yet, and is tried again: {detail}"),
            _ => format!("NOT {done}: {detail}"),
        };
        print::line(print::plain(format!("  {part:10} {state}").trim_end()));
    }
}

pub fn is_contained(sandbox: &Value) -> bool {
    PARTS.iter().all(|(part, _)| text(sandbox, &format!("/quarantine/{part}/state")) == "done")
}

pub fn is_pending(sandbox: &Value) -> bool {
    PARTS.iter().any(|(part, _)| text(sandbox, &format!("/quarantine/{part}/state")) == "pending")
}

fn snapshots(sandbox: &Value) -> &[Value] {
    sandbox.get("snapshots").and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}
