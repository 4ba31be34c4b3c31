//! Images: their builds, which run commands, and snapshots, which belong to the agent whose sandbox they are of.

use sandgate_policies::{Command, Exec, Operation};

use super::api::ModalRequest;
use super::proto::{
    AnyImageMessage, BaseImage, Image, ImageGetOrCreateRequest, ImageRegistryConfig, SandboxGetExitSnapshotResponse,
};
use super::secrets::Variables;
use crate::{Call, Caller, Kind, NameClaim, Refusal, account_wide, manage};

/// What the SDK itself runs in its default image, on top of the official Python image.
const STANDARD_STEPS: [&str; 4] = [
    "RUN apt-get update",
    "RUN apt-get install -y gcc gfortran build-essential",
    "RUN pip install --upgrade pip wheel uv",
    "RUN echo 'debconf debconf/frontend select Noninteractive' | debconf-set-selections",
];
/// Instructions that run nothing.
const INERT: [&str; 10] = ["FROM", "COPY", "ENV", "ARG", "WORKDIR", "USER", "LABEL", "EXPOSE", "STOPSIGNAL", "VOLUME"];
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
    /// The sandbox that it holds the files of.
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
        return Err(Refusal::forbidden("that image is a snapshot of another agent's sandbox"));
    }
    Ok(origin)
}

pub async fn build(rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let image = rpc.message.message(ImageGetOrCreateRequest::IMAGE)?;
    let mut bases = vec![(String::new(), rpc.message.text(ImageGetOrCreateRequest::EXISTING_IMAGE_ID)?)];
    for base in image.messages(Image::BASE_IMAGES)? {
        bases.push((base.text(BaseImage::DOCKER_TAG)?, base.text(BaseImage::IMAGE_ID)?));
    }
    let steps = instructions(&image.texts(Image::DOCKERFILE_COMMANDS)?.join("\n"));
    let from = steps
        .iter()
        .rev()
        .find_map(|step| step.strip_prefix("FROM ")?.split_whitespace().find(|word| !word.starts_with("--")));
    let (mut template, mut source) = (from.unwrap_or("build").to_owned(), None);
    for (tag, id) in bases.iter().filter(|(_, id)| !id.is_empty()) {
        let origin = usable(id, caller).await?;
        source = source.or(origin.snapshot_of);
        if from.is_none_or(|from| from == tag) {
            template = origin.template;
        }
    }

    // An `ENV` or a `COPY` could turn the standard steps into the agent's own.
    let is_stock = bases.len() == 1
        && template.starts_with("python:")
        && steps.iter().all(|step| ["FROM ", "RUN ", "CMD "].iter().any(|keyword| step.starts_with(keyword)));
    let is_standard = |step: &&String| is_stock && STANDARD_STEPS.contains(&step.as_str());
    let own: Vec<_> = steps.iter().filter(|step| !is_standard(step)).filter_map(|step| command(step)).collect();
    if own.iter().any(|(_, runs_now)| *runs_now) && caller.new_network(None)?.hosts.is_some() {
        let mut limit = "Modal runs an image's build steps with an open network".to_owned();
        if steps.iter().any(|step| step.ends_with("-r /modal_requirements.txt")) {
            limit += ", and image builders up to 2024.10 add steps that install whatever the client lists. \
                      MODAL_IMAGE_BUILDER_VERSION=2025.06 in the agent's environment does without them";
        }
        caller.account()?.gap("builds", &limit)?;
    }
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
    let execs =
        own.into_iter().map(|(command, _)| Operation::Exec(Exec { cwd: Some("/".into()), ..Exec::new(command) }));
    let mut operations: Vec<_> = execs.chain(variables.operations()).chain(used).collect();
    operations.extend(operations.is_empty().then_some(Operation::Inspect));

    Ok(Call::new(operations, async move |link| {
        rpc.rewrite(&*link, async |reply| {
            let id = reply.text(AnyImageMessage::IMAGE_ID)?;
            if let Some(source) = source {
                link.sandboxes().claim_name(&snapshot_key(&id), &source.value).await?;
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

/// A snapshot is decided on the sandbox that it was taken of. Any other image is the account's.
pub async fn one(rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let source = caller.lookup_name(&snapshot_key(&rpc.message.text(AnyImageMessage::IMAGE_ID)?)).await?;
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

/// A Dockerfile's instructions, each on one line with its keyword in capitals.
fn instructions(dockerfile: &str) -> Vec<String> {
    let (mut found, mut current) = (Vec::new(), String::new());
    // A comment with `=` may be a directive that changes how the rest is read, so it stays, to be found unreadable.
    let is_text = |line: &&str| !line.trim().is_empty() && (!line.trim_start().starts_with('#') || line.contains('='));
    for line in dockerfile.lines().filter(is_text).chain([""]) {
        let continued = line.trim_end().strip_suffix('\\').filter(|_| !line.trim_start().starts_with('#'));
        if line.trim_start().starts_with('#') {
            found.push(line.trim().to_owned());
            continue;
        }
        current.push_str(continued.unwrap_or(line));
        if continued.is_none() && !current.trim().is_empty() {
            let text = std::mem::take(&mut current);
            let (keyword, rest) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
            found.push(format!("{} {}", keyword.to_uppercase(), rest.trim()));
        }
    }
    found
}

/// What an instruction runs, and whether during the build rather than when a sandbox starts.
fn command(instruction: &str) -> Option<(Command, bool)> {
    let (keyword, rest) = instruction.split_once(' ').unwrap_or((instruction, ""));
    // A here-document's lines would be taken for instructions.
    let is_plain = !rest.contains("<<");
    match (keyword, serde_json::from_str::<Vec<String>>(rest)) {
        _ if is_plain && INERT.contains(&keyword) => None,
        ("CMD" | "ENTRYPOINT", Ok(argv)) if argv.is_empty() || (argv.len() == 2 && argv.first()? == "sleep") => None,
        ("RUN" | "CMD" | "ENTRYPOINT", Ok(argv)) => Some((Command::Argv(argv), keyword == "RUN")),
        ("RUN" | "CMD" | "ENTRYPOINT", _) if is_plain && !rest.starts_with("--") => {
            Some((Command::Line(rest.to_owned()), keyword == "RUN"))
        }
        _ => Some((Command::Opaque(instruction.to_owned()), true)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commands(dockerfile: &str) -> Vec<Command> {
        instructions(dockerfile).iter().filter_map(|step| command(step)).map(|(command, _)| command).collect()
    }

    #[test]
    fn finds_each_command_however_it_is_spelled() {
        let dockerfile = "FROM a\r\n# note\n  run\tone \\\n# inside\n  two\nRUN [\"three\"]\nENV A=b\nCMD fo\\\nur \\";
        let expected =
            [Command::Line("one   two".into()), Command::Argv(vec!["three".into()]), Command::Line("four".into())];
        assert_eq!(commands(dockerfile), expected);
    }

    #[test]
    fn what_it_cannot_follow_is_opaque() {
        for step in [
            "SHELL [\"other\"]",
            "ONBUILD RUN a",
            "RUN --mount=type=cache a",
            "RUN <<END",
            "# escape=`",
            "ADD https://a.test /",
        ] {
            assert!(matches!(commands(step).as_slice(), [Command::Opaque(_)]), "{step}");
        }
    }
}
