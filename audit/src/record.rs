//! The two records of a call: the decision before it, and the outcome after it.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use sandgate_policies::{Decision, Host, Question, Severity, Verdict, WouldBe};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Activity, Frame, Guarded, Judgement};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DecisionRecord {
    pub id: Uuid,
    pub time: DateTime<Utc>,
    pub agent: String,
    /// Who the agent acted for, or the administrator who made a change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub person: Option<String>,
    /// The groups that an administrator signed in with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub person_groups: Vec<String>,
    pub provider: String,
    pub sandbox: Option<String>,
    /// The Cedar action of the call's first operation, or `unknown` when the call could not be read.
    pub action: String,
    pub summary: String,
    pub decision: Verdict,
    pub policies: Vec<String>,
    pub policy_version: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The forbids that matched but were not enforced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shadowed: Vec<String>,
    /// The refusal that observe mode or a shadow rule did not enforce.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub would_be: Option<WouldBe>,
    /// The hosts that it connects to, or that its command names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<String>,
    /// The request that an `ask` made, or the approval that let the call go on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<ApprovalNote>,
    /// The record of the call that this one is part of: the exec behind a connection, the stream behind a message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Uuid>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    /// The network rules that the provider was sent, in its own form.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<serde_json::Value>,
    /// What the judge said of each plain-language rule that covers the call.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub judgements: Vec<Judgement>,
    /// What the call marked its sandbox with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub marks: Vec<String>,
    /// The rules that alerted on it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub alerts: BTreeMap<String, Severity>,
    /// The findings that were overwritten.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub masked: Vec<String>,
    /// The provider's id for the snapshot that was taken just before the call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
    /// Absent when the guard is off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guard: Option<Guarded>,
    /// What the guard saw the processes of `parent` do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub activity: Option<Activity>,
    /// What it takes to decide the call again. Absent when it was refused before policy saw it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub question: Option<Question>,
}

impl DecisionRecord {
    /// A refusal that no policy had a part in, for the caller to fill in.
    pub fn new(agent: &str, provider: &str, action: &str, summary: String) -> Self {
        Self {
            id: Uuid::now_v7(),
            time: Utc::now(),
            agent: agent.to_owned(),
            person: None,
            person_groups: Vec::new(),
            provider: provider.to_owned(),
            sandbox: None,
            action: action.to_owned(),
            summary,
            decision: Verdict::Deny,
            policies: Vec::new(),
            policy_version: String::new(),
            reason: None,
            shadowed: Vec::new(),
            would_be: None,
            hosts: Vec::new(),
            approval: None,
            parent: None,
            trace_id: None,
            network: None,
            judgements: Vec::new(),
            marks: Vec::new(),
            alerts: BTreeMap::new(),
            masked: Vec::new(),
            snapshot: None,
            guard: None,
            activity: None,
            question: None,
        }
    }

    /// That of its gravest alert.
    pub fn severity(&self) -> Option<Severity> {
        self.alerts.values().max().copied()
    }

    /// `summary` is cut short if it is long. This is all of it.
    pub fn whole_summary(&self) -> String {
        let whole = self.question.as_ref().and_then(Question::described).map(|(_, summary)| summary);
        let is_cut = |whole: &String| self.summary.strip_suffix('…').is_some_and(|start| whole.starts_with(start));
        whole.filter(is_cut).unwrap_or_else(|| self.summary.clone())
    }

    /// What the call can be found by, one a line, beside the columns that have an index of their own.
    fn terms(&self) -> String {
        let mut terms = term("provider", &self.provider);
        let groups = self.question.iter().flat_map(|question| &question.agent.groups);
        let others = (groups.map(|group| ("group", group)))
            .chain(self.person.iter().map(|person| ("person", person)))
            .chain(self.policies.iter().map(|rule| ("rule", rule)))
            .chain(self.hosts.iter().map(|host| ("host", host)))
            // Most calls are execs, which need no index to be found.
            .chain((self.action != "exec").then_some(("action", &self.action)));
        for (kind, value) in others {
            terms.push('\n');
            terms.push_str(&term(kind, value));
        }
        terms
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ApprovalNote {
    pub id: Uuid,
    /// Who approved or rejected it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approver: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// The HTTP status that the agent got.
    pub status: Option<u16>,
    pub exit_code: Option<i32>,
    pub duration_ms: u64,
    /// From the agent toward the provider or destination.
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// Why the call did not run to its end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The sandbox that the call made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    /// The provider's name for a command that had not exited. If its exit is seen later, a second outcome follows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<String>,
    /// The start of what an exec printed, where the config asks for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    /// When each part of `output` came, if it is a terminal's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub frames: Vec<Frame>,
    /// The files whose contents the call sent.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<WrittenFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WrittenFile {
    pub path: String,
    /// Where this part starts, at a provider that takes a file in several calls.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    pub bytes: u64,
    pub sha256: String,
    /// Redacted. Only of a small text file, where the config asks for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct OutcomeRecord {
    pub id: Uuid,
    pub time: DateTime<Utc>,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum Record {
    Decision(Box<DecisionRecord>),
    Outcome(Box<OutcomeRecord>),
}

/// The parts of a record that the table repeats for queries.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Columns {
    pub time: i64,
    pub kind: String,
    pub id: String,
    pub agent: Option<String>,
    pub provider: Option<String>,
    pub sandbox: Option<String>,
    pub action: Option<String>,
    pub decision: Option<String>,
    pub terms: Option<String>,
}

sandgate_store::from_row!(Columns { time, kind, id, agent, provider, sandbox, action, decision, terms });

impl Record {
    pub fn columns(&self) -> Columns {
        match self {
            Self::Decision(record) => Columns {
                time: record.time.timestamp_micros(),
                kind: "decision".into(),
                id: record.id.to_string(),
                agent: Some(indexable(&record.agent)),
                provider: Some(indexable(&record.provider)),
                sandbox: record.sandbox.as_deref().map(indexable),
                action: Some(indexable(&record.action)),
                decision: Some(verdict_name(record.decision).into()),
                terms: Some(record.terms()),
            },
            Self::Outcome(record) => Columns {
                time: record.time.timestamp_micros(),
                kind: "outcome".into(),
                id: record.id.to_string(),
                sandbox: record.outcome.sandbox.as_deref().map(indexable),
                ..Columns::default()
            },
        }
    }
}

/// When a record's id was made.
pub fn time_of_id(id: Uuid) -> Option<DateTime<Utc>> {
    let (seconds, nanoseconds) = id.get_timestamp()?.to_unix();
    DateTime::from_timestamp(seconds.try_into().ok()?, nanoseconds)
}

pub(crate) fn verdict_name(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Allow => "allow",
        Verdict::Ask => "ask",
        Verdict::Deny => "deny",
    }
}

pub(crate) fn term(kind: &str, value: &str) -> String {
    let value = value.get(..value.floor_char_boundary(2048)).unwrap_or_default();
    [kind, ":", &value.replace(['\0', '\n'], "?")].concat()
}

/// Postgres refuses a NUL in text and an index entry over 2,704 bytes, and either would fail the whole group.
pub(crate) fn indexable(text: &str) -> String {
    text.get(..text.floor_char_boundary(2048)).unwrap_or_default().replace('\0', "?")
}

/// The hosts that a decision was asked about, without their ports.
pub fn hosts_of(decision: &Decision) -> Vec<String> {
    let asked = decision.requests.iter().filter(|request| request.action == "connect");
    let hosts: BTreeSet<String> = asked.filter_map(|request| host_name(request.part.split('/').next()?)).collect();
    hosts.into_iter().collect()
}

/// The one spelling of a host, with or without a port.
pub(crate) fn host_name(text: &str) -> Option<String> {
    let host = Host::parse(text).or_else(|_| Host::parse(text.rsplit_once(':').map_or(text, |(host, _)| host)));
    Some(host.ok()?.to_string())
}

impl Outcome {
    /// Two errors that are no failure of the command's.
    pub const DISCONNECTED: &str = "the agent disconnected";
    pub const NOT_SEEN: &str = "its end was not seen";

    /// Drops the parts that can be long.
    pub(crate) fn lighten(&mut self) {
        (self.output, self.frames) = (None, Vec::new());
        self.files.iter_mut().for_each(|file| file.content = None);
    }
}
