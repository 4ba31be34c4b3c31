//! What agents did: by agent, rule, host and time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::pin::pin;

use chrono::{DateTime, Utc};
use futures_util::TryStreamExt;
use sandgate_audit::{Activity, Call, Count, Filter, NO_PERMIT, NOT_DECIDED, Steps, count, count_as_enforced, pages};
use sandgate_policies::Verdict;
use sandgate_store::Store;
use serde::Serialize;

use super::{Table, row};
use crate::admin::Problem;
use crate::state::ADMINISTRATION;

/// In seconds. A trend takes the shortest that gives no more than `BARS`.
const STEPS: [i64; 8] = [60, 300, 1_800, 3_600, 21_600, 86_400, 604_800, 2_592_000];
const BARS: i64 = 62;
pub const LISTED_CALLS: u32 = 10_000;

/// The calls to providers in a period.
pub struct Traffic {
    pub counts: Vec<Count>,
    period: Range<DateTime<Utc>>,
    step: Steps,
}

#[derive(Serialize)]
pub struct Trend {
    pub step_seconds: i64,
    pub points: Vec<Point>,
}

#[derive(Serialize)]
pub struct Point {
    pub time: DateTime<Utc>,
    #[serde(flatten)]
    pub calls: Tally,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Tally {
    pub allowed: u64,
    pub asked: u64,
    pub denied: u64,
}

#[derive(Default)]
struct Group<'a> {
    calls: Tally,
    counts: Vec<&'a Count>,
}

impl Traffic {
    /// A trend's days start at midnight in the zone that is `utc_offset` seconds ahead of UTC.
    pub async fn count(
        store: &Store,
        filter: &Filter,
        period: Range<DateTime<Utc>>,
        utc_offset: i64,
    ) -> Result<Self, Problem> {
        let step = Steps { seconds: step_for(&period), utc_offset };
        let mut counts = count(store, filter, step).await?;
        counts.retain(|count| count.provider != ADMINISTRATION && count.action != Activity::ACTION);
        Ok(Self { counts, period, step })
    }

    /// Only the calls whose refusal was not enforced, as if it had been.
    pub async fn count_as_enforced(
        store: &Store,
        filter: &Filter,
        period: Range<DateTime<Utc>>,
    ) -> Result<Self, Problem> {
        let step = Steps { seconds: step_for(&period), utc_offset: 0 };
        Ok(Self { counts: count_as_enforced(store, filter, step).await?, period, step })
    }

    pub fn period(&self) -> Range<DateTime<Utc>> {
        self.period.clone()
    }

    pub fn trend(&self) -> Trend {
        let place = |time| self.step.of(time);
        let mut calls = HashMap::<i64, Tally>::new();
        self.counts.iter().for_each(|count| calls.entry(place(count.last)).or_default().add(count));
        let point =
            |place: i64| Point { time: self.step.start(place), calls: calls.get(&place).copied().unwrap_or_default() };
        Trend {
            step_seconds: self.step.seconds,
            points: (place(self.period.start)..=place(self.period.end)).map(point).collect(),
        }
    }

    pub fn activity(&self) -> Table {
        let line = |(agent, group): (&str, Group)| {
            let Tally { allowed, asked, denied } = group.calls;
            let [sandboxes, commands] = ["createSandbox", "exec"].map(|action| group.allowed(action));
            row![agent, allowed, asked, denied, sandboxes, commands, group.last()]
        };
        Table {
            name: "activity",
            title: "Activity by agent",
            note: "Calls to providers. Sandboxes and commands count those that were allowed.".into(),
            columns: &["agent", "allowed", "asked", "denied", "sandboxes", "commands", "last"],
            rows: self.by(|count| vec![&count.agent]).into_iter().map(line).collect(),
            bars: &["allowed", "asked", "denied"],
        }
    }

    pub fn refusals(&self) -> Table {
        let groups = self.by(|count| match count.decision {
            Verdict::Allow => Vec::new(),
            _ if !count.rules.is_empty() => count.rules.iter().map(String::as_str).collect(),
            _ if count.action == "unknown" => vec![NOT_DECIDED],
            _ => vec![NO_PERMIT],
        });
        let line = |(rule, group): (&str, Group)| {
            row![rule, group.calls.asked, group.calls.denied, group.agents(), group.last()]
        };
        Table {
            name: "refusals",
            title: "Refusals by rule",
            note: "A call that several rules refused counts under each.".into(),
            columns: &["rule", "asked", "denied", "agents", "last"],
            rows: groups.into_iter().map(line).collect(),
            bars: &["asked", "denied"],
        }
    }

    /// Of what `count_as_enforced` found.
    pub fn would_refuse(&self) -> Table {
        Table {
            name: "would-refuse",
            title: "What would have been refused",
            note:
                "Calls that went on because of observe mode or shadow mode, by the rule that would have refused them."
                    .into(),
            ..self.refusals()
        }
    }

    pub fn destinations(&self) -> Table {
        let line = |(host, group): (&str, Group)| {
            let Tally { allowed, asked, denied } = group.calls;
            row![host, allowed, asked, denied, group.allowed("connect"), group.agents(), group.last()]
        };
        Table {
            name: "destinations",
            title: "Destinations",
            note: "Commands that name a host, and connections to it. Connections are those that the egress proxy let through.".into(),
            columns: &["host", "allowed", "asked", "denied", "connections", "agents", "last"],
            rows: self.by(|count| count.hosts.iter().map(String::as_str).collect()).into_iter().map(line).collect(),
            bars: &["allowed", "asked", "denied"],
        }
    }

    /// The busiest first.
    fn by<'a>(&'a self, keys: impl Fn(&'a Count) -> Vec<&'a str>) -> Vec<(&'a str, Group<'a>)> {
        let mut groups = BTreeMap::<&str, Group>::new();
        for count in &self.counts {
            for key in keys(count) {
                let group = groups.entry(key).or_default();
                group.calls.add(count);
                group.counts.push(count);
            }
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, group)| std::cmp::Reverse(group.calls.total()));
        groups
    }
}

impl Tally {
    pub fn total(&self) -> u64 {
        self.allowed + self.asked + self.denied
    }

    fn add(&mut self, count: &Count) {
        *match count.decision {
            Verdict::Allow => &mut self.allowed,
            Verdict::Ask => &mut self.asked,
            Verdict::Deny => &mut self.denied,
        } += count.calls;
    }
}

impl Group<'_> {
    fn allowed(&self, action: &str) -> u64 {
        self.counts
            .iter()
            .filter(|count| count.action == action && count.decision == Verdict::Allow)
            .map(|count| count.calls)
            .sum()
    }

    fn agents(&self) -> usize {
        self.counts.iter().map(|count| &count.agent).collect::<BTreeSet<_>>().len()
    }

    fn last(&self) -> Option<DateTime<Utc>> {
        self.counts.iter().map(|count| count.last).max()
    }
}

fn step_for(period: &Range<DateTime<Utc>>) -> i64 {
    let span = (period.end - period.start).num_seconds();
    STEPS.into_iter().find(|step| span / step <= BARS).unwrap_or(span / BARS)
}

/// The oldest calls that match and are `wanted`, and a sentence to add if there are more.
pub async fn listed(
    store: &Store,
    filter: Filter,
    wanted: fn(&Call) -> bool,
) -> Result<(Vec<Call>, &'static str), Problem> {
    let (mut pages, mut calls) = (pin!(pages(store.clone(), Filter { oldest_first: true, ..filter })), Vec::new());
    while calls.len() <= LISTED_CALLS as usize
        && let Some(page) = pages.try_next().await?
    {
        calls.extend(page.into_iter().filter(wanted));
    }
    let more = calls.len() > LISTED_CALLS as usize;
    calls.truncate(LISTED_CALLS as usize);
    Ok((calls, if more { " Only the first 10,000 are listed; `sandgate audit export` has them all." } else { "" }))
}
