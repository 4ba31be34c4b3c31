//! Copies months from the store, and erases in the copy.

use std::collections::BTreeSet;
use std::pin::pin;

use chrono::{DateTime, TimeDelta, Utc};
use futures_util::TryStreamExt;
use sandgate_store::{Store, on_pool};

use super::file::time_of;
use super::{Archive, Manifest};
use crate::chain::{Row, START};
use crate::checkpoint::chain_lengths;
use crate::keys::Signer;
use crate::month::{Month, Period};
use crate::notice::{Notice, Statement};
use crate::proof::{checkpoints_of, records_of};
use crate::verify::Verifier;
use crate::{Eraser, Error};

/// Before compression.
const FILE_BYTES: usize = 16 << 20;
/// How long after its call an outcome is looked for.
const LAST_OUTCOME: TimeDelta = TimeDelta::days(2);

#[derive(Debug, serde::Serialize)]
pub struct Archived {
    pub month: String,
    pub records: u64,
    pub erased: u64,
}

impl Archive {
    /// Archives the store's months that had ended by `end`, and returns them. With `thoroughly`, it reads again all
    /// that was archived before, and writes again what is damaged.
    pub async fn save(
        &self,
        store: &Store,
        signer: &Signer,
        end: DateTime<Utc>,
        thoroughly: bool,
    ) -> Result<Vec<Archived>, Error> {
        let chains = chain_lengths(store, "month < $1", &Month::of(end.timestamp_micros()).to_string()).await?;
        let (notices, mut saved) = (Notice::all(store).await?, Vec::new());
        let erasures: Vec<_> = notices.iter().filter_map(|notice| Some((notice.erasure()?, notice))).collect();
        for chains in chains.chunk_by(|one, other| one.0 == other.0) {
            let Some(month) = chains.first().and_then(|(month, ..)| Month::named(month)) else { continue };
            let erased = erasures.iter().filter(|(erasure, _)| erasure.month == month.to_string()).count() as u64;
            let records = chains.iter().map(|(.., length)| length.unsigned_abs()).sum();
            let archived = Archived { month: month.to_string(), records, erased };
            let lengths = chains.iter().map(|(_, chain, length)| (chain.clone(), length.unsigned_abs())).collect();
            let done = Notice::sign(signer, &Statement::Archived { month: month.to_string(), lengths, erased });
            if thoroughly || !notices.contains(&done) {
                check_count(store, month, records).await?;
                for (month, chain, length) in chains {
                    let own = erasures.iter().filter(|(erasure, _)| erasure.chain == *chain);
                    let (month, chain, notices) =
                        (month.clone(), chain.clone(), own.map(|(_, it)| (*it).clone()).collect());
                    let manifest = Manifest { month, chain, notices, checkpoints: Vec::new(), files: Vec::new() };
                    self.save_chain(store, signer, manifest, length.unsigned_abs(), thoroughly).await?;
                }
                done.save(store).await?;
            }
            saved.push(archived);
        }
        Ok(saved)
    }

    async fn save_chain(
        &self,
        store: &Store,
        signer: &Signer,
        mut new: Manifest,
        length: u64,
        thoroughly: bool,
    ) -> Result<(), Error> {
        let old = match self.manifest(&Manifest::path(&new.month, &new.chain)).await {
            Err(Error::Damaged(_)) => None,
            found => found?,
        };
        if let Some(old) = &old {
            let erased =
                |it: &Manifest| BTreeSet::from_iter(it.notices.iter().filter_map(|it| Some(it.erasure()?.seq)));
            let has_all = old.length() >= length && erased(old).is_superset(&erased(&new));
            if has_all && (!thoroughly || self.is_whole(old).await?) {
                return Ok(());
            }
            if old.length() > length || !erased(&new).is_superset(&erased(old)) {
                return Err(Error::Invalid(format!(
                    "the archive has records or erasures of chain {} that the database lacks, as after a restore. \
                     Erase those records again",
                    new.chain
                )));
            }
        }
        new.checkpoints = checkpoints_of(store, &new.chain).await?;
        let mut verifier = Verifier::new(&self.keys, Vec::new());
        new.notices.iter().for_each(|notice| verifier.notice(notice));
        new.checkpoints.iter().for_each(|checkpoint| verifier.checkpoint(checkpoint.clone()));
        // A chain is checked before any of it is written, or its files would be left for query engines to find.
        let mut pages = pin!(records_of(store.clone(), new.chain.clone()));
        while let Some(rows) = pages.try_next().await? {
            verifier.take(&crate::proof::Part::Records(rows), true);
        }
        let found = verifier.finish();
        if let Some(broken) = found.breaks.first() {
            return Err(Error::Invalid(format!("chain {} is not archived, since {}", broken.chain, broken.problem)));
        }
        self.copy_records(store, &mut new).await?;
        self.publish(&new, old.map(|old| old.files).unwrap_or_default(), signer).await
    }

    async fn copy_records(&self, store: &Store, manifest: &mut Manifest) -> Result<(), Error> {
        let mut pages = pin!(records_of(store.clone(), manifest.chain.clone()));
        let (mut rows, mut bytes, mut previous) = (Vec::<Row>::new(), 0, START.to_vec());
        while let Some(page) = pages.try_next().await? {
            for row in page {
                let day = time_of(&row).date_naive();
                if let Some(last) = rows.last().filter(|last| bytes > FILE_BYTES || time_of(last).date_naive() != day) {
                    manifest.files.push(self.write_file(&rows, &previous).await?);
                    (previous, rows, bytes) = (last.hash.clone(), Vec::new(), 0);
                }
                bytes += row.body.len();
                rows.push(row);
            }
        }
        if !rows.is_empty() {
            manifest.files.push(self.write_file(&rows, &previous).await?);
        }
        Ok(())
    }

    async fn is_whole(&self, manifest: &Manifest) -> Result<bool, Error> {
        for file in &manifest.files {
            match self.packed(file).await {
                Err(Error::Damaged(_)) => return Ok(false),
                read => drop(read?),
            }
        }
        Ok(true)
    }

    /// Returns how many records the call has in the archive.
    pub async fn erase(&self, eraser: &Eraser<'_>, time: DateTime<Utc>) -> Result<usize, Error> {
        let (id, end, mut found) = (eraser.id.to_string(), time + LAST_OUTCOME, 0);
        for path in self.manifests(&Period::around(Some(time), Some(end))).await? {
            let Some(mut manifest) = self.manifest(&path).await? else { continue };
            let earlier = manifest.files.clone();
            for file in
                manifest.files.iter_mut().filter(|file| (time.date_naive()..=end.date_naive()).contains(&file.day))
            {
                let (mut rows, start) = (self.read_file(file).await?, hex::decode(&file.previous).unwrap_or_default());
                let (mut previous, before) = (start.clone(), manifest.notices.len());
                for row in &mut rows {
                    if row.columns.id == id {
                        found += 1;
                        manifest.notices.extend(eraser.blank(row, &previous)?);
                    }
                    previous.clone_from(&row.hash);
                }
                if manifest.notices.len() > before {
                    *file = self.write_file(&rows, &start).await?;
                }
            }
            if manifest.files != earlier {
                self.publish(&manifest, earlier, eraser.signer).await?;
            }
        }
        Ok(found)
    }
}

/// A record outside every signed chain would be dropped with its month, and never archived.
async fn check_count(store: &Store, month: Month, in_chains: u64) -> Result<(), Error> {
    let statement = "SELECT count(*) FROM audit_records WHERE time >= $1 AND time < $2";
    let count: i64 =
        on_pool!(store, |pool| sqlx::query_scalar(statement).bind(month.start).bind(month.end).fetch_one(pool).await?);
    match count.unsigned_abs() == in_chains {
        true => Ok(()),
        false => Err(Error::Invalid(format!(
            "{month} has {count} records, and its chains {in_chains}, so it is not archived; run `sandgate audit verify`"
        ))),
    }
}
