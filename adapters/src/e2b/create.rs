//! The calls that start a sandbox running: create, fork and resume. Each sets its network.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use http::Method;
use sandgate_policies::{CreateSandbox, Operation, Sandbox};
use serde_json::Value;

use super::api::{self, ControlRequest};
use super::control::{VOLUMES, disguise};
use super::network::{self, E2bFirewall, HEADER_RULES};
use super::{paused, pooled, snapshots};
use crate::drivers::firewall::{Firewall, Rules};
use crate::drivers::provision::{self, Created, Provision};
use crate::wire::Response;
use crate::wire::json::{Object, Reply, is_present, text_at};
use crate::{Call, Caller, Intent, Link, NewSandbox, Refusal, SHAPE, account_wide, manage, pool};

pub const HARMLESS: [&str; 13] = [
    "templateID",
    "timeout",
    "cpuCount",
    "memoryMB",
    "envVars",
    "metadata",
    "allow_internet_access",
    "network",
    "secure",
    "autoPause",
    "autoPauseMemory",
    "autoResume",
    "pausedRetentionSeconds",
];
/// These give a sandbox something of the whole account's: its workload identity, its tool servers.
const ACCOUNT_WIDE: [&str; 2] = ["iam", "mcp"];
const MOUNTS: &str = "volumeMounts";
const FORK_LIMIT: u64 = 20;
pub const HOME: &str = "/home/user";

pub async fn create(mut request: ControlRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    only_known(&request, &[HARMLESS.as_slice(), &ACCOUNT_WIDE, &[MOUNTS]].concat(), caller)?;
    let template: String = request.get("templateID")?.ok_or_else(|| Refusal::invalid("the body has no templateID"))?;
    let found = snapshots::TEMPLATES.find(caller, &template).await?;
    let template = found.name.clone();
    request.set("templateID", template.as_str());
    let env: BTreeMap<String, String> = request.get_or_default("envVars")?;
    let mut settings: Object = request.get_or_default("network")?;
    let internet = request.get::<bool>("allow_internet_access")?;
    if internet == Some(false) {
        settings.insert("allow_internet_access".into(), false.into());
    }
    let rules = Rules::for_new(E2bFirewall, Some(settings.clone()), caller)?;
    let is_versioned = request.head.uri.path().starts_with("/v2");
    let ttl_seconds = request.get("timeout")?.or(Some(if is_versioned { 300 } else { 15 }));
    let create = found.started(CreateSandbox {
        ttl_seconds,
        cpus: request.get("cpuCount")?,
        memory_mib: request.get("memoryMB")?,
        env_names: env.keys().cloned().collect(),
        wants_internet: internet == Some(true) || rules.wants_internet(),
        ..CreateSandbox::default()
    });
    let mut operations = vec![Operation::CreateSandbox(create)];
    if let Some(mounts) = request.body.get_mut(MOUNTS).filter(|mounts| is_present(mounts)) {
        operations.push(VOLUMES.mount(caller, mounts, "name", &format!("create with {MOUNTS}")).await?);
    }
    let header_rules = network::header_rules(&settings);
    let used = ACCOUNT_WIDE.into_iter().filter(|name| request.body.get(*name).is_some_and(is_present));
    let used = used.chain(header_rules.as_ref().map(|_| "network.rules"));
    let used = used.map(|name| account_wide(&format!("create with {name}")));
    let intent = rules.intent(operations.into_iter().chain(used).collect());

    settings.retain(|name, _| !network::FILTERS.contains(&name.as_str()));
    settings.extend(rules.rendered.clone());
    // Otherwise the sandbox's id alone would reach its ports, the interpreter's among them.
    settings.insert("allowPublicTraffic".into(), false.into());
    request.set("network", settings);
    request.body.remove("allow_internet_access");
    if !is_versioned {
        request.set("secure", true);
    }

    let shape = pooled::shape(request.body.clone());
    let header_rules = header_rules.map(|rules| (HEADER_RULES.to_owned(), rules));
    let sandbox = NewSandbox {
        template,
        tags: request.get_or_default("metadata")?,
        home: HOME.into(),
        env,
        secrets: header_rules.into_iter().chain([(SHAPE.to_owned(), shape.clone())]).collect(),
        network: rules.network,
        ..NewSandbox::default()
    };
    Ok(provision::call(intent, sandbox, Create { request, rules: rules.rendered, shape, ttl_seconds }))
}

struct Create {
    request: ControlRequest,
    rules: Object,
    shape: String,
    ttl_seconds: Option<u64>,
}

#[async_trait]
impl Provision for Create {
    type Reply = Reply;

    async fn create(&mut self, link: &dyn Link) -> Result<Created<Reply>, Refusal> {
        let prepare = |id| pooled::prepare(link, id, &self.rules, self.ttl_seconds);
        let reply = match pool::take(link, &self.shape, self.ttl_seconds, prepare).await {
            Some(reply) => reply,
            None => self.request.open(link).await?,
        };
        Created::from_json(reply, "/sandboxID", None)
    }

    async fn prepare(&mut self, link: &dyn Link, reply: &mut Reply, sandbox: &mut NewSandbox) -> Result<(), Refusal> {
        for described in reply.objects() {
            sandbox.secrets.extend(disguise(link, &sandbox.id, described)?);
        }
        Ok(())
    }

    async fn answer(&self, _: &dyn Link, reply: Reply, _: &str) -> Result<Response, Refusal> {
        Ok(reply.close())
    }

    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        delete(link, id).await
    }
}

pub fn fork(request: ControlRequest, parent: Arc<Sandbox>, caller: &dyn Caller) -> Result<Call, Refusal> {
    only_known(&request, &["timeout", "count"], caller)?;
    let count = request.get("count")?.unwrap_or(1);
    if !(1..=FORK_LIMIT).contains(&count) {
        return Err(Refusal::invalid(format!("count must be from 1 to {FORK_LIMIT}")));
    }
    let create = Operation::CreateSandbox(CreateSandbox {
        template: parent.template.clone(),
        template_owner: Some(parent.owner.clone()),
        ttl_seconds: request.get("timeout")?,
        ..CreateSandbox::default()
    });
    let mut rules = vec![Rules::for_new(E2bFirewall, None, caller)?];
    for _ in 1..count {
        rules.push(Rules::for_new(E2bFirewall, None, caller)?);
    }
    let operations = std::iter::repeat_n(create, rules.len()).chain([Operation::Snapshot]).collect();
    let intent = Intent {
        operations,
        network: rules.first().map(|first| E2bFirewall::record(&first.rendered)),
        ..Intent::default()
    };
    let sandbox = NewSandbox {
        template: parent.template.clone(),
        tags: parent.tags.clone(),
        home: HOME.into(),
        ..NewSandbox::default()
    };
    Ok(provision::call(intent, sandbox, Fork { request, rules }))
}

struct Fork {
    request: ControlRequest,
    /// One for each fork, as each has a proxy credential of its own.
    rules: Vec<Rules<E2bFirewall>>,
}

#[async_trait]
impl Provision for Fork {
    type Reply = Reply;

    async fn create(&mut self, link: &dyn Link) -> Result<Created<Reply>, Refusal> {
        let mut reply = self.request.open(link).await?;
        // A fork with no id gets an empty one, which fails the call once the others can be deleted.
        let ids: Vec<_> = forks(&mut reply).map(|fork| text_at(fork, "/sandboxID").to_owned()).collect();
        Ok(if ids.is_empty() { Created::Declined(reply.close()) } else { Created::Made { ids, reply } })
    }

    async fn prepare(&mut self, link: &dyn Link, reply: &mut Reply, sandbox: &mut NewSandbox) -> Result<(), Refusal> {
        let rules =
            self.rules.pop().ok_or_else(|| Refusal::failed("the provider made more forks than were asked for"))?;
        for fork in
            forks(reply).filter(|fork| text_at(fork, "/sandboxID") == sandbox.id).filter_map(Value::as_object_mut)
        {
            sandbox.secrets.extend(disguise(link, &sandbox.id, fork)?);
        }
        sandbox.network = rules.network;
        // E2B does not say whether a fork inherits its parent's rules.
        network::enforce(link, &sandbox.id, &rules.rendered).await
    }

    async fn answer(&self, _: &dyn Link, reply: Reply, _: &str) -> Result<Response, Refusal> {
        Ok(reply.close())
    }

    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        delete(link, id).await
    }
}

/// Each result holds a sandbox, or an error.
fn forks(reply: &mut Reply) -> impl Iterator<Item = &mut Value> {
    reply.objects().into_iter().filter_map(|result| result.get_mut("sandbox")).filter(|fork| !fork.is_null())
}

/// `connect` resumes a paused sandbox too, whose rules may be older than today's policy.
pub fn resume(request: ControlRequest, sandbox: Arc<Sandbox>, caller: &dyn Caller) -> Result<Call, Refusal> {
    only_known(&request, &["timeout", "memory", "autoPause", "cpuCount", "memoryMB"], caller)?;
    let resizes =
        ["cpuCount", "memoryMB"].iter().any(|name| request.body.get(*name).is_some_and(|size| !size.is_null()));
    let operations = std::iter::once("resume").chain(resizes.then_some("scale")).map(manage).collect();
    let rules = Rules::for_existing(E2bFirewall, None, caller)?;
    let lives_for = request.body.get("timeout").and_then(Value::as_u64);
    Ok(Call::new(Intent { lives_for, ..rules.intent(operations) }, async move |link| {
        let mut reply = request.open(&*link).await?;
        for resumed in reply.objects() {
            link.sandboxes().store_secrets(disguise(&*link, &sandbox.id, resumed)?).await?;
            paused::woken(&*link, &sandbox.id, &rules.rendered).await?;
            link.sandboxes().network_applied(&rules.network).await?;
        }
        Ok(reply.close())
    }))
}

async fn delete(link: &dyn Link, id: &str) -> Result<(), Refusal> {
    provision::deleted(api::internal(Method::DELETE, &["sandboxes", id]).send(link).await?).await
}

fn only_known(request: &ControlRequest, known: &[&str], caller: &dyn Caller) -> Result<(), Refusal> {
    let account = caller.account()?;
    request.body.keys().filter(|name| !known.contains(&name.as_str())).try_for_each(|name| account.unknown_field(name))
}
