//! Turns each operation into the requests that policies are written about.

use std::collections::BTreeSet;

use smol_str::SmolStr;

use super::cedar::{ContextBuilder, Facts, Resource};
use super::decide::{Needs, Tally};
use super::{PolicySet, guess};
use crate::shell::{self, Account, Depth, FileUse, Fuel, Hint, Run, ShellEffect, Tool};
use crate::{Access, Connect, Exec, Host, Operation, Question, Sandbox, path};

/// A rule on `context.line` reads the whole line once for each command, which must not grow without bound.
const MAX_LINE_BYTES_READ: usize = 64 << 20;

/// Puts one question's requests to the rules. An `Err` is why a request could not be evaluated.
pub struct Decider<'a> {
    pub set: &'a PolicySet,
    pub facts: Facts<'a>,
    pub tally: &'a mut Tally,
    pub fuel: Fuel,
}

/// How an exec or file request came to be known.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// A provider's file call.
    Call,
    /// A command names it.
    Command,
    /// The guard sees it.
    Runtime,
}

impl Stage {
    pub fn name(self) -> &'static str {
        match self {
            Self::Call => "call",
            Self::Command => "command",
            Self::Runtime => "runtime",
        }
    }
}

impl PolicySet {
    /// Whether a word of one of its commands comes from a variable or a substitution, or cannot be read.
    pub fn is_computed(&self, question: &Question) -> bool {
        let home = question.sandbox.as_ref().map_or(Sandbox::DEFAULT_HOME, |sandbox| &sandbox.home);
        question.operations.iter().any(|operation| {
            let Operation::Exec(exec) = operation else { return false };
            let (account, exec) = (Account::new(home, exec.user.as_deref()), Exec { env: [].into(), ..exec.clone() });
            let is_computed = |effect: &ShellEffect| match effect {
                ShellEffect::Run(run) => run.computed,
                ShellEffect::File(file) => file.computed,
                _ => false,
            };
            let reading = shell::read(&exec, &account, &self.programs, &mut Fuel::default());
            reading.map_or(true, |reading| reading.effects.iter().any(|effect| is_computed(effect)))
        })
    }
}

impl<'a> Decider<'a> {
    pub fn operation(&mut self, operation: &Operation) -> Result<(), String> {
        let context = self.facts.context();
        let (resource, context) = match operation {
            Operation::Exec(exec) => return self.exec(exec),
            Operation::Runtime(request) => return self.runtime(request),
            Operation::Disclose(disclose) => return self.disclose(disclose),
            Operation::RunCode { language, code } => return self.code(language, code),
            Operation::Connect(connect) => {
                let programs = connect.exec.as_ref().map(|exec| exec.programs.clone());
                return self.connect(connect, &programs.unwrap_or_default(), "proxy");
            }
            Operation::File { access, path, user, base, bytes } => {
                if path.contains('\0') {
                    return Err("the path holds a NUL".into());
                }
                let account = Account::new(&self.facts.sandbox.home, user.as_deref());
                let path = account.resolve(&account.directory(base.as_deref()), path);
                // Providers delete a directory with all that it holds.
                let depth = if *access == Access::Delete { Depth::Everything } else { Depth::Itself };
                let (access, by) = (*access, Tool::default());
                let file = FileUse { access, path, depth, glob: false, computed: false, by, hint: None };
                return self.file(&file, *bytes, Stage::Call);
            }
            Operation::CreateSandbox(create) => {
                let context = context
                    .number("ttl_seconds", create.ttl_seconds)
                    .number("cpus", create.cpus)
                    .number("memory_mib", create.memory_mib)
                    .set("gpu", create.gpu.as_deref().unwrap_or(""))
                    .set("region", create.region.as_deref().unwrap_or(""))
                    .strings("env_names", &create.env_names)
                    .set("wants_internet", create.wants_internet);
                (Resource::Template(create), context)
            }
            Operation::SendInput { bytes } => {
                (Resource::Sandbox, context.number("bytes", Some(*bytes)).set("guarded", self.facts.question.guarded))
            }
            Operation::ExposePort { port } => (Resource::Sandbox, context.set("port", i64::from(*port))),
            Operation::ManageSandbox { verb } => (Resource::Sandbox, context.set("verb", verb.as_str())),
            Operation::ManageProvider { route, own } => {
                (Resource::Provider, context.set("route", route.as_str()).set("own", own.map_or("", crate::Own::name)))
            }
            Operation::Snapshot | Operation::DeleteSandbox | Operation::Inspect => (Resource::Sandbox, context),
        };
        self.evaluate(operation.action(), &operation.summary(), resource, context)
    }

    fn exec(&mut self, exec: &Exec) -> Result<(), String> {
        let account = Account::new(&self.facts.sandbox.home, exec.user.as_deref());
        let reading =
            shell::read(exec, &account, &self.set.programs, &mut self.fuel).map_err(|limit| limit.to_string())?;
        self.tally.opens_shell |= reading.opens_shell;

        let line = SmolStr::new(if self.set.reads.contains("line") { exec.command.text() } else { "".into() });
        if line.len().saturating_mul(reading.effects.len()) > MAX_LINE_BYTES_READ {
            return Err("the line has too many commands for rules that read `context.line`; send it in parts".into());
        }
        // A command reads its files before it sends them, so a mark that a file leaves counts for the hosts beside it.
        let mut effects: Vec<_> = reading.effects.iter().collect();
        for command in
            effects.split_mut(|effect| matches!(effect.as_ref(), ShellEffect::Run(_))).filter(|_| self.set.has_marks())
        {
            command.sort_by_key(|effect| matches!(effect.as_ref(), ShellEffect::Connect { .. }));
        }
        effects.into_iter().try_for_each(|effect| match effect.as_ref() {
            ShellEffect::Run(run) => self.run(run, &line, exec.interactive),
            ShellEffect::File(file) => self.file(file, None, Stage::Command),
            ShellEffect::Code { language, code } => self.code(language, code),
            ShellEffect::Connect { host, port, scheme, program } => {
                let connect =
                    Connect { host: host.clone(), port: *port, scheme: Some(scheme.clone()), ..Connect::default() };
                self.connect(&connect, &BTreeSet::from([program.clone()]), "command")
            }
        })
    }

    fn run(&mut self, run: &Run, line: &SmolStr, interactive: bool) -> Result<(), String> {
        if !run.program.is_empty() {
            self.tally.programs.insert(run.program.clone());
        }
        let context = self.exec_context(run, line, interactive, Stage::Command);
        self.tally.hint.clone_from(&run.opaque);
        self.evaluate("exec", &run.command, Resource::Sandbox, context)?;
        self.tally.place(&run.cwd, &run.user);
        self.name_family(run);
        Ok(())
    }

    pub(super) fn exec_context(
        &self,
        run: &Run,
        line: &SmolStr,
        interactive: bool,
        stage: Stage,
    ) -> ContextBuilder<'a> {
        let reads = |name| self.set.reads.contains(name);
        (self.facts.context())
            .set("tool", run.tool.as_str())
            .strings("subcommands", &if reads("subcommands") { run.subcommands() } else { BTreeSet::new() })
            .set("text", if reads("text") { run.text() } else { String::new() })
            .strings("statements", &run.statements)
            .set("line", line.clone())
            .set("command", run.command.as_str())
            .set("program", run.program.as_str())
            .set("program_path", run.program_path.as_str())
            .strings("args", &run.args)
            .strings("flags", &run.flags)
            .set("subcommand", run.subcommand.as_str())
            .set("user", run.user.as_str())
            .set("cwd", run.cwd.as_str())
            .strings("env_names", &run.env_names)
            .set("piped_from", run.piped_from.as_str())
            .strings("fed_by", &run.fed_by)
            .set("runs_input", run.runs_input)
            .set("computed", run.computed)
            .set("opaque", run.opaque.is_some())
            .set("interactive", interactive)
            .set("stage", stage.name())
            .set("guarded", self.facts.question.guarded)
    }

    pub(super) fn name_family(&mut self, run: &Run) {
        self.tally.name_family(|| {
            let program = if run.program_path.is_empty() { &run.program } else { &run.program_path };
            let family = format!("running {program} {}", run.subcommand);
            (run.opaque.is_none() && !run.computed).then(|| family.trim_end().to_owned())
        });
    }

    fn code(&mut self, language: &str, code: &str) -> Result<(), String> {
        let context = self
            .facts
            .context()
            .set("language", language)
            .set("code", code)
            .set("guarded", self.facts.question.guarded);
        self.evaluate("runCode", code, Resource::Sandbox, context)
    }

    fn file(&mut self, file: &FileUse, bytes: Option<u64>, stage: Stage) -> Result<(), String> {
        let action = file.access.action();
        let rules = self.set.rules_for(&self.facts.question.agent, action);
        let guesses = guess::paths(file, &rules, &self.facts.sandbox.home);
        std::iter::once(&file.path).chain(&guesses).try_for_each(|path| {
            let is_by_glob = file.glob && !file.computed && !path.starts_with(&file.path);
            self.tally.hint = file.hint.clone().or_else(|| is_by_glob.then(|| Hint::glob(&file.path)));
            let context = self.file_context(path, &file.by, stage).number("bytes", bytes);
            self.evaluate(action, path, Resource::Sandbox, context.set("computed", file.computed || file.glob))
        })
    }

    pub(super) fn file_context(&self, path: &str, by: &Tool, stage: Stage) -> ContextBuilder<'a> {
        (self.facts.context())
            .set("path", path)
            .number("bytes", None)
            .set("computed", false)
            .set("program", by.program.as_str())
            .set("program_path", by.program_path.as_str())
            .set("stage", stage.name())
            .set("guarded", self.facts.question.guarded)
    }

    fn connect(&mut self, connect: &Connect, programs: &BTreeSet<String>, stage: &str) -> Result<(), String> {
        let host = match Host::parse(&connect.host) {
            Ok(host) => host,
            // A host that a command computes is in no domain and no list, so only a rule for all hosts allows it.
            Err(_) if stage == "command" => Host::Name(shell::UNKNOWN_HOST.into()),
            Err(error) => return Err(error.to_string()),
        };
        let lists: Vec<_> = self.set.allowlists.covering(&host, connect.port).into_iter().collect();
        let part = crate::HostPattern::new((&host).into(), Some(connect.port)).to_string();
        let target = connect.path.as_deref().unwrap_or("");
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        path::url_readings(path).into_iter().try_for_each(|path| {
            let context = (self.facts.context())
                .set("port", i64::from(connect.port))
                .set("scheme", connect.scheme.as_deref().unwrap_or("").to_ascii_lowercase())
                .set("method", connect.method.as_deref().unwrap_or("").to_ascii_uppercase())
                .set("path", path.as_str())
                .set("query", percent_encoding::percent_decode_str(query).decode_utf8_lossy().as_ref())
                .sandbox("sandbox", &self.facts)
                .strings("programs", programs)
                .set("stage", stage);
            self.evaluate("connect", &format!("{part}{path}"), Resource::Host(&host, lists.clone()), context)?;
            self.tally.name_family(|| Host::parse(&connect.host).ok().map(|host| format!("reaching {host}")));
            Ok(())
        })
    }

    pub(super) fn evaluate(
        &mut self,
        action: &'static str,
        part: &str,
        resource: Resource,
        context: ContextBuilder,
    ) -> Result<(), String> {
        let query = self.facts.query(action, resource, context)?;
        let rules = self.set.rules_for(&self.facts.question.agent, action);
        self.tally.add(action, part, &query, &rules, self.facts.question, Needs::Permit);
        self.facts.mark(&self.tally.marks)
    }
}
