//! Which files of a policy directory are read, and which only look as if they would be.

use crate::error::Problem;
use crate::groups::resembles;

pub const ALLOWLISTS: &str = "allowlists.toml";
pub const EXCEPTIONS: &str = "exceptions.toml";
pub const ORGANISATION: &str = "organisation.toml";
pub const TEAMS: &str = "teams.toml";

/// What the first release read. It refused a misspelling of one of these, and passed over any other file.
pub const FIRST_SETTINGS: [&str; 4] = [ALLOWLISTS, "packs.toml", "programs.toml", "semantic.toml"];
pub const LATER_SETTINGS: [&str; 3] = [EXCEPTIONS, ORGANISATION, TEAMS];
const TEAM_SETTINGS: [&str; 2] = [ALLOWLISTS, EXCEPTIONS];
/// What an editor or a converter adds to a name. A backup's ending, such as `.bak` or `~`, is no slip.
const ADDED_ENDINGS: [&str; 5] = [".txt", ".json", ".rtf", ".doc", ".docx"];

pub enum Use {
    /// Under this name.
    Read(String),
    Ignored,
    /// Its author meant it to be read.
    Slip(Problem),
    Refused(Problem),
}

/// `holds_tests` looks inside the file.
pub fn use_of(name: &str, has_teams: bool, holds_tests: impl FnOnce() -> bool) -> Use {
    let folder = team_folder(name).filter(|_| has_teams);
    let within = folder.map_or(name, |(_, rest)| rest).to_ascii_lowercase();
    let is_read_here =
        if folder.is_some() { TEAM_SETTINGS.contains(&&*within) } else { settings().any(|it| it == within) };
    if is_read_here {
        return Use::Read(folder.map(|(team, _)| format!("teams/{team}/")).unwrap_or_default() + &within);
    }
    if is_cedar(name) || is_in_tests(&within) {
        return Use::Read(name.to_owned());
    }

    let unread = |help: String| Problem::new(name, "is not a file that Sandgate reads").with_help(Some(help));
    let base = within.rsplit('/').next().unwrap_or_default();
    let (stem, ending) = base.rsplit_once('.').unwrap_or((base, ""));
    let is_near = |known: &&str| ending == "toml" && strsim::osa_distance(known, &within) <= 2;
    if let Some(meant) = FIRST_SETTINGS.into_iter().filter(|known| *known != within).find(is_near) {
        return Use::Refused(unread(format!("did you mean `{meant}`?")));
    }
    let shorn = ADDED_ENDINGS.iter().find_map(|ending| base.strip_suffix(ending));
    let is_other_format =
        |known: &&str| known.strip_suffix(".toml") == Some(stem) && ["txt", "json", "yaml", "yml"].contains(&ending);
    let help = if ending == "toml" && holds_tests() {
        "tests are read from tests/*.toml, and with a teams.toml from teams/NAME/tests/*.toml".to_owned()
    } else if base.ends_with(".cedar.json") {
        "rules are read as Cedar text: convert it with `cedar translate-policy --direction json-to-cedar`".to_owned()
    } else if let Some(meant) = shorn.filter(|rest| is_cedar(rest) || rest.ends_with(".toml")) {
        format!("save it as plain text, named `{meant}`")
    } else if strsim::osa_distance(ending, "cedar") == 1 && ending.chars().all(char::is_alphabetic) {
        format!("did you mean `{stem}.cedar`?")
    } else if settings().any(|known| known == base) {
        "it is read at the top of the directory, and a team's own folder takes allowlists.toml and exceptions.toml"
            .into()
    } else if let Some(meant) = settings().find(|known| is_near(known) || is_other_format(known)) {
        format!("did you mean `{meant}`?")
    } else {
        return Use::Ignored;
    };
    Use::Slip(unread(help))
}

/// The team and the rest of the name, for a file in `teams/NAME/`.
pub fn team_folder(name: &str) -> Option<(&str, &str)> {
    let (top, rest) = name.split_once('/')?;
    rest.split_once('/').filter(|_| top.eq_ignore_ascii_case("teams"))
}

/// Whether a file outside the teams' folders lies where somebody would take it for a team's.
pub fn looks_like_a_teams<'a>(name: &str, mut teams: impl Iterator<Item = &'a String>) -> bool {
    name.split_once('/').is_some_and(|(top, _)| resembles(top, "teams") || teams.any(|team| resembles(top, team)))
}

pub fn is_cedar(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(".cedar")
}

pub fn is_test(name: &str) -> bool {
    is_in_tests(&team_folder(name).map_or(name, |(_, rest)| rest).to_ascii_lowercase())
}

fn is_in_tests(lower: &str) -> bool {
    lower.starts_with("tests/") && lower.ends_with(".toml")
}

fn settings() -> impl Iterator<Item = &'static str> {
    FIRST_SETTINGS.into_iter().chain(LATER_SETTINGS)
}
