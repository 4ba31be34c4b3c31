//! JSON that can be read in only one way.

use std::cell::Cell;
use std::time::Duration;

use http::{HeaderValue, StatusCode};
use serde::de::{DeserializeOwned, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::{Body, Response, full, header, read_reply, relay};
use crate::{Account, Kind, Refusal};

pub type Object = Map<String, Value>;

pub const CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/json");
/// A value of two bytes takes a hundred in memory.
const MOST_VALUES: usize = 100_000;

/// Refuses a repeated key, which one parser takes the first of and another the last. No bytes are an empty object.
pub fn object(bytes: &[u8]) -> Result<Object, Refusal> {
    let (mut reader, left) = (serde_json::Deserializer::from_slice(bytes), Cell::new(MOST_VALUES));
    match Strict(&left).deserialize(&mut reader).and_then(|value| reader.end().map(|()| value)) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(Value::Null) => Ok(Object::new()),
        Ok(_) => Err(Refusal::invalid("the body is not a JSON object")),
        Err(_) if bytes.is_empty() => Ok(Object::new()),
        Err(error) => Err(unreadable(&error)),
    }
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Refusal> {
    convert(object(bytes)?)
}

pub fn convert<T: DeserializeOwned>(object: Object) -> Result<T, Refusal> {
    serde_json::from_value(object.into()).map_err(|error| unreadable(&error))
}

/// A field of an object. Absent and null are the same.
pub fn field<T: DeserializeOwned>(object: &Object, name: &str) -> Result<Option<T>, Refusal> {
    let value = object.get(name).filter(|value| !value.is_null());
    value.map(T::deserialize).transpose().map_err(|_| Refusal::invalid(format!("the field {name} has the wrong type")))
}

/// Whether a field is anything but null, `[]` or `{}`. An explicit `false` or `""` is present.
pub fn is_present(value: &Value) -> bool {
    !(value.is_null() || value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(Object::is_empty))
}

/// Whether a field is present, and is neither `false` nor `""`. Any number counts.
pub fn is_truthy(value: &Value) -> bool {
    is_present(value) && *value != false && *value != ""
}

/// Refuses any other field, even an empty one: a server may let `cmd` overwrite `Cmd`.
pub(crate) fn only(object: &Object, known: &[&str]) -> Result<(), Refusal> {
    match object.keys().find(|name| !known.contains(&name.as_str())) {
        Some(name) => Err(Refusal::invalid(format!("the field {name:.50} is unknown to this gateway"))),
        None => Ok(()),
    }
}

/// Refuses any other field that is present, unless the operator has accepted it as `parent` followed by its name.
pub(crate) fn only_fields(object: &Object, parent: &str, known: &[&str], account: &Account) -> Result<(), Refusal> {
    let mut unknown = object.iter().filter(|(name, value)| !known.contains(&name.as_str()) && is_present(value));
    unknown.try_for_each(|(name, _)| account.unknown_field(&format!("{parent}{name}")))
}

/// The text at a JSON pointer.
pub(crate) fn text<'a>(value: &'a Value, pointer: &str) -> Option<&'a str> {
    value.pointer(pointer)?.as_str()
}

/// The same, or no text.
pub(crate) fn text_at<'a>(value: &'a Value, pointer: &str) -> &'a str {
    text(value, pointer).unwrap_or_default()
}

pub fn body(value: &impl serde::Serialize) -> Body {
    full(serde_json::to_vec(value).unwrap_or_default())
}

pub fn response(status: StatusCode, value: &impl serde::Serialize) -> Response {
    let mut response = Response::new(body(value));
    *response.status_mut() = status;
    response.headers_mut().insert("content-type", CONTENT_TYPE);
    response
}

/// A provider's reply, opened so that what it must not show can be taken out.
pub struct Reply {
    pub response: Response,
    /// `None` when there is nothing to take out: an error, or no content.
    pub value: Option<Value>,
}

impl Reply {
    /// Keeps the headers that [`relay`] does.
    pub async fn open(reply: Response, also: &[&str]) -> Result<Self, Refusal> {
        let (mut response, mut value) = (relay(reply, also), None);
        if response.status().is_success() {
            let bytes = read_reply(std::mem::take(response.body_mut())).await?;
            let parsed = (!bytes.is_empty()).then(|| serde_json::from_slice(&bytes)).transpose();
            value = parsed.map_err(|_| Refusal::failed("the provider's reply is not JSON"))?;
        }
        Ok(Self { response, value })
    }

    pub fn close(mut self) -> Response {
        if let Some(value) = &self.value {
            self.response.headers_mut().remove("content-length");
            *self.response.body_mut() = body(value);
        }
        self.response
    }

    /// The text at a JSON pointer.
    pub fn text(&self, pointer: &str) -> Option<&str> {
        text(self.value.as_ref()?, pointer)
    }

    /// Closes it after `edit` has changed what it holds.
    pub fn edited(mut self, edit: impl FnOnce(&mut Value)) -> Response {
        if let Some(value) = &mut self.value {
            edit(value);
        }
        self.close()
    }

    /// The one object that it holds, or each of its list.
    pub fn objects(&mut self) -> Vec<&mut Object> {
        match &mut self.value {
            Some(Value::Array(list)) => list.iter_mut().filter_map(Value::as_object_mut).collect(),
            one => one.iter_mut().filter_map(Value::as_object_mut).collect(),
        }
    }
}

/// The reply to a call of the gateway's own, with the provider's error as a refusal.
pub async fn succeeded(reply: Response) -> Result<bytes::Bytes, Refusal> {
    let wait = header(reply.headers(), "retry-after").ok().flatten().and_then(|seconds| seconds.parse().ok());
    let (status, bytes) = (reply.status(), read_reply(reply.into_body()).await?);
    if status.is_success() {
        return Ok(bytes);
    }
    let message = format!("the provider answered {status}: {:.500}", String::from_utf8_lossy(&bytes));
    Err(match status {
        StatusCode::TOO_MANY_REQUESTS => {
            Refusal { kind: Kind::Limited, message, retry_after: Some(Duration::from_secs(wait.unwrap_or(1))) }
        }
        _ => Refusal::failed(message),
    })
}

/// The JSON of a reply that has to be a success.
pub(crate) async fn answer(reply: Response) -> Result<Value, Refusal> {
    serde_json::from_slice(&succeeded(reply).await?).map_err(|_| Refusal::failed("the provider's reply is not JSON"))
}

/// Takes out the fields with these names, at any depth.
pub fn hide(value: &mut Value, names: &[impl AsRef<str>]) {
    match value {
        Value::Object(object) => {
            object.retain(|name, _| names.iter().all(|hidden| hidden.as_ref() != name));
            object.values_mut().for_each(|inner| hide(inner, names));
        }
        Value::Array(list) => list.iter_mut().for_each(|inner| hide(inner, names)),
        _ => {}
    }
}

/// The parser quotes a value of the wrong type, and that value may be a secret.
fn unreadable(error: &serde_json::Error) -> Refusal {
    let text = error.to_string();
    let text = match (text.split_once('"'), text.rsplit_once('"')) {
        (Some((before, _)), Some((_, after))) => format!("{}{after}", before.trim_end()),
        _ => text,
    };
    Refusal::invalid(format!("the body cannot be read: {text:.300}"))
}

/// Holds how many more values may be read.
#[derive(Clone, Copy)]
struct Strict<'a>(&'a Cell<usize>);

impl<'de> DeserializeSeed<'de> for Strict<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        let too_many = || D::Error::custom(format!("it holds over {MOST_VALUES} values"));
        self.0.set(self.0.get().checked_sub(1).ok_or_else(too_many)?);
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident: $kind:ty),*) => {
        $(fn $method<E>(self, value: $kind) -> Result<Value, E> { Ok(value.into()) })*
    };
}

impl<'de> Visitor<'de> for Strict<'_> {
    type Value = Value;

    fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Object::new();
        while let Some(key) = entries.next_key::<String>()? {
            if object.contains_key(&key) {
                return Err(A::Error::custom(format!("the key `{key:.50}` is repeated")));
            }
            object.insert(key, entries.next_value_seed(self)?);
        }
        Ok(object.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_a_repeated_key_at_any_depth_and_in_any_spelling() {
        for text in [r#"{"a":1,"a":2}"#, r#"{"x":[{"a":1,"\u0061":2}]}"#] {
            assert!(object(text.as_bytes()).unwrap_err().message.contains("the key `a` is repeated"));
        }
    }

    #[test]
    fn an_error_never_quotes_a_value() {
        let error = parse::<std::collections::BTreeMap<String, u8>>(br#"{"a":"hunter2"}"#).unwrap_err();
        assert_eq!(error.message, "the body cannot be read: invalid type: string, expected u8");
    }

    #[test]
    fn refuses_too_many_values() {
        let list = |count| object(format!(r#"{{"a":[{}0]}}"#, "0,".repeat(count)).as_bytes());
        assert!(list(MOST_VALUES - 3).is_ok());
        assert!(list(MOST_VALUES).unwrap_err().message.contains("over 100000 values"));
    }

    #[test]
    fn refuses_deep_nesting() {
        assert!(object("[".repeat(100_000).as_bytes()).unwrap_err().message.contains("recursion limit"));
    }
}
