//! The checks that take more than one rule or file.

use std::collections::{BTreeMap, HashMap};

use super::Rule;
use super::rule::Part;
use crate::error::Problem;
use crate::organisation::Organisation;
use crate::{LoadError, Operation, Sources, layout};

/// Each group that the rules name, and where one such rule is. Loading a pack declares the groups that it names.
pub fn named_groups(rules: &[Rule], organisation: &mut Organisation) -> BTreeMap<String, usize> {
    let mut named = BTreeMap::new();
    for (at, rule) in rules.iter().enumerate() {
        for group in groups_of(rule) {
            if let Some(declared) = organisation.groups.as_mut().filter(|_| rule.is_shipped()) {
                declared.insert(group.to_owned());
            }
            let known = named.entry(group.to_owned()).or_insert(at);
            if rule.forbids && rules.get(*known).is_some_and(|known| !known.forbids) {
                *known = at;
            }
        }
    }
    named
}

pub fn run(
    sources: &Sources,
    organisation: &Organisation,
    rules: &[Rule],
    warnings: &mut Vec<Problem>,
) -> Result<(), LoadError> {
    let mut errors = Vec::new();
    if organisation.groups.is_some() { &mut errors } else { &mut *warnings }.extend(sources.unread.iter().cloned());
    for rule in rules {
        for group in groups_of(rule) {
            let Some((message, help)) = organisation.undeclared(group) else { continue };
            errors.push(rule.problem(sources, &format!("Group::\"{group}\""), message).with_help(help));
        }
    }
    errors.extend(borrowed_marks(sources, rules));
    warnings.extend(permits_with_no_ceiling(sources, rules));
    if let Some(rule) = rules.iter().find(|rule| rule.team.is_none() && layout::team_folder(&rule.file).is_some()) {
        let message = "there is no teams.toml, so the rules in teams/ hold for every agent, and have no ceiling";
        warnings.push(Problem::new(&rule.file, message));
    }
    LoadError::unless_empty(errors)
}

fn groups_of(rule: &Rule) -> impl Iterator<Item = &str> {
    rule.condition.entities().filter(|(kind, _)| kind == "Group").map(|(_, group)| group)
}

/// The organisation may grant by a mark, or lift a forbid by it, so a team cannot leave one that it reads.
fn borrowed_marks(sources: &Sources, rules: &[Rule]) -> Vec<Problem> {
    let readers = rules.iter().filter(|rule| rule.team.is_none() && rule.condition.reads_marks());
    let read: HashMap<_, _> = readers.flat_map(|rule| rule.condition.strings().map(move |text| (text, rule))).collect();
    let borrowed = |rule: &Rule| {
        let (mark, reader) = read.get_key_value(rule.mark.as_deref()?)?;
        let message =
            format!("a team cannot leave the mark `{mark}`, which the organisation's rule {} reads", reader.id);
        Some(rule.problem(sources, "@mark", message))
    };
    rules.iter().filter(|rule| rule.team.is_some()).filter_map(borrowed).collect()
}

fn permits_with_no_ceiling(sources: &Sources, rules: &[Rule]) -> Vec<Problem> {
    let ceilings: Vec<_> = rules.iter().filter(|rule| rule.ceiling).collect();
    let open: Vec<_> = Operation::ACTIONS.iter().filter(|action| ceilings.iter().any(|it| it.covers(action))).collect();
    let permits = rules.iter().filter(|rule| rule.part() == Some(Part::TeamPermit) && rule.only_permits());
    let message = "this permit never counts: the organisation has no @mode(\"ceiling\") permit for its actions";
    let idle = permits.filter(|rule| !open.iter().any(|action| rule.covers(action)));
    idle.map(|rule| rule.problem(sources, "permit", message.into())).collect()
}
