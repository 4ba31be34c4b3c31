//! Keeps a provider's file call on the path that was decided. The provider follows the path a moment after the gateway has
//! asked where it leads, so until the call ends no guarded process may put a link on its way.
//!
//! A hold is a file, named by the call's audit id, that lists each name which the path passes through.

use std::fs::{self, DirEntry, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{FlockOperation, Mode, flock};
use rustix::io::retry_on_intr;
use sandgate_guard_protocol::LONGEST_HOLD;

const DIRECTORY: &str = "holds";
const MOST_LINKS: usize = 40;

/// Until the result is dropped, no supervisor in the sandbox makes or moves a link.
pub fn lock_links() -> rustix::io::Result<File> {
    let own_program = File::open("/proc/self/exe").map_err(|_| rustix::io::Errno::NOLCK)?;
    retry_on_intr(|| flock(&own_program, FlockOperation::LockExclusive)).map(|()| own_program)
}

/// `paths` are absolute.
pub fn take(state: &Path, call: &Path, paths: &[PathBuf]) -> io::Result<()> {
    let directory = state.join(DIRECTORY);
    rustix::process::umask(Mode::from_raw_mode(0o022));
    fs::create_dir_all(&directory)?;
    let _still = lock_links()?;
    for old in fs::read_dir(&directory)?.flatten().filter(has_lapsed) {
        fs::remove_file(old.path())?;
    }
    let names = paths.iter().flat_map(|path| names_on_the_way(path));
    let text: Vec<u8> = names.flat_map(|name| [name.as_os_str().as_bytes(), b"\0"].concat()).collect();
    File::options().create(true).append(true).open(directory.join(call))?.write_all(&text)
}

/// The calls that hold this real path. To be asked while links are locked.
pub fn calls_holding(state: &Path, path: &[u8]) -> Vec<String> {
    let lists =
        |hold: &DirEntry| fs::read(hold.path()).is_ok_and(|it| it.split(|byte| *byte == 0).any(|it| it == path));
    let holds = fs::read_dir(state.join(DIRECTORY)).into_iter().flatten().flatten();
    holds
        .filter(|hold| !has_lapsed(hold) && lists(hold))
        .filter_map(|hold| hold.file_name().into_string().ok())
        .collect()
}

fn has_lapsed(hold: &DirEntry) -> bool {
    hold.metadata().and_then(|it| it.modified()).is_ok_and(|at| at.elapsed().is_ok_and(|age| age > LONGEST_HOLD))
}

/// At a link this takes both ways: where it leads, and where the path would go on if a directory took the link's place.
fn names_on_the_way(path: &Path) -> Vec<PathBuf> {
    let (mut names, mut unread) = (Vec::new(), Some(path.to_owned()));
    for _ in 0..=MOST_LINKS {
        let Some(path) = unread.take() else { break };
        let (mut parts, mut place) = (path.components(), PathBuf::new());
        while let Some(part) = parts.next() {
            let directory = place.clone();
            match part {
                Component::ParentDir => drop(place.pop()),
                part => place.push(part),
            }
            if unread.is_none() {
                unread = fs::read_link(&place).ok().map(|target| directory.join(target).join(parts.as_path()));
            }
            names.push(place.clone());
        }
    }
    names
}
