//! Where output and files are in Modal's replies.

use bytes::Bytes;
use sandgate_policies::{Access, Channel, Operation};

use super::proto::{TaskExecStdioReadResponse, TaskLogs, TaskLogsBatch};
use crate::drivers::screen::{self, Piece};
use crate::wire::frames::Frame;
use crate::wire::proto::Message;
use crate::wire::{Response, grpc, scoped};
use crate::{Call, Link, Refusal};

/// An exec's output, or with an empty name the entrypoint's. That of the file tool is a file.
pub fn output(call: Call, process: String) -> Call {
    call.then(async move |link, reply| {
        let is_file = link.sandboxes().secret(&slot(&process)) == Some(scoped("", &process));
        Ok(data(&*link, reply, if is_file { Channel::File } else { Channel::Output }, TaskExecStdioReadResponse::DATA))
    })
}

/// A stream whose messages each have some of the bytes in this field.
pub fn data(link: &dyn Link, reply: Response, channel: Channel, tag: u32) -> Response {
    let piece = move |frame: &Frame| {
        let message = Message::parse(frame.message()).ok()?;
        let bytes = message.bytes(tag).ok().filter(|bytes| !bytes.is_empty())?.into();
        let wrap = Box::new(move |bytes: Vec<u8>| framed(&message.clone().with(tag, Bytes::from(bytes))));
        Some(Piece::Part { channel, stream: String::new(), bytes, wrap })
    };
    screen::frames(link, reply, move |frame| piece(frame).unwrap_or(Piece::End(String::new())), grpc::last_frame)
}

/// `SandboxGetLogs`, whose every message has a batch of lines.
pub fn logs(call: Call) -> Call {
    let piece = |frame: &Frame| {
        let batch = Message::parse(frame.message()).ok()?;
        let items = batch.messages(TaskLogsBatch::ITEMS).ok()?;
        let parts = items.iter().map(|item| item.bytes(TaskLogs::DATA).unwrap_or_default().into()).collect();
        Some(Piece::joined(Channel::Output, parts, move |parts| {
            let items =
                items.iter().zip(parts).map(|(item, data)| item.clone().with(TaskLogs::DATA, Bytes::from(data)));
            framed(&batch.clone().with_all(TaskLogsBatch::ITEMS, items))
        }))
    };
    call.then(async move |link, reply| {
        Ok(screen::frames(&*link, reply, move |frame| piece(frame).unwrap_or(Piece::Other), grpc::last_frame))
    })
}

/// Notes whether this process is the file tool reading a file, since another call fetches what it prints.
pub async fn note_read(link: &dyn Link, process: &str, file: Option<&Operation>) -> Result<(), Refusal> {
    let reads =
        matches!(file, Some(Operation::File { access: Access::Read, .. })) && link.screen(Channel::File).is_some();
    let (slot, name) = (slot(process), scoped("", process));
    let is_stale = link.sandboxes().secret(&slot).as_ref() == Some(&name);
    let noted = (reads || is_stale).then(|| (slot, if reads { name } else { String::new() }));
    link.sandboxes().store_secrets(noted.into_iter().collect()).await
}

/// Nothing says when a file has been fetched, so each sandbox has 4,096 places for these, and new ones replace old.
fn slot(process: &str) -> String {
    format!("reads:{:.3}", scoped("", process))
}

fn framed(message: &Message) -> Bytes {
    Frame::new(0, &message.encode()).into_bytes()
}
