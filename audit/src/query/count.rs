//! How many calls there were of each kind, counted by the store.

use std::pin::pin;

use chrono::{DateTime, Utc};
use futures_util::TryStreamExt;
use sandgate_policies::Verdict;
use sandgate_store::Store;

use super::filter::{Filter, Sql};
use super::pages;
use crate::paging::Bounds;
use crate::{DecisionRecord, Error};

/// Calls that are alike in all of these.
#[derive(Debug)]
pub struct Count {
    pub agent: String,
    pub provider: String,
    pub action: String,
    pub decision: Verdict,
    pub rules: Vec<String>,
    pub hosts: Vec<String>,
    pub calls: u64,
    /// The time of the latest.
    pub last: DateTime<Utc>,
}

/// Equal spans of time, counted from midnight on the epoch's day in a zone that is `utc_offset` seconds ahead of UTC.
#[derive(Clone, Copy)]
pub struct Steps {
    pub seconds: i64,
    pub utc_offset: i64,
}

impl Steps {
    pub fn of(self, time: DateTime<Utc>) -> i64 {
        (time.timestamp() + self.utc_offset) / self.seconds.max(1)
    }

    pub fn start(self, step: i64) -> DateTime<Utc> {
        DateTime::from_timestamp(step * self.seconds - self.utc_offset, 0).unwrap_or_default()
    }
}

/// Calls are also apart if they are in different steps.
pub async fn count(store: &Store, filter: &Filter, step: Steps) -> Result<Vec<Count>, Error> {
    if filter.text.is_some() || filter.parent.is_some() || filter.would_refuse {
        return count_by_reading(store, filter, step, |record| record).await;
    }
    let mut sql = Sql::new(store);
    let conditions = filter.conditions(&mut sql);
    let select = |condition| {
        format!(
            "SELECT agent, provider, action, decision, terms, count(*), max(time) FROM audit_records WHERE {condition}
             GROUP BY agent, provider, action, decision, terms, (time / 1000000 + {}) / {}",
            step.utc_offset,
            step.seconds.max(1)
        )
    };
    let rows: Vec<(String, String, String, String, String, i64, i64)> =
        sql.fetch(conditions.iter().map(select).collect::<Vec<_>>().join(" UNION ALL "), Bounds::NONE).await?.items;
    let mut counts = Vec::new();
    for (agent, provider, action, decision, terms, calls, last) in rows {
        let named = |kind| terms.split('\n').filter_map(|term| term.strip_prefix(kind)).map(str::to_owned).collect();
        counts.push(Count {
            agent,
            provider,
            action,
            decision: serde_json::from_value(decision.into())?,
            rules: named("rule:"),
            hosts: named("host:"),
            calls: calls.unsigned_abs(),
            last: DateTime::from_timestamp_micros(last).unwrap_or_default(),
        });
    }
    Ok(counts)
}

/// The calls whose refusal was not enforced, each with the decision and rules that it would have had.
pub async fn count_as_enforced(store: &Store, filter: &Filter, step: Steps) -> Result<Vec<Count>, Error> {
    let enforce = |record: DecisionRecord| match record.would_be.clone() {
        Some(would_be) => DecisionRecord { decision: would_be.decision, policies: would_be.policies, ..record },
        None => record,
    };
    count_by_reading(store, &Filter { would_refuse: true, ..filter.clone() }, step, enforce).await
}

/// The store alone cannot tell which calls mention a text, have a parent, or would have been refused.
async fn count_by_reading(
    store: &Store,
    filter: &Filter,
    step: Steps,
    view: fn(DecisionRecord) -> DecisionRecord,
) -> Result<Vec<Count>, Error> {
    let (mut pages, mut alike) = (pin!(pages(store.clone(), filter.clone())), std::collections::BTreeMap::new());
    while let Some(page) = pages.try_next().await? {
        for record in page.into_iter().map(|call| view(call.record)) {
            let step = step.of(record.time);
            let key =
                (record.agent, record.provider, record.action, record.decision, record.policies, record.hosts, step);
            let (calls, last) = alike.entry(key).or_insert((0, record.time));
            *calls += 1;
            *last = record.time.max(*last);
        }
    }
    let count = |((agent, provider, action, decision, rules, hosts, _), (calls, last))| Count {
        agent,
        provider,
        action,
        decision,
        rules,
        hosts,
        calls,
        last,
    };
    Ok(alike.into_iter().map(count).collect())
}
