//! Network rules in Daytona's words. With an egress proxy, its firewall lets a sandbox reach only that.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::Method;
use sandgate_policies::{HostPattern, Sandbox};
use serde_json::{Value, json};

use super::disguise::disguise;
use crate::daytona::api::{DaytonaRequest, Generation, text_in};
use crate::drivers::firewall::{Applied, Firewall, Rules};
use crate::wire::json::{self, Object, field, is_truthy, succeeded};
use crate::wire::{Response, copy_headers};
use crate::{Account, Call, Caller, Link, Network, NetworkRequest, Refusal, manage};

pub const V0_FIELDS: [&str; 4] = ["networkBlockAll", "networkAllowList", "domainAllowList", "outboundProxyUrl"];
const V2_FIELDS: [&str; 4] = ["block_all", "allow_cidrs", "allow_domains", "outbound_proxy"];
/// Where the rules that Daytona was last sent are kept.
const IN_FORCE: &str = "network";

/// The rules as one generation takes them.
#[derive(Clone)]
pub struct Policy {
    generation: Generation,
    fields: Object,
    is_open: bool,
    /// v0 puts this in the sandbox's environment. v2 would need it stored as a secret of the account's, behind TLS.
    outbound_proxy: Option<String>,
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
        Ok(Policy {
            generation: *self,
            fields: fields(*self, network, account)?.as_object().cloned().unwrap_or_default(),
            is_open: network.hosts.is_none(),
            outbound_proxy: network.proxy.as_ref().filter(|_| *self == Self::V0).map(|proxy| proxy.url()),
        })
    }

    fn record(policy: &Policy) -> Value {
        policy.fields.clone().into()
    }
}

fn fields(generation: Generation, network: &Network, account: &Account) -> Result<Value, Refusal> {
    let Some(hosts) = &network.hosts else {
        let open = generation.pick(
            json!({"networkBlockAll": false, "networkAllowList": "", "domainAllowList": ""}),
            json!({"block_all": false}),
        );
        return Ok(open);
    };
    let (addresses, mut names) = match &network.proxy {
        Some(proxy) => {
            let name = proxy.address.parse::<HostPattern>().ok().filter(|_| generation == Generation::V2);
            let addresses = proxy.ips.iter().filter(|ip| ip.is_ipv4()).map(|ip| format!("{ip}/32"));
            (addresses.collect(), split(name.as_slice()).1)
        }
        None if hosts.iter().any(|host| host.port().is_some()) => {
            account.gap("ports", "Daytona's firewall cannot limit a host to a port")?;
            split(hosts)
        }
        None => split(hosts),
    };
    Ok(match generation {
        Generation::V2 => {
            // Any list of names closes the name server, and also ports 80 and 443 of the listed addresses.
            let leaves_dns_open = names.is_empty() && !addresses.is_empty() && account.accept_gaps.contains("dns");
            json!({"block_all": true, "allow_cidrs": addresses, "allow_domains": (!leaves_dns_open).then(|| std::mem::take(&mut names))})
        }
        Generation::V0 if !names.is_empty() => {
            if !addresses.is_empty() {
                account.gap(
                    "addresses",
                    "Daytona's v0 API takes names or addresses but not both, so the addresses would be left out",
                )?;
            }
            json!({"domainAllowList": joined(&names), "networkAllowList": ""})
        }
        Generation::V0 if !addresses.is_empty() => {
            account.gap("dns", "with a list of addresses, Daytona's v0 API does not promise to stop name lookups, through which data can leave")?;
            json!({"networkAllowList": joined(&addresses), "domainAllowList": ""})
        }
        Generation::V0 => json!({"networkBlockAll": true, "networkAllowList": "", "domainAllowList": ""}),
    })
}

impl Policy {
    /// The entry to keep with a sandbox that has these rules.
    pub fn in_force(&self) -> (String, String) {
        (IN_FORCE.to_owned(), Generation::record(self).to_string())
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

    fn put_proxy(&self, body: &mut Object) {
        if let Some(url) = &self.outbound_proxy {
            body.insert("outboundProxyUrl".into(), url.as_str().into());
        }
    }

    /// A fork also needs a proxy credential of its own.
    pub async fn enforce(&self, link: &dyn Link, sandbox: &str, is_fork: bool) -> Result<(), Refusal> {
        let mut request = match self.generation {
            Generation::V0 => self.generation.about(Method::POST, sandbox, &["network-settings"]),
            Generation::V2 => self.generation.about(Method::PUT, sandbox, &["network-policy"]),
        };
        if is_fork {
            self.put_proxy(&mut request.body);
        }
        let reply = Value::from(json::object(&succeeded(self.send(link, request).await?).await?)?);
        if text_in(&reply, "status") == Some("failed") {
            return Err(Refusal::failed("Daytona could not apply the sandbox's network rules"));
        }
        Ok(())
    }

    /// Returns once these rules are in force, which in v2 can be some time after they were taken.
    pub async fn settle(&self, link: &dyn Link, sandbox: &str) -> Result<(), Refusal> {
        if link.sandboxes().secret(IN_FORCE) == Some(self.in_force().1) {
            return Ok(());
        }
        self.enforce(link, sandbox, true).await?;
        if self.generation == Generation::V0 {
            return Ok(());
        }
        for _ in 0..50 {
            let policy = self.generation.about(Method::GET, sandbox, &["network-policy"]).send(link).await?;
            if text_in(&json::object(&succeeded(policy).await?)?.into(), "status") == Some("applied") {
                return Ok(());
            }
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        Err(Refusal::failed("Daytona did not apply the sandbox's network rules within five seconds"))
    }

    /// v2 takes a change only with the tag of the policy that it replaces.
    async fn send(&self, link: &dyn Link, mut request: DaytonaRequest) -> Result<Response, Refusal> {
        if self.generation == Generation::V2 && !request.head.headers.contains_key("if-match") {
            let mut current = request.clone();
            current.head.method = Method::GET;
            let current = current.send(link).await?;
            if !current.status().is_success() {
                return Ok(current);
            }
            request.head.headers.extend(current.headers().get("etag").map(|tag| (http::header::IF_MATCH, tag.clone())));
        }
        request.body.extend(self.fields.clone());
        request.rewrite(link, async |reply| disguise(self.generation, link, reply).map(drop)).await
    }
}

pub fn update(request: DaytonaRequest, sandbox: Arc<Sandbox>, caller: &dyn Caller) -> Result<Call, Refusal> {
    let generation = request.generation();
    if request.path.last().is_some_and(|route| route != generation.pick("network-settings", "network-policy")) {
        return Err(request.unknown_route());
    }
    if generation == Generation::V0 {
        request.only(&[], &V0_FIELDS)?;
    }
    let rules = Rules::for_update(generation, request.body, &request.head, caller)?;
    Ok(rules.update(Vec::new(), async move |link, policy| {
        let route = generation.pick("network-settings", "network-policy");
        let mut change = generation.about(request.head.method.clone(), &sandbox.id, &[route]);
        copy_headers(&request.head.headers, &mut change.head.headers, &["if-match"]);
        let reply = policy.send(&*link, change).await?;
        Ok(Applied { secrets: [policy.in_force()].into(), ..Applied::from_http(reply) })
    }))
}

/// A stopped or paused sandbox may have rules that are older than today's policy. They change before it runs.
pub fn resume(request: DaytonaRequest, sandbox: Arc<Sandbox>, caller: &dyn Caller) -> Result<Call, Refusal> {
    let rules = Rules::for_existing(request.generation(), None, caller)?;
    Ok(Call::new(rules.intent(vec![manage("resume")]), async move |link| {
        let policy = rules.rendered;
        if link.sandboxes().secret(IN_FORCE) != Some(policy.in_force().1) {
            policy.enforce(&*link, &sandbox.id, false).await?;
        }
        link.sandboxes().network_applied(&rules.network).await?;
        link.sandboxes().store_secrets([policy.in_force()].into()).await?;
        request
            .rewrite(&*link, async |reply| {
                link.sandboxes().store_secrets(disguise(request.generation(), &*link, reply)?).await
            })
            .await
    }))
}

/// The IPv4 networks and the names. Daytona takes neither IPv6 nor a name without a dot, which so stay closed.
fn split(hosts: &[HostPattern]) -> (BTreeSet<String>, BTreeSet<String>) {
    let addresses = hosts.iter().filter_map(HostPattern::network).filter(|network| network.addr().is_ipv4());
    let names = hosts.iter().filter(|host| host.network().is_none()).map(|host| host.without_port().to_string());
    (addresses.map(|network| network.to_string()).collect(), names.filter(|name| name.contains('.')).collect())
}

fn joined(entries: &BTreeSet<String>) -> String {
    entries.iter().map(String::as_str).collect::<Vec<_>>().join(",")
}
