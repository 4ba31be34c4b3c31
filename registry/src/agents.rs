//! Who is registered, and whether they are let in.

use std::collections::HashMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::{Mutex, RwLock};
use sandgate_policies::Agent;
use sandgate_store::on_pool;
use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;
use tokio_util::sync::CancellationToken;

use crate::{Error, Profile, Registry};

/// Holders of valid identities cannot grow the table past this many pending entries.
const MAX_PENDING: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentRecord {
    /// A SPIFFE ID, or a pattern that ends in `/*` and enrols every ID below it.
    pub id: String,
    pub status: Status,
    #[serde(flatten)]
    pub profile: Profile,
    pub last_seen: Option<DateTime<Utc>>,
    #[serde(skip)]
    revision: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// It came with a valid identity, and nobody has registered it.
    Pending,
    Active,
    Suspended,
    Retired,
}

#[derive(Clone)]
pub struct Admitted {
    pub agent: Arc<Agent>,
    /// Its own entry, or its fleet's.
    pub record: Arc<AgentRecord>,
    /// Fires when the agent stops being admitted.
    pub cut: CancellationToken,
    /// Shared by all of the agent's calls under way, whichever of its entries they were admitted by.
    in_use: Arc<()>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum NotAdmitted {
    #[error("is not registered")]
    Unregistered,
    #[error("is suspended")]
    Suspended,
    #[error("is in a fleet that is suspended")]
    FleetSuspended,
    #[error("is retired")]
    Retired,
    #[error("is past its registration's expiry")]
    Expired,
}

#[derive(Default)]
pub(crate) struct Agents {
    records: RwLock<HashMap<String, Arc<AgentRecord>>>,
    /// Agents that have called, by their own ID. Always locked before `records`.
    callers: Mutex<HashMap<String, Caller>>,
    /// The unsaved visits of callers that have been cut off, by entry.
    last_visits: Mutex<HashMap<String, i64>>,
}

struct Caller {
    admitted: Admitted,
    unsaved_visit: Option<DateTime<Utc>>,
}

pub(crate) type Row = (String, String, String, Option<i64>, i64);
pub(crate) const COLUMNS: &str = "id, status, profile, last_seen, revision";

impl Registry {
    pub fn admit(&self, id: &str, now: DateTime<Utc>) -> Result<Admitted, NotAdmitted> {
        let mut callers = self.agents.callers.lock();
        if let Some(caller) = callers.get_mut(id) {
            caller.admitted.record.admits(now)?;
            caller.unsaved_visit = Some(now);
            return Ok(caller.admitted.clone());
        }
        let admitted = self.agents.look_up(id, CancellationToken::new(), now)?;
        callers.insert(id.to_owned(), Caller { admitted: admitted.clone(), unsaved_visit: Some(now) });
        Ok(admitted)
    }

    /// How many agents this replica remembers as callers.
    pub fn callers(&self) -> usize {
        self.agents.callers.lock().len()
    }

    /// The entry with exactly this id.
    pub fn agent(&self, id: &str) -> Option<Arc<AgentRecord>> {
        self.agents.records.read().get(id).cloned()
    }

    /// The entry that speaks for this id: its own, or else its nearest fleet's.
    pub fn enrolment(&self, id: &str) -> Option<Arc<AgentRecord>> {
        self.agents.enrolment(id)
    }

    /// Whether the agent would be let in now.
    pub fn standing(&self, id: &str, now: DateTime<Utc>) -> Result<(), NotAdmitted> {
        self.agents.standing(id, now).map(drop)
    }

    /// A suspended fleet around this id, which stops it whatever its own entry says.
    pub fn suspended_fleet(&self, id: &str) -> Option<Arc<AgentRecord>> {
        self.agents.suspended_fleet(id)
    }

    /// An agent as policy sees it, whatever its status. One that is not registered has no groups.
    pub fn principal(&self, id: &str) -> Arc<Agent> {
        self.impersonate(id).agent
    }

    /// Stands for an agent whatever its status, for the gateway to clean up after it.
    pub fn impersonate(&self, id: &str) -> Admitted {
        let unknown = || AgentRecord {
            id: id.into(),
            status: Status::Pending,
            profile: Profile::default(),
            last_seen: None,
            revision: 0,
        };
        let record = self.enrolment(id).unwrap_or_else(|| Arc::new(unknown()));
        Admitted {
            agent: Arc::new(record.profile.principal(id)),
            record,
            cut: CancellationToken::new(),
            in_use: Arc::default(),
        }
    }

    /// In order of id.
    pub fn agents(&self) -> Vec<Arc<AgentRecord>> {
        let mut all: Vec<_> = self.agents.records.read().values().cloned().collect();
        all.sort_by(|a, b| a.id.cmp(&b.id));
        all
    }

    /// The registered agents and fleets that have not retired, as policy sees them.
    pub fn principals(&self) -> Vec<Agent> {
        let standing =
            self.agents().into_iter().filter(|entry| matches!(entry.status, Status::Active | Status::Suspended));
        standing.map(|entry| entry.profile.principal(&entry.id)).collect()
    }

    /// Makes or changes an entry. A new profile alone never lifts a suspension.
    pub async fn save_agent(
        &self,
        id: &str,
        profile: &Profile,
        status: Option<Status>,
    ) -> Result<Arc<AgentRecord>, Error> {
        let statement = format!(
            "INSERT INTO agents (id, status, profile, revision, changed_at) VALUES ($1, coalesce($2, 'active'), $3, 1, {})
             ON CONFLICT (id) DO UPDATE SET
                 status = coalesce($2, CASE agents.status WHEN 'pending' THEN 'active' ELSE agents.status END),
                 profile = $3, revision = agents.revision + 1, changed_at = excluded.changed_at
             RETURNING {COLUMNS}",
            self.store.clock()
        );
        let (status, profile) = (status.map(Status::name), serde_json::to_string(profile)?);
        let row = on_pool!(&self.store, |pool| {
            sqlx::query_as(AssertSqlSafe(statement)).bind(id).bind(status).bind(profile).fetch_one(pool).await?
        });
        let record = Arc::new(AgentRecord::from_row(row)?);
        self.agents.apply([record.clone()]);
        Ok(record)
    }

    /// Lists a valid identity that nobody has registered, so that an administrator can find it.
    pub async fn note_pending(&self, id: &str) -> Result<(), Error> {
        let pending = || self.agents.records.read().values().filter(|record| record.status == Status::Pending).count();
        if self.agent(id).is_some() || pending() >= MAX_PENDING {
            return Ok(());
        }
        let statement = format!(
            "INSERT INTO agents (id, status, profile, last_seen, revision, changed_at)
             VALUES ($1, 'pending', '{{}}', {0}, 1, {0}) ON CONFLICT DO NOTHING",
            self.store.clock()
        );
        on_pool!(&self.store, |pool| sqlx::query(AssertSqlSafe(statement)).bind(id).execute(pool).await.map(drop))?;
        Ok(())
    }

    /// Stores when each agent last called. Calls only note the time in memory. Those who have stopped calling are forgotten.
    pub async fn save_visits(&self) -> Result<(), Error> {
        let mut visits = std::mem::take(&mut *self.agents.last_visits.lock());
        {
            let mut callers = self.agents.callers.lock();
            // A fleet's members may each call once and never again.
            callers
                .retain(|_, caller| caller.unsaved_visit.is_some() || Arc::strong_count(&caller.admitted.in_use) > 1);
            callers.shrink_to_fit();
            for Caller { admitted, unsaved_visit } in callers.values_mut() {
                if let Some(time) = unsaved_visit.take() {
                    let latest = visits.entry(admitted.record.id.clone()).or_insert(0);
                    *latest = time.timestamp_micros().max(*latest);
                }
            }
        }
        if visits.is_empty() {
            return Ok(());
        }
        let statement = format!(
            "UPDATE agents SET last_seen = CAST(visit.value AS BIGINT), revision = revision + 1, changed_at = {}
             FROM {} AS visit WHERE agents.id = visit.key",
            self.store.clock(),
            self.store.json_pairs("$1")
        );
        let visits = serde_json::to_string(&visits)?;
        on_pool!(&self.store, |pool| sqlx::query(AssertSqlSafe(statement)).bind(visits).execute(pool).await.map(drop))?;
        Ok(())
    }
}

impl Agents {
    pub fn apply(&self, changed: impl IntoIterator<Item = Arc<AgentRecord>>) {
        let mut any = false;
        for record in changed {
            let mut records = self.records.write();
            if records.get(&record.id).is_none_or(|known| known.revision < record.revision) {
                records.insert(record.id.clone(), record);
                any = true;
            }
        }
        if any {
            self.review(Utc::now(), true);
        }
    }

    /// Interrupts off every caller who is no longer admitted.
    pub fn review(&self, now: DateTime<Utc>, changed: bool) {
        self.callers.lock().retain(|id, Caller { admitted, unsaved_visit }| {
            let stands = admitted.record.admits(now).is_ok()
                && (!changed || self.standing(id, now).is_ok_and(|record| Arc::ptr_eq(&record, &admitted.record)));
            if !stands {
                match self.look_up(id, admitted.cut.clone(), now) {
                    Ok(renewed) => *admitted = Admitted { in_use: admitted.in_use.clone(), ..renewed },
                    Err(_) => {
                        admitted.cut.cancel();
                        self.last_visits
                            .lock()
                            .extend(unsaved_visit.map(|time| (admitted.record.id.clone(), time.timestamp_micros())));
                    }
                }
            }
            !admitted.cut.is_cancelled()
        });
    }

    fn look_up(&self, id: &str, cut: CancellationToken, now: DateTime<Utc>) -> Result<Admitted, NotAdmitted> {
        let record = self.standing(id, now)?;
        Ok(Admitted { agent: Arc::new(record.profile.principal(id)), record, cut, in_use: Arc::default() })
    }

    fn standing(&self, id: &str, now: DateTime<Utc>) -> Result<Arc<AgentRecord>, NotAdmitted> {
        let record = self.enrolment(id).ok_or(NotAdmitted::Unregistered)?;
        record.admits(now)?;
        self.suspended_fleet(id).map_or(Ok(record), |_| Err(NotAdmitted::FleetSuspended))
    }

    fn suspended_fleet(&self, id: &str) -> Option<Arc<AgentRecord>> {
        let records = self.records.read();
        let around = fleets(id).filter(|fleet| fleet != id).filter_map(|fleet| records.get(&fleet));
        around.into_iter().find(|fleet| fleet.status == Status::Suspended).cloned()
    }

    fn enrolment(&self, id: &str) -> Option<Arc<AgentRecord>> {
        let records = self.records.read();
        let own = records.get(id).filter(|record| record.status != Status::Pending);
        own.or_else(|| fleets(id).find_map(|fleet| records.get(&fleet))).cloned()
    }
}

/// The patterns that cover an id, the nearest first.
fn fleets(id: &str) -> impl Iterator<Item = String> {
    id.rmatch_indices('/').filter_map(|(end, _)| Some(format!("{}/*", id.get(..end)?)))
}

impl AgentRecord {
    pub(crate) fn from_row((id, status, profile, last_seen, revision): Row) -> Result<Self, Error> {
        let (status, profile) = (serde_json::from_value(status.into())?, serde_json::from_str(&profile)?);
        Ok(Self { id, status, profile, last_seen: last_seen.and_then(DateTime::from_timestamp_micros), revision })
    }

    pub fn admits(&self, now: DateTime<Utc>) -> Result<(), NotAdmitted> {
        match self.status {
            Status::Active if self.profile.expires.is_some_and(|end| end <= now) => Err(NotAdmitted::Expired),
            Status::Active => Ok(()),
            Status::Pending => Err(NotAdmitted::Unregistered),
            Status::Suspended => Err(NotAdmitted::Suspended),
            Status::Retired => Err(NotAdmitted::Retired),
        }
    }
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Active => "active",
            Self::Suspended => "suspended",
            Self::Retired => "retired",
        }
    }
}
