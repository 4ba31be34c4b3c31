//! What Modal accepts as network rules. It publishes no server, so this follows its SDK 1.7.1: `_outbound_policy.py`,
//! `Sandbox.set_outbound_policy`, and the comments in `modal_proto`.

use std::sync::atomic::Ordering::Relaxed;

use super::messages::{Access, Definition, Policy};
use super::sandboxes::Instance;
use crate::runner::Firewall;
use crate::web::{Failure, is_domain};

const BLOCKED: i32 = 2;
const ALLOWLIST: i32 = 3;

pub fn at_creation(definition: &Definition) -> Result<Firewall, Failure> {
    let access = definition.access.clone().unwrap_or_default();
    let is_limited = [BLOCKED, ALLOWLIST].contains(&access.kind);
    match &definition.policy {
        Some(_) if is_limited || definition.experimental_policy.is_some() => {
            Err(Failure::invalid("outbound_policy cannot be combined with the older network options"))
        }
        Some(policy) => firewall(policy),
        None if is_limited => Ok(Firewall::only(access.cidrs.iter().map(String::as_str))),
        None => Ok(Firewall::Open),
    }
}

pub fn set_policy(instance: &Instance, policy: &Policy) -> Result<(), Failure> {
    let made = &instance.definition;
    if made.access.as_ref().is_some_and(|access| access.kind == BLOCKED) {
        return Err(Failure::invalid("a sandbox that was made with block_network takes no outbound policy"));
    }
    if decrypts(policy) != (made.policy.as_ref().is_some_and(decrypts) || made.experimental_policy.is_some()) {
        return Err(Failure::invalid("allow_tls_decryption is fixed when the sandbox is made"));
    }
    instance.sandbox.set_firewall(firewall(policy)?);
    instance.has_policy.store(true, Relaxed);
    Ok(())
}

pub fn set_access(instance: &Instance, access: &Access) -> Result<(), Failure> {
    if access.kind != ALLOWLIST {
        return Err(Failure::invalid("only ALLOWLIST is supported"));
    }
    if instance.has_policy.load(Relaxed) || instance.definition.access.as_ref().is_none_or(|it| it.kind != ALLOWLIST) {
        return Err(Failure::invalid(
            "only a sandbox that was made with allowlists, and still has them, takes new ones",
        ));
    }
    instance.sandbox.set_firewall(Firewall::only(access.cidrs.iter().map(String::as_str)));
    Ok(())
}

fn firewall(policy: &Policy) -> Result<Firewall, Failure> {
    let last = policy.routes.split_last().and_then(|(last, others)| Some((last.any.as_ref()?, others)));
    let (last, others) = last.ok_or_else(|| Failure::invalid("the last route must be an any route"))?;
    for route in others {
        let is_valid = match (&route.ip, route.tls.as_ref().or(route.https.as_ref().filter(|_| decrypts(policy)))) {
            (Some(ip), _) => !ip.list.is_empty() && ip.list.iter().all(|cidr| Firewall::range(cidr).is_some()),
            (_, Some(named)) => !named.list.is_empty() && named.list.iter().all(|name| name == "*" || is_domain(name)),
            _ => false,
        };
        if !is_valid {
            return Err(Failure::invalid("a route needs valid CIDRs or domains, and an HTTPS route TLS decryption"));
        }
    }
    let cidrs = others.iter().flat_map(|route| &route.ip).flat_map(|ip| &ip.list).map(String::as_str);
    Ok(if last.redirect.is_some() { Firewall::only(cidrs) } else { Firewall::Open })
}

fn decrypts(policy: &Policy) -> bool {
    policy.decryption.as_ref().is_some_and(|flag| flag.is_set)
}
