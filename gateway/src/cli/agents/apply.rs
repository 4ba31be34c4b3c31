//! `sandgate agents apply`: makes the registry say what a YAML file says.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use http::Method;
use sandgate_registry::{AgentRecord, McpServer, Profile, Status};
use serde::Deserialize;
use serde_json::{Value, json};

use super::path;
use crate::admin::{StatusChange, entry_id};
use crate::cli::api::Api;
use crate::cli::{print, time};
use crate::config::{error_at, read_text};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    agents: Vec<Entry>,
}

/// Its text fields are read as written, so that version 1.10 does not become the number 1.1.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    id: String,
    /// Left alone if absent, so that applying a file never undoes the kill switch.
    status: Option<Status>,
    owner: Option<String>,
    purpose: Option<String>,
    version: Option<String>,
    groups: Option<Vec<String>>,
    risk: Option<String>,
    tags: Option<BTreeMap<String, String>>,
    expires: Option<String>,
    templates: Option<Vec<String>>,
    tools: Option<Vec<String>>,
    mcp_servers: Option<Vec<McpServer>>,
    refusals: Option<String>,
}

struct Step {
    id: String,
    /// The new profile, and the fields in which it differs.
    profile: Option<(Profile, Vec<String>)>,
    status: Option<Status>,
    is_new: bool,
}

pub async fn apply(api: &Api, json: bool, file: &Path, dry_run: bool, prune: bool) -> anyhow::Result<()> {
    let wanted = read(file)?;
    let known: Vec<AgentRecord> = serde_json::from_value(api.list("/v1/agents", &[], usize::MAX).await?.into())?;
    let steps = plan(wanted, known, prune)?;
    for (id, (profile, _)) in steps.iter().filter_map(|step| Some((&step.id, step.profile.as_ref()?))) {
        // An older gateway has no such check.
        let answer = api.find(Method::POST, &path(id, "/checks"), profile).await;
        answer
            .with_context(|| format!("{}: nothing was applied, because of {id}", file.display()))?
            .inspect(print::warnings);
    }
    for Step { id, profile, status, .. } in steps.iter().filter(|_| !dry_run) {
        if let Some((profile, _)) = profile {
            api.send::<Value>(Method::PUT, &path(id, ""), profile).await?;
        }
        if let Some(status) = status {
            let change =
                StatusChange { reason: Some(format!("applied {}", file.display())), ..StatusChange::default() };
            api.send::<Value>(Method::POST, &path(id, super::verb(*status)), &change).await?;
        }
    }
    let row = |step: &Step| {
        let fields = step.profile.as_ref().map(|(_, fields)| fields.clone()).unwrap_or_default();
        json!({"id": step.id, "change": if step.is_new { "register" } else { "update" }, "fields": fields, "status": step.status, "applied": !dry_run})
    };
    match steps.is_empty() && !json {
        true => print::line("The registry already says this."),
        false => print::list(
            json,
            &steps.iter().map(row).collect::<Vec<_>>(),
            &[
                ("CHANGE", "/change"),
                ("ID", "/id"),
                ("FIELDS", "/fields"),
                ("NEW STATUS", "/status"),
                ("APPLIED", "/applied"),
            ],
        ),
    }
    Ok(())
}

/// The whole file is checked before any of it is applied.
pub fn read(file: &Path) -> anyhow::Result<BTreeMap<String, (Profile, Option<Status>)>> {
    let text = read_text(file)?;
    let parsed: File = serde_saphyr::from_str(&text).map_err(|error| {
        error_at(file, &text, error.location().map_or(1, |place| place.line() as usize), error.without_snippet())
    })?;
    let mut wanted = BTreeMap::new();
    for entry in parsed.agents {
        let place = || format!("{}: {:.200}", file.display(), entry.id);
        let id = entry_id(&entry.id).map_err(|problem| anyhow!("{}: {}", file.display(), problem.detail))?;
        let expires = entry
            .expires
            .as_deref()
            .map(time::absolute)
            .transpose()
            .map_err(|cause| anyhow!("expires: {cause}"))
            .with_context(place)?;
        let profile = Profile::read(json!({
            "owner": entry.owner, "purpose": entry.purpose, "version": entry.version, "groups": entry.groups, "risk": entry.risk,
            "tags": entry.tags, "expires": expires, "templates": entry.templates, "tools": entry.tools, "mcp_servers": entry.mcp_servers,
            "refusals": entry.refusals,
        }));
        let profile = profile.map_err(anyhow::Error::msg).with_context(place)?;
        ensure!(entry.status != Some(Status::Pending), "{}: an agent cannot be made pending", place());
        ensure!(wanted.insert(id, (profile, entry.status)).is_none(), "{} is listed twice", place());
    }
    Ok(wanted)
}

fn plan(
    wanted: BTreeMap<String, (Profile, Option<Status>)>,
    known: Vec<AgentRecord>,
    prune: bool,
) -> anyhow::Result<Vec<Step>> {
    let mut known: BTreeMap<_, _> = known
        .into_iter()
        .filter(|agent| agent.status != Status::Pending)
        .map(|agent| (agent.id.clone(), agent))
        .collect();
    let mut steps = Vec::new();
    for (id, (profile, status)) in wanted {
        let now = known.remove(&id);
        let (before, status_now) =
            now.as_ref().map_or((Profile::default(), Status::Active), |now| (now.profile.clone(), now.status));
        let (status, fields) = (status.filter(|status| *status != status_now), differences(&before, &profile));
        ensure!(status.is_none() || status_now != Status::Retired, "{id} is retired, which is final");
        let profile = (now.is_none() || !fields.is_empty()).then_some((profile, fields));
        steps.extend((profile.is_some() || status.is_some()).then_some(Step {
            id,
            profile,
            status,
            is_new: now.is_none(),
        }));
    }
    let unlisted = known.into_values().filter(|agent| prune && agent.status == Status::Active);
    Ok(steps
        .into_iter()
        .chain(unlisted.map(|agent| Step {
            id: agent.id,
            profile: None,
            status: Some(Status::Suspended),
            is_new: false,
        }))
        .collect())
}

fn differences(before: &Profile, after: &Profile) -> Vec<String> {
    let (before, after) = (json!(before), json!(after));
    let changed = after.as_object().into_iter().flatten().filter(|(name, value)| before.get(name) != Some(value));
    changed.map(|(name, _)| name.clone()).collect::<BTreeSet<_>>().into_iter().collect()
}
