//! The start of what a command prints, with no secret in it, whole or in part.

use std::time::Duration;

use sandgate_policies::Operation;
use serde::{Deserialize, Serialize};

use crate::Redactor;
use crate::redact::MASK;

/// How far past the limit it reads, so that a secret across the limit is seen whole.
const OVERRUN: usize = 16 << 10;
/// Shorter values, such as `true`, would mask ordinary words.
const SHORTEST_VALUE: usize = 6;
/// Output that comes within this many milliseconds is one frame.
const FRAME_MS: u64 = 10;
const MOST_FRAMES: usize = 20_000;

#[derive(Default)]
pub struct Capture {
    limit: usize,
    /// The call's environment values.
    values: Vec<String>,
    bytes: Vec<u8>,
    /// Kept only for a terminal.
    frames: Option<Vec<Frame>>,
}

/// When a terminal's output went on, in milliseconds, and from which byte.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame(pub u64, pub usize);

impl Capture {
    pub fn new(limit: usize, operations: &[Operation]) -> Self {
        let mut values = Vec::new();
        for operation in operations.iter().filter(|_| limit > 0) {
            if let Operation::Exec(exec) = operation {
                values.extend(exec.env.values().filter(|value| value.len() >= SHORTEST_VALUE).cloned());
            }
        }
        Self { limit, values, bytes: Vec::new(), frames: None }
    }

    /// From now on it notes when each piece came.
    pub fn keep_timing(&mut self) {
        self.frames.get_or_insert_default();
    }

    /// `output` is called only if there is room for it.
    pub fn add(&mut self, elapsed: Duration, output: impl FnOnce() -> Vec<u8>) {
        let wanted = self.limit + self.values.iter().map(String::len).fold(OVERRUN, usize::max);
        if self.limit == 0 || self.bytes.len() >= wanted {
            return;
        }
        let frame = Frame(elapsed.as_millis() as u64, self.bytes.len());
        if let Some(frames) = &mut self.frames
            && frames.len() < MOST_FRAMES
            && frames.last().is_none_or(|last| frame.0 >= last.0 + FRAME_MS)
        {
            frames.push(frame);
        }
        self.bytes.extend(output().into_iter().take(wanted - frame.1));
    }

    /// The text, and a terminal's frames in it. If the limit falls inside a secret, the text ends before that.
    pub fn finish(self, redactor: &Redactor) -> (Option<String>, Vec<Frame>) {
        if self.bytes.is_empty() {
            return (None, Vec::new());
        }
        let whole = String::from_utf8_lossy(&self.bytes);
        let (mut text, mut at, mut end) = (String::new(), 0, whole.floor_char_boundary(self.limit));
        // For each mask, the end of what it hides and its own end.
        let mut masks = Vec::new();
        for part in redactor.parts(&whole, &self.values) {
            if part.end > end {
                end = end.min(part.start);
                break;
            }
            text.extend([whole.get(at..part.start).unwrap_or_default(), MASK]);
            at = part.end;
            masks.push((part, text.len()));
        }
        text.push_str(whole.get(at..end).unwrap_or_default());
        text.truncate(text.floor_char_boundary(self.limit));

        let moved = |Frame(time, byte): Frame| {
            let last = masks.partition_point(|(part, _)| part.start < byte).checked_sub(1).and_then(|it| masks.get(it));
            let byte = last.map_or(byte, |(part, mask_end)| mask_end + byte.saturating_sub(part.end));
            (byte < text.len()).then(|| Frame(time, text.floor_char_boundary(byte)))
        };
        let frames = self.frames.into_iter().flatten().filter_map(moved).collect();
        (Some(text), frames)
    }
}
