//! The v2 control plane. Every change but one of the network is complete when its reply leaves.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, patch, post, put};
use axum::{Extension, Json, Router};
use bytes::Bytes;
use chrono::{TimeDelta, Utc};
use http::{HeaderMap, StatusCode, Uri};
use serde_json::{Map, Value, json};

use super::network;
use crate::daytona::sandboxes::{Daytona, Instance, USER};
use crate::daytona::{Api, Base, Generation, Reply};
use crate::runner::{self, Expiry, random_id};
use crate::web::{self, Failure};

type Url = Extension<Base>;
type Port = Path<(String, u16)>;

pub fn routes() -> Router<Arc<Daytona>> {
    Router::new()
        .route("/sandboxes", post(create).get(list))
        .route("/sandboxes/from-snapshot", post(create))
        // Told that there is no event stream, the SDK polls.
        .route("/events/{region}/ticket", post(StatusCode::NOT_FOUND))
        .route("/sandboxes/search", get(list))
        .route("/sandboxes/batch-wait", get(show_many))
        .route("/sandboxes/{id}", get(show).delete(delete))
        .route("/sandboxes/{id}/{verb}", post(change_state))
        .route("/sandboxes/{id}/labels", put(set_labels))
        .route("/sandboxes/{id}/lifecycle-policy", patch(set_lifecycle))
        .route("/sandboxes/{id}/network-policy", get(network::show).put(network::set))
        .route("/sandboxes/{id}/access-token", post(access_token))
        .route("/sandboxes/{id}/fork", post(fork))
        .route("/sandboxes/{id}/snapshots", post(save))
        .route("/sandboxes/{id}/ports", get(list_ports))
        .route("/sandboxes/{id}/ports/{port}", get(show_port).put(expose).delete(unexpose))
        .route("/sandboxes/{id}/ports/{port}/preview-url", post(preview))
        .route("/sandboxes/{id}/ports/{port}/signed-preview-urls", post(signed_preview))
        .route("/sandboxes/{id}/signed-preview-urls/revoke", post(revoke_previews))
}

async fn create(State(daytona): Api, Extension(base): Url, headers: HeaderMap, body: Bytes) -> Reply<Response> {
    let key = web::header(&headers, "idempotency-key").map(String::from);
    let earlier = daytona.all().into_iter().find(|it| key.is_some() && it.idempotency_key == key);
    let instance = match earlier {
        Some(instance) => instance,
        None => launch(&daytona, web::parse(&body)?, key).await?,
    };
    let access =
        json!({"access_token": instance.token, "access_token_expires_at": in_an_hour(), "wait_cap_seconds": 0});
    Ok((StatusCode::CREATED, Json(web::merged(describe(&instance, &base), access))).into_response())
}

async fn launch(daytona: &Daytona, given: Map<String, Value>, key: Option<String>) -> Reply<Arc<Instance>> {
    let saved = given.get("snapshot").and_then(Value::as_str).map(|name| daytona.saved(name)).transpose()?;
    let saved = saved.or_else(|| daytona.saved(given.get("image")?.as_str()?).ok());
    let inherited = saved.iter().flat_map(|saved| saved.settings.clone());
    let settings = inherited.filter(|(name, _)| name != "name" && name != "labels").chain(given).collect();
    network::check(&settings)?;
    let instance = daytona.launch(new_id(), settings, saved.as_ref().map(|saved| &saved.files), key).await?;
    apply_lifecycle(&instance);
    network::apply(&instance);
    Ok(instance)
}

async fn list(State(daytona): Api, Extension(base): Url, uri: Uri) -> Reply {
    let item = |it: &Arc<Instance>| web::merged(describe(it, &base), json!({"cursor": it.sandbox.id()}));
    let items: Vec<_> = daytona.matching(Generation::V2, &uri)?.iter().map(item).collect();
    Ok(Json(json!({"sandboxes": items, "total": items.len(), "total_relation": "eq", "next_cursor": null})))
}

async fn show_many(State(daytona): Api, Extension(base): Url, uri: Uri) -> Json<Value> {
    let ids = web::query_values(&uri, "ids").join(",");
    let found = ids.split(',').filter_map(|id| daytona.find(id).ok());
    Json(json!({"sandboxes": found.map(|it| describe(&it, &base)).collect::<Vec<_>>()}))
}

async fn show(State(daytona): Api, Extension(base): Url, Path(id): Path<String>) -> Reply {
    Ok(Json(describe(&*daytona.find(&id)?, &base)))
}

async fn delete(State(daytona): Api, Path(id): Path<String>) -> Reply {
    let instance = daytona.find(&id)?;
    instance.sandbox.destroy().await;
    Ok(Json(operation(&instance)))
}

async fn change_state(State(daytona): Api, Path((id, verb)): Path<(String, String)>) -> Reply {
    let instance = daytona.find(&id)?;
    if ["start", "resume", "restart"].contains(&verb.as_str()) {
        network::apply(&instance);
    }
    if verb != "reset-idle-timer" {
        instance.change_state(&verb).await?;
    }
    Ok(Json(operation(&instance)))
}

async fn set_labels(State(daytona): Api, Path(id): Path<String>, body: Bytes) -> Reply {
    daytona.find(&id)?.set_labels(&body)
}

async fn set_lifecycle(State(daytona): Api, Path(id): Path<String>, body: Bytes) -> Reply {
    let instance = daytona.find(&id)?;
    instance.set("lifecycle_policy", web::merged(lifecycle(&instance), web::parse(&body)?));
    apply_lifecycle(&instance);
    Ok(Json(operation(&instance)))
}

async fn access_token(State(daytona): Api, Path(id): Path<String>) -> Reply {
    let token = &daytona.find(&id)?.token;
    Ok(Json(
        json!({"access_token": token, "token_type": "Bearer", "expires_at": in_an_hour(), "operations": ["toolbox"]}),
    ))
}

async fn fork(State(daytona): Api, Extension(base): Url, Path(id): Path<String>, body: Bytes) -> Reply {
    let fork = daytona.fork(&*daytona.find(&id)?, new_id(), &body).await?;
    apply_lifecycle(&fork);
    network::apply(&fork);
    Ok(Json(describe(&fork, &base)))
}

async fn save(State(daytona): Api, Path(id): Path<String>, body: Bytes) -> Reply {
    Ok(Json(json!({"id": daytona.save(&*daytona.find(&id)?, &body).await?.id, "status": "ready"})))
}

async fn list_ports(State(daytona): Api, Extension(base): Url, Path(id): Path<String>) -> Reply {
    let instance = daytona.find(&id)?;
    let ports =
        instance.ports.lock().clone().into_iter().map(|(port, public)| endpoint(&instance, &base, port, public));
    Ok(Json(json!({"ports": ports.collect::<Vec<_>>()})))
}

async fn show_port(State(daytona): Api, Extension(base): Url, Path((id, port)): Port) -> Reply {
    let instance = daytona.find(&id)?;
    let public = instance.ports.lock().get(&port).copied();
    Ok(Json(endpoint(&instance, &base, port, public.ok_or_else(|| Failure::not_found("the port is not exposed"))?)))
}

async fn expose(State(daytona): Api, Extension(base): Url, Path((id, port)): Port, body: Bytes) -> Reply {
    let (instance, public) = (daytona.find(&id)?, web::parse::<Value>(&body)?.get("public") == Some(&true.into()));
    instance.ports.lock().insert(port, public);
    Ok(Json(endpoint(&instance, &base, port, public)))
}

async fn unexpose(State(daytona): Api, Path((id, port)): Port) -> Reply<StatusCode> {
    daytona.find(&id)?.ports.lock().remove(&port);
    Ok(StatusCode::NO_CONTENT)
}

async fn preview(State(daytona): Api, Extension(base): Url, Path((id, port)): Port) -> Reply {
    Ok(Json(daytona.find(&id)?.preview(&base, port)))
}

async fn signed_preview(State(daytona): Api, Extension(base): Url, Path((id, port)): Port) -> Reply {
    Ok(Json(web::merged(daytona.find(&id)?.signed_preview(&base, port), json!({"expires_at": in_an_hour()}))))
}

async fn revoke_previews(State(daytona): Api, Path(id): Path<String>) -> Reply<StatusCode> {
    daytona.find(&id)?.signed.lock().clear();
    Ok(StatusCode::NO_CONTENT)
}

fn apply_lifecycle(instance: &Instance) {
    let policy = lifecycle(instance);
    let keeps = policy.get("on_timeout").and_then(Value::as_str).is_some_and(|action| action != "delete");
    if let Some(seconds) = policy.get("timeout_seconds").and_then(Value::as_u64) {
        instance.sandbox.expire_in(Duration::from_secs(seconds), if keeps { Expiry::Pause } else { Expiry::Destroy });
    }
}

fn lifecycle(instance: &Instance) -> Value {
    web::merged(json!({"wake_on_request": false}), instance.setting("lifecycle_policy", Value::Null))
}

fn endpoint(instance: &Instance, base: &Base, port: u16, public: bool) -> Value {
    let url = instance.preview(base, port).get("url").cloned();
    json!({"port": port, "public": public, "url": url, "created_at": web::timestamp(instance.created)})
}

fn operation(instance: &Instance) -> Value {
    let status = match instance.sandbox.state() {
        runner::State::Running => "running",
        runner::State::Paused => "paused",
        runner::State::Stopped => "stopped",
        runner::State::Destroyed => "deleted",
    };
    json!({"id": instance.sandbox.id(), "status": status, "lifecycle_policy": lifecycle(instance)})
}

fn describe(instance: &Instance, Base(base): &Base) -> Value {
    let cpu = instance.setting("cpu", 1.into());
    let details = json!({
        "name": instance.name, "class": "linux", "region_id": "local", "user": USER, "cpu": cpu, "cores_max": cpu,
        "memory_mib": instance.setting("memory_mib", 1024.into()), "disk_mib": instance.setting("disk_mib", 3072.into()),
        "labels": instance.setting("labels", json!({})), "persistent": instance.setting("persistent", false.into()),
        "forked_from": instance.setting("forked_from", Value::Null), "created_at": web::timestamp(instance.created),
        "toolbox_proxy_url": format!("{base}/toolbox/v2"), "port_map": [],
        "ssh_gateway_host": "ssh.invalid", "ssh_gateway_port": 22,
    });
    web::merged(operation(instance), details)
}

fn in_an_hour() -> String {
    web::timestamp(Utc::now() + TimeDelta::hours(1))
}

fn new_id() -> String {
    format!("sbx_{}", random_id(20))
}
