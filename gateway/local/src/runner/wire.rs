//! The calls from the runner to a guest.
//!
//! Each call has a socket of its own, which the runner sends down the guest's standard input. The request is a line of
//! JSON. The reply is one byte that carries any descriptors, then a line of JSON. `Spawn` adds a line at exit.

use std::collections::BTreeMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use chrono::{DateTime, Utc};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::{Deserialize, Serialize};

use super::Env;

/// The first argument that makes this program a guest.
pub const GUEST_ARGUMENT: &str = "--sandbox-guest";
const MAX_DESCRIPTORS: usize = 3;

#[derive(Serialize, Deserialize)]
pub enum Call {
    Ping,
    /// Gives the pid, with the terminal or with standard input, output and error.
    Spawn(Command),
    /// Signals a command's process group.
    Signal {
        pid: u32,
        signal: i32,
    },
    SignalAll {
        signal: i32,
    },
    Open {
        path: String,
    },
    /// `mode` is that of C's `fopen`.
    OpenAs {
        path: String,
        mode: String,
    },
    /// Makes missing parents.
    Create {
        path: String,
        labels: BTreeMap<String, String>,
    },
    Stat {
        path: String,
    },
    List {
        path: String,
        depth: u32,
    },
    MakeDir {
        path: String,
    },
    Rename {
        from: String,
        to: String,
    },
    Remove {
        path: String,
    },
    Connect {
        port: u16,
    },
    Listen {
        port: u16,
    },
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<String>,
    pub env: Env,
    pub cwd: Option<String>,
    /// Whether standard input stays open. A terminal's always does.
    pub stdin: bool,
    pub terminal: Option<TerminalSize>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TerminalSize {
    pub cols: u16,
    pub rows: u16,
}

impl TerminalSize {
    pub(super) fn apply(self, terminal: impl AsFd) -> io::Result<()> {
        let size = rustix::termios::Winsize { ws_row: self.rows, ws_col: self.cols, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(rustix::termios::tcsetwinsize(terminal, size)?)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    /// The status as a shell reports it.
    pub fn code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
        }
    }
}

/// A file. Its kind, size and mode are those of a symbolic link's target, where there is one.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    pub is_dir: bool,
    pub size: u64,
    pub mode: u32,
    pub modified: DateTime<Utc>,
    pub link: Option<String>,
    pub labels: BTreeMap<String, String>,
}

impl Entry {
    pub fn name(&self) -> &str {
        self.path.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
    }

    /// The mode as `ls -l` shows it.
    pub fn permissions(&self) -> String {
        let bits =
            "rwxrwxrwx".chars().zip((0..9).rev()).map(|(c, bit)| if self.mode >> bit & 1 == 1 { c } else { '-' });
        std::iter::once(if self.is_dir { 'd' } else { '-' }).chain(bits).collect()
    }
}

#[derive(Serialize, Deserialize)]
pub struct Fault {
    errno: Option<i32>,
    message: String,
}

impl Fault {
    pub fn new(subject: &str, error: &io::Error) -> Self {
        let invalid = (error.kind() == io::ErrorKind::InvalidInput).then(|| rustix::io::Errno::INVAL.raw_os_error());
        Self { errno: error.raw_os_error().or(invalid), message: format!("{subject}: {error}") }
    }
}

impl From<Fault> for io::Error {
    fn from(Fault { errno, message }: Fault) -> Self {
        Self::new(errno.map_or(io::ErrorKind::Other, |errno| Self::from_raw_os_error(errno).kind()), message)
    }
}

pub fn line(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

pub fn send_descriptors(socket: impl AsFd, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
    })?;
    Ok(())
}

pub fn receive_descriptors(socket: impl AsFd) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    Ok(descriptors)
}
