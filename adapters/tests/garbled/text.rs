//! Requests and replies as lines of a transcript, which are the same in every run.

use bytes::{Buf, Bytes};
use http::HeaderMap;
use prost::encoding::{WireType, decode_key, decode_varint};
use serde_json::Value;

/// The length of the random suffix of a sandbox's name.
const SUFFIX: usize = 12;

pub fn request(head: &http::request::Parts, content: &Bytes) -> String {
    let headers = head.headers.iter().filter(|(name, _)| *name != "sec-websocket-key");
    let mut headers: Vec<_> =
        headers.map(|(name, value)| format!("{name}: {}", String::from_utf8_lossy(value.as_bytes()))).collect();
    headers.sort();
    let line = format!("{} {} [{}] {}", head.method, head.uri, headers.join(", "), body(&head.headers, content));
    match content_type(&head.headers).split_once("boundary=") {
        Some((_, boundary)) => line.replace(boundary, "BOUNDARY"),
        None => line,
    }
}

pub fn body(headers: &HeaderMap, content: &Bytes) -> String {
    match content_type(headers) {
        "application/grpc" => frames(content, |message| protobuf(message.clone()).unwrap_or_else(|| plain(&message))),
        "application/connect+json" => frames(content, |message| plain(&message)),
        _ => plain(content),
    }
}

/// With sorted keys, and without nulls or the time.
pub fn json(value: &Value) -> String {
    fn prune(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.retain(|name, value| !value.is_null() && name != "timestamp");
                fields.values_mut().for_each(prune);
            }
            Value::Array(items) => items.iter_mut().for_each(prune),
            _ => {}
        }
    }
    let mut value = value.clone();
    prune(&mut value);
    value.sort_all_objects();
    value.to_string()
}

pub fn without_random_names(line: &str) -> String {
    let mask = |part: &str| match part.split_at_checked(SUFFIX) {
        Some((suffix, rest)) if suffix.bytes().all(|byte| byte.is_ascii_hexdigit()) => format!("SUFFIX{rest}"),
        _ => part.to_owned(),
    };
    line.split("-sg").map(mask).collect::<Vec<_>>().join("-sg")
}

fn content_type(headers: &HeaderMap) -> &str {
    headers.get("content-type").and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn plain(content: &[u8]) -> String {
    match serde_json::from_slice(content) {
        Ok(value) => json(&value),
        Err(_) => String::from_utf8_lossy(content).replace('\r', "\\r").replace('\n', "\\n"),
    }
}

fn frames(content: &Bytes, show: impl Fn(Bytes) -> String) -> String {
    let mut rest = content.clone();
    let mut messages = Vec::new();
    while let (Ok(_flags), Ok(length)) = (rest.try_get_u8(), rest.try_get_u32()) {
        messages.push(show(rest.split_to(rest.len().min(length as usize))));
    }
    messages.join(" ")
}

/// Fields in the order of their numbers. One that holds printable text is taken for text, and not for a message.
fn protobuf(mut rest: Bytes) -> Option<String> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let (number, kind) = decode_key(&mut rest).ok()?;
        let value = match kind {
            WireType::Varint => decode_varint(&mut rest).ok()?.to_string(),
            WireType::ThirtyTwoBit => rest.try_get_f32_le().ok()?.to_string(),
            WireType::LengthDelimited => {
                let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
                let inner = (length <= rest.len()).then(|| rest.split_to(length))?;
                let is_text = inner.iter().all(|byte| !byte.is_ascii_control());
                if is_text { None } else { protobuf(inner.clone()) }.unwrap_or_else(|| format!("\"{}\"", plain(&inner)))
            }
            _ => return None,
        };
        fields.push((number, value));
    }
    fields.sort_by_key(|(number, _)| *number);
    let fields: Vec<_> = fields.iter().map(|(number, value)| format!("{number}:{value}")).collect();
    Some(format!("{{{}}}", fields.join(",")))
}
