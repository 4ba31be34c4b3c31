//! What the gateway and the guard say to each other.
//!
//! The gateway starts a command as `GUARD run PROGRAM ARGUMENT…`, with a [`Launch`] as JSON in [`LAUNCH_VARIABLE`]. The
//! guard sends `CONNECT` for [`AUTHORITY`] to the egress port, with its token as a bearer credential in
//! `Proxy-Authorization`. After the `200`, each side writes one JSON message a line.
//!
//! A process that the provider starts by itself, such as an interpreter, is started as `GUARD resident FILE PROGRAM
//! ARGUMENT…`. Its `Launch` is in that file, which the gateway replaces to hand the process over to a later call.
//!
//! A sandbox keeps its guard across an upgrade of the gateway, so these forms only ever gain optional fields.

mod installed;
pub mod path;
mod watch;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::installed::{Installed, Presence};
pub use self::watch::{Pattern, Test, WatchList};

pub const LAUNCH_VARIABLE: &str = "SANDGATE_GUARD";
/// In the guard's own directory: the [`Launch`] of the sandbox's resident processes.
pub const LAUNCH_FILE: &str = "launch.json";
pub const AUTHORITY: &str = "guard.sandgate.invalid:443";
/// The guard's exit code when it cannot start, and the command has not run.
pub const CANNOT_START: u8 = 125;
/// The longest that a provider's file call keeps links from being put in its way.
pub const LONGEST_HOLD: Duration = Duration::from_secs(120);
/// The longest line that the guard sends.
pub const LONGEST_MESSAGE: usize = 8 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// The egress port.
    pub gateway: SocketAddr,
    /// Its other addresses, which are tried in turn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_addresses: Vec<SocketAddr>,
    /// A gateway always sets it. Without it the connection is not encrypted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port_key: Option<PortKey>,
    pub token: String,
    /// False in `observe` mode, where every operation goes on.
    pub enforces: bool,
    /// `None` if it is too long for a variable. The guard then waits for the gateway to send it.
    pub watch: Option<WatchList>,
    /// Ports of the sandbox itself that must not be reached, since the provider's daemon starts processes there.
    #[serde(default)]
    pub closed_ports: Vec<u16>,
    /// Paths that must not be changed, beside the guard's own: files that the provider runs before it runs the guard.
    /// One that ends in `/` stands for all that is under it too.
    #[serde(default)]
    pub protected_paths: Vec<String>,
    /// The guard's own directory, as in [`Installed::state`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// For a guard that is started as root, which keeps it out of the command's reach and lets `sudo` work.
    #[serde(default)]
    pub run_as: Option<RunAs>,
    /// `None` takes seccomp where that works, and else ptrace.
    #[serde(default)]
    pub mechanism: Option<Mechanism>,
    /// The variables whose values are to be kept out of the record, where a script puts them in an argument.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secret_variables: Vec<String>,
    /// Variables that only the command gets, since they would make a shell or a loader run code before the guard.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
}

/// The key that the egress port has to prove in a TLS handshake. The guard trusts no authority, and needs no clock.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortKey {
    /// The server name that asks for this key.
    pub name: String,
    /// Its `SubjectPublicKeyInfo`, in base64.
    pub public: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunAs {
    /// A name or number, and perhaps `:` and a group.
    pub user: String,
    /// Those of `HOME`, `USER` and `LOGNAME` that are to be set for this user, as the provider would have set them.
    pub sets: Vec<String>,
    /// Where the command starts. A relative path starts at the user's home, and `None` stays where the guard started.
    pub cwd: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mechanism {
    Seccomp,
    Ptrace,
}

/// What `GUARD probe` prints, once it has run a process under the guard.
#[derive(Debug, Serialize, Deserialize)]
pub struct Probe {
    pub mechanism: Mechanism,
    /// Whether set-user-ID programs such as `sudo` can gain privileges under it.
    pub keeps_setuid: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FromGuard {
    /// First on each connection. The gateway sends its watch list unless this is its version.
    Hello { mechanism: Mechanism, watch_version: Option<String> },
    /// One system call, which goes on only if all of its requests are allowed.
    Ask { id: u64, requests: Vec<Request> },
    /// Is answered once the file call with this audit id has ended.
    Await { id: u64, call: String },
    /// `dropped` counts the events that were lost while the gateway could not be reached.
    Report { events: Vec<Event>, dropped: u64 },
    /// The command has ended, and left processes running.
    Detached,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FromGateway {
    Watch(WatchList),
    Answer { id: u64, refusal: Option<Refusal> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    /// The exec's stderr gets one message for each cause.
    pub cause: String,
    pub message: String,
}

/// What a process is about to do.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    Exec {
        program: Program,
        cwd: String,
        user: String,
    },
    /// `path` is real: absolute, with no link in it. `by` is what the process was started as.
    File {
        access: Access,
        path: String,
        by: Program,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Program {
    /// The path that it was started by, then each that a symbolic link led to. The last is the file's real path.
    pub paths: Vec<String>,
    /// The file's other names in the system's directories and on `PATH`, if it has hard links.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    /// Without `argv[0]`, which the process chooses freely.
    pub arguments: Vec<String>,
    /// It is what the guard was given to run, and not something that this has started.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_command: bool,
    /// The values of [`Launch::secret_variables`] that its arguments hold. Policy reads them, and no record may.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Read,
    Write,
    Delete,
    List,
}

/// What has happened. Audit records store this form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Event {
    /// `id` numbers the programs of one exec from 1, and `parent` is the one that started this one, if that is known.
    /// Long arguments are cut short.
    Started {
        id: u64,
        parent: Option<u64>,
        pid: i32,
        path: String,
        arguments: Vec<String>,
    },
    /// Each path is reported once for each of these, with the first program that did it.
    Written {
        by: Option<u64>,
        path: String,
    },
    Deleted {
        by: Option<u64>,
        path: String,
    },
    /// What a written file held when the command was done with it.
    Hashed {
        path: String,
        bytes: u64,
        sha256: String,
    },
    /// Something that would go around the guard, which it refuses without asking: `what` is a phrase such as `mount`.
    Closed {
        by: Option<u64>,
        what: String,
    },
}
