//! Text as the shell would have expanded it, with the parts that cannot be known marked.

use std::collections::BTreeSet;

use crate::path::base_name;

/// An expanded word, or a variable's value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Field {
    /// Unknown parts stand as `${name}` or `${…}`.
    pub text: String,
    /// Where the last unknown part ends, or 0.
    pub unknown_until: usize,
    /// It could turn out to be no word, or several.
    pub splits: bool,
    /// Its unknown parts hold no blanks, and the agent did not choose them. It may still turn out to be no word.
    pub is_word: bool,
    pub glob: bool,
    /// The programs whose output is in it.
    pub sources: BTreeSet<String>,
}

impl Field {
    pub fn literal(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn unknown(name: &str, splits: bool) -> Self {
        let text = format!("${{{name}}}");
        Self { unknown_until: text.len(), text, splits, ..Self::default() }
    }

    pub fn word(name: &str) -> Self {
        Self { is_word: true, ..Self::unknown(name, false) }
    }

    pub fn is_known(&self) -> bool {
        self.unknown_until == 0
    }

    /// Whether it is exactly its text, with no unknown part and no glob.
    pub fn is_literal(&self) -> bool {
        self.is_known() && !self.glob
    }

    /// Whether the last part of it as a path is literal.
    pub fn has_known_name(&self) -> bool {
        let name = base_name(&self.text);
        let is_clear = self.is_known() || self.unknown_until + name.len() < self.text.len();
        is_clear && !(self.glob && name.contains(['*', '?', '[', '(']))
    }

    pub fn push(&mut self, other: &Self) {
        if !other.is_known() {
            self.is_word = other.is_word && (self.is_word || self.is_known());
            self.unknown_until = self.text.len() + other.unknown_until;
        }
        self.text.push_str(&other.text);
        self.splits |= other.splits;
        self.glob |= other.glob;
        self.sources.extend(other.sources.iter().cloned());
    }

    pub fn join(fields: &[Self]) -> Self {
        let mut joined = Self::default();
        for (at, field) in fields.iter().enumerate() {
            joined.text.push_str(if at == 0 { "" } else { " " });
            joined.push(field);
        }
        joined
    }

    /// The field for `tail`, which its text ends with.
    pub fn tail(&self, tail: &str) -> Self {
        let unknown_until = self.unknown_until.saturating_sub(self.text.len().saturating_sub(tail.len()));
        Self { text: tail.into(), unknown_until, sources: self.sources.clone(), ..*self }
    }
}

/// The names in each `${name}` of a field's text.
pub fn unknown_names(text: &str) -> impl Iterator<Item = &str> {
    text.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0))
}
