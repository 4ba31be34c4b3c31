//! Template builds and volumes. A build has ended when the call that starts it returns.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use chrono::Utc;
use http::request::Parts;
use http::{StatusCode, Uri};
use serde::Deserialize;
use serde_json::{Value, json};

use super::E2b;
use super::control::{Api, Reply, Saved, no_template};
use crate::runner::{Builder, random_id};
use crate::volumes::Volume;
use crate::web::{self, Failure};

#[derive(Clone)]
pub struct Build {
    id: String,
    template: String,
    name: String,
    tags: Vec<String>,
    /// Its log, or why it failed.
    outcome: Option<Result<Vec<String>, String>>,
}

#[derive(Deserialize)]
struct Naming {
    name: String,
    #[serde(default)]
    tags: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Start {
    from_template: Option<String>,
    #[serde(default)]
    steps: Vec<Step>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Step {
    r#type: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
}

pub fn routes() -> Router<Arc<E2b>> {
    let one_volume =
        get(async |State(e2b): Api, Path(id): Path<String>| -> Reply { Ok(Json(describe(&e2b.volumes.find(&id)?))) });
    let delete_volume = async |State(e2b): Api, Path(id): Path<String>| -> Reply<StatusCode> {
        Ok(e2b.volumes.delete(&id).map(|_| StatusCode::NO_CONTENT)?)
    };
    Router::new()
        .route("/v3/templates", post(name))
        .route("/templates/{name}/tags", get(tags))
        .route("/templates/{name}/files/{hash}", get(upload_link))
        .route("/v2/templates/{name}/builds/{build}", post(start))
        .route("/templates/{name}/builds/{build}/status", get(status))
        .route("/volumes", post(create_volume).get(list_volumes))
        .route("/volumes/{id}", one_volume.delete(delete_volume))
}

async fn name(State(e2b): Api, body: Bytes) -> Reply<(StatusCode, Json<Value>)> {
    let Naming { name, mut tags } = web::parse(&body)?;
    let (name, tag) = name.split_once(':').map_or((&*name, None), |(name, tag)| (name, Some(tag.to_owned())));
    tags.extend(tag.or(tags.is_empty().then(|| "default".into())));
    let mut builds = e2b.builds.lock();
    let template = builds.iter().find(|it| it.name == name).map_or_else(|| random_id(20), |it| it.template.clone());
    let id = uuid::Uuid::new_v4().to_string();
    let reply = json!({"templateID": template, "buildID": id, "public": false, "names": [name], "aliases": [name], "tags": tags});
    builds.push(Build { id, template, name: name.to_owned(), tags, outcome: None });
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

async fn tags(State(e2b): Api, Path(name): Path<String>) -> Reply {
    let (builds, now) = (e2b.builds.lock(), web::timestamp(Utc::now()));
    let builds = builds.iter().rev().filter(|it| it.name == name || it.template == name);
    let tags = builds.flat_map(|it| it.tags.iter().map(|tag| json!({"tag": tag, "buildID": it.id, "createdAt": now})));
    Some(tags.collect::<Vec<_>>()).filter(|all| !all.is_empty()).map(|all| Json(all.into())).ok_or(no_template(&name))
}

/// As at E2B, the hash is not checked against the files (`handlers/template_layer_files_upload.go`).
async fn upload_link(
    State(e2b): Api,
    Path((_, hash)): Path<(String, String)>,
    head: Parts,
) -> Reply<(StatusCode, Json<Value>)> {
    if hash.len() != 64 || hex::decode(&hash).is_err() {
        return Err(Failure::invalid("Invalid files hash").into());
    }
    let (objects, key) = (&e2b.backend.objects, format!("e2b/{hash}"));
    Ok((
        StatusCode::CREATED,
        Json(json!({"present": objects.get(&key).is_ok(), "url": objects.signed_url(&head, &key)})),
    ))
}

async fn start(State(e2b): Api, Path((template, id)): Path<(String, String)>, body: Bytes) -> Reply<StatusCode> {
    let (build, start) = (find(&e2b, &template, &id)?, web::parse(&body)?);
    let outcome = carry_out(&e2b, &build, start).await.map_err(|failure| failure.message);
    e2b.builds.lock().iter_mut().filter(|it| it.id == id).for_each(|it| it.outcome = Some(outcome.clone()));
    Ok(StatusCode::ACCEPTED)
}

async fn carry_out(e2b: &E2b, build: &Build, start: Start) -> Result<Vec<String>, Failure> {
    let base = start.from_template.and_then(|name| e2b.saved(&name));
    let mut builder = Builder::start(&e2b.backend.runner, "user", base.as_ref().map(|base| &base.files)).await?;
    for step in &start.steps {
        match (step.r#type.as_str(), &step.args[..]) {
            ("COPY", [from, to, ..]) => {
                builder
                    .unpack(
                        &e2b.backend.objects.get(&format!("e2b/{}", step.files_hash.as_deref().unwrap_or_default()))?,
                    )
                    .await?;
                builder.copy(&[from], to).await?;
            }
            ("WORKDIR", [directory]) => builder.enter(directory).await?,
            ("RUN", [line, ..]) => builder.run(line).await,
            _ => {}
        }
    }
    let (id, name, files) = (build.template.clone(), Some(build.name.clone()), builder.finish().await?);
    let mut saved = e2b.snapshots.lock();
    saved.retain(|earlier| earlier.id != id);
    saved.push(Arc::new(Saved { id, name, source: String::new(), files }));
    Ok(builder.log.clone())
}

async fn status(State(e2b): Api, Path((template, id)): Path<(String, String)>, uri: Uri) -> Reply {
    let (state, log, reason) = match find(&e2b, &template, &id)?.outcome {
        None => ("waiting", Vec::new(), json!({})),
        Some(Ok(log)) => ("ready", log, json!({})),
        Some(Err(message)) => ("error", Vec::new(), json!({"reason": {"message": message}})),
    };
    let unread = log.iter().skip(web::query(&uri, "logsOffset").and_then(|it| it.parse().ok()).unwrap_or(0));
    let entries = unread.map(|line| json!({"timestamp": web::timestamp(Utc::now()), "level": "info", "message": line}));
    let entries: Vec<_> = entries.collect();
    let reply = json!({"templateID": template, "buildID": id, "status": state, "logs": [], "logEntries": entries});
    Ok(Json(web::merged(reply, reason)))
}

fn find(e2b: &E2b, template: &str, id: &str) -> Reply<Build> {
    e2b.builds.lock().iter().find(|it| it.template == template && it.id == id).cloned().ok_or(no_template(template))
}

async fn create_volume(State(e2b): Api, body: Bytes) -> Reply<(StatusCode, Json<Value>)> {
    let volume = e2b.volumes.create(uuid::Uuid::new_v4().to_string(), &web::parse::<Naming>(&body)?.name)?;
    Ok((StatusCode::CREATED, Json(describe(&volume))))
}

async fn list_volumes(State(e2b): Api) -> Json<Value> {
    Json(e2b.volumes.all().iter().map(|it| json!({"volumeID": it.id, "name": it.name})).collect())
}

fn describe(volume: &Volume) -> Value {
    json!({"volumeID": volume.id, "name": volume.name, "token": format!("volumetoken{}", random_id(20))})
}
