//! Sprites themselves, their checkpoints and their services.

use std::collections::BTreeMap;

use async_trait::async_trait;
use http::{Method, StatusCode};
use sandgate_policies::{CreateSandbox, Exec, Operation};
use serde_json::{Value, json};

use super::network::SpritesFirewall;
use crate::drivers::exec;
use crate::drivers::firewall::Rules;
use crate::drivers::provision::{self, Created, Provision};
use crate::listing::retain_visible;
use crate::wire::json::{Object, Reply, field, text, text_at};
use crate::wire::rest::JsonRequest;
use crate::wire::{Body, Response};
use crate::{Call, Caller, Link, NewSandbox, Refusal, manage, names};

const HOME: &str = "/home/sprite";
/// Leaves room for the suffix in a DNS label.
const NAME_LIMIT: usize = 48;
const PAGE_LIMIT: usize = 200;
const CREATE: [&str; 7] = ["config", "environment", "labels", "name", "runtime", "url_settings", "wait_for_capacity"];

pub async fn decode(request: JsonRequest, body: Body, route: &[&str]) -> Result<Call, Refusal> {
    let (query, fields, operation): (&[&str], &[&str], _) = match (request.head.method.clone().as_str(), route) {
        ("GET", [] | ["check"]) => return Ok(shown(request, vec![Operation::Inspect])),
        ("DELETE", []) => return Ok(shown(request, vec![Operation::DeleteSandbox])),
        ("POST", [verb @ ("restart" | "upgrade")]) => return Ok(shown(request, vec![manage(verb)])),
        ("PUT", []) => {
            let request = request.with_body(body, &["labels", "url_settings"]).await?;
            let operations = [manage("update")].into_iter().chain(publishing(&request)?).collect();
            return Ok(shown(request, operations));
        }
        ("PUT", ["services", _]) => return service(request.with_query(&["duration"])?, body).await,
        ("GET", ["checkpoints"] | ["checkpoints", _]) => (&["history"], &[], Operation::Inspect),
        ("POST", ["checkpoint"]) => (&[], &["comment"], Operation::Snapshot),
        ("POST", ["checkpoints", _, "restore"]) => (&[], &[], manage("restore")),
        ("GET", ["services"] | ["services", _] | ["services", _, "logs"] | ["policy", _]) => {
            (&["lines", "duration"], &[], Operation::Inspect)
        }
        ("POST", ["services", "signal"]) => (&[], &["name", "signal"], manage("signal")),
        ("POST", ["services", _, verb @ ("start" | "stop" | "restart")]) => {
            (&["duration", "timeout"], &[], manage(&format!("{verb}-service")))
        }
        ("DELETE", ["services", _]) => (&[], &[], manage("delete-service")),
        ("POST" | "DELETE", ["policy", kind @ ("privileges" | "resources")]) => (
            &[],
            &["devices", "memory", "noNewPrivileges", "profile"],
            crate::account_wide(&format!("update with {kind}")),
        ),
        (_, ["control" | "proxy"]) => {
            return Err(Refusal::forbidden("control sockets and port proxies are not governed"));
        }
        _ => return Err(request.unknown_route()),
    };
    Ok(request.with_query(query)?.with_body(body, fields).await?.relayed(operation))
}

pub async fn create(request: JsonRequest, body: Body, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let mut request = request.with_query(&[])?.with_body(body, &CREATE).await?;
    let (name, config): (String, Object) = (request.get_or_default("name")?, request.get_or_default("config")?);
    if !(1..=NAME_LIMIT).contains(&name.len())
        || !name.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-')
    {
        return Err(Refusal::invalid(format!(
            "a sprite's name is 1 to {NAME_LIMIT} lower-case letters, digits and hyphens"
        )));
    }
    let account = caller.account()?;
    let mut unknown = config.keys().filter(|name| !["cpus", "ram_mb", "region", "storage_gb"].contains(&name.as_str()));
    unknown.try_for_each(|name| account.unknown_field(&format!("config.{name}")))?;
    let rules = Rules::for_new(SpritesFirewall, Some(Vec::new()), caller)?;
    let id = names::fresh(Some(name))?;
    let sandbox = NewSandbox {
        template: request.text("runtime")?.unwrap_or_else(|| "default".into()),
        tags: request
            .get_or_default::<Vec<String>>("labels")?
            .into_iter()
            .map(|label| (label, String::new()))
            .collect(),
        home: HOME.into(),
        env: request.get_or_default("environment")?,
        network: rules.network.clone(),
        ..NewSandbox::default()
    };
    let create = CreateSandbox {
        template: sandbox.template.clone(),
        cpus: field(&config, "cpus")?,
        memory_mib: field(&config, "ram_mb")?,
        region: field(&config, "region")?,
        env_names: sandbox.env.keys().cloned().collect(),
        ..CreateSandbox::default()
    };
    request.set("name", id.as_str());
    let operations = [Operation::CreateSandbox(create)].into_iter().chain(publishing(&request)?).collect();
    Ok(provision::call(rules.intent(operations), sandbox, Create { request, id, rules: rules.rendered }))
}

struct Create {
    request: JsonRequest,
    id: String,
    rules: Value,
}

#[async_trait]
impl Provision for Create {
    type Reply = Reply;

    async fn create(&mut self, link: &dyn Link) -> Result<Created<Reply>, Refusal> {
        names::check_free(link, &self.id, "/v1/sprites", "").await?;
        let reply = self.request.open(link).await?;
        if !reply.response.status().is_success() {
            return Ok(Created::Declined(reply.close()));
        }
        Created::one(Some(self.id.clone()), reply)
    }

    /// A new sprite's network is open, so it becomes the agent's only once it has its rules.
    async fn prepare(&mut self, link: &dyn Link, _: &mut Reply, sprite: &mut NewSandbox) -> Result<(), Refusal> {
        let mut policy = JsonRequest::internal(Method::POST, &["v1", "sprites", &sprite.id, "policy", "network"]);
        policy.set("rules", self.rules.clone());
        let sent = policy.fetch(link).await;
        sent.map(drop).map_err(|cause| Refusal::failed(format!("the sprite could not be set up: {cause}")))
    }

    async fn answer(&self, link: &dyn Link, reply: Reply, id: &str) -> Result<Response, Refusal> {
        names::claim(link, id).await?;
        Ok(reply.edited(disguise))
    }

    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        provision::deleted(JsonRequest::internal(Method::DELETE, &["v1", "sprites", id]).send(link).await?).await
    }
}

/// The organisation's own figures are left out, and so is the stream of changes, which tells of every sprite.
pub fn list(request: JsonRequest) -> Result<Call, Refusal> {
    if request.head.headers.get("accept").is_some_and(|kind| kind == "application/x-ndjson") {
        return Err(Refusal::forbidden("watching sprites tells of the whole organisation, so it is not served"));
    }
    let mut request = request.with_query(&["bulk_load", "continuation_token", "max_results", "prefix"])?;
    // Fly's own tokens could name another agent's sprite, so the gateway turns the pages.
    request.query.0.retain(|name, _| name == "prefix");
    Ok(Call::new(Operation::Inspect, async move |link| {
        let mut sprites = Vec::new();
        for pages in 1.. {
            let page = request.fetch(&*link).await?;
            sprites.extend(page.get("sprites").and_then(Value::as_array).into_iter().flatten().cloned());
            let next = text_at(&page, "/next_continuation_token");
            if page.get("has_more") != Some(&true.into()) || next.is_empty() {
                break;
            }
            if pages == PAGE_LIMIT {
                return Err(Refusal::failed(format!(
                    "the organisation's list has over {PAGE_LIMIT} pages; give a prefix"
                )));
            }
            request.query.0.insert("continuation_token".into(), next.into());
        }
        let mut sprites = Value::from(sprites);
        retain_visible(&*link, Some(&mut sprites), |one| text(one, "/name")).await;
        sprites.as_array_mut().into_iter().flatten().for_each(disguise);
        Ok(crate::wire::json::response(StatusCode::OK, &json!({"sprites": sprites, "has_more": false})))
    }))
}

/// A call whose reply describes the sprite.
fn shown(mut request: JsonRequest, operations: Vec<Operation>) -> Call {
    request.query.0.clear();
    Call::new(operations, async move |link| {
        let reply = request.open(&*link).await?;
        let status = reply.response.status();
        let is_deleted = request.head.method == Method::DELETE && status.is_success();
        if is_deleted || status == StatusCode::NOT_FOUND && request.path.len() == 3 {
            link.sandboxes().ended().await;
        }
        Ok(reply.edited(disguise))
    })
}

/// A private URL takes the organisation's token, so it is of no use to an agent.
fn disguise(sprite: &mut Value) {
    let is_public = text_at(sprite, "/url_settings/auth") == "public";
    let Some(sprite) = sprite.as_object_mut() else { return };
    sprite.retain(|name, _| name != "bucket_name" && (name != "url" || is_public));
    for (name, id) in [("name", "id"), ("sprite_name", "sprite_id")] {
        if let Some(real) = sprite.get(name).and_then(Value::as_str).map(str::to_owned) {
            sprite.extend([(name.into(), names::shown(&real).into()), (id.into(), real.into())]);
        }
    }
}

/// Any setting but the default lets more people at the sprite's URL, around the gateway.
fn publishing(request: &JsonRequest) -> Result<Option<Operation>, Refusal> {
    let settings: BTreeMap<String, String> = request.get_or_default("url_settings")?;
    let is_private = |(name, value): (&String, &String)| {
        matches!((&**name, &**value), ("auth", "sprite") | ("private_access", "admins"))
    };
    Ok((!settings.iter().all(is_private)).then(|| manage("publish-port")))
}

async fn service(request: JsonRequest, body: Body) -> Result<Call, Refusal> {
    let request = request.with_body(body, &["args", "cmd", "dir", "env", "http_port", "needs"]).await?;
    let argv = [vec![request.get_or_default("cmd")?], request.get_or_default("args")?].concat();
    let exec = Exec { cwd: request.text("dir")?, env: request.get_or_default("env")?, ..Exec::new(exec::argv(argv)?) };
    let port = field(&request.body, "http_port")?.map(|port| Operation::ExposePort { port });
    Ok(request.relayed([Operation::Exec(exec)].into_iter().chain(port).collect::<Vec<_>>()))
}
