//! Requests for a person's approval. They live in the store alone, so every replica sees one answer.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use sandgate_store::on_pool;
use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use crate::{Error, Registry};

#[derive(Clone, Debug, Serialize)]
pub struct Approval {
    pub id: String,
    pub agent: String,
    /// Of the exact call that was asked about.
    #[serde(skip)]
    pub fingerprint: String,
    pub status: ApprovalStatus,
    pub expires: DateTime<Utc>,
    #[serde(flatten)]
    pub request: ApprovalRequest,
    #[serde(flatten)]
    pub answer: Answer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ApprovalStatus {
    Pending,
    Approved,
    Rejected,
    Used,
    Expired,
}

/// What an approver is shown, with secrets redacted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ApprovalRequest {
    pub created: DateTime<Utc>,
    pub person: Option<String>,
    pub provider: String,
    pub sandbox: Option<String>,
    pub action: String,
    /// The whole of the command or code.
    pub summary: String,
    /// What else bears on it: the user, the directory and the variables.
    pub context: Vec<String>,
    pub reason: Option<String>,
    pub policies: Vec<String>,
    /// Each of these groups has to approve.
    pub approvers: Vec<String>,
    /// What a widened approval would cover. Empty if it cannot be widened.
    pub similar: BTreeSet<String>,
    /// A keyed hash of each command or host in it that a rule asks about.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub parts: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Answer {
    pub answered_by: Vec<String>,
    /// The groups that have approved so far.
    pub approved_for: BTreeSet<String>,
    pub comment: Option<String>,
    /// It holds until it expires, instead of once.
    pub lasting: bool,
    pub widened: bool,
    /// Oldest first. An approval that is withdrawn stays in it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Response>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Response {
    /// `approved`, `rejected` or `withdrawn`.
    pub answer: String,
    pub person: String,
    pub time: DateTime<Utc>,
    pub comment: Option<String>,
}

type Row = (String, String, String, String, i64, String, Option<String>);

const COLUMNS: &str = "id, agent, fingerprint, status, expires, request, answer";

impl Registry {
    /// Does nothing if the same call is already waiting.
    pub async fn request_approval(&self, new: &Approval) -> Result<(), Error> {
        let lapse =
            "UPDATE approvals SET status = 'expired' WHERE fingerprint = $1 AND status = 'pending' AND expires <= $2";
        let insert = "INSERT INTO approvals (id, agent, fingerprint, status, expires, request)
                      VALUES ($1, $2, $3, 'pending', $4, $5) ON CONFLICT DO NOTHING";
        let (now, request) = (Utc::now().timestamp_micros(), serde_json::to_string(&new.request)?);
        on_pool!(&self.store, |pool| {
            sqlx::query(lapse).bind(&new.fingerprint).bind(now).execute(pool).await?;
            let insert = sqlx::query(insert).bind(&new.id).bind(&new.agent).bind(&new.fingerprint);
            insert.bind(new.expires.timestamp_micros()).bind(request).execute(pool).await?;
        });
        Ok(())
    }

    pub async fn approval(&self, id: &str) -> Result<Option<Approval>, Error> {
        Ok(self.select_approvals("id = $1".into(), id).await?.pop())
    }

    /// An agent's requests and answers that still count, newest first.
    pub async fn open_approvals(&self, agent: &str) -> Result<Vec<Approval>, Error> {
        let now = Utc::now().timestamp_micros();
        self.select_approvals(format!("agent = $1 AND expires > {now} AND status <> 'used' ORDER BY id DESC"), agent)
            .await
    }

    /// An agent's requests that were rejected or withdrawn, and still counted at `since` or later.
    pub async fn rejections(&self, agent: &str, since: DateTime<Utc>) -> Result<Vec<Approval>, Error> {
        let since = since.timestamp_micros();
        self.select_approvals(format!("agent = $1 AND expires > {since} AND status = 'rejected'"), agent).await
    }

    /// Newest first, starting below the id `before`. It reads on until `limit` of them are `visible`.
    pub async fn approvals(
        &self,
        status: Option<ApprovalStatus>,
        before: Option<&str>,
        limit: u32,
        visible: impl Fn(&Approval) -> bool,
    ) -> Result<Vec<Approval>, Error> {
        let now = Utc::now().timestamp_micros();
        let shown =
            format!("CASE WHEN status IN ('pending', 'approved') AND expires <= {now} THEN 'expired' ELSE status END");
        let wanted = status.map_or("true".into(), |status| format!("{shown} = '{}'", status.name()));
        let (mut found, mut before, batch) = (Vec::new(), before.unwrap_or("g").to_owned(), limit.max(100));
        loop {
            let page =
                self.select_approvals(format!("{wanted} AND id < $1 ORDER BY id DESC LIMIT {batch}"), &before).await?;
            let next = page.last().filter(|_| page.len() == batch as usize).map(|last| last.id.clone());
            found.extend(page.into_iter().filter(&visible).take(limit as usize - found.len()));
            match next.filter(|_| found.len() < limit as usize) {
                Some(id) => before = id,
                None => return Ok(found),
            }
        }
    }

    /// False if it has expired or anyone has changed it since `old` was read, which is what makes "once" hold.
    pub async fn replace_approval(&self, old: &Approval, new: &Approval) -> Result<bool, Error> {
        let statement = "UPDATE approvals SET status = $1, expires = $2, answer = $3
                         WHERE id = $4 AND status = $5 AND coalesce(answer, '') = $6 AND expires > $7";
        let known = if old.answer.answered_by.is_empty() { String::new() } else { serde_json::to_string(&old.answer)? };
        let (answer, now) = (serde_json::to_string(&new.answer)?, Utc::now().timestamp_micros());
        Ok(on_pool!(&self.store, |pool| {
            let update =
                sqlx::query(statement).bind(new.status.name()).bind(new.expires.timestamp_micros()).bind(answer);
            update.bind(&old.id).bind(old.status.name()).bind(known).bind(now).execute(pool).await?.rows_affected() == 1
        }))
    }

    pub async fn forget_approvals(&self, expired_before: DateTime<Utc>) -> Result<(), Error> {
        let (statement, time) = ("DELETE FROM approvals WHERE expires < $1", expired_before.timestamp_micros());
        Ok(on_pool!(&self.store, |pool| sqlx::query(statement).bind(time).execute(pool).await.map(drop))?)
    }

    async fn select_approvals(&self, condition: String, parameter: &str) -> Result<Vec<Approval>, Error> {
        let statement = AssertSqlSafe(format!("SELECT {COLUMNS} FROM approvals WHERE {condition}"));
        let rows: Vec<Row> =
            on_pool!(&self.store, |pool| sqlx::query_as(statement).bind(parameter).fetch_all(pool).await?);
        rows.into_iter().map(Approval::from_row).collect()
    }
}

impl Approval {
    fn from_row((id, agent, fingerprint, status, expires, request, answer): Row) -> Result<Self, Error> {
        let expires = DateTime::from_timestamp_micros(expires).unwrap_or_default();
        let status = match serde_json::from_value(status.into())? {
            ApprovalStatus::Pending | ApprovalStatus::Approved if expires <= Utc::now() => ApprovalStatus::Expired,
            status => status,
        };
        let answer = answer.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default();
        Ok(Self { id, agent, fingerprint, status, expires, request: serde_json::from_str(&request)?, answer })
    }
}

impl ApprovalStatus {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Approved => "approved",
            Self::Rejected => "rejected",
            Self::Used => "used",
            Self::Expired => "expired",
        }
    }
}
