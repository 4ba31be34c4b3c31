//! v2 processes: commands, terminals, shell sessions and code are all kinds of process.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Path;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{StatusCode, Uri};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{code, logs};
use crate::daytona::jobs::{Job, SHELL};
use crate::daytona::{Error, Instance, Reply, Toolbox, number};
use crate::runner::{Command, Env, Exit, Signal, TerminalSize};
use crate::web::{self, Failure};

const SIGNALS: &[(&str, Signal)] = &[
    ("SIGHUP", Signal::HUP),
    ("SIGINT", Signal::INT),
    ("SIGQUIT", Signal::QUIT),
    ("SIGKILL", Signal::KILL),
    ("SIGUSR1", Signal::USR1),
    ("SIGUSR2", Signal::USR2),
    ("SIGTERM", Signal::TERM),
    ("SIGCONT", Signal::CONT),
    ("SIGSTOP", Signal::STOP),
];

pub fn routes() -> Router {
    Router::new()
        .route("/processes", post(create).get(list))
        .route("/processes:kill", post(kill_tagged))
        .route("/processes/{id}", get(show).delete(delete))
        .route("/processes/{id}/wait", get(wait))
        .route("/processes/{id}/stdin", post(input))
        .route("/processes/{id}/signals", post(signal))
        .route("/processes/{id}/resize", post(resize))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct New {
    kind: String,
    argv: Option<Vec<String>>,
    shell_command: Option<String>,
    pub code: Option<String>,
    pub language: Option<String>,
    pub session_id: Option<String>,
    pub cwd: Option<String>,
    pub env: Option<Env>,
    shell: Option<String>,
    login: bool,
    stdin: String,
    terminal: Option<TerminalSize>,
    timeout_ms: Option<u64>,
}

/// The fields of the calls to a running process.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Control {
    data: String,
    encoding: String,
    eof: bool,
    signal: Option<String>,
    escalate_after_ms: Option<u32>,
    escalate_to: Option<String>,
    tag: String,
}

async fn create(Extension(it): Toolbox, uri: Uri, body: Bytes) -> Reply<(StatusCode, Json<Value>)> {
    let new: New = web::parse(&body)?;
    let cwd = it.sandbox.resolve(new.cwd.as_deref().unwrap_or_default());
    let defaults =
        json!({"kind": if new.code.is_some() { "code" } else { "exec" }, "stdin": "closed", "keepLogs": "on_exit_ttl"});
    let mut request = web::merged(web::merged(defaults, web::parse(&body)?), json!({"cwd": cwd}));
    request.as_object_mut().and_then(|fields| fields.remove("env"));
    let job = start(&it, new, request).await?;
    if let Some(milliseconds) = number(&uri, "waitMs") {
        let _ = tokio::time::timeout(Duration::from_millis(milliseconds), job.log.wait()).await;
    }
    let described = describe(&job);
    let inline = web::query(&uri, "logs").map(|_| json!({"logs": logs::page(&job, 0, false)}));
    Ok((StatusCode::CREATED, Json(web::merged(described, inline.unwrap_or_default()))))
}

async fn start(instance: &Instance, new: New, request: Value) -> Reply<Arc<Job>> {
    let (limit, stdin) = (new.timeout_ms.map(Duration::from_millis), new.stdin == "open");
    if let (Some(session), None) = (&new.session_id, &new.code) {
        let has_settings = new.argv.is_some() || new.cwd.is_some() || new.env.is_some() || new.shell.is_some();
        let line = new.shell_command.filter(|_| !has_settings);
        let line = line.ok_or_else(|| Failure::invalid("a command in a session takes no argv, cwd, env or shell"))?;
        let session = instance.jobs.find(session).map_or(session.clone(), |job| job.id.clone());
        let job = Job::new(None, request, Some(session));
        instance.run_in_session(&job, &line, stdin, limit)?;
        return Ok(job);
    }
    let job = Job::new(None, request, None);
    if new.code.is_some() {
        code::run(instance, &job, new)?;
    } else if new.kind == "session" {
        instance.open_session(&job.id, new.cwd, new.env.unwrap_or_default()).await?;
    } else {
        let shell = [new.shell.unwrap_or(SHELL.into())].into_iter().chain(new.login.then(|| "-l".into()));
        let line = new.shell_command.into_iter().flat_map(|line| ["-c".into(), line]);
        let argv = new.argv.unwrap_or_else(|| shell.chain(line).collect());
        let terminal = (new.kind == "pty").then(|| new.terminal.unwrap_or(TerminalSize { cols: 80, rows: 24 }));
        let command = Command { argv, env: new.env.unwrap_or_default(), cwd: new.cwd, stdin, terminal };
        job.start(&instance.sandbox, command, limit).await?;
    }
    instance.jobs.add(&job);
    Ok(job)
}

async fn list(Extension(it): Toolbox, uri: Uri) -> Json<Value> {
    let is_wanted = |process: &Value| {
        let fields = ["state", "kind", "sessionId", "name", "tag"].into_iter();
        fields
            .filter_map(|name| Some((name, web::query(&uri, name)?)))
            .all(|(name, it)| process.get(name) == Some(&it.into()))
    };
    Json(json!({"items": it.jobs.all().iter().map(|job| describe(job)).filter(is_wanted).collect::<Vec<_>>()}))
}

async fn show(Extension(it): Toolbox, Path(id): Path<String>) -> Reply {
    Ok(Json(describe(&*it.jobs.find(&id)?)))
}

async fn delete(Extension(it): Toolbox, Path(id): Path<String>) -> Reply<StatusCode> {
    it.jobs.remove(&it.jobs.find(&id)?.id).await;
    Ok(StatusCode::NO_CONTENT)
}

async fn wait(Extension(it): Toolbox, Path(id): Path<String>, uri: Uri) -> Reply {
    let job = it.jobs.find(&id)?;
    let _ =
        tokio::time::timeout(Duration::from_millis(number(&uri, "timeoutMs").unwrap_or(30_000)), job.log.wait()).await;
    Ok(Json(ending(&job).unwrap_or(json!({"reason": "timed_out"}))))
}

async fn input(Extension(it): Toolbox, Path(id): Path<String>, body: Bytes) -> Reply<StatusCode> {
    let (process, Control { data, encoding, eof, .. }) = (it.jobs.find(&id)?.process().await?, web::parse(&body)?);
    let data = if encoding == "base64" { BASE64_STANDARD.decode(data).map_err(Failure::invalid)? } else { data.into() };
    process.write(&data).await.map_err(|error| Error::coded(StatusCode::CONFLICT, "STDIN_CLOSED", error))?;
    if eof {
        process.close_input().await;
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn signal(Extension(it): Toolbox, Path(id): Path<String>, body: Bytes) -> Reply<StatusCode> {
    let (job, request) = (it.jobs.find(&id)?, web::parse::<Control>(&body)?);
    let named = |name: Option<String>, default| {
        let found = |name: String| SIGNALS.iter().find(|(known, _)| *known == name).map(|(_, signal)| *signal);
        name.map_or(Some(default), found).ok_or_else(|| Failure::unsupported("that signal"))
    };
    let (first, second) = (named(request.signal, Signal::TERM)?, named(request.escalate_to, Signal::KILL)?);
    if job.log.exit().is_some() {
        return Err(Error::coded(StatusCode::CONFLICT, "PROCESS_TERMINAL", "the process has ended"));
    }
    job.signal(first).await;
    if let Some(milliseconds) = request.escalate_after_ms {
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_millis(milliseconds.into())).await;
            job.signal(second).await;
        });
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn kill_tagged(Extension(it): Toolbox, body: Bytes) -> Reply {
    let (tag, mut killed) = (web::parse::<Control>(&body)?.tag, Vec::new());
    for job in it.jobs.all().into_iter().filter(|job| job.text("tag") == Some(&tag) && job.log.exit().is_none()) {
        if job.text("kind") == Some("session") {
            it.jobs.remove(&job.id).await;
        }
        job.signal(Signal::KILL).await;
        killed.push(job.id.clone());
    }
    Ok(Json(json!({"processIds": killed})))
}

async fn resize(Extension(it): Toolbox, Path(id): Path<String>, body: Bytes) -> Reply<StatusCode> {
    it.jobs.find(&id)?.process().await?.resize(web::parse(&body)?)?;
    Ok(StatusCode::NO_CONTENT)
}

pub fn describe(job: &Job) -> Value {
    let ending = ending(job);
    let status = json!({
        "id": job.id, "pid": job.pid(), "createdAt": web::timestamp(job.created), "truncatedHead": false,
        "state": if ending.is_some() { "terminal" } else { "running" },
    });
    web::merged(web::merged(job.request.clone(), status), ending.unwrap_or_default())
}

fn ending(job: &Job) -> Option<Value> {
    Some(match job.log.exit()? {
        Exit::Code(code) => json!({"reason": "exited", "exitCode": code}),
        Exit::Signal(number) => json!({
            "reason": if job.timed_out.is_cancelled() { "timed_out" } else { "signaled" },
            "signal": SIGNALS.iter().find(|(_, signal)| signal.as_raw() == number).map(|(name, _)| name),
        }),
    })
}
