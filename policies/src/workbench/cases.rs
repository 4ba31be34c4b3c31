//! Runs a policy directory's `tests/*.toml`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use sandgate_guard_protocol::{Program, Request};
use serde::{Deserialize, Serialize};
use toml::Spanned;

use crate::error::{File, did_you_mean};
use crate::host::split_port;
use crate::shell::Account;
use crate::{
    Access, Agent, Connect, CreateSandbox, Decision, Exec, ExecCause, LoadError, Operation, PolicySet, Question, Risk,
    Sandbox, Verdict, layout, time,
};

/// Who asks, unless a test or a check says otherwise.
pub const DEMO_AGENT: &str = "spiffe://sandgate.dev/agent/demo";

pub struct TestRun {
    pub results: Vec<TestResult>,
    /// The ids of the directory's own rules that decided no test's request.
    pub uncovered: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct TestResult {
    pub file: String,
    pub line: usize,
    pub name: String,
    pub failure: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tests {
    #[serde(default)]
    test: Vec<Spanned<Case>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Case {
    name: Option<String>,
    expect: Option<String>,
    rule: Option<String>,

    exec: Many,
    read: Many,
    write: Many,
    delete: Many,
    list: Many,
    connect: Many,
    code: Many,
    create: Many,
    action: Many,
    findings: Many,

    agent: Option<String>,
    person: Option<String>,
    groups: Option<BTreeSet<String>>,
    risk: Option<Risk>,
    tags: Option<BTreeMap<String, String>>,
    /// Of the sandbox, or of the template to create one from.
    owner: Option<String>,
    owner_groups: Option<BTreeSet<String>>,
    provider: Option<String>,
    template: String,
    marks: BTreeSet<String>,
    approved: bool,
    guarded: bool,
    /// The execs and files are as the guard would see them.
    runtime: bool,
    /// At run time, the program that uses the files, and its arguments.
    by: String,
    now: Option<toml::Value>,
    source_ip: Option<IpAddr>,

    user: Option<String>,
    cwd: Option<String>,
    env: BTreeMap<String, String>,
    language: Option<String>,
    method: Option<String>,
    path: Option<String>,
    programs: BTreeSet<String>,
    channel: crate::Channel,
    host: String,
    port: u16,
    verb: String,
    route: String,
    own: Option<crate::Own>,
    cpus: Option<u64>,
    memory_mib: Option<u64>,
    ttl_seconds: Option<u64>,
    gpu: Option<String>,
}

/// Each string is a test of its own.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Many {
    One(String),
    List(Vec<String>),
}

/// A test that names one of the `registered` agents, or a member of a fleet among them, asks as that agent.
pub fn run_tests(set: &PolicySet, registered: &[Agent]) -> Result<TestRun, LoadError> {
    let (mut results, mut covered) = (Vec::new(), BTreeSet::new());
    let ids = || set.rules().iter().map(|rule| &*rule.id).chain(set.exceptions().iter().map(|it| &*it.id));
    let files = set.sources().files().filter(|(name, _)| layout::is_test(name));
    for file in files.map(|(name, text)| File::new(name, text)) {
        for case in file.toml::<Tests>()?.test {
            let (span, case) = (case.span(), case.into_inner());
            let refuse = |message: String| file.problem(span.clone(), message);
            let expected = case.expected().map_err(refuse)?;
            if let Some(id) = case.rule.as_ref().filter(|id| ids().all(|known| known != *id)) {
                let help = did_you_mean(id, ids());
                return Err(refuse(format!("there is no rule `{id}`")).with_help(help).into());
            }
            let mut groups = case.groups.iter().chain(&case.owner_groups).flatten();
            if let Some((message, help)) = groups.find_map(|group| set.organisation.undeclared(group)) {
                return Err(refuse(message).with_help(help).into());
            }
            let agent = Arc::new(case.agent(set, file.name, registered).map_err(refuse)?);
            for operation in case.operations().map_err(refuse)? {
                let what = format!("{} {}", operation.action(), operation.summary());
                let decision = set.decide(&case.question(set, &agent, registered, operation).map_err(refuse)?);
                covered.extend(
                    decision.requests.iter().flat_map(|request| &request.policies).chain(&decision.shadowed).cloned(),
                );
                let marking = set
                    .rules()
                    .iter()
                    .filter(|rule| rule.mark.as_ref().is_some_and(|mark| decision.marks.contains(mark)));
                covered.extend(marking.map(|rule| rule.id.clone()));
                results.push(TestResult {
                    file: file.name.into(),
                    line: file.line_of(span.start),
                    name: case
                        .name
                        .as_ref()
                        .map_or_else(|| what.trim().into(), |name| format!("{name}: {}", what.trim())),
                    failure: case.failure(expected, &decision),
                });
            }
        }
    }
    let own_rules = set.rules().iter().filter(|rule| !rule.is_shipped());
    Ok(TestRun {
        results,
        uncovered: own_rules.map(|rule| rule.id.clone()).filter(|id| !covered.contains(id)).collect(),
    })
}

impl Case {
    fn expected(&self) -> Result<Verdict, String> {
        let typed = self.expect.as_deref().unwrap_or("").trim();
        let verdicts = [Verdict::Allow, Verdict::Ask, Verdict::Deny];
        let found = verdicts.into_iter().find(|verdict| typed.eq_ignore_ascii_case(&verdict.to_string()));
        found.ok_or_else(|| "a test needs `expect`: \"allow\", \"ask\" or \"deny\"".into())
    }

    fn operations(&self) -> Result<Vec<Operation>, String> {
        let mut operations = Vec::new();
        for line in self.exec.all() {
            let (user, cwd, env) = (self.user.clone(), self.cwd.clone(), self.env.clone());
            operations.push(Operation::Exec(Exec { user, cwd, env, ..Exec::line(line) }));
        }
        let files = [
            (Access::Read, &self.read),
            (Access::Write, &self.write),
            (Access::Delete, &self.delete),
            (Access::List, &self.list),
        ];
        for (access, path) in
            files.into_iter().flat_map(|(access, paths)| paths.all().iter().map(move |path| (access, path)))
        {
            operations.push(Operation::File {
                access,
                path: path.clone(),
                user: self.user.clone(),
                base: self.cwd.clone(),
                bytes: None,
            });
        }
        for target in self.connect.all() {
            let (host, port) = split_port(target);
            operations.push(Operation::Connect(Connect {
                host: host.into(),
                port: port
                    .unwrap_or("443")
                    .parse()
                    .map_err(|_| format!("`{target}` is not a host with an optional port"))?,
                scheme: None,
                method: self.method.clone(),
                path: self.path.clone(),
                exec: Some(ExecCause { id: String::new(), programs: self.programs.clone() }),
            }));
        }
        for code in self.code.all() {
            operations.push(Operation::RunCode {
                language: self.language.clone().unwrap_or("python".into()),
                code: code.clone(),
            });
        }
        for template in self.create.all() {
            operations.push(Operation::CreateSandbox(CreateSandbox {
                template: template.clone(),
                template_owner: self.owner.clone(),
                ttl_seconds: self.ttl_seconds,
                cpus: self.cpus,
                memory_mib: self.memory_mib,
                gpu: self.gpu.clone(),
                env_names: self.env.keys().cloned().collect(),
                ..CreateSandbox::default()
            }));
        }
        for finding in self.findings.all() {
            let (channel, host, path) = (self.channel, self.host.clone(), self.path.clone().unwrap_or_default());
            operations.push(Operation::Disclose(crate::Disclose {
                findings: [finding.clone()].into(),
                channel,
                host,
                path,
            }));
        }
        for action in self.action.all() {
            operations.push(self.other_operation(action)?);
        }
        if operations.is_empty() {
            return Err(
                "a test needs one of exec, read, write, delete, list, connect, code, create, findings or action".into(),
            );
        }
        if self.runtime {
            operations.into_iter().map(|operation| self.at_run_time(operation)).collect()
        } else {
            Ok(operations)
        }
    }

    fn at_run_time(&self, operation: Operation) -> Result<Operation, String> {
        let account = Account::new(Sandbox::DEFAULT_HOME, self.user.as_deref());
        let cwd = account.directory(self.cwd.as_deref());
        let program = |command: &str| {
            let mut words = command.split_whitespace().map(str::to_owned);
            let path = |name: String| {
                if name.contains('/') { account.resolve(&cwd, &name) } else { format!("/usr/bin/{name}") }
            };
            Program { paths: Vec::from_iter(words.next().map(path)), arguments: words.collect(), ..Program::default() }
        };
        Ok(Operation::Runtime(match operation {
            Operation::Exec(exec) => {
                let user = self.user.clone().unwrap_or("user".into());
                Request::Exec { program: program(&exec.command.text()), cwd: cwd.clone(), user }
            }
            Operation::File { access, path, .. } => {
                Request::File { access: access.into(), path: account.resolve(&cwd, &path), by: program(&self.by) }
            }
            _ => return Err("with `runtime`, a test can have only exec, read, write, delete and list".into()),
        }))
    }

    fn other_operation(&self, action: &str) -> Result<Operation, String> {
        let operations = [
            Operation::SendInput { bytes: 1 },
            Operation::ExposePort { port: self.port },
            Operation::Snapshot,
            Operation::ManageSandbox { verb: self.verb.clone() },
            Operation::DeleteSandbox,
            Operation::Inspect,
            Operation::ManageProvider { route: self.route.clone(), own: self.own },
        ];
        let found = operations.iter().find(|operation| operation.action() == action).cloned();
        found.ok_or_else(|| {
            let names: Vec<_> = operations.iter().map(Operation::action).collect();
            format!("`action` is one of {}, not `{action}`", names.join(", "))
        })
    }

    /// What the test says of its agent comes first, then what is registered, and then the team whose test it is.
    fn agent(&self, set: &PolicySet, file: &str, registered: &[Agent]) -> Result<Agent, String> {
        let id = self.agent.as_deref().unwrap_or(DEMO_AGENT);
        let known = match self.agent.as_ref().and_then(|id| enrolled(registered, id)) {
            Some(known) => known,
            // A test of a misspelt agent would pass whenever it expects a refusal.
            None if self.agent.is_some()
                && self.groups.is_none()
                && set.declares_groups()
                && !registered.is_empty() =>
            {
                return Err(format!("`{id}` is not among the agents; correct it, or give the test `groups`"));
            }
            None => {
                let groups = set.organisation.team_of(file).map(str::to_owned).into_iter().collect();
                Agent { id: id.to_owned(), groups, ..Agent::default() }
            }
        };
        Ok(Agent {
            groups: self.groups.clone().unwrap_or(known.groups),
            risk: self.risk.unwrap_or(known.risk),
            tags: self.tags.clone().unwrap_or(known.tags),
            ..known
        })
    }

    fn question(
        &self,
        set: &PolicySet,
        agent: &Arc<Agent>,
        registered: &[Agent],
        operation: Operation,
    ) -> Result<Question, String> {
        let id = self.owner.clone().unwrap_or(agent.id.clone());
        let known = enrolled(registered, &id).unwrap_or(Agent { id, ..Agent::default() });
        let owner = Agent { groups: self.owner_groups.clone().unwrap_or(known.groups), ..known };
        let sandbox = Sandbox {
            owner: owner.id.clone(),
            template: self.template.clone(),
            marks: self.marks.clone(),
            home: Sandbox::DEFAULT_HOME.into(),
            ..Sandbox::default()
        };
        let usual = Question::new(Arc::clone(agent), vec![operation]);
        let now = self.now.as_ref().map_or(Some(usual.now), |now| time::from_toml(now, &set.organisation.zone));
        Ok(Question {
            provider: self.provider.clone().unwrap_or(usual.provider.clone()),
            sandbox: Some(Arc::new(sandbox)),
            owner: Some(Arc::new(owner)),
            now: now.ok_or("`now` is a date and time, as in 2030-01-31T09:00:00")?,
            source_ip: self.source_ip.unwrap_or(usual.source_ip),
            approved: self.approved,
            guarded: self.guarded || self.runtime,
            person: self.person.clone(),
            ..usual
        })
    }

    fn failure(&self, expected: Verdict, decision: &Decision) -> Option<String> {
        let by = decision.reason.clone().unwrap_or_else(|| format!("permitted by {}", decision.policies.join(", ")));
        if decision.verdict != expected {
            return Some(format!("expected {expected}, got {}: {by}", decision.verdict));
        }
        let missing =
            self.rule.as_ref().filter(|id| !decision.policies.contains(id) && !decision.shadowed.contains(id));
        missing.map(|id| format!("expected rule {id} to decide, but: {by}"))
    }
}

/// The agent with this id, by its own entry or its nearest fleet's.
fn enrolled(registered: &[Agent], id: &str) -> Option<Agent> {
    let agent = Agent { id: id.to_owned(), ..Agent::default() };
    let entries = registered.iter().filter(|entry| agent.is_among(std::slice::from_ref(&entry.id), &BTreeSet::new()));
    let nearest = entries.max_by_key(|entry| (entry.id == id, entry.id.len()))?;
    Some(Agent { id: agent.id, ..nearest.clone() })
}

impl Many {
    fn all(&self) -> &[String] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::List(list) => list,
        }
    }
}

impl Default for Many {
    fn default() -> Self {
        Self::List(Vec::new())
    }
}
