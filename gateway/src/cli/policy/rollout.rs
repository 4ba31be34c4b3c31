//! `sandgate policy push`, `status` and `rollback`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Common, answer, print};
use crate::admin::{Push, Rollback};
use crate::cli::api::Api;

const POLL: Duration = Duration::from_millis(100);
const LISTED_RELEASES: usize = 10;

#[derive(clap::Args)]
pub struct PushArgs {
    /// A file from `policy bundle`
    bundle: PathBuf,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct RollbackArgs {
    /// A release's number, from `policy status` [default: the one that was in force before]
    #[arg(long, value_name = "RELEASE")]
    to: Option<i64>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct Options {
    /// For the record
    #[arg(long)]
    reason: Option<String>,
    /// How long to wait for every replica to load it
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    wait: Duration,
}

#[derive(Serialize, Deserialize)]
struct Status {
    release: Value,
    in_step: bool,
    replicas: Vec<Value>,
}

pub async fn push(common: &Common, PushArgs { bundle, options }: PushArgs) -> anyhow::Result<ExitCode> {
    ensure!(
        !bundle.is_dir(),
        "{} is a directory; sign it with `sandgate policy bundle`, and push that file",
        bundle.display()
    );
    let text = std::fs::read_to_string(&bundle).with_context(|| format!("cannot read {}", bundle.display()))?;
    let push = Push { bundle: text, reason: options.reason };
    release(common, "/v1/policies/releases", &push, options.wait).await
}

pub async fn roll_back(common: &Common, RollbackArgs { to, options }: RollbackArgs) -> anyhow::Result<ExitCode> {
    release(common, "/v1/policies/rollbacks", &Rollback { to, reason: options.reason }, options.wait).await
}

pub async fn status(common: &Common) -> anyhow::Result<ExitCode> {
    let api = Api::open(common).await?;
    let status: Status = api.get("/v1/policies/status").await?;
    let releases =
        if common.json { Vec::new() } else { api.list("/v1/policies/releases", &[], LISTED_RELEASES).await? };
    if !releases.is_empty() {
        let columns = [
            ("RELEASE", "/number"),
            ("VERSION", "/version"),
            ("RESTORES", "/restores"),
            ("TIME", "/time"),
            ("BY", "/person"),
            ("REASON", "/reason"),
        ];
        print::list(false, &shortened(releases), &columns);
        print::line("");
    }
    Ok(show(common, status))
}

async fn release(common: &Common, path: &str, body: &impl Serialize, wait: Duration) -> anyhow::Result<ExitCode> {
    let api = Api::open(common).await?;
    let made: Value = api.send(Method::POST, path, body).await?;
    print::warnings(&made);
    let (number, began) = (made.pointer("/release/number").cloned().unwrap_or_default(), Instant::now());
    if !common.json {
        print::line(format_args!("made release {number}\n"));
    }
    loop {
        let status: Status = api.get("/v1/policies/status").await?;
        if status.in_step || began.elapsed() >= wait {
            return Ok(show(common, status));
        }
        tokio::time::sleep(POLL).await;
    }
}

fn show(common: &Common, status: Status) -> ExitCode {
    let code = answer(status.in_step);
    if common.json {
        print::json(&json!(status));
    } else if status.replicas.is_empty() {
        print::line("No replica is running.");
    } else {
        let columns = [("REPLICA", "/name"), ("VERSION", "/version"), ("RELEASE", "/release"), ("SEEN", "/seen")];
        print::list(false, &shortened(status.replicas.clone()), &columns);
        for replica in &status.replicas {
            let text = |name| replica.get(name).and_then(Value::as_str).map(print::plain);
            if let Some((name, problem)) = text("name").zip(text("problem")) {
                print::line(format_args!("{name} has refused newer policies: {problem}"));
            }
        }
        print::line(if status.in_step { "The replicas are in step." } else { "The replicas are NOT in step." });
    }
    code
}

fn shortened(mut items: Vec<Value>) -> Vec<Value> {
    for version in items.iter_mut().filter_map(|item| item.get_mut("version")) {
        *version = format!("{:.12}", version.as_str().unwrap_or_default()).into();
    }
    items
}
