//! What an agent could be allowed under some resource, command and time: its permits, less what forbids and ceilings take.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::cedar::{Fixed, Query, Resource};
use super::rule::Part;
use super::{PolicySet, Rule};
use crate::{Agent, Operation, Question};

#[derive(Debug, Default)]
pub struct Rights {
    pub actions: Vec<&'static str>,
    /// Those of `actions` that always need a person's approval.
    pub with_approval: Vec<&'static str>,
    /// The permits that could allow one of them.
    pub permits: BTreeSet<String>,
}

/// For each rule, whether it could be on a request's side: a permit that may hold, or a forbid that may not.
pub(super) struct Chances<'a>(pub Vec<(&'a Rule, bool)>);

impl PolicySet {
    /// What the agent can ask for in a call or name in a command. What only a program does at run time, such as
    /// `git status` refreshing its index, is not a right of the agent's.
    pub fn rights(&self, agent: &Arc<Agent>) -> Rights {
        let (question, mut rights) = (Question::new(Arc::clone(agent), Vec::new()), Rights::default());
        let Ok(facts) = self.facts(&question) else { return rights };
        for action in Operation::ACTIONS {
            let is_observed = self.is_observed(agent) && action != "manageProvider";
            let rules = if self.misspelt_group(agent).is_none() { self.rules_for(agent, action) } else { Vec::new() };
            let (mut is_allowed, mut needs_approval) = (is_observed, !is_observed);
            for stage in stages(action) {
                let Ok(mut query) = facts.query(action, Resource::Sandbox, facts.context().set("stage", *stage)) else {
                    continue;
                };
                query.lists = self.exceptions.iter().filter_map(|exception| exception.list.clone()).collect();
                let chances = Chances::of(&rules, &question, &query, Fixed { context: &["stage"], resource: false });
                if chances.allow() {
                    is_allowed = true;
                    needs_approval &= chances.0.iter().any(|(rule, favours)| rule.approval.is_some() && !favours);
                    rights.permits.extend(chances.permits().map(|rule| rule.id.clone()));
                }
            }
            rights.actions.extend(is_allowed.then_some(action));
            rights.with_approval.extend((is_allowed && needs_approval).then_some(action));
        }
        rights
    }
}

fn stages(action: &str) -> &'static [&'static str] {
    match action {
        "connect" => &["proxy"],
        "readFile" | "writeFile" | "deleteFile" | "listFiles" => &["call", "command"],
        _ => &["command"],
    }
}

impl<'a> Chances<'a> {
    pub fn of(rules: &[&'a Rule], question: &Question, query: &Query, fixed: Fixed) -> Self {
        let evaluator = query.evaluator();
        let favours = |rule: &Rule| {
            rule.could_be_lifted(question, query) || evaluator.could_be(!rule.forbids, &rule.condition, fixed)
        };
        Self(rules.iter().filter(|rule| rule.part().is_some()).map(|rule| (*rule, favours(rule))).collect())
    }

    /// With any approval given.
    pub fn allow(&self) -> bool {
        self.permits().next().is_some()
            && self.0.iter().all(|(rule, favours)| *favours || !rule.forbids || rule.approval.is_some())
    }

    pub fn has(&self, part: Part) -> bool {
        self.0.iter().any(|(rule, favours)| *favours && rule.part() == Some(part))
    }

    /// Those that could count.
    fn permits(&self) -> impl Iterator<Item = &'a Rule> {
        let has_ceiling = self.has(Part::Ceiling);
        let counts = move |part| part == Some(Part::Permit) || (part == Some(Part::TeamPermit) && has_ceiling);
        self.0.iter().filter(move |(rule, favours)| *favours && counts(rule.part())).map(|(rule, _)| *rule)
    }
}
