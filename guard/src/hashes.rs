//! The SHA-256 of the files that a command has written, taken once it is done with them.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use sandgate_guard_protocol::Event;
use sha2::{Digest, Sha256};

use crate::gateway::lock;

const MOST_FILES: usize = 40_000;
const LARGEST_FILE: u64 = 256 << 20;
/// The next command should not have to share the sandbox's processor for long.
const TIME_LIMIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Unhashed(Mutex<BTreeSet<String>>);

impl Unhashed {
    pub fn add(&self, path: &str) {
        let mut paths = lock(&self.0);
        if paths.len() < MOST_FILES {
            paths.insert(path.to_owned());
        }
    }

    /// Leaves for later the files that have changed within `quiet`.
    pub fn take(&self, quiet: Duration) -> Vec<Event> {
        let (paths, began) = (std::mem::take(&mut *lock(&self.0)), Instant::now());
        let mut events = Vec::new();
        for path in paths {
            let Some(found) = std::fs::symlink_metadata(&path).ok().filter(|it| it.is_file()) else { continue };
            let age = found.modified().ok().and_then(|time| time.elapsed().ok());
            if began.elapsed() > TIME_LIMIT || age.is_some_and(|age| age < quiet) {
                self.add(&path);
            } else if let Some(Ok((bytes, sha256))) = (found.len() <= LARGEST_FILE).then(|| hash(&path, found.len())) {
                events.push(Event::Hashed { path, bytes, sha256 });
            }
        }
        events
    }
}

fn hash(path: &str, length: u64) -> io::Result<(u64, String)> {
    // It may have become a link or a pipe meanwhile.
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::open(path, flags, Mode::empty())?).take(length);
    let (mut digest, mut buffer) = (Sha256::new(), [0; 16 << 10]);
    while let count @ 1.. = file.read(&mut buffer)? {
        digest.update(buffer.get(..count).unwrap_or_default());
    }
    Ok((length - file.limit(), digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect()))
}
