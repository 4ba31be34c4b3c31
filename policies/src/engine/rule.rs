//! Turns Cedar text into checked rules.

use std::collections::HashMap;
use std::sync::LazyLock;

use cedar_policy::{Policy, Schema, ValidationMode, Validator};
use miette::Diagnostic;

use super::SCHEMA;
use super::cedar::{Condition, Like, span, template_span};
use crate::allowlists::Allowlists;
use crate::error::{File, Problem, did_you_mean};
use crate::{Host, LoadError, Sources};

const ANNOTATIONS: [&str; 7] = ["id", "reason", "advice", "approval", "mode", "mark", "snapshot_first"];
const MAX_DEPTH: usize = 100;

static VALIDATOR: LazyLock<Result<Validator, String>> = LazyLock::new(|| {
    Schema::from_cedarschema_str(SCHEMA).map(|(schema, _)| Validator::new(schema)).map_err(|error| error.to_string())
});

/// One `permit` or `forbid`.
#[non_exhaustive]
pub struct Rule {
    pub id: String,
    pub file: String,
    pub line: usize,
    pub forbids: bool,
    pub reason: Option<String>,
    pub advice: Option<String>,
    /// The group whose approval lifts this forbid.
    pub approval: Option<String>,
    /// It is recorded when it matches, and changes no decision.
    pub shadow: bool,
    /// It leaves its mark when it matches, and changes no decision.
    pub only_marks: bool,
    pub mark: Option<String>,
    pub snapshot_first: bool,
    pub(crate) policy: Policy,
    pub(crate) condition: Condition,
    /// The patterns that it compares `context.path` with.
    pub(super) paths: Vec<Like>,
}

pub(crate) fn validator() -> Result<&'static Validator, LoadError> {
    VALIDATOR.as_ref().map_err(|error| LoadError::new("builtin:schema.cedarschema", error))
}

/// Every rule in the order written, and any warnings.
pub fn compile(sources: &Sources, allowlists: &Allowlists) -> Result<(Vec<Rule>, Vec<Problem>), LoadError> {
    let (mut rules, mut problems, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
    let mut places = HashMap::new();
    for file in sources.cedar_files() {
        let set = match cedar_policy::PolicySet::from_str_with_depth_limit(&file.text, MAX_DEPTH) {
            Ok(set) => set,
            Err(errors) => {
                problems.extend(errors.iter().map(|error| diagnose(&file, error)));
                continue;
            }
        };
        let first_problem = problems.len();
        let result = validator()?.validate(&set, ValidationMode::Strict);
        problems.extend(result.validation_errors().map(|error| diagnose(&file, error)));
        warnings.extend(result.validation_warnings().map(|warning| diagnose(&file, warning)));
        for template in set.templates() {
            let at = template_span(template);
            problems.push(file.problem(at, "a template is never linked here; replace its ?slots with entities"));
        }

        let mut policies: Vec<_> = set.policies().collect();
        policies.sort_by_key(|policy| span(policy).start);
        for policy in policies {
            match Rule::new(&file, policy, allowlists) {
                Err(problem) => problems.push(*problem),
                Ok(rule) => match places.insert(rule.id.clone(), (file.name, rule.line)) {
                    None => rules.push(rule),
                    Some((name, line)) => {
                        let message = format!("the id `{}` is already used at {name}:{line}", rule.id);
                        problems.push(file.problem(span(policy), message));
                    }
                },
            }
        }
        if let Some(found) = problems.get_mut(first_problem..) {
            found.sort_by_key(|problem| (problem.line, problem.column));
        }
    }
    // Cedar reports one slip once for each action that the rule covers.
    problems.dedup_by(|a, b| (&a.file, a.line, a.column) == (&b.file, b.line, b.column));
    LoadError::unless_empty(problems)?;
    Ok((rules, warnings))
}

impl Rule {
    /// Whether all that it does when it matches is to permit.
    pub(super) fn only_permits(&self) -> bool {
        !self.forbids && !self.shadow && self.mark.is_none() && !self.snapshot_first
    }

    fn new(file: &File, policy: &Policy, allowlists: &Allowlists) -> Result<Self, Box<Problem>> {
        let span = span(policy);
        let refuse = |needle: &str, message: String, help| {
            let found = file.text.get(span.clone()).and_then(|text| text.find(needle)).filter(|_| !needle.is_empty());
            let at = found.map_or(span.clone(), |at| span.start + at..span.start + at + needle.len());
            Box::new(file.problem(at, message).with_help(help))
        };
        let annotation = |key| policy.annotation(key).map(|value| value.trim().to_owned());

        // A mistyped `@mode` or `@approval` would quietly change what a rule does. Other annotations are free.
        for (key, _) in policy.annotations().filter(|(key, _)| !ANNOTATIONS.contains(key)) {
            if ANNOTATIONS.iter().any(|known| strsim::osa_distance(known, &key.to_lowercase()) <= known.len() / 4) {
                return Err(refuse(
                    &format!("@{key}"),
                    format!("unknown annotation `@{key}`"),
                    did_you_mean(key, ANNOTATIONS),
                ));
            }
        }
        let Some(id) = annotation("id").filter(|id| !id.is_empty()) else {
            return Err(refuse("", "this rule has no id".into(), Some("put @id(\"a-name\") before it".into())));
        };
        let forbids = policy.effect() == cedar_policy::Effect::Forbid;
        let approval = annotation("approval");
        if approval.as_ref().is_some_and(|group| !forbids || group.is_empty()) {
            return Err(refuse("@approval", "@approval goes on a forbid, and names a group".into(), None));
        }
        let (mark, snapshot_first) = (annotation("mark"), annotation("snapshot_first"));
        if snapshot_first.as_ref().is_some_and(|value| forbids || !value.is_empty()) {
            return Err(refuse("@snapshot_first", "@snapshot_first goes on a permit, and takes no value".into(), None));
        }
        let (shadow, only_marks) = match annotation("mode").map(|mode| mode.to_lowercase()).as_deref() {
            None | Some("enforce") => (false, false),
            Some("shadow") => (true, false),
            Some("mark") => (false, true),
            Some(mode) => {
                return Err(refuse(
                    "@mode",
                    format!("unknown mode `{mode}`"),
                    did_you_mean(mode, ["shadow", "enforce", "mark"]),
                ));
            }
        };
        if mark.as_ref().map_or(only_marks, String::is_empty) {
            return Err(refuse("@m", "a rule that marks needs @mark(\"a-name\")".into(), None));
        }

        let condition = Condition::of(policy);
        for (kind, name) in condition.entities() {
            if let Some((message, help)) = unmatchable(&kind, name, allowlists) {
                return Err(refuse(&format!("{kind}::\"{name}\""), message, help));
            }
        }
        Ok(Self {
            id,
            file: file.name.to_owned(),
            line: file.line_of(span.start),
            forbids,
            reason: annotation("reason"),
            advice: annotation("advice"),
            approval,
            shadow,
            only_marks,
            mark,
            snapshot_first: snapshot_first.is_some(),
            policy: policy.clone(),
            paths: condition.path_patterns(),
            condition,
        })
    }
}

/// Why no request could ever hold this entity, and what to write instead.
fn unmatchable(kind: &str, name: &str, allowlists: &Allowlists) -> Option<(String, Option<String>)> {
    match kind {
        "Allowlist" if allowlists.get(name).is_none() => {
            Some((format!("allowlists.toml has no list `{name}`"), did_you_mean(name, allowlists.names())))
        }
        "Host" if name == crate::shell::UNKNOWN_HOST => None,
        "Host" | "Domain" => match Host::parse(name) {
            Err(error) => Some((error.to_string(), Some("wildcards, ports and ranges go in allowlists.toml".into()))),
            Ok(Host::Address(_)) if kind == "Domain" => Some((format!("`{name}` is an address, not a domain"), None)),
            Ok(host) if host.to_string() != name => {
                Some((format!("hosts are normalised, so `{name}` never matches"), Some(format!("write `{host}`"))))
            }
            Ok(_) => None,
        },
        _ => None,
    }
}

fn diagnose(file: &File, error: &dyn Diagnostic) -> Problem {
    // Cedar names rules by position, as `policy0`, which means nothing to their author.
    let tidy = |text: String| match text.strip_prefix("for policy `").and_then(|rest| rest.split_once("`, ")) {
        Some((_, rest)) => rest.to_owned(),
        None => text,
    };
    let label = error.labels().and_then(|mut labels| labels.next());
    let help = error.help().map(|help| help.to_string()).or_else(|| label.as_ref()?.label().map(str::to_owned));
    let problem = match label {
        Some(label) => file.problem(label.offset()..label.offset() + label.len(), tidy(error.to_string())),
        None => Problem::new(file.name, tidy(error.to_string())),
    };
    problem.with_help(help)
}
