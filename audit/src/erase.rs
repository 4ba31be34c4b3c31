//! Takes out of a call's records all the text that an agent or a person put there.

use chrono::Utc;
use sandgate_store::{Store, on_pool};
use uuid::Uuid;

use crate::Error;
use crate::chain::{Row, START, hash};
use crate::keys::{Keyring, Signer};
use crate::month::Month;
use crate::notice::{Erasure, Notice, Statement, sha256};
use crate::record::{DecisionRecord, Outcome, OutcomeRecord, Record};
use crate::table::SLOT;

pub const ERASED: &str = "ERASED";

pub struct Eraser<'a> {
    pub id: Uuid,
    pub reason: &'a str,
    pub signer: &'a Signer,
    pub keys: &'a Keyring,
}

impl Eraser<'_> {
    /// Returns how many records the call has in the store. On Postgres this takes the tables' owner.
    pub async fn in_store(&self, store: &Store) -> Result<usize, Error> {
        let id = self.id.to_string();
        let rows: Vec<Row> = on_pool!(store, |pool| {
            sqlx::query_as("SELECT * FROM audit_records WHERE id = $1").bind(&id).fetch_all(pool).await?
        });
        let found = rows.len();
        for mut row in rows {
            let before = "SELECT hash FROM audit_records WHERE chain = $1 AND seq = $2 - 1";
            let previous: Option<Vec<u8>> = on_pool!(store, |pool| {
                sqlx::query_scalar(before).bind(&row.chain).bind(row.seq).fetch_optional(pool).await?
            });
            let (terms, was) = (row.columns.terms.clone(), serde_json::from_str::<Record>(&row.body)?);
            let Some(notice) = self.blank(&mut row, previous.as_deref().unwrap_or(&START))? else { continue };
            forget_copies(store, &was).await?;
            // The log verifies both before and after the record changes.
            notice.save(store).await?;
            replace(store, &row, terms).await?;
        }
        Ok(found)
    }

    /// `None` if the record has no text left.
    pub(crate) fn blank(&self, row: &mut Row, previous: &[u8]) -> Result<Option<Notice>, Error> {
        let record = without_text(serde_json::from_str(&row.body)?);
        let body = serde_json::to_string(&record)?;
        if body == row.body {
            return Ok(None);
        }
        // Otherwise the notice would vouch for a record that somebody had changed. The archive has no tags, and those of
        // a retired key cannot be checked.
        let has_tag_to_check = !row.tag.is_empty() && self.keys.public.is_empty();
        let has_false_tag = has_tag_to_check && self.keys.signers.iter().all(|key| key.tag(&row.hash) != row.tag);
        if has_false_tag || row.hash != hash(previous, &row.chain, row.seq, &row.body) {
            return Err(Error::Invalid("that record is not as it was written; run `sandgate audit verify`".into()));
        }
        let erasure = Erasure {
            id: self.id.to_string(),
            month: Month::of(row.columns.time).to_string(),
            chain: row.chain.clone(),
            seq: row.seq,
            previous: hex::encode(previous),
            hash: hex::encode(&row.hash),
            sha256: sha256(&body),
            time: Utc::now(),
            reason: self.reason.to_owned(),
        };
        (row.columns, row.body) = (record.columns(), body);
        Ok(Some(Notice::sign(self.signer, &Statement::Erased(erasure))))
    }
}

/// It lists what stays, so that a new field is erased too.
fn without_text(record: Record) -> Record {
    match record {
        Record::Decision(it) => {
            let blank = DecisionRecord::new(&it.agent, &it.provider, &it.action, ERASED.into());
            let DecisionRecord { id, time, sandbox, decision, policies, policy_version, parent, guard, alerts, .. } =
                *it;
            let kept = DecisionRecord {
                id,
                time,
                sandbox,
                decision,
                policies,
                policy_version,
                parent,
                guard,
                alerts,
                ..blank
            };
            Record::Decision(Box::new(kept))
        }
        Record::Outcome(it) => {
            let Outcome { status, exit_code, duration_ms, bytes_sent, bytes_received, sandbox, .. } = it.outcome;
            let outcome =
                Outcome { status, exit_code, duration_ms, bytes_sent, bytes_received, sandbox, ..Outcome::default() };
            Record::Outcome(Box::new(OutcomeRecord { id: it.id, time: it.time, outcome }))
        }
    }
}

/// An alert and an approval request each repeat a call's summary.
async fn forget_copies(store: &Store, record: &Record) -> Result<(), Error> {
    let Record::Decision(record) = record else { return Ok(()) };
    let (pattern, approval) =
        (format!("%\"record\":\"{}\"%", record.id), record.approval.as_ref().map(|it| it.id.to_string()));
    let (summary, erased) =
        (format!("\"summary\":{}", serde_json::json!(record.summary)), format!("\"summary\":\"{ERASED}\""));
    let alerts = "UPDATE alerts SET first = replace(first, $2, $3), latest = replace(latest, $2, $3)
                  WHERE first LIKE $1 OR latest LIKE $1";
    on_pool!(store, |pool| {
        sqlx::query(alerts).bind(&pattern).bind(&summary).bind(&erased).execute(pool).await?;
        sqlx::query("DELETE FROM approvals WHERE id = $1").bind(&approval).execute(pool).await?;
    });
    Ok(())
}

async fn replace(store: &Store, row: &Row, old_terms: Option<String>) -> Result<(), Error> {
    macro_rules! update {
        () => {
            sqlx::query("UPDATE audit_records SET body = $3, terms = $4 WHERE chain = $1 AND seq = $2")
                .bind(&row.chain)
                .bind(row.seq)
                .bind(&row.body)
                .bind(&row.columns.terms)
        };
    }
    match store {
        Store::Postgres(pool) => {
            update!().execute(pool).await?;
            let unused = r"DELETE FROM audit_terms t WHERE time = $1 AND term = ANY (string_to_array($3, E'\n'))
                           AND NOT EXISTS (SELECT FROM audit_records r WHERE kind = 'decision'
                               AND r.time >= $1 AND r.time < $1 + $2 AND t.term = ANY (string_to_array(r.terms, E'\n')))";
            sqlx::query(unused).bind(row.columns.time / SLOT * SLOT).bind(SLOT).bind(old_terms).execute(pool).await?;
        }
        // Otherwise the text would stay in the file's free space, and in its journal.
        Store::Sqlite(pool) => {
            let mut connection = pool.acquire().await?;
            sqlx::query("PRAGMA secure_delete = ON").execute(&mut *connection).await?;
            update!().execute(&mut *connection).await?;
            sqlx::query("PRAGMA wal_checkpoint(TRUNCATE)").execute(&mut *connection).await?;
        }
    }
    Ok(())
}
