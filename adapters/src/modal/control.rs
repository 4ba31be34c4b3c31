//! The control plane's methods.

use sandgate_policies::Operation;

use super::api::{ModalRequest, issue_token, learn_task};
use super::proto::{
    AnySandboxRequest, AppGetOrCreateRequest, AuthTokenGetResponse, EnvironmentGetOrCreateRequest, GenericResult,
    GenericStatus, ObjectCreationType, SandboxCreateConnectTokenRequest, SandboxGetCommandRouterAccessRequest,
    SandboxGetTaskIdResponse, SandboxTagsSetRequest, SandboxWaitResponse,
};
use super::{create, images, input, listing, mounts, network, open_files, secrets, tunnels, volumes};
use crate::drivers::exec;
use crate::wire::grpc;
use crate::wire::proto::Message;
use crate::{Call, Caller, Refusal, manage, publish};

/// The starts of the names of methods about the whole account, which policy may grant.
const SHARED: [&str; 27] = [
    "App",
    "Attempt",
    "AuditLog",
    "Class",
    "Cli",
    "Cluster",
    "Dict",
    "Domain",
    "Endpoint",
    "Environment",
    "Experimental",
    "Flash",
    "Function",
    "Image",
    "Map",
    "Metrics",
    "Mount",
    "Object",
    "Proxy",
    "Queue",
    "Secret",
    "Server",
    "SharedVolume",
    "Spindle",
    "Template",
    "Volume",
    "Workspace",
];
/// The starts of the names of methods that give out credentials, or enter a container unseen.
const NEVER: [&str; 13] = [
    "Blob",
    "Container",
    "CurlGetAuthToken",
    "FunctionBlob",
    "FunctionGetFlashAuthToken",
    "OIDC",
    "ServiceUser",
    "TaskClusterHello",
    "Token",
    "Tunnel",
    "UserGroup",
    "WebhookToken",
    "WorkspaceDashboardUrl",
];
const DEFAULT_CONNECT_PORT: u16 = 8080;

pub async fn decode(mut rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let method = rpc.method.clone();
    match method.strip_suffix("V2").unwrap_or(&method) {
        "ClientHello" => Ok(rpc.relayed(Operation::Inspect)),
        // The real token stands for the whole account. The SDKs only need something that looks like it.
        "AuthTokenGet" => Ok(Call::new(Operation::Inspect, async |link| {
            Ok(grpc::reply(Message::of(AuthTokenGetResponse::TOKEN, &issue_token(&*link, None, "none")?)))
        })),
        // Every sandbox needs an app to belong to.
        "AppGetOrCreate"
            if rpc.message.small(AppGetOrCreateRequest::OBJECT_CREATION_TYPE)?
                <= ObjectCreationType::CREATE_IF_MISSING =>
        {
            Ok(rpc.relayed(Operation::Inspect))
        }
        "EnvironmentGetOrCreate"
            if rpc.message.small(EnvironmentGetOrCreateRequest::OBJECT_CREATION_TYPE)?
                == ObjectCreationType::UNSPECIFIED =>
        {
            Ok(rpc.relayed(Operation::Inspect))
        }
        "SecretGetOrCreate" => secrets::create(rpc),
        "ImageGetOrCreate" => images::build(rpc, caller).await,
        "ImageJoinStreaming" | "ImageFromId" | "ImageDelete" => images::one(rpc, caller).await,
        "MountPutFile" | "MountBatchedCheckExistence" => Ok(mounts::put_file(rpc)),
        "MountGetOrCreate" => mounts::create(rpc, caller),
        "BlobCreate" => mounts::blob(rpc),
        "VolumeGetOrCreate" => volumes::get_or_create(rpc, caller),
        "VolumeList" => Ok(volumes::list(rpc, caller)),
        "VolumeHeartbeat" | "VolumeDelete" | "VolumeGetById" => volumes::one(rpc, caller).await,
        "ContainerFilesystemExecGetOutput" => open_files::output(rpc, caller).await,
        "SandboxCreate" => create::create(rpc, caller).await,
        "SandboxList" | "SandboxListPage" | "SandboxGetByName" | "SandboxGetFromName" => Ok(listing::decode(rpc)),
        "SandboxGetCommandRouterAccess" | "TaskGetCommandRouterAccess" => router_access(rpc, caller).await,
        "SandboxTagsSet" => {
            rpc.select(SandboxTagsSetRequest::SANDBOX_ID, caller).await.map(|_| rpc.relayed(manage("set-labels")))
        }
        "SandboxGetTimeRangeStats" => Ok(rpc.manage_provider()),
        "SandboxSetOutboundPolicy" => {
            rpc.select(AnySandboxRequest::SANDBOX_ID, caller).await?;
            network::update(rpc, caller).await
        }
        "SandboxContainerCreate" => Err(not_governed("sidecar containers")),
        "SandboxRestore"
        | "SandboxSnapshot"
        | "SandboxSnapshotGet"
        | "SandboxSnapshotWait"
        | "SandboxSnapshotDelete"
        | "SandboxSnapshotFsAsync"
        | "SandboxSnapshotFsAsyncGet"
        | "SnapshotGet"
        | "SnapshotWait"
        | "SnapshotDelete" => Err(not_governed("memory snapshots and asynchronous snapshots")),
        "TaskCurrentInputs" | "TaskGetInfo" | "TaskList" | "TaskResult" => Err(never()),
        name if name.starts_with("SxSandbox") || name.starts_with("PersistentSandbox") => {
            Err(not_governed("persistent sandboxes"))
        }
        name if name.starts_with("Sandbox") => about_sandbox(rpc, name, caller).await,
        name if NEVER.iter().any(|start| name.starts_with(start)) => Err(never()),
        name if SHARED.iter().any(|start| name.starts_with(start)) => Ok(rpc.manage_provider()),
        _ => Err(rpc.unknown_route()),
    }
}

/// The methods that take an [`AnySandboxRequest`].
async fn about_sandbox(mut rpc: ModalRequest, method: &str, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let decode: fn(ModalRequest) -> Result<Call, Refusal> = match method {
        "SandboxGetLogs" => |rpc| Ok(super::screened::logs(rpc.relayed(Operation::Inspect))),
        "SandboxGetStatus"
        | "SandboxGetEvents"
        | "SandboxGetStats"
        | "SandboxGetResourceUsage"
        | "SandboxTagsGet"
        | "SandboxWaitUntilReady" => |rpc| Ok(rpc.relayed(Operation::Inspect)),
        "SandboxSetName" => |rpc| Ok(rpc.relayed(manage("rename"))),
        "SandboxGetTaskId" => task_id,
        "SandboxWait" | "SandboxTerminate" => wait_or_terminate,
        "SandboxStdinWrite" => input::entrypoint_v1,
        "SandboxSnapshotFs" | "SandboxGetExitSnapshot" => |rpc| Ok(images::snapshot(rpc, Vec::new())),
        "SandboxCreateConnectToken" => connect_token,
        "SandboxGetTunnels" => return tunnels::get(rpc, caller).await,
        _ => return Err(rpc.unknown_route()),
    };
    rpc.select(AnySandboxRequest::SANDBOX_ID, caller).await?;
    decode(rpc)
}

fn task_id(rpc: ModalRequest) -> Result<Call, Refusal> {
    Ok(Call::new(Operation::Inspect, async move |link| {
        rpc.rewrite(&*link, async |reply| {
            learn_task(&*link, &rpc.api.sandbox, &reply.text(SandboxGetTaskIdResponse::TASK_ID)?).await.map(|()| reply)
        })
        .await
    }))
}

fn wait_or_terminate(rpc: ModalRequest) -> Result<Call, Refusal> {
    let terminates = rpc.method.starts_with("SandboxTerminate");
    Ok(Call::new(if terminates { Operation::DeleteSandbox } else { Operation::Inspect }, async move |link| {
        let answer = rpc.call(&*link).await?;
        // The result has a status once the sandbox has ended.
        let result = answer.message.as_ref().map(|reply| reply.message(SandboxWaitResponse::RESULT)).transpose()?;
        let result = result.filter(|result| terminates || result.is_set(GenericResult::STATUS));
        if let Some(result) = &result {
            exec::exited(&*link, input::ENTRYPOINT, exit_code(result)?);
        }
        if answer.is_not_found() || result.is_some() {
            link.sandboxes().ended().await;
        }
        Ok(answer.into_response())
    }))
}

/// As the SDKs report it. A sandbox with no status yet has just been terminated.
fn exit_code(result: &Message) -> Result<i64, Refusal> {
    Ok(match result.small(GenericResult::STATUS)? {
        GenericStatus::UNSPECIFIED | GenericStatus::TERMINATED => 137,
        GenericStatus::TIMEOUT => 124,
        _ => result.number(GenericResult::EXITCODE)?.unwrap_or(0) as i64,
    })
}

/// The token and its URL reach that one port, with no gateway on the way.
fn connect_token(rpc: ModalRequest) -> Result<Call, Refusal> {
    let port = create::port(rpc.message.small(SandboxCreateConnectTokenRequest::PORT)?)?;
    Ok(rpc.relayed(publish(vec![if port == 0 { DEFAULT_CONNECT_PORT } else { port }])))
}

async fn router_access(mut rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let first = rpc.message.text(SandboxGetCommandRouterAccessRequest::SANDBOX_ID)?;
    let second = rpc.message.text(SandboxGetCommandRouterAccessRequest::TASK_ID)?;
    match (rpc.method.starts_with("Task"), first.is_empty(), second.is_empty()) {
        (true, _, _) => rpc.select_task(&first, caller).await?,
        (false, false, true) => drop(rpc.select(AnySandboxRequest::SANDBOX_ID, caller).await?),
        (false, true, false) => rpc.select_task(&second, caller).await?,
        _ => return Err(Refusal::invalid("the call must name either a sandbox or a task")),
    }
    Ok(Call::new(Operation::Inspect, async move |link| {
        rpc.rewrite(&*link, async |access| rpc.disguise_access(&*link, &rpc.api.sandbox, &access).await).await
    }))
}

pub fn not_governed(feature: &str) -> Refusal {
    Refusal::forbidden(format!("Modal's {feature} are not governed by the gateway, and so not served"))
}

fn never() -> Refusal {
    Refusal::forbidden("this call gives a credential or a way into Modal that leads around the gateway")
}
