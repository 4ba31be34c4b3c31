//! A create that a warm pool answers. Modal can change a sandbox's network and its tags, but not its timeout.

use super::CONTROL;
use super::api::{ModalRequest, TASK};
use super::network::Routes;
use super::proto::{
    Sandbox, SandboxCreateV2Request, SandboxCreateV2Response, SandboxHandleMetadata, SandboxTagsSetRequest,
};
use crate::wire::proto::Message;
use crate::wire::scoped;
use crate::{Link, Refusal, SHAPE};

/// Modal's, for a create that names none.
pub const DEFAULT_TIMEOUT: u64 = 300;

/// Only a create that asks for nothing but an image in an app has a shape.
pub fn shape(rpc: &ModalRequest) -> Result<Option<String>, Refusal> {
    let (request, definition) = (&rpc.message, rpc.message.message(SandboxCreateV2Request::DEFINITION)?);
    // The subject version means nothing unless the sandbox asks for an identity token, which no pooled one does.
    let free = [
        Sandbox::IMAGE_ID,
        Sandbox::TIMEOUT_SECS,
        Sandbox::BLOCK_NETWORK,
        Sandbox::NETWORK_ACCESS,
        Sandbox::OUTBOUND_POLICY,
        Sandbox::OIDC_SUBJECT_VERSION,
    ];
    let is_blank = |tag| match tag {
        Sandbox::RESOURCES | Sandbox::SCHEDULER_PLACEMENT | Sandbox::OPEN_PORTS => {
            definition.message(tag).is_ok_and(|inner| only(&inner, |_| false))
        }
        tag => free.contains(&tag),
    };
    let plain = rpc.method.ends_with("V2")
        && only(request, |tag| {
            [SandboxCreateV2Request::APP_ID, SandboxCreateV2Request::DEFINITION, SandboxCreateV2Request::TAGS]
                .contains(&tag)
        })
        && only(&definition, is_blank);
    let (app, image) = (request.text(SandboxCreateV2Request::APP_ID)?, definition.text(Sandbox::IMAGE_ID)?);
    Ok(plain.then(|| scoped(SHAPE, format!("{app} {image}"))))
}

/// Gives the reply that a create would have had.
pub async fn prepare(link: &dyn Link, id: String, create: &ModalRequest, routes: &Routes) -> Result<Message, Refusal> {
    let (task, request) = (link.sandboxes().secret(TASK).unwrap_or_default(), &create.message);
    routes.update(create, &id).fetch(link).await?;
    if request.is_set(SandboxCreateV2Request::TAGS) {
        let tags = Message::of(SandboxTagsSetRequest::SANDBOX_ID, &id)
            .with_all(SandboxTagsSetRequest::TAGS, request.messages(SandboxCreateV2Request::TAGS)?);
        create.beside(CONTROL, "SandboxTagsSetV2", tags).fetch(link).await?;
    }
    let metadata = Message::of(SandboxHandleMetadata::APP_ID, &request.text(SandboxCreateV2Request::APP_ID)?);
    Ok(Message::of(SandboxCreateV2Response::SANDBOX_ID, &id)
        .with(SandboxCreateV2Response::TASK_ID, &task)
        .with(SandboxCreateV2Response::METADATA, metadata))
}

fn only(message: &Message, may_be_set: impl Fn(u32) -> bool) -> bool {
    message.tags().all(|tag| may_be_set(tag) || !message.is_set(tag))
}
