//! The task command router's methods. Field 1 of each is the task, and field 2 of an exec's is the exec.

use std::sync::Arc;

use sandgate_policies::{Access, Command, Exec, Operation};

use super::control::not_governed;
use super::network::{self, only_known};
use super::rpc::Rpc;
use super::secrets::Variables;
use super::{files, images, input};
use crate::wire::frames::Frame;
use crate::wire::grpc::{self, Observer};
use crate::wire::proto::Message;
use crate::{Call, Caller, Kind, Link, Refusal, account_wide, manage, notices};

// Fields of `TaskExecStartRequest`.
const ARGUMENTS: u32 = 3;
const WORKDIR: u32 = 7;
const SECRET_IDS: u32 = 8;
const TERMINAL: u32 = 9;
const ENV: u32 = 12;
const SECRET_SOURCES: u32 = 13;

pub async fn decode(mut rpc: Rpc, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let method = rpc.method.clone();
    match method.as_str() {
        "TaskContainerCreate"
        | "TaskContainerGet"
        | "TaskContainerList"
        | "TaskContainerTerminate"
        | "TaskContainerWait" => {
            return Err(not_governed("sidecar containers"));
        }
        "TaskSnapshot" | "TaskSnapshotMemory" => return Err(not_governed("memory snapshots")),
        _ => {}
    }
    // An unknown method is named as such whatever its field 1 is.
    let selected = async { rpc.select_task(&rpc.message.text(1)?, caller).await }.await;
    let in_task = |rpc| selected.map(|()| rpc);
    Ok(match method.as_str() {
        "TaskExecStart" => start(in_task(rpc)?, caller).await?,
        "TaskExecPoll" | "TaskExecWait" => wait(in_task(rpc)?)?,
        "TaskExecStdioRead" => read(in_task(rpc)?)?,
        "TaskExecStdinWrite" => input::write(in_task(rpc)?, caller).await?,
        "SandboxStdinWriteV2" => input::entrypoint_v2(in_task(rpc)?)?,
        "TaskExecStdinStatus" | "SandboxStdioReadV2" | "SandboxWaitUntilReady" => {
            in_task(rpc)?.relayed(Operation::Inspect)
        }
        "TaskSetNetworkAccess" => network::update(in_task(rpc)?, caller)?,
        "TaskSetOutboundPolicy" => {
            in_task(rpc)?.relayed(vec![manage("set-network"), account_wide("update with experimental_outbound_policy")])
        }
        "TaskReloadVolumes" => in_task(rpc)?.relayed(manage("reload-volumes")),
        "TaskSnapshotFilesystem" => images::snapshot(in_task(rpc)?, Vec::new()),
        "TaskSnapshotDirectory" | "TaskMountDirectory" | "TaskUnmountDirectory" => {
            directory(in_task(rpc)?, caller).await?
        }
        _ => return Err(rpc.unknown()),
    })
}

/// `bash -c LINE` is how Modal's users run a shell line, which other providers take as such.
pub fn command(arguments: Vec<String>) -> Command {
    match arguments.as_slice() {
        [shell, flag, line]
            if ["bash", "/bin/bash"].contains(&shell.as_str()) && flag == "-c" && !line.starts_with(['-', '+']) =>
        {
            Command::Line(line.clone())
        }
        _ => Command::Argv(arguments),
    }
}

async fn start(mut rpc: Rpc, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let request = &rpc.message;
    only_known(request, "TaskExecStartRequest", |tag| tag <= SECRET_SOURCES, &*caller.account()?)?;
    let (process, arguments, own_env) =
        (input::process(&request.text(2)?), request.texts(ARGUMENTS)?, request.map(ENV)?);
    let (cwd, has_terminal) =
        (Some(request.text(WORKDIR)?).filter(|cwd| !cwd.is_empty()), request.one(TERMINAL)?.is_some());
    let mut variables =
        Variables::gather(request.texts(SECRET_IDS)?, request.messages(SECRET_SOURCES)?, caller).await?;
    variables.add(own_env.clone());

    let file = files::operation(&arguments, &cwd)?;
    let written = file.clone().filter(|call| matches!(call, Operation::File { access: Access::Write, .. }));
    // Variables could make the file tool do something else.
    let is_exec = file.is_none() || !variables.env.is_empty() || !variables.names.is_empty();
    // Modal keeps every exec's input open.
    let exec = is_exec.then(|| {
        Operation::Exec(Exec { cwd, env: variables.known(), interactive: true, ..Exec::new(command(arguments)) })
    });
    let operations: Vec<_> = file.into_iter().chain(exec).chain(variables.operations()).collect();
    let (first, then) = if is_exec { (operations, None) } else { (vec![Operation::Inspect], Some(operations)) };
    Ok(Call::new(first, async move |mut link| {
        if let Some(file) = then {
            link = match link.admit(file.into()).await {
                Err(refusal)
                    if refusal.kind == Kind::Forbidden && link.sandboxes().pending_exec(&process).is_none() =>
                {
                    return files::keep_refusal(&*link, &process, &refusal)
                        .await
                        .map(|()| grpc::reply(Message::default()));
                }
                admitted => admitted?,
            };
        } else {
            rpc.message = rpc.message.with_map(ENV, own_env.into_iter().chain(link.exec().env()).collect());
        }
        rpc.rewrite(&*link, async |reply| {
            // The agent chooses the id. If it is a running exec's, Modal has started nothing, and that exec is as it was.
            if link.sandboxes().pending_exec(&process).is_none() {
                files::forget_refusal(&*link, &process).await?;
                input::expect(&*link, &process, written).await?;
                link.exec().started(&process, has_terminal).await?;
                link.exec().await_exit(&process);
            }
            Ok(reply)
        })
        .await
    }))
}

/// The reply has the exec's `code` (1) or `signal` (2) once it has ended.
fn wait(rpc: Rpc) -> Result<Call, Refusal> {
    let process = input::process(&rpc.message.text(2)?);
    Ok(Call::new(Operation::Inspect, async move |link| {
        if files::refusal(&*link, &process).is_some() {
            return Ok(grpc::reply(Message::of(1, 1)));
        }
        rpc.rewrite(&*link, async |reply| {
            if let Some(code) = reply.number(1)?.or(reply.number(2)?.map(|signal| signal.wrapping_add(128))) {
                if let Some(exec) = link.sandboxes().pending_exec(&process) {
                    notices::hold(&*link, &process, exec.notices().concat()).await?;
                    exec.exited(code as i32);
                }
                input::expect(&*link, &process, None).await?;
            }
            Ok(reply)
        })
        .await
    }))
}

/// Field 4 says which stream is read, where 1 is stderr.
fn read(rpc: Rpc) -> Result<Call, Refusal> {
    let (process, is_stderr) = (input::process(&rpc.message.text(2)?), rpc.message.small(4)? == 1);
    Ok(Call::new(Operation::Inspect, async move |link| {
        if let Some(stderr) = files::refusal(&*link, &process) {
            return Ok(if is_stderr { grpc::reply(Message::of(1, &stderr)) } else { grpc::no_messages() });
        }
        let reply = rpc.send(&*link, grpc::body(&rpc.message)).await?;
        grpc::stream(reply, Output { exec: link.sandboxes().pending_exec(&process), link, process, is_stderr })
    }))
}

struct Output {
    link: Arc<dyn Link>,
    exec: Option<Arc<dyn crate::ExecHandle>>,
    process: String,
    is_stderr: bool,
}

impl Observer for Output {
    fn message(&mut self, frame: &Frame) {
        let data =
            &mut || Message::parse(frame.message()).and_then(|message| message.bytes(1)).unwrap_or_default().into();
        self.exec.iter().for_each(|exec| exec.printed(data));
    }

    async fn last(&mut self) -> Result<Option<Message>, Refusal> {
        let text = if self.is_stderr { notices::take(&*self.link, &self.process).await? } else { String::new() };
        Ok((!text.is_empty()).then(|| Message::of(1, &text)))
    }
}

/// Field 2 is the directory, and in a mount field 3 is the image.
async fn directory(rpc: Rpc, caller: &dyn Caller) -> Result<Call, Refusal> {
    let path = rpc.message.text(2)?;
    let file = |access| Operation::File { access, path, user: None, base: None, bytes: None };
    if rpc.method == "TaskSnapshotDirectory" {
        return Ok(images::snapshot(rpc, vec![file(Access::Read)]));
    }
    if rpc.method == "TaskMountDirectory" {
        images::usable(&rpc.message.text(3)?, caller).await?;
    }
    Ok(rpc.relayed(vec![file(Access::Write), manage("mount")]))
}
