//! Text inside base64, in either alphabet, at any offset, and across the line breaks that encoders put in.
//!
//! Only what decodes to text is scanned. A look at one group in four finds that, so an encoded image costs little.

use std::ops::Range;

use crate::Finding;
use crate::bytes::{Class, from, part};

const ALPHABET: Class = Class::alphanumeric_and(b"+/-_");
const TEXT: Class = Class::alphanumeric_and(b" !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~\t\n\x0b\x0c\r\x1b");
const SHORTEST_RUN: usize = 16;
/// Encoders break lines at 60 characters or more.
const WRAPPED_LINE: usize = 60;
/// The groups of four characters that the shortest text of interest fills.
const SHORTEST_TEXT: usize = 4;
const LONG_TEXT: usize = 32;

/// A run of base64 without its line breaks.
#[derive(Default)]
struct Run {
    letters: Vec<u8>,
    /// Where each line starts: in `letters`, and in the text.
    lines: Vec<(usize, usize)>,
}

pub fn find(text: &[u8], scan: impl Fn(&[u8]) -> Vec<Finding>, found: &mut Vec<Finding>) {
    let (mut at, mut run, mut decoded) = (0, Run::default(), Vec::new());
    while let Some(first) = ALPHABET.next_run(text, at, SHORTEST_RUN) {
        at = run.read(text, first);
        // For each offset, the first group that has not been decoded.
        let (mut probe, mut unread) = (SHORTEST_TEXT - 1, [0; 4]);
        while 4 * probe + 4 <= run.letters.len() {
            let mut next = probe + SHORTEST_TEXT;
            for (offset, unread) in unread.iter_mut().enumerate() {
                if from(&run.letters, offset + 4 * probe).first_chunk().and_then(decode).is_none() || probe < *unread {
                    continue;
                }
                let (groups, _) = from(&run.letters, offset).as_chunks();
                let start = text_start(groups, probe);
                *unread = probe + groups.iter().skip(probe).map_while(decode).take(SHORTEST_TEXT).count();
                if *unread - start < SHORTEST_TEXT {
                    continue;
                }
                decoded.clear();
                for three in groups.get(start..).unwrap_or_default().iter().map_while(decode) {
                    decoded.extend_from_slice(&three);
                }
                *unread = start + decoded.len() / 3;
                // A long text is no text at another offset.
                if *unread > probe + LONG_TEXT {
                    next = next.max(*unread - SHORTEST_TEXT);
                }
                run.scan(offset + 4 * start, &mut decoded, &scan, found);
            }
            probe = next;
        }
    }
}

/// Where the text ends in base64 of something that `unfinished` says could become a finding.
pub fn unfinished(text: &[u8], unfinished: impl Fn(&[u8]) -> Option<usize>) -> Option<usize> {
    let (mut at, mut run) = (0, Run::default());
    while let Some(first) = ALPHABET.next_run(text, at, 1) {
        at = run.read(text, first);
    }
    let last_line = run.letters.len() - run.lines.last()?.0;
    let may_go_on = last_line >= WRAPPED_LINE && matches!(from(text, at), b"\n" | b"\r" | b"\r\n");
    if at < text.len() && !may_go_on {
        return None;
    }
    let start = |offset: usize| {
        let (groups, _) = from(&run.letters, offset).as_chunks();
        let start = text_start(groups, groups.len());
        let decoded: Vec<u8> = groups.iter().skip(start).map_while(decode).flatten().collect();
        Some(run.place(offset + 4 * start + unfinished(&decoded)? / 3 * 4))
    };
    (0..4).filter_map(start).min()
}

impl Run {
    /// Returns where it ends.
    fn read(&mut self, text: &[u8], mut line: Range<usize>) -> usize {
        self.letters.clear();
        self.lines.clear();
        loop {
            self.lines.push((self.letters.len(), line.start));
            self.letters.extend_from_slice(part(text, line.clone()));
            let next = match from(text, line.end) {
                // The first line may have begun before the text.
                _ if line.len() < WRAPPED_LINE && line.start > 0 => return line.end,
                [b'\n', ..] => line.end + 1,
                [b'\r', b'\n', ..] | [b'\\', b'n', ..] => line.end + 2,
                _ => return line.end,
            };
            match ALPHABET.end(text, next) {
                end if end > next => line = next..end,
                _ => return line.end,
            }
        }
    }

    /// `decoded` holds the whole groups of text from the letter `first` on.
    fn scan(
        &self,
        mut first: usize,
        decoded: &mut Vec<u8>,
        scan: impl Fn(&[u8]) -> Vec<Finding>,
        found: &mut Vec<Finding>,
    ) {
        // The groups on either side may hold the first or last bytes of the text.
        let after = from(&self.letters, first + decoded.len() / 3 * 4);
        decoded.extend(bytes(after).into_iter().take(after.len().min(4) * 3 / 4));
        if let Some(before) = first.checked_sub(4) {
            decoded.splice(0..0, bytes(from(&self.letters, before)).map(|it| if TEXT.has(it) { it } else { 0 }));
            first = before;
        }
        for Finding { kind, span, anchor } in scan(decoded) {
            let (start, end) = (first + span.start * 4 / 3, first + (span.end * 4).div_ceil(3));
            let anchor = self.place(first + anchor / 3 * 4);
            // One finding for each line, so that masking leaves the breaks.
            let line = self.lines.partition_point(|(letter, _)| *letter <= start);
            let breaks = self.lines.iter().skip(line).map(|(letter, _)| *letter).take_while(|letter| *letter < end);
            let mut start = start;
            for end in breaks.chain([end.min(self.letters.len())]) {
                let place = self.place(start);
                found.push(Finding { kind, span: place..place + end.saturating_sub(start), anchor });
                start = end;
            }
        }
    }

    /// Where a letter is in the text.
    fn place(&self, letter: usize) -> usize {
        let line = self.lines.partition_point(|(first, _)| *first <= letter).saturating_sub(1);
        self.lines.get(line).map_or(0, |(first, start)| start + letter - first)
    }
}

/// The first of the groups of text that end before `end`.
fn text_start(groups: &[[u8; 4]], end: usize) -> usize {
    end - groups.iter().take(end).rev().map_while(decode).count()
}

/// `None` unless the group is three bytes of text.
fn decode(group: &[u8; 4]) -> Option<[u8; 3]> {
    Some(bytes(group)).filter(|[one, two, three]| TEXT.has(*one) & TEXT.has(*two) & TEXT.has(*three))
}

/// Of the first four letters. Missing ones count as zero.
fn bytes(letters: &[u8]) -> [u8; 3] {
    #[expect(clippy::indexing_slicing, reason = "runs at compile time")]
    const VALUES: [u8; 256] = {
        let (mut values, mut value) = ([0; 256], 0);
        while value < 64 {
            values[b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"[value] as usize] = value as u8;
            value += 1;
        }
        (values[b'-' as usize], values[b'_' as usize]) = (62, 63);
        values
    };
    let value = |at: usize| letters.get(at).and_then(|it| VALUES.get(usize::from(*it))).map_or(0, |it| u32::from(*it));
    let [_, bytes @ ..] = (value(0) << 18 | value(1) << 12 | value(2) << 6 | value(3)).to_be_bytes();
    bytes
}
