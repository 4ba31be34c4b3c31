//! Users and their privileges: who the command runs as, and acting as one of its processes.

use std::cell::RefCell;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{FileType, fchown, fstat};
use rustix::io::Result;
use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// What a command does without, even as root: these would let it at the supervisor, or at the kernel that filters it.
const WITHHELD: CapabilitySet = CapabilitySet::SYS_PTRACE
    .union(CapabilitySet::SYS_MODULE)
    .union(CapabilitySet::SYS_RAWIO)
    .union(CapabilitySet::NET_ADMIN);

/// What the kernel checks when a thread uses a file.
#[derive(Clone, PartialEq)]
pub struct Credentials {
    pub user: u32,
    pub group: u32,
    pub groups: Vec<u32>,
    pub capabilities: u64,
}

pub struct Account {
    pub name: String,
    pub home: String,
    user: u32,
    group: u32,
    groups: Vec<u32>,
}

pub fn has(capability: CapabilitySet) -> bool {
    thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(capability))
}

pub fn user_name(id: u32) -> String {
    let entry = entries("/etc/passwd").into_iter().find(|fields| number(fields, 2) == Some(id));
    entry.and_then(|fields| fields.into_iter().next()).unwrap_or_else(|| id.to_string())
}

impl Account {
    /// `spec` is a name or number, and perhaps `:` and a group. A static program has no name service, only the files.
    pub fn find(spec: &str) -> io::Result<Self> {
        let (user, group) = spec.split_once(':').map_or((spec, None), |(user, group)| (user, Some(group)));
        let is =
            |fields: &[String], who: &str| [0, 2].iter().any(|place| fields.get(*place).is_some_and(|it| it == who));
        let unknown = |who| io::Error::other(format!("the sandbox has no user or group {who:?}"));
        let entry = entries("/etc/passwd").into_iter().find(|fields| is(fields, user)).unwrap_or_default();
        let name = entry.first().map_or(user, String::as_str).to_owned();
        let all_groups = entries("/etc/group");
        let is_member =
            |fields: &&Vec<String>| fields.get(3).is_some_and(|members| members.split(',').any(|it| it == name));
        let main_group = match group {
            Some(group) => {
                let listed = all_groups.iter().find(|fields| is(fields, group)).and_then(|fields| number(fields, 2));
                listed.or(group.parse().ok()).ok_or_else(|| unknown(group))?
            }
            None => number(&entry, 3).unwrap_or(0),
        };
        let others = all_groups.iter().filter(is_member).filter(|_| group.is_none()).filter_map(|it| number(it, 2));
        Ok(Self {
            user: number(&entry, 2).or(user.parse().ok()).filter(|id| *id != u32::MAX).ok_or_else(|| unknown(user))?,
            group: main_group,
            groups: std::iter::once(main_group).chain(others).collect(),
            home: entry.get(5).map_or("/", String::as_str).to_owned(),
            name,
        })
    }

    /// With `keeps_capabilities`, they last until the next `exec`.
    pub fn enter(&self, keeps_capabilities: bool) -> io::Result<()> {
        let (user, group) = (Uid::from_raw_unchecked(self.user), Gid::from_raw_unchecked(self.group));
        if rustix::process::geteuid() == user && rustix::process::getegid() == group {
            return Ok(());
        }
        // Or the command could not open /dev/stdout, or its own terminal.
        for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
            let is_pipe = fstat(stream).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo);
            if is_pipe || io::IsTerminal::is_terminal(&stream) {
                let _ = fchown(stream, Some(user), None);
            }
        }
        let sets = thread::capabilities(None)?;
        thread::set_keep_capabilities(keeps_capabilities)?;
        set_groups(&self.groups)?;
        thread::set_thread_res_gid(group, group, group)?;
        thread::set_thread_res_uid(user, user, user)?;
        if keeps_capabilities {
            thread::set_capabilities(None, sets)?;
        }
        Ok(set_dumpable_behavior(DumpableBehavior::Dumpable)?)
    }
}

/// Keeps from the command what is [`WITHHELD`], and what the sandbox's first process lacks: a provider may have started
/// the guard with more than the sandbox is meant to have.
pub fn withhold_capabilities() -> io::Result<()> {
    if !has(CapabilitySet::SETPCAP) {
        return Ok(());
    }
    let status = std::fs::read_to_string("/proc/1/status").unwrap_or_default();
    let of_first = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapBnd:")?.trim(), 16).ok());
    let withheld = WITHHELD | CapabilitySet::from_bits_retain(!of_first.unwrap_or(u64::MAX));
    for capability in CapabilitySet::all().iter().filter(|it| it.bits().count_ones() == 1 && withheld.contains(*it)) {
        if thread::capability_is_in_bounding_set(capability) == Ok(true) {
            thread::remove_capability_from_bounding_set(capability)?;
        }
    }
    let sets = thread::capabilities(None)?;
    Ok(thread::set_capabilities(None, CapabilitySets { inheritable: sets.inheritable - withheld, ..sets })?)
}

/// Runs `work` on this thread with no more right to files than `credentials` have. `own` is all that the supervisor has.
/// The ids stay afterwards, since the next call is nearly always the same user's, and the capabilities make up for them.
pub fn acting_as<T>(credentials: &Credentials, own: CapabilitySet, work: impl FnOnce() -> Result<T>) -> Result<T> {
    thread_local!(static CURRENT: RefCell<Option<Credentials>> = const { RefCell::new(None) });
    let limit_to = |effective| {
        thread::set_capabilities(
            None,
            CapabilitySets { effective, permitted: own, inheritable: CapabilitySet::empty() },
        )
    };
    if CURRENT.with_borrow(|current| current.as_ref() != Some(credentials)) {
        CURRENT.set(None);
        set_groups(&credentials.groups)?;
        thread::set_thread_res_gid(None, Gid::from_raw_unchecked(credentials.group), None)?;
        thread::set_thread_res_uid(None, Uid::from_raw_unchecked(credentials.user), None)?;
        CURRENT.set(Some(credentials.clone()));
    }
    limit_to(own & CapabilitySet::from_bits_retain(credentials.capabilities))?;
    let result = work();
    limit_to(own).and(result)
}

fn set_groups(groups: &[u32]) -> Result<()> {
    let groups: Vec<_> = groups.iter().copied().map(Gid::from_raw_unchecked).collect();
    // A user namespace may forbid the call even where it would change nothing.
    if rustix::process::getgroups().is_ok_and(|current| current == groups) {
        Ok(())
    } else {
        thread::set_thread_groups(&groups)
    }
}

fn entries(file: &str) -> Vec<Vec<String>> {
    let text = std::fs::read(file).unwrap_or_default();
    String::from_utf8_lossy(&text).lines().map(|line| line.split(':').map(str::to_owned).collect()).collect()
}

fn number(fields: &[String], place: usize) -> Option<u32> {
    fields.get(place)?.parse().ok()
}
