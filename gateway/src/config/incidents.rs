//! `[screening]` and `[alerts]`: what to look for beside the built-in kinds, and who hears of it.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use sandgate_policies::Severity;
use sandgate_scanner::Scanner;
use serde::Deserialize;

use super::{Text, Webhook};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Screening {
    /// Regular expressions, by the name of their finding.
    pub patterns: BTreeMap<String, String>,
    pub decoys: BTreeMap<String, Decoy>,
}

/// A credential that opens nothing, and that no honest task has a use for.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Decoy {
    pub value: Text,
    pub variable: Option<String>,
    pub file: Option<String>,
    /// The file's text, with `{}` for the value.
    pub content: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Alerts {
    pub webhook: Option<Webhook>,
    /// The least that is sent to the webhook.
    pub send_from: Option<Severity>,
}

impl Screening {
    /// With the patterns. The decoys' values may have to be read first.
    pub fn scanner(&self) -> anyhow::Result<Scanner> {
        let mut scanner = Scanner::default();
        for (name, pattern) in &self.patterns {
            scanner.add_pattern(name, pattern).with_context(|| format!("screening.patterns.{name}"))?;
        }
        Ok(scanner)
    }

    pub(super) fn check(&self) -> anyhow::Result<()> {
        for (name, Decoy { variable, file, content, .. }) in &self.decoys {
            let is_name =
                |text: &String| !text.is_empty() && text.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
            ensure!(
                variable.is_some() || file.is_some(),
                "screening.decoys.{name} needs a file or a variable to be in"
            );
            ensure!(variable.iter().all(is_name), "screening.decoys.{name}.variable is not a variable's name");
            ensure!(
                file.iter().all(|file| file.starts_with('/') || file.starts_with("~/")),
                "screening.decoys.{name}.file must start with / or ~/"
            );
            ensure!(
                content.iter().all(|content| file.is_some() && content.contains("{}")),
                "screening.decoys.{name}.content needs a file, and {{}} for the value"
            );
        }
        self.scanner().map(drop)
    }
}

impl super::Config {
    /// What is kept out of records beside the built-in kinds.
    pub fn redactor(&self) -> anyhow::Result<sandgate_audit::Redactor> {
        let own = self.audit.redact.iter().chain(self.screening.patterns.values());
        Ok(sandgate_audit::Redactor::new(&own.cloned().collect::<Vec<_>>())?)
    }

    /// The hosts whose HTTPS the egress proxy opens, for some agent at least.
    pub fn inspected_hosts(&self) -> Vec<sandgate_policies::HostPattern> {
        let bound = self.egress.iter().flat_map(|egress| egress.secrets.values()).flat_map(|secret| &secret.hosts);
        self.egress.iter().flat_map(|egress| &egress.inspect).chain(bound).cloned().collect()
    }

    /// Of rules that can never match with this config.
    pub fn rule_warnings(&self, policies: &sandgate_policies::PolicySet) -> Vec<sandgate_policies::Problem> {
        let scanner = self.screening.scanner().unwrap_or_default();
        let findings: Vec<_> = scanner.kinds().map(|(_, name)| name).collect();
        [policies.blind_rules(&self.inspected_hosts()), policies.unknown_findings(&findings)].concat()
    }
}
