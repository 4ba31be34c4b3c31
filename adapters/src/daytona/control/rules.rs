//! Network rules in Daytona's words. With an egress proxy, its firewall lets a sandbox reach only that.

use std::collections::BTreeSet;

use ipnet::IpNet;
use sandgate_policies::HostPattern;
use serde_json::{Value, json};

use crate::daytona::api::Generation;
use crate::drivers::firewall::Firewall;
use crate::wire::json::{Object, field, is_truthy};
use crate::{Account, Link, Network, NetworkRequest, Refusal};

pub const V0_FIELDS: [&str; 4] = ["networkBlockAll", "networkAllowList", "domainAllowList", "outboundProxyUrl"];
const V2_FIELDS: [&str; 4] = ["block_all", "allow_cidrs", "allow_domains", "outbound_proxy"];
const V0_MOST_RANGES: usize = 10;
const V0_MOST_NAMES: usize = 100;
/// Where the rules that Daytona was last sent are kept.
const IN_FORCE: &str = "network";

/// What an account's v0 API does with network rules.
#[derive(Clone, Copy, PartialEq)]
pub enum Plan {
    /// It refuses allowlists and updates.
    LowTier,
    Full,
    /// It stores a list of names, and leaves the network open.
    SelfHosted,
}

/// The rules as one generation takes them.
#[derive(Clone)]
pub struct Policy {
    pub generation: Generation,
    pub fields: Object,
    is_open: bool,
    /// v0 puts this in the sandbox's environment. v2 would need it stored as a secret of the account's, behind TLS.
    outbound_proxy: Option<String>,
}

impl Plan {
    /// A server of the operator's own is not trusted with names unless the option says so.
    pub fn of(account: &Account) -> Result<Self, Refusal> {
        use Plan::{Full, LowTier, SelfHosted};
        let choices =
            [("tier-1", LowTier), ("tier-2", LowTier), ("tier-3", Full), ("tier-4", Full), ("self-hosted", SelfHosted)];
        let url = url::Url::parse(Generation::V0.api_url(account));
        let url = url.map_err(|_| Refusal::invalid("options.v0_api_url is not a URL"))?;
        let is_cloud = url.domain().is_some_and(|name| name.ends_with(".daytona.io") || name.ends_with(".daytona.com"));
        Ok(account.choice("v0_plan", &choices)?.unwrap_or(if is_cloud { Full } else { SelfHosted }))
    }
}

impl Firewall for Generation {
    type Settings = Object;
    type Rendered = Policy;

    fn parse(&self, settings: Object, account: &Account) -> Result<NetworkRequest, Refusal> {
        let [block, addresses, names, proxy] = self.pick(V0_FIELDS, V2_FIELDS);
        if *self == Self::V2 {
            let mut unknown = settings.keys().filter(|name| !V2_FIELDS.contains(&name.as_str()));
            unknown.try_for_each(|name| account.unknown_field(&format!("network_policy.{name}")))?;
        }
        if settings.get(proxy).is_some_and(is_truthy) {
            return Err(Refusal::forbidden(format!("{proxy} would open a way around the allowlist; leave it out")));
        }
        let list = |name| match self {
            Self::V2 => field::<Vec<String>>(&settings, name),
            Self::V0 => {
                let text = field::<String>(&settings, name)?.filter(|text| !text.trim().is_empty());
                Ok(text.map(|text| text.split(',').map(|entry| entry.trim().to_owned()).collect()))
            }
        };
        let (addresses, names) = (list(addresses)?.filter(|list| !list.is_empty()), list(names)?);
        let is_closed = field(&settings, block)? == Some(true) || addresses.is_some() || names.is_some();
        let only = is_closed.then(|| NetworkRequest::patterns(addresses.iter().chain(&names).flatten())).transpose()?;
        Ok(NetworkRequest { only, except: Vec::new() })
    }

    fn render(&self, network: &Network, account: &Account) -> Result<Policy, Refusal> {
        let fields = match &network.hosts {
            None => self.pick(v0_lists(false, "", ""), json!({"block_all": false})),
            Some(hosts) if *self == Self::V0 => {
                v0_fields(Listed::of(*self, hosts, network, account)?, network, account)?
            }
            Some(hosts) => {
                let Listed { ranges, names } = Listed::of(*self, hosts, network, account)?;
                // Any list of names closes the name server, and also ports 80 and 443 of the listed addresses.
                let leaves_dns_open = names.is_empty() && !ranges.is_empty() && account.accept_gaps.contains("dns");
                json!({"block_all": true, "allow_cidrs": ranges, "allow_domains": (!leaves_dns_open).then_some(names)})
            }
        };
        Ok(Policy {
            generation: *self,
            fields: fields.as_object().cloned().unwrap_or_default(),
            is_open: network.hosts.is_none(),
            outbound_proxy: network.proxy.as_ref().filter(|_| *self == Self::V0).map(|proxy| proxy.url()),
        })
    }

    fn record(policy: &Policy) -> Value {
        policy.fields.clone().into()
    }
}

/// What the firewall is to allow. Whatever Daytona would refuse a whole list for stays closed: IPv6, and a name that has
/// no dot, has an underscore, or ends in a label that is not letters.
struct Listed {
    ranges: Vec<String>,
    names: BTreeSet<String>,
}

impl Listed {
    fn of(
        generation: Generation,
        hosts: &[HostPattern],
        network: &Network,
        account: &Account,
    ) -> Result<Self, Refusal> {
        let (mut ranges, names): (Vec<_>, _) = match &network.proxy {
            Some(proxy) => (proxy.ips.iter().map(|ip| IpNet::from(*ip)).collect(), BTreeSet::new()),
            None => {
                if hosts.iter().any(|host| host.port().is_some()) {
                    account.gap("ports", "Daytona's firewall cannot limit a host to a port")?;
                }
                let is_valid = |name: &String| {
                    let top = name.trim_start_matches("*.").rsplit_once('.').map_or("", |(_, top)| top);
                    let is_lettered = top.len() > 1 && top.bytes().all(|letter| letter.is_ascii_alphabetic());
                    !name.contains('_') && generation.pick(is_lettered, !top.is_empty())
                };
                let names = hosts.iter().filter(|host| host.network().is_none());
                let names = names.map(|host| host.without_port().to_string()).filter(is_valid);
                (hosts.iter().filter_map(HostPattern::network).collect(), names.collect())
            }
        };
        ranges.retain(|range| range.addr().is_ipv4());
        Ok(Self { ranges: IpNet::aggregate(&ranges).iter().map(ToString::to_string).collect(), names })
    }
}

fn v0_fields(Listed { ranges, mut names }: Listed, network: &Network, account: &Account) -> Result<Value, Refusal> {
    match Plan::of(account)? {
        Plan::LowTier if network.proxy.is_some() => {
            return Err(Refusal::forbidden(format!(
                "on Daytona's tiers 1 and 2, a v0 sandbox cannot be let through to the egress proxy. An operator can do \
                 without it by egress_proxy = false under [providers.{}]",
                account.name
            )));
        }
        Plan::LowTier if !(ranges.is_empty() && names.is_empty()) => {
            let limit =
                "Daytona's tiers 1 and 2 take no allowlist in v0, so the sandbox would reach what Daytona allows";
            return account.gap("network", limit).map(|()| v0_lists(false, "", ""));
        }
        Plan::SelfHosted if !names.is_empty() => {
            let limit = "a self-hosted Daytona ignores a list of names, so the names would be left out (options.v0_plan \
                         says if the server is another)";
            account.gap("names", limit)?;
            names.clear();
        }
        _ => {}
    }
    if !names.is_empty() {
        if !ranges.is_empty() {
            let limit = "Daytona's v0 API takes names or addresses but not both, so the addresses would be left out";
            account.gap("addresses", limit)?;
        }
        let is_granted = |base: &str| {
            names.iter().any(|name| name == base || name.strip_prefix('*').is_some_and(|end| base.ends_with(end)))
        };
        if let Some(base) = names.iter().filter_map(|name| name.strip_prefix("*.")).find(|base| !is_granted(base)) {
            account
                .gap("wildcards", &format!("in Daytona's v0 API, *.{base} also opens {base}, which is not granted"))?;
        }
        at_most(V0_MOST_NAMES, names.len(), "names")?;
        return Ok(v0_lists(false, "", &Vec::from_iter(names).join(",")));
    }
    if !ranges.is_empty() {
        let limit = "with a list of addresses, Daytona's v0 API does not promise to stop name lookups, through which \
                     data can leave";
        account.gap("dns", limit)?;
        at_most(V0_MOST_RANGES, ranges.len(), "address ranges")?;
    }
    Ok(v0_lists(ranges.is_empty(), &ranges.join(","), ""))
}

/// An update keeps whatever it does not name.
fn v0_lists(blocks_all: bool, ranges: &str, names: &str) -> Value {
    json!({"networkBlockAll": blocks_all, "networkAllowList": ranges, "domainAllowList": names})
}

fn at_most(limit: usize, count: usize, what: &str) -> Result<(), Refusal> {
    if count <= limit {
        return Ok(());
    }
    Err(Refusal::forbidden(format!(
        "Daytona's v0 API takes at most {limit} {what}, and this sandbox would have {count}. Ask for fewer in the create \
         call, or an operator can add [egress], whose proxy has no such limit"
    )))
}

impl Policy {
    /// The entry to keep with a sandbox that has these rules.
    pub fn in_force(&self) -> (String, String) {
        (IN_FORCE.to_owned(), Generation::record(self).to_string())
    }

    /// Whether the call's sandbox has these rules already. During a fork, that is its parent.
    pub fn is_in_force(&self, link: &dyn Link) -> bool {
        link.sandboxes().secret(IN_FORCE) == Some(self.in_force().1)
    }

    /// Whether the call's sandbox was last told to reach nothing.
    pub fn is_blocked(link: &dyn Link) -> bool {
        link.sandboxes().secret(IN_FORCE) == Some(v0_lists(true, "", "").to_string())
    }

    pub fn put_in_create(&self, body: &mut Object) {
        if self.generation == Generation::V2 {
            // Some classes of sandbox take no policy at all.
            body.remove("network_policy");
            if !self.is_open {
                body.insert("network_policy".into(), self.fields.clone().into());
            }
        } else {
            body.retain(|name, _| !V0_FIELDS.contains(&name.as_str()));
            body.extend(self.fields.clone().into_iter().filter(|(_, value)| is_truthy(value)));
            self.put_proxy(body);
        }
    }

    pub fn put_proxy(&self, body: &mut Object) {
        if let Some(url) = &self.outbound_proxy {
            body.insert("outboundProxyUrl".into(), url.as_str().into());
        }
    }
}
