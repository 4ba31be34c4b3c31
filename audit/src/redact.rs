//! Takes secrets out of a record before it is stored.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use regex::{Captures, Regex};
use sandgate_guard_protocol::{Event, Program, Request};
use sandgate_policies::{Command, Operation};

use crate::record::DecisionRecord;

/// A plain word to a shell, so that a redacted line can still be read and decided again.
pub(crate) const MASK: &str = "REDACTED";
const SUMMARY_BYTES: usize = 1_000;

const SECRET_NAME: &str =
    "(?i-u:secret|token|passw(?:or)?d|passphrase|api_?-?key|access_?-?key|private_?-?key|credential)";

/// Where a shape has a capture group, only that part is masked.
const SHAPES: &[&str] = &[
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----([A-Za-z0-9+/=\s\\:,-]*?)(?:-----END|\z)",
    r"eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*",
    r"(?-u:\b)(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"(?-u:\b)(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|sk_live_|rk_live_|e2b_|dtn_|npm_|pypi-|hf_|AIza)[A-Za-z0-9_-]{20,}",
    r#"://[^/\s:@'"]*:([^/\s'"]+)@"#,
    r#"(?i-u:authorization|x-api-key|api-key|private-token): *(?:[A-Za-z]+ +)?([^\s'"$]{6,})"#,
    r#"(?:curl|wget) [^\n|;&]*?(?:-u|--user)[ =]?['"]?[^\s:'"]+:([^\s'"$]+)"#,
    r#"--(?:password|passwd|token|api-key|secret) +['"]?([^\s'"$;&|()<>-][^\s'";&|()<>]*)"#,
];

/// Matches `NAME=value` and `"name": "value"` where the name speaks of a secret.
const ASSIGNED: &str = r#"[A-Za-z0-9_]*(?:=([^\s'"$`;&|()<>=]+)|["']? ?[=:] ?"([^"$`\n]+)"|["']? ?[=:] ?'([^'\n]+)')"#;

#[derive(Clone)]
pub struct Redactor {
    patterns: Vec<Regex>,
    secret_name: Regex,
}

impl Redactor {
    /// The known shapes, and `extra` regular expressions.
    pub fn new(extra: &[String]) -> Result<Self, regex::Error> {
        // Every command makes a redactor twice: to check the config, and to use.
        static BUILT_IN: LazyLock<Result<Redactor, regex::Error>> = LazyLock::new(Redactor::built_in);
        let mut redactor = BUILT_IN.clone()?;
        for pattern in extra {
            redactor.patterns.push(Regex::new(pattern)?);
        }
        Ok(redactor)
    }

    fn built_in() -> Result<Self, regex::Error> {
        let assigned = format!("{SECRET_NAME}{ASSIGNED}");
        let all = SHAPES.iter().copied().chain([assigned.as_str()]);
        Ok(Self { patterns: all.map(Regex::new).collect::<Result<_, _>>()?, secret_name: Regex::new(SECRET_NAME)? })
    }

    pub fn redact(&self, text: &mut String) {
        for pattern in &self.patterns {
            if pattern.is_match(text)
                && let Cow::Owned(masked) = pattern.replace_all(text, mask)
            {
                *text = masked;
            }
        }
    }

    /// Whether a variable of this name is taken to hold a secret.
    pub fn is_secret_name(&self, name: &str) -> bool {
        self.secret_name.is_match(name)
    }

    pub fn decision(&self, record: &mut DecisionRecord) {
        // A secret in the call's environment may also be spelled out in its text, or in the reason that quotes it.
        let mut known = Vec::new();
        for operation in record.question.iter_mut().flat_map(|question| &mut question.operations) {
            if let Operation::Runtime(Request::Exec { program, .. } | Request::File { by: program, .. }) = operation {
                known.append(&mut program.secrets);
            }
            if let Operation::Exec(exec) = operation {
                for (name, value) in &mut exec.env {
                    let value = std::mem::replace(value, MASK.into());
                    known.extend((value.len() >= 6 && self.secret_name.is_match(name)).then_some(value));
                }
            }
        }
        // A secret in a host's name comes back in lowercase, which its pattern may not match.
        for pattern in self.patterns.iter().filter(|_| !record.hosts.is_empty()) {
            let secrets = pattern.captures_iter(&record.summary).filter_map(|found| found.iter().flatten().last());
            let in_a_host =
                |secret: &String| secret.len() >= 6 && record.hosts.iter().any(|host| host.contains(secret));
            known.extend(secrets.map(|secret| secret.as_str().to_ascii_lowercase()).filter(in_a_host));
        }
        let redact = |text: &mut String| {
            for secret in &known {
                *text = text.replace(secret, MASK);
            }
            self.redact(text);
        };

        // Cut only after redacting: half a key no longer has its shape.
        redact(&mut record.summary);
        if record.summary.len() > SUMMARY_BYTES {
            record.summary.truncate(record.summary.floor_char_boundary(SUMMARY_BYTES));
            record.summary.push('…');
        }
        record.reason.iter_mut().chain(&mut record.hosts).for_each(redact);
        for event in record.activity.iter_mut().flat_map(|activity| &mut activity.events) {
            match event {
                Event::Started { path, arguments, .. } => {
                    redact(path);
                    each_argument(arguments, redact);
                }
                Event::Written { path: text, .. }
                | Event::Deleted { path: text, .. }
                | Event::Closed { what: text, .. } => redact(text),
            }
        }
        let Some(question) = &mut record.question else { return };
        for operation in &mut question.operations {
            each_text(operation, redact);
        }
        if let Some(sandbox) = question.sandbox.as_mut().filter(|sandbox| !sandbox.tags.is_empty()) {
            for (name, value) in &mut Arc::make_mut(sandbox).tags {
                if self.secret_name.is_match(name) { *value = MASK.into() } else { redact(value) }
            }
        }
    }
}

fn each_text(operation: &mut Operation, visit: impl Fn(&mut String)) {
    match operation {
        Operation::Exec(exec) => match &mut exec.command {
            Command::Line(text) | Command::Opaque(text) => visit(text),
            Command::Argv(argv) => each_argument(argv, visit),
        },
        Operation::RunCode { code: text, .. }
        | Operation::File { path: text, .. }
        | Operation::ManageProvider { route: text } => visit(text),
        Operation::Connect(connect) => {
            if let Some(path) = &mut connect.path {
                visit(path);
            }
        }
        Operation::CreateSandbox(create) => visit(&mut create.template),
        Operation::Runtime(Request::Exec { program, cwd: path, .. } | Request::File { by: program, path, .. }) => {
            let Program { paths, aliases, arguments, .. } = program;
            paths.iter_mut().chain(aliases).chain([path]).for_each(&visit);
            each_argument(arguments, visit);
        }
        _ => {}
    }
}

/// Some shapes span two arguments, so each is read after the one before it.
fn each_argument(arguments: &mut [String], visit: impl Fn(&mut String)) {
    let mut before = String::new();
    for argument in arguments {
        let mut pair = format!("{before} {argument}");
        visit(&mut pair);
        let rest = pair.strip_prefix(&before).and_then(|rest| rest.strip_prefix(' '));
        *argument = rest.unwrap_or(MASK).to_owned();
        before = if argument.starts_with('-') && !argument.contains(' ') {
            format!("curl {argument}")
        } else {
            String::new()
        };
    }
}

fn mask(found: &Captures) -> String {
    let whole = found.get_match();
    let Some(secret) = found.iter().skip(1).flatten().next() else { return MASK.into() };
    let (before, rest) = whole.as_str().split_at(secret.start() - whole.start());
    format!("{before}{MASK}{}", rest.split_at(secret.len()).1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redacted(text: &str) -> String {
        let mut text = text.to_owned();
        Redactor::new(&["ACME-[0-9]{6}".into()]).unwrap().redact(&mut text);
        text
    }

    #[test]
    fn masks_secrets_and_keeps_the_rest() {
        for (text, expected) in [
            ("git clone https://bob:p@ss@host/r.git", "git clone https://bob:REDACTED@host/r.git"),
            ("curl -H 'Authorization: Bearer abcdef123' x", "curl -H 'Authorization: Bearer REDACTED' x"),
            ("curl -s -u bob:hunter2 x", "curl -s -u bob:REDACTED x"),
            ("DB_PASSWORD=hunter2; run", "DB_PASSWORD=REDACTED; run"),
            ("export API_KEY=\"a b\" && run", "export API_KEY=\"REDACTED\" && run"),
            (r#"{"client_secret": "abc"}"#, r#"{"client_secret": "REDACTED"}"#),
            ("mysql --password hunter2 db", "mysql --password REDACTED db"),
            ("echo AKIAAAAAAAAAAAAAAAAA eyJhbGciOiJ9.eyJzdWIiOiJ9.c2ln", "echo REDACTED REDACTED"),
            ("-----BEGIN PRIVATE KEY-----\nabc\n-----END", "-----BEGIN PRIVATE KEY-----REDACTED-----END"),
            ("lookup ACME-123456", "lookup REDACTED"),
        ] {
            assert_eq!(redacted(text), expected);
        }
    }

    /// Redaction must not become a way to hide a command from the record.
    #[test]
    fn leaves_commands_readable() {
        for text in [
            "TOKEN=$(cat f) run",
            "TOKEN=\"$(rm -r x)\"",
            "grep -rn token src",
            "pip install task-runner-with-a-long-name",
        ] {
            assert_eq!(redacted(text), text);
        }
    }

    #[test]
    fn masks_a_secret_that_is_its_own_argument() {
        let argv = |words: [&str; 4]| {
            Operation::Exec(sandgate_policies::Exec::new(Command::Argv(words.map(Into::into).into())))
        };
        let mut operation = argv(["mysql", "--password", "hunter2", "db"]);
        let redactor = Redactor::new(&[]).unwrap();
        each_text(&mut operation, |text| redactor.redact(text));
        assert_eq!(operation, argv(["mysql", "--password", MASK, "db"]));
    }
}
