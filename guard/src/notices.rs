//! The lines that tell a command's stderr why something was refused.

use std::collections::HashSet;
use std::fs::File;
use std::io::{IsTerminal, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::sync::{Arc, Mutex};

use rustix::process::Pid;

use crate::gateway::lock;

const MOST: usize = 20;

pub struct Notices {
    /// The command's, until it ends. A guard that only observes has nothing to tell it.
    stderr: Mutex<Option<Arc<File>>>,
    /// An interpreter puts a pipe in its stderr's place, and shows what comes out of that with the code's own output.
    resident: Option<Pid>,
    told: Mutex<HashSet<String>>,
}

impl Notices {
    pub fn new(stderr: Option<OwnedFd>, resident: Option<Pid>) -> Self {
        Self { stderr: Mutex::new(stderr.map(|it| Arc::new(it.into()))), resident, told: Mutex::default() }
    }

    /// Writes a line, once for each cause.
    pub fn tell(&self, cause: &str, message: &str) {
        let is_new = {
            let mut told = lock(&self.told);
            told.len() < MOST && told.insert(cause.to_owned())
        };
        let Some(first) = lock(&self.stderr).clone().filter(|_| is_new) else { return };
        let stderr = self.resident.and_then(pipe_of).map_or(first, Arc::new);
        let end = if stderr.is_terminal() { "\r\n" } else { "\n" };
        let _ = (&*stderr).write_all(format!("Sandgate: {message}{end}").as_bytes());
    }

    /// Each cause is told once more.
    pub fn forget(&self) {
        lock(&self.told).clear();
    }

    /// Lets go of the command's stderr, which its provider waits to see closed.
    pub fn close(&self) {
        *lock(&self.stderr) = None;
    }
}

/// Never a file: the process may have put one there that it could open only for reading.
fn pipe_of(process: Pid) -> Option<File> {
    let open = |path: String, flags| File::options().write(true).custom_flags(flags).open(path).ok();
    let named = open(format!("/proc/{}/fd/2", process.as_raw_nonzero()), libc::O_PATH)?;
    named.metadata().ok().filter(|it| it.file_type().is_fifo())?;
    open(format!("/proc/self/fd/{}", named.as_raw_fd()), libc::O_NONBLOCK)
}
