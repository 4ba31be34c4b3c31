//! What the checks of one account found, and how that is shown.

use std::net::IpAddr;

use sandgate_adapters::{Kind, Refusal};
use serde_json::json;

use super::advice::advice;
use crate::cli::print;

/// What an error's text is cut into words at.
const BETWEEN_WORDS: &str = " \t\r\n\"'`,;=(){}<>\\";
/// How a name with one dot starts if it is a setting's or a rule's, and no host's.
const SETTINGS: [&str; 5] = ["options.", "[providers.", "policies.", "sandgate.", "network."];

pub enum Finding {
    /// It works, or is enforced.
    Ok(String),
    /// It is not enforced, and the account accepts that or the provider has no means to.
    Gap(String),
    /// It could not be tried.
    Skipped(String),
    Failed(String),
}

pub struct Report {
    pub account: String,
    pub kind: String,
    pub api: &'static str,
    /// Never shown.
    pub secrets: Vec<String>,
    /// What tells of the organisation, and so is left out of JSON.
    pub private: Vec<String>,
    pub checks: Vec<(&'static str, Finding)>,
}

impl From<Refusal> for Finding {
    fn from(refusal: Refusal) -> Self {
        if refusal.is_unsupported() { Self::Skipped(refusal.message) } else { Self::Failed(refusal.message) }
    }
}

impl Finding {
    /// For a change of rules that was refused. Under the doctor's mandate, only an adapter's known limit forbids a call.
    pub fn of_unchanged_rules(refusal: Refusal) -> Self {
        match refusal.kind == Kind::Forbidden || refusal.is_unsupported() {
            true => Self::Gap(format!("a sandbox keeps a host that policy takes away: {refusal}")),
            false => refusal.into(),
        }
    }

    pub fn is_ok(&self) -> bool {
        matches!(self, Self::Ok(_))
    }

    fn parts(&self) -> (&'static str, &str) {
        match self {
            Self::Ok(detail) => ("ok", detail),
            Self::Gap(detail) => ("gap", detail),
            Self::Skipped(detail) => ("skipped", detail),
            Self::Failed(detail) => ("failed", detail),
        }
    }
}

impl Report {
    pub fn has_failed(&self) -> bool {
        self.checks.iter().any(|(_, finding)| matches!(finding, Finding::Failed(_)))
    }

    pub fn print(&self, as_json: bool) {
        for (check, finding) in &self.checks {
            let ((result, detail), ok) = (finding.parts(), !matches!(finding, Finding::Failed(_)));
            let (advice, detail) =
                ((!ok).then(|| advice(&self.kind, check, detail)).flatten(), without(detail, &self.secrets));
            if as_json {
                let detail = anonymous(&without(&detail, &self.private));
                print::json(&json!({
                    "provider": self.account, "kind": self.kind, "api": self.api, "check": check, "ok": ok,
                    "result": result, "detail": detail, "advice": advice, "version": env!("CARGO_PKG_VERSION"),
                }));
                continue;
            }
            let (verdict, name) = (if ok { result } else { "FAILED" }, format!("{} {}", self.account, self.api));
            print::line(format_args!("{verdict:7}  {name:14}  {check:11}  {}", print::plain(&detail)));
            if let Some(advice) = advice {
                print::line(format_args!("{:38}{advice}", ""));
            }
        }
    }
}

fn without(text: &str, hidden: &[String]) -> String {
    hidden.iter().filter(|it| !it.is_empty()).fold(text.to_owned(), |text, secret| text.replace(secret, "…"))
}

/// Without any word that could be a URL, a host, an address, an id or a token. A provider's error may hold any of them.
fn anonymous(text: &str) -> String {
    let hide = |piece: &str| {
        let word = piece.trim_end_matches(|letter| BETWEEN_WORDS.contains(letter) || ".:".contains(letter));
        let has_digit = word.contains(|letter: char| letter.is_ascii_digit());
        if word.matches('.').count() == 1 && SETTINGS.iter().any(|it| word.starts_with(it)) {
            return piece.to_owned();
        }
        let is_host = word.contains('.') && !word.starts_with('/');
        let is_address = word.parse::<IpAddr>().is_ok() || (word.starts_with('[') && word.contains(':'));
        match is_host
            || is_address
            || word.contains(['@'])
            || word.contains("://")
            || (has_digit && word.len() >= 10)
            || word.len() >= 32
        {
            true => piece.replacen(word, "…", 1),
            false => piece.to_owned(),
        }
    };
    text.split_inclusive(|letter| BETWEEN_WORDS.contains(letter)).map(hide).collect()
}

#[cfg(test)]
mod tests {
    use super::anonymous;

    #[test]
    fn json_keeps_the_cause_and_loses_what_names_the_organisation() {
        for (said, shown) in [
            ("the sandbox reached https://git.corp.test/a.", "the sandbox reached …."),
            ("no answer at 10.1.2.3:3128: or [fd00::1]:3128, or fd00::1", "no answer at …: or …, or …"),
            (r#"answered 403: {"team":"3f2b8c1e-77aa","by":"ann@corp"}"#, r#"answered 403: {"team":"…","by":"…"}"#),
            ("set options.v0_plan under [providers.daytona]", "set options.v0_plan under [providers.daytona]"),
            ("no route to sandgate.corp.test", "no route to …"),
            ("seccomp, at /.sandgate/guard", "seccomp, at /.sandgate/guard"),
        ] {
            assert_eq!(anonymous(said), shown);
        }
    }
}
