//! How long sandboxes ran, and what that is likely to have cost.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::pin::pin;

use chrono::{DateTime, TimeDelta, Utc};
use futures_util::TryStreamExt;
use sandgate_audit::{Call, Filter, last_calls, pages};
use sandgate_policies::{Operation, Verdict};

use super::traffic::Traffic;
use super::{Table, row};
use crate::admin::{Admin, Problem};

#[derive(Default)]
struct Usage {
    calls: u64,
    sandboxes: u64,
    hours: f64,
    dollars: f64,
}

pub async fn by_provider(admin: &Admin, filter: &Filter, traffic: &Traffic) -> Result<Table, Problem> {
    let allowed =
        |action: &str| Filter { action: Some(action.into()), decision: Some(Verdict::Allow), ..filter.clone() };
    let (store, mut usage) = (&admin.records.reader, BTreeMap::<String, Usage>::new());
    for count in traffic.counts.iter().filter(|count| count.decision == Verdict::Allow) {
        usage.entry(count.provider.clone()).or_default().calls += count.calls;
    }
    // These may have outlived the time that they were made for.
    let (mut managed, mut changes) = (HashSet::new(), pin!(pages(store.clone(), allowed("manageSandbox"))));
    while let Some(page) = changes.try_next().await? {
        managed.extend(page.into_iter().filter_map(|call| Some((call.record.provider, call.record.sandbox?))));
    }
    let until = filter.until.into_iter().fold(Utc::now(), Ord::min);

    let mut creates = pin!(pages(store.clone(), allowed("createSandbox")));
    while let Some(page) = creates.try_next().await? {
        let ends = ends_of(admin, &page).await?;
        for call in page {
            let (Some(made), record) = (call.outcome.and_then(|outcome| outcome.sandbox), call.record) else {
                continue;
            };
            let mut operations = record.question.iter().flat_map(|question| &question.operations);
            let Some(Operation::CreateSandbox(create)) = operations.find(|one| one.action() == "createSandbox") else {
                continue;
            };
            let key = (record.provider.clone(), made);
            let ttl = create.ttl_seconds.filter(|ttl| *ttl > 0 && !managed.contains(&key));
            let lapse =
                ttl.and_then(|ttl| record.time.checked_add_signed(TimeDelta::try_seconds(ttl.try_into().ok()?)?));
            let end = ends.get(&key).copied().into_iter().chain(lapse).fold(until, Ord::min);
            let hours = (end - record.time).as_seconds_f64().max(0.0) / 3600.0;
            let hourly = admin.config.prices.get(&record.provider).map_or(0.0, |prices| prices.hourly(create));
            let total = usage.entry(record.provider).or_default();
            (total.sandboxes, total.hours, total.dollars) =
                (total.sandboxes + 1, total.hours + hours, total.dollars + hours * hourly);
        }
    }
    let round = |number: f64, scale: f64| (number * scale).round() / scale;
    let line = |(provider, usage): (String, Usage)| {
        let dollars = admin.config.prices.contains_key(&provider).then(|| round(usage.dollars, 100.0));
        row![provider, usage.calls, usage.sandboxes, round(usage.hours, 1000.0), dollars]
    };
    Ok(Table {
        name: "usage",
        title: "Usage and estimated cost",
        note: "For the sandboxes made in the period, at the config's prices. Time spent paused counts too. It is an estimate, not a bill.".into(),
        columns: &["provider", "calls", "sandboxes", "sandbox_hours", "estimated_usd"],
        rows: usage.into_iter().map(line).collect(),
        bars: &["sandbox_hours"],
    })
}

/// By account and id. For a sandbox that the registry has forgotten, the time of its last call stands in.
async fn ends_of(admin: &Admin, creates: &[Call]) -> Result<HashMap<(String, String), DateTime<Utc>>, Problem> {
    let (records, mut made, mut ends) = (&admin.records, BTreeMap::<_, Vec<_>>::new(), HashMap::new());
    for call in creates {
        made.entry(&call.record.provider).or_default().extend(call.outcome.iter().flat_map(|it| it.sandbox.as_deref()));
    }
    for (account, mut ids) in made {
        let mut known = records.registry.sandbox_ends(account, &ids).await?;
        ids.retain(|id| !known.contains_key(*id) && records.registry.live_sandbox(account, id).is_none());
        known.extend(last_calls(&records.reader, &ids).await?);
        ends.extend(known.into_iter().map(|(id, end)| ((account.clone(), id), end)));
    }
    Ok(ends)
}
