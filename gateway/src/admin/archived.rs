//! Searches that reach back past what retention has kept, and so go on in the archive.

use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use sandgate_audit::{Archive, Call, Extract, Filter, Page, kept_from, page, pages, time_of_id};

use super::{Admin, Problem};

/// A record's id is made a moment before the record.
const NEAR: TimeDelta = TimeDelta::hours(1);

impl Admin {
    pub(super) async fn archive(&self) -> Result<Option<Archive>, Problem> {
        self.records.archive(&self.config).await.map_err(|error| Problem::unavailable(format!("{error:#}")))
    }

    pub(super) async fn page(&self, filter: &Filter, limit: u32) -> Result<Page<Call>, Problem> {
        let mut found = Page { items: Vec::new(), is_full: false };
        for is_archived in [filter.oldest_first, !filter.oldest_first] {
            let left = limit - found.items.len() as u32;
            let more = match is_archived {
                _ if found.is_full || left == 0 => return Ok(Page { is_full: true, ..found }),
                false => page(&self.records.reader, filter, left).await?,
                true => match self.extract(filter).await? {
                    Some((extract, filter)) => page(&extract.store, &filter, left).await?,
                    None => continue,
                },
            };
            found.items.extend(more.items);
            found.is_full = more.is_full;
        }
        Ok(found)
    }

    /// Oldest first.
    pub(super) async fn pages(
        &self,
        filter: Filter,
    ) -> Result<impl Stream<Item = Result<Vec<Call>, sandgate_audit::Error>> + Send + use<>, Problem> {
        let archived = self.extract(&filter).await?.map(|(extract, filter)| {
            let extract = Arc::new(extract);
            // The extract's file must outlive the search.
            pages(extract.store.clone(), filter).inspect_ok(move |_| drop(extract.clone()))
        });
        Ok(stream::iter(archived).flatten().chain(pages(self.records.reader.clone(), filter)))
    }

    /// Only a search that says how far back it goes, by `since` or by an id, reaches the archive.
    async fn extract(&self, filter: &Filter) -> Result<Option<(Extract, Filter)>, Problem> {
        let near = filter.id.or(filter.parent).and_then(time_of_id);
        let since = filter.since.max(near.map(|time| time - NEAR)).filter(|_| self.config.audit.archive.is_some());
        let Some(since) = since else { return Ok(None) };
        let Some(kept) = kept_from(&self.records.reader).await? else { return Ok(None) };
        let until: DateTime<Utc> = filter.until.map_or(kept, |until| until.min(kept));
        let last = near.map_or(until, |time| until.min(time + NEAR));
        let Some(archive) = self.archive().await?.filter(|_| since < last) else { return Ok(None) };
        Ok(Some((archive.extract(since, last).await?, Filter { until: Some(until), ..filter.clone() })))
    }
}
