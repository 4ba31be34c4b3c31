//! Whose records a reader may see.

use std::collections::BTreeMap;

/// As in the registry, an id's own entry speaks for it, or else the longest pattern that ends in `/*`.
#[derive(Clone, Debug)]
pub struct Scope {
    /// For the ids that no entry speaks for, and the records that are about no agent.
    pub(crate) others: bool,
    /// Only those that differ from the pattern around them, which keeps a query short.
    pub(crate) entries: BTreeMap<String, bool>,
}

impl Scope {
    pub const EVERYTHING: Self = Self { others: true, entries: BTreeMap::new() };

    pub fn new(others: bool, entries: BTreeMap<String, bool>) -> Self {
        let all = Self { others, entries };
        let telling = all.entries.iter().filter(|(id, is_in)| all.around(id) != **is_in);
        Self { others, entries: telling.map(|(id, is_in)| (id.clone(), *is_in)).collect() }
    }

    pub fn is_everything(&self) -> bool {
        self.others && self.entries.is_empty()
    }

    pub fn covers(&self, agent: &str) -> bool {
        self.entries.get(agent).copied().unwrap_or_else(|| self.around(agent))
    }

    fn around(&self, id: &str) -> bool {
        let fleets = id.rmatch_indices('/').filter_map(|(end, _)| Some(format!("{}/*", id.get(..end)?)));
        fleets.filter(|fleet| fleet != id).find_map(|fleet| self.entries.get(&fleet).copied()).unwrap_or(self.others)
    }
}
