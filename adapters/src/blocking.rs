//! Keeps long computations from stalling the other calls on a runtime thread.

/// Text up to this long is read in well under a millisecond.
pub const LONG_TEXT: usize = 32 << 10;

/// Runs `work`, whose cost grows with `bytes` of the agent's text, and first moves other tasks off the thread if that is much.
pub fn off_runtime_if_long<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > LONG_TEXT { tokio::task::block_in_place(work) } else { work() }
}
