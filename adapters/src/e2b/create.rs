//! The calls that start a sandbox running: create, fork and resume. Each sets its network.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::Method;
use sandgate_policies::{CreateSandbox, Operation, Sandbox};
use serde_json::Value;

use super::control::{Control, api_request, disguise};
use super::network::{self, HEADER_RULES, Rules};
use super::{pooled, snapshots};
use crate::wire::ask::is_set;
use crate::wire::encode;
use crate::wire::json::{Object, field};
use crate::{Call, Caller, Intent, Link, NewSandbox, Refusal, SHAPE, pool};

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
/// These give a sandbox something of the whole account's: its volumes, its workload identity, its tool servers.
const ACCOUNT_WIDE: [&str; 3] = ["volumeMounts", "iam", "mcp"];
const FORK_LIMIT: u64 = 20;

pub async fn create(mut control: Control, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let (account, body) = (caller.account()?, &mut control.body);
    let unknown =
        body.keys().filter(|name| !HARMLESS.contains(&name.as_str()) && !ACCOUNT_WIDE.contains(&name.as_str()));
    unknown.into_iter().try_for_each(|name| account.unknown_field(name))?;

    let template: String = field(body, "templateID")?.ok_or_else(|| Refusal::invalid("the body has no templateID"))?;
    let env: BTreeMap<String, String> = field(body, "envVars")?.unwrap_or_default();
    let tags = field(body, "metadata")?.unwrap_or_default();
    let (mut asked, internet): (Object, _) =
        (field(body, "network")?.unwrap_or_default(), field(body, "allow_internet_access")?);
    let wish = network::wish(&asked, internet, &account)?;
    let versioned = control.head.uri.path().starts_with("/v2");
    let create = CreateSandbox {
        template_owner: snapshots::owner(&template, caller).await?,
        template: template.clone(),
        ttl_seconds: field(body, "timeout")?.or(Some(if versioned { 300 } else { 15 })),
        cpus: field(body, "cpuCount")?,
        memory_mib: field(body, "memoryMB")?,
        env_names: env.keys().cloned().collect(),
        wants_internet: internet == Some(true) || wish.only.as_ref().is_some_and(|hosts| !hosts.is_empty()),
        ..CreateSandbox::default()
    };
    let ttl_seconds = create.ttl_seconds;
    let rules = Rules::new(caller.new_network(Some(wish))?, &account)?;
    let header_rules = network::header_rules(&asked);
    let used = ACCOUNT_WIDE.into_iter().filter(|name| body.get(*name).is_some_and(is_set));
    let used = used.chain(header_rules.as_ref().map(|_| "network.rules"));
    let used = used.map(|name| Operation::ManageProvider { route: format!("create with {name}") });
    let operations = std::iter::once(Operation::CreateSandbox(create)).chain(used).collect();

    asked.retain(|name, _| !network::FILTERS.contains(&name.as_str()));
    asked.extend(rules.fields.clone());
    // Otherwise the sandbox's id alone would reach its ports, the interpreter's among them.
    asked.insert("allowPublicTraffic".into(), false.into());
    body.insert("network".into(), asked.into());
    body.remove("allow_internet_access");
    body.extend((!versioned).then(|| ("secure".into(), true.into())));

    Ok(Call::new(Intent { operations, network: Some(rules.record()), input: None }, async move |link| {
        let shape = pooled::shape(control.body.clone());
        let ready =
            pool::take(&*link, &shape, ttl_seconds, |id| pooled::prepare(&*link, id, &rules, ttl_seconds)).await;
        let header_rules = header_rules.map(|rules| (HEADER_RULES.to_owned(), rules));
        let secrets = header_rules.into_iter().chain([(SHAPE.to_owned(), shape)]).collect();
        let new = NewSandbox { template, tags, env, secrets, network: rules.network, ..NewSandbox::default() };
        let mut reply = match ready {
            Some(reply) => reply,
            None => control.open(&*link).await?,
        };
        if let Some(sandbox) = &mut reply.value {
            adopt(&*link, sandbox, new, None).await?;
        }
        Ok(reply.close())
    }))
}

pub fn fork(control: Control, parent: Arc<Sandbox>, caller: &dyn Caller) -> Result<Call, Refusal> {
    let account = caller.account()?;
    control
        .body
        .keys()
        .filter(|name| !["timeout", "count"].contains(&name.as_str()))
        .try_for_each(|name| account.unknown_field(name))?;
    let count = field(&control.body, "count")?.unwrap_or(1);
    if !(1..=FORK_LIMIT).contains(&count) {
        return Err(Refusal::invalid(format!("count must be from 1 to {FORK_LIMIT}")));
    }
    let create = Operation::CreateSandbox(CreateSandbox {
        template: parent.template.clone(),
        template_owner: Some(parent.owner.clone()),
        ttl_seconds: field(&control.body, "timeout")?,
        ..CreateSandbox::default()
    });
    let mut rules =
        (0..count).map(|_| Rules::new(caller.new_network(None)?, &account)).collect::<Result<Vec<_>, _>>()?;
    let operations = std::iter::repeat_n(create, rules.len()).chain([Operation::Snapshot]).collect();
    Ok(Call::new(Intent { operations, network: rules.first().map(Rules::record), input: None }, async move |link| {
        let mut reply = control.open(&*link).await?;
        for result in reply.objects() {
            if let Some(fork) = result.get_mut("sandbox").filter(|fork| !fork.is_null()) {
                let rules =
                    rules.pop().ok_or_else(|| Refusal::failed("the provider made more forks than were asked for"))?;
                let (template, tags, network) = (parent.template.clone(), parent.tags.clone(), rules.network.clone());
                // E2B does not say whether a fork inherits its parent's rules.
                adopt(&*link, fork, NewSandbox { template, tags, network, ..NewSandbox::default() }, Some(&rules))
                    .await?;
            }
        }
        Ok(reply.close())
    }))
}

/// `connect` resumes a paused sandbox too, whose rules may be older than today's policy.
pub fn resume(control: Control, sandbox: Arc<Sandbox>, caller: &dyn Caller) -> Result<Call, Refusal> {
    let account = caller.account()?;
    let known = ["timeout", "memory", "autoPause", "cpuCount", "memoryMB"];
    control
        .body
        .keys()
        .filter(|name| !known.contains(&name.as_str()))
        .try_for_each(|name| account.unknown_field(name))?;
    let resizes =
        ["cpuCount", "memoryMB"].iter().any(|name| control.body.get(*name).is_some_and(|size| !size.is_null()));
    let verbs = std::iter::once("resume").chain(resizes.then_some("scale"));
    let operations = verbs.map(|verb| Operation::ManageSandbox { verb: verb.into() }).collect();
    let rules = Rules::new(caller.network(None)?, &account)?;
    Ok(Call::new(Intent { operations, network: Some(rules.record()), input: None }, async move |link| {
        let mut reply = control.open(&*link).await?;
        for resumed in reply.objects() {
            link.sandboxes().store_secrets(disguise(&*link, &sandbox.id, resumed)?).await?;
            rules.enforce(&*link, &sandbox.id).await?;
            link.sandboxes().network_applied(&rules.network).await?;
        }
        Ok(reply.close())
    }))
}

/// A sandbox that cannot be governed is deleted.
async fn adopt(link: &dyn Link, reply: &mut Value, mut new: NewSandbox, rules: Option<&Rules>) -> Result<(), Refusal> {
    let unnamed = || Refusal::failed("the provider's reply names no sandbox");
    let reply = reply.as_object_mut().ok_or_else(unnamed)?;
    let id = reply.get("sandboxID").and_then(Value::as_str).ok_or_else(unnamed)?.to_owned();
    new.secrets.extend(disguise(link, &id, reply)?);
    let adopted = async {
        if let Some(rules) = rules {
            rules.enforce(link, &id).await?;
        }
        link.sandboxes().adopt(NewSandbox { id: id.clone(), home: "/home/user".into(), ..new }).await
    };
    let adopted = adopted.await;
    if adopted.as_ref().is_err_and(|refusal| refusal.kind != crate::Kind::Forbidden) {
        let _ = link.send(api_request(link, Method::DELETE, &format!("/sandboxes/{}", encode(&id)), None)?).await;
    }
    adopted
}
