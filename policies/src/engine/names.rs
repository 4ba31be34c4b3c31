//! The hosts and ports that rules name.
//!
//! Rules can tell hosts apart only by the lists, domains and hosts that they name. So one sample host from each of
//! those, and one from none of them, stands for every host.

use std::collections::BTreeSet;

use ipnet::IpNet;

use super::{PolicySet, Rule};
use crate::Host;
use crate::host::Hosts;

/// A label that no real host, and so no rule, can have.
const UNNAMED: &str = "(any)";

#[derive(Default)]
pub struct Names {
    pub hosts: BTreeSet<Hosts>,
    pub ports: BTreeSet<u16>,
}

impl Names {
    /// Adds what these rules name, themselves or through lists.
    pub fn add<'a>(&mut self, set: &PolicySet, rules: impl Iterator<Item = &'a Rule>) {
        for rule in rules {
            for (kind, name) in rule.entities() {
                match kind.as_str() {
                    "Host" => self.hosts.extend(Host::parse(name).ok().as_ref().map(Hosts::from)),
                    "Domain" => self.hosts.extend([Hosts::Name(name.into()), Hosts::Below(name.into())]),
                    "Allowlist" => {
                        for pattern in set.allowlists.get(name).unwrap_or_default() {
                            self.hosts.insert(pattern.hosts().clone());
                            self.ports.extend(pattern.port());
                        }
                    }
                    _ => {}
                }
            }
            self.ports.extend(
                rule.condition.numbers().filter_map(|number| u16::try_from(number).ok()).filter(|&port| port != 0),
            );
        }
    }

    /// One port from each gap between the named ones.
    pub fn unnamed_ports(&self) -> Vec<u16> {
        let after = self.ports.iter().chain(&[0]).filter_map(|port| port.checked_add(1));
        after.filter(|port| !self.ports.contains(port)).collect()
    }

    /// A host that nothing names.
    pub fn elsewhere() -> Host {
        Host::Name(UNNAMED.into())
    }

    /// A host of `hosts` that is in none of the narrower ones.
    pub fn sample(&self, hosts: &Hosts) -> Option<Host> {
        match hosts {
            Hosts::Name(name) => Some(Host::Name(name.clone())),
            Hosts::Below(domain) => Some(Host::Name(format!("{UNNAMED}.{domain}"))),
            Hosts::Network(network) => {
                let narrower: Vec<_> =
                    self.hosts.iter().filter(|other| *other != hosts && hosts.covers(other)).collect();
                subtract(*network, &narrower).first().map(|rest| Host::Address(rest.addr()))
            }
        }
    }
}

pub fn subtract(network: IpNet, holes: &[&Hosts]) -> Vec<IpNet> {
    let whole = Hosts::Network(network);
    if holes.iter().any(|hole| hole.covers(&whole)) {
        return Vec::new();
    }
    let holes: Vec<_> = holes.iter().copied().filter(|hole| whole.covers(hole)).collect();
    if holes.is_empty() {
        return vec![network];
    }
    network.subnets(network.prefix_len() + 1).into_iter().flatten().flat_map(|half| subtract(half, &holes)).collect()
}
