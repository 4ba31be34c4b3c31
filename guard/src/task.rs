//! A stopped thread of the command, as the supervisor sees it through `/proc`.

use std::cell::OnceCell;
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::{Errno, Result};

use crate::account::Credentials;
use crate::sys;

const PAGE: u64 = 4096;
/// The kernel's own limits are near these.
const LONGEST_ARGUMENT: usize = 128 << 10;
const MOST_ARGUMENT_BYTES: usize = 6 << 20;

pub struct Task {
    pub tid: i32,
    /// Its `/proc/TID/mem`, if that is open.
    memory: Option<Arc<File>>,
    status: OnceCell<Status>,
}

pub struct Status {
    pub pid: i32,
    pub umask: u32,
    pub credentials: Credentials,
}

/// From `/proc/PID/stat`.
#[derive(Clone, Copy)]
pub struct Lineage {
    pub parent: i32,
    /// The device number of its controlling terminal, or 0.
    pub terminal: u64,
    /// Tells it from an earlier process with the same id.
    pub started: u64,
    pub is_uninterruptible: bool,
}

impl Task {
    pub fn new(tid: i32, memory: Option<Arc<File>>) -> Self {
        Self { tid, memory, status: OnceCell::new() }
    }

    /// A path, with no NUL at its end.
    pub fn read_path(&self, address: u64) -> Result<Vec<u8>> {
        self.read_text(address, libc::PATH_MAX as usize, Errno::NAMETOOLONG)
    }

    /// An array of strings that ends in a null pointer, as `argv` is.
    pub fn read_texts(&self, mut address: u64) -> Result<Vec<Vec<u8>>> {
        let (mut texts, mut size) = (Vec::new(), 0);
        while address != 0 {
            let pointers = self.read_in_page(address, 512)?;
            let pointers = if pointers.len() < 8 { self.read_exact(address, 8)? } else { pointers };
            for pointer in pointers.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes)) {
                if pointer == 0 {
                    return Ok(texts);
                }
                let text = self.read_text(pointer, LONGEST_ARGUMENT, Errno::TOOBIG)?;
                size += text.len() + 9;
                if size > MOST_ARGUMENT_BYTES {
                    return Err(Errno::TOOBIG);
                }
                texts.push(text);
                address = address.wrapping_add(8);
            }
        }
        Ok(texts)
    }

    pub fn read_exact(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            bytes.extend(self.read_in_page(address.wrapping_add(bytes.len() as u64), length - bytes.len())?);
        }
        Ok(bytes)
    }

    fn read_text(&self, address: u64, limit: usize, too_long: Errno) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < limit {
            let piece = self.read_in_page(address.wrapping_add(text.len() as u64), 256.max(text.len()))?;
            let end = piece.iter().position(|byte| *byte == 0);
            text.extend(piece.iter().take(end.unwrap_or(usize::MAX)));
            if end.is_some() && text.len() < limit {
                return Ok(text);
            }
        }
        Err(too_long)
    }

    /// At least one byte. It stops at a page's end, since the next page may not be mapped.
    fn read_in_page(&self, address: u64, most: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; most.min((PAGE - address % PAGE) as usize)];
        let from_file = |file: &File, bytes: &mut [u8]| file.read_at(bytes, address).map_err(|_| Errno::FAULT);
        let length = match &self.memory {
            Some(file) => from_file(file, &mut bytes)?,
            None => match sys::read_memory(self.tid, address, &mut bytes) {
                // A container's own filter may refuse that call.
                Err(Errno::PERM | Errno::NOSYS) => from_file(&open(format!("/proc/{}/mem", self.tid))?, &mut bytes)?,
                read => read?,
            },
        };
        bytes.truncate(length);
        if bytes.is_empty() { Err(Errno::FAULT) } else { Ok(bytes) }
    }

    /// What one of its descriptors refers to, or its working directory for `AT_FDCWD`.
    pub fn locate_descriptor(&self, descriptor: i32) -> Result<OwnedFd> {
        let link = match descriptor {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.tid),
            _ => format!("/proc/{}/fd/{descriptor}", self.tid),
        };
        match openat(CWD, link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT) if descriptor != libc::AT_FDCWD => Err(Errno::BADF),
            opened => opened,
        }
    }

    pub fn cwd(&self) -> String {
        let path = std::fs::read_link(format!("/proc/{}/cwd", self.tid));
        path.map_or("/".into(), |path| path.to_string_lossy().into_owned())
    }

    pub fn status(&self) -> Result<&Status> {
        if let Some(status) = self.status.get() {
            return Ok(status);
        }
        let text = read(format!("/proc/{}/status", self.tid))?;
        let status = Status::parse(&String::from_utf8_lossy(&text)).ok_or(Errno::SRCH)?;
        Ok(self.status.get_or_init(|| status))
    }

    /// Whether `pid` is an ancestor that started with the very same variables, as a subshell's shell did.
    pub fn has_environment_of(&self, pid: i32) -> bool {
        let environment = |pid| read(format!("/proc/{pid}/environ")).ok();
        self.status().is_ok_and(|own| {
            ancestry(own.pid).any(|(ancestor, _)| ancestor == pid)
                && environment(pid).is_some_and(|it| Some(it) == environment(own.pid))
        })
    }

    /// Whether `pid` is this thread's process, or one that descends from it.
    pub fn is_or_started(&self, pid: i32) -> bool {
        let (Ok(own), Ok(other)) = (self.status(), Self::new(pid, None).status().map(|status| status.pid)) else {
            return false;
        };
        // The first process adopts every orphan, guarded or not.
        other == own.pid || (own.pid != 1 && ancestry(other).any(|(ancestor, _)| ancestor == own.pid))
    }
}

impl Status {
    fn parse(text: &str) -> Option<Self> {
        let field = |name: &str| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        // The last of a line's four ids is the one that files are opened with.
        let id = |name| field(name)?.split_whitespace().last()?.parse().ok();
        let groups = field("Groups:").unwrap_or_default().split_whitespace().flat_map(str::parse).collect();
        let capabilities = u64::from_str_radix(field("CapEff:")?, 16).ok()?;
        Some(Self {
            pid: field("Tgid:")?.parse().ok()?,
            umask: field("Umask:").and_then(|mask| u32::from_str_radix(mask, 8).ok()).unwrap_or(0o022),
            credentials: Credentials { user: id("Uid:")?, group: id("Gid:")?, groups, capabilities },
        })
    }
}

impl Lineage {
    pub fn of(pid: i32) -> Option<Self> {
        let text = read(format!("/proc/{pid}/stat")).ok()?;
        // The name before this may hold anything.
        let fields = str::from_utf8(text.rsplit(|byte| *byte == b')').next()?).ok()?;
        let number = |place| fields.split_whitespace().nth(place)?.parse::<i64>().ok();
        Some(Self {
            parent: number(1)? as i32,
            terminal: u64::from(number(4)? as u32),
            started: number(19)? as u64,
            is_uninterruptible: fields.starts_with(" D"),
        })
    }
}

/// A process, then its parent, and so on.
pub fn ancestry(pid: i32) -> impl Iterator<Item = (i32, Lineage)> {
    let mut next = pid;
    let step = move || {
        let lineage = Lineage::of(next)?;
        Some((std::mem::replace(&mut next, lineage.parent), lineage))
    };
    std::iter::from_fn(step).take(256)
}

/// A whole file of `/proc`, in as few calls as may be.
pub fn read(path: String) -> Result<Vec<u8>> {
    let mut text = Vec::with_capacity(4096);
    // `take` keeps it from asking for the file's size and position first.
    open(path)?.take(u64::MAX).read_to_end(&mut text).map_err(|_| Errno::SRCH)?;
    Ok(text)
}

fn open(path: String) -> Result<File> {
    Ok(openat(CWD, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}
