//! Starts the supervisor, and then becomes the command. The command so keeps the process id, parent, session and terminal
//! that the provider gave out, and signals and exit codes need no relaying.

use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use rustix::process::{self, DumpableBehavior, PTracer, Pid, WaitOptions};
use rustix::thread::{self, CapabilitySet};
use sandgate_guard_protocol::{LAUNCH_VARIABLE, Launch, Mechanism, Probe, RunAs, Test, WatchList};

use crate::account::{self, Account};
use crate::filter::{self, Needs};
use crate::gateway::Gateway;
use crate::inspect::Inspector;
use crate::notices::Notices;
use crate::settings::Settings;
use crate::tools::{self, Relay};
use crate::{paths, ptrace, seccomp, sys};

/// Once the supervisor has a call, only a fatal signal interrupts it, so that none is carried out twice (Linux 5.19).
const WAIT_KILLABLE: libc::c_ulong = 1 << 5;

/// Returns only if the command cannot be run, with the cause. An `Err` is the guard's own failure.
pub fn run(settings: Settings, program: &OsString, arguments: &[OsString]) -> io::Result<io::Error> {
    let mut command = Command::new(program);
    command.args(arguments).env_remove(LAUNCH_VARIABLE);
    let account = settings.launch.run_as.as_ref().map(|run_as| configure(&mut command, run_as)).transpose()?;
    command.envs(&settings.launch.env);
    let relay = tools::configure(&mut command, &settings.launch);
    confine(settings, account, relay, true)?;
    Ok(command.exec())
}

/// Puts this very process under a guard that asks nobody, and opens a file.
pub fn probe() -> io::Result<Probe> {
    let never = Test::NEVER;
    let watch = WatchList {
        version: String::new(),
        exec: never.clone(),
        read: never.clone(),
        write: never.clone(),
        delete: never.clone(),
        list: never,
    };
    let launch = Launch {
        gateway: ([0, 0, 0, 0], 0).into(),
        more_addresses: Vec::new(),
        port_key: None,
        token: String::new(),
        enforces: true,
        watch: Some(watch),
        closed_ports: Vec::new(),
        protected_paths: Vec::new(),
        state: None,
        run_as: None,
        mechanism: None,
        env: Default::default(),
        secret_variables: Vec::new(),
    };
    let mechanism = confine(Settings { launch, file: None }, None, None, false)?;
    std::fs::File::open("/proc/self/status")?;
    Ok(Probe { mechanism, keeps_setuid: !thread::no_new_privs()? })
}

fn configure(command: &mut Command, run_as: &RunAs) -> io::Result<Account> {
    let account = Account::find(&run_as.user)?;
    for name in &run_as.sets {
        command.env(name, if name == "HOME" { &account.home } else { &account.name });
    }
    if let Some(cwd) = &run_as.cwd {
        command.current_dir(std::path::Path::new(&account.home).join(cwd));
    }
    Ok(account)
}

/// When this returns, the process is under the guard for good.
fn confine(
    settings: Settings,
    mut account: Option<Account>,
    relay: Option<Relay>,
    has_gateway: bool,
) -> io::Result<Mechanism> {
    // Without this, root cannot look into another user's processes, and the supervisor has to be that user too.
    let can_trace_all = account::has(CapabilitySet::SYS_PTRACE);
    if let Some(account) = account.take_if(|_| !can_trace_all) {
        account.enter(false)?;
    }
    let launch = &settings.launch;
    let mut needs = Needs {
        mechanism: launch.mechanism.unwrap_or(Mechanism::Seccomp),
        enforces: launch.enforces,
        watches_connections: !launch.closed_ports.is_empty(),
        follows_credentials: account::has(CapabilitySet::SETUID),
        keeps_dumpable: !can_trace_all,
    };
    let may_fall_back = launch.mechanism.is_none();
    let mut supervisor = start_supervisor(settings, relay, has_gateway)?;

    account::withhold_capabilities()?;
    if let Some(account) = account {
        account.enter(true)?;
    }
    // A filter takes one or the other. With the first, set-user-ID programs go on working.
    if !account::has(CapabilitySet::SYS_ADMIN) {
        thread::set_no_new_privs(true)?;
    }
    let listening = match needs.mechanism {
        Mechanism::Seccomp if can_trace_all || !is_tracing_restricted() => listen(&needs),
        _ => Err(Errno::PERM),
    };
    match listening {
        Ok(listener) => hand_over(&mut supervisor, listener)?,
        Err(error) if needs.mechanism == Mechanism::Seccomp && !may_fall_back => return Err(error.into()),
        Err(_) => {
            needs.mechanism = Mechanism::Ptrace;
            let _ = process::set_ptracer(PTracer::Any);
            hand_over(&mut supervisor, None)?;
            let _ = process::set_ptracer(PTracer::None);
            sys::install_filter(&filter::program(&needs), 0)?;
        }
    }
    Ok(needs.mechanism)
}

fn listen(needs: &Needs) -> rustix::io::Result<Option<OwnedFd>> {
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW | WAIT_KILLABLE;
    sys::install_filter(&filter::program(needs), flags)
}

/// Yama lets a process read only its descendants and those that it traces, and the supervisor is no ancestor.
fn is_tracing_restricted() -> bool {
    std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.trim() != "0")
}

/// Gives the supervisor the listener, or with none has it trace this process, and waits until it is ready.
fn hand_over(supervisor: &mut UnixStream, listener: Option<OwnedFd>) -> io::Result<()> {
    let descriptors: Vec<_> = listener.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
    }
    rustix::net::sendmsg(&supervisor, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    supervisor.read_exact(&mut [0]).map_err(|_| io::Error::other("its supervisor has ended"))
}

/// The supervisor is a grandchild that is left to the system, so that a command which waits for all of its children does
/// not wait for it.
fn start_supervisor(settings: Settings, relay: Option<Relay>, has_gateway: bool) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let command = process::getpid();
    if let Some(child) = Pid::from_raw(sys::fork()?) {
        // This fails where SIGCHLD is ignored, and then there is nothing to collect.
        let _ = process::waitpid(Some(child), WaitOptions::empty());
        return Ok(ours);
    }
    drop(ours);
    if sys::fork() == Ok(0)
        && let Err(error) = supervise(settings, command, theirs, relay, has_gateway)
    {
        eprintln!("Sandgate: the guard's supervisor failed: {error}");
    }
    std::process::exit(0)
}

fn supervise(
    settings: Settings,
    command: Pid,
    mut socket: UnixStream,
    relay: Option<Relay>,
    has_gateway: bool,
) -> io::Result<()> {
    process::setsid()?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    paths::enter_own_entry()?;
    process::umask(rustix::fs::Mode::empty());
    sys::allow_waking();
    let Settings { launch, file } = settings;
    let settings = file.as_ref().map(|file| file.descriptor().as_raw_fd());
    close_inherited(&[Some(socket.as_raw_fd()), settings, relay.as_ref().map(Relay::descriptor)])?;
    let maximum = process::getrlimit(process::Resource::Nofile).maximum;
    let _ = process::setrlimit(process::Resource::Nofile, process::Rlimit { current: maximum, maximum });

    let Some(listener) = receive_listener(&socket)? else { return Ok(()) };
    let mechanism = if listener.is_some() { Mechanism::Seccomp } else { Mechanism::Ptrace };
    if listener.is_none() {
        ptrace::attach(command)
            .map_err(|error| io::Error::other(format!("there is no seccomp listener, and ptrace failed: {error}")))?;
    }
    let stderr = io::stderr().as_fd().try_clone_to_owned()?;
    let notices = Notices::new(launch.enforces.then_some(stderr), file.is_some().then_some(command));
    let gateway = Gateway::new(&launch, mechanism, notices, file.map(|file| (file, command)));
    let inspector = Inspector::new(&launch, mechanism, gateway)?;
    // The provider waits for the command's streams to close.
    let nothing = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&nothing)?;
    rustix::stdio::dup2_stdout(&nothing)?;
    rustix::stdio::dup2_stderr(&nothing)?;
    drop(nothing);
    let inspector = &*Box::leak(Box::new(inspector));
    let command_ended =
        listener.as_ref().map(|_| process::pidfd_open(command, process::PidfdFlags::empty())).transpose()?;
    socket.write_all(&[0])?;
    drop(socket);

    if has_gateway {
        std::thread::Builder::new().spawn(|| inspector.gateway.keep_reporting())?;
    }
    if let Some(relay) = relay {
        std::thread::Builder::new().spawn(move || relay.serve())?;
    }
    match listener.zip(command_ended) {
        Some((listener, command_ended)) => seccomp::supervise(inspector, listener, command_ended)?,
        None => ptrace::supervise(inspector, command)?,
    }
    if has_gateway {
        inspector.gateway.finish();
    }
    Ok(())
}

/// The outer `None` is a command that gave up.
fn receive_listener(socket: &UnixStream) -> io::Result<Option<Option<OwnedFd>>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let listener = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((received.bytes > 0).then_some(listener))
}

fn close_inherited(keep: &[Option<RawFd>]) -> io::Result<()> {
    let names = std::fs::read_dir("fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2 && !keep.contains(&Some(*descriptor))) {
        sys::close_inherited(descriptor);
    }
    Ok(())
}
