//! The signed bundles that were pushed through the store, and which version each replica has.

use chrono::{DateTime, Utc};
use sandgate_store::{Store, on_pool};
use serde::Serialize;
use sqlx::AssertSqlSafe;

use crate::Error;

/// A replica that has said nothing for this many microseconds is taken to be gone.
const SILENCE: i64 = 20_000_000;
const COLUMNS: &str = "number, version, serial, previous, restores, person, reason, time";

/// One push or rollback. The one with the highest number is in force.
#[derive(Clone, Debug, Serialize)]
pub struct Release {
    pub number: i64,
    pub version: String,
    pub serial: i64,
    /// The release that a rollback from this one goes to.
    pub previous: Option<i64>,
    /// For a rollback, the release that it went back to.
    pub restores: Option<i64>,
    pub person: String,
    pub reason: Option<String>,
    #[serde(serialize_with = "as_time")]
    pub time: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Replica {
    pub id: String,
    /// Its host and port.
    pub name: String,
    pub version: String,
    /// `None` while its policies come from its own files.
    pub release: Option<i64>,
    /// Why it has not loaded the latest policies that it found.
    pub problem: Option<String>,
    #[serde(serialize_with = "as_time")]
    pub seen: i64,
}

sandgate_store::from_row!(Release { number, version, serial, previous, restores, person, reason, time });
sandgate_store::from_row!(Replica { id, name, version, release, problem, seen });

impl Release {
    /// Newest first, from the number `below` down.
    pub async fn list(store: &Store, below: i64, limit: u32) -> Result<Vec<Self>, Error> {
        let statement =
            format!("SELECT {COLUMNS} FROM policy_releases WHERE number < $1 ORDER BY number DESC LIMIT {limit}");
        Ok(on_pool!(store, |pool| sqlx::query_as(AssertSqlSafe(statement)).bind(below).fetch_all(pool).await?))
    }

    pub async fn latest(store: &Store) -> Result<Option<Self>, Error> {
        Ok(Self::list(store, i64::MAX, 1).await?.pop())
    }

    pub async fn numbered(store: &Store, number: i64) -> Result<Option<Self>, Error> {
        Ok(Self::list(store, number.saturating_add(1), 1).await?.pop().filter(|release| release.number == number))
    }

    /// As it was signed. Whoever loads it checks the signature.
    pub async fn bundle(store: &Store, number: i64) -> Result<String, Error> {
        let statement = "SELECT bundle FROM policy_releases WHERE number = $1";
        Ok(on_pool!(store, |pool| sqlx::query_scalar(statement).bind(number).fetch_one(pool).await?))
    }

    /// False if another release has taken its number.
    pub async fn save(&self, store: &Store, bundle: &str) -> Result<bool, Error> {
        let statement = format!(
            "INSERT INTO policy_releases ({COLUMNS}, bundle) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT DO NOTHING"
        );
        Ok(on_pool!(store, |pool| {
            let insert = sqlx::query(AssertSqlSafe(statement)).bind(self.number).bind(&self.version).bind(self.serial);
            let insert = insert.bind(self.previous).bind(self.restores).bind(&self.person).bind(&self.reason);
            insert.bind(self.time).bind(bundle).execute(pool).await?.rows_affected() == 1
        }))
    }
}

impl Replica {
    /// Those that are running, in order of name.
    pub async fn list(store: &Store) -> Result<Vec<Self>, Error> {
        let statement =
            format!("SELECT * FROM policy_replicas WHERE seen > {} - {SILENCE} ORDER BY name, id", store.clock());
        Ok(on_pool!(store, |pool| sqlx::query_as(AssertSqlSafe(statement)).fetch_all(pool).await?))
    }

    /// `seen` is taken from the store's clock.
    pub async fn save(&self, store: &Store) -> Result<(), Error> {
        let statement = format!(
            "INSERT INTO policy_replicas (id, name, version, release, problem, seen) VALUES ($1, $2, $3, $4, $5, {})
             ON CONFLICT (id) DO UPDATE SET version = $3, release = $4, problem = $5, seen = excluded.seen",
            store.clock()
        );
        let problem = self.problem.as_deref().map(crate::record::indexable);
        on_pool!(store, |pool| {
            let insert = sqlx::query(AssertSqlSafe(statement)).bind(&self.id).bind(&self.name).bind(&self.version);
            insert.bind(self.release).bind(problem).execute(pool).await?;
        });
        Ok(())
    }

    /// Removes it, and those that went without a word.
    pub async fn leave(&self, store: &Store) -> Result<(), Error> {
        let statement = format!("DELETE FROM policy_replicas WHERE id = $1 OR seen < {} - {SILENCE}", store.clock());
        on_pool!(store, |pool| sqlx::query(AssertSqlSafe(statement)).bind(&self.id).execute(pool).await.map(drop))?;
        Ok(())
    }
}

fn as_time<S: serde::Serializer>(micros: &i64, serializer: S) -> Result<S::Ok, S::Error> {
    DateTime::<Utc>::from_timestamp_micros(*micros).serialize(serializer)
}
