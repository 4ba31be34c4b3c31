//! Local files for an image or a sandbox. The SDK uploads their contents, and then lists them in a mount.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use sandgate_policies::{Access, Operation, Own};

use super::api::ModalRequest;
use super::proto::{
    AnyList, BlobCreateRequest, BlobCreateResponse, MountFile, MountGetOrCreateRequest, MountGetOrCreateResponse,
    MultiPartUpload,
};
use super::secrets::ANONYMOUS;
use crate::drivers::owned;
use crate::drivers::uploads::{self, Target};
use crate::wire::proto::Message;
use crate::wire::scoped;
use crate::{Call, Caller, Link, Refusal};

/// What is stored with a mount that its agent made for itself, and not for the account.
const OWN: &str = "own";

pub fn put_file(rpc: ModalRequest) -> Call {
    let operation = owned::operation(Own::Image, true, &rpc.method);
    rpc.relayed(operation)
}

/// A named mount is the account's.
pub fn create(rpc: ModalRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    let kind = rpc.message.small(MountGetOrCreateRequest::OBJECT_CREATION_TYPE)?;
    if rpc.message.is_set(MountGetOrCreateRequest::DEPLOYMENT_NAME) || !ANONYMOUS.contains(&kind) {
        return Ok(rpc.manage_provider());
    }
    let is_own = !owned::acts_for_account(caller, &rpc.method);
    let mut operations = vec![owned::operation(Own::Image, is_own, &rpc.method)];
    for file in rpc.message.messages(MountGetOrCreateRequest::FILES)?.iter().filter(|_| is_own) {
        let (path, base) = (file.text(MountFile::FILENAME)?, Some("/".into()));
        operations.push(Operation::File { access: Access::Write, path, user: None, base, bytes: None });
    }
    Ok(Call::new(operations, async move |link| {
        rpc.rewrite(&*link, async |reply| {
            let key = key(link.agent(), &reply.text(MountGetOrCreateResponse::MOUNT_ID)?);
            link.sandboxes().claim_name(&key, if is_own { OWN } else { "shared" }).await.map(|()| reply)
        })
        .await
    }))
}

/// What a create with these mounts needs, if it has any.
pub async fn using(ids: &[String], route: &str, caller: &dyn Caller) -> Result<Option<Operation>, Refusal> {
    let mut are_own = true;
    for id in ids {
        are_own &= is_own(caller, id).await? == Some(true);
    }
    Ok((!ids.is_empty()).then(|| owned::operation(Own::Image, are_own, route)))
}

/// `None` if the agent did not make it, and otherwise whether it made it for itself.
pub async fn is_own(caller: &dyn Caller, id: &str) -> Result<Option<bool>, Refusal> {
    Ok(caller.lookup_name(&key(caller.agent(), id)).await?.map(|claim| claim.value == OWN))
}

/// Modal may give two agents with the same files one id.
fn key(agent: &str, id: &str) -> String {
    format!("mount:{}", scoped(agent, id))
}

/// A large file goes to Modal's storage. The SDK sends a whole one only to hosts that it knows, and parts to any, so it
/// is always told of parts.
pub fn blob(rpc: ModalRequest) -> Result<Call, Refusal> {
    let length = rpc.message.number(BlobCreateRequest::CONTENT_LENGTH)?.unwrap_or_default();
    let md5 = rpc.message.text(BlobCreateRequest::CONTENT_MD5)?;
    Ok(Call::new(owned::operation(Own::Image, true, &rpc.method), async move |link| {
        rpc.rewrite(&*link, async |reply| {
            let mut uploads = Vec::new();
            for url in reply.message(BlobCreateResponse::UPLOAD_URLS)?.texts(AnyList::ITEMS)? {
                uploads.push(as_one_part(&*link, url, length, &md5)?);
            }
            for parts in reply.message(BlobCreateResponse::MULTIPARTS)?.messages(AnyList::ITEMS)? {
                let ours = |url| uploads::url(&*link, "modal", &Target::Storage { url, headers: BTreeMap::new() });
                let urls: Result<Vec<_>, _> =
                    parts.texts(MultiPartUpload::UPLOAD_URLS)?.into_iter().map(ours).collect();
                let length = parts.number(MultiPartUpload::PART_LENGTH)?.unwrap_or_default();
                uploads.push(in_parts(length, &urls?, &ours(parts.text(MultiPartUpload::COMPLETION_URL)?)?));
            }
            Ok(Message::default()
                .with_all(BlobCreateResponse::BLOB_IDS, &reply.texts(BlobCreateResponse::BLOB_IDS)?)
                .with(BlobCreateResponse::MULTIPARTS, Message::default().with_all(AnyList::ITEMS, uploads)))
        })
        .await
    }))
}

/// The gateway answers the completion as S3 would: with the MD5 of the parts' MD5s, and their count.
fn as_one_part(link: &dyn Link, url: String, length: u64, md5: &str) -> Result<Message, Refusal> {
    let tag = hex::encode(Md5::digest(BASE64_STANDARD.decode(md5).map_err(Refusal::invalid)?));
    let done = format!("<CompleteMultipartUploadResult><ETag>\"{tag}-1\"</ETag></CompleteMultipartUploadResult>");
    let headers = [("content-md5", md5), ("content-type", "application/octet-stream")];
    let headers = headers.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
    let part = uploads::url(link, "modal", &Target::Storage { url, headers })?;
    Ok(in_parts(length, &[part], &uploads::url(link, "modal", &Target::Answer(done))?))
}

fn in_parts(length: u64, urls: &[String], completion: &str) -> Message {
    Message::of(MultiPartUpload::PART_LENGTH, length)
        .with_all(MultiPartUpload::UPLOAD_URLS, urls)
        .with(MultiPartUpload::COMPLETION_URL, completion)
}
