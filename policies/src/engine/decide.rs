//! Evaluates the rules for each request, and sums the answers up as one decision.

use std::collections::{BTreeMap, BTreeSet};

use super::cedar::Query;
use super::requests::Decider;
use super::{PolicySet, Rule, floor};
use crate::shell::{Fuel, Hint};
use crate::{Decision, Disclose, Exception, Question, Request, Severity, Verdict};

/// Stands where a rule's id would, when an agent is refused because one of its groups is misspelt.
pub const MISSPELT_GROUP: &str = "sandgate.misspelt-group";
/// How much of a command, path or code a request shows.
const MAX_PART_CHARS: usize = 1000;

/// The answers so far.
#[derive(Default)]
pub struct Tally {
    pub programs: BTreeSet<String>,
    pub opens_shell: bool,
    /// Why the next request's command is opaque, or how the line comes to reach its path.
    pub hint: Option<Hint>,
    /// Those of every rule that has matched so far.
    pub marks: BTreeSet<String>,
    /// Those that count even if the call is denied: it is the attempt that they mark.
    marks_of_forbids: BTreeSet<String>,
    snapshot_first: bool,
    alerts: BTreeMap<String, Severity>,
    quarantine: Option<String>,
    /// The rules that mask the last request, and the findings that are masked so far.
    pub masking: Vec<String>,
    pub masks: BTreeSet<String>,
    requests: Vec<Request>,
    /// With what each would have said.
    shadowed: BTreeMap<String, Verdict>,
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

/// The rules that bear on one request, by what they do to it.
#[derive(Default)]
struct Matches<'a> {
    permits: Vec<&'a Rule>,
    ceilings: Vec<&'a Rule>,
    denies: Vec<&'a Rule>,
    asks: Vec<&'a Rule>,
    failures: Vec<(&'a Rule, String)>,
    /// What lifts a forbid that matches.
    lifts: Vec<&'a Exception>,
    /// What lifts a ceiling that does not.
    raises: Option<&'a Exception>,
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
        if let Some((group, meant)) = self.misspelt_group(&question.agent) {
            let cause =
                format!("the agent's group `{group}` is not declared, so the rules for `{meant}` would miss it");
            tally.cannot_evaluate("", &cause);
            let advice = Some("Ask an administrator to correct the agent's groups in the registry.".into());
            return Decision { policies: vec![MISSPELT_GROUP.into()], advice, ..tally.finish() };
        }
        match self.facts(question) {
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
        question: &Question,
        needs: Needs,
    ) {
        let mut found = self.evaluate(query, rules, question, part);
        let over_ceiling = found.apply_ceilings();
        let is_permitted = !found.permits.is_empty() || needs == Needs::NoPermit;
        let (verdict, deciding) = match (found.denies.is_empty() && is_permitted, found.asks.is_empty()) {
            (false, _) => (Verdict::Deny, found.denies),
            (true, false) => (Verdict::Ask, found.asks),
            (true, true) => (Verdict::Allow, [found.permits, found.ceilings].concat()),
        };

        let (part, hint) = (shorten(part, MAX_PART_CHARS), self.hint.take());
        if verdict == Verdict::Ask {
            self.approvers.extend(deciding.iter().filter_map(|rule| rule.approval.clone()));
        }
        if verdict > self.verdict() {
            let subject =
                if part.is_empty() { action.to_owned() } else { format!("{action} `{}`", shorten(&part, 200)) };
            self.refusal = Some(match (found.failures.first(), over_ceiling.filter(|_| deciding.is_empty())) {
                (None, None) => Explanation::new(verdict, action, &subject, hint, deciding.first().copied()),
                (None, Some(rule)) => Explanation {
                    verdict,
                    reason: format!(
                        "{subject} is refused: the team's rule {} permits it, but no ceiling does",
                        rule.id
                    ),
                    advice: Some(
                        "Ask the owner of the organisation's policies for a higher ceiling, or an exception.".into(),
                    ),
                },
                (Some((rule, error)), _) => {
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
        if verdict == Verdict::Allow {
            policies.extend(self.masking.iter().cloned());
            if policies.is_empty() {
                policies.push(if action == Disclose::ACTION { Disclose::UNFORBIDDEN } else { floor::RULE }.into());
            }
            policies.extend(found.lifts.into_iter().chain(found.raises).map(|exception| exception.id.clone()));
        }
        self.requests.push(Request { action, part, verdict, policies, family: None, place: None });
    }

    /// Sorts the rules by what they say of one request, and notes what they do besides.
    fn evaluate<'a>(&mut self, query: &Query, rules: &[&'a Rule], question: &Question, part: &str) -> Matches<'a> {
        let (evaluator, mut found) = (query.evaluator(), Matches::default());
        for &rule in rules {
            let matched = evaluator.matches(&rule.condition);
            // What stands in a request's way is a forbid that matches, or a ceiling that does not.
            let exception = if matched == Ok(rule.forbids) { rule.lifted_by(question, query, part) } else { None };
            if matched == Ok(true) && !rule.shadow {
                self.marks.extend(rule.mark.clone());
                self.marks_of_forbids.extend(rule.mark.clone().filter(|_| rule.forbids && exception.is_none()));
                self.snapshot_first |= rule.snapshot_first;
            }
            // A shadow rule alerts too, which is how to watch for something without refusing it.
            if matched == Ok(true) && exception.is_none() {
                self.alerts.extend(rule.alert.map(|severity| (rule.id.clone(), severity)));
                if rule.quarantines && !rule.shadow {
                    self.quarantine.get_or_insert_with(|| rule.id.clone());
                }
            }
            match matched {
                Ok(false) => found.raises = found.raises.or(exception),
                Ok(true) if exception.is_some() => found.lifts.extend(exception.filter(|_| !rule.shadow)),
                _ if rule.shadow => {
                    let refusal = if rule.approval.is_some() { Verdict::Ask } else { Verdict::Deny };
                    self.shadowed.insert(rule.id.clone(), if rule.forbids { refusal } else { Verdict::Allow });
                }
                Err(error) => {
                    found.failures.push((rule, error));
                    found.denies.push(rule);
                }
                Ok(true) if rule.only_marks => {}
                Ok(true) if rule.masks => self.masking.push(rule.id.clone()),
                Ok(true) if rule.ceiling => found.ceilings.push(rule),
                Ok(true) if !rule.forbids => found.permits.push(rule),
                Ok(true) if rule.approval.is_none() => found.denies.push(rule),
                Ok(true) if question.approved => {}
                Ok(true) => found.asks.push(rule),
            }
        }
        found
    }

    /// Gives the last request its family, if it asks for approval.
    pub fn name_family(&mut self, family: impl FnOnce() -> Option<String>) {
        if let Some(request) = self.requests.last_mut().filter(|request| request.verdict == Verdict::Ask) {
            request.family = family();
        }
    }

    /// Gives the last request its directory and user, if it is refused.
    pub fn place(&mut self, cwd: &str, user: &str) {
        if let Some(request) = self.requests.last_mut().filter(|request| request.verdict != Verdict::Allow) {
            request.place = Some((cwd.to_owned(), user.to_owned()));
        }
    }

    fn cannot_evaluate(&mut self, action: &'static str, cause: &str) {
        let verdict = Verdict::Deny;
        if verdict > self.verdict() {
            let subject = if action.is_empty() { "the call" } else { action };
            self.refusal =
                Some(Explanation { verdict, reason: format!("{subject} is refused: {cause}"), advice: None });
        }
        self.requests.push(Request {
            action,
            part: String::new(),
            verdict,
            policies: Vec::new(),
            family: None,
            place: None,
        });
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
        let (marks, marks_if_waived) =
            if verdict == Verdict::Deny { (self.marks_of_forbids, self.marks) } else { (self.marks, BTreeSet::new()) };
        let mut decision = Decision {
            verdict,
            policies,
            reason,
            advice,
            approvers: self.approvers.into_iter().filter(|_| verdict == Verdict::Ask).collect(),
            shadowed: self.shadowed.keys().cloned().collect(),
            would_be: None,
            marks,
            marks_if_waived,
            snapshot_first: self.snapshot_first,
            alerts: self.alerts,
            masks: self.masks,
            quarantine: self.quarantine,
            requests: self.requests,
            programs: self.programs,
            opens_shell: self.opens_shell,
        };
        for (id, verdict) in self.shadowed {
            decision.would_refuse(verdict, vec![id]);
        }
        decision
    }
}

impl<'a> Matches<'a> {
    /// Drops the teams' permits if no ceiling holds, and returns one of them. Keeps a ceiling only if it has a say.
    fn apply_ceilings(&mut self) -> Option<&'a Rule> {
        let of_team = self.permits.iter().copied().find(|rule| rule.team.is_some());
        if !self.ceilings.is_empty() || of_team.is_none() || self.permits.iter().any(|rule| rule.team.is_none()) {
            self.raises = None;
        }
        if of_team.is_none() {
            self.ceilings.clear();
        }
        if !self.ceilings.is_empty() || self.raises.is_some() {
            return None;
        }
        self.permits.retain(|rule| rule.team.is_none());
        of_team
    }
}

impl Explanation {
    fn new(verdict: Verdict, action: &str, subject: &str, hint: Option<Hint>, rule: Option<&Rule>) -> Self {
        let subject = hint.as_ref().map_or_else(|| subject.to_owned(), |hint| format!("{subject} ({})", hint.cause));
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
        // Making a command readable helps only against a rule that is about that.
        let hint = hint.filter(|_| action != "exec" || rule.condition.reads("opaque"));
        let advice = hint.map(|hint| hint.advice.into_owned()).into_iter().chain(rule.advice.clone());
        let advice = advice.reduce(|first, second| format!("{first} {second}"));
        Self { verdict, reason: format!("{subject} {outcome} rule {}{because}", rule.id), advice }
    }
}

fn shorten(text: &str, most: usize) -> String {
    match text.char_indices().nth(most).and_then(|(end, _)| text.get(..end)) {
        Some(start) => format!("{start}…"),
        None => text.to_owned(),
    }
}
