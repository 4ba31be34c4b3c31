//! envd's file transfers and filesystem service.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use async_compression::tokio::bufread::GzipDecoder;
use axum::extract::{FromRequest, Multipart, Request};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::TryStreamExt;
use http::{HeaderMap, Uri, header};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::io::StreamReader;

use super::connect::Reply;
use super::{Error, Instance};
use crate::runner::Entry;
use crate::web::{self, Failure};

type Envd = Extension<Arc<Instance>>;

pub fn routes() -> Router {
    Router::new()
        .route("/files", get(download).post(upload))
        .route("/filesystem.Filesystem/Stat", post(stat))
        .route("/filesystem.Filesystem/ListDir", post(list))
        .route("/filesystem.Filesystem/MakeDir", post(make_dir))
        .route("/filesystem.Filesystem/Move", post(rename))
        .route("/filesystem.Filesystem/Remove", post(remove))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Target {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
}

async fn download(Extension(instance): Envd, uri: Uri) -> Result<Response, Error> {
    let path = web::query(&uri, "path").ok_or_else(no_path)?;
    let file = instance.sandbox.open(&for_user(web::query(&uri, "username"), path)).await?;
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], web::streamed(file)).into_response())
}

async fn upload(Extension(instance): Envd, mut request: Request) -> Result<Json<Vec<Value>>, Error> {
    let path = web::query(request.uri(), "path");
    let label = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
        Some((name.as_str().strip_prefix("x-metadata-")?.to_owned(), value.to_str().ok()?.to_owned()))
    };
    let labels: BTreeMap<_, _> = request.headers().iter().filter_map(label).collect();
    if web::header(request.headers(), "content-encoding") == Some("gzip") {
        request = request.map(|body| web::streamed(GzipDecoder::new(web::reader(body))));
    }
    let mut written = Vec::new();
    if web::header(request.headers(), "content-type").is_some_and(|it| it.starts_with("multipart/")) {
        let mut form = Multipart::from_request(request, &()).await.map_err(Failure::invalid)?;
        while let Some(part) = form.next_field().await.map_err(Failure::invalid)? {
            if part.name() == Some("file") {
                let path = path.as_deref().or(part.file_name()).ok_or_else(no_path)?.to_owned();
                let contents = StreamReader::new(part.map_err(io::Error::other));
                written.push(instance.sandbox.write(&path, labels.clone(), contents).await?);
            }
        }
    } else {
        let contents = web::reader(request.into_body());
        written.push(instance.sandbox.write(&path.ok_or_else(no_path)?, labels, contents).await?);
    }
    let describe = |it: &Entry| json!({"name": it.name(), "type": "file", "path": it.path, "metadata": it.labels});
    Ok(Json(written.iter().map(describe).collect()))
}

async fn stat(Extension(instance): Envd, headers: HeaderMap, body: Bytes) -> Reply {
    let basic =
        web::header(&headers, "authorization").and_then(|it| BASE64_STANDARD.decode(it.strip_prefix("Basic ")?).ok());
    let user = basic.map(|it| String::from_utf8_lossy(&it).trim_end_matches(':').to_owned());
    entry_reply(&instance, &for_user(user, web::parse::<Target>(&body)?.path)).await
}

async fn list(Extension(instance): Envd, body: Bytes) -> Reply {
    let Target { path, depth, .. } = web::parse(&body)?;
    let entries = instance.sandbox.list(&path, depth).await?;
    Ok(Json(json!({"entries": entries.iter().map(describe).collect::<Vec<_>>()})))
}

async fn make_dir(Extension(instance): Envd, body: Bytes) -> Reply {
    let Target { path, .. } = web::parse(&body)?;
    instance.sandbox.make_dir(&path).await?;
    entry_reply(&instance, &path).await
}

async fn rename(Extension(instance): Envd, body: Bytes) -> Reply {
    let Target { path, destination, .. } = web::parse(&body)?;
    instance.sandbox.rename(&path, &destination).await?;
    entry_reply(&instance, &destination).await
}

async fn remove(Extension(instance): Envd, body: Bytes) -> Reply {
    match instance.sandbox.remove(&web::parse::<Target>(&body)?.path).await {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(Json(json!({}))),
    }
}

async fn entry_reply(instance: &Instance, path: &str) -> Reply {
    Ok(Json(json!({"entry": describe(&instance.sandbox.stat(path).await?)})))
}

pub fn describe(entry: &Entry) -> Value {
    json!({
        "name": entry.name(),
        "type": if entry.is_dir { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
        "path": entry.path,
        "size": entry.size.to_string(),
        "mode": entry.mode,
        "permissions": entry.permissions(),
        "owner": "user",
        "group": "user",
        "modifiedTime": web::timestamp(entry.modified),
        "symlinkTarget": entry.link,
        "isSymlink": entry.link.is_some(),
        "metadata": entry.labels,
    })
}

/// envd starts a relative path at the home in the user's passwd entry (`envd/internal/permissions/path.go`). Here only
/// Debian's system users have a home of their own.
fn for_user(user: Option<String>, path: String) -> String {
    match (user.as_deref(), path.strip_prefix('~').unwrap_or(&path)) {
        _ if path.starts_with('/') => path,
        (Some("bin"), rest) => format!("/bin/{rest}"),
        (Some("daemon"), rest) => format!("/usr/sbin/{rest}"),
        _ => path,
    }
}

fn no_path() -> Failure {
    Failure::invalid("the request names no path")
}
