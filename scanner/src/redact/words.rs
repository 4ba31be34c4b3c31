//! Cuts text into commands and words, with their places. The shell reader keeps no places, and this has to take any
//! text: a refusal that quotes a command, a script in a here-document, a line that does not parse. It decides nothing.

use std::ops::Range;

/// How deep commands are looked for inside quoted words, as in `ssh host "sh -c '…'"`.
const DEEPEST: usize = 3;

/// Without the quotes around it.
pub type Word = Range<usize>;

/// Calls `visit` with the words of each command, and those of the command that is piped into it.
pub fn each_command(text: &str, mut visit: impl FnMut(&[Word], &[Word])) {
    split(text.as_bytes(), 0..text.len(), 0, &mut visit);
}

fn split(text: &[u8], range: Range<usize>, depth: usize, visit: &mut dyn FnMut(&[Word], &[Word])) {
    let text = text.get(..range.end).unwrap_or_default();
    let (mut at, mut command, mut feeder) = (range.start, Vec::new(), Vec::new());
    while let Some(byte) = text.get(at) {
        match byte {
            b'\\' if text.get(at + 1) == Some(&b'\n') => at += 2,
            b' ' | b'\t' | b'\r' => at += 1,
            b'\n' | b';' | b'&' | b'|' | b'(' | b')' | b'`' => {
                if !command.is_empty() {
                    visit(&command, &feeder);
                }
                feeder = if *byte == b'|' { std::mem::take(&mut command) } else { Vec::new() };
                command.clear();
                at += 1;
            }
            b'<' | b'>' => {
                let length = text.iter().skip(at).take_while(|next| *next == byte).count();
                command.push(at..at + length);
                at += length;
            }
            _ => {
                let (end, quoted) = word(text, at);
                for inside in quoted.iter().filter(|_| depth < DEEPEST) {
                    split(text, inside.clone(), depth + 1, visit);
                }
                let is_all_quoted = |inside: &&Word| inside.start == at + 1 && inside.end + 1 == end;
                command.push(quoted.first().filter(is_all_quoted).cloned().unwrap_or(at..end));
                at = end;
            }
        }
    }
    visit(&command, &feeder);
}

/// Where the word at `at` ends, and its quoted parts. An apostrophe that nothing closes is a letter.
fn word(text: &[u8], mut at: usize) -> (usize, Vec<Word>) {
    let mut quoted = Vec::new();
    while let Some(byte) = text.get(at).filter(|byte| !b" \t\r\n;&|()`<>".contains(byte)) {
        let rest = text.get(at + 1..).unwrap_or_default();
        let is_unescaped = |end: &usize| *byte == b'\'' || text.get(at + end) != Some(&b'\\');
        at += match byte {
            b'\\' => 2,
            b'\'' | b'"' => match memchr::memchr_iter(*byte, rest).find(is_unescaped) {
                Some(length) => {
                    quoted.push(at + 1..at + 1 + length);
                    length + 2
                }
                None => 1,
            },
            _ => 1,
        };
    }
    (at.min(text.len()), quoted)
}
