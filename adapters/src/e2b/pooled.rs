//! A create that a warm pool answers. E2B can change a sandbox's network and its timeout, and nothing else.

use http::{Method, StatusCode};
use serde_json::json;

use super::api::{self, ControlRequest};
use super::network::{self, FILTERS};
use crate::wire::json::{Object, Reply};
use crate::{Link, Refusal, pool};

pub fn shape(mut body: Object) -> String {
    let defaults = [("autoPause", json!(false)), ("autoResume", json!({"enabled": false}))];
    body.retain(|name, value| {
        !["timeout", "secure"].contains(&name.as_str())
            && !defaults.iter().any(|(of, usual)| of == name && usual == value)
    });
    if let Some(network) = body.get_mut("network").and_then(|network| network.as_object_mut()) {
        network.retain(|name, _| !FILTERS.contains(&name.as_str()));
    }
    pool::shape(body)
}

/// `connect` answers as a create does, but it can only lengthen the timeout.
pub async fn prepare(link: &dyn Link, id: String, rules: &Object, ttl_seconds: Option<u64>) -> Result<Reply, Refusal> {
    let body = Object::from_iter([("timeout".into(), ttl_seconds.into())]);
    let post = |route| ControlRequest { body: body.clone(), ..api::internal(Method::POST, &["sandboxes", &id, route]) };
    let (timeout, connect) = (post("timeout"), post("connect"));
    let (_, _, mut reply) =
        futures_util::try_join!(network::enforce(link, &id, rules), timeout.fetch(link), connect.open(link))?;
    if reply.value.is_none() {
        return Err(Refusal::failed(format!("the provider answered {}", reply.response.status())));
    }
    *reply.response.status_mut() = StatusCode::CREATED;
    Ok(reply)
}
