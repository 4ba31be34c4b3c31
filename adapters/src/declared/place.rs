//! Where a value sits in a call: `path.id`, `query.name`, `body.a.b`, `reply.a.b` or `event.name`.

use serde::Deserialize;
use serde_json::Value;

use crate::wire::json::Object;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Place {
    pub side: Side,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Path,
    Query,
    Body,
    Reply,
    /// The base64 data of the server-sent events of that name.
    Event,
}

impl Place {
    pub fn contains(&self, other: &Self) -> bool {
        let rest = other.name.strip_prefix(&self.name);
        self.side == other.side && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    pub fn find<'a>(&self, object: &'a Object) -> Option<&'a Value> {
        let mut steps = self.name.split('.');
        let first = object.get(steps.next()?)?;
        steps.try_fold(first, |value, step| value.get(step)).filter(|value| !value.is_null())
    }

    pub fn put(&self, object: &mut Object, value: Value) {
        put(object, &self.name, value);
    }
}

fn put(object: &mut Object, name: &str, value: Value) {
    let Some((first, rest)) = name.split_once('.') else { return drop(object.insert(name.to_owned(), value)) };
    let mut inner = object.get(first).and_then(Value::as_object).cloned().unwrap_or_default();
    put(&mut inner, rest, value);
    object.insert(first.to_owned(), inner.into());
}

impl TryFrom<String> for Place {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (side, name) = match text.trim().split_once('.').filter(|(_, name)| !name.split('.').any(str::is_empty)) {
            Some(("path", name)) => (Side::Path, name),
            Some(("query", name)) => (Side::Query, name),
            Some(("body", name)) => (Side::Body, name),
            Some(("reply", name)) => (Side::Reply, name),
            Some(("event", name)) => (Side::Event, name),
            _ => return Err("a place is path.NAME, query.NAME, body.NAME or reply.NAME, or for output event.NAME"),
        };
        Ok(Self { side, name: name.to_owned() })
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}.{}", format!("{:?}", self.side).to_lowercase(), self.name)
    }
}
