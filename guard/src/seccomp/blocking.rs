//! Calls that may block for ever in the supervisor: opening a named pipe, and connecting. Each ends when its caller is
//! killed or gets a signal, as the caller's own call would have.

use std::os::fd::BorrowedFd;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use rustix::io::{Errno, Result};

use crate::gateway::lock;
use crate::sys;
use crate::task::Lineage;

const CHECK_EVERY: Duration = Duration::from_millis(20);
/// The kernel turns this into `EINTR` or a restart, as the signal's handler asks.
const RESTART: i32 = 512;

/// A stopped call, on a thread of the supervisor that may block for it.
#[derive(Clone, Copy)]
pub struct Waiter {
    pub listener: BorrowedFd<'static>,
    pub notification: u64,
    pub tid: i32,
}

/// By the supervisor's own thread.
static BLOCKED: Mutex<Vec<(i32, Waiter)>> = Mutex::new(Vec::new());

impl Waiter {
    pub fn block<T>(self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        // Or this call could meet the other end of a pipe that only a dead process's call still holds.
        while interrupt_unwanted() {
            std::thread::sleep(Duration::from_millis(1));
        }
        let own = rustix::thread::gettid().as_raw_nonzero().get();
        let (running, ended) = mpsc::channel::<()>();
        let watch = move || {
            while ended.recv_timeout(CHECK_EVERY) == Err(mpsc::RecvTimeoutError::Timeout) {
                if !self.is_wanted() {
                    sys::wake(own);
                }
            }
        };
        std::thread::Builder::new().spawn(watch).map_err(|_| Errno::NOMEM)?;
        lock(&BLOCKED).push((own, self));
        let result = call();
        lock(&BLOCKED).retain(|(thread, _)| *thread != own);
        drop(running);
        result.map_err(|error| if error == Errno::INTR { Errno::from_raw_os_error(RESTART) } else { error })
    }

    /// A caller that has been sent a signal goes on waiting, but from then on uninterruptibly.
    fn is_wanted(self) -> bool {
        sys::is_waiting(self.listener, self.notification)
            && Lineage::of(self.tid).is_some_and(|it| !it.is_uninterruptible)
    }
}

/// Returns whether there was any.
fn interrupt_unwanted() -> bool {
    let blocked = lock(&BLOCKED);
    blocked.iter().filter(|(_, waiter)| !waiter.is_wanted()).inspect(|(thread, _)| sys::wake(*thread)).count() > 0
}
