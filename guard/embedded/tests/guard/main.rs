//! The guard's own binary, in real sandboxes, against a scripted gateway. The sandbox has a planted `vault/key` and a
//! program `blocked` that only prints, and the gateway refuses both.
#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic)]

mod gateway;
mod holds;
mod ordinary;
mod races;
mod reports;
mod sandbox;

#[test]
fn the_binary_is_small_and_needs_no_library() {
    let binary = sandgate_guard_embedded::BINARY;
    assert!(binary.len() < 3 << 20, "{}", binary.len());
    let number =
        |at: usize, size: usize| binary[at..at + size].iter().rev().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
    let (headers, size, count) = (number(32, 8), number(54, 2), number(56, 2));
    let kinds: Vec<_> = (0..count).map(|place| number(headers + place * size, 4)).collect();
    const LOAD: usize = 1;
    const INTERPRETER: usize = 3;
    assert!(kinds.contains(&LOAD) && !kinds.contains(&INTERPRETER), "{kinds:?}");
}
