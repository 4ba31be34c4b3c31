//! `semantic.toml`: rules in plain language. This reads them and says which apply; a model judges them elsewhere.

use std::collections::BTreeSet;

use serde::Deserialize;
use toml::Spanned;

use crate::error::{File, did_you_mean};
use crate::organisation::Organisation;
use crate::{Agent, Decision, LoadError, Operation, PolicySet, Question, Verdict};

const MAX_RULES: usize = 100;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SemanticRule {
    pub id: String,
    pub text: String,
    pub advice: Option<String>,
    /// The group that can approve, when the effect is to ask.
    pub approval: Option<String>,
    #[serde(default)]
    pub effect: Effect,
    #[serde(default)]
    pub on_error: Effect,
    #[serde(default)]
    agents: Vec<String>,
    #[serde(default)]
    groups: BTreeSet<String>,
    #[serde(default = "running")]
    actions: Vec<String>,
    /// Examples that break it.
    #[serde(default)]
    pub violations: Vec<Example>,
    /// Examples that do not.
    #[serde(default)]
    pub allowed: Vec<Example>,
    #[serde(skip)]
    pub line: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum Effect {
    #[default]
    Deny,
    Ask,
    /// Recorded, and not enforced.
    Shadow,
    /// Only for `on_error`.
    Allow,
}

/// A shell line, or any operation with what the judge would know of it.
#[derive(Clone, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "an example is a shell line, or a table with text and any of action, purpose and history"
)]
pub enum Example {
    Line(String),
    Operation {
        text: String,
        action: Option<String>,
        #[serde(default)]
        purpose: String,
        #[serde(default)]
        history: Vec<String>,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rules {
    #[serde(default)]
    rule: Vec<Spanned<SemanticRule>>,
}

fn running() -> Vec<String> {
    vec!["exec".into(), "runCode".into()]
}

impl TryFrom<String> for Effect {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let named = [("deny", Self::Deny), ("ask", Self::Ask), ("shadow", Self::Shadow), ("allow", Self::Allow)];
        let found = named.into_iter().find(|(name, _)| text.trim().eq_ignore_ascii_case(name));
        found.map(|(_, effect)| effect).ok_or_else(|| format!("`{text}` is not one of deny, ask, shadow and allow"))
    }
}

pub(crate) fn load(
    file: Option<File>,
    organisation: &Organisation,
    is_taken: impl Fn(&str) -> bool,
) -> Result<Vec<SemanticRule>, LoadError> {
    let Some(file) = file else { return Ok(Vec::new()) };
    let mut rules: Vec<SemanticRule> = Vec::new();
    for rule in file.toml::<Rules>()?.rule {
        let (span, mut rule) = (rule.span(), rule.into_inner());
        for action in &mut rule.actions {
            let unknown = || {
                file.problem(span.clone(), format!("there is no action `{action}`"))
                    .with_help(did_you_mean(action, Operation::ACTIONS))
            };
            *action = Operation::ACTIONS
                .iter()
                .find(|known| known.eq_ignore_ascii_case(action.trim()))
                .ok_or_else(unknown)?
                .to_string();
        }
        if let Some((message, help)) = rule.groups.iter().find_map(|group| organisation.undeclared(group)) {
            return Err(file.problem(span, message).with_help(help).into());
        }
        let faults = [
            (rule.id.trim().is_empty() || rule.text.trim().is_empty(), "a rule needs an id and a text"),
            (is_taken(&rule.id) || rules.iter().any(|other| other.id == rule.id), "another rule has this id"),
            (rule.actions.is_empty(), "with no actions, this rule could never apply"),
            (rule.effect == Effect::Allow, "a judge can only tighten: the effect is deny, ask or shadow"),
            (
                [rule.effect, rule.on_error].contains(&Effect::Ask) != rule.approval.is_some(),
                "ask and approval = \"GROUP\" go together",
            ),
            (
                rule.agents.iter().any(|id| !id.starts_with("spiffe://")),
                "agents are SPIFFE IDs, or patterns that end in /*",
            ),
            (rules.len() >= MAX_RULES, "there can be at most 100 semantic rules"),
        ];
        if let Some((_, fault)) = faults.into_iter().find(|(found, _)| *found) {
            return Err(file.problem(span, fault).into());
        }
        rules.push(SemanticRule { line: file.line_of(span.start), ..rule });
    }
    Ok(rules)
}

impl PolicySet {
    /// `decision` is Cedar's, whose requests hold what a shell line does as well as the line itself. If it is an allow,
    /// it gains the name of each exception that spares the call a rule.
    pub fn rules_to_judge(&self, question: &Question, decision: &mut Decision) -> Vec<&SemanticRule> {
        let mut rules = Vec::new();
        for rule in self.semantic_rules() {
            if !decision.requests.iter().any(|request| rule.covers(&question.agent, request.action)) {
                continue;
            }
            match self.exceptions().iter().find(|it| it.rule == rule.id && it.covers(question)) {
                Some(exception) if decision.verdict == Verdict::Allow => decision.policies.push(exception.id.clone()),
                Some(_) => {}
                None => rules.push(rule),
            }
        }
        rules
    }
}

impl SemanticRule {
    pub fn covers(&self, agent: &Agent, action: &str) -> bool {
        self.actions.iter().any(|own| own == action) && agent.is_among(&self.agents, &self.groups)
    }

    /// Tightens a decision by what the judge said: whether the rule is broken, or why it could not tell.
    pub fn tighten(&self, decision: &mut Decision, judged: Result<bool, &str>) {
        let (effect, because) = match judged {
            Ok(false) => return,
            Ok(true) => (self.effect, self.text.trim().to_owned()),
            Err(_) if self.effect == Effect::Shadow => return,
            Err(cause) => (self.on_error, format!("it could not be judged, as {cause}")),
        };
        let (verdict, outcome) = match (effect, &self.approval) {
            (Effect::Allow, _) => return,
            (Effect::Shadow, _) => {
                decision.would_refuse(Verdict::Deny, vec![self.id.clone()]);
                return decision.shadowed.push(self.id.clone());
            }
            (Effect::Ask, Some(group)) => (Verdict::Ask, format!("needs the approval of {group} under")),
            _ => (Verdict::Deny, "is refused by".to_owned()),
        };
        if verdict > decision.verdict {
            decision.verdict = verdict;
            decision.policies = Vec::new();
            decision.approvers = Vec::new();
            decision.reason = Some(format!("the call {outcome} rule {}: {because}", self.id));
            decision.advice = self.advice.clone();
        }
        if verdict == decision.verdict {
            decision.policies.push(self.id.clone());
            let group =
                self.approval.clone().filter(|group| verdict == Verdict::Ask && !decision.approvers.contains(group));
            decision.approvers.extend(group);
        }
    }
}
