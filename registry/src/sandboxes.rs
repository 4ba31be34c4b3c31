//! Every sandbox made through the gateway, with its owner.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use chrono::{DateTime, Utc};
use parking_lot::RwLock;
use sandgate_guard_protocol::Presence;
use sandgate_policies::{HostPattern, Sandbox};
use sandgate_store::{Store, on_pool};
use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use crate::{Error, Quarantine, Registry, Snapshot};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SandboxRecord {
    /// The config's name for the provider account.
    pub provider: String,
    pub ended: bool,
    #[serde(flatten)]
    pub details: SandboxDetails,
    /// Its tokens and environment, encrypted by the gateway.
    #[serde(skip)]
    pub sealed: Vec<u8>,
    #[serde(skip)]
    revision: i64,
    /// When this replica first saw it with all of its marks.
    #[serde(skip)]
    pub(crate) marks_seen: Instant,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SandboxDetails {
    #[serde(flatten)]
    pub sandbox: Arc<Sandbox>,
    pub created: DateTime<Utc>,
    /// The hosts that its owner narrowed it to, if they did.
    #[serde(rename = "wished_hosts")]
    pub requested_hosts: Option<Vec<HostPattern>>,
    #[serde(rename = "shunned_hosts")]
    pub excluded_hosts: Vec<HostPattern>,
    /// The hosts that the provider was last told to allow. `None` is all of them.
    pub allowed_hosts: Option<Vec<HostPattern>>,
    /// Why the provider could not be told to allow less, after policy narrowed.
    pub too_wide: Option<String>,
    /// When the provider was last asked whether it still exists.
    pub confirmed: DateTime<Utc>,
    /// An administrator has asked for its end, which any running gateway sees to.
    #[serde(rename = "doomed")]
    pub kill_requested: bool,
    /// A budget asked for its end instead.
    pub over_quota: bool,
    /// When the gateway ends it, if that is not left to the provider.
    pub ends: Option<DateTime<Utc>>,
    /// When the provider is expected to end or pause it, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub times_out: Option<DateTime<Utc>>,
    /// A call through the gateway has paused or stopped it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// It waits in a warm pool.
    pub ready: Option<Ready>,
    /// The upkeep that a replica is doing on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<TaskClaim>,
    /// `None` if it was made with the guard off, or at a provider that has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard: Option<Presence>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quarantine: Option<Quarantine>,
    /// The latest that the gateway took, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub snapshots: Vec<Snapshot>,
    /// The config's decoy files have been written into it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_decoys: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskClaim {
    pub task: String,
    pub until: DateTime<Utc>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ready {
    /// The pool's name, and a digest of its settings.
    pub recipe: String,
    /// What a create has to ask for, to get this sandbox.
    pub shape: String,
    pub lifetime_seconds: u64,
}

impl SandboxRecord {
    /// As far as the gateway knows.
    pub fn state(&self, now: DateTime<Utc>) -> &'static str {
        let details = &self.details;
        match () {
            () if self.ended => "ended",
            () if details.quarantine.is_some() => "quarantined",
            () if details.paused => "paused",
            () if details.is_over(now) || details.times_out.is_some_and(|time| time <= now) => "expired",
            () if details.ready.is_some() => "pooled",
            () => "running",
        }
    }
}

impl SandboxDetails {
    pub fn is_over(&self, now: DateTime<Utc>) -> bool {
        self.ends.is_some_and(|ends| ends <= now)
    }
}

/// The live ones, by account and then by id.
#[derive(Default)]
pub(crate) struct Sandboxes(RwLock<HashMap<String, HashMap<String, Arc<SandboxRecord>>>>);

pub(crate) type Row = (String, bool, String, Vec<u8>, i64);
pub(crate) const COLUMNS: &str = "provider, ended, details, sealed, revision";

impl Registry {
    /// A live sandbox that this replica knows of.
    pub fn live_sandbox(&self, provider: &str, id: &str) -> Option<Arc<SandboxRecord>> {
        self.sandboxes.0.read().get(provider)?.get(id).cloned()
    }

    /// When the gateway learned of the end of each of these that has ended and is still known.
    pub async fn sandbox_ends(&self, account: &str, ids: &[&str]) -> Result<HashMap<String, DateTime<Utc>>, Error> {
        let wanted = serde_json::to_string(&ids.iter().map(|id| (*id, "")).collect::<HashMap<_, _>>())?;
        let statement = AssertSqlSafe(format!(
            "SELECT id, changed_at FROM sandboxes WHERE provider = $1 AND ended AND id IN (SELECT key FROM {} AS ids)",
            self.store.json_pairs("$2")
        ));
        let rows: Vec<(String, i64)> =
            on_pool!(&self.store, |pool| sqlx::query_as(statement).bind(account).bind(wanted).fetch_all(pool).await?);
        Ok(rows.into_iter().map(|(id, at)| (id, DateTime::from_timestamp_micros(at).unwrap_or_default())).collect())
    }

    pub fn live_sandboxes(&self) -> Vec<Arc<SandboxRecord>> {
        self.sandboxes.0.read().values().flat_map(HashMap::values).cloned().collect()
    }

    /// Asks the store, for a sandbox that has ended or that another replica has just made or changed.
    pub async fn fetch_sandbox(&self, provider: &str, id: &str) -> Result<Option<Arc<SandboxRecord>>, Error> {
        if id.contains('\0') {
            return Ok(None);
        }
        let statement = AssertSqlSafe(format!("SELECT {COLUMNS} FROM sandboxes WHERE provider = $1 AND id = $2"));
        let row = on_pool!(&self.store, |pool| sqlx::query_as(statement)
            .bind(provider)
            .bind(id)
            .fetch_optional(pool)
            .await?);
        row.map(|row| self.sandboxes.apply(row)).transpose()
    }

    /// Returns the record that stands, which is an earlier one if the provider gave this id out before. If it is new,
    /// `lease` is [assigned](Self::assign_lease) to it.
    pub async fn add_sandbox(
        &self,
        provider: &str,
        details: &SandboxDetails,
        sealed: &[u8],
        lease: Option<&str>,
    ) -> Result<Arc<SandboxRecord>, Error> {
        let insert = format!(
            "INSERT INTO sandboxes (provider, id, owner, ended, details, sealed, revision, changed_at)
             VALUES ($1, $2, $3, false, $4, $5, 1, {}) ON CONFLICT (provider, id) DO UPDATE SET id = excluded.id
             RETURNING {COLUMNS}",
            self.store.clock()
        );
        let (sandbox, json) = (&details.sandbox, serde_json::to_string(details)?);
        macro_rules! with_values {
            ($statement:expr) => {
                sqlx::query_as(AssertSqlSafe($statement))
                    .bind(provider)
                    .bind(&sandbox.id)
                    .bind(&sandbox.owner)
                    .bind(json)
                    .bind(sealed)
            };
        }
        match &self.store {
            // One statement spares a round trip.
            Store::Postgres(pool) => {
                let both = format!(
                    "WITH added AS ({insert}),
                     assigned AS (UPDATE usage SET sandbox = $2 WHERE id = $6 AND (SELECT sealed FROM added) = $5)
                     SELECT * FROM added"
                );
                self.sandboxes.apply(with_values!(both).bind(lease).fetch_one(pool).await?)
            }
            Store::Sqlite(pool) => {
                let record = self.sandboxes.apply(with_values!(insert).fetch_one(pool).await?)?;
                if let Some(lease) = lease.filter(|_| record.sealed == sealed) {
                    self.assign_lease(lease, &sandbox.id).await?;
                }
                Ok(record)
            }
        }
    }

    /// Stores an edited copy of a record. Returns `None`, having changed nothing, if another edit came first.
    pub async fn replace_sandbox(&self, edited: &SandboxRecord) -> Result<Option<Arc<SandboxRecord>>, Error> {
        let statement = format!(
            "UPDATE sandboxes SET owner = $3, ended = $4, details = $5, sealed = $6, revision = revision + 1, changed_at = {}
             WHERE provider = $1 AND id = $2 AND revision = $7 RETURNING {COLUMNS}",
            self.store.clock()
        );
        let (sandbox, json) = (&edited.details.sandbox, serde_json::to_string(&edited.details)?);
        let row = on_pool!(&self.store, |pool| {
            let update =
                sqlx::query_as(AssertSqlSafe(statement)).bind(&edited.provider).bind(&sandbox.id).bind(&sandbox.owner);
            update.bind(edited.ended).bind(json).bind(&edited.sealed).bind(edited.revision).fetch_optional(pool).await?
        });
        row.map(|row| self.sandboxes.apply(row)).transpose()
    }

    /// Applies `edit` to the newest form of a record, however many replicas are editing it.
    pub async fn edit_sandbox<E: From<Error>>(
        &self,
        known: &SandboxRecord,
        mut edit: impl FnMut(&mut SandboxRecord) -> Result<(), E>,
    ) -> Result<Arc<SandboxRecord>, E> {
        let mut record = known.clone();
        loop {
            edit(&mut record)?;
            if let Some(stored) = self.replace_sandbox(&record).await? {
                return Ok(stored);
            }
            let newest = self.fetch_sandbox(&known.provider, &known.details.sandbox.id).await?;
            record = Arc::unwrap_or_clone(newest.ok_or(Error::Store(sqlx::Error::RowNotFound))?);
        }
    }
}

impl Sandboxes {
    pub fn apply(&self, (provider, ended, details, sealed, revision): Row) -> Result<Arc<SandboxRecord>, Error> {
        let details: SandboxDetails = serde_json::from_str(&details)?;
        let mut accounts = self.0.write();
        let live = accounts.entry(provider.clone()).or_default();
        let same = live.get(&details.sandbox.id).filter(|known| known.details.sandbox.marks == details.sandbox.marks);
        let marks_seen = same.map_or_else(Instant::now, |known| known.marks_seen);
        let record = Arc::new(SandboxRecord { provider, ended, details, sealed, revision, marks_seen });
        let id = &record.details.sandbox.id;
        if live.get(id).is_none_or(|known| known.revision < revision) {
            if ended {
                live.remove(id)
            } else {
                live.insert(id.clone(), record.clone())
            };
        }
        Ok(record)
    }
}
