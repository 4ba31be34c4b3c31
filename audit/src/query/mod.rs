//! Finds calls, each with its outcome joined in.

mod count;
mod filter;
mod text_index;

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use futures_util::stream::{self, Stream};
use sandgate_policies::{Operation, Verdict};
use sandgate_store::Store;
use serde::Serialize;
use sqlx::FromRow;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use uuid::Uuid;

pub use self::count::{Count, Steps, count, count_as_enforced};
use self::filter::Sql;
pub use self::filter::{Filter, NO_PERMIT, NOT_DECIDED};
pub use self::text_index::{build_text_index, drop_text_index, has_text_index};
use crate::Error;
use crate::paging::{Bounds, PAGE_BYTES, Page};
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
    /// Its command was started, and the agent left it running.
    Detached,
    /// It was allowed, and nobody saw how it ended.
    Unknown,
}

/// The first calls that match: the newest, unless the filter says otherwise. There are at most `limit`, and fewer if they
/// are long. A full page is never empty.
pub async fn page(store: &Store, filter: &Filter, limit: u32) -> Result<Page<Call>, Error> {
    let (mut filter, mut calls, mut bytes) = (near_parent(store, filter.clone()).await?, Vec::new(), 0);
    loop {
        let Page { items, is_full } = candidates(store, &filter, limit).await?;
        filter.before = items.last().map(|(call, _)| call.place());
        for (call, size) in items.into_iter().filter(|(call, _)| filter.confirms(call)) {
            calls.push(call);
            bytes += size;
        }
        if !is_full || calls.len() >= limit as usize || bytes > PAGE_BYTES {
            let is_full = is_full || calls.len() > limit as usize;
            calls.truncate(limit as usize);
            return Ok(Page { items: calls, is_full });
        }
    }
}

/// The first `limit` calls that match, however long they are. Those past the first page come without their
/// operations and output.
pub async fn query(store: &Store, filter: &Filter, limit: u32) -> Result<Vec<Call>, Error> {
    let (mut filter, mut calls) = (filter.clone(), Vec::<Call>::new());
    loop {
        let Page { mut items, is_full } = page(store, &filter, limit - calls.len() as u32).await?;
        if !calls.is_empty() {
            items.iter_mut().for_each(Call::lighten);
        }
        calls.extend(items);
        if !is_full || calls.len() >= limit as usize {
            return Ok(calls);
        }
        filter.before = calls.last().map(Call::place);
    }
}

/// Every call that matches, a page at a time.
pub fn pages(store: Store, filter: Filter) -> impl Stream<Item = Result<Vec<Call>, Error>> + Send {
    stream::try_unfold((store, Some(filter)), |(store, filter)| async move {
        let Some(filter) = filter else { return Ok(None) };
        let Page { items, is_full } = page(&store, &filter, PAGE).await?;
        let next = items.last().filter(|_| is_full).map(|last| Filter { before: Some(last.place()), ..filter });
        Ok(Some((items, (store, next))))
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

/// Each with its stored size.
async fn candidates(store: &Store, filter: &Filter, limit: u32) -> Result<Page<(Call, usize)>, Error> {
    let mut reach = text_index::NEARBY;
    while let Some(nearby) = text_index::nearby(store, filter, reach).await? {
        let found = among(store, &nearby, None, limit).await?;
        // Twice as many calls as should fill the page, at the rate at which these matched.
        match (2 * reach * limit as usize).checked_div(found.items.len()) {
            _ if found.is_full => return Ok(found),
            Some(farther) if farther <= text_index::FARTHEST => reach = farther,
            _ => return among(store, filter, text_index::mentions(store, filter).await?, limit).await,
        }
    }
    among(store, filter, None, limit).await
}

/// The candidates among the calls with these ids, or else among all.
async fn among(
    store: &Store,
    filter: &Filter,
    ids: Option<Vec<Uuid>>,
    limit: u32,
) -> Result<Page<(Call, usize)>, Error> {
    let (way, next, past) = if filter.oldest_first { ("ASC", "min", ">") } else { ("DESC", "max", "<") };
    let mut sql = Sql::new(store);
    let (order, slots) =
        (format!("ORDER BY time {way}, id {way}"), ids.is_none().then(|| filter.slots(&mut sql)).flatten());
    let ids = ids.map(|ids| sql.text(ids.iter().map(Uuid::to_string).collect::<Vec<_>>().join(",")));
    // The offset keeps Postgres from reading all calls in order of time to find these few.
    let few = |ids| {
        format!("(SELECT * FROM audit_records WHERE id = ANY(string_to_array({ids}, ',')) OFFSET 0) AS audit_records")
    };
    let table = ids.map_or("audit_records".into(), few);
    let first =
        |condition| format!("SELECT chain, time, id, body FROM {table} WHERE {condition} {order} LIMIT {limit}");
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
                 WHERE o.id = d.id AND o.kind = 'outcome' AND o.time > d.time - {CLOCK_STEP} ORDER BY o.time DESC LIMIT 1),
                coalesce((SELECT alive_until > {clock} FROM chain_progress p WHERE p.chain = d.chain), false)
         FROM ({branches}) AS d {order} LIMIT {limit}"
    );
    type Stored = (String, Option<String>, bool);
    let size = |(decision, outcome, _): &Stored| decision.len() + outcome.as_ref().map_or(0, String::len);
    let Page { items, is_full } =
        sql.fetch(statement, Bounds { rows: limit as usize, bytes: PAGE_BYTES, size }).await?;
    let join = |stored: Stored| {
        let outcome = stored.1.as_deref().map(serde_json::from_str).transpose()?;
        Ok((Call::new(serde_json::from_str(&stored.0)?, outcome, stored.2), size(&stored)))
    };
    Ok(Page { items: items.into_iter().map(join).collect::<Result<_, Error>>()?, is_full })
}

/// The time of the last record about each of these sandboxes.
pub async fn last_calls(store: &Store, sandboxes: &[&str]) -> Result<Vec<(String, DateTime<Utc>)>, Error> {
    if sandboxes.is_empty() {
        return Ok(Vec::new());
    }
    let mut sql = Sql::new(store);
    let ids = sandboxes.iter().map(|id| sql.text((*id).to_owned())).collect::<Vec<_>>().join(", ");
    let statement = format!("SELECT sandbox, max(time) FROM audit_records WHERE sandbox IN ({ids}) GROUP BY sandbox");
    let rows: Vec<(String, i64)> = sql.fetch(statement, Bounds::NONE).await?.items;
    Ok(rows.into_iter().filter_map(|(id, time)| Some((id, DateTime::from_timestamp_micros(time)?))).collect())
}

pub(crate) async fn decisions_by_id(store: &Store, ids: Vec<Uuid>) -> Result<Vec<DecisionRecord>, Error> {
    let rows: Vec<(String,)> = of_decisions(store, "body", ids).await?;
    Ok(rows.iter().filter_map(|(body,)| serde_json::from_str(body).ok()).collect())
}

pub(crate) async fn decision_sizes(store: &Store, ids: Vec<Uuid>) -> Result<HashMap<Uuid, usize>, Error> {
    let rows: Vec<(String, i64)> = of_decisions(store, "id, CAST(octet_length(body) AS BIGINT)", ids).await?;
    Ok(rows.into_iter().filter_map(|(id, size)| Some((id.parse().ok()?, size as usize))).collect())
}

async fn of_decisions<T>(store: &Store, columns: &str, ids: Vec<Uuid>) -> Result<Vec<T>, Error>
where
    T: for<'r> FromRow<'r, PgRow> + for<'r> FromRow<'r, SqliteRow> + Send + Unpin + 'static,
{
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let mut sql = Sql::new(store);
    let ids = ids.iter().map(|id| sql.text(id.to_string())).collect::<Vec<_>>().join(", ");
    let statement = format!("SELECT {columns} FROM audit_records WHERE kind = 'decision' AND id IN ({ids})");
    Ok(sql.fetch(statement, Bounds::NONE).await?.items)
}

impl Call {
    pub(crate) fn new(mut record: DecisionRecord, outcome: Option<Outcome>, writer_lives: bool) -> Self {
        record.sandbox = record.sandbox.or_else(|| outcome.as_ref()?.sandbox.clone());
        // What the guard asks or reports has no outcome to wait for.
        let operation = record.question.as_ref().and_then(|question| question.operations.first());
        let is_from_guard = record.activity.is_some() || matches!(operation, Some(Operation::Runtime(_)));
        let state = match (record.decision, &outcome, writer_lives) {
            (Verdict::Allow, Some(Outcome { exit_code: None, error: Some(error), .. }), _)
                if error == Outcome::NOT_SEEN =>
            {
                State::Unknown
            }
            (Verdict::Allow, Some(Outcome { exit_code: None, process: Some(_), error, .. }), _)
                if error.as_ref().is_none_or(|error| error == Outcome::DISCONNECTED) =>
            {
                State::Detached
            }
            (Verdict::Allow, Some(_), _) => State::Ended,
            (Verdict::Allow, None, _) if is_from_guard => State::Ended,
            (Verdict::Allow, None, true) => State::Running,
            (Verdict::Allow, None, false) => State::Unknown,
            _ => State::Refused,
        };
        Self { record, state, outcome }
    }

    /// Drops the parts that can be long.
    pub fn lighten(&mut self) {
        self.record.question.iter_mut().for_each(|question| question.operations = Vec::new());
        self.outcome.iter_mut().for_each(Outcome::lighten);
        self.record.activity = None;
    }

    fn place(&self) -> (DateTime<Utc>, Uuid) {
        (self.record.time, self.record.id)
    }
}
