//! The guard in a Daytona sandbox. The daemon starts it through a shell, as the sandbox's own user.

use async_trait::async_trait;
use http::Method;
use sandgate_guard_protocol::{LAUNCH_VARIABLE, Presence};
use serde_json::{Value, json};

use super::Daytona;
use super::api::{DaytonaRequest, Endpoint, Generation, text_in};
use super::preview::DAEMON_PORTS;
use crate::drivers::exec::{self, AsIs, Env, Launch};
use crate::drivers::guard;
use crate::wire::json::{Object, succeeded};
use crate::wire::quoting::quote;
use crate::wire::{full, scoped};
use crate::{Guest, Inside, Job, Link, Ran, Refusal, acts_early};

/// Marks the gateway's own processes, which lists leave out.
pub const OWN_TAG: &str = "sandgate.guard";
const WAIT_MS: &str = "30000";
const FORM: &str = "multipart/form-data; boundary=sandgate-6f1d0c9b7a524e38b2c4d1e7";
/// Kept with a v0 sandbox whose daemon has neither bash nor zsh.
const PLAIN_SHELL: &str = "plain-shell";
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

    fn set_up_script(&self) -> &str {
        include_str!("start_up.sh")
    }

    async fn install(&self, inside: &Inside<'_>, program: &'static [u8]) -> Result<Presence, Refusal> {
        let check_shell = async {
            let is_v0 = Generation::of_sandbox(inside.sandbox) == Generation::V0;
            if is_v0 && execute(inside, r#"test -n "$BASH$ZSH_VERSION""#.into()).await?.exit_code != 0 {
                inside.link.sandboxes().store_secrets([(PLAIN_SHELL.into(), "yes".into())].into()).await?;
            }
            Ok(())
        };
        Ok(futures_util::try_join!(guard::by_shell(self, inside, program), check_shell)?.0)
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
            let boundary = FORM.rsplit('=').next().unwrap_or_default();
            let start =
                format!("--{boundary}\r\nContent-Disposition: form-data; name=\"file\"; filename=\"file\"\r\n\r\n");
            let form = [start.as_bytes(), &input, format!("\r\n--{boundary}--\r\n").as_bytes()].concat();
            succeeded(inside.link.send(upload.upload(inside.link, FORM, full(form))?).await?).await?;
            line = format!("exec <{file}; /bin/rm {file}; {line}");
        }
        if generation == Generation::V0 {
            return execute(inside, line).await;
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

async fn execute(inside: &Inside<'_>, line: String) -> Result<Ran, Refusal> {
    let endpoint = Endpoint { generation: Generation::V0, toolbox: Some(inside.sandbox.to_owned()) };
    let mut execute = DaytonaRequest::internal_to(endpoint, Method::POST, &["process", "execute"]);
    execute.set("command", line);
    let reply = execute.fetch(inside.link).await?;
    Ok(Ran::of(exit_code(&reply)?, text_in(&reply, "result").unwrap_or_default().as_bytes(), &[]))
}

fn exit_code(reply: &Value) -> Result<i64, Refusal> {
    reply.get("exitCode").and_then(Value::as_i64).ok_or_else(|| Refusal::failed("the command did not end"))
}

/// Launches a shell that a v0 daemon starts with no command of the gateway's: a terminal's, or the one for a code run.
/// Under the guard, its variables lead it to the file that `start_up.sh` wrote.
pub fn launch_shell(link: &dyn Link, env: Env, is_terminal: bool) -> Result<Launch<AsIs>, Refusal> {
    let mut launch = exec::launch(link, AsIs, env);
    let Some(installed) = link.exec().guard().and_then(|guard| guard.installed) else { return Ok(launch) };
    // Any other shell reads a start-up file only when it is a terminal's.
    if !is_terminal && link.sandboxes().secret(PLAIN_SHELL).is_some() {
        return Err(Refusal::forbidden("the guard can hold a code run only in an image that has bash or zsh"));
    }
    let directory = format!("{}/start", installed.state);
    let file = format!("{directory}/.profile");
    let values = [("HOME", directory.clone()), ("ZDOTDIR", directory), ("BASH_ENV", file)];
    launch.env.extend(values.map(|(name, value)| (name.to_owned(), value)));
    Ok(launch)
}

/// For a reply that repeats such a shell's variables.
pub fn restore_shell(env: &mut Object) {
    if env.contains_key(LAUNCH_VARIABLE) {
        env.retain(|name, _| !["HOME", "ZDOTDIR", "BASH_ENV"].contains(&name.as_str()));
        guard::restore(env);
    }
}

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
