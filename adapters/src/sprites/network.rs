//! Network rules in Fly's words: domains to allow and deny, of which the most specific wins. No rules allow everything.

use sandgate_policies::HostPattern;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::drivers::firewall::{Applied, Firewall, Rules};
use crate::wire::Body;
use crate::wire::rest::JsonRequest;
use crate::{Account, Call, Caller, Network, NetworkRequest, Refusal};

pub struct SpritesFirewall;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    domain: Option<String>,
    action: Option<String>,
    include: Option<String>,
}

impl Firewall for SpritesFirewall {
    type Settings = Vec<Rule>;
    type Rendered = Value;

    fn parse(&self, rules: Vec<Rule>, _: &Account) -> Result<NetworkRequest, Refusal> {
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
        let only = (!is_open).then(|| NetworkRequest::patterns(&allowed)).transpose()?;
        Ok(NetworkRequest { only, except: NetworkRequest::patterns(&denied)? })
    }

    fn render(&self, network: &Network, account: &Account) -> Result<Value, Refusal> {
        if network.proxy.is_some() {
            return Err(Refusal::forbidden(format!(
                "a sprite's firewall cannot let it reach the egress proxy, which has no name. An operator can do \
                 without it by egress_proxy = false under [providers.{}]",
                account.name
            )));
        }
        let (action, domains, otherwise) = match &network.hosts {
            None if network.requested.except.is_empty() => return Ok(json!([])),
            None => ("deny", names(&network.requested.except), "allow"),
            Some(hosts) => {
                if hosts.iter().any(|host| host.port().is_some() && host.network().is_none()) {
                    account.gap("ports", "a sprite's firewall cannot limit a host to a port")?;
                }
                ("allow", names(hosts), "deny")
            }
        };
        let rule = |domain: &str, action| json!({"domain": domain, "action": action});
        Ok(domains.iter().map(|domain| rule(domain, action)).chain([rule("*", otherwise)]).collect())
    }

    fn record(list: &Value) -> Value {
        list.clone()
    }
}

/// Under any rules, a sprite reaches no address that it did not get by a name.
fn names(hosts: &[HostPattern]) -> Vec<String> {
    hosts.iter().filter(|host| host.network().is_none()).map(|host| host.without_port().to_string()).collect()
}

pub async fn update(request: JsonRequest, body: Body, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let mut request = request.with_query(&[])?.with_body(body, &["rules"]).await?;
    let rules = Rules::for_update(SpritesFirewall, request.get_or_default("rules")?, &request.head, caller)?;
    Ok(rules.update(Vec::new(), async move |link, list| {
        request.set("rules", list);
        request.send(&*link).await.map(Applied::from_http)
    }))
}
