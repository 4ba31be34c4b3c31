//! `Sandbox.open`, `ls`, `mkdir`, `rm` and `watch`, which SDKs up to 1.5 send to the control plane.
//!
//! A later call names only a descriptor, or the id of a step. The agent gets each sealed together with its sandbox and
//! path, so any replica can decide that call.

use sandgate_policies::{Access, Operation};

use super::api::ModalRequest;
use super::proto::{
    AnyFileRequest, ContainerFileOpenRequest, ContainerFilesystemExecRequest as Step,
    ContainerFilesystemExecResponse as Started, FilesystemRuntimeOutputBatch as Batch, SystemErrorMessage,
};
use super::{create, network};
use crate::drivers::paths;
use crate::wire::frames::{Frame, Frames};
use crate::wire::proto::Message;
use crate::wire::{Body, grpc};
use crate::{Call, Caller, Link, Refusal};

pub const STEP: &str = "ContainerFilesystemExec";
/// The SDK writes 16 MiB at a time.
const STEP_LIMIT: usize = 17 << 20;
const HANDLE: &str = "file handle";
/// Goes before the reason, in the id of a step that was refused.
const REFUSED: &str = "refused ";
const EACCES: u64 = 13;

/// What the agent's descriptor, or its id of a step, stands for.
#[derive(serde::Serialize, serde::Deserialize)]
struct Handle {
    sandbox: String,
    real: String,
    path: String,
}

pub async fn step(mut rpc: ModalRequest, body: Body, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let mut frames = Frames::new(body, STEP_LIMIT);
    let frame = frames.next().await?.ok_or_else(|| Refusal::invalid("the call has no message"))?;
    if frames.next().await?.is_some() {
        return Err(Refusal::invalid("the call has more than one message"));
    }
    rpc.message = Message::parse(Frame::only(frame.into_bytes())?.message())?;
    rpc.select_task(&rpc.message.text(Step::TASK_ID)?, caller).await?;
    network::only_known(&rpc.message, STEP, |tag| tag <= Step::WATCH, &*caller.account()?)?;
    let [kind] = rpc.message.tags().filter(|tag| *tag != Step::TASK_ID).collect::<Vec<_>>()[..] else {
        return Err(Refusal::invalid("the call must be one step with one file"));
    };
    let mut request = rpc.message.message(kind)?;
    let path = match kind {
        Step::OPEN | Step::LS | Step::MKDIR | Step::RM | Step::WATCH => {
            let field = if kind == Step::OPEN { ContainerFileOpenRequest::PATH } else { AnyFileRequest::PATH };
            let path = absolute(&request.text(field)?, caller).await?;
            request = request.with(field, &path);
            path
        }
        _ => {
            let handle = open_handle(&request.text(AnyFileRequest::FILE_DESCRIPTOR)?, caller).await?;
            request = request.with(AnyFileRequest::FILE_DESCRIPTOR, &handle.real);
            handle.path
        }
    };
    let operations = operations(kind, &request, &path)?;
    rpc.message = rpc.message.with(kind, request);
    let call = Call::new(operations, async move |link| {
        rpc.rewrite(&*link, async |reply| {
            let sealed = |field| match reply.optional_text(field)? {
                Some(real) => {
                    seal(&*link, Handle { sandbox: rpc.api.sandbox.clone(), real, path: path.clone() }).map(Some)
                }
                None => Ok(None),
            };
            let (step, descriptor) = (sealed(Started::EXEC_ID)?, sealed(Started::FILE_DESCRIPTOR)?);
            Ok(Message::default().with_all(Started::EXEC_ID, &step).with_all(Started::FILE_DESCRIPTOR, &descriptor))
        })
        .await
    });
    // As the step's own error, it is Python's `PermissionError`, which callers of `open` expect.
    let refused = |reason: &str| {
        grpc::reply(Message::of(Started::EXEC_ID, &format!("{REFUSED}{reason}")).with(Started::FILE_DESCRIPTOR, "none"))
    };
    Ok(call.or_result(refused).in_any_style())
}

fn operations(kind: u32, request: &Message, path: &str) -> Result<Vec<Operation>, Refusal> {
    let file = |access, bytes| Operation::File { access, path: path.to_owned(), user: None, base: None, bytes };
    Ok(match kind {
        Step::OPEN => {
            let mode = request.text(ContainerFileOpenRequest::MODE)?;
            let (reads, writes) = (!mode.contains(['w', 'a', 'x']), !mode.chars().all(|letter| "rb".contains(letter)));
            let reads = reads || mode.contains(['r', '+']);
            let uses = [(writes, Access::Write), (reads, Access::Read)];
            uses.into_iter().filter(|(is_used, _)| *is_used).map(|(_, access)| file(access, None)).collect()
        }
        Step::WRITE | Step::REPLACE_BYTES => {
            vec![file(Access::Write, Some(request.bytes(AnyFileRequest::DATA)?.len() as u64))]
        }
        Step::DELETE_BYTES | Step::MKDIR => vec![file(Access::Write, None)],
        Step::READ | Step::READ_LINE => vec![file(Access::Read, None)],
        Step::LS | Step::WATCH => vec![file(Access::List, None)],
        Step::RM => vec![file(Access::Delete, None)],
        Step::FLUSH | Step::SEEK | Step::CLOSE => vec![Operation::Inspect],
        _ => return Err(Refusal::invalid("that step with a file is unknown to this gateway")),
    })
}

/// `ContainerFilesystemExecGetOutput`.
pub async fn output(mut rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let id = rpc.message.text(Started::EXEC_ID)?;
    if let Some(reason) = id.strip_prefix(REFUSED) {
        let error = Message::of(SystemErrorMessage::CODE, EACCES).with(SystemErrorMessage::MESSAGE, reason.trim_end());
        return Ok(Call::answered(grpc::reply(Message::of(Batch::ERROR, error))));
    }
    let handle = open_handle(&id, caller).await?;
    rpc.message = rpc.message.with(Started::EXEC_ID, &handle.real);
    Ok(rpc.relayed(Operation::Inspect))
}

/// Modal does not say where a relative path starts, so it is sent the path that was decided on.
async fn absolute(path: &str, caller: &mut dyn Caller) -> Result<String, Refusal> {
    paths::stays_below(path)?;
    if path.starts_with('/') {
        return Ok(path.to_owned());
    }
    let directory = caller.secret(create::WORKDIR).await?.unwrap_or(create::HOME.into());
    Ok(format!("{}/{path}", directory.trim_end_matches('/')))
}

fn seal(link: &dyn Link, handle: Handle) -> Result<String, Refusal> {
    link.seal(HANDLE, &serde_json::json!(handle).to_string())
}

/// Selects its sandbox.
async fn open_handle(sealed: &str, caller: &mut dyn Caller) -> Result<Handle, Refusal> {
    let handle: Handle = crate::wire::json::parse(caller.unseal(HANDLE, sealed)?.as_bytes())?;
    caller.select(&handle.sandbox).await.map(|_| handle)
}
