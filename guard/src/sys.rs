//! The system calls that `rustix` has no safe form of. This is the only `unsafe` code in Sandgate.
#![allow(unsafe_code)]

use std::mem::zeroed;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use libc::{c_long, iovec, seccomp_notif, sock_filter};
use rustix::io::{Errno, Result};

/// Interrupts a thread's blocking call, and does nothing else.
const WAKE: i32 = libc::SIGUSR1;
const SET_FLAGS: libc::Ioctl = 0x4008_2104;
const SYNC_WAKE_UP: u64 = 1;

fn checked(result: impl Into<c_long>) -> Result<c_long> {
    match result.into() {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        value => Ok(value),
    }
}

/// Returns the child's id in the parent, and 0 in the child. To be called only before any thread is started.
pub fn fork() -> Result<i32> {
    // SAFETY: with one thread, the child can find no lock held.
    Ok(checked(unsafe { libc::fork() })? as i32)
}

/// Closes a descriptor that this process inherited, and that nothing in it owns.
pub fn close_inherited(descriptor: RawFd) {
    // SAFETY: as above.
    unsafe { libc::close(descriptor) };
}

/// Returns the listener, if `flags` ask for one.
pub fn install_filter(program: &[sock_filter], flags: libc::c_ulong) -> Result<Option<OwnedFd>> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    // SAFETY: the kernel only reads the program, and a positive result is a new descriptor.
    let result = checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) })?;
    Ok((flags & libc::SECCOMP_FILTER_FLAG_NEW_LISTENER != 0).then(|| unsafe { OwnedFd::from_raw_fd(result as RawFd) }))
}

/// Has the kernel run the supervisor on the caller's own core, which saves most of a notification's cost (Linux 6.6).
pub fn wake_on_same_core(listener: BorrowedFd) {
    // SAFETY: the argument is a number.
    unsafe { libc::ioctl(listener.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
}

pub fn receive_notification(listener: BorrowedFd) -> Result<seccomp_notif> {
    // SAFETY: the struct is plain numbers, and is the one that this request fills in.
    let mut notification: seccomp_notif = unsafe { zeroed() };
    checked(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification) })?;
    Ok(notification)
}

pub fn is_waiting(listener: BorrowedFd, id: u64) -> bool {
    // SAFETY: this request reads one `u64`.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &id) == 0 }
}

pub fn respond(listener: BorrowedFd, response: libc::seccomp_notif_resp) {
    // SAFETY: this request reads that struct.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
}

pub fn respond_with_file(listener: BorrowedFd, file: libc::seccomp_notif_addfd) -> Result<()> {
    // SAFETY: this request reads that struct.
    checked(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &file) }).map(drop)
}

pub fn read_memory(tid: i32, address: u64, buffer: &mut [u8]) -> Result<usize> {
    let local = iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = iovec { iov_base: address as *mut _, iov_len: buffer.len() };
    // SAFETY: only `buffer` is written, within its length. The other address is not this process's.
    Ok(checked(unsafe { libc::process_vm_readv(tid, &local, 1, &remote, 1, 0) } as c_long)? as usize)
}

/// `address` is a `sockaddr` of any family.
pub fn connect(socket: BorrowedFd, address: &[u8]) -> Result<()> {
    // SAFETY: the kernel only reads `address`, within its length.
    checked(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) }).map(drop)
}

pub fn allow_waking() {
    extern "C" fn nothing(_: i32) {}
    // SAFETY: the struct is plain numbers, and the handler does nothing. With no SA_RESTART, a blocked call ends.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        action.sa_sigaction = nothing as *const () as usize;
        libc::sigaction(WAKE, &action, std::ptr::null_mut());
    }
}

/// Ends the blocking call of one of this process's threads with `EINTR`.
pub fn wake(tid: i32) {
    // SAFETY: the arguments are numbers.
    unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), tid, WAKE) };
}

/// The next thread that has stopped or ended, and its status. `None` if there is none and `flags` say not to wait.
pub fn wait_for_tracee(flags: i32) -> Result<Option<(i32, i32)>> {
    let mut status = 0;
    // SAFETY: only `status` is written.
    let tid = checked(unsafe { libc::waitpid(-1, &mut status, libc::__WALL | flags) })?;
    Ok((tid != 0).then_some((tid as i32, status)))
}

/// The `ptrace` requests whose argument is a number.
#[derive(Clone, Copy)]
pub enum Control {
    Seize = libc::PTRACE_SEIZE as isize,
    Continue = libc::PTRACE_CONT as isize,
    UntilSyscall = libc::PTRACE_SYSCALL as isize,
    Listen = libc::PTRACE_LISTEN as isize,
}

pub fn control(request: Control, tid: i32, argument: i32) -> Result<()> {
    // SAFETY: none of these requests touches this process's memory.
    checked(unsafe { libc::syscall(libc::SYS_ptrace, request as c_long, tid, 0_usize, argument as c_long) }).map(drop)
}

/// Writes a word of a stopped thread's memory, whatever the page's protection.
pub fn poke(tid: i32, address: u64, word: u64) -> Result<()> {
    // SAFETY: the address is not this process's.
    checked(unsafe { libc::syscall(libc::SYS_ptrace, libc::PTRACE_POKEDATA as c_long, tid, address, word) }).map(drop)
}

/// Reads or writes one of a stopped thread's register sets. `T` is made of plain numbers.
pub fn transfer_registers<T: Copy>(tid: i32, set: usize, registers: &mut [T], is_write: bool) -> Result<()> {
    let request = if is_write { libc::PTRACE_SETREGSET } else { libc::PTRACE_GETREGSET };
    let mut place = iovec { iov_base: registers.as_mut_ptr().cast(), iov_len: size_of_val(registers) };
    // SAFETY: the kernel stays within `place`.
    checked(unsafe { libc::syscall(libc::SYS_ptrace, request as c_long, tid, set, &mut place) }).map(drop)
}
