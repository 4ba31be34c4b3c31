//! The packs and allowlists that ship inside the binary.

use serde::Deserialize;
use toml::Spanned;

use crate::error::{File, LoadError, did_you_mean};

/// Starts the name of every shipped file.
pub const PREFIX: &str = "builtin:";
pub const ALLOWLISTS: &str = "builtin:allowlists.toml";
pub const DEFAULT: [&str; 5] =
    ["baseline", "credential-files", "destructive-commands", "readable-commands", "remote-code"];

macro_rules! packs {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../packs/", $name, ".cedar")))),*] };
}

const PACKS: &[(&str, &str)] = packs![
    "baseline",
    "cloud",
    "code-hosts",
    "containers",
    "credential-files",
    "databases",
    "destructive-commands",
    "git-safety",
    "image-builders",
    "package-registries",
    "read-only-analyst",
    "readable-commands",
    "remote-code",
    "secret-screening",
    "sensitive-data",
    "strict-allowlist",
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Choice {
    packs: Vec<Spanned<String>>,
}

/// The packs that a `packs.toml` names.
pub fn chosen(file: &File) -> Result<Vec<&'static str>, LoadError> {
    let names = || PACKS.iter().map(|(name, _)| *name);
    let mut chosen = Vec::new();
    for typed in file.toml::<Choice>()?.packs {
        let name = typed.get_ref().trim().to_ascii_lowercase();
        match names().find(|known| *known == name) {
            Some(known) => chosen.push(known),
            None if name == "default" => chosen.extend(DEFAULT),
            None => {
                let problem = file.problem(typed.span(), format!("there is no pack `{name}`"));
                return Err(problem.with_help(did_you_mean(&name, names().chain(["default"]))).into());
            }
        }
    }
    Ok(chosen)
}

/// These packs and the ready-made allowlists, as (name, text).
pub fn files(chosen: &[&str]) -> impl Iterator<Item = (String, String)> {
    let packs = PACKS.iter().filter(|(name, _)| chosen.contains(name));
    packs
        .map(|(name, text)| (format!("{PREFIX}{name}.cedar"), (*text).to_owned()))
        .chain([(ALLOWLISTS.to_owned(), include_str!("../packs/allowlists.toml").to_owned())])
}
