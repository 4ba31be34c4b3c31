//! `SandboxCreate` and `SandboxCreateV2`.

use std::time::Duration;

use sandgate_policies::{Command, CreateSandbox, Exec, Operation};

use super::input::ENTRYPOINT;
use super::network::{self, Rules, only_known};
use super::rpc::{Rpc, SANDBOX_TOKEN, learn_task};
use super::secrets::Variables;
use super::{images, pooled, router};
use crate::wire::grpc;
use crate::wire::proto::Message;
use crate::{
    Call, Caller, Intent, Kind, Link, NetworkRequest, NewSandbox, Refusal, SHAPE, account_wide, pool, publish,
};

/// Where a sandbox's open ports are kept.
pub const PORTS: &str = "ports";

// Fields of the request.
pub const DEFINITION: u32 = 2;
const EPHEMERAL_SECRETS: u32 = 3;
pub const TAGS: u32 = 4;
const SECRET_SOURCES: u32 = 6;

// Fields of its definition, a `Sandbox`.
const ARGUMENTS: u32 = 1;
pub const IMAGE: u32 = 3;
const SECRET_IDS: u32 = 4;
pub const RESOURCES: u32 = 5;
pub const TIMEOUT: u32 = 7;
const WORKDIR: u32 = 8;
pub const BLOCK_NETWORK: u32 = 11;
const TERMINAL: u32 = 15;
pub const PLACEMENT: u32 = 17;
pub const OPEN_PORTS: u32 = 20;
pub const NETWORK_ACCESS: u32 = 22;
const READINESS_PROBE: u32 = 38;
const VARIABLES: u32 = 40;
const OUTBOUND_POLICY: u32 = 44;
const RANKED_GPUS: u32 = 47;
const LAST_KNOWN: u32 = 49;
/// These give a sandbox something of the whole account's, or a way in or out that the gateway does not see.
const ACCOUNT_WIDE: [(u32, &str); 14] = [
    (2, "mount_ids"),
    (9, "nfs_mounts"),
    (12, "s3_mounts"),
    (13, "volume_mounts"),
    (14, "cloud_bucket_mounts"),
    (19, "worker_id"),
    (21, "i6pn_enabled"),
    (23, "proxy_id"),
    (31, "experimental_options"),
    (36, "custom_domain"),
    (37, "include_oidc_identity_token"),
    (41, "experimental_options"),
    (42, "experimental_outbound_policy"),
    (43, "include_x509_svid"),
];

pub async fn create(mut rpc: Rpc, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let (account, is_v2, definition) =
        (caller.account()?, rpc.method.ends_with("V2"), rpc.message.message(DEFINITION)?);
    only_known(&rpc.message, &format!("{}Request", rpc.method), |tag| tag <= if is_v2 { 7 } else { TAGS }, &account)?;
    only_known(&definition, "Sandbox", |tag| tag <= LAST_KNOWN && ![16, 18].contains(&tag), &account)?;
    if definition.one(OUTBOUND_POLICY)?.is_some() {
        return Err(network::outbound_policy());
    }
    let mut variables =
        Variables::gather(definition.texts(SECRET_IDS)?, rpc.message.messages(SECRET_SOURCES)?, caller).await?;
    variables.add(definition.message(VARIABLES)?.map(1)?);
    if is_v2 {
        variables.add(rpc.message.message(EPHEMERAL_SECRETS)?.map(1)?);
    }
    let asked = definition.message(NETWORK_ACCESS)?;
    let wish = network::wish(&asked, &account)
        .map(|wish| if definition.is_set(BLOCK_NETWORK) { NetworkRequest::off() } else { wish })?;
    let origin = images::origin(&definition.text(IMAGE)?, caller).await?;
    let create = CreateSandbox {
        template: origin.template.clone(),
        template_owner: origin.snapshot_of.map(|note| note.owner),
        env_names: variables.env.keys().chain(&variables.names).cloned().collect(),
        wants_internet: wish.only.as_ref().is_some_and(|hosts| !hosts.is_empty()),
        ..resources(&definition)?
    };

    let home = Some(definition.text(WORKDIR)?).filter(|workdir| !workdir.is_empty());
    let exec = |command, interactive| {
        Operation::Exec(Exec { cwd: home.clone(), env: variables.known(), interactive, ..Exec::new(command) })
    };
    let (arguments, probe) = (definition.texts(ARGUMENTS)?, definition.message(READINESS_PROBE)?.message(2)?.texts(1)?);
    let has_entrypoint = !arguments.is_empty();
    let ports = definition
        .message(OPEN_PORTS)?
        .messages(1)?
        .iter()
        .map(|spec| port(spec.small(1)?))
        .collect::<Result<Vec<_>, _>>()?;
    let (shape, ttl) = (pooled::shape(&rpc)?, create.ttl_seconds.unwrap_or(pooled::DEFAULT_TIMEOUT));
    let mut operations = vec![Operation::CreateSandbox(create)];
    operations.extend(has_entrypoint.then(|| exec(router::command(arguments), true)));
    operations.extend((!probe.is_empty()).then(|| exec(Command::Argv(probe), false)));
    operations.extend(publish(ports.clone()).into_iter().chain(variables.operations()));
    operations.extend(
        ACCOUNT_WIDE
            .iter()
            .filter(|(tag, _)| definition.is_set(*tag))
            .map(|(_, name)| account_wide(&format!("create with {name}"))),
    );

    let Rules { network, access, record } = Rules::new(caller.new_network(Some(wish))?, asked, &account)?;
    let has_terminal = definition.one(TERMINAL)?.is_some();
    let mut definition = definition.without(&[BLOCK_NETWORK]).with(NETWORK_ACCESS, access);
    // The entrypoint starts before it could get a proxy credential of its own, so it has the sandbox's.
    if let Some(env) = network.proxy.as_ref().filter(|_| has_entrypoint).map(|proxy| proxy.env()) {
        if is_v2 {
            let sources = rpc
                .message
                .messages(SECRET_SOURCES)?
                .into_iter()
                .chain([Message::of(2, Message::default().with_map(1, env))]);
            rpc.message = rpc.message.with_all(SECRET_SOURCES, sources);
        } else {
            let env = definition.message(VARIABLES)?.map(1)?.into_iter().chain(env).collect();
            definition = definition.with(VARIABLES, Message::default().with_map(1, env));
        }
    }
    rpc.message = rpc.message.with(DEFINITION, definition);

    let ports = serde_json::json!(ports).to_string();
    let (tags, env, home) = (rpc.message.map(TAGS)?, variables.known(), home.unwrap_or("/root".into()));
    let new = NewSandbox {
        template: origin.template,
        tags,
        home,
        env,
        network,
        secrets: shape.iter().map(|shape| (SHAPE.into(), shape.clone())).chain([(PORTS.into(), ports)]).collect(),
        ..NewSandbox::default()
    };
    Ok(Call::new(Intent { operations, network: Some(record), input: None }, async move |link| {
        if let Some(shape) = shape
            && let Some(reply) = pool::take(&*link, &shape, Some(ttl), |id| pooled::prepare(&*link, id, &rpc)).await
        {
            let new = NewSandbox { ends_after: Some(Duration::from_secs(ttl)), ..new };
            return adopt(&*link, &rpc, reply, new, None).await.map(grpc::reply);
        }
        rpc.rewrite(&*link, async |reply| adopt(&*link, &rpc, reply, new, has_entrypoint.then_some(has_terminal)).await)
            .await
    }))
}

/// A sandbox that cannot be governed is terminated. A V2 reply has its task (3), router access (5) and token (6).
async fn adopt(
    link: &dyn Link,
    rpc: &Rpc,
    reply: Message,
    mut new: NewSandbox,
    terminal: Option<bool>,
) -> Result<Message, Refusal> {
    let id = Some(reply.text(1)?)
        .filter(|id| !id.is_empty())
        .ok_or_else(|| Refusal::failed("the provider's reply names no sandbox"))?;
    new.secrets.extend(reply.texts(6)?.pop().map(|token| (SANDBOX_TOKEN.to_owned(), token)));
    if let Err(refusal) = link.sandboxes().adopt(NewSandbox { id: id.clone(), ..new }).await {
        if refusal.kind != Kind::Forbidden {
            let _ = rpc.aside(link, &rpc.method.replace("Create", "Terminate"), &Message::of(1, &id)).await;
        }
        return Err(refusal);
    }
    if let Some(terminal) = terminal {
        link.exec().started(ENTRYPOINT, terminal).await?;
    }
    learn_task(link, &id, &reply.text(3)?).await?;
    let access = match reply.is_set(5) {
        true => Some(rpc.disguise_access(link, &id, &reply.message(5)?).await?),
        false => None,
    };
    // Whatever Modal adds to this reply could be another token.
    let unknown: Vec<_> = reply.tags().filter(|tag| *tag > 4).collect();
    Ok(reply.without(&unknown).with_all(5, access))
}

pub fn port(number: u32) -> Result<u16, Refusal> {
    number.try_into().map_err(|_| Refusal::invalid(format!("{number} is not a port")))
}

fn resources(definition: &Message) -> Result<CreateSandbox, Refusal> {
    let resources = definition.message(RESOURCES)?;
    // Each has a request and a limit.
    let larger = |one, other| {
        Ok::<_, Refusal>(Some(u64::from(resources.small(one)?.max(resources.small(other)?))).filter(|it| *it > 0))
    };
    let (mut gpus, mut gpu_count) = (Vec::new(), None);
    for gpu in definition
        .messages(RANKED_GPUS)?
        .into_iter()
        .chain([resources.message(4)?])
        .filter(|gpu| [1, 2, 4].iter().any(|tag| gpu.is_set(*tag)))
    {
        gpu_count = gpu_count.max(Some(u64::from(gpu.small(2)?.max(1))));
        gpus.push(Some(gpu.text(4)?).filter(|name| !name.is_empty()).unwrap_or("any".into()));
    }
    let joined = |names: Vec<String>| (!names.is_empty()).then(|| names.join(","));
    gpus.sort();
    gpus.dedup();
    Ok(CreateSandbox {
        ttl_seconds: Some(definition.small(TIMEOUT)?.into()).filter(|seconds| *seconds > 0),
        cpus: larger(3, 7)?.map(|thousandths| thousandths.div_ceil(1000)),
        memory_mib: larger(2, 5)?,
        gpu: joined(gpus),
        gpu_count,
        region: joined(definition.message(PLACEMENT)?.texts(4)?),
        ..CreateSandbox::default()
    })
}
