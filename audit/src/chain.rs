//! Links each record to the one before it by hash.

use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use uuid::Uuid;

use crate::keys::Signer;
use crate::month::Month;
use crate::record::Columns;

/// What the first record of a chain follows.
pub const START: [u8; 32] = [0; 32];

/// One writer's chains. Each holds one month's records, so that dropping a month leaves no chain in part.
pub struct Chains {
    signer: Arc<Signer>,
    open: Vec<Chain>,
}

struct Chain {
    id: String,
    month: Month,
    length: i64,
    head: Vec<u8>,
}

/// A record with its place in a chain: one row of the table.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Row {
    pub chain: String,
    pub seq: i64,
    pub columns: Columns,
    pub body: String,
    pub hash: Vec<u8>,
    /// A MAC of the hash. Checkpoints prove a stretch of records; this points to the very one that was rewritten.
    pub tag: Vec<u8>,
}

sandgate_store::from_row!(Row { chain, seq, body, hash, tag; columns });

impl Chains {
    pub fn new(signer: Arc<Signer>) -> Self {
        Self { signer, open: Vec::new() }
    }

    pub fn append(&mut self, columns: Columns, body: String) -> Row {
        if let Some(chain) = self.open.iter_mut().rfind(|chain| chain.month.holds(columns.time)) {
            return chain.append(columns, body, &self.signer);
        }
        let (id, month) = (Uuid::now_v7().to_string(), Month::of(columns.time));
        let mut chain = Chain { id, month, length: 0, head: START.to_vec() };
        let row = chain.append(columns, body, &self.signer);
        self.open.push(chain);
        row
    }
}

impl Chain {
    fn append(&mut self, columns: Columns, body: String, signer: &Signer) -> Row {
        self.length += 1;
        self.head = hash(&self.head, &self.id, self.length, &body);
        let tag = signer.tag(&self.head);
        Row { chain: self.id.clone(), seq: self.length, columns, body, hash: self.head.clone(), tag }
    }
}

pub fn hash(previous: &[u8], chain: &str, seq: i64, body: &str) -> Vec<u8> {
    let mut digest = Context::new(&SHA256);
    let mut digits = vec![0; 2 * previous.len()];
    let _ = hex::encode_to_slice(previous, &mut digits);
    let head = [b"sandgate-audit-v1", chain.as_bytes(), seq.to_string().as_bytes(), &digits, b""].join(&b'\n');
    digest.update(&head);
    digest.update(body.as_bytes());
    digest.finish().as_ref().to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The vectors in `docs/audit.md`, computed with `sha256sum`.
    #[test]
    fn matches_the_published_vectors() {
        let chain = "00000000-0000-7000-8000-000000000000";
        let first = hash(&START, chain, 1, r#"{"kind":"decision"}"#);
        assert_eq!(hex::encode(&first), "1a69d1fe14329e38583bf0c8a277ed3e006e74f67bc754192f38fff0527c2ef3");
        let second = hash(&first, chain, 2, r#"{"kind":"outcome","error":"é"}"#);
        assert_eq!(hex::encode(second), "ad2e6467609dbee679014ac60a395f7a7ccaf928eb643a93d1a0d198c8d2d438");
    }
}
