//! Builds an image in a sandbox of its own. Any base image stands for this machine's programs, and there is no network.
//! So a copy has to succeed, and a command that fails is only logged.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncReadExt;

use super::{Command, Env, Event, Runner, Sandbox, Signal, Snapshot, Spec, random_id};

const CONTEXT: &str = ".build-context";
const STEP_TIME: Duration = Duration::from_secs(60);
const MOST_LOGGED: usize = 64 << 10;
/// Takes the context, the destination, and the sources, which may be globs.
const COPY: &str = r#"context=$1 to=$2; shift 2; IFS=
for pattern; do for from in "$context"/$pattern; do
    if [ -d "$from" ]; then mkdir -p "$to" && cp -a "$from/." "$to"
    else mkdir -p "$(dirname "$to-")" && cp -a "$from" "$to"; fi || exit
done; done"#;

pub struct Builder {
    sandbox: Arc<Sandbox>,
    directory: String,
    pub env: Env,
    pub log: Vec<String>,
}

impl Builder {
    pub async fn start(runner: &Arc<Runner>, user: &'static str, files: Option<&Snapshot>) -> io::Result<Self> {
        let sandbox = runner.launch(Spec { id: random_id(20), user, env: Env::new(), files }).await?;
        let builder = Self { directory: sandbox.resolve(""), sandbox, env: Env::new(), log: Vec::new() };
        builder.sandbox.make_dir(CONTEXT).await.map(|()| builder)
    }

    /// Adds a tar archive, which may be compressed, to the context.
    pub async fn unpack(&self, archive: &[u8]) -> io::Result<()> {
        let file = self.sandbox.resolve(".build-archive");
        self.sandbox.write(&file, Default::default(), archive).await?;
        self.script(r#"tar -xf "$1" -C "$2" && rm "$1""#, &[&file, &self.sandbox.resolve(CONTEXT)]).await.map(drop)
    }

    pub async fn add(&self, name: &str, mode: u32, contents: &[u8]) -> io::Result<()> {
        self.sandbox.put(&format!("{CONTEXT}/{name}"), mode, contents).await
    }

    pub async fn read(&self, name: &str) -> io::Result<String> {
        let (file, mut text) = (self.sandbox.open(&format!("{CONTEXT}/{name}")).await?, String::new());
        file.take(1 << 20).read_to_string(&mut text).await.map(|_| text)
    }

    pub async fn copy(&self, sources: &[&str], to: &str) -> io::Result<()> {
        self.script(COPY, &[&[&*self.sandbox.resolve(CONTEXT), to], sources].concat()).await.map(drop)
    }

    pub async fn enter(&mut self, directory: &str) -> io::Result<()> {
        let entered = self.script(r#"mkdir -p "$1" && cd "$1" && pwd"#, &[directory]).await?;
        entered.trim_end().clone_into(&mut self.directory);
        Ok(())
    }

    pub async fn run(&mut self, line: &str) {
        let said =
            self.script(line, &[]).await.unwrap_or_else(|error| format!("This failed, and was left out: {error}"));
        self.log.extend([format!("RUN {line}"), said]);
    }

    /// Follows `COPY`, `ADD` and `WORKDIR`, and with `runs` also `RUN`.
    pub async fn follow(&mut self, dockerfile: &str, runs: bool) -> io::Result<()> {
        for line in dockerfile.replace("\\\n", "").lines() {
            let (keyword, rest) = line.trim().split_once(' ').unwrap_or_default();
            let words = serde_json::from_str(rest).ok().or_else(|| shlex::split(rest)).unwrap_or_default();
            let words: Vec<_> = words.iter().map(String::as_str).filter(|word| !word.starts_with("--")).collect();
            match (keyword.to_uppercase().as_str(), &words[..]) {
                ("COPY" | "ADD", [sources @ .., to]) if !rest.contains("--from=") => self.copy(sources, to).await?,
                ("WORKDIR", [directory]) => self.enter(directory).await?,
                ("RUN", _) if runs => self.run(rest).await,
                _ => {}
            }
        }
        Ok(())
    }

    pub async fn finish(&self) -> io::Result<Snapshot> {
        self.sandbox.remove(CONTEXT).await?;
        self.sandbox.snapshot().await
    }

    /// Gives its output, as the error if it fails.
    async fn script(&self, script: &str, arguments: &[&str]) -> io::Result<String> {
        let argv = ["bash", "-c", script, "build"].iter().chain(arguments).map(ToString::to_string).collect();
        let command = Command { argv, env: self.env.clone(), cwd: Some(self.directory.clone()), ..Command::default() };
        let ((process, mut events), mut said) = (self.sandbox.spawn(command).await?, String::new());
        let deadline = tokio::time::Instant::now() + STEP_TIME;
        while let Ok(Some(event)) = tokio::time::timeout_at(deadline, events.recv()).await {
            match event {
                Event::Exit(exit) if exit.code() == 0 => return Ok(said),
                Event::Exit(_) => break,
                Event::Stdout(bytes) | Event::Stderr(bytes) if said.len() < MOST_LOGGED => {
                    said += &String::from_utf8_lossy(&bytes);
                }
                _ => {}
            }
        }
        let _ = process.signal(Signal::KILL).await;
        Err(io::Error::new(io::ErrorKind::InvalidInput, said))
    }
}

impl Drop for Builder {
    fn drop(&mut self) {
        let sandbox = self.sandbox.clone();
        tokio::spawn(async move { sandbox.destroy().await });
    }
}

impl Sandbox {
    /// Writes a file of an image or a mount.
    pub async fn put(self: &Arc<Self>, path: &str, mode: u32, contents: &[u8]) -> io::Result<()> {
        self.write(path, Default::default(), contents).await?;
        if mode & 0o100 != 0 {
            let argv = vec!["chmod".into(), "+x".into(), self.resolve(path)];
            let (_, mut events) = self.spawn(Command { argv, ..Command::default() }).await?;
            while events.recv().await.is_some() {}
        }
        Ok(())
    }
}
