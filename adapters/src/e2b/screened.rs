//! Where output is in envd's and the interpreter's replies.

use bytes::Bytes;
use serde_json::Value;

use super::connect::{self, END, frame};
use crate::Call;
use crate::drivers::screen::{self, Field, Piece};
use crate::wire::frames::Frame;

pub fn process(call: Call) -> Call {
    call.then(async |link, reply| {
        let is_stream = reply.headers().get("content-type").is_some_and(|kind| kind == connect::STREAM);
        let fail = |refusal: &_| http_body::Frame::data(connect::last_frame(refusal));
        Ok(if is_stream { screen::frames(&*link, reply, piece, fail) } else { reply })
    })
}

fn piece(message: &Frame) -> Piece<Bytes> {
    let event: Value = serde_json::from_slice(&message.message()).unwrap_or_default();
    if message.flags() & END != 0 || event.pointer("/event/end").is_some() {
        return Piece::End(String::new());
    }
    let stream = event.pointer("/event/data").and_then(Value::as_object).and_then(|data| data.keys().next().cloned());
    let field = stream.map(|stream| Field { pointer: format!("/event/data/{stream}"), stream, is_base64: true });
    field.and_then(|field| Piece::in_json(event, field, |event| frame(0, &event))).unwrap_or(Piece::Other)
}

pub fn interpreter(call: Call) -> Call {
    let locate = |_: &str, event: &Value| {
        let stream = event.get("type")?.as_str().filter(|kind| ["stdout", "stderr"].contains(kind))?;
        Some(Field::text(stream, "/text"))
    };
    call.then(async move |link, reply| Ok(screen::events(&*link, reply, locate)))
}
