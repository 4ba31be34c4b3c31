//! Pushing a signed bundle to every replica, going back to an earlier one, and seeing which version each has.

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::{Extension, Json};
use chrono::Utc;
use http::StatusCode;
use sandgate_audit::{Release, Replica, highest_serial, save_policy_version};
use sandgate_policies::PolicySet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::admin::{Admin, Administrator, Page, Problem, page_size};
use crate::state::open_pushed;

pub const LARGEST_PUSH: usize = 64 << 20;
const REASON_BYTES: usize = 1_000;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Push {
    /// The text of the bundle's file.
    pub bundle: String,
    pub reason: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// A release's number. With none, it is the one that was in force before this one.
    pub to: Option<i64>,
    pub reason: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Paging {
    after: Option<i64>,
    limit: Option<u32>,
}

/// What is to be put in force.
struct Candidate {
    bundle: String,
    /// The release that a rollback goes back to.
    restores: Option<Release>,
    reason: Option<String>,
}

pub async fn status(State(admin): State<Arc<Admin>>) -> Result<Json<Value>, Problem> {
    let (store, takes_pushes) = (&admin.records.store, !admin.config.policies.push_keys.is_empty());
    let (release, replicas) = (Release::latest(store).await?.filter(|_| takes_pushes), Replica::list(store).await?);
    let wanted = release.as_ref().map(|release| &release.version).or(replicas.first().map(|first| &first.version));
    let number = release.as_ref().map(|release| release.number);
    let has_it = |it: &Replica| Some(&it.version) == wanted && it.release == number && it.problem.is_none();
    Ok(Json(json!({"release": release, "in_step": replicas.iter().all(has_it), "replicas": replicas})))
}

pub async fn releases(
    State(admin): State<Arc<Admin>>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Release>>, Problem> {
    let size = page_size(paging.limit);
    let releases = Release::list(&admin.records.store, paging.after.unwrap_or(i64::MAX), size + 1).await?;
    Ok(Json(Page::of(releases, size, |release| release.number.to_string())))
}

pub async fn push(
    State(admin): State<Arc<Admin>>,
    Extension(by): Extension<Administrator>,
    Json(Push { bundle, reason }): Json<Push>,
) -> Result<Json<Value>, Problem> {
    let current = Release::latest(&admin.records.store).await?;
    publish(&admin, &by, current, Candidate { bundle, restores: None, reason }).await
}

/// The old bundle is still signed, so this needs no key.
pub async fn roll_back(
    State(admin): State<Arc<Admin>>,
    Extension(by): Extension<Administrator>,
    Json(Rollback { to, reason }): Json<Rollback>,
) -> Result<Json<Value>, Problem> {
    let store = &admin.records.store;
    let current = Release::latest(store).await?;
    let number = to.or(current.as_ref().and_then(|current| current.previous));
    let number =
        number.ok_or_else(|| Problem::new(StatusCode::CONFLICT, "there is no earlier release to go back to"))?;
    let unknown = || Problem::new(StatusCode::NOT_FOUND, format!("there is no release {number}"));
    let restores = Some(Release::numbered(store, number).await?.ok_or_else(unknown)?);
    publish(&admin, &by, current, Candidate { bundle: Release::bundle(store, number).await?, restores, reason }).await
}

async fn publish(
    admin: &Admin,
    by: &Administrator,
    current: Option<Release>,
    new: Candidate,
) -> Result<Json<Value>, Problem> {
    let (store, action) =
        (&admin.records.store, if new.restores.is_some() { "rollBackPolicies" } else { "pushPolicies" });
    let (serial, set) = vet(admin, &new).await.inspect_err(|problem| {
        let _ = admin.records.note(by.refused(action, "", "a bundle".into(), &problem.detail));
    })?;
    let mut reason = new.reason.filter(|reason| !reason.trim().is_empty());
    reason.iter_mut().for_each(|reason| admin.records.audit.redact(reason));
    let previous = match (&new.restores, &current) {
        (Some(restored), _) => restored.previous,
        // A job that is run again must not make a rollback go nowhere.
        (None, Some(current)) if current.version == set.version() => current.previous,
        (None, current) => current.as_ref().map(|current| current.number),
    };
    let release = Release {
        number: current.map_or(1, |current| current.number + 1),
        version: set.version().into(),
        serial,
        previous,
        restores: new.restores.map(|restored| restored.number),
        person: by.name.clone(),
        reason,
        time: Utc::now().timestamp_micros(),
    };
    let why = release.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    let summary = format!("release {}, version {}, serial {serial}{why}", release.number, release.version);
    let save = async {
        save_policy_version(store, set.version(), set.sources(), Some(serial)).await?;
        let is_saved = release.save(store, &new.bundle).await?;
        is_saved
            .then_some(())
            .ok_or_else(|| Problem::new(StatusCode::CONFLICT, "somebody else has just made a release"))
    };
    admin.change(by, (action, "", summary), save).await?;
    let agents = admin.records.registry.principals();
    let is_shown = !agents.is_empty() && admin.role(by).covers_everything("readRegistry");
    let slips = if is_shown { set.check_agents("the registry", &agents) } else { Vec::new() };
    Ok(Json(json!({"release": release, "warnings": slips.iter().map(ToString::to_string).collect::<Vec<_>>()})))
}

/// The bundle's serial and policies, if a replica would load it.
async fn vet(admin: &Admin, new: &Candidate) -> Result<(i64, Arc<PolicySet>), Problem> {
    if admin.config.policies.push_keys.is_empty() {
        let advice =
            "this gateway takes no pushes: put the key that `sandgate policy keygen` printed in policies.push_keys";
        return Err(Problem::new(StatusCode::CONFLICT, advice));
    }
    if new.reason.as_ref().is_some_and(|reason| reason.len() > REASON_BYTES || reason.contains('\0')) {
        return Err(Problem::invalid("a reason is text of at most 1,000 bytes"));
    }
    let opened = open_pushed(&admin.config, new.bundle.clone()).await;
    let (serial, set) = opened.map_err(|error| Problem::invalid(format!("{error:#}")))?;
    match highest_serial(&admin.records.store).await?.filter(|highest| new.restores.is_none() && serial < *highest) {
        Some(highest) => Err(Problem::new(
            StatusCode::CONFLICT,
            format!(
                "the bundle's serial, {serial}, is older than {highest}; to go back, use `sandgate policy rollback`"
            ),
        )),
        None => Ok((serial, set)),
    }
}
