//! What no policy can allow, since it would lead out from under the guard.

use std::net::{IpAddr, UdpSocket};

use rustix::fs::{AtFlags, CWD, FileType, Stat, statat};
use sandgate_guard_protocol::{Access, LAUNCH_FILE, Launch, Mechanism};

use super::{Outcome, Plan, Stop, Use};
use crate::paths::{Located, is_on_proc, is_same, text};
use crate::task::Task;

/// Writing to these has the kernel start a program, outside every filter.
const KERNEL_HOOKS: [&str; 3] = ["/proc/sys/kernel/", "/proc/sys/fs/binfmt_misc/", "/sys/kernel/uevent_helper"];

pub struct OffLimits {
    mechanism: Mechanism,
    own_program: Stat,
    /// The guard's own file, and those that run before it.
    protected: Vec<String>,
    /// It holds a credential.
    launch_file: Option<String>,
    closed_ports: Vec<u16>,
}

impl OffLimits {
    pub fn new(settings: &Launch, mechanism: Mechanism) -> std::io::Result<Self> {
        let own_path = std::env::current_exe()?.to_string_lossy().into_owned();
        let real = settings.protected_paths.iter().flat_map(|path| crate::paths::eventual(path.as_bytes()));
        let in_state = |name| Some(format!("{}/{name}", settings.state.as_ref()?));
        let own = [own_path].into_iter().chain(in_state(""));
        Ok(Self {
            mechanism,
            launch_file: in_state(LAUNCH_FILE),
            own_program: statat(CWD, "/proc/self/exe", AtFlags::empty())?,
            protected: real.chain(settings.protected_paths.iter().cloned()).chain(own).collect(),
            closed_ports: settings.closed_ports.clone(),
        })
    }

    pub(super) fn check_files(&self, task: &Task, plan: &Plan, uses: &[Use]) -> Outcome<()> {
        let is_rename = matches!(plan, Plan::Rename { .. } | Plan::Symlink { .. });
        for Use { path, .. } in uses.iter().filter(|it| matches!(it.access, Access::Write | Access::Delete)) {
            // A directory above a protected file cannot be moved away, nor replaced by another or by a link.
            let covers = |protected: &String| {
                let is_above = |rest: &str| matches!(rest, "" | "/") || (is_rename && rest.starts_with('/'));
                protected.strip_prefix(path).is_some_and(is_above)
                    || (protected.ends_with('/') && path.starts_with(protected))
            };
            let is_hook = KERNEL_HOOKS.iter().any(|hook| path.starts_with(hook))
                || (path.starts_with("/sys/") && path.ends_with("/release_agent"));
            if is_hook || self.protected.iter().any(covers) {
                return Err(Stop::Closed(format!("changing {path:.200}")));
            }
        }
        match plan {
            Plan::Open { file, .. } => self.check_open(task, file, uses.iter().any(|it| it.access == Access::Write)),
            Plan::MakeNode { mode, .. } if is_device(FileType::from_raw_mode(*mode)) => {
                Err(Stop::Closed("making a device".into()))
            }
            _ => Ok(()),
        }
    }

    /// A debugger may have its own children. Any other process may be unguarded, or the supervisor.
    pub(super) fn check_debugging(&self, task: &Task, target: i32) -> Outcome<()> {
        if task.is_or_started(target) {
            Ok(())
        } else {
            Err(Stop::Closed("debugging another process than a child".into()))
        }
    }

    /// `address` is a `sockaddr`.
    pub(super) fn check_address(&self, address: &[u8]) -> Outcome<()> {
        let Some(([family @ .., high, low], rest)) = address.split_first_chunk::<4>() else { return Ok(()) };
        let port = u16::from_be_bytes([*high, *low]);
        let ip = match i32::from(u16::from_ne_bytes(*family)) {
            libc::AF_INET => rest.first_chunk::<4>().map(|ip| IpAddr::from(*ip)),
            libc::AF_INET6 => {
                rest.get(4..).and_then(<[u8]>::first_chunk::<16>).map(|ip| IpAddr::from(*ip).to_canonical())
            }
            _ => None,
        };
        // Only an address of this machine can be bound. A link-local one is refused as incomplete, and may be one.
        let is_own = |ip| {
            UdpSocket::bind((ip, 0)).map_or_else(|error| error.kind() != std::io::ErrorKind::AddrNotAvailable, |_| true)
        };
        if self.closed_ports.contains(&port) && ip.is_some_and(|ip| ip.is_loopback() || is_own(ip)) {
            return Err(Stop::Closed(format!("connecting to the provider's daemon on port {port}")));
        }
        Ok(())
    }

    fn check_open(&self, task: &Task, file: &Located, writes: bool) -> Outcome<()> {
        let closed = |what: &str| Err(Stop::Closed(format!("opening {what}")));
        let name = file.path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        if file.kind() == FileType::BlockDevice {
            return closed("a disk");
        }
        if writes && is_same(&file.stat, &self.own_program) {
            return closed("the guard for writing");
        }
        if self.launch_file.as_ref().is_some_and(|path| path.as_bytes() == file.path) {
            return closed("the guard's credential");
        }
        if !matches!(name, b"mem" | b"environ" | b"kcore") || !is_on_proc(&file.handle) {
            return Ok(());
        }
        let Some(owner) = text(&file.path).rsplit('/').nth(1).and_then(|pid| pid.parse::<i32>().ok()) else {
            return closed("the kernel's memory");
        };
        let is_guard = || {
            statat(CWD, format!("/proc/{owner}/exe"), AtFlags::empty()).is_ok_and(|it| is_same(&it, &self.own_program))
        };
        match name {
            b"environ" if is_guard() && !task.is_or_started(owner) => closed("the guard's environment"),
            b"environ" => Ok(()),
            // This way of writing ignores a page's protection, which is all that keeps the pins.
            _ if writes && self.mechanism == Mechanism::Ptrace => closed("a process's memory for writing"),
            _ => self.check_debugging(task, owner),
        }
    }
}

fn is_device(kind: FileType) -> bool {
    matches!(kind, FileType::BlockDevice | FileType::CharacterDevice)
}
