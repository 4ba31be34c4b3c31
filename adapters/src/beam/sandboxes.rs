//! Calls about a sandbox that exists.

use sandgate_policies::{Access, Command, Exec, Operation};

use super::api::{self, BeamRequest, GATEWAY, accepted};
use super::create::{STUB, WORKSPACE};
use super::proto::{
    AnySandboxRequest, AnySandboxResponse, Container, CreateDirectoryRequest, CreateImageFromFilesystemRequest,
    DownloadFileRequest, ExecRequest, ExposePortRequest, FindInFilesRequest, ListContainersResponse,
    ReplaceInFilesRequest, UpdateNetworkPermissionsRequest, UpdateTtlRequest, UploadFileRequest,
};
use super::{Look, images, network, processes};
use crate::wire::grpc;
use crate::wire::proto::Message;
use crate::{Call, Caller, Refusal, manage, publish};

/// The SDK uploads a file under its name with this and a random suffix, and then moves it.
const STAGED: &str = ".beta9-";
const CONTAINER_ID: u32 = AnySandboxRequest::CONTAINER_ID;
const PATH: u32 = AnySandboxRequest::CONTAINER_PATH;

pub async fn decode(mut rpc: BeamRequest, method: &str, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let (id_field, stub_field) = match method {
        "SandboxCreateImageFromFilesystem" => {
            (CreateImageFromFilesystemRequest::CONTAINER_ID, Some(CreateImageFromFilesystemRequest::STUB_ID))
        }
        "SandboxExposePort" => (CONTAINER_ID, Some(ExposePortRequest::STUB_ID)),
        "SandboxUpdateNetworkPermissions" => (CONTAINER_ID, Some(UpdateNetworkPermissionsRequest::STUB_ID)),
        "SandboxSnapshotMemory" | "SandboxSnapshotDisks" => {
            return Err(Refusal::forbidden("snapshots of memory and of disks are not governed"));
        }
        _ => (CONTAINER_ID, None),
    };
    let id = caller.select(&rpc.message.text(id_field)?).await?.id.clone();
    if let Some(tag) = stub_field {
        rpc.message = rpc.message.with(tag, &caller.secret(STUB).await?.unwrap_or_default());
    }
    let (last_field, operations) = match method {
        "SandboxExec" => return processes::exec(rpc.up_to(ExecRequest::SECRETS)?),
        "SandboxStatus" | "SandboxStdout" | "SandboxStderr" => {
            return processes::follow(rpc.up_to(AnySandboxRequest::PID)?, caller).await;
        }
        "SandboxListProcesses" => return Ok(processes::list(rpc.up_to(CONTAINER_ID)?)),
        "SandboxUpdateNetworkPermissions" => {
            return network::update(rpc.up_to(UpdateNetworkPermissionsRequest::ALLOW_LIST)?, caller);
        }
        "SandboxCreateImageFromFilesystem" => {
            return Ok(images::snapshot(rpc.up_to(CreateImageFromFilesystemRequest::CONTAINER_ID)?));
        }
        "StopContainer" => return Ok(stop(rpc.up_to(CONTAINER_ID)?)),
        "SandboxConnect" if rpc.head.extensions.get::<Look>().is_some() => return Ok(look(id)),
        "SandboxConnect" => (CONTAINER_ID, vec![Operation::Inspect]),
        "SandboxKill" => (AnySandboxRequest::PID, vec![manage("signal")]),
        "SandboxUpdateTTL" => (UpdateTtlRequest::TTL, vec![manage("extend")]),
        "SandboxListUrls" => (CONTAINER_ID, vec![manage("publish-port")]),
        "SandboxExposePort" => {
            let port = rpc
                .message
                .small(ExposePortRequest::PORT)?
                .try_into()
                .map_err(|_| Refusal::invalid("the port is out of range"))?;
            (ExposePortRequest::PORT, publish(vec![port]))
        }
        "SandboxUploadFile" => (UploadFileRequest::OFFSET, upload(&rpc.message)?),
        "SandboxDownloadFile" => (DownloadFileRequest::LENGTH, files(&rpc.message, &[Access::Read])?),
        "SandboxListFiles" | "SandboxStatFile" => (PATH, files(&rpc.message, &[Access::List])?),
        "SandboxCreateDirectory" => (CreateDirectoryRequest::MODE, files(&rpc.message, &[Access::Write])?),
        "SandboxDeleteFile" | "SandboxDeleteDirectory" => (PATH, files(&rpc.message, &[Access::Delete])?),
        "SandboxFindInFiles" => {
            (FindInFilesRequest::PATTERN, search(&rpc.message, FindInFilesRequest::PATTERN, &[Access::Read])?)
        }
        "SandboxReplaceInFiles" => (
            ReplaceInFilesRequest::NEW_STRING,
            search(&rpc.message, ReplaceInFilesRequest::PATTERN, &[Access::Write, Access::Read])?,
        ),
        _ => return Err(rpc.unknown_route()),
    };
    if let Some(Operation::File { path, .. }) = operations.iter().rfind(|it| matches!(it, Operation::File { .. })) {
        rpc.message = rpc.message.with(PATH, path);
    }
    Ok(rpc.up_to(last_field)?.relayed(operations))
}

/// The path is sent on as it is here, so that Beam cannot start a relative one elsewhere.
fn path(message: &Message) -> Result<String, Refusal> {
    let path = message.text(PATH)?;
    Ok(if path.starts_with('/') { path } else { format!("{WORKSPACE}/{path}") })
}

fn file(access: Access, path: &str, bytes: Option<u64>) -> Operation {
    Operation::File { access, path: path.to_owned(), user: None, base: None, bytes }
}

fn files(message: &Message, accesses: &[Access]) -> Result<Vec<Operation>, Refusal> {
    let path = path(message)?;
    Ok(accesses.iter().map(|access| file(*access, &path, None)).collect())
}

fn upload(message: &Message) -> Result<Vec<Operation>, Refusal> {
    let path = path(message)?;
    let bytes = message
        .number(UploadFileRequest::OFFSET)?
        .unwrap_or(0)
        .saturating_add(message.bytes(UploadFileRequest::DATA)?.len() as u64);
    let target = path.rsplit_once(STAGED).filter(|(_, suffix)| uuid::Uuid::try_parse(suffix).is_ok());
    let paths = target.map(|(target, _)| target).into_iter().chain([path.as_str()]);
    Ok(paths.map(|path| file(Access::Write, path, Some(bytes))).collect())
}

/// Only a command can tell policy that all of a directory is read.
fn search(message: &Message, pattern: u32, accesses: &[Access]) -> Result<Vec<Operation>, Refusal> {
    let argv = vec!["grep".into(), "-r".into(), "-e".into(), message.text(pattern)?, "--".into(), path(message)?];
    Ok([files(message, accesses)?, vec![Operation::Exec(Exec::new(Command::Argv(argv)))]].concat())
}

fn stop(rpc: BeamRequest) -> Call {
    Call::new(Operation::DeleteSandbox, async move |link| {
        let reply = rpc.fetch(&*link).await?;
        if stopped(reply.clone()).is_ok() {
            link.sandboxes().ended().await;
        } else {
            link.failed(&Refusal::failed("the provider did not stop the sandbox"));
        }
        Ok(grpc::reply(reply))
    })
}

/// Reads the reply to `StopContainer`. A sandbox that is gone already counts as stopped.
pub fn stopped(reply: Message) -> Result<(), Refusal> {
    if reply.text(AnySandboxResponse::ERROR_MSG)?.starts_with("Container not found") {
        return Ok(());
    }
    accepted(reply, AnySandboxResponse::OK, AnySandboxResponse::ERROR_MSG).map(drop)
}

pub fn list(rpc: BeamRequest) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        let reply = rpc.fetch(&*link).await?;
        let visible = link.sandboxes().visible(ids(&reply)?).await;
        let mut containers = reply.messages(ListContainersResponse::CONTAINERS)?;
        containers.retain(|container| container.text(Container::CONTAINER_ID).is_ok_and(|id| visible.contains(&id)));
        Ok(grpc::reply(reply.with_all(ListContainersResponse::CONTAINERS, containers)))
    })
}

/// Beam's other calls fail in the same words for a sandbox that is gone and one that is out of reach.
fn look(id: String) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        let reply = api::internal(GATEWAY, "ListContainers", Message::default()).fetch(&*link).await?;
        if !ids(&accepted(reply, ListContainersResponse::OK, ListContainersResponse::ERROR_MSG)?)?.contains(&id) {
            link.sandboxes().ended().await;
        }
        Ok(grpc::reply(Message::default()))
    })
}

fn ids(list: &Message) -> Result<Vec<String>, Refusal> {
    list.messages(ListContainersResponse::CONTAINERS)?
        .iter()
        .map(|container| container.text(Container::CONTAINER_ID))
        .collect()
}
