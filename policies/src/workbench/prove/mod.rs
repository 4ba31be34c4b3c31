//! Proves that one policy set permits nothing that another refuses, with Cedar's symbolic compiler and cvc5.

mod plain;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use cedar_policy::{Policy, PolicyId, RequestEnv};
use cedar_policy_symcc::solver::LocalSolver;
use cedar_policy_symcc::{CedarSymCompiler, CompiledPolicySet, CompiledSchema, Env};
use serde::Serialize;
use serde_json::Value;

use self::plain::{Side, Teams};
use crate::engine::compile::validator;
use crate::engine::names::Names;
use crate::shell::UNKNOWN_HOST;
use crate::time::WEEKDAYS;
use crate::{Host, PolicySet, Rule};

const SOLVER_HELP: &str =
    "Proofs need cvc5 1.3 (https://github.com/cvc5/cvc5/releases): put it on PATH, or set CVC5 to its path";

/// A request that the new set permits and the old one refuses.
#[derive(Debug, Serialize)]
pub struct Counterexample {
    pub action: String,
    pub principal: String,
    pub resource: String,
    /// The attributes that any rule reads.
    pub context: Value,
    /// The attributes and groups of the entities involved, in Cedar's JSON.
    pub entities: Value,
}

#[derive(Debug, thiserror::Error)]
pub enum ProveError {
    #[error("the solver cannot be started ({0}). {SOLVER_HELP}")]
    NoSolver(String),
    #[error("the solver gave no answer for {action} ({cause}). {SOLVER_HELP}")]
    Solver { action: String, cause: String },
    #[error(
        "the two sets have different programs.toml files, so one line can mean different requests; prove the rules with one of them, and replay the other change"
    )]
    Programs,
    #[error(
        "the two sets have different time zones, so one hour means different times; prove the rules with one of them"
    )]
    Zones,
    #[error("teams.toml declares no team `{0}`")]
    NoTeam(String),
    #[error("the rules cannot be put to the solver: {0}")]
    Compile(String),
}

/// One counterexample for each action that has any. None at all is the proof.
pub async fn prove(old: &PolicySet, new: &PolicySet) -> Result<Vec<Counterexample>, ProveError> {
    compare(Side::as_enforced(old, "old"), Side::as_enforced(new, "new")).await
}

/// Proves that `new` permits nothing beyond what `old` lets these teams grant themselves, even if nothing held their
/// permits to a ceiling. So it finds both a permit that asks for too much and a ceiling that was raised to fit.
pub async fn prove_under_ceiling(
    old: &PolicySet,
    new: &PolicySet,
    teams: &[String],
) -> Result<Vec<Counterexample>, ProveError> {
    if let Some(unknown) = teams.iter().find(|team| new.teams().all(|known| known != *team)) {
        return Err(ProveError::NoTeam(unknown.clone()));
    }
    // A team that is observed already could do anything, and the proof is for the day when that ends.
    let observed = &new.organisation.observed - &old.organisation.observed;
    let old = Side { teams: Teams::AtCeiling(teams), observed: BTreeSet::new(), ..Side::as_enforced(old, "old") };
    compare(old, Side { teams: Teams::WithoutCeiling(teams), observed, ..Side::as_enforced(new, "new") }).await
}

async fn compare(before: Side<'_>, after: Side<'_>) -> Result<Vec<Counterexample>, ProveError> {
    let (old, new) = (before.set, after.set);
    if old.organisation.zone != new.organisation.zone && old.reads_local_time() && new.reads_local_time() {
        return Err(ProveError::Zones);
    }
    if old.sources().file("programs.toml").map(|file| file.text)
        != new.sources().file("programs.toml").map(|file| file.text)
    {
        return Err(ProveError::Programs);
    }
    let solver = LocalSolver::cvc5().map_err(|error| ProveError::NoSolver(error.to_string()))?;
    let mut compiler = CedarSymCompiler::new(solver).map_err(|error| ProveError::NoSolver(error.to_string()))?;
    let schema = validator().map_err(compile)?.schema();
    let compiled_schema = CompiledSchema::new(schema).map_err(compile)?;
    let mut environments: Vec<RequestEnv> = schema.request_envs().collect();
    environments.sort_by_key(|environment| environment.action().to_string());

    let mut found = Vec::new();
    for environment in environments {
        let action = environment.action().id().unescaped().to_owned();
        let (mut old_rules, mut new_rules) = (before.policies(&action)?, after.policies(&action)?);
        // It needs no permit. A mask counts as a forbid, so dropping one is found too.
        for rules in [&mut old_rules, &mut new_rules].into_iter().filter(|_| action == crate::Disclose::ACTION) {
            let permit = Policy::parse(
                Some(PolicyId::new(crate::Disclose::UNFORBIDDEN)),
                "permit (principal, action, resource);",
            );
            rules.add(permit.map_err(compile)?).map_err(compile)?;
        }
        new_rules.add(real_requests_only(old, new, &action)?).map_err(compile)?;
        let [old_rules, new_rules] = [old_rules, new_rules]
            .map(|rules| CompiledPolicySet::compile(&rules, &environment, &compiled_schema).map_err(compile));
        let example = compiler.check_implies_with_counterexample_opt(&new_rules?, &old_rules?).await;
        let example =
            example.map_err(|error| ProveError::Solver { action: action.clone(), cause: error.to_string() })?;
        found.extend(example.map(|example| describe(action, &example, [old, new])));
    }
    Ok(found)
}

fn rules<'a>(set: &'a PolicySet, action: &'a str) -> impl Iterator<Item = &'a Rule> {
    set.rules().iter().filter(move |rule| rule.covers(action) && rule.part().is_some())
}

/// A forbid of what no gateway would ask, such as a host that is in a list which does not hold it.
fn real_requests_only(old: &PolicySet, new: &PolicySet, action: &str) -> Result<Policy, ProveError> {
    let mut condition =
        r#"["low", "medium", "high"].contains(principal.risk) && ["x509", "jwt", "stand-in"].contains(context.auth)"#
            .to_owned();
    if old.reads_local_time() || new.reads_local_time() {
        condition += &format!(" && 0 <= context.hour && context.hour <= 23 && {WEEKDAYS:?}.contains(context.weekday)");
    }
    match action {
        "exec" => condition += r#" && (context.stage == "command" || (context.stage == "runtime" && !context.opaque))"#,
        "readFile" | "writeFile" | "deleteFile" | "listFiles" => {
            condition += r#" && ["call", "command", "runtime"].contains(context.stage)"#;
        }
        _ => {}
    }
    if action == "connect" {
        condition += &format!(
            r#" && ["command", "proxy"].contains(context.stage) && {}"#,
            balanced(&kinds_of_host(old, new), "||")
        );
    }
    let text = format!(r#"forbid (principal, action == Action::"{action}", resource) unless {{ {condition} }};"#);
    Policy::parse(Some(PolicyId::new("")), text).map_err(compile)
}

/// One sample host and port for each kind that the rules can tell apart, with all that it is and is not in.
fn kinds_of_host(old: &PolicySet, new: &PolicySet) -> Vec<String> {
    let (mut names, mut parents) = (Names::default(), BTreeSet::new());
    for (side, set) in [("old", old), ("new", new)] {
        names.add(set, rules(set, "connect"));
        let entities = rules(set, "connect").flat_map(|rule| rule.entities());
        parents.extend(entities.map(|(kind, name)| (if kind == "Allowlist" { side } else { "" }, kind, name)));
    }
    let samples = names.hosts.iter().filter_map(|hosts| names.sample(hosts));
    let mut kinds = BTreeMap::new();
    for host in samples.chain([Names::elsewhere(), Host::Name(UNKNOWN_HOST.into())]) {
        for port in names.ports.iter().copied().chain(names.unnamed_ports()).chain([0]) {
            let facts = parents.iter().filter_map(|(side, kind, name)| {
                let (id, holds) = match kind.as_str() {
                    "Host" => ((*name).to_owned(), host.to_string() == *name),
                    "Domain" => ((*name).to_owned(), host.domains().any(|domain| domain == *name)),
                    "Allowlist" => {
                        let lists = if *side == "old" { &old.allowlists } else { &new.allowlists };
                        (format!("{side}:{name}"), lists.covering(&host, port).contains(name))
                    }
                    _ => return None,
                };
                Some(format!("{}(resource in {kind}::\"{}\")", if holds { "" } else { "!" }, id.escape_debug()))
            });
            let facts: Vec<_> = facts.chain([format!("context.port == {port}")]).collect();
            kinds.entry(facts).or_insert_with(|| format!("resource == Host::\"{host}\""));
        }
    }
    kinds.into_iter().map(|(facts, host)| format!("{host} && {}", balanced(&facts, "&&"))).collect()
}

/// Joins conditions as a tree, since a long chain would be too deep for Cedar.
fn balanced(conditions: &[String], operator: &str) -> String {
    match conditions.split_at(conditions.len() / 2) {
        ([], rest) => format!("({})", rest.concat()),
        (left, right) => format!("({} {operator} {})", balanced(left, operator), balanced(right, operator)),
    }
}

fn describe(action: String, example: &Env, sets: [&PolicySet; 2]) -> Counterexample {
    let mut context = example.request.context().and_then(|context| context.to_json_value().ok()).unwrap_or_default();
    if let Value::Object(attributes) = &mut context {
        let rules: Vec<_> = sets.into_iter().flat_map(|set| rules(set, &action)).collect();
        let texts: Vec<_> = rules.iter().map(|rule| rule.condition.to_string()).collect();
        let is_read = |name: &str| {
            texts.iter().any(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name))
        };
        let has_approval = rules.iter().any(|rule| rule.approval.is_some());
        let has_exception = rules.iter().any(|rule| !rule.exceptions.is_empty());
        attributes.retain(|name, _| {
            is_read(name) || name == "port" || (name == "approved" && has_approval) || (name == "now" && has_exception)
        });
    }
    let entities = example
        .entities
        .iter()
        .filter(|entity| matches!(entity.uid().type_name().basename(), "Agent" | "Sandbox" | "Template" | "Provider"));
    Counterexample {
        principal: example.request.principal().map(ToString::to_string).unwrap_or_default(),
        resource: example.request.resource().map(ToString::to_string).unwrap_or_default(),
        entities: entities.filter_map(|entity| entity.to_json_value().ok()).collect(),
        action,
        context,
    }
}

fn compile(error: impl Display) -> ProveError {
    ProveError::Compile(error.to_string())
}
