//! Input to an exec or an entrypoint. Each piece says where in the whole it belongs, and Modal skips what it already
//! has. So a piece that starts too early is not passed on: a shell would get only a part of what was decided.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use sandgate_policies::Operation;

use super::api::ModalRequest;
use super::proto::{
    AnyTaskRequest, SandboxStdinWriteRequest, SandboxStdinWriteV2Request, TaskExecStdinWriteRequest,
    TaskExecStdinWriteStreamRequest, TaskExecStdinWriteStreamStart,
};
use crate::drivers::{exec, refused};
use crate::wire::frames::{Frame, Frames};
use crate::wire::grpc::{self, Answer};
use crate::wire::proto::Message;
use crate::wire::{Body, CONTROL_LIMIT, Response, json, streamed};
use crate::{Call, Caller, Input, Intent, Link, Refusal, Written};

pub const ENTRYPOINT: &str = "entrypoint";
pub const STREAM: &str = "TaskExecStdinWriteStream";

pub fn process(exec: &str) -> String {
    format!("exec:{exec}")
}

/// Sets a process's input back to its start. `write` is the file operation that the input is the contents of.
pub async fn expect(link: &dyn Link, process: &str, write: Option<Operation>) -> Result<(), Refusal> {
    let write = write.map(|operation| serde_json::json!(operation).to_string()).unwrap_or_default();
    link.sandboxes().store_secrets([(file_key(process), write), (position_key(process), String::new())].into()).await
}

/// `TaskExecStdinWrite`.
pub async fn write(rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let process = process(&rpc.message.text(AnyTaskRequest::EXEC_ID)?);
    let start = rpc.message.number(TaskExecStdinWriteRequest::OFFSET)?.unwrap_or(0);
    let data = rpc.message.bytes(TaskExecStdinWriteRequest::DATA)?;
    let eof = rpc.message.is_set(TaskExecStdinWriteRequest::EOF);
    let end = start.saturating_add(data.len() as u64);
    if refused::find_named(caller, &process).await?.is_some() {
        return Ok(discard(Frames::new(Body::default(), 0)));
    }
    let intent = match file(&process, caller).await? {
        Some(write) => {
            return Ok(piece(rpc, write.into(), process, start..end).then(async move |link, reply| {
                if !data.is_empty() || start == 0 {
                    link.wrote(Written::of(None, start, &data));
                }
                Ok(reply)
            }));
        }
        None if eof && start == 0 && !data.is_empty() && caller.wants_results() => {
            return Ok(whole(rpc, process, data));
        }
        None => Input { process: process.clone(), data, eof }.into(),
    };
    Ok(piece(rpc, intent, process, start..end))
}

/// All of an exec's input at once, as frameworks give a script to a shell. If it is refused, the exec gets an empty
/// input, and ends as a refused command does.
fn whole(mut rpc: ModalRequest, process: String, data: Bytes) -> Call {
    Call::new(Operation::SendInput { bytes: 0 }, async move |link| {
        let length = data.len() as u64;
        let refusal = match link.admit(Input { process: process.clone(), data, eof: true }.into()).await {
            Ok(part) => return send_piece(&*part, rpc, &process, 0..length).await,
            Err(refusal) => refusal,
        };
        let reason = refused::as_result(&*link, &refusal).ok_or(refusal)?;
        exec::hold_notices(&*link, &process, reason).await?;
        link.sandboxes().store_secrets([(refused_key(&process), "yes".into())].into()).await?;
        rpc.message = rpc.message.without(&[TaskExecStdinWriteRequest::DATA]);
        send_piece(&*link, rpc, &process, 0..0).await
    })
}

/// Whether the exec's [`whole`] input was refused.
pub fn was_refused(link: &dyn Link, process: &str) -> bool {
    link.sandboxes().secret(&refused_key(process)).is_some()
}

/// `SandboxStdinWriteV2`.
pub fn entrypoint_v2(rpc: ModalRequest) -> Result<Call, Refusal> {
    let start = rpc.message.number(SandboxStdinWriteV2Request::OFFSET)?.unwrap_or(0);
    let data = rpc.message.bytes(SandboxStdinWriteV2Request::DATA)?;
    let eof = rpc.message.is_set(SandboxStdinWriteV2Request::EOF);
    let end = start.saturating_add(data.len() as u64);
    Ok(piece(rpc, Input { process: ENTRYPOINT.into(), data, eof }.into(), ENTRYPOINT.into(), start..end))
}

/// `SandboxStdinWrite`, which counts pieces and not bytes.
pub fn entrypoint_v1(rpc: ModalRequest) -> Result<Call, Refusal> {
    let data = rpc.message.bytes(SandboxStdinWriteRequest::INPUT)?;
    let index = u64::from(rpc.message.small(SandboxStdinWriteRequest::INDEX)?);
    let eof = rpc.message.is_set(SandboxStdinWriteRequest::EOF);
    Ok(piece(rpc, Input { process: ENTRYPOINT.into(), data, eof }.into(), ENTRYPOINT.into(), index..index + 1))
}

fn piece(rpc: ModalRequest, intent: Intent, process: String, span: Range<u64>) -> Call {
    Call::new(intent, async move |link| send_piece(&*link, rpc, &process, span).await)
}

async fn send_piece(link: &dyn Link, rpc: ModalRequest, process: &str, span: Range<u64>) -> Result<Response, Refusal> {
    let reached = position(link, process);
    if span.start < reached {
        // Nothing was sent, which is what this kind of failure tells the gateway.
        link.failed(&Refusal::unavailable("the input repeats what the process was already sent"));
        return Ok(if span.end <= reached { grpc::reply(Message::default()) } else { super::refuse(&overlap()) });
    }
    let answer = rpc.call(link).await?;
    if answer.message.is_some() {
        advance(link, process, span.end).await?;
    } else {
        link.failed(&Refusal::failed("the provider did not take the input"));
    }
    Ok(answer.into_response())
}

/// A first message with `start`, then messages with `data` or `end`. Each is decided by itself unless they
/// are a file's contents, and a refused one ends the stream.
pub async fn stream(mut rpc: ModalRequest, body: Body, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let mut frames = Frames::new(body, CONTROL_LIMIT);
    let start = next(&mut frames).await?.unwrap_or_default().message(TaskExecStdinWriteStreamRequest::START)?;
    rpc.select_task(&start.text(TaskExecStdinWriteStreamStart::TASK_ID)?, caller).await?;
    let process = process(&start.text(TaskExecStdinWriteStreamStart::EXEC_ID)?);
    let offset = start.number(TaskExecStdinWriteStreamStart::OFFSET)?.unwrap_or(0);
    if refused::find_named(caller, &process).await?.is_some() {
        return Ok(discard(frames));
    }
    let write = file(&process, caller).await?;
    let is_file = write.is_some();
    Ok(Call::new(write.unwrap_or(Operation::SendInput { bytes: 0 }), async move |link| {
        if !is_file && offset < position(&*link, &process) {
            return Err(overlap());
        }
        let file = is_file.then(|| Written::of(None, offset, &[]));
        let first = stream::iter([Ok(framed(&Message::of(TaskExecStdinWriteStreamRequest::START, start)))]);
        let rest = stream::try_unfold(Pieces { link: link.clone(), frames, process, offset, file }, Pieces::next);
        let refused = Arc::new(Mutex::new(None));
        let slot = refused.clone();
        let rest = rest.inspect(move |next| *slot.lock() = next.as_ref().err().cloned());
        let answer = async { Answer::read(rpc.send(&*link, streamed(first.chain(rest))).await?).await }.await;
        let refused = refused.lock().take();
        refused.map_or(answer, Err).map(Answer::into_response)
    }))
}

/// The input of a command, or the contents of a file, that was refused. The SDK reads why only once it has sent them.
fn discard(mut frames: Frames) -> Call {
    Call::new(Operation::Inspect, async move |_| {
        while frames.next().await?.is_some() {}
        Ok(grpc::reply(Message::default()))
    })
}

struct Pieces {
    link: Arc<dyn Link>,
    frames: Frames,
    process: String,
    offset: u64,
    /// What has been sent so far, if the input is a file's contents.
    file: Option<Written>,
}

impl Pieces {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>, Refusal> {
        let Some(message) = next(&mut self.frames).await? else {
            self.file.into_iter().for_each(|file| self.link.wrote(file));
            return Ok(None);
        };
        let (data, eof) = match message.tags().collect::<Vec<_>>().as_slice() {
            [TaskExecStdinWriteStreamRequest::DATA] => (message.bytes(TaskExecStdinWriteStreamRequest::DATA)?, false),
            [TaskExecStdinWriteStreamRequest::END] => (Bytes::new(), true),
            _ => return Err(Refusal::invalid("after its start, each message of the stream must be data or its end")),
        };
        if let Some(file) = &mut self.file {
            file.add(&data);
            // Modal may answer, and the stream be dropped, before the agent has closed its side.
            if eof {
                self.link.wrote(std::mem::replace(file, Written::new(None)));
                return Ok(Some((framed(&message), Self { file: None, ..self })));
            }
        } else {
            let end = self.offset.saturating_add(data.len() as u64);
            let part = self.link.admit(Input { process: self.process.clone(), data, eof }.into()).await?;
            if self.offset < position(&*part, &self.process) {
                part.failed(&Refusal::unavailable("other input came between"));
                return Err(overlap());
            }
            advance(&*part, &self.process, end).await?;
            self.offset = end;
        }
        Ok(Some((framed(&message), self)))
    }
}

async fn next(frames: &mut Frames) -> Result<Option<Message>, Refusal> {
    frames.next().await?.map(|frame| Message::parse(Frame::only(frame.into_bytes())?.message())).transpose()
}

fn framed(message: &Message) -> Bytes {
    Frame::new(0, &message.encode()).into_bytes()
}

async fn file(process: &str, caller: &mut dyn Caller) -> Result<Option<Operation>, Refusal> {
    caller.secret(&file_key(process)).await?.map(|operation| json::parse(operation.as_bytes())).transpose()
}

fn position(link: &dyn Link, process: &str) -> u64 {
    link.sandboxes().secret(&position_key(process)).and_then(|text| text.parse().ok()).unwrap_or(0)
}

async fn advance(link: &dyn Link, process: &str, to: u64) -> Result<(), Refusal> {
    link.sandboxes().store_secrets([(position_key(process), to.to_string())].into()).await
}

fn overlap() -> Refusal {
    Refusal::invalid("the input starts inside what the process was already sent")
}

fn file_key(process: &str) -> String {
    format!("file:{process}")
}

fn refused_key(process: &str) -> String {
    format!("input-refused:{process}")
}

fn position_key(process: &str) -> String {
    format!("position:{process}")
}
