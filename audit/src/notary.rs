//! Vouches for one writer's chains: opens them, signs their heads, and says that the writer still lives.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandgate_store::{Store, on_pool};
use sqlx::AssertSqlSafe;

use crate::Error;
use crate::chain::{Row, START};
use crate::checkpoint::Checkpoint;
use crate::keys::Signer;
use crate::month::Month;

/// How often `Notary::heartbeat` is due. A writer that has missed three is taken to be gone.
pub const HEARTBEAT: Duration = Duration::from_secs(3);

pub struct Notary {
    store: Store,
    signer: Arc<Signer>,
    /// By chain. Only what this process committed is signed, never what the database says.
    heads: Mutex<BTreeMap<String, Head>>,
    last_beats: Mutex<BTreeMap<String, Instant>>,
}

struct Head {
    month: Month,
    seq: i64,
    hash: Vec<u8>,
    signed: i64,
}

impl Notary {
    pub(crate) fn new(store: Store, signer: Arc<Signer>) -> Self {
        Self { store, signer, heads: Mutex::default(), last_beats: Mutex::default() }
    }

    /// Prepares the store for the chains in `rows`. It is safe to repeat.
    pub(crate) async fn open_chains(&self, store: &Store, rows: &[Row]) -> Result<(), sqlx::Error> {
        for row in rows.chunk_by(|a, b| a.chain == b.chain).filter_map(<[_]>::first) {
            let month = Month::of(row.columns.time);
            if row.seq == 1 {
                if let Store::Postgres(pool) = store {
                    sqlx::query("SELECT audit_open_month($1)").bind(month.to_string()).execute(pool).await?;
                }
                Checkpoint::sign(&self.signer, &row.chain, month, 0, &START).save(store).await?;
            }
            // The forwarder stops looking at a chain whose writer has long been silent.
            if self.last_beats.lock().get(&row.chain).is_none_or(|beat| beat.elapsed() > 10 * HEARTBEAT) {
                self.alive_for(store, &row.chain, month, 3 * HEARTBEAT).await?;
            }
        }
        Ok(())
    }

    pub(crate) fn committed(&self, rows: &[Row]) {
        let mut heads = self.heads.lock();
        for Row { chain, seq, hash, columns, .. } in rows.chunk_by(|a, b| a.chain == b.chain).filter_map(<[_]>::last) {
            let (month, signed) =
                heads.get(chain).map_or_else(|| (Month::of(columns.time), 0), |head| (head.month, head.signed));
            heads.insert(chain.clone(), Head { month, seq: *seq, hash: hash.clone(), signed });
        }
    }

    /// Signs and stores the head of each chain that has grown. `keep` gets each one even if the store fails.
    pub async fn checkpoint(&self, keep: impl Fn(Checkpoint)) -> Result<(), Error> {
        let sign = |(chain, head): (&String, &Head)| {
            (head.seq > head.signed).then(|| Checkpoint::sign(&self.signer, chain, head.month, head.seq, &head.hash))
        };
        let checkpoints: Vec<_> = self.heads.lock().iter().filter_map(sign).collect();
        checkpoints.iter().cloned().for_each(keep);
        for checkpoint in checkpoints {
            checkpoint.save(&self.store).await?;
            self.heads.lock().entry(checkpoint.chain).and_modify(|head| head.signed = checkpoint.seq);
        }
        Ok(())
    }

    pub async fn heartbeat(&self) -> Result<(), Error> {
        self.all_alive_for(3 * HEARTBEAT).await
    }

    /// Says that no more outcomes will come.
    pub async fn leave(&self) -> Result<(), Error> {
        self.all_alive_for(Duration::ZERO).await
    }

    async fn all_alive_for(&self, time: Duration) -> Result<(), Error> {
        let chains: Vec<_> = self.heads.lock().iter().map(|(chain, head)| (chain.clone(), head.month)).collect();
        for (chain, month) in chains {
            self.alive_for(&self.store, &chain, month, time).await?;
        }
        Ok(())
    }

    async fn alive_for(&self, store: &Store, chain: &str, month: Month, time: Duration) -> Result<(), sqlx::Error> {
        let statement = AssertSqlSafe(format!(
            "INSERT INTO chain_progress (chain, month, alive_until) VALUES ($1, $2, {} + $3)
             ON CONFLICT (chain) DO UPDATE SET alive_until = excluded.alive_until",
            store.clock()
        ));
        let (month, time, began) = (month.to_string(), time.as_micros() as i64, Instant::now());
        on_pool!(store, |pool| sqlx::query(statement)
            .bind(chain)
            .bind(month)
            .bind(time)
            .execute(pool)
            .await
            .map(drop))?;
        self.last_beats.lock().insert(chain.to_owned(), began);
        Ok(())
    }
}
