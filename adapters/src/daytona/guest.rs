//! The guard in a Daytona sandbox. The daemon starts it through a shell, as the sandbox's own user.

use async_trait::async_trait;
use http::Method;
use serde_json::{Value, json};

use super::Daytona;
use super::api::{DaytonaRequest, Endpoint, Generation, text_in};
use super::preview::DAEMON_PORTS;
use crate::drivers::exec::Env;
use crate::wire::json::succeeded;
use crate::wire::quoting::quote;
use crate::wire::{full, scoped};
use crate::{Guest, Inside, Job, Ran, Refusal, acts_early};

/// Marks the gateway's own processes, which lists leave out.
pub const OWN_TAG: &str = "sandgate.guard";
const WAIT_MS: &str = "30000";
/// The shells that the daemon may pick, and what they read when they are given a command.
const SHELL_FILES: [&str; 9] = [
    "/bin/bash",
    "/bin/sh",
    "/bin/zsh",
    "/etc/ld.so.preload",
    "/etc/shells",
    "/etc/zsh/zshenv",
    "/etc/zshenv",
    "/root/.zshenv",
    "/usr/local/bin/daytona",
];

#[async_trait]
impl Guest for Daytona {
    fn closed_ports(&self) -> &[u16] {
        &DAEMON_PORTS
    }

    /// The daemon keeps the scripts of a session's commands in `.daytona`.
    fn protected_paths(&self, home: &str) -> Vec<String> {
        let own = [".zshenv", ".daytona/"].map(|name| format!("{}/{name}", home.trim_end_matches('/')));
        SHELL_FILES.map(String::from).into_iter().chain(own).collect()
    }

    async fn run(&self, inside: &Inside<'_>, Job { argv, input, .. }: Job) -> Result<Ran, Refusal> {
        let generation = Generation::of_sandbox(inside.sandbox);
        let endpoint = Endpoint { generation, toolbox: Some(inside.sandbox.to_owned()) };
        let post = |path: &[&str]| DaytonaRequest::internal_to(endpoint.clone(), Method::POST, path);
        let mut line = format!("exec {}", argv.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" "));
        // v0 has no way to give a command input, so that goes by a file.
        if !input.is_empty() {
            let file = format!("/tmp/.sandgate-input-{:.16}", scoped("", inside.link.audit_id()));
            let mut upload = post(&["files", generation.pick("upload-v2", "upload")]);
            upload.query.0.insert("path".into(), file.clone());
            let start =
                format!("--{BOUNDARY}\r\nContent-Disposition: form-data; name=\"file\"; filename=\"file\"\r\n\r\n");
            let form = [start.as_bytes(), &input, format!("\r\n--{BOUNDARY}--\r\n").as_bytes()].concat();
            succeeded(inside.link.send(upload.upload(inside.link, FORM, full(form))?).await?).await?;
            line = format!("exec <{file}; /bin/rm {file}; {line}");
        }
        let exit_code = |reply: &Value| {
            reply.get("exitCode").and_then(Value::as_i64).ok_or_else(|| Refusal::failed("the command did not end"))
        };
        if generation == Generation::V0 {
            let mut execute = post(&["process", "execute"]);
            execute.set("command", line);
            let reply = execute.fetch(inside.link).await?;
            return Ok(Ran::of(exit_code(&reply)?, text_in(&reply, "result").unwrap_or_default().as_bytes(), &[]));
        }
        let mut start = post(&["processes"]);
        start.query.0.extend([("waitMs".into(), WAIT_MS.into()), ("logs".into(), "text".into())]);
        start.set("kind", "exec");
        start.set("shellCommand", line);
        start.set("tag", OWN_TAG);
        let reply = start.fetch(inside.link).await?;
        let printed = |channel: &str| {
            let frames = reply.pointer("/logs/frames").and_then(Value::as_array).into_iter().flatten();
            let frames = frames.filter(|frame| text_in(frame, "channel") == Some(channel));
            frames.filter_map(|frame| text_in(frame, "data")).collect::<String>()
        };
        Ok(Ran::of(exit_code(&reply)?, printed("stdout").as_bytes(), printed("stderr").as_bytes()))
    }
}

const BOUNDARY: &str = "sandgate-6f1d0c9b7a524e38b2c4d1e7";
const FORM: &str = "multipart/form-data; boundary=sandgate-6f1d0c9b7a524e38b2c4d1e7";

/// Takes out of this field the variables that would run code in a shell which the daemon starts by itself, as it does
/// for a session. The guard sets them for each command instead.
pub fn withhold_early_variables(request: &mut DaytonaRequest, field: &str) -> Result<(), Refusal> {
    let mut env: Env = request.get_or_default(field)?;
    if env.keys().any(|name| acts_early(name)) {
        env.retain(|name, _| !acts_early(name));
        request.set(field, json!(env));
    }
    Ok(())
}
