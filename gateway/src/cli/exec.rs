//! `sandgate exec`: runs a command on this machine if the gateway allows it, and reports how it ended.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, bail};
use sandgate_guard_protocol::LAUNCH_VARIABLE;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::caller::{self, Caller};
use super::print;
use super::run::supervise;

/// What a shell answers for a command that it may not run.
const REFUSED: u8 = 126;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    caller: caller::Args,
    /// What policies and the audit log call this machine
    #[arg(long, default_value = "shell", value_name = "NAME")]
    environment: String,
    /// Let the command read standard input, which the gateway does not see
    #[arg(long)]
    stdin: bool,
    /// A line for bash, in place of a program and its arguments
    #[arg(short = 'c', long, env = "SSH_ORIGINAL_COMMAND", hide_env_values = true, allow_hyphen_values = true)]
    line: Option<String>,
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Default, Deserialize)]
struct Answer {
    ticket: Option<String>,
    reason: Option<String>,
    /// The guard's settings, if the gateway has it on.
    guard: Option<Value>,
}

pub async fn run(Args { caller, environment, stdin, line, command }: Args) -> anyhow::Result<ExitCode> {
    let (line, argv) = match line {
        _ if !command.is_empty() => (None, command),
        Some(line) => (Some(line.clone()), vec!["bash".into(), "-c".into(), "--".into(), line]),
        None => bail!("give a command after --, or a line with -c; there is no interactive shell"),
    };
    let cwd = std::env::current_dir().context("cannot tell the working directory")?;
    let question = json!({
        "environment": environment, "home": std::env::var("HOME").ok(), "action": "exec", "interactive": stdin,
        "cwd": cwd.to_str().context("the working directory's name is not UTF-8")?,
        "argv": line.is_none().then_some(&argv), "line": line,
    });
    let caller = Caller::open(caller).await?;
    let (status, answer) = caller.post("/v1/decide?guard=true", question.to_string()).await?;
    let Answer { ticket, reason, guard } = serde_json::from_slice(&answer).unwrap_or_default();
    let Some(ticket) = ticket.filter(|_| status.is_success()) else {
        eprintln!("{}", print::plain(&reason.with_context(|| format!("the gateway answered {status}"))?));
        return Ok(ExitCode::from(REFUSED));
    };

    let ended = async {
        let unpacked = guard.as_ref().map(|_| unpack_guard()).transpose().context("cannot unpack the guard")?;
        let before = unpacked.iter().flat_map(|(_, path)| [path.clone(), "run".into()]);
        let argv: Vec<_> = before.chain(argv).collect();
        supervise(&argv, |process| {
            // bash would run what BASH_ENV names before the line.
            process.env_remove(caller::TOKEN).env_remove("BASH_ENV");
            process.envs(guard.map(|settings| (LAUNCH_VARIABLE, settings.to_string())));
            process.stdin(if stdin { Stdio::inherit() } else { Stdio::null() });
        })
        .await
    };
    let code = ended.await.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        127
    });
    let reported = caller.post("/v1/outcome", json!({"ticket": ticket, "exit_code": code}).to_string()).await;
    if !reported.is_ok_and(|(status, _)| status.is_success()) {
        eprintln!("sandgate: the command's exit code was not recorded");
    }
    Ok(ExitCode::from(code))
}

/// The guard's path, in a directory that lasts as long as the first value.
fn unpack_guard() -> std::io::Result<(TempDir, String)> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("sandgate-guard");
    std::fs::write(&path, sandgate_guard_embedded::BINARY)?;
    std::fs::set_permissions(&path, Permissions::from_mode(0o700))?;
    Ok((directory, path.to_string_lossy().into_owned()))
}
