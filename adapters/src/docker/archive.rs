//! Files, which travel as tar archives. Each file in one is decided by its own path.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, TryStreamExt, stream};
use sandgate_policies::{Access, Operation};
use serde_json::Value;

use crate::wire::archive::Archive;
use crate::wire::json::text_at;
use crate::wire::rest::JsonRequest;
use crate::wire::{Body, Response, chunks, empty, full, header, read_reply, relay, streamed};
use crate::{Call, Kind, Link, Refusal};

const STAT: &str = "x-docker-container-path-stat";
/// In Go's file modes.
const DIRECTORY_BIT: u64 = 1 << 31;
const ENTRY_LIMIT: usize = 10_000;

pub async fn decode(request: JsonRequest, body: Body) -> Result<Call, Refusal> {
    let request = request.with_query(&["path", "noOverwriteDirNonDir", "copyUIDGID"])?;
    let path = request.query.get("path").ok_or_else(|| Refusal::invalid("the call names no path"))?;
    let path = format!("/{}", path.trim_start_matches('/'));
    match request.head.method.clone().as_str() {
        "HEAD" => Ok(Call::new(file(Access::List, path, None), async move |link| fetch(&*link, &request).await)),
        "GET" => {
            Ok(Call::new(file(Access::Read, path.clone(), None), async move |link| get(link, request, path).await))
        }
        _ => put(request, body, path).await,
    }
}

async fn put(request: JsonRequest, body: Body, directory: String) -> Result<Call, Refusal> {
    // As the engine does, this tells a compressed archive by how it starts.
    let mut rest = chunks(body);
    let start = rest.try_next().await?.unwrap_or_default();
    let is_gzip = start.starts_with(&[0x1f, 0x8b]);
    let body = streamed(stream::iter([Ok(start)]).chain(rest));
    let (archive, operation) = Archive::open(body, is_gzip, Some(directory)).await?;
    Ok(Call::new(operation, async move |link| {
        Ok(relay(archive.send(&*link, request.upload(&*link, "application/x-tar", empty())?).await?, &[]))
    }))
}

async fn fetch(link: &dyn Link, request: &JsonRequest) -> Result<Response, Refusal> {
    Ok(relay(link.send(request.to_upstream(link)?).await?, &[STAT]))
}

/// What the engine says of the path itself.
pub fn stat(reply: &Response) -> Result<Value, Refusal> {
    let stat = BASE64_STANDARD.decode(header(reply.headers(), STAT)?.unwrap_or_default()).unwrap_or_default();
    Ok(serde_json::from_slice(&stat).unwrap_or_default())
}

/// A single file streams. A directory is held until all that is in it has been decided.
async fn get(link: Arc<dyn Link>, request: JsonRequest, path: String) -> Result<Response, Refusal> {
    let reply = fetch(&*link, &request).await?;
    let stat = stat(&reply)?;
    let is_file = stat.get("mode").and_then(Value::as_u64).is_some_and(|mode| mode & DIRECTORY_BIT == 0);
    if is_file || !reply.status().is_success() {
        return Ok(reply);
    }
    let (head, body) = reply.into_parts();
    let (archive, mut reads) = (read_reply(body).await?, Vec::new());
    for entry in tar::Archive::new(archive.as_ref()).entries().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        // Names start with the directory's own.
        let inside = name.strip_prefix(&format!("{}/", text_at(&stat, "/name"))).unwrap_or(&name);
        if !entry.header().entry_type().is_dir() {
            reads.push(file(Access::Read, format!("{}/{inside}", path.trim_end_matches('/')), Some(entry.size())));
        }
        if reads.len() > ENTRY_LIMIT {
            return Err(Refusal::new(
                Kind::TooLarge,
                format!("a directory can be fetched with at most {ENTRY_LIMIT} files"),
            ));
        }
    }
    if !reads.is_empty() {
        link.admit(reads.into()).await?;
    }
    Ok(Response::from_parts(head, full(archive)))
}

fn file(access: Access, path: String, bytes: Option<u64>) -> Operation {
    Operation::File { access, path, user: None, base: None, bytes }
}

/// The library's own message may quote the archive.
fn unreadable(_: std::io::Error) -> Refusal {
    Refusal::failed("the engine's archive cannot be read")
}
