//! Who may do what, and what of that goes unused.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use chrono::Utc;
use sandgate_audit::{Filter, Scope};
use sandgate_policies::{Reach, Rights, Verdict};
use sandgate_registry::{AgentRecord, Status};

use super::traffic::Traffic;
use super::{Table, people, row};
use crate::admin::authorize::Asking;
use crate::admin::{Admin, Problem};

/// The agents, and then the people unless the review is of only some agents.
pub async fn review(admin: &Admin, asking: &Asking, filter: &Filter, traffic: &Traffic) -> Result<Vec<Table>, Problem> {
    if !asking.role.might("readRegistry") {
        return Err(asking.lacks("readRegistry", None));
    }
    let scopes: Vec<_> = filter.scope.clone().into_iter().chain([asking.scope("readRegistry").await?]).collect();
    let mut tables = vec![agents(admin, &scopes, filter, traffic).await?];
    if filter.agent.is_none() && filter.group.is_none() && scopes.iter().all(|scope| scope.is_everything()) {
        tables.push(people::table(admin, filter).await?);
    }
    Ok(tables)
}

async fn agents(admin: &Admin, scopes: &[Arc<Scope>], filter: &Filter, traffic: &Traffic) -> Result<Table, Problem> {
    let (registry, policies) = (&admin.records.registry, admin.policies().await?);
    registry.catch_up().await?;
    // By registry entry, so that a fleet is credited with what its members did.
    let mut used = HashMap::<String, (u64, BTreeSet<String>)>::new();
    for count in traffic.counts.iter().filter(|count| count.decision == Verdict::Allow) {
        let entry = registry.enrolment(&count.agent).map_or_else(|| count.agent.clone(), |entry| entry.id.clone());
        let (calls, rules) = used.entry(entry).or_default();
        *calls += count.calls;
        rules.extend(count.rules.iter().cloned());
    }
    let mut agents = registry.agents();
    agents.retain(|agent| {
        agent.status != Status::Retired
            && scopes.iter().all(|scope| scope.covers(&agent.id))
            && filter.agent.as_ref().is_none_or(|id| *id == agent.id)
            && filter.group.as_ref().is_none_or(|group| agent.profile.groups.contains(group))
    });
    let line = move |entry: Arc<AgentRecord>| {
        let (agent, (calls, used)) =
            (Arc::new(entry.profile.principal(&entry.id)), used.remove(&entry.id).unwrap_or_default());
        let Rights { actions, with_approval, permits } = policies.rights(&agent);
        let exceptions: Vec<_> = (policies.exceptions().iter().filter(|it| it.is_for(&agent, Utc::now())))
            .map(|it| {
                format!(
                    "{} lifts {} until {} ({}: {})",
                    it.id,
                    it.rule,
                    it.expires.format("%FT%TZ"),
                    it.owner,
                    it.reason
                )
            })
            .collect();
        let hosts = match policies.reach(&agent) {
            Reach::Everything => vec!["every host".to_owned()],
            Reach::Only(hosts) => hosts.iter().map(ToString::to_string).collect(),
        };
        let (profile, unused) = (&entry.profile, permits.difference(&used).collect::<Vec<_>>());
        let findings = [
            (profile.owner.trim().is_empty(), "no owner"),
            (entry.status == Status::Pending, "called without being registered"),
            (entry.status == Status::Active && calls == 0, "not used"),
            (profile.expires.is_some_and(|time| time < Utc::now()), "expired"),
            (calls > 0 && !unused.is_empty(), "unused permits"),
            (policies.is_observed(&agent), "in observe mode"),
            (profile.groups.iter().any(|group| policies.group_slip(group).is_some()), "unknown group"),
        ];
        let findings: Vec<_> = findings.into_iter().filter_map(|(holds, finding)| holds.then_some(finding)).collect();
        row![
            entry.id,
            profile.owner,
            entry.status,
            profile.groups,
            findings,
            calls,
            unused,
            permits,
            actions,
            hosts,
            with_approval,
            exceptions
        ]
    };
    let rows = tokio::task::spawn_blocking(move || agents.into_iter().map(line).collect())
        .await
        .map_err(Problem::unavailable)?;
    Ok(Table {
        name: "access",
        title: "Access review",
        note: "Under today's policies. An action is listed if some call of that kind could be allowed, given the forbids, \
               ceilings and exceptions. A permit is unused if it allowed none of the agent's calls in the period."
            .into(),
        columns: &["agent", "owner", "status", "groups", "findings", "allowed", "unused_permits", "permits", "actions", "hosts", "with_approval", "exceptions"],
        rows,
        bars: &[],
    })
}
