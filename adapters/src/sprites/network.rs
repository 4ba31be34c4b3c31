//! Network rules in Fly's words: domains to allow and deny, of which the most specific wins. No rules allow everything.

use sandgate_policies::HostPattern;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::wire::Body;
use crate::wire::ask::Ask;
use crate::{Account, Call, Caller, Intent, Network, NetworkRequest, Refusal, Restate, manage};

pub struct Rules {
    pub network: Network,
    pub list: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    domain: Option<String>,
    action: Option<String>,
    include: Option<String>,
}

impl Rules {
    pub fn new(network: Network, account: &Account) -> Result<Self, Refusal> {
        if network.proxy.is_some() {
            return Err(Refusal::forbidden(format!(
                "a sprite's firewall cannot let it reach the egress proxy, which has no name. An operator can do \
                 without it by egress_proxy = false under [providers.{}]",
                account.name
            )));
        }
        let (action, domains, otherwise) = match &network.hosts {
            None if network.wish.except.is_empty() => return Ok(Self { network, list: json!([]) }),
            None => ("deny", names(&network.wish.except), "allow"),
            Some(hosts) => {
                if hosts.iter().any(|host| host.port().is_some() && host.network().is_none()) {
                    account.gap("ports", "a sprite's firewall cannot limit a host to a port")?;
                }
                ("allow", names(hosts), "deny")
            }
        };
        let rule = |domain: &str, action| json!({"domain": domain, "action": action});
        let list = domains.iter().map(|domain| rule(domain, action)).chain([rule("*", otherwise)]).collect();
        Ok(Self { network, list })
    }
}

/// Under any rules, a sprite reaches no address that it did not get by a name.
fn names(hosts: &[HostPattern]) -> Vec<String> {
    hosts.iter().filter(|host| host.network().is_none()).map(|host| host.without_port().to_string()).collect()
}

pub async fn update(ask: Ask, body: Body, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let mut ask = ask.with_query(&[])?.with_body(body, &["rules"]).await?;
    let wish = ask.head.extensions.get::<Restate>().is_none().then(|| wish(ask.value("rules")?)).transpose()?;
    let Rules { network, list } = Rules::new(caller.network(wish)?, &*caller.account()?)?;
    ask.set("rules", list.clone());
    let intent = Intent { operations: vec![manage("set-network")], network: Some(list), input: None };
    Ok(Call::new(intent, async move |link| {
        let reply = ask.relay(&*link).await?;
        if reply.status().is_success() {
            link.sandboxes().network_applied(&network).await?;
        }
        Ok(reply)
    }))
}

fn wish(rules: Vec<Rule>) -> Result<NetworkRequest, Refusal> {
    let (mut allowed, mut denied, mut is_open) = (Vec::new(), Vec::new(), rules.is_empty());
    for rule in rules {
        match (rule.domain, rule.action.as_deref(), rule.include) {
            (Some(all), Some(action @ ("allow" | "deny")), None) if all == "*" => is_open = action == "allow",
            (Some(domain), Some("allow"), None) => allowed.push(domain),
            (Some(domain), Some("deny"), None) => denied.push(domain),
            _ => {
                return Err(Refusal::forbidden(
                    "a rule has to allow or deny a domain: a preset could widen the network",
                ));
            }
        }
    }
    Ok(NetworkRequest {
        only: (!is_open).then(|| NetworkRequest::patterns(&allowed)).transpose()?,
        except: NetworkRequest::patterns(&denied)?,
    })
}
