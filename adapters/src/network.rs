//! A sandbox's network rules, before an adapter puts them in its provider's words.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use sandgate_policies::HostPattern;

use crate::wire::encode;
use crate::{Account, Refusal};

/// How an agent narrows its sandbox's network. The default narrows nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NetworkRequest {
    /// An empty list turns the network off.
    pub only: Option<Vec<HostPattern>>,
    pub except: Vec<HostPattern>,
}

/// What the provider's firewall must enforce. The default allows nothing.
#[derive(Clone)]
pub struct Network {
    /// `None` is everything but `requested.except`. An empty list is nothing.
    pub hosts: Option<Vec<HostPattern>>,
    /// Absent when the gateway has no egress proxy, and when the agent turned the network off.
    pub proxy: Option<Proxy>,
    pub requested: NetworkRequest,
}

/// The egress proxy, which speaks HTTP and SOCKS5 on one port, with a credential for the sandbox as a whole.
#[derive(Clone)]
pub struct Proxy {
    /// `host:port`.
    pub address: String,
    /// What the firewall must let the sandbox reach.
    pub ips: Vec<IpAddr>,
    pub username: String,
    pub password: String,
}

impl Proxy {
    /// The hosts that are the sandbox itself.
    pub const BYPASS: &str = "localhost,127.0.0.1,::1,0.0.0.0";

    /// The proxy as an HTTP client names it, with the sandbox's credential.
    pub(crate) fn url(&self) -> String {
        format!("http://{}:{}@{}", encode(&self.username), encode(&self.password), self.address)
    }

    /// For a process that cannot be given a credential of its own.
    pub(crate) fn env(&self) -> BTreeMap<String, String> {
        let proxy =
            ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"].map(|name| (name.to_owned(), self.url()));
        let local = ["NO_PROXY", "no_proxy"].map(|name| (name.to_owned(), Self::BYPASS.to_owned()));
        proxy.into_iter().chain(local).collect()
    }
}

impl Network {
    /// For a firewall that lists hosts without ports: with an egress proxy, only that. `None` leaves the network open.
    pub(crate) fn firewall(&self, account: &Account) -> Result<Option<BTreeSet<HostPattern>>, Refusal> {
        let Some(hosts) = &self.hosts else { return Ok(None) };
        let allowed: BTreeSet<_> = match &self.proxy {
            Some(proxy) => proxy.ips.iter().filter_map(|ip| ip.to_string().parse().ok()).collect(),
            None => hosts.iter().map(HostPattern::without_port).collect(),
        };
        if self.proxy.is_none() && hosts.iter().any(|host| host.port().is_some()) {
            account.gap("ports", "this adapter cannot limit a host to a port")?;
        }
        if !allowed.is_empty() {
            account.gap("dns", "this adapter cannot stop name lookups, through which data can leave")?;
        }
        Ok(Some(allowed))
    }

    /// For a provider with no firewall.
    pub(crate) fn unenforced(&self, account: &Account) -> Result<(), Refusal> {
        match self.hosts {
            Some(_) => account.gap("network", "this provider takes no network rules from the gateway"),
            None => Ok(()),
        }
    }
}

impl Default for Network {
    fn default() -> Self {
        Self { hosts: Some(Vec::new()), proxy: None, requested: NetworkRequest::default() }
    }
}

impl NetworkRequest {
    pub fn off() -> Self {
        Self { only: Some(Vec::new()), except: Vec::new() }
    }

    pub fn patterns<'a>(texts: impl IntoIterator<Item = &'a String>) -> Result<Vec<HostPattern>, Refusal> {
        let parse = |text: &String| {
            text.parse().map_err(|error| Refusal::invalid(format!("a network rule is not valid: {error}")))
        };
        texts.into_iter().map(parse).collect()
    }
}
