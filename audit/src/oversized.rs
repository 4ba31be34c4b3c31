//! A command that was refused for its size is stored as its start, its length and its hash.

use aws_lc_rs::digest::{SHA256, digest};
use sandgate_policies::{Command, Operation, Verdict, is_about_size};

use crate::record::DecisionRecord;
use crate::redact::Redactor;

const KEPT: usize = 4 << 10;
/// This much is redacted before the cut, since half of a key no longer has its shape.
const REDACTED: usize = 64 << 10;

pub fn abridge(record: &mut DecisionRecord, redactor: &Redactor) {
    let is_refused = record.decision == Verdict::Deny && record.reason.as_deref().is_some_and(is_about_size);
    for operation in record.question.iter_mut().filter(|_| is_refused).flat_map(|question| &mut question.operations) {
        if let Operation::Exec(exec) = operation
            && let whole = exec.command.text()
            && whole.len() > REDACTED
        {
            let mut start = whole.get(..whole.floor_char_boundary(REDACTED)).unwrap_or_default().to_owned();
            redactor.redact(&mut start);
            start.truncate(start.floor_char_boundary(KEPT));
            let hash = hex::encode(digest(&SHA256, whole.as_bytes()));
            exec.command = Command::Opaque(format!("{start}… [{} bytes, SHA-256 {hash}]", whole.len()));
        }
    }
}
