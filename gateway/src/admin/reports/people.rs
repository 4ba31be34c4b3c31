//! Who can administer the gateway, and what their roles let them do.

use std::collections::BTreeMap;
use std::pin::pin;

use chrono::{DateTime, Utc};
use futures_util::TryStreamExt;
use sandgate_audit::{Filter, pages};
use sandgate_policies::Verdict;

use super::{Table, row};
use crate::admin::access::{ACTIONS, SIGN_IN};
use crate::admin::{Admin, Administrator, Problem, Roles};

/// The holders of the config's tokens, and whoever signed in during the period.
pub async fn table(admin: &Admin, filter: &Filter) -> Result<Table, Problem> {
    let tokens = admin.config.admin.iter().flat_map(|settings| &settings.tokens);
    let mut people: BTreeMap<_, (Vec<String>, Option<DateTime<Utc>>)> =
        tokens.map(|(name, token)| (name.clone(), (token.groups.clone(), None))).collect();
    let holders: Vec<_> = people.keys().cloned().collect();
    let (action, decision) = (Some(SIGN_IN.into()), Some(Verdict::Allow));
    let sign_ins = Filter { action, decision, since: filter.since, until: filter.until, ..Filter::default() };
    let mut sign_ins = pin!(pages(admin.records.reader.clone(), sign_ins));
    while let Some(page) = sign_ins.try_next().await? {
        for record in page.into_iter().map(|call| call.record) {
            let (_, last) = people.entry(record.person.unwrap_or_default()).or_insert((record.person_groups, None));
            last.get_or_insert(record.time);
        }
    }
    people.retain(|name, _| filter.person.as_ref().is_none_or(|person| person == name));

    let (policies, registry) = (admin.policies().await?, admin.records.registry.clone());
    let own = admin.access.is_none().then(|| Roles::open(&admin.config)).transpose().map_err(Problem::unavailable)?;
    let with_role = |(name, (groups, last))| {
        let person = Administrator { name, groups };
        (own.as_ref().map_or_else(|| admin.role(&person), |roles| roles.of(&person, policies.clone())), person, last)
    };
    let people: Vec<_> = people.into_iter().map(with_role).collect();
    let rows = tokio::task::spawn_blocking(move || {
        let (agents, mut rows) = (registry.principals(), Vec::new());
        for (role, person, last) in people {
            let right = |action: &'static str| {
                if role.covers_everything(action) {
                    return Some(action.to_owned());
                }
                let count = agents.iter().filter(|agent| role.covers(action, agent)).count();
                (count > 0 || role.allows(action, None))
                    .then(|| format!("{action} ({count} of {} agents)", agents.len()))
            };
            let rights: Vec<_> = ACTIONS.into_iter().filter(|action| role.might(action)).filter_map(right).collect();
            let findings = [(last.is_none(), "not used"), (rights.is_empty(), "no role")];
            let findings: Vec<_> =
                findings.into_iter().filter_map(|(holds, finding)| holds.then_some(finding)).collect();
            rows.push(row![person.name, holders.contains(&person.name), person.groups, findings, last, rights]);
        }
        rows
    });
    Ok(Table {
        name: "people",
        title: "People",
        note: "Under today's roles. It has the holders of the config's tokens, and whoever signed in during the period, with the \
               groups of their last sign-in. Your identity provider knows who else could."
            .into(),
        columns: &["person", "has_token", "groups", "findings", "last_sign_in", "rights"],
        rows: rows.await.map_err(Problem::unavailable)?,
        bars: &[],
    })
}
