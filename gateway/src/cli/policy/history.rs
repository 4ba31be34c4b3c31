//! The recorded calls that policy decided, and the text that decided them.

use std::process::ExitCode;

use anyhow::{Context, bail};
use sandgate_audit::{DecisionRecord, Filter, policy_sources, query};
use sandgate_policies::{Question, RUNTIME_FLOOR};
use sandgate_store::Store;
use serde_json::json;

use super::{Common, print};
use crate::config::Config;

/// Stands in a record for the rules that would have refused, when the whole gateway is in shadow mode.
pub const SHADOW_MODE: &str = "sandgate.shadow-mode";
const PAGE: u32 = 500;

#[derive(clap::Args)]
pub struct ShowArgs {
    /// A record's policy_version, or its id
    version: String,
}

/// Reads the log a page at a time, newest first.
pub struct History<'a> {
    store: &'a Store,
    filter: Filter,
    page: std::vec::IntoIter<sandgate_audit::Call>,
}

impl<'a> History<'a> {
    pub fn new(store: &'a Store, filter: Filter) -> Self {
        Self { store, filter, page: Vec::new().into_iter() }
    }

    /// Passes over what the gateway decided by itself, such as a failed authentication.
    pub async fn next(&mut self) -> anyhow::Result<Option<(DecisionRecord, Question)>> {
        loop {
            if self.page.as_slice().is_empty() {
                self.page = query(self.store, &self.filter, PAGE).await?.into_iter();
            }
            let Some(mut record) = self.page.next().map(|call| call.record) else { return Ok(None) };
            self.filter.before = Some((record.time, record.id));
            let is_by_gateway = record
                .policies
                .iter()
                .any(|id| id.starts_with("sandgate.") && id != SHADOW_MODE && id != RUNTIME_FLOOR);
            if let Some(question) = record.question.take().filter(|_| !is_by_gateway) {
                return Ok(Some((record, question)));
            }
        }
    }
}

pub async fn show(common: &Common, args: &ShowArgs) -> anyhow::Result<ExitCode> {
    let store = Config::find(common.config.as_deref())?.open_store().await?;
    let mut version = args.version.trim().to_ascii_lowercase();
    if let Ok(id) = version.parse() {
        let call = query(&store, &Filter { id: Some(id), ..Filter::default() }, 1).await?.pop();
        version = call.with_context(|| format!("no record has the id {id}"))?.record.policy_version;
    }
    let Some(sources) = policy_sources(&store, &version).await? else {
        bail!(
            "no policy version `{version}` is stored; give a whole policy_version from `sandgate audit query --json`"
        );
    };
    for (name, text) in sources.files() {
        match common.json {
            true => print::json(&json!({ "version": version, "file": name, "text": text })),
            false => print::line(format_args!("==> {name} <==\n{text}")),
        }
    }
    Ok(ExitCode::SUCCESS)
}
