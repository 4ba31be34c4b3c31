//! v2's network policy. Its server is not published, so this follows the generated models and `_codes.py` of SDK 2.17.

use axum::Json;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};
use serde_json::{Map, Value, json};

use crate::daytona::sandboxes::Instance;
use crate::daytona::{Api, Error, Reply};
use crate::runner::{self, Firewall};
use crate::switches::Switch;
use crate::web::{self, Failure, is_domain, texts};

const DESIRED: &str = "network_policy";
const APPLIED: &str = "applied_network_policy";
const REVISION: &str = "network_revision";
const APPLIED_REVISION: &str = "applied_network_revision";
const STATUS: &str = "network_status";

/// `set_sandbox_network_policy_request.py`, and `kvm` in `create_sandbox_request.py`.
pub fn check(settings: &Map<String, Value>) -> Result<(), Failure> {
    let Some(policy) = settings.get(DESIRED).filter(|policy| !policy.is_null()) else { return Ok(()) };
    let (cidrs, domains) = (policy.get("allow_cidrs"), policy.get("allow_domains"));
    let is_aligned = |cidr| Firewall::range(cidr).is_some_and(|range| range.addr().is_ipv4() && range == range.trunc());
    let complaint = if settings.get("kvm") == Some(&true.into()) {
        "a kvm sandbox cannot have a network policy"
    } else if !texts(cidrs).all(is_aligned) || !texts(domains).all(is_domain) {
        "a policy takes aligned IPv4 ranges, and names of two labels or more"
    } else if domains.is_some_and(Value::is_array) && policy.get("block_all") == Some(&false.into()) {
        "allow_domains needs block_all"
    } else if texts(cidrs).next().is_some() && !blocks(policy) {
        "allow_cidrs needs block_all or allow_domains"
    } else {
        return Ok(());
    };
    Err(Failure::invalid(complaint))
}

pub async fn show(State(daytona): Api, Path(id): Path<String>) -> Reply<Response> {
    let instance = daytona.find(&id)?;
    let reply = describe(&instance);
    if instance.setting(STATUS, Value::Null) == "pending" && instance.sandbox.state() == runner::State::Running {
        apply(&instance);
    }
    Ok(reply)
}

pub async fn set(State(daytona): Api, Path(id): Path<String>, headers: HeaderMap, body: Bytes) -> Reply<Response> {
    let (instance, switches) = (daytona.find(&id)?, &daytona.backend.switches);
    let revision = revision(&instance, REVISION);
    match web::header(&headers, "if-match") {
        None => return Err(Failure::new(StatusCode::PRECONDITION_REQUIRED, "If-Match is required").into()),
        Some(tag) if tag == format!("\"{revision}\"") => {}
        Some(_) => return Err(Failure::new(StatusCode::PRECONDITION_FAILED, "the policy has changed").into()),
    }
    let is_running = instance.sandbox.state() == runner::State::Running;
    if is_running && instance.setting(STATUS, Value::Null) == "pending" {
        return Err(Error::coded(
            StatusCode::CONFLICT,
            "NETWORK_POLICY_TRANSITION_IN_PROGRESS",
            "a change is under way",
        ));
    }
    let mut settings = instance.settings.lock().clone();
    settings.extend([(DESIRED.into(), web::parse::<Value>(&body)?), (REVISION.into(), (revision + 1).into())]);
    check(&settings)?;
    *instance.settings.lock() = settings;
    if switches.is_on(Switch::DaytonaFailingPolicy) {
        instance.set(STATUS, "failed");
    } else if switches.is_on(Switch::DaytonaSlowPolicy) || !is_running {
        instance.set(STATUS, "pending");
    } else {
        apply(&instance);
    }
    Ok(describe(&instance))
}

/// Puts the desired policy in force, as each start does.
pub fn apply(instance: &Instance) {
    let policy = instance.setting(DESIRED, Value::Null);
    instance.sandbox.set_firewall(if blocks(&policy) {
        Firewall::only(texts(policy.get("allow_cidrs")))
    } else {
        Firewall::Open
    });
    instance.set(APPLIED, policy);
    instance.set(APPLIED_REVISION, revision(instance, REVISION));
    instance.set(STATUS, "applied");
}

fn blocks(policy: &Value) -> bool {
    policy.get("block_all") == Some(&true.into()) || policy.get("allow_domains").is_some_and(Value::is_array)
}

fn revision(instance: &Instance, name: &str) -> u64 {
    instance.setting(name, Value::Null).as_u64().unwrap_or(1)
}

fn describe(instance: &Instance) -> Response {
    let rules = |name| {
        let given = instance.setting(name, Value::Null);
        let defaults = json!({"version": 2, "block_all": blocks(&given), "allow_cidrs": []});
        given.is_object().then(|| web::merged(defaults, given))
    };
    let (desired, status) = (revision(instance, REVISION), instance.setting(STATUS, "applied".into()));
    let policy = json!({
        "desired": rules(DESIRED), "applied": rules(APPLIED), "desired_revision": desired,
        "applied_revision": revision(instance, APPLIED_REVISION),
        "error": (status == "failed").then_some("the runner refused the rules"), "status": status,
    });
    ([(header::ETAG, format!("\"{desired}\""))], Json(policy)).into_response()
}
