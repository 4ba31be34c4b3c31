//! Which hosts the policies could let an agent connect to, whatever the command, time or request.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::cedar::{Facts, Fixed, Resource};
use super::names::{Names, subtract};
use super::rights::Chances;
use super::rule::Part;
use super::{PolicySet, Rule};
use crate::host::Hosts;
use crate::{Agent, Host, HostPattern, Question};

/// What a provider's firewall should let through.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    Everything,
    Only(Vec<HostPattern>),
}

struct Survey<'a> {
    set: &'a PolicySet,
    facts: Facts<'a>,
    rules: Vec<&'a Rule>,
}

impl PolicySet {
    pub fn reach(&self, agent: &Arc<Agent>) -> Reach {
        self.reach_at(agent, Utc::now())
    }

    /// `now` says which exceptions are still in force.
    pub fn reach_at(&self, agent: &Arc<Agent>, now: DateTime<Utc>) -> Reach {
        if self.is_observed(agent) {
            return Reach::Everything;
        }
        let question = Question { now, ..Question::new(Arc::clone(agent), Vec::new()) };
        Survey::new(self, &question).map_or(Reach::Only(Vec::new()), |survey| survey.reach())
    }

    /// Whether a list that is granted to this agent holds this address, by address or CIDR. The list must be the
    /// organisation's, so that a ceiling for all hosts does not let a team open the private network.
    pub fn lists_address(&self, agent: &Arc<Agent>, address: IpAddr, port: u16) -> bool {
        let host = Host::Address(address.to_canonical());
        let lists: Vec<_> = self.allowlists.covering(&host, port).into_iter().collect();
        if lists.is_empty() {
            return false;
        }
        let question = Question::new(Arc::clone(agent), Vec::new());
        let Some(survey) = Survey::new(self, &question) else { return false };
        // A permit for all hosts grants no list: some rule must turn on the listing.
        let (listed, unlisted) = (survey.favours(&host, port, lists), survey.favours(&host, port, Vec::new()));
        let grants = |rule: &Rule| rule.team.is_none() && (!rule.ceiling || listed.has(Part::TeamPermit));
        let mut both = listed.0.iter().zip(&unlisted.0);
        listed.allow() && both.any(|((rule, listed), (_, unlisted))| *listed && !unlisted && grants(rule))
    }
}

impl<'a> Survey<'a> {
    fn new(set: &'a PolicySet, question: &'a Question) -> Option<Self> {
        let mut rules = set.rules_for(&question.agent, "connect");
        rules.retain(|rule| rule.part().is_some() && rule.approval.is_none());
        let facts = set.facts(question).ok().filter(|_| set.misspelt_group(&question.agent).is_none())?;
        Some(Self { set, facts, rules })
    }

    fn reach(&self) -> Reach {
        let mut names = Names::default();
        names.add(self.set, self.rules.iter().copied());
        let (named, ports, unnamed_ports) = (&names.hosts, &names.ports, names.unnamed_ports());
        let can_reach = |host: &Host, port| {
            self.favours(host, port, self.set.allowlists.covering(host, port).into_iter().collect()).allow()
        };
        if ports.iter().chain(&unnamed_ports).any(|&port| can_reach(&Names::elsewhere(), port)) {
            return Reach::Everything;
        }

        let (mut open, mut closed) = (Vec::new(), Vec::new());
        for hosts in named {
            let Some(host) = names.sample(hosts) else { continue };
            let on_ports = ports.iter().filter(|&&port| can_reach(&host, port)).map(|&port| Some(port));
            // A pattern cannot say "all ports but one": the proxy enforces that.
            let before = open.len();
            match unnamed_ports.iter().any(|&port| can_reach(&host, port)) {
                true => open.push(HostPattern::new(hosts.clone(), None)),
                false => open.extend(on_ports.map(|port| HostPattern::new(hosts.clone(), port))),
            }
            if open.len() == before {
                closed.push(hosts);
            }
        }
        let open: BTreeSet<_> = open.into_iter().flat_map(|pattern| avoid(pattern, &closed)).collect();
        let is_needed = |pattern: &&HostPattern| !open.iter().any(|other| other != *pattern && other.covers(pattern));
        Reach::Only(open.iter().filter(is_needed).cloned().collect())
    }

    fn favours(&self, host: &Host, port: u16, lists: Vec<&str>) -> Chances<'a> {
        let context = self.facts.context().set("port", i64::from(port)).set("stage", "proxy");
        let fixed = Fixed { context: &["port", "stage"], resource: true };
        match self.facts.query("connect", Resource::Host(host, lists), context) {
            Ok(query) => Chances::of(&self.rules, self.facts.question, &query, fixed),
            Err(_) => Chances(Vec::new()),
        }
    }
}

/// What is left of a pattern without the closed hosts. A wildcard cannot have a hole, so it is left out whole.
fn avoid(pattern: HostPattern, closed: &[&Hosts]) -> Vec<HostPattern> {
    let holes: Vec<_> = closed.iter().copied().filter(|hole| pattern.hosts().covers(hole)).collect();
    match pattern.network() {
        _ if holes.is_empty() => vec![pattern],
        None => Vec::new(),
        Some(network) => subtract(network, &holes)
            .into_iter()
            .map(|rest| HostPattern::new(Hosts::Network(rest), pattern.port()))
            .collect(),
    }
}
