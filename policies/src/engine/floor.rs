//! What any process needs in order to run at all: its libraries, `/dev/null`, and the shell that a provider starts it with.
//!
//! At run time these need no permit, and a rule that refuses everything but a list passes over them. A rule that is about
//! them still holds. docs/policies.md lists them.

use std::sync::LazyLock;

use sandgate_guard_protocol::Pattern;

use crate::Access;
use crate::path::base_name;
use crate::shell::is_in_system_directory;

/// Stands where a rule's id would, when the floor alone allows a request.
pub const RULE: &str = "sandgate.runtime-floor";

/// All that a shell does is seen by the guard.
const SHELLS: &str = "sh bash dash ash zsh";
/// What the usual `/etc/profile`, `.bashrc` and `#!` lines run.
const START_UP: &str = "env id run-parts locale locale-check dircolors lesspipe basename dirname mesg tty uname";

/// `/tmp/sh-thd*` is where bash keeps a here-document.
const WRITTEN: &str = "/dev/null /dev/zero /dev/full /dev/tty /dev/ptmx /dev/pts/* /tmp/sh-thd*";
const DELETED: &str = "/tmp/sh-thd*";
const READ: &str = "
    /lib/* /lib32/* /lib64/* /usr/lib/* /usr/lib32/* /usr/lib64/* /usr/libexec/* /usr/local/lib/* /usr/share/* /usr/local/share/*
    /bin/* /sbin/* /usr/bin/* /usr/sbin/* /usr/local/bin/* /usr/local/sbin/*
    /etc/ld.so.* /etc/ld-musl-* /etc/locale.* /etc/default/locale /etc/localtime /etc/timezone /etc/terminfo/* /etc/inputrc
    /etc/passwd /etc/group /etc/nsswitch.conf /etc/hosts /etc/host.conf /etc/resolv.conf /etc/gai.conf /etc/services
    /etc/ssl/certs/* /etc/ssl/openssl.cnf /etc/os-release /etc/debian_version
    /etc/profile /etc/profile.d /etc/profile.d/* /etc/bash.bashrc /etc/bash.bash_logout /etc/bashrc
    /home/*/.profile /home/*/.bash_profile /home/*/.bash_login /home/*/.bash_logout /home/*/.bashrc
    /root/.profile /root/.bash_profile /root/.bash_login /root/.bash_logout /root/.bashrc
    /dev/random /dev/urandom /proc/cpuinfo /proc/meminfo /proc/stat /proc/filesystems /proc/sys/*
    /proc/*/maps /proc/*/mounts /proc/*/mountinfo /proc/*/cgroup /proc/*/stat /proc/*/status /proc/*/fd
    /sys/devices/system/cpu* /sys/fs/cgroup/* /sys/kernel/mm/*";

pub fn paths(access: Access) -> &'static [Pattern] {
    fn parse(lists: &[&str]) -> Vec<Pattern> {
        let globs = lists.iter().flat_map(|list| list.split_whitespace());
        globs.map(|glob| Pattern(glob.split('*').map(str::to_owned).collect())).collect()
    }
    static READS: LazyLock<Vec<Pattern>> = LazyLock::new(|| parse(&[READ, WRITTEN]));
    static WRITES: LazyLock<Vec<Pattern>> = LazyLock::new(|| parse(&[WRITTEN]));
    static DELETES: LazyLock<Vec<Pattern>> = LazyLock::new(|| parse(&[DELETED]));
    match access {
        Access::Read | Access::List => &READS,
        Access::Write => &WRITES,
        Access::Delete => &DELETES,
    }
}

/// They count only in a system directory.
pub fn programs() -> impl Iterator<Item = &'static str> {
    SHELLS.split(' ').chain(START_UP.split(' '))
}

pub fn has_file(access: Access, path: &str) -> bool {
    paths(access).iter().any(|pattern| pattern.matches(path))
}

pub fn has_program(path: &str) -> bool {
    is_in_system_directory(path) && programs().any(|name| name == base_name(path))
}

/// Whether this is how providers run a line. A rule that refused it would refuse every line, allowed or not.
pub fn is_line_wrapper(path: &str, arguments: &[String]) -> bool {
    let is_shell = is_in_system_directory(path) && SHELLS.split(' ').any(|name| name == base_name(path));
    let first = arguments.iter().map(String::as_str).find(|argument| *argument != "-l");
    is_shell && matches!(first, Some("-c" | "-lc"))
}
