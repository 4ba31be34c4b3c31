//! Conversations between an agent, each adapter and its provider. `fuzz/` damages the same conversations for longer.
//!
//! Each has a transcript in `transcripts/` of what was decided, sent, stored and answered. After a change that is meant,
//! run with `UPDATE_TRANSCRIPTS=1` and review the difference.

mod adapter_files;
mod conversation;
mod guarded;
mod internal_calls;
mod rollback;
mod sockets;

use std::path::{Path, PathBuf};

use rand::prelude::*;

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/garbled").join(name)
}

/// Each with its name.
fn conversations() -> Vec<(String, Vec<u8>)> {
    let read = |path: PathBuf| Some((path.file_stem()?.to_str()?.to_owned(), std::fs::read(path).ok()?));
    let files = folder("conversations").read_dir().into_iter().flatten().flatten();
    let mut texts: Vec<_> = files.filter_map(|file| read(file.path())).collect();
    texts.sort();
    assert!(!texts.is_empty());
    texts
}

fn assert_transcript(name: &str, lines: &[String]) {
    let path = folder("transcripts").join(format!("{name}.txt"));
    let found = lines.join("\n").replace("\n## ", "\n\n## ") + "\n";
    if std::env::var_os("UPDATE_TRANSCRIPTS").is_some() {
        assert!(std::fs::write(&path, &found).is_ok(), "cannot write {}", path.display());
    }
    let expected = std::fs::read_to_string(&path).unwrap_or_default();
    for (number, (found, expected)) in (1..).zip(found.lines().zip(expected.lines())) {
        assert_eq!(found, expected, "{}:{number}", path.display());
    }
    assert_eq!(found, expected, "{}", path.display());
}

#[tokio::test]
async fn whole_conversations_go_as_their_transcripts_say() {
    let mut refusals = Vec::new();
    for (name, text) in conversations() {
        let transcript = conversation::play(&text).await;
        assert_transcript(&name, &transcript);
        refusals.extend(transcript.into_iter().filter(|line| line.starts_with("refused")));
    }
    assert!(refusals.is_empty(), "{refusals:#?}");
}

#[tokio::test]
async fn damaged_ones_are_refused_or_go_through() {
    const SCRAPS: [&str; 12] =
        ["", "\0", "é", "%", "%ff", "/", "/../", "\"", "-1", "18446744073709551615", "null", "[[[{\"1\":"];
    let mut random = StdRng::seed_from_u64(0);
    for (_, whole) in conversations() {
        let mut refused = 0;
        for _ in 0..200 {
            let mut text = whole.clone();
            for _ in 0..8 {
                let at = random.random_range(0..text.len());
                text.splice(
                    at..text.len().min(at + random.random_range(0..4)),
                    SCRAPS.choose(&mut random).unwrap().bytes(),
                );
            }
            refused += conversation::play(&text).await.iter().filter(|line| line.starts_with("refused")).count();
        }
        assert!(refused > 0);
    }
}
