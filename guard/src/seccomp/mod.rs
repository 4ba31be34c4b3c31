//! The seccomp mechanism. The kernel hands a call over and waits; the supervisor carries it out itself, on the descriptors
//! that it checked, and gives back the result. The kernel never reads the call's paths, so they cannot be swapped.

mod blocking;
mod perform;

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Mutex;

use libc::seccomp_notif;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::thread::{CapabilitySet, capabilities};

use self::blocking::Waiter;
use self::perform::{Done, perform};
use crate::account::{Credentials, acting_as};
use crate::calls::{self, Call, Syscall};
use crate::gateway::lock;
use crate::inspect::{Identity, Inspector, Verdict};
use crate::task::Task;
use crate::{holds, sys};

/// How often one call is inspected afresh, since what its path leads to keeps changing.
const MOST_TRIES: usize = 8;
/// A command that has ended is usually collected within this.
const COLLECTION: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

struct Supervisor {
    inspector: &'static Inspector,
    listener: OwnedFd,
    /// The supervisor's capabilities, if they let it act as other users.
    privileges: Option<CapabilitySet>,
    uniform: Mutex<Uniform>,
}

/// Until a process changes its credentials all have the same, which saves reading them for each call.
enum Uniform {
    NotRead,
    Is(Credentials),
    NoLonger,
}

/// `None` where the supervisor has no more rights than the command.
struct Caller(Option<(Credentials, CapabilitySet)>);

/// Returns once every process of the command has ended.
pub fn supervise(inspector: &'static Inspector, listener: OwnedFd, command: OwnedFd) -> io::Result<()> {
    sys::wake_on_same_core(listener.as_fd());
    let privileges =
        Some(capabilities(None)?.permitted).filter(|own| own.contains(CapabilitySet::SETUID | CapabilitySet::SETGID));
    let supervisor = Supervisor { inspector, listener, privileges, uniform: Mutex::new(Uniform::NotRead) };
    let supervisor = &*Box::leak(Box::new(supervisor));
    std::thread::Builder::new().spawn(|| supervisor.serve())?;

    retry_on_intr(|| poll(&mut [PollFd::new(&command, PollFlags::IN)], None))?;
    inspector.gateway.notices.close();
    if !supervisor.has_no_process_within(Some(&COLLECTION))? {
        inspector.gateway.detached();
        supervisor.has_no_process_within(None)?;
    }
    Ok(())
}

impl Supervisor {
    fn has_no_process_within(&self, time: Option<&Timespec>) -> Result<bool> {
        Ok(retry_on_intr(|| poll(&mut [PollFd::new(&self.listener, PollFlags::HUP)], time))? > 0)
    }

    /// One thread takes every call that is quick. A call that has to wait gets a thread of its own.
    fn serve(&'static self) {
        loop {
            let notification = match sys::receive_notification(self.listener.as_fd()) {
                Ok(notification) => notification,
                Err(Errno::INTR) => continue,
                // The caller was killed, or was the last process.
                Err(Errno::NOENT) if self.has_no_process_within(Some(&Timespec::default())) == Ok(false) => continue,
                Err(Errno::NOENT) => return,
                // With the listener closed, each call that would have stopped fails.
                Err(_) => std::process::exit(1),
            };
            match self.handle(&notification, false) {
                Ok(Done::WouldWait) => {
                    let waiting = move || self.respond(notification.id, self.handle(&notification, true));
                    if std::thread::Builder::new().spawn(waiting).is_err() {
                        self.respond(notification.id, Err(Errno::NOMEM));
                    }
                }
                result => self.respond(notification.id, result),
            }
        }
    }

    fn handle(&'static self, notification: &seccomp_notif, may_wait: bool) -> Result<Done> {
        let task = Task::new(notification.pid as i32, None);
        let call = calls::decode(Syscall { number: notification.data.nr.into(), arguments: notification.data.args });
        let caller = self.caller(&task, call)?;
        let is_waiting = || sys::is_waiting(self.listener.as_fd(), notification.id);
        let waiter =
            may_wait.then(|| Waiter { listener: self.listener.as_fd(), notification: notification.id, tid: task.tid });
        let mut allowed = Vec::new();
        for _ in 0..MOST_TRIES {
            let links = call.moves_links().then(holds::lock_links).transpose()?;
            match self.inspector.inspect(&task, call, &caller, &allowed) {
                Verdict::Proceed => return Ok(Done::Proceed),
                Verdict::Fail(error) => return Err(error),
                Verdict::Ask(_) if !may_wait => return Ok(Done::WouldWait),
                Verdict::Ask(needs) => {
                    drop(links);
                    if !self.inspector.ask(&needs) {
                        return Err(Errno::ACCESS);
                    }
                    allowed.extend(needs);
                }
                // The thread's id may be another's by now, and all that was read by it too.
                Verdict::Perform(..) if !is_waiting() => return Err(Errno::SRCH),
                Verdict::Perform(plan, uses) => match perform(&task, &plan, &caller, waiter)? {
                    Done::Changed => {}
                    Done::WouldWait => return Ok(Done::WouldWait),
                    done => {
                        self.inspector.done(&task, uses);
                        return Ok(done);
                    }
                },
            }
        }
        Err(Errno::ACCESS)
    }

    fn caller(&self, task: &Task, call: Call) -> Result<Caller> {
        let Some(privileges) = self.privileges else { return Ok(Caller(None)) };
        let mut uniform = lock(&self.uniform);
        let are_kept =
            |ids: Option<[u32; 3]>, own| ids.is_some_and(|ids| ids.iter().all(|id| [own, u32::MAX].contains(id)));
        match (call, &*uniform) {
            (Call::ChangeCredentials { user_ids, group_ids }, Uniform::Is(all))
                if are_kept(user_ids, all.user) || are_kept(group_ids, all.group) => {}
            (Call::ChangeCredentials { .. }, _) => *uniform = Uniform::NoLonger,
            // Each program is looked at as it starts, since it may be set-user-ID.
            (Call::StartUp, Uniform::Is(all)) if task.status()?.credentials != *all => *uniform = Uniform::NoLonger,
            (Call::StartUp, Uniform::NotRead) => *uniform = Uniform::Is(task.status()?.credentials.clone()),
            _ => {}
        }
        let credentials = match &*uniform {
            Uniform::Is(all) => all.clone(),
            _ => task.status()?.credentials.clone(),
        };
        Ok(Caller(Some((credentials, privileges))))
    }

    fn respond(&self, id: u64, result: Result<Done>) {
        let listener = self.listener.as_fd();
        let plain = libc::seccomp_notif_resp { id, val: 0, error: 0, flags: 0 };
        let failure = |error: Errno| libc::seccomp_notif_resp { error: -error.raw_os_error(), ..plain };
        let response = match result {
            Ok(Done::Proceed) => {
                libc::seccomp_notif_resp { flags: libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32, ..plain }
            }
            Ok(Done::Succeeded) => plain,
            Ok(Done::Opened { file, closes_on_exec }) => {
                let added = libc::seccomp_notif_addfd {
                    id,
                    flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
                    srcfd: file.as_raw_fd() as u32,
                    newfd: 0,
                    newfd_flags: if closes_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
                };
                match sys::respond_with_file(listener, added) {
                    Ok(()) => return,
                    Err(error) => failure(error),
                }
            }
            Ok(Done::Changed | Done::WouldWait) => failure(Errno::AGAIN),
            Err(error) => failure(error),
        };
        sys::respond(listener, response);
    }
}

impl Identity for Caller {
    fn act<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.0 {
            Some((credentials, privileges)) => acting_as(credentials, *privileges, work),
            None => work(),
        }
    }
}
