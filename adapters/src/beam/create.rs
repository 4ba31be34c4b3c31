//! Making a sandbox. Beam takes its settings as a stub in one call, and starts it in another.
//!
//! The gateway hands the settings back as the stub's id, and makes both calls when the second arrives. So they are
//! decided, and given their network rules, at the moment that the sandbox starts.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sandgate_policies::{Command, CreateSandbox, Exec, Operation};

use super::network::{self, Rules};
use super::rpc::{GATEWAY, POD, Rpc, accepted};
use super::{images, objects};
use crate::wire::proto::{Field, Message};
use crate::wire::{Response, grpc, variables};
use crate::{Account, Call, Caller, Intent, Link, NewSandbox, Refusal, publish};

/// The name under which a sandbox's real stub is kept.
pub const STUB: &str = "stub";
/// Where Beam starts relative paths.
pub const WORKSPACE: &str = "/workspace";
/// The SDK's own entrypoint, which only keeps the sandbox alive.
const IDLE: [&str; 3] = ["tail", "-f", "/dev/null"];

// Fields of `GetOrCreateStubRequest`.
const OBJECT: u32 = 1;
const IMAGE: u32 = 2;
const TYPE: u32 = 3;
const MILLICORES: u32 = 6;
const MEMORY: u32 = 7;
const GPU: u32 = 8;
const KEEP_WARM: u32 = 12;
const FORCE_CREATE: u32 = 17;
const AUTOSCALER: u32 = 22;
const GPU_COUNT: u32 = 27;
const ENTRYPOINT: u32 = 30;
const PORTS: u32 = 31;
const ENV: u32 = 32;
const BLOCK_NETWORK: u32 = 38;
const ALLOW_LIST: u32 = 39;
/// Those above, and names, limits on tasks, `authorized` and `extra`.
const KNOWN: [u32; 26] =
    [1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12, 13, 15, 17, 20, 22, 23, 24, 25, 27, 30, 31, 32, 33, 38, 39];
/// What the whole workspace shares, or what leads out of the sandbox.
const GUARDED: [(u32, &str); 9] = [
    (16, "volumes"),
    (19, "callback_url"),
    (21, "secrets"),
    (26, "checkpoint_enabled"),
    (37, "tcp"),
    (40, "docker_enabled"),
    (41, "pool"),
    (44, "disks"),
    (50, "use_vm"),
];

pub fn stub(rpc: Rpc) -> Result<Call, Refusal> {
    check_type(&rpc.message)?;
    let id = BASE64_URL_SAFE_NO_PAD.encode(rpc.message.encode());
    Ok(Call::new(Operation::Inspect, async move |_| Ok(grpc::reply(Message::of(1, 1).with(2, &id)))))
}

fn check_type(stub: &Message) -> Result<(), Refusal> {
    // The autoscaler's `min_containers` would start sandboxes that have no owner.
    if stub.text(TYPE)? != "sandbox" || stub.message(AUTOSCALER)?.is_set(4) {
        return Err(Refusal::forbidden("of all that Beam runs, only sandboxes are governed"));
    }
    Ok(())
}

pub async fn pod(rpc: Rpc, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    if rpc.message.tags().any(|tag| tag != 1) {
        return Err(Refusal::forbidden("a sandbox cannot start from a memory snapshot, or on a named machine"));
    }
    let settings =
        BASE64_URL_SAFE_NO_PAD.decode(rpc.message.text(1)?).ok().and_then(|bytes| Message::parse(bytes.into()).ok());
    let stub = settings.ok_or_else(|| Refusal::invalid("the stub was not made through this gateway"))?;
    check_type(&stub)?;
    let account = caller.account()?;
    if !account.accept_gaps.contains("token") {
        return Err(Refusal::forbidden(format!(
            "Beam puts a workspace token in every sandbox, with which an agent could go around the gateway. An \
             operator can accept that with accept_gaps = [\"token\"] under [providers.{}]",
            account.name
        )));
    }
    objects::check_owner(&stub.text(OBJECT)?, caller).await?;
    let wish = network::wish(&stub, BLOCK_NETWORK, ALLOW_LIST)?;
    let wants_internet = wish.only.as_ref().is_some_and(|hosts| !hosts.is_empty());
    let rules = Rules::new(caller.new_network(Some(wish))?, &account)?;
    let (template, template_owner) = images::template(&stub.text(IMAGE)?, caller).await?;
    let env = variables::parse(stub.texts(ENV)?);
    let create = CreateSandbox {
        template: template.clone(),
        template_owner,
        ttl_seconds: seconds(&stub)?,
        cpus: stub.number(MILLICORES)?.map(|millicores| millicores.div_ceil(1000)),
        memory_mib: stub.number(MEMORY)?,
        gpu: Some(stub.text(GPU)?).filter(|gpu| !gpu.is_empty()).or(stub.is_set(GPU_COUNT).then(|| "any".into())),
        gpu_count: stub.number(GPU_COUNT)?,
        env_names: env.keys().cloned().collect(),
        wants_internet,
        ..CreateSandbox::default()
    };
    let mut operations = vec![Operation::CreateSandbox(create)];
    operations.extend(needs(&stub, &account)?);
    let argv = stub.texts(ENTRYPOINT)?;
    if argv != IDLE {
        operations.push(Operation::Exec(Exec { env: env.clone(), ..Exec::new(Command::Argv(argv)) }));
    }
    let stub =
        rules.put(stub, BLOCK_NETWORK, ALLOW_LIST).with(FORCE_CREATE, 1).with_all(ENV, &variables::list(env.clone()));
    let intent = Intent { operations, network: Some(rules.record()), input: None };
    let sandbox = NewSandbox { template, home: "/root".into(), env, network: rules.network, ..NewSandbox::default() };
    Ok(Call::new(intent, async move |link| make(link, stub, sandbox).await))
}

async fn make(link: Arc<dyn Link>, stub: Message, sandbox: NewSandbox) -> Result<Response, Refusal> {
    let made = Rpc::new(GATEWAY, "GetOrCreateStub", stub).call(&*link).await?.succeeded()?;
    let stub = accepted(made, 1, 3)?.text(2)?;
    let pod = accepted(Rpc::new(POD, "CreatePod", Message::of(1, &stub)).call(&*link).await?.succeeded()?, 1, 3)?;
    let id = pod.text(2)?;
    link.sandboxes().adopt(NewSandbox { id: id.clone(), secrets: [(STUB.to_owned(), stub)].into(), ..sandbox }).await?;
    Ok(grpc::reply(Message::of(1, 1).with(2, &id)))
}

/// What policy has to grant beside the create.
fn needs(stub: &Message, account: &Account) -> Result<Vec<Operation>, Refusal> {
    let mut needs = Vec::new();
    for tag in stub.tags().filter(|tag| !KNOWN.contains(tag) && stub.is_set(*tag)) {
        match GUARDED.iter().find(|(guarded, _)| *guarded == tag) {
            Some((_, name)) => needs.push(Operation::ManageProvider { route: format!("create with {name}") }),
            None => account.unknown_field(&format!("GetOrCreateStubRequest.{tag}"))?,
        }
    }
    needs.dedup();
    let (mut packed, mut ports) = (stub.bytes(PORTS)?, Vec::new());
    while !packed.is_empty() {
        let port = prost::encoding::decode_varint(&mut packed).ok().and_then(|port| port.try_into().ok());
        ports.push(port.ok_or_else(|| Refusal::invalid("a port is out of range"))?);
    }
    needs.extend(publish(ports));
    Ok(needs)
}

/// `None` is for ever.
fn seconds(stub: &Message) -> Result<Option<u64>, Refusal> {
    let Some(Field::Fixed(_, bytes)) = stub.one(KEEP_WARM)? else { return Ok(None) };
    let seconds = bytes.as_ref().try_into().map(f32::from_le_bytes).ok();
    Ok(seconds.filter(|seconds| *seconds > 0.0).map(|seconds| seconds.ceil() as u64))
}
