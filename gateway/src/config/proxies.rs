//! `[proxies]`: the load balancers and meshes in front of the gateway, and what each is believed about.

use std::net::IpAddr;

use anyhow::{Error, ensure};
use ipnet::IpNet;
use sandgate_identity::{parse_id, parse_trust_domain};
use serde::Deserialize;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Proxies {
    /// Their connections start with a PROXY header.
    pub proxy_protocol: Networks,
    /// They append to `X-Forwarded-For`.
    pub forwarded_for: Networks,
    /// They append to `X-Forwarded-Client-Cert`.
    pub mesh: Networks,
    /// The trust domains that the mesh may name agents in.
    pub mesh_domains: Vec<String>,
    /// The SPIFFE IDs of the mesh's own gateways, which are not the caller.
    pub mesh_hops: Vec<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Networks(Vec<IpNet>);

impl Proxies {
    pub(super) fn check(&mut self) -> anyhow::Result<()> {
        ensure!(self.mesh.0.is_empty() == self.mesh_domains.is_empty(), "mesh and mesh_domains go together");
        for domain in &mut self.mesh_domains {
            *domain = parse_trust_domain(domain).map_err(Error::msg)?;
        }
        for hop in &mut self.mesh_hops {
            *hop = parse_id(hop)?.0;
        }
        Ok(())
    }
}

impl Networks {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(&address))
    }
}

impl TryFrom<Vec<String>> for Networks {
    type Error = String;

    fn try_from(texts: Vec<String>) -> Result<Self, String> {
        let network = |text: &str| text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
        let read =
            |text: &String| network(text.trim()).ok_or_else(|| format!("{text} is not an address or a CIDR range"));
        texts.iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}
