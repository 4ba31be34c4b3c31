//! The archive of local files that every sandbox starts with. It is empty unless the agent syncs a directory.
//!
//! Beam may want it uploaded to a signed URL. The gateway has the SDK stream it instead, and uploads it itself.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method};
use sandgate_policies::Operation;

use super::rpc::{GATEWAY, Rpc, accepted};
use crate::wire::frames::{Frame, Frames};
use crate::wire::json::succeeded;
use crate::wire::proto::Message;
use crate::wire::{CONTROL_LIMIT, Response, full, grpc, scoped};
use crate::{Call, Caller, Link, Refusal};

/// A zip with no files is only the record that ends it.
const EMPTY_ZIP: usize = 22;

/// Beam takes a hash on trust, so each agent gets its own.
fn own_hash(agent: &str, hash: &str) -> String {
    scoped(agent, hash).repeat(2)
}

fn lookup(hash: &str) -> Rpc {
    // With `supports_put_headers`.
    Rpc::new(GATEWAY, "HeadObject", Message::of(1, hash).with(2, 1))
}

pub fn head(rpc: Rpc, caller: &dyn Caller) -> Result<Call, Refusal> {
    let lookup = lookup(&own_hash(caller.agent(), &rpc.message.text(1)?));
    Ok(Call::new(Operation::Inspect, async move |link| {
        let found = lookup.call(&*link).await?.succeeded()?;
        // An upload that broke off leaves an object with no owner, which is then sent again.
        let id = found.text(3)?;
        let exists = found.is_set(2) && link.sandboxes().lookup_name(&key(&id)).await?.is_some();
        Ok(grpc::reply(if exists { Message::of(1, 1).with(2, 1).with(3, &id) } else { Message::of(1, 1) }))
    }))
}

pub async fn put(body: Bytes, caller: &dyn Caller) -> Result<Call, Refusal> {
    let (mut frames, mut parts) = (Frames::new(full(body), CONTROL_LIMIT), Vec::new());
    while let Some(frame) = frames.next().await? {
        parts.push(Message::parse(Frame::only(frame.into_bytes())?.message())?);
    }
    let first = parts.first().ok_or_else(|| Refusal::invalid("the upload is empty"))?;
    let hash = own_hash(caller.agent(), &first.text(3)?);
    let content = parts.iter().map(|part| part.bytes(1)).collect::<Result<Vec<_>, _>>()?.concat();
    // Its files are not decided one by one.
    let operation = match content.len() {
        ..=EMPTY_ZIP => Operation::Inspect,
        _ => Operation::ManageProvider { route: "PutObjectStream".into() },
    };
    Ok(Call::new(operation, async move |link| upload(link, hash, content.into()).await))
}

async fn upload(link: Arc<dyn Link>, hash: String, content: Bytes) -> Result<Response, Refusal> {
    let size = content.len() as u64;
    let metadata = Message::of(1, &hash).with(2, size);
    // `use_workspace_storage`
    let made = if lookup(&hash).call(&*link).await?.succeeded()?.is_set(6) {
        // With `overwrite` and `supports_put_headers`.
        let create = Message::of(1, metadata).with(2, &hash).with(3, size).with(4, 1).with(5, 1);
        let made = accepted(Rpc::new(GATEWAY, "CreateObject", create).call(&*link).await?.succeeded()?, 1, 4)?;
        let unusable = || Refusal::failed("the provider's address for an upload is not valid");
        let mut request = http::Request::builder()
            .method(Method::PUT)
            .uri(made.text(3)?)
            .body(full(content))
            .map_err(|_| unusable())?;
        for (name, value) in made.map(5)? {
            let (name, value) =
                HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok()).ok_or_else(unusable)?;
            request.headers_mut().insert(name, value);
        }
        // The store's own error could quote the signed URL.
        succeeded(link.send(request).await?)
            .await
            .map_err(|_| Refusal::failed("the provider's store refused an upload"))?;
        made
    } else {
        let put = Message::of(1, content).with(2, metadata).with(3, &hash);
        accepted(Rpc::new(GATEWAY, "PutObjectStream", put).call(&*link).await?.succeeded()?, 1, 3)?
    };
    let id = made.text(2)?;
    link.sandboxes().claim_name(&key(&id), &hash).await?;
    Ok(grpc::reply(Message::of(1, 1).with(2, &id)))
}

pub async fn check_owner(id: &str, caller: &dyn Caller) -> Result<(), Refusal> {
    match caller.lookup_name(&key(id)).await? {
        Some(note) if note.owner == caller.agent() => Ok(()),
        _ => Err(Refusal::forbidden("the sandbox's files were not uploaded by this agent")),
    }
}

fn key(id: &str) -> String {
    format!("object:{id}")
}
