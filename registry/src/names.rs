//! Who owns the other things that agents make at a provider: snapshots, images, task ids.

use sandgate_store::on_pool;

use crate::{Error, Registry};

#[derive(Clone, Debug, PartialEq)]
pub struct NameClaim {
    pub owner: String,
    pub value: String,
}

sandgate_store::from_row!(NameClaim { owner, value });

/// Longer than any provider's names, and short enough for an index.
const MAX_NAME: usize = 1024;

impl Registry {
    /// A name belongs to the first agent that claims it. Returns false if that was another.
    pub async fn claim_name(&self, provider: &str, name: &str, claim: &NameClaim) -> Result<bool, Error> {
        if !storable(name) {
            return Ok(false);
        }
        let statement = "INSERT INTO notes (provider, name, owner, value) VALUES ($1, $2, $3, $4)
                         ON CONFLICT (provider, name) DO UPDATE SET value = excluded.value WHERE notes.owner = excluded.owner";
        Ok(on_pool!(&self.store, |pool| {
            let upsert = sqlx::query(statement).bind(provider).bind(name).bind(&claim.owner).bind(&claim.value);
            upsert.execute(pool).await?.rows_affected() == 1
        }))
    }

    pub async fn lookup_name(&self, provider: &str, name: &str) -> Result<Option<NameClaim>, Error> {
        if !storable(name) {
            return Ok(None);
        }
        let statement = "SELECT owner, value FROM notes WHERE provider = $1 AND name = $2";
        Ok(on_pool!(&self.store, |pool| sqlx::query_as(statement)
            .bind(provider)
            .bind(name)
            .fetch_optional(pool)
            .await?))
    }
}

fn storable(name: &str) -> bool {
    name.len() <= MAX_NAME && !name.contains('\0')
}
