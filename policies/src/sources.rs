//! The text of a policy directory.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};

use crate::error::{File, LoadError, Problem};
use crate::layout::{self, Use, is_cedar};
use crate::packs;

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_DIRECTORY_DEPTH: usize = 8;

/// Every file of a policy directory, with the shipped packs that it names, so that it can be stored and loaded again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sources {
    files: BTreeMap<String, String>,
    /// The files that were passed over, though they seem meant to be read.
    #[serde(skip)]
    pub(crate) unread: Vec<Problem>,
}

impl Sources {
    pub fn read(directory: &Path) -> Result<Self, LoadError> {
        let (mut paths, mut files, mut unread) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        list_directory(directory, "", &mut paths)?;
        let has_teams = paths.keys().any(|name| name.eq_ignore_ascii_case(layout::TEAMS));
        for (name, path) in paths {
            match layout::use_of(&name, has_teams, || read_text(&path).is_ok_and(|text| text.contains("[[test]]"))) {
                Use::Ignored => {}
                Use::Slip(problem) => unread.push(problem),
                Use::Refused(problem) => return Err(problem.into()),
                Use::Read(key) => {
                    let text = read_text(&path).map_err(|cause| LoadError::new(&key, cause))?;
                    if key.starts_with(packs::PREFIX) || files.insert(key.clone(), text).is_some() {
                        return Err(LoadError::new(key, "this name is already taken; rename the file"));
                    }
                }
            }
        }
        if !files.keys().any(|name| is_cedar(name) || name == "packs.toml") {
            unread.insert(0, Problem::new(directory.display(), "holds no *.cedar file and no packs.toml"));
            return Err(LoadError::of(unread));
        }
        Ok(Self { unread, ..Self::from_files(files)? })
    }

    /// As [`Sources::read`], for files held in memory as (name, text).
    pub fn from_files<N: Into<String>, T: AsRef<str>>(
        files: impl IntoIterator<Item = (N, T)>,
    ) -> Result<Self, LoadError> {
        // However an editor saved them, the same rules have the same version.
        let clean = |text: &str| text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let files = files.into_iter().map(|(name, text)| (name.into(), clean(text.as_ref()))).collect();
        let mut sources = Self { files, unread: Vec::new() };
        let chosen = sources.file("packs.toml").map(|file| packs::chosen(&file)).transpose()?;
        sources.files.extend(packs::files(&chosen.unwrap_or_default()));
        Ok(sources)
    }

    /// What [`Sources::files`] gave, with the shipped files as they were then.
    pub fn as_stored(files: impl IntoIterator<Item = (String, String)>) -> Self {
        Self { files: files.into_iter().collect(), unread: Vec::new() }
    }

    pub fn default_packs() -> Self {
        Self { files: packs::files(&packs::DEFAULT).collect(), unread: Vec::new() }
    }

    /// With one file added or replaced, a shipped one too.
    pub fn with_file(mut self, name: String, text: String) -> Self {
        self.files.insert(name, text);
        self
    }

    /// (name, text), in order of name. Shipped files' names start with `builtin:`.
    pub fn files(&self) -> impl Iterator<Item = (&str, &str)> {
        self.files.iter().map(|(name, text)| (name.as_str(), text.as_str()))
    }

    pub(crate) fn file(&self, name: &str) -> Option<File<'_>> {
        self.files.get_key_value(name).map(|(name, text)| File::new(name, text))
    }

    /// The organisation's file of this name, and then each team's, with the team.
    pub(crate) fn of_everyone<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (Option<&'a str>, File<'a>)> {
        let of_teams = self.files().filter_map(move |(path, text)| {
            let (team, _) = layout::team_folder(path).filter(|(_, rest)| *rest == name)?;
            Some((Some(team), File::new(path, text)))
        });
        self.file(name).map(|file| (None, file)).into_iter().chain(of_teams)
    }

    pub(crate) fn cedar_files(&self) -> impl Iterator<Item = File<'_>> {
        self.files().filter(|(name, _)| is_cedar(name)).map(|(name, text)| File::new(name, text))
    }

    /// SHA-256, in hex, of each name and text in turn, each preceded by its length as eight big-endian bytes.
    pub(crate) fn hash(&self) -> String {
        let mut hash = digest::Context::new(&digest::SHA256);
        for part in self.files().flat_map(|(name, text)| [name, text]) {
            hash.update(&(part.len() as u64).to_be_bytes());
            hash.update(part.as_bytes());
        }
        hex::encode(hash.finish())
    }
}

fn list_directory(directory: &Path, prefix: &str, paths: &mut BTreeMap<String, PathBuf>) -> Result<(), LoadError> {
    let failed = |error| LoadError::new(directory.display(), format!("cannot read the policy directory: {error}"));
    if prefix.matches('/').count() > MAX_DIRECTORY_DEPTH {
        return Err(LoadError::new(directory.display(), format!("is over {MAX_DIRECTORY_DEPTH} directories deep")));
    }
    for entry in fs::read_dir(directory).map_err(failed)? {
        let entry = entry.map_err(failed)?;
        let (path, base) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        // Editors' lock files, .git, and the ..data links of a Kubernetes volume.
        if base.starts_with('.') {
            continue;
        }
        if path.is_dir() {
            list_directory(&path, &format!("{prefix}{base}/"), paths)?;
        } else {
            paths.insert(format!("{prefix}{base}"), path);
        }
    }
    Ok(())
}

fn read_text(path: &Path) -> Result<String, String> {
    let metadata = fs::metadata(path).map_err(|error| error.to_string())?;
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return Err(format!("is not a regular file of at most {} MiB", MAX_FILE_BYTES >> 20));
    }
    let bytes = fs::read(path).map_err(|error| error.to_string())?;
    if bytes.starts_with(&[0xff, 0xfe]) || bytes.starts_with(&[0xfe, 0xff]) {
        return Err("is saved as UTF-16; save it as UTF-8".into());
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = error.as_bytes().iter().take(error.utf8_error().valid_up_to());
        format!("line {} is not UTF-8; save the file as UTF-8", 1 + valid.filter(|&&byte| byte == b'\n').count())
    })
}
