//! Loads Cedar policies and decides questions with them.

mod cedar;
mod checks;
pub(crate) mod compile;
mod decide;
mod disclose;
pub(crate) mod floor;
mod guess;
mod index;
pub(crate) mod names;
mod observe;
pub(crate) mod outline;
mod reach;
mod requests;
mod rights;
pub(crate) mod rule;
mod runtime;
mod watch;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

pub use decide::MISSPELT_GROUP;
pub use observe::OBSERVE_MODE;
pub use reach::Reach;
pub use rights::Rights;
pub use rule::Rule;

use crate::allowlists::Allowlists;
use crate::error::Problem;
use crate::organisation::Organisation;
use crate::shell::Programs;
use crate::{Agent, Disclose, Exception, LoadError, Question, SemanticRule, Sources, exceptions, layout, semantic};
use cedar::{Facts, Reads};
use index::Index;

/// The Cedar schema that every policy is checked against.
pub const SCHEMA: &str = include_str!("../../schema.cedarschema");

/// One version of the policies, checked and ready to decide.
pub struct PolicySet {
    sources: Sources,
    version: String,
    rules: Vec<Rule>,
    by_id: HashMap<String, usize>,
    index: Index,
    reads: Reads,
    warnings: Vec<Problem>,
    semantic: Vec<SemanticRule>,
    exceptions: Vec<Exception>,
    has_marks: bool,
    screens: bool,
    watch_lists: watch::Cache,
    pub(crate) organisation: Organisation,
    /// Each group that a rule names, and where one such rule is: a forbid, if there is one.
    pub(crate) named_groups: BTreeMap<String, usize>,
    pub(crate) allowlists: Allowlists,
    pub(crate) programs: Programs,
}

impl PolicySet {
    pub fn load(directory: &Path) -> Result<Self, LoadError> {
        Self::from_sources(Sources::read(directory)?)
    }

    pub fn default_packs() -> Result<Self, LoadError> {
        Self::from_sources(Sources::default_packs())
    }

    pub fn from_sources(sources: Sources) -> Result<Self, LoadError> {
        let mut organisation = Organisation::load(&sources)?;
        let mut allowlists = Allowlists::load(&sources)?;
        let programs = Programs::load(sources.file("programs.toml"))?;
        let (mut rules, mut warnings) = compile::compile(&sources, &organisation, &allowlists)?;
        let named_groups = checks::named_groups(&rules, &mut organisation);
        checks::run(&sources, &organisation, &rules, &mut warnings)?;

        let by_id: HashMap<_, _> = rules.iter().enumerate().map(|(at, rule)| (rule.id.clone(), at)).collect();
        let semantic = semantic::load(sources.file("semantic.toml"), &organisation, |id| by_id.contains_key(id))?;
        let known =
            exceptions::Known { organisation: &organisation, rules: &rules, by_id: &by_id, semantic: &semantic };
        let exceptions = exceptions::load(&sources, &known, &mut allowlists, &mut warnings)?;
        for exception in &exceptions {
            if let Some(rule) = by_id.get(&exception.rule).and_then(|at| rules.get_mut(*at)) {
                rule.exceptions.push(exception.clone());
            }
        }
        let mut set = Self {
            has_marks: rules.iter().any(|rule| rule.mark.is_some()),
            screens: rules.iter().any(|rule| rule.covers(Disclose::ACTION)),
            watch_lists: watch::Cache::new(&rules),
            version: sources.hash(),
            index: Index::new(&rules),
            reads: Reads::of(rules.iter().map(|rule| &rule.condition)),
            sources,
            rules,
            warnings,
            by_id,
            semantic,
            exceptions,
            organisation,
            named_groups,
            allowlists,
            programs,
        };
        set.warnings.extend(set.groups_alike());
        Ok(set)
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// A hash of the sources.
    pub fn version(&self) -> &str {
        &self.version
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    pub fn semantic_rules(&self) -> &[SemanticRule] {
        &self.semantic
    }

    pub fn exceptions(&self) -> &[Exception] {
        &self.exceptions
    }

    /// Whether any rule leaves a mark.
    pub fn has_marks(&self) -> bool {
        self.has_marks
    }

    pub fn rule(&self, id: &str) -> Option<&Rule> {
        self.rules.get(*self.by_id.get(id)?)
    }

    /// The file and line of a rule or an exception.
    pub fn place_of(&self, id: &str) -> Option<(&str, usize)> {
        let exception = || self.exceptions.iter().find(|exception| exception.id == id);
        self.rule(id).map(|rule| (&*rule.file, rule.line)).or_else(|| exception().map(|it| (&*it.file, it.line)))
    }

    /// What is valid but unlikely to be meant, such as a rule that can never apply.
    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }

    /// The rules whose scope could hold this agent and action, in the order they were written.
    /// This is the one place that keeps a team's rules to its own agents.
    pub fn rules_for(&self, agent: &Agent, action: &str) -> Vec<&Rule> {
        let found = self.index.find(agent, action).into_iter().filter_map(|at| self.rules.get(at));
        let found = found.filter(|rule| action != Disclose::ACTION || rule.covers(action));
        found.filter(|rule| rule.team.as_ref().is_none_or(|team| agent.groups.contains(team))).collect()
    }

    /// Whether the organisation's rules or exceptions turn on this text, such as an agent's id, an owner or a tag's name.
    pub fn turns_on(&self, text: &str) -> bool {
        let mut conditions =
            self.rules.iter().filter(|rule| rule.team.is_none() && !rule.is_shipped()).map(|rule| &rule.condition);
        let agent = Agent { id: text.to_owned(), ..Agent::default() };
        conditions.any(|it| it.strings().chain(it.entities().map(|(_, id)| id)).any(|named| named == text))
            || self.exceptions.iter().any(|exception| exception.is_for(&agent, chrono::Utc::now()))
    }

    /// What `newer` lacks that holds agents back here, and that a file which is caught while it is saved would lack too:
    /// rules by their ids, and files of settings that are cut short.
    pub fn lost_in<'a>(&'a self, newer: &Self) -> Vec<&'a str> {
        let rules = self.rules.iter().filter(|rule| !rule.only_permits() && newer.rule(&rule.id).is_none());
        let judged = self.semantic.iter().filter(|old| newer.semantic.iter().all(|new| new.id != old.id));
        let texts: HashMap<_, _> = newer.sources.files().collect();
        let files = self.sources.files().filter(|(name, old)| {
            let new = texts.get(name).copied().unwrap_or_default();
            !layout::is_cedar(name)
                && !layout::is_test(name)
                && new.len() < old.trim_end().len()
                && old.starts_with(new)
        });
        let ids = rules.map(|rule| rule.id.as_str()).chain(judged.map(|rule| rule.id.as_str()));
        ids.chain(files.map(|(name, _)| name)).collect()
    }

    #[cfg(feature = "prove")]
    pub(crate) fn reads_local_time(&self) -> bool {
        self.reads.has_local_time()
    }

    fn facts<'a>(&'a self, question: &'a Question) -> Result<Facts<'a>, String> {
        Facts::new(question, &self.reads, self.organisation.zone)
    }
}

impl std::fmt::Debug for PolicySet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PolicySet").field("version", &self.version).finish_non_exhaustive()
    }
}
