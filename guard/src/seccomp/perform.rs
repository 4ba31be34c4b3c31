//! Carries out a call for a process of the command, as that process.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, openat};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::blocking::Waiter;
use crate::inspect::{Identity, Plan};
use crate::paths::{Given, Located};
use crate::sys;
use crate::task::{Lineage, Task};

pub enum Done {
    /// The kernel is to run the call itself.
    Proceed,
    Succeeded,
    Opened {
        file: OwnedFd,
        closes_on_exec: bool,
    },
    /// The file system has changed since the call was inspected.
    Changed,
    /// It may block, and this thread must not.
    WouldWait,
}

/// `waiter` is `None` on the thread that must not block.
pub fn perform(task: &Task, plan: &Plan, caller: &impl Identity, waiter: Option<Waiter>) -> Result<Done> {
    let masked = |mode: u32| Ok::<_, Errno>(Mode::from_raw_mode(mode & !task.status()?.umask));
    let worked = match plan {
        Plan::Open { file, flags, mode } if flags & libc::O_TMPFILE == libc::O_TMPFILE => {
            let mode = masked(*mode)?;
            return opened(caller.act(|| openat(&file.handle, ".", own_flags(*flags), mode)), *flags);
        }
        Plan::Open { file, flags, .. } => return open(task, file, *flags, caller, waiter),
        Plan::Create { entry, flags, mode } => {
            let (mode, exclusive) = (masked(*mode)?, own_flags(*flags) | OFlags::EXCL);
            return match caller.act(|| openat(&entry.directory, entry.name.as_slice(), exclusive, mode)) {
                Err(Errno::EXIST) if flags & libc::O_EXCL == 0 => Ok(Done::Changed),
                created => opened(created, *flags),
            };
        }
        Plan::Truncate { file, length } => caller.act(|| {
            fs::ftruncate(
                openat(CWD, file.own_path(), own_flags(libc::O_WRONLY | libc::O_NONBLOCK), Mode::empty())?,
                *length,
            )
        }),
        Plan::Remove { entry, flags } => {
            caller.act(|| fs::unlinkat(&entry.directory, entry.name.as_slice(), AtFlags::from_bits_retain(*flags)))
        }
        Plan::MakeDirectory { entry, mode } => {
            let mode = masked(*mode)?;
            caller.act(|| fs::mkdirat(&entry.directory, entry.name.as_slice(), mode))
        }
        Plan::MakeNode { entry, mode } => {
            let kind = if mode & libc::S_IFMT == 0 { FileType::RegularFile } else { FileType::from_raw_mode(*mode) };
            let mode = masked(*mode)?;
            caller.act(|| fs::mknodat(&entry.directory, entry.name.as_slice(), kind, mode, 0))
        }
        Plan::Symlink { target, entry } => {
            caller.act(|| fs::symlinkat(target.as_slice(), &entry.directory, entry.name.as_slice()))
        }
        Plan::Rename { from, to, flags } => caller.act(|| {
            let flags = RenameFlags::from_bits_retain(*flags);
            fs::renameat_with(&from.directory, from.name.as_slice(), &to.directory, to.name.as_slice(), flags)
        }),
        Plan::Link { file, to } => {
            caller.act(|| fs::linkat(CWD, file.own_path(), &to.directory, to.name.as_slice(), AtFlags::SYMLINK_FOLLOW))
        }
        Plan::Connect { socket, address } => return connect(task, *socket, address, caller, waiter),
    };
    worked.map(|()| Done::Succeeded)
}

fn open(task: &Task, file: &Located, flags: i32, caller: &impl Identity, waiter: Option<Waiter>) -> Result<Done> {
    let again = own_flags(flags) - (OFlags::CREATE | OFlags::EXCL | OFlags::NOFOLLOW);
    let reopen = || caller.act(|| openat(CWD, file.own_path(), again, Mode::empty()));
    match file.kind() {
        FileType::CharacterDevice if file.stat.st_rdev == fs::makedev(5, 0) => {
            opened(open_terminal(task, again), flags)
        }
        // A named pipe opens only once its other end does.
        FileType::Fifo if flags & libc::O_NONBLOCK == 0 && file.path.starts_with(b"/") => match waiter {
            Some(waiter) => opened(waiter.block(reopen), flags),
            None => Ok(Done::WouldWait),
        },
        _ => opened(reopen(), flags),
    }
}

/// `/dev/tty` is the terminal of whoever opens it, whoever owns that terminal.
fn open_terminal(task: &Task, flags: OFlags) -> Result<OwnedFd> {
    let device =
        Lineage::of(task.tid).map(|lineage| lineage.terminal).filter(|device| *device != 0).ok_or(Errno::NXIO)?;
    let streams = (0..3).map(|stream| format!("/proc/{}/fd/{stream}", task.tid));
    for path in streams.chain([format!("/dev/pts/{}", fs::minor(device))]) {
        if let Ok(file) = Given::new(task, libc::AT_FDCWD, path.into_bytes()).and_then(|given| given.locate())
            && file.kind() == FileType::CharacterDevice
            && file.stat.st_rdev == device
        {
            return openat(CWD, file.own_path(), flags, Mode::empty());
        }
    }
    Err(Errno::NXIO)
}

fn connect(task: &Task, socket: i32, address: &[u8], caller: &impl Identity, waiter: Option<Waiter>) -> Result<Done> {
    let process = pidfd_open(Pid::from_raw(task.status()?.pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
    let socket = pidfd_getfd(process, socket, PidfdGetfdFlags::empty())?;
    // A Unix socket's path has to be read as the process would read it.
    let family = (libc::AF_UNIX as u16).to_ne_bytes();
    let path = address
        .strip_prefix(&family)
        .and_then(|path| path.split(|byte| *byte == 0).next())
        .filter(|path| !path.is_empty());
    let given = path.map(|path| Given::new(task, libc::AT_FDCWD, path.to_vec())).transpose()?;
    let file = given.map(|given| caller.act(|| given.locate())).transpose()?;
    let address = file.as_ref().map_or_else(|| address.to_vec(), |file| [&family, file.own_path().as_bytes()].concat());

    let connect = || caller.act(|| sys::connect(socket.as_fd(), &address));
    match waiter {
        _ if fs::fcntl_getfl(&socket)?.contains(OFlags::NONBLOCK) => connect()?,
        Some(waiter) => waiter.block(connect)?,
        None => return Ok(Done::WouldWait),
    }
    Ok(Done::Succeeded)
}

/// The supervisor must not take a terminal for its own.
fn own_flags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags as u32) | OFlags::CLOEXEC | OFlags::NOCTTY
}

fn opened(file: Result<OwnedFd>, flags: i32) -> Result<Done> {
    Ok(Done::Opened { file: file?, closes_on_exec: flags & libc::O_CLOEXEC != 0 })
}
