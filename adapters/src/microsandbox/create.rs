//! Making a sandbox from an OCI image.

use std::collections::BTreeMap;

use http::Method;
use sandgate_policies::{Command, CreateSandbox, Exec, Operation};
use serde::Deserialize;

use super::{CLOUD_ID, WAITING, network, show};
use crate::wire::ask::{Ask, api, only_fields, text};
use crate::wire::encode;
use crate::wire::json::{Object, Reply, field};
use crate::{Call, Caller, Intent, NewSandbox, Refusal, names};

const BY_NAME: &str = "/v1/sandboxes/by-name";
/// Mounts, patches, an init and a registry's credentials are not among them.
const FIELDS: [&str; 12] = [
    "source",
    "reference",
    "name",
    "runtime",
    "env",
    "labels",
    "rlimits",
    "resources",
    "network",
    "lifecycle",
    "pull_policy",
    "security_profile",
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Variable {
    key: String,
    value: String,
}

pub fn decode(mut ask: Ask, caller: &dyn Caller) -> Result<Call, Refusal> {
    let account = caller.account()?;
    ask.only(&account, &WAITING, &FIELDS)?;
    if ask.get::<String>("source")?.as_deref() != Some("oci") {
        return Err(Refusal::forbidden("a sandbox must be made from an OCI image"));
    }
    let part = |name: &str, known: &[&str]| {
        let object: Object = ask.get(name)?.unwrap_or_default();
        only_fields(&object, &format!("{name}."), known, &account).map(|()| object)
    };
    let runtime = part("runtime", &["workdir", "shell", "entrypoint", "cmd", "user", "log_level"])?;
    let resources = part("resources", &["vcpus", "memory_mib", "disk_size_mib"])?;
    let lifecycle = part("lifecycle", &["ephemeral", "max_duration_secs", "idle_timeout_secs"])?;
    let mut rules = part("network", &["enabled", "policy", "secrets", "strict", "max_connections"])?;
    let wish = network::wish(&rules, &account)?;
    let variables = ask.get::<Vec<Variable>>("env")?.unwrap_or_default();
    let env: BTreeMap<_, _> = variables.into_iter().map(|variable| (variable.key, variable.value)).collect();
    let create = CreateSandbox {
        template: ask.required("reference")?,
        ttl_seconds: field(&lifecycle, "max_duration_secs")?,
        cpus: field(&resources, "vcpus")?,
        memory_mib: field(&resources, "memory_mib")?,
        env_names: env.keys().cloned().collect(),
        wants_internet: wish.only.as_ref().is_some_and(|only| !only.is_empty()),
        ..CreateSandbox::default()
    };
    let words = |name| field::<Vec<String>>(&runtime, name).map(Option::unwrap_or_default);
    let (entrypoint, cwd) = ([words("entrypoint")?, words("cmd")?].concat(), field(&runtime, "workdir")?);
    let entrypoint =
        (!entrypoint.is_empty()).then(|| Exec { cwd, env: env.clone(), ..Exec::new(Command::Argv(entrypoint)) });
    let network = caller.new_network(Some(wish))?;
    let (id, policy) = (names::fresh(ask.get("name")?)?, network::policy(&network));
    rules.insert("policy".into(), policy.clone());
    let new = NewSandbox {
        template: create.template.clone(),
        tags: ask.get("labels")?.unwrap_or_default(),
        home: "/root".into(),
        env,
        network,
        ..NewSandbox::default()
    };
    ask.body.extend([("name".into(), id.as_str().into()), ("network".into(), rules.into())]);
    let operations = [Operation::CreateSandbox(create)].into_iter().chain(entrypoint.map(Operation::Exec)).collect();
    Ok(Call::new(Intent { operations, network: Some(policy), input: None }, async move |link| {
        names::check_free(&*link, &id, BY_NAME, "").await?;
        let mut reply = Reply::open(ask.send(&*link).await?, &[]).await?;
        let Some(made) = &mut reply.value else { return Ok(reply.close()) };
        let id = text(made, "/name").map_or(id, str::to_owned);
        let secrets =
            text(made, "/id").map(|cloud_id| (CLOUD_ID.to_owned(), cloud_id.to_owned())).into_iter().collect();
        if let Err(refusal) = link.sandboxes().adopt(NewSandbox { id: id.clone(), secrets, ..new }).await {
            let _ = link.send(api(&*link, Method::DELETE, &format!("{BY_NAME}/{}", encode(&id)), None)?).await;
            return Err(refusal);
        }
        names::claim(&*link, &id).await?;
        show(made);
        Ok(reply.close())
    }))
}
