//! The archive of local files that every sandbox starts with. It is empty unless the agent syncs a directory.
//!
//! Beam may want it uploaded to a signed URL. The gateway has the SDK stream it instead, and uploads it itself.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method};
use sandgate_policies::Operation;

use super::api::{self, BeamRequest, GATEWAY, accepted};
use super::proto::{
    CreateObjectRequest, CreateObjectResponse, HeadObjectRequest, HeadObjectResponse, ObjectMetadata, PutObjectRequest,
    PutObjectResponse,
};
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

fn lookup(hash: &str) -> BeamRequest {
    api::internal(
        GATEWAY,
        "HeadObject",
        Message::of(HeadObjectRequest::HASH, hash).with(HeadObjectRequest::SUPPORTS_PUT_HEADERS, true),
    )
}

pub fn head(rpc: BeamRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    let lookup = lookup(&own_hash(caller.agent(), &rpc.message.text(HeadObjectRequest::HASH)?));
    Ok(Call::new(Operation::Inspect, async move |link| {
        let found = lookup.fetch(&*link).await?;
        // An upload that broke off leaves an object with no owner, which is then sent again.
        let id = found.text(HeadObjectResponse::OBJECT_ID)?;
        let exists =
            found.is_set(HeadObjectResponse::EXISTS) && link.sandboxes().lookup_name(&key(&id)).await?.is_some();
        let mut reply = Message::of(HeadObjectResponse::OK, true);
        if exists {
            reply = reply.with(HeadObjectResponse::EXISTS, true).with(HeadObjectResponse::OBJECT_ID, &id);
        }
        Ok(grpc::reply(reply))
    }))
}

pub async fn put(body: Bytes, caller: &dyn Caller) -> Result<Call, Refusal> {
    let (mut frames, mut parts) = (Frames::new(full(body), CONTROL_LIMIT), Vec::new());
    while let Some(frame) = frames.next().await? {
        parts.push(Message::parse(Frame::only(frame.into_bytes())?.message())?);
    }
    let first = parts.first().ok_or_else(|| Refusal::invalid("the upload is empty"))?;
    let hash = own_hash(caller.agent(), &first.text(PutObjectRequest::HASH)?);
    let content =
        parts.iter().map(|part| part.bytes(PutObjectRequest::OBJECT_CONTENT)).collect::<Result<Vec<_>, _>>()?.concat();
    // Its files are not decided one by one.
    let operation = match content.len() {
        ..=EMPTY_ZIP => Operation::Inspect,
        _ => crate::account_wide("PutObjectStream"),
    };
    Ok(Call::new(operation, async move |link| upload(link, hash, content.into()).await))
}

async fn upload(link: Arc<dyn Link>, hash: String, content: Bytes) -> Result<Response, Refusal> {
    let size = content.len() as u64;
    let metadata = Message::of(ObjectMetadata::NAME, &hash).with(ObjectMetadata::SIZE, size);
    let id = if lookup(&hash).fetch(&*link).await?.is_set(HeadObjectResponse::USE_WORKSPACE_STORAGE) {
        let create = Message::of(CreateObjectRequest::OBJECT_METADATA, metadata)
            .with(CreateObjectRequest::HASH, &hash)
            .with(CreateObjectRequest::SIZE, size)
            .with(CreateObjectRequest::OVERWRITE, true)
            .with(CreateObjectRequest::SUPPORTS_PUT_HEADERS, true);
        let made = api::internal(GATEWAY, "CreateObject", create).fetch(&*link).await?;
        let made = accepted(made, CreateObjectResponse::OK, CreateObjectResponse::ERROR_MSG)?;
        let unusable = || Refusal::failed("the provider's address for an upload is not valid");
        let mut request = http::Request::builder()
            .method(Method::PUT)
            .uri(made.text(CreateObjectResponse::PRESIGNED_URL)?)
            .body(full(content))
            .map_err(|_| unusable())?;
        for (name, value) in made.map(CreateObjectResponse::PUT_HEADERS)? {
            let (name, value) =
                HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok()).ok_or_else(unusable)?;
            request.headers_mut().insert(name, value);
        }
        // The store's own error could quote the signed URL.
        succeeded(link.send(request).await?)
            .await
            .map_err(|_| Refusal::failed("the provider's store refused an upload"))?;
        made.text(CreateObjectResponse::OBJECT_ID)?
    } else {
        let put = Message::of(PutObjectRequest::OBJECT_CONTENT, content)
            .with(PutObjectRequest::OBJECT_METADATA, metadata)
            .with(PutObjectRequest::HASH, &hash);
        let made = api::internal(GATEWAY, "PutObjectStream", put).fetch(&*link).await?;
        accepted(made, PutObjectResponse::OK, PutObjectResponse::ERROR_MSG)?.text(PutObjectResponse::OBJECT_ID)?
    };
    link.sandboxes().claim_name(&key(&id), &hash).await?;
    Ok(grpc::reply(Message::of(PutObjectResponse::OK, true).with(PutObjectResponse::OBJECT_ID, &id)))
}

pub async fn check_owner(id: &str, caller: &dyn Caller) -> Result<(), Refusal> {
    match caller.lookup_name(&key(id)).await? {
        Some(claim) if claim.owner == caller.agent() => Ok(()),
        _ => Err(Refusal::forbidden("the sandbox's files were not uploaded by this agent")),
    }
}

fn key(id: &str) -> String {
    format!("object:{id}")
}
