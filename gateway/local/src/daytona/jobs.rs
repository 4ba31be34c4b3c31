//! Commands, shell sessions and interpreter contexts, as both generations of the toolbox run them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::extract::ws::{CloseFrame, Message, WebSocket};
use chrono::{DateTime, Utc};
use futures_util::{SinkExt, StreamExt};
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Error, Instance, Notes, Reply};
use crate::runner::{Command, Env, Exit, Interpreter, Log, Process, Sandbox, Signal, random_id};
use crate::web::Failure;

/// By its full path, as the daemon's is, so that a `bash` earlier on the sandbox's `PATH` is not run in its place.
pub const SHELL: &str = "/bin/bash";
/// Finished jobs past this many are forgotten, oldest first.
const MAX_FINISHED: usize = 1000;

/// Runs `$1` with the variables, functions and directory that the session's last command left in the file `$0`.
/// So each command is a process of its own, with its own input, output and exit.
const IN_SESSION: &str = r#"
[ -f "$0" ] && . "$0" 2>/dev/null
trap '{
    set +eux
    for __name in $(compgen -v); do
        case $__name in
        BASH* | EPOCH* | *RANDOM | SECONDS | LINENO | FUNCNAME | DIRSTACK | PIPESTATUS | SHLVL | _ | __name) ;;
        *) declare -p "$__name" ;;
        esac
    done
    declare -f
    printf "cd %q\n" "$PWD"
} 2>/dev/null >"$0"' EXIT
eval "set --; $1"
"#;

/// The same in zsh, for variables and the directory.
const IN_ZSH_SESSION: &str = r#"
. "$0" 2>/dev/null
__state=$0
trap '{ typeset -p ${(k)parameters[(R)scalar]}; printf "cd %q\n" "$PWD"; } 2>/dev/null >"$__state"' EXIT
eval "set --; $1"
"#;

#[derive(Default)]
pub struct Table {
    jobs: Mutex<Vec<Arc<Job>>>,
    sessions: Mutex<BTreeMap<String, Arc<Session>>>,
    pub contexts: Mutex<BTreeMap<String, Arc<Context>>>,
}

pub struct Job {
    pub id: String,
    pub created: DateTime<Utc>,
    /// What the caller asked for, to be echoed.
    pub request: Value,
    pub session: Option<String>,
    pub log: Arc<Log>,
    process: watch::Sender<Option<Arc<Process>>>,
    /// Ends a job that has no process of its own.
    pub interrupted: CancellationToken,
    pub timed_out: CancellationToken,
}

pub struct Session {
    state_file: String,
    pub is_zsh: AtomicBool,
    cwd: Option<String>,
    env: Env,
    last: Mutex<Option<Arc<Log>>>,
}

pub struct Context {
    pub interpreter: Arc<Interpreter>,
    pub env: Env,
    pub created: DateTime<Utc>,
}

impl Table {
    pub fn add(&self, job: &Arc<Job>) {
        let mut jobs = self.jobs.lock();
        if jobs.len() > MAX_FINISHED
            && let Some(oldest) = jobs.iter().position(|it| it.log.exit().is_some())
        {
            jobs.remove(oldest);
        }
        jobs.push(job.clone());
    }

    pub fn all(&self) -> Vec<Arc<Job>> {
        self.jobs.lock().clone()
    }

    pub fn find(&self, id: &str) -> Reply<Arc<Job>> {
        let found = self.jobs.lock().iter().rfind(|it| it.id == id || it.text("name") == Some(id)).cloned();
        found.ok_or_else(|| Error::coded(StatusCode::NOT_FOUND, "PROCESS_NOT_FOUND", format!("no process {id}")))
    }

    pub fn session(&self, id: &str) -> Reply<Arc<Session>> {
        self.sessions.lock().get(id).cloned().ok_or_else(|| no_session(id))
    }

    pub fn session_ids(&self) -> Vec<String> {
        self.sessions.lock().keys().cloned().collect()
    }

    pub fn context(&self, id: &str) -> Reply<Arc<Context>> {
        self.contexts.lock().get(id).cloned().ok_or_else(|| no_session(id))
    }

    pub async fn remove_context(&self, id: &str) -> Reply<()> {
        self.context(id)?.interpreter.reset().await;
        self.contexts.lock().remove(id);
        Ok(())
    }

    /// Ends and forgets a job, or a session with its commands.
    pub async fn remove(&self, id: &str) {
        self.sessions.lock().remove(id);
        let is_gone = |job: &mut Arc<Job>| job.id == id || job.session.as_deref() == Some(id);
        let gone: Vec<_> = self.jobs.lock().extract_if(.., is_gone).collect();
        for job in gone {
            job.signal(Signal::KILL).await;
        }
    }

    pub fn clear(&self) {
        self.jobs.lock().clear();
        self.sessions.lock().clear();
        self.contexts.lock().clear();
    }
}

impl Instance {
    pub async fn open_session(&self, id: &str, cwd: Option<String>, env: Env) -> Reply<()> {
        if self.jobs.session(id).is_ok() {
            return Err(Failure::conflict(format!("session {id} already exists")).into());
        }
        let state_file = self.sandbox.resolve(&format!(".daytona/sessions/{}", random_id(12)));
        self.sandbox.write(&state_file, BTreeMap::new(), tokio::io::empty()).await?;
        self.jobs.sessions.lock().insert(
            id.into(),
            Arc::new(Session { state_file, is_zsh: false.into(), cwd, env, last: Mutex::default() }),
        );
        Ok(())
    }

    /// Queues `line` behind the session's earlier commands.
    pub fn run_in_session(&self, job: &Arc<Job>, line: &str, stdin: bool, limit: Option<Duration>) -> Reply<()> {
        let session = self.jobs.session(job.session.as_deref().unwrap_or_default())?;
        let (shell, script) =
            if session.is_zsh.load(Ordering::Relaxed) { ("zsh", IN_ZSH_SESSION) } else { (SHELL, IN_SESSION) };
        let argv = [shell, "-c", script, &session.state_file, line].map(String::from).into();
        let command = Command { argv, env: session.env.clone(), cwd: session.cwd.clone(), stdin, terminal: None };
        let earlier = session.last.lock().replace(job.log.clone());
        self.jobs.add(job);
        let (job, sandbox) = (job.clone(), self.sandbox.clone());
        tokio::spawn(async move {
            if let Some(earlier) = earlier {
                earlier.wait().await;
            }
            if job.interrupted.is_cancelled() {
                job.log.finish(Exit::Signal(Signal::KILL.as_raw()));
            } else if let Err(Error(failure, _)) = job.start(&sandbox, command, limit).await {
                job.log.push(Log::STDERR, failure.message);
                job.log.finish(Exit::Code(127));
            }
        });
        Ok(())
    }

    /// The context of that name, made if it is new.
    pub fn open_context(&self, id: &str, cwd: Option<&str>, env: Env) -> Arc<Context> {
        let interpreter = Interpreter::new(self.sandbox.clone(), cwd.unwrap_or_default());
        let fresh = Arc::new(Context { interpreter, env, created: Utc::now() });
        self.jobs.contexts.lock().entry(id.into()).or_insert(fresh).clone()
    }

    /// Runs a command to its end.
    pub async fn run(&self, command: Command, limit: Option<Duration>) -> Reply<Arc<Log>> {
        let job = Job::new(None, Value::Null, None);
        job.start(&self.sandbox, command, limit).await?;
        job.log.wait().await;
        if job.timed_out.is_cancelled() {
            return Err(Error::coded(
                StatusCode::REQUEST_TIMEOUT,
                "PROCESS_EXECUTION_TIMEOUT",
                "the command timed out",
            ));
        }
        Ok(job.log.clone())
    }
}

impl Job {
    pub fn new(id: Option<String>, request: Value, session: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            id: id.unwrap_or_else(|| format!("prc_{}", random_id(20))),
            created: Utc::now(),
            request,
            session,
            log: Arc::default(),
            process: watch::Sender::default(),
            interrupted: CancellationToken::new(),
            timed_out: CancellationToken::new(),
        })
    }

    pub fn text(&self, field: &str) -> Option<&str> {
        self.request.get(field)?.as_str()
    }

    pub fn pid(&self) -> Option<u32> {
        self.process.borrow().as_ref().map(|process| process.pid())
    }

    pub async fn start(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        command: Command,
        limit: Option<Duration>,
    ) -> Reply<()> {
        let failed = |error| Error::coded(StatusCode::BAD_REQUEST, "PROCESS_START_FAILED", error);
        let (process, events) = sandbox.spawn(command).await.map_err(failed)?;
        self.process.send_replace(Some(process));
        let job = self.clone();
        tokio::spawn(async move {
            let watchdog = async {
                if let Some(limit) = limit.filter(|limit| !limit.is_zero())
                    && tokio::time::timeout(limit, job.log.wait()).await.is_err()
                {
                    job.timed_out.cancel();
                    job.signal(Signal::KILL).await;
                }
            };
            tokio::join!(job.log.record(events), watchdog);
            // Frees its descriptors.
            job.process.send_replace(None);
        });
        Ok(())
    }

    /// Waits for a queued job to start.
    pub async fn process(&self) -> Reply<Arc<Process>> {
        let mut process = self.process.subscribe();
        let started = async { process.wait_for(Option::is_some).await.ok().and_then(|it| it.clone()) };
        let process = tokio::select! {
            biased;
            _ = self.log.wait() => None,
            process = started => process,
        };
        process.ok_or_else(|| Error::coded(StatusCode::CONFLICT, "PROCESS_TERMINAL", "the process has ended"))
    }

    pub async fn signal(&self, signal: Signal) {
        self.interrupted.cancel();
        let process = self.process.borrow().clone();
        if let Some(process) = process {
            let _ = process.signal(signal).await;
        }
    }

    /// Joins a WebSocket to the job's terminal. Gives the exit, unless the caller leaves first.
    pub async fn attach(&self, socket: &mut WebSocket, cursor: u64, notes: &Notes) -> Option<Exit> {
        let (mut outgoing, mut incoming) = socket.split();
        let mut output = std::pin::pin!(self.log.follow(cursor).map(|frame| Ok(Message::Binary(frame.data))));
        let input = async {
            while let Some(Ok(message)) = incoming.next().await {
                if let Message::Text(_) | Message::Binary(_) = message {
                    let typed = message.into_data();
                    if notes.message(&typed).is_ok()
                        && let Ok(process) = self.process().await
                    {
                        let _ = process.write(&typed).await;
                    }
                }
            }
        };
        tokio::select! {
            _ = outgoing.send_all(&mut output) => self.log.exit(),
            () = input => None,
        }
    }
}

pub fn shell(line: &str) -> Vec<String> {
    [SHELL, "-c", line].map(String::from).into()
}

pub fn require_python(language: Option<&str>) -> Result<(), Failure> {
    match language {
        None | Some("python") => Ok(()),
        Some(other) => Err(Failure::unsupported(format!("the language '{other}': its interpreter runs Python only"))),
    }
}

/// Waits for the other side's answer, so that it gets to read everything.
pub async fn close(mut socket: WebSocket, code: u16, reason: String) {
    let _ = socket.send(Message::Close(Some(CloseFrame { code, reason: reason.into() }))).await;
    let drained = async { while let Some(Ok(_)) = socket.recv().await {} };
    let _ = tokio::time::timeout(Duration::from_secs(5), drained).await;
}

fn no_session(id: &str) -> Error {
    Error::coded(StatusCode::NOT_FOUND, "SESSION_NOT_FOUND", format!("no session {id}"))
}
