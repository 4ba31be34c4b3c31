//! Making a sandbox from an OCI image.

use std::collections::BTreeMap;

use async_trait::async_trait;
use http::Method;
use sandgate_policies::{Command, CreateSandbox, Exec, Operation};
use serde::Deserialize;

use super::network::MicrosandboxFirewall;
use super::{CLOUD_ID, WAITING, show};
use crate::drivers::firewall::Rules;
use crate::drivers::provision::{self, Created, Provision};
use crate::wire::Response;
use crate::wire::json::{Object, Reply, field, only_fields};
use crate::wire::rest::JsonRequest;
use crate::{Call, Caller, Link, NewSandbox, Refusal, names};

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

pub fn decode(mut request: JsonRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    let account = caller.account()?;
    request.only_or_accepted(&account, &WAITING, &FIELDS)?;
    if request.get::<String>("source")?.as_deref() != Some("oci") {
        return Err(Refusal::forbidden("a sandbox must be made from an OCI image"));
    }
    let part = |name: &str, known: &[&str]| {
        let object: Object = request.get(name)?.unwrap_or_default();
        only_fields(&object, &format!("{name}."), known, &account).map(|()| object)
    };
    let runtime = part("runtime", &["workdir", "shell", "entrypoint", "cmd", "user", "log_level"])?;
    let resources = part("resources", &["vcpus", "memory_mib", "disk_size_mib"])?;
    let lifecycle = part("lifecycle", &["ephemeral", "max_duration_secs", "idle_timeout_secs"])?;
    let mut settings = part("network", &["enabled", "policy", "secrets", "strict", "max_connections"])?;
    let rules = Rules::for_new(MicrosandboxFirewall, Some(settings.clone()), caller)?;
    let variables = request.get::<Vec<Variable>>("env")?.unwrap_or_default();
    let env: BTreeMap<_, _> = variables.into_iter().map(|variable| (variable.key, variable.value)).collect();
    let create = CreateSandbox {
        template: request.required("reference")?,
        ttl_seconds: field(&lifecycle, "max_duration_secs")?,
        cpus: field(&resources, "vcpus")?,
        memory_mib: field(&resources, "memory_mib")?,
        env_names: env.keys().cloned().collect(),
        wants_internet: rules.wants_internet(),
        ..CreateSandbox::default()
    };
    let words = |name| field::<Vec<String>>(&runtime, name).map(Option::unwrap_or_default);
    let (entrypoint, cwd) = ([words("entrypoint")?, words("cmd")?].concat(), field(&runtime, "workdir")?);
    let entrypoint =
        (!entrypoint.is_empty()).then(|| Exec { cwd, env: env.clone(), ..Exec::new(Command::Argv(entrypoint)) });
    let id = names::fresh(request.get("name")?)?;
    settings.insert("policy".into(), rules.rendered.clone());
    let new = NewSandbox {
        template: create.template.clone(),
        tags: request.get_or_default("labels")?,
        home: "/root".into(),
        env,
        network: rules.network.clone(),
        ..NewSandbox::default()
    };
    request.body.extend([("name".into(), id.as_str().into()), ("network".into(), settings.into())]);
    let operations = [Operation::CreateSandbox(create)].into_iter().chain(entrypoint.map(Operation::Exec)).collect();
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
        names::check_free(link, &self.id, BY_NAME, "").await?;
        Created::from_json(self.request.open(link).await?, "/name", Some(&self.id))
    }

    async fn prepare(&mut self, _: &dyn Link, reply: &mut Reply, sandbox: &mut NewSandbox) -> Result<(), Refusal> {
        if let Some(cloud_id) = reply.text("/id") {
            sandbox.secrets.insert(CLOUD_ID.into(), cloud_id.into());
        }
        Ok(())
    }

    async fn answer(&self, link: &dyn Link, reply: Reply, id: &str) -> Result<Response, Refusal> {
        names::claim(link, id).await?;
        Ok(reply.edited(show))
    }

    /// The provider may refuse to delete one that runs.
    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        let delete = JsonRequest::internal(Method::DELETE, &["v1", "sandboxes", "by-name", id]);
        if provision::deleted(delete.send(link).await?).await.is_ok() {
            return Ok(());
        }
        JsonRequest::internal(Method::POST, &["v1", "sandboxes", "by-name", id, "stop"]).fetch(link).await?;
        provision::deleted(delete.send(link).await?).await
    }
}
