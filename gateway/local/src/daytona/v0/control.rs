//! The v0 control plane.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::{get, post, put};
use axum::{Extension, Json, Router};
use bytes::Bytes;
use chrono::Utc;
use http::Uri;
use serde_json::{Map, Value, json};

use super::network;
use crate::daytona::sandboxes::{Daytona, Instance, USER};
use crate::daytona::{Api, Base, Generation, Reply};
use crate::runner::{self, Expiry, random_id};
use crate::web::{self, Failure};

/// Settings that a sandbox's description repeats, where they were given.
const ECHOED: &[&str] = &[
    "snapshot",
    "env",
    "labels",
    "public",
    "target",
    "cpu",
    "memory",
    "disk",
    "networkBlockAll",
    "networkAllowList",
    "domainAllowList",
    "outboundProxyUrl",
    "autoStopInterval",
    "autoPauseInterval",
    "autoArchiveInterval",
    "autoDeleteInterval",
];

type Url = Extension<Base>;

pub fn routes() -> Router<Arc<Daytona>> {
    Router::new()
        .route("/sandbox", post(create).get(list))
        .route("/sandbox/{id}", get(show).delete(delete))
        .route("/sandbox/{id}/{verb}", post(change_state))
        .route("/sandbox/{id}/{setting}/{value}", post(set))
        .route("/sandbox/{id}/labels", put(set_labels))
        .route("/sandbox/{id}/network-settings", post(set_network))
        .route("/sandbox/{id}/fork", post(fork))
        .route("/sandbox/{id}/snapshot", post(save))
        .route(
            "/sandbox/{id}/toolbox-proxy-url",
            get(async |Extension(base): Url| Json(json!({"url": toolbox(&base)}))),
        )
        .route("/sandbox/{id}/ports/{port}/preview-url", get(preview))
        .route("/sandbox/{id}/ports/{port}/signed-preview-url", get(signed_preview))
        .route("/sandbox/{id}/ports/{port}/signed-preview-url/{token}/expire", post(expire_preview))
        .route("/sandbox/{id}/ssh-access", post(grant_ssh).delete(show))
}

async fn create(State(daytona): Api, Extension(base): Url, body: Bytes) -> Reply {
    let settings: Map<String, Value> = web::parse(&body)?;
    network::check(&settings, &daytona.backend.switches)?;
    let saved = settings.get("snapshot").and_then(|name| daytona.saved(name.as_str()?).ok());
    let built = match settings.get("buildInfo").filter(|info| info.is_object()) {
        Some(info) => Some(crate::daytona::builds::build_v0(&daytona, info).await?.0),
        None => None,
    };
    let files = built.as_ref().or(saved.as_ref().map(|saved| &saved.files));
    let instance = daytona.launch(new_id(), settings, files, None).await?;
    apply(&daytona, &instance);
    Ok(Json(describe(&instance, &base)))
}

async fn list(State(daytona): Api, Extension(base): Url, uri: Uri) -> Reply {
    let items: Vec<_> = daytona.matching(Generation::V0, &uri)?.iter().map(|it| describe(it, &base)).collect();
    Ok(Json(json!({"items": items, "nextCursor": null})))
}

async fn show(State(daytona): Api, Extension(base): Url, Path(id): Path<String>) -> Reply {
    Ok(Json(describe(&*daytona.find(&id)?, &base)))
}

async fn delete(State(daytona): Api, Extension(base): Url, Path(id): Path<String>) -> Reply {
    let instance = daytona.find(&id)?;
    instance.sandbox.destroy().await;
    Ok(Json(describe(&instance, &base)))
}

async fn change_state(State(daytona): Api, Extension(base): Url, Path((id, verb)): Path<(String, String)>) -> Reply {
    let instance = daytona.find(&id)?;
    if verb != "last-activity" {
        instance.change_state(&verb).await?;
    }
    Ok(Json(describe(&instance, &base)))
}

async fn set(State(daytona): Api, Extension(base): Url, Path(path): Path<(String, String, String)>) -> Reply {
    let (instance, value) = (daytona.find(&path.0)?, web::parse::<Value>(path.2.to_lowercase().as_bytes())?);
    let name = match path.1.as_str() {
        "autostop" => "autoStopInterval",
        "autopause" => "autoPauseInterval",
        "autoarchive" => "autoArchiveInterval",
        "autodelete" => "autoDeleteInterval",
        "ttl" => "ttlMinutes",
        "public" => "public",
        other => return Err(Failure::unsupported(format!("the setting '{other}'")).into()),
    };
    instance.set(name, value);
    apply(&daytona, &instance);
    Ok(Json(describe(&instance, &base)))
}

async fn set_labels(State(daytona): Api, Path(id): Path<String>, body: Bytes) -> Reply {
    daytona.find(&id)?.set_labels(&body)
}

async fn set_network(State(daytona): Api, Extension(base): Url, Path(id): Path<String>, body: Bytes) -> Reply {
    let instance = daytona.find(&id)?;
    network::update(&instance, web::parse(&body)?, &daytona.backend.switches)?;
    apply(&daytona, &instance);
    Ok(Json(describe(&instance, &base)))
}

async fn fork(State(daytona): Api, Extension(base): Url, Path(id): Path<String>, body: Bytes) -> Reply {
    let fork = daytona.fork(&*daytona.find(&id)?, new_id(), &body).await?;
    apply(&daytona, &fork);
    Ok(Json(describe(&fork, &base)))
}

async fn save(State(daytona): Api, Extension(base): Url, Path(id): Path<String>, body: Bytes) -> Reply {
    let instance = daytona.find(&id)?;
    daytona.save(&instance, &body).await?;
    Ok(Json(describe(&instance, &base)))
}

async fn preview(State(daytona): Api, Extension(base): Url, Path((id, port)): Path<(String, u16)>) -> Reply {
    Ok(Json(daytona.find(&id)?.preview(&base, port)))
}

async fn signed_preview(State(daytona): Api, Extension(base): Url, Path((id, port)): Path<(String, u16)>) -> Reply {
    Ok(Json(daytona.find(&id)?.signed_preview(&base, port)))
}

async fn expire_preview(State(daytona): Api, Path((id, _, token)): Path<(String, u16, String)>) -> Reply<()> {
    daytona.find(&id)?.signed.lock().remove(&token);
    Ok(())
}

/// No SSH server stands behind the grant. It lets a policy about SSH access be tried out.
async fn grant_ssh(State(daytona): Api, Path(id): Path<String>) -> Reply {
    let (token, now) = (format!("ssh{}", random_id(24)), web::timestamp(Utc::now()));
    Ok(Json(json!({
        "id": new_id(), "sandboxId": daytona.find(&id)?.sandbox.id(), "token": token,
        "sshCommand": format!("ssh {token}@ssh.invalid"), "createdAt": now, "updatedAt": now, "expiresAt": now,
    })))
}

/// Puts into effect the settings that are more than echoed.
fn apply(daytona: &Daytona, instance: &Instance) {
    instance.sandbox.set_firewall(network::firewall(&instance.settings.lock(), &daytona.backend.switches));
    if let Some(minutes) = instance.setting("ttlMinutes", Value::Null).as_u64() {
        let lifetime = if minutes == 0 { Duration::MAX } else { Duration::from_secs(minutes.saturating_mul(60)) };
        instance.sandbox.expire_in(lifetime, Expiry::Destroy);
    }
    if let Some(url) = instance.setting("outboundProxyUrl", Value::Null).as_str() {
        let variables = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];
        instance.sandbox.change_env(variables.map(|name| (name.to_owned(), url.to_owned())).into(), &[]);
    }
}

fn describe(instance: &Instance, base: &Base) -> Value {
    let state = match instance.sandbox.state() {
        runner::State::Running => "started",
        runner::State::Paused => "paused",
        runner::State::Stopped => "stopped",
        runner::State::Destroyed => "destroyed",
    };
    let defaults = json!({
        "id": instance.sandbox.id(), "name": instance.name, "organizationId": "local", "user": USER, "state": state,
        "env": {}, "labels": {}, "public": false, "networkBlockAll": false, "kvm": false, "target": "local",
        "cpu": 1, "gpu": 0, "memory": 1, "disk": 3, "createdAt": web::timestamp(instance.created),
        "toolboxProxyUrl": toolbox(base),
    });
    let given = ECHOED.iter().map(|name| (*name, instance.setting(name, Value::Null)));
    web::merged(defaults, given.filter(|(_, value)| !value.is_null()).collect())
}

fn toolbox(Base(base): &Base) -> String {
    format!("{base}/toolbox/v0")
}

fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}
