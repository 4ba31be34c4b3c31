//! Whether the end of a text could be the start of a match. A regular expression cannot say, but its automaton can.

use parking_lot::Mutex;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input, MatchKind};

use crate::bytes::from;

pub struct Partial {
    automaton: DFA,
    cache: Mutex<Cache>,
}

impl Partial {
    pub fn new(pattern: &str, is_unicode: bool) -> Result<Self, String> {
        // A cache that cleared itself would void the state that is being held.
        let config = DFA::config().minimum_cache_clear_count(Some(0)).skip_cache_capacity_check(true);
        let automaton = DFA::builder()
            .configure(config.match_kind(MatchKind::All).unicode_word_boundary(true))
            .syntax(syntax::Config::new().unicode(is_unicode).utf8(false))
            .thompson(thompson::Config::new().utf8(false))
            .build(pattern)
            .map_err(|error| error.to_string())?;
        Ok(Self { cache: Mutex::new(automaton.create_cache()), automaton })
    }

    /// The first place, at least `shortest` bytes from the end, from which the rest is a match or the start of one.
    pub fn start(&self, text: &[u8], shortest: usize, may_start: impl Fn(usize) -> bool) -> Option<usize> {
        let cache = &mut self.cache.lock();
        (0..=text.len().checked_sub(shortest)?).filter(|at| may_start(*at)).find(|at| {
            self.lives(cache, text, *at).unwrap_or_else(|| {
                cache.reset(&self.automaton);
                self.lives(cache, text, *at).unwrap_or(true)
            })
        })
    }

    /// `None` if the cache is full.
    fn lives(&self, cache: &mut Cache, text: &[u8], at: usize) -> Option<bool> {
        let input = Input::new(text).range(at..).anchored(Anchored::Yes);
        let Ok(mut state) = self.automaton.start_state_forward(cache, &input) else { return Some(false) };
        for byte in from(text, at) {
            state = self.automaton.next_state(cache, state, *byte).ok()?;
            if state.is_dead() || state.is_quit() {
                return Some(false);
            }
        }
        // The automaton tells of a match one byte late, so it outlives one that ended a byte ago.
        for byte in 0..=u8::MAX {
            let next = self.automaton.next_state(cache, state, byte).ok()?;
            if !next.is_dead() && !next.is_quit() {
                return Some(true);
            }
        }
        Some(false)
    }
}
