//! Sprites themselves, their checkpoints and their services.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::{Method, StatusCode};
use sandgate_policies::{Command, CreateSandbox, Exec, Operation};
use serde_json::{Value, json};

use super::network::Rules;
use crate::wire::ask::{Ask, keep_visible, text, text_at};
use crate::wire::json::{Object, field};
use crate::wire::{Body, Response};
use crate::{Call, Caller, Intent, Link, NetworkRequest, NewSandbox, Refusal, manage, names};

const HOME: &str = "/home/sprite";
/// Leaves room for the suffix in a DNS label.
const NAME_LIMIT: usize = 48;
const PAGE_LIMIT: usize = 200;
const CREATE: [&str; 7] = ["config", "environment", "labels", "name", "runtime", "url_settings", "wait_for_capacity"];

pub async fn decode(ask: Ask, body: Body, route: &[&str]) -> Result<Call, Refusal> {
    let (query, fields, operation): (&[&str], &[&str], _) = match (ask.head.method.clone().as_str(), route) {
        ("GET", [] | ["check"]) => return Ok(shown(ask, vec![Operation::Inspect])),
        ("DELETE", []) => return Ok(shown(ask, vec![Operation::DeleteSandbox])),
        ("POST", [verb @ ("restart" | "upgrade")]) => return Ok(shown(ask, vec![manage(verb)])),
        ("PUT", []) => {
            let ask = ask.with_body(body, &["labels", "url_settings"]).await?;
            let operations = [manage("update")].into_iter().chain(publishing(&ask)?).collect();
            return Ok(shown(ask, operations));
        }
        ("PUT", ["services", _]) => return service(ask.with_query(&["duration"])?, body).await,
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
            Operation::ManageProvider { route: format!("update with {kind}") },
        ),
        (_, ["control" | "proxy"]) => {
            return Err(Refusal::forbidden("control sockets and port proxies are not governed"));
        }
        _ => return Err(ask.unknown()),
    };
    Ok(ask.with_query(query)?.with_body(body, fields).await?.relayed(operation))
}

pub async fn create(ask: Ask, body: Body, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let mut ask = ask.with_query(&[])?.with_body(body, &CREATE).await?;
    let (name, config): (String, Object) = (ask.value("name")?, ask.value("config")?);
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
    let rules = Rules::new(caller.new_network(Some(NetworkRequest::default()))?, &account)?;
    let sandbox = NewSandbox {
        id: names::fresh(Some(name.clone()))?,
        template: ask.text("runtime")?.unwrap_or_else(|| "default".into()),
        tags: ask.value::<Vec<String>>("labels")?.into_iter().map(|label| (label, String::new())).collect(),
        home: HOME.into(),
        env: ask.value("environment")?,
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
    ask.set("name", sandbox.id.clone());
    let operations = [Operation::CreateSandbox(create)].into_iter().chain(publishing(&ask)?).collect();
    let intent = Intent { operations, network: Some(rules.list.clone()), input: None };
    Ok(Call::new(intent, async move |link| make(link, ask, sandbox, rules).await))
}

/// A new sprite's network is open, so it becomes the agent's only once it has its rules.
async fn make(link: Arc<dyn Link>, ask: Ask, sandbox: NewSandbox, rules: Rules) -> Result<Response, Refusal> {
    let id = sandbox.id.clone();
    names::check_free(&*link, &id, "/v1/sprites", "").await?;
    let mut reply = ask.open(&*link).await?;
    let Some(sprite) = &mut reply.value else { return Ok(reply.close()) };
    let settled = async {
        let mut policy = Ask::own(Method::POST, &["v1", "sprites", &id, "policy", "network"]);
        policy.set("rules", rules.list);
        policy.fetch(&*link).await?;
        link.sandboxes().adopt(sandbox).await?;
        names::claim(&*link, &id).await
    };
    if let Err(refusal) = settled.await {
        if Ask::own(Method::DELETE, &["v1", "sprites", &id]).fetch(&*link).await.is_ok() {
            link.sandboxes().ended().await;
        }
        return Err(Refusal::failed(format!("the sprite could not be set up: {refusal}")));
    }
    disguise(sprite);
    Ok(reply.close())
}

/// The organisation's own figures are left out, and so is the stream of changes, which tells of every sprite.
pub fn list(ask: Ask) -> Result<Call, Refusal> {
    if ask.head.headers.get("accept").is_some_and(|kind| kind == "application/x-ndjson") {
        return Err(Refusal::forbidden("watching sprites tells of the whole organisation, so it is not served"));
    }
    let mut ask = ask.with_query(&["bulk_load", "continuation_token", "max_results", "prefix"])?;
    // Fly's own tokens could name another agent's sprite, so the gateway turns the pages.
    ask.query.0.retain(|name, _| name == "prefix");
    Ok(Call::new(Operation::Inspect, async move |link| {
        let mut sprites = Vec::new();
        for pages in 1.. {
            let page = ask.fetch(&*link).await?;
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
            ask.query.0.insert("continuation_token".into(), next.into());
        }
        let mut sprites = Value::from(sprites);
        keep_visible(&*link, Some(&mut sprites), |one| text(one, "/name")).await;
        sprites.as_array_mut().into_iter().flatten().for_each(disguise);
        Ok(crate::wire::json::response(StatusCode::OK, &json!({"sprites": sprites, "has_more": false})))
    }))
}

/// A call whose reply describes the sprite.
fn shown(mut ask: Ask, operations: Vec<Operation>) -> Call {
    ask.query.0.clear();
    Call::new(operations, async move |link| {
        let mut reply = ask.open(&*link).await?;
        let status = reply.response.status();
        let is_deleted = ask.head.method == Method::DELETE && status.is_success();
        if is_deleted || status == StatusCode::NOT_FOUND && ask.path.len() == 3 {
            link.sandboxes().ended().await;
        }
        reply.value.iter_mut().for_each(disguise);
        Ok(reply.close())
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
fn publishing(ask: &Ask) -> Result<Option<Operation>, Refusal> {
    let settings: BTreeMap<String, String> = ask.value("url_settings")?;
    let is_private = |(name, value): (&String, &String)| {
        matches!((&**name, &**value), ("auth", "sprite") | ("private_access", "admins"))
    };
    Ok((!settings.iter().all(is_private)).then(|| manage("publish-port")))
}

async fn service(ask: Ask, body: Body) -> Result<Call, Refusal> {
    let ask = ask.with_body(body, &["args", "cmd", "dir", "env", "http_port", "needs"]).await?;
    let argv = [vec![ask.value("cmd")?], ask.value("args")?].concat();
    let exec = Exec { cwd: ask.text("dir")?, env: ask.value("env")?, ..Exec::new(Command::Argv(argv)) };
    let port = field(&ask.body, "http_port")?.map(|port| Operation::ExposePort { port });
    Ok(ask.relayed([Operation::Exec(exec)].into_iter().chain(port).collect::<Vec<_>>()))
}
