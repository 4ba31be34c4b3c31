//! One side of a proof as plain Cedar, with its teams, ceilings, approvals, exceptions and observe mode as conditions.

use std::collections::BTreeSet;

use cedar_policy::{Policy, PolicyId};
use chrono::{SecondsFormat, Utc};
use serde_json::{Value, json};

use super::{ProveError, balanced, compile, rules};
use crate::engine::rule::Part;
use crate::{Holder, PolicySet, Rule};

pub struct Side<'a> {
    pub set: &'a PolicySet,
    /// Comes before the name of each of its lists, since the other side's list of that name may differ.
    pub name: &'static str,
    pub teams: Teams<'a>,
    pub observed: BTreeSet<String>,
}

#[derive(Clone, Copy)]
pub enum Teams<'a> {
    AsEnforced,
    /// These permit all that they can, in place of their own rules.
    AtCeiling(&'a [String]),
    /// The permits of these count as the organisation's do.
    WithoutCeiling(&'a [String]),
}

impl<'a> Side<'a> {
    pub fn as_enforced(set: &'a PolicySet, name: &'static str) -> Self {
        Self { set, name, teams: Teams::AsEnforced, observed: set.organisation.observed.clone() }
    }

    pub fn policies(&self, action: &str) -> Result<cedar_policy::PolicySet, ProveError> {
        let [mut permits, mut of_teams, mut ceilings, mut forbids] = [const { Vec::new() }; 4];
        for rule in rules(self.set, action) {
            let is_among = |teams: &[String]| rule.team.as_ref().is_some_and(|team| teams.contains(team));
            let own = rule.team.iter().map(|team| member_of(team)).chain([format!("({})", rule.condition)]);
            let (holds, is_lifted) = (own.collect::<Vec<_>>().join(" && "), lifted(rule));
            match (rule.part(), self.teams) {
                (_, Teams::AtCeiling(teams)) if is_among(teams) => {}
                (Some(Part::TeamPermit), Teams::WithoutCeiling(teams)) if is_among(teams) => permits.push(holds),
                (Some(Part::TeamPermit), _) => of_teams.push(holds),
                (Some(Part::Permit), _) => permits.push(holds),
                (Some(Part::Ceiling), _) => ceilings.push(format!("({holds} || {is_lifted})")),
                (Some(Part::Forbid), _) => {
                    let is_approved = if rule.approval.is_some() { "context.approved" } else { "false" };
                    forbids.push(format!("{holds} && !({is_approved} || {is_lifted})"));
                }
                (None, _) => {}
            }
        }
        if let Teams::AtCeiling(teams) = self.teams {
            of_teams.extend(teams.iter().map(|team| member_of(team)));
        }
        if !of_teams.is_empty() {
            permits.push(format!("{} && {}", either(&of_teams), either(&ceilings)));
        }
        let is_observed = self.is_observed(action);
        let forbids = forbids.into_iter().map(|holds| ("forbid", format!("{holds} && !{is_observed}")));
        let all = permits.into_iter().chain([is_observed.clone()]).map(|holds| ("permit", holds)).chain(forbids);
        let policies = all.enumerate().map(|(at, (effect, holds))| {
            let text = format!("{effect} (principal, action == Action::\"{action}\", resource) when {{ {holds} }};");
            let mut policy = Policy::parse(None, text).map_err(compile)?.to_json().map_err(compile)?;
            self.rename_lists(&mut policy);
            Policy::from_json(Some(PolicyId::new(at.to_string())), policy).map_err(compile)
        });
        cedar_policy::PolicySet::from_policies(policies.collect::<Result<Vec<_>, _>>()?).map_err(compile)
    }

    fn is_observed(&self, action: &str) -> String {
        let is_own = match action {
            "manageProvider" => "false",
            "createSandbox" => "!(resource has owner && resource.owner != principal)",
            "connect" => "context.sandbox.owner == principal",
            _ => "resource.owner == principal",
        };
        format!("({} && {is_own})", either(&self.observed.iter().map(|group| member_of(group)).collect::<Vec<_>>()))
    }

    fn rename_lists(&self, json: &mut Value) {
        match json {
            Value::Object(fields) if fields.get("type") == Some(&json!("Allowlist")) => {
                if let Some(Value::String(id)) = fields.get_mut("id") {
                    *id = format!("{}:{id}", self.name);
                }
            }
            Value::Object(fields) => fields.values_mut().for_each(|value| self.rename_lists(value)),
            Value::Array(values) => values.iter_mut().for_each(|value| self.rename_lists(value)),
            _ => {}
        }
    }
}

/// When one of the rule's exceptions holds. Those that have ended say nothing of the future.
fn lifted(rule: &Rule) -> String {
    let each = rule.exceptions.iter().filter(|exception| exception.expires > Utc::now()).map(|exception| {
        let holder = match &exception.holder {
            Holder::Agent(id) if !id.ends_with("/*") => format!("principal == Agent::\"{}\"", id.escape_debug()),
            // Cedar cannot look into an id, so a fleet stands as a group.
            Holder::Agent(name) | Holder::Group(name) => member_of(name),
        };
        let hosts =
            exception.list.as_ref().map(|list| format!(" && resource in Allowlist::\"{}\"", list.escape_debug()));
        let end = exception.expires.to_rfc3339_opts(SecondsFormat::Millis, true);
        // What it is pinned to stands as one more fact, so that dropping the pin counts as allowing more.
        let pin = (exception.is_pinned() || exception.has_paths())
            .then(|| format!(" && context.person == \"(the call of {})\"", exception.id.escape_debug()));
        format!("{holder} && context.now < datetime(\"{end}\"){}{}", hosts.unwrap_or_default(), pin.unwrap_or_default())
    });
    either(&each.collect::<Vec<_>>())
}

fn member_of(group: &str) -> String {
    format!("principal in Group::\"{}\"", group.escape_debug())
}

fn either(conditions: &[String]) -> String {
    if conditions.is_empty() { "false".into() } else { balanced(conditions, "||") }
}
