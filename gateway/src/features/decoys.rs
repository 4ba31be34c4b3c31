//! The scanner that screening uses, and the decoy credentials that it knows.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, ensure};
use sandgate_policies::{Channel, Decision, Operation, Severity};
use sandgate_scanner::Scanner;

use crate::config::Config;

pub const RULE: &str = "sandgate.decoy";
/// A shorter value could turn up by chance.
const SHORTEST: usize = 12;

#[derive(Default)]
pub struct Decoys {
    /// For every command's environment.
    pub variables: BTreeMap<String, String>,
    /// Each path, which may start with `~/`, and its text.
    pub files: Vec<(String, String)>,
}

impl Decoys {
    pub async fn open(config: &Config) -> anyhow::Result<(Self, Arc<Scanner>)> {
        let (mut decoys, mut scanner) = (Self::default(), config.screening.scanner()?);
        for (name, decoy) in &config.screening.decoys {
            let value =
                decoy.value.read(&config.dir).await.with_context(|| format!("screening.decoys.{name}.value"))?;
            ensure!(value.len() >= SHORTEST, "screening.decoys.{name}.value is shorter than {SHORTEST} characters");
            scanner.add_decoy(&value)?;
            let content = decoy.content.as_deref().unwrap_or("{}\n").replace("{}", &value);
            decoys.files.extend(decoy.file.clone().map(|path| (path, content)));
            decoys.variables.extend(decoy.variable.clone().map(|variable| (variable, value)));
        }
        Ok((decoys, Arc::new(scanner)))
    }

    pub fn is_empty(&self) -> bool {
        self.variables.is_empty() && self.files.is_empty()
    }
}

/// A decoy that has been seen alerts, whatever the rules say.
pub fn alert(operations: &[Operation], decision: &mut Decision) {
    if let [Operation::Disclose(disclose)] = operations
        && disclose.findings.contains("decoy")
    {
        let severity = if disclose.channel == Channel::Egress { Severity::Critical } else { Severity::High };
        decision.alerts.insert(RULE.to_owned(), severity);
    }
}
