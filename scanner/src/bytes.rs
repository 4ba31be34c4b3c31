//! Small tests on bytes that the finders share.

use std::ops::Range;

use regex_automata::meta::Regex;
use regex_automata::util::syntax;

/// A set of bytes.
pub struct Class([bool; 256]);

impl Class {
    /// Letters, digits and these.
    pub const fn alphanumeric_and(more: &[u8]) -> Self {
        Self::new(true, more)
    }

    pub const fn of(members: &[u8]) -> Self {
        Self::new(false, members)
    }

    #[expect(clippy::indexing_slicing, reason = "runs at compile time")]
    const fn new(has_alphanumerics: bool, more: &[u8]) -> Self {
        let (mut table, mut at) = ([false; 256], 0);
        while at < 256 {
            table[at] |= has_alphanumerics && (at as u8).is_ascii_alphanumeric();
            if at < more.len() {
                table[more[at] as usize] = true;
            }
            at += 1;
        }
        Self(table)
    }

    pub fn has(&self, byte: u8) -> bool {
        self.0.get(usize::from(byte)) == Some(&true)
    }

    /// The end of the run that starts at `at`.
    pub fn end(&self, text: &[u8], mut at: usize) -> usize {
        while from(text, at)
            .first_chunk::<8>()
            .is_some_and(|block| block.iter().fold(true, |all, it| all & self.has(*it)))
        {
            at += 8;
        }
        at + from(text, at).iter().take_while(|byte| self.has(**byte)).count()
    }

    /// The start of the run that ends at `at`.
    pub fn start(&self, text: &[u8], at: usize) -> usize {
        at - part(text, 0..at).iter().rev().take_while(|byte| self.has(**byte)).count()
    }

    /// The next run of at least `shortest` bytes. It steps over most of a text without reading it.
    pub fn next_run(&self, text: &[u8], mut at: usize, shortest: usize) -> Option<Range<usize>> {
        loop {
            match text.get(at..at + shortest)?.iter().rposition(|byte| !self.has(*byte)) {
                Some(other) => at += other + 1,
                None => return Some(at..self.end(text, at + shortest)),
            }
        }
    }
}

pub fn part(text: &[u8], range: Range<usize>) -> &[u8] {
    text.get(range).unwrap_or_default()
}

pub fn from(text: &[u8], start: usize) -> &[u8] {
    text.get(start..).unwrap_or_default()
}

/// Whether a word can start here. An escape such as `\n` or `%3D`, and a terminal's colour code, end in a letter.
pub fn starts_word(text: &[u8], at: usize) -> bool {
    const PARAMETER: Class = Class::of(b"0123456789;?");
    match part(text, 0..at) {
        [.., last] if !last.is_ascii_alphanumeric() => true,
        [] | [.., b'\\', b'n' | b'r' | b't'] | [.., b'%', _, _] | [.., b'\\', b'u', _, _, _, _] => true,
        [before @ .., _] => {
            let before = from(before, before.len().saturating_sub(24));
            let code = part(before, 0..PARAMETER.start(before, before.len()));
            code.ends_with(b"\x1b[") || code.ends_with(b"\\u001b[")
        }
    }
}

/// Whether a value reads as words, as `sk-toggleable-label` and `getUserName2` do, and a generated one does not.
pub fn is_wordy(value: &[u8]) -> bool {
    let is_digit = |byte: &u8| byte.is_ascii_digit();
    let goes_on = |one: &u8, next: &u8| {
        is_digit(one) == is_digit(next) && !(one.is_ascii_lowercase() && next.is_ascii_uppercase())
    };
    let (mut letters, mut changes) = (0, 0);
    for word in value.split(|byte| !byte.is_ascii_alphanumeric()) {
        let pieces: Vec<_> = word.chunk_by(goes_on).collect();
        let is_odd = |piece: &&[u8]| {
            let capitals = piece.iter().take_while(|byte| byte.is_ascii_uppercase()).count();
            piece.len() > 18 || (capitals > 1 && capitals < piece.len())
        };
        if pieces.iter().any(|piece| piece.len() > 18) {
            return false;
        }
        letters += word.len();
        changes += pieces.len().saturating_sub(1) + pieces.iter().copied().filter(is_odd).count();
    }
    changes < 2 || letters >= 5 * changes
}

/// For the patterns in this crate, which read bytes and not characters.
#[expect(clippy::expect_used, reason = "the patterns are constants, and the tests use each")]
pub fn compile(patterns: &[&str]) -> Regex {
    Regex::builder()
        .syntax(syntax::Config::new().unicode(false).utf8(false))
        .configure(Regex::config().utf8_empty(false).hybrid_cache_capacity(8 << 20))
        .build_many(patterns)
        .expect("a built-in pattern is valid")
}
