//! The control plane's methods.

use sandgate_policies::Operation;

use super::rpc::{Rpc, learn_task, stand_in};
use super::{create, images, input, listing, secrets};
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

pub async fn decode(mut rpc: Rpc, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let method = rpc.method.clone();
    match method.strip_suffix("V2").unwrap_or(&method) {
        "ClientHello" => Ok(rpc.relayed(Operation::Inspect)),
        // The real token stands for the whole account. The SDKs only need something that looks like it.
        "AuthTokenGet" => Ok(Call::new(Operation::Inspect, async |link| {
            Ok(grpc::reply(Message::of(1, &stand_in(&*link, None, "none")?)))
        })),
        // Every sandbox needs an app to belong to. Fields 3 and 2 are `object_creation_type`, where 1 is "if missing".
        "AppGetOrCreate" if rpc.message.small(3)? <= 1 => Ok(rpc.relayed(Operation::Inspect)),
        "EnvironmentGetOrCreate" if rpc.message.small(2)? == 0 => Ok(rpc.relayed(Operation::Inspect)),
        "SecretGetOrCreate" => secrets::create(rpc),
        "ImageGetOrCreate" => images::build(rpc, caller).await,
        "ImageJoinStreaming" | "ImageFromId" | "ImageDelete" => images::one(rpc, caller).await,
        "SandboxCreate" => create::create(rpc, caller).await,
        "SandboxList" | "SandboxListPage" | "SandboxGetByName" | "SandboxGetFromName" => Ok(listing::decode(rpc)),
        "SandboxGetCommandRouterAccess" | "TaskGetCommandRouterAccess" => router_access(rpc, caller).await,
        "SandboxTagsSet" => rpc.select(2, caller).await.map(|_| rpc.relayed(manage("set-labels"))),
        "SandboxGetTimeRangeStats" => Ok(rpc.manage_provider()),
        "SandboxSetOutboundPolicy" => Err(super::network::outbound_policy()),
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
        _ => Err(rpc.unknown()),
    }
}

/// The methods whose field 1 is a sandbox's id.
async fn about_sandbox(mut rpc: Rpc, method: &str, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let decode: fn(Rpc) -> Result<Call, Refusal> = match method {
        "SandboxGetStatus"
        | "SandboxGetLogs"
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
        "SandboxGetTunnels" => {
            rpc.select(1, caller).await?;
            let ports = caller.secret(create::PORTS).await?.unwrap_or_default();
            let exposed = publish(serde_json::from_str(&ports).unwrap_or_default());
            return Ok(rpc.relayed(if exposed.is_empty() { vec![Operation::Inspect] } else { exposed }));
        }
        _ => return Err(rpc.unknown()),
    };
    rpc.select(1, caller).await?;
    decode(rpc)
}

fn task_id(rpc: Rpc) -> Result<Call, Refusal> {
    Ok(Call::new(Operation::Inspect, async move |link| {
        rpc.rewrite(&*link, async |reply| learn_task(&*link, &rpc.sandbox, &reply.text(1)?).await.map(|()| reply)).await
    }))
}

fn wait_or_terminate(rpc: Rpc) -> Result<Call, Refusal> {
    let terminates = rpc.method.starts_with("SandboxTerminate");
    Ok(Call::new(if terminates { Operation::DeleteSandbox } else { Operation::Inspect }, async move |link| {
        let answer = rpc.call(&*link).await?;
        // Field 1 is a result, whose `status` (1) is set once the sandbox has ended.
        let result = answer.message.as_ref().map(|reply| reply.message(1)).transpose()?;
        if answer.is_not_found() || result.is_some_and(|result| terminates || result.is_set(1)) {
            link.sandboxes().ended().await;
        }
        Ok(answer.into_response())
    }))
}

/// The token and its URL reach that one port, with no gateway on the way.
fn connect_token(rpc: Rpc) -> Result<Call, Refusal> {
    let port = create::port(rpc.message.small(3)?)?;
    Ok(rpc.relayed(publish(vec![if port == 0 { DEFAULT_CONNECT_PORT } else { port }])))
}

async fn router_access(mut rpc: Rpc, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let (first, second) = (rpc.message.text(1)?, rpc.message.text(2)?);
    match (rpc.method.starts_with("Task"), first.is_empty(), second.is_empty()) {
        (true, _, _) => rpc.select_task(&first, caller).await?,
        (false, false, true) => drop(rpc.select(1, caller).await?),
        (false, true, false) => rpc.select_task(&second, caller).await?,
        _ => return Err(Refusal::invalid("the call must name either a sandbox or a task")),
    }
    Ok(Call::new(Operation::Inspect, async move |link| {
        rpc.rewrite(&*link, async |access| rpc.disguise_access(&*link, &rpc.sandbox, &access).await).await
    }))
}

pub fn not_governed(feature: &str) -> Refusal {
    Refusal::forbidden(format!("Modal's {feature} are not governed by the gateway, and so not served"))
}

fn never() -> Refusal {
    Refusal::forbidden("this call gives a credential or a way into Modal that leads around the gateway")
}
