//! Volumes. An agent reaches the contents of its own by mounting them, where policy sees each path.

use sandgate_policies::{Operation, Own};

use super::api::ModalRequest;
use super::proto::{AnyList, AnyVolumeMessage, ObjectCreationType, VolumeGetOrCreateRequest, VolumeListItem};
use crate::drivers::owned::{self, Made, volume_key as key};
use crate::wire::proto::Message;
use crate::{Call, Caller, Refusal};

pub fn get_or_create(mut rpc: ModalRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    let name = rpc.message.text(VolumeGetOrCreateRequest::DEPLOYMENT_NAME)?;
    let is_new = rpc.message.small(VolumeGetOrCreateRequest::OBJECT_CREATION_TYPE)? == ObjectCreationType::EPHEMERAL;
    if owned::acts_for_account(caller, &rpc.method) || (name.is_empty() && !is_new) {
        return Ok(rpc.manage_provider());
    }
    if !name.is_empty() {
        rpc.message =
            rpc.message.with(VolumeGetOrCreateRequest::DEPLOYMENT_NAME, &owned::own_name(caller.agent(), &name));
    }
    Ok(Call::new(owned::operation(Own::Volume, true, &rpc.method), async move |link| {
        rpc.rewrite(&*link, async |reply| {
            let (key, made) = (key(&reply.text(AnyVolumeMessage::VOLUME_ID)?), Made { name, ..Made::default() });
            link.sandboxes().claim_name(&key, &made.stored()).await.map(|()| reply)
        })
        .await
    }))
}

pub async fn one(rpc: ModalRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    let operation = using(std::slice::from_ref(&rpc.message), &rpc.method, caller).await?;
    Ok(rpc.relayed(operation))
}

/// For messages that each name a volume, such as a create's mounts.
pub async fn using(messages: &[Message], route: &str, caller: &dyn Caller) -> Result<Operation, Refusal> {
    let mut are_own = true;
    for message in messages {
        let claim = caller.lookup_name(&key(&message.text(AnyVolumeMessage::VOLUME_ID)?)).await?;
        are_own &= claim.is_some_and(|claim| claim.owner == caller.agent());
    }
    Ok(owned::operation(Own::Volume, are_own, route))
}

pub fn list(rpc: ModalRequest, caller: &dyn Caller) -> Call {
    if owned::acts_for_account(caller, &rpc.method) {
        return rpc.manage_provider();
    }
    Call::new(owned::operation(Own::Volume, true, &rpc.method), async move |link| {
        rpc.rewrite(&*link, async |reply| {
            let mut own = Vec::new();
            for item in reply.messages(AnyList::ITEMS)? {
                let claim = link.sandboxes().lookup_name(&key(&item.text(VolumeListItem::VOLUME_ID)?)).await?;
                let made = claim.filter(|claim| claim.owner == link.agent()).as_ref().and_then(Made::of);
                own.extend(made.map(|made| item.with(VolumeListItem::LABEL, &made.name)));
            }
            Ok(reply.with_all(AnyList::ITEMS, own))
        })
        .await
    })
}
