//! Proves that one policy set permits nothing that another refuses, with Cedar's symbolic compiler and cvc5.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use cedar_policy::{Policy, PolicyId, RequestEnv};
use cedar_policy_symcc::solver::LocalSolver;
use cedar_policy_symcc::{CedarSymCompiler, CompiledPolicySet, CompiledSchema, Env};
use serde::Serialize;
use serde_json::{Value, json};

use crate::engine::names::Names;
use crate::engine::rule;
use crate::shell::UNKNOWN_HOST;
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
    #[error("the rules cannot be put to the solver: {0}")]
    Compile(String),
}

/// One counterexample for each action that has any. None at all is the proof.
pub async fn prove(old: &PolicySet, new: &PolicySet) -> Result<Vec<Counterexample>, ProveError> {
    if old.sources().file("programs.toml").map(|file| file.text)
        != new.sources().file("programs.toml").map(|file| file.text)
    {
        return Err(ProveError::Programs);
    }
    let solver = LocalSolver::cvc5().map_err(|error| ProveError::NoSolver(error.to_string()))?;
    let mut compiler = CedarSymCompiler::new(solver).map_err(|error| ProveError::NoSolver(error.to_string()))?;
    let schema = rule::validator().map_err(compile)?.schema();
    let compiled_schema = CompiledSchema::new(schema).map_err(compile)?;
    let mut environments: Vec<RequestEnv> = schema.request_envs().collect();
    environments.sort_by_key(|environment| environment.action().to_string());

    let mut found = Vec::new();
    for environment in environments {
        let action = environment.action().id().unescaped().to_owned();
        let (old_rules, mut new_rules) = (enforced(old, "old", &action)?, enforced(new, "new", &action)?);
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

/// The rules as plain Cedar: none in shadow mode, approvals as conditions, and each list named for its side.
fn enforced(set: &PolicySet, side: &str, action: &str) -> Result<cedar_policy::PolicySet, ProveError> {
    let policies = rules(set, action).map(|rule| {
        let mut policy = rule.policy.to_json().map_err(compile)?;
        rename_lists(&mut policy, side);
        if let Some(Value::Array(conditions)) = policy.get_mut("conditions").filter(|_| rule.approval.is_some()) {
            conditions.push(
                json!({ "kind": "unless", "body": { ".": { "left": { "Var": "context" }, "attr": "approved" } } }),
            );
        }
        Policy::from_json(Some(PolicyId::new(&rule.id)), policy).map_err(compile)
    });
    cedar_policy::PolicySet::from_policies(policies.collect::<Result<Vec<_>, _>>()?).map_err(compile)
}

fn rules<'a>(set: &'a PolicySet, action: &'a str) -> impl Iterator<Item = &'a Rule> {
    use cedar_policy::ActionConstraint::*;
    set.rules().iter().filter(move |rule| {
        let applies = match rule.policy.action_constraint() {
            Any => true,
            Eq(one) => one.id().unescaped() == action,
            In(some) => some.iter().any(|one| one.id().unescaped() == action),
        };
        applies && !rule.shadow && !rule.only_marks
    })
}

fn rename_lists(json: &mut Value, side: &str) {
    match json {
        Value::Object(fields) if fields.get("type") == Some(&json!("Allowlist")) => {
            if let Some(Value::String(id)) = fields.get_mut("id") {
                *id = format!("{side}:{id}");
            }
        }
        Value::Object(fields) => fields.values_mut().for_each(|value| rename_lists(value, side)),
        Value::Array(values) => values.iter_mut().for_each(|value| rename_lists(value, side)),
        _ => {}
    }
}

/// A forbid of what no gateway would ask, such as a host that is in a list which does not hold it.
fn real_requests_only(old: &PolicySet, new: &PolicySet, action: &str) -> Result<Policy, ProveError> {
    let mut condition =
        r#"["low", "medium", "high"].contains(principal.risk) && ["x509", "jwt", "stand-in"].contains(context.auth)"#
            .to_owned();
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
        let entities = rules(set, "connect").flat_map(|rule| rule.condition.entities());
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
        let is_read = |name: &str| texts.iter().any(|text| text.contains(name));
        let has_approval = rules.iter().any(|rule| rule.approval.is_some());
        attributes.retain(|name, _| is_read(name) || name == "port" || (name == "approved" && has_approval));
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
