//! Finds secrets and other sensitive values. One scanner serves screening and redaction.
//!
//! [`Scanner::find`] reports only what is very likely real, because screening changes what an agent reads.
//! [`Scanner::suspects`] adds whatever a command's options or names say is a secret, because a record is kept for good.

mod assignment;
mod base64;
mod bytes;
mod numbers;
mod partial;
mod private_key;
mod redact;
mod shapes;
mod starts;
mod stream;
mod tokens;

use std::ops::Range;

use regex::bytes::Regex;

pub use self::assignment::{is_secret_name, looks_generated};
use self::partial::Partial;
pub use self::redact::may_prompt;
pub use self::stream::{Scanned, Stream};

/// The names of the built-in kinds, in the order of [`Kind`]'s constants.
const BUILT_IN: [&str; 5] = ["secret", "private-key", "card-number", "bank-account", "decoy"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(u8);

/// A set of kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Kinds(u64);

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub kind: Kind,
    pub span: Range<usize>,
    /// Where the text starts that it was recognised by, such as a private key's header.
    anchor: usize,
}

pub struct Scanner {
    names: Vec<String>,
    patterns: Vec<Pattern>,
}

struct Pattern {
    kind: Kind,
    whole: Regex,
    partial: Partial,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Pattern(String),
    #[error("there can be at most {} names of your own", 64 - BUILT_IN.len())]
    TooMany,
}

impl Kind {
    pub const SECRET: Self = Self(0);
    pub const PRIVATE_KEY: Self = Self(1);
    pub const CARD_NUMBER: Self = Self(2);
    pub const BANK_ACCOUNT: Self = Self(3);
    pub const DECOY: Self = Self(4);
}

impl Kinds {
    pub const ALL: Self = Self(u64::MAX);

    pub fn contains(self, kind: Kind) -> bool {
        self.0 >> kind.0 & 1 == 1
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl FromIterator<Kind> for Kinds {
    fn from_iter<I: IntoIterator<Item = Kind>>(kinds: I) -> Self {
        Self(kinds.into_iter().fold(0, |set, kind| set | 1 << kind.0))
    }
}

impl Finding {
    fn new(kind: Kind, span: Range<usize>) -> Self {
        Self { kind, anchor: span.start, span }
    }
}

impl Default for Scanner {
    fn default() -> Self {
        Self { names: BUILT_IN.map(String::from).into(), patterns: Vec::new() }
    }
}

impl Scanner {
    /// Adds a regular expression under a new name or a known one. With a capture group, only the group is the finding.
    pub fn add_pattern(&mut self, name: &str, pattern: &str) -> Result<(), Error> {
        let whole = Regex::new(pattern).map_err(|error| Error::Pattern(error.to_string()))?;
        let partial = Partial::new(pattern, true).map_err(Error::Pattern)?;
        let place = self.names.iter().position(|known| known == name).unwrap_or(self.names.len());
        let kind = Kind(u8::try_from(place).ok().filter(|place| *place < 64).ok_or(Error::TooMany)?);
        if place == self.names.len() {
            self.names.push(name.to_owned());
        }
        self.patterns.push(Pattern { kind, whole, partial });
        Ok(())
    }

    pub fn add_decoy(&mut self, value: &str) -> Result<(), Error> {
        self.add_pattern("decoy", &regex::escape(value))
    }

    pub fn kinds(&self) -> impl Iterator<Item = (Kind, &str)> {
        (0..).map(Kind).zip(self.names.iter().map(String::as_str))
    }

    /// What `text` holds of these kinds, as it is or in base64. Findings may overlap, and are in no order.
    pub fn find(&self, text: &[u8], wanted: Kinds) -> Vec<Finding> {
        let mut found = self.find_plain(text, wanted);
        base64::find(text, |decoded| self.find_plain(decoded, wanted), &mut found);
        found
    }

    fn find_plain(&self, text: &[u8], wanted: Kinds) -> Vec<Finding> {
        let mut found = Vec::new();
        if [Kind::SECRET, Kind::PRIVATE_KEY, Kind::BANK_ACCOUNT].into_iter().any(|kind| wanted.contains(kind)) {
            shapes::find(text, &mut found);
            found.retain(|finding| wanted.contains(finding.kind));
        }
        if wanted.contains(Kind::CARD_NUMBER) {
            numbers::find_cards(text, &mut found);
        }
        for Pattern { kind, whole, .. } in self.patterns.iter().filter(|pattern| wanted.contains(pattern.kind)) {
            for groups in whole.captures_iter(text) {
                let all = groups.get_match();
                let span = groups.iter().skip(1).flatten().next().unwrap_or(all).range();
                found.extend((!span.is_empty()).then(|| Finding { kind: *kind, span, anchor: all.start() }));
            }
        }
        found
    }

    /// Where the end of `text` starts to be something that more text could make a finding.
    fn unfinished(&self, text: &[u8], wanted: Kinds) -> Option<usize> {
        let plain = |text: &[u8]| {
            let own = self.patterns.iter().filter(|pattern| wanted.contains(pattern.kind));
            let own = own.filter_map(|pattern| pattern.partial.start(text, 4, |_| true));
            own.chain(shapes::unfinished(text, wanted)).min()
        };
        plain(text).into_iter().chain(base64::unfinished(text, plain)).min()
    }
}
