//! A signed statement that a chain had this hash at this length.

use chrono::{SecondsFormat, Utc};
use sandgate_store::{Store, on_pool};
use serde::{Deserialize, Serialize};

use crate::keys::{Keyring, Signer};
use crate::month::Month;

/// In place of a chain's id: the checkpoint says that retention dropped every month before its own.
pub(crate) const RETENTION: &str = "retention";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub chain: String,
    pub month: String,
    pub seq: i64,
    pub hash: String,
    pub time: String,
    pub key: String,
    pub signature: String,
}

sandgate_store::from_row!(Checkpoint { chain, month, seq, hash, time, key, signature });

impl Checkpoint {
    pub(crate) fn sign(signer: &Signer, chain: &str, month: Month, seq: i64, hash: &[u8]) -> Self {
        let unsigned = Self {
            chain: chain.to_owned(),
            month: month.to_string(),
            seq,
            hash: hex::encode(hash),
            time: Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true),
            key: signer.public_key().to_string(),
            signature: String::new(),
        };
        Self { signature: signer.sign(&unsigned.text()), ..unsigned }
    }

    /// Whether this one proves all that `other`, of the same chain, does.
    pub fn supersedes(&self, other: &Self) -> bool {
        (&self.month, self.seq) > (&other.month, other.seq)
    }

    pub(crate) fn check(&self, keys: &Keyring) -> Result<(), String> {
        keys.check(&self.key, &self.text(), &self.signature)
    }

    pub(crate) async fn save(&self, store: &Store) -> Result<(), sqlx::Error> {
        let statement = "INSERT INTO audit_checkpoints (chain, month, seq, hash, time, key, signature)
                         VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING";
        on_pool!(store, |pool| {
            let insert = sqlx::query(statement).bind(&self.chain).bind(&self.month).bind(self.seq).bind(&self.hash);
            insert.bind(&self.time).bind(&self.key).bind(&self.signature).execute(pool).await.map(drop)
        })
    }

    fn text(&self) -> String {
        let Self { chain, month, seq, hash, time, .. } = self;
        format!("sandgate-checkpoint-v1\n{chain}\n{month}\n{seq}\n{hash}\n{time}")
    }
}

/// The month, id and stored length of each chain whose month meets `condition`, in which `$1` is `month`. Oldest first.
pub(crate) async fn chain_lengths(
    store: &Store,
    condition: &str,
    month: &str,
) -> sqlx::Result<Vec<(String, String, i64)>> {
    let statement = sqlx::AssertSqlSafe(format!(
        "SELECT month, chain, coalesce((SELECT max(seq) FROM audit_records r WHERE r.chain = c.chain), 0)
         FROM audit_checkpoints c WHERE {condition} AND chain <> $2 GROUP BY month, chain ORDER BY month"
    ));
    on_pool!(store, |pool| sqlx::query_as(statement).bind(month).bind(RETENTION).fetch_all(pool).await)
}
