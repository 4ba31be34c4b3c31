//! The guard in a container. The engine writes it there before the container first runs, so the image needs no shell.

use std::collections::HashMap;

use async_trait::async_trait;
use bytes::Buf;
use http::{Method, StatusCode};
use sandgate_guard_protocol::{Installed, Presence, RunAs, path};
use serde_json::{Value, json};

use super::execs::user_name;
use super::{Docker, archive};
use crate::drivers::guard;
use crate::wire::json::{Object, is_truthy, succeeded, text_at};
use crate::wire::rest::JsonRequest;
use crate::wire::{full, variables};
use crate::{Guest, Inside, Job, Link, Lookup, Ran, Refusal};

pub const DIRECTORY: &str = "/.sandgate";
pub const PATH: &str = "/.sandgate/guard";
/// Kept with a container in which root can become any user: the container's own user, as a [`RunAs`].
const RUN_AS: &str = "run-as";
const STDERR: u64 = 2;

#[async_trait]
impl Guest for Docker {
    fn protected_paths(&self, _: &str) -> Vec<String> {
        vec![format!("{DIRECTORY}/")]
    }

    async fn run(&self, inside: &Inside<'_>, Job { argv, input, as_root }: Job) -> Result<Ran, Refusal> {
        if !input.is_empty() {
            return Err(Refusal::failed("the gateway sends no input to its own programs in a container"));
        }
        let mut create = JsonRequest::internal(Method::POST, &["containers", inside.sandbox, "exec"]);
        create.set("Cmd", argv);
        create.set("User", if as_root { "0" } else { "" });
        create.set("AttachStdout", true);
        create.set("AttachStderr", true);
        let made = create.fetch(inside.link).await?;
        let mut start = JsonRequest::internal(Method::POST, &["exec", text_at(&made, "/Id"), "start"]);
        start.set("Detach", false);
        let mut frames = succeeded(start.send(inside.link).await?).await?;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        while let Ok(header) = frames.try_get_u64() {
            let text = frames.split_to(frames.len().min(header as u32 as usize));
            if header >> 56 == STDERR { &mut stderr } else { &mut stdout }.extend(text);
        }
        let ended =
            JsonRequest::internal(Method::GET, &["exec", text_at(&made, "/Id"), "json"]).fetch(inside.link).await?;
        let code = ended.get("ExitCode").and_then(Value::as_i64);
        Ok(Ran::of(code.ok_or_else(|| Refusal::failed("the engine gave no exit code"))?, &stdout, &stderr))
    }

    async fn install(&self, inside: &Inside<'_>, _: &'static [u8]) -> Result<Presence, Refusal> {
        let probed =
            self.run(inside, Job { argv: vec![PATH.into(), "probe".into()], as_root: true, ..Job::default() }).await?;
        if probed.exit_code != 0 {
            let container = JsonRequest::internal(Method::GET, &["containers", inside.sandbox, "json"]);
            if container.fetch(inside.link).await?.pointer("/State/Running") != Some(&true.into()) {
                return Err(Refusal::unavailable("the container is not running"));
            }
        }
        Ok(guard::presence(&probed, [PATH, DIRECTORY, "/", "/"], None))
    }

    /// The engine follows no link at the end of a path: an archive holds the link itself. It also reads and writes a
    /// container that is not running, and is then asked in the guard's place.
    async fn resolve(
        &self,
        inside: &Inside<'_>,
        guard: Option<&Installed>,
        paths: &[Lookup],
    ) -> Result<Vec<String>, Refusal> {
        let plain = |lookup: &Lookup| Lookup { path: path::resolve("/", &lookup.path), follows_last: false };
        let lookups: Vec<_> = paths.iter().map(plain).collect();
        if let Some(guard) = guard
            && let Ok(found) = guard::resolve(self, inside, guard, &lookups).await
        {
            return Ok(found);
        }
        let (mut known, mut found) = (HashMap::<String, String>::new(), Vec::new());
        for lookup in lookups {
            let mut real = "/".to_owned();
            for name in lookup.split().0.split('/').filter(|name| !name.is_empty()) {
                let step = path::resolve(&real, name);
                real = match known.get(&step) {
                    Some(real) => real.clone(),
                    None => link_target(inside, &step).await?.unwrap_or_else(|| step.clone()),
                };
                known.insert(step, real.clone());
            }
            found.push(lookup.join(real));
        }
        Ok(found)
    }
}

async fn link_target(inside: &Inside<'_>, path: &str) -> Result<Option<String>, Refusal> {
    let mut request = JsonRequest::internal(Method::HEAD, &["containers", inside.sandbox, "archive"]);
    request.query.0.insert("path".into(), path.into());
    let reply = inside.link.send(request.to_upstream(inside.link)?).await?;
    match reply.status() {
        StatusCode::NOT_FOUND => Ok(None),
        StatusCode::OK => {
            Ok(Some(text_at(&archive::stat(&reply)?, "/linkTarget").to_owned()).filter(|it| !it.is_empty()))
        }
        status => Err(Refusal::invalid(format!("cannot tell where the path leads: the engine answered {status}"))),
    }
}

/// Adds to a create what the guard needs.
pub fn make_room(request: &mut JsonRequest, host: &mut Object) -> Result<(), Refusal> {
    // The supervisor reads other users' processes with this, and keeps it from the command.
    let mut capabilities = host.get("CapAdd").and_then(Value::as_array).cloned().unwrap_or_default();
    capabilities.push("SYS_PTRACE".into());
    host.insert("CapAdd".into(), capabilities.into());
    // Each supervisor is an orphan, which something has to reap.
    host.insert("Init".into(), true.into());
    if host.get("ReadonlyRootfs").is_some_and(is_truthy) {
        let mut volumes: Object = request.get_or_default("Volumes")?;
        volumes.insert(DIRECTORY.into(), json!({}));
        request.set("Volumes", volumes);
    }
    Ok(())
}

/// Writes the guard into a container that has not run yet. Returns what to keep with the container.
pub async fn place(
    link: &dyn Link,
    id: &str,
    container: &Value,
    program: &[u8],
) -> Result<Option<(String, String)>, Refusal> {
    let has = |pointer| container.pointer(pointer).is_some_and(is_truthy);
    let (directory, name) =
        if has("/HostConfig/ReadonlyRootfs") { (DIRECTORY, "guard") } else { ("/", ".sandgate/guard") };
    put(link, id, directory, name, program).await?;

    // Root may lack the right to change user, and the guard would not know the added groups.
    if has("/HostConfig/CapDrop") || has("/HostConfig/GroupAdd") {
        return Ok(None);
    }
    let env = container.pointer("/Config/Env").and_then(Value::as_array).into_iter().flatten();
    let env = variables::parse(env.filter_map(Value::as_str).map(String::from));
    let sets = (!env.contains_key("HOME")).then(|| "HOME".to_owned()).into_iter().collect();
    let own = RunAs { user: text_at(container, "/Config/User").to_owned(), sets, cwd: None };
    Ok(Some((RUN_AS.to_owned(), json!(own).to_string())))
}

/// Every user can read the file, and run it.
pub async fn put(link: &dyn Link, id: &str, directory: &str, name: &str, content: &[u8]) -> Result<(), Refusal> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(content.len() as u64);
    header.set_mode(0o755);
    let archive = archive.append_data(&mut header, name, content).and_then(|()| archive.into_inner());
    let mut put = JsonRequest::internal(Method::PUT, &["containers", id, "archive"]);
    put.query.0.insert("path".into(), directory.into());
    let upload = put.upload(link, "application/x-tar", full(archive.map_err(Refusal::failed)?))?;
    succeeded(link.send(upload).await?).await.map(drop)
}

/// `None` leaves the user to the engine. `user` is the one that the exec names.
pub fn run_as(link: &dyn Link, user: Option<String>) -> Option<RunAs> {
    let own: RunAs = serde_json::from_str(&link.sandboxes().secret(RUN_AS)?).ok()?;
    let user = user.unwrap_or(own.user);
    (user_name(&user) != "root").then_some(RunAs { user, sets: own.sets, cwd: None })
}
