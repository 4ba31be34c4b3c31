//! `SandboxCreate` and `SandboxCreateV2`.

use std::time::Duration;

use async_trait::async_trait;
use sandgate_policies::{Command, CreateSandbox, Exec, Operation};

use super::api::{ModalRequest, SANDBOX_TOKEN, learn_task};
use super::input::ENTRYPOINT;
use super::network::{INJECTION, ModalFirewall, Routes, only_known};
use super::outbound::Asked;
use super::proto::{
    AnySandboxRequest, ExecCommand, GpuConfig, Probe, Resources, Sandbox, SandboxCreateV2Request,
    SandboxCreateV2Response, SchedulerPlacement, SecretSource, StringMap,
};
use super::secrets::Variables;
use super::tunnels::{self, Ports};
use super::{CONTROL, images, mounts, pooled, router, volumes};
use crate::drivers::exec::{Env, Execution};
use crate::drivers::firewall::Rules;
use crate::drivers::provision::{self, Created, Provision};
use crate::wire::proto::Message;
use crate::wire::{Response, grpc};
use crate::{Account, Call, Caller, Link, NewSandbox, Refusal, SHAPE, account_wide, pool};

/// Where the directory that its execs start in is kept.
pub const WORKDIR: &str = "workdir";
/// Modal runs everything as root, whatever the image's `USER` is.
pub const HOME: &str = "/root";

/// Numbers below the last known field's that are not in use.
const RETIRED: [u32; 2] = [16, 18];
/// These give a sandbox something of the whole account's, or a way in or out that the gateway does not see.
const ACCOUNT_WIDE: [(u32, &str); 11] = [
    (Sandbox::NFS_MOUNTS, "nfs_mounts"),
    (Sandbox::S3_MOUNTS, "s3_mounts"),
    (Sandbox::CLOUD_BUCKET_MOUNTS, "cloud_bucket_mounts"),
    (Sandbox::WORKER_ID, "worker_id"),
    (Sandbox::I6PN_ENABLED, "i6pn_enabled"),
    (Sandbox::PROXY_ID, "proxy_id"),
    (Sandbox::EXPERIMENTAL_OPTIONS, "experimental_options"),
    (Sandbox::CUSTOM_DOMAIN, "custom_domain"),
    (Sandbox::INCLUDE_OIDC_IDENTITY_TOKEN, "include_oidc_identity_token"),
    (Sandbox::EXPERIMENTAL_OPTIONS_V2, "experimental_options"),
    (Sandbox::INCLUDE_X509_SVID, "include_x509_svid"),
];

pub async fn create(mut rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let is_v2 = rpc.method.ends_with("V2");
    let definition = rpc.message.message(SandboxCreateV2Request::DEFINITION)?;
    check_fields(&rpc, &definition, &*caller.account()?)?;
    let mut variables = Variables::gather(
        definition.texts(Sandbox::SECRET_IDS)?,
        rpc.message.messages(SandboxCreateV2Request::SECRET_SOURCES)?,
        caller,
    )
    .await?;
    variables.add(definition.message(Sandbox::ENVIRONMENT_VARIABLES)?.map(StringMap::CONTENTS)?);
    if is_v2 {
        variables.add(rpc.message.message(SandboxCreateV2Request::EPHEMERAL_SECRETS)?.map(StringMap::CONTENTS)?);
    }
    let Asked { request, injection, is_blocked } = Asked::in_create(&rpc.message, &*caller.account()?)?;
    let origin = images::origin(&definition.text(Sandbox::IMAGE_ID)?, caller).await?;
    let rules = Rules::for_new(ModalFirewall { injection, is_blocked }, Some(request), caller)?;
    let create = CreateSandbox {
        template: origin.template.clone(),
        template_owner: origin.snapshot_of.map(|claim| claim.owner),
        env_names: variables.env.keys().chain(&variables.names).cloned().collect(),
        wants_internet: rules.wants_internet(),
        ..resources(&definition)?
    };

    let workdir = definition.optional_text(Sandbox::WORKDIR)?;
    let exec = |command, interactive| {
        Operation::Exec(Exec { cwd: workdir.clone(), env: variables.known(), interactive, ..Exec::new(command) })
    };
    let arguments = definition.texts(Sandbox::ENTRYPOINT_ARGS)?;
    let probe = definition.message(Sandbox::READINESS_PROBE)?.message(Probe::EXEC_COMMAND)?.texts(ExecCommand::ARGV)?;
    let has_entrypoint = !arguments.is_empty();
    let shape = pooled::shape(&rpc)?.filter(|_| !rules.rendered.injection.decrypts);
    let ttl = create.ttl_seconds.unwrap_or(pooled::DEFAULT_TIMEOUT);
    let mut operations = vec![Operation::CreateSandbox(create)];
    let ports = Ports::new(tunnels::asked_for(&definition)?, operations.first(), caller);
    let entrypoint = has_entrypoint.then(|| exec(router::command(arguments), true));
    operations.extend(entrypoint.clone());
    operations.extend((!probe.is_empty()).then(|| exec(Command::Argv(probe), false)));
    operations.extend(ports.operations().into_iter().chain(variables.operations()));
    operations.extend(
        ACCOUNT_WIDE
            .iter()
            .filter(|(tag, _)| definition.is_set(*tag))
            .map(|(_, name)| account_wide(&format!("create with {name}"))),
    );
    operations.extend(mounts::using(&definition.texts(Sandbox::MOUNT_IDS)?, "create with mount_ids", caller).await?);
    if definition.is_set(Sandbox::VOLUME_MOUNTS) {
        let mounted = definition.messages(Sandbox::VOLUME_MOUNTS)?;
        operations.push(volumes::using(&mounted, "create with volume_mounts", caller).await?);
    }
    operations.extend(match definition.is_set(Sandbox::EXPERIMENTAL_OUTBOUND_POLICY) {
        true => rules.rendered.needs("create")?.map(|_| account_wide("create with experimental_outbound_policy")),
        false => rules.rendered.needs("create")?,
    });

    let terminal = definition.one(Sandbox::PTY_INFO)?.is_some();
    if ports.are_carried {
        rpc.message = rpc.message.with(SandboxCreateV2Request::DEFINITION, tunnels::only_encrypted(definition)?);
    }
    rpc.message = rules.rendered.put_in_create(rpc.message)?;
    // The entrypoint starts before it could get a proxy credential of its own, so it has the sandbox's.
    if let Some(proxy) = rules.network.proxy.as_ref().filter(|_| has_entrypoint) {
        rpc.message = with_variables(rpc.message, is_v2, proxy.env())?;
    }

    let kept = [
        (SHAPE, shape.clone().unwrap_or_default()),
        (tunnels::PORTS, serde_json::json!(ports.numbers).to_string()),
        (WORKDIR, workdir.unwrap_or(HOME.into())),
        (INJECTION, rules.rendered.injection.store()),
    ];
    let new = NewSandbox {
        template: origin.template,
        tags: rpc.message.map(SandboxCreateV2Request::TAGS)?,
        home: HOME.into(),
        env: variables.known(),
        network: rules.network.clone(),
        secrets: kept.into_iter().filter(|(_, it)| !it.is_empty()).map(|(name, it)| (name.to_owned(), it)).collect(),
        ..NewSandbox::default()
    };
    let create = Create {
        rpc,
        routes: rules.rendered.clone(),
        shape,
        ttl,
        entrypoint: entrypoint.map(|exec| (exec, terminal)),
        carries_ports: ports.are_carried,
        is_warm: false,
    };
    Ok(provision::call(rules.intent(operations), new, create))
}

fn check_fields(rpc: &ModalRequest, definition: &Message, account: &Account) -> Result<(), Refusal> {
    let last = if rpc.method.ends_with("V2") {
        SandboxCreateV2Request::OUTBOUND_POLICY_EPHEMERAL_SECRETS
    } else {
        SandboxCreateV2Request::TAGS
    };
    only_known(&rpc.message, &format!("{}Request", rpc.method), |tag| tag <= last, account)?;
    only_known(
        definition,
        "Sandbox",
        |tag| tag <= Sandbox::OIDC_IDENTITY_TOKEN_TTL_SECS && !RETIRED.contains(&tag),
        account,
    )
}

fn with_variables(request: Message, is_v2: bool, env: Env) -> Result<Message, Refusal> {
    let string_map = |env| Message::default().with_map(StringMap::CONTENTS, env);
    if is_v2 {
        let mut sources = request.messages(SandboxCreateV2Request::SECRET_SOURCES)?;
        sources.push(Message::of(SecretSource::ENV, string_map(env)));
        return Ok(request.with_all(SandboxCreateV2Request::SECRET_SOURCES, sources));
    }
    let definition = request.message(SandboxCreateV2Request::DEFINITION)?;
    let env =
        definition.message(Sandbox::ENVIRONMENT_VARIABLES)?.map(StringMap::CONTENTS)?.into_iter().chain(env).collect();
    Ok(request
        .with(SandboxCreateV2Request::DEFINITION, definition.with(Sandbox::ENVIRONMENT_VARIABLES, string_map(env))))
}

struct Create {
    rpc: ModalRequest,
    routes: Routes,
    shape: Option<String>,
    ttl: u64,
    /// With whether it has a terminal.
    entrypoint: Option<(Operation, bool)>,
    carries_ports: bool,
    is_warm: bool,
}

#[async_trait]
impl Provision for Create {
    type Reply = Message;

    async fn create(&mut self, link: &dyn Link) -> Result<Created<Message>, Refusal> {
        let warm = match &self.shape {
            Some(shape) => {
                pool::take(link, shape, Some(self.ttl), |id| pooled::prepare(link, id, &self.rpc, &self.routes)).await
            }
            None => None,
        };
        self.is_warm = warm.is_some();
        let reply = match warm {
            Some(reply) => reply,
            None => {
                let mut answer = self.rpc.call(link).await?;
                let Some(reply) = answer.message.take() else { return Ok(Created::Declined(answer.into_response())) };
                reply
            }
        };
        Created::one(reply.optional_text(SandboxCreateV2Response::SANDBOX_ID)?, reply)
    }

    async fn prepare(&mut self, _: &dyn Link, reply: &mut Message, sandbox: &mut NewSandbox) -> Result<(), Refusal> {
        if let Some(token) = reply.texts(SandboxCreateV2Response::SANDBOX_TOKEN)?.pop() {
            sandbox.secrets.insert(SANDBOX_TOKEN.into(), token);
        }
        sandbox.ends_after = self.is_warm.then(|| Duration::from_secs(self.ttl));
        Ok(())
    }

    async fn answer(&self, link: &dyn Link, mut reply: Message, id: &str) -> Result<Response, Refusal> {
        if let Some((exec, has_terminal)) = self.entrypoint.clone() {
            Execution::of(&*link.record_part(exec).await?).detached(ENTRYPOINT, has_terminal).await?;
        }
        if self.carries_ports && self.rpc.method.ends_with("V2") {
            reply = tunnels::disguise(link, reply, SandboxCreateV2Response::TUNNELS).await?;
        }
        learn_task(link, id, &reply.text(SandboxCreateV2Response::TASK_ID)?).await?;
        let field = SandboxCreateV2Response::COMMAND_ROUTER_ACCESS;
        let access = match reply.is_set(field) {
            true => Some(self.rpc.disguise_access(link, id, &reply.message(field)?).await?),
            false => None,
        };
        // Whatever Modal adds to this reply could be another token.
        let unknown: Vec<_> = reply.tags().filter(|tag| *tag > SandboxCreateV2Response::METADATA).collect();
        Ok(grpc::reply(reply.without(&unknown).with_all(field, access)))
    }

    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        let method = self.rpc.method.replace("Create", "Terminate");
        let terminate = self.rpc.beside(CONTROL, &method, Message::of(AnySandboxRequest::SANDBOX_ID, id));
        terminate.call(link).await?.done_or_gone()
    }
}

pub fn port(number: u32) -> Result<u16, Refusal> {
    number.try_into().map_err(|_| Refusal::invalid(format!("{number} is not a port")))
}

fn resources(definition: &Message) -> Result<CreateSandbox, Refusal> {
    let resources = definition.message(Sandbox::RESOURCES)?;
    // Each has a request and a limit.
    let larger = |one, other| {
        Ok::<_, Refusal>(Some(u64::from(resources.small(one)?.max(resources.small(other)?))).filter(|it| *it > 0))
    };
    let (mut gpus, mut gpu_count) = (Vec::new(), None);
    for gpu in definition
        .messages(Sandbox::RANKED_GPUS)?
        .into_iter()
        .chain([resources.message(Resources::GPU_CONFIG)?])
        .filter(|gpu| [GpuConfig::TYPE, GpuConfig::COUNT, GpuConfig::GPU_TYPE].iter().any(|tag| gpu.is_set(*tag)))
    {
        gpu_count = gpu_count.max(Some(u64::from(gpu.small(GpuConfig::COUNT)?.max(1))));
        gpus.push(gpu.optional_text(GpuConfig::GPU_TYPE)?.unwrap_or("any".into()));
    }
    let joined = |names: Vec<String>| (!names.is_empty()).then(|| names.join(","));
    gpus.sort();
    gpus.dedup();
    Ok(CreateSandbox {
        ttl_seconds: Some(definition.small(Sandbox::TIMEOUT_SECS)?.into()).filter(|seconds| *seconds > 0),
        cpus: larger(Resources::MILLI_CPU, Resources::MILLI_CPU_MAX)?.map(|thousandths| thousandths.div_ceil(1000)),
        memory_mib: larger(Resources::MEMORY_MB, Resources::MEMORY_MB_MAX)?,
        gpu: joined(gpus),
        gpu_count,
        region: joined(definition.message(Sandbox::SCHEDULER_PLACEMENT)?.texts(SchedulerPlacement::REGIONS)?),
        ..CreateSandbox::default()
    })
}
