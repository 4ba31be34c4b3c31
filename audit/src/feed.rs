//! Hands out each record at least once, in its chain's order, to whichever replica asks.

use std::collections::HashMap;
use std::time::Duration;

use sandgate_store::{Store, on_pool};
use sqlx::AssertSqlSafe;

use crate::proof::rows_after;
use crate::query::decisions_by_id;
use crate::record::Record;
use crate::{Call, Error};

const BATCH_RECORDS: usize = 500;
const BATCH_BYTES: usize = 512 << 10;

pub struct Feed {
    pub store: Store,
    /// How long a replica has to deliver a batch before another may take it.
    pub lease: Duration,
}

pub struct Batch {
    /// A call comes once as it is decided, and again with its outcome.
    pub calls: Vec<Call>,
    chain: String,
    last: i64,
}

impl Feed {
    /// The next records of the chain that has waited longest.
    pub async fn take(&self) -> Result<Option<Batch>, Error> {
        let (clock, lease) = (self.store.clock(), self.lease.as_micros());
        let claim = AssertSqlSafe(format!(
            "UPDATE chain_progress SET leased_until = {clock} + {lease} WHERE leased_until <= {clock} AND chain = (
                 SELECT chain FROM chain_progress p WHERE leased_until <= {clock}
                 AND (SELECT max(seq) FROM audit_records r WHERE r.chain = p.chain) > forwarded
                 ORDER BY leased_until, chain LIMIT 1)
             RETURNING chain, forwarded"
        ));
        let claimed: Vec<(String, i64)> = on_pool!(&self.store, |pool| sqlx::query_as(claim).fetch_all(pool).await?);
        let Some((chain, mut last)) = claimed.into_iter().next() else { return Ok(None) };

        let (mut records, mut bytes) = (Vec::new(), 0);
        for row in rows_after(&self.store, &chain, (last, i64::MAX), BATCH_RECORDS).await? {
            // A record that cannot be read is `verify`'s to report, and must not hold up the rest.
            records.extend(serde_json::from_str::<Record>(&row.body).ok());
            last = row.seq;
            bytes += row.body.len();
            if bytes > BATCH_BYTES {
                break;
            }
        }
        let ended = records.iter().filter_map(|record| match record {
            Record::Outcome(outcome) => Some(outcome.id),
            Record::Decision(_) => None,
        });
        let decided = decisions_by_id(&self.store, ended.collect()).await?;
        let mut decided: HashMap<_, _> = decided.into_iter().map(|record| (record.id, record)).collect();
        let calls = records.into_iter().filter_map(|record| match record {
            Record::Decision(decision) => Some(Call::new(*decision, None, true)),
            Record::Outcome(ended) => Some(Call::new(decided.remove(&ended.id)?, Some(ended.outcome), true)),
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
