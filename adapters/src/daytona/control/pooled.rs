//! A create that a warm pool answers. Daytona can change a sandbox's network, its labels and its lifetime.

use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::rules::{Policy, V0_FIELDS};
use crate::daytona::api::{DaytonaRequest, Generation, text_in};
use crate::wire::json::{Reply, is_truthy, succeeded};
use crate::{Link, Refusal, pool};

const CHANGEABLE: [&str; 3] = ["labels", "network_policy", "ttlMinutes"];
const ABOUT_THE_CALL: [&str; 4] = ["wait_seconds", "create_timeout_seconds", "queueTimeout", "idempotency_key"];

pub fn shape(request: &DaytonaRequest) -> String {
    let mut body = request.body.clone();
    body.retain(|name, _| !CHANGEABLE.iter().chain(&ABOUT_THE_CALL).chain(&V0_FIELDS).any(|free| free == name));
    if let Some(policy) = body.get_mut("lifecycle_policy").and_then(Value::as_object_mut) {
        policy.remove("timeout_seconds");
    }
    body.insert("/".into(), request.path.clone().into());
    pool::shape(body)
}

pub async fn prepare(link: &dyn Link, id: String, request: &DaytonaRequest, policy: &Policy) -> Result<Reply, Refusal> {
    let generation = request.generation();
    let change = |method, route: &[&str], body: Value| DaytonaRequest {
        body: body.as_object().cloned().unwrap_or_default(),
        ..generation.about(method, &id, route)
    };
    let given = |name| request.body.get(name).filter(|value| is_truthy(value));
    let lifetime = match generation {
        Generation::V0 => given("ttlMinutes").map(|ttl| change(Method::POST, &["ttl", &ttl.to_string()], Value::Null)),
        Generation::V2 => given("lifecycle_policy")
            .and_then(|policy| policy.get("timeout_seconds").filter(|seconds| !seconds.is_null()))
            .map(|seconds| change(Method::PATCH, &["lifecycle-policy"], json!({"timeout_seconds": seconds}))),
    };
    let labels = given("labels").map(|labels| change(Method::PUT, &["labels"], json!({"labels": labels})));
    let wake = change(Method::POST, &[generation.pick("last-activity", "reset-idle-timer")], Value::Null);
    // One at a time, as Daytona refuses a change while another is under way.
    if !policy.is_in_force(link) {
        policy.settle(link, &id).await?;
    }
    for change in [lifetime, labels, Some(wake)].into_iter().flatten() {
        succeeded(change.send(link).await?).await?;
    }
    let mut reply = Reply::open(generation.about(Method::GET, &id, &[]).send(link).await?, &[]).await?;
    if !reply.value.as_ref().is_some_and(|sandbox| is_running(generation, sandbox)) {
        return Err(Refusal::failed("the sandbox is no longer running"));
    }
    *reply.response.status_mut() = generation.pick(StatusCode::OK, StatusCode::CREATED);
    Ok(reply)
}

pub fn is_running(generation: Generation, sandbox: &Value) -> bool {
    matches!(text_in(sandbox, generation.pick("state", "status")), Some("started" | "running"))
}
