//! The engine through its public API. Commands are only decided, except the harmless ones in `against_bash`.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic)]

mod against_bash;
mod against_cedar;
mod commands;
mod decisions;
mod everyday;
mod exceptions;
mod hosts;
mod limits;
mod loading;
mod packs;
mod reach;
mod runtime;
mod slips;
mod suggest;
mod teams;
mod terminal;
mod watch;

use std::sync::Arc;

use sandgate_policies::{Agent, Decision, Exec, LoadError, Operation, PolicySet, Question, Sources};

/// Everything is allowed but the program `banned`, opaque commands, `git push`, `rm -rf`, one directory and most hosts.
const PROBE: &str = r#"
    @id("all") permit (principal, action, resource);
    @id("banned") forbid (principal, action == Action::"exec", resource) when { context.program == "banned" };
    @id("opaque") forbid (principal, action == Action::"exec", resource) when { context.opaque };
    @id("push") forbid (principal, action == Action::"exec", resource)
    when { context.program == "git" && context.subcommand == "push" };
    @id("rm") forbid (principal, action == Action::"exec", resource)
    when { context.program == "rm" && context.flags.containsAll(["-r", "-f"]) };
    @id("safe") forbid (principal, action in [Action::"readFile", Action::"writeFile", Action::"deleteFile"], resource)
    when { context.path like "/home/user/safe/*" };
    @id("host") forbid (principal, action == Action::"connect", resource) unless { resource in Allowlist::"ok" };
"#;
const LISTS: &str = r#"ok.hosts = ["ok.test", "*.wild.test", "tls.test:443", "192.0.2.0/25", "2001:db8::/64"]"#;

fn load(files: &[(&str, &str)]) -> Result<PolicySet, LoadError> {
    PolicySet::from_sources(Sources::from_files(files.iter().copied())?)
}

fn policies(cedar: &str) -> PolicySet {
    load(&[("p.cedar", cedar), ("allowlists.toml", LISTS)]).unwrap_or_else(|error| panic!("{error}\n{cedar}"))
}

fn agent(groups: &[&str]) -> Arc<Agent> {
    let groups = groups.iter().map(ToString::to_string).collect();
    Arc::new(Agent { id: "spiffe://test/a".into(), groups, ..Agent::default() })
}

fn decide(set: &PolicySet, operation: Operation) -> Decision {
    set.decide(&Question::new(agent(&[]), vec![operation]))
}

fn run(set: &PolicySet, line: &str) -> Decision {
    decide(set, Operation::Exec(Exec::line(line)))
}
