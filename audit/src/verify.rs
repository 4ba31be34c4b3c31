//! Recomputes every chain, and holds it against what was signed.

use std::collections::BTreeMap;
use std::pin::pin;

use futures_util::TryStreamExt;
use sandgate_store::Store;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::chain::{Row, START, hash};
use crate::checkpoint::{Checkpoint, RETENTION};
use crate::keys::{Keyring, Signer};
use crate::proof::{Part, walk};
use crate::record::Record;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    pub chains: u64,
    pub records: u64,
    pub checkpoints: u64,
    /// How many of those came from outside the database or export.
    pub outside: u64,
    /// The records after their chain's last checkpoint. Nothing would show that they had been cut off.
    pub unsigned: u64,
    /// The first month that retention has kept, if it has dropped any.
    pub kept_from: Option<String>,
    /// The first break in each chain that has one.
    pub breaks: Vec<Break>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Break {
    pub chain: String,
    pub seq: i64,
    pub problem: String,
}

/// `outside` is the checkpoints that were kept away from the database.
pub async fn verify(store: &Store, keys: &Keyring, outside: Vec<Checkpoint>) -> Result<Verification, Error> {
    let (mut verifier, mut parts) = (Verifier::new(keys, outside), pin!(walk(store.clone())));
    while let Some(part) = parts.try_next().await? {
        match part {
            Part::Checkpoints(checkpoints) => checkpoints.into_iter().for_each(|one| verifier.checkpoint(one)),
            Part::Records(rows) => {
                for row in rows.iter() {
                    verifier.record(&row.chain, row.seq, &row.hash, &row.body, Some(row));
                }
            }
        }
    }
    Ok(verifier.finish())
}

/// Takes a chain's checkpoints, then its records, then the next chain's.
pub(crate) struct Verifier<'a> {
    keys: &'a Keyring,
    outside: BTreeMap<String, Vec<Checkpoint>>,
    chain: Option<Chain<'a>>,
    /// With the chain's month where only its end is missing, since a later notice of retention may excuse that.
    breaks: Vec<(Option<String>, Break)>,
    found: Verification,
}

#[derive(Default)]
struct Chain<'a> {
    id: String,
    /// Known from any good checkpoint.
    month: Option<String>,
    signer: Option<&'a Signer>,
    /// The signed hashes, by `seq`.
    signed: BTreeMap<i64, Vec<String>>,
    proved: i64,
    length: i64,
    head: Vec<u8>,
    broken: Option<(i64, String)>,
}

impl<'a> Verifier<'a> {
    pub fn new(keys: &'a Keyring, checkpoints: Vec<Checkpoint>) -> Self {
        let found = Verification { outside: checkpoints.len() as u64, ..Verification::default() };
        let mut outside = BTreeMap::<_, Vec<_>>::new();
        for one in checkpoints {
            outside.entry(one.chain.clone()).or_default().push(one);
        }
        Self { keys, outside, chain: None, breaks: Vec::new(), found }
    }

    pub fn checkpoint(&mut self, checkpoint: Checkpoint) {
        let (keys, checked) = (self.keys, checkpoint.check(self.keys));
        self.found.checkpoints += 1;
        if checked.is_ok() && checkpoint.chain == RETENTION {
            self.found.kept_from = self.found.kept_from.take().max(Some(checkpoint.month));
            return;
        }
        let chain = self.enter(&checkpoint.chain);
        match checked {
            Ok(()) => {
                chain.month = Some(checkpoint.month);
                chain.signer = keys.signer(&checkpoint.key);
                chain.signed.entry(checkpoint.seq).or_default().push(checkpoint.hash);
            }
            Err(problem) => {
                chain.broken.get_or_insert((checkpoint.seq, format!("its checkpoint {problem}")));
            }
        }
    }

    /// An export has no `row`, with its columns and tag.
    pub fn record(&mut self, chain: &str, seq: i64, hash: &[u8], body: &str, row: Option<&Row>) {
        self.found.records += 1;
        let chain = self.enter(chain);
        if chain.broken.is_none() {
            chain.broken = chain.check(seq, hash, body, row);
        }
        chain.length = seq;
        chain.head = hash.to_vec();
    }

    pub fn finish(mut self) -> Verification {
        while let Some(unseen) = self.outside.keys().next().cloned() {
            self.enter(&unseen);
        }
        self.leave();
        let kept_from = self.found.kept_from.as_ref();
        let counts = |month: &Option<String>| month.as_ref().zip(kept_from).is_none_or(|(month, kept)| month >= kept);
        let breaks = self.breaks.into_iter().filter(|(month, _)| counts(month)).map(|(_, found)| found).collect();
        Verification { breaks, ..self.found }
    }

    fn enter(&mut self, id: &str) -> &mut Chain<'a> {
        if self.chain.as_ref().is_none_or(|chain| chain.id != id) {
            self.leave();
            self.chain = Some(Chain { id: id.to_owned(), head: START.to_vec(), ..Chain::default() });
            for one in self.outside.remove(id).into_iter().flatten() {
                self.checkpoint(one);
            }
        }
        self.chain.get_or_insert_default()
    }

    fn leave(&mut self) {
        let Some(Chain { id, month, signed, proved, length, broken, .. }) = self.chain.take() else { return };
        self.found.chains += u64::from(length > 0);
        self.found.unsigned += u64::try_from(length.saturating_sub(proved)).unwrap_or(0);
        let cut = || {
            let last = signed.into_keys().next_back().filter(|last| *last > length)?;
            let lost = if length == 0 { "the whole chain is missing" } else { "the chain's tail is cut off here" };
            Some((length + 1, format!("{lost}: a checkpoint has it {last} records long")))
        };
        // Nothing excuses a break in the records that are there.
        let month = month.filter(|_| broken.is_none());
        if let Some((seq, problem)) = broken.or_else(cut) {
            self.breaks.push((month, Break { chain: id, seq, problem }));
        }
    }
}

impl Chain<'_> {
    fn check(&mut self, seq: i64, stored: &[u8], body: &str, row: Option<&Row>) -> Option<(i64, String)> {
        let record = serde_json::from_str::<Record>(body).ok().map(|record| record.columns());
        let id = record.as_ref().or(row.map(|row| &row.columns)).map_or("?", |columns| &columns.id);
        let problem = if self.month.is_none() {
            "the chain has no signed checkpoint: no gateway wrote it, or its checkpoints were removed".to_owned()
        } else if seq > self.length + 1 {
            return Some((self.length + 1, "the record is missing".into()));
        } else if seq <= self.length {
            format!("record {id} was inserted: its place is taken")
        } else if stored != hash(&self.head, &self.id, seq, body) {
            format!("record {id} does not match its hash: it was edited, inserted or moved")
        } else if row.zip(self.signer).is_some_and(|(row, signer)| row.tag != signer.tag(stored)) {
            format!("record {id} is not what the gateway wrote here, and the hashes were recomputed")
        } else if row.is_some_and(|row| record.as_ref() != Some(&row.columns)) {
            // Queries trust the columns, so editing one could hide a record as well as deleting it.
            format!("the columns of record {id} do not match its body")
        } else if self.signed.get(&seq)?.iter().any(|signed| *signed != hex::encode(stored)) {
            let first = self.proved + 1;
            return Some((first, format!("records {first} to {seq} are not the ones that a checkpoint signed")));
        } else {
            self.proved = seq;
            return None;
        };
        Some((seq, problem))
    }
}

impl Verification {
    pub(crate) fn note(&mut self, chain: &str, seq: i64, problem: String) {
        self.breaks.push(Break { chain: chain.to_owned(), seq, problem });
    }
}
