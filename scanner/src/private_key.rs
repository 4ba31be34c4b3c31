//! Private keys in PEM, OpenSSH, PGP and PuTTY form. The findings are the lines of base64 that follow a header, so code
//! that only names the header has none.

use std::ops::Range;
use std::sync::LazyLock;

use memchr::memmem;
use regex_automata::meta::Regex;

use crate::bytes::{Class, compile, from, part};
use crate::{Finding, Kind};

pub const HEADER: &str = r"BEGIN(?:[ +]|%20)(?:[A-Z0-9]{2,9}(?:[ +]|%20)){0,2}PRIVATE(?:[ +]|%20)KEY|Private-Lines: \d";
const BASE64: Class = Class::alphanumeric_and(b"+/=");
const SHORTEST_LINE: usize = 24;
/// What can stand before a line: a key's own headers, or a line number and a file's name.
const LONGEST_GAP: usize = 160;

/// Returns where the key ends.
pub fn read(text: &[u8], header: Range<usize>, found: &mut Vec<Finding>) -> usize {
    let mut end = header.end;
    while let Some(line) = next_line(text, end).or_else(|| last_line(text, end).filter(|_| end > header.end)) {
        end = line.end;
        let is_last = line.len() < SHORTEST_LINE - 1;
        found.push(Finding { kind: Kind::PRIVATE_KEY, span: line, anchor: header.start });
        if is_last {
            break;
        }
    }
    end
}

fn next_line(text: &[u8], at: usize) -> Option<Range<usize>> {
    let near = part(text, 0..text.len().min(at + LONGEST_GAP + SHORTEST_LINE));
    let start = BASE64.next_run(near, at, SHORTEST_LINE)?.start;
    let line = without_escape(text, start..BASE64.end(text, start));
    let is_base64 = part(text, line.clone()).iter().any(u8::is_ascii_uppercase);
    (is_base64 && !has_ended(part(text, at..start))).then_some(line)
}

/// A short line that comes straight after a full one.
fn last_line(text: &[u8], at: usize) -> Option<Range<usize>> {
    let breaks: [&[u8]; 5] = [b"\r\n", b"\n", br"\r\n", br"\n", b" "];
    let start = at + breaks.iter().find(|it| from(text, at).starts_with(it))?.len();
    let start = Class::of(b" \t").end(text, start);
    let line = start..BASE64.end(text, start);
    let is_alone = matches!(from(text, line.end), [] | [b'\r' | b'\n' | b'\\' | b'-', ..] | [b' ', b'-', ..]);
    (is_alone && !line.is_empty() && line.len().is_multiple_of(4)).then_some(line)
}

/// The `n` of a `\n`, and the digits of a `%0A`, are not part of the line.
fn without_escape(text: &[u8], line: Range<usize>) -> Range<usize> {
    let skipped = match part(text, 0..line.start).last() {
        Some(b'\\') => 1,
        Some(b'%') => 2,
        _ => 0,
    };
    line.start + skipped..line.end
}

fn has_ended(gap: &[u8]) -> bool {
    memmem::find(gap, b"--END").is_some() || memmem::find(gap, b"- END").is_some()
}

/// The start of a line that the text ends in, if a key is open there.
pub fn unfinished(text: &[u8]) -> Option<usize> {
    static OPENING: LazyLock<Regex> = LazyLock::new(|| compile(&[HEADER]));
    let start = Some(BASE64.start(text, text.len())).filter(|start| *start < text.len())?;
    let before = part(text, 0..start);
    let end = read(before, OPENING.find_iter(before).last()?.range(), &mut Vec::new());
    (start - end <= LONGEST_GAP && !has_ended(from(before, end))).then_some(start)
}
