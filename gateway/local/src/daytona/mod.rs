//! Daytona's protocol, in both generations of its API.
//!
//! Under `/daytona` the two control planes share one URL, since their routes differ. Each sandbox's toolbox is at
//! `/daytona/toolbox/<generation>/<id>`, and its ports are at `/daytona/preview/<id or signed token>/<port>`.

mod builds;
mod files;
mod git;
mod jobs;
mod sandboxes;
mod v0;
mod v2;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json, Router};
use http::request::Parts;
use http::{StatusCode, Uri};
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::Backend;
use crate::runner;
use crate::switches::Switch;
use crate::web::{self, Failure};
use sandboxes::{Daytona, Instance};

pub const PREFIX: &str = "/daytona";
const VERSION: &str = "0.242.0";

type Reply<T = Json<Value>> = Result<T, Error>;
type Api = State<Arc<Daytona>>;
type Toolbox = Extension<Arc<Instance>>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Generation {
    V0,
    V2,
}

/// This API's URL, as the caller reached it.
#[derive(Clone)]
struct Base(String);

#[derive(Clone)]
struct Planes {
    daytona: Arc<Daytona>,
    control: Router,
    v0: Router,
    v2: Router,
}

pub fn router(backend: Backend) -> Router {
    let daytona = Arc::new(Daytona::new(backend));
    let finish = |routes: Router| routes.fallback(unknown).layer(DefaultBodyLimit::disable());
    let toolbox = |own: Router, generation: Generation| {
        finish(own.merge(files::routes()).merge(git::routes())).layer(Extension(generation))
    };
    let control =
        v0::control::routes().merge(v2::control::routes()).merge(sandboxes::snapshot_routes()).merge(builds::routes());
    let planes = Planes {
        control: finish(control.with_state(daytona.clone())),
        v0: toolbox(v0::toolbox(), Generation::V0),
        v2: toolbox(v2::toolbox(), Generation::V2),
        daytona,
    };
    Router::new().fallback(dispatch).with_state(planes)
}

async fn dispatch(State(planes): State<Planes>, request: Request) -> Reply<Response> {
    let (mut parts, body) = request.into_parts();
    let Backend { journal, api_key, switches, .. } = &planes.daytona.backend;
    let path = parts.uri.path().to_owned();
    let segments: Vec<_> = path.split('/').skip(2).collect();
    let (named, is_streamed) = match segments.as_slice() {
        ["preview", name, ..] => (Some(*name), true),
        ["toolbox", _, id, rest @ ..] => (Some(*id), matches!(rest, ["files", it] if it.contains("upload"))),
        ["sandbox" | "sandboxes", id, ..] => (Some(*id), false),
        _ => (None, false),
    };
    let body = if is_streamed {
        journal.note("daytona", &parts, named, None)?;
        body
    } else {
        let body = web::buffer(body).await?;
        journal.note("daytona", &parts, named, Some(&body))?;
        Body::from(body)
    };
    let notes = Notes { journal: journal.clone(), request: parts.clone(), sandbox: named.map(String::from) };
    let bearer = web::header(&parts.headers, "authorization").and_then(|it| it.strip_prefix("Bearer "));
    let has_key = web::is_secret(bearer, api_key);
    let denied = || Error::from(Failure::unauthenticated("invalid credentials"));

    let (plane, depth) = match segments.as_slice() {
        ["preview", name, port, ..] => {
            let port = port.parse().map_err(Failure::invalid)?;
            let token = web::header(&parts.headers, "x-daytona-preview-token");
            let instance = planes.daytona.previewed(name, port, token).ok_or_else(denied)?;
            descend(&mut parts, 4)?;
            return Ok(web::forward_to_port(&instance.sandbox, port, Request::from_parts(parts, body)).await?);
        }
        ["toolbox", generation, id, ..] => {
            let instance = planes.daytona.find(id)?;
            if !has_key && !web::is_secret(bearer, &instance.token) {
                return Err(denied());
            }
            if instance.sandbox.state() != runner::State::Running {
                return Err(Failure::conflict(format!("sandbox {id} is not running")).into());
            }
            parts.extensions.insert(instance);
            (if *generation == "v0" { planes.v0 } else { planes.v2 }, 4)
        }
        ["sandboxes", ..] if switches.is_on(Switch::DaytonaSelfHosted) => {
            return Err(Failure::not_found(format!("Cannot {} {path}", parts.method)).into());
        }
        _ if has_key => (planes.control, 1),
        _ => return Err(denied()),
    };
    let base = Base(format!("http://{}{PREFIX}", web::authority(&parts)));
    parts.extensions.insert(base);
    parts.extensions.insert(notes);
    parts.extensions.insert(switches.clone());
    if let Some(host) = parts.uri.authority().and_then(|host| host.as_str().parse().ok()) {
        parts.headers.insert("host", host);
    }
    descend(&mut parts, depth)?;
    Ok(plane.oneshot(Request::from_parts(parts, body)).await.into_response())
}

/// Drops the first `depth` segments of the request's path.
fn descend(request: &mut Parts, depth: usize) -> Result<(), Failure> {
    let rest = request.uri.path().splitn(depth + 2, '/').nth(depth + 1).unwrap_or_default();
    let query = request.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    request.uri = format!("/{rest}{query}").parse().map_err(Failure::invalid)?;
    Ok(())
}

async fn unknown(request: Request) -> Error {
    Failure::unsupported(format!("{} {}", request.method(), request.uri().path())).into()
}

fn required(uri: &Uri, name: &str) -> Result<String, Failure> {
    web::query(uri, name).ok_or_else(|| Failure::invalid(format!("{name} is required")))
}

fn number(uri: &Uri, name: &str) -> Option<u64> {
    web::query(uri, name)?.parse().ok()
}

fn flag(uri: &Uri, name: &str) -> bool {
    web::query(uri, name).is_some_and(|it| it.eq_ignore_ascii_case("true"))
}

impl Generation {
    /// A list is bare in v0, and wrapped in v2.
    fn list(self, items: Vec<Value>) -> Json<Value> {
        Json(if self == Self::V0 { items.into() } else { json!({"items": items, "skipped": []}) })
    }
}

/// Journals the messages that arrive on a request's WebSocket.
#[derive(Clone)]
struct Notes {
    journal: crate::journal::Journal,
    request: Parts,
    sandbox: Option<String>,
}

impl Notes {
    fn message(&self, message: &[u8]) -> std::io::Result<()> {
        self.journal.note("daytona", &self.request, self.sandbox.as_deref(), Some(message))
    }
}

/// A failure in the shape of Daytona's errors, with a code of its own where the SDK acts on one.
struct Error(Failure, Option<&'static str>);

impl Error {
    fn coded(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self(Failure::new(status, message), Some(code))
    }

    fn body(&self) -> Value {
        let Self(Failure { status, message }, code) = self;
        let usual = status.canonical_reason().unwrap_or_default().to_uppercase().replace(' ', "_");
        let source = if code.is_some() { "DAYTONA_DAEMON" } else { "DAYTONA_API" };
        json!({"statusCode": status.as_u16(), "code": code.unwrap_or(&usual), "message": message, "source": source})
    }
}

impl<T: Into<Failure>> From<T> for Error {
    fn from(failure: T) -> Self {
        Self(failure.into(), None)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0.status, Json(self.body())).into_response()
    }
}
