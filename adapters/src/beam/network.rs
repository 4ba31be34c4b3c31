//! Network rules in Beam's words: `block_network`, or an `allow_list` of address ranges. It has no rule for a name.

use sandgate_policies::HostPattern;
use serde_json::{Value, json};

use super::rpc::Rpc;
use crate::wire::proto::Message;
use crate::{Account, Call, Caller, Intent, Network, NetworkRequest, Refusal, manage};

pub struct Rules {
    pub network: Network,
    /// `None` is an open network.
    ranges: Option<Vec<String>>,
}

pub fn wish(asked: &Message, block: u32, allow_list: u32) -> Result<NetworkRequest, Refusal> {
    let ranges = NetworkRequest::patterns(&asked.texts(allow_list)?)?;
    Ok(match asked.is_set(block) {
        true => NetworkRequest::off(),
        false => NetworkRequest { only: Some(ranges).filter(|ranges| !ranges.is_empty()), except: Vec::new() },
    })
}

impl Rules {
    pub fn new(network: Network, account: &Account) -> Result<Self, Refusal> {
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
        Ok(Self { network, ranges: ranges.map(|ranges| ranges.iter().map(ToString::to_string).collect()) })
    }

    pub fn put(&self, message: Message, block: u32, allow_list: u32) -> Message {
        message.with(block, u64::from(self.blocks())).with_all(allow_list, self.ranges.iter().flatten())
    }

    pub fn record(&self) -> Value {
        json!({"block_network": self.blocks(), "allow_list": self.ranges})
    }

    fn blocks(&self) -> bool {
        self.ranges.as_ref().is_some_and(Vec::is_empty)
    }
}

/// `SandboxUpdateNetworkPermissions`, whose fields 3 and 4 hold the rules.
pub fn update(mut rpc: Rpc, is_restated: bool, caller: &dyn Caller) -> Result<Call, Refusal> {
    let wish = (!is_restated).then(|| wish(&rpc.message, 3, 4)).transpose()?;
    let rules = Rules::new(caller.network(wish)?, &*caller.account()?)?;
    rpc.message = rules.put(rpc.message, 3, 4);
    let intent = Intent { operations: vec![manage("set-network")], network: Some(rules.record()), input: None };
    Ok(Call::new(intent, async move |link| {
        let answer = rpc.call(&*link).await?;
        if answer.message.as_ref().is_some_and(|reply| reply.is_set(1)) {
            link.sandboxes().network_applied(&rules.network).await?;
        }
        Ok(answer.into_response())
    }))
}
