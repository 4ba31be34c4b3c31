//! One compressed file: consecutive records of one chain and one day.

use std::io::Write;

use chrono::{DateTime, NaiveDate, SecondsFormat, Utc};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use object_store::ObjectStoreExt;
use serde::{Deserialize, Serialize};

use super::{Archive, damaged};
use crate::Error;
use crate::chain::Row;
use crate::export::json_line;
use crate::notice::sha256;
use crate::record::{Columns, Record};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub path: String,
    pub day: NaiveDate,
    pub records: u64,
    /// Of its records' bodies.
    pub bytes: u64,
    /// The hash of the record before its first.
    pub previous: String,
    sha256: String,
}

/// The other fields that a line has repeat parts of the body, for a query engine.
#[derive(Deserialize)]
struct Line {
    chain: String,
    seq: i64,
    hash: String,
    body: String,
}

pub fn time_of(row: &Row) -> DateTime<Utc> {
    DateTime::from_timestamp_micros(row.columns.time).unwrap_or_default()
}

impl Archive {
    /// Reads it back too. Its name has its hash, so that it never replaces a file that a manifest lists.
    pub(super) async fn write_file(&self, rows: &[Row], previous: &[u8]) -> Result<File, Error> {
        let first = rows.first().ok_or_else(|| Error::Invalid("a file of the archive cannot be empty".into()))?;
        let text: String = rows.iter().map(line).collect();
        let packed = off_runtime(move || {
            let mut packer = GzEncoder::new(Vec::new(), Compression::default());
            packer.write_all(text.as_bytes()).and_then(|()| packer.finish())
        });
        let (packed, day) = (packed.await?, time_of(first).date_naive());
        let sha256 = sha256(&packed);
        let path = format!("records/day={day}/{}-{}-{sha256:.12}.jsonl.gz", first.chain, first.seq);
        let (records, bytes) = (rows.len() as u64, rows.iter().map(|row| row.body.len() as u64).sum());
        self.objects.put(&path.as_str().into(), packed.into()).await?;
        let file = File { path, day, records, bytes, previous: hex::encode(previous), sha256 };
        self.packed(&file).await.map(|_| file)
    }

    pub(super) async fn read_file(&self, file: &File) -> Result<Vec<Row>, Error> {
        let packed = self.packed(file).await?;
        let text = off_runtime(move || std::io::read_to_string(GzDecoder::new(packed.as_slice()))).await?;
        let row = |line| {
            let Line { chain, seq, hash, body } = serde_json::from_str(line)?;
            let columns = serde_json::from_str::<Record>(&body)?.columns();
            Ok(Row { chain, seq, columns, body, hash: hex::decode(hash).unwrap_or_default(), tag: Vec::new() })
        };
        text.lines().map(row).collect()
    }

    pub(super) async fn packed(&self, file: &File) -> Result<Vec<u8>, Error> {
        let path = file.path.as_str().into();
        let packed = self.get(&path).await?.ok_or_else(|| damaged(&path, "is missing"))?;
        if sha256(&packed) == file.sha256 { Ok(packed) } else { Err(damaged(&path, "was changed")) }
    }
}

fn line(row: &Row) -> String {
    let Columns { kind, id, agent, provider, sandbox, action, decision, .. } = &row.columns;
    json_line(&serde_json::json!({
        "time": time_of(row).to_rfc3339_opts(SecondsFormat::Micros, true), "kind": kind, "id": id, "agent": agent,
        "provider": provider, "sandbox": sandbox, "action": action, "decision": decision,
        "chain": row.chain, "seq": row.seq, "hash": hex::encode(&row.hash), "body": row.body,
    }))
}

async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let done = tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other).flatten();
    done.map_err(|error| Error::Invalid(format!("a file of the archive cannot be packed or unpacked: {error}")))
}
