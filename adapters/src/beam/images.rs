//! Images. Beam knows one by a hash, so the gateway stores the name that policy should see.

use std::sync::Arc;

use sandgate_policies::Operation;

use super::api::BeamRequest;
use super::proto::{
    AnySandboxResponse, BuildImageRequest, CreateImageFromFilesystemResponse, VerifyImageBuildRequest,
    VerifyImageBuildResponse,
};
use crate::wire::proto::Message;
use crate::wire::{grpc, scoped};
use crate::{Call, Caller, Link, Refusal};

/// A `VerifyImageBuildRequest` has these two under the same numbers.
const PYTHON_VERSION: u32 = BuildImageRequest::PYTHON_VERSION;
const IGNORE_PYTHON: u32 = BuildImageRequest::IGNORE_PYTHON;

pub fn verify(rpc: BeamRequest) -> Result<Call, Refusal> {
    let name = plain_name(&rpc.message, VerifyImageBuildRequest::EXISTING_IMAGE_URI)?;
    Ok(Call::new(Operation::Inspect, async move |link| {
        let answer = rpc.call(&*link).await?;
        if let Some((reply, name)) = answer.message.as_ref().zip(name) {
            link.sandboxes()
                .claim_name(&name_key(link.agent(), &reply.text(VerifyImageBuildResponse::IMAGE_ID)?), &name)
                .await?;
        }
        Ok(answer.into_response())
    }))
}

/// A build pulls from any host and runs commands outside any network rule. Only Beam's own Python needs no leave.
pub fn build(rpc: BeamRequest) -> Result<Call, Refusal> {
    let is_stock = rpc.message.tags().all(|tag| tag == PYTHON_VERSION || !rpc.message.is_set(tag));
    let route = match plain_name(&rpc.message, BuildImageRequest::EXISTING_IMAGE_URI)? {
        Some(_) if is_stock => return Ok(rpc.relayed(Operation::Inspect)),
        Some(name) => format!("pull {name}"),
        None => "BuildImage".into(),
    };
    Ok(rpc.relayed(crate::account_wide(&route)))
}

/// The base image in the field `base`, or else the Python version, unless anything is added to it.
fn plain_name(image: &Message, base: u32) -> Result<Option<String>, Refusal> {
    let is_plain = image.tags().all(|tag| [PYTHON_VERSION, IGNORE_PYTHON, base].contains(&tag) || !image.is_set(tag));
    let name = image.text(if image.is_set(base) { base } else { PYTHON_VERSION })?;
    Ok(is_plain.then_some(name))
}

/// The template's name, and its owner if it is a snapshot.
pub async fn template(id: &str, caller: &dyn Caller) -> Result<(String, Option<String>), Refusal> {
    if let Some(snapshot) = caller.lookup_name(&snapshot_key(id)).await? {
        return Ok((id.to_owned(), Some(snapshot.owner)));
    }
    Ok((
        caller.lookup_name(&name_key(caller.agent(), id)).await?.map_or_else(|| id.to_owned(), |claim| claim.value),
        None,
    ))
}

pub fn snapshot(rpc: BeamRequest) -> Call {
    Call::new(Operation::Snapshot, async move |link: Arc<dyn Link>| {
        let reply = rpc.fetch(&*link).await?;
        if reply.is_set(AnySandboxResponse::OK) {
            link.sandboxes()
                .claim_name(&snapshot_key(&reply.text(CreateImageFromFilesystemResponse::IMAGE_ID)?), "")
                .await?;
        }
        Ok(grpc::reply(reply))
    })
}

fn name_key(agent: &str, id: &str) -> String {
    format!("image:{}", scoped(agent, id))
}

fn snapshot_key(id: &str) -> String {
    format!("snapshot:{id}")
}
