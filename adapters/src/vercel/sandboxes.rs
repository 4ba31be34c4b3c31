//! Making, changing and listing sandboxes, and what the agent is shown of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use http::{Method, StatusCode};
use sandgate_policies::{Command, CreateSandbox, Exec, Operation, Sandbox};
use serde_json::{Value, json};

use super::network::{self, VercelFirewall};
use super::{SANDBOXES, confine, option, own_query};
use crate::drivers::firewall::{self, Rules};
use crate::drivers::provision::{self, Created, Provision};
use crate::listing::retain_visible;
use crate::wire::json::{Object, Reply, field, only_fields, text};
use crate::wire::rest::{JsonRequest, api_request};
use crate::wire::{Response, encode};
use crate::{Call, Caller, Intent, Link, NetworkRequest, NewSandbox, Refusal, manage, names, publish};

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

pub async fn create(
    mut request: JsonRequest,
    parent: Option<Arc<Sandbox>>,
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    let own: &[&str] = if parent.is_some() { &[] } else { &["projectId", "source"] };
    confine(&mut request, caller, &[], &[&SETTINGS, own, &["name", "image", "env"]].concat())?;
    let (account, env) = (caller.account()?, request.get::<BTreeMap<String, String>>("env")?.unwrap_or_default());
    let resources: Object = request.get_or_default("resources")?;
    only_fields(&resources, "resources.", &["vcpus", "memory"], &account)?;
    let rules = Rules::for_new(VercelFirewall, request.get("networkPolicy")?, caller)?;
    let image = request.get("image")?.or(parent.as_ref().map(|parent| parent.template.clone()));
    let mut create = CreateSandbox {
        template: image.unwrap_or("default".into()),
        template_owner: parent.as_ref().map(|parent| parent.owner.clone()),
        ttl_seconds: request.get::<u64>("timeout")?.map(|milliseconds| milliseconds.div_ceil(1000)),
        cpus: field(&resources, "vcpus")?,
        memory_mib: field(&resources, "memory")?,
        region: request.get("region")?,
        env_names: env.keys().cloned().collect(),
        wants_internet: rules.requested.as_ref().is_some_and(|requested| *requested != NetworkRequest::off()),
        ..CreateSandbox::default()
    };
    let fetch = source(request.get("source")?, &mut create, caller).await?;
    let (id, ports) = (names::fresh(request.get("name")?)?, request.get::<Vec<u16>>("ports")?.unwrap_or_default());
    request.body.extend([("name".into(), json!(id)), ("ports".into(), json!(ports))]);
    request.body.insert("networkPolicy".into(), rules.rendered.clone());
    if parent.is_none() {
        request.body.insert("projectId".into(), option(&account, "project_id")?.into());
    }
    let new = NewSandbox {
        template: create.template.clone(),
        tags: request.get_or_default("tags")?,
        env,
        secrets: [(PORTS.to_owned(), json!(ports).to_string())].into(),
        network: rules.network.clone(),
        ..NewSandbox::default()
    };
    let operations = [Operation::CreateSandbox(create)].into_iter().chain(fetch).chain(publish(ports)).collect();
    Ok(provision::call(rules.intent(operations), new, Create { request, id }))
}

struct Create {
    request: JsonRequest,
    id: String,
}

#[async_trait]
impl Provision for Create {
    type Reply = Reply;

    async fn create(&mut self, link: &dyn Link) -> Result<Created<Reply>, Refusal> {
        names::check_free(link, &self.id, SANDBOXES, &own_query(link.account())?).await?;
        Created::from_json(self.request.open(link).await?, "/sandbox/name", Some(&self.id))
    }

    async fn prepare(&mut self, _: &dyn Link, reply: &mut Reply, sandbox: &mut NewSandbox) -> Result<(), Refusal> {
        sandbox.home = reply.text("/session/cwd").unwrap_or("/vercel/sandbox").to_owned();
        Ok(())
    }

    async fn answer(&self, link: &dyn Link, mut reply: Reply, id: &str) -> Result<Response, Refusal> {
        names::claim(link, id).await?;
        if let Some(made) = &mut reply.value {
            rewrite(link, id, made).await?;
        }
        Ok(reply.close())
    }

    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        let path = format!("{SANDBOXES}/{}{}", encode(id), own_query(link.account())?);
        provision::deleted(link.send(api_request(link, Method::DELETE, &path, None)?).await?).await
    }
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
            create.template_owner = caller.lookup_name(&format!("snapshot:{snapshot}")).await?.map(|claim| claim.owner);
            create.template = snapshot;
            // It may be one that Vercel took by itself, of another agent's sandbox.
            let route = "create from a snapshot that was not made through the gateway";
            return Ok(create.template_owner.is_none().then_some(crate::account_wide(route)));
        }
        _ => return Err(Refusal::invalid("source must be a snapshot, or a git or tarball URL over HTTP(S)")),
    };
    Ok(Some(Operation::Exec(Exec::new(Command::Argv(argv)))))
}

pub fn list(mut request: JsonRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    confine(&mut request, caller, &["limit", "sortBy", "sortOrder", "namePrefix", "cursor", "tags"], &[])?;
    Ok(Call::new(Operation::Inspect, async move |link| {
        let mut reply = request.open(&*link).await?;
        if let Some(page) = &mut reply.value {
            let count = retain_visible(&*link, page.get_mut("sandboxes"), |sandbox| text(sandbox, "/name")).await;
            if let Some(total) = page.pointer_mut("/pagination/count") {
                *total = count.into();
            }
            page.get_mut("sandboxes").and_then(Value::as_array_mut).into_iter().flatten().for_each(names::show);
        }
        Ok(reply.close())
    }))
}

pub fn get_or_delete(mut request: JsonRequest, id: String, caller: &dyn Caller) -> Result<Call, Refusal> {
    confine(&mut request, caller, &["resume", "deleteOrphanSnapshots"], &[])?;
    let is_delete = request.head.method == Method::DELETE;
    let operation = match request.query.get("resume") {
        _ if is_delete => Operation::DeleteSandbox,
        None | Some("false") => Operation::Inspect,
        Some(_) => manage("resume"),
    };
    Ok(Call::new(operation, async move |link| {
        let reply = request.send(&*link).await?;
        if reply.status() == StatusCode::NOT_FOUND || (is_delete && reply.status().is_success()) {
            link.sandboxes().ended().await;
        }
        disguise(&*link, &id, reply).await
    }))
}

pub fn update(mut request: JsonRequest, id: String, caller: &dyn Caller) -> Result<Call, Refusal> {
    confine(&mut request, caller, &[], &SETTINGS)?;
    let (asked, ports) =
        (request.body.remove("networkPolicy").filter(|policy| !policy.is_null()), request.get::<Vec<u16>>("ports")?);
    let has_rules = asked.is_some() || firewall::is_restated(&request.head);
    let rules = has_rules.then(|| Rules::for_existing(VercelFirewall, asked, caller)).transpose()?;
    let verbs = [
        ("set-network", has_rules),
        ("extend", request.body.contains_key("timeout")),
        ("resize", request.body.contains_key("resources")),
        ("update", !has_rules || !request.body.is_empty()),
    ];
    let operations = verbs.into_iter().filter(|(_, is_asked)| *is_asked).map(|(verb, _)| manage(verb));
    let operations = operations.chain(publish(ports.clone().unwrap_or_default())).collect();
    let network = rules.as_ref().map(|rules| rules.rendered.clone());
    Ok(Call::new(Intent { operations, network, ..Intent::default() }, async move |link| {
        request.body.extend(rules.iter().map(|rules| ("networkPolicy".into(), rules.rendered.clone())));
        let mut reply = request.open(&*link).await?;
        let Some(updated) = &mut reply.value else { return Ok(reply.close()) };
        if let Some(rules) = rules {
            network::reach_session(&*link, &rules, updated).await?;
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
    if let Some(sandbox) = reply.get_mut("sandbox") {
        names::show(sandbox);
    }
    Ok(())
}
