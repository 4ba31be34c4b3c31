//! In v2 the Dockerfile is inside the context. So the agent is told to upload the context in one part, which the gateway
//! reads on its way to Daytona's parts. The Dockerfile is kept for the call that starts the build.

use aws_lc_rs::digest;
use bytes::Bytes;
use futures_channel::mpsc;
use futures_util::{SinkExt, StreamExt, TryStreamExt};
use http::{Method, StatusCode};
use sandgate_policies::Own;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::daytona::api::DaytonaRequest;
use crate::drivers::{owned, uploads};
use crate::wire::archive::Archive;
use crate::wire::{Body, Request, Response, chunks, json, outbound, scoped, streamed};
use crate::{Call, Caller, Link, Refusal};

/// What is stored about an upload, sealed.
#[derive(Serialize, Deserialize)]
struct Context {
    path: String,
    sha256: String,
    /// None if Daytona already has this archive.
    parts: Vec<Part>,
    /// Known once the whole archive has passed.
    dockerfile: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Part {
    bytes: u64,
    url: String,
}

#[derive(Serialize, Deserialize)]
struct Named {
    id: String,
}

impl Context {
    async fn load(caller: &dyn Caller, id: &str) -> Result<Self, Refusal> {
        let unknown = || Refusal::forbidden("that build context is not one that this agent uploaded");
        uploads::unseal(caller, &caller.lookup_name(&key(caller.agent(), id)).await?.ok_or_else(unknown)?.value)
    }

    async fn store(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        link.sandboxes().claim_name(&key(link.agent(), id), &uploads::seal(link, self)?).await
    }
}

fn key(agent: &str, id: &str) -> String {
    format!("context:{}", scoped(agent, id))
}

pub fn create(request: DaytonaRequest) -> Result<Call, Refusal> {
    Ok(Call::new(owned::operation(Own::Image, true, &request.route()), async move |link| {
        request.only(&[], &["bytes", "dockerfile", "region_id", "sha256", "tree_hash"])?;
        let (bytes, sha256): (u64, _) = (request.required("bytes")?, request.required("sha256")?);
        let path = request.text("dockerfile")?.unwrap_or("Dockerfile".into());
        let edit = async |reply: &mut Value| {
            let upload = reply.as_object_mut().ok_or_else(|| Refusal::failed("Daytona's reply names no upload"))?;
            let id: String = json::field(upload, "id")?.unwrap_or_default();
            let parts = json::field(upload, "parts")?.unwrap_or_default();
            Context { path, sha256, parts, dockerfile: None }.store(&*link, &id).await?;
            let part =
                json!({"part_number": 1, "bytes": bytes, "url": uploads::url(&*link, "daytona", &Named { id })?});
            let ours = [("state", json!("uploading")), ("part_size", json!(bytes)), ("parts", json!([part]))];
            upload.extend(ours.map(|(name, value)| (name.to_owned(), value)));
            Ok(())
        };
        request.rewrite(&*link, edit).await
    }))
}

pub async fn complete(request: DaytonaRequest, id: &str, caller: &dyn Caller) -> Result<Call, Refusal> {
    let operation = owned::operation(Own::Image, true, &request.route());
    if !Context::load(caller, id).await?.parts.is_empty() {
        return Ok(request.relayed(operation));
    }
    let ready = json!({"id": id, "state": "ready", "parts": []});
    Ok(Call::new(operation, async move |_| Ok(json::response(StatusCode::OK, &ready))))
}

pub async fn dockerfile(caller: &dyn Caller, id: &str) -> Result<String, Refusal> {
    let unfinished = || Refusal::invalid("that build context has not been uploaded whole");
    Context::load(caller, id).await?.dockerfile.ok_or_else(unfinished)
}

pub async fn upload(request: Request, caller: &dyn Caller) -> Result<Call, Refusal> {
    let (head, body) = request.into_parts();
    let Named { id } = uploads::target(&head, caller)?;
    let mut context = Context::load(caller, &id).await?;
    Ok(Call::new(uploads::operation(), async move |link| {
        let (copy, copied) = mpsc::channel(0);
        let reading = Archive::find(streamed(copied.map(Ok)), &context.path);
        let (sent, dockerfile) = tokio::join!(pass_on(&*link, body, &context, copy), reading);
        sent?;
        context.dockerfile = Some(dockerfile?);
        context.store(&*link, &id).await.map(|()| Response::default())
    }))
}

/// Sends the archive in Daytona's parts, and copies it to its reader.
async fn pass_on(link: &dyn Link, body: Body, context: &Context, mut copy: mpsc::Sender<Bytes>) -> Result<(), Refusal> {
    let (mut source, mut left, mut hash) = (chunks(body), Bytes::new(), digest::Context::new(&digest::SHA256));
    for part in &context.parts {
        let (mut out, written) = mpsc::channel(0);
        let mut request = outbound(Method::PUT, "", &part.url, streamed(written.map(Ok)))?;
        request.headers_mut().insert("content-length", part.bytes.into());
        let filling = async {
            let mut wanted = usize::try_from(part.bytes).unwrap_or(usize::MAX);
            while wanted > 0 {
                if left.is_empty() {
                    left = source.try_next().await?.ok_or_else(|| Refusal::invalid("the build context ends early"))?;
                    hash.update(&left);
                    // The reader leaves at the archive's end, or at its first fault.
                    let _ = copy.send(left.clone()).await;
                }
                let piece = left.split_to(wanted.min(left.len()));
                wanted -= piece.len();
                out.send(piece).await.map_err(|_| Refusal::failed("Daytona's storage stopped reading the upload"))?;
            }
            out.close_channel();
            Ok(())
        };
        tokio::try_join!(filling, async { json::succeeded(uploads::send(link, request).await?).await })?;
    }
    while let Some(chunk) = source.try_next().await? {
        hash.update(&chunk);
        let _ = copy.send(chunk).await;
    }
    match hex::encode(hash.finish()) == context.sha256 {
        true => Ok(()),
        false => Err(Refusal::invalid("the build context does not have the SHA-256 that was stated")),
    }
}
