//! The places where a match could start, found by their first three bytes.
//!
//! An automaton that searches for every shape at once has too many states on random letters, and waits for memory at each
//! byte. These look-ups do not depend on each other, and the automaton runs only where one succeeds.

use regex_syntax::ParserBuilder;
use regex_syntax::hir::literal::Extractor;

use crate::bytes::from;

/// For each second and third byte, the first bytes that they follow, by their low five bits.
pub struct Starts(Box<[u32; 1 << 16]>);

impl Starts {
    /// Each pattern has to start with three bytes, out of a few thousand at most.
    #[expect(
        clippy::expect_used,
        clippy::indexing_slicing,
        reason = "the patterns are constants, and the tests use each"
    )]
    pub fn of(patterns: &[&str]) -> Self {
        let (mut table, mut extractor) = (Box::new([0; 1 << 16]), Extractor::new());
        extractor.limit_class(256).limit_literal_len(3).limit_repeat(3).limit_total(1 << 20);
        for pattern in patterns {
            let parsed = ParserBuilder::new().unicode(false).utf8(false).build().parse(pattern).expect("a pattern");
            for start in extractor.extract(&parsed).literals().expect("few starts") {
                let (pair, first) = place(start.as_bytes().try_into().expect("three bytes"));
                table[pair] |= 1 << first;
            }
        }
        Self(table)
    }

    pub fn next(&self, text: &[u8], mut at: usize) -> Option<usize> {
        let bit = |three: &[u8; 3]| {
            let (pair, first) = place(three);
            self.0.get(pair).map_or(0, |firsts| firsts >> first)
        };
        // Eight places for each branch.
        while let Some(block) = from(text, at).first_chunk::<10>()
            && block.array_windows().fold(0, |any, three| any | bit(three)) & 1 == 0
        {
            at += 8;
        }
        Some(at + from(text, at).array_windows().position(|three| bit(three) & 1 == 1)?)
    }
}

fn place([first, pair @ ..]: &[u8; 3]) -> (usize, u8) {
    (u16::from_le_bytes(*pair).into(), first & 31)
}
