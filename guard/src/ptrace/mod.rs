//! The ptrace mechanism, for kernels with no seccomp listener, such as gVisor. A tracer cannot hand a process a descriptor,
//! so the kernel runs each call, with its arguments replaced by [`pins`] of the real paths.
//!
//! A real path has no link in it, and one must not appear before the kernel has followed it. So calls run one at a time,
//! and a lock on the guard's file keeps the sandbox's other supervisors from making or moving a link meanwhile.

pub mod pins;
mod registers;

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, FlockOperation, Stat, flock, statat};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::process::{Pid, Signal, kill_process};

use self::pins::Pins;
use self::registers::Registers;
use crate::calls::{self, Call};
use crate::inspect::{Identity, Inspector, Need, Use, Verdict};
use crate::paths::is_same;
use crate::sys::{self, Control};
use crate::task::Task;

const OPTIONS: i32 = libc::PTRACE_O_TRACESECCOMP
    | libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_EXITKILL;
const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;
/// A call that may block has followed its path well within this.
const LOOK_UP_TIME: Duration = Duration::from_millis(20);
/// How much one call may be allowed, while what its path leads to keeps changing.
const MOST_ALLOWED: usize = 10_000;

struct Tracer {
    inspector: &'static Inspector,
    threads: HashMap<i32, Thread>,
    /// Stops that came while another thread was waited for.
    unhandled: VecDeque<(i32, i32)>,
    pins: Pins,
    lock: File,
    answers: (mpsc::Sender<Answer>, mpsc::Receiver<Answer>),
    last_ask: u64,
}

#[derive(Default)]
struct Thread {
    memory: Option<Arc<File>>,
    has_pins: bool,
    /// The call that it is making with other arguments than its own.
    replaced: Option<Replaced>,
    /// The question that it is stopped for.
    ask: Option<u64>,
}

struct Replaced {
    original: Registers,
    /// `None` for the call that maps the pins, after which the original is made again.
    uses: Option<Vec<Use>>,
    unnamed: Option<Stat>,
}

struct Answer {
    tid: i32,
    ask: u64,
    /// All that has been allowed for this call. `None` is a refusal.
    allowed: Option<Vec<Need>>,
    is_taken: Arc<AtomicBool>,
}

/// The kernel checks the process's own rights when it runs the call.
struct AsSupervisor;

impl Identity for AsSupervisor {
    fn act<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work()
    }
}

pub fn attach(command: Pid) -> Result<()> {
    sys::control(Control::Seize, command.as_raw_nonzero().get(), OPTIONS)
}

/// Returns once every process of the command has ended.
pub fn supervise(inspector: &'static Inspector, command: Pid) -> io::Result<()> {
    let mut tracer = Tracer {
        inspector,
        threads: HashMap::new(),
        unhandled: VecDeque::new(),
        pins: Pins::default(),
        lock: File::open("/proc/self/exe")?,
        answers: mpsc::channel(),
        last_ask: 0,
    };
    loop {
        while let Ok(answer) = tracer.answers.1.try_recv() {
            tracer.answered(answer);
        }
        let (tid, status) =
            match tracer.unhandled.pop_front().map_or_else(|| sys::wait_for_tracee(0), |stop| Ok(Some(stop))) {
                Ok(Some(stop)) => stop,
                Ok(None) | Err(Errno::INTR) => continue,
                Err(Errno::CHILD) => return Ok(()),
                Err(error) => return Err(error.into()),
            };
        if libc::WIFSTOPPED(status) {
            let handled = tracer.stopped(tid, status);
            kill_on_failure(tid, handled);
        } else {
            tracer.threads.remove(&tid);
            if Pid::from_raw(tid) == Some(command) {
                tracer.command_ended()?;
            }
        }
    }
}

/// A thread whose stop could not be handled must not run on unchecked.
fn kill_on_failure(tid: i32, handled: Result<()>) {
    if let Some(pid) = Pid::from_raw(tid).filter(|_| handled.is_err_and(|error| error != Errno::SRCH)) {
        let _ = kill_process(pid, Signal::KILL);
    }
}

impl Tracer {
    fn command_ended(&mut self) -> io::Result<()> {
        let gateway = &self.inspector.gateway;
        gateway.notices.close();
        if let Ok(stop) = sys::wait_for_tracee(libc::WNOHANG) {
            self.unhandled.extend(stop);
            std::thread::Builder::new().spawn(|| gateway.detached())?;
        }
        Ok(())
    }

    fn stopped(&mut self, tid: i32, status: i32) -> Result<()> {
        let resume = |signal| sys::control(Control::Continue, tid, signal);
        match (status >> 16, libc::WSTOPSIG(status)) {
            (libc::PTRACE_EVENT_SECCOMP, _) => self.before_call(tid, Vec::new()),
            (libc::PTRACE_EVENT_EXEC, _) => {
                self.threads.remove(&tid);
                if self.inspector.verify_program(tid) { resume(0) } else { Ok(()) }
            }
            // Job control: it stays stopped until it is continued.
            (libc::PTRACE_EVENT_STOP, libc::SIGSTOP | libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU) => {
                sys::control(Control::Listen, tid, 0)
            }
            // A new thread, whose id may once have been that of one which ended in an `exec`.
            (libc::PTRACE_EVENT_STOP, _) => {
                self.threads.remove(&tid);
                resume(0)
            }
            (0, SYSCALL_STOP) => self.at_call(tid).map(drop),
            (0, signal) => resume(signal),
            _ => resume(0),
        }
    }

    fn before_call(&mut self, tid: i32, allowed: Vec<Need>) -> Result<()> {
        let registers = Registers::read(tid)?;
        let syscall = registers.syscall();
        if pins::CHANGE_MEMORY.contains(&syscall.number) {
            return if pins::would_change(syscall) { fail(tid, registers, Errno::NOMEM) } else { proceed(tid) };
        }
        let call = calls::decode(syscall);
        let mode = if call.moves_links() { FlockOperation::LockExclusive } else { FlockOperation::LockShared };
        retry_on_intr(|| flock(&self.lock, mode))?;
        let handled = self.inspect(tid, registers, call, allowed);
        flock(&self.lock, FlockOperation::Unlock).and(handled)
    }

    fn inspect(&mut self, tid: i32, registers: Registers, call: Call, allowed: Vec<Need>) -> Result<()> {
        let thread = self.threads.entry(tid).or_default();
        let open_memory = || File::options().read(true).write(true).open(format!("/proc/{tid}/mem")).map(Arc::new);
        let Some(memory) = thread.memory.clone().or_else(|| open_memory().ok()) else {
            return fail(tid, registers, Errno::ACCESS);
        };
        thread.memory = Some(memory.clone());
        let task = Task::new(tid, Some(memory.clone()));
        let (plan, uses) = match self.inspector.inspect(&task, call, &AsSupervisor, &allowed) {
            Verdict::Proceed => return proceed(tid),
            Verdict::Fail(error) => return fail(tid, registers, error),
            Verdict::Ask(_) if allowed.len() > MOST_ALLOWED => return fail(tid, registers, Errno::ACCESS),
            Verdict::Ask(needs) => {
                return self.ask(tid, needs, allowed).or_else(|error| fail(tid, registers, error));
            }
            Verdict::Perform(plan, uses) => (plan, uses),
        };
        if !thread.has_pins {
            thread.replaced = Some(Replaced { original: registers, uses: None, unnamed: None });
            registers.replace_call(tid, pins::MAP)?;
            // The call comes again, and must not be asked about again.
            if self.run_call(tid, None)? && !allowed.is_empty() {
                return self.next_call(tid, allowed);
            }
            return Ok(());
        }
        let pinned = match self.pins.pin(&task, &memory, registers.syscall(), call, &plan) {
            Ok(pinned) => pinned,
            Err(error) => return fail(tid, registers, error),
        };
        thread.replaced = Some(Replaced { original: registers, uses: Some(uses), unnamed: pinned.unnamed });
        registers.replace_call(tid, pinned.call)?;
        self.run_call(tid, pinned.may_block.then(|| Instant::now() + LOOK_UP_TIME)).map(drop)
    }

    /// Lets a replaced call run, and waits for its end. False if something else came first.
    fn run_call(&mut self, tid: i32, deadline: Option<Instant>) -> Result<bool> {
        sys::control(Control::UntilSyscall, tid, 0)?;
        while let Some(status) = self.next_stop(tid, deadline)? {
            if !libc::WIFSTOPPED(status) || libc::WSTOPSIG(status) != SYSCALL_STOP {
                self.unhandled.push_back((tid, status));
                break;
            }
            if self.at_call(tid)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn next_call(&mut self, tid: i32, allowed: Vec<Need>) -> Result<()> {
        match self.next_stop(tid, Some(Instant::now() + LOOK_UP_TIME))? {
            Some(status) if libc::WIFSTOPPED(status) && status >> 16 == libc::PTRACE_EVENT_SECCOMP => {
                self.before_call(tid, allowed)
            }
            status => {
                self.unhandled.extend(status.map(|status| (tid, status)));
                Ok(())
            }
        }
    }

    /// Waits for any thread, since a process's end is not reported before those of its other threads.
    fn next_stop(&mut self, tid: i32, deadline: Option<Instant>) -> Result<Option<i32>> {
        loop {
            match retry_on_intr(|| sys::wait_for_tracee(deadline.map_or(0, |_| libc::WNOHANG)))? {
                Some((stopped, status)) if stopped == tid => return Ok(Some(status)),
                // A thread that is replaced by its own process's `exec` reports under another id, or not at all.
                Some(other)
                    if other.1 >> 16 == libc::PTRACE_EVENT_EXEC
                        && statat(CWD, format!("/proc/{tid}"), AtFlags::empty()).is_err() =>
                {
                    self.unhandled.push_back(other);
                    return Ok(None);
                }
                Some(other) => self.unhandled.push_back(other),
                None if deadline.is_some_and(|deadline| deadline < Instant::now()) => return Ok(None),
                None => std::thread::sleep(Duration::from_micros(50)),
            }
        }
    }

    /// A stop on the way into or out of a replaced call. Returns whether the call has ended.
    fn at_call(&mut self, tid: i32) -> Result<bool> {
        let registers = Registers::read(tid)?;
        if registers.is_before_call() {
            return sys::control(Control::UntilSyscall, tid, 0).map(|()| false);
        }
        let (thread, result) = (self.threads.entry(tid).or_default(), registers.result());
        match thread.replaced.take() {
            Some(Replaced { original, uses: None, .. }) => {
                thread.has_pins = result == pins::START as i64;
                if thread.has_pins { original.rewound() } else { original.with_result(-i64::from(libc::ENOMEM)) }
                    .write(tid)?;
            }
            Some(Replaced { original, uses: Some(uses), unnamed }) => {
                let is_other = |checked| {
                    !statat(CWD, format!("/proc/{tid}/fd/{result}"), AtFlags::empty())
                        .is_ok_and(|it| is_same(&it, &checked))
                };
                if result >= 0 && unnamed.is_some_and(is_other) {
                    return Err(Errno::ACCESS);
                }
                if result >= 0 {
                    self.inspector.done(&Task::new(tid, None), uses);
                }
                original.with_result(result).write(tid)?;
            }
            None => {}
        }
        proceed(tid).map(|()| true)
    }

    /// Leaves the thread stopped, and has another thread wait for the gateway.
    fn ask(&mut self, tid: i32, needs: Vec<Need>, mut allowed: Vec<Need>) -> Result<()> {
        self.last_ask += 1;
        let (inspector, answers, ask) = (self.inspector, self.answers.0.clone(), self.last_ask);
        self.threads.entry(tid).or_default().ask = Some(ask);
        let waiting = move || {
            let is_allowed = inspector.ask(&needs);
            allowed.extend(needs);
            let is_taken = Arc::new(AtomicBool::new(false));
            let _ =
                answers.send(Answer { tid, ask, allowed: is_allowed.then_some(allowed), is_taken: is_taken.clone() });
            // A wake that comes just before the tracer starts to wait is lost.
            while !is_taken.load(SeqCst) {
                sys::wake(std::process::id() as i32);
                std::thread::sleep(Duration::from_millis(1));
            }
        };
        std::thread::Builder::new().spawn(waiting).map(drop).map_err(|_| Errno::NOMEM)
    }

    fn answered(&mut self, Answer { tid, ask, allowed, is_taken }: Answer) {
        is_taken.store(true, SeqCst);
        if self.threads.get_mut(&tid).and_then(|thread| thread.ask.take_if(|own| *own == ask)).is_none() {
            return;
        }
        let handled = match allowed {
            Some(allowed) => self.before_call(tid, allowed),
            None => Registers::read(tid).and_then(|registers| fail(tid, registers, Errno::ACCESS)),
        };
        kill_on_failure(tid, handled);
    }
}

fn proceed(tid: i32) -> Result<()> {
    sys::control(Control::Continue, tid, 0)
}

fn fail(tid: i32, registers: Registers, error: Errno) -> Result<()> {
    registers.skip_call(tid, error.raw_os_error())?;
    proceed(tid)
}
