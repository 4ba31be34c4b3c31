//! Drafts the narrowest readable policy that allows what one agent or group has done.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use sandgate_guard_protocol::Request;

use crate::engine::floor;
use crate::shell::{self, Account, Fuel, Programs, ShellEffect, UNKNOWN_HOST};
use crate::{Access, Host, HostPattern, LoadError, Operation, Question, Sandbox};

/// Cedar limits how deep a chain of `||` may be, so longer ones become several rules.
const CONDITIONS_PER_RULE: usize = 40;

pub struct Draft {
    /// The scope of its rules.
    principal: String,
    name: String,
    programs: Programs,
    /// By (action, owner of the sandbox if that is another agent).
    needs: BTreeMap<(&'static str, Option<String>), Needs>,
    hosts: BTreeSet<HostPattern>,
}

/// One of these must hold.
#[derive(Default)]
struct Needs {
    /// Strings that an attribute may equal, by the rest of their condition and the attribute.
    values: BTreeMap<(String, &'static str), BTreeSet<String>>,
    conditions: BTreeSet<String>,
}

impl Draft {
    pub fn new(agent: &str) -> Result<Self, LoadError> {
        Self::of(format!("principal == Agent::{}", quote(agent)), agent.splitn(4, '/').last().unwrap_or(""))
    }

    pub fn for_group(group: &str) -> Result<Self, LoadError> {
        Self::of(format!("principal in Group::{}", quote(group)), group)
    }

    fn of(principal: String, name: &str) -> Result<Self, LoadError> {
        Ok(Self {
            principal,
            name: name.replace(|c: char| !c.is_ascii_alphanumeric(), "-"),
            programs: Programs::load(None)?,
            needs: BTreeMap::new(),
            hosts: BTreeSet::new(),
        })
    }

    /// Widens the draft to allow this question.
    pub fn allow(&mut self, question: &Question) {
        let home = question.sandbox.as_ref().map_or(Sandbox::DEFAULT_HOME, |sandbox| &sandbox.home);
        let owner =
            question.sandbox.as_ref().map(|sandbox| sandbox.owner.clone()).filter(|owner| *owner != question.agent.id);
        for operation in &question.operations {
            let action = operation.action();
            match operation {
                Operation::Exec(exec) => {
                    let reading = shell::read(
                        exec,
                        &Account::new(home, exec.user.as_deref()),
                        &self.programs,
                        &mut Fuel::default(),
                    );
                    for effect in reading.iter().flat_map(|reading| &reading.effects) {
                        self.effect(effect, &owner);
                    }
                }
                Operation::File { path, user, base, .. } => {
                    let account = Account::new(home, user.as_deref());
                    self.needs(action, &owner).path(&account.resolve(&account.directory(base.as_deref()), path));
                }
                Operation::Runtime(request) => self.runtime(request, &owner),
                Operation::Disclose(_) => {}
                Operation::Connect(connect) => self.connect(&connect.host, connect.port, false),
                Operation::CreateSandbox(create) => {
                    self.needs(action, &None).value("", "resource.name", &create.template)
                }
                Operation::RunCode { language, .. } => {
                    self.needs(action, &owner).value("", "context.language", language)
                }
                Operation::ManageSandbox { verb } => self.needs(action, &owner).value("", "context.verb", verb),
                // A rule for the route would let the agent act for the whole account.
                Operation::ManageProvider { own: Some(own), .. } => {
                    self.needs(action, &None).value("", "context.own", own.name())
                }
                Operation::ManageProvider { route, .. } => self.needs(action, &None).value("", "context.route", route),
                Operation::ExposePort { port } => {
                    self.needs(action, &owner).conditions.extend([format!("context.port == {port}")])
                }
                Operation::SendInput { .. } | Operation::Snapshot | Operation::DeleteSandbox | Operation::Inspect => {
                    self.needs(action, &owner);
                }
            }
        }
    }

    /// What the floor holds needs no permit.
    fn runtime(&mut self, request: &Request, owner: &Option<String>) {
        match request {
            Request::Exec { program, cwd, user } => {
                let Some(path) = shell::main_path(program).filter(|path| !floor::has_program(path)) else { return };
                let run = self.programs.started(path, &program.arguments, cwd, user);
                self.effect(&ShellEffect::Run(Box::new(run)), owner);
                for path in self.programs.to_delete(path, &program.arguments, cwd) {
                    self.needs("deleteFile", owner).path(&path);
                }
            }
            Request::File { access, path, .. } => {
                let access = Access::from(*access);
                if !floor::has_file(access, path) {
                    self.needs(access.action(), owner).path(path);
                }
            }
        }
    }

    /// The text of a `.cedar` file.
    pub fn policy(&self) -> String {
        let mut text = String::from("// Drafted from what was done. Review it, and keep your forbids beside it.\n");
        for (number, ((action, owner), needs)) in self.needs.iter().enumerate() {
            let conditions = needs.conditions();
            let groups: Vec<_> =
                if conditions.is_empty() { vec![&[][..]] } else { conditions.chunks(CONDITIONS_PER_RULE).collect() };
            for (part, group) in groups.into_iter().enumerate() {
                let suffix = if owner.is_none() && part == 0 { String::new() } else { format!("-{number}-{part}") };
                let id = quote(&format!("{}-{action}{suffix}", self.name()));
                let _ =
                    write!(text, "\n@id({id})\npermit ({}, action == Action::\"{action}\", resource)", self.principal);
                if !matches!(*action, "createSandbox" | "connect" | "manageProvider") {
                    let owner = owner.as_ref().map_or("principal".into(), |owner| format!("Agent::{}", quote(owner)));
                    let _ = write!(text, "\nwhen {{ resource.owner == {owner} }}");
                }
                if !group.is_empty() {
                    let _ = write!(text, "\nwhen {{\n  {}\n}}", group.join(" ||\n  "));
                }
                text.push_str(";\n");
            }
        }
        text
    }

    /// The text of `allowlists.toml`, if the agent reached any host.
    pub fn allowlists(&self) -> Option<String> {
        let hosts: String = self.hosts.iter().map(|host| format!("  \"{host}\",\n")).collect();
        (!hosts.is_empty()).then(|| format!("[{}]\nhosts = [\n{hosts}]\n", self.name()))
    }

    /// A name for its rules, list and file: the group's, or the path of the agent's id.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn effect(&mut self, effect: &ShellEffect, owner: &Option<String>) {
        match effect {
            ShellEffect::File(file) => self.needs(file.access.action(), owner).path(&file.path),
            ShellEffect::Code { language, .. } => self.needs("runCode", owner).value("", "context.language", language),
            ShellEffect::Connect { host, port, .. } => self.connect(host, *port, true),
            ShellEffect::Run(run) => {
                let has_subcommands = self.programs.get(&run.program).is_some() && !run.subcommand.is_empty();
                let readable = if run.opaque.is_some() { "context.opaque && " } else { "!context.opaque && " };
                let start = format!("{readable}context.program_path == {} && ", quote(&run.program_path));
                let needs = self.needs("exec", owner);
                match has_subcommands {
                    true => needs.value(
                        &format!("{start}context.program == {} && ", quote(&run.program)),
                        "context.subcommand",
                        &run.subcommand,
                    ),
                    false => needs.value(&start, "context.program", &run.program),
                }
            }
        }
    }

    fn connect(&mut self, host: &str, port: u16, is_in_command: bool) {
        let host = Host::parse(host).ok();
        // Listing the sandbox's own address would let the egress proxy dial the gateway's.
        let is_own = |host: &Host| match host {
            Host::Name(name) => name == "localhost",
            Host::Address(address) => address.is_loopback() || address.is_unspecified(),
        };
        let condition = match host {
            Some(host) if !(is_in_command && (port == 0 || is_own(&host))) => {
                self.hosts.insert(HostPattern::new((&host).into(), Some(port).filter(|&port| port != 0)));
                format!("resource in Allowlist::\"{}\"", self.name())
            }
            host => {
                let host = host.map_or(UNKNOWN_HOST.into(), |host| host.to_string());
                format!("(context.stage == \"command\" && resource == Host::{})", quote(&host))
            }
        };
        self.needs("connect", &None).conditions.insert(condition);
    }

    fn needs(&mut self, action: &'static str, owner: &Option<String>) -> &mut Needs {
        self.needs.entry((action, owner.clone())).or_default()
    }
}

impl Needs {
    fn value(&mut self, start: &str, attribute: &'static str, value: &str) {
        self.values.entry((start.into(), attribute)).or_default().insert(value.into());
    }

    /// A file stands for its directory, unless that is the root, a home or a system directory.
    fn path(&mut self, path: &str) {
        let directory = path.rsplit_once('/').map_or("", |(directory, _)| directory);
        let is_broad = matches!(directory, "" | "/etc" | "/home" | "/root" | "/usr" | "/var" | "/dev" | "/proc")
            || directory.rsplit_once('/').is_some_and(|(above, _)| above == "/home");
        match is_broad {
            true => self.value("", "context.path", path),
            false => drop(self.conditions.insert(format!(
                "context.path like \"{}/*\"",
                directory.escape_debug().to_string().replace('*', "\\*")
            ))),
        }
    }

    fn conditions(&self) -> Vec<String> {
        let lists = self.values.iter().map(|((start, attribute), values)| {
            let values: Vec<_> = values.iter().map(|value| quote(value)).collect();
            format!("({start}[{}].contains({attribute}))", values.join(", "))
        });
        // A directory is covered by one above it.
        let is_covered = |condition: &&String| {
            let mut above = condition.match_indices('/').filter_map(|(at, _)| condition.get(..at));
            above.any(|above| self.conditions.get(&format!("{above}/*\"")).is_some_and(|other| other != *condition))
        };
        lists.chain(self.conditions.iter().filter(|condition| !is_covered(condition)).cloned()).collect()
    }
}

/// Cedar's strings have Rust's escapes.
fn quote(text: &str) -> String {
    format!("\"{}\"", text.escape_debug())
}
