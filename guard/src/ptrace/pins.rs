//! Pins: copies of a call's checked arguments, in memory that the process can read and only its tracer can write. The call
//! is pointed at these, so no other thread can swap a path after the check.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{AtFlags, CWD, FileType, Stat, statat};
use rustix::io::{Errno, Result};

use crate::calls::{Call, PathArgument, Syscall};
use crate::inspect::Plan;
use crate::paths::{Entry, Located, is_same};
use crate::sys;
use crate::task::Task;

/// Far from where programs, libraries and runtimes put anything, and within the smallest address space of each architecture.
pub const START: u64 = if cfg!(target_arch = "x86_64") { 0x6a00_0000_0000 } else { 0x6a_0000_0000 };
const SLOT: u64 = libc::PATH_MAX as u64;
const SLOTS: u64 = 64;
const END: u64 = START + SLOTS * SLOT;

/// Each takes an address and a length first.
pub const CHANGE_MEMORY: &[i64] = &[
    libc::SYS_mmap,
    libc::SYS_munmap,
    libc::SYS_mprotect,
    libc::SYS_pkey_mprotect,
    libc::SYS_madvise,
    libc::SYS_mremap,
];

/// The call that gives a process its pins, in place of anything that it had there.
pub const MAP: Syscall = Syscall {
    number: libc::SYS_mmap,
    arguments: [
        START,
        END - START,
        libc::PROT_READ as u64,
        (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED) as u64,
        u64::MAX,
        0,
    ],
};

/// Slots are used in turn, so that a call which is slow to start still finds its own.
#[derive(Default)]
pub struct Pins {
    next: u64,
}

pub struct Pinned {
    pub call: Syscall,
    /// It may wait for another process, so the tracer must not wait for it.
    pub may_block: bool,
    /// The file that it has to open, where that has no path to pin.
    pub unnamed: Option<Stat>,
}

pub fn would_change(
    Syscall { number, arguments: [address, length, new_length, flags, new_address, _] }: Syscall,
) -> bool {
    let overlaps = |start: u64, length: u64| start < END && start.saturating_add(length.max(1)) > START;
    let is_moved_onto =
        number == libc::SYS_mremap && flags as i32 & libc::MREMAP_FIXED != 0 && overlaps(new_address, new_length);
    overlaps(address, length) || is_moved_onto
}

impl Pins {
    pub fn pin(&mut self, task: &Task, memory: &File, syscall: Syscall, call: Call, plan: &Plan) -> Result<Pinned> {
        let mut pinned = Pinned { call: syscall, may_block: false, unnamed: None };
        let mut texts = Vec::new();
        let mut path = |argument: PathArgument, path: &[u8]| texts.push((argument.index, [path, b"\0"].concat()));
        match (call, plan) {
            (
                Call::Open { file: argument, .. } | Call::Truncate { file: argument, .. },
                Plan::Open { file, .. } | Plan::Truncate { file, .. },
            ) => {
                pinned.may_block = file.kind() == FileType::Fifo;
                if has_its_path(file) {
                    path(argument, &file.path);
                } else if matches!(plan, Plan::Open { .. }) {
                    pinned.unnamed = Some(file.stat);
                    path(argument, &task.read_path(argument.address)?);
                } else {
                    return Err(Errno::ACCESS);
                }
            }
            (Call::Open { file, .. }, Plan::Create { entry, .. }) => path(file, &entry.path),
            (
                Call::Remove { entry: argument, .. }
                | Call::MakeDirectory { entry: argument, .. }
                | Call::MakeNode { entry: argument, .. }
                | Call::Symlink { entry: argument, .. },
                Plan::Remove { entry, .. }
                | Plan::MakeDirectory { entry, .. }
                | Plan::MakeNode { entry, .. }
                | Plan::Symlink { entry, .. },
            ) => path(argument, &as_named(entry)),
            (Call::Rename { from: first, to: second, .. }, Plan::Rename { from, to, .. }) => {
                path(first, &as_named(from));
                path(second, &as_named(to));
            }
            (Call::Link { file: first, to: second }, Plan::Link { file, to }) if has_its_path(file) => {
                path(first, &file.path);
                path(second, &as_named(to));
            }
            // A file with no name cannot be pinned. Programs that make one fall back to a named one.
            (Call::Link { .. }, _) => return Err(Errno::NOENT),
            (_, Plan::Connect { address, .. }) => {
                pinned.may_block = true;
                texts.push((1, address.clone()));
            }
            _ => return Err(Errno::NOSYS),
        }
        for (index, text) in texts {
            if text.len() as u64 > SLOT {
                return Err(Errno::NAMETOOLONG);
            }
            let address = START + self.next * SLOT;
            self.next = (self.next + 1) % SLOTS;
            memory.write_all_at(&text, address).or_else(|_| write_by_word(task, address, text))?;
            *pinned.call.arguments.get_mut(index).ok_or(Errno::INVAL)? = address;
        }
        Ok(pinned)
    }
}

/// Some kernels, gVisor among them, take no writes through `/proc/PID/mem`.
fn write_by_word(task: &Task, start: u64, mut text: Vec<u8>) -> Result<()> {
    text.resize(text.len().next_multiple_of(8), 0);
    let mut words = text.as_chunks().0.iter().zip((start..).step_by(8));
    words.try_for_each(|(word, address)| sys::poke(task.tid, address, u64::from_ne_bytes(*word)))
}

fn has_its_path(file: &Located) -> bool {
    let is_named =
        || statat(CWD, file.path.as_slice(), AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|named| is_same(&named, &file.stat));
    file.path.starts_with(b"/") && is_named()
}

fn as_named(entry: &Entry) -> Vec<u8> {
    [entry.path.as_slice(), if entry.name.ends_with(b"/") { b"/" } else { b"" }].concat()
}
