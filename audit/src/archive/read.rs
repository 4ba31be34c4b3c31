//! Verifies the archive, and searches it.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;

use chrono::{DateTime, Days, Utc};
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use object_store::path::Path;
use sandgate_store::Store;

use super::{Archive, CHAINS, Manifest};
use crate::month::Period;
use crate::notice::{Notice, Statement};
use crate::proof::Part;
use crate::table::into_sqlite;
use crate::verify::Verifier;
use crate::{Checkpoint, Error, Verification, kept_from};

/// The most that one search reads, before compression.
const EXTRACT_MIB: u64 = 1024;

/// Some days of the archive in a store of their own, so that they are searched just as the database is.
pub struct Extract {
    pub store: Store,
    _directory: tempfile::TempDir,
}

impl Archive {
    /// `store` says which months were archived.
    pub async fn verify(
        &self,
        store: &Store,
        period: Period,
        mut outside: Vec<Checkpoint>,
    ) -> Result<Verification, Error> {
        let (mut expected, mut months, mut restores) = (BTreeMap::<String, u64>::new(), BTreeSet::new(), Vec::new());
        for notice in Notice::all(store).await? {
            match notice.open(&self.keys) {
                Ok(Statement::Archived { month, lengths, .. }) if period.holds(&month) => {
                    for (chain, length) in lengths {
                        expected.entry(chain).and_modify(|most| *most = length.max(*most)).or_insert(length);
                    }
                    months.insert(month);
                }
                Ok(Statement::Restored { .. }) => restores.push(notice),
                _ => {}
            }
        }
        outside.retain(|checkpoint| months.contains(&checkpoint.month));
        let (mut verifier, mut damage) = (Verifier::new(&self.keys, outside), Vec::new());
        verifier.limit_to(period.clone());
        verifier.take(&Part::Notices(restores), false);
        for path in self.manifests(&period).await? {
            let check = async {
                let Some(manifest) = self.manifest(&path).await? else { return Ok(()) };
                expected
                    .entry(manifest.chain.clone())
                    .and_modify(|left| *left = left.saturating_sub(manifest.length()));
                let mut parts = pin!(self.clone().parts(manifest));
                while let Some(part) = parts.try_next().await? {
                    verifier.take(&part, false);
                }
                Ok(())
            };
            match check.await {
                Err(Error::Damaged(problem)) => damage.push(problem),
                checked => checked?,
            }
        }
        let mut found = verifier.finish();
        let missing = expected.iter().filter(|(_, left)| **left > 0);
        for problem in damage
            .into_iter()
            .chain(missing.map(|(chain, left)| format!("{left} records of chain {chain} are missing")))
        {
            found.note("archive", 0, problem);
        }
        Ok(found)
    }

    /// The days from `since` to `until`, and the next for their outcomes.
    pub async fn extract(&self, since: DateTime<Utc>, until: DateTime<Utc>) -> Result<Extract, Error> {
        let until = until.checked_add_days(Days::new(1)).unwrap_or(until);
        let (days, mut files, mut bytes) = (since.date_naive()..=until.date_naive(), Vec::new(), 0);
        for path in self.manifests(&Period::around(Some(since), Some(until))).await? {
            let listed = self.manifest(&path).await?.into_iter().flat_map(|manifest| manifest.files);
            files.extend(listed.filter(|file| days.contains(&file.day)).inspect(|file| bytes += file.bytes));
            if bytes > EXTRACT_MIB << 20 {
                return Err(Error::Invalid(format!(
                    "the archive has over {EXTRACT_MIB} MiB for those days. Ask for fewer, or use a query engine on its files"
                )));
            }
        }
        let failed =
            |error: &dyn std::fmt::Display| Error::Invalid(format!("cannot unpack the archive into TMPDIR: {error}"));
        let directory = tempfile::tempdir().map_err(|error| failed(&error))?;
        let store = Store::sqlite(&directory.path().join("extract.db")).await.map_err(|error| failed(&error))?;
        if let Store::Sqlite(pool) = &store {
            for file in &files {
                for rows in self.read_file(file).await?.chunks(500) {
                    into_sqlite(pool, rows).await?;
                }
            }
        }
        Ok(Extract { store, _directory: directory })
    }

    /// The months of `period` that `store` no longer has.
    pub(crate) fn dropped(self, store: Store, period: Period) -> impl Stream<Item = Result<Part, Error>> + Send {
        let archive = self.clone();
        let paths = stream::once(async move {
            let Some(end) = kept_from(&store).await? else { return Ok::<_, Error>(Vec::new()) };
            let last = Period::around(None, Some(end)).last.into_iter().chain(period.last).min();
            archive.manifests(&Period { first: period.first, last }).await
        });
        let parts = move |path| {
            let archive = self.clone();
            async move { Ok(stream::iter(archive.manifest(&path).await?.map(|it| archive.parts(it))).flatten()) }
        };
        paths.map_ok(|paths| stream::iter(paths).map(Ok::<_, Error>)).try_flatten().and_then(parts).try_flatten()
    }

    fn parts(self, manifest: Manifest) -> impl Stream<Item = Result<Part, Error>> + Send {
        let records = stream::iter(manifest.files).then(move |file| {
            let archive = self.clone();
            async move { archive.read_file(&file).await.map(Part::Records) }
        });
        stream::iter([Ok(Part::Notices(manifest.notices)), Ok(Part::Checkpoints(manifest.checkpoints))]).chain(records)
    }

    pub(super) async fn manifests(&self, period: &Period) -> Result<Vec<Path>, Error> {
        let mut paths = Vec::new();
        for month in self.objects.list_with_delimiter(Some(&CHAINS.into())).await?.common_prefixes {
            if period.holds(month.filename().unwrap_or_default()) {
                paths.extend(self.objects.list(Some(&month)).map_ok(|it| it.location).try_collect::<Vec<_>>().await?);
            }
        }
        paths.sort();
        Ok(paths)
    }
}
