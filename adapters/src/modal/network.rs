//! Network rules in Modal's words: a `NetworkAccess`. With an egress proxy, a sandbox can reach only that.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::api::ModalRequest;
use super::proto::{NetworkAccess, NetworkAccessType, TaskSetNetworkAccessRequest};
use crate::drivers::firewall::{Applied, Firewall, Rules};
use crate::wire::proto::Message;
use crate::{Account, Call, Caller, Network, NetworkRequest, Refusal};

pub struct ModalFirewall;

/// The agent's own.
pub struct Settings {
    pub access: Message,
    /// The older way to turn the network off.
    pub block_network: bool,
}

/// What the gateway writes into a `NetworkAccess`.
#[derive(Clone, Default)]
pub struct Access {
    kind: u32,
    cidrs: BTreeSet<String>,
    domains: BTreeSet<String>,
}

impl Firewall for ModalFirewall {
    type Settings = Settings;
    type Rendered = Access;

    fn parse(
        &self,
        Settings { access, block_network }: Settings,
        account: &Account,
    ) -> Result<NetworkRequest, Refusal> {
        only_known(&access, "NetworkAccess", |tag| tag <= NetworkAccess::ALLOWED_DOMAINS, account)?;
        let hosts =
            [access.texts(NetworkAccess::ALLOWED_CIDRS)?, access.texts(NetworkAccess::ALLOWED_DOMAINS)?].concat();
        let requested = match access.small(NetworkAccess::NETWORK_ACCESS_TYPE)? {
            NetworkAccessType::UNSPECIFIED | NetworkAccessType::OPEN => NetworkRequest::default(),
            NetworkAccessType::BLOCKED => NetworkRequest::off(),
            NetworkAccessType::ALLOWLIST if hosts.iter().any(|host| host == "*") => NetworkRequest::default(),
            NetworkAccessType::ALLOWLIST => {
                NetworkRequest { only: Some(NetworkRequest::patterns(&hosts)?), except: Vec::new() }
            }
            _ => return Err(Refusal::invalid("the kind of network access is unknown to this gateway")),
        };
        Ok(if block_network { NetworkRequest::off() } else { requested })
    }

    fn render(&self, network: &Network, account: &Account) -> Result<Access, Refusal> {
        let mut access = Access { kind: NetworkAccessType::ALLOWLIST, ..Access::default() };
        match (&network.hosts, &network.proxy) {
            (None, _) => return Ok(Access { kind: NetworkAccessType::OPEN, ..access }),
            (Some(hosts), None) if hosts.is_empty() => {
                return Ok(Access { kind: NetworkAccessType::BLOCKED, ..access });
            }
            (Some(_), Some(proxy)) => {
                access.cidrs.extend(proxy.ips.iter().map(|ip| ipnet::IpNet::from(*ip).to_string()))
            }
            (Some(hosts), None) => {
                if hosts.iter().any(|host| host.port().is_some()) {
                    account.gap("ports", "Modal's firewall cannot limit a host to a port")?;
                }
                for host in hosts {
                    match host.network() {
                        Some(range) => access.cidrs.insert(range.to_string()),
                        None => access.domains.insert(host.without_port().to_string()),
                    };
                }
            }
        }
        account.gap(
            "dns",
            "with an allowlist, Modal does not promise to stop name lookups, through which data can leave",
        )?;
        Ok(access)
    }

    fn record(access: &Access) -> Value {
        let kind = match access.kind {
            NetworkAccessType::OPEN => "OPEN",
            NetworkAccessType::BLOCKED => "BLOCKED",
            _ => "ALLOWLIST",
        };
        json!({"network_access_type": kind, "allowed_cidrs": access.cidrs, "allowed_domains": access.domains})
    }
}

impl Access {
    /// Over the agent's own message, whose unknown fields the operator has accepted.
    pub fn write(&self, asked: Message) -> Message {
        asked
            .with(NetworkAccess::NETWORK_ACCESS_TYPE, u64::from(self.kind))
            .with_all(NetworkAccess::ALLOWED_CIDRS, &self.cidrs)
            .with_all(NetworkAccess::ALLOWED_DOMAINS, &self.domains)
    }
}

/// A field that Modal has added since could widen access. It is named as `Message.number`.
pub fn only_known(
    message: &Message,
    name: &str,
    is_known: impl Fn(u32) -> bool,
    account: &Account,
) -> Result<(), Refusal> {
    message.tags().filter(|tag| !is_known(*tag)).try_for_each(|tag| account.unknown_field(&format!("{name}.{tag}")))
}

pub fn outbound_policy() -> Refusal {
    Refusal::forbidden("an outbound policy would replace the gateway's allowlist; use the CIDR and domain allowlists")
}

/// `TaskSetNetworkAccess`.
pub fn update(mut rpc: ModalRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    let field = TaskSetNetworkAccessRequest::NETWORK_ACCESS;
    only_known(&rpc.message, "TaskSetNetworkAccessRequest", |tag| tag <= field, &*caller.account()?)?;
    let asked = rpc.message.message(field)?;
    let rules =
        Rules::for_update(ModalFirewall, Settings { access: asked.clone(), block_network: false }, &rpc.head, caller)?;
    Ok(rules.update(Vec::new(), async move |link, access| {
        rpc.message = rpc.message.with(field, access.write(asked));
        rpc.call(&*link).await.map(Applied::from_grpc)
    }))
}
