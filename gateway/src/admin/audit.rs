//! The audit log: searching it, exporting it and proving it whole.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufRead;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use axum::body::Body;
use axum::extract::{self, Query, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use chrono::{DateTime, Utc};
use futures_util::{StreamExt, TryStreamExt, stream};
use sandgate_audit::export::Format;
use sandgate_audit::{Call, Checkpoint, Filter, Period, Scope, Verification, export_proof, page, verify};
use sandgate_policies::Verdict;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::authorize::Asking;
use super::{Admin, Page, Problem, page_size};
use crate::state::ADMINISTRATION;

#[derive(Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallFilter {
    id: Option<Uuid>,
    parent: Option<Uuid>,
    agent: Option<String>,
    group: Option<String>,
    person: Option<String>,
    provider: Option<String>,
    sandbox: Option<String>,
    action: Option<String>,
    decision: Option<Verdict>,
    rule: Option<String>,
    host: Option<String>,
    text: Option<String>,
    /// An audit id, a sandbox's id or an agent's, or else `text`.
    search: Option<String>,
    #[serde(default)]
    would_refuse: bool,
    #[serde(default)]
    agents_only: bool,
    #[serde(default)]
    no_polls: bool,
    /// In minutes, for the days of a report's chart.
    #[serde(default)]
    pub utc_offset: i16,
    since: Option<DateTime<Utc>>,
    until: Option<DateTime<Utc>>,
    #[serde(default)]
    oldest_first: bool,
    after: Option<String>,
    limit: Option<u32>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Outside {
    pub checkpoints: Vec<Checkpoint>,
}

impl CallFilter {
    pub async fn read(self, admin: &Admin, scope: Arc<Scope>) -> Result<Filter, Problem> {
        let Self {
            id,
            parent,
            agent,
            group,
            person,
            provider,
            sandbox,
            action,
            decision,
            rule,
            host,
            text,
            would_refuse,
            since,
            until,
            oldest_first,
            search,
            agents_only,
            no_polls,
            ..
        } = self;
        if since.zip(until).is_some_and(|(since, until)| since >= until) {
            return Err(Problem::invalid("since must be before until; a date stands for the start of its day"));
        }
        let position = |cursor: &str| {
            let (time, id) = cursor.split_once('_')?;
            DateTime::from_timestamp_micros(time.parse().ok()?).zip(id.parse().ok())
        };
        let before = self
            .after
            .map(|cursor| position(&cursor).ok_or_else(|| Problem::invalid("after is not a page's next")))
            .transpose()?;
        let filter = Filter {
            id,
            parent,
            agent,
            group,
            person,
            provider,
            sandbox,
            action,
            decision,
            rule,
            host,
            text,
            would_refuse,
            scope: Some(scope),
            since,
            until,
            with_activity: false,
            oldest_first,
            before,
            except_provider: agents_only.then(|| ADMINISTRATION.into()),
            no_polls,
        };
        match search.as_deref().map(str::trim).filter(|search| !search.is_empty()) {
            Some(search) => admin.interpret(search, filter).await,
            None => Ok(filter),
        }
    }
}

impl Admin {
    /// Takes what was typed for the id of a record, a sandbox or an agent if the log has one such, and else for text.
    async fn interpret(&self, typed: &str, filter: Filter) -> Result<Filter, Problem> {
        let has = async |probe: Filter| {
            let probe = Filter { scope: filter.scope.clone(), ..probe };
            Ok::<_, Problem>(!page(&self.records.reader, &probe, 1).await?.items.is_empty())
        };
        let id = typed.parse().ok();
        if id.is_some() && has(Filter { id, ..Filter::default() }).await? {
            return Ok(Filter { id, scope: filter.scope, ..Filter::default() });
        }
        if !typed.contains(|c: char| c.is_whitespace() || c == '\0') {
            let sandbox = Some(typed.to_owned());
            if has(Filter { sandbox: sandbox.clone(), ..Filter::default() }).await? {
                return Ok(Filter { sandbox, ..filter });
            }
            let entries = if typed.contains('/') { self.records.registry.agents() } else { Vec::new() };
            let domains = BTreeSet::from_iter(entries.iter().filter_map(|entry| entry.id.split('/').nth(2)));
            for agent in domains.into_iter().map(|domain| format!("spiffe://{domain}/{typed}")).chain(sandbox) {
                if has(Filter { agent: Some(agent.clone()), ..Filter::default() }).await? {
                    return Ok(Filter { agent: Some(agent), ..filter });
                }
            }
        }
        Ok(Filter { text: Some(typed.to_owned()), ..filter })
    }
}

pub async fn calls(
    State(admin): State<Arc<Admin>>,
    Extension(scope): Extension<Arc<Scope>>,
    Query(filter): Query<CallFilter>,
) -> Result<Json<Page<Call>>, Problem> {
    let size = page_size(filter.limit);
    let found = admin.page(&filter.read(&admin, scope).await?, size + 1).await?;
    // A page of long records ends early.
    let last = found.items.iter().take(size as usize).next_back().filter(|_| found.is_full);
    let next = last.map(|call| format!("{}_{}", call.record.time.timestamp_micros(), call.record.id));
    Ok(Json(Page { items: found.items.into_iter().take(size as usize).collect(), next }))
}

/// Streams, oldest first. A failure on the way breaks the body off, so that half an export cannot pass for a whole one.
pub async fn export(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Extension(scope): Extension<Arc<Scope>>,
    extract::Path(format): extract::Path<String>,
    Query(filter): Query<CallFilter>,
) -> Result<Response, Problem> {
    let (name, content_type, body) = match format.as_str() {
        "proof" if filter != CallFilter { since: filter.since, until: filter.until, ..CallFilter::default() } => {
            return Err(Problem::invalid("a proof is of whole months, and takes no filter but since and until"));
        }
        "proof" => {
            asking.require_for_all("readAudit").await?;
            let signer = admin.records.proof.signer().map_err(Problem::unavailable)?.clone();
            let filter = filter.read(&admin, scope).await?;
            let archive = if filter.since.is_some() { admin.archive().await? } else { None };
            admin.exporting(&asking.person, described("proof", &filter)).await?;
            // So that this gateway's latest records are signed too. The upkeep job reports a failure.
            let _ = admin.records.audit.notary().checkpoint(|checkpoint| admin.records.proof.publish(checkpoint)).await;
            let proof =
                export_proof(admin.records.reader.clone(), archive, Period::around(filter.since, filter.until), signer);
            ("proof.jsonl", Format::Jsonl.content_type(), Body::from_stream(proof))
        }
        other => {
            let (name, format) = match other {
                "jsonl" => ("calls.jsonl", Format::Jsonl),
                "ocsf" => ("ocsf.jsonl", Format::Ocsf),
                "csv" => ("calls.csv", Format::Csv),
                _ => return Err(Problem::invalid("the formats are jsonl, csv, ocsf and proof")),
            };
            let filter = filter.read(&admin, scope).await?;
            let filter =
                Filter { oldest_first: true, with_activity: true, until: filter.until.or(Some(Utc::now())), ..filter };
            admin.exporting(&asking.person, described(other, &filter)).await?;
            let pages = admin.pages(filter).await?.map_ok(move |page| format.encode(&page));
            (name, format.content_type(), Body::from_stream(stream::iter([Ok(format.heading())]).chain(pages)))
        }
    };
    Ok(download(name, content_type, body))
}

/// An export or a report, for its record.
pub fn described(name: &str, filter: &Filter) -> String {
    let times = [("since", filter.since), ("until", filter.until)];
    let times = times.into_iter().filter_map(|(name, time)| Some(format!("{name} {}", time?.format("%FT%TZ"))));
    [name.to_owned()].into_iter().chain(in_words(filter)).chain(times).collect::<Vec<_>>().join(", ")
}

/// The filters other than time.
pub fn in_words(filter: &Filter) -> Vec<String> {
    let Filter { id, parent, agent, group, person, provider, sandbox, action, decision, rule, host, text, .. } = filter;
    let (id, decision) = (id.map(|id| id.to_string()), decision.map(|verdict| verdict.to_string()));
    let parent = parent.map(|id| id.to_string());
    let names = [
        "id", "parent", "agent", "group", "person", "provider", "sandbox", "action", "decision", "rule", "host", "text",
    ];
    let values = [&id, &parent, agent, group, person, provider, sandbox, action, &decision, rule, host, text];
    let stated = names.iter().zip(values).filter_map(|(name, value)| Some(format!("{name} {}", value.as_ref()?)));
    let is_scoped = filter.scope.as_ref().is_some_and(|scope| !scope.is_everything());
    let others = [
        (filter.would_refuse, "would have been refused"),
        (filter.no_polls, "without polling"),
        (filter.except_provider.is_some(), "only agents' calls"),
        (is_scoped, "only the agents that the reader's role covers"),
    ];
    stated.chain(others.into_iter().filter(|(holds, _)| *holds).map(|(_, words)| words.to_owned())).collect()
}

pub fn download(name: &str, content_type: &str, body: impl IntoResponse) -> Response {
    let disposition = format!("attachment; filename=\"sandgate-{name}\"");
    ([("content-type", content_type), ("content-disposition", &disposition)], body).into_response()
}

/// The one that signs comes first.
pub async fn keys(State(admin): State<Arc<Admin>>) -> Result<Json<Value>, Problem> {
    admin.records.proof.signer().map_err(Problem::unavailable)?;
    Ok(Json(json!({"keys": admin.records.proof.keys.public_keys().map(|key| key.to_string()).collect::<Vec<_>>()})))
}

/// What to verify: the database, or else the archive's months.
#[derive(Default, Deserialize)]
pub struct Subject {
    #[serde(default)]
    archive: bool,
    since: Option<DateTime<Utc>>,
    until: Option<DateTime<Utc>>,
}

pub async fn verification(
    State(admin): State<Arc<Admin>>,
    Query(subject): Query<Subject>,
) -> Result<Json<Verification>, Problem> {
    admin.verify(subject, Vec::new()).await.map(Json)
}

pub async fn verification_against(
    State(admin): State<Arc<Admin>>,
    Query(subject): Query<Subject>,
    Json(outside): Json<Outside>,
) -> Result<Json<Verification>, Problem> {
    admin.verify(subject, outside.checkpoints).await.map(Json)
}

impl Admin {
    /// Against `outside`, and the config's checkpoint file if it is on this machine.
    pub(super) async fn verify(&self, subject: Subject, mut outside: Vec<Checkpoint>) -> Result<Verification, Problem> {
        let proof = &self.records.proof;
        if proof.keys.public.is_empty() {
            proof.signer().map_err(Problem::unavailable)?;
        }
        if let Some(file) = proof.file.clone().filter(|file| file.exists()) {
            let read =
                tokio::task::spawn_blocking(move || read_checkpoints(&file)).await.map_err(Problem::unavailable)?;
            outside.extend(read.map_err(|error| Problem::unavailable(format!("{error:#}")))?);
        }
        let found = if subject.archive {
            let archive = self.archive().await?.ok_or_else(|| Problem::invalid("the config has no [audit.archive]"))?;
            archive.verify(&self.records.reader, Period::around(subject.since, subject.until), outside).await?
        } else {
            verify(&self.records.reader, &proof.keys, outside).await?
        };
        // Somebody who can only read the database cannot add to its log.
        if let Some(first) = found.breaks.first().filter(|_| proof.signer().is_ok()) {
            const RULE: &str = "sandgate.verification-failed";
            let summary = format!("chain {}, position {}: {}", first.chain, first.seq, first.problem);
            let _ = self.records.note(sandgate_audit::DecisionRecord {
                decision: Verdict::Allow,
                policies: vec![RULE.into()],
                alerts: [(RULE.into(), sandgate_policies::Severity::Critical)].into(),
                ..sandgate_audit::DecisionRecord::new("", crate::state::ADMINISTRATION, "raiseAlert", summary)
            });
        }
        Ok(found)
    }
}

/// The latest of each chain in a file of JSON Lines.
pub fn read_checkpoints(path: &Path) -> anyhow::Result<Vec<Checkpoint>> {
    let file = std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut latest = BTreeMap::<String, Checkpoint>::new();
    for (line, number) in std::io::BufReader::new(file).lines().zip(1_u64..) {
        let place = || format!("{}:{number} is not a checkpoint, as one line of JSON in UTF-8", path.display());
        let line = line.with_context(place)?;
        let line = line.trim_start_matches('\u{feff}').trim();
        let checkpoint: Checkpoint = match serde_json::from_str(line) {
            // An empty line, or one that a crash cut short.
            Err(error) if error.is_eof() && (line.starts_with("{\"") || line.is_empty()) => continue,
            parsed => parsed.with_context(place)?,
        };
        if latest.get(&checkpoint.chain).is_none_or(|known| checkpoint.supersedes(known)) {
            latest.insert(checkpoint.chain.clone(), checkpoint);
        }
    }
    Ok(latest.into_values().collect())
}
