//! `teams.toml` and `organisation.toml`: the teams, the other groups, who is only observed, and the local time.

use std::collections::{BTreeMap, BTreeSet};

use chrono_tz::{TZ_VARIANTS, Tz};
use serde::Deserialize;
use toml::Spanned;

use crate::error::{File, Problem, did_you_mean};
use crate::{LoadError, Sources, layout};

const TEAM_EXAMPLE: &str = "write one line [NAME] for each team";

pub struct Organisation {
    /// `None` without a `teams.toml`, and then `teams/` is a folder like any other.
    pub teams: Option<BTreeSet<String>>,
    /// Every group that there is, teams included, if either file declares them.
    pub groups: Option<BTreeSet<String>>,
    pub observed: BTreeSet<String>,
    pub zone: Tz,
}

/// A map, since serde would read the list `teams = ["a"]` as a struct, and so as one team named `teams`.
type Team = BTreeMap<TeamKey, String>;

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
enum TeamKey {
    /// For the reader.
    Description,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    time_zone: Option<Spanned<String>>,
    groups: Option<Vec<String>>,
    observe: Vec<Spanned<String>>,
}

impl Organisation {
    pub fn load(sources: &Sources) -> Result<Self, LoadError> {
        let teams = sources.file(layout::TEAMS).map(|file| read_teams(&file)).transpose()?;
        let mut organisation = Self { groups: teams.clone(), teams, observed: BTreeSet::new(), zone: Tz::UTC };
        if let Some(file) = sources.file(layout::ORGANISATION) {
            organisation.apply(&file)?;
        }
        LoadError::unless_empty(sources.files().filter_map(|(name, _)| organisation.misplaced(name)).collect())?;
        Ok(organisation)
    }

    /// The team whose folder holds this file.
    pub fn team_of<'a>(&self, file: &'a str) -> Option<&'a str> {
        layout::team_folder(file).filter(|_| self.teams.is_some()).map(|(team, _)| team)
    }

    /// Why no agent can be in this group, and what to write instead.
    pub fn undeclared(&self, group: &str) -> Option<(String, Option<String>)> {
        let declared = self.groups.as_ref().filter(|declared| !declared.contains(group))?;
        let nearest = did_you_mean(group, declared.iter().map(String::as_str));
        let message = format!("neither teams.toml nor `groups` in organisation.toml declares the group `{group:.100}`");
        Some((message, nearest))
    }

    fn apply(&mut self, file: &File) -> Result<(), LoadError> {
        let settings: Settings = file.toml()?;
        if let Some(groups) = settings.groups {
            self.groups.get_or_insert_default().extend(groups.iter().map(|group| group.trim().to_owned()));
        }
        for group in &settings.observe {
            let name = group.get_ref().trim();
            if let Some((message, help)) = self.undeclared(name) {
                return Err(file.problem(group.span(), message).with_help(help).into());
            }
            self.observed.insert(name.to_owned());
        }
        if let Some(typed) = &settings.time_zone {
            let name = typed.get_ref().trim().replace(' ', "_");
            self.zone = *TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(&name)).ok_or_else(|| {
                let help = did_you_mean(&name, TZ_VARIANTS.iter().map(|zone| zone.name()));
                let problem = file.problem(typed.span(), format!("there is no time zone `{name:.100}`"));
                problem.with_help(help.or(Some("write its IANA name, such as Europe/Berlin".into())))
            })?;
        }
        Ok(())
    }

    /// A team's file in the wrong folder would hold for nobody, or for everybody.
    fn misplaced(&self, file: &str) -> Option<Problem> {
        let teams = self.teams.as_ref()?;
        match self.team_of(file) {
            Some(team) if teams.contains(team) => None,
            Some(team) => Some(
                Problem::new(file, format!("teams.toml declares no team `{team}`"))
                    .with_help(did_you_mean(team, teams.iter().map(String::as_str))),
            ),
            None => (layout::is_cedar(file) && layout::looks_like_a_teams(file, teams.iter())).then(|| {
                Problem::new(file, "is in no team's folder, so its rules would hold for every agent")
                    .with_help(Some("a team's files go in teams/NAME/".into()))
            }),
        }
    }
}

fn read_teams(file: &File) -> Result<BTreeSet<String>, LoadError> {
    let mut teams = BTreeMap::<String, String>::new();
    for typed in file.toml_like::<BTreeMap<Spanned<String>, Team>>(Some(TEAM_EXAMPLE))?.into_keys() {
        let name = typed.get_ref().trim();
        if name.is_empty() || name.starts_with('.') || name.contains(['/', '\\']) {
            return Err(file.problem(typed.span(), "a team's name must be one that a folder can have").into());
        }
        if let Some(other) = teams.insert(name.to_lowercase(), name.to_owned()) {
            return Err(file.problem(typed.span(), format!("`{name}` and `{other}` would share a folder")).into());
        }
    }
    Ok(teams.into_values().collect())
}
