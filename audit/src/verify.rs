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
use crate::month::Period;
use crate::notice::{Erasure, Notice, Restore, Statement};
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
    /// The records whose text was erased, with a notice.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub erased: Vec<Erasure>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restores: Vec<Restore>,
    /// How many records are known to have been lost in those restores.
    #[serde(default)]
    pub lost: u64,
    /// The months that were checked, if not all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub period: Option<Period>,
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
    let (mut verifier, mut parts) = (Verifier::new(keys, outside), pin!(walk(store.clone(), Period::default())));
    while let Some(part) = parts.try_next().await? {
        verifier.take(&part, true);
    }
    Ok(verifier.finish())
}

/// Takes a chain's checkpoints, then its records, then the next chain's.
pub(crate) struct Verifier<'a> {
    keys: &'a Keyring,
    outside: BTreeMap<String, Vec<Checkpoint>>,
    /// By chain.
    erasures: BTreeMap<String, Vec<Erasure>>,
    /// With the length that each chain had then.
    restores: Vec<(Restore, BTreeMap<String, i64>)>,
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
    /// When each was signed.
    times: BTreeMap<i64, String>,
    erasures: Vec<Erasure>,
    /// Those of them that took effect.
    erased: Vec<Erasure>,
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
        Self { keys, outside, erasures: BTreeMap::new(), restores: Vec::new(), chain: None, breaks: Vec::new(), found }
    }

    /// Rows from the store have columns and a tag to check.
    pub fn take(&mut self, part: &Part, is_stored: bool) {
        match part {
            Part::Notices(notices) => notices.iter().for_each(|notice| self.notice(notice)),
            Part::Checkpoints(checkpoints) => checkpoints.iter().for_each(|one| self.checkpoint(one.clone())),
            Part::Records(rows) => {
                rows.iter()
                    .for_each(|row| self.record(&row.chain, row.seq, &row.hash, &row.body, is_stored.then_some(row)));
            }
        }
    }

    /// Checkpoints of other months then prove nothing.
    pub fn limit_to(&mut self, period: Period) {
        self.outside.retain(|_, all| all.iter().any(|one| one.chain != RETENTION && period.holds(&one.month)));
        self.found.outside = self.outside.values().map(|all| all.len() as u64).sum();
        self.found.period = Some(period).filter(|period| !period.is_everything());
    }

    pub fn notice(&mut self, notice: &Notice) {
        match notice.open(self.keys) {
            Ok(Statement::Erased(erasure)) => self.erasures.entry(erasure.chain.clone()).or_default().push(erasure),
            Ok(Statement::Restored { restore, lengths }) => {
                self.found.restores.push(restore.clone());
                self.restores.push((restore, lengths));
            }
            Ok(Statement::Archived { .. }) => {}
            Err(problem) => {
                self.breaks
                    .push((None, Break { chain: "notices".into(), seq: 0, problem: format!("a notice {problem}") }));
            }
        }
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
                chain.times.insert(checkpoint.seq, checkpoint.time);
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
            let erasures = self.erasures.remove(id).unwrap_or_default();
            self.chain = Some(Chain { id: id.to_owned(), head: START.to_vec(), erasures, ..Chain::default() });
            for one in self.outside.remove(id).into_iter().flatten() {
                self.checkpoint(one);
            }
        }
        self.chain.get_or_insert_default()
    }

    fn leave(&mut self) {
        let Some(Chain { id, month, times, erased, proved, length, broken, .. }) = self.chain.take() else { return };
        self.found.chains += u64::from(length > 0);
        self.found.unsigned += u64::try_from(length.saturating_sub(proved)).unwrap_or(0);
        self.found.erased.extend(erased);
        let is_lost_in_restore = |time: &str| {
            self.restores.iter().any(|(restore, lengths)| {
                length >= lengths.get(&id).copied().unwrap_or(0) && restore.covers(month.as_deref().unwrap_or(""), time)
            })
        };
        let (lost, cut): (Vec<_>, Vec<_>) =
            times.iter().filter(|(seq, _)| **seq > length).partition(|(_, time)| is_lost_in_restore(time));
        self.found.lost += lost.last().map_or(0, |(last, _)| last.abs_diff(length));
        let cut = || {
            let (last, _) = cut.last()?;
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
        let erasure = self.erasures.iter().find(|erasure| erasure.vouches_for(&self.head, seq, stored, body));
        self.erased.extend(erasure.cloned());
        let problem = if self.month.is_none() {
            "the chain has no signed checkpoint: no gateway wrote it, or its checkpoints were removed".to_owned()
        } else if seq > self.length + 1 {
            return Some((self.length + 1, "the record is missing".into()));
        } else if seq <= self.length {
            format!("record {id} was inserted: its place is taken")
        } else if erasure.is_none() && stored != hash(&self.head, &self.id, seq, body) {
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
