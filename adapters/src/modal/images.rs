//! Images: their builds, which run commands, and snapshots, which belong to the agent whose sandbox they are of.

use sandgate_policies::{Operation, Own};

use super::api::ModalRequest;
use super::mounts;
use super::proto::{
    AnyImageMessage, BaseImage, Image, ImageGetOrCreateRequest, ImageRegistryConfig, SandboxGetExitSnapshotResponse,
};
use super::secrets::Variables;
use crate::drivers::build::{self, Build};
use crate::drivers::owned::{self, Made};
use crate::wire::scoped;
use crate::{Call, Caller, Kind, NameClaim, Refusal, account_wide, manage};

/// What the SDK itself runs in its default image, on top of the official Python image.
const STANDARD_STEPS: [&str; 4] = [
    "RUN apt-get update",
    "RUN apt-get install -y gcc gfortran build-essential",
    "RUN pip install --upgrade pip wheel uv",
    "RUN echo 'debconf debconf/frontend select Noninteractive' | debconf-set-selections",
];
/// Fields of an `Image` that run the account's functions or reach its data.
const ACCOUNT_WIDE: [(u32, &str); 4] = [
    (Image::BUILD_FUNCTION_DEF, "a function"),
    (Image::BUILD_FUNCTION_GLOBALS, "a function"),
    (Image::BUILD_FUNCTION, "a function"),
    (Image::VOLUME_MOUNTS, "volumes"),
];

/// What an image is, as far as the gateway has seen.
pub struct Origin {
    /// The registry image that it starts from, or else its id.
    pub template: String,
    /// Whose files it holds: those of an agent's sandbox, or those that it uploaded.
    pub snapshot_of: Option<NameClaim>,
}

pub async fn origin(id: &str, caller: &dyn Caller) -> Result<Origin, Refusal> {
    let template = caller.lookup_name(&image_key(id)).await?.map_or_else(|| id.to_owned(), |claim| claim.value);
    Ok(Origin { template, snapshot_of: caller.lookup_name(&snapshot_key(id)).await? })
}

/// Refuses another agent's snapshot, for a call in which policy could not see whose it is.
pub async fn usable(id: &str, caller: &dyn Caller) -> Result<Origin, Refusal> {
    let origin = origin(id, caller).await?;
    if origin.snapshot_of.as_ref().is_some_and(|claim| claim.owner != caller.agent()) {
        return Err(Refusal::forbidden("that image is another agent's, or a snapshot of another agent's sandbox"));
    }
    Ok(origin)
}

pub async fn build(mut rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let image = rpc.message.message(ImageGetOrCreateRequest::IMAGE)?;
    let mut bases = vec![(String::new(), rpc.message.text(ImageGetOrCreateRequest::EXISTING_IMAGE_ID)?)];
    for base in image.messages(Image::BASE_IMAGES)? {
        bases.push((base.text(BaseImage::DOCKER_TAG)?, base.text(BaseImage::IMAGE_ID)?));
    }
    let mut commands = image.texts(Image::DOCKERFILE_COMMANDS)?;
    let steps = build::instructions(&commands.join("\n"));
    let from = build::base(&steps);
    let (mut template, mut source) = (from.unwrap_or("build").to_owned(), None);
    for (tag, id) in bases.iter().filter(|(_, id)| !id.is_empty()) {
        let origin = usable(id, caller).await?;
        source = source.or(origin.snapshot_of.map(|claim| claim.value));
        if from.is_none_or(|from| from == tag) {
            template = origin.template;
        }
    }

    // An `ENV` or a `COPY` could turn the standard steps into the agent's own.
    let is_stock = bases.len() == 1
        && template.starts_with("python:")
        && steps.iter().all(|step| ["FROM ", "RUN ", "CMD "].iter().any(|keyword| step.starts_with(keyword)));
    let is_standard = |step: &&String| is_stock && STANDARD_STEPS.contains(&step.as_str());
    let own = Build::of_dockerfile(steps.iter().filter(|step| !is_standard(step)));
    let mut limit = "Modal runs an image's build steps with an open network".to_owned();
    if steps.iter().any(|step| step.ends_with("-r /modal_requirements.txt")) {
        limit += ", and image builders up to 2024.10 add steps that install whatever the client lists. \
                  MODAL_IMAGE_BUILDER_VERSION=2025.06 in the agent's environment does without them";
    }
    own.check_network(caller, &limit)?;
    let registry_secret = image
        .message(Image::IMAGE_REGISTRY_CONFIG)?
        .texts(ImageRegistryConfig::SECRET_ID)?
        .into_iter()
        .filter(|id| !id.is_empty());
    let variables = Variables::gather(
        image.texts(Image::SECRET_IDS)?.into_iter().chain(registry_secret).collect(),
        Vec::new(),
        caller,
    )
    .await?;
    let used = ACCOUNT_WIDE.iter().filter(|(tag, _)| image.is_set(*tag)).map(|(_, name)| *name);
    let used = used
        .chain(rpc.message.is_set(ImageGetOrCreateRequest::BUILD_FUNCTION_ID).then_some("a function"))
        .map(|name| account_wide(&format!("build with {name}")));
    let mut operations: Vec<_> = own.operations.into_iter().chain(variables.operations()).chain(used).collect();
    if let Some(context) = image.optional_text(Image::CONTEXT_MOUNT_ID)? {
        match mounts::is_own(caller, &context).await? {
            Some(true) => {
                operations.push(owned::operation(Own::Image, true, &rpc.method));
                source = source.or(Some(Made::default().stored()));
                // Modal gives equal images one id, and this one has to be the agent's alone.
                commands.extend([String::new(), format!("ENV SANDGATE_IMAGE={}", scoped(caller.agent(), "image"))]);
                let image = image.with_all(Image::DOCKERFILE_COMMANDS, &commands);
                rpc.message = rpc.message.with(ImageGetOrCreateRequest::IMAGE, image);
            }
            Some(false) => {}
            None => operations.push(account_wide("build with a mount")),
        }
    }
    operations.extend(operations.is_empty().then_some(Operation::Inspect));

    Ok(Call::new(operations, async move |link| {
        rpc.rewrite(&*link, async |reply| {
            let id = reply.text(AnyImageMessage::IMAGE_ID)?;
            if let Some(source) = source {
                link.sandboxes().claim_name(&snapshot_key(&id), &source).await?;
            }
            match link.sandboxes().claim_name(&image_key(&id), &template).await {
                // Agents that ask for the same image get the same id.
                Err(refusal) if refusal.kind != Kind::Forbidden => Err(refusal),
                _ => Ok(reply),
            }
        })
        .await
    }))
}

/// A snapshot is decided on the sandbox that it was taken of. An image with no agent's files is the account's.
pub async fn one(rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let source = caller.lookup_name(&snapshot_key(&rpc.message.text(AnyImageMessage::IMAGE_ID)?)).await?;
    if let Some(built) = source.as_ref().filter(|claim| Made::of(claim).is_some()) {
        let operation = owned::operation(Own::Image, built.owner == caller.agent(), &rpc.method);
        return Ok(rpc.relayed(operation));
    }
    if let Some(source) = &source {
        caller.select(&source.value).await?;
    }
    Ok(match (rpc.method == "ImageDelete", source) {
        (true, Some(_)) => rpc.relayed(manage("delete-snapshot")),
        (true, None) => rpc.manage_provider(),
        (false, _) => rpc.relayed(Operation::Inspect),
    })
}

pub fn snapshot(rpc: ModalRequest, also: Vec<Operation>) -> Call {
    Call::new([Operation::Snapshot].into_iter().chain(also).collect::<Vec<_>>(), async move |link| {
        rpc.rewrite(&*link, async |reply| {
            let id = if rpc.method.starts_with("SandboxGetExitSnapshot") {
                reply.message(SandboxGetExitSnapshotResponse::SUCCESS)?.text(AnyImageMessage::IMAGE_ID)?
            } else {
                reply.text(AnyImageMessage::IMAGE_ID)?
            };
            if !id.is_empty() {
                link.sandboxes().claim_name(&snapshot_key(&id), &rpc.api.sandbox).await?;
            }
            Ok(reply)
        })
        .await
    })
}

fn image_key(id: &str) -> String {
    format!("image:{id}")
}

fn snapshot_key(id: &str) -> String {
    format!("snapshot:{id}")
}
