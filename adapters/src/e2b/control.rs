//! The control plane's routes, and the hiding of what its replies must not show.

use std::collections::BTreeMap;
use std::time::Duration;

use http::request::Parts;
use http::{Method, StatusCode};
use sandgate_policies::Operation;
use serde_json::Value;

use super::{ENVD_TOKEN, TRAFFIC_TOKEN, create, network, snapshots};
use crate::wire::json::{self, Object, Reply};
use crate::wire::{
    Body, Query, Response, copy_headers, empty, header, outbound, read, relay, scoped, secret_header, segments,
};
use crate::{Call, Caller, Link, Refusal};

/// The SDK keeps a sandbox's first tokens for as long as it holds the sandbox.
const STAND_IN_LIFE: Duration = Duration::from_secs(366 * 86_400);
const NEXT_PAGE: &str = "x-next-token";
/// The most pages of the team's list that are read to fill one page of the agent's.
const PAGES: usize = 20;

/// A control request, read whole.
pub struct Control {
    pub head: Parts,
    pub query: Query,
    pub body: Object,
}

pub async fn decode(head: Parts, body: Body, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let path = segments(head.uri.path())?;
    let path: Vec<&str> = path.iter().map(String::as_str).collect();
    match path.as_slice() {
        ["volumecontent", ..] | ["templates", _, "files", _] => {
            return Err(Refusal::forbidden(
                "this call needs a token or URL that reaches E2B directly, which no agent is given",
            ));
        }
        ["files"] => {
            return Err(Refusal::forbidden(
                "signed file URLs do not work through the gateway; use the SDK's read and write",
            ));
        }
        _ => {}
    }
    let (query, body) = (Query::parse(&head.uri)?, json::object(&read(&head.headers, body).await?)?);
    let (method, control) = (head.method.clone(), Control { head, query, body });
    match (method.as_str(), path.strip_prefix(&["v2"]).unwrap_or(&path)) {
        ("POST", ["sandboxes"]) => create::create(control, caller).await,
        ("GET", ["sandboxes"]) => Ok(Call::new(Operation::Inspect, async move |link| list(&*link, control).await)),
        ("GET", ["sandboxes", "metrics"]) => {
            Ok(Call::new(Operation::Inspect, async move |link| metrics(&*link, control).await))
        }
        (_, ["sandboxes", id, rest @ ..]) => about_sandbox(control, id, rest, caller).await,
        ("GET", ["unstable", "sandboxes", _, "record"]) => {
            Err(Refusal::forbidden("E2B's unstable routes are not governed"))
        }
        ("GET", ["snapshots"]) => Ok(snapshots::list(control)),
        ("DELETE", ["templates", id]) => snapshots::delete(control, id, caller).await,
        (_, ["templates" | "default-templates" | "volumes" | "secrets", ..] | ["v3", "templates"]) => {
            Ok(control.manage_provider())
        }
        _ => Err(Refusal::unknown_route(&method, control.head.uri.path())),
    }
}

async fn about_sandbox(control: Control, id: &str, rest: &[&str], caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let sandbox = caller.select(id).await?;
    let manage = |verb: &str| Operation::ManageSandbox { verb: verb.to_owned() };
    let operation = match (control.head.method.as_str(), rest) {
        ("POST", ["fork"]) => return create::fork(control, sandbox, caller),
        ("POST", ["connect" | "resume"]) => return create::resume(control, sandbox, caller),
        ("POST", ["snapshots"]) => return snapshots::take(control, sandbox),
        ("PUT", ["network"]) => return network::update(control, sandbox, caller).await,
        ("GET", [] | ["logs" | "metrics"]) => Operation::Inspect,
        ("DELETE", []) => Operation::DeleteSandbox,
        ("POST", ["pause"]) => manage("pause"),
        ("POST", ["timeout" | "refreshes"]) | ("PUT", ["paused-retention"]) => manage("extend"),
        _ => return Err(Refusal::unknown_route(&control.head.method, control.head.uri.path())),
    };
    let itself = rest.is_empty();
    Ok(Call::new(operation, async move |link| {
        let reply = control.send(&*link).await?;
        let deleted = control.head.method == Method::DELETE && reply.status().is_success();
        if itself && (deleted || reply.status() == StatusCode::NOT_FOUND) {
            link.sandboxes().ended().await;
        }
        if !itself {
            return Ok(relay(reply, &[]));
        }
        let mut reply = Reply::open(reply, &[]).await?;
        for detail in reply.objects() {
            link.sandboxes().store_secrets(disguise(&*link, &sandbox.id, detail)?).await?;
        }
        Ok(reply.close())
    }))
}

impl Control {
    pub async fn send(&self, link: &dyn Link) -> Result<Response, Refusal> {
        let Self { head, query, body } = self;
        let body = (!body.is_empty() || ![Method::GET, Method::DELETE].contains(&head.method)).then_some(body);
        let mut request = api_request(link, head.method.clone(), &format!("{}{query}", head.uri.path()), body)?;
        copy_headers(&head.headers, request.headers_mut(), &["user-agent"]);
        if let Some(key) = header(&head.headers, "idempotency-key")? {
            secret_header(request.headers_mut(), "idempotency-key", &scoped(link.agent(), key))?;
        }
        link.send(request).await
    }

    pub fn manage_provider(self) -> Call {
        let route = format!("{} {}", self.head.method, self.head.uri.path());
        Call::new(Operation::ManageProvider { route }, async move |link| {
            let mut reply = self.open(&*link).await?;
            for volume in reply.objects().into_iter().filter(|object| object.contains_key("token")) {
                volume.extend([
                    ("token".into(), "withheld".into()),
                    ("domain".into(), link.site().sandbox_domain.as_str().into()),
                ]);
            }
            Ok(reply.close())
        })
    }

    pub async fn open(&self, link: &dyn Link) -> Result<Reply, Refusal> {
        Reply::open(self.send(link).await?, &[NEXT_PAGE]).await
    }
}

pub fn api_request(
    link: &dyn Link,
    method: Method,
    path: &str,
    body: Option<&Object>,
) -> Result<crate::wire::Request, Refusal> {
    let mut request = outbound(method, &link.account().api_url, path, body.map_or_else(empty, json::body))?;
    secret_header(request.headers_mut(), "x-api-key", &link.api_key().secret)?;
    if body.is_some() {
        request.headers_mut().insert("content-type", json::CONTENT_TYPE);
    }
    Ok(request)
}

/// Swaps a sandbox's tokens and domain for the gateway's own, and returns the real ones.
pub fn disguise(link: &dyn Link, id: &str, sandbox: &mut Object) -> Result<BTreeMap<String, String>, Refusal> {
    let mut real = BTreeMap::new();
    for name in [ENVD_TOKEN, TRAFFIC_TOKEN, "domain"] {
        let ours = if name == "domain" {
            link.site().sandbox_domain.clone()
        } else {
            link.issue_token(Some(id), name, STAND_IN_LIFE)?
        };
        if let Some(Value::String(theirs)) = sandbox.insert(name.into(), ours.into()) {
            real.insert(name.to_owned(), theirs);
        }
    }
    if let Some(network) = sandbox.get_mut("network").and_then(Value::as_object_mut) {
        network.retain(|name, _| name != "egressProxy" && name != "rules");
    }
    Ok(real)
}

/// The provider lists the whole team's sandboxes.
async fn list(link: &dyn Link, mut control: Control) -> Result<Response, Refusal> {
    let wanted = control.query.get("limit").and_then(|limit| limit.parse().ok()).unwrap_or(100);
    let (mut found, mut pages) = (Vec::new(), 1..PAGES);
    loop {
        let mut page = control.open(link).await?;
        if page.value.is_none() {
            return Ok(page.close());
        }
        let id = |sandbox: &Object| sandbox.get("sandboxID").and_then(Value::as_str).unwrap_or_default().to_owned();
        let ids = page.objects().into_iter().map(|sandbox| id(sandbox)).collect();
        let visible = link.sandboxes().visible(ids).await;
        for sandbox in page.objects().into_iter().filter(|sandbox| visible.contains(&id(sandbox))) {
            sandbox.retain(|name, _| ![ENVD_TOKEN, TRAFFIC_TOKEN, "domain", "network"].contains(&name.as_str()));
            found.push(Value::from(std::mem::take(sandbox)));
        }
        match header(page.response.headers(), NEXT_PAGE)? {
            Some(next) if found.len() < wanted && pages.next().is_some() => {
                control.query.0.extend([
                    ("nextToken".into(), next.to_owned()),
                    ("limit".into(), (wanted - found.len()).to_string()),
                ]);
            }
            _ => return Ok(Reply { value: Some(found.into()), ..page }.close()),
        }
    }
}

async fn metrics(link: &dyn Link, control: Control) -> Result<Response, Refusal> {
    let mut reply = control.open(link).await?;
    if let Some(value) = &mut reply.value {
        let mut all = value.get("sandboxes").and_then(Value::as_object).cloned().unwrap_or_default();
        let visible = link.sandboxes().visible(all.keys().cloned().collect()).await;
        all.retain(|id, _| visible.contains(id));
        *value = serde_json::json!({"sandboxes": all});
    }
    Ok(reply.close())
}
