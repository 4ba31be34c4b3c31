//! Alerts. Each record says which rules alerted on it, and this table groups those records for a person to act on.
//!
//! A rule's alerts about one agent are one group, until that is acknowledged or has been quiet for an hour. A call
//! never waits for the table: what it raises is counted in memory, and saved a moment later.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use sandgate_policies::{Severity, Verdict};
use sandgate_store::{Store, on_pool};
use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;
use tokio::sync::Notify;
use uuid::Uuid;

use crate::record::indexable;
use crate::{DecisionRecord, Error};

/// In microseconds.
const QUIET: i64 = 3_600_000_000;
/// A loop's alerts within this time share one write.
const SAVE_EVERY: Duration = Duration::from_millis(250);
/// While the store is away. Later ones are still in the audit log.
const MOST_UNSAVED: usize = 10_000;
const COLUMNS: &str = "id, occurrences, last_seen, first, latest, acknowledgement";

#[derive(Clone, Debug, Serialize)]
pub struct Alert {
    pub id: String,
    pub status: AlertStatus,
    /// How many records it stands for.
    pub count: i64,
    pub last_seen: DateTime<Utc>,
    #[serde(flatten)]
    pub first: Occurrence,
    pub last_record: Uuid,
    pub last_sandbox: Option<String>,
    pub acknowledged: Option<Acknowledgement>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AlertStatus {
    Open,
    Acknowledged,
}

/// What an alert keeps of a record, which is already redacted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Occurrence {
    pub rule: String,
    pub severity: Severity,
    pub time: DateTime<Utc>,
    /// Empty if it is about the gateway itself.
    pub agent: String,
    pub provider: String,
    pub sandbox: Option<String>,
    pub action: String,
    pub decision: Verdict,
    pub summary: String,
    pub record: Uuid,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Acknowledgement {
    pub by: String,
    pub time: DateTime<Utc>,
    pub comment: Option<String>,
}

pub struct Alerts {
    store: Store,
    unsaved: Mutex<BTreeMap<String, Group>>,
    raised: Notify,
    saving: tokio::sync::Mutex<()>,
}

struct Group {
    first: Occurrence,
    latest: Occurrence,
    count: i64,
}

type Row = (String, i64, i64, String, String, Option<String>);

impl Alerts {
    pub(crate) fn start(store: Store) -> Arc<Self> {
        let alerts =
            Arc::new(Self { store, unsaved: Mutex::default(), raised: Notify::new(), saving: Default::default() });
        let saver = alerts.clone();
        tokio::spawn(async move {
            loop {
                saver.raised.notified().await;
                while saver.save().await.is_err() {
                    tokio::time::sleep(4 * SAVE_EVERY).await;
                }
                tokio::time::sleep(SAVE_EVERY).await;
            }
        });
        alerts
    }

    pub(crate) fn raise(&self, record: &DecisionRecord) {
        for (rule, severity) in &record.alerts {
            let DecisionRecord { id, time, agent, provider, sandbox, action, decision, summary, .. } = record;
            let first = Occurrence {
                rule: rule.clone(),
                severity: *severity,
                time: *time,
                agent: agent.clone(),
                provider: provider.clone(),
                sandbox: sandbox.clone(),
                action: action.clone(),
                decision: *decision,
                summary: summary.clone(),
                record: *id,
            };
            self.add(
                indexable(&format!("{severity} {rule} {agent}")),
                Group { latest: first.clone(), first, count: 1 },
            );
            self.raised.notify_one();
        }
    }

    fn add(&self, key: String, group: Group) {
        let mut unsaved = self.unsaved.lock();
        let has_room = unsaved.len() < MOST_UNSAVED;
        match unsaved.get_mut(&key) {
            Some(known) if known.first.time <= group.first.time => {
                (known.latest, known.count) = (group.latest, known.count + group.count);
            }
            Some(known) => (known.first, known.count) = (group.first, known.count + group.count),
            None if has_room => drop(unsaved.insert(key, group)),
            None => tracing::error!(rule = group.first.rule, "too many alerts wait for the store: one is dropped"),
        }
    }

    /// What cannot be saved stays for the next time.
    pub(crate) async fn save(&self) -> Result<(), Error> {
        let _alone = self.saving.lock().await;
        let mut failure = Ok(());
        let groups = std::mem::take(&mut *self.unsaved.lock());
        for (key, group) in groups {
            if failure.is_ok() {
                failure = self.upsert(&key, &group).await;
            }
            if failure.is_err() {
                self.add(key, group);
            }
        }
        failure
    }

    async fn upsert(&self, key: &str, Group { first, latest, count }: &Group) -> Result<(), Error> {
        let clock = self.store.clock();
        let close =
            format!("UPDATE alerts SET grouping_key = NULL WHERE grouping_key = $1 AND last_seen < {clock} - {QUIET}");
        let upsert = format!(
            "INSERT INTO alerts (id, grouping_key, occurrences, last_seen, first, latest, due, tries)
             VALUES ($1, $2, $3, {clock}, $4, $5, 0, 0)
             ON CONFLICT (grouping_key) DO UPDATE SET
                 occurrences = alerts.occurrences + $3, last_seen = excluded.last_seen, latest = excluded.latest"
        );
        let (first, latest) = (serde_json::to_string(first)?, serde_json::to_string(latest)?);
        on_pool!(&self.store, |pool| {
            sqlx::query(AssertSqlSafe(close)).bind(key).execute(pool).await?;
            let upsert = sqlx::query(AssertSqlSafe(upsert)).bind(Uuid::now_v7().to_string()).bind(key).bind(count);
            upsert.bind(first).bind(latest).execute(pool).await?;
        });
        Ok(())
    }

    pub async fn get(&self, id: Uuid) -> Result<Option<Alert>, Error> {
        Ok(self.fetch(format!("SELECT {COLUMNS} FROM alerts WHERE id = '{id}'")).await?.pop())
    }

    /// Newest first, starting below the id `before`. It reads on until `limit` of them are `wanted`.
    pub async fn list(
        &self,
        status: Option<AlertStatus>,
        mut before: Option<Uuid>,
        limit: usize,
        wanted: impl Fn(&Alert) -> bool,
    ) -> Result<Vec<Alert>, Error> {
        const BATCH: usize = 500;
        let status = match status {
            Some(AlertStatus::Open) => "acknowledgement IS NULL",
            Some(AlertStatus::Acknowledged) => "acknowledgement IS NOT NULL",
            None => "true",
        };
        let mut found = Vec::new();
        loop {
            let below = before.unwrap_or(Uuid::max());
            let select = format!(
                "SELECT {COLUMNS} FROM alerts WHERE {status} AND id < '{below}' ORDER BY id DESC LIMIT {BATCH}"
            );
            let page = self.fetch(select).await?;
            before = page.last().filter(|_| page.len() == BATCH).and_then(|last| last.id.parse().ok());
            found.extend(page.into_iter().filter(&wanted).take(limit - found.len()));
            if before.is_none() || found.len() == limit {
                return Ok(found);
            }
        }
    }

    /// `None` if somebody else was first. Whatever the rule raises next is a new alert.
    pub async fn acknowledge(&self, id: Uuid, note: &Acknowledgement) -> Result<Option<Alert>, Error> {
        let statement = AssertSqlSafe(format!(
            "UPDATE alerts SET acknowledgement = $1, grouping_key = NULL WHERE id = '{id}' AND acknowledgement IS NULL
             RETURNING {COLUMNS}"
        ));
        let note = serde_json::to_string(note)?;
        let rows: Vec<Row> = on_pool!(&self.store, |pool| sqlx::query_as(statement).bind(note).fetch_all(pool).await?);
        rows.into_iter().next().map(Alert::from_row).transpose()
    }

    /// Takes some of the alerts that have yet to be sent, each with the number of earlier tries. No replica takes one
    /// again before a pause that grows with each try, from half a minute to an hour.
    pub async fn take_unsent(&self) -> Result<Vec<(Alert, i64)>, Error> {
        let clock = self.store.clock();
        let due = AssertSqlSafe(format!("SELECT id, tries FROM alerts WHERE due <= {clock} ORDER BY due, id LIMIT 16"));
        let due: Vec<(String, i64)> = on_pool!(&self.store, |pool| sqlx::query_as(due).fetch_all(pool).await?);
        let mut taken = Vec::new();
        for (id, tries) in due {
            let (id, pause) =
                (id.parse::<Uuid>().unwrap_or_default(), 1_000_000 * (15_i64 << tries.clamp(1, 8)).min(3600));
            let claim = format!(
                "UPDATE alerts SET due = {clock} + {pause}, tries = tries + 1
                 WHERE id = '{id}' AND tries = {tries} AND due IS NOT NULL RETURNING {COLUMNS}"
            );
            taken.extend(self.fetch(claim).await?.into_iter().map(|alert| (alert, tries)));
        }
        Ok(taken)
    }

    pub async fn sent(&self, alert: &Alert) -> Result<(), Error> {
        let statement = "UPDATE alerts SET due = NULL WHERE id = $1";
        Ok(on_pool!(&self.store, |pool| sqlx::query(statement).bind(&alert.id).execute(pool).await.map(drop))?)
    }

    /// Forgets those that were acknowledged, and last seen before then. Their records stay.
    pub async fn forget(&self, before: DateTime<Utc>) -> Result<(), Error> {
        let (statement, time) =
            ("DELETE FROM alerts WHERE acknowledgement IS NOT NULL AND last_seen < $1", before.timestamp_micros());
        Ok(on_pool!(&self.store, |pool| sqlx::query(statement).bind(time).execute(pool).await.map(drop))?)
    }

    async fn fetch(&self, statement: String) -> Result<Vec<Alert>, Error> {
        let rows: Vec<Row> =
            on_pool!(&self.store, |pool| sqlx::query_as(AssertSqlSafe(statement)).fetch_all(pool).await?);
        rows.into_iter().map(Alert::from_row).collect()
    }
}

impl Alert {
    fn from_row((id, count, last_seen, first, latest, acknowledgement): Row) -> Result<Self, Error> {
        let latest: Occurrence = serde_json::from_str(&latest)?;
        Ok(Self {
            id,
            status: if acknowledgement.is_some() { AlertStatus::Acknowledged } else { AlertStatus::Open },
            count,
            last_seen: DateTime::from_timestamp_micros(last_seen).unwrap_or_default(),
            first: serde_json::from_str(&first)?,
            last_record: latest.record,
            last_sandbox: latest.sandbox,
            acknowledged: acknowledgement.as_deref().map(serde_json::from_str).transpose()?,
        })
    }
}
