//! v0 commands and shell sessions.

use std::time::Duration;

use axum::extract::Path;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocketUpgrade};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::daytona::jobs::{self, Job};
use crate::daytona::{Instance, Reply, Toolbox};
use crate::runner::{Command, Env, Exit, Log};
use crate::switches::{Switch, Switches};
use crate::web::{self, Failure};

type Ids = Path<(String, String)>;

pub fn routes() -> Router {
    Router::new()
        .route("/process/execute", post(execute))
        .route("/process/code-run", post(run_code))
        .route("/process/session", post(open).get(list))
        .route("/process/session/{session}", get(show).delete(delete))
        .route("/process/session/{session}/exec", post(execute_in_session))
        .route("/process/session/{session}/command/{id}", get(show_command))
        .route("/process/session/{session}/command/{id}/logs", get(logs))
        .route("/process/session/{session}/command/{id}/input", post(input))
}

/// The fields of every call here.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Request {
    command: String,
    code: String,
    language: String,
    argv: Option<Vec<String>>,
    cwd: Option<String>,
    envs: Option<Env>,
    timeout: Option<u32>,
    session_id: String,
    run_async: Option<bool>,
    r#async: Option<bool>,
    data: String,
}

async fn execute(Extension(it): Toolbox, Extension(switches): Extension<Switches>, body: Bytes) -> Reply {
    let request: Request = web::parse(&body)?;
    // The daemon prefers zsh, and gives it the line as input (`daemon/pkg/common/get_shell.go`, `process/execute.go`).
    let argv = match switches.is_on(Switch::DaytonaZsh) {
        true => ["sh", "-c", r#"printf %s "$0" | zsh"#, &request.command].map(String::from).into(),
        false => jobs::shell(&request.command),
    };
    run(&it, argv, request).await
}

async fn run_code(Extension(it): Toolbox, body: Bytes) -> Reply {
    let mut request: Request = web::parse(&body)?;
    let (program, prelude) = match request.language.as_str() {
        "python" => ("python3 -u -", ""),
        "javascript" => ("node -", "process.argv.splice(1, 1);\n"),
        other => return Err(Failure::unsupported(format!("the language '{other}'")).into()),
    };
    // As the daemon's `coderun` package does, it gives a shell this line as input.
    let (code, arguments) = (format!("{prelude}{}", request.code), request.argv.take().unwrap_or_default().join(" "));
    let line = format!("printf %s {} | base64 -d | {program} {arguments}", BASE64_STANDARD.encode(code));
    run(&it, ["/bin/sh", "-c", r#"printf %s "$0" | /bin/bash"#, &line].map(String::from).into(), request).await
}

async fn run(instance: &Instance, argv: Vec<String>, request: Request) -> Reply {
    let command = Command { argv, env: request.envs.unwrap_or_default(), cwd: request.cwd, ..Command::default() };
    let log = instance.run(command, request.timeout.map(|seconds| Duration::from_secs(seconds.into()))).await?;
    Ok(Json(json!({"exitCode": log.exit().map(Exit::code), "result": log.text(None)})))
}

async fn open(Extension(it): Toolbox, Extension(switches): Extension<Switches>, body: Bytes) -> Reply<StatusCode> {
    let id = web::parse::<Request>(&body)?.session_id;
    it.open_session(&id, None, Env::new()).await?;
    // A session has the daemon's choice of shell too (`daemon/pkg/session/create.go`).
    it.jobs.session(&id)?.is_zsh.store(switches.is_on(Switch::DaytonaZsh), std::sync::atomic::Ordering::Relaxed);
    Ok(StatusCode::CREATED)
}

async fn list(Extension(it): Toolbox) -> Json<Vec<Value>> {
    Json(it.jobs.session_ids().iter().map(|id| describe_session(&it, id)).collect())
}

async fn show(Extension(it): Toolbox, Path(id): Path<String>) -> Reply {
    it.jobs.session(&id)?;
    Ok(Json(describe_session(&it, &id)))
}

async fn delete(Extension(it): Toolbox, Path(id): Path<String>) -> Reply<StatusCode> {
    it.jobs.session(&id)?;
    it.jobs.remove(&id).await;
    Ok(StatusCode::NO_CONTENT)
}

async fn execute_in_session(Extension(it): Toolbox, Path(id): Path<String>, body: Bytes) -> Reply<Response> {
    let request: Request = web::parse(&body)?;
    let is_async = request.run_async.or(request.r#async) == Some(true);
    let job = Job::new(None, json!({"command": request.command}), Some(id));
    it.run_in_session(&job, &request.command, is_async, None)?;
    if is_async {
        return Ok((StatusCode::ACCEPTED, Json(json!({"cmdId": job.id}))).into_response());
    }
    let ending = json!({"cmdId": job.id, "exitCode": job.log.wait().await.code()});
    Ok(Json(web::merged(ending, output(&job.log))).into_response())
}

async fn show_command(Extension(it): Toolbox, Path((_, id)): Ids) -> Reply {
    Ok(Json(describe_command(&*it.jobs.find(&id)?)))
}

/// On a WebSocket, three marker bytes say which stream each piece is from.
async fn logs(
    Extension(it): Toolbox,
    Path((_, id)): Ids,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Reply<Response> {
    let log = it.jobs.find(&id)?.log.clone();
    let Ok(upgrade) = upgrade else { return Ok(Json(output(&log)).into_response()) };
    Ok(upgrade.on_upgrade(async move |mut socket| {
        let messages = log.follow(0).map(|frame| {
            let marker = if frame.channel == Log::STDERR { [2; 3] } else { [1; 3] };
            Ok(Message::Binary([marker.as_slice(), &frame.data].concat().into()))
        });
        let _ = socket.send_all(&mut std::pin::pin!(messages)).await;
        jobs::close(socket, 1000, String::new()).await;
    }))
}

async fn input(Extension(it): Toolbox, Path((_, id)): Ids, body: Bytes) -> Reply<StatusCode> {
    let data = web::parse::<Request>(&body)?.data;
    let line = format!("{}\n", data.strip_suffix('\n').unwrap_or(&data));
    it.jobs.find(&id)?.process().await?.write(line.as_bytes()).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn output(log: &Log) -> Value {
    json!({"output": log.text(None), "stdout": log.text(Some(Log::STDOUT)), "stderr": log.text(Some(Log::STDERR))})
}

fn describe_session(instance: &Instance, id: &str) -> Value {
    let jobs = instance.jobs.all().into_iter().filter(|job| job.session.as_deref() == Some(id));
    json!({"sessionId": id, "commands": jobs.map(|job| describe_command(&job)).collect::<Vec<_>>()})
}

fn describe_command(job: &Job) -> Value {
    let exit = job.log.exit().map(|exit| json!({"exitCode": exit.code()}));
    web::merged(json!({"id": job.id, "command": job.text("command")}), exit.unwrap_or_default())
}
