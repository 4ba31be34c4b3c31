//! The system calls that the supervisor looks at, and what each asks for.

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW, O_CREAT, O_EXCL, O_NOFOLLOW};

/// As the registers have it. Another thread can change the memory that these point to, but never these.
#[derive(Clone, Copy)]
pub struct Syscall {
    pub number: i64,
    pub arguments: [u64; 6],
}

#[derive(Clone, Copy)]
pub enum Call {
    Open {
        file: PathArgument,
        flags: i32,
        mode: u32,
    },
    Truncate {
        file: PathArgument,
        length: u64,
    },
    Remove {
        entry: PathArgument,
        flags: u32,
    },
    MakeDirectory {
        entry: PathArgument,
        mode: u32,
    },
    MakeNode {
        entry: PathArgument,
        mode: u32,
    },
    Symlink {
        target: u64,
        entry: PathArgument,
    },
    Rename {
        from: PathArgument,
        to: PathArgument,
        flags: u32,
    },
    Link {
        file: PathArgument,
        to: PathArgument,
    },
    Exec {
        file: PathArgument,
        argv: u64,
        envp: u64,
    },
    Connect {
        socket: i32,
        address: u64,
        length: u32,
    },
    /// Takes control of another process, or reads or writes its memory.
    Debug {
        target: i32,
    },
    /// `ids` are the user or group ids that it sets, if it sets nothing else.
    ChangeCredentials {
        user_ids: Option<[u32; 3]>,
        group_ids: Option<[u32; 3]>,
    },
    /// Every runtime makes this call before a program's own code runs, also one that opens no library.
    StartUp,
    /// It would go around the guard. This says what it is.
    Closed(&'static str),
}

#[derive(Clone, Copy)]
pub struct PathArgument {
    /// Which of the call's arguments points to the path.
    pub index: usize,
    pub address: u64,
    /// The descriptor that a relative path starts at.
    pub directory: i32,
    /// Whether a symbolic link at the path's end is followed.
    pub follows: bool,
    /// Whether an empty path means `directory` itself.
    pub may_be_empty: bool,
}

/// Those that [`decode`] reads paths from.
pub const WITH_PATHS: &[i64] = &[
    libc::SYS_openat,
    libc::SYS_execve,
    libc::SYS_execveat,
    libc::SYS_truncate,
    libc::SYS_unlinkat,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_symlinkat,
    libc::SYS_linkat,
    RENAMEAT,
    libc::SYS_renameat2,
];

#[cfg(target_arch = "x86_64")]
pub const WITH_PATHS_IN_OLD_FORM: &[i64] = &[
    libc::SYS_open,
    libc::SYS_creat,
    libc::SYS_unlink,
    libc::SYS_rmdir,
    libc::SYS_mkdir,
    libc::SYS_mknod,
    libc::SYS_symlink,
    libc::SYS_link,
    libc::SYS_rename,
];
#[cfg(not(target_arch = "x86_64"))]
pub const WITH_PATHS_IN_OLD_FORM: &[i64] = &[];

const RENAMEAT: i64 = if cfg!(target_arch = "x86_64") { 264 } else { 38 };
/// `arch_prctl`, or `set_tid_address`.
pub const START_UP: i64 = if cfg!(target_arch = "x86_64") { 158 } else { libc::SYS_set_tid_address };

pub const CHANGE_CREDENTIALS: &[i64] = &[
    libc::SYS_setuid,
    libc::SYS_setgid,
    libc::SYS_setreuid,
    libc::SYS_setregid,
    libc::SYS_setresuid,
    libc::SYS_setresgid,
    libc::SYS_setfsuid,
    libc::SYS_setfsgid,
    libc::SYS_setgroups,
    libc::SYS_capset,
];

/// Each of these would make a path mean something else than it does to the guard, reach a file with no path, or start
/// code outside the command's tree.
pub const CLOSED: &[(i64, &str)] = &[
    (libc::SYS_mount, "mount"),
    (libc::SYS_umount2, "umount"),
    (libc::SYS_pivot_root, "pivot_root"),
    (libc::SYS_chroot, "chroot"),
    (libc::SYS_setns, "setns"),
    (libc::SYS_open_tree, "open_tree"),
    (libc::SYS_move_mount, "move_mount"),
    (libc::SYS_fsopen, "fsopen"),
    (libc::SYS_fspick, "fspick"),
    (libc::SYS_fsmount, "fsmount"),
    (libc::SYS_mount_setattr, "mount_setattr"),
    (libc::SYS_open_by_handle_at, "open_by_handle_at"),
    (libc::SYS_fanotify_init, "fanotify_init"),
    (libc::SYS_pidfd_getfd, "pidfd_getfd"),
    (libc::SYS_bpf, "bpf"),
    (libc::SYS_init_module, "init_module"),
    (libc::SYS_finit_module, "finit_module"),
    (libc::SYS_kexec_load, "kexec_load"),
    (KEXEC_FILE_LOAD, "kexec_file_load"),
    (libc::SYS_swapon, "swapon"),
    (libc::SYS_acct, "acct"),
];

const KEXEC_FILE_LOAD: i64 = if cfg!(target_arch = "x86_64") { 320 } else { 294 };

impl Call {
    pub fn moves_links(self) -> bool {
        matches!(self, Self::Symlink { .. } | Self::Rename { .. } | Self::Link { .. })
    }
}

pub fn decode(Syscall { number, arguments }: Syscall) -> Call {
    let [a, b, c, d, e, _] = arguments;
    let at = |directory: u64, index: usize| PathArgument {
        index,
        address: arguments.get(index).copied().unwrap_or_default(),
        directory: directory as i32,
        follows: true,
        may_be_empty: false,
    };
    let plain = |index| at(AT_FDCWD as u64, index);
    let open = |file, flags: u64, mode: u64| {
        let flags = flags as i32;
        let follows = flags & O_NOFOLLOW == 0 && flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL;
        Call::Open { file: PathArgument { follows, ..file }, flags, mode: mode as u32 }
    };
    let has = |flags: u64, flag: i32| flags as i32 & flag != 0;
    let ids = Some([a as u32, b as u32, c as u32]);
    match number {
        libc::SYS_openat => open(at(a, 1), c, d),
        libc::SYS_execve => Call::Exec { file: plain(0), argv: b, envp: c },
        libc::SYS_execveat => {
            let file =
                PathArgument { follows: !has(e, AT_SYMLINK_NOFOLLOW), may_be_empty: has(e, AT_EMPTY_PATH), ..at(a, 1) };
            Call::Exec { file, argv: c, envp: d }
        }
        libc::SYS_truncate => Call::Truncate { file: plain(0), length: b },
        libc::SYS_unlinkat => Call::Remove { entry: at(a, 1), flags: c as u32 },
        libc::SYS_mkdirat => Call::MakeDirectory { entry: at(a, 1), mode: c as u32 },
        libc::SYS_mknodat => Call::MakeNode { entry: at(a, 1), mode: c as u32 },
        libc::SYS_symlinkat => Call::Symlink { target: a, entry: at(b, 2) },
        libc::SYS_linkat => {
            let file =
                PathArgument { follows: has(e, AT_SYMLINK_FOLLOW), may_be_empty: has(e, AT_EMPTY_PATH), ..at(a, 1) };
            Call::Link { file, to: at(c, 3) }
        }
        RENAMEAT => Call::Rename { from: at(a, 1), to: at(c, 3), flags: 0 },
        libc::SYS_renameat2 => Call::Rename { from: at(a, 1), to: at(c, 3), flags: e as u32 },
        #[cfg(target_arch = "x86_64")]
        _ if WITH_PATHS_IN_OLD_FORM.contains(&number) => match number {
            libc::SYS_open => open(plain(0), b, c),
            libc::SYS_creat => open(plain(0), (O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64, b),
            libc::SYS_unlink => Call::Remove { entry: plain(0), flags: 0 },
            libc::SYS_rmdir => Call::Remove { entry: plain(0), flags: libc::AT_REMOVEDIR as u32 },
            libc::SYS_mkdir => Call::MakeDirectory { entry: plain(0), mode: b as u32 },
            libc::SYS_mknod => Call::MakeNode { entry: plain(0), mode: b as u32 },
            libc::SYS_symlink => Call::Symlink { target: a, entry: plain(1) },
            libc::SYS_link => Call::Link { file: PathArgument { follows: false, ..plain(0) }, to: plain(1) },
            _ => Call::Rename { from: plain(0), to: plain(1), flags: 0 },
        },
        libc::SYS_connect => Call::Connect { socket: a as i32, address: b, length: c as u32 },
        libc::SYS_ptrace => Call::Debug { target: b as i32 },
        libc::SYS_process_vm_readv | libc::SYS_process_vm_writev => Call::Debug { target: a as i32 },
        libc::SYS_setresuid => Call::ChangeCredentials { user_ids: ids, group_ids: None },
        libc::SYS_setresgid => Call::ChangeCredentials { user_ids: None, group_ids: ids },
        _ if CHANGE_CREDENTIALS.contains(&number) => Call::ChangeCredentials { user_ids: None, group_ids: None },
        START_UP => Call::StartUp,
        libc::SYS_clone | libc::SYS_unshare => Call::Closed("a new mount, user or process namespace"),
        libc::SYS_seccomp => Call::Closed("a seccomp listener"),
        _ => {
            Call::Closed(CLOSED.iter().find(|(closed, _)| *closed == number).map_or("a system call", |(_, name)| name))
        }
    }
}
