//! Which program each process runs. A process can rewrite its own name and arguments, so they are noted when it starts.
//!
//! An `exec` is the one call that the supervisor can neither carry out nor pin, so the kernel reads its path and arguments
//! a second time. What did start is therefore compared with what was allowed, before any of its own code runs.

use std::collections::HashMap;
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, Stat, statat};
use rustix::io::{Errno, Result};
use sandgate_guard_protocol::Program;

use crate::paths::{is_same, text};
use crate::task::{self, ancestry};

#[derive(Default)]
pub struct Programs {
    running: HashMap<i32, Arc<Running>>,
    starting: Vec<Starting>,
    last_id: u64,
    /// How many were left when the ended ones were last dropped.
    kept: usize,
}

pub struct Running {
    /// Its number in reports.
    pub id: u64,
    pub program: Program,
    executable: Stat,
    started: u64,
}

/// What the kernel shows of a process.
pub struct Image {
    pub executable: Stat,
    /// Its arguments, each with a NUL after it.
    pub command_line: Vec<u8>,
}

/// An `exec` that was allowed, and has not been seen to end.
struct Starting {
    caller: i32,
    pid: i32,
    before: Image,
    expected: Image,
    running: Arc<Running>,
}

impl Programs {
    /// Returns the new program's number, and that of the one that started it.
    pub fn begin(&mut self, caller: i32, pid: i32, program: Program, expected: Image) -> Result<(u64, Option<u64>)> {
        let before = Image::of(pid)?;
        let mut lineage = ancestry(pid).peekable();
        let started = lineage.peek().ok_or(Errno::SRCH)?.1.started;
        let parent = self.nearest(lineage).map(|running| running.id);
        self.last_id += 1;
        let running = Arc::new(Running { id: self.last_id, program, executable: expected.executable, started });
        self.forget_ended();
        self.starting.push(Starting { caller, pid, before, expected, running });
        Ok((self.last_id, parent))
    }

    /// Whether no program has been started yet.
    pub fn is_empty(&self) -> bool {
        self.last_id == 0
    }

    /// To be called whenever a thread stops. Returns a process that is running something else than was allowed.
    pub fn verify(&mut self, tid: i32) -> Option<i32> {
        // A thread that succeeds takes over the process's id. Until it is gone, its `exec` may still be under way.
        let has_ended = |it: &Starting| {
            it.caller == tid
                || (it.pid == tid && statat(CWD, format!("/proc/{tid}/task/{}", it.caller), AtFlags::empty()).is_err())
        };
        while let Some(place) = self.starting.iter().position(has_ended) {
            let ended = self.starting.swap_remove(place);
            if ended.is_gone() {
                continue;
            }
            let Ok(image) = Image::of(ended.pid) else { return Some(ended.pid) };
            let rivals = self.starting.iter().filter(|other| other.pid == ended.pid);
            match std::iter::once(&ended).chain(rivals).find(|it| it.expected.is(&image)) {
                Some(started) => drop(self.running.insert(ended.pid, started.running.clone())),
                None if ended.before.is(&image) => {}
                None => return Some(ended.pid),
            }
        }
        None
    }

    /// The program that a process was started as, or forked from.
    pub fn of(&self, pid: i32) -> Option<Arc<Running>> {
        self.nearest(ancestry(pid))
    }

    /// The same for policy, which must not be told of an ancestor that has since become something else.
    pub fn program_of(&self, pid: i32) -> Program {
        let link = format!("/proc/{pid}/exe");
        let executable = statat(CWD, &link, AtFlags::empty());
        match self.of(pid).filter(|running| executable.is_ok_and(|it| is_same(&it, &running.executable))) {
            Some(running) => running.program.clone(),
            None => {
                let path = rustix::fs::readlinkat(CWD, link, Vec::new()).map(|path| text(path.as_bytes()));
                Program { paths: path.into_iter().collect(), ..Program::default() }
            }
        }
    }

    fn nearest(&self, mut lineage: impl Iterator<Item = (i32, task::Lineage)>) -> Option<Arc<Running>> {
        lineage.find_map(|(pid, lineage)| self.running.get(&pid).filter(|it| it.started == lineage.started).cloned())
    }

    fn forget_ended(&mut self) {
        if self.running.len() + self.starting.len() > 256.max(2 * self.kept) {
            self.running.retain(|pid, _| statat(CWD, format!("/proc/{pid}"), AtFlags::empty()).is_ok());
            self.starting.retain(|starting| !starting.is_gone());
            self.kept = self.running.len() + self.starting.len();
        }
    }
}

impl Starting {
    fn is_gone(&self) -> bool {
        // A supervisor that is out of descriptors cannot read the process's state, which must not pass for its end.
        match task::Lineage::of(self.pid) {
            Some(lineage) => lineage.started != self.running.started,
            None => statat(CWD, format!("/proc/{}", self.pid), AtFlags::empty()).is_err(),
        }
    }
}

impl Image {
    fn of(pid: i32) -> Result<Self> {
        let executable = statat(CWD, format!("/proc/{pid}/exe"), AtFlags::empty())?;
        Ok(Self { executable, command_line: task::read(format!("/proc/{pid}/cmdline"))? })
    }

    fn is(&self, other: &Self) -> bool {
        is_same(&self.executable, &other.executable) && self.arguments().eq(other.arguments())
    }

    /// Kernels differ on the spaces at the end of a script's first line.
    fn arguments(&self) -> impl Iterator<Item = &[u8]> {
        self.command_line.split(|byte| *byte == 0).map(<[u8]>::trim_ascii_end)
    }
}
