//! The task command router's methods.

use std::sync::Arc;

use sandgate_policies::{Access, Command, Exec, Operation};

use super::api::ModalRequest;
use super::control::not_governed;
use super::network::{self, only_known};
use super::proto::{
    AnyTaskRequest, FileDescriptor, StdioConfig, TaskExecStartRequest, TaskExecStdioReadRequest,
    TaskExecStdioReadResponse, TaskExecWaitResponse, TaskMountDirectoryRequest,
};
use super::secrets::Variables;
use super::{create, files, images, input, screened};
use crate::drivers::exec::{self, Execution, Launch};
use crate::drivers::{paths, refused};
use crate::wire::frames::Frame;
use crate::wire::grpc::{self, Observer};
use crate::wire::proto::Message;
use crate::{Call, Caller, Link, Refusal, manage};

/// What the file tool exits with when it fails.
const FAILED: u64 = 1;
/// What is noted of a refused exec: that it is a file call, or that its stderr was to go to its stdout.
const OF_FILE_TOOL: &str = "file ";
const ON_STDOUT: &str = "merged ";

pub async fn decode(mut rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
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
    // An unknown method is named as such whatever task it names.
    let selected = async { rpc.select_task(&rpc.message.text(AnyTaskRequest::TASK_ID)?, caller).await }.await;
    let in_task = |rpc| selected.map(|()| rpc);
    Ok(match method.as_str() {
        "TaskExecStart" => start(in_task(rpc)?, caller).await?,
        "TaskExecPoll" | "TaskExecWait" => wait(in_task(rpc)?)?,
        "TaskExecStdioRead" => {
            let process = input::process(&rpc.message.text(AnyTaskRequest::EXEC_ID)?);
            screened::output(read(in_task(rpc)?)?, process)
        }
        "SandboxStdioReadV2" => screened::output(in_task(rpc)?.relayed(Operation::Inspect), String::new()),
        "TaskExecStdinWrite" => input::write(in_task(rpc)?, caller).await?,
        "SandboxStdinWriteV2" => input::entrypoint_v2(in_task(rpc)?)?,
        "TaskExecStdinStatus" => input_status(in_task(rpc)?)?,
        "SandboxWaitUntilReady" => in_task(rpc)?.relayed(Operation::Inspect),
        "TaskSetNetworkAccess" => network::update(in_task(rpc)?, caller).await?,
        "TaskSetOutboundPolicy" => {
            return Err(Refusal::forbidden(
                "Modal cannot update an experimental outbound policy beside the gateway's rules; use set_outbound_policy",
            ));
        }
        "TaskReloadVolumes" => in_task(rpc)?.relayed(manage("reload-volumes")),
        "TaskSnapshotFilesystem" => images::snapshot(in_task(rpc)?, Vec::new()),
        "TaskSnapshotDirectory" | "TaskMountDirectory" | "TaskUnmountDirectory" => {
            directory(in_task(rpc)?, caller).await?
        }
        _ => return Err(rpc.unknown_route()),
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

async fn start(mut rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let request = &rpc.message;
    only_known(
        request,
        "TaskExecStartRequest",
        |tag| tag <= TaskExecStartRequest::SECRET_SOURCES,
        &*caller.account()?,
    )?;
    let process = input::process(&request.text(AnyTaskRequest::EXEC_ID)?);
    let arguments = request.texts(TaskExecStartRequest::COMMAND_ARGS)?;
    let own_env = request.map(TaskExecStartRequest::ENV)?;
    let cwd = match request.optional_text(TaskExecStartRequest::WORKDIR)? {
        Some(directory) => Some(directory),
        None => caller.secret(create::WORKDIR).await?.filter(|directory| directory != create::HOME),
    };
    let has_terminal = request.one(TaskExecStartRequest::PTY_INFO)?.is_some();
    let mut variables = Variables::gather(
        request.texts(TaskExecStartRequest::SECRET_IDS)?,
        request.messages(TaskExecStartRequest::SECRET_SOURCES)?,
        caller,
    )
    .await?;
    variables.add(own_env.clone());

    exec::argv(arguments.clone())?;
    paths::stays_below(cwd.as_deref().unwrap_or_default())?;
    let file = files::operation(&arguments, &cwd)?;
    let tool_call = file.clone();
    let written = file.clone().filter(|call| matches!(call, Operation::File { access: Access::Write, .. }));
    // Variables could make the file tool do something else.
    let is_exec = file.is_none() || !variables.env.is_empty() || !variables.names.is_empty();
    // Modal keeps every exec's input open.
    let exec = is_exec.then(|| {
        Operation::Exec(Exec {
            cwd,
            env: variables.known(),
            interactive: true,
            ..Exec::new(command(arguments.clone()))
        })
    });
    let operations: Vec<_> = file.into_iter().chain(exec).chain(variables.operations()).collect();
    let merges = request.small(TaskExecStartRequest::STDERR_CONFIG)? == StdioConfig::STDOUT;
    let refused_name = process.clone();
    let call = Call::new(operations, async move |link| {
        let exec = if !is_exec {
            Execution::of(&*link)
        } else {
            let Launch { command, env, exec } = exec::launch(&*link, arguments, own_env);
            rpc.message = rpc
                .message
                .with_all(TaskExecStartRequest::COMMAND_ARGS, &command)
                .with_map(TaskExecStartRequest::ENV, env);
            exec
        };
        rpc.rewrite(&*link, async |reply| {
            // The agent chooses the id. If it is a running exec's, Modal has started nothing, and that exec is as it was.
            if Execution::pending(&*link, &process).is_none() {
                refused::forget(&*link, &process).await?;
                input::expect(&*link, &process, written).await?;
                screened::note_read(&*link, &process, tool_call.as_ref()).await?;
                exec.detached(&process, has_terminal).await?;
            }
            Ok(reply)
        })
        .await
    });
    let call = call.or_process(refused_name, |_| grpc::reply(Message::default()));
    Ok(match is_exec {
        true => call.taking_guard().noting(if merges { ON_STDOUT } else { "" }),
        false => call.in_any_style().noting(OF_FILE_TOOL),
    })
}

/// How a refused exec is played.
struct Refused {
    code: u64,
    output: String,
    is_on_stderr: bool,
}

/// The agent chooses the id, and an exec that is running keeps it.
fn refusal(link: &dyn Link, process: &str) -> Option<Refused> {
    let kept = refused::recall(link, process).filter(|_| Execution::pending(link, process).is_none())?;
    if let Some(reason) = kept.strip_prefix(OF_FILE_TOOL) {
        return Some(Refused { code: FAILED, output: files::error(reason), is_on_stderr: true });
    }
    let merged = kept.strip_prefix(ON_STDOUT);
    let (code, is_on_stderr) = (refused::EXIT_CODE.into(), merged.is_none());
    Some(Refused { code, output: merged.unwrap_or(&kept).to_owned(), is_on_stderr })
}

fn input_status(rpc: ModalRequest) -> Result<Call, Refusal> {
    let process = input::process(&rpc.message.text(AnyTaskRequest::EXEC_ID)?);
    Ok(Call::new(Operation::Inspect, async move |link| match refusal(&*link, &process) {
        Some(_) => Ok(grpc::reply(Message::default())),
        None => Ok(rpc.call(&*link).await?.into_response()),
    }))
}

/// The reply has the exec's code or signal once it has ended.
fn wait(rpc: ModalRequest) -> Result<Call, Refusal> {
    let process = input::process(&rpc.message.text(AnyTaskRequest::EXEC_ID)?);
    Ok(Call::new(Operation::Inspect, async move |link| {
        if let Some(Refused { code, .. }) = refusal(&*link, &process) {
            return Ok(grpc::reply(Message::of(TaskExecWaitResponse::CODE, code)));
        }
        rpc.rewrite(&*link, async |mut reply| {
            if input::was_refused(&*link, &process) && reply.number(TaskExecWaitResponse::CODE)?.is_some() {
                reply = reply.with(TaskExecWaitResponse::CODE, u64::from(refused::EXIT_CODE));
            }
            let signal = reply.number(TaskExecWaitResponse::SIGNAL)?.map(|signal| signal.wrapping_add(128));
            if let Some(code) = reply.number(TaskExecWaitResponse::CODE)?.or(signal) {
                exec::exited_elsewhere(&*link, &process, code as i64).await?;
                input::expect(&*link, &process, None).await?;
            }
            Ok(reply)
        })
        .await
    }))
}

fn read(rpc: ModalRequest) -> Result<Call, Refusal> {
    let (process, is_stderr) = (
        input::process(&rpc.message.text(AnyTaskRequest::EXEC_ID)?),
        rpc.message.small(TaskExecStdioReadRequest::FILE_DESCRIPTOR)? == FileDescriptor::STDERR,
    );
    Ok(Call::new(Operation::Inspect, async move |link| {
        if let Some(Refused { output, is_on_stderr, .. }) = refusal(&*link, &process) {
            return Ok(if is_stderr == is_on_stderr {
                grpc::reply(Message::of(TaskExecStdioReadResponse::DATA, &output))
            } else {
                grpc::no_messages()
            });
        }
        let reply = rpc.send(&*link, grpc::body(&rpc.message)).await?;
        grpc::stream(reply, Output { exec: Execution::pending(&*link, &process), link, process, is_stderr })
    }))
}

struct Output {
    link: Arc<dyn Link>,
    exec: Option<Execution>,
    process: String,
    is_stderr: bool,
}

impl Observer for Output {
    fn message(&mut self, frame: &Frame) {
        let data = || Message::parse(frame.message())?.bytes(TaskExecStdioReadResponse::DATA);
        if let Some(exec) = &self.exec {
            exec.output(|| data().unwrap_or_default());
        }
    }

    async fn last(&mut self) -> Result<Option<Message>, Refusal> {
        let text = if self.is_stderr { exec::take_notices(&*self.link, &self.process).await? } else { String::new() };
        Ok((!text.is_empty()).then(|| Message::of(TaskExecStdioReadResponse::DATA, &text)))
    }
}

async fn directory(rpc: ModalRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    let path = rpc.message.text(TaskMountDirectoryRequest::PATH)?;
    paths::stays_below(&path)?;
    let file = |access| Operation::File { access, path, user: None, base: None, bytes: None };
    if rpc.method == "TaskSnapshotDirectory" {
        return Ok(images::snapshot(rpc, vec![file(Access::Read)]));
    }
    if rpc.method == "TaskMountDirectory" {
        images::usable(&rpc.message.text(TaskMountDirectoryRequest::IMAGE_ID)?, caller).await?;
    }
    Ok(rpc.relayed(vec![file(Access::Write), manage("mount")]))
}
