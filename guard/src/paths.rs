//! Finds what a path of the command's really leads to. The result is a descriptor, so what is checked is what is used,
//! however the path or the file system changes afterwards.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, PROC_SUPER_MAGIC, Stat, fstat, fstatfs, openat, readlinkat, statat,
};
use rustix::io::{Errno, Result};

use crate::calls::PathArgument;
use crate::task::Task;

const MOST_LINKS: usize = 40;

/// A path as a process gave it, with the directory that it starts at.
pub struct Given<'a> {
    task: &'a Task,
    /// `None` for an absolute path.
    start: Option<OwnedFd>,
    pub text: Vec<u8>,
    follows: bool,
}

/// Something that exists.
pub struct Located {
    /// It only names the file.
    pub handle: OwnedFd,
    pub stat: Stat,
    /// Not absolute for what is in no directory, such as a pipe.
    pub path: Vec<u8>,
}

/// A name in a directory, which may be free.
pub struct Entry {
    pub directory: OwnedFd,
    /// With any slashes that were after it, since those demand a directory.
    pub name: Vec<u8>,
    pub path: Vec<u8>,
    /// Of the entry itself, not of what a link leads to.
    pub stat: Option<Stat>,
}

impl<'a> Given<'a> {
    pub fn read(task: &'a Task, argument: PathArgument) -> Result<Self> {
        let text = task.read_path(argument.address)?;
        if text.is_empty() && !argument.may_be_empty {
            return Err(Errno::NOENT);
        }
        Ok(Self { follows: argument.follows, ..Self::new(task, argument.directory, text)? })
    }

    pub fn new(task: &'a Task, directory: i32, text: Vec<u8>) -> Result<Self> {
        let start = if text.starts_with(b"/") { None } else { Some(task.locate_descriptor(directory)?) };
        Ok(Self { task, start, text, follows: true })
    }

    pub fn locate(&self) -> Result<Located> {
        locate(self.task, self.start(), &self.text, self.follows)
    }

    pub fn entry(&self) -> Result<Entry> {
        entry(self.task, self.start(), &self.text)
    }

    /// The entry that the path names, then each that a symbolic link leads to. The last one is no link, and may be free.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let mut entries = vec![self.entry()?];
        while let Some(last) = entries.last()
            && self.follows
            && last.kind() == Some(FileType::Symlink)
            && !is_on_proc(&last.directory)
        {
            if entries.len() > MOST_LINKS {
                return Err(Errno::LOOP);
            }
            let target = readlinkat(&last.directory, last.name.as_slice(), Vec::new())?;
            entries.push(entry(self.task, last.directory.as_fd(), target.as_bytes())?);
        }
        Ok(entries)
    }

    fn start(&self) -> BorrowedFd<'_> {
        self.start.as_ref().map_or(CWD, AsFd::as_fd)
    }
}

impl Located {
    fn new(handle: OwnedFd) -> Result<Self> {
        let (stat, mut path) = (fstat(&handle)?, real_path(&handle)?);
        // A file that has lost its name is still held to the rules of that name.
        if path.ends_with(b" (deleted)")
            && statat(CWD, path.as_slice(), AtFlags::SYMLINK_NOFOLLOW).map_or(true, |named| !is_same(&named, &stat))
        {
            path.truncate(path.len() - " (deleted)".len());
        }
        Ok(Self { handle, stat, path })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    /// A path by which the supervisor, and nothing else, reaches this very file.
    pub fn own_path(&self) -> String {
        own_path(&self.handle)
    }
}

impl Entry {
    pub fn kind(&self) -> Option<FileType> {
        self.stat.map(|stat| FileType::from_raw_mode(stat.st_mode))
    }
}

/// To be called before any path is resolved. It makes the supervisor's own descriptors quick to reach, and a path that
/// leads through its working directory then shows itself as one under `/proc`.
pub fn enter_own_entry() -> Result<()> {
    rustix::process::chdir("/proc/self")
}

pub fn is_same(one: &Stat, other: &Stat) -> bool {
    (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino)
}

pub fn is_on_proc(handle: impl AsFd) -> bool {
    match fstatfs(&handle) {
        Ok(system) => system.f_type == PROC_SUPER_MAGIC,
        // gVisor answers that only for a directory.
        Err(_) => fstat(handle)
            .is_ok_and(|file| statat(CWD, "/proc", AtFlags::empty()).is_ok_and(|it| it.st_dev == file.st_dev)),
    }
}

pub fn text(path: &[u8]) -> String {
    String::from_utf8_lossy(path).into_owned()
}

/// The real path that an absolute path has, or would have once its file and directories were made.
pub fn eventual(path: &[u8]) -> Result<String> {
    let task = Task::new(std::process::id() as i32, None);
    let (mut known, mut missing) = (path.to_vec(), Vec::new());
    for _ in 0..libc::PATH_MAX {
        let given = Given::new(&task, libc::AT_FDCWD, known.clone())?;
        match given.locate().map(|file| file.path).or_else(|_| Ok(given.entries()?.pop().ok_or(Errno::NOENT)?.path)) {
            Ok(found) => return Ok(text(&missing.iter().rev().fold(found, |path, name: &Vec<u8>| join(&path, name)))),
            Err(Errno::NOENT | Errno::NOTDIR) => {}
            Err(error) => return Err(error),
        }
        // A link whose target's directory is missing still leads there.
        known = match given.entry().ok().filter(|entry| entry.kind() == Some(FileType::Symlink)) {
            Some(link) => match readlinkat(&link.directory, trim_slashes(&link.name), Vec::new())?.as_bytes() {
                target @ [b'/', ..] => target.to_vec(),
                target => join(split(&link.path).0, target),
            },
            None => {
                let (directory, name) = split(&known);
                missing.push(name.to_vec());
                directory.to_vec()
            }
        };
    }
    Err(Errno::LOOP)
}

fn locate(task: &Task, start: BorrowedFd, path: &[u8], follows: bool) -> Result<Located> {
    if path.is_empty() {
        return Located::new(rustix::io::fcntl_dupfd_cloexec(start, 0)?);
    }
    // The kernel resolves a path in one call, but would read /proc/self as the supervisor's. Whatever is reached that way
    // is under /proc, or is one of the few things that the supervisor has open.
    if !path.starts_with(b"/proc/") && !path.starts_with(b"/dev/fd") && !path.starts_with(b"/dev/std") {
        let file = Located::new(handle(start, path, follows)?)?;
        let real = file.path.as_slice();
        let may_be_own = !real.starts_with(b"/") || real.starts_with(b"/proc/") || real == b"/dev/null";
        if real == path || !may_be_own {
            return Ok(file);
        }
    }
    Located::new(walk(task, start, path, follows)?)
}

/// Resolves a path one name at a time, with `/proc/self` as the task's own.
fn walk(task: &Task, start: BorrowedFd, path: &[u8], follows: bool) -> Result<OwnedFd> {
    let root = || handle(CWD, b"/", true);
    let names = |path: &[u8]| -> Vec<Vec<u8>> {
        let demands_directory = path.ends_with(b"/").then(|| b".".to_vec());
        let names = path.split(|byte| *byte == b'/').filter(|name| !name.is_empty()).map(<[u8]>::to_vec);
        names.chain(demands_directory).rev().collect()
    };
    let mut current = if path.starts_with(b"/") { root()? } else { rustix::io::fcntl_dupfd_cloexec(start, 0)? };
    let (mut unread, mut links) = (names(path), 0);
    while let Some(name) = unread.pop() {
        let next = handle(current.as_fd(), &name, false)?;
        if FileType::from_raw_mode(fstat(&next)?.st_mode) != FileType::Symlink || (unread.is_empty() && !follows) {
            current = next;
            continue;
        }
        links += 1;
        if links > MOST_LINKS {
            return Err(Errno::LOOP);
        }
        let target = match (is_on_proc(&current), name.as_slice()) {
            (true, b"self") => task.status()?.pid.to_string().into_bytes(),
            (true, b"thread-self") => format!("{}/task/{}", task.status()?.pid, task.tid).into_bytes(),
            // A process's own links lead to open files, whatever their text says.
            (true, _) if real_path(&current)? != b"/proc" => {
                current = handle(current.as_fd(), &name, true)?;
                continue;
            }
            _ => readlinkat(&current, name.as_slice(), Vec::new())?.into_bytes(),
        };
        if target.starts_with(b"/") {
            current = root()?;
        }
        unread.extend(names(&target));
    }
    Ok(current)
}

fn entry(task: &Task, start: BorrowedFd, path: &[u8]) -> Result<Entry> {
    let (directory, name) = split(path);
    let directory = locate(task, start, directory, true)?;
    if directory.kind() != FileType::Directory {
        return Err(Errno::NOTDIR);
    }
    let stat = match statat(&directory.handle, trim_slashes(name), AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => None,
        found => Some(found?),
    };
    Ok(Entry { path: join(&directory.path, name), directory: directory.handle, name: name.to_vec(), stat })
}

/// A path's directory, which is empty for the one that it starts at, and its last name.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let trimmed = trim_slashes(path);
    if trimmed.is_empty() && !path.is_empty() {
        return (b"/", b".");
    }
    path.split_at(trimmed.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1))
}

pub fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    [trim_slashes(directory), b"/", trim_slashes(name)].concat()
}

fn trim_slashes(mut path: &[u8]) -> &[u8] {
    while let Some(rest) = path.strip_suffix(b"/") {
        path = rest;
    }
    path
}

fn handle(start: BorrowedFd, path: &[u8], follows: bool) -> Result<OwnedFd> {
    let flags = if follows { OFlags::PATH } else { OFlags::PATH | OFlags::NOFOLLOW };
    openat(start, path, flags | OFlags::CLOEXEC, Mode::empty())
}

fn real_path(handle: &OwnedFd) -> Result<Vec<u8>> {
    Ok(readlinkat(CWD, own_path(handle), Vec::with_capacity(256))?.into_bytes())
}

/// The supervisor's working directory is its own entry in `/proc`.
fn own_path(handle: &OwnedFd) -> String {
    format!("fd/{}", handle.as_raw_fd())
}
