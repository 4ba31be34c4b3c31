//! The recorded calls that policy decided, and the text that decided them. Both come through the admin API.

use std::process::ExitCode;

use anyhow::Context;
use chrono::{DateTime, Utc};
use http::Method;
use sandgate_adapters::wire::{Query, encode};
use sandgate_audit::DecisionRecord;
use sandgate_policies::{MISSPELT_GROUP, OBSERVE_MODE, PolicySet, Question, RUNTIME_FLOOR, Rule, Sources};
use serde::Deserialize;
use serde_json::json;

use super::{Common, print};
use crate::admin::Page;
use crate::cli::api::Api;

/// Stands in a record for the rules that would have refused, when the whole gateway is in shadow mode.
pub const SHADOW_MODE: &str = "sandgate.shadow-mode";
/// Those of the gateway's own rules that stand for what policy said.
const OF_POLICY: [&str; 4] = [SHADOW_MODE, OBSERVE_MODE, RUNTIME_FLOOR, MISSPELT_GROUP];
const PAGE: u32 = 500;

#[derive(clap::Args)]
pub struct ShowArgs {
    /// A record's policy_version, or its id
    version: String,
}

/// Reads the log a page at a time, newest first.
pub struct History<'a> {
    api: &'a Api,
    /// For the next page, if there is one.
    query: Option<Query>,
    page: std::vec::IntoIter<DecisionRecord>,
}

#[derive(Deserialize)]
struct Version {
    files: Vec<File>,
}

#[derive(Deserialize)]
struct File {
    name: String,
    text: String,
}

impl<'a> History<'a> {
    pub fn new(api: &'a Api, since: Option<DateTime<Utc>>, filter: &[(&str, Option<String>)]) -> Self {
        let paging = [("since", since.map(|since| since.to_rfc3339())), ("limit", Some(PAGE.to_string()))];
        let pairs = filter.iter().cloned().chain(paging).filter_map(|(name, value)| Some((name.to_owned(), value?)));
        Self { api, query: Some(Query(pairs.collect())), page: Vec::new().into_iter() }
    }

    /// Passes over what the gateway decided by itself, such as a failed authentication.
    pub async fn next(&mut self) -> anyhow::Result<Option<(DecisionRecord, Question)>> {
        loop {
            for mut record in self.page.by_ref() {
                let is_gateways = |id: &String| id.starts_with(Rule::RESERVED) && !OF_POLICY.contains(&id.as_str());
                if let Some(question) = record.question.take().filter(|_| !record.policies.iter().any(is_gateways)) {
                    return Ok(Some((record, question)));
                }
            }
            let Some(mut query) = self.query.take() else { return Ok(None) };
            let page: Page<DecisionRecord> = self.api.get(&format!("/v1/audit/calls{query}")).await?;
            self.page = page.items.into_iter();
            self.query = page.next.map(|next| {
                query.0.insert("after".into(), next);
                query
            });
        }
    }
}

/// `None` if that version is not stored, or no longer loads.
pub async fn stored_set(api: &Api, version: &str) -> anyhow::Result<Option<PolicySet>> {
    let found: Option<Version> = api.find(Method::GET, &path(version), &()).await?;
    let files = found.map(|found| found.files.into_iter().map(|file| (file.name, file.text)));
    Ok(files.and_then(|files| PolicySet::from_sources(Sources::as_stored(files)).ok()))
}

pub async fn show(common: &Common, args: &ShowArgs) -> anyhow::Result<ExitCode> {
    let api = Api::open(common).await?;
    let mut version = args.version.trim().to_ascii_lowercase();
    if let Ok(id) = version.parse::<uuid::Uuid>() {
        let mut page: Page<DecisionRecord> = api.get(&format!("/v1/audit/calls?id={id}")).await?;
        version = page.items.pop().with_context(|| format!("no record has the id {id}"))?.policy_version;
        anyhow::ensure!(!version.is_empty(), "no policy had a part in the record {id}");
    }
    for File { name, text } in api.get::<Version>(&path(&version)).await?.files {
        match common.json {
            true => print::json(&json!({ "version": version, "file": name, "text": text })),
            false => print::line(format_args!("==> {name} <==\n{text}")),
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn path(version: &str) -> String {
    format!("/v1/policies/versions/{}", encode(version))
}
