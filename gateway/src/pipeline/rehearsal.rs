//! What the gateway would decide of an agent's line, for an administrator. Nothing is run, recorded or changed.

use std::net::Ipv4Addr;
use std::sync::Arc;

use chrono::Utc;
use sandgate_adapters::{Intent, Refusal};
use sandgate_policies::{Auth, CreateSandbox, Decision, Exec, Operation, PolicySet, Question, Sandbox, Verdict};
use sandgate_registry::{NotAdmitted, SandboxRecord};

use super::admit::Principal;
use super::decide::{Framed, deny, evaluate, frame, question};
use super::{CallContext, Gateway, Origin, Provider};
use crate::state::Claims;

const NOT_ADMITTED: &str = "sandgate.not-admitted";
const ENDED: &str = "sandgate.ended";

pub struct Rehearsal {
    pub agent: String,
    /// The agent is only an example, which the registry need not know.
    pub is_example: bool,
    pub auth: Auth,
    pub person: Option<String>,
    /// With none, the line runs in a new sandbox from `template`.
    pub sandbox: Option<Arc<SandboxRecord>>,
    pub template: Option<String>,
    pub exec: Exec,
    /// In place of what the config and the sandbox make of the guard.
    pub guarded: Option<bool>,
}

impl Gateway {
    /// Also gives what a reader should know besides.
    pub fn rehearse(
        self: &Arc<Self>,
        policies: &PolicySet,
        trial: Rehearsal,
    ) -> Result<(Decision, Vec<String>), Refusal> {
        let (context, provider) = self.stage(&trial)?;
        let takes_guard = provider.adapter.guest().is_some();
        let intent = Intent { takes_guard, ..Operation::Exec(trial.exec).into() };
        let Framed { question: mut asked, objection, .. } = frame(&context, &intent, intent.operations.clone())?;
        asked.guarded = trial.guarded.unwrap_or(asked.guarded);
        let new = |template: &String| {
            let (owner, home) = (trial.agent.clone(), Sandbox::DEFAULT_HOME.into());
            Arc::new(Sandbox { owner, template: template.clone(), home, ..Sandbox::default() })
        };
        asked.sandbox = asked.sandbox.or_else(|| trial.template.as_ref().map(new));
        let mut decision = evaluate(&context, policies, &asked);
        if let Some((rule, reason)) =
            objection.filter(|(rule, _)| trial.guarded.is_none() || *rule != crate::features::guard::RULE)
        {
            deny(&mut decision, rule, reason);
        }
        if let Some(template) = trial.template.filter(|_| trial.sandbox.is_none()) {
            let create = Operation::CreateSandbox(CreateSandbox { template, ..CreateSandbox::default() });
            let made = evaluate(&context, policies, &question(&context, None, vec![create])?);
            if made.verdict > decision.verdict {
                decision = made;
            }
        }
        if trial.sandbox.as_ref().is_some_and(|sandbox| sandbox.ended) {
            deny(&mut decision, ENDED, "the sandbox has ended.".into());
        }
        if let Some(cause) = self.why_not_admitted(&trial.agent).filter(|_| !trial.is_example) {
            deny(&mut decision, NOT_ADMITTED, format!("the agent {} {cause}.", trial.agent));
        }
        let notes = self.notes(policies, &asked, &decision, trial.is_example);
        Ok((decision, notes))
    }

    fn stage(self: &Arc<Self>, trial: &Rehearsal) -> Result<(CallContext, Arc<Provider>), Refusal> {
        let agent = self.records.registry.principal(&trial.agent);
        let provider = match &trial.sandbox {
            Some(sandbox) => self.providers.named(&sandbox.provider),
            None => (self.providers.all())
                .filter_map(|it| self.providers.for_agent(it.adapter.describe().kind, &agent).ok())
                .min_by_key(|it| it.adapter.describe().kind != "e2b"),
        };
        let provider = provider.ok_or_else(|| Refusal::forbidden("this gateway has no account for this agent"))?;
        let (agent, person, account) = (trial.agent.clone(), trial.person.clone(), provider.account.name.clone());
        let principal = Principal::system(self, Claims { agent, person, account, ..Claims::default() }, None);
        let origin = Origin::new(self, provider, Ipv4Addr::LOCALHOST.into(), "a rehearsal");
        let mut context = CallContext::new(self.clone(), principal.proved_by(trial.auth), origin, None);
        context.sandbox = trial.sandbox.clone().map(|sandbox| self.vaults.open(sandbox)).transpose()?;
        Ok((context, provider.clone()))
    }

    /// As admission would say, without counting as a visit.
    fn why_not_admitted(&self, agent: &str) -> Option<NotAdmitted> {
        let registry = &self.records.registry;
        let standing = registry.enrolment(agent).ok_or(NotAdmitted::Unregistered).and_then(|it| it.admits(Utc::now()));
        standing.err().or(registry.suspended_fleet(agent).map(|_| NotAdmitted::Suspended))
    }

    fn notes(&self, policies: &PolicySet, asked: &Question, decision: &Decision, is_example: bool) -> Vec<String> {
        let is_judged = policies.semantic_rules().iter().any(|rule| rule.covers(&asked.agent, "exec"));
        let notes = [
            (
                self.config.policies.shadow,
                "The gateway is in shadow mode: it records refusals, and lets the calls go on.",
            ),
            (
                policies.is_observed(&asked.agent),
                "This agent is in observe mode: its refusals are recorded, and not enforced.",
            ),
            (is_example, "No agent is named, so this is for one in no group."),
            (
                asked.guarded && decision.verdict == Verdict::Allow,
                "The guard will also decide what the command goes on to do.",
            ),
            (
                is_judged && decision.verdict != Verdict::Deny,
                "A plain-language rule covers it too. Its judge is not asked here.",
            ),
        ];
        notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.to_owned()).collect()
    }
}
