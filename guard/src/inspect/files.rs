//! What a call on files resolves to, and which accesses that amounts to.

use libc::{O_ACCMODE, O_CREAT, O_DIRECTORY, O_EXCL, O_RDONLY, O_TMPFILE, O_TRUNC, O_WRONLY};
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use sandgate_guard_protocol::Access::{Delete, List, Read, Write};

use super::{Identity, Plan, Use};
use crate::calls::Call;
use crate::paths::{Entry, Given, text};
use crate::task::Task;

/// Fails as the kernel would for what is not there, so that a program which only looks for a file asks nobody.
pub fn plan(task: &Task, call: Call, identity: &impl Identity) -> Result<Plan> {
    let given = |argument| Given::read(task, argument);
    let entry = |argument| given(argument).and_then(|given| identity.act(|| given.entry()));
    let taken = |argument| {
        entry(argument).and_then(|entry: Entry| if entry.stat.is_some() { Ok(entry) } else { Err(Errno::NOENT) })
    };
    let free = |argument| {
        entry(argument).and_then(|entry: Entry| if entry.stat.is_none() { Ok(entry) } else { Err(Errno::EXIST) })
    };
    let locate = |argument| given(argument).and_then(|given| identity.act(|| given.locate()));
    Ok(match call {
        Call::Open { file, flags, mode } => {
            let given = given(file)?;
            identity.act(|| open(&given, flags, mode))?
        }
        Call::Truncate { file, length } => Plan::Truncate { file: locate(file)?, length },
        Call::Remove { entry, flags } => Plan::Remove { entry: taken(entry)?, flags },
        Call::MakeDirectory { entry, mode } => Plan::MakeDirectory { entry: free(entry)?, mode },
        Call::MakeNode { entry, mode } => Plan::MakeNode { entry: free(entry)?, mode },
        Call::Symlink { target, entry } => Plan::Symlink { target: task.read_path(target)?, entry: free(entry)? },
        Call::Rename { from, to, flags } => Plan::Rename { from: taken(from)?, to: entry(to)?, flags },
        Call::Link { file, to } => Plan::Link { file: locate(file)?, to: free(to)? },
        _ => return Err(Errno::NOSYS),
    })
}

fn open(given: &Given, flags: i32, mode: u32) -> Result<Plan> {
    let creates = flags & O_CREAT != 0;
    let file = match given.locate() {
        Err(Errno::NOENT) if creates => {
            let entry = given.entries()?.pop().ok_or(Errno::NOENT)?;
            return if entry.name.ends_with(b"/") {
                Err(Errno::ISDIR)
            } else {
                Ok(Plan::Create { entry, flags, mode })
            };
        }
        located => located?,
    };
    match file.kind() {
        _ if creates && flags & O_EXCL != 0 => Err(Errno::EXIST),
        FileType::Directory if creates => Err(Errno::ISDIR),
        FileType::Directory => Ok(Plan::Open { file, flags, mode }),
        _ if flags & O_DIRECTORY != 0 => Err(Errno::NOTDIR),
        FileType::Symlink => Err(Errno::LOOP),
        _ => Ok(Plan::Open { file, flags, mode }),
    }
}

pub fn uses(plan: &Plan) -> Vec<Use> {
    let opened = |path: &[u8], flags: i32, is_file: bool| {
        let reads = flags & O_ACCMODE != O_WRONLY;
        let writes = flags & O_ACCMODE != O_RDONLY || flags & O_TRUNC != 0;
        let uses = [reads.then(|| Use::new(Read, path, false)), writes.then(|| Use::new(Write, path, is_file))];
        uses.into_iter().flatten().collect()
    };
    // A file under a new name can be read and changed by that name's rules, so it takes the rights to do both now.
    let moved = |from: &Entry, to: &Entry| {
        let read = if from.kind() == Some(FileType::Directory) { List } else { Read };
        [Use::new(read, &from.path, false), Use::new(Delete, &from.path, true), Use::new(Write, &to.path, true)]
    };
    match plan {
        // A pipe or socket is in no directory, and an unnamed file is checked when it gets a name.
        Plan::Open { file, flags, .. } if !file.path.starts_with(b"/") || flags & O_TMPFILE == O_TMPFILE => Vec::new(),
        Plan::Open { file, .. } if file.kind() == FileType::Directory => vec![Use::new(List, &file.path, false)],
        Plan::Open { file, flags, .. } => opened(&file.path, *flags, file.kind() == FileType::RegularFile),
        Plan::Create { entry, flags, .. } => opened(&entry.path, flags | O_TRUNC, true),
        Plan::Truncate { file, .. } => vec![Use::new(Write, &file.path, true)],
        Plan::Remove { entry, .. } => vec![Use::new(Delete, &entry.path, true)],
        Plan::MakeDirectory { entry, .. } | Plan::MakeNode { entry, .. } | Plan::Symlink { entry, .. } => {
            vec![Use::new(Write, &entry.path, true)]
        }
        Plan::Rename { from, to, flags } if flags & libc::RENAME_EXCHANGE != 0 => {
            moved(from, to).into_iter().chain(moved(to, from)).collect()
        }
        Plan::Rename { from, to, .. } => moved(from, to).into(),
        Plan::Link { file, to } => {
            vec![Use::new(Read, &file.path, false), Use::new(Write, &file.path, false), Use::new(Write, &to.path, true)]
        }
        Plan::Connect { .. } => Vec::new(),
    }
}

/// Where a call would put a symbolic link, or a directory that may hold some.
pub fn new_links(plan: &Plan) -> Vec<&[u8]> {
    let may_lead_on = |entry: &Entry| matches!(entry.kind(), Some(FileType::Symlink | FileType::Directory));
    match plan {
        Plan::Symlink { entry, .. } => vec![&entry.path],
        Plan::Link { file, to } if file.kind() == FileType::Symlink => vec![&to.path],
        Plan::Rename { from, to, flags } => {
            let back = flags & libc::RENAME_EXCHANGE != 0 && may_lead_on(to);
            [may_lead_on(from).then_some(&*to.path), back.then_some(&*from.path)].into_iter().flatten().collect()
        }
        _ => Vec::new(),
    }
}

/// Package managers try to remove every directory that they have used, and expect to hear that it is not empty.
pub fn check_possible(plan: &Plan) -> Result<()> {
    match plan {
        Plan::Remove { entry, flags } if entry.kind() == Some(FileType::Directory) => {
            if *flags != libc::AT_REMOVEDIR as u32 {
                return Err(Errno::ISDIR);
            }
            let has_files = std::fs::read_dir(text(&entry.path)).is_ok_and(|mut files| files.next().is_some());
            if has_files { Err(Errno::NOTEMPTY) } else { Ok(()) }
        }
        _ => Ok(()),
    }
}
