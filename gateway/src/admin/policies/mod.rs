//! The policies in force, and trying things against them.

mod draft;
mod near_misses;
pub mod rollout;
pub mod trial;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use chrono::{Days, Utc};
use http::StatusCode;
use sandgate_audit::{Call, Filter, Scope, page, policy_sources, query};
use sandgate_policies::{PolicySet, Sources};
use serde_json::{Value, json};
use uuid::Uuid;

pub use self::rollout::{Push, Rollback};
use super::authorize::Asking;
use super::{Admin, Problem};
use crate::state::Policies;

const REPLAY_DAYS: u64 = 7;
const REPLAY_CALLS: u32 = 5_000;
const EXAMPLES: usize = 20;

impl Admin {
    pub(super) async fn policies(&self) -> Result<Arc<PolicySet>, Problem> {
        if let Some(access) = &self.access {
            return Ok(access.gateway.policies.current());
        }
        let load =
            async || Policies::in_force(&self.config, &self.records.store).await.map_err(|error| format!("{error:#}"));
        self.own_policies.get_or_init(load).await.clone().map_err(Problem::unavailable)
    }
}

pub async fn show(State(admin): State<Arc<Admin>>) -> Result<Json<Value>, Problem> {
    let set = admin.policies().await?;
    Ok(text_of(set.version(), set.sources()))
}

/// One that a gateway on this store has loaded.
pub async fn version(State(admin): State<Arc<Admin>>, Path(version): Path<String>) -> Result<Json<Value>, Problem> {
    let is_hash = version.bytes().all(|byte| byte.is_ascii_hexdigit());
    let sources = if is_hash { policy_sources(&admin.records.store, &version).await? } else { None };
    let unknown = format!(
        "no policy version `{version:.100}` is stored; give a whole policy_version from `sandgate audit query --json`"
    );
    Ok(text_of(&version, &sources.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, unknown))?))
}

fn text_of(version: &str, sources: &Sources) -> Json<Value> {
    let files: Vec<_> = sources.files().map(|(name, text)| json!({"name": name, "text": text})).collect();
    Json(json!({"version": version, "files": files}))
}

/// The narrowest change that would allow a refused call, and what else it would change.
pub async fn draft(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Extension(scope): Extension<Arc<Scope>>,
    Path(id): Path<Uuid>,
) -> Result<Json<Value>, Problem> {
    asking.require("readPolicies", None)?;
    let (store, set) = (&admin.records.reader, admin.policies().await?);
    let call = query(store, &Filter { id: Some(id), scope: Some(scope), ..Filter::default() }, 1).await?.pop();
    let record = call.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, format!("no record has the id {id}")))?.record;
    let Some(question) = record.question else {
        return Err(Problem::new(
            StatusCode::CONFLICT,
            "the call was refused before policy saw it, so no rule can allow it",
        ));
    };
    let since = Utc::now().checked_sub_days(Days::new(REPLAY_DAYS));
    let history =
        page(store, &Filter { agent: Some(record.agent), since, ..Filter::default() }, REPLAY_CALLS).await?.items;
    apart(move || {
        let (edits, drafted) = draft::draft(&set, &question, id, &asking.person.name)?;
        let near_misses = near_misses::near_misses(&set, &drafted, &question);
        Ok(json!({"edits": edits, "near_misses": near_misses, "replay": replay(&set, &drafted, &history)}))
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
