//! `sandgate may`: an agent asks what it may do, or what would become of a line.

use std::process::ExitCode;

use anyhow::bail;
use http::Method;
use serde_json::{Value, json};

use super::caller::{self, Caller};
use super::{Common, print};
use crate::server::enquiry::{CHECK, RIGHTS};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    caller: caller::Args,
    /// A line to try, without running it. Exits 0, 1 or 3 for allow, deny or ask
    #[arg(short = 'c', long, requires = "sandbox", allow_hyphen_values = true)]
    line: Option<String>,
    /// The sandbox to try it in
    #[arg(long, value_name = "ID", requires = "line")]
    sandbox: Option<String>,
    /// The directory that it would start in
    #[arg(long, value_name = "DIR", requires = "line")]
    cwd: Option<String>,
    /// The user that it would run as
    #[arg(long, requires = "line")]
    user: Option<String>,
}

pub async fn run(common: &Common, Args { caller, line, sandbox, cwd, user }: Args) -> anyhow::Result<ExitCode> {
    let caller = Caller::open(caller).await?;
    let trial = json!({"sandbox": sandbox, "command": line, "cwd": cwd, "user": user});
    let (status, answer) = match line {
        Some(_) => caller.post(CHECK, trial.to_string()).await?,
        None => caller.send(Method::GET, RIGHTS, &[], "").await?,
    };
    let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
    if !status.is_success() {
        bail!("the gateway answered {status}. {}", text(&answer, "message"));
    }
    match (common.json, line) {
        (true, _) => print::json(&answer),
        (false, Some(_)) => show(&answer, &["decision", "reason", "advice"]),
        (false, None) => {
            show(&answer, &["agent", "groups", "providers", "templates", "actions", "with_approval", "hosts"]);
            for limit in answer.get("limits").and_then(Value::as_array).into_iter().flatten() {
                print::line(format_args!(
                    "\n{}: {}\n  {}",
                    text(limit, "rule"),
                    text(limit, "reason"),
                    text(limit, "advice")
                ));
            }
        }
    }
    Ok(ExitCode::from(match text(&answer, "decision").as_str() {
        "deny" => 1,
        "ask" => 3,
        _ => 0,
    }))
}

fn show(answer: &Value, fields: &[&str]) {
    for name in fields {
        let value = text(answer, name);
        if !value.is_empty() || *name == "hosts" {
            print::line(format_args!(
                "{:<14} {}",
                name.replace('_', " "),
                if value.is_empty() { "none" } else { &value }
            ));
        }
    }
}

/// A field that is text, or a list of texts.
fn text(object: &Value, name: &str) -> String {
    let value = object.get(name).unwrap_or(&Value::Null);
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    print::plain(&items.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", ")).to_string()
}
