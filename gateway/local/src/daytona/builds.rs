//! Image builds and volumes, in both generations. A build has ended when the call that starts it returns.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use bytes::Bytes;
use chrono::Utc;
use http::request::Parts;
use serde::Deserialize;
use serde_json::{Value, json};

use super::sandboxes::{Daytona, Saved, USER};
use super::{Api, Base, Reply};
use crate::objects::sha256;
use crate::runner::{Builder, Snapshot, random_id};
use crate::volumes::Volume;
use crate::web::{self, Failure};

const PART: u64 = 1 << 20;
const MOST_CONTEXT: u64 = 1 << 30;

#[derive(Clone, Deserialize)]
pub struct Context {
    bytes: u64,
    sha256: String,
    dockerfile: String,
}

pub fn routes() -> Router<Arc<Daytona>> {
    let logs_url =
        async |Extension(Base(base)): Extension<Base>, State(daytona): Api, Path(id): Path<String>| -> Reply {
            Ok(Json(json!({"url": format!("{base}/build-logs/images/{}", daytona.saved(&id)?.id)})))
        };
    let logs =
        async |State(daytona): Api, Path(id): Path<String>| -> Reply<String> { Ok(daytona.saved(&id)?.log.clone()) };
    Router::new()
        .route(
            "/object-storage/push-access",
            get(async |State(it): Api, head: Parts| Json(it.backend.objects.access(&head))),
        )
        .route("/build-contexts", post(new_context))
        .route("/build-contexts/{id}/complete", post(complete_context))
        .route("/images", post(new_image))
        .route("/images/{id}", get(show_image).delete(super::sandboxes::delete_saved))
        .route("/images/{id}/build-logs-url", get(logs_url))
        .route("/snapshots/{id}/build-logs-url", get(logs_url))
        .route("/build-logs/images/{id}", get(logs))
        .route("/volumes", post(new_volume).get(list_volumes))
        .route("/volumes/search", get(list_volumes))
        .route("/volumes/by-name/{id}", get(show_volume))
        .route("/volumes/{id}", get(show_volume).delete(delete_volume))
}

/// The contexts are unpacked over the Dockerfile, in order (`runner/pkg/docker/image_build.go`).
async fn build(
    daytona: &Daytona,
    (path, text): (&str, &str),
    contexts: &[Bytes],
) -> Result<(Snapshot, String), Failure> {
    let mut builder = Builder::start(&daytona.backend.runner, USER, None).await?;
    builder.add(path, 0, text.as_bytes()).await?;
    for context in contexts {
        builder.unpack(context).await?;
    }
    builder.follow(&builder.read(path).await?, true).await?;
    Ok((builder.finish().await?, builder.log.join("\n")))
}

/// From v0's `buildInfo`.
pub async fn build_v0(daytona: &Daytona, info: &Value) -> Result<(Snapshot, String), Failure> {
    let contexts = web::texts(info.get("contextHashes")).map(|hash| daytona.backend.objects.daytona_context(hash));
    let contexts = contexts.collect::<Result<Vec<_>, _>>()?;
    build(daytona, ("Dockerfile", text(info, "dockerfileContent")), &contexts).await
}

pub async fn new_snapshot(State(daytona): Api, body: Bytes) -> Reply {
    let request: Value = web::parse(&body)?;
    let built = build_v0(&daytona, request.get("buildInfo").unwrap_or(&Value::Null)).await?;
    Ok(Json(keep(&daytona, uuid::Uuid::new_v4().to_string(), text(&request, "name"), built)?.describe()))
}

async fn new_image(State(daytona): Api, body: Bytes) -> Reply {
    let request: Value = web::parse(&body)?;
    let built = match text(&request, "context_upload_id") {
        "" => build(&daytona, ("Dockerfile", text(&request, "dockerfile")), &[]).await?,
        id => {
            let context = context(&daytona, id)?;
            build(&daytona, (&context.dockerfile, ""), &[daytona.backend.objects.get(&context.sha256)?]).await?
        }
    };
    let saved = keep(&daytona, format!("img_{}", random_id(20)), text(&request, "name"), built)?;
    Ok(Json(json!({"id": saved.id, "status": "ready"})))
}

fn keep(daytona: &Daytona, id: String, name: &str, (files, log): (Snapshot, String)) -> Result<Arc<Saved>, Failure> {
    if !name.is_empty() && daytona.saved(name).is_ok() {
        return Err(Failure::conflict(format!("an image named {name} already exists")));
    }
    let (name, source, settings) = (name.to_owned(), String::new(), Default::default());
    let saved = Arc::new(Saved { id, name, source, created: Utc::now(), settings, files, log });
    daytona.snapshots.lock().push(saved.clone());
    Ok(saved)
}

async fn show_image(State(daytona): Api, Path(id): Path<String>) -> Reply {
    let saved = Some(daytona.saved(&id)?).filter(|it| it.id.starts_with("img_"));
    let saved = saved.ok_or_else(|| Failure::not_found(format!("image {id} not found")))?;
    let image = json!({
        "anonymous": saved.name.is_empty(), "default": false, "deprecated": false, "format_outdated": false,
        "format_version": 2, "origin": "dockerfile", "platform": false, "retention": "permanent",
    });
    Ok(Json(web::merged(saved.describe(), image)))
}

/// An archive that is already there needs no upload.
async fn new_context(State(daytona): Api, head: Parts, body: Bytes) -> Reply {
    let (context, id): (Context, _) = (web::parse(&body)?, format!("ctx_{}", random_id(20)));
    if context.bytes > MOST_CONTEXT {
        return Err(Failure::invalid("a build context is at most 1 GiB").into());
    }
    let (objects, bytes) = (&daytona.backend.objects, context.bytes);
    let is_ready = objects.get(&context.sha256).is_ok();
    let parts = (0..bytes.div_ceil(PART)).filter(|_| !is_ready).map(|at| {
        let url = objects.signed_url(&head, &format!("{id}/{at:05}"));
        json!({"part_number": at + 1, "bytes": PART.min(bytes - at * PART), "url": url})
    });
    let state = if is_ready { "ready" } else { "uploading" };
    let reply = json!({"id": id, "region_id": "local", "state": state, "parts": parts.collect::<Vec<_>>()});
    daytona.contexts.lock().insert(id, context);
    Ok(Json(reply))
}

async fn complete_context(State(daytona): Api, Path(id): Path<String>) -> Reply {
    let (context, archive) = (context(&daytona, &id)?, daytona.backend.objects.join(&format!("{id}/")));
    if sha256(&archive) != context.sha256 {
        return Err(Failure::invalid("the archive does not have the SHA-256 that was stated").into());
    }
    daytona.backend.objects.put(&context.sha256, archive)?;
    Ok(Json(json!({"id": id, "state": "ready", "parts": []})))
}

fn context(daytona: &Daytona, id: &str) -> Result<Context, Failure> {
    daytona.contexts.lock().get(id).cloned().ok_or_else(|| Failure::not_found(format!("build context {id} not found")))
}

async fn new_volume(State(daytona): Api, body: Bytes) -> Reply {
    Ok(Json(describe(&daytona.volumes.create(format!("vol_{}", random_id(20)), text(&web::parse(&body)?, "name"))?)))
}

/// The generations share the routes, and v2's SDKs list by searching.
async fn list_volumes(State(daytona): Api, head: Parts) -> Json<Value> {
    let all: Value = daytona.volumes.all().iter().map(describe).collect();
    let is_v2 = head.uri.path().ends_with("search");
    Json(if is_v2 { json!({"volumes": all, "next_cursor": null, "total": 0, "total_relation": "gte"}) } else { all })
}

async fn show_volume(State(daytona): Api, Path(id): Path<String>) -> Reply {
    Ok(Json(describe(&daytona.volumes.find(&id)?)))
}

async fn delete_volume(State(daytona): Api, Path(id): Path<String>) -> Reply {
    Ok(Json(json!({"id": daytona.volumes.delete(&id)?.id, "status": "deleted"})))
}

fn describe(volume: &Volume) -> Value {
    let now = web::timestamp(Utc::now());
    json!({
        "id": volume.id, "name": volume.name,
        "organizationId": "local", "state": "ready", "createdAt": now, "updatedAt": now, "lastUsedAt": now, "errorReason": null,
        "type": "disk", "status": "ready", "created_at": now, "updated_at": now,
    })
}

fn text<'a>(object: &'a Value, name: &str) -> &'a str {
    object.get(name).and_then(Value::as_str).unwrap_or_default()
}
