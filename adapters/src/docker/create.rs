//! Making a container.

use std::sync::Arc;

use http::Method;
use sandgate_policies::{Command, CreateSandbox, Exec, Operation};
use serde_json::{Value, json};

use super::exec::{DIRECTORY, USER, user_name, words};
use super::host::{self, is_given};
use super::network::Mode;
use crate::wire::ask::{Ask, text_at};
use crate::wire::json::{Object, field};
use crate::wire::{Body, Response, variables};
use crate::{Account, Call, Caller, Intent, Link, NetworkRequest, NewSandbox, Refusal, names};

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

pub async fn decode(ask: Ask, body: Body, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let (account, mut ask) = (caller.account()?, ask.with_query(&["name", "platform"])?);
    ask.read(body).await?;
    ask.body.retain(|name, value| KNOWN.contains(&name.as_str()) || is_given(value));
    ask.body.keys().filter(|name| !KNOWN.contains(&name.as_str())).try_for_each(|name| account.unknown_field(name))?;
    if let Some(name) = ask.query.0.get_mut("name").filter(|name| !name.is_empty()) {
        *name = names::fresh(Some(name.trim_start_matches('/').to_owned()))?;
    }

    let mut host: Object = ask.value("HostConfig")?;
    let needs = host::needs(&mut host, &account)?;
    let asked = field::<String>(&host, "NetworkMode")?.unwrap_or_default();
    drop_endpoints(&mut ask, &asked, &account)?;
    let is_off = asked == "none" || ask.value("NetworkDisabled")?;
    let network = caller.new_network(Some(if is_off { NetworkRequest::off() } else { NetworkRequest::default() }))?;
    let mode = Mode::choose(&asked, &network, &account)?;
    host.insert("NetworkMode".into(), mode.name().into());

    let sandbox = NewSandbox {
        template: ask.text("Image")?.ok_or_else(|| Refusal::invalid("the container has no image"))?,
        tags: ask.value("Labels")?,
        env: variables::parse(ask.value::<Vec<String>>("Env")?),
        secrets: mode.secrets(),
        network,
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
    let commands = commands(&ask.body, &sandbox)?;
    let proxy = sandbox.network.proxy.iter().flat_map(|proxy| proxy.env());
    ask.set("Env", variables::list(sandbox.env.clone().into_iter().chain(proxy).collect()));
    ask.set("HostConfig", host);

    let operations = [Operation::CreateSandbox(create)].into_iter().chain(needs).chain(commands.clone()).collect();
    let intent = Intent { operations, network: Some(json!({"NetworkMode": mode.name()})), input: None };
    Ok(Call::new(intent, async move |link| {
        mode.check(&*link).await?;
        if let Some(name) = ask.query.get("name") {
            names::check_free(&*link, name, "/containers", "/json").await?;
        }
        make(link, ask, sandbox, commands).await
    }))
}

async fn make(
    link: Arc<dyn Link>,
    ask: Ask,
    sandbox: NewSandbox,
    decided: Vec<Operation>,
) -> Result<Response, Refusal> {
    let reply = ask.open(&*link).await?;
    let Some(id) = reply.value.as_ref().map(|made| text_at(made, "/Id").to_owned()) else { return Ok(reply.close()) };
    if let Err(refusal) = settle(&*link, NewSandbox { id: id.clone(), ..sandbox }, decided).await {
        let mut delete = Ask::own(Method::DELETE, &["containers", &id]);
        delete.query.0.insert("v".into(), "1".into());
        if delete.fetch(&*link).await.is_ok() {
            link.sandboxes().ended().await;
        }
        return Err(refusal);
    }
    Ok(reply.close())
}

/// The image adds a user, a directory and an entrypoint, which only the engine knows.
async fn settle(link: &dyn Link, mut sandbox: NewSandbox, decided: Vec<Operation>) -> Result<(), Refusal> {
    let id = sandbox.id.clone();
    let container = Ask::own(Method::GET, &["containers", &id, "json"]).fetch(link).await?;
    let config = container.get("Config").and_then(Value::as_object);
    let config = config.ok_or_else(|| Refusal::failed("the engine did not describe the container"))?;
    let user = user_name(text_at(&container, "/Config/User"));
    sandbox.home = if user == "root" { "/root".into() } else { format!("/home/{user}") };
    let directory = format!("/{}", text_at(&container, "/Config/WorkingDir").trim_start_matches('/'));
    sandbox.secrets.extend([(USER.to_owned(), user), (DIRECTORY.to_owned(), directory)]);
    // What the image runs by itself is part of the template. With words of the agent's, it is the agent's command.
    let actual = if decided.is_empty() { Vec::new() } else { commands(config, &sandbox)? };
    if actual != decided {
        link.admit(actual.into()).await?;
    }
    link.sandboxes().adopt(sandbox).await?;
    let name = text_at(&container, "/Name").trim_start_matches('/');
    names::alias(link, names::shown(name), &id).await?;
    names::alias(link, &format!("{id:.12}"), &id).await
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
    let check = match words(&health, "Test")?.split_first() {
        Some((kind, argv)) if kind == "CMD" => Some(Command::Argv(argv.to_vec())),
        Some((kind, line)) if kind == "CMD-SHELL" => Some(Command::Argv([&["sh".into(), "-c".into()], line].concat())),
        _ => None,
    };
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
fn drop_endpoints(ask: &mut Ask, mode: &str, account: &Account) -> Result<(), Refusal> {
    let mut config: Object = ask.value("NetworkingConfig")?;
    let endpoints = field::<Object>(&config, "EndpointsConfig")?.unwrap_or_default();
    config.remove("EndpointsConfig");
    let is_bare = |(name, settings): (&String, &Value)| {
        (name == mode || name == "default")
            && settings.as_object().is_none_or(|settings| !settings.values().any(is_given))
    };
    if !endpoints.iter().chain(&config).all(is_bare) {
        return account.unknown_field("NetworkingConfig");
    }
    ask.body.remove("NetworkingConfig");
    Ok(())
}

fn cpus(host: &Object) -> Option<u64> {
    let by_quota = || Some(positive(host, "CpuQuota")?.div_ceil(positive(host, "CpuPeriod").unwrap_or(100_000)));
    positive(host, "NanoCpus").map(|nanos| nanos.div_ceil(1_000_000_000)).or_else(by_quota)
}

fn positive(host: &Object, name: &str) -> Option<u64> {
    host.get(name)?.as_u64().filter(|number| *number > 0)
}
