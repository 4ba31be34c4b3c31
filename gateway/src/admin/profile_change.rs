//! Whether a person may give an agent a new profile.
//!
//! A role that is limited to some agents must not be a way to more: policy grants by an agent's groups, risk and tags.

use sandgate_policies::{Agent, PolicySet, Risk};
use sandgate_registry::Profile;

use super::authorize::Asking;
use super::{Admin, Problem};

const MANAGE: &str = "manageAgents";
const WIDEN: &str = "widenAgents";

/// Returns what is allowed, and unlikely to be meant.
pub async fn check(admin: &Admin, asking: &Asking, id: &str, new: &Profile) -> Result<Vec<String>, Problem> {
    admin.records.registry.catch_up().await?;
    let old = admin.records.registry.enrolment(id).map(|entry| entry.profile.clone());
    let (before, after) = (old.as_ref().map(|old| old.principal(id)), new.principal(id));
    if before.is_some() {
        asking.require(MANAGE, before.as_ref())?;
    }
    if !asking.role.allows(MANAGE, Some(&after)) {
        return Err(asking.refuse(MANAGE, id, "for the agent as this change would leave it"));
    }
    // Only the command line's own process can be without policies, and there no role applies.
    let policies = match admin.policies().await {
        Ok(policies) => policies,
        Err(problem) => return Ok(vec![format!("the groups were not checked: {}", problem.detail)]),
    };
    if !asking.role.allows(MANAGE, None) {
        let old_groups = old.as_ref().map(|old| old.groups.clone()).unwrap_or_default();
        for group in old_groups.symmetric_difference(&new.groups) {
            if !asking.role.allows(MANAGE, Some(&Agent { groups: [group.clone()].into(), ..after.clone() })) {
                return Err(asking.refuse(
                    MANAGE,
                    id,
                    &format!("for the group {group:.100}, so they cannot add or remove it"),
                ));
            }
        }
        if let Some(what) =
            widening(&policies, id, old.as_ref(), new).filter(|_| !asking.role.allows(WIDEN, Some(&after)))
        {
            return Err(asking.refuse(WIDEN, id, &format!("for this agent, which it takes to {what}")));
        }
    }
    let slips: Vec<_> = new.groups.iter().filter_map(|group| policies.group_slip(group)).collect();
    match slips.first().filter(|_| policies.declares_groups()) {
        Some(slip) => Err(Problem::invalid(format!("{id}: {slip}"))),
        None => Ok(slips),
    }
}

/// How the change could give the agent more, other than by its groups.
fn widening(policies: &PolicySet, id: &str, old: Option<&Profile>, new: &Profile) -> Option<&'static str> {
    let (is_new, blank) = (old.is_none(), Profile::default());
    let old = old.unwrap_or(&blank);
    let rank = |risk| [Risk::Low, Risk::Medium, Risk::High].iter().position(|known| *known == risk);
    let mut changed_tags =
        old.tags.keys().chain(new.tags.keys()).filter(|name| old.tags.get(*name) != new.tags.get(*name));
    let is_named = |owner: &String| !owner.is_empty() && policies.turns_on(owner);
    let ways = [
        (rank(new.risk) < rank(old.risk), "lower its risk"),
        (changed_tags.any(|name| policies.turns_on(name)), "change a tag that the organisation's rules read"),
        (
            old.owner != new.owner && (is_named(&old.owner) || is_named(&new.owner)),
            "change an owner that the organisation's rules name",
        ),
        (
            !old.templates.is_empty() && (new.templates.is_empty() || !new.templates.is_subset(&old.templates)),
            "add to its templates",
        ),
        (old.expires.is_some_and(|end| new.expires.is_none_or(|new| new > end)), "put off its expiry"),
        (is_new && id.ends_with("/*"), "enrol a new fleet"),
        (is_new && policies.turns_on(id), "register an id that the organisation's rules name"),
    ];
    ways.into_iter().find_map(|(holds, what)| holds.then_some(what))
}
