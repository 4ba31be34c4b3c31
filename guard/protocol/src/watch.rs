//! The watch list: a cheap test that passes only what no rule could refuse, ask about or mark.

use serde::{Deserialize, Serialize};

use crate::{Access, Program, path};

/// For each kind of operation, the test that says that the gateway has to be asked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WatchList {
    /// Changes whenever the tests do.
    pub version: String,
    pub exec: Test,
    pub read: Test,
    pub write: Test,
    pub delete: Test,
    pub list: Test,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Test {
    All(Vec<Test>),
    Any(Vec<Test>),
    Not(Box<Test>),
    /// A file's real path, or one of a program's paths.
    Path(Pattern),
    /// The last part of that path.
    Name(Pattern),
    /// Any of a program's arguments.
    Argument(Pattern),
    /// Any of a program's arguments, read as a path from its working directory, passes this test.
    Operand(Box<Test>),
}

/// The literal pieces of a text, with anything between one and the next. One piece is the whole text.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pattern(pub Vec<String>);

struct Subject<'a> {
    path: &'a str,
    arguments: &'a [String],
    cwd: &'a str,
}

impl WatchList {
    /// For an agent that may do nothing.
    pub fn everything() -> Self {
        let version = "everything".into();
        Self {
            version,
            exec: Test::ALWAYS,
            read: Test::ALWAYS,
            write: Test::ALWAYS,
            delete: Test::ALWAYS,
            list: Test::ALWAYS,
        }
    }

    pub fn holds_file(&self, access: Access, path: &str) -> bool {
        let test = match access {
            Access::Read => &self.read,
            Access::Write => &self.write,
            Access::Delete => &self.delete,
            Access::List => &self.list,
        };
        test.passes(&Subject { path, arguments: &[], cwd: "/" })
    }

    /// Tries each of the program's names.
    pub fn holds_exec(&self, program: &Program, cwd: &str) -> bool {
        let mut paths = program.paths.iter().chain(&program.aliases);
        paths.any(|path| self.exec.passes(&Subject { path, arguments: &program.arguments, cwd }))
    }

    /// Every pattern that the tests of files put a path to. A rename that changes none of their answers changes no rule's.
    pub fn path_patterns(&self) -> Vec<&Pattern> {
        let mut patterns = Vec::new();
        let mut unread = vec![&self.read, &self.write, &self.delete, &self.list];
        while let Some(test) = unread.pop() {
            match test {
                Test::All(tests) | Test::Any(tests) => unread.extend(tests),
                Test::Not(test) => unread.push(test),
                Test::Path(pattern) => patterns.push(pattern),
                Test::Name(_) | Test::Argument(_) | Test::Operand(_) => {}
            }
        }
        patterns
    }
}

impl Test {
    pub const ALWAYS: Self = Self::All(Vec::new());
    pub const NEVER: Self = Self::Any(Vec::new());

    fn passes(&self, subject: &Subject) -> bool {
        match self {
            Self::All(tests) => tests.iter().all(|test| test.passes(subject)),
            Self::Any(tests) => tests.iter().any(|test| test.passes(subject)),
            Self::Not(test) => !test.passes(subject),
            Self::Path(pattern) => pattern.matches(subject.path),
            Self::Name(pattern) => pattern.matches(subject.path.rsplit('/').next().unwrap_or_default()),
            Self::Argument(pattern) => subject.arguments.iter().any(|argument| pattern.matches(argument)),
            Self::Operand(test) => subject
                .arguments
                .iter()
                .any(|argument| test.passes(&Subject { path: &path::resolve(subject.cwd, argument), ..*subject })),
        }
    }
}

impl Pattern {
    pub fn matches(&self, text: &str) -> bool {
        match self.0.as_slice() {
            [] => false,
            [whole] => text == whole,
            [first, middle @ .., last] => {
                let between = text.strip_prefix(first.as_str()).and_then(|rest| rest.strip_suffix(last.as_str()));
                let after = |rest: Option<_>, piece: &String| Some(str::split_once(rest?, piece.as_str())?.1);
                middle.iter().fold(between, after).is_some()
            }
        }
    }

    /// False only if this gives the same answer for both starts, whatever follows them.
    pub fn can_tell_apart(&self, one: &str, other: &str) -> bool {
        let pieces = self.0.iter().map(|piece| piece.bytes().map(Some).collect::<Vec<_>>());
        // `None` is a wildcard.
        let symbols = pieces.collect::<Vec<_>>().join(&None);
        places_after(&symbols, one) != places_after(&symbols, other)
    }
}

/// The places in a pattern that reading `start` can lead to.
fn places_after(symbols: &[Option<u8>], start: &str) -> Vec<usize> {
    let with_skips = |mut places: Vec<usize>| {
        let mut next = 0;
        while let Some(&place) = places.get(next) {
            if symbols.get(place) == Some(&None) {
                places.push(place + 1);
            }
            next += 1;
        }
        places.sort_unstable();
        places.dedup();
        places
    };
    start.bytes().fold(with_skips(vec![0]), |places, byte| {
        let step = |place: usize| match symbols.get(place)? {
            None => Some(place),
            Some(symbol) => (*symbol == byte).then_some(place + 1),
        };
        with_skips(places.into_iter().filter_map(step).collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> Pattern {
        Pattern(text.split('*').map(str::to_owned).collect())
    }

    /// Every text of up to four of these letters.
    fn texts(letters: &str) -> Vec<String> {
        let longer = |texts: &Vec<String>| {
            texts.iter().flat_map(|text| letters.chars().map(move |it| format!("{text}{it}"))).collect()
        };
        std::iter::successors(Some(vec![String::new()]), |texts| Some(longer(texts))).take(5).flatten().collect()
    }

    #[test]
    fn pieces_match_in_order_and_never_overlap() {
        for (text, path, expected) in [
            ("*/.ssh/*", "/home/u/.ssh/id", true),
            ("*/.ssh/*", "/home/u/.ssh", false),
            ("/a*a/", "/a/", false),
            ("/*b*c", "/cbc", true),
            ("/*b*c", "/cb", false),
            ("/etc", "/etc/x", false),
        ] {
            assert_eq!(pattern(text).matches(path), expected, "{text} {path}");
        }
    }

    #[test]
    fn starts_that_cannot_be_told_apart_match_alike() {
        let (paths, mut alike) = (texts("a/"), 0);
        for pattern in texts("a/*").iter().map(|text| pattern(text)) {
            for (one, other) in [("/a/", "//"), ("a/", "aa/"), ("/", "a/a/")] {
                if !pattern.can_tell_apart(one, other) {
                    alike += 1;
                    let agree =
                        |rest| pattern.matches(&format!("{one}{rest}")) == pattern.matches(&format!("{other}{rest}"));
                    assert!(paths.iter().all(agree), "{pattern:?} {one} {other}");
                }
            }
        }
        assert!(alike > 100, "{alike}");
    }
}
