//! Network rules in Daytona's words. With an egress proxy, its firewall lets a sandbox reach only that.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::Method;
use sandgate_policies::{HostPattern, Sandbox};
use serde_json::{Value, json};

use super::disguise::disguise;
use crate::daytona::ask::{Ask, Generation, text_in};
use crate::wire::json::{self, Object, field, is_set, succeeded};
use crate::wire::{Response, copy_headers};
use crate::{Account, Call, Caller, Intent, Link, Network, NetworkRequest, Refusal, Restate, manage};

pub const V0_FIELDS: [&str; 4] = ["networkBlockAll", "networkAllowList", "domainAllowList", "outboundProxyUrl"];
const V2_FIELDS: [&str; 4] = ["block_all", "allow_cidrs", "allow_domains", "outbound_proxy"];
/// Where the rules that Daytona was last sent are kept.
const IN_FORCE: &str = "network";

pub struct Rules {
    generation: Generation,
    pub network: Network,
    fields: Object,
}

/// What the agent's own network settings ask for.
pub fn wish(generation: Generation, asked: &Object, account: &Account) -> Result<NetworkRequest, Refusal> {
    let [block, addresses, names, proxy] = generation.pick(V0_FIELDS, V2_FIELDS);
    if generation == Generation::V2 {
        let mut unknown = asked.keys().filter(|name| !V2_FIELDS.contains(&name.as_str()));
        unknown.try_for_each(|name| account.unknown_field(&format!("network_policy.{name}")))?;
    }
    if asked.get(proxy).is_some_and(is_set) {
        return Err(Refusal::forbidden(format!("{proxy} would open a way around the allowlist; leave it out")));
    }
    let list = |name| match generation {
        Generation::V2 => field::<Vec<String>>(asked, name),
        Generation::V0 => {
            let text = field::<String>(asked, name)?.filter(|text| !text.trim().is_empty());
            Ok(text.map(|text| text.split(',').map(|entry| entry.trim().to_owned()).collect()))
        }
    };
    let (addresses, names) = (list(addresses)?.filter(|list| !list.is_empty()), list(names)?);
    let is_closed = field(asked, block)? == Some(true) || addresses.is_some() || names.is_some();
    let only = is_closed.then(|| NetworkRequest::patterns(addresses.iter().chain(&names).flatten())).transpose()?;
    Ok(NetworkRequest { only, except: Vec::new() })
}

impl Rules {
    pub fn new(generation: Generation, network: Network, account: &Account) -> Result<Self, Refusal> {
        let Some(hosts) = &network.hosts else {
            let open = generation.pick(
                json!({"networkBlockAll": false, "networkAllowList": "", "domainAllowList": ""}),
                json!({"block_all": false}),
            );
            return Ok(Self::of(generation, network, open));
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
        let fields = match generation {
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
        };
        Ok(Self::of(generation, network, fields))
    }

    fn of(generation: Generation, network: Network, fields: Value) -> Self {
        Self { generation, network, fields: fields.as_object().cloned().unwrap_or_default() }
    }

    pub fn record(&self) -> Value {
        self.fields.clone().into()
    }

    /// The entry to keep with a sandbox that has these rules.
    pub fn in_force(&self) -> (String, String) {
        (IN_FORCE.to_owned(), self.record().to_string())
    }

    pub fn put_in_create(&self, body: &mut Object) {
        if self.generation == Generation::V2 {
            // Some classes of sandbox take no policy at all.
            body.remove("network_policy");
            body.extend(self.network.hosts.as_ref().map(|_| ("network_policy".into(), self.record())));
        } else {
            body.retain(|name, _| !V0_FIELDS.contains(&name.as_str()));
            body.extend(
                self.fields.clone().into_iter().filter(|(_, value)| is_set(value)).chain(self.outbound_proxy()),
            );
        }
    }

    /// v0 puts this in the sandbox's environment. v2 would need it stored as a secret of the account's, behind TLS.
    fn outbound_proxy(&self) -> Option<(String, Value)> {
        let proxy = self.network.proxy.as_ref().filter(|_| self.generation == Generation::V0)?;
        Some(("outboundProxyUrl".into(), proxy.url().into()))
    }

    /// A fork also needs a proxy credential of its own.
    pub async fn enforce(&self, link: &dyn Link, sandbox: &str, is_fork: bool) -> Result<(), Refusal> {
        let mut ask = match self.generation {
            Generation::V0 => self.generation.about(Method::POST, sandbox, &["network-settings"]),
            Generation::V2 => self.generation.about(Method::PUT, sandbox, &["network-policy"]),
        };
        ask.body.extend(self.outbound_proxy().filter(|_| is_fork));
        let reply = Value::from(json::object(&succeeded(self.send(link, ask).await?).await?)?);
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
    async fn send(&self, link: &dyn Link, mut ask: Ask) -> Result<Response, Refusal> {
        if self.generation == Generation::V2 && !ask.head.headers.contains_key("if-match") {
            let mut current = ask.clone();
            current.head.method = Method::GET;
            let current = current.send(link).await?;
            if !current.status().is_success() {
                return Ok(current);
            }
            ask.head.headers.extend(current.headers().get("etag").map(|tag| (http::header::IF_MATCH, tag.clone())));
        }
        ask.body.extend(self.fields.clone());
        ask.rewrite(link, async |reply| disguise(self.generation, link, reply).map(drop)).await
    }

    async fn applied(&self, link: &dyn Link) -> Result<(), Refusal> {
        link.sandboxes().network_applied(&self.network).await?;
        link.sandboxes().store_secrets([self.in_force()].into()).await
    }
}

pub fn update(ask: Ask, sandbox: Arc<Sandbox>, caller: &dyn Caller) -> Result<Call, Refusal> {
    let (account, generation) = (caller.account()?, ask.generation);
    if ask.path.last().is_some_and(|route| route != generation.pick("network-settings", "network-policy")) {
        return Err(ask.unknown());
    }
    if generation == Generation::V0 {
        ask.only(&[], &V0_FIELDS)?;
    }
    let wish =
        ask.head.extensions.get::<Restate>().is_none().then(|| wish(generation, &ask.body, &account)).transpose()?;
    let rules = Rules::new(generation, caller.network(wish)?, &account)?;
    let intent = Intent { operations: vec![manage("set-network")], network: Some(rules.record()), input: None };
    Ok(Call::new(intent, async move |link| {
        let mut own = generation.about(
            ask.head.method.clone(),
            &sandbox.id,
            &[generation.pick("network-settings", "network-policy")],
        );
        copy_headers(&ask.head.headers, &mut own.head.headers, &["if-match"]);
        let reply = rules.send(&*link, own).await?;
        if reply.status().is_success() {
            rules.applied(&*link).await?;
        }
        Ok(reply)
    }))
}

/// A stopped or paused sandbox may have rules that are older than today's policy. They change before it runs.
pub fn resume(ask: Ask, sandbox: Arc<Sandbox>, caller: &dyn Caller) -> Result<Call, Refusal> {
    let rules = Rules::new(ask.generation, caller.network(None)?, &*caller.account()?)?;
    let intent = Intent { operations: vec![manage("resume")], network: Some(rules.record()), input: None };
    Ok(Call::new(intent, async move |link| {
        if link.sandboxes().secret(IN_FORCE) != Some(rules.in_force().1) {
            rules.enforce(&*link, &sandbox.id, false).await?;
        }
        rules.applied(&*link).await?;
        ask.rewrite(&*link, async |reply| {
            link.sandboxes().store_secrets(disguise(ask.generation, &*link, reply)?).await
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
