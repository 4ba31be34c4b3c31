//! The answer to a question, with its reasons.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allow,
    /// Refused, but every rule that refuses can be lifted by an approval.
    Ask,
    Deny,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Decision {
    #[serde(rename = "decision")]
    pub verdict: Verdict,
    /// The `@id`s that decided: the forbids of a refusal, or the permits, ceilings and exceptions of an allow. Empty
    /// when nothing permits.
    pub policies: Vec<String>,
    /// For a refusal, one sentence with the refused part, the rule and its `@reason`.
    pub reason: Option<String>,
    /// The refusing rule's `@advice`.
    pub advice: Option<String>,
    /// For an ask, the groups that its rules' `@approval`s name.
    pub approvers: Vec<String>,
    /// The `@mode("shadow")` rules that matched.
    pub shadowed: Vec<String>,
    /// The graver refusal that the call would have met, had everything been enforced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub would_be: Option<WouldBe>,
    /// What the sandbox is to be marked with. Of a call that is denied, only what its forbids leave.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub marks: BTreeSet<String>,
    /// The marks that a denied call leaves if it goes on after all.
    #[serde(skip)]
    pub marks_if_waived: BTreeSet<String>,
    /// A permit that matched wants a snapshot taken before the call is forwarded.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub snapshot_first: bool,
    /// The rules with `@alert` that matched.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub alerts: BTreeMap<String, Severity>,
    /// The findings that are to be overwritten before the rest goes on.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub masks: BTreeSet<String>,
    /// The first rule that matched and wants the sandbox quarantined.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quarantine: Option<String>,
    pub requests: Vec<Request>,
    /// Every program that the call's execs run.
    #[serde(skip)]
    pub programs: BTreeSet<String>,
    /// The call starts a shell that takes its commands from later input.
    #[serde(skip)]
    pub opens_shell: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Low,
    Medium,
    High,
    Critical,
}

impl Severity {
    pub const ALL: [Self; 4] = [Self::Low, Self::Medium, Self::High, Self::Critical];

    pub fn name(self) -> &'static str {
        match self {
            Self::Low => "low",
            Self::Medium => "medium",
            Self::High => "high",
            Self::Critical => "critical",
        }
    }
}

impl std::fmt::Display for Severity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

/// A refusal that was not enforced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WouldBe {
    pub decision: Verdict,
    /// The rules that would have refused. Empty when nothing permits.
    pub policies: Vec<String>,
}

/// One request that was put to Cedar.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Request {
    pub action: &'static str,
    /// The simple command, path or host.
    pub part: String,
    #[serde(rename = "decision")]
    pub verdict: Verdict,
    pub policies: Vec<String>,
    /// For an ask, what its approval can be widened to: the program and subcommand, or the host.
    #[serde(skip)]
    pub family: Option<String>,
    /// For a command that is refused, its directory and user.
    #[serde(skip)]
    pub place: Option<(String, String)>,
}

impl Decision {
    /// Lets a refused call go on, in the name of `rule`. Its `reason` still says why it would have been refused.
    pub fn waive(&mut self, rule: &str) {
        self.quarantine = None;
        if !std::mem::take(&mut self.masks).is_empty() && self.verdict == Verdict::Allow {
            self.shadowed.extend(std::mem::replace(&mut self.policies, vec![rule.into()]));
        }
        let verdict = std::mem::replace(&mut self.verdict, Verdict::Allow);
        if verdict == Verdict::Allow {
            return;
        }
        let refusing = std::mem::replace(&mut self.policies, vec![rule.into()]);
        self.would_refuse(verdict, refusing.clone());
        self.shadowed.extend(refusing);
        self.approvers.clear();
        self.marks.append(&mut self.marks_if_waived);
    }

    /// Notes a refusal that is not enforced. The gravest is kept.
    pub(crate) fn would_refuse(&mut self, decision: Verdict, policies: Vec<String>) {
        match &mut self.would_be {
            _ if decision <= self.verdict => {}
            Some(known) if known.decision > decision => {}
            Some(known) if known.decision == decision => known.policies.extend(policies),
            _ => self.would_be = Some(WouldBe { decision, policies }),
        }
    }
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Allow => "allow",
            Self::Ask => "ask",
            Self::Deny => "deny",
        })
    }
}
