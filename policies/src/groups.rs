//! Finds misspelt groups. An agent in `Team-B` would escape every forbid on `team-b`.
//!
//! Once the directory declares its groups, any other name is an error. Until then a name can only look wrong.

use std::collections::BTreeMap;

use crate::error::Problem;
use crate::{Agent, PolicySet, Rule, layout};

impl PolicySet {
    /// Whether slips are errors, and not warnings.
    pub fn declares_groups(&self) -> bool {
        self.organisation.groups.is_some()
    }

    /// The teams among these groups.
    pub fn teams_among<'a>(&'a self, groups: impl IntoIterator<Item = &'a String>) -> Vec<&'a String> {
        groups.into_iter().filter(|group| self.teams().any(|team| team == *group)).collect()
    }

    pub fn teams(&self) -> impl Iterator<Item = &String> {
        self.organisation.teams.iter().flatten()
    }

    /// What is wrong with putting an agent in this group.
    pub fn group_slip(&self, group: &str) -> Option<String> {
        if self.declares_groups() {
            let (message, help) = self.organisation.undeclared(group)?;
            return Some(help.map_or(message.clone(), |help| format!("{message}; {help}")));
        }
        let meant = self.named_groups.keys().find(|named| resembles(group, named));
        let meant = meant.filter(|_| !self.named_groups.contains_key(group))?;
        Some(format!("no rule names the group `{group}`, and the rules for `{meant}` do not hold for it"))
    }

    /// Checks the groups of the agents in `source` against those of the rules, both ways.
    pub fn check_agents(&self, source: &str, agents: &[Agent]) -> Vec<Problem> {
        let members: BTreeMap<_, _> =
            agents.iter().rev().flat_map(|agent| agent.groups.iter().map(move |group| (group, &agent.id))).collect();
        let of_agent = |(group, id): (&&String, &&String)| {
            Some(Problem::new(source, format!("{id}: {}", self.group_slip(group)?)))
        };
        let mut problems: Vec<_> = members.iter().filter_map(of_agent).collect();
        for (group, rule) in
            self.own_groups().filter(|(group, _)| !self.declares_groups() && !members.contains_key(group))
        {
            let help =
                members.keys().find(|known| resembles(group, known)).map(|known| format!("did you mean `{known}`?"));
            let message = format!("no agent in {source} is in the group `{group}`");
            problems.push(self.at_group(rule, group, message).with_help(help));
        }
        problems
    }

    /// For a directory with nothing to check its groups against: the first forbid that a slip would turn off.
    pub fn unchecked_group(&self) -> Option<Problem> {
        let (group, rule) = self.own_groups().find(|(_, rule)| rule.forbids && !self.declares_groups())?;
        let help = format!("declare the groups in {}, or give an agents.yaml", layout::ORGANISATION);
        Some(self.at_group(rule, group, format!("nothing says that there is a group `{group}`")).with_help(Some(help)))
    }

    /// Each pair of groups in the rules of which one seems to be a slip for the other.
    pub(crate) fn groups_alike(&self) -> Vec<Problem> {
        // Comparing every pair of thousands would slow the load.
        if self.declares_groups() || self.named_groups.len() > 500 {
            return Vec::new();
        }
        let pair = |(group, rule): (&String, &Rule)| {
            let other = self.named_groups.keys().find(|other| *other != group && resembles(group, other))?;
            let message = format!("the group `{group}` is not the group `{other}`, which another rule names");
            Some(self.at_group(rule, group, message))
        };
        self.own_groups().filter_map(pair).collect()
    }

    /// An undeclared group of the agent's, and the declared one that it is surely a slip for.
    pub(crate) fn misspelt_group<'a>(&'a self, agent: &'a Agent) -> Option<(&'a String, &'a String)> {
        let declared = self.organisation.groups.as_ref()?;
        let mut undeclared = agent.groups.iter().filter(|group| !declared.contains(*group));
        undeclared.find_map(|group| Some((group, declared.iter().find(|known| resembles(group, known))?)))
    }

    /// Each group that the directory's own rules name, with one of those rules.
    fn own_groups(&self) -> impl Iterator<Item = (&String, &Rule)> {
        let named = self.named_groups.iter().filter_map(|(group, at)| Some((group, self.rules().get(*at)?)));
        named.filter(|(_, rule)| !rule.is_shipped())
    }

    fn at_group(&self, rule: &Rule, group: &str, message: String) -> Problem {
        rule.problem(self.sources(), &format!("Group::\"{group}\""), message)
    }
}

/// Whether two names differ only in case and punctuation, or by one letter of a word. `team-a` and `team-b` do not, and
/// nor do `shard1` and `shard2`.
pub fn resembles(one: &str, other: &str) -> bool {
    let words = |name: &str| -> Vec<String> {
        name.split(|letter: char| !letter.is_alphanumeric())
            .filter(|word| !word.is_empty())
            .map(str::to_lowercase)
            .collect()
    };
    let (ones, others) = (words(one), words(other));
    let (one, other) = (ones.concat(), others.concat());
    let digits = |name: &str| name.replace(|letter: char| !letter.is_numeric(), "");
    let is_label = |(a, b): (&String, &String)| a != b && a.len() == b.len() && a.len() < 4;
    one == other
        || (one.len().max(other.len()) >= 4
            && strsim::osa_distance(&one, &other) == 1
            && digits(&one) == digits(&other)
            && !ones.iter().zip(&others).any(is_label))
}
