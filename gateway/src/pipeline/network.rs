//! A sandbox's network rules: what policy grants its owner, narrowed by what the agent asks for.

use std::collections::HashMap;
use std::sync::Arc;

use sandgate_adapters::{Network, NetworkRequest, Refusal};
use sandgate_policies::{Agent, HostPattern, Reach};
use sandgate_registry::SandboxRecord;

use super::Scope;
use crate::state::Gateway;

const MAX_RULES: usize = 1_000;

/// `sandbox` is `None` for one that is yet to be made. With no wish, the selected sandbox's is kept as far as it still can be.
pub fn plan(
    scope: &Scope,
    owner: &Arc<Agent>,
    sandbox: Option<&str>,
    wish: Option<NetworkRequest>,
) -> Result<Network, Refusal> {
    let granted = granted(&scope.gateway, owner);
    if let Some(wish) = &wish {
        if wish.only.iter().flatten().count() + wish.except.len() > MAX_RULES {
            return Err(Refusal::invalid(format!("a sandbox can have at most {MAX_RULES} network rules")));
        }
        let within = |host: &HostPattern| {
            // Most providers cannot name a port, so a bare host asks for the ports that are granted on it.
            let covers = |grant: &HostPattern| {
                grant.covers(host) || (host.port().is_none() && grant.without_port().covers(host))
            };
            granted.as_ref().is_none_or(|granted| granted.iter().any(covers))
        };
        if let Some(wider) = wish.only.iter().flatten().find(|host| !within(host)) {
            return Err(Refusal::forbidden(format!(
                "{wider} is outside this agent's network allowlists. A sandbox's rules can narrow them, but not widen them"
            )));
        }
    }
    let stored = scope.sandbox.as_ref().map(|sandbox| &sandbox.record.details);
    let stored = stored
        .map(|details| NetworkRequest { only: details.wished_hosts.clone(), except: details.shunned_hosts.clone() });
    let wish = wish.or(stored).unwrap_or_default();
    let provider = scope.provider()?;
    let egress = scope.gateway.egress.as_ref().filter(|_| provider.uses_egress_proxy && wish != NetworkRequest::off());
    let proxy = egress.map(|egress| egress.sandbox_credential(&scope.gateway.keys, &provider.account.name, sandbox));
    Ok(Network { hosts: narrow(granted, &wish), proxy, wish })
}

/// What policy grants each owner, worked out once for a look over many sandboxes.
pub struct Grants<'a> {
    gateway: &'a Gateway,
    by_owner: HashMap<String, Option<Vec<HostPattern>>>,
}

impl<'a> Grants<'a> {
    pub fn new(gateway: &'a Gateway) -> Self {
        Self { gateway, by_owner: HashMap::new() }
    }

    /// Whether the provider lets this sandbox reach something that policy no longer grants.
    pub fn are_exceeded_by(&mut self, sandbox: &SandboxRecord) -> bool {
        let (owner, allowed) = (&sandbox.details.sandbox.owner, sandbox.details.allowed_hosts.as_ref());
        if allowed.is_some_and(Vec::is_empty) {
            return false;
        }
        let work_out = || granted(self.gateway, &self.gateway.records.registry.principal(owner));
        let Some(granted) = self.by_owner.entry(owner.clone()).or_insert_with(work_out) else { return false };
        allowed.is_none_or(|allowed| !allowed.iter().all(|host| granted.iter().any(|grant| grant.covers(host))))
    }
}

/// `None` is everything.
fn granted(gateway: &Gateway, agent: &Arc<Agent>) -> Option<Vec<HostPattern>> {
    match gateway.policies.current().reach(agent) {
        Reach::Only(hosts) if !gateway.config.policies.shadow => Some(hosts),
        _ => None,
    }
}

fn narrow(granted: Option<Vec<HostPattern>>, wish: &NetworkRequest) -> Option<Vec<HostPattern>> {
    let mut hosts = match (granted, &wish.only) {
        (Some(granted), Some(only)) => {
            only.iter().flat_map(|host| granted.iter().filter_map(|grant| overlap(host, grant))).collect()
        }
        (granted, only) => granted.or_else(|| only.clone())?,
    };
    // A list of allowed hosts cannot have holes, so an entry that would need one goes.
    hosts.retain(|host| wish.except.iter().all(|shunned| overlap(host, shunned).is_none()));
    hosts.sort();
    hosts.dedup();
    Some(hosts)
}

/// The pattern for what both match.
fn overlap(one: &HostPattern, other: &HostPattern) -> Option<HostPattern> {
    [(one, other), (other, one)].into_iter().find_map(|(wide, narrow)| match wide.port() {
        _ if wide.covers(narrow) => Some(narrow.clone()),
        Some(port) if narrow.port().is_none() && wide.without_port().covers(narrow) => format!("{narrow}:{port}")
            .parse()
            .or_else(|_| format!("[{narrow}]:{port}").parse())
            .ok()
            .filter(|both| wide.covers(both)),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patterns(text: &str) -> Option<Vec<HostPattern>> {
        (text != "*").then(|| text.split_whitespace().map(|pattern| pattern.parse().unwrap()).collect())
    }

    #[test]
    fn the_result_is_within_both_the_grant_and_the_wish() {
        for (granted, only, except, expected) in [
            ("*", "*", "", "*"),
            ("*", "a.test", "", "a.test"),
            ("a.test", "*", "", "a.test"),
            ("a.test", "", "", ""),
            ("", "a.test", "", ""),
            ("*.a.test b.test", "x.a.test", "", "x.a.test"),
            ("*.a.test:443", "x.a.test", "", "x.a.test:443"),
            ("x.a.test", "*.a.test", "", "x.a.test"),
            ("10.0.0.0/8 a.test", "*", "10.1.0.0/16", "a.test"),
        ] {
            let wish = NetworkRequest { only: patterns(only), except: patterns(except).unwrap() };
            assert_eq!(narrow(patterns(granted), &wish), patterns(expected), "{granted} | {only} | {except}");
        }
    }
}
