//! The files behind a glob or inside a directory.
//!
//! The gateway cannot list a sandbox's files, but it knows which paths the forbids care about. So `cat v*/key` is also
//! decided as `vault/key` when a rule names `vault`.

use super::Rule;
use crate::path::glob_matches;
use crate::shell::{ANY_DEPTH, Depth, FileUse};

/// Other paths that this use reaches, and that a forbid would treat differently.
pub fn paths(file: &FileUse, rules: &[&Rule], home: &str) -> Vec<String> {
    let mut guesses = Vec::new();
    if !file.glob && file.depth == Depth::Itself {
        return guesses;
    }
    let patterns = rules.iter().filter(|rule| rule.forbids).flat_map(|rule| &rule.paths);
    let at_top = file.path.replace(ANY_DEPTH, "/");
    if at_top != file.path && fill_in(&at_top, home, home) == home {
        guesses.push(home.to_owned());
    }
    for pattern in patterns.filter(|pattern| !pattern.matches(&file.path)) {
        let text = pattern.as_glob();
        // What `find` finds by name may be at the top, but that matters only to a rule that is about the name.
        let path = if text.ends_with("/*") { &file.path } else { &at_top };
        let path = if file.glob { fill_in(path, &text, home) } else { path.clone() };
        let inside = format!("{}/", path.trim_end_matches('/'));
        let candidates = [
            Some(path),
            (file.depth != Depth::Itself).then(|| format!("{inside}*")),
            (file.depth == Depth::Everything && text.starts_with(&inside)).then_some(text),
        ];
        guesses.extend(candidates.into_iter().flatten().find(|guess| pattern.matches(guess)));
    }
    guesses.sort();
    guesses.dedup();
    guesses
}

/// Replaces the parts of a glob that could be names in `pattern`.
fn fill_in(glob: &str, pattern: &str, home: &str) -> String {
    let names: Vec<_> = pattern.split('/').collect();
    let mut aligned = true;
    let is_in_home = |depth: usize| {
        let directory = || glob.split('/').take(depth);
        let is_at = |path: &str| {
            let fits = |(part, name): (&str, &str)| name == "*" || glob_matches(part, name);
            path.split('/').count() == depth && directory().zip(path.split('/')).all(fits)
        };
        [home, "/root", "/home/*"].into_iter().any(is_at)
    };
    let parts = glob.split('/').enumerate().map(|(at, part)| {
        let wild = as_glob(part);
        let fits = |name: &&str| !name.contains('*') && glob_matches(&wild, name);
        let here = names.get(at).copied().filter(|name| aligned && (*name == part || fits(name)));
        aligned = here.is_some() || (aligned && names.get(at) == Some(&"*"));
        // Away from where the pattern puts it, `*` or `*.json` could be any name at all, and so stands for none.
        // The same goes for `.*`, except in a home, where hidden files hold the credentials.
        let is_general = || wild.starts_with('*') || (!wild.contains(char::is_alphanumeric) && !is_in_home(at));
        let elsewhere = || names.iter().copied().find(|name| fits(name) && !is_general());
        here.or_else(elsewhere).unwrap_or(part)
    });
    parts.collect::<Vec<_>>().join("/")
}

/// In `va${x}ult` the unknown text could be anything. A part with no known text at all is left to match nothing.
fn as_glob(part: &str) -> String {
    let mut pieces = part.split("${");
    let start = pieces.next().unwrap_or("").to_owned();
    let glob = pieces.fold(start, |glob, piece| glob + "*" + piece.split_once('}').map_or(piece, |(_, after)| after));
    if glob.bytes().all(|byte| byte == b'*') { part.to_owned() } else { glob }
}
