//! Named lists of hosts: `allowlists.toml`, and the ready-made ones.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ipnet::IpNet;
use serde::Deserialize;
use toml::Spanned;

use crate::error::{File, Problem};
use crate::host::Hosts;
use crate::{Host, HostPattern, LoadError, Sources, layout, packs};

const EXAMPLE: &str = r#"write each list as a line [name], and under it hosts = ["example.com", "*.example.org"]"#;

#[derive(Default)]
pub struct Allowlists {
    lists: BTreeMap<String, Vec<HostPattern>>,
    /// The team that each team's list belongs to.
    teams: HashMap<String, String>,
    /// The same entries as (port, list), so that a lookup does not depend on how many there are.
    entries: HashMap<Hosts, Vec<(Option<u16>, String)>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct List {
    hosts: Vec<Spanned<String>>,
}

impl Allowlists {
    /// A directory's own list replaces a ready-made one of the same name. A team's is kept as `TEAM/NAME`.
    pub fn load(sources: &Sources) -> Result<Self, LoadError> {
        let (mut all, mut problems, mut lists) = (Self::default(), Vec::new(), BTreeMap::new());
        let shipped = sources.file(packs::ALLOWLISTS).map(|file| (None, file));
        for (team, file) in shipped.into_iter().chain(sources.of_everyone(layout::ALLOWLISTS)) {
            for (name, list) in file.toml_like::<BTreeMap<String, List>>(Some(EXAMPLE))? {
                let name = team.map_or(name.clone(), |team| format!("{team}/{name}"));
                all.teams.extend(team.map(|team| (name.clone(), team.to_owned())));
                lists.insert(name, patterns(&file, &list.hosts, &mut problems));
            }
        }
        LoadError::unless_empty(problems)?;
        for (name, patterns) in lists {
            all.add(name, patterns);
        }
        Ok(all)
    }

    pub fn add(&mut self, name: String, patterns: Vec<HostPattern>) {
        for pattern in &patterns {
            self.entries.entry(pattern.hosts().clone()).or_default().push((pattern.port(), name.clone()));
        }
        self.lists.insert(name, patterns);
    }

    /// The list that a rule of `team`, or of the organisation, means by `name`. No rule can name another's list, or a
    /// team could raise its own ceiling.
    pub fn resolve(&self, name: &str, team: Option<&str>) -> Option<&str> {
        let find = |name: &str, team| {
            let (name, _) = self.lists.get_key_value(name)?;
            (self.teams.get(name).map(String::as_str) == team).then_some(name.as_str())
        };
        team.and_then(|own| find(&format!("{own}/{name}"), team)).or_else(|| find(name, None))
    }

    /// The names that a rule of `team` can use.
    pub fn names(&self, team: Option<&str>) -> impl Iterator<Item = &str> {
        self.lists.keys().filter_map(move |name| match self.teams.get(name) {
            None => Some(name.as_str()),
            Some(_) => name.strip_prefix(team?)?.strip_prefix('/'),
        })
    }

    pub fn get(&self, name: &str) -> Option<&[HostPattern]> {
        self.lists.get(name).map(Vec::as_slice)
    }

    /// The names of the lists that cover `host` on `port`.
    pub fn covering(&self, host: &Host, port: u16) -> BTreeSet<&str> {
        let exact = Hosts::from(host);
        let wider: Vec<_> = match exact {
            Hosts::Network(network) => {
                std::iter::successors(network.supernet(), IpNet::supernet).map(Hosts::Network).collect()
            }
            _ => host.domains().skip(1).map(|domain| Hosts::Below(domain.into())).collect(),
        };
        let entries = wider.iter().chain([&exact]).filter_map(|hosts| self.entries.get(hosts)).flatten();
        entries.filter(|(only, _)| only.is_none_or(|only| only == port)).map(|(_, list)| list.as_str()).collect()
    }
}

pub fn patterns(file: &File, hosts: &[Spanned<String>], problems: &mut Vec<Problem>) -> Vec<HostPattern> {
    let mut patterns = Vec::new();
    for host in hosts {
        match host.get_ref().parse() {
            Ok(pattern) => patterns.push(pattern),
            Err(error) => problems.push(file.problem(host.span(), error).with_help(respelling(host.get_ref().trim()))),
        }
    }
    patterns
}

/// What to write in place of another tool's notation.
fn respelling(text: &str) -> Option<String> {
    let is_pattern = |text: &&str| text.parse::<HostPattern>().is_ok();
    if let Some(domain) = text.strip_prefix('.').filter(is_pattern) {
        return Some(format!("for a domain and all below it, write \"{domain}\", \"*.{domain}\""));
    }
    let several: Vec<_> = text.split([',', ';', ' ', '\n']).filter(|part| !part.is_empty()).collect();
    (several.len() > 1 && several.iter().all(is_pattern)).then(|| "write each host as a string of its own".into())
}
