//! The guest agent's frames, which a WebSocket carries as a stream of bytes: a length, a request's number, flags, and CBOR
//! that holds the protocol's generation, the message's type, and its payload as CBOR again.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use cbor4ii::core::Value as Cbor;
use cbor4ii::core::dec::Decode;
use cbor4ii::core::enc::Encode;
use cbor4ii::core::utils::{BufWriter, SliceReader};
use serde_json::Value;

use crate::Refusal;
use crate::wire::json::Object;
use crate::wire::socket::Message;

/// The newest that the gateway reads. The two ends speak the older of theirs.
const GENERATION: u64 = 7;
const LIMIT: usize = 4 << 20;
pub const LAST: u8 = 1;
pub const FIRST: u8 = 2;

pub struct Frame {
    pub number: u32,
    /// Without `core.`.
    pub kind: String,
    generation: u64,
    payload: Cbor,
}

/// Takes every whole frame off the front of `held`.
pub fn split(held: &mut BytesMut) -> Result<Vec<Message>, Refusal> {
    let mut frames = Vec::new();
    while let Some(length) = held.first_chunk().map(|length| u32::from_be_bytes(*length) as usize) {
        if length > LIMIT {
            return Err(Refusal::invalid(format!("a frame is over the limit of {} MiB", LIMIT >> 20)));
        }
        if held.len() < 4 + length {
            break;
        }
        frames.push(Message::Binary(held.split_to(4 + length).freeze()));
    }
    Ok(frames)
}

impl Frame {
    pub fn new(number: u32, kind: &str, fields: impl IntoIterator<Item = (&'static str, Cbor)>) -> Self {
        let payload = Cbor::Map(fields.into_iter().map(|(name, value)| (Cbor::Text(name.into()), value)).collect());
        Self { number, kind: kind.into(), generation: GENERATION, payload }
    }

    /// A frame in this one's generation of the protocol.
    pub fn followed_by(&self, number: u32, kind: &str, payload: &Value) -> Self {
        Self { number, kind: kind.into(), generation: self.generation, payload: from_json(payload) }
    }

    pub fn read(message: &Message) -> Result<Self, Refusal> {
        let bytes = message.clone().into_data();
        let (mut header, body) = bytes.split_at_checked(9).ok_or_else(unreadable)?;
        let (number, envelope) = (header.get_u64() as u32, decode(body)?);
        let (Some(Cbor::Integer(generation)), Some(Cbor::Text(kind)), Some(Cbor::Bytes(payload))) =
            (field(&envelope, "v"), field(&envelope, "t"), field(&envelope, "p"))
        else {
            return Err(unreadable());
        };
        let generation = u64::try_from(*generation).map_err(|_| unreadable())?.min(GENERATION);
        let kind = kind.strip_prefix("core.").ok_or_else(unreadable)?.to_owned();
        Ok(Self { number, kind, generation, payload: decode(payload)? })
    }

    pub fn write(&self, flags: u8) -> Message {
        let envelope = [
            ("v", Cbor::Integer(self.generation.into())),
            ("t", Cbor::Text(format!("core.{}", self.kind))),
            ("p", Cbor::Bytes(encode(&self.payload))),
        ];
        let body = encode(&Self::new(0, "", envelope).payload);
        let mut bytes = BytesMut::with_capacity(9 + body.len());
        bytes.put_u32(5 + body.len() as u32);
        bytes.put_u32(self.number);
        bytes.put_u8(flags);
        bytes.put_slice(&body);
        Message::Binary(bytes.freeze())
    }

    /// The payload, with null for any bytes.
    pub fn json(&self) -> Result<Value, Refusal> {
        to_json(&self.payload)
    }

    pub fn data(&self) -> Result<Bytes, Refusal> {
        match field(&self.payload, "data") {
            Some(Cbor::Bytes(data)) => Ok(data.clone().into()),
            _ => Err(unreadable()),
        }
    }

    pub fn keep_only(&mut self, names: &[&str]) {
        if let Cbor::Map(fields) = &mut self.payload {
            fields.retain(|(name, _)| matches!(name, Cbor::Text(name) if names.contains(&name.as_str())));
        }
    }

    pub fn set(&mut self, name: &str, value: Cbor) {
        if let Cbor::Map(fields) = &mut self.payload {
            let name = Cbor::Text(name.into());
            fields.retain(|(other, _)| *other != name);
            fields.push((name, value));
        }
    }
}

fn field<'a>(map: &'a Cbor, name: &str) -> Option<&'a Cbor> {
    let Cbor::Map(fields) = map else { return None };
    fields.iter().find(|(key, _)| matches!(key, Cbor::Text(key) if key == name)).map(|(_, value)| value)
}

/// Refuses what another reader could take differently: tags, and keys that are repeated or not text.
fn to_json(value: &Cbor) -> Result<Value, Refusal> {
    Ok(match value {
        Cbor::Null | Cbor::Bytes(_) => Value::Null,
        Cbor::Bool(value) => (*value).into(),
        Cbor::Integer(value) => serde_json::Number::from_i128(*value).ok_or_else(unreadable)?.into(),
        Cbor::Text(text) => text.as_str().into(),
        Cbor::Array(list) => list.iter().map(to_json).collect::<Result<_, _>>()?,
        Cbor::Map(fields) => {
            let mut object = Object::new();
            for (key, value) in fields {
                match (key, value) {
                    // The guest would take these for text.
                    (Cbor::Text(key), Cbor::Bytes(_)) if key != "data" => return Err(unreadable()),
                    (Cbor::Text(key), _) if !object.contains_key(key) => {
                        drop(object.insert(key.clone(), to_json(value)?))
                    }
                    _ => return Err(unreadable()),
                }
            }
            object.into()
        }
        _ => return Err(unreadable()),
    })
}

fn from_json(value: &Value) -> Cbor {
    match value {
        Value::Null => Cbor::Null,
        Value::Bool(value) => Cbor::Bool(*value),
        Value::Number(number) => number.as_i128().map_or(Cbor::Null, Cbor::Integer),
        Value::String(text) => Cbor::Text(text.clone()),
        Value::Array(list) => Cbor::Array(list.iter().map(from_json).collect()),
        Value::Object(fields) => {
            Cbor::Map(fields.iter().map(|(name, value)| (Cbor::Text(name.clone()), from_json(value))).collect())
        }
    }
}

fn decode(bytes: &[u8]) -> Result<Cbor, Refusal> {
    Cbor::decode(&mut SliceReader::new(bytes)).map_err(|_| unreadable())
}

fn encode(value: &Cbor) -> Vec<u8> {
    let mut bytes = BufWriter::new(Vec::new());
    value.encode(&mut bytes).map(|()| bytes.into_inner()).unwrap_or_default()
}

fn unreadable() -> Refusal {
    Refusal::invalid("a frame cannot be read")
}
