//! Network rules in Microsandbox's words. The first rule that matches wins, and a name can be looked up only if one allows it.

use sandgate_policies::HostPattern;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::drivers::firewall::Firewall;
use crate::wire::json::{Object, field, is_present};
use crate::{Account, Network, NetworkRequest, Refusal};

#[derive(Deserialize)]
struct Policy {
    default_egress: String,
    rules: Vec<Rule>,
}

#[derive(Deserialize)]
struct Rule {
    direction: String,
    destination: Destination,
    ports: Vec<Ports>,
    action: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Destination {
    Any,
    Cidr(String),
    Domain(String),
    DomainSuffix(String),
    Group(String),
}

#[derive(Deserialize)]
struct Ports {
    start: u16,
    end: u16,
}

pub struct MicrosandboxFirewall;

impl Firewall for MicrosandboxFirewall {
    type Settings = Object;
    type Rendered = Value;

    /// A deny wins over an allow, in whichever order they come.
    fn parse(&self, asked: Object, account: &Account) -> Result<NetworkRequest, Refusal> {
        // A secret can name one that is stored in the account.
        if asked.get("secrets").and_then(|secrets| secrets.get("entries")).is_some_and(is_present) {
            account.unknown_field("network.secrets")?;
        }
        if field(&asked, "enabled")? == Some(false) {
            return Ok(NetworkRequest::off());
        }
        let Some(policy) = field::<Policy>(&asked, "policy")? else { return Ok(NetworkRequest::default()) };
        let (mut is_open, mut only, mut except) = (policy.default_egress == "allow", Vec::new(), Vec::new());
        for Rule { destination, ports, action, .. } in
            policy.rules.into_iter().filter(|rule| rule.direction != "ingress")
        {
            let is_allow = action == "allow";
            let host = match destination {
                Destination::Cidr(host) | Destination::Domain(host) => host,
                Destination::DomainSuffix(domain) => format!("*.{}", domain.trim_start_matches('.')),
                // Such as the host's name server. Only policy can grant these.
                Destination::Group(group) if is_allow && group != "public" => continue,
                Destination::Group(_) | Destination::Any if is_allow && ports.is_empty() => {
                    is_open = true;
                    continue;
                }
                _ => {
                    return Err(Refusal::invalid(
                        "a network rule that denies, or that has ports, must name a host or range",
                    ));
                }
            };
            if ports.iter().any(|ports| ports.start != ports.end) {
                return Err(Refusal::invalid("a network rule takes single ports, not ranges"));
            }
            let with_ports: Vec<_> = ports.iter().map(|ports| format!("{host}:{}", ports.start)).collect();
            if is_allow { &mut only } else { &mut except }.extend(if ports.is_empty() {
                vec![host]
            } else {
                with_ports
            });
        }
        Ok(NetworkRequest {
            only: (!is_open).then(|| NetworkRequest::patterns(&only)).transpose()?,
            except: NetworkRequest::patterns(&except)?,
        })
    }

    fn render(&self, network: &Network, _: &Account) -> Result<Value, Refusal> {
        let rules = match (&network.hosts, &network.proxy) {
            (None, _) => {
                let denied = network.requested.except.iter().map(|host| rule("deny", destination(host), host.port()));
                let open = [
                    rule("allow", json!({"group": "public"}), None),
                    rule("allow", json!({"group": "host"}), Some(53)),
                ];
                denied.chain(open).chain(network.proxy.iter().flat_map(to_proxy)).collect()
            }
            (Some(_), Some(proxy)) => to_proxy(proxy),
            (Some(hosts), None) => allowing(hosts),
        };
        Ok(json!({"default_egress": "deny", "default_ingress": "deny", "rules": rules}))
    }

    fn record(policy: &Value) -> Value {
        policy.clone()
    }
}

fn to_proxy(proxy: &crate::Proxy) -> Vec<Value> {
    let named = proxy.address.parse::<HostPattern>().ok();
    let port = named.as_ref().and_then(HostPattern::port);
    let addresses = proxy.ips.iter().map(|ip| json!({"cidr": ipnet::IpNet::from(*ip).to_string()}));
    addresses
        .chain(named.as_ref().filter(|host| host.network().is_none()).map(destination))
        .map(|to| rule("allow", to, port))
        .collect()
}

/// A suffix there matches the domain itself too, and `*.domain` here does not. So each comes after a rule that denies its
/// domain, which in turn comes after every rule that could allow that domain.
fn allowing(hosts: &[HostPattern]) -> Vec<Value> {
    let mut hosts: Vec<_> = hosts.iter().map(|host| (below(host), host)).collect();
    hosts.sort_by_key(|(domain, _)| domain.as_ref().map(String::len));
    let rules = |(domain, host): (Option<String>, &HostPattern)| {
        let itself = domain.map(|domain| rule("deny", json!({"domain": domain}), None));
        itself.into_iter().chain([rule("allow", destination(host), host.port())])
    };
    hosts.into_iter().flat_map(rules).collect()
}

fn below(host: &HostPattern) -> Option<String> {
    host.without_port().to_string().strip_prefix("*.").map(str::to_owned)
}

fn destination(host: &HostPattern) -> Value {
    match (host.network(), below(host)) {
        (Some(range), _) => json!({"cidr": range.to_string()}),
        (_, Some(domain)) => json!({"domain_suffix": domain}),
        _ => json!({"domain": host.without_port()}),
    }
}

fn rule(action: &str, destination: Value, port: Option<u16>) -> Value {
    let ports: Vec<_> = port.iter().map(|port| json!({"start": port, "end": port})).collect();
    json!({"direction": "egress", "destination": destination, "protocols": [], "ports": ports, "action": action})
}
