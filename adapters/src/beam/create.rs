//! Making a sandbox. Beam takes its settings as a stub in one call, and starts it in another.
//!
//! The gateway hands the settings back as the stub's id, and makes both calls when the second arrives. So they are
//! decided, and given their network rules, at the moment that the sandbox starts.

use async_trait::async_trait;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sandgate_policies::{Command, CreateSandbox, Exec, Operation};

use super::api::{self, BeamRequest, GATEWAY, POD, accepted};
use super::network::{BeamFirewall, Fields};
use super::proto::{
    AnySandboxRequest, Autoscaler, CreatePodRequest, CreatePodResponse, GetOrCreateStubRequest as Stub,
    GetOrCreateStubResponse,
};
use super::{images, objects, sandboxes};
use crate::drivers::firewall::Rules;
use crate::drivers::provision::{self, Created, Provision};
use crate::wire::proto::{Field, Message};
use crate::wire::{Response, grpc, variables};
use crate::{Account, Call, Caller, Link, NewSandbox, Refusal, publish};

/// The name under which a sandbox's real stub is kept.
pub const STUB: &str = "stub";
/// Where Beam starts relative paths.
pub const WORKSPACE: &str = "/workspace";
/// The SDK's own entrypoint, which only keeps the sandbox alive.
pub const IDLE: [&str; 3] = ["tail", "-f", "/dev/null"];

const NETWORK: Fields = Fields { block_network: Stub::BLOCK_NETWORK, allow_list: Stub::ALLOW_LIST };
/// What is decided here, and names and limits that are harmless.
const KNOWN: [u32; 26] = [
    Stub::OBJECT_ID,
    Stub::IMAGE_ID,
    Stub::STUB_TYPE,
    Stub::NAME,
    Stub::PYTHON_VERSION,
    Stub::CPU,
    Stub::MEMORY,
    Stub::GPU,
    Stub::RETRIES,
    Stub::TIMEOUT,
    Stub::KEEP_WARM_SECONDS,
    Stub::WORKERS,
    Stub::MAX_PENDING_TASKS,
    Stub::FORCE_CREATE,
    Stub::AUTHORIZED,
    Stub::AUTOSCALER,
    Stub::TASK_POLICY,
    Stub::CONCURRENT_REQUESTS,
    Stub::EXTRA,
    Stub::GPU_COUNT,
    Stub::ENTRYPOINT,
    Stub::PORTS,
    Stub::ENV,
    Stub::APP_NAME,
    Stub::BLOCK_NETWORK,
    Stub::ALLOW_LIST,
];
/// What the whole workspace shares, or what leads out of the sandbox.
const GUARDED: [(u32, &str); 9] = [
    (Stub::VOLUMES, "volumes"),
    (Stub::CALLBACK_URL, "callback_url"),
    (Stub::SECRETS, "secrets"),
    (Stub::CHECKPOINT_ENABLED, "checkpoint_enabled"),
    (Stub::TCP, "tcp"),
    (Stub::DOCKER_ENABLED, "docker_enabled"),
    (Stub::POOL, "pool"),
    (Stub::DISKS, "disks"),
    (Stub::USE_VM, "use_vm"),
];

pub fn stub(rpc: BeamRequest) -> Result<Call, Refusal> {
    check_type(&rpc.message)?;
    let id = BASE64_URL_SAFE_NO_PAD.encode(rpc.message.encode());
    let reply = Message::of(GetOrCreateStubResponse::OK, true).with(GetOrCreateStubResponse::STUB_ID, &id);
    Ok(Call::new(Operation::Inspect, async move |_| Ok(grpc::reply(reply))))
}

fn check_type(stub: &Message) -> Result<(), Refusal> {
    // The autoscaler's `min_containers` would start sandboxes that have no owner.
    if stub.text(Stub::STUB_TYPE)? != "sandbox" || stub.message(Stub::AUTOSCALER)?.is_set(Autoscaler::MIN_CONTAINERS) {
        return Err(Refusal::forbidden("of all that Beam runs, only sandboxes are governed"));
    }
    Ok(())
}

pub async fn pod(rpc: BeamRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    if rpc.message.tags().any(|tag| tag != CreatePodRequest::STUB_ID) {
        return Err(Refusal::forbidden("a sandbox cannot start from a memory snapshot, or on a named machine"));
    }
    let settings = BASE64_URL_SAFE_NO_PAD
        .decode(rpc.message.text(CreatePodRequest::STUB_ID)?)
        .ok()
        .and_then(|bytes| Message::parse(bytes.into()).ok());
    let stub = settings.ok_or_else(|| Refusal::invalid("the stub was not made through this gateway"))?;
    check_type(&stub)?;
    let account = caller.account()?;
    check_token_gap(&account)?;
    objects::check_owner(&stub.text(Stub::OBJECT_ID)?, caller).await?;
    let rules = Rules::for_new(BeamFirewall, Some(NETWORK.read(&stub)?), caller)?;
    let (template, template_owner) = images::template(&stub.text(Stub::IMAGE_ID)?, caller).await?;
    let env = variables::parse(stub.texts(Stub::ENV)?);
    let create = CreateSandbox {
        template: template.clone(),
        template_owner,
        ttl_seconds: seconds(&stub)?,
        cpus: stub.number(Stub::CPU)?.map(|millicores| millicores.div_ceil(1000)),
        memory_mib: stub.number(Stub::MEMORY)?,
        gpu: stub.optional_text(Stub::GPU)?.or(stub.is_set(Stub::GPU_COUNT).then(|| "any".into())),
        gpu_count: stub.number(Stub::GPU_COUNT)?,
        env_names: env.keys().cloned().collect(),
        wants_internet: rules.wants_internet(),
        ..CreateSandbox::default()
    };
    let mut operations = vec![Operation::CreateSandbox(create)];
    operations.extend(needs(&stub, &account)?);
    let argv = stub.texts(Stub::ENTRYPOINT)?;
    if argv != IDLE {
        operations.push(Operation::Exec(Exec { env: env.clone(), ..Exec::new(Command::Argv(argv)) }));
    }
    let stub = NETWORK
        .write(stub, &rules.rendered)
        .with(Stub::FORCE_CREATE, true)
        .with_all(Stub::ENV, &variables::list(env.clone()));
    let intent = rules.intent(operations);
    let sandbox = NewSandbox { template, home: "/root".into(), env, network: rules.network, ..NewSandbox::default() };
    Ok(provision::call(intent, sandbox, Create { stub }))
}

pub fn check_token_gap(account: &Account) -> Result<(), Refusal> {
    let risk = "Beam puts a workspace token in every sandbox, with which an agent could go around the gateway";
    account.accepts("token", risk)
}

struct Create {
    stub: Message,
}

#[async_trait]
impl Provision for Create {
    /// The id of the real stub.
    type Reply = String;

    async fn create(&mut self, link: &dyn Link) -> Result<Created<String>, Refusal> {
        let made = api::internal(GATEWAY, "GetOrCreateStub", self.stub.clone()).fetch(link).await?;
        let stub = accepted(made, GetOrCreateStubResponse::OK, GetOrCreateStubResponse::ERR_MSG)?
            .text(GetOrCreateStubResponse::STUB_ID)?;
        let pod = api::internal(POD, "CreatePod", Message::of(CreatePodRequest::STUB_ID, &stub)).fetch(link).await?;
        let pod = accepted(pod, CreatePodResponse::OK, CreatePodResponse::ERROR_MSG)?;
        Created::one(pod.optional_text(CreatePodResponse::CONTAINER_ID)?, stub)
    }

    async fn prepare(&mut self, _: &dyn Link, stub: &mut String, sandbox: &mut NewSandbox) -> Result<(), Refusal> {
        sandbox.secrets.insert(STUB.into(), stub.clone());
        Ok(())
    }

    async fn answer(&self, _: &dyn Link, _: String, id: &str) -> Result<Response, Refusal> {
        Ok(grpc::reply(Message::of(CreatePodResponse::OK, true).with(CreatePodResponse::CONTAINER_ID, id)))
    }

    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        let stop = api::internal(GATEWAY, "StopContainer", Message::of(AnySandboxRequest::CONTAINER_ID, id));
        sandboxes::stopped(stop.fetch(link).await?)
    }
}

/// What policy has to grant beside the create.
fn needs(stub: &Message, account: &Account) -> Result<Vec<Operation>, Refusal> {
    let mut needs = Vec::new();
    for tag in stub.tags().filter(|tag| !KNOWN.contains(tag) && stub.is_set(*tag)) {
        match GUARDED.iter().find(|(guarded, _)| *guarded == tag) {
            Some((_, name)) => needs.push(crate::account_wide(&format!("create with {name}"))),
            None => account.unknown_field(&format!("GetOrCreateStubRequest.{tag}"))?,
        }
    }
    needs.dedup();
    let (mut packed, mut ports) = (stub.bytes(Stub::PORTS)?, Vec::new());
    while !packed.is_empty() {
        let port = prost::encoding::decode_varint(&mut packed).ok().and_then(|port| port.try_into().ok());
        ports.push(port.ok_or_else(|| Refusal::invalid("a port is out of range"))?);
    }
    needs.extend(publish(ports));
    Ok(needs)
}

/// `None` is for ever.
fn seconds(stub: &Message) -> Result<Option<u64>, Refusal> {
    let Some(Field::Fixed(_, bytes)) = stub.one(Stub::KEEP_WARM_SECONDS)? else { return Ok(None) };
    let seconds = bytes.as_ref().try_into().map(f32::from_le_bytes).ok();
    Ok(seconds.filter(|seconds| *seconds > 0.0).map(|seconds| seconds.ceil() as u64))
}
