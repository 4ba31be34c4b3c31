//! Making a container.

use async_trait::async_trait;
use http::Method;
use sandgate_policies::{Command, CreateSandbox, Exec, Operation};
use serde_json::Value;

use super::execs::{DIRECTORY, USER, user_name, words};
use super::host::{self, is_nonzero};
use super::network::{DockerFirewall, Mode};
use super::{entrypoint, guest};
use crate::drivers::firewall::{Firewall, Rules};
use crate::drivers::provision::{self, Created, Provision};
use crate::wire::json::{Object, Reply, field, text_at};
use crate::wire::rest::JsonRequest;
use crate::wire::{Body, Response, variables};
use crate::{Account, Call, Caller, Intent, Link, NewSandbox, Refusal, names};

const KNOWN: [&str; 25] = [
    "ArgsEscaped",
    "AttachStderr",
    "AttachStdin",
    "AttachStdout",
    "Cmd",
    "Domainname",
    "Entrypoint",
    "Env",
    "ExposedPorts",
    "Healthcheck",
    "HostConfig",
    "Hostname",
    "Image",
    "Labels",
    "NetworkDisabled",
    "NetworkingConfig",
    "OnBuild",
    "OpenStdin",
    "StdinOnce",
    "StopSignal",
    "StopTimeout",
    "Tty",
    "User",
    "Volumes",
    "WorkingDir",
];

pub async fn decode(request: JsonRequest, body: Body, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let (account, mut request) = (caller.account()?, request.with_query(&["name", "platform"])?);
    request.read(body).await?;
    request.body.retain(|name, value| KNOWN.contains(&name.as_str()) || is_nonzero(value));
    request
        .body
        .keys()
        .filter(|name| !KNOWN.contains(&name.as_str()))
        .try_for_each(|name| account.unknown_field(name))?;
    if let Some(name) = request.query.0.get_mut("name").filter(|name| !name.is_empty()) {
        *name = names::fresh(Some(name.trim_start_matches('/').to_owned()))?;
    }

    let mut host: Object = request.get_or_default("HostConfig")?;
    let needs = host::needs(&mut host, &account)?;
    let asked = field::<String>(&host, "NetworkMode")?.unwrap_or_default();
    drop_endpoints(&mut request, &asked, &account)?;
    let Rules { network, rendered: mode, .. } =
        Rules::for_new(DockerFirewall(asked), Some(request.get_or_default("NetworkDisabled")?), caller)?;
    host.insert("NetworkMode".into(), mode.name().into());
    if matches!(mode, Mode::Proxied(_)) && !host.get("Dns").is_some_and(is_nonzero) {
        // Engines before 26 pass an internal network's lookups to the host's resolver (CVE-2024-29018), unless the
        // container has a name server of its own.
        host.insert("Dns".into(), ["127.0.0.1"].as_slice().into());
    }
    let offered = caller.guard_program();
    let guard = offered.filter(|_| !matches!(mode, Mode::Off));
    if guard.is_some() {
        guest::make_room(&mut request, &mut host)?;
    }
    if guard.is_some() && matches!(mode, Mode::Proxied(_)) {
        // The proxy refuses every host instead, and the guard can still reach the gateway.
        request.body.remove("NetworkDisabled");
    }
    let unreachable =
        "the container has no network over which to ask the gateway, since the account has no options.network";

    let sandbox = NewSandbox {
        template: request.text("Image")?.ok_or_else(|| Refusal::invalid("the container has no image"))?,
        tags: request.get_or_default("Labels")?,
        env: variables::parse(request.get_or_default::<Vec<String>>("Env")?),
        secrets: mode.secrets(),
        network,
        unguardable: (offered.is_some() && guard.is_none()).then(|| unreachable.to_owned()),
        ..NewSandbox::default()
    };
    let create = CreateSandbox {
        template: sandbox.template.clone(),
        cpus: cpus(&host),
        memory_mib: positive(&host, "Memory").map(|bytes| bytes.div_ceil(1 << 20)),
        gpu: host.contains_key("DeviceRequests").then(|| "any".into()),
        env_names: sandbox.env.keys().cloned().collect(),
        ..CreateSandbox::default()
    };
    let commands = commands(&request.body, &sandbox)?;
    let proxy = sandbox.network.proxy.iter().flat_map(|proxy| proxy.env());
    request.set("Env", variables::list(sandbox.env.clone().into_iter().chain(proxy).collect()));
    request.set("HostConfig", host);

    let operations = [Operation::CreateSandbox(create)].into_iter().chain(needs).chain(commands.clone()).collect();
    // Where the gap is accepted, a container has to start even if the guard cannot.
    let takes_guard = guard.is_some() && !commands.is_empty() && !account.accept_gaps.contains("guard");
    let intent = Intent { operations, network: Some(DockerFirewall::record(&mode)), takes_guard, ..Intent::default() };
    let create = Create { request, mode, decided: commands, name: String::new(), guard, takes_guard };
    Ok(provision::call(intent, sandbox, create))
}

struct Create {
    request: JsonRequest,
    mode: Mode,
    /// The commands that the request names.
    decided: Vec<Operation>,
    /// The container's, once the engine has said it.
    name: String,
    guard: Option<&'static [u8]>,
    /// Whether the container's own process starts under the guard.
    takes_guard: bool,
}

#[async_trait]
impl Provision for Create {
    type Reply = Reply;

    async fn create(&mut self, link: &dyn Link) -> Result<Created<Reply>, Refusal> {
        self.mode.check(link).await?;
        if let Some(name) = self.request.query.get("name") {
            names::check_free(link, name, "/containers", "/json").await?;
        }
        if self.takes_guard {
            entrypoint::wrap(link, &mut self.request).await?;
        }
        Created::from_json(self.request.open(link).await?, "/Id", None)
    }

    /// The image adds a user, a directory and an entrypoint, which only the engine knows.
    async fn prepare(&mut self, link: &dyn Link, _: &mut Reply, sandbox: &mut NewSandbox) -> Result<(), Refusal> {
        let mut container =
            JsonRequest::internal(Method::GET, &["containers", &sandbox.id, "json"]).fetch(link).await?;
        if self.takes_guard {
            entrypoint::unwrap(&mut container);
        }
        let config = container.get("Config").and_then(Value::as_object);
        let config = config.ok_or_else(|| Refusal::failed("the engine did not describe the container"))?;
        let user = user_name(text_at(&container, "/Config/User"));
        sandbox.home = if user == "root" { "/root".into() } else { format!("/home/{user}") };
        let directory = format!("/{}", text_at(&container, "/Config/WorkingDir").trim_start_matches('/'));
        sandbox.secrets.extend([(USER.to_owned(), user), (DIRECTORY.to_owned(), directory)]);
        self.name = text_at(&container, "/Name").trim_start_matches('/').to_owned();
        // What the image runs by itself is part of the template. With words of the agent's, it is the agent's command.
        let actual = if self.decided.is_empty() { Vec::new() } else { commands(config, sandbox)? };
        if actual != self.decided {
            link.admit(Intent { takes_guard: self.takes_guard, ..actual.into() }).await?;
        }
        if let Some(program) = self.guard {
            sandbox.secrets.extend(guest::place(link, &sandbox.id, &container, program).await?);
        }
        Ok(())
    }

    async fn answer(&self, link: &dyn Link, reply: Reply, id: &str) -> Result<Response, Refusal> {
        if self.takes_guard {
            entrypoint::hand_over(link, id).await?;
        }
        names::alias(link, names::shown(&self.name), id).await?;
        names::alias(link, &format!("{id:.12}"), id).await?;
        Ok(reply.close())
    }

    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        let mut delete = JsonRequest::internal(Method::DELETE, &["containers", id]);
        delete.query.0.insert("v".into(), "1".into());
        provision::deleted(delete.send(link).await?).await
    }
}

/// The container's own command, and its health check.
fn commands(config: &Object, sandbox: &NewSandbox) -> Result<Vec<Operation>, Refusal> {
    let mut entrypoint = words(config, "Entrypoint")?;
    // This is how a client sets the image's aside.
    if entrypoint == [""] {
        entrypoint.clear();
    }
    let argv = [entrypoint, words(config, "Cmd")?].concat();
    let health = field::<Object>(config, "Healthcheck")?.unwrap_or_default();
    let timing = ["Interval", "Retries", "StartInterval", "StartPeriod", "Timeout"];
    if health.keys().any(|name| name != "Test" && !timing.contains(&name.as_str())) {
        return Err(Refusal::invalid("the health check has a field that is unknown to this gateway"));
    }
    let check = entrypoint::check_command(&words(&health, "Test")?).map(Command::Argv);
    let text = |name| field::<String>(config, name).map(Option::unwrap_or_default);
    let exec = Exec {
        user: Some(user_name(&text("User")?)),
        cwd: Some(format!("/{}", text("WorkingDir")?.trim_start_matches('/'))),
        env: sandbox.env.clone(),
        interactive: field(config, "OpenStdin")?.unwrap_or_default(),
        ..Exec::line("")
    };
    let commands = (!argv.is_empty()).then_some(Command::Argv(argv)).into_iter().chain(check);
    Ok(commands.map(|command| Operation::Exec(Exec { command, ..exec.clone() })).collect())
}

/// Clients repeat the network's name here. Anything more could join the container to a second one.
fn drop_endpoints(request: &mut JsonRequest, mode: &str, account: &Account) -> Result<(), Refusal> {
    let mut config: Object = request.get_or_default("NetworkingConfig")?;
    let endpoints = field::<Object>(&config, "EndpointsConfig")?.unwrap_or_default();
    config.remove("EndpointsConfig");
    let is_bare = |(name, settings): (&String, &Value)| {
        (name == mode || name == "default")
            && settings.as_object().is_none_or(|settings| !settings.values().any(is_nonzero))
    };
    if !endpoints.iter().chain(&config).all(is_bare) {
        return account.unknown_field("NetworkingConfig");
    }
    request.body.remove("NetworkingConfig");
    Ok(())
}

fn cpus(host: &Object) -> Option<u64> {
    let by_quota = || Some(positive(host, "CpuQuota")?.div_ceil(positive(host, "CpuPeriod").unwrap_or(100_000)));
    positive(host, "NanoCpus").map(|nanos| nanos.div_ceil(1_000_000_000)).or_else(by_quota)
}

fn positive(host: &Object, name: &str) -> Option<u64> {
    host.get(name)?.as_u64().filter(|number| *number > 0)
}
