//! The calls that make a sandbox: create, restore and fork.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use http::Method;
use sandgate_policies::{CreateSandbox, Operation, Own, Sandbox};
use serde_json::Value;

use super::disguise::{disguise, own_name};
use super::rules::Policy;
use super::{builds, name_key, pooled, snapshots, volumes};
use crate::daytona::api::{DaytonaRequest, Generation, text_in};
use crate::daytona::guest::withhold_early_variables;
use crate::daytona::toolbox::CHANGED_ENV;
use crate::drivers::firewall::Rules;
use crate::drivers::owned::{self, Found};
use crate::drivers::provision::{self, Created, Provision};
use crate::wire::json::{Reply, is_truthy};
use crate::wire::{Response, scoped};
use crate::{Call, Caller, Link, NewSandbox, Refusal, SHAPE, account_wide, pool};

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

const BUILDING: &str = "create with buildInfo";

pub async fn create(mut request: DaytonaRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let (account, generation) = (caller.account()?, request.generation());
    request.query.clone().only(&[])?;
    let is_known = |name: &&String| {
        generation
            .pick(HARMLESS_V0, HARMLESS_V2)
            .iter()
            .chain(ACCOUNT_WIDE)
            .chain(&["volumes"])
            .any(|known| known == name)
    };
    request.body.keys().filter(|name| !is_known(name)).try_for_each(|name| account.unknown_field(name))?;

    let (template, builds) = template(&request)?;
    let env: BTreeMap<String, String> = request.get_or_default("env")?;
    if caller.guard_program().is_some() {
        withhold_early_variables(&mut request, "env")?;
    }
    let named_in = ["image", "snapshot"].into_iter().find(|field| request.body.get(*field).is_some_and(is_truthy));
    let mut found = snapshots::IMAGES.find(caller, &template).await?;
    match named_in {
        Some(field) => request.set(field, found.name.as_str()),
        // A Dockerfile's `FROM` is sent as it is written.
        None if found.name != template => found = Found { name: template, claim: None, is_own: false },
        None => {}
    }
    let template = found.name.clone();
    let settings = generation.pick(Ok(request.body.clone()), request.get_or_default("network_policy"))?;
    let rules = Rules::for_new(generation, Some(settings), caller)?;
    if generation == Generation::V2 {
        hold_to_size(&mut request)?;
        if request.get_or_default("kvm")? && rules.network.hosts.is_some() {
            return Err(Refusal::forbidden(
                "a kvm sandbox takes no network rules at Daytona, so it needs a grant of every host",
            ));
        }
    }
    let create = found.started(CreateSandbox {
        env_names: env.keys().cloned().collect(),
        wants_internet: rules.wants_internet(),
        ..resources(&request)?
    });
    let used = ACCOUNT_WIDE.iter().filter(|name| request.body.get(**name).is_some_and(is_truthy));
    let mut operations = vec![Operation::CreateSandbox(create)];
    operations.extend(used.map(|name| account_wide(&format!("create with {name}"))));
    operations.extend(volumes::mount(&mut request, caller).await?);
    let mut pinned = None;
    if builds {
        let own = owned::operation(Own::Image, true, BUILDING);
        let is_own = !owned::acts_for_account(caller, BUILDING) && !caller.would_deny(vec![own]);
        operations.push(owned::operation(Own::Image, is_own, BUILDING));
        operations.extend(builds::read_info(&mut request, is_own, caller)?.operations);
        pinned = is_own.then(|| builds::pin(&mut request, caller)).flatten();
    }

    // A restored sandbox takes no rules in its request, and starts with those of its source.
    let inherits = request.path.last().is_some_and(|route| route == "from-snapshot");
    if !inherits {
        rules.rendered.put_in_create(&mut request.body);
    }
    // v0 only puts `user` in a variable, and runs commands as the image's user.
    let home = match request.text("user")?.filter(|_| generation == Generation::V2).as_deref() {
        Some("root") => "/root".into(),
        Some(user) if user.contains('/') => return Err(Refusal::invalid("a user's name cannot hold a slash")),
        user => format!("/home/{}", user.unwrap_or("daytona")),
    };
    let new = NewSandbox { template, tags: request.get_or_default("labels")?, home, env, ..NewSandbox::default() };
    Ok(builds::after_pinning(launch(operations, request, new, rules, inherits, caller)?, pinned))
}

pub async fn fork(request: DaytonaRequest, parent: Arc<Sandbox>, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let account = caller.account()?;
    let mut unknown =
        request.body.keys().filter(|name| !["name", "memory", "idempotency_key"].contains(&name.as_str()));
    unknown.try_for_each(|name| account.unknown_field(name))?;
    let Sandbox { template, tags, home, owner, .. } = Sandbox::clone(&parent);
    let create = CreateSandbox { template: template.clone(), template_owner: Some(owner), ..CreateSandbox::default() };
    let operations = vec![Operation::CreateSandbox(create), Operation::Snapshot];
    let rules = Rules::for_new(request.generation(), None, caller)?;
    let secrets = caller.secret(CHANGED_ENV).await?.map(|env| (CHANGED_ENV.to_owned(), env)).into_iter().collect();
    let new = NewSandbox { template, tags, home, secrets, ..NewSandbox::default() };
    launch(operations, request, new, rules, true, caller)
}

fn launch(
    operations: Vec<Operation>,
    mut request: DaytonaRequest,
    mut sandbox: NewSandbox,
    rules: Rules<Generation>,
    inherits: bool,
    caller: &dyn Caller,
) -> Result<Call, Refusal> {
    let name = request.text("name")?.map(|name| own_name(caller.agent(), &name));
    if let Some(name) = &name {
        request.set("name", name.as_str());
    }
    if let Some(key) = request.text("idempotency_key")? {
        request.set("idempotency_key", scoped(caller.agent(), key));
    }
    let shape = pooled::shape(&request);
    sandbox.secrets.extend([rules.rendered.in_force(), (SHAPE.to_owned(), shape.clone())]);
    // Every exec asks for this, and a secret that is absent is looked for in the database.
    sandbox.secrets.entry(CHANGED_ENV.into()).or_insert("{}".into());
    let intent = rules.intent(operations);
    sandbox.network = rules.network;
    Ok(provision::call(intent, sandbox, Create { request, policy: rules.rendered, name, shape, inherits }))
}

struct Create {
    request: DaytonaRequest,
    policy: Policy,
    name: Option<String>,
    shape: String,
    /// It starts with the rules of its source, and gets its own afterwards.
    inherits: bool,
}

#[async_trait]
impl Provision for Create {
    type Reply = Reply;

    async fn create(&mut self, link: &dyn Link) -> Result<Created<Reply>, Refusal> {
        let prepare = |id| pooled::prepare(link, id, &self.request, &self.policy);
        let warm = if self.inherits { None } else { pool::take(link, &self.shape, None, prepare).await };
        let reply = match warm {
            Some(reply) => reply,
            None => self.request.open(link).await?,
        };
        Created::from_json(reply, "/id", None)
    }

    async fn prepare(&mut self, link: &dyn Link, reply: &mut Reply, sandbox: &mut NewSandbox) -> Result<(), Refusal> {
        if let Some(described) = &mut reply.value {
            sandbox.secrets.extend(disguise(self.request.generation(), link, described)?);
        }
        if self.inherits { self.policy.settle(link, &sandbox.id).await } else { Ok(()) }
    }

    async fn answer(&self, link: &dyn Link, reply: Reply, id: &str) -> Result<Response, Refusal> {
        if let Some(name) = &self.name {
            link.sandboxes().claim_name(&name_key(name), id).await?;
        }
        Ok(reply.close())
    }

    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        provision::deleted(self.request.generation().about(Method::DELETE, id, &[]).send(link).await?).await
    }
}

/// What the sandbox starts from, and whether an image has to be built for it. To name an image, v0 sends a Dockerfile
/// of one line.
fn template(request: &DaytonaRequest) -> Result<(String, bool), Refusal> {
    let build: Value = request.get_or_default("buildInfo")?;
    let dockerfile = text_in(&build, "dockerfileContent").map(str::trim);
    let base = dockerfile.map(|text| {
        text.lines().find_map(|line| line.strip_prefix("FROM ")?.split_whitespace().next()).unwrap_or("build")
    });
    let is_plain = dockerfile == base.map(|image| format!("FROM {image}")).as_deref()
        && build
            .as_object()
            .into_iter()
            .flatten()
            .all(|(name, value)| name == "dockerfileContent" || !is_truthy(value));
    let mut named = [request.text("image")?, request.text("snapshot")?, base.map(String::from)].into_iter().flatten();
    match (named.next(), named.next()) {
        (template, None) => Ok((template.unwrap_or("default".into()), !is_plain)),
        _ => Err(Refusal::invalid("the body names more than one image or snapshot")),
    }
}

/// v2 takes `cpu` and `memory_mib` as reservations, and lets a sandbox grow far past them unless it is told a limit.
fn hold_to_size(request: &mut DaytonaRequest) -> Result<(), Refusal> {
    for (reserved, limit) in [("cpu", "cores_max"), ("memory_mib", "memory_max_mib")] {
        if let (Some(amount), None) = (request.get::<f64>(reserved)?, request.get::<f64>(limit)?) {
            request.set(limit, amount.ceil() as u64);
        }
    }
    Ok(())
}

fn resources(request: &DaytonaRequest) -> Result<CreateSandbox, Refusal> {
    let largest = |names: &[&str]| {
        let amounts: Result<Vec<Option<f64>>, _> = names.iter().map(|name| request.get_or_default(name)).collect();
        Ok::<_, Refusal>(amounts?.into_iter().flatten().map(|amount| amount.ceil() as u64).max())
    };
    let (ttl_seconds, memory_mib) = match request.generation() {
        Generation::V0 => (
            largest(&["ttlMinutes"])?.filter(|minutes| *minutes > 0).map(|minutes| minutes.saturating_mul(60)),
            largest(&["memory"])?.map(|gib| gib.saturating_mul(1024)),
        ),
        Generation::V2 => {
            let lifetime = crate::wire::json::field(&request.get_or_default("lifecycle_policy")?, "timeout_seconds")?;
            (lifetime, largest(&["memory_mib", "memory_max_mib"])?)
        }
    };
    let kinds: Value = request.get_or_default(request.generation().pick("gpuType", "gpu_type"))?;
    let kinds: Vec<_> =
        kinds.as_array().map_or(std::slice::from_ref(&kinds), Vec::as_slice).iter().filter_map(Value::as_str).collect();
    let wants_gpu =
        !kinds.is_empty() || largest(&["gpu"])? > Some(0) || request.path.last().is_some_and(|route| route == "gpu");
    Ok(CreateSandbox {
        ttl_seconds,
        memory_mib,
        cpus: largest(&["cpu", "cores", "cores_max"])?,
        gpu: wants_gpu.then(|| if kinds.is_empty() { "any".into() } else { kinds.join(",") }),
        gpu_count: largest(&["gpu"])?.filter(|count| *count > 0),
        region: request.text(request.generation().pick("target", "region_id"))?,
        ..CreateSandbox::default()
    })
}
