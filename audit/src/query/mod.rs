//! Finds calls, each with its outcome joined in.

mod count;
mod filter;

use futures_util::stream::{self, Stream};
use sandgate_policies::{Operation, Verdict};
use sandgate_store::Store;
use serde::Serialize;
use uuid::Uuid;

pub use self::count::{Count, count, count_as_enforced};
pub use self::filter::Filter;
use self::filter::Sql;
use crate::Error;
use crate::record::{DecisionRecord, Outcome};
use crate::table::SLOT;

const PAGE: u32 = 500;
/// How far a clock may have stepped back between a decision and its outcome. It spares a look into older months.
const CLOCK_STEP: i64 = 86_400_000_000;
/// How far behind another replica's clock may be.
const CLOCK_SKEW: chrono::TimeDelta = chrono::TimeDelta::minutes(10);

#[derive(Clone, Debug, Serialize)]
pub struct Call {
    #[serde(flatten)]
    pub record: DecisionRecord,
    pub state: State,
    /// `None` unless the call has ended, and for what the guard asks or reports.
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Refused,
    Running,
    Ended,
    /// It was allowed, and its gateway went away without saying how it ended.
    Unknown,
}

/// The first `limit` calls that match: the newest, unless the filter says otherwise.
pub async fn query(store: &Store, filter: &Filter, limit: u32) -> Result<Vec<Call>, Error> {
    let (mut filter, mut calls) = (near_parent(store, filter.clone()).await?, Vec::new());
    loop {
        let page = candidates(store, &filter, limit).await?;
        let last = page.last().filter(|_| page.len() == limit as usize).map(Call::place);
        calls.extend(page.into_iter().filter(|call| filter.confirms(&call.record)));
        if last.is_none() || calls.len() >= limit as usize {
            calls.truncate(limit as usize);
            return Ok(calls);
        }
        filter.before = last;
    }
}

/// Every call that matches, a page at a time.
pub fn pages(store: Store, filter: Filter) -> impl Stream<Item = Result<Vec<Call>, Error>> + Send {
    stream::try_unfold((store, Some(filter)), |(store, filter)| async move {
        let Some(filter) = filter else { return Ok(None) };
        let page = query(&store, &filter, PAGE).await?;
        let last = page.last().filter(|_| page.len() == PAGE as usize);
        let next = last.map(|last| Filter { before: Some(last.place()), ..filter });
        Ok(Some((page, (store, next))))
    })
}

/// A call's parts are in its sandbox, or else by its agent, and come after it. That puts a search for them on an index.
/// A term would not do: records that are already stored have none for their parent, and their terms are verified.
async fn near_parent(store: &Store, mut filter: Filter) -> Result<Filter, Error> {
    let Some(id) = filter.parent else { return Ok(filter) };
    if let Some(parent) = decisions_by_id(store, vec![id]).await?.pop() {
        filter.since = filter.since.max(parent.time.checked_sub_signed(CLOCK_SKEW));
        match parent.sandbox {
            Some(sandbox) => filter.sandbox.get_or_insert(sandbox),
            None => filter.agent.get_or_insert(parent.agent),
        };
    }
    Ok(filter)
}

async fn candidates(store: &Store, filter: &Filter, limit: u32) -> Result<Vec<Call>, Error> {
    let (way, next, past) = if filter.oldest_first { ("ASC", "min", ">") } else { ("DESC", "max", "<") };
    let mut sql = Sql::new(store);
    let (order, slots) = (format!("ORDER BY time {way}, id {way}"), filter.slots(&mut sql));
    let first =
        |condition| format!("SELECT chain, time, id, body FROM audit_records WHERE {condition} {order} LIMIT {limit}");
    let branches = filter.conditions(&mut sql).into_iter().map(|condition| match &slots {
        None => format!("SELECT * FROM ({}) AS some_calls", first(condition)),
        // Steps from slot to slot, and stops once the page is full. With an ORDER BY, Postgres would read them all.
        Some(slots) => format!(
            "(WITH RECURSIVE slots (start) AS (
                  SELECT {next}(time) FROM audit_terms WHERE {slots} UNION ALL
                  SELECT (SELECT {next}(time) FROM audit_terms WHERE {slots} AND time {past} start)
                  FROM slots WHERE start IS NOT NULL)
              SELECT r.* FROM slots, LATERAL ({}) AS r LIMIT {limit})",
            first(format!("{condition} AND time >= start AND time < start + {SLOT}"))
        ),
    });
    let (branches, clock) = (branches.collect::<Vec<_>>().join(" UNION ALL "), store.clock());
    let statement = format!(
        "SELECT body,
                (SELECT body FROM audit_records o
                 WHERE o.id = d.id AND o.kind = 'outcome' AND o.time > d.time - {CLOCK_STEP} LIMIT 1),
                coalesce((SELECT alive_until > {clock} FROM chain_progress p WHERE p.chain = d.chain), false)
         FROM ({branches}) AS d {order} LIMIT {limit}"
    );
    let rows: Vec<(String, Option<String>, bool)> = sql.fetch(statement).await?;
    let join = |(decision, outcome, alive): (String, Option<String>, bool)| {
        Ok(Call::new(
            serde_json::from_str(&decision)?,
            outcome.as_deref().map(serde_json::from_str).transpose()?,
            alive,
        ))
    };
    rows.into_iter().map(join).collect()
}

pub(crate) async fn decisions_by_id(store: &Store, ids: Vec<Uuid>) -> Result<Vec<DecisionRecord>, Error> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let mut sql = Sql::new(store);
    let ids = ids.iter().map(|id| sql.text(id.to_string())).collect::<Vec<_>>().join(", ");
    let rows: Vec<(String,)> =
        sql.fetch(format!("SELECT body FROM audit_records WHERE kind = 'decision' AND id IN ({ids})")).await?;
    Ok(rows.iter().filter_map(|(body,)| serde_json::from_str(body).ok()).collect())
}

impl Call {
    pub(crate) fn new(mut record: DecisionRecord, outcome: Option<Outcome>, writer_lives: bool) -> Self {
        record.sandbox = record.sandbox.or_else(|| outcome.as_ref()?.sandbox.clone());
        // What the guard asks or reports has no outcome to wait for.
        let operation = record.question.as_ref().and_then(|question| question.operations.first());
        let is_from_guard = record.activity.is_some() || matches!(operation, Some(Operation::Runtime(_)));
        let state = match (record.decision, &outcome, writer_lives) {
            (Verdict::Allow, Some(_), _) => State::Ended,
            (Verdict::Allow, None, _) if is_from_guard => State::Ended,
            (Verdict::Allow, None, true) => State::Running,
            (Verdict::Allow, None, false) => State::Unknown,
            _ => State::Refused,
        };
        Self { record, state, outcome }
    }

    fn place(&self) -> (chrono::DateTime<chrono::Utc>, Uuid) {
        (self.record.time, self.record.id)
    }
}
