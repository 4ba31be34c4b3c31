//! Network rules in E2B's words. There, an allow beats a deny, and an empty list restricts nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::Method;
use sandgate_policies::Sandbox;
use serde_json::{Value, json};

use super::api::{self, ControlRequest};
use super::paused;
use crate::drivers::firewall::{self, Applied, Firewall, Rules};
use crate::wire::json::{self, Object, field, is_present};
use crate::{Account, Call, Caller, Link, Network, NetworkRequest, Refusal, account_wide};

const EVERYWHERE: &str = "0.0.0.0/0";
/// The fields that the gateway writes itself.
pub const FILTERS: [&str; 5] = ["allowOut", "denyOut", "dnsServers", "egressProxy", "allow_internet_access"];
/// Where the agent's header-injection rules are kept, since every update replaces them too.
pub const HEADER_RULES: &str = "rules";

pub struct E2bFirewall;

impl Firewall for E2bFirewall {
    type Settings = Object;
    type Rendered = Object;

    fn parse(&self, settings: Object, account: &Account) -> Result<NetworkRequest, Refusal> {
        const OTHERS: [&str; 5] =
            ["allowPublicTraffic", "exposeLocalhostPorts", "maskRequestHost", "httpsPorts", HEADER_RULES];
        for name in settings.keys().filter(|name| !FILTERS.contains(&name.as_str()) && !OTHERS.contains(&name.as_str()))
        {
            account.unknown_field(&format!("network.{name}"))?;
        }
        if let Some(name) =
            ["dnsServers", "egressProxy"].into_iter().find(|name| settings.get(*name).is_some_and(is_present))
        {
            return Err(Refusal::forbidden(format!(
                "network.{name} would open a way around the allowlist; leave it out"
            )));
        }
        let list = |name| field::<Vec<String>>(&settings, name).map(Option::unwrap_or_default);
        let (allow, deny) = (list("allowOut")?, list("denyOut")?);
        let closed =
            field(&settings, "allow_internet_access")? == Some(false) || deny.iter().any(|rule| rule == EVERYWHERE);
        Ok(match closed || (deny.is_empty() && !allow.is_empty()) {
            true if allow.iter().any(|rule| rule == EVERYWHERE) => NetworkRequest::default(),
            true => NetworkRequest { only: Some(NetworkRequest::patterns(&allow)?), except: Vec::new() },
            false => NetworkRequest { only: None, except: NetworkRequest::patterns(&deny)? },
        })
    }

    fn render(&self, network: &Network, account: &Account) -> Result<Object, Refusal> {
        let socks = network.proxy.as_ref().filter(|_| uses_socks(account).unwrap_or_default());
        let mut fields = Object::new();
        if let Some(hosts) = &network.hosts {
            // Without SOCKS5, a host that the firewall allowed could be reached around the proxy.
            let hosts = if network.proxy.is_some() && socks.is_none() { &[] } else { hosts.as_slice() };
            let has_names = hosts.iter().any(|host| host.network().is_none());
            if network.proxy.is_none() {
                if hosts.iter().any(|host| host.port().is_some()) {
                    account.gap("ports", "E2B's firewall cannot limit a host to a port")?;
                }
                if has_names {
                    account.gap(
                        "dns",
                        "allowing a name at E2B also opens its name server, through which data can leave",
                    )?;
                }
            } else if has_names && !account.accept_gaps.contains("dns") {
                // The proxy checks ports and looks names up, so the sandbox needs no name server.
                fields.insert("dnsServers".into(), json!([]));
            }
            let proxy = network.proxy.iter().flat_map(|proxy| &proxy.ips).map(ToString::to_string);
            let allowed: BTreeSet<_> = hosts.iter().map(|host| host.without_port().to_string()).chain(proxy).collect();
            fields.extend([("allowOut".into(), json!(allowed)), ("denyOut".into(), json!([EVERYWHERE]))]);
        } else if !network.requested.except.is_empty() {
            fields.insert("denyOut".into(), json!(network.requested.except));
        }
        if let Some(proxy) = socks {
            let proxy = json!({"address": proxy.address, "username": proxy.username, "password": proxy.password});
            fields.insert("egressProxy".into(), proxy);
        }
        Ok(fields)
    }

    fn record(fields: &Object) -> Value {
        let mut record = Value::from(fields.clone());
        json::hide(&mut record, &["username", "password"]);
        record
    }
}

/// Whether E2B itself sends a sandbox's traffic to the proxy. It refuses that unless it has enabled it for the team.
pub fn uses_socks(account: &Account) -> Result<bool, Refusal> {
    Ok(account.choice("egress", &[("address", false), ("socks5", true)])?.unwrap_or_default())
}

pub fn header_rules(settings: &Object) -> Option<String> {
    settings.get(HEADER_RULES).filter(|rules| is_present(rules)).map(Value::to_string)
}

pub async fn update(request: ControlRequest, sandbox: Arc<Sandbox>, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let asked = header_rules(&request.body);
    let also = asked.iter().map(|_| account_wide("update with network.rules")).collect();
    let is_restated = firewall::is_restated(&request.head);
    let header_rules = if is_restated { caller.secret(HEADER_RULES).await? } else { asked };
    let rules = Rules::for_update(E2bFirewall, request.body, &request.head, caller)?;
    Ok(rules.update(also, async move |link, fields| {
        let reply = put(&sandbox.id, &fields, header_rules.as_deref()).send(&*link).await?;
        if is_restated && paused::is_not_running(&reply) {
            return paused::defer(&*link, &sandbox.id, &fields).await;
        }
        let secrets = [(HEADER_RULES.to_owned(), header_rules.unwrap_or_default()), paused::nothing_deferred()].into();
        Ok(Applied { secrets, ..Applied::from_http(reply) })
    }))
}

/// Gives a sandbox these rules on the way to something else.
pub async fn enforce(link: &dyn Link, sandbox: &str, fields: &Object) -> Result<(), Refusal> {
    put(sandbox, fields, link.sandboxes().secret(HEADER_RULES).as_deref()).fetch(link).await.map(drop)
}

fn put(sandbox: &str, fields: &Object, header_rules: Option<&str>) -> ControlRequest {
    let mut request = api::internal(Method::PUT, &["sandboxes", sandbox, "network"]);
    request.body.clone_from(fields);
    if let Some(rules) = header_rules.and_then(|rules| serde_json::from_str::<Value>(rules).ok()) {
        request.set(HEADER_RULES, rules);
    }
    request
}
