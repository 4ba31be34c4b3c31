//! Hands out each record at least once, in its chain's order, to whichever replica asks.

use std::collections::HashMap;
use std::time::Duration;

use sandgate_store::{Store, on_pool};
use sqlx::AssertSqlSafe;
use uuid::Uuid;

use crate::proof::rows_after;
use crate::query::{decision_sizes, decisions_by_id};
use crate::record::Record;
use crate::{Call, Error};

const BATCH_BYTES: usize = 512 << 10;
/// A writer that has been silent for this many microseconds has no commit under way.
const LONG_GONE: i64 = 300_000_000;
/// For a row `p` of `chain_progress`. The first is what its index holds.
pub(crate) const UNDRAINED: &str = "drained_at <> alive_until";
pub(crate) const HAS_MORE: &str = "(SELECT max(seq) FROM audit_records r WHERE r.chain = p.chain) > forwarded";

pub struct Feed {
    store: Store,
    lease: Duration,
    /// Lets it take again what it had leased when the store went away.
    name: String,
}

pub struct Batch {
    /// A call comes once as it is decided, and again with each outcome.
    pub calls: Vec<Call>,
    chain: String,
    last: i64,
}

impl Feed {
    /// A replica has `lease` to deliver a batch before another may take it.
    pub fn new(store: Store, lease: Duration) -> Self {
        Self { store, lease, name: Uuid::new_v4().to_string() }
    }

    /// Stops looking at some of the chains that will not grow, and have been forwarded whole. Returns how many.
    pub async fn set_aside_drained(&self) -> Result<u64, Error> {
        let gone = format!("{UNDRAINED} AND alive_until < {} - {LONG_GONE}", self.store.clock());
        // A condition on the outer table would have Postgres read all of it, also when there is nothing to set aside.
        let statement = AssertSqlSafe(format!(
            "UPDATE chain_progress SET drained_at = drained.alive_until FROM (
                 SELECT chain, alive_until FROM chain_progress p WHERE {gone} AND NOT coalesce({HAS_MORE}, false)
                 ORDER BY leased_until, chain LIMIT 2000) AS drained
             WHERE chain_progress.chain = drained.chain"
        ));
        Ok(on_pool!(&self.store, |pool| sqlx::query(statement).execute(pool).await?.rows_affected()))
    }

    /// The next records of the chain that has waited longest.
    pub async fn take(&self) -> Result<Option<Batch>, Error> {
        let (clock, lease) = (self.store.clock(), self.lease.as_micros());
        let free = format!("(leased_until <= {clock} OR leased_by = $1)");
        let claim = AssertSqlSafe(format!(
            "UPDATE chain_progress SET leased_until = {clock} + {lease}, leased_by = $1 WHERE {free} AND chain = (
                 SELECT chain FROM chain_progress p WHERE {UNDRAINED} AND {free} AND {HAS_MORE}
                 ORDER BY leased_until, chain LIMIT 1)
             RETURNING chain, forwarded"
        ));
        let claimed: Option<(String, i64)> =
            on_pool!(&self.store, |pool| sqlx::query_as(claim).bind(&self.name).fetch_all(pool).await?.pop());
        let Some((chain, mut last)) = claimed else { return Ok(None) };

        let rows = rows_after(&self.store, &chain, (last, i64::MAX), BATCH_BYTES).await?.items;
        let ends = |kind: &str, id: &str| id.parse().ok().filter(|_| kind == "outcome");
        let ended = rows.iter().filter_map(|row| ends(&row.columns.kind, &row.columns.id));
        // An outcome is sent with its decision, which counts too.
        let sizes = decision_sizes(&self.store, ended.collect()).await?;
        let (mut records, mut ended, mut bytes) = (Vec::new(), Vec::new(), 0);
        for row in rows {
            let decision = ends(&row.columns.kind, &row.columns.id);
            bytes += row.body.len() + decision.and_then(|id| sizes.get(&id)).unwrap_or(&0);
            if bytes > BATCH_BYTES && !records.is_empty() {
                break;
            }
            // A record that cannot be read is `verify`'s to report, and must not hold up the rest.
            records.extend(serde_json::from_str::<Record>(&row.body).ok());
            ended.extend(decision);
            last = row.seq;
        }
        let decided = decisions_by_id(&self.store, ended).await?;
        let decided: HashMap<_, _> = decided.into_iter().map(|record| (record.id, record)).collect();
        let calls = records.into_iter().filter_map(|record| match record {
            Record::Decision(decision) => Some(Call::new(*decision, None, true)),
            Record::Outcome(ended) => Some(Call::new(decided.get(&ended.id)?.clone(), Some(ended.outcome), true)),
        });
        Ok(Some(Batch { calls: calls.collect(), chain, last }))
    }

    /// Ends the lease. A batch that was not `delivered` is handed out again.
    pub async fn settle(&self, batch: Batch, delivered: bool) -> Result<(), Error> {
        let statement = AssertSqlSafe(format!(
            "UPDATE chain_progress SET leased_until = {}, forwarded = CASE WHEN $2 > forwarded THEN $2 ELSE forwarded END
             WHERE chain = $1",
            self.store.clock()
        ));
        let last = if delivered { batch.last } else { 0 };
        on_pool!(&self.store, |pool| sqlx::query(statement)
            .bind(batch.chain)
            .bind(last)
            .execute(pool)
            .await
            .map(drop))?;
        Ok(())
    }
}
