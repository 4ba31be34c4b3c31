//! Turns Cedar text into checked rules.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use cedar_policy::{ActionConstraint, EntityId, EntityUid, Policy, Schema, ValidationMode, Validator};
use miette::Diagnostic;

use super::SCHEMA;
use super::cedar::{Condition, Like, span, template_span};
use super::rule::{Rule, point_at};
use crate::allowlists::Allowlists;
use crate::error::{File, Problem, did_you_mean};
use crate::organisation::Organisation;
use crate::time::WEEKDAYS;
use crate::{Disclose, Host, LoadError, Severity, Sources};

const ANNOTATIONS: [&str; 9] =
    ["id", "reason", "advice", "approval", "mode", "mark", "snapshot_first", "alert", "quarantine"];
const MODES: [&str; 5] = ["enforce", "shadow", "mark", "ceiling", "mask"];
const MAX_DEPTH: usize = 100;

static VALIDATOR: LazyLock<Result<Validator, String>> = LazyLock::new(|| {
    Schema::from_cedarschema_str(SCHEMA).map(|(schema, _)| Validator::new(schema)).map_err(|error| error.to_string())
});

pub(crate) fn validator() -> Result<&'static Validator, LoadError> {
    VALIDATOR.as_ref().map_err(|error| LoadError::new("builtin:schema.cedarschema", error))
}

/// Every rule in the order written, and any warnings.
pub fn compile(
    sources: &Sources,
    organisation: &Organisation,
    allowlists: &Allowlists,
) -> Result<(Vec<Rule>, Vec<Problem>), LoadError> {
    let (mut rules, mut problems, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
    let mut places = HashMap::new();
    for file in sources.cedar_files() {
        let set = match parse(&file) {
            Ok(set) => set,
            Err(errors) => {
                problems.extend(errors);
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
            match Rule::new(&file, policy, organisation, allowlists) {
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

pub(crate) fn parse(file: &File) -> Result<cedar_policy::PolicySet, Vec<Problem>> {
    cedar_policy::PolicySet::from_str_with_depth_limit(&file.text, MAX_DEPTH)
        .map_err(|errors| errors.iter().map(|error| file.blame_typography(diagnose(file, error))).collect())
}

impl Rule {
    fn new(
        file: &File,
        policy: &Policy,
        organisation: &Organisation,
        allowlists: &Allowlists,
    ) -> Result<Self, Box<Problem>> {
        let (span, team) = (span(policy), organisation.team_of(file.name));
        let refuse =
            |needle: &str, message: String, help| Box::new(point_at(file, &span, needle, message).with_help(help));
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
        let mode = annotation("mode").map_or("enforce".into(), |mode| mode.to_lowercase());
        if !MODES.contains(&mode.as_str()) {
            return Err(refuse("@mode", format!("unknown mode `{mode}`"), did_you_mean(&mode, MODES)));
        }
        let (shadow, only_marks, ceiling) = (mode == "shadow", mode == "mark", mode == "ceiling");
        let (masks, quarantine) = (mode == "mask", annotation("quarantine"));
        let alert = annotation("alert").map(|given| {
            let known = Severity::ALL.into_iter().find(|severity| given.eq_ignore_ascii_case(severity.name()));
            known.ok_or_else(|| {
                refuse("@alert", "@alert takes \"low\", \"medium\", \"high\" or \"critical\"".into(), None)
            })
        });
        let only_discloses = matches!(policy.action_constraint(), ActionConstraint::Eq(action) if action.id().unescaped() == Disclose::ACTION);
        let faults = [
            (
                masks && (!forbids || !only_discloses || approval.is_some()),
                "@mode",
                "a mask is a forbid with `action == Action::\"disclose\"`, and has no @approval",
            ),
            (
                quarantine.as_ref().is_some_and(|value| !value.is_empty() || !forbids || approval.is_some()),
                "@quarantine",
                "@quarantine goes on a forbid that has no @approval, and takes no value",
            ),
            (ceiling && organisation.teams.is_none(), "@mode", "a ceiling is for teams, and there is no teams.toml"),
            (
                ceiling && team.is_some(),
                "@mode",
                "only the organisation sets ceilings: move it out of the team's folder",
            ),
            (
                ceiling && (forbids || mark.is_some() || snapshot_first.is_some()),
                "@mode",
                "a ceiling is a permit, with no @mark or @snapshot_first",
            ),
            (
                team.is_some() && id.starts_with(Self::RESERVED),
                "@id",
                "ids that start with `sandgate.` are the gateway's own",
            ),
        ];
        if let Some((_, needle, fault)) = faults.into_iter().find(|(found, ..)| *found) {
            return Err(refuse(needle, fault.into(), None));
        }
        if mark.as_ref().map_or(only_marks, String::is_empty) {
            return Err(refuse("@m", "a rule that marks needs @mark(\"a-name\")".into(), None));
        }

        let condition = Condition::of(policy);
        for (kind, name) in condition.entities() {
            if let Some((message, help)) = unmatchable(&kind, name, team, allowlists) {
                return Err(refuse(&format!("{kind}::\"{name}\""), message, help));
            }
        }
        let is_no_day = |like: &Like| !WEEKDAYS.iter().any(|day| like.matches(day));
        if let Some(day) = condition.patterns_for("weekday").into_iter().find(is_no_day).map(|like| like.as_glob()) {
            let help = format!("choose from: {}", WEEKDAYS.join(", "));
            return Err(refuse(&format!("\"{day}\""), format!("the weekday is never `{day}`"), Some(help)));
        }
        let (policy, condition) = match team {
            None => (policy.clone(), condition),
            Some(team) => {
                let policy = with_own_lists(policy, team, allowlists).map_err(|cause| refuse("", cause, None))?;
                let condition = Condition::of(&policy);
                (policy, condition)
            }
        };
        Ok(Self {
            id,
            file: file.name.to_owned(),
            line: file.line_of(span.start),
            team: team.map(str::to_owned),
            forbids,
            ceiling,
            reason: annotation("reason"),
            advice: annotation("advice"),
            approval,
            shadow,
            only_marks,
            mark,
            snapshot_first: snapshot_first.is_some(),
            masks,
            alert: alert.transpose()?,
            quarantines: quarantine.is_some(),
            exceptions: Vec::new(),
            span,
            policy,
            paths: condition.patterns_for("path"),
            condition,
        })
    }
}

/// A team's rule, naming each of the team's own lists by the name that it is kept under.
fn with_own_lists(policy: &Policy, team: &str, allowlists: &Allowlists) -> Result<Policy, String> {
    let mut renamed = BTreeMap::new();
    for list in policy.entity_literals().into_iter().filter(|uid| uid.type_name().basename() == "Allowlist") {
        let name = list.id().unescaped();
        if let Some(kept) = allowlists.resolve(name, Some(team)).filter(|kept| *kept != name) {
            renamed
                .insert(list.clone(), EntityUid::from_type_name_and_id(list.type_name().clone(), EntityId::new(kept)));
        }
    }
    if renamed.is_empty() {
        return Ok(policy.clone());
    }
    policy.sub_entity_literals(renamed).map_err(|error| error.to_string())
}

/// Why no request could ever hold this entity, and what to write instead.
fn unmatchable(
    kind: &str,
    name: &str,
    team: Option<&str>,
    allowlists: &Allowlists,
) -> Option<(String, Option<String>)> {
    match kind {
        "Allowlist" if allowlists.resolve(name, team).is_none() => {
            Some((format!("allowlists.toml has no list `{name}`"), did_you_mean(name, allowlists.names(team))))
        }
        "Host" if name == crate::shell::UNKNOWN_HOST => None,
        "Host" | "Domain" => match Host::parse(name) {
            Err(error) if name.starts_with('.') => Some((
                error.to_string(),
                Some(format!("for a domain and all below it, write Domain::\"{}\"", name.trim_start_matches('.'))),
            )),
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
