//! The policies in force, and trying things against them. Nothing here changes them.

mod exception;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use chrono::{Days, Utc};
use http::StatusCode;
use sandgate_audit::{Call, Filter, query};
use sandgate_policies::workbench::DEMO_AGENT;
use sandgate_policies::{Exec, Operation, PolicySet, Question, Sources};
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Admin, Administrator, Problem};
use crate::state::Policies;

const REPLAY_DAYS: u64 = 7;
const REPLAY_CALLS: u32 = 5_000;
const EXAMPLES: usize = 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trial {
    exec: String,
    agent: Option<String>,
    cwd: Option<String>,
    #[serde(default)]
    guarded: bool,
    /// Cedar to try beside the policies in force.
    rules: Option<String>,
}

impl Admin {
    pub(super) fn policies(&self) -> Result<Arc<PolicySet>, Problem> {
        match &self.access {
            Some(access) => Ok(access.gateway.policies.current()),
            None => {
                Policies::check(&self.config).map(Arc::new).map_err(|error| Problem::unavailable(format!("{error:#}")))
            }
        }
    }
}

pub async fn show(State(admin): State<Arc<Admin>>) -> Result<Json<Value>, Problem> {
    let set = admin.policies()?;
    let files: Vec<_> = set.sources().files().map(|(name, text)| json!({"name": name, "text": text})).collect();
    Ok(Json(json!({"version": set.version(), "files": files})))
}

/// Decides a shell line in a new sandbox of the agent's own, and runs nothing.
pub async fn check(State(admin): State<Arc<Admin>>, Json(trial): Json<Trial>) -> Result<Json<Value>, Problem> {
    let (set, agent) =
        (admin.policies()?, admin.records.registry.principal(trial.agent.as_deref().unwrap_or(DEMO_AGENT)));
    apart(move || {
        let set = match trial.rules.filter(|rules| !rules.trim().is_empty()) {
            Some(rules) => Arc::new(with_files(&set, BTreeMap::from([("playground.cedar".to_owned(), rules)]))?),
            None => set,
        };
        let exec = Exec { cwd: trial.cwd, ..Exec::line(trial.exec) };
        Ok(json!(set.decide(&Question { guarded: trial.guarded, ..Question::new(agent, vec![Operation::Exec(exec)]) })))
    })
    .await
}

/// The narrowest change that would allow a refused call, and what else it would change.
pub async fn draft(
    State(admin): State<Arc<Admin>>,
    Extension(by): Extension<Administrator>,
    Path(id): Path<Uuid>,
) -> Result<Json<Value>, Problem> {
    admin.require(&by, "readPolicies")?;
    let (store, set) = (&admin.records.store, admin.policies()?);
    let call = query(store, &Filter { id: Some(id), ..Filter::default() }, 1).await?.pop();
    let record = call.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, format!("no record has the id {id}")))?.record;
    let Some(question) = record.question else {
        return Err(Problem::new(
            StatusCode::CONFLICT,
            "the call was refused before policy saw it, so no rule can allow it",
        ));
    };
    let since = Utc::now().checked_sub_days(Days::new(REPLAY_DAYS));
    let history = query(store, &Filter { agent: Some(record.agent), since, ..Filter::default() }, REPLAY_CALLS).await?;
    apart(move || {
        let (edits, drafted) = exception::draft(&set, &question, id)?;
        Ok(json!({"edits": edits, "replay": replay(&set, &drafted, &history)}))
    })
    .await
}

fn replay(old: &PolicySet, new: &PolicySet, history: &[Call]) -> Value {
    let decided: Vec<_> =
        history.iter().filter_map(|call| Some((&call.record, call.record.question.as_ref()?))).collect();
    let changed = decided.iter().filter_map(|(record, question)| {
        let (from, to) = (old.decide(question).verdict, new.decide(question).verdict);
        (from != to)
            .then(|| json!({"id": record.id, "time": record.time, "summary": record.summary, "from": from, "to": to}))
    });
    let changed: Vec<_> = changed.collect();
    json!({"days": REPLAY_DAYS, "calls": decided.len(), "changed": changed.len(), "examples": changed.iter().take(EXAMPLES).collect::<Vec<_>>()})
}

/// The set with these files added or replaced.
fn with_files(set: &PolicySet, changed: BTreeMap<String, String>) -> Result<PolicySet, Problem> {
    let sources =
        changed.into_iter().fold(set.sources().clone(), |sources: Sources, (name, text)| sources.with_file(name, text));
    PolicySet::from_sources(sources).map_err(Problem::invalid)
}

/// Compiling and replaying take too long for the threads that serve calls.
async fn apart(work: impl FnOnce() -> Result<Value, Problem> + Send + 'static) -> Result<Json<Value>, Problem> {
    tokio::task::spawn_blocking(work).await.map_err(Problem::unavailable)?.map(Json)
}
