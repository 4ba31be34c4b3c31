//! A create that a warm pool answers. Modal can change a sandbox's network and its tags, but not its timeout.

use super::create::{
    BLOCK_NETWORK, DEFINITION, IMAGE, NETWORK_ACCESS, OPEN_PORTS, PLACEMENT, RESOURCES, TAGS, TIMEOUT,
};
use super::rpc::{Rpc, TASK};
use crate::wire::proto::Message;
use crate::wire::scoped;
use crate::{Link, Refusal, SHAPE};

/// Modal's, for a create that names none.
pub const DEFAULT_TIMEOUT: u64 = 300;
const APP: u32 = 1;
/// Means nothing unless the sandbox asks for an identity token, which no pooled one does.
const OIDC_SUBJECT_VERSION: u32 = 45;

/// Only a create that asks for nothing but an image in an app has a shape.
pub fn shape(rpc: &Rpc) -> Result<Option<String>, Refusal> {
    let (request, definition) = (&rpc.message, rpc.message.message(DEFINITION)?);
    let free = [IMAGE, TIMEOUT, BLOCK_NETWORK, NETWORK_ACCESS, OIDC_SUBJECT_VERSION];
    let is_blank = |tag| match tag {
        RESOURCES | PLACEMENT | OPEN_PORTS => definition.message(tag).is_ok_and(|inner| only(&inner, |_| false)),
        tag => free.contains(&tag),
    };
    let plain = rpc.method.ends_with("V2")
        && only(request, |tag| [APP, DEFINITION, TAGS].contains(&tag))
        && only(&definition, is_blank);
    let (app, image) = (request.text(APP)?, definition.text(IMAGE)?);
    Ok(plain.then(|| scoped(SHAPE, format!("{app} {image}"))))
}

/// Gives the create's reply: the sandbox (1), its task (3), and its metadata (4), which names its app (2).
pub async fn prepare(link: &dyn Link, id: String, create: &Rpc) -> Result<Message, Refusal> {
    let (task, request) = (link.sandboxes().secret(TASK).unwrap_or_default(), &create.message);
    let mut rpc = create.clone();
    rpc.head.headers.remove("x-idempotency-key");
    (rpc.is_for_router, rpc.method, rpc.sandbox) = (true, "TaskSetNetworkAccess".into(), id.clone());
    rpc.message = Message::of(1, &task).with(2, request.message(DEFINITION)?.message(NETWORK_ACCESS)?);
    rpc.call(link).await?.succeeded()?;
    if request.is_set(TAGS) {
        rpc.aside(link, "SandboxTagsSetV2", &Message::of(2, &id).with_all(3, request.messages(TAGS)?)).await?;
    }
    Ok(Message::of(1, &id).with(3, &task).with(4, Message::of(2, &request.text(APP)?)))
}

fn only(message: &Message, may_be_set: impl Fn(u32) -> bool) -> bool {
    message.tags().all(|tag| may_be_set(tag) || !message.is_set(tag))
}
