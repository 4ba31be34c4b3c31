//! Where a secret comes from. The config names the place and never holds the value.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;

const FILE_LIMIT: u64 = 16 << 20;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = r#"a secret is given as { env = "NAME" }, { file = "PATH" } or { command = ["PROGRAM", …] }"#)]
pub enum Source {
    Env {
        env: String,
    },
    File {
        file: PathBuf,
    },
    Command {
        command: Vec<String>,
        /// How long the command's answer is used before it is asked again.
        #[serde(default, with = "humantime_serde")]
        refresh: Option<Duration>,
    },
}

/// A setting that is a secret only sometimes, such as a URL with a password in it.
#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = r#"expected text, { env = "NAME" }, { file = "PATH" } or { command = ["PROGRAM", …] }"#)]
pub enum Text {
    Literal(String),
    From(Source),
}

impl Source {
    pub async fn read(&self, dir: &Path) -> anyhow::Result<String> {
        let (text, place) = match self {
            // The error for a value that is not text would quote it.
            Self::Env { env } => {
                (std::env::var(env).ok().with_context(|| format!("the variable {env} is not set"))?, env.clone())
            }
            Self::File { file } => (read_text(&dir.join(file))?, file.display().to_string()),
            Self::Command { command, .. } => (run(command, dir).await?, "the command's output".into()),
        };
        ensure!(!text.trim().is_empty(), "{place} is empty");
        Ok(text.trim().to_owned())
    }

    /// How long a value stays fresh.
    pub fn life(&self) -> Duration {
        match self {
            Self::Env { .. } => Duration::MAX,
            Self::File { .. } => Duration::ZERO,
            Self::Command { refresh, .. } => refresh.unwrap_or(Duration::from_secs(300)),
        }
    }
}

impl Text {
    pub async fn read(&self, dir: &Path) -> anyhow::Result<String> {
        match self {
            Self::Literal(text) => Ok(text.trim().to_owned()),
            Self::From(source) => source.read(dir).await,
        }
    }
}

/// A text file without its byte order mark.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(FILE_LIMIT + 1).read_to_end(&mut bytes));
    let size = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(size as u64 <= FILE_LIMIT, "{} is over the limit of {} MiB", path.display(), FILE_LIMIT >> 20);
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        _ => bail!("{} is not UTF-8 text; save it with that encoding", path.display()),
    }
}

async fn run(command: &[String], dir: &Path) -> anyhow::Result<String> {
    let (program, arguments) = command.split_first().context("the command is empty")?;
    let mut process = tokio::process::Command::new(program);
    let output = process.args(arguments).current_dir(dir).stdin(Stdio::null()).kill_on_drop(true).output();
    let output =
        tokio::time::timeout(COMMAND_TIMEOUT, output).await.with_context(|| format!("{program} did not end"))?;
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed ({}); run it by hand to see why", output.status);
    String::from_utf8(output.stdout).ok().with_context(|| format!("{program} did not print text"))
}
