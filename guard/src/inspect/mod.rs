//! Judges one stopped system call, the same way under both mechanisms: what it really touches, whether that would go around
//! the guard, and whether the gateway has to be asked.

mod exec;
mod files;
mod off_limits;
mod rename;

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};
use sandgate_guard_protocol::{Access, Event, Launch, Mechanism, Request, WatchList};

use self::exec::Start;
use self::off_limits::OffLimits;
use crate::calls::Call;
use crate::gateway::{Gateway, lock};
use crate::holds;
use crate::paths::{Entry, Located, text};
use crate::programs::Programs;
use crate::task::Task;

/// Shorter values, such as `true`, would mask ordinary words.
const SHORTEST_SECRET: usize = 6;
/// Changed files are reported once each, until this many are remembered.
const MOST_REMEMBERED: usize = 500_000;

pub struct Inspector {
    pub gateway: Gateway,
    enforces: bool,
    off_limits: OffLimits,
    /// The guard's own directory.
    state: Option<PathBuf>,
    /// The values of the secret variables, longest first.
    secrets: Vec<String>,
    programs: Mutex<Programs>,
    reported: Mutex<HashSet<u64>>,
    hasher: RandomState,
}

/// Runs a step that touches files with no more right to them than the stopped thread has.
pub trait Identity {
    fn act<T>(&self, work: impl FnOnce() -> rustix::io::Result<T>) -> rustix::io::Result<T>;
}

pub enum Verdict {
    /// Let the kernel go on. Either nothing in memory matters, or nothing is enforced.
    Proceed,
    /// Do exactly this, and then call [`Inspector::done`] if it worked.
    Perform(Box<Plan>, Vec<Use>),
    Fail(Errno),
    /// Put these to [`Inspector::ask`], and then inspect the call afresh.
    Ask(Vec<Need>),
}

/// What a call has to wait for the gateway for.
#[derive(PartialEq)]
pub enum Need {
    Decision(Request),
    /// The end of the provider's file call with this audit id.
    EndOf(String),
}

/// A call with everything that it names resolved.
pub enum Plan {
    Open { file: Located, flags: i32, mode: u32 },
    Create { entry: Entry, flags: i32, mode: u32 },
    Truncate { file: Located, length: u64 },
    Remove { entry: Entry, flags: u32 },
    MakeDirectory { entry: Entry, mode: u32 },
    MakeNode { entry: Entry, mode: u32 },
    Symlink { target: Vec<u8>, entry: Entry },
    Rename { from: Entry, to: Entry, flags: u32 },
    Link { file: Located, to: Entry },
    Connect { socket: i32, address: Vec<u8> },
}

/// One thing that a call does to one file.
pub struct Use {
    access: Access,
    path: String,
    /// False for what is only checked, such as a write to a device or each file in a directory that moves.
    is_change: bool,
}

enum Stop {
    Fail(Errno),
    Ask(Vec<Need>),
    /// It would go around the guard. This says what it is.
    Closed(String),
}

type Outcome<T> = Result<T, Stop>;

impl From<Errno> for Stop {
    fn from(error: Errno) -> Self {
        Self::Fail(error)
    }
}

impl Inspector {
    pub fn new(settings: &Launch, mechanism: Mechanism, gateway: Gateway) -> std::io::Result<Self> {
        let value = |name: &String| settings.env.get(name).cloned().or_else(|| std::env::var(name).ok());
        let mut secrets: Vec<_> = settings.secret_variables.iter().filter_map(value).collect();
        secrets.retain(|secret| secret.len() >= SHORTEST_SECRET);
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Ok(Self {
            gateway,
            secrets,
            enforces: settings.enforces,
            off_limits: OffLimits::new(settings, mechanism)?,
            state: settings.state.as_ref().map(PathBuf::from),
            programs: Mutex::default(),
            reported: Mutex::default(),
            hasher: RandomState::new(),
        })
    }

    /// `allowed` is what the gateway has already allowed for this very call.
    pub fn inspect(&'static self, task: &Task, call: Call, identity: &impl Identity, allowed: &[Need]) -> Verdict {
        self.gateway.follow_launch_file();
        if !self.verify_program(task.tid) {
            return Verdict::Fail(Errno::ACCESS);
        }
        match (self.judge(task, call, identity, allowed), self.enforces) {
            (Ok(None), _) => Verdict::Proceed,
            (Ok(Some((plan, uses))), true) => Verdict::Perform(Box::new(plan), uses),
            (Ok(Some((_, uses))), false) => {
                self.done(task, uses);
                Verdict::Proceed
            }
            (Err(Stop::Ask(requests)), _) => Verdict::Ask(requests),
            (Err(Stop::Fail(error)), true) => Verdict::Fail(error),
            (Err(Stop::Fail(_)), false) => Verdict::Proceed,
            (Err(Stop::Closed(what)), enforces) => {
                self.closed(task, what);
                if enforces { Verdict::Fail(Errno::ACCESS) } else { Verdict::Proceed }
            }
        }
    }

    /// Waits for the gateway. False if the call is to fail.
    pub fn ask(&'static self, needs: &[Need]) -> bool {
        let mut requests = Vec::new();
        for need in needs {
            match need {
                Need::Decision(request) => requests.push(request.clone()),
                Need::EndOf(call) if self.gateway.await_end(call) => {}
                Need::EndOf(_) => return false,
            }
        }
        requests.is_empty() || self.gateway.allows(&requests) || !self.enforces
    }

    /// Ends a process that has started something else than was allowed, and then returns false.
    pub fn verify_program(&self, tid: i32) -> bool {
        let Some(pid) = lock(&self.programs).verify(tid) else { return true };
        self.closed(&Task::new(pid, None), "changing a program or its arguments as it starts".into());
        if let Some(pid) = Pid::from_raw(pid).filter(|_| self.enforces) {
            let _ = kill_process(pid, Signal::KILL);
        }
        !self.enforces
    }

    /// Reports what a call has changed.
    pub fn done(&self, task: &Task, uses: Vec<Use>) {
        for Use { access, path, .. } in uses.into_iter().filter(|it| it.is_change) {
            if access != Access::Delete {
                self.gateway.unhashed.add(&path);
            }
            if self.is_new((access, &path)) {
                let by = self.number_of(task);
                self.gateway.report(if access == Access::Delete {
                    Event::Deleted { by, path }
                } else {
                    Event::Written { by, path }
                });
            }
        }
    }

    fn judge(
        &'static self,
        task: &Task,
        call: Call,
        identity: &impl Identity,
        allowed: &[Need],
    ) -> Outcome<Option<(Plan, Vec<Use>)>> {
        let watch = || self.gateway.watch_list().ok_or(Errno::ACCESS);
        let plan = match call {
            Call::StartUp | Call::ChangeCredentials { .. } => return Ok(None),
            Call::Closed(what) => return Err(Stop::Closed(what.into())),
            Call::Debug { target } => return self.off_limits.check_debugging(task, target).map(|()| None),
            Call::Exec { file, argv, envp } => {
                let mut start = Start::read(task, file, argv, envp, identity)?;
                start.describe(lock(&self.programs).is_empty(), &self.secrets);
                require(start.requests(task, &*watch()?)?, allowed)?;
                return self.begin(task, start).map(|()| None);
            }
            Call::Connect { socket, address, length } => {
                let address = task
                    .read_exact(address, usize::try_from(length).ok().filter(|it| *it <= 128).ok_or(Errno::INVAL)?)?;
                self.off_limits.check_address(&address)?;
                Plan::Connect { socket, address }
            }
            _ => files::plan(task, call, identity)?,
        };
        let watch = watch()?;
        let mut uses = files::uses(&plan);
        self.off_limits.check_files(task, &plan, &uses)?;
        // Rules can then tell a process's own entry in /proc from another's.
        for Use { path, .. } in uses.iter_mut().filter(|it| it.path.starts_with("/proc/")) {
            if let Some(rest) = path.strip_prefix(&format!("/proc/{}/", task.status()?.pid)) {
                *path = format!("/proc/self/{rest}");
            } else if path
                .strip_suffix("/environ")
                .and_then(|it| it.strip_prefix("/proc/")?.parse().ok())
                .is_some_and(|pid| task.has_environment_of(pid))
            {
                *path = "/proc/self/environ".into();
            }
        }
        if let Plan::Rename { from, to, flags } = &plan {
            uses.extend(rename::uses_within(&watch, from, to, *flags)?);
        }
        let requests = self.file_requests(task, &watch, &uses)?;
        if !requests.is_empty() {
            files::check_possible(&plan)?;
        }
        require(requests, allowed)?;
        self.await_file_calls(&plan)?;
        Ok(Some((plan, uses)))
    }

    fn await_file_calls(&self, plan: &Plan) -> Outcome<()> {
        let Some(state) = &self.state else { return Ok(()) };
        let calls = files::new_links(plan).into_iter().flat_map(|path| holds::calls_holding(state, path));
        let needs: Vec<_> = calls.filter(|call| !self.gateway.has_ended(call)).map(Need::EndOf).collect();
        if needs.is_empty() { Ok(()) } else { Err(Stop::Ask(needs)) }
    }

    fn file_requests(&self, task: &Task, watch: &WatchList, uses: &[Use]) -> Outcome<Vec<Request>> {
        let watched: Vec<_> = uses.iter().filter(|it| watch.holds_file(it.access, &it.path)).collect();
        if watched.is_empty() {
            return Ok(Vec::new());
        }
        let by = exec::abridged(lock(&self.programs).program_of(task.status()?.pid));
        Ok(watched
            .into_iter()
            .map(|it| Request::File { access: it.access, path: it.path.clone(), by: by.clone() })
            .collect())
    }

    fn begin(&self, task: &Task, start: Start) -> Outcome<()> {
        let pid = task.status()?.pid;
        let (program, image) = start.into_parts();
        let shown = exec::abridged(program);
        let (path, arguments) = (shown.paths.first().cloned().unwrap_or_default(), shown.arguments.clone());
        let (id, parent) = lock(&self.programs).begin(task.tid, pid, shown, image)?;
        self.gateway.report(Event::Started { id, parent, pid, path, arguments });
        Ok(())
    }

    fn closed(&self, task: &Task, what: String) {
        self.gateway
            .notices
            .tell(&what, &format!("{what} is refused, since it would go around the guard. Do the task without it."));
        if self.is_new(&what) {
            self.gateway.report(Event::Closed { by: self.number_of(task), what });
        }
    }

    fn number_of(&self, task: &Task) -> Option<u64> {
        Some(lock(&self.programs).of(task.status().ok()?.pid)?.id)
    }

    fn is_new(&self, event: impl std::hash::Hash) -> bool {
        let mut reported = lock(&self.reported);
        if reported.len() >= MOST_REMEMBERED {
            reported.clear();
        }
        reported.insert(self.hasher.hash_one((self.gateway.turn(), event)))
    }
}

fn require(requests: Vec<Request>, allowed: &[Need]) -> Outcome<()> {
    let needs: Vec<_> = requests.into_iter().map(Need::Decision).filter(|need| !allowed.contains(need)).collect();
    if needs.is_empty() { Ok(()) } else { Err(Stop::Ask(needs)) }
}

impl Use {
    fn new(access: Access, path: &[u8], is_change: bool) -> Self {
        Self { access, path: text(path), is_change }
    }
}
