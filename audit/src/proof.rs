//! The log as it is proved: chain by chain, from the store or from an exported file.

use std::io::{BufRead, Read};
use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use sandgate_store::{Store, on_pool};
use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use crate::Error;
use crate::archive::Archive;
use crate::chain::Row;
use crate::checkpoint::{Checkpoint, RETENTION};
use crate::export::json_line;
use crate::keys::{Keyring, Signer};
use crate::month::Period;
use crate::notice::Notice;
use crate::paging::{self, Bounds, PAGE_BYTES, Page};
use crate::table::SLOT;
use crate::verify::{Verification, Verifier};

const PAGE: usize = 500;
/// Far above the largest record, whose call was at most a few MiB.
const LINE_BYTES: u64 = 256 << 20;

/// The notices about a chain come before its checkpoints, and those before its records.
pub(crate) enum Part {
    Notices(Vec<Notice>),
    Checkpoints(Vec<Checkpoint>),
    Records(Vec<Row>),
}

/// One line of an export.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Line {
    /// The first line, if the export is not of the whole log.
    Period(Period),
    Notice(Notice),
    Checkpoint(Checkpoint),
    Record {
        chain: String,
        seq: i64,
        hash: String,
        body: String,
    },
    /// The last line. `digest` is of all the lines before it.
    Seal {
        digest: String,
        key: String,
        signature: String,
    },
}

/// The log as JSON Lines, a page at a time. The months of a period that retention has dropped come from `archive`.
pub fn export_proof(
    store: Store,
    archive: Option<Archive>,
    period: Period,
    signer: Arc<Signer>,
) -> impl Stream<Item = Result<Vec<u8>, Error>> + Send {
    let (mut digest, mut heading) = (Context::new(&SHA256), Some(period.clone()).filter(|it| !it.is_everything()));
    let archived = archive.map(|archive| archive.dropped(store.clone(), period.clone()));
    let parts = stream::iter(archived).flatten().chain(walk(store, period));
    parts.map_ok(Some).chain(stream::iter([Ok(None)])).map(move |part| {
        let heading = heading.take().map(|period| json_line(&Line::Period(period))).unwrap_or_default();
        digest.update(heading.as_bytes());
        let lines = match part? {
            Some(Part::Notices(notices)) => notices.into_iter().map(Line::Notice).collect(),
            Some(Part::Checkpoints(checkpoints)) => checkpoints.into_iter().map(Line::Checkpoint).collect(),
            Some(Part::Records(rows)) => {
                let line =
                    |Row { chain, seq, hash, body, .. }| Line::Record { chain, seq, hash: hex::encode(hash), body };
                rows.into_iter().map(line).collect()
            }
            None => {
                let digest = hex::encode(digest.clone().finish());
                vec![Line::Seal {
                    signature: signer.sign(&sealed(&digest)),
                    key: signer.public_key().to_string(),
                    digest,
                }]
            }
        };
        let text: String = lines.iter().map(json_line).collect();
        digest.update(text.as_bytes());
        Ok((heading + &text).into_bytes())
    })
}

/// An error names the line that cannot be read.
pub fn verify_export(mut file: impl BufRead, keys: &Keyring, outside: Vec<Checkpoint>) -> Result<Verification, Error> {
    let (mut verifier, mut seen, mut text) = (Verifier::new(keys, outside), Context::new(&SHA256), String::new());
    let unsealed = || Err("does not end with a seal, so it was cut short or added to".to_owned());
    let mut seal = unsealed();
    for number in 1.. {
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::Invalid(format!("line {number} is not from `sandgate audit export --format proof`: {cause}"))
        };
        text.clear();
        if file.by_ref().take(LINE_BYTES).read_line(&mut text).map_err(|error| unreadable(&error))? == 0 {
            break;
        }
        let line = text.trim_start_matches('\u{feff}').trim();
        if line.is_empty() {
            continue;
        }
        seal = unsealed();
        match serde_json::from_str(line).map_err(|error| unreadable(&error))? {
            Line::Period(period) => verifier.limit_to(period),
            Line::Notice(notice) => verifier.notice(&notice),
            Line::Checkpoint(checkpoint) => verifier.checkpoint(checkpoint),
            Line::Record { chain, seq, hash, body } => {
                verifier.record(&chain, seq, &hex::decode(hash).unwrap_or_default(), &body, None);
            }
            Line::Seal { digest, key, signature } if digest == hex::encode(seen.clone().finish()) => {
                seal = keys.check(&key, &sealed(&digest), &signature);
            }
            Line::Seal { .. } => seal = Err("was changed after it was sealed".into()),
        }
        seen.update(line.as_bytes());
        seen.update(b"\n");
    }
    let mut found = verifier.finish();
    if let Err(problem) = seal {
        found.note("export", 0, format!("the file {problem}"));
    }
    Ok(found)
}

fn sealed(digest: &str) -> String {
    format!("sandgate-export-v1\n{digest}")
}

pub(crate) fn walk(store: Store, period: Period) -> impl Stream<Item = Result<Part, Error>> + Send {
    let (source, wanted) = (store.clone(), period.clone());
    let notices = stream::once(async move {
        let mut notices = Notice::all(&source).await?;
        notices.retain(|notice| notice.erasure().is_none_or(|erasure| wanted.holds(&erasure.month)));
        Ok(Part::Notices(notices))
    });
    let chains = stream::try_unfold((store, period, None::<String>), |(store, period, last)| async move {
        let Some(chain) = next_chain(&store, last.as_deref()).await? else { return Ok::<_, Error>(None) };
        // Read before the records, so that none is ahead of them.
        let checkpoints = checkpoints_of(&store, &chain).await?;
        let is_wanted =
            period.is_everything() || checkpoints.iter().any(|one| one.chain != RETENTION && period.holds(&one.month));
        let records = records_of(store.clone(), chain.clone()).map_ok(Part::Records);
        let parts = is_wanted.then(|| stream::iter([Ok(Part::Checkpoints(checkpoints))]).chain(records));
        Ok(Some((stream::iter(parts).flatten(), (store, period, Some(chain)))))
    });
    notices.chain(chains.try_flatten())
}

pub(crate) async fn checkpoints_of(store: &Store, chain: &str) -> Result<Vec<Checkpoint>, Error> {
    let statement = "SELECT * FROM audit_checkpoints WHERE chain = $1 ORDER BY month, seq";
    Ok(on_pool!(store, |pool| sqlx::query_as(statement).bind(chain).fetch_all(pool).await?))
}

pub(crate) fn records_of(store: Store, chain: String) -> impl Stream<Item = Result<Vec<Row>, Error>> + Send {
    stream::try_unfold((store, chain, Some((i64::MIN, i64::MIN))), |(store, chain, place)| async move {
        let Some(after) = place else { return Ok(None) };
        let Page { items: rows, is_full } = rows_after(&store, &chain, after, PAGE_BYTES).await?;
        let place = rows.last().filter(|_| is_full).map(|row| (row.seq, row.columns.time));
        Ok(Some((rows, (store, chain, place))))
    })
}

async fn next_chain(store: &Store, after: Option<&str>) -> Result<Option<String>, Error> {
    let past = if after.is_some() { ">" } else { ">=" };
    let statement = AssertSqlSafe(format!(
        "SELECT min(chain) FROM (SELECT min(chain) AS chain FROM audit_records WHERE chain {past} $1
         UNION ALL SELECT min(chain) FROM audit_checkpoints WHERE chain {past} $1) AS either"
    ));
    Ok(on_pool!(store, |pool| sqlx::query_scalar(statement).bind(after.unwrap_or("")).fetch_one(pool).await?))
}

/// `after` is a `seq` and a time, since a forged record may share its `seq` with a real one.
pub(crate) async fn rows_after(
    store: &Store,
    chain: &str,
    after: (i64, i64),
    bytes: usize,
) -> Result<Page<Row>, Error> {
    let terms = match store {
        // A term that is missing from `audit_terms` would hide its record from searches, so it counts as missing here.
        Store::Postgres(_) => format!(
            r"(SELECT string_agg(given, E'\n') FROM unnest(string_to_array(terms, E'\n')) AS given
               WHERE (SELECT true FROM audit_terms t WHERE t.term = given AND t.time = r.time / {SLOT} * {SLOT} LIMIT 1)) AS terms"
        ),
        Store::Sqlite(_) => "terms".into(),
    };
    let (seq, time) = after;
    let statement = format!(
        "SELECT chain, seq, time, kind, id, agent, provider, sandbox, action, decision, {terms}, body, hash, tag
         FROM audit_records r WHERE chain = $1 AND (seq, time) > (CAST('{seq}' AS BIGINT), CAST('{time}' AS BIGINT))
         ORDER BY seq, time LIMIT {PAGE}"
    );
    let bounds = Bounds { rows: PAGE, bytes, size: |row: &Row| row.body.len() };
    Ok(paging::fetch(store, statement, vec![chain.to_owned()], bounds).await?)
}
