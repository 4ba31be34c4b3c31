//! The registry: agents, and their sandboxes.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use http::StatusCode;
use sandgate_audit::Scope;
use sandgate_identity::parse_id;
use sandgate_registry::{AgentRecord, Profile, Quarantine, SandboxRecord, Status};
use serde::{Deserialize, Serialize};

use super::authorize::Asking;
use super::sandboxes::Shown;
use super::{Admin, Offered, Page, Problem, page_size, profile_change};

const PROFILE_LIMIT: usize = 64 << 10;
/// The actions behind the buttons for an agent or a sandbox.
pub const CONTROLS: [&str; 2] = ["suspendAgents", "manageAgents"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AgentFilter {
    status: Option<Status>,
    group: Option<String>,
    #[serde(default)]
    may: bool,
    after: Option<String>,
    limit: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SandboxFilter {
    /// An agent's id, or a fleet's pattern.
    agent: Option<String>,
    after: Option<String>,
    limit: Option<u32>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StatusChange {
    #[serde(default)]
    pub kill_sandboxes: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub quarantine: bool,
    pub reason: Option<String>,
}

#[derive(Serialize)]
pub struct Registered {
    #[serde(flatten)]
    entry: Option<Arc<AgentRecord>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
}

/// An entry, and the fleet whose suspension stops it whatever its own status is.
#[derive(Serialize)]
pub struct Listed {
    #[serde(flatten)]
    entry: Arc<AgentRecord>,
    #[serde(skip_serializing_if = "Option::is_none")]
    suspended_with: Option<String>,
    /// Its registration has run out, which leaves its status as it was.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    expired: bool,
}

impl Admin {
    pub(super) fn listed(&self, entry: Arc<AgentRecord>) -> Listed {
        let expired = entry.profile.expires.is_some_and(|time| time <= chrono::Utc::now());
        Listed {
            expired,
            suspended_with: self.records.registry.suspended_fleet(&entry.id).map(|fleet| fleet.id.clone()),
            entry,
        }
    }
}

pub async fn list(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Extension(scope): Extension<Arc<Scope>>,
    Query(filter): Query<AgentFilter>,
) -> Result<Json<Page<Offered<Listed>>>, Problem> {
    admin.records.registry.catch_up().await?;
    let (size, mut agents) = (page_size(filter.limit), admin.records.registry.agents());
    agents.retain(|agent| {
        scope.covers(&agent.id)
            && filter.after.as_ref().is_none_or(|after| agent.id > *after)
            && filter.status.is_none_or(|status| agent.status == status)
            && filter.group.as_ref().is_none_or(|group| agent.profile.groups.contains(group))
    });
    let Page { items, next } = Page::of(agents, size, |agent| agent.id.clone());
    let (items, offers) = (items.into_iter().map(|entry| admin.listed(entry)).collect(), asking.offers(CONTROLS));
    Ok(Json(Page { items, next }.offering(filter.may, |listed| offers(&listed.entry.id))))
}

pub async fn show(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Path(id): Path<String>,
) -> Changed {
    let (id, registry) = (entry_id(&id)?, &admin.records.registry);
    registry.catch_up().await?;
    let entry = registry.agent(&id);
    // Whoever may register an id has to be able to learn that nobody has.
    match asking.role.covers("readRegistry", &registry.principal(&id)) {
        true => entry.map(|entry| Json(admin.listed(entry))).ok_or_else(|| unknown(&id)),
        false if registry.enrolment(&id).is_none() => Err(unknown(&id)),
        false => Err(asking.lacks("readRegistry", Some(&id))),
    }
}

pub async fn register(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Path(id): Path<String>,
    Json(given): Json<serde_json::Value>,
) -> Result<Json<Registered>, Problem> {
    let (id, (profile, summary)) = (entry_id(&id)?, read_profile(given)?);
    let warnings = profile_change::check(&admin, &asking, &id, &profile).await?;
    let save = async { Ok(admin.records.registry.save_agent(&id, &profile, None).await?) };
    let entry = admin.change(&asking.person, ("registerAgent", &id, summary), save).await?;
    Ok(Json(Registered { entry: Some(entry), warnings }))
}

/// Answers as `register` would, and changes nothing.
pub async fn check(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Path(id): Path<String>,
    Json(given): Json<serde_json::Value>,
) -> Result<Json<Registered>, Problem> {
    let warnings = profile_change::check(&admin, &asking, &entry_id(&id)?, &read_profile(given)?.0).await?;
    Ok(Json(Registered { entry: None, warnings }))
}

/// With its text, for the record.
fn read_profile(given: serde_json::Value) -> Result<(Profile, String), Problem> {
    let profile = Profile::read(given).map_err(Problem::invalid)?;
    let text = serde_json::to_string(&profile).map_err(Problem::invalid)?;
    if text.len() > PROFILE_LIMIT {
        return Err(Problem::invalid("a profile can hold at most 64 KiB"));
    }
    Ok((profile, text))
}

type Changed = Result<Json<Listed>, Problem>;

pub async fn suspend(
    admin: State<Arc<Admin>>,
    by: Extension<Asking>,
    id: Path<String>,
    change: Json<StatusChange>,
) -> Changed {
    set_status(&admin, &by, &id, Status::Suspended, &change).await
}

pub async fn resume(
    admin: State<Arc<Admin>>,
    by: Extension<Asking>,
    id: Path<String>,
    change: Json<StatusChange>,
) -> Changed {
    set_status(&admin, &by, &id, Status::Active, &change).await
}

pub async fn retire(
    admin: State<Arc<Admin>>,
    by: Extension<Asking>,
    id: Path<String>,
    change: Json<StatusChange>,
) -> Changed {
    set_status(&admin, &by, &id, Status::Retired, &change).await
}

async fn set_status(admin: &Admin, asking: &Asking, id: &str, status: Status, change: &StatusChange) -> Changed {
    let (id, registry) = (entry_id(id)?, &admin.records.registry);
    registry.catch_up().await?;
    // One member of a fleet gets an entry of its own.
    let known = registry.agent(&id).filter(|own| own.status != Status::Pending).or_else(|| registry.enrolment(&id));
    let known =
        known.or_else(|| registry.agent(&id).filter(|_| status != Status::Active)).ok_or_else(|| unknown(&id))?;
    let action = match status {
        Status::Active if change.kill_sandboxes => {
            return Err(Problem::invalid("kill_sandboxes is for suspending or retiring"));
        }
        _ if change.quarantine && (status == Status::Active || change.kill_sandboxes) => {
            return Err(Problem::invalid("quarantine is for suspending or retiring, in place of kill_sandboxes"));
        }
        Status::Active if !id.ends_with("/*") && registry.suspended_fleet(&id).is_some() => {
            return Err(Problem::new(StatusCode::CONFLICT, format!("{id} is in a suspended fleet; resume that first")));
        }
        Status::Active | Status::Suspended if known.status == Status::Retired => {
            return Err(Problem::new(
                StatusCode::CONFLICT,
                format!("{id} is retired, which is final; register a new id"),
            ));
        }
        Status::Active | Status::Pending => "resumeAgent",
        Status::Suspended => "suspendAgent",
        Status::Retired => "retireAgent",
    };
    // A fleet's suspension reaches the members that have entries of their own, which may be another team's.
    let members = registry.agents().into_iter().filter(|entry| entry.id != id && entry.status == Status::Active);
    let right = if status == Status::Active { "manageAgents" } else { "suspendAgents" };
    let is_reached = |entry: &Arc<AgentRecord>| status != Status::Retired && is_within(&entry.id, &id);
    if let Some(other) = members.filter(is_reached).find(|it| !asking.role.covers(right, &registry.principal(&it.id))) {
        return Err(asking.refuse(right, &other.id, "for every member of this fleet"));
    }
    let summary = [
        change.reason.clone(),
        change.kill_sandboxes.then(|| "(and end its sandboxes)".into()),
        change.quarantine.then(|| "(and quarantine its sandboxes)".into()),
    ];
    let summary = summary.into_iter().flatten().collect::<Vec<_>>().join(" ");
    let reason = if change.quarantine { admin.remark(change.reason.clone())? } else { None };
    let quarantine = Quarantine::new(asking.person.name.clone(), reason);
    let save = async {
        let mut sandboxes = sandboxes_of(admin, Some(&id));
        // Retiring a fleet leaves those members alone.
        let is_own = |owner: &str| registry.enrolment(owner).is_none_or(|it| it.id == id || it.id == known.id);
        let may = |owner: &str| status == Status::Suspended && asking.role.covers(right, &registry.principal(owner));
        sandboxes.retain(|it| is_own(&it.details.sandbox.owner) || may(&it.details.sandbox.owner));
        // Before the status, which for a retired agent would have its sandboxes ended.
        for sandbox in sandboxes.iter().filter(|_| change.quarantine) {
            registry.quarantine(sandbox, &quarantine).await?;
        }
        let saved = registry.save_agent(&id, &known.profile, Some(status)).await?;
        for sandbox in sandboxes.iter().filter(|_| change.kill_sandboxes) {
            // What is in quarantine is evidence, and is ended only by name.
            let request_kill = |sandbox: &mut SandboxRecord| {
                sandbox.details.kill_requested |= sandbox.details.quarantine.is_none();
                Ok::<_, Problem>(())
            };
            registry.edit_sandbox(sandbox, request_kill).await?;
        }
        Ok(Json(admin.listed(saved)))
    };
    admin.change(&asking.person, (action, &id, summary), save).await
}

pub async fn sandboxes(
    State(admin): State<Arc<Admin>>,
    Extension(scope): Extension<Arc<Scope>>,
    Query(filter): Query<SandboxFilter>,
) -> Result<Json<Page<Shown>>, Problem> {
    admin.records.registry.catch_up().await?;
    let cursor = |sandbox: &Arc<SandboxRecord>| format!("{}/{}", sandbox.provider, sandbox.details.sandbox.id);
    let mut sandboxes = sandboxes_of(&admin, filter.agent.as_deref());
    sandboxes.retain(|sandbox| filter.after.as_ref().is_none_or(|after| cursor(sandbox) > *after));
    sandboxes.retain(|sandbox| scope.covers(&sandbox.details.sandbox.owner));
    sandboxes.sort_by_cached_key(cursor);
    let Page { items, next } = Page::of(sandboxes, page_size(filter.limit), cursor);
    Ok(Json(Page { items: items.into_iter().map(Shown::from).collect(), next }))
}

fn sandboxes_of(admin: &Admin, agent: Option<&str>) -> Vec<Arc<SandboxRecord>> {
    let mut sandboxes = admin.records.registry.live_sandboxes();
    sandboxes.retain(|sandbox| agent.is_none_or(|id| is_within(&sandbox.details.sandbox.owner, id)));
    sandboxes
}

/// Whether an id is this one, or is covered by this pattern.
fn is_within(id: &str, entry: &str) -> bool {
    id == entry || (entry.ends_with("/*") && id.starts_with(entry.trim_end_matches('*')))
}

/// The canonical form of a SPIFFE ID, or of a pattern that ends in `/*`.
pub fn entry_id(text: &str) -> Result<String, Problem> {
    let parsed = match text.trim().strip_suffix("/*") {
        Some(prefix) => {
            parse_id(&format!("{prefix}/x")).map(|(id, _)| format!("{}*", id.strip_suffix('x').unwrap_or(&id)))
        }
        None => parse_id(text.trim()).map(|(id, _)| id),
    };
    parsed.map_err(|error| {
        Problem::invalid(format!("{text:.200}: {error}. An id looks like spiffe://example.org/agent/name"))
    })
}

pub fn unknown(id: &str) -> Problem {
    Problem::new(StatusCode::NOT_FOUND, format!("{id} is not registered"))
}
