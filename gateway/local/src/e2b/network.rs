//! What E2B accepts as network rules, after `packages/api/internal/handlers` of e2b-dev/infra at 54693ff.

use http::StatusCode;
use serde_json::Value;

use crate::runner::Firewall;
use crate::switches::{Switch, Switches};
use crate::web::{Failure, texts};

const EVERYWHERE: &str = "0.0.0.0/0";

/// `validateEgressRules` and the check of `BYOPProxyEnabledFlag`, in `sandbox_create.go`.
pub fn firewall(network: &Value, internet: Option<&Value>, switches: &Switches) -> Result<Firewall, Failure> {
    let (allowed, denied) = (network.get("allowOut"), network.get("denyOut"));
    if let Some(entry) = texts(denied).find(|entry| Firewall::range(entry).is_none()) {
        return Err(Failure::invalid(format!("invalid denied CIDR {entry}")));
    }
    let denies_all = texts(denied).any(|entry| entry == EVERYWHERE);
    if !denies_all && texts(allowed).any(|entry| Firewall::range(entry).is_none()) {
        return Err(Failure::invalid("domains in allowOut need 0.0.0.0/0 in denyOut"));
    }
    if network.get("egressProxy").is_some_and(Value::is_object) && !switches.is_on(Switch::E2bEgressProxy) {
        return Err(Failure::new(
            StatusCode::FORBIDDEN,
            "Egress proxy (network.egressProxy) is not enabled for this team.",
        ));
    }
    Ok(if denies_all || internet == Some(&Value::Bool(false)) {
        Firewall::only(texts(allowed))
    } else {
        Firewall::Open
    })
}
