//! Sandboxes for the guard to run in: bubblewrap, and gVisor. Only a temporary home can be written.

use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

use sandgate_guard_protocol::{LAUNCH_VARIABLE, Launch, Mechanism};
use tempfile::TempDir;

use crate::gateway::Gateway;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel {
    Seccomp,
    Ptrace,
    /// The guard has to find for itself that there is only ptrace.
    Gvisor,
}

pub const NATIVE: [Kernel; 2] = [Kernel::Seccomp, Kernel::Ptrace];

pub fn every_kernel() -> Vec<Kernel> {
    NATIVE.into_iter().chain(has_root_for("gVisor").then_some(Kernel::Gvisor)).collect()
}

pub struct Sandbox {
    pub gateway: Gateway,
    pub launch: Launch,
    pub home: String,
    kernel: Kernel,
    _dir: TempDir,
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new(kernel: Kernel) -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&dir, PermissionsExt::from_mode(0o777)).unwrap();
        let home = dir.path().canonicalize().unwrap().to_str().unwrap().to_owned();
        let gateway = Gateway::start(&home);
        let launch = Launch {
            env: Default::default(),
            secret_variables: Vec::new(),
            gateway: gateway.address,
            more_addresses: Vec::new(),
            port_key: None,
            token: "the-guards-token".into(),
            enforces: true,
            watch: Some(gateway.state().watch.clone()),
            closed_ports: Vec::new(),
            protected_paths: Vec::new(),
            state: Some(format!("{home}/system/state")),
            run_as: None,
            mechanism: [(Kernel::Seccomp, Mechanism::Seccomp), (Kernel::Ptrace, Mechanism::Ptrace)]
                .into_iter()
                .find_map(|(its, mechanism)| (its == kernel).then_some(mechanism)),
        };
        let sandbox = Self { gateway, launch, home, kernel, _dir: dir };
        sandbox.write("vault/key", "PLANTED\n");
        sandbox.write("project/.keys/key", "PLANTED\n");
        sandbox.write("bin/blocked", "#!/bin/sh\necho RAN\n");
        // A process that this one forks while it has a program open for writing would keep that program from starting.
        let mut copy = Command::new("sh");
        copy.args([
            "-c",
            "mkdir -p system/state && cp \"$0\" system/guard && cp /bin/echo bin/blocked-binary && chmod 755 system/* bin/*",
        ]);
        assert!(copy.arg(binary()).current_dir(&sandbox.home).status().unwrap().success());
        sandbox
    }

    pub fn write(&self, path: &str, text: &str) {
        let path = Path::new(&self.home).join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }

    /// Runs a shell line under the guard.
    pub fn run(&self, line: &str) -> Ran {
        self.run_outside(r#"system/guard run bash -c "$1""#, line)
    }

    /// Runs a script that is not guarded, as a provider's daemon is not. `$1` is `argument`.
    pub fn run_outside(&self, script: &str, argument: &str) -> Ran {
        finish(self.start_in(self.sandbox(), script, argument))
    }

    pub fn start(&self, line: &str) -> Child {
        self.start_in(self.sandbox(), r#"system/guard run bash -c "$1""#, line)
    }

    /// In namespaces that keep root's privileges and let programs gain them, as a virtual machine does.
    pub fn run_with_privileges(&self, script: &str, argument: &str) -> Ran {
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
        finish(self.start_in(unshare, script, argument))
    }

    fn sandbox(&self) -> Command {
        let mut command = Command::new(if self.kernel == Kernel::Gvisor { "runsc" } else { "bwrap" });
        if self.kernel == Kernel::Gvisor {
            // Without --rootless, this would set up a network on the machine and not use its loopback.
            command.args(["--rootless", "--network=host", "--ignore-cgroups", "do", "--quiet"]);
        } else {
            command.args([
                "--ro-bind",
                "/",
                "/",
                "--dev",
                "/dev",
                "--proc",
                "/proc",
                "--unshare-pid",
                "--die-with-parent",
            ]);
            command.args(["--tmpfs", "/tmp", "--bind", &self.home, &self.home, "--new-session"]);
        }
        command
    }

    fn start_in(&self, mut sandbox: Command, script: &str, argument: &str) -> Child {
        // The sandbox ends with this script, so the script outlasts the supervisor's last report.
        let script = format!(
            "{script}\ncode=$?; for i in $(seq 1000); do grep -qs '(guard) [^Z]' /proc/*/stat || break; sleep 0.01; done; exit $code"
        );
        let outside: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap()).collect();
        let program = sandbox.get_program().to_owned();
        assert!(
            outside.iter().any(|it| it.join(&program).exists()),
            "these tests need {program:?}: run them through tests/run"
        );
        sandbox.args(["/bin/sh", "-c", &script, "sh", argument]).current_dir(&self.home).env_clear();
        sandbox.env("HOME", &self.home);
        let inside = [format!("{}/bin", self.home), "/usr/bin".into(), "/bin".into()].map(Into::into);
        sandbox.env("PATH", std::env::join_paths(inside.into_iter().chain(outside)).unwrap());
        sandbox.env(LAUNCH_VARIABLE, serde_json::to_string(&self.launch).unwrap());
        // gVisor gives its streams to another user, so they must be pipes and not the machine's /dev/null.
        sandbox.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }
}

pub fn finish(child: Child) -> Ran {
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ran { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

/// Says so where the test harness cannot hide it, if not. In CI these tests always run.
pub fn has_root_for(what: &str) -> bool {
    let is_root = std::fs::metadata("/proc/self").unwrap().uid() == 0;
    if !is_root {
        assert!(std::env::var_os("CI").is_none(), "testing the guard with {what} needs root");
        let _ = writeln!(std::io::stderr(), "NOT RUN: testing the guard with {what} needs root");
    }
    is_root
}

/// A shell line that runs this Python program.
pub fn python(program: &str) -> String {
    format!(
        "python3 - <<'END'\nimport ctypes, errno, os, sys\nlibc = ctypes.CDLL(None, use_errno=True)\n{program}\nEND"
    )
}

fn binary() -> &'static Path {
    static PATH: OnceLock<std::path::PathBuf> = OnceLock::new();
    PATH.get_or_init(|| {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("sandgate-guard");
        std::fs::write(&path, sandgate_guard_embedded::BINARY).unwrap();
        path
    })
}
