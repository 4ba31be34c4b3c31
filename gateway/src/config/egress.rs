//! `[egress]`: the proxy that sandboxes reach the network through.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use sandgate_policies::HostPattern;
use serde::Deserialize;

use super::Source;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Egress {
    pub listen: SocketAddr,
    /// Where sandboxes reach it. An address and not a name, since a firewall rule has to let them.
    pub address: Option<SocketAddr>,
    /// Where they reach it too, as at a load balancer with an address in each zone. The port is that of `address`.
    #[serde(default)]
    pub more_addresses: Vec<IpAddr>,
    /// A name or address in the certificate of `[tls]`. Commands with no guard then get an `https://` proxy.
    pub tls_name: Option<String>,
    #[serde(default = "twelve_hours", with = "humantime_serde")]
    pub credential_life: Duration,
    /// Names that resolve without DNS.
    #[serde(default)]
    pub hosts: BTreeMap<String, IpAddr>,
    pub ca_dir: Option<PathBuf>,
    pub sandbox_ca_file: Option<String>,
    /// The hosts whose HTTPS is opened, so that each request is decided and screened.
    #[serde(default)]
    pub inspect: Vec<HostPattern>,
    /// By the variable that holds the placeholder.
    #[serde(default)]
    pub secrets: BTreeMap<String, InjectedSecret>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InjectedSecret {
    pub value: Source,
    pub hosts: Vec<HostPattern>,
    pub header: String,
    /// The header's text for a request that has none, with `{}` for the value.
    pub format: Option<String>,
    pub groups: BTreeSet<String>,
}

fn twelve_hours() -> Duration {
    Duration::from_secs(12 * 3600)
}

impl Egress {
    pub(super) fn check(&self, has_tls: bool) -> anyhow::Result<()> {
        if let Some(name) = &self.tls_name {
            ensure!(has_tls, "tls_name needs [tls], whose certificate the port shows");
            url::Host::parse(name).context("tls_name must be a host's name or address, with no port")?;
        }
        ensure!(
            self.address.is_some() || !self.listen.ip().is_unspecified(),
            "address is needed when listen is every address"
        );
        let life = Duration::from_secs(1)..=Duration::from_secs(30 * 86_400);
        ensure!(life.contains(&self.credential_life), "credential_life must be from 1s to 30d");
        ensure!(self.secrets.is_empty() || self.ca_dir.is_some(), "secrets need a ca_dir, to answer for their hosts");
        ensure!(self.inspect.is_empty() || self.ca_dir.is_some(), "inspect needs a ca_dir, to answer for its hosts");
        for (name, secret) in &self.secrets {
            let variable = name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
            ensure!(variable && !name.is_empty(), "secrets.{name} must be named like an environment variable");
            http::HeaderName::try_from(&secret.header).with_context(|| format!("secrets.{name}.header"))?;
            ensure!(
                !secret.hosts.is_empty() && !secret.groups.is_empty(),
                "secrets.{name} needs at least one host and one group"
            );
            ensure!(
                secret.format.as_ref().is_none_or(|format| format.contains("{}")),
                "secrets.{name}.format needs {{}} for the value"
            );
        }
        Ok(())
    }
}
