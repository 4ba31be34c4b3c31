//! What a sandbox sees of this machine, and the bubblewrap command that arranges it.
//!
//! The sandbox's own directory is its `/`. Programs and libraries are mounted into it read-only, by an allowlist.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::Context;
use tokio::process::Command;

use super::Env;
use super::wire::GUEST_ARGUMENT;
use crate::Isolation;

const SYSTEM_PREFIXES: &[&str] = &["/usr/local", "/usr", "/"];
/// The parts of a prefix that hold programs. The others (`etc`, `var`, `src`) can hold secrets.
const PROGRAM_PARTS: &[&str] = &["bin", "sbin", "lib", "lib32", "lib64", "libexec", "include"];
const SYSTEM_EXTRAS: &[&str] = &["/usr/share", "/usr/local/share", "/nix/store"];
/// A tool's prefix may be `~/.local`, whose `share` is private.
const TOOL_EXTRAS: &[&str] = &["share/git-core", "ssl/cacert.pem"];
const PUBLIC_ETC: &[&str] = &[
    "alternatives",
    "ca-certificates",
    "fonts",
    "ld.so.cache",
    "localtime",
    "maven/logging",
    "maven/m2.conf",
    "mime.types",
    "os-release",
    "pki/ca-trust",
    "pki/tls/certs",
    "protocols",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "terminfo",
];
const CA_BUNDLE: &str = "etc/sandgate/ca.pem";
const GUEST: &str = "/.sandgate/guest";
/// Holds what images usually have, and this machine may lack or cannot lend.
const STAND_INS: &str = "/.sandgate/bin";
const AS_USER: &str = include_str!("as_user.sh");
/// The account that commands run as when the provider is root, so that they own nothing of the host's.
const NOBODY: u32 = 65534;
/// What a plain user's own account is called inside.
const USER: u32 = 1000;

pub struct Jail {
    bubblewrap: Option<PathBuf>,
    program: PathBuf,
    mounts: BTreeSet<PathBuf>,
    pub search_path: String,
    ca_bundle: Option<String>,
    drops_root: bool,
}

impl Jail {
    pub async fn new(isolation: Isolation, storage: &Path, ca_bundle: Option<&Path>) -> anyhow::Result<Self> {
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        let read = |path: &Path| fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
        let ca_bundle = ca_bundle.map(read).transpose()?;
        if isolation == Isolation::None {
            let search_path = std::env::var("PATH").unwrap_or_default();
            return Ok(Self {
                bubblewrap: None,
                program,
                mounts: BTreeSet::new(),
                search_path,
                ca_bundle,
                drops_root: false,
            });
        }
        let bubblewrap = which("bwrap").context(
            "local sandboxes need bubblewrap, and there is no `bwrap` on PATH. Install it (Debian and Ubuntu: \
             `sudo apt-get install bubblewrap`; Fedora: `sudo dnf install bubblewrap`), or pass --no-isolation to \
             run commands directly on this machine",
        )?;
        let tools = tool_prefixes().await;
        let prefixes: Vec<_> = tools.iter().cloned().chain(SYSTEM_PREFIXES.iter().map(PathBuf::from)).collect();
        let mounts = mounts(&prefixes, &tools);
        if let Some(mount) = mounts.iter().find(|mount| storage.starts_with(mount)) {
            anyhow::bail!("sandboxes can read {}, so choose a state directory outside it", mount.display());
        }
        let directories = prefixes.iter().flat_map(|prefix| [prefix.join("bin"), prefix.join("sbin")]);
        let search_path = std::env::join_paths(directories.filter(|it| it.is_dir()))?.to_string_lossy().into_owned();
        let drops_root = rustix::process::geteuid().is_root() && can_give_away(storage);
        Ok(Self { bubblewrap: Some(bubblewrap), program, mounts, search_path, ca_bundle, drops_root })
    }

    /// The home directory, as commands see it.
    pub fn home(&self, root: &Path, user: &str) -> String {
        let base = if self.bubblewrap.is_some() { Path::new("/") } else { root };
        base.join("home").join(user).to_string_lossy().into_owned()
    }

    pub fn environment(&self, home: &str, user: &str) -> Env {
        let stand_ins = self.bubblewrap.as_ref().map(|_| format!("{STAND_INS}:")).unwrap_or_default();
        let variables = [
            ("HOME", home.to_owned()),
            ("USER", user.to_owned()),
            ("LOGNAME", user.to_owned()),
            ("SHELL", "/bin/bash".to_owned()),
            ("LANG", "C.UTF-8".to_owned()),
            ("PATH", format!("{home}/.local/bin:{stand_ins}{}", self.search_path)),
            // The system's directories are read-only, so packages go to the home.
            ("NPM_CONFIG_PREFIX", format!("{home}/.local")),
            ("PIP_BREAK_SYSTEM_PACKAGES", "1".to_owned()),
        ];
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// Furnishes `root`, in which nothing may be running, and gives the command that starts its guest.
    pub fn prepare(&self, root: &Path, user: &str) -> io::Result<Command> {
        let tree = Tree { root, owner: self.drops_root.then_some(NOBODY) };
        lchown(root, tree.owner, tree.owner)?;
        tree.directory(&Path::new("/home").join(user))?;
        let Some(bubblewrap) = &self.bubblewrap else {
            let mut command = Command::new(&self.program);
            command.arg(GUEST_ARGUMENT);
            return Ok(command);
        };
        let account = tree.owner.unwrap_or(USER);
        for directory in ["/root", "/tmp", "/var/tmp", "/proc", "/dev"] {
            tree.directory(directory.as_ref())?;
        }
        let passwd = format!("root:x:0:0::/root:/bin/bash\n{user}:x:{account}:{account}::/home/{user}:/bin/bash\n");
        tree.file("/etc/passwd".as_ref(), &passwd)?;
        tree.file("/etc/group".as_ref(), &format!("root:x:0:\n{user}:x:{account}:\n"))?;
        tree.file("/etc/hosts".as_ref(), "127.0.0.1 localhost sandbox\n::1 localhost\n")?;
        tree.file(GUEST.as_ref(), "")?;
        self.add_stand_ins(&tree)?;

        let mut command = Command::new(bubblewrap);
        command.args(["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]);
        // As process 1 the guest cannot be signalled from inside, and its end is the end of every process.
        command.args(["--as-pid-1", "--new-session", "--hostname", "sandbox", "--cap-drop", "ALL"]);
        command.arg("--bind").arg(root).arg("/");
        for mount in &self.mounts {
            if let Some(target) = merged_into_usr(mount) {
                symlink(target, tree.vacate(mount)?)?;
                continue;
            }
            if mount.is_dir() { tree.directory(mount) } else { tree.file(mount, "") }?;
            command.arg("--ro-bind").arg(mount).arg(mount);
        }
        if let Some(certificates) = &self.ca_bundle {
            let inside = Path::new("/").join(CA_BUNDLE);
            tree.file(&inside, certificates)?;
            command.arg("--ro-bind").arg(root.join(CA_BUNDLE)).arg(inside);
        }
        command.arg("--ro-bind").arg(&self.program).arg(GUEST);
        command.args(["--proc", "/proc", "--dev", "/dev", "--chdir", "/"]);
        let account = account.to_string();
        if self.drops_root {
            command.args(["--chmod", "1777", "/dev/shm", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]);
            // Without it, root could not enter a directory that the sandbox has made private.
            command.args(["--cap-add", "CAP_DAC_OVERRIDE", GUEST, GUEST_ARGUMENT, &account]);
        } else {
            command.args(["--unshare-user", "--uid", &account, "--gid", &account, GUEST, GUEST_ARGUMENT]);
        }
        Ok(command)
    }

    fn add_stand_ins(&self, tree: &Tree) -> io::Result<()> {
        for name in ["su", "sudo"] {
            let path = tree.vacate(&Path::new(STAND_INS).join(name))?;
            fs::write(&path, AS_USER)?;
            fs::set_permissions(&path, Permissions::from_mode(0o755))?;
        }
        let find = |name| std::env::split_paths(&self.search_path).map(|dir| dir.join(name)).find(|it| it.is_file());
        for (name, versioned) in [("python", "python3"), ("pip", "pip3")] {
            if let Some(target) = find(versioned) {
                symlink(target, tree.vacate(&Path::new(STAND_INS).join(name))?)?;
            }
        }
        Ok(())
    }
}

pub fn advice(isolation: Isolation) -> &'static str {
    match isolation {
        Isolation::Bubblewrap => {
            "bubblewrap cannot start a sandbox here. It needs to create namespaces, which containers and some \
             AppArmor settings forbid. Allow that, or pass --no-isolation to run commands directly on this machine"
        }
        Isolation::None => "cannot start a sandbox",
    }
}

/// Writes under a sandbox's root without following links. An earlier run may have left one on the way to a mount
/// point, and both this process and bubblewrap would follow it out to the host.
struct Tree<'a> {
    root: &'a Path,
    owner: Option<u32>,
}

impl Tree<'_> {
    fn directory(&self, path: &Path) -> io::Result<()> {
        let mut current = self.root.to_owned();
        for part in path.iter().skip(1) {
            current.push(part);
            if !fs::symlink_metadata(&current).is_ok_and(|found| found.is_dir()) {
                let _ = fs::remove_file(&current);
                fs::create_dir(&current)?;
                lchown(&current, self.owner, self.owner)?;
            }
        }
        Ok(())
    }

    fn file(&self, path: &Path, text: &str) -> io::Result<()> {
        let path = self.vacate(path)?;
        fs::write(&path, text)?;
        fs::set_permissions(&path, Permissions::from_mode(0o644))?;
        lchown(&path, self.owner, self.owner)
    }

    /// Gives the host's path for `path`, with real directories above it and nothing at it.
    fn vacate(&self, path: &Path) -> io::Result<PathBuf> {
        self.directory(path.parent().unwrap_or(path))?;
        let path = self.root.join(path.strip_prefix("/").unwrap_or(path));
        match fs::symlink_metadata(&path) {
            Ok(found) if found.is_dir() => fs::remove_dir_all(&path)?,
            Ok(_) => fs::remove_file(&path)?,
            Err(_) => {}
        }
        Ok(path)
    }
}

fn mounts(prefixes: &[PathBuf], tools: &[PathBuf]) -> BTreeSet<PathBuf> {
    let within = |bases: &[PathBuf], parts: &[&str]| -> Vec<PathBuf> {
        bases.iter().flat_map(|base| parts.iter().map(|part| base.join(part))).collect()
    };
    let all = [
        within(prefixes, PROGRAM_PARTS),
        within(tools, TOOL_EXTRAS),
        within(&["/etc".into()], PUBLIC_ETC),
        within(&["/".into()], SYSTEM_EXTRAS),
        within(&java_settings(), &["security", "logging.properties", "net.properties"]),
    ];
    let all: Vec<_> = all.into_iter().flatten().filter(|path| path.exists()).collect();
    let is_covered = |path: &PathBuf| all.iter().any(|other| other != path && path.starts_with(other));
    all.iter().filter(|path| !is_covered(path)).cloned().collect()
}

/// Debian keeps the files that Java cannot start without in `/etc/java-17-openjdk` and the like.
fn java_settings() -> Vec<PathBuf> {
    let all = fs::read_dir("/etc").into_iter().flatten().flatten().map(|entry| entry.path());
    all.filter(|path| path.to_string_lossy().starts_with("/etc/java-")).collect()
}

/// The target of a link such as `/bin`, which must stay a link for programs to find their own files.
fn merged_into_usr(path: &Path) -> Option<PathBuf> {
    fs::read_link(path).ok().filter(|_| path.parent() == Some(Path::new("/")))
}

/// Where the usual tools are installed, if not with the system. Version managers put only a shim on PATH, so
/// interpreters are asked where they really are.
async fn tool_prefixes() -> Vec<PathBuf> {
    let (python, node) = tokio::join!(
        printed_path("python3", &["-c", "import sys; print(sys.base_prefix + '/bin/python3')"]),
        printed_path("node", &["-p", "process.execPath"]),
    );
    let mut prefixes = Vec::new();
    for program in [python, node, which("git"), which("curl")].into_iter().flatten() {
        let Some(prefix) = program.canonicalize().ok().and_then(|it| Some(it.parent()?.parent()?.to_owned())) else {
            continue;
        };
        if !SYSTEM_PREFIXES.iter().any(|system| prefix == Path::new(system)) && !prefixes.contains(&prefix) {
            prefixes.push(prefix);
        }
    }
    prefixes
}

async fn printed_path(program: &str, arguments: &[&str]) -> Option<PathBuf> {
    let output = Command::new(program).args(arguments).output().await.ok().filter(|it| it.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().into())
}

fn which(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}

/// Root in a user namespace may have no other account to use.
fn can_give_away(storage: &Path) -> bool {
    let trial = tempfile::tempfile_in(storage);
    trial.and_then(|file| std::os::unix::fs::fchown(&file, Some(NOBODY), Some(NOBODY))).is_ok()
}
