//! One checked rule, and the part that it plays in a decision.

use std::ops::Range;

use cedar_policy::{ActionConstraint, Policy};

use super::cedar::{Condition, Like, Query};
use crate::error::{File, Problem};
use crate::{Disclose, Exception, Question, Severity, Sources, packs};

/// One `permit` or `forbid`.
#[non_exhaustive]
pub struct Rule {
    pub id: String,
    pub file: String,
    pub line: usize,
    /// The team whose folder it is in. It applies only to that team's agents.
    pub team: Option<String>,
    pub forbids: bool,
    /// It grants nothing, and lets the teams' permits count where it matches.
    pub ceiling: bool,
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
    /// It has the findings overwritten when it matches, and lets the rest through.
    pub masks: bool,
    pub alert: Option<Severity>,
    /// It has the sandbox quarantined when it matches.
    pub quarantines: bool,
    pub(crate) exceptions: Vec<Exception>,
    pub(super) span: Range<usize>,
    pub(crate) policy: Policy,
    pub(crate) condition: Condition,
    /// The patterns that it compares `context.path` with.
    pub(super) paths: Vec<Like>,
}

/// What a rule does to a request that it matches.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Part {
    Forbid,
    Permit,
    /// It counts only together with a ceiling.
    TeamPermit,
    Ceiling,
}

impl Rule {
    /// Starts the id of each of the gateway's own rules.
    pub const RESERVED: &str = "sandgate.";

    /// Whether it is a pack's.
    pub fn is_shipped(&self) -> bool {
        self.file.starts_with(packs::PREFIX)
    }

    /// `None` if it changes no decision.
    pub(crate) fn part(&self) -> Option<Part> {
        Some(match self {
            _ if self.shadow || self.only_marks => return None,
            _ if self.forbids => Part::Forbid,
            _ if self.ceiling => Part::Ceiling,
            _ if self.team.is_some() => Part::TeamPermit,
            _ => Part::Permit,
        })
    }

    pub(crate) fn covers(&self, action: &str) -> bool {
        match self.policy.action_constraint() {
            // A rule for every action was not written with screening in mind, and must not turn that on.
            ActionConstraint::Any => action != Disclose::ACTION || self.names_action(action),
            ActionConstraint::Eq(one) => one.id().unescaped() == action,
            ActionConstraint::In(some) => some.iter().any(|one| one.id().unescaped() == action),
        }
    }

    pub(super) fn names_action(&self, action: &str) -> bool {
        self.condition.entities().any(|(kind, name)| kind == "Action" && name == action)
    }

    /// The exception that lifts it for this request, which is about `part`.
    pub(super) fn lifted_by(&self, question: &Question, query: &Query, part: &str) -> Option<&Exception> {
        self.exceptions_for(question, query).find(|it| it.covers(question) && it.covers_path(part))
    }

    /// Whether an exception could lift it for a request like this. One for a single call counts only for its hosts.
    pub(super) fn could_be_lifted(&self, question: &Question, query: &Query) -> bool {
        self.exceptions_for(question, query).any(|it| !it.is_pinned() || it.list.is_some())
    }

    fn exceptions_for(&self, question: &Question, query: &Query) -> impl Iterator<Item = &Exception> {
        self.exceptions.iter().filter(|exception| {
            exception.is_for(&question.agent, question.now)
                && exception.list.iter().all(|list| query.lists.contains(list))
        })
    }

    /// The (type, id) of each entity that it names, with the lists of its exceptions.
    pub(crate) fn entities(&self) -> impl Iterator<Item = (String, &str)> {
        let lists = self.exceptions.iter().filter_map(|exception| exception.list.as_deref());
        self.condition.entities().chain(lists.map(|list| ("Allowlist".to_owned(), list)))
    }

    /// Points at `needle` in its text.
    pub(crate) fn problem(&self, sources: &Sources, needle: &str, message: String) -> Problem {
        match sources.file(&self.file) {
            Some(file) => point_at(&file, &self.span, needle, message),
            None => Problem::new(&self.file, message),
        }
    }

    /// Whether all that it does when it matches is to permit.
    pub(super) fn only_permits(&self) -> bool {
        !self.forbids && !self.shadow && self.mark.is_none() && !self.snapshot_first && self.alert.is_none()
    }
}

/// At the first `needle` within `span`, or else at all of it.
pub(super) fn point_at(file: &File, span: &Range<usize>, needle: &str, message: String) -> Problem {
    let found = file.text.get(span.clone()).and_then(|text| text.find(needle)).filter(|_| !needle.is_empty());
    file.problem(found.map_or(span.clone(), |at| span.start + at..span.start + at + needle.len()), message)
}
