//! File calls, as seen from inside the sandbox.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags, XattrFlags};
use rustix::io::Errno;

use crate::runner::wire::Entry;

/// The extended attribute that holds a file's labels, as JSON.
const LABELS: &str = "user.sandgate.labels";
const MAX_ENTRIES: usize = 100_000;

pub fn open(path: &str) -> io::Result<File> {
    open_regular(path, OFlags::RDONLY)
}

pub fn open_as(path: &str, mode: &str) -> io::Result<File> {
    let flag = |letter| match letter {
        'w' => OFlags::CREATE | OFlags::TRUNC,
        'a' => OFlags::CREATE | OFlags::APPEND,
        'x' => OFlags::CREATE | OFlags::EXCL,
        _ => OFlags::empty(),
    };
    let access = match (mode.contains('+'), mode.contains('r')) {
        (true, _) => OFlags::RDWR,
        (false, true) => OFlags::RDONLY,
        (false, false) => OFlags::WRONLY,
    };
    open_regular(path, mode.chars().map(flag).fold(access, |all, one| all | one))
}

pub fn create(path: &str, labels: &BTreeMap<String, String>) -> io::Result<File> {
    make_parents(path)?;
    let file = open_regular(path, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
    if labels.is_empty() {
        let _ = rustix::fs::fremovexattr(&file, LABELS);
    } else {
        rustix::fs::fsetxattr(&file, LABELS, &serde_json::to_vec(labels)?, XattrFlags::empty())?;
    }
    Ok(file)
}

pub fn stat(path: &Path) -> io::Result<Entry> {
    let own = fs::symlink_metadata(path)?;
    let metadata = fs::metadata(path).unwrap_or(own);
    let mut labels = [0; 4096];
    let length = rustix::fs::getxattr(path, LABELS, &mut labels).unwrap_or_default();
    Ok(Entry {
        path: path.to_string_lossy().into_owned(),
        is_dir: metadata.is_dir(),
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        modified: chrono::DateTime::from_timestamp(metadata.mtime(), metadata.mtime_nsec() as u32).unwrap_or_default(),
        link: fs::read_link(path).ok().map(|target| target.to_string_lossy().into_owned()),
        labels: labels.get(..length).and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default(),
    })
}

/// Sorted by path. Links and unreadable directories below `path` are listed but not entered.
pub fn list(path: &Path, depth: u32) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    fs::read_dir(path)?;
    let mut queue = vec![(path.to_owned(), 1)];
    while let Some((directory, level)) = queue.pop() {
        for child in fs::read_dir(directory).into_iter().flatten().flatten() {
            let Ok(entry) = stat(&child.path()) else { continue };
            if entry.is_dir && entry.link.is_none() && level < depth {
                queue.push((child.path(), level + 1));
            }
            entries.push(entry);
            if entries.len() > MAX_ENTRIES {
                return Err(io::Error::new(io::ErrorKind::InvalidInput, format!("more than {MAX_ENTRIES} entries")));
            }
        }
    }
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(entries)
}

pub fn make_dir(path: &str) -> io::Result<()> {
    make_parents(path)?;
    match fs::create_dir(path) {
        Err(_) if Path::new(path).is_file() => Err(Errno::NOTDIR.into()),
        result => result,
    }
}

pub fn rename(from: &str, to: &str) -> io::Result<()> {
    fs::symlink_metadata(from)?;
    make_parents(to)?;
    fs::rename(from, to)
}

pub fn remove(path: &str) -> io::Result<()> {
    if fs::symlink_metadata(path)?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

/// A pipe or a device could block its reader for ever.
fn open_regular(path: &str, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::from_raw_mode(0o644))?);
    match file.metadata()?.file_type() {
        kind if kind.is_file() => Ok(file),
        kind if kind.is_dir() => Err(Errno::ISDIR.into()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file")),
    }
}

fn make_parents(path: &str) -> io::Result<()> {
    match Path::new(path).parent().map_or(Ok(()), fs::create_dir_all) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(Errno::NOTDIR.into()),
        result => result,
    }
}
