//! A sandbox's network rules: what policy grants its owner, narrowed by what the agent asks for.

use std::collections::HashMap;
use std::sync::Arc;

use sandgate_adapters::{NetworkRequest, Refusal};
use sandgate_policies::{Agent, HostPattern, PolicySet, Reach};
use sandgate_registry::SandboxDetails;

const MAX_RULES: usize = 1_000;

/// A list of hosts, where `None` is all of them.
type Hosts = Option<Vec<HostPattern>>;

/// What policy grants agents, worked out once for each.
pub struct Grants {
    policies: Arc<PolicySet>,
    /// In shadow mode nothing is enforced.
    is_shadowed: bool,
    by_owner: HashMap<String, Hosts>,
}

impl Grants {
    pub fn new(policies: Arc<PolicySet>, is_shadowed: bool) -> Self {
        Self { policies, is_shadowed, by_owner: HashMap::new() }
    }

    /// The hosts for a sandbox of `owner`, and the request that they follow. A new request for more than is granted is
    /// refused. With none, the one that `existing` was made with is kept as far as it still can be.
    pub fn plan(
        &self,
        owner: &Arc<Agent>,
        existing: Option<&SandboxDetails>,
        request: Option<NetworkRequest>,
    ) -> Result<(Hosts, NetworkRequest), Refusal> {
        let granted = self.of(owner);
        if let Some(request) = &request {
            check(request, granted.as_deref())?;
        }
        let stored = || {
            let details = existing?;
            Some(NetworkRequest { only: details.requested_hosts.clone(), except: details.excluded_hosts.clone() })
        };
        let request = request.or_else(stored).unwrap_or_default();
        Ok((narrow(granted, &request), request))
    }

    /// Whether the provider lets this sandbox reach something that policy no longer grants its owner.
    pub fn are_exceeded_by(&mut self, sandbox: &SandboxDetails, owner: impl FnOnce() -> Arc<Agent>) -> bool {
        let allowed = sandbox.allowed_hosts.as_ref();
        if allowed.is_some_and(Vec::is_empty) {
            return false;
        }
        if !self.by_owner.contains_key(&sandbox.sandbox.owner) {
            self.by_owner.insert(sandbox.sandbox.owner.clone(), self.of(&owner()));
        }
        let Some(Some(granted)) = self.by_owner.get(&sandbox.sandbox.owner) else { return false };
        allowed.is_none_or(|allowed| !allowed.iter().all(|host| granted.iter().any(|grant| grant.covers(host))))
    }

    fn of(&self, agent: &Arc<Agent>) -> Hosts {
        match self.policies.reach(agent) {
            Reach::Only(hosts) if !self.is_shadowed => Some(hosts),
            _ => None,
        }
    }
}

fn check(request: &NetworkRequest, granted: Option<&[HostPattern]>) -> Result<(), Refusal> {
    if request.only.iter().flatten().count() + request.except.len() > MAX_RULES {
        return Err(Refusal::invalid(format!("a sandbox can have at most {MAX_RULES} network rules")));
    }
    let is_granted = |host: &HostPattern| {
        // Most providers cannot name a port, so a bare host asks for the ports that are granted on it.
        let covers =
            |grant: &HostPattern| grant.covers(host) || (host.port().is_none() && grant.without_port().covers(host));
        granted.is_none_or(|granted| granted.iter().any(covers))
    };
    match request.only.iter().flatten().find(|host| !is_granted(host)) {
        Some(wider) => Err(Refusal::forbidden(format!(
            "{wider} is outside this agent's network allowlists. A sandbox's rules can narrow them, but not widen them"
        ))),
        None => Ok(()),
    }
}

fn narrow(granted: Hosts, request: &NetworkRequest) -> Hosts {
    let mut hosts = match (granted, &request.only) {
        (Some(granted), Some(only)) => {
            only.iter().flat_map(|host| granted.iter().filter_map(|grant| overlap(host, grant))).collect()
        }
        (granted, only) => granted.or_else(|| only.clone())?,
    };
    // A list of allowed hosts cannot have holes, so an entry that would need one goes.
    hosts.retain(|host| request.except.iter().all(|excluded| overlap(host, excluded).is_none()));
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
    fn the_result_is_within_both_the_grant_and_the_request() {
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
            let request = NetworkRequest { only: patterns(only), except: patterns(except).unwrap() };
            assert_eq!(narrow(patterns(granted), &request), patterns(expected), "{granted} | {only} | {except}");
        }
    }
}
