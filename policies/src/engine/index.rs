//! Finds the rules for an agent and action without looking at any other agent's.

use std::collections::HashMap;

use cedar_policy::ActionConstraint;

use super::{Rule, cedar};
use crate::Agent;

#[derive(Default)]
pub struct Index {
    any_action: ByPrincipal,
    by_action: HashMap<String, ByPrincipal>,
}

#[derive(Default)]
struct ByPrincipal {
    anyone: Vec<usize>,
    /// By agent id or group name. Should the two coincide, Cedar still tells them apart.
    named: HashMap<String, Vec<usize>>,
}

impl Index {
    pub fn new(rules: &[Rule]) -> Self {
        let mut index = Self::default();
        for (at, rule) in rules.iter().enumerate() {
            // An exception can take an agent in that a ceiling's scope leaves out.
            let scope = cedar::principals(&rule.policy).filter(|_| !rule.ceiling || rule.exceptions.is_empty());
            let principals = scope.or_else(|| Some(vec![rule.team.clone()?]));
            let actions = match rule.policy.action_constraint() {
                ActionConstraint::Eq(action) => vec![action],
                ActionConstraint::In(actions) => actions,
                ActionConstraint::Any => {
                    index.any_action.add(principals.as_deref(), at);
                    continue;
                }
            };
            for action in actions {
                index.by_action.entry(action.id().unescaped().to_owned()).or_default().add(principals.as_deref(), at);
            }
        }
        index
    }

    /// Positions of rules, in order.
    pub fn find(&self, agent: &Agent, action: &str) -> Vec<usize> {
        let mut found = Vec::new();
        for rules in self.by_action.get(action).into_iter().chain([&self.any_action]) {
            found.extend(&rules.anyone);
            found.extend(agent.groups.iter().chain([&agent.id]).filter_map(|name| rules.named.get(name)).flatten());
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}

impl ByPrincipal {
    fn add(&mut self, principals: Option<&[String]>, at: usize) {
        let Some(names) = principals else { return self.anyone.push(at) };
        for name in names {
            self.named.entry(name.clone()).or_default().push(at);
        }
    }
}
