//! What one person may do, and to which agents.

use std::collections::BTreeSet;
use std::sync::Arc;

use cedar_policy::{Authorizer, Context, Decision, Entities, EntityUid, PolicySet, Request};
use sandgate_audit::Scope;
use sandgate_policies::Agent;
use sandgate_registry::Registry;
use serde_json::{Value, json};

use crate::admin::Administrator;

pub const ACTIONS: [&str; 13] = [
    "readRegistry",
    "readAudit",
    "readPolicies",
    "suspendAgents",
    "manageAgents",
    "widenAgents",
    "issueCredentials",
    "actForPerson",
    "decideApprovals",
    "approveForAnyGroup",
    "pushPolicies",
    "rollBackPolicies",
    "acknowledgeAlerts",
];

#[derive(Clone)]
pub struct Role {
    person: Administrator,
    /// `None` inside the command line's own process, where everything is permitted.
    rules: Option<(Arc<PolicySet>, Arc<sandgate_policies::PolicySet>)>,
    acting_for: String,
}

#[derive(PartialEq)]
enum Answer {
    Permitted,
    NotPermitted,
    /// By a forbid, or by an error in any rule.
    Refused,
}

impl Answer {
    /// `otherwise` stands where no rule says anything.
    fn or(self, otherwise: bool) -> bool {
        self == Self::Permitted || (self == Self::NotPermitted && otherwise)
    }
}

impl Role {
    pub(super) fn new(
        person: &Administrator,
        roles: Arc<PolicySet>,
        policies: Arc<sandgate_policies::PolicySet>,
    ) -> Self {
        Self { rules: Some((roles, policies)), ..Self::unlimited(person) }
    }

    pub fn unlimited(person: &Administrator) -> Self {
        Self { person: person.clone(), rules: None, acting_for: person.name.clone() }
    }

    /// Gives `actForPerson` its context.
    pub fn acting_for(self, person: &str) -> Self {
        Self { acting_for: person.to_owned(), ..self }
    }

    pub fn teams(&self) -> Vec<&String> {
        self.teams_among(&self.person.groups)
    }

    /// On this agent, or with none on the gateway.
    pub fn allows(&self, action: &str, about: Option<&Agent>) -> bool {
        self.answer(action, about) == Answer::Permitted
    }

    /// A right on the gateway covers every agent that no forbid takes out.
    pub fn covers(&self, action: &str, agent: &Agent) -> bool {
        self.answer(action, Some(agent)).or(self.allows(action, None))
    }

    /// Whether there is, or could be, anything that it allows this on.
    pub fn might(&self, action: &str) -> bool {
        self.allows(action, None) || self.whichever_agent(action) != Some(Decision::Deny)
    }

    /// Whatever is in the registry.
    pub fn covers_everything(&self, action: &str) -> bool {
        self.allows(action, None) && self.whichever_agent(action) == Some(Decision::Allow)
    }

    /// It asks about each entry of the registry, unless the answer is the same for all.
    pub fn scope(&self, action: &str, registry: &Registry) -> Scope {
        if self.covers_everything(action) {
            return Scope::EVERYTHING;
        }
        let (others, agents) =
            (self.allows(action, None), if self.might(action) { registry.agents() } else { Vec::new() });
        let is_in = |id| self.answer(action, Some(&registry.principal(id))).or(others);
        Scope::new(others, agents.iter().map(|entry| (entry.id.clone(), is_in(&entry.id))).collect())
    }

    fn answer(&self, action: &str, about: Option<&Agent>) -> Answer {
        let Some((rules, _)) = &self.rules else { return Answer::Permitted };
        let (uid, attributes) = match about {
            None => (uid("Gateway", "sandgate"), json!({})),
            Some(Agent { id, owner, groups, risk, .. }) => {
                let teams = self.teams_among(groups);
                (uid("Agent", id), json!({"id": id, "owner": owner, "groups": groups, "teams": teams, "risk": risk}))
            }
        };
        let decide = || {
            let request = self.request(action)?.resource(EntityUid::from_json(uid.clone()).ok()?).build();
            let entities = self.entities(Some(json!({"uid": uid, "attrs": attributes, "parents": []})))?;
            let answer = Authorizer::new().is_authorized(&request, rules, &entities);
            let is_sound = answer.diagnostics().errors().next().is_none();
            match answer.decision() {
                Decision::Allow => is_sound.then_some(Answer::Permitted),
                Decision::Deny => {
                    (is_sound && answer.diagnostics().reason().next().is_none()).then_some(Answer::NotPermitted)
                }
            }
        };
        decide().unwrap_or(Answer::Refused)
    }

    /// `None` if it depends on the agent.
    fn whichever_agent(&self, action: &str) -> Option<Decision> {
        let Some((rules, _)) = &self.rules else { return Some(Decision::Allow) };
        let request = self.request(action)?.unknown_resource_with_type("Agent".parse().ok()?).build();
        let answer = Authorizer::new().is_authorized_partial(&request, rules, &self.entities(None)?);
        answer.decision().filter(|_| answer.definitely_errored().next().is_none())
    }

    fn request(&self, action: &str) -> Option<cedar_policy::RequestBuilder<cedar_policy::UnsetSchema>> {
        let [principal, action] =
            [uid("Person", &self.person.name), uid("Action", action)].map(|uid| EntityUid::from_json(uid).ok());
        let context = Context::from_json_value(json!({"person": self.acting_for}), None).ok()?;
        Some(Request::builder().principal(principal?).action(action?).context(context))
    }

    fn entities(&self, resource: Option<Value>) -> Option<Entities> {
        let Administrator { name, groups } = &self.person;
        let parents: Vec<_> = BTreeSet::from_iter(groups).into_iter().map(|group| uid("Group", group)).collect();
        let attributes = json!({"name": name, "groups": groups, "teams": self.teams()});
        let person = json!({"uid": uid("Person", name), "attrs": attributes, "parents": parents});
        Entities::from_json_value([person].into_iter().chain(resource).collect(), None).ok()
    }

    fn teams_among<'a>(&'a self, groups: impl IntoIterator<Item = &'a String>) -> Vec<&'a String> {
        self.rules.as_ref().map_or_else(Vec::new, |(_, policies)| policies.teams_among(groups))
    }
}

fn uid(kind: &str, id: &str) -> Value {
    json!({"type": kind, "id": id})
}
