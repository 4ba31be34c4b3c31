//! Network rules in Modal's words: a `NetworkAccess`. With an egress proxy, a sandbox can reach only that.

use std::collections::BTreeSet;

use sandgate_policies::HostPattern;
use serde_json::{Value, json};

use super::rpc::Rpc;
use crate::wire::proto::Message;
use crate::{Account, Call, Caller, Intent, Network, NetworkRequest, Refusal, Restate, manage};

const TYPE: u32 = 1;
const CIDRS: u32 = 2;
const DOMAINS: u32 = 3;
const OPEN: u32 = 1;
const BLOCKED: u32 = 2;
const ALLOWLIST: u32 = 3;

pub struct Rules {
    pub network: Network,
    pub access: Message,
    pub record: Value,
}

/// What the agent's own `NetworkAccess` asks for.
pub fn wish(asked: &Message, account: &Account) -> Result<NetworkRequest, Refusal> {
    only_known(asked, "NetworkAccess", |tag| tag <= DOMAINS, account)?;
    let hosts = [asked.texts(CIDRS)?, asked.texts(DOMAINS)?].concat();
    Ok(match asked.small(TYPE)? {
        0 | OPEN => NetworkRequest::default(),
        BLOCKED => NetworkRequest::off(),
        ALLOWLIST if hosts.iter().any(|host| host == "*") => NetworkRequest::default(),
        ALLOWLIST => NetworkRequest { only: Some(NetworkRequest::patterns(&hosts)?), except: Vec::new() },
        _ => return Err(Refusal::invalid("the kind of network access is unknown to this gateway")),
    })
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

impl Rules {
    /// `asked` gives the unknown fields that the operator has accepted.
    pub fn new(network: Network, asked: Message, account: &Account) -> Result<Self, Refusal> {
        let (mut cidrs, mut domains) = (BTreeSet::new(), BTreeSet::new());
        let (kind, name) = match (&network.hosts, &network.proxy) {
            (None, _) => (OPEN, "OPEN"),
            (Some(hosts), None) if hosts.is_empty() => (BLOCKED, "BLOCKED"),
            (Some(_), Some(proxy)) => {
                cidrs.extend(proxy.ips.iter().map(|ip| ipnet::IpNet::from(*ip).to_string()));
                (ALLOWLIST, "ALLOWLIST")
            }
            (Some(hosts), None) => {
                if hosts.iter().any(|host| host.port().is_some()) {
                    account.gap("ports", "Modal's firewall cannot limit a host to a port")?;
                }
                cidrs.extend(hosts.iter().filter_map(HostPattern::network).map(|network| network.to_string()));
                domains.extend(
                    hosts.iter().filter(|host| host.network().is_none()).map(|host| host.without_port().to_string()),
                );
                (ALLOWLIST, "ALLOWLIST")
            }
        };
        if kind == ALLOWLIST {
            account.gap(
                "dns",
                "with an allowlist, Modal does not promise to stop name lookups, through which data can leave",
            )?;
        }
        let access = asked.with(TYPE, u64::from(kind)).with_all(CIDRS, &cidrs).with_all(DOMAINS, &domains);
        Ok(Self {
            network,
            access,
            record: json!({"network_access_type": name, "allowed_cidrs": cidrs, "allowed_domains": domains}),
        })
    }
}

/// `TaskSetNetworkAccess`, whose field 2 holds the rules.
pub fn update(mut rpc: Rpc, caller: &dyn Caller) -> Result<Call, Refusal> {
    let (account, asked) = (caller.account()?, rpc.message.message(2)?);
    only_known(&rpc.message, "TaskSetNetworkAccessRequest", |tag| tag <= 2, &account)?;
    let wish = rpc.head.extensions.get::<Restate>().is_none().then(|| wish(&asked, &account)).transpose()?;
    let Rules { network, access, record } = Rules::new(caller.network(wish)?, asked, &account)?;
    rpc.message = rpc.message.with(2, access);
    Ok(Call::new(
        Intent { operations: vec![manage("set-network")], network: Some(record), input: None },
        async move |link| {
            rpc.rewrite(&*link, async |reply| link.sandboxes().network_applied(&network).await.map(|()| reply)).await
        },
    ))
}
