//! Loads Cedar policies and decides questions with them.

mod cedar;
mod decide;
pub(crate) mod floor;
mod guess;
mod index;
pub(crate) mod names;
mod reach;
mod requests;
pub(crate) mod rule;
mod runtime;
mod watch;

use std::collections::HashMap;
use std::path::Path;

pub use reach::Reach;
pub use rule::Rule;

use crate::allowlists::Allowlists;
use crate::error::Problem;
use crate::shell::Programs;
use crate::{LoadError, SemanticRule, Sources, semantic};
use cedar::Reads;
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
    has_marks: bool,
    watch_lists: watch::Cache,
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
        let allowlists = Allowlists::load(&sources)?;
        let programs = Programs::load(sources.file("programs.toml"))?;
        let (rules, warnings) = rule::compile(&sources, &allowlists)?;
        Ok(Self {
            semantic: semantic::load(sources.file("semantic.toml"), |id| rules.iter().any(|rule| rule.id == id))?,
            has_marks: rules.iter().any(|rule| rule.mark.is_some()),
            watch_lists: watch::Cache::new(&rules),
            version: sources.hash(),
            by_id: rules.iter().enumerate().map(|(at, rule)| (rule.id.clone(), at)).collect(),
            index: Index::new(&rules),
            reads: Reads::of(rules.iter().map(|rule| &rule.condition)),
            sources,
            rules,
            warnings,
            allowlists,
            programs,
        })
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

    /// Whether any rule leaves a mark.
    pub fn has_marks(&self) -> bool {
        self.has_marks
    }

    pub fn rule(&self, id: &str) -> Option<&Rule> {
        self.rules.get(*self.by_id.get(id)?)
    }

    /// What is valid but unlikely to be meant, such as a rule that can never apply.
    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }

    /// The rules whose scope could hold this agent and action, in the order they were written.
    pub fn rules_for(&self, agent: &crate::Agent, action: &str) -> Vec<&Rule> {
        self.index.find(agent, action).into_iter().filter_map(|at| self.rules.get(at)).collect()
    }
}

impl std::fmt::Debug for PolicySet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PolicySet").field("version", &self.version).finish_non_exhaustive()
    }
}
