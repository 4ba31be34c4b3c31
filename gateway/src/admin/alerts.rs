//! Alerts. A person sees those about the agents whose records they may read.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use chrono::Utc;
use http::StatusCode;
use sandgate_audit::{Acknowledgement, Alert, AlertStatus, Scope};
use sandgate_policies::Severity;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::authorize::Asking;
use super::{Admin, Offered, Page, Problem, page_size};

const COMMENT_BYTES: usize = 1_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AlertFilter {
    status: Option<AlertStatus>,
    /// The least.
    severity: Option<Severity>,
    agent: Option<String>,
    #[serde(default)]
    may: bool,
    after: Option<Uuid>,
    limit: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Comment {
    pub comment: Option<String>,
}

pub async fn list(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Extension(scope): Extension<Arc<Scope>>,
    Query(filter): Query<AlertFilter>,
) -> Result<Json<Page<Offered<Alert>>>, Problem> {
    let size = page_size(filter.limit);
    let is_wanted = |Alert { first, .. }: &Alert| {
        scope.covers(&first.agent)
            && Some(first.severity) >= filter.severity
            && filter.agent.as_ref().is_none_or(|agent| *agent == first.agent)
    };
    let alerts = admin.records.audit.alerts().list(filter.status, filter.after, size as usize + 1, is_wanted).await?;
    let offers = asking.offers(["acknowledgeAlerts"]);
    Ok(Json(Page::of(alerts, size, |alert| alert.id.clone()).offering(filter.may, |alert| offers(&alert.first.agent))))
}

pub async fn acknowledge(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Path(id): Path<Uuid>,
    Json(Comment { comment }): Json<Comment>,
) -> Result<Json<Alert>, Problem> {
    let alerts = admin.records.audit.alerts();
    let alert =
        alerts.get(id).await?.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, format!("there is no alert {id}")))?;
    let agent = &alert.first.agent;
    if !asking.scope("acknowledgeAlerts").await?.covers(agent) {
        return Err(asking.lacks("acknowledgeAlerts", Some(agent.as_str()).filter(|agent| !agent.is_empty())));
    }
    let comment = admin.remark(comment)?;
    let taken = || Problem::new(StatusCode::CONFLICT, "the alert is already acknowledged");
    if alert.status != AlertStatus::Open {
        return Err(taken());
    }
    let summary =
        format!("{id} of {}{}", alert.first.rule, comment.as_ref().map(|it| format!(" ({it})")).unwrap_or_default());
    let note = Acknowledgement { by: asking.person.name.clone(), time: Utc::now(), comment };
    let save = async { alerts.acknowledge(id, &note).await?.map(Json).ok_or_else(taken) };
    admin.change(&asking.person, ("acknowledgeAlert", agent, summary), save).await
}

impl Admin {
    /// A person's comment or reason, as it may be stored.
    pub(super) fn remark(&self, text: Option<String>) -> Result<Option<String>, Problem> {
        let Some(mut text) = text.filter(|text| !text.trim().is_empty()) else { return Ok(None) };
        if text.len() > COMMENT_BYTES {
            return Err(Problem::invalid("a comment or a reason can hold at most 1,000 bytes"));
        }
        self.records.audit.redact(&mut text);
        Ok(Some(text))
    }
}
