//! Network rules in Beam's words: `block_network`, or an `allow_list` of address ranges. It has no rule for a name.

use sandgate_policies::HostPattern;
use serde_json::{Value, json};

use super::api::{BeamRequest, accepted};
use super::proto::{AnySandboxResponse, UpdateNetworkPermissionsRequest};
use crate::drivers::firewall::{self, Applied, Firewall, Rules};
use crate::wire::proto::Message;
use crate::{Account, Call, Caller, Network, NetworkRequest, Refusal};

/// `MaxAllowListEntries` in the server's `pkg/common/validation.go`.
const MOST_RANGES: usize = 10;

pub struct BeamFirewall;

/// Where a message has the rules.
#[derive(Clone, Copy)]
pub struct Fields {
    pub block_network: u32,
    pub allow_list: u32,
}

/// The rules, the agent's or the gateway's.
#[derive(Clone)]
pub struct Permissions {
    block_network: bool,
    /// `None` is an open network.
    allow_list: Option<Vec<String>>,
}

impl Fields {
    pub fn read(self, message: &Message) -> Result<Permissions, Refusal> {
        let allow_list = Some(message.texts(self.allow_list)?).filter(|ranges| !ranges.is_empty());
        Ok(Permissions { block_network: message.is_set(self.block_network), allow_list })
    }

    pub fn write(self, message: Message, rules: &Permissions) -> Message {
        message
            .with(self.block_network, rules.block_network)
            .with_all(self.allow_list, rules.allow_list.iter().flatten())
    }
}

impl Firewall for BeamFirewall {
    type Settings = Permissions;
    type Rendered = Permissions;

    fn parse(&self, asked: Permissions, _: &Account) -> Result<NetworkRequest, Refusal> {
        let only = asked.allow_list.map(|ranges| NetworkRequest::patterns(&ranges)).transpose()?;
        Ok(if asked.block_network { NetworkRequest::off() } else { NetworkRequest { only, except: Vec::new() } })
    }

    fn render(&self, network: &Network, account: &Account) -> Result<Permissions, Refusal> {
        let ranges: Option<Vec<ipnet::IpNet>> = match (&network.hosts, &network.proxy) {
            (None, _) => None,
            (Some(_), Some(proxy)) => Some(proxy.ips.iter().map(|ip| (*ip).into()).collect()),
            (Some(hosts), None) => {
                let ranges: Option<_> = hosts.iter().map(HostPattern::network).collect();
                if ranges.is_none() {
                    account.gap(
                        "network",
                        "Beam's firewall has no rule for a host's name, and there is no egress proxy",
                    )?;
                } else if hosts.iter().any(|host| host.port().is_some()) {
                    account.gap("ports", "Beam's firewall cannot limit an address to a port")?;
                }
                ranges
            }
        };
        let ranges = ranges.map(|ranges| ipnet::IpNet::aggregate(&ranges));
        if let Some(count) = ranges.as_ref().map(Vec::len).filter(|count| *count > MOST_RANGES) {
            return Err(Refusal::forbidden(format!(
                "Beam takes at most {MOST_RANGES} address ranges, and this sandbox would have {count}. Ask for fewer in \
                 the create call, or an operator can add [egress], whose proxy has no such limit"
            )));
        }
        Ok(Permissions {
            block_network: ranges.as_ref().is_some_and(Vec::is_empty),
            allow_list: ranges.map(|ranges| ranges.iter().map(ToString::to_string).collect()),
        })
    }

    fn record(rules: &Permissions) -> Value {
        json!({"block_network": rules.block_network, "allow_list": rules.allow_list})
    }
}

/// `SandboxUpdateNetworkPermissions`.
pub fn update(mut rpc: BeamRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    let fields = Fields {
        block_network: UpdateNetworkPermissionsRequest::BLOCK_NETWORK,
        allow_list: UpdateNetworkPermissionsRequest::ALLOW_LIST,
    };
    let rules = Rules::for_update(BeamFirewall, fields.read(&rpc.message)?, &rpc.head, caller)?;
    Ok(rules.update(Vec::new(), async move |link, permissions| {
        rpc.message = fields.write(rpc.message, &permissions);
        let answer = rpc.call(&*link).await?;
        match answer.message.clone().map(|reply| accepted(reply, AnySandboxResponse::OK, AnySandboxResponse::ERROR_MSG))
        {
            // The gateway's own call reads only the status, which Beam leaves at success.
            Some(Err(refusal)) if firewall::is_restated(&rpc.head) => Err(refusal),
            outcome => Ok(Applied { is_enforced: matches!(outcome, Some(Ok(_))), ..Applied::from_grpc(answer) }),
        }
    }))
}
