//! How long the quickest of the recent commits took.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// In microseconds. It falls at once and rises by a sixteenth at a time, so a slow spell of the disk hardly moves it.
#[derive(Default)]
pub struct Pace(AtomicU64);

impl Pace {
    /// Only the writer calls this.
    pub fn observe(&self, took: Duration) {
        let (took, known) = (u64::try_from(took.as_micros()).unwrap_or(u64::MAX), self.0.load(Relaxed));
        self.0.store(if known == 0 { took } else { took.min(known.saturating_add(known / 16 + 1)) }, Relaxed);
    }

    pub fn quickest(&self) -> Duration {
        Duration::from_micros(self.0.load(Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_a_lasting_change_and_not_one_slow_commit() {
        let pace = Pace::default();
        let after = |millis, times| {
            (0..times).for_each(|_| pace.observe(Duration::from_millis(millis)));
            pace.quickest().as_millis()
        };
        assert_eq!([after(9, 1), after(1, 1), after(500, 1), after(20, 60)], [9, 1, 1, 20]);
    }
}
