//! Where output and files are in Beam's replies, and where a file is in its upload.

use bytes::Bytes;
use sandgate_policies::Channel;

use super::proto::{DownloadFileResponse, ExecResponse, StderrResponse, StdoutResponse, UploadFileRequest};
use crate::drivers::screen::{self, Piece};
use crate::wire::frames::Frame;
use crate::wire::grpc;
use crate::wire::proto::Message;
use crate::{Call, Written};

/// `request` is the agent's message.
pub fn call(call: Call, method: &str, request: &Message) -> Call {
    let (channel, tags): (_, &[u32]) = match method {
        "SandboxExec" => (Channel::Output, &[ExecResponse::STDOUT, ExecResponse::STDERR]),
        "SandboxStdout" => (Channel::Output, &[StdoutResponse::STDOUT]),
        "SandboxStderr" => (Channel::Output, &[StderrResponse::STDERR]),
        "SandboxDownloadFile" => (Channel::File, &[DownloadFileResponse::DATA]),
        "SandboxFindInFiles" => (Channel::File, &[]),
        "SandboxUploadFile" => {
            let offset = request.number(UploadFileRequest::OFFSET).ok().flatten().unwrap_or(0);
            let data = request.bytes(UploadFileRequest::DATA).unwrap_or_default();
            return call.then(async move |link, reply| {
                link.wrote(Written::of(None, offset, &data));
                Ok(reply)
            });
        }
        _ => return call,
    };
    let piece = move |frame: &Frame| {
        // A search's matches are nested, and a mask keeps every length.
        if tags.is_empty() {
            return Some(Piece::Whole {
                channel,
                bytes: frame.message().into(),
                wrap: Box::new(|it| Frame::new(0, &it).into_bytes()),
            });
        }
        let message = Message::parse(frame.message()).ok()?;
        // A line break between two fields keeps the end of one from hiding the start of the next.
        let parts =
            tags.iter().flat_map(|tag| [message.bytes(*tag).unwrap_or_default().into(), b"\n".to_vec()]).collect();
        Some(Piece::joined(channel, parts, move |parts| {
            let fields = tags.iter().zip(parts.into_iter().step_by(2)).filter(|(_, bytes)| !bytes.is_empty());
            let message = fields.fold(message.clone(), |message, (tag, bytes)| message.with(*tag, Bytes::from(bytes)));
            Frame::new(0, &message.encode()).into_bytes()
        }))
    };
    call.then(async move |link, reply| {
        Ok(screen::frames(&*link, reply, move |frame| piece(frame).unwrap_or(Piece::Other), grpc::last_frame))
    })
}
