//! File and URL paths in the one spelling that policies see.

use percent_encoding::percent_decode_str;
pub use sandgate_guard_protocol::path::resolve;

use crate::Sandbox;
use crate::shell::Account;

impl Sandbox {
    /// The absolute path that policy decides on, for a file call by `user` whose relative paths start at `base`.
    pub fn decided_path(&self, user: Option<&str>, base: Option<&str>, path: &str) -> String {
        let account = Account::new(&self.home, user);
        account.resolve(&account.directory(base), path)
    }
}

/// As [`resolve`], also seeing through the links to the root and the working directory in `/proc`.
pub fn resolve_file(cwd: &str, path: &str) -> String {
    let mut path = resolve(cwd, path);
    // The kernel follows at most 40 links.
    for _ in 0..40 {
        let Some((_, link)) = path.strip_prefix("/proc/").and_then(|rest| rest.split_once('/')) else { break };
        path = match link.split_once('/').unwrap_or((link, "")) {
            ("root", rest) => resolve("/", rest),
            ("cwd", rest) => resolve(cwd, rest),
            _ => break,
        };
    }
    path
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Whether a shell glob matches one name. A bracket expression counts as any one character.
pub fn glob_matches(glob: &str, name: &str) -> bool {
    if name.starts_with('.') && !glob.starts_with('.') {
        return false;
    }
    let name: Vec<char> = name.chars().collect();
    // The lengths of the prefixes of `name` that the glob so far can match, in order.
    let mut ends = vec![0];
    let mut rest = glob.chars();
    while let (Some(c), Some(&shortest)) = (rest.next(), ends.first()) {
        let after_bracket = if c == '[' { rest.as_str().split_once(']') } else { None };
        if let Some((inside, after)) = after_bracket {
            rest = after.strip_prefix(']').filter(|_| inside.starts_with('[')).unwrap_or(after).chars();
        }
        let fits = |end: &&usize| name.get(**end).is_some_and(|&n| n == c || c == '?' || after_bracket.is_some());
        ends = match c {
            '*' => (shortest..=name.len()).collect(),
            _ => ends.iter().filter(fits).map(|end| end + 1).collect(),
        };
    }
    ends.contains(&name.len())
}

/// Each path that a server might take a request's path to mean.
///
/// Servers differ on whether `..%2f`, `..\` and `..;/` climb, so a path with any of them is decided both ways.
pub fn url_readings(path: &str) -> Vec<String> {
    let decode = |path: &str| percent_decode_str(path).decode_utf8_lossy().into_owned();
    let climb = |path: &str| {
        let resolved = resolve("/", path);
        let is_directory = resolved != "/" && matches!(base_name(path), "" | "." | "..");
        if is_directory { resolved + "/" } else { resolved }
    };
    if path.is_empty() {
        return vec![String::new()];
    }
    let decoded = decode(path);
    let lenient = decode(&decode(&decoded)).replace('\\', "/");
    let lenient: Vec<_> = lenient.split('/').map(|part| part.split(';').next().unwrap_or(part)).collect();
    let mut readings = vec![climb(&decoded)];
    if lenient.contains(&"..") {
        for reading in [climb(&lenient.join("/")), decode(&climb(path))] {
            if !readings.contains(&reading) {
                readings.push(reading);
            }
        }
    }
    readings
}
