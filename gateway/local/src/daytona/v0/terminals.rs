//! v0 terminals.

use std::sync::Arc;

use axum::extract::Path;
use axum::extract::ws::{Message, WebSocketUpgrade};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use http::{HeaderMap, StatusCode, Uri};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::daytona::jobs::{self, Job};
use crate::daytona::{Instance, Notes, Reply, Toolbox, number};
use crate::runner::{Command, Env, TerminalSize};
use crate::web::{self, Failure};

const EXIT_PROTOCOL: &str = "X-Daytona-Pty-Exit-Control";
/// Followed by the environment, as JSON in base64.
const ENV_PROTOCOL: &str = "X-Daytona-Pty-Envs~";

pub fn routes() -> Router {
    Router::new()
        .route("/process/pty", post(create).get(list))
        .route("/process/pty/create-connect", get(create_and_connect))
        .route("/process/pty/{id}", get(show).delete(delete))
        .route("/process/pty/{id}/connect", get(connect))
        .route("/process/pty/{id}/resize", post(resize))
}

#[derive(Deserialize)]
struct New {
    id: Option<String>,
    cwd: Option<String>,
    envs: Option<Env>,
    cols: Option<u16>,
    rows: Option<u16>,
}

async fn create(Extension(it): Toolbox, body: Bytes) -> Reply<(StatusCode, Json<Value>)> {
    Ok((StatusCode::CREATED, Json(json!({"sessionId": open(&it, web::parse(&body)?).await?.id}))))
}

async fn create_and_connect(
    Extension(it): Toolbox,
    Extension(notes): Extension<Notes>,
    uri: Uri,
    headers: HeaderMap,
    upgrade: WebSocketUpgrade,
) -> Reply<Response> {
    let mut offered = web::header(&headers, "sec-websocket-protocol").unwrap_or_default().split(',');
    let envs = offered.find_map(|protocol| protocol.trim().strip_prefix(ENV_PROTOCOL)).unwrap_or_default();
    let envs = web::parse(&BASE64_URL_SAFE_NO_PAD.decode(envs).map_err(Failure::invalid)?)?;
    let size = |name| number(&uri, name)?.try_into().ok();
    let new =
        New { id: web::query(&uri, "id"), cwd: web::query(&uri, "cwd"), envs, cols: size("cols"), rows: size("rows") };
    Ok(attach(open(&it, new).await?, upgrade, notes))
}

async fn connect(
    Extension(it): Toolbox,
    Extension(notes): Extension<Notes>,
    Path(id): Path<String>,
    upgrade: WebSocketUpgrade,
) -> Reply<Response> {
    Ok(attach(it.jobs.find(&id)?, upgrade, notes))
}

async fn list(Extension(it): Toolbox) -> Json<Value> {
    let open = it.jobs.all().into_iter().filter(|job| job.session.is_none() && job.log.exit().is_none());
    Json(json!({"sessions": open.map(|job| describe(&job)).collect::<Vec<_>>()}))
}

async fn show(Extension(it): Toolbox, Path(id): Path<String>) -> Reply {
    Ok(Json(describe(&*it.jobs.find(&id)?)))
}

async fn delete(Extension(it): Toolbox, Path(id): Path<String>) -> Reply {
    it.jobs.remove(&it.jobs.find(&id)?.id).await;
    Ok(Json(json!({})))
}

async fn resize(Extension(it): Toolbox, Path(id): Path<String>, body: Bytes) -> Reply {
    let (job, size) = (it.jobs.find(&id)?, web::parse::<TerminalSize>(&body)?);
    job.process().await?.resize(size)?;
    Ok(Json(web::merged(describe(&job), json!(size))))
}

async fn open(instance: &Instance, new: New) -> Reply<Arc<Job>> {
    if new.id.as_ref().is_some_and(|id| instance.jobs.find(id).is_ok_and(|job| job.log.exit().is_none())) {
        return Err(Failure::conflict("a terminal with that id already exists").into());
    }
    let size = TerminalSize { cols: new.cols.unwrap_or(80), rows: new.rows.unwrap_or(24) };
    let (mut env, cwd) = (new.envs.unwrap_or_default(), instance.sandbox.resolve(&new.cwd.unwrap_or_default()));
    env.entry("TERM".into()).or_insert("xterm-256color".into());
    let job = Job::new(new.id, web::merged(json!({"cwd": cwd, "envs": env}), json!(size)), None);
    let argv = ["bash", "-i", "-l"].map(String::from).into();
    let command = Command { argv, env, cwd: Some(cwd), stdin: true, terminal: Some(size) };
    job.start(&instance.sandbox, command, None).await?;
    instance.jobs.add(&job);
    Ok(job)
}

fn attach(job: Arc<Job>, upgrade: WebSocketUpgrade, notes: Notes) -> Response {
    let control = |fields| Message::text(web::merged(json!({"type": "control"}), fields).to_string());
    upgrade.protocols([EXIT_PROTOCOL]).on_upgrade(async move |mut socket| {
        let _ = socket.send(control(json!({"status": "connected"}))).await;
        if let Some(exit) = job.attach(&mut socket, 0, &notes).await {
            let _ = socket.send(control(json!({"status": "exited", "exitCode": exit.code()}))).await;
            jobs::close(socket, 1000, json!({"exitCode": exit.code()}).to_string()).await;
        }
    })
}

fn describe(job: &Job) -> Value {
    let (active, created) = (job.log.exit().is_none(), web::timestamp(job.created));
    web::merged(job.request.clone(), json!({"id": job.id, "active": active, "createdAt": created, "lazyStart": false}))
}
