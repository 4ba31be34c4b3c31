//! The seccomp filter: which system calls stop for the supervisor, and which do not exist under the guard. A process
//! cannot remove it, and once the supervisor is gone each call that would stop fails.

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use sandgate_guard_protocol::Mechanism;

use crate::calls;
use crate::ptrace::pins;

const ARCHITECTURE: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
/// Later calls may open files in ways that are unknown here. The first is `open_tree_attr`; x32's numbers are later too.
const FIRST_UNKNOWN: u32 = 467;
/// Calls whose arguments are out of a filter's sight, or that would confine a process in a way that the supervisor's own
/// opens would not keep to. Programs try these and fall back.
const ABSENT: &[i64] = &[
    libc::SYS_openat2,
    libc::SYS_clone3,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_landlock_create_ruleset,
];
const NAMESPACES: i32 = libc::CLONE_NEWNS | libc::CLONE_NEWUSER | libc::CLONE_NEWPID;

/// Offsets into `seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

pub struct Needs {
    pub mechanism: Mechanism,
    pub enforces: bool,
    pub watches_connections: bool,
    /// The command can change its user, which the supervisor has to follow.
    pub follows_credentials: bool,
    /// The supervisor could not read a process that makes itself undumpable.
    pub keeps_dumpable: bool,
}

/// A test of one 32-bit half of an argument.
#[derive(Clone, Copy)]
enum When {
    Always,
    HasAny(u32, u32),
    Equals(u32, u32),
}

const fn low(argument: u32) -> u32 {
    ARGUMENTS + 8 * argument
}

const fn high(argument: u32) -> u32 {
    low(argument) + 4
}

const fn fail(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno as u32
}

pub fn program(needs: &Needs) -> Vec<sock_filter> {
    let foreign = if needs.enforces { libc::SECCOMP_RET_KILL_PROCESS } else { libc::SECCOMP_RET_ALLOW };
    let mut program = vec![load(ARCH), jump(BPF_JEQ, ARCHITECTURE, 1, 0), give(foreign), load(NUMBER)];
    program.extend([jump(BPF_JGE, FIRST_UNKNOWN, 0, 1), give(fail(libc::ENOSYS))]);
    for (number, when, action) in rules(needs) {
        let test = |offset, test, value| vec![load(offset), jump(test, value, 0, 1), give(action), load(NUMBER)];
        let body = match when {
            When::Always => vec![give(action)],
            When::HasAny(offset, bits) => test(offset, BPF_JSET, bits),
            When::Equals(offset, value) => test(offset, BPF_JEQ, value),
        };
        program.push(jump(BPF_JEQ, number as u32, 0, body.len() as u8));
        program.extend(body);
    }
    program.push(give(libc::SECCOMP_RET_ALLOW));
    program
}

/// The first that matches a call decides it.
fn rules(needs: &Needs) -> Vec<(i64, When, u32)> {
    let is_traced = needs.mechanism == Mechanism::Ptrace;
    let stop = if is_traced { libc::SECCOMP_RET_TRACE } else { libc::SECCOMP_RET_USER_NOTIF };
    let each =
        |numbers: &[i64], action| numbers.iter().map(|number| (*number, When::Always, action)).collect::<Vec<_>>();

    // A descriptor that only names a file gives no access. Each use of it is a call that stops.
    let mut rules = vec![(libc::SYS_openat, When::HasAny(low(2), libc::O_PATH as u32), libc::SECCOMP_RET_ALLOW)];
    #[cfg(target_arch = "x86_64")]
    rules.push((libc::SYS_open, When::HasAny(low(1), libc::O_PATH as u32), libc::SECCOMP_RET_ALLOW));
    rules.extend(each(calls::WITH_PATHS, stop));
    rules.extend(each(calls::WITH_PATHS_IN_OLD_FORM, stop));
    rules.extend(each(ABSENT, fail(libc::ENOSYS)));
    rules.extend(calls::CLOSED.iter().map(|(number, _)| (*number, When::Always, stop)));
    rules.extend(each(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev], stop));
    rules.extend([
        (libc::SYS_clone, When::HasAny(low(0), NAMESPACES as u32), stop),
        (libc::SYS_unshare, When::HasAny(low(0), NAMESPACES as u32), stop),
        // The newest listener answers first, so one of the command's own could let everything through.
        (libc::SYS_seccomp, When::HasAny(low(1), libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32), stop),
        // It would change which program /proc says that a process runs.
        (libc::SYS_prctl, When::Equals(low(0), libc::PR_SET_MM as u32), fail(libc::EPERM)),
    ]);
    if needs.keeps_dumpable {
        rules.push((libc::SYS_prctl, When::Equals(low(0), libc::PR_SET_DUMPABLE as u32), fail(0)));
    }
    if needs.watches_connections {
        // TCP Fast Open connects with no `connect`.
        let fast_open =
            |number, flags| (number, When::HasAny(low(flags), libc::MSG_FASTOPEN as u32), fail(libc::EOPNOTSUPP));
        rules.extend([
            fast_open(libc::SYS_sendto, 3),
            fast_open(libc::SYS_sendmsg, 2),
            fast_open(libc::SYS_sendmmsg, 3),
        ]);
        rules.push((libc::SYS_connect, When::Always, stop));
    }
    if is_traced {
        // A process has one tracer. One that got away from this one could be given another.
        rules.push((libc::SYS_ptrace, When::Always, fail(libc::EPERM)));
        rules.push((libc::SYS_clone, When::HasAny(low(0), libc::CLONE_UNTRACED as u32), fail(libc::EPERM)));
        rules.extend(each(
            &[libc::SYS_userfaultfd, libc::SYS_process_madvise, libc::SYS_remap_file_pages],
            fail(libc::ENOSYS),
        ));
        rules.push((libc::SYS_shmat, When::HasAny(low(2), libc::SHM_REMAP as u32), fail(libc::EINVAL)));
        rules.push((libc::SYS_mremap, When::HasAny(low(3), libc::MREMAP_FIXED as u32), stop));
        // Only a range that starts near the pins, or is 4 GiB long, can reach them.
        let near = (pins::START >> 32) as u32;
        for &number in pins::CHANGE_MEMORY {
            let tests = [When::Equals(high(0), near), When::Equals(high(0), near - 1), When::HasAny(high(1), u32::MAX)];
            rules.extend(tests.map(|when| (number, when, stop)));
        }
    } else {
        let attaches = [libc::PTRACE_ATTACH, libc::PTRACE_SEIZE];
        rules.extend(attaches.map(|request| (libc::SYS_ptrace, When::Equals(low(0), request), stop)));
        rules.push((calls::START_UP, When::Always, stop));
        if needs.follows_credentials {
            rules.extend(each(calls::CHANGE_CREDENTIALS, stop));
        }
    }
    rules
}

fn load(offset: u32) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset }
}

/// Skips this many instructions if the test holds, or that many if not.
fn jump(test: u32, value: u32, if_true: u8, if_false: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | test | BPF_K) as u16, jt: if_true, jf: if_false, k: value }
}

fn give(action: u32) -> sock_filter {
    sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k: action }
}
