//! A sandbox's network rules. It has a route to only one address, so all that they can do is close that.

use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Clone, Default)]
pub enum Firewall {
    #[default]
    Open,
    Only(Vec<IpNet>),
}

impl Firewall {
    /// Names among the entries open nothing, as a sandbox has no name server.
    pub fn only<'a>(entries: impl IntoIterator<Item = &'a str>) -> Self {
        Self::Only(entries.into_iter().filter_map(Self::range).collect())
    }

    /// From an address or a CIDR range.
    pub fn range(entry: &str) -> Option<IpNet> {
        entry.trim().parse().ok().or_else(|| entry.trim().parse::<IpAddr>().ok().map(IpNet::from))
    }

    pub(super) fn admits(&self, address: IpAddr) -> bool {
        match self {
            Self::Open => true,
            Self::Only(ranges) => ranges.iter().any(|range| range.contains(&address)),
        }
    }
}
