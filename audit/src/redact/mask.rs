//! What a mask may hide. An agent chooses its commands and its variables, so it can make anything look like a secret.
//!
//! So a mask never covers a space, a character that a shell acts on, or an option. And a masked command is read again,
//! to check that it still shows every program.

use std::ops::Range;

use sandgate_policies::{Exec, Invocation};
use sandgate_scanner::looks_generated;

use super::MASK;

/// Shorter values, such as `true`, would mask ordinary words.
const SHORTEST_VALUE: usize = 6;

/// Parts of a text, in order.
pub struct Masks(Vec<Range<usize>>);

impl Masks {
    pub fn of(text: &str, spans: Vec<Range<usize>>) -> Self {
        let mut parts = Vec::new();
        for span in merged(spans) {
            let span = text.floor_char_boundary(span.start)..text.ceil_char_boundary(span.end);
            let mut at = span.start;
            for piece in text.get(span).unwrap_or_default().split(is_syntax) {
                let is_option = piece.starts_with('-') && starts_word(text, at) && !looks_generated(piece.as_bytes());
                parts.extend((!piece.is_empty() && !is_option).then_some(at..at + piece.len()));
                at += piece.len() + 1;
            }
        }
        Self(parts)
    }

    /// For a text that is known to be no command.
    pub fn whole(text: &str) -> Self {
        Self(Vec::from_iter(Some(0..text.len())))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn into_parts(self) -> Vec<Range<usize>> {
        self.0
    }

    pub fn hidden<'a>(&self, text: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter_map(|part| text.get(part.clone()))
    }

    /// Lifts the masks that hide a program of `exec`. `with` gives the exec that a masked form of `text` makes.
    pub fn spare_programs(&mut self, text: &str, exec: &Exec, with: impl Fn(String) -> Exec) {
        if self.is_empty() {
            return;
        }
        let runs = exec.invocations();
        let lost = |masks: &Self| {
            let shown = with(masks.applied(text, false)).invocations().into_iter().map(|it| (it.program, it.path));
            let shown: std::collections::HashSet<_> = shown.collect();
            let is_lost = |it: &&Invocation| !shown.contains(&(it.program.clone(), it.path.clone()));
            runs.iter().filter(is_lost).collect::<Vec<_>>()
        };
        let hidden = lost(self);
        if hidden.is_empty() {
            return;
        }
        let is_of = |part: &str, it: &Invocation| {
            part.contains(&it.program) || it.program.contains(part) || it.path.contains(part)
        };
        self.0.retain(|part| {
            !text.get(part.clone()).is_some_and(|part| hidden.iter().take(64).any(|it| is_of(part, it)))
        });
        if !lost(self).is_empty() {
            self.0.clear();
        }
    }

    pub fn applied(&self, text: &str, shows_lengths: bool) -> String {
        let (mut masked, mut at) = (String::with_capacity(text.len()), 0);
        for (part, hidden) in self.0.iter().zip(self.hidden(text)) {
            masked.push_str(text.get(at..part.start).unwrap_or_default());
            match shows_lengths {
                true => masked.push_str(&format!("[{MASK}:{}]", hidden.chars().count())),
                false => masked.push_str(MASK),
            }
            at = part.end;
        }
        masked + text.get(at..).unwrap_or_default()
    }
}

/// Whether a variable's value may be masked where a command spells it out. It must not be a command, an option or a path.
pub fn may_mask_value(value: &str) -> bool {
    let is_plain = !value.starts_with(['-', '/', '.', '~']) && !value.contains(is_syntax);
    let is_one_word = !value.contains(char::is_whitespace);
    value.len() >= SHORTEST_VALUE && is_one_word && (is_plain || looks_generated(value.as_bytes()))
}

/// False where an ordinary word could be a program, a function or an option's name, also in a script that is only written.
pub fn is_argument(text: &str, span: &Range<usize>) -> bool {
    let (before, after) = (text.get(..span.start).unwrap_or_default(), text.get(span.end..).unwrap_or_default());
    let word = before.rsplit(is_syntax).next().unwrap_or_default();
    let is_in_option = word.starts_with("--") && !word.contains('=');
    let lead = before.trim_end_matches([' ', '\t']);
    let is_first = lead.is_empty()
        || lead.ends_with(['\n', ';', '&', '|', '(', '`', '{'])
        || lead.ends_with("('")
        || lead.ends_with("(\"");
    let is_generated = text.get(span.clone()).is_some_and(|value| looks_generated(value.as_bytes()));
    is_generated || !(is_in_option || is_first || after.starts_with('('))
}

pub fn is_whole_word(text: &str, span: &Range<usize>) -> bool {
    let (before, after) = (text.get(..span.start).unwrap_or_default(), text.get(span.end..).unwrap_or_default());
    !before.ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric)
}

pub fn occurrences<'a>(text: &'a str, value: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
    text.match_indices(value).map(|(at, _)| at..at + value.len())
}

/// In order, with those that touch made one.
pub fn merged(mut spans: Vec<Range<usize>>) -> Vec<Range<usize>> {
    spans.retain(|span| !span.is_empty());
    spans.sort_unstable_by_key(|span| span.start);
    spans.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    spans
}

/// Each is one byte long.
fn is_syntax(letter: char) -> bool {
    letter.is_ascii_whitespace() || "\0;&|<>()`'\"\\${}".contains(letter)
}

fn starts_word(text: &str, at: usize) -> bool {
    text.get(..at).is_some_and(|before| before.is_empty() || before.ends_with(is_syntax))
}
