//! Network rules in Vercel's words. A sandbox has rules for its future sessions, and the running session has its own.

use http::Method;
use serde_json::{Value, json};

use super::sandboxes::disguise;
use super::{SANDBOXES, confine, own_query};
use crate::wire::ask::{Ask, answer, api, is_set, only_fields, text};
use crate::wire::encode;
use crate::wire::json::{Object, field};
use crate::{Account, Call, Caller, Intent, Link, Network, NetworkRequest, Refusal, manage};

pub struct Rules {
    pub network: Network,
    pub policy: Value,
}

impl Rules {
    /// With whether the agent asked for network access in so many words.
    pub fn for_new(asked: Option<Value>, caller: &dyn Caller) -> Result<(Self, bool), Refusal> {
        let account = caller.account()?;
        let wish = asked.map(|asked| wish(asked, &account)).transpose()?;
        let asks_for_network = wish.as_ref().is_some_and(|wish| *wish != NetworkRequest::off());
        Ok((Self::new(caller.new_network(wish)?, &account)?, asks_for_network))
    }

    pub fn for_running(asked: Option<Value>, caller: &dyn Caller) -> Result<Self, Refusal> {
        let account = caller.account()?;
        Self::new(caller.network(asked.map(|asked| wish(asked, &account)).transpose()?)?, &account)
    }

    fn new(network: Network, account: &Account) -> Result<Self, Refusal> {
        let policy = match network.firewall(account)? {
            None if network.wish.except.is_empty() => json!({"mode": "allow-all"}),
            None => json!({"allow": ["*"], "subnets": {"deny": network.wish.except}}),
            Some(hosts) if hosts.is_empty() => json!({"mode": "deny-all"}),
            Some(hosts) => {
                let names: Vec<_> = hosts.iter().filter(|host| host.network().is_none()).collect();
                let subnets: Vec<_> = hosts.iter().filter_map(|host| Some(host.network()?.to_string())).collect();
                json!({"allow": names, "subnets": {"allow": subnets}})
            }
        };
        Ok(Self { network, policy })
    }

    /// Once the sandbox has these rules, as `updated` says, gives them to its session too.
    pub async fn reach_session(&self, link: &dyn Link, updated: &Value) -> Result<(), Refusal> {
        let has_ended = matches!(text(updated, "/sandbox/status"), Some("stopped" | "failed" | "aborted"));
        if let Some(session) = text(updated, "/sandbox/currentSessionId").filter(|_| !has_ended) {
            let path = format!("{SANDBOXES}/sessions/{}/network-policy{}", encode(session), own_query(link.account())?);
            answer(link.send(api(link, Method::POST, &path, Some(self.policy.clone()))?).await?).await?;
        }
        link.sandboxes().network_applied(&self.network).await
    }
}

/// The sandbox gets the rules too, so that the gateway's record of them stays true after a resume.
pub fn update_session(mut ask: Ask, id: String, caller: &dyn Caller) -> Result<Call, Refusal> {
    let rules = Rules::for_running(Some(std::mem::take(&mut ask.body).into()), caller)?;
    confine(&mut ask, caller, &[], &[])?;
    ask.body = rules.policy.as_object().cloned().unwrap_or_default();
    let intent = Intent { operations: vec![manage("set-network")], network: Some(rules.policy.clone()), input: None };
    Ok(Call::new(intent, async move |link| {
        let reply = ask.send(&*link).await?;
        if reply.status().is_success() {
            let path = format!("{SANDBOXES}/{}{}", encode(&id), own_query(link.account())?);
            let update = api(&*link, Method::PATCH, &path, Some(json!({"networkPolicy": rules.policy})))?;
            answer(link.send(update).await?).await?;
            link.sandboxes().network_applied(&rules.network).await?;
        }
        disguise(&*link, &id, reply).await
    }))
}

fn wish(asked: Value, account: &Account) -> Result<NetworkRequest, Refusal> {
    let Value::Object(asked) = asked else { return Err(Refusal::invalid("networkPolicy must be an object")) };
    only_fields(&asked, "networkPolicy.", &["mode", "allow", "subnets"], account)?;
    match field::<String>(&asked, "mode")?.as_deref() {
        Some("allow-all") => return Ok(NetworkRequest::default()),
        Some("deny-all") => return Ok(NetworkRequest::off()),
        Some(_) => return Err(Refusal::invalid("networkPolicy.mode must be allow-all or deny-all")),
        None => {}
    }
    let names: Vec<String> = match asked.get("allow") {
        Some(Value::Object(rules)) if rules.values().any(is_set) => {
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
