//! E2B's control plane: sandboxes and their snapshots.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use bytes::Bytes;
use chrono::Utc;
use http::{StatusCode, Uri};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{E2b, Error, Instance, network};
use crate::runner::{self, Env, Expiry, Snapshot, Spec, random_id};
use crate::web::{self, Failure, merged};

const ENVD_VERSION: &str = "0.6.4";
const DEFAULT_TIMEOUT: u64 = 300;
const MAX_FORKS: usize = 20;
const SNAPSHOT_PREFIX: &str = "snapshot";

pub type Api = State<Arc<E2b>>;
pub type Reply<T = Json<Value>> = Result<T, Error>;

/// A built template, or a snapshot, which E2B treats as one.
pub struct Saved {
    pub id: String,
    pub name: Option<String>,
    /// A snapshot's sandbox.
    pub source: String,
    pub files: Snapshot,
}

pub fn routes() -> Router<Arc<E2b>> {
    Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/sandboxes", post(create).get(list))
        .route("/v2/sandboxes", post(create).get(list))
        .route("/sandboxes/{id}", get(show).delete(kill))
        .route("/sandboxes/{id}/connect", post(connect))
        .route("/v2/sandboxes/{id}/connect", post(connect))
        .route("/sandboxes/{id}/resume", post(connect))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/refreshes", post(refresh))
        .route("/sandboxes/{id}/network", put(set_network))
        .route("/sandboxes/{id}/paused-retention", put(set_retention))
        .route("/sandboxes/{id}/metrics", get(|api, id| constant(api, id, json!([]))))
        .route("/sandboxes/{id}/logs", get(|api, id| constant(api, id, json!({"logs": [], "logEntries": []}))))
        .route("/v2/sandboxes/{id}/logs", get(|api, id| constant(api, id, json!({"logs": []}))))
        .route("/sandboxes/{id}/fork", post(fork))
        .route("/sandboxes/{id}/snapshots", post(save))
        .route("/snapshots", get(list_saved))
        .route("/templates/aliases/{name}", get(alias))
        .route("/templates/{name}", delete(delete_saved))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    env_vars: Option<Env>,
    metadata: Option<BTreeMap<String, String>>,
    auto_pause: Option<bool>,
    #[serde(flatten)]
    settings: Map<String, Value>,
}

#[derive(Deserialize)]
struct Lifetime {
    #[serde(alias = "duration")]
    timeout: Option<u64>,
    count: Option<usize>,
}

async fn create(State(e2b): Api, body: Bytes) -> Reply<(StatusCode, Json<Value>)> {
    let new: NewSandbox = web::parse(&body)?;
    let mounts = new.settings.get("volumeMounts").and_then(Value::as_array).into_iter().flatten();
    e2b.volumes.mount(mounts.filter_map(|mount| mount.get("name")?.as_str()))?;
    let saved = e2b.saved(&new.template);
    if saved.is_none() && new.template.starts_with(SNAPSHOT_PREFIX) {
        return Err(no_template(&new.template));
    }
    let instance = e2b.launch(new, saved.as_ref().map(|saved| &saved.files)).await?;
    Ok((StatusCode::CREATED, Json(instance.access())))
}

async fn list(State(e2b): Api, uri: Uri) -> Response {
    let states = web::query_values(&uri, "state").join(",");
    let template = web::query(&uri, "template");
    let wanted = web::query(&uri, "metadata").unwrap_or_default();
    // The SDKs escape each key and value once more than the query needs.
    let unescape = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let wanted: Vec<_> = form_urlencoded::parse(wanted.as_bytes()).map(|(k, v)| (unescape(&k), unescape(&v))).collect();
    let mut found: Vec<_> = e2b.sandboxes.lock().values().filter(|it| it.is_alive()).cloned().collect();
    found.retain(|it| {
        (states.is_empty() || states.contains(it.state()))
            && template.as_ref().is_none_or(|template| *template == it.template)
            && wanted.iter().all(|(key, value)| it.metadata.get(key) == Some(value))
    });
    found.sort_by_key(|it| it.started);
    if web::query(&uri, "order").as_deref() != Some("asc") {
        found.reverse();
    }
    page(&uri, found.iter().map(|it| it.summary()).collect())
}

async fn show(State(e2b): Api, Path(id): Path<String>) -> Reply {
    let instance = e2b.find(&id)?;
    let on_timeout = if instance.expiry == Expiry::Pause { "pause" } else { "kill" };
    let detail = json!({
        "envdAccessToken": instance.envd_token,
        "allowInternetAccess": instance.setting("allow_internet_access", Value::Null),
        "network": instance.setting("network", json!({})),
        "lifecycle": {"autoResume": instance.resumes_by_itself(), "onTimeout": on_timeout},
    });
    Ok(Json(merged(instance.summary(), detail)))
}

async fn kill(State(e2b): Api, Path(id): Path<String>) -> Reply<StatusCode> {
    e2b.find(&id)?.sandbox.destroy().await;
    e2b.sandboxes.lock().remove(&id);
    Ok(StatusCode::NO_CONTENT)
}

async fn connect(State(e2b): Api, Path(id): Path<String>, body: Bytes) -> Reply<(StatusCode, Json<Value>)> {
    let instance = e2b.find(&id)?;
    let timeout = web::parse::<Lifetime>(&body)?.timeout.unwrap_or(DEFAULT_TIMEOUT);
    if instance.sandbox.state() == runner::State::Running {
        instance.live_at_least(timeout);
        return Ok((StatusCode::OK, Json(instance.access())));
    }
    instance.live_for(timeout);
    instance.sandbox.start().await?;
    Ok((StatusCode::CREATED, Json(instance.access())))
}

async fn pause(State(e2b): Api, Path(id): Path<String>, body: Bytes) -> Reply<StatusCode> {
    let sandbox = &e2b.find(&id)?.sandbox;
    if sandbox.state() != runner::State::Running {
        return Err(Failure::conflict(format!("sandbox {id} is already paused")).into());
    }
    if web::parse::<Value>(&body)?.get("memory") == Some(&Value::Bool(false)) {
        sandbox.stop().await;
    } else {
        sandbox.pause().await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn set_timeout(State(e2b): Api, Path(id): Path<String>, body: Bytes) -> Reply<StatusCode> {
    let timeout = web::parse::<Lifetime>(&body)?.timeout.ok_or_else(|| Failure::invalid("timeout is missing"))?;
    e2b.find(&id)?.live_for(timeout);
    Ok(StatusCode::NO_CONTENT)
}

async fn refresh(State(e2b): Api, Path(id): Path<String>, body: Bytes) -> Reply<StatusCode> {
    e2b.find(&id)?.live_at_least(web::parse::<Lifetime>(&body)?.timeout.unwrap_or(15));
    Ok(StatusCode::NO_CONTENT)
}

/// Replaces every egress rule. Whether traffic is public was settled at creation.
async fn set_network(State(e2b): Api, Path(id): Path<String>, body: Bytes) -> Reply<StatusCode> {
    let instance = e2b.find(&id)?;
    let mut network: Map<String, Value> = web::parse(&body)?;
    let internet = network.remove("allow_internet_access").unwrap_or_default();
    let firewall = network::firewall(&network.clone().into(), Some(&internet), &e2b.backend.switches)?;
    // A paused sandbox is not in the orchestrator's store (`api/internal/orchestrator/update_network.go`).
    if instance.sandbox.state() != runner::State::Running {
        return Err(Failure::not_found(format!("sandbox {id} is not running")).into());
    }
    instance.sandbox.set_firewall(firewall);
    network.insert("allowPublicTraffic".into(), instance.traffic_token.is_none().into());
    instance.settings.lock().extend([("network".into(), network.into()), ("allow_internet_access".into(), internet)]);
    Ok(StatusCode::NO_CONTENT)
}

async fn set_retention(State(e2b): Api, Path(id): Path<String>, body: Bytes) -> Reply<StatusCode> {
    let seconds = web::parse::<Map<String, Value>>(&body)?.remove("pausedRetentionSeconds").unwrap_or_default();
    e2b.find(&id)?.settings.lock().insert("pausedRetentionSeconds".into(), seconds);
    Ok(StatusCode::NO_CONTENT)
}

/// Local sandboxes keep no metrics and no system log.
async fn constant(State(e2b): Api, Path(id): Path<String>, reply: Value) -> Reply {
    e2b.find(&id)?;
    Ok(Json(reply))
}

async fn fork(State(e2b): Api, Path(id): Path<String>, body: Bytes) -> Reply<(StatusCode, Json<Value>)> {
    let parent = e2b.find(&id)?;
    let Lifetime { timeout, count } = web::parse(&body)?;
    let count = count.unwrap_or(1);
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(Failure::invalid(format!("count must be from 1 to {MAX_FORKS}")).into());
    }
    let files = parent.sandbox.snapshot().await?;
    let mut forks = Vec::new();
    for _ in 0..count {
        let new = NewSandbox {
            template: parent.template.clone(),
            timeout,
            env_vars: Some(parent.sandbox.env()),
            metadata: Some(parent.metadata.clone()),
            auto_pause: Some(parent.expiry == Expiry::Pause),
            settings: parent.settings.lock().clone(),
        };
        forks.push(match e2b.launch(new, Some(&files)).await {
            Ok(fork) => json!({"sandbox": fork.access()}),
            Err(Failure { status, message }) => json!({"error": {"code": status.as_u16(), "message": message}}),
        });
    }
    Ok((StatusCode::CREATED, Json(forks.into())))
}

async fn save(State(e2b): Api, Path(id): Path<String>, body: Bytes) -> Reply<(StatusCode, Json<Value>)> {
    let name = web::parse::<Value>(&body)?.get("name").and_then(Value::as_str).map(String::from);
    let files = e2b.find(&id)?.sandbox.snapshot().await?;
    let saved = Arc::new(Saved { id: format!("{SNAPSHOT_PREFIX}{}", random_id(12)), name, source: id, files });
    e2b.snapshots.lock().push(saved.clone());
    Ok((StatusCode::CREATED, Json(saved.summary())))
}

async fn list_saved(State(e2b): Api, uri: Uri) -> Response {
    let (source, name) = (web::query(&uri, "sandboxID"), web::query(&uri, "name"));
    let mut found = e2b.snapshots.lock().clone();
    found.retain(|it| !it.source.is_empty());
    found.retain(|it| source.as_ref().is_none_or(|id| *id == it.source) && name.as_ref().is_none_or(|n| it.is(n)));
    page(&uri, found.iter().map(|it| it.summary()).collect())
}

/// Any name but a snapshot's stands for this machine's programs.
async fn alias(State(e2b): Api, Path(name): Path<String>) -> Reply {
    match e2b.saved(&name) {
        Some(saved) => Ok(Json(json!({"templateID": saved.id, "public": false}))),
        // Any name can be started from, but only E2B's own are taken, so that a snapshot can be given another.
        None if ["base", "code-interpreter-v1"].contains(&name.as_str()) => {
            Ok(Json(json!({"templateID": name, "public": true})))
        }
        None => Err(no_template(&name)),
    }
}

async fn delete_saved(State(e2b): Api, Path(name): Path<String>) -> Reply<StatusCode> {
    let saved = e2b.saved(&name).ok_or_else(|| no_template(&name))?;
    e2b.snapshots.lock().retain(|it| it.id != saved.id);
    Ok(StatusCode::NO_CONTENT)
}

impl E2b {
    async fn launch(&self, new: NewSandbox, files: Option<&Snapshot>) -> Result<Arc<Instance>, Failure> {
        let is_public = new.settings.get("network").and_then(|it| it.get("allowPublicTraffic")?.as_bool());
        let rules = new.settings.get("network").unwrap_or(&Value::Null);
        let firewall = network::firewall(rules, new.settings.get("allow_internet_access"), &self.backend.switches)?;
        let spec =
            Spec { id: format!("i{}", random_id(20)), user: "user", env: new.env_vars.unwrap_or_default(), files };
        let instance = Arc::new(Instance {
            sandbox: self.backend.runner.create(spec).await?,
            template: new.template,
            started: Utc::now(),
            metadata: new.metadata.unwrap_or_default(),
            expiry: if new.auto_pause == Some(true) { Expiry::Pause } else { Expiry::Destroy },
            envd_token: format!("envd{}", random_id(40)),
            traffic_token: (is_public == Some(false)).then(|| format!("traffic{}", random_id(40))),
            settings: new.settings.into(),
            processes: Default::default(),
            watchers: Default::default(),
            contexts: Default::default(),
        });
        instance.sandbox.set_firewall(firewall);
        instance.live_for(new.timeout.unwrap_or(DEFAULT_TIMEOUT));
        let mut sandboxes = self.sandboxes.lock();
        sandboxes.retain(|_, it| it.is_alive());
        sandboxes.insert(instance.sandbox.id().to_owned(), instance.clone());
        Ok(instance)
    }

    pub fn saved(&self, name: &str) -> Option<Arc<Saved>> {
        self.snapshots.lock().iter().rfind(|saved| saved.is(name)).cloned()
    }
}

impl Instance {
    fn live_for(&self, seconds: u64) {
        self.sandbox.expire_in(Duration::from_secs(seconds), self.expiry);
    }

    fn live_at_least(&self, seconds: u64) {
        let left = self.sandbox.deadline().and_then(|deadline| (deadline - Utc::now()).to_std().ok());
        if left.unwrap_or_default().as_secs() < seconds {
            self.live_for(seconds);
        }
    }

    fn state(&self) -> &'static str {
        if self.sandbox.state() == runner::State::Running { "running" } else { "paused" }
    }

    fn setting(&self, name: &str, default: Value) -> Value {
        self.settings.lock().get(name).filter(|value| !value.is_null()).cloned().unwrap_or(default)
    }

    fn identity(&self) -> Value {
        json!({
            "sandboxID": self.sandbox.id(),
            "templateID": self.template,
            "alias": self.template,
            "clientID": "local",
            "envdVersion": ENVD_VERSION,
            "cpuCount": self.setting("cpuCount", 2.into()),
            "memoryMB": self.setting("memoryMB", 512.into()),
        })
    }

    fn access(&self) -> Value {
        let tokens =
            json!({"envdAccessToken": self.envd_token, "trafficAccessToken": self.traffic_token, "domain": null});
        merged(self.identity(), tokens)
    }

    fn summary(&self) -> Value {
        let status = json!({
            "startedAt": web::timestamp(self.started),
            "endAt": self.sandbox.deadline().map(web::timestamp),
            "diskSizeMB": 0,
            "state": self.state(),
            "metadata": self.metadata,
            "pausedRetentionSeconds": self.setting("pausedRetentionSeconds", Value::Null),
            "expiresAt": null,
        });
        merged(self.identity(), status)
    }
}

impl Saved {
    /// A name may carry a tag, as in `name:default`.
    fn is(&self, name: &str) -> bool {
        let name = name.split(':').next().unwrap_or(name);
        self.id == name || self.name.as_deref() == Some(name)
    }

    fn summary(&self) -> Value {
        json!({"snapshotID": format!("{}:default", self.id), "names": self.name.as_slice()})
    }
}

fn page(uri: &Uri, items: Vec<Value>) -> Response {
    let number = |name| web::query(uri, name).and_then(|it| it.parse::<usize>().ok());
    let (start, limit) = (number("nextToken").unwrap_or(0), number("limit").unwrap_or(100).max(1));
    let end = start.saturating_add(limit);
    let next = (end < items.len()).then(|| [("x-next-token", end.to_string())]);
    (next, Json(items.into_iter().skip(start).take(limit).collect::<Vec<_>>())).into_response()
}

pub fn no_template(name: &str) -> Error {
    Failure::not_found(format!("template '{name}' not found")).into()
}
