//! Changing a sandbox's network rules. They count as in force only once Daytona says that they are.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use sandgate_policies::Sandbox;
use serde_json::Value;

use super::disguise::disguise;
use super::pooled::is_running;
use super::rules::{Plan, Policy, V0_FIELDS};
use crate::daytona::api::{DaytonaRequest, Generation, text_in};
use crate::drivers::firewall::{Applied, Rules};
use crate::wire::json::{Reply, succeeded};
use crate::wire::{Response, copy_headers};
use crate::{Account, Call, Caller, Link, Refusal, manage};

/// How often, and how many times, Daytona is asked about a change that is under way.
const PAUSE: Duration = Duration::from_millis(250);
const TRIES: usize = 120;
const FIXED: &str = "on Daytona's tiers 1 and 2, a v0 sandbox keeps the rules that it was made with";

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
        let mut change = policy.change(&sandbox.id);
        copy_headers(&request.head.headers, &mut change.head.headers, &["if-match"]);
        let mut reply = policy.apply(&*link, &sandbox.id, change).await?;
        if let Some(described) = &mut reply.value {
            disguise(generation, &*link, described)?;
        }
        Ok(Applied { secrets: [policy.in_force()].into(), ..Applied::from_http(reply.close()) })
    }))
}

/// A stopped or paused sandbox may have rules that are older than today's policy. They change before it runs, or else
/// before the agent hears that it does.
pub fn resume(request: DaytonaRequest, sandbox: Arc<Sandbox>, caller: &dyn Caller) -> Result<Call, Refusal> {
    if is_fixed(request.generation(), &*caller.account()?)? {
        let is_granted_all = caller.network(None)?.hosts.is_none();
        return Ok(Call::new(manage("resume"), async move |link| {
            if !is_granted_all && !Policy::is_blocked(&*link) {
                link.account().gap("network", FIXED)?;
            }
            start(&*link, &request).await
        }));
    }
    let rules = Rules::for_existing(request.generation(), None, caller)?;
    Ok(Call::new(rules.intent(vec![manage("resume")]), async move |link| {
        let (link, policy, id) = (&*link, rules.rendered, &sandbox.id);
        let ahead = if policy.is_in_force(link) { Ok(()) } else { policy.enforce(link, id, policy.change(id)).await };
        let in_force = async {
            link.sandboxes().network_applied(&rules.network).await?;
            link.sandboxes().store_secrets([policy.in_force()].into()).await
        };
        if ahead.is_ok() || policy.generation == Generation::V2 {
            ahead?;
            in_force.await?;
            return start(link, &request).await;
        }
        // v0's runner takes rules only for a container that has an address.
        let reply = start(link, &request).await?;
        if reply.status().is_success() {
            policy.enforce_or_stop(link, id).await?;
            in_force.await?;
        }
        Ok(reply)
    }))
}

async fn start(link: &dyn Link, request: &DaytonaRequest) -> Result<Response, Refusal> {
    let keep =
        async |reply: &mut Value| link.sandboxes().store_secrets(disguise(request.generation(), link, reply)?).await;
    request.rewrite(link, keep).await
}

fn is_fixed(generation: Generation, account: &Account) -> Result<bool, Refusal> {
    Ok(generation == Generation::V0 && Plan::of(account)? == Plan::LowTier)
}

impl Policy {
    /// For a fork, a restored sandbox or a pool's, which also needs a proxy credential of its own.
    pub async fn settle(&self, link: &dyn Link, sandbox: &str) -> Result<(), Refusal> {
        let mut change = self.change(sandbox);
        self.put_proxy(&mut change.body);
        self.enforce(link, sandbox, change).await
    }

    async fn enforce(&self, link: &dyn Link, sandbox: &str, change: DaytonaRequest) -> Result<(), Refusal> {
        succeeded(self.apply(link, sandbox, change).await?.close()).await.map(drop)
    }

    async fn enforce_or_stop(&self, link: &dyn Link, sandbox: &str) -> Result<(), Refusal> {
        let enforced = async {
            for _ in 0..TRIES {
                if is_running(self.generation, &self.describe(link, sandbox).await?) {
                    break;
                }
                tokio::time::sleep(PAUSE).await;
            }
            self.enforce(link, sandbox, self.change(sandbox)).await
        };
        let enforced = enforced.await;
        if enforced.is_err() {
            self.generation.about(Method::POST, sandbox, &["stop"]).send(link).await?;
        }
        enforced
    }

    fn change(&self, sandbox: &str) -> DaytonaRequest {
        let (method, route) = self.generation.pick((Method::POST, "network-settings"), (Method::PUT, "network-policy"));
        DaytonaRequest { body: self.fields.clone(), ..self.generation.about(method, sandbox, &[route]) }
    }

    /// The reply is a success only if the rules are in force, or will be from the sandbox's next start.
    async fn apply(&self, link: &dyn Link, sandbox: &str, change: DaytonaRequest) -> Result<Reply, Refusal> {
        if is_fixed(self.generation, link.account())? {
            return match self.is_in_force(link) {
                true => self.generation.about(Method::GET, sandbox, &[]).open(link).await,
                false => Err(Refusal::forbidden(FIXED)),
            };
        }
        let mut reply = self.send(link, &change).await?;
        for _ in 0..TRIES {
            match (reply.response.status(), &reply.value) {
                // Another change is under way, as in a fork that is still being made.
                (StatusCode::CONFLICT, _) => {
                    tokio::time::sleep(PAUSE).await;
                    reply = self.send(link, &change).await?;
                }
                (_, Some(state)) if self.generation == Generation::V2 && !is_applied(state)? => {
                    let status = self.describe(link, sandbox).await?;
                    if matches!(text_in(&status, "status"), Some("stopped" | "paused" | "archived")) {
                        return Ok(reply);
                    }
                    tokio::time::sleep(PAUSE).await;
                    reply = current(&change).open(link).await?;
                }
                _ => return Ok(reply),
            }
        }
        Err(Refusal::failed("Daytona did not apply the sandbox's network rules within 30 seconds"))
    }

    /// v2 takes a change only with the tag of the policy that it replaces.
    async fn send(&self, link: &dyn Link, change: &DaytonaRequest) -> Result<Reply, Refusal> {
        let mut change = change.clone();
        if self.generation == Generation::V2 && !change.head.headers.contains_key("if-match") {
            let current = current(&change).open(link).await?;
            if !current.response.status().is_success() {
                return Ok(current);
            }
            let tag = current.response.headers().get("etag");
            change.head.headers.extend(tag.map(|tag| (http::header::IF_MATCH, tag.clone())));
        }
        change.open(link).await
    }

    async fn describe(&self, link: &dyn Link, sandbox: &str) -> Result<Value, Refusal> {
        self.generation.about(Method::GET, sandbox, &[]).fetch(link).await
    }
}

/// The request that reads what this one changes.
fn current(change: &DaytonaRequest) -> DaytonaRequest {
    let path: Vec<_> = change.path.iter().map(String::as_str).collect();
    change.generation().internal(Method::GET, &path)
}

/// False while v2 is still at it.
fn is_applied(state: &Value) -> Result<bool, Refusal> {
    let revision = |name| state.get(name).and_then(Value::as_u64);
    match (text_in(state, "status"), revision("desired_revision")) {
        (Some("applied"), _) => Ok(true),
        (Some("pending"), _) => Ok(false),
        (None, Some(desired)) => Ok(revision("applied_revision") == Some(desired)),
        (status, _) => Err(Refusal::failed(format!(
            "Daytona could not apply the sandbox's network rules: {:.300}",
            text_in(state, "error").or(status).unwrap_or("its reply has no status")
        ))),
    }
}
