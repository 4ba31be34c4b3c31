//! Calls about a sandbox that exists.

use http::request::Parts;
use sandgate_policies::{Access, Command, Exec, Operation};

use super::create::{STUB, WORKSPACE};
use super::rpc::{GATEWAY, Rpc, accepted};
use super::{Look, images, network, processes};
use crate::wire::grpc;
use crate::wire::proto::Message;
use crate::{Call, Caller, Refusal, Restate, manage, publish};

/// The SDK uploads a file under its name with this and a random suffix, and then moves it.
const STAGED: &str = ".beta9-";

pub async fn decode(mut rpc: Rpc, head: &Parts, method: &str, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let (id_field, stub_field) = match method {
        "SandboxCreateImageFromFilesystem" => (2, Some(1)),
        "SandboxExposePort" | "SandboxUpdateNetworkPermissions" => (1, Some(2)),
        "SandboxSnapshotMemory" | "SandboxSnapshotDisks" => {
            return Err(Refusal::forbidden("snapshots of memory and of disks are not governed"));
        }
        _ => (1, None),
    };
    let id = caller.select(&rpc.message.text(id_field)?).await?.id.clone();
    if let Some(tag) = stub_field {
        rpc.message = rpc.message.with(tag, &caller.secret(STUB).await?.unwrap_or_default());
    }
    let (last_field, operations) = match method {
        "SandboxExec" => return processes::exec(rpc.up_to(6)?),
        "SandboxStatus" | "SandboxStdout" | "SandboxStderr" => return processes::follow(rpc.up_to(2)?, method),
        "SandboxListProcesses" => return Ok(processes::list(rpc.up_to(1)?)),
        "SandboxUpdateNetworkPermissions" => {
            return network::update(rpc.up_to(4)?, head.extensions.get::<Restate>().is_some(), caller);
        }
        "SandboxCreateImageFromFilesystem" => return Ok(images::snapshot(rpc.up_to(2)?)),
        "StopContainer" => return Ok(stop(rpc.up_to(1)?)),
        "SandboxConnect" if head.extensions.get::<Look>().is_some() => return Ok(look(id)),
        "SandboxConnect" => (1, vec![Operation::Inspect]),
        "SandboxKill" => (2, vec![manage("signal")]),
        "SandboxUpdateTTL" => (2, vec![manage("extend")]),
        "SandboxListUrls" => (1, vec![manage("publish-port")]),
        "SandboxExposePort" => {
            let port = rpc.message.small(3)?.try_into().map_err(|_| Refusal::invalid("the port is out of range"))?;
            (3, publish(vec![port]))
        }
        "SandboxUploadFile" => (5, upload(&rpc.message)?),
        "SandboxDownloadFile" => (4, files(&rpc.message, &[Access::Read])?),
        "SandboxListFiles" | "SandboxStatFile" => (2, files(&rpc.message, &[Access::List])?),
        "SandboxCreateDirectory" => (3, files(&rpc.message, &[Access::Write])?),
        "SandboxDeleteFile" | "SandboxDeleteDirectory" => (2, files(&rpc.message, &[Access::Delete])?),
        "SandboxFindInFiles" => (3, search(&rpc.message, &[Access::Read])?),
        "SandboxReplaceInFiles" => (4, search(&rpc.message, &[Access::Write, Access::Read])?),
        _ => return Err(Refusal::unknown_route(&head.method, head.uri.path())),
    };
    if let Some(Operation::File { path, .. }) = operations.iter().rfind(|it| matches!(it, Operation::File { .. })) {
        rpc.message = rpc.message.with(2, path);
    }
    Ok(rpc.up_to(last_field)?.relayed(operations))
}

/// The path is sent on as it is here, so that Beam cannot start a relative one elsewhere.
fn path(message: &Message) -> Result<String, Refusal> {
    let path = message.text(2)?;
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
    let bytes = message.number(5)?.unwrap_or(0).saturating_add(message.bytes(4)?.len() as u64);
    let target = path.rsplit_once(STAGED).filter(|(_, suffix)| uuid::Uuid::try_parse(suffix).is_ok());
    let paths = target.map(|(target, _)| target).into_iter().chain([path.as_str()]);
    Ok(paths.map(|path| file(Access::Write, path, Some(bytes))).collect())
}

/// Only a command can tell policy that all of a directory is read.
fn search(message: &Message, accesses: &[Access]) -> Result<Vec<Operation>, Refusal> {
    let argv = vec!["grep".into(), "-r".into(), "-e".into(), message.text(3)?, "--".into(), path(message)?];
    Ok([files(message, accesses)?, vec![Operation::Exec(Exec::new(Command::Argv(argv)))]].concat())
}

fn stop(rpc: Rpc) -> Call {
    Call::new(Operation::DeleteSandbox, async move |link| {
        let reply = rpc.call(&*link).await?.succeeded()?;
        if reply.is_set(1) || is_gone(&reply)? {
            link.sandboxes().ended().await;
        } else {
            link.failed(&Refusal::failed("the provider did not stop the sandbox"));
        }
        Ok(grpc::reply(reply))
    })
}

/// Reads the reply to `StopContainer`.
pub fn is_gone(reply: &Message) -> Result<bool, Refusal> {
    Ok(reply.text(2)?.starts_with("Container not found"))
}

pub fn list(rpc: Rpc) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        let reply = rpc.call(&*link).await?.succeeded()?;
        let visible = link.sandboxes().visible(ids(&reply)?).await;
        let mut containers = reply.messages(1)?;
        containers.retain(|container| container.text(1).is_ok_and(|id| visible.contains(&id)));
        Ok(grpc::reply(reply.with_all(1, containers)))
    })
}

/// Beam's other calls fail in the same words for a sandbox that is gone and one that is out of reach.
fn look(id: String) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        let reply = Rpc::new(GATEWAY, "ListContainers", Message::default()).call(&*link).await?.succeeded()?;
        if !ids(&accepted(reply, 2, 3)?)?.contains(&id) {
            link.sandboxes().ended().await;
        }
        Ok(grpc::reply(Message::default()))
    })
}

fn ids(list: &Message) -> Result<Vec<String>, Refusal> {
    list.messages(1)?.iter().map(|container| container.text(1)).collect()
}
