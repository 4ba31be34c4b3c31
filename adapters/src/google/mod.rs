//! The sandboxes of Google's Gemini Enterprise Agent Platform. An account is one runtime, which the API calls a reasoning
//! engine; whichever the agent names, its calls go to that one.

mod create;
mod execute;
mod internal_calls;

use std::time::{Duration, Instant};

use async_trait::async_trait;
use http::request::Parts;
use http::{Method, StatusCode};
use sandgate_policies::Operation;
use serde_json::{Value, json};

use crate::listing::retain_visible;
use crate::wire::json::{self, Reply, answer, text};
use crate::wire::rest::{self, JsonRequest, api_request};
use crate::wire::{Request, Response, encode};
use crate::{Account, Adapter, Call, Caller, Description, Kind, Link, Network, Recognised, Refusal, Site, manage};

const KIND: &str = "google";
const VERSION: &str = "v1beta1";
const SANDBOXES: &str = "sandboxEnvironments";
/// How long a long-running operation is waited for. A create can take minutes.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(15 * 60);

pub struct Google;

#[async_trait]
impl Adapter for Google {
    fn describe(&self) -> Description<'_> {
        Description { kind: KIND, default_api_url: "", gaps: &["network"], options: &["runtime", "home"] }
    }

    fn access_token_scope(&self) -> Option<&str> {
        Some("https://www.googleapis.com/auth/cloud-platform")
    }

    fn check_create(&self, _: &str, _: &Network, account: &Account) -> Result<(), Refusal> {
        runtime(account).map(drop)
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        rest::recognise(KIND, head, site, refuse)
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        let (head, body) = request.into_parts();
        let mut request = JsonRequest::new(KIND, head)?;
        request.read(body).await?;
        // Google's clients write both `ID:verb` and `ID/:verb`.
        let path = request.path.join("/").replace("/:", ":");
        let (path, verb) = path.split_once(':').unwrap_or((&path, ""));
        let path: Vec<_> = path.split('/').collect();
        let rest = match path.as_slice() {
            ["v1" | VERSION, "projects", _, "locations", _, "reasoningEngines", _, rest @ ..] => rest,
            ["v1" | VERSION, "reasoningEngines", _, rest @ ..] => rest,
            _ => return Err(request.unknown_route()),
        };
        match (request.head.method.clone().as_str(), rest, verb) {
            ("POST", [SANDBOXES], "") => create::sandbox(request, caller),
            ("POST", [create::TEMPLATES], "") | ("GET", [create::TEMPLATES, create::SHELL], "") => {
                create::shell_template(request, caller)
            }
            ("GET", [SANDBOXES], "") => list(request, caller),
            (method, [SANDBOXES, id], verb) => {
                caller.select(id).await?;
                let path = format!("{}/{SANDBOXES}/{}", runtime(&*caller.account()?)?, encode(id));
                let operation = match (method, verb) {
                    ("POST", "execute") => return execute::decode(request, path, caller).await,
                    ("POST", "pause" | "resume") => manage(verb),
                    ("GET", "") => Operation::Inspect,
                    ("DELETE", "") => Operation::DeleteSandbox,
                    _ => return Err(request.unknown_route()),
                };
                request.only_or_accepted(&*caller.account()?, &[], &[])?;
                let path = if verb.is_empty() { path } else { format!("{path}:{verb}") };
                Ok(Call::new(operation, async move |link| about(&*link, request.head.method, &path).await))
            }
            _ => Err(request.unknown_route()),
        }
    }
}

fn list(request: JsonRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    request.only_or_accepted(&*caller.account()?, &["pageSize", "pageToken", "filter"], &[])?;
    Ok(Call::new(Operation::Inspect, async move |link| {
        let (mut query, mut found) = (request.query, Vec::new());
        let wanted = query.get("pageSize").and_then(|size| size.parse().ok()).filter(|size| *size > 0).unwrap_or(100);
        loop {
            let path = format!("{}/{SANDBOXES}{query}", runtime(link.account())?);
            let mut reply = Reply::open(link.send(api_request(&*link, Method::GET, &path, None)?).await?, &[]).await?;
            let Some(page) = &mut reply.value else { return Ok(reply.close()) };
            let count = retain_visible(&*link, page.get_mut(SANDBOXES), id_of).await;
            // The SDK fails on an empty page, so it is told of another only once that is known to hold something.
            if count > 0 && found.len() >= wanted {
                *page = json!({SANDBOXES: found, "nextPageToken": query.get("pageToken")});
                return Ok(disguised(reply));
            }
            found.extend(page.get_mut(SANDBOXES).and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default());
            match text(page, "/nextPageToken").filter(|next| !next.is_empty() && query.get("pageToken") != Some(next)) {
                Some(next) => drop(query.0.insert("pageToken".into(), next.to_owned())),
                None => {
                    *page = json!({SANDBOXES: found});
                    return Ok(disguised(reply));
                }
            }
        }
    }))
}

async fn about(link: &dyn Link, method: Method, path: &str) -> Result<Response, Refusal> {
    let body = (method == Method::POST).then(|| json!({}));
    let mut reply = Reply::open(link.send(api_request(link, method.clone(), path, body)?).await?, &[]).await?;
    if let Some(operation) = reply.value.as_mut().filter(|_| method != Method::GET) {
        finish(link, operation).await?;
    }
    let state = reply.value.as_ref().and_then(|sandbox| text(sandbox, "/state"));
    let is_gone = reply.response.status() == StatusCode::NOT_FOUND || state == Some("STATE_DELETED");
    if (is_gone && method != Method::POST) || (method == Method::DELETE && reply.value.is_some()) {
        link.sandboxes().ended().await;
    }
    Ok(disguised(reply))
}

/// Waits for a long-running operation, so that what it makes has an owner even if the agent never asks again.
async fn finish(link: &dyn Link, operation: &mut Value) -> Result<(), Refusal> {
    let began = Instant::now();
    while operation.get("done") != Some(&Value::Bool(true)) {
        let name =
            text(operation, "/name").ok_or_else(|| Refusal::failed("the provider's reply names no operation"))?;
        if began.elapsed() > OPERATION_TIMEOUT {
            return Err(Refusal::failed("the provider's operation did not end within 15 minutes"));
        }
        tokio::time::sleep((began.elapsed() / 4).clamp(Duration::from_millis(50), Duration::from_secs(2))).await;
        match link.send(api_request(link, Method::GET, &format!("/{VERSION}/{name}"), None)?).await {
            Ok(reply) if reply.status().is_server_error() || reply.status() == StatusCode::TOO_MANY_REQUESTS => {}
            Ok(reply) => *operation = answer(reply).await?,
            Err(refusal) if refusal.kind == Kind::Unavailable => {}
            Err(refusal) => return Err(refusal),
        }
    }
    match operation.get("error") {
        Some(error) => Err(Refusal::failed(format!("the provider's operation failed: {:.500}", error.to_string()))),
        None => Ok(()),
    }
}

/// Without the address and token that reach a sandbox directly.
fn disguised(reply: Reply) -> Response {
    reply.edited(|value| json::hide(value, &["connectionInfo"]))
}

/// The path of the account's runtime.
fn runtime(account: &Account) -> Result<String, Refusal> {
    Ok(format!("/{VERSION}/{}", account.option("runtime")?.trim_matches('/')))
}

fn id_of(resource: &Value) -> Option<&str> {
    text(resource, "/name")?.rsplit('/').next()
}

fn refuse(refusal: &Refusal) -> Response {
    let status = match refusal.kind {
        Kind::Invalid | Kind::TooLarge => "INVALID_ARGUMENT",
        Kind::Unauthenticated => "UNAUTHENTICATED",
        Kind::Forbidden => "PERMISSION_DENIED",
        Kind::NotFound => "NOT_FOUND",
        Kind::Limited => "RESOURCE_EXHAUSTED",
        Kind::Unavailable => "UNAVAILABLE",
        Kind::Failed | Kind::Broken => "INTERNAL",
    };
    let error = json!({"code": refusal.status().as_u16(), "message": refusal.for_agent(), "status": status});
    json::response(refusal.status(), &json!({"error": error}))
}
