//! Evaluates the rules for each request, and sums the answers up as one decision.

use std::collections::BTreeSet;

use super::cedar::{Facts, Query};
use super::requests::Decider;
use super::{PolicySet, Rule, floor};
use crate::shell::Fuel;
use crate::{Decision, Question, Request, Verdict};

/// How much of a command, path or code a request shows.
const MAX_PART_CHARS: usize = 1000;

/// The answers so far.
#[derive(Default)]
pub struct Tally {
    pub programs: BTreeSet<String>,
    pub opens_shell: bool,
    /// Why the next request's command is opaque.
    pub note: Option<&'static str>,
    /// Those of every rule that has matched so far.
    pub marks: BTreeSet<String>,
    /// Those that count even if the call is denied: it is the attempt that they mark.
    marks_of_forbids: BTreeSet<String>,
    snapshot_first: bool,
    requests: Vec<Request>,
    shadowed: BTreeSet<String>,
    approvers: BTreeSet<String>,
    /// The first of the gravest refusals.
    refusal: Option<Explanation>,
}

/// What it takes for a request that nothing forbids to be allowed.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Permit,
    NoPermit,
}

struct Explanation {
    verdict: Verdict,
    reason: String,
    advice: Option<String>,
}

impl PolicySet {
    /// Allows a question only if all of its requests are allowed. Whatever cannot be evaluated is denied.
    pub fn decide(&self, question: &Question) -> Decision {
        let mut tally = Tally::default();
        match Facts::new(question, &self.reads) {
            Err(cause) => tally.cannot_evaluate("", &cause),
            Ok(facts) => {
                let mut decider = Decider { set: self, facts, tally: &mut tally, fuel: Fuel::default() };
                for operation in &question.operations {
                    if let Err(cause) = decider.operation(operation) {
                        decider.tally.cannot_evaluate(operation.action(), &cause);
                    }
                }
            }
        }
        if tally.requests.is_empty() {
            tally.cannot_evaluate("", "the call does nothing that a policy could allow");
        }
        tally.finish()
    }
}

impl Tally {
    /// Evaluates `rules` for one request, and adds the answer.
    pub fn add(
        &mut self,
        action: &'static str,
        part: &str,
        query: &Query,
        rules: &[&Rule],
        approved: bool,
        needs: Needs,
    ) {
        let evaluator = query.evaluator();
        let (mut permits, mut denies, mut asks, mut failures) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for &rule in rules {
            let matched = evaluator.matches(&rule.condition);
            if matched == Ok(true) && !rule.shadow {
                self.marks.extend(rule.mark.clone());
                self.marks_of_forbids.extend(rule.mark.clone().filter(|_| rule.forbids));
                self.snapshot_first |= rule.snapshot_first;
            }
            match matched {
                Ok(false) => {}
                _ if rule.shadow => {
                    self.shadowed.insert(rule.id.clone());
                }
                Err(error) => {
                    failures.push((rule, error));
                    denies.push(rule);
                }
                Ok(true) if rule.only_marks => {}
                Ok(true) if !rule.forbids => permits.push(rule),
                Ok(true) if rule.approval.is_none() => denies.push(rule),
                Ok(true) if approved => {}
                Ok(true) => asks.push(rule),
            }
        }
        let is_permitted = !permits.is_empty() || needs == Needs::NoPermit;
        let (verdict, deciding) = match (denies.is_empty() && is_permitted, asks.is_empty()) {
            (false, _) => (Verdict::Deny, denies),
            (true, false) => (Verdict::Ask, asks),
            (true, true) => (Verdict::Allow, permits),
        };

        let (part, note) = (shorten(part, MAX_PART_CHARS), self.note.take());
        if verdict == Verdict::Ask {
            self.approvers.extend(deciding.iter().filter_map(|rule| rule.approval.clone()));
        }
        if verdict > self.verdict() {
            let subject =
                if part.is_empty() { action.to_owned() } else { format!("{action} `{}`", shorten(&part, 200)) };
            self.refusal = Some(match failures.first() {
                None => Explanation::new(verdict, action, &subject, note, deciding.first().copied()),
                Some((rule, error)) => {
                    let reason = format!("{subject} is refused because rule {} failed to evaluate: {error}", rule.id);
                    Explanation {
                        verdict,
                        reason,
                        advice: Some("Ask the owner of the policies to fix that rule.".into()),
                    }
                }
            });
        }
        let mut policies: Vec<_> = deciding.iter().map(|rule| rule.id.clone()).collect();
        if verdict == Verdict::Allow && policies.is_empty() {
            policies.push(floor::RULE.into());
        }
        self.requests.push(Request { action, part, verdict, policies, family: None });
    }

    /// Gives the last request its family, if it asks for approval.
    pub fn name_family(&mut self, family: impl FnOnce() -> Option<String>) {
        if let Some(request) = self.requests.last_mut().filter(|request| request.verdict == Verdict::Ask) {
            request.family = family();
        }
    }

    fn cannot_evaluate(&mut self, action: &'static str, cause: &str) {
        let verdict = Verdict::Deny;
        if verdict > self.verdict() {
            let subject = if action.is_empty() { "the call" } else { action };
            self.refusal =
                Some(Explanation { verdict, reason: format!("{subject} is refused: {cause}"), advice: None });
        }
        self.requests.push(Request { action, part: String::new(), verdict, policies: Vec::new(), family: None });
    }

    fn verdict(&self) -> Verdict {
        self.refusal.as_ref().map_or(Verdict::Allow, |refusal| refusal.verdict)
    }

    fn finish(self) -> Decision {
        let verdict = self.verdict();
        let deciding = self.requests.iter().filter(|request| request.verdict == verdict);
        let mut seen = BTreeSet::new();
        let policies = deciding.flat_map(|request| &request.policies).filter(|id| seen.insert(*id)).cloned().collect();
        let (reason, advice) = self.refusal.map_or((None, None), |refusal| (Some(refusal.reason), refusal.advice));
        Decision {
            verdict,
            policies,
            reason,
            advice,
            approvers: self.approvers.into_iter().filter(|_| verdict == Verdict::Ask).collect(),
            shadowed: self.shadowed.into_iter().collect(),
            marks: if verdict == Verdict::Deny { self.marks_of_forbids } else { self.marks },
            snapshot_first: self.snapshot_first,
            requests: self.requests,
            programs: self.programs,
            opens_shell: self.opens_shell,
        }
    }
}

impl Explanation {
    fn new(verdict: Verdict, action: &str, subject: &str, note: Option<&str>, rule: Option<&Rule>) -> Self {
        let subject = note.map_or_else(|| subject.to_owned(), |note| format!("{subject} ({note})"));
        let Some(rule) = rule else {
            let advice = match action {
                "connect" => {
                    "Network access is off unless a policy grants it. Ask for this host to be put on an allowlist."
                }
                _ => "Ask the owner of the policies for a permit that covers it.",
            };
            return Self {
                verdict,
                reason: format!("{subject} is refused: no rule permits it"),
                advice: Some(advice.into()),
            };
        };
        let outcome = match &rule.approval {
            Some(group) => format!("needs the approval of {group} under"),
            None => "is refused by".into(),
        };
        let because = rule.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        Self { verdict, reason: format!("{subject} {outcome} rule {}{because}", rule.id), advice: rule.advice.clone() }
    }
}

fn shorten(text: &str, most: usize) -> String {
    match text.char_indices().nth(most).and_then(|(end, _)| text.get(..end)) {
        Some(start) => format!("{start}…"),
        None => text.to_owned(),
    }
}
