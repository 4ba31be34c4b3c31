//! E2B's protocol. A request that names a sandbox and a port goes to that sandbox; any other is for the control plane.

mod code;
mod connect;
mod control;
mod files;
mod network;
mod processes;
mod templates;
mod watch;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use chrono::{DateTime, Utc};
use http::StatusCode;
use http::request::Parts;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::Backend;
use crate::runner::{self, Expiry, Sandbox};
use crate::web::{self, Failure};

const ENVD_PORT: u16 = 49983;
const INTERPRETER_PORT: u16 = 49999;

struct E2b {
    backend: Backend,
    sandboxes: Mutex<HashMap<String, Arc<Instance>>>,
    snapshots: Mutex<Vec<Arc<control::Saved>>>,
    builds: Mutex<Vec<templates::Build>>,
    volumes: crate::volumes::Volumes,
}

/// A sandbox, with what E2B keeps about it.
struct Instance {
    sandbox: Arc<Sandbox>,
    template: String,
    started: DateTime<Utc>,
    metadata: BTreeMap<String, String>,
    expiry: Expiry,
    envd_token: String,
    /// Present when public traffic is off.
    traffic_token: Option<String>,
    /// Fields that are only kept and echoed, such as `network`.
    settings: Mutex<serde_json::Map<String, Value>>,
    processes: processes::Table,
    watchers: watch::Table,
    contexts: code::Contexts,
}

#[derive(Clone)]
struct Planes {
    e2b: Arc<E2b>,
    control: Router,
    envd: Router,
    interpreter: Router,
}

pub fn router(backend: Backend) -> Router {
    let e2b = Arc::new(E2b {
        backend,
        sandboxes: Mutex::default(),
        snapshots: Mutex::default(),
        builds: Mutex::default(),
        volumes: Default::default(),
    });
    let envd = Router::new().route("/health", get(StatusCode::NO_CONTENT));
    let envd = envd.merge(processes::routes()).merge(files::routes()).merge(watch::routes());
    let finish = |routes: Router| routes.fallback(unknown).layer(DefaultBodyLimit::disable());
    let control = finish(control::routes().merge(templates::routes()).with_state(e2b.clone()));
    let planes = Planes { e2b, control, envd: finish(envd), interpreter: finish(code::routes()) };
    Router::new().fallback(dispatch).with_state(planes)
}

async fn dispatch(State(planes): State<Planes>, request: Request) -> Result<Response, Error> {
    let (mut parts, body) = request.into_parts();
    let Backend { journal, api_key, .. } = &planes.e2b.backend;
    let Some((id, port)) = destination(&parts) else {
        let body = web::buffer(body).await?;
        let id = parts.uri.path().split_once("/sandboxes/").and_then(|(_, rest)| rest.split('/').next());
        journal.note("e2b", &parts, id, Some(&body))?;
        if !web::is_secret(web::header(&parts.headers, "x-api-key"), api_key) {
            return Err(Failure::unauthenticated("invalid API key").into());
        }
        return Ok(planes.control.oneshot(Request::from_parts(parts, Body::from(body))).await.into_response());
    };

    let is_streamed = match port {
        ENVD_PORT => matches!(parts.uri.path(), "/files" | processes::STREAM_INPUT),
        _ => port != INTERPRETER_PORT,
    };
    let body = if is_streamed {
        journal.note("e2b", &parts, Some(&id), None)?;
        body
    } else {
        let body = web::buffer(body).await?;
        journal.note("e2b", &parts, Some(&id), Some(connect::payload(&parts.headers, &body)))?;
        Body::from(body)
    };
    let instance = planes.e2b.find(&id).ok();
    // Any request wakes it, with the rules that it had (`client-proxy/internal/proxy/proxy.go`).
    if let Some(instance) = instance.as_ref().filter(|it| it.resumes_by_itself() && it.admit(&parts, port).is_ok()) {
        instance.sandbox.start().await?;
    }
    let instance = instance.filter(|it| it.sandbox.state() == runner::State::Running);
    let instance = instance.ok_or_else(|| Failure::new(StatusCode::BAD_GATEWAY, "The sandbox was not found"))?;
    if let Err(failure) = instance.admit(&parts, port) {
        let is_rpc = parts.headers.contains_key("connect-protocol-version");
        return if is_rpc { Ok(connect::Error(failure).into_response()) } else { Err(failure.into()) };
    }
    parts.extensions.insert(instance.clone());
    parts.extensions.insert(journal.clone());
    let request = Request::from_parts(parts, body);
    Ok(match port {
        ENVD_PORT => planes.envd.oneshot(request).await.into_response(),
        INTERPRETER_PORT => planes.interpreter.oneshot(request).await.into_response(),
        _ => web::forward_to_port(&instance.sandbox, port, request).await?,
    })
}

/// The sandbox and port, from the routing headers or from a host name of the form `<port>-<id>.<domain>`.
fn destination(request: &Parts) -> Option<(String, u16)> {
    if let Some(id) = web::header(&request.headers, "e2b-sandbox-id") {
        let port = web::header(&request.headers, "e2b-sandbox-port").map_or(Some(ENVD_PORT), |it| it.parse().ok());
        return Some((id.to_owned(), port?));
    }
    let host = request.uri.host().or_else(|| web::header(&request.headers, "host"))?;
    let (port, id) = host.split_once('.')?.0.split_once('-')?;
    Some((id.to_owned(), port.parse().ok()?))
}

async fn unknown(request: Request) -> Error {
    Failure::unsupported(format!("{} {}", request.method(), request.uri().path())).into()
}

impl E2b {
    fn find(&self, id: &str) -> Result<Arc<Instance>, Failure> {
        let found = self.sandboxes.lock().get(id).filter(|it| it.is_alive()).cloned();
        found.ok_or_else(|| Failure::not_found(format!("sandbox {id} does not exist")))
    }
}

impl Instance {
    fn is_alive(&self) -> bool {
        self.sandbox.state() != runner::State::Destroyed
    }

    fn resumes_by_itself(&self) -> bool {
        self.settings.lock().get("autoResume").and_then(|it| it.get("enabled")) == Some(&Value::Bool(true))
    }

    /// As at E2B, envd asks only for its own token, and every other port only for the traffic token.
    fn admit(&self, request: &Parts, port: u16) -> Result<(), Failure> {
        let presents = |name, token| web::is_secret(web::header(&request.headers, name), token);
        if port == ENVD_PORT {
            if request.uri.path() != "/health" && !presents("x-access-token", &self.envd_token) {
                return Err(Failure::unauthenticated("unauthorized access, please provide a valid access token"));
            }
        } else if self.traffic_token.as_ref().is_some_and(|token| !presents("e2b-traffic-access-token", token)) {
            return Err(Failure::new(StatusCode::FORBIDDEN, "the traffic access token is missing or invalid"));
        }
        Ok(())
    }
}

/// A failure in the shape of E2B's REST errors.
struct Error(Failure);

impl<T: Into<Failure>> From<T> for Error {
    fn from(failure: T) -> Self {
        Self(failure.into())
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let Failure { status, message } = self.0;
        (status, Json(json!({"code": status.as_u16(), "message": message}))).into_response()
    }
}
