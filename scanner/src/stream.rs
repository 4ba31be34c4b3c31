//! Scans text that comes in pieces. A piece goes on at once, except for an end that could be the start of a finding.

use std::sync::Arc;

use crate::bytes::from;
use crate::{Finding, Kinds, Scanner};

/// How much of what has gone on is scanned again with the next piece. It is also the most that is held back.
const WINDOW: usize = 512;
/// Of a finding that runs on for longer, such as a private key, only the start and the end are kept.
const LONGEST_CONTEXT: usize = 4096;

pub struct Stream {
    scanner: Arc<Scanner>,
    wanted: Kinds,
    /// The end of what has gone on, and then what is held back.
    text: Vec<u8>,
    released: usize,
}

/// What can go on now, and the findings in it.
#[derive(Default)]
pub struct Scanned {
    pub bytes: Vec<u8>,
    pub findings: Vec<Finding>,
}

impl Stream {
    pub fn new(scanner: Arc<Scanner>, wanted: Kinds) -> Self {
        Self { scanner, wanted, text: Vec::new(), released: 0 }
    }

    /// After the last piece it starts afresh.
    pub fn push(&mut self, piece: &[u8], is_last: bool) -> Scanned {
        self.text.extend_from_slice(piece);
        let mut findings = self.scanner.find(&self.text, self.wanted);
        let window = self.text.len().saturating_sub(WINDOW);
        let recent = findings.iter().filter(|finding| finding.span.end > window);
        let context = recent.map(|finding| finding.anchor.saturating_sub(64)).fold(window, usize::min);
        let tail = context.max(self.text.len().saturating_sub(LONGEST_CONTEXT));
        let unfinished = if is_last { None } else { self.scanner.unfinished(from(&self.text, tail), self.wanted) };
        let (start, end) = (self.released, unfinished.map_or(self.text.len(), |at| (tail + at).max(window)));
        let end = end.max(start);

        findings.retain(|finding| finding.span.end > start && finding.span.start < end);
        for Finding { span, .. } in &mut findings {
            *span = span.start.max(start) - start..span.end.min(end) - start;
        }
        let bytes = self.text.get(start..end).unwrap_or_default().to_vec();
        self.released = end;
        if is_last {
            self.forget(0..end);
        } else {
            self.forget(0..context.min(end.saturating_sub(WINDOW)));
            if self.released > LONGEST_CONTEXT {
                // A multiple of four bytes, which keeps base64 on one line in step.
                self.forget(WINDOW..WINDOW + (self.released - 2 * WINDOW) / 4 * 4);
            }
        }
        Scanned { bytes, findings }
    }

    fn forget(&mut self, range: std::ops::Range<usize>) {
        self.released -= range.len();
        self.text.drain(range);
    }
}

impl Scanned {
    pub fn kinds(&self) -> Kinds {
        self.findings.iter().map(|finding| finding.kind).collect()
    }

    /// Overwrites the findings of these kinds with `*`. The length stays, and so does any offset or `Content-Length`.
    pub fn masked(mut self, kinds: Kinds) -> Vec<u8> {
        for finding in self.findings.into_iter().filter(|finding| kinds.contains(finding.kind)) {
            self.bytes.get_mut(finding.span).unwrap_or_default().fill(b'*');
        }
        self.bytes
    }
}
