//! Stops calls from waiting, each in turn, for a judge that is down.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const FAILURES: u32 = 3;
/// After this, one call finds out whether the judge is back.
const PAUSE: Duration = Duration::from_secs(5);

/// The failures in a row, and when the last try began or ended.
#[derive(Default)]
pub struct Breaker(Mutex<Option<(u32, Instant)>>);

impl Breaker {
    pub fn lets_through(&self) -> bool {
        match &mut *self.0.lock() {
            Some((FAILURES.., tried)) if tried.elapsed() < PAUSE => false,
            Some((_, tried)) => {
                *tried = Instant::now();
                true
            }
            None => true,
        }
    }

    pub fn note(&self, answered: bool) {
        let mut state = self.0.lock();
        *state = (!answered).then(|| (state.map_or(1, |(failures, _)| failures.saturating_add(1)), Instant::now()));
    }
}
