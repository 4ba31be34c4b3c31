//! Network rules in Vercel's words. A sandbox has rules for its future sessions, and the running session has its own.

use http::Method;
use serde_json::{Value, json};

use super::sandboxes::disguise;
use super::{SANDBOXES, confine, own_query};
use crate::drivers::firewall::{Applied, Firewall, Rules};
use crate::wire::encode;
use crate::wire::json::{Object, answer, field, is_present, only_fields, text};
use crate::wire::rest::{JsonRequest, api_request};
use crate::{Account, Call, Caller, Link, Network, NetworkRequest, Refusal};

pub struct VercelFirewall;

impl Firewall for VercelFirewall {
    type Settings = Value;
    type Rendered = Value;

    fn parse(&self, asked: Value, account: &Account) -> Result<NetworkRequest, Refusal> {
        let Value::Object(asked) = asked else { return Err(Refusal::invalid("networkPolicy must be an object")) };
        only_fields(&asked, "networkPolicy.", &["mode", "allow", "subnets"], account)?;
        match field::<String>(&asked, "mode")?.as_deref() {
            Some("allow-all") => return Ok(NetworkRequest::default()),
            Some("deny-all") => return Ok(NetworkRequest::off()),
            Some(_) => return Err(Refusal::invalid("networkPolicy.mode must be allow-all or deny-all")),
            None => {}
        }
        let names: Vec<String> = match asked.get("allow") {
            Some(Value::Object(rules)) if rules.values().any(is_present) => {
                return Err(Refusal::forbidden(
                    "a network rule that transforms, forwards or answers requests is not accepted",
                ));
            }
            Some(Value::Object(rules)) => rules.keys().cloned().collect(),
            _ => field(&asked, "allow")?.unwrap_or_default(),
        };
        let subnets: Object = field(&asked, "subnets")?.unwrap_or_default();
        let list = |name| field::<Vec<String>>(&subnets, name).map(Option::unwrap_or_default);
        let only = match names.iter().any(|name| name == "*") {
            true => None,
            false => Some(NetworkRequest::patterns(names.iter().chain(&list("allow")?))?),
        };
        Ok(NetworkRequest { only, except: NetworkRequest::patterns(&list("deny")?)? })
    }

    fn render(&self, network: &Network, account: &Account) -> Result<Value, Refusal> {
        Ok(match network.firewall(account)? {
            None if network.requested.except.is_empty() => json!({"mode": "allow-all"}),
            None => json!({"allow": ["*"], "subnets": {"deny": network.requested.except}}),
            Some(hosts) if hosts.is_empty() => json!({"mode": "deny-all"}),
            Some(hosts) => {
                let names: Vec<_> = hosts.iter().filter(|host| host.network().is_none()).collect();
                let subnets: Vec<_> = hosts.iter().filter_map(|host| Some(host.network()?.to_string())).collect();
                json!({"allow": names, "subnets": {"allow": subnets}})
            }
        })
    }

    fn record(policy: &Value) -> Value {
        policy.clone()
    }
}

/// Once the sandbox has these rules, as `updated` says, gives them to its session too.
pub async fn reach_session(link: &dyn Link, rules: &Rules<VercelFirewall>, updated: &Value) -> Result<(), Refusal> {
    let has_ended = matches!(text(updated, "/sandbox/status"), Some("stopped" | "failed" | "aborted"));
    if let Some(session) = text(updated, "/sandbox/currentSessionId").filter(|_| !has_ended) {
        let path = format!("{SANDBOXES}/sessions/{}/network-policy{}", encode(session), own_query(link.account())?);
        answer(link.send(api_request(link, Method::POST, &path, Some(rules.rendered.clone()))?).await?).await?;
    }
    link.sandboxes().network_applied(&rules.network).await
}

/// The sandbox gets the rules too, so that the gateway's record of them stays true after a resume.
pub fn update_session(mut request: JsonRequest, id: String, caller: &dyn Caller) -> Result<Call, Refusal> {
    let rules = Rules::for_existing(VercelFirewall, Some(std::mem::take(&mut request.body).into()), caller)?;
    confine(&mut request, caller, &[], &[])?;
    Ok(rules.update(Vec::new(), async move |link, policy| {
        request.body = policy.as_object().cloned().unwrap_or_default();
        let reply = request.send(&*link).await?;
        if reply.status().is_success() {
            let path = format!("{SANDBOXES}/{}{}", encode(&id), own_query(link.account())?);
            let update = api_request(&*link, Method::PATCH, &path, Some(json!({"networkPolicy": policy})))?;
            answer(link.send(update).await?).await?;
        }
        disguise(&*link, &id, reply).await.map(Applied::from_http)
    }))
}
