//! Cedar's `like`, by searching for its pieces. Cedar copies the text and steps through it for every pattern.

use cedar_policy_core::ast::{Pattern, PatternElem};

/// The text between a pattern's wildcards.
pub struct Like(Vec<String>);

impl Like {
    pub(super) fn new(pattern: &Pattern) -> Self {
        let letter = |part: &PatternElem| if let PatternElem::Char(letter) = part { Some(*letter) } else { None };
        let pieces = pattern.get_elems().split(|part| letter(part).is_none());
        Self(pieces.map(|piece| piece.iter().filter_map(letter).collect()).collect())
    }

    pub(super) fn exactly(text: &str) -> Self {
        Self(vec![text.to_owned()])
    }

    pub fn pattern(&self) -> sandgate_guard_protocol::Pattern {
        sandgate_guard_protocol::Pattern(self.0.clone())
    }

    /// With `*` for each wildcard.
    pub fn as_glob(&self) -> String {
        self.0.join("*")
    }

    pub fn matches(&self, text: &str) -> bool {
        let [first, middle @ .., last] = self.0.as_slice() else { return self.0 == [text] };
        let inside = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
        // `contains` is much quicker than a search for the place, and most pieces are not there.
        let after = |text, piece: &String| str::contains(text, piece).then(|| str::split_once(text, piece))?;
        inside.and_then(|text| middle.iter().try_fold(text, |text, piece| Some(after(text, piece)?.1))).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(letters: &str, longest: usize) -> Vec<String> {
        let Some(shorter) = longest.checked_sub(1) else { return vec![String::new()] };
        let rests = words(letters, shorter);
        let longer = letters.chars().flat_map(|letter| rests.iter().map(move |rest| format!("{letter}{rest}")));
        longer.chain([String::new()]).collect()
    }

    #[test]
    fn agrees_with_cedar_on_every_short_pattern_and_text() {
        let texts = words("aé", 5);
        for word in words("aé*", 5) {
            let part = |letter| if letter == '*' { PatternElem::Wildcard } else { PatternElem::Char(letter) };
            let pattern: Pattern = word.chars().map(part).collect();
            for text in &texts {
                assert_eq!(Like::new(&pattern).matches(text), pattern.wildcard_match(text), "{word} {text}");
            }
        }
    }
}
