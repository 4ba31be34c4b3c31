//! Suspending, resuming and retiring, of one entry or of a whole group.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use http::Method;
use sandgate_registry::Status;
use serde_json::Value;

use super::{path, sandboxes, text, verb};
use crate::admin::StatusChange;
use crate::cli::api::Api;
use crate::cli::print;
use crate::cli::sandboxes::{is_pending, print_quarantine};

/// Every replica has read a change by then, even if it missed the notification.
const SPREAD: Duration = Duration::from_millis(700);
const SANDBOX_TIMEOUT: Duration = Duration::from_secs(30);

/// The agents and fleets in a group that have not retired.
pub async fn members(api: &Api, group: String) -> anyhow::Result<Vec<String>> {
    let entries = api.list("/v1/agents", &[("group", Some(group.clone()))], usize::MAX).await?;
    let standing = entries.iter().filter(|entry| text(entry, "status") != "retired");
    let ids: Vec<_> = standing.map(|entry| text(entry, "id").to_owned()).collect();
    ensure!(!ids.is_empty(), "no agent that you may see is in the group {group}");
    Ok(ids)
}

/// Returns once the change holds everywhere. One entry that cannot be changed does not spare the others.
pub async fn set(api: &Api, json: bool, ids: &[String], status: Status, change: &StatusChange) -> anyhow::Result<()> {
    let (mut changed, mut failures) = (Vec::new(), Vec::new());
    for id in ids {
        match api.send::<Value>(Method::POST, &path(id, verb(status)), change).await {
            Ok(agent) => changed.push(agent),
            Err(error) if ids.len() == 1 => return Err(error),
            Err(error) => failures.push(format!("{id}: {error:#}")),
        }
    }
    let began = Instant::now();
    if status != Status::Active {
        tokio::time::sleep(SPREAD).await;
    }
    for agent in &changed {
        if json { print::json(agent) } else { print::line(format_args!("{} is {}.", text(agent, "id"), status.name())) }
    }
    for agent in changed.iter().filter(|_| change.kill_sandboxes || change.quarantine) {
        let live = settled(api, text(agent, "id"), began).await?;
        live.iter().filter(|sandbox| !json && sandbox.get("quarantine").is_some()).for_each(print_quarantine);
    }
    ensure!(failures.is_empty(), "some were not changed:\n{}", failures.join("\n"));
    Ok(())
}

/// The agent's sandboxes, once none waits to be ended or contained.
async fn settled(api: &Api, id: &str, began: Instant) -> anyhow::Result<Vec<Value>> {
    loop {
        let live = sandboxes(api, id).await?;
        let is_doomed = |sandbox: &Value| sandbox.get("doomed") == Some(&Value::Bool(true));
        match live.iter().filter(|sandbox| is_doomed(sandbox) || is_pending(sandbox)).count() {
            0 => return Ok(live),
            left if began.elapsed() > SANDBOX_TIMEOUT => bail!(
                "{left} of its sandboxes have not ended or been stopped yet. A running gateway keeps trying; its log says what is in the way"
            ),
            _ => tokio::time::sleep(Duration::from_millis(200)).await,
        }
    }
}
