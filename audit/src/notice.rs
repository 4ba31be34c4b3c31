//! Signed statements about the log, which tell its upkeep from tampering.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use chrono::{DateTime, Utc};
use sandgate_store::{Store, on_pool};
use serde::{Deserialize, Serialize};

use crate::keys::{Keyring, Signer};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Notice {
    /// A [`Statement`], as the JSON that was signed.
    pub body: String,
    key: String,
    signature: String,
}

sandgate_store::from_row!(Notice { body, key, signature });

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum Statement {
    Erased(Erasure),
    Restored {
        #[serde(flatten)]
        restore: Restore,
        /// How long each recent chain was in the backup.
        lengths: BTreeMap<String, i64>,
    },
    /// The archive was found to have all that the database then held of a month.
    Archived {
        month: String,
        lengths: BTreeMap<String, u64>,
        erased: u64,
    },
}

/// A record's body was replaced. Its hash stays, and this vouches for the link that can no longer be recomputed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Erasure {
    pub id: String,
    pub month: String,
    pub chain: String,
    pub seq: i64,
    pub previous: String,
    pub hash: String,
    /// Of the body that is left.
    pub sha256: String,
    pub time: DateTime<Utc>,
    pub reason: String,
}

/// What was written between `backup` and `time` may be lost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restore {
    pub backup: DateTime<Utc>,
    pub time: DateTime<Utc>,
    pub reason: String,
}

impl Notice {
    pub fn sign(signer: &Signer, statement: &impl Serialize) -> Self {
        let body = serde_json::json!(statement).to_string();
        Self { signature: signer.sign(&signed(&body)), key: signer.public_key().to_string(), body }
    }

    pub fn open<T: serde::de::DeserializeOwned>(&self, keys: &Keyring) -> Result<T, String> {
        keys.check(&self.key, &signed(&self.body), &self.signature)?;
        serde_json::from_str(&self.body).map_err(|error| format!("cannot be read: {error}"))
    }

    /// Whether or not its signature is good.
    pub fn erasure(&self) -> Option<Erasure> {
        if let Ok(Statement::Erased(erasure)) = serde_json::from_str(&self.body) { Some(erasure) } else { None }
    }

    pub async fn save(&self, store: &Store) -> Result<(), sqlx::Error> {
        let statement = "INSERT INTO audit_notices VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
        on_pool!(store, |pool| {
            let insert = sqlx::query(statement).bind(sha256(&self.body)).bind(&self.body);
            insert.bind(&self.key).bind(&self.signature).execute(pool).await.map(drop)
        })
    }

    pub async fn all(store: &Store) -> Result<Vec<Self>, sqlx::Error> {
        on_pool!(store, |pool| sqlx::query_as("SELECT * FROM audit_notices ORDER BY id").fetch_all(pool).await)
    }
}

impl Erasure {
    pub(crate) fn vouches_for(&self, previous: &[u8], seq: i64, hash: &[u8], body: &str) -> bool {
        self.seq == seq
            && self.previous == hex::encode(previous)
            && self.hash == hex::encode(hash)
            && self.sha256 == sha256(body)
    }
}

fn signed(body: &str) -> String {
    format!("sandgate-notice-v1\n{body}")
}

pub(crate) fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}
