//! A paused sandbox's network rules. E2B changes only those of a running one, and wakes a sandbox with the rules that it
//! was paused with. So the gateway keeps newer rules, and sends them ahead of whatever wakes it.

use http::{Method, StatusCode};
use serde_json::Value;

use super::port::{ENVD, Port};
use super::{api, network};
use crate::drivers::firewall::Applied;
use crate::wire::json::{self, Object};
use crate::wire::{Response, relay};
use crate::{Link, Refusal};

/// Where the rules that E2B has yet to be sent are kept.
const DEFERRED: &str = "deferred-network";

pub fn is_not_running(reply: &Response) -> bool {
    [StatusCode::NOT_FOUND, StatusCode::CONFLICT].contains(&reply.status())
}

pub fn nothing_deferred() -> (String, String) {
    (DEFERRED.to_owned(), String::new())
}

/// The rules are kept before the state is asked for, so that a sandbox which wakes in between still gets them.
pub async fn defer(link: &dyn Link, sandbox: &str, rules: &Object) -> Result<Applied, Refusal> {
    link.sandboxes().store_secrets([(DEFERRED.to_owned(), Value::from(rules.clone()).to_string())].into()).await?;
    let described = api::internal(Method::GET, &["sandboxes", sandbox]).open(link).await?;
    if described.response.status() == StatusCode::NOT_FOUND {
        link.sandboxes().ended().await;
    } else if described.text("/state") != Some("paused") {
        return Err(Refusal::failed("E2B cannot change the network of a sandbox that is pausing or resuming"));
    }
    Ok(Applied::from_http(json::response(StatusCode::OK, &Object::new())))
}

/// With `autoResume`, any request to a sandbox wakes it. Gives E2B's answer if the sandbox stays paused.
pub async fn before_traffic(link: &dyn Link, sandbox: String) -> Result<Option<Response>, Refusal> {
    let Some(rules) = link.sandboxes().secret(DEFERRED) else { return Ok(None) };
    let envd = Port { sandbox, number: ENVD };
    let health = link.send(envd.own_request(link, None, "/health", None)?).await?;
    if !health.status().is_success() {
        return Ok(Some(relay(health, &[])));
    }
    woken(link, &envd.sandbox, &json::object(rules.as_bytes())?).await.map(|()| None)
}

/// Gives a sandbox that has just woken its rules. One that had newer rules waiting is paused again if that fails.
pub async fn woken(link: &dyn Link, sandbox: &str, rules: &Object) -> Result<(), Refusal> {
    let enforced = network::enforce(link, sandbox, rules).await;
    if enforced.is_err() && link.sandboxes().secret(DEFERRED).is_some() {
        api::internal(Method::POST, &["sandboxes", sandbox, "pause"]).send(link).await?;
    }
    enforced?;
    link.sandboxes().store_secrets([nothing_deferred()].into()).await
}
