//! Making, changing and listing sandboxes, and what the agent is shown of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::{Method, StatusCode};
use sandgate_policies::{Command, CreateSandbox, Exec, Operation, Sandbox};
use serde_json::{Value, json};

use super::network::Rules;
use super::{SANDBOXES, confine, option, own_query};
use crate::wire::ask::{Ask, api, keep_visible, only_fields, text};
use crate::wire::json::{Object, Reply, field};
use crate::wire::{Response, encode};
use crate::{Call, Caller, Intent, Link, NewSandbox, Refusal, Restate, manage, names, publish};

/// Where a sandbox's published ports are kept.
const PORTS: &str = "ports";
const SETTINGS: [&str; 11] = [
    "ports",
    "timeout",
    "resources",
    "persistent",
    "networkPolicy",
    "tags",
    "snapshotExpiration",
    "expiryNotificationLeadTime",
    "keepLastSnapshots",
    "region",
    "failoverRegions",
];

pub async fn create(mut ask: Ask, parent: Option<Arc<Sandbox>>, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let own: &[&str] = if parent.is_some() { &[] } else { &["projectId", "source"] };
    confine(&mut ask, caller, &[], &[&SETTINGS, own, &["name", "image", "env"]].concat())?;
    let (account, env) = (caller.account()?, ask.get::<BTreeMap<String, String>>("env")?.unwrap_or_default());
    let resources: Object = ask.get("resources")?.unwrap_or_default();
    only_fields(&resources, "resources.", &["vcpus", "memory"], &account)?;
    let (rules, asks_for_network) = Rules::for_new(ask.get("networkPolicy")?, caller)?;
    let image = ask.get("image")?.or(parent.as_ref().map(|parent| parent.template.clone()));
    let mut create = CreateSandbox {
        template: image.unwrap_or("default".into()),
        template_owner: parent.as_ref().map(|parent| parent.owner.clone()),
        ttl_seconds: ask.get::<u64>("timeout")?.map(|milliseconds| milliseconds.div_ceil(1000)),
        cpus: field(&resources, "vcpus")?,
        memory_mib: field(&resources, "memory")?,
        region: ask.get("region")?,
        env_names: env.keys().cloned().collect(),
        wants_internet: asks_for_network,
        ..CreateSandbox::default()
    };
    let fetch = source(ask.get("source")?, &mut create, caller).await?;
    let (id, ports) = (names::fresh(ask.get("name")?)?, ask.get::<Vec<u16>>("ports")?.unwrap_or_default());
    ask.body.extend([("name".into(), json!(id)), ("ports".into(), json!(ports))]);
    ask.body.insert("networkPolicy".into(), rules.policy.clone());
    if parent.is_none() {
        ask.body.insert("projectId".into(), option(&account, "project_id")?.into());
    }
    let new = NewSandbox {
        template: create.template.clone(),
        tags: ask.get("tags")?.unwrap_or_default(),
        env,
        secrets: [(PORTS.to_owned(), json!(ports).to_string())].into(),
        network: rules.network,
        ..NewSandbox::default()
    };
    let operations = [Operation::CreateSandbox(create)].into_iter().chain(fetch).chain(publish(ports)).collect();
    Ok(Call::new(Intent { operations, network: Some(rules.policy), input: None }, async move |link| {
        let query = own_query(link.account())?;
        names::check_free(&*link, &id, SANDBOXES, &query).await?;
        let mut reply = Reply::open(ask.send(&*link).await?, &[]).await?;
        let Some(made) = &mut reply.value else { return Ok(reply.close()) };
        let id = text(made, "/sandbox/name").map_or(id, str::to_owned);
        let home = text(made, "/session/cwd").unwrap_or("/vercel/sandbox").to_owned();
        if let Err(refusal) = link.sandboxes().adopt(NewSandbox { id: id.clone(), home, ..new }).await {
            let path = format!("{SANDBOXES}/{}{query}", encode(&id));
            let _ = link.send(api(&*link, Method::DELETE, &path, None)?).await;
            return Err(refusal);
        }
        names::claim(&*link, &id).await?;
        rewrite(&*link, &id, made).await?;
        Ok(reply.close())
    }))
}

/// Vercel fetches a repository or a tarball itself, which is decided as the command that would do the same.
async fn source(
    source: Option<Object>,
    create: &mut CreateSandbox,
    caller: &dyn Caller,
) -> Result<Option<Operation>, Refusal> {
    let Some(source) = source else { return Ok(None) };
    let known = ["type", "url", "depth", "revision", "username", "password", "snapshotId"];
    only_fields(&source, "source.", &known, &*caller.account()?)?;
    let (kind, url) = (field::<String>(&source, "type")?, field::<String>(&source, "url")?);
    let is_web = |url: &str| url.starts_with("https://") || url.starts_with("http://");
    let argv = match (kind.as_deref(), url, field::<String>(&source, "snapshotId")?) {
        (Some("git"), Some(url), None) if is_web(&url) => vec!["git".into(), "clone".into(), url],
        (Some("tarball"), Some(url), None) if is_web(&url) => vec!["curl".into(), url],
        (Some("snapshot"), None, Some(snapshot)) => {
            create.template_owner = caller.lookup_name(&format!("snapshot:{snapshot}")).await?.map(|note| note.owner);
            create.template = snapshot;
            // It may be one that Vercel took by itself, of another agent's sandbox.
            let route = "create from a snapshot that was not made through the gateway".into();
            return Ok(create.template_owner.is_none().then_some(Operation::ManageProvider { route }));
        }
        _ => return Err(Refusal::invalid("source must be a snapshot, or a git or tarball URL over HTTP(S)")),
    };
    Ok(Some(Operation::Exec(Exec::new(Command::Argv(argv)))))
}

pub fn list(mut ask: Ask, caller: &dyn Caller) -> Result<Call, Refusal> {
    confine(&mut ask, caller, &["limit", "sortBy", "sortOrder", "namePrefix", "cursor", "tags"], &[])?;
    Ok(Call::new(Operation::Inspect, async move |link| {
        let mut reply = Reply::open(ask.send(&*link).await?, &[]).await?;
        if let Some(page) = &mut reply.value {
            let count = keep_visible(&*link, page.get_mut("sandboxes"), |sandbox| text(sandbox, "/name")).await;
            page.pointer_mut("/pagination/count").into_iter().for_each(|all| *all = count.into());
            page.get_mut("sandboxes").and_then(Value::as_array_mut).into_iter().flatten().for_each(names::show);
        }
        Ok(reply.close())
    }))
}

pub fn get_or_delete(mut ask: Ask, id: String, caller: &dyn Caller) -> Result<Call, Refusal> {
    confine(&mut ask, caller, &["resume", "deleteOrphanSnapshots"], &[])?;
    let is_delete = ask.head.method == Method::DELETE;
    let operation = match ask.query.get("resume") {
        _ if is_delete => Operation::DeleteSandbox,
        None | Some("false") => Operation::Inspect,
        Some(_) => manage("resume"),
    };
    Ok(Call::new(operation, async move |link| {
        let reply = ask.send(&*link).await?;
        if reply.status() == StatusCode::NOT_FOUND || (is_delete && reply.status().is_success()) {
            link.sandboxes().ended().await;
        }
        disguise(&*link, &id, reply).await
    }))
}

pub fn update(mut ask: Ask, id: String, caller: &dyn Caller) -> Result<Call, Refusal> {
    confine(&mut ask, caller, &[], &SETTINGS)?;
    let (asked, ports) =
        (ask.body.remove("networkPolicy").filter(|policy| !policy.is_null()), ask.get::<Vec<u16>>("ports")?);
    let has_rules = asked.is_some() || ask.head.extensions.get::<Restate>().is_some();
    let rules = has_rules.then(|| Rules::for_running(asked, caller)).transpose()?;
    let verbs = [
        ("set-network", has_rules),
        ("extend", ask.body.contains_key("timeout")),
        ("resize", ask.body.contains_key("resources")),
        ("update", !has_rules || !ask.body.is_empty()),
    ];
    let operations = verbs.into_iter().filter(|(_, is_asked)| *is_asked).map(|(verb, _)| manage(verb));
    let operations = operations.chain(publish(ports.clone().unwrap_or_default())).collect();
    let network = rules.as_ref().map(|rules| rules.policy.clone());
    Ok(Call::new(Intent { operations, network, input: None }, async move |link| {
        ask.body.extend(rules.iter().map(|rules| ("networkPolicy".into(), rules.policy.clone())));
        let mut reply = Reply::open(ask.send(&*link).await?, &[]).await?;
        let Some(updated) = &mut reply.value else { return Ok(reply.close()) };
        if let Some(rules) = rules {
            rules.reach_session(&*link, updated).await?;
        }
        if let Some(ports) = ports {
            link.sandboxes().store_secrets([(PORTS.to_owned(), json!(ports).to_string())].into()).await?;
        }
        rewrite(&*link, &id, updated).await?;
        Ok(reply.close())
    }))
}

pub async fn disguise(link: &dyn Link, id: &str, reply: Response) -> Result<Response, Refusal> {
    let mut reply = Reply::open(reply, &[]).await?;
    if let Some(value) = &mut reply.value {
        rewrite(link, id, value).await?;
    }
    Ok(reply.close())
}

/// Learns whose the reply's session and snapshot are, and keeps only the URLs of ports that policy let be published.
async fn rewrite(link: &dyn Link, id: &str, reply: &mut Value) -> Result<(), Refusal> {
    let learnt = [("session", "/session/id"), ("snapshot", "/snapshot/id"), ("snapshot", "/sandbox/currentSnapshotId")];
    let names = learnt.map(|(what, pointer)| text(reply, pointer).map(|own| format!("{what}:{own}")));
    for name in names.into_iter().flatten() {
        if link.sandboxes().lookup_name(&name).await?.is_none() {
            link.sandboxes().claim_name(&name, id).await?;
        }
    }
    let ports: Vec<Value> =
        link.sandboxes().secret(PORTS).and_then(|ports| serde_json::from_str(&ports).ok()).unwrap_or_default();
    if let Some(Value::Array(routes)) = reply.get_mut("routes") {
        routes.retain(|route| route.get("port").is_some_and(|port| ports.contains(port)));
    }
    reply.get_mut("sandbox").into_iter().for_each(names::show);
    Ok(())
}
