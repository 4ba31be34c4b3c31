//! Decides what was found in output, in a file or in a request. It needs no permit: a forbid stops it or masks it.

use std::collections::BTreeSet;

use super::cedar::Resource;
use super::decide::Needs;
use super::requests::Decider;
use super::{PolicySet, Rule};
use crate::error::{Problem, did_you_mean};
use crate::host::Hosts;
use crate::{Agent, Disclose, HostPattern, Operation, Question};

impl Decider<'_> {
    /// Each finding is decided alone, so that a mask takes only what its rule is about. Then they are decided together.
    pub(super) fn disclose(&mut self, disclose: &Disclose) -> Result<(), String> {
        let alone = disclose.findings.iter().map(|finding| BTreeSet::from([finding.clone()]));
        let together = (disclose.findings.len() > 1).then(|| disclose.findings.clone());
        let rules = self.set.rules_for(&self.facts.question.agent, Disclose::ACTION);
        let mut masking = BTreeSet::new();
        for findings in alone.chain(together) {
            let context = (self.facts.context())
                .strings("findings", &findings)
                .set("channel", disclose.channel.name())
                .set("host", disclose.host.as_str())
                .set("path", disclose.path.as_str());
            let query = self.facts.query(Disclose::ACTION, Resource::Sandbox, context)?;
            let part = Disclose { findings, ..disclose.clone() };
            self.tally.add(Disclose::ACTION, &part.to_string(), &query, &rules, self.facts.question, Needs::NoPermit);
            let matched = std::mem::take(&mut self.tally.masking);
            let is_new = matched.iter().any(|rule| !masking.contains(rule));
            if is_new || (part.findings.len() == 1 && !matched.is_empty()) {
                self.tally.masks.extend(part.findings);
            }
            masking.extend(matched);
        }
        self.facts.mark(&self.tally.marks)
    }
}

impl PolicySet {
    /// Whether a rule could do anything about this finding in that place: by itself, or together with others.
    pub fn asks_about(&self, question: &Question, place: &Disclose, finding: &str) -> bool {
        let rules = self.rules_for(&question.agent, Disclose::ACTION);
        // A mark may be left while the stream is open.
        let could_match =
            |rule: &&Rule| rule.condition.reads_marks() || rule.condition.strings().any(|it| it == finding);
        if rules.is_empty() || rules.iter().any(could_match) {
            return !rules.is_empty();
        }
        let alone = Disclose { findings: [finding.to_owned()].into(), ..place.clone() };
        let decision = self.decide(&Question { operations: vec![Operation::Disclose(alone)], ..question.clone() });
        decision.policies != [Disclose::UNFORBIDDEN] || !decision.shadowed.is_empty() || !decision.marks.is_empty()
    }

    /// A warning for each rule that reads a request's method, path or query on a host whose HTTPS is not inspected.
    pub fn blind_rules(&self, inspected: &[HostPattern]) -> Vec<Problem> {
        let warn = |rule: &Rule| {
            let read = ["method", "path", "query"].into_iter().find(|name| rule.condition.reads(name))?;
            let mut names = super::names::Names::default();
            names.add(self, std::iter::once(rule));
            let is_inspected = |hosts: &&Hosts| inspected.iter().any(|pattern| pattern.hosts().covers(hosts));
            let blind = match names.hosts.iter().find(|hosts| !is_inspected(hosts)) {
                Some(hosts) => HostPattern::new(hosts.clone(), None).to_string(),
                None if names.hosts.is_empty() && inspected.is_empty() => "any host".into(),
                None => return None,
            };
            let message = format!("this rule reads the {read}, which the proxy does not see in HTTPS to {blind}");
            let help = "list the host in `inspect` under [egress], in the config that is given with --config";
            Some(rule.problem(&self.sources, &format!("context.{read}"), message).with_help(Some(help.into())))
        };
        let own = self.rules.iter().filter(|rule| !rule.is_shipped() && rule.names_action("connect"));
        own.filter_map(warn).collect()
    }

    /// A warning for each finding that a rule names, and that is not among the `known`.
    pub fn unknown_findings(&self, known: &[&str]) -> Vec<Problem> {
        let rules = self.rules.iter().filter(|rule| rule.covers(Disclose::ACTION));
        let named =
            rules.flat_map(|rule| rule.condition.members_of("findings").into_iter().map(move |name| (rule, name)));
        let warn = |(rule, name): (&Rule, String)| {
            let message = format!("`{name}` is neither a built-in finding nor one of the config's screening.patterns");
            rule.problem(&self.sources, &format!("\"{name}\""), message)
                .with_help(did_you_mean(&name, known.iter().copied()))
        };
        named.filter(|(_, name)| !known.contains(&name.as_str())).map(warn).collect()
    }

    /// Whether any of the agent's rules is about `disclose`. If none is, nothing has to be scanned.
    pub fn screens_for(&self, agent: &Agent) -> bool {
        self.screens && !self.rules_for(agent, Disclose::ACTION).is_empty()
    }
}
