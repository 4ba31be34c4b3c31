//! An agent's questions about itself: what it may do, and what would become of a line. Neither runs anything.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::StatusCode;
use sandgate_adapters::wire::{Request, bearer};
use sandgate_adapters::{Caller, Credential, Intent, Kind, Refusal};
use sandgate_audit::Guarded;
use sandgate_policies::{Exec, Operation, Verdict};
use serde::Deserialize;
use serde_json::{Value, json};

use super::decide::preview;
use super::limit::count_call;
use super::{CallContext, Charge, Gateway, Origin, admit, authenticate, decide, limit, record};
use crate::net::Peer;

/// A line to try.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trial {
    pub sandbox: String,
    pub command: String,
    pub cwd: Option<String>,
    pub user: Option<String>,
}

/// For a request to the gateway itself, with a bearer token or a certificate. Its calls are counted one by one.
pub async fn let_in(gateway: &Arc<Gateway>, request: &mut Request, peer: &Peer) -> Result<CallContext, Refusal> {
    // A browser may present a client certificate for any page that it shows.
    if request.headers().contains_key("origin") {
        return Err(Refusal::forbidden("this route is not for web pages"));
    }
    // Which provider it is about is known only once it is read, so any adapter will do until then.
    let first = gateway.providers.all().next().ok_or_else(|| Refusal::failed("the gateway has no account"))?;
    let origin = Origin::of_request(request, first.adapter.clone(), peer, gateway.site.clone());
    let identity = authenticate(gateway, &origin, peer, bearer(request.headers()).map(Credential::Identity)).await?;
    admit(limit(gateway, identity, origin, Charge::Connection).await?).await
}

impl CallContext {
    /// It names only forbids that have advice, which their authors wrote for an agent to read.
    pub async fn rights(&self) -> Result<Value, Refusal> {
        let (gateway, agent) = (&self.gateway, self.caller());
        count_call(gateway, self.principal.claims(), &self.origin).await?;
        let policies = gateway.policies.current();
        let rights = policies.rights(agent);
        let rules = rights.actions.iter().flat_map(|action| policies.rules_for(agent, action));
        let limits: BTreeMap<_, _> = rules
            .filter(|rule| rule.forbids && rule.advice.is_some() && !rule.shadow && !rule.only_marks)
            .map(|rule| {
                let limit =
                    json!({"rule": rule.id, "reason": rule.reason, "advice": rule.advice, "approval": rule.approval});
                (&rule.id, limit)
            })
            .collect();
        let (hosts, _) = gateway.grants().plan(agent, None, None)?;
        let kinds = gateway.providers.all().map(|provider| provider.adapter.describe().kind);
        let providers: std::collections::BTreeSet<_> =
            kinds.filter(|kind| gateway.providers.for_agent(kind, agent).is_ok()).collect();
        Ok(json!({
            "agent": agent.id,
            "groups": agent.groups,
            "providers": providers,
            "templates": self.principal.admitted().record.profile.templates,
            "actions": rights.actions,
            "with_approval": rights.with_approval,
            "hosts": hosts.map_or(vec!["*".to_owned()], |hosts| hosts.iter().map(ToString::to_string).collect()),
            "limits": Vec::from_iter(limits.into_values()),
        }))
    }

    /// Decides a line as its exec would be, and is recorded as a look at the sandbox. It asks for no approval, leaves
    /// no mark, and does not count as a refusal.
    pub async fn try_line(mut self, Trial { sandbox, command, cwd, user }: Trial) -> Result<Value, Refusal> {
        count_call(&self.gateway, self.principal.claims(), &self.origin).await?;
        self.select_anywhere(&sandbox).await?;
        let exec = Operation::Exec(Exec { cwd, user, ..Exec::line(&command) });
        let takes_guard = self.provider()?.adapter.guest().is_some();
        let (decision, guarded) = preview(&self, &Intent { takes_guard, ..exec.into() }).await?;
        let summary = format!("would be {}: {command}", decision.verdict);
        let permit = record(decide(self, Operation::Inspect.into()).await.map(|it| it.summarised(summary))).await?;
        permit.answered(StatusCode::OK);
        let is_refused = decision.verdict != Verdict::Allow;
        Ok(json!({
            "decision": decision.verdict,
            "policies": decision.policies,
            "reason": decision.reason.filter(|_| is_refused),
            "advice": decision.advice.filter(|_| is_refused),
            "guarded": guarded == Some(Guarded::Enforce),
            "audit_id": permit.id(),
        }))
    }

    /// Selects a sandbox at whichever provider has it.
    pub async fn select_anywhere(&mut self, id: &str) -> Result<(), Refusal> {
        let gateway = self.gateway.clone();
        let mut providers: Vec<_> = gateway.providers.all().collect();
        providers.sort_by_key(|provider| gateway.records.registry.live_sandbox(&provider.account.name, id).is_none());
        for provider in providers {
            self.origin.adapter = provider.adapter.clone();
            match self.select(id).await {
                Err(unknown) if unknown.kind == Kind::NotFound => {}
                found => return found.map(drop),
            }
        }
        Err(Refusal::new(Kind::NotFound, format!("no sandbox {id:.100} was made through this gateway")))
    }

    pub fn adapter(&self) -> Arc<dyn sandgate_adapters::Adapter> {
        self.origin.adapter.clone()
    }
}
