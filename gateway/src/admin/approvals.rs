//! The requests that wait for a person, and their answers.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use chrono::Utc;
use http::StatusCode;
use sandgate_policies::Agent;
use sandgate_registry::{Approval, ApprovalStatus, Response};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::authorize::Asking;
use super::{Admin, Administrator, Offered, Page, Problem, page_size};

/// How long a widened approval lasts if no time is stated.
const WIDENED: Duration = Duration::from_secs(3600);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ApprovalFilter {
    status: Option<ApprovalStatus>,
    #[serde(default)]
    may: bool,
    after: Option<Uuid>,
    limit: Option<u32>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reply {
    /// With none, the approval is for one use.
    pub seconds: Option<u64>,
    pub widen: bool,
    pub comment: Option<String>,
}

/// Those of the agents whose records the person may read, and those that the person could answer.
pub async fn list(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Query(filter): Query<ApprovalFilter>,
) -> Result<Json<Page<Offered<Approval>>>, Problem> {
    let (size, before) = (page_size(filter.limit), filter.after.map(|id| id.to_string()));
    let (read, decided, any_group) = tokio::try_join!(
        asking.scope("readAudit"),
        asking.scope("decideApprovals"),
        asking.scope("approveForAnyGroup")
    )?;
    let visible = |Approval { agent, request, .. }: &Approval| {
        let is_asked =
            any_group.covers(agent) || request.approvers.iter().any(|group| asking.person.groups.contains(group));
        read.covers(agent) || (decided.covers(agent) && is_asked)
    };
    let approvals = admin.records.registry.approvals(filter.status, before.as_deref(), size + 1, visible).await?;
    let answers = |approval: &Approval| {
        let agent = admin.records.registry.principal(&approval.agent);
        let may_reject = decided.covers(&agent.id) && !groups_for(&asking, &agent, approval).is_empty();
        let may_approve = may_reject && requester(&asking.person, &agent, approval).is_none();
        [("approve", may_approve), ("reject", may_reject)]
            .into_iter()
            .filter(|(_, may)| *may)
            .map(|(it, _)| it)
            .collect()
    };
    Ok(Json(Page::of(approvals, size, |approval| approval.id.clone()).offering(filter.may, answers)))
}

/// Whom the agent acts for, if that is this person.
fn requester<'a>(person: &Administrator, agent: &'a Agent, approval: &'a Approval) -> Option<&'a String> {
    let requester = approval.request.person.as_ref().unwrap_or(&agent.owner);
    (person.name.strip_prefix("local:").unwrap_or(&person.name).to_lowercase() == requester.to_lowercase())
        .then_some(requester)
}

/// Those of the request's groups that this person speaks for.
fn groups_for(asking: &Asking, agent: &Agent, approval: &Approval) -> Vec<String> {
    let for_all = asking.role.allows("approveForAnyGroup", Some(agent));
    approval.request.approvers.iter().filter(|group| for_all || asking.person.groups.contains(group)).cloned().collect()
}

pub async fn approve(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Path(id): Path<Uuid>,
    Json(reply): Json<Reply>,
) -> Result<Json<Approval>, Problem> {
    let (old, groups) = open_for(&admin, &asking, id, "approveRequest", &[ApprovalStatus::Pending]).await?;
    let by = asking.person;
    let (settings, mut new) = (&admin.config.approvals, old.clone());
    if let Some(requester) = requester(&by, &admin.records.registry.principal(&old.agent), &old) {
        return Err(forbid(
            &admin,
            &by,
            "approveRequest",
            &old,
            format!("the agent acts for {requester}, and nobody approves their own request"),
        ));
    }
    let lasting = reply.seconds.map(Duration::from_secs).or(reply.widen.then_some(WIDENED.min(settings.longest)));
    if lasting.is_some_and(|time| time.is_zero() || time > settings.longest) {
        return Err(Problem::invalid(format!(
            "an approval can last from 1s to {}",
            humantime::format_duration(settings.longest)
        )));
    }
    if lasting.is_some() && groups.len() < old.request.approvers.len() {
        return Err(Problem::invalid("other groups have to approve this too, so it can only be approved for one use"));
    }
    if reply.widen && old.request.similar.is_empty() {
        return Err(Problem::invalid("this request is not about a program or a host, so it cannot be widened"));
    }
    new.answer.approved_for.extend(groups);
    (new.answer.lasting, new.answer.widened) = (lasting.is_some(), reply.widen);
    if old.request.approvers.iter().all(|group| new.answer.approved_for.contains(group)) {
        (new.status, new.expires) = (ApprovalStatus::Approved, Utc::now() + lasting.unwrap_or(settings.expire_after));
    }
    let reach = match lasting.map(humantime::format_duration) {
        Some(time) if reply.widen => {
            format!("for {time}, widened to {}", Vec::from_iter(old.request.similar.clone()).join(", "))
        }
        Some(time) => format!("for {time}"),
        None => "once".into(),
    };
    save(&admin, &by, ("approveRequest", "approved", &reach), (old, new), reply.comment).await
}

/// Also withdraws an approval that is still in force.
pub async fn reject(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Path(id): Path<Uuid>,
    Json(reply): Json<Reply>,
) -> Result<Json<Approval>, Problem> {
    if reply.widen || reply.seconds.is_some() {
        return Err(Problem::invalid("a rejection takes only a comment"));
    }
    let (old, _) =
        open_for(&admin, &asking, id, "rejectRequest", &[ApprovalStatus::Pending, ApprovalStatus::Approved]).await?;
    let expires = Utc::now() + admin.config.approvals.expire_after;
    let mut new = Approval { status: ApprovalStatus::Rejected, expires, ..old.clone() };
    // The agent is told the comment, as the reason for the rejection.
    new.answer.comment = None;
    let answer = if old.status == ApprovalStatus::Approved { "withdrawn" } else { "rejected" };
    save(&admin, &asking.person, ("rejectRequest", answer, "rejected"), (old, new), reply.comment).await
}

/// The request, and those of its groups that this person speaks for.
async fn open_for(
    admin: &Admin,
    asking: &Asking,
    id: Uuid,
    action: &str,
    statuses: &[ApprovalStatus],
) -> Result<(Approval, Vec<String>), Problem> {
    admin.records.registry.catch_up().await?;
    let found = admin.records.registry.approval(&id.to_string()).await?;
    let approval =
        found.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, format!("there is no approval request {id}")))?;
    let (by, agent) = (&asking.person, admin.records.registry.principal(&approval.agent));
    if !asking.role.covers("decideApprovals", &agent) {
        return Err(asking.lacks("decideApprovals", Some(&agent.id)));
    }
    if !statuses.contains(&approval.status) {
        return Err(Problem::new(StatusCode::CONFLICT, format!("the request is already {}", approval.status.name())));
    }
    let (groups, needed) = (groups_for(asking, &agent, &approval), &approval.request.approvers);
    if groups.is_empty() {
        return Err(forbid(admin, by, action, &approval, format!("{} is not in {}", by.name, needed.join(" or "))));
    }
    Ok((approval, groups))
}

fn forbid(admin: &Admin, by: &Administrator, action: &str, approval: &Approval, why: String) -> Problem {
    let summary = format!("{}: {}", approval.id, approval.request.summary);
    let _ = admin.records.note(by.refused(action, &approval.agent, summary, &why));
    Problem::new(StatusCode::FORBIDDEN, why)
}

async fn save(
    admin: &Admin,
    by: &Administrator,
    (action, answer, reach): (&str, &str, &str),
    (old, mut new): (Approval, Approval),
    comment: Option<String>,
) -> Result<Json<Approval>, Problem> {
    let comment = admin.remark(comment)?;
    if !new.answer.answered_by.contains(&by.name) {
        new.answer.answered_by.push(by.name.clone());
    }
    new.answer.comment = comment.clone().or(new.answer.comment);
    new.answer.history.push(Response { answer: answer.into(), person: by.name.clone(), time: Utc::now(), comment });
    let comment = new.answer.comment.as_ref().map(|comment| format!(" ({comment})")).unwrap_or_default();
    let summary = format!("{} {reach}{comment}: {}", old.id, old.request.summary);
    let replace = async {
        match admin.records.registry.replace_approval(&old, &new).await? {
            true => Ok(Json(new)),
            false => Err(Problem::new(
                StatusCode::CONFLICT,
                "somebody else has just answered the request, or it has expired",
            )),
        }
    };
    admin.change(by, (action, &old.agent, summary), replace).await
}
