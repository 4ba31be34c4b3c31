//! The calls that make a sandbox: create, restore and fork.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::Method;
use sandgate_policies::{CreateSandbox, Operation, Sandbox};
use serde_json::Value;

use super::disguise::{disguise, own_name};
use super::network::{self, Rules};
use super::{name_key, pooled, snapshots};
use crate::daytona::ask::{Ask, Generation, text_in};
use crate::daytona::toolbox::CHANGED_ENV;
use crate::wire::json::Reply;
use crate::wire::json::is_set;
use crate::wire::{Response, scoped};
use crate::{Call, Caller, Intent, Kind, Link, NewSandbox, Refusal, SHAPE, account_wide, pool};

pub const HARMLESS_V0: &[&str] = &[
    "name",
    "snapshot",
    "buildInfo",
    "user",
    "env",
    "labels",
    "kvm",
    "target",
    "cpu",
    "gpu",
    "gpuType",
    "spot",
    "memory",
    "disk",
    "autoStopInterval",
    "autoPauseInterval",
    "autoArchiveInterval",
    "autoDeleteInterval",
    "ttlMinutes",
    "queueTimeout",
    "networkBlockAll",
    "networkAllowList",
    "domainAllowList",
    "outboundProxyUrl",
];
pub const HARMLESS_V2: &[&str] = &[
    "name",
    "image",
    "snapshot",
    "user",
    "env",
    "labels",
    "kvm",
    "region_id",
    "cpu",
    "cores",
    "cores_max",
    "cpu_arch",
    "cpu_type",
    "gpu",
    "gpu_type",
    "spot",
    "memory_mib",
    "memory_max_mib",
    "disk_mib",
    "disk_max_mib",
    "persistent",
    "desktop",
    "lifecycle_policy",
    "wait_seconds",
    "create_timeout_seconds",
    "idempotency_key",
    "network_policy",
];
/// These give a sandbox something of the whole account's, or a way in or out that the gateway does not see.
const ACCOUNT_WIDE: &[&str] = &[
    "volumes",
    "secrets",
    "public",
    "ports",
    "linkedSandbox",
    "otelEndpointOverride",
    "identity",
    "identity_tokens",
    "reservation",
    "auto_renew",
];

pub async fn create(mut ask: Ask, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let (account, generation) = (caller.account()?, ask.generation);
    ask.query.clone().only(&[])?;
    let is_known = |name: &&String| {
        generation.pick(HARMLESS_V0, HARMLESS_V2).iter().chain(ACCOUNT_WIDE).any(|known| known == name)
    };
    ask.body.keys().filter(|name| !is_known(name)).try_for_each(|name| account.unknown_field(name))?;

    let (template, builds) = template(&ask)?;
    let env: BTreeMap<String, String> = ask.get("env")?;
    let wish = network::wish(generation, &generation.pick(Ok(ask.body.clone()), ask.get("network_policy"))?, &account)?;
    let create = CreateSandbox {
        template_owner: snapshots::owner(&template, caller).await?,
        template: template.clone(),
        env_names: env.keys().cloned().collect(),
        wants_internet: wish.only.as_ref().is_some_and(|hosts| !hosts.is_empty()),
        ..resources(&ask)?
    };
    let used = ACCOUNT_WIDE
        .iter()
        .filter(|name| ask.body.get(**name).is_some_and(is_set))
        .chain(builds.then_some(&"buildInfo"));
    let used = used.map(|name| account_wide(&format!("create with {name}")));
    let operations = std::iter::once(Operation::CreateSandbox(create)).chain(used).collect();

    let rules = Rules::new(generation, caller.new_network(Some(wish))?, &account)?;
    // A restored sandbox takes no rules in its request, and starts with those of its source.
    let inherits = ask.path.last().is_some_and(|route| route == "from-snapshot");
    if !inherits {
        rules.put_in_create(&mut ask.body);
    }
    let home = match ask.text("user")?.as_deref() {
        Some("root") => "/root".into(),
        user => format!("/home/{}", user.unwrap_or("daytona")),
    };
    let new = NewSandbox { template, tags: ask.get("labels")?, home, env, ..NewSandbox::default() };
    Ok(Call::new(Intent { operations, network: Some(rules.record()), input: None }, async move |link| {
        launch(&*link, ask, new, rules, inherits).await
    }))
}

pub async fn fork(ask: Ask, parent: Arc<Sandbox>, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let account = caller.account()?;
    let mut unknown = ask.body.keys().filter(|name| !["name", "memory", "idempotency_key"].contains(&name.as_str()));
    unknown.try_for_each(|name| account.unknown_field(name))?;
    let Sandbox { template, tags, home, owner, .. } = Sandbox::clone(&parent);
    let create = CreateSandbox { template: template.clone(), template_owner: Some(owner), ..CreateSandbox::default() };
    let operations = vec![Operation::CreateSandbox(create), Operation::Snapshot];
    let rules = Rules::new(ask.generation, caller.new_network(None)?, &account)?;
    let secrets = caller.secret(CHANGED_ENV).await?.map(|env| (CHANGED_ENV.to_owned(), env)).into_iter().collect();
    let new = NewSandbox { template, tags, home, secrets, ..NewSandbox::default() };
    Ok(Call::new(Intent { operations, network: Some(rules.record()), input: None }, async move |link| {
        launch(&*link, ask, new, rules, true).await
    }))
}

/// Sends the request and registers its sandbox. One that cannot be governed is deleted.
async fn launch(
    link: &dyn Link,
    mut ask: Ask,
    mut new: NewSandbox,
    rules: Rules,
    inherits: bool,
) -> Result<Response, Refusal> {
    let name = ask.text("name")?.map(|name| own_name(link.agent(), &name));
    ask.body.extend(name.clone().map(|name| ("name".into(), name.into())));
    ask.body
        .extend(ask.text("idempotency_key")?.map(|key| ("idempotency_key".into(), scoped(link.agent(), key).into())));
    let shape = pooled::shape(&ask);
    let ready = match inherits {
        true => None,
        false => pool::take(link, &shape, None, |id| pooled::prepare(link, id, &ask, &rules)).await,
    };
    let mut reply = match ready {
        Some(reply) => reply,
        None => Reply::open(ask.send(link).await?, &[]).await?,
    };
    let Some(sandbox) = &mut reply.value else { return Ok(reply.close()) };
    let id = text_in(sandbox, "id").ok_or_else(|| Refusal::failed("the provider's reply names no sandbox"))?.to_owned();
    new.secrets.extend(disguise(ask.generation, link, sandbox)?);
    new.secrets.extend([rules.in_force(), (SHAPE.to_owned(), shape)]);
    new.secrets.entry(CHANGED_ENV.into()).or_insert("{}".into());
    let adopted = async {
        if inherits {
            rules.enforce(link, &id, true).await?;
        }
        link.sandboxes().adopt(NewSandbox { id: id.clone(), network: rules.network.clone(), ..new }).await
    };
    let adopted = adopted.await;
    if adopted.as_ref().is_err_and(|refusal| refusal.kind != Kind::Forbidden) {
        let _ = ask.generation.about(Method::DELETE, &id, &[]).send(link).await;
    }
    adopted?;
    if let Some(name) = name {
        link.sandboxes().claim_name(&name_key(&name), &id).await?;
    }
    Ok(reply.close())
}

/// What the sandbox starts from, and whether an image has to be built for it. To name an image, v0 sends a Dockerfile
/// of one line.
fn template(ask: &Ask) -> Result<(String, bool), Refusal> {
    let build: Value = ask.get("buildInfo")?;
    let dockerfile = text_in(&build, "dockerfileContent").map(str::trim);
    let base = dockerfile.map(|text| {
        text.lines().find_map(|line| line.strip_prefix("FROM ")?.split_whitespace().next()).unwrap_or("build")
    });
    let is_plain = dockerfile == base.map(|image| format!("FROM {image}")).as_deref()
        && build.as_object().into_iter().flatten().all(|(name, value)| name == "dockerfileContent" || !is_set(value));
    let mut named = [ask.text("image")?, ask.text("snapshot")?, base.map(String::from)].into_iter().flatten();
    match (named.next(), named.next()) {
        (template, None) => Ok((template.unwrap_or("default".into()), !is_plain)),
        _ => Err(Refusal::invalid("the body names more than one image or snapshot")),
    }
}

fn resources(ask: &Ask) -> Result<CreateSandbox, Refusal> {
    let largest = |names: &[&str]| {
        let amounts: Result<Vec<Option<f64>>, _> = names.iter().map(|name| ask.get(name)).collect();
        Ok::<_, Refusal>(amounts?.into_iter().flatten().map(|amount| amount.ceil() as u64).max())
    };
    let (ttl_seconds, memory_mib) = match ask.generation {
        Generation::V0 => (
            largest(&["ttlMinutes"])?.filter(|minutes| *minutes > 0).map(|minutes| minutes.saturating_mul(60)),
            largest(&["memory"])?.map(|gib| gib.saturating_mul(1024)),
        ),
        Generation::V2 => {
            let lifetime = crate::wire::json::field(&ask.get("lifecycle_policy")?, "timeout_seconds")?;
            (lifetime, largest(&["memory_mib", "memory_max_mib"])?)
        }
    };
    let kinds: Value = ask.get(ask.generation.pick("gpuType", "gpu_type"))?;
    let kinds: Vec<_> =
        kinds.as_array().map_or(std::slice::from_ref(&kinds), Vec::as_slice).iter().filter_map(Value::as_str).collect();
    let wants_gpu =
        !kinds.is_empty() || largest(&["gpu"])? > Some(0) || ask.path.last().is_some_and(|route| route == "gpu");
    Ok(CreateSandbox {
        ttl_seconds,
        memory_mib,
        cpus: largest(&["cpu", "cores", "cores_max"])?,
        gpu: wants_gpu.then(|| if kinds.is_empty() { "any".into() } else { kinds.join(",") }),
        gpu_count: largest(&["gpu"])?.filter(|count| *count > 0),
        region: ask.text(ask.generation.pick("target", "region_id"))?,
        ..CreateSandbox::default()
    })
}
