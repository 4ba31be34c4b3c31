//! CodeSandbox: a JSON API for sandboxes, and a WebSocket to each one's Pitcher server for commands and files.

mod internal_calls;
mod pitcher;

use std::time::Duration;

use async_trait::async_trait;
use http::request::Parts;
use http::{Method, StatusCode};
use sandgate_policies::{CreateSandbox, Operation};
use serde_json::{Value, json};

use self::pitcher::Pitcher;
use crate::drivers::provision::{self, Created, Provision};
use crate::listing::retain_visible;
use crate::wire::json::{self, Object, Reply, text};
use crate::wire::rest::{self, JsonRequest, own_path};
use crate::wire::socket::Handshake;
use crate::wire::{Query, Request, Response, empty, encode, outbound};
use crate::{
    Account, Adapter, Call, Caller, Credential, Description, Kind, Link, Network, NewSandbox, Recognised, Refusal,
    Site, manage, tombstone,
};

const KIND: &str = "codesandbox";
const PITCHER: &str = "pitcher";
const HOME: &str = "/project/sandbox";
/// The SDK asks for a new token each time that it connects again.
const TOKEN_LIFE: Duration = Duration::from_secs(24 * 3600);
/// The fields of a start or a session that the agent is shown. The others hold tokens and addresses.
const SHOWN: [&str; 9] = [
    "id",
    "bootup_type",
    "cluster",
    "latest_pitcher_version",
    "pitcher_manager_version",
    "pitcher_version",
    "user_workspace_path",
    "workspace_path",
    "username",
];

pub struct CodeSandbox;

/// An extension that only the gateway can set: the sandbox that it connects to, with no token.
#[derive(Clone)]
struct OwnSession(String);

#[async_trait]
impl Adapter for CodeSandbox {
    fn describe(&self) -> Description<'_> {
        Description { kind: KIND, default_api_url: "https://api.codesandbox.io", gaps: &["network"], options: &[] }
    }

    fn check_create(&self, _: &str, network: &Network, account: &Account) -> Result<(), Refusal> {
        network.unenforced(account)
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        let mut recognised = rest::recognise(KIND, head, site, refuse)?;
        if session_in(&head.uri).is_some() {
            let token = Query::parse(&head.uri).ok().and_then(|mut query| query.0.remove("token"));
            recognised.credential = token.map(|token| Credential::Issued { token, purpose: PITCHER });
        }
        Some(recognised)
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        let (head, body) = request.into_parts();
        if let Some(session) = session_in(&head.uri) {
            return connect(&head, session, caller).await;
        }
        let mut request = JsonRequest::new(KIND, head)?;
        request.read(body).await?;
        let (method, path) = (request.head.method.clone(), request.path.clone());
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        let (id, operation, fields): (_, _, &[&str]) = match (method.as_str(), path.as_slice()) {
            ("POST", ["sandbox", template, "fork"]) => return create(request, template, caller).await,
            ("GET", ["sandbox"]) => return list(request, "/data/sandboxes", caller),
            ("GET", ["vm", "running"]) => return list(request, "/data/vms", caller),
            ("GET", ["sandbox", id]) => (id, Operation::Inspect, &[]),
            ("DELETE", ["vm", id]) => (id, Operation::DeleteSandbox, &[]),
            ("POST", ["vm", id, "start"]) => {
                (id, manage("resume"), &["ipcountry", "tier", "hibernation_timeout_seconds", "automatic_wakeup_config"])
            }
            ("POST", ["vm", id, "sessions"]) => (id, manage("add-user"), &["session_id", "permission"]),
            ("POST", ["vm", id, "hibernate" | "shutdown"]) => (id, manage("pause"), &[]),
            ("PUT", ["vm", id, "hibernation_timeout"]) => (id, manage("extend"), &["hibernation_timeout_seconds"]),
            ("PUT", ["vm", id, "specs"]) => (id, manage("resize"), &["tier"]),
            _ => return Err(request.unknown_route()),
        };
        let id = caller.select(id).await?.id.clone();
        request.only_or_accepted(&*caller.account()?, &[], fields)?;
        let resizes = path.last() == Some(&"start") && request.get::<String>("tier")?.is_some();
        let operations: Vec<_> = [operation].into_iter().chain(resizes.then(|| manage("resize"))).collect();
        Ok(Call::new(operations, async move |link| about(&*link, request, &id).await))
    }
}

async fn about(link: &dyn Link, request: JsonRequest, id: &str) -> Result<Response, Refusal> {
    tombstone::check(link)?;
    let mut reply = request.open(link).await?;
    let (status, is_itself) = (reply.response.status(), request.path.len() == 2);
    if is_itself && (status == StatusCode::NOT_FOUND || (status.is_success() && request.head.method == Method::DELETE))
    {
        link.sandboxes().ended().await;
        tombstone::set(link).await?;
    }
    let session = match request.path.last().filter(|_| !is_itself).map(String::as_str) {
        Some("start") => "default".to_owned(),
        Some("sessions") => format!("user-{}", hex::encode(request.required::<String>("session_id")?)),
        _ => return Ok(reply.close()),
    };
    if let Some(Value::Object(data)) = reply.value.as_mut().and_then(|reply| reply.get_mut("data")) {
        disguise_session(link, id, &session, data).await?;
    }
    Ok(reply.close())
}

/// Keeps a session's address and token, and puts the gateway's in their place.
async fn disguise_session(link: &dyn Link, id: &str, session: &str, data: &mut Object) -> Result<(), Refusal> {
    let found = json::field::<String>(data, "pitcher_url")?.zip(json::field::<String>(data, "pitcher_token")?);
    let (url, token) = found.ok_or_else(|| Refusal::failed("the provider's reply names no Pitcher server"))?;
    let url = format!("{}/?token={}", url.trim_end_matches('/'), encode(&token));
    link.sandboxes().store_secrets([(format!("{PITCHER}:{session}"), with_scheme(&url, "ws", "http"))].into()).await?;
    data.retain(|name, _| SHOWN.contains(&name.as_str()));
    let own = format!("{}/providers/{KIND}/{PITCHER}/{session}", link.site().url);
    data.insert("pitcher_url".into(), with_scheme(&own, "http", "ws").into());
    data.insert("pitcher_token".into(), link.issue_token(Some(id), PITCHER, TOKEN_LIFE)?.into());
    Ok(())
}

fn with_scheme(url: &str, old: &str, new: &str) -> String {
    url.strip_prefix(old).map_or_else(|| url.to_owned(), |rest| format!("{new}{rest}"))
}

fn session_in(uri: &http::Uri) -> Option<&str> {
    Some(own_path(KIND, uri)?.strip_prefix("/pitcher/")?.trim_end_matches('/'))
}

async fn connect(head: &Parts, session: &str, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let own = head.extensions.get::<OwnSession>().map(|own| own.0.as_str());
    let id =
        caller.bound_sandbox().or(own).ok_or_else(|| Refusal::forbidden("this route takes the token of a start"))?;
    let id = id.to_owned();
    caller.select(&id).await?;
    let (handshake, name, pitcher) = (Handshake::of(head)?, format!("{PITCHER}:{session}"), Pitcher::default());
    let url = caller.secret(&name).await?.ok_or_else(|| Refusal::new(Kind::NotFound, "there is no such session"))?;
    Ok(Call::new(Operation::Inspect, async move |link| {
        tombstone::check(&*link)?;
        handshake.relay(link, outbound(Method::GET, "", &url, empty())?, pitcher.clone(), pitcher).await
    }))
}

/// Every sandbox is a fork: of a template, or of a sandbox that an agent made.
async fn create(mut request: JsonRequest, template: &str, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let parent = match caller.select(template).await {
        Err(unknown) if unknown.kind == Kind::NotFound => None,
        selected => Some(selected?),
    };
    let account = caller.account()?;
    request.only_or_accepted(&account, &[], &["privacy", "private_preview", "title", "description", "tags", "path"])?;
    caller.new_network(None)?.unenforced(&account)?;
    // Otherwise anyone could read its files, or reach its ports.
    request.body.extend([("privacy".into(), json!(2)), ("private_preview".into(), json!(true))]);
    let create = CreateSandbox {
        template: parent.as_ref().map_or(template, |parent| &parent.template).to_owned(),
        template_owner: parent.map(|parent| parent.owner.clone()),
        ..CreateSandbox::default()
    };
    let new = NewSandbox { template: create.template.clone(), home: HOME.into(), ..NewSandbox::default() };
    Ok(provision::call(Operation::CreateSandbox(create), new, Fork(request)))
}

struct Fork(JsonRequest);

#[async_trait]
impl Provision for Fork {
    type Reply = Reply;

    async fn create(&mut self, link: &dyn Link) -> Result<Created<Reply>, Refusal> {
        Created::from_json(self.0.open(link).await?, "/data/id", None)
    }

    async fn answer(&self, _: &dyn Link, reply: Reply, _: &str) -> Result<Response, Refusal> {
        Ok(reply.edited(|made| json::hide(made, &["start_response"])))
    }

    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        provision::deleted(JsonRequest::internal(Method::DELETE, &["vm", id]).send(link).await?).await
    }
}

fn list(request: JsonRequest, items: &'static str, caller: &dyn Caller) -> Result<Call, Refusal> {
    request.only_or_accepted(
        &*caller.account()?,
        &["tags", "page", "page_size", "order_by", "direction", "status"],
        &[],
    )?;
    Ok(Call::new(Operation::Inspect, async move |link| {
        let mut reply = request.open(&*link).await?;
        if let Some(page) = &mut reply.value {
            let count = retain_visible(&*link, page.pointer_mut(items), |sandbox| text(sandbox, "/id")).await;
            for total in ["/data/pagination/total_records", "/data/concurrent_vm_count"] {
                if let Some(total) = page.pointer_mut(total) {
                    *total = count.into();
                }
            }
        }
        Ok(reply.close())
    }))
}

/// For a 403 or a 404, the SDK puts words of its own in place of the reply's.
fn refuse(refusal: &Refusal) -> Response {
    let is_hidden = matches!(refusal.kind, Kind::Forbidden | Kind::NotFound);
    let status = if is_hidden { StatusCode::BAD_REQUEST } else { refusal.status() };
    json::response(status, &json!({"success": false, "errors": [refusal.for_agent()]}))
}
