//! The sandboxes and snapshots that both generations of the control plane work on.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use chrono::{DateTime, Utc};
use http::Uri;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};

use super::{Api, Base, Generation, Reply, jobs};
use crate::Backend;
use crate::runner::{self, Env, Sandbox, Snapshot, Spec, random_id};
use crate::web::{self, Failure};

pub const USER: &str = "daytona";

pub struct Daytona {
    pub backend: Backend,
    sandboxes: Mutex<Vec<Arc<Instance>>>,
    /// With the images that were built.
    pub snapshots: Mutex<Vec<Arc<Saved>>>,
    pub contexts: Mutex<HashMap<String, super::builds::Context>>,
    pub volumes: crate::volumes::Volumes,
}

/// A sandbox, with what Daytona keeps about it.
pub struct Instance {
    pub sandbox: Arc<Sandbox>,
    pub name: String,
    pub created: DateTime<Utc>,
    /// Opens the toolbox and private ports.
    pub token: String,
    pub idempotency_key: Option<String>,
    /// The create request and later changes to it, to be echoed.
    pub settings: Mutex<Map<String, Value>>,
    /// Exposed ports, and whether each is public.
    pub ports: Mutex<BTreeMap<u16, bool>>,
    /// The port that each signed preview token opens.
    pub signed: Mutex<HashMap<String, u16>>,
    pub jobs: jobs::Table,
}

pub struct Saved {
    pub id: String,
    pub name: String,
    pub source: String,
    pub created: DateTime<Utc>,
    /// Its build's.
    pub log: String,
    pub settings: Map<String, Value>,
    pub files: Snapshot,
}

impl Daytona {
    pub fn new(backend: Backend) -> Self {
        Self {
            backend,
            sandboxes: Mutex::default(),
            snapshots: Mutex::default(),
            contexts: Mutex::default(),
            volumes: Default::default(),
        }
    }

    pub async fn launch(
        &self,
        id: String,
        settings: Map<String, Value>,
        files: Option<&Snapshot>,
        idempotency_key: Option<String>,
    ) -> Result<Arc<Instance>, Failure> {
        let name = settings.get("name").and_then(Value::as_str).unwrap_or(&id).to_owned();
        if self.find(&name).is_ok() {
            return Err(Failure::conflict(format!("a sandbox named {name} already exists")));
        }
        let mounts = settings.get("volumes").and_then(Value::as_array).into_iter().flatten();
        self.volumes.mount(mounts.filter_map(|mount| mount.get("volumeId").or(mount.get("volume"))?.as_str()))?;
        let env = settings.get("env").cloned().unwrap_or_default();
        let env = serde_json::from_value::<Option<Env>>(env).map_err(Failure::invalid)?.unwrap_or_default();
        let instance = Arc::new(Instance {
            sandbox: self.backend.runner.create(Spec { id, user: USER, env, files }).await?,
            name,
            created: Utc::now(),
            token: format!("sandboxtoken{}", random_id(32)),
            idempotency_key,
            settings: settings.into(),
            ports: Mutex::default(),
            signed: Mutex::default(),
            jobs: jobs::Table::default(),
        });
        self.sandboxes.lock().push(instance.clone());
        Ok(instance)
    }

    pub async fn fork(&self, parent: &Instance, id: String, request: &[u8]) -> Result<Arc<Instance>, Failure> {
        let mut settings = parent.settings.lock().clone();
        settings.insert("name".into(), web::parse::<Value>(request)?.get("name").cloned().unwrap_or_default());
        settings.insert("forked_from".into(), parent.sandbox.id().into());
        self.launch(id, settings, Some(&parent.sandbox.snapshot().await?), None).await
    }

    pub fn all(&self) -> Vec<Arc<Instance>> {
        let mut sandboxes = self.sandboxes.lock();
        sandboxes.retain(|it| it.sandbox.state() != runner::State::Destroyed);
        sandboxes.clone()
    }

    /// The sandboxes of one generation that have the labels in the query.
    pub fn matching(&self, generation: Generation, uri: &Uri) -> Result<Vec<Arc<Instance>>, Failure> {
        let wanted: Map<String, Value> = web::parse(web::query(uri, "labels").unwrap_or_default().as_bytes())?;
        let mut found = self.all();
        found.retain(|it| uuid::Uuid::try_parse(it.sandbox.id()).is_ok() == (generation == Generation::V0));
        found.retain(|it| wanted.iter().all(|(key, value)| it.setting("labels", json!({})).get(key) == Some(value)));
        Ok(found)
    }

    pub fn find(&self, name: &str) -> Result<Arc<Instance>, Failure> {
        let found = self.all().into_iter().find(|it| it.sandbox.id() == name || it.name == name);
        found.ok_or_else(|| Failure::not_found(format!("sandbox {name} not found")))
    }

    /// The sandbox whose `port` a preview request may reach.
    pub fn previewed(&self, name: &str, port: u16, token: Option<&str>) -> Option<Arc<Instance>> {
        self.all().into_iter().find(|it| {
            let is_public = it.setting("public", Value::Null) == true || it.ports.lock().get(&port) == Some(&true);
            it.signed.lock().get(name) == Some(&port)
                || (it.sandbox.id() == name && (is_public || web::is_secret(token, &it.token)))
        })
    }

    pub async fn save(&self, instance: &Instance, request: &[u8]) -> Result<Arc<Saved>, Failure> {
        let name = web::parse::<Value>(request)?.get("name").and_then(Value::as_str).map(String::from);
        let name = name.ok_or_else(|| Failure::invalid("name is required"))?;
        let files = instance.sandbox.snapshot().await?;
        let saved = Arc::new(Saved {
            id: format!("snap_{}", random_id(20)),
            name,
            source: instance.sandbox.id().to_owned(),
            created: Utc::now(),
            settings: instance.settings.lock().clone(),
            files,
            log: String::new(),
        });
        self.snapshots.lock().push(saved.clone());
        Ok(saved)
    }

    pub fn saved(&self, name: &str) -> Result<Arc<Saved>, Failure> {
        let found = self.snapshots.lock().iter().rfind(|it| it.id == name || it.name == name).cloned();
        found.ok_or_else(|| Failure::not_found(format!("snapshot {name} not found")))
    }
}

impl Instance {
    pub fn setting(&self, name: &str, default: Value) -> Value {
        self.settings.lock().get(name).filter(|value| !value.is_null()).cloned().unwrap_or(default)
    }

    pub fn set(&self, name: &str, value: impl Into<Value>) {
        self.settings.lock().insert(name.into(), value.into());
    }

    pub fn set_labels(&self, request: &[u8]) -> Reply {
        self.set("labels", web::parse::<Map<String, Value>>(request)?.remove("labels"));
        Ok(Json(json!({"id": self.sandbox.id(), "labels": self.setting("labels", json!({}))})))
    }

    pub async fn change_state(&self, verb: &str) -> Result<(), Failure> {
        match verb {
            "start" | "resume" | "recover" => self.sandbox.start().await?,
            "pause" => self.sandbox.pause().await?,
            "stop" | "archive" => self.sandbox.stop().await,
            "restart" => {
                self.sandbox.stop().await;
                self.sandbox.start().await?;
            }
            _ => return Err(Failure::unsupported(format!("the sandbox call '{verb}'"))),
        }
        if self.sandbox.state() == runner::State::Stopped || verb == "restart" {
            self.jobs.clear();
        }
        Ok(())
    }

    pub fn preview(&self, Base(base): &Base, port: u16) -> Value {
        let id = self.sandbox.id();
        json!({"sandboxId": id, "url": format!("{base}/preview/{id}/{port}"), "token": self.token})
    }

    pub fn signed_preview(&self, Base(base): &Base, port: u16) -> Value {
        let token = format!("signed{}", random_id(24));
        self.signed.lock().insert(token.clone(), port);
        let url = format!("{base}/preview/{token}/{port}");
        json!({"sandboxId": self.sandbox.id(), "port": port, "url": url, "token": token})
    }
}

/// The one group of routes that the generations have in common, so replies have the fields of both.
pub fn snapshot_routes() -> Router<Arc<Daytona>> {
    Router::new()
        .route("/snapshots", get(list_saved).post(super::builds::new_snapshot))
        .route("/snapshots/search", get(list_saved))
        .route("/snapshots/{id}", get(show_saved).delete(delete_saved))
}

async fn list_saved(State(daytona): Api) -> Json<Value> {
    let all: Vec<_> =
        daytona.snapshots.lock().iter().filter(|it| !it.id.starts_with("img_")).map(|saved| saved.describe()).collect();
    Json(
        json!({"items": all, "snapshots": all, "total": all.len(), "total_relation": "eq", "page": 1, "totalPages": 1}),
    )
}

async fn show_saved(State(daytona): Api, Path(id): Path<String>) -> Reply {
    Ok(Json(daytona.saved(&id)?.describe()))
}

pub async fn delete_saved(State(daytona): Api, Path(id): Path<String>) -> Reply<()> {
    let saved = daytona.saved(&id)?;
    daytona.snapshots.lock().retain(|it| it.id != saved.id);
    Ok(())
}

impl Saved {
    pub fn describe(&self) -> Value {
        let time = web::timestamp(self.created);
        json!({
            "id": self.id, "name": self.name,
            "general": false, "state": "active", "size": 0, "entrypoint": [], "cpu": 1, "gpu": 0, "mem": 1, "disk": 3,
            "errorReason": null, "createdAt": time, "updatedAt": time, "lastUsedAt": time, "sourceSandboxId": self.source,
            "class": "linux", "kind": "full", "status": "ready", "region_id": "local", "region_ids": ["local"],
            "created_at": time, "updated_at": time, "sandbox_id": self.source,
        })
    }
}
