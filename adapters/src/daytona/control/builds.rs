//! Builds: v0's snapshots and sandboxes from a Dockerfile, v2's images, and the logs of each.

use http::{Method, StatusCode};
use sandgate_policies::{Command, Operation, Own};
use serde_json::{Value, json};

use super::snapshots::IMAGES;
use crate::daytona::api::{DaytonaRequest, Generation, text_in};
use crate::daytona::contexts;
use crate::drivers::build::{self, Build};
use crate::drivers::owned::{self, Made};
use crate::wire::json::{self, Object, only_fields};
use crate::wire::{copy_headers, empty, encode, outbound, relay, secret_header};
use crate::{Call, Caller, Link, Refusal};

/// Where the gateway serves a build's logs, as `build-logs/KIND/ID`. The SDKs insist on that shape.
pub const LOGS: &str = "build-logs";
const INFO: &str = "buildInfo";
const SNAPSHOT: [&str; 11] =
    ["name", "imageName", "entrypoint", "cpu", "gpu", "gpuType", "memory", "disk", INFO, "regionId", "sandboxClass"];
const IMAGE: [&str; 7] =
    ["name", "source", "dockerfile", "context_upload_id", "cpu_arch", "idle_expiry_seconds", "region_id"];

fn steps(dockerfile: &str, caller: &dyn Caller) -> Result<Build, Refusal> {
    let build = Build::of_dockerfile(&build::instructions(dockerfile));
    build.check_network(caller, "Daytona runs an image's build steps with an open network").map(|()| build)
}

/// The steps of a v0 request's `buildInfo`, if the build is the agent's own.
pub fn read_info(request: &mut DaytonaRequest, is_own: bool, caller: &dyn Caller) -> Result<Build, Refusal> {
    let Some(mut info) = request.get::<Object>(INFO)? else { return Ok(Build::default()) };
    let hashes: Vec<String> = json::field(&info, "contextHashes")?.unwrap_or_default();
    if !hashes.is_empty() {
        let own = hashes.iter().map(|hash| contexts::v0::own_hash(caller.agent(), hash));
        info.insert("contextHashes".into(), own.collect());
        request.set(INFO, info.clone());
    }
    if !is_own {
        return Ok(Build::default());
    }
    only_fields(&info, "buildInfo.", &["dockerfileContent", "contextHashes"], &*caller.account()?)?;
    steps(&json::field::<String>(&info, "dockerfileContent")?.unwrap_or_default(), caller)
}

/// Adds the last context to a `buildInfo` that has any, and returns the Dockerfile that has to be uploaded as that.
pub fn pin(request: &mut DaytonaRequest, caller: &dyn Caller) -> Option<String> {
    let info = request.body.get_mut(INFO)?;
    let dockerfile = text_in(info, "dockerfileContent")?.to_owned();
    let hashes = info.get_mut("contextHashes")?.as_array_mut().filter(|hashes| !hashes.is_empty())?;
    hashes.push(contexts::v0::pinned_hash(caller.agent(), &dockerfile).into());
    Some(dockerfile)
}

pub fn after_pinning(call: Call, dockerfile: Option<String>) -> Call {
    let Some(dockerfile) = dockerfile else { return call };
    call.after(async move |link| contexts::v0::pin_dockerfile(&*link, &dockerfile).await.map(|()| None))
}

pub fn snapshot(mut request: DaytonaRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    let route = request.route();
    let is_own = !owned::acts_for_account(caller, &route);
    let mut build = read_info(&mut request, is_own, caller)?;
    if !is_own {
        return Ok(request.relayed(crate::account_wide(&route)));
    }
    request.only_or_accepted(&*caller.account()?, &[], &SNAPSHOT)?;
    if let Some(argv) = request.get::<Vec<String>>("entrypoint")?.filter(|argv| !argv.is_empty()) {
        build.start_with(Command::Argv(argv));
    }
    let amount = |name| Ok::<_, Refusal>(request.get::<f64>(name)?.map(|amount| amount.ceil() as u64));
    let memory_mib = amount("memory")?.map(|gib| gib.saturating_mul(1024));
    let made = Made { cpus: amount("cpu")?, memory_mib, gpus: amount("gpu")?, ..Made::default() };
    let pinned = pin(&mut request, caller);
    Ok(after_pinning(IMAGES.make(request, (&route, build.operations), made, caller)?, pinned))
}

pub async fn image(mut request: DaytonaRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    let route = request.route();
    if owned::acts_for_account(caller, &route) {
        return Ok(request.relayed(crate::account_wide(&route)));
    }
    request.only_or_accepted(&*caller.account()?, &[], &IMAGE)?;
    if let Some(Value::String(name)) = request.body.get_mut("source").and_then(|source| source.get_mut("name")) {
        *name = IMAGES.find(caller, name).await?.usable()?.name;
    }
    let dockerfile = match (request.text("dockerfile")?, request.text("context_upload_id")?) {
        (dockerfile, None) => dockerfile.unwrap_or_default(),
        (None, Some(id)) => contexts::v2::dockerfile(caller, &id).await?,
        _ => return Err(Refusal::invalid("the body has both a Dockerfile and a build context")),
    };
    IMAGES.make(request, (&route, steps(&dockerfile, caller)?.operations), Made::default(), caller)
}

/// The logs of a sandbox's, a snapshot's or an image's build, or with `only_url` where the gateway serves them.
pub async fn logs(
    request: DaytonaRequest,
    (kind, name): (&str, &str),
    only_url: bool,
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    let generation = request.generation();
    let (id, operation) = match kind {
        "sandbox" | "sandboxes" => (super::select(name, caller).await?.id.clone(), Operation::Inspect),
        "snapshots" | "images" => {
            let found = IMAGES.find(caller, name).await?;
            (found.name, owned::operation(Own::Image, found.is_own, &request.route()))
        }
        _ => return Err(request.unknown_route()),
    };
    let kind = kind.to_owned();
    Ok(Call::new(operation, async move |link| {
        let theirs = generation.internal(Method::GET, &[&kind, &id, "build-logs-url"]).open(&*link).await?;
        let Some(url) = theirs.text("/url").map(String::from) else { return Ok(theirs.close()) };
        if !only_url {
            return stream(&*link, generation, &url, &request).await;
        }
        // v2's SDK checks that the URL ends with the image's id, whichever name it asked by.
        let id = generation.pick(encode(&id).to_string(), url.rsplit('/').next().unwrap_or_default().to_owned());
        Ok(json::response(
            StatusCode::OK,
            &json!({"url": format!("{}/{LOGS}/{kind}/{id}", generation.url(link.site()))}),
        ))
    }))
}

async fn stream(
    link: &dyn Link,
    generation: Generation,
    url: &str,
    asked: &DaytonaRequest,
) -> Result<crate::wire::Response, Refusal> {
    generation.check_url(link, url)?;
    let mut request = outbound(Method::GET, url, &asked.query.to_string(), empty())?;
    copy_headers(&asked.head.headers, request.headers_mut(), &["accept", "last-event-id"]);
    secret_header(request.headers_mut(), "authorization", &format!("Bearer {}", link.api_key().secret))?;
    Ok(relay(link.send(request).await?, &[]))
}
