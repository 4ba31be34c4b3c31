//! Holds, which keep months from retention.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use sandgate_store::{Store, on_pool};

use crate::Error;
use crate::month::Month;

/// Each hold's first month, by its name.
pub async fn holds(store: &Store) -> Result<BTreeMap<String, String>, Error> {
    let all: Vec<(String, String)> =
        on_pool!(store, |pool| sqlx::query_as("SELECT name, month FROM audit_holds").fetch_all(pool).await?);
    Ok(all.into_iter().collect())
}

/// Keeps the month of `since`, and all later ones. A hold that exists can only be made longer.
pub async fn hold(store: &Store, name: &str, since: DateTime<Utc>) -> Result<(), Error> {
    let statement = "INSERT INTO audit_holds VALUES ($1, $2)
                     ON CONFLICT (name) DO UPDATE SET month = excluded.month WHERE excluded.month < audit_holds.month";
    let month = Month::of(since.timestamp_micros()).to_string();
    on_pool!(store, |pool| sqlx::query(statement).bind(name).bind(month).execute(pool).await.map(drop))?;
    Ok(())
}

pub async fn release(store: &Store, name: &str) -> Result<(), Error> {
    let statement = "DELETE FROM audit_holds WHERE name = $1";
    match on_pool!(store, |pool| sqlx::query(statement).bind(name).execute(pool).await?.rows_affected()) {
        0 => Err(Error::Invalid(format!("there is no hold named {name:.100}"))),
        _ => Ok(()),
    }
}
