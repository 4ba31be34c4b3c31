//! What may be a secret in a command, for a record that should hold none.

mod programs;
mod words;

use std::ops::Range;
use std::sync::LazyLock;

use regex_automata::meta::Regex;

pub use self::programs::may_prompt;
use crate::assignment::{self, Assignment, is_placeholder};
use crate::bytes::{compile, part};
use crate::{Kinds, Scanner};

/// Phrases whose capture group is a secret.
const PHRASES: &[&str] = &[
    r#"(?i:identified (?:with \w+ )?by|password(?: for \S+ ?=)?|secret) \\?'([^'\\\n]+)\\?'"#,
    r#"(?i:identified (?:with \w+ )?by) \\?"([^"\\\n]+)\\?""#,
    r#"(?i:identified by) ([\w!@#%^*+-]{4,})"#,
    r#"\b(?:Bearer|Basic) ([\w.~+/=-]*[\dA-Z][\w.~+/=-]*[\dA-Z][\w.~+/=-]{4,})"#,
    r#"(?i:authorization): *[A-Za-z]+ +([^\s'"$]{6,})"#,
    r#"(?:\b(?:machine|login) \S+\s+password|\brequirepass|\bmasterauth)[ \t]+([^\s'"\\]+)"#,
    r#"(?:[aA]uth ?= ?|BasicAuth|\.login)\( ?\\?["'][^"'\n]*["'], ?\\?["']([^"'\\\n]+)"#,
    r#"(?i:ConvertTo-SecureString)(?: -String)? \\?["']([^"'\\\n]+)"#,
    r#"\b[\w.-]+:([^\s:@/'"]{3,})@(?:tcp|unix)\("#,
    r#"://([\w-]{16,})(?::x-oauth-basic|:)?@"#,
    r#"(?m:^|['"])[\w.*-]+:(?:\d{4,5}|\*):[\w*-]+:[\w-]+:([^\s:'"]+)"#,
];

/// A name and a value that stand apart, as in `define('DB_PASSWORD', 'x')` or a Kubernetes variable.
const PAIRS: &[&str] = &[
    r#"\( ?\\?["']([\w.-]+)\\?["'], ?\\?["']([^"'\\\n]+)\\?["'] ?\)"#,
    r#"(?i:name|key)\\?["']? ?[:=] ?\\?["']?([\w.-]+)\\?["']?[,\s]+\\?["']?(?i:\w*value)\\?["']? ?[:=] ?\\?["']?([^\s"'\\]+)"#,
];

const COOKIES: &str = r#"(?i:cookie): *([^'"\n]+)"#;

impl Scanner {
    /// All that may be a secret in a command or other text. The ranges may overlap, and are in no order.
    pub fn suspects(&self, text: &str) -> Vec<Range<usize>> {
        static PATTERNS: LazyLock<[Regex; 4]> =
            LazyLock::new(|| [&[assignment::NAME], PHRASES, PAIRS, &[COOKIES]].map(compile));
        let ([names, phrases, pairs, cookies], bytes) = (&*PATTERNS, text.as_bytes());
        let mut spans: Vec<_> = self.find(bytes, Kinds::ALL).into_iter().map(|finding| finding.span).collect();

        let mut masked_to = 0;
        for hit in names.find_iter(bytes) {
            let assigned = (hit.end() > masked_to).then(|| Assignment::read(bytes, hit.range())).flatten();
            if let Some(assigned) = assigned.filter(|assigned| assigned.is_suspect(bytes)) {
                masked_to = assigned.value.end;
                spans.push(assigned.value);
            }
        }
        let mut values: Vec<_> =
            phrases.captures_iter(bytes).filter_map(|groups| Some(groups.get_group(1)?.range())).collect();
        for groups in pairs.captures_iter(bytes) {
            let is_secret = |name: &str| assignment::is_secret_name(name) && name.len() > "password".len();
            let name = groups.get_group(1).and_then(|name| text.get(name.range())).filter(|name| is_secret(name));
            values.extend(name.and(groups.get_group(2)).map(|value| value.range()));
        }
        for header in cookies.captures_iter(bytes).filter_map(|groups| groups.get_group(1)) {
            values.extend(programs::cookie_values(text, header.range()));
        }
        words::each_command(text, |command, feeder| programs::secrets(text, command, feeder, &mut values));
        spans.extend(values.into_iter().filter(|value| !is_placeholder(part(bytes, value.clone()))));
        spans
    }
}
