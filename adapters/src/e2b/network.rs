//! Network rules in E2B's words. There, an allow beats a deny, and an empty list restricts nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::Method;
use sandgate_policies::{Operation, Sandbox};
use serde_json::{Value, json};

use super::control::{Control, api_request};
use crate::wire::ask::is_set;
use crate::wire::json::{Object, field, succeeded};
use crate::wire::{encode, relay};
use crate::{Account, Call, Caller, Intent, Link, Network, NetworkRequest, Refusal, Restate};

const EVERYWHERE: &str = "0.0.0.0/0";
/// The fields that the gateway writes itself.
pub const FILTERS: [&str; 5] = ["allowOut", "denyOut", "dnsServers", "egressProxy", "allow_internet_access"];
/// Where the agent's header-injection rules are kept, since every update replaces them too.
pub const HEADER_RULES: &str = "rules";

pub struct Rules {
    pub network: Network,
    pub fields: Object,
}

/// What the agent's own network settings ask for.
pub fn wish(asked: &Object, internet: Option<bool>, account: &Account) -> Result<NetworkRequest, Refusal> {
    const OTHERS: [&str; 5] =
        ["allowPublicTraffic", "exposeLocalhostPorts", "maskRequestHost", "httpsPorts", HEADER_RULES];
    let mut unknown = asked.keys().filter(|name| !FILTERS.contains(&name.as_str()) && !OTHERS.contains(&name.as_str()));
    unknown.try_for_each(|name| account.unknown_field(&format!("network.{name}")))?;
    if let Some(name) = ["dnsServers", "egressProxy"].into_iter().find(|name| asked.get(*name).is_some_and(is_set)) {
        return Err(Refusal::forbidden(format!("network.{name} would open a way around the allowlist; leave it out")));
    }
    let list = |name| field::<Vec<String>>(asked, name).map(Option::unwrap_or_default);
    let (allow, deny) = (list("allowOut")?, list("denyOut")?);
    let closed = internet == Some(false)
        || field(asked, "allow_internet_access")? == Some(false)
        || deny.iter().any(|rule| rule == EVERYWHERE);
    Ok(match closed || (deny.is_empty() && !allow.is_empty()) {
        true if allow.iter().any(|rule| rule == EVERYWHERE) => NetworkRequest::default(),
        true => NetworkRequest { only: Some(NetworkRequest::patterns(&allow)?), except: Vec::new() },
        false => NetworkRequest { only: None, except: NetworkRequest::patterns(&deny)? },
    })
}

pub fn header_rules(asked: &Object) -> Option<String> {
    asked.get(HEADER_RULES).filter(|rules| is_set(rules)).map(Value::to_string)
}

impl Rules {
    pub fn new(network: Network, account: &Account) -> Result<Self, Refusal> {
        let mut fields = Object::new();
        if let Some(hosts) = &network.hosts {
            let names = hosts.iter().any(|host| host.network().is_none());
            match &network.proxy {
                // The proxy checks ports and looks names up, so the sandbox needs no name server.
                Some(_) if names && !account.accept_gaps.contains("dns") => {
                    drop(fields.insert("dnsServers".into(), json!([])))
                }
                Some(_) => {}
                None => {
                    if hosts.iter().any(|host| host.port().is_some()) {
                        account.gap("ports", "E2B's firewall cannot limit a host to a port")?;
                    }
                    if names {
                        account.gap(
                            "dns",
                            "allowing a name at E2B also opens its name server, through which data can leave",
                        )?;
                    }
                }
            }
            let proxy = network.proxy.iter().flat_map(|proxy| &proxy.ips).map(ToString::to_string);
            let allowed: BTreeSet<_> = hosts.iter().map(|host| host.without_port().to_string()).chain(proxy).collect();
            fields.extend([("allowOut".into(), json!(allowed)), ("denyOut".into(), json!([EVERYWHERE]))]);
        } else if !network.wish.except.is_empty() {
            fields.insert("denyOut".into(), json!(network.wish.except));
        }
        if let Some(proxy) = &network.proxy {
            fields.insert(
                "egressProxy".into(),
                json!({"address": proxy.address, "username": proxy.username, "password": proxy.password}),
            );
        }
        Ok(Self { network, fields })
    }

    pub fn record(&self) -> Value {
        let mut fields = self.fields.clone();
        fields
            .extend(self.network.proxy.as_ref().map(|proxy| ("egressProxy".into(), json!({"address": proxy.address}))));
        fields.into()
    }

    pub async fn enforce(&self, link: &dyn Link, sandbox: &str) -> Result<(), Refusal> {
        succeeded(self.send(link, sandbox, link.sandboxes().secret(HEADER_RULES)).await?).await.map(drop)
    }

    async fn send(
        &self,
        link: &dyn Link,
        sandbox: &str,
        header_rules: Option<String>,
    ) -> Result<crate::wire::Response, Refusal> {
        let mut fields = self.fields.clone();
        fields
            .extend(header_rules.and_then(|rules| Some((HEADER_RULES.to_owned(), serde_json::from_str(&rules).ok()?))));
        link.send(api_request(link, Method::PUT, &format!("/sandboxes/{}/network", encode(sandbox)), Some(&fields))?)
            .await
    }
}

pub async fn update(control: Control, sandbox: Arc<Sandbox>, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let account = caller.account()?;
    let asked = header_rules(&control.body);
    let mut operations = vec![Operation::ManageSandbox { verb: "set-network".into() }];
    operations.extend(asked.as_ref().map(|_| Operation::ManageProvider { route: "update with network.rules".into() }));
    let (wish, header_rules) = match control.head.extensions.get::<Restate>() {
        Some(Restate) => (None, caller.secret(HEADER_RULES).await?),
        None => (Some(wish(&control.body, None, &account)?), asked),
    };
    let rules = Rules::new(caller.network(wish)?, &account)?;
    Ok(Call::new(Intent { operations, network: Some(rules.record()), input: None }, async move |link| {
        let reply = rules.send(&*link, &sandbox.id, header_rules.clone()).await?;
        if reply.status().is_success() {
            link.sandboxes().network_applied(&rules.network).await?;
            link.sandboxes()
                .store_secrets([(HEADER_RULES.to_owned(), header_rules.unwrap_or_default())].into())
                .await?;
        }
        Ok(relay(reply, &[]))
    }))
}
