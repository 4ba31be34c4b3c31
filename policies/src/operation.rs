//! What an agent asks for, in words that belong to no provider.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use sandgate_guard_protocol as guard;
use serde::{Deserialize, Serialize};

/// One thing that a call does. Audit records store this form, so its JSON only ever gains optional fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum Operation {
    CreateSandbox(CreateSandbox),
    Exec(Exec),
    RunCode {
        language: String,
        code: String,
    },
    /// Input to a running process. What a shell would run from it arrives as `Exec` operations beside this one.
    SendInput {
        bytes: u64,
    },
    /// `path` is as the caller wrote it; a relative one starts at `base`, or else at the home of `user`.
    File {
        access: Access,
        path: String,
        user: Option<String>,
        base: Option<String>,
        bytes: Option<u64>,
    },
    Connect(Connect),
    ExposePort {
        port: u16,
    },
    Snapshot,
    ManageSandbox {
        verb: String,
    },
    DeleteSandbox,
    /// Looks at one sandbox, or with no sandbox in the question, asks for a list of them.
    Inspect,
    ManageProvider {
        route: String,
        /// Set if the call touches only the agent's own things of this kind.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        own: Option<Own>,
    },
    /// What a process is about to do, as the guard asks it.
    Runtime(guard::Request),
    Disclose(Disclose),
}

/// What a provider keeps for the whole account, and the gateway can keep apart for each agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Own {
    Image,
    Volume,
}

impl Own {
    pub fn name(self) -> &'static str {
        match self {
            Self::Image => "image",
            Self::Volume => "volume",
        }
    }
}

/// What the scanner has found on its way out of a sandbox. It holds the findings' names, and never their values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Disclose {
    pub findings: BTreeSet<String>,
    pub channel: Channel,
    /// Where a request is going.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub host: String,
    /// A file's, or a request's without its query.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub path: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Channel {
    #[default]
    Output,
    File,
    Egress,
}

impl Disclose {
    pub const ACTION: &str = "disclose";
    /// Stands where a rule's id would, when no rule stops or masks the findings.
    pub const UNFORBIDDEN: &str = "sandgate.not-forbidden";
}

impl Channel {
    pub fn name(self) -> &'static str {
        match self {
            Self::Output => "output",
            Self::File => "file",
            Self::Egress => "egress",
        }
    }
}

impl std::fmt::Display for Disclose {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { findings, channel, host, path } = self;
        let findings = findings.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
        match channel {
            Channel::Output => write!(f, "{findings} in output"),
            Channel::File if path.is_empty() => write!(f, "{findings} in a file"),
            Channel::File => write!(f, "{findings} in {path}"),
            Channel::Egress => write!(f, "{findings} in a request to {host}{path}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CreateSandbox {
    pub template: String,
    /// The agent whose sandbox this template is a snapshot or fork of.
    pub template_owner: Option<String>,
    pub ttl_seconds: Option<u64>,
    pub cpus: Option<u64>,
    pub memory_mib: Option<u64>,
    pub gpu: Option<String>,
    /// How many, if there is a `gpu` and the call says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_count: Option<u64>,
    pub region: Option<String>,
    pub env_names: BTreeSet<String>,
    /// The agent asked for network access in so many words, rather than leaving the provider's default.
    pub wants_internet: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exec {
    pub command: Command,
    pub user: Option<String>,
    /// `None` is the user's home.
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
    /// The process gets a terminal, or a standard input that later calls write to.
    pub interactive: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Command {
    /// Text for a shell.
    Line(String),
    /// A program and its arguments, run with no shell.
    Argv(Vec<String>),
    /// Text that will be run but cannot be read, such as a terminal line edited with cursor keys.
    Opaque(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Access {
    Read,
    Write,
    Delete,
    List,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Connect {
    pub host: String,
    pub port: u16,
    pub scheme: Option<String>,
    pub method: Option<String>,
    pub path: Option<String>,
    /// The exec whose proxy credential opened this connection.
    pub exec: Option<ExecCause>,
}

/// The exec behind a connection.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExecCause {
    /// The id of the exec's audit record.
    pub id: String,
    /// Every program in its shell line: the proxy cannot tell which of them connects.
    pub programs: BTreeSet<String>,
}

impl Exec {
    /// A shell line, run by the default user in their home.
    pub fn line(line: impl Into<String>) -> Self {
        Self::new(Command::Line(line.into()))
    }

    pub fn new(command: Command) -> Self {
        Self { command, user: None, cwd: None, env: BTreeMap::new(), interactive: false }
    }
}

impl Command {
    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Line(text) | Self::Opaque(text) => text.into(),
            Self::Argv(argv) => argv.join(" ").into(),
        }
    }
}

impl Operation {
    /// Every action that needs a permit, which is all but `disclose`.
    pub const ACTIONS: [&'static str; 15] = [
        "createSandbox",
        "exec",
        "runCode",
        "sendInput",
        "readFile",
        "writeFile",
        "deleteFile",
        "listFiles",
        "connect",
        "exposePort",
        "snapshot",
        "manageSandbox",
        "deleteSandbox",
        "inspect",
        "manageProvider",
    ];

    /// The Cedar action's name.
    pub fn action(&self) -> &'static str {
        match self {
            Self::CreateSandbox(_) => "createSandbox",
            Self::Exec(_) => "exec",
            Self::RunCode { .. } => "runCode",
            Self::SendInput { .. } => "sendInput",
            Self::File { access, .. } => access.action(),
            Self::Connect(_) => "connect",
            Self::ExposePort { .. } => "exposePort",
            Self::Snapshot => "snapshot",
            Self::ManageSandbox { .. } => "manageSandbox",
            Self::DeleteSandbox => "deleteSandbox",
            Self::Inspect => "inspect",
            Self::Disclose(_) => Disclose::ACTION,
            Self::ManageProvider { .. } => "manageProvider",
            Self::Runtime(guard::Request::Exec { .. }) => "exec",
            Self::Runtime(guard::Request::File { access, .. }) => Access::from(*access).action(),
        }
    }

    /// A call is named by its first operation. One input to a shell can hold several lines.
    pub fn summary_of(operations: &[Self]) -> String {
        match operations {
            [Self::Exec(_), ..] => {
                let execs = operations.iter().filter(|other| other.action() == "exec");
                execs.map(Self::summary).collect::<Vec<_>>().join("\n")
            }
            _ => operations.first().map(Self::summary).unwrap_or_default(),
        }
    }

    /// What was asked for, in a few words for a person.
    pub fn summary(&self) -> String {
        match self {
            Self::CreateSandbox(create) => create.template.clone(),
            Self::Exec(Exec { command: Command::Argv(argv), .. }) => quoted(argv),
            Self::Exec(exec) => exec.command.text().into_owned(),
            Self::RunCode { code, .. } => code.clone(),
            Self::SendInput { bytes } => format!("{bytes} bytes"),
            Self::File { path, .. } | Self::Runtime(guard::Request::File { path, .. }) => path.clone(),
            Self::Runtime(guard::Request::Exec { program, .. }) => {
                quoted(program.paths.first().into_iter().chain(&program.arguments))
            }
            Self::Connect(connect) => format!("{}:{}", connect.host, connect.port),
            Self::ExposePort { port } => format!("port {port}"),
            Self::ManageSandbox { verb } => verb.clone(),
            Self::Disclose(disclose) => disclose.to_string(),
            Self::ManageProvider { route, .. } => route.clone(),
            Self::Snapshot | Self::DeleteSandbox | Self::Inspect => String::new(),
        }
    }
}

/// Words as a shell line, so that `echo 'a; b'` does not read as two commands.
fn quoted<'a>(words: impl IntoIterator<Item = &'a String>) -> String {
    words.into_iter().map(|word| crate::shell::quote(word)).collect::<Vec<_>>().join(" ")
}

impl From<guard::Access> for Access {
    fn from(access: guard::Access) -> Self {
        match access {
            guard::Access::Read => Self::Read,
            guard::Access::Write => Self::Write,
            guard::Access::Delete => Self::Delete,
            guard::Access::List => Self::List,
        }
    }
}

impl From<Access> for guard::Access {
    fn from(access: Access) -> Self {
        match access {
            Access::Read => Self::Read,
            Access::Write => Self::Write,
            Access::Delete => Self::Delete,
            Access::List => Self::List,
        }
    }
}

impl Access {
    pub fn action(self) -> &'static str {
        match self {
            Self::Read => "readFile",
            Self::Write => "writeFile",
            Self::Delete => "deleteFile",
            Self::List => "listFiles",
        }
    }
}
