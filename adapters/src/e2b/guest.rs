//! The guard in an E2B sandbox. envd starts it as root, and it becomes the command's user.

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Method};
use sandgate_guard_protocol::{Installed, RunAs};
use serde_json::{Value, json};

use super::port::{ENVD, INTERPRETER, Port, set_user};
use super::{E2b, connect, kernels, process};
use crate::wire::frames::Frames;
use crate::wire::json::{self, succeeded};
use crate::wire::{Body, Response, full};
use crate::{Guest, Inside, Job, Ran, Refusal};

const JUPYTER: u16 = 8888;
const PIECE: usize = 1 << 20;

#[async_trait]
impl Guest for E2b {
    fn closed_ports(&self) -> &[u16] {
        &[ENVD, INTERPRETER, JUPYTER]
    }

    /// envd may start a command through `sh` and `nice`, to set its priority. Jupyter runs what a kernel's spec says.
    fn protected_paths(&self, home: &str) -> Vec<String> {
        let files = ["/bin/sh", "/usr/bin/nice", "/usr/bin/ionice", "/usr/bin/envd", "/etc/ld.so.preload"];
        let specs = ["/root", home].map(|home| format!("{}/", kernels::spec_directory(home)));
        files.map(String::from).into_iter().chain(specs).collect()
    }

    fn offers_root(&self) -> bool {
        true
    }

    async fn run(&self, inside: &Inside<'_>, Job { argv, input, as_root }: Job) -> Result<Ran, Refusal> {
        let process = json!({"cmd": argv.first(), "args": argv.get(1..), "envs": inside.env});
        let start = connect::frame(0, &json!({"process": process, "stdin": !input.is_empty()}));
        let reply = call(inside, "Start", connect::STREAM, full(start), as_root).await?;
        if !reply.status().is_success() {
            return Err(Refusal::failed(format!("the provider answered {}", reply.status())));
        }
        let mut frames = Frames::new(reply.into_body(), connect::FRAME_LIMIT);
        let (mut stdout, mut stderr, mut code) = (Vec::new(), Vec::new(), None);
        while let Some(frame) = frames.next().await? {
            let message: Value = serde_json::from_slice(&frame.message()).unwrap_or_default();
            if let Some(pid) = message.pointer("/event/start/pid") {
                // A program that stops reading says why by how it ends.
                let _ = feed(inside, pid, &input).await;
            } else if let Some((name, bytes)) = process::output(&message) {
                if name == "stderr" { &mut stderr } else { &mut stdout }.extend(bytes);
            } else if let Some(end) = message.pointer("/event/end") {
                code = Some(end.get("exitCode").and_then(Value::as_i64).unwrap_or(0));
            } else if message.pointer("/error/code") == Some(&"invalid_argument".into()) {
                stderr.extend(b"the program cannot be started");
                code = Some(127);
            }
        }
        let code = code.ok_or_else(|| Refusal::failed("the command's stream ended with no exit code"))?;
        Ok(Ran::of(code, &stdout, &stderr))
    }
}

/// Who a command is to run as, and where. envd would start a relative `cwd` at root's home, so the guard takes it over.
pub fn run_as(guard: &Installed, user: Option<String>, cwd: &mut Option<String>) -> Option<RunAs> {
    let default = guard.user.as_ref().filter(|_| user.as_deref() != Some("root"))?;
    let cwd = match cwd.take_if(|cwd| !cwd.starts_with('/')).filter(|cwd| !cwd.is_empty()) {
        Some(relative) => Some(relative.strip_prefix('~').unwrap_or(&relative).trim_start_matches('/').to_owned()),
        None if cwd.is_some() => None,
        None if user.is_some() => Some(String::new()),
        None => Some(guard.directory.clone()),
    };
    let sets = ["HOME", "USER", "LOGNAME"].map(String::from).into();
    Some(RunAs { user: user.unwrap_or_else(|| default.clone()), sets, cwd })
}

async fn feed(inside: &Inside<'_>, pid: &Value, input: &[u8]) -> Result<(), Refusal> {
    for piece in input.chunks(PIECE) {
        let message = json!({"process": {"pid": pid}, "input": {"stdin": BASE64_STANDARD.encode(piece)}});
        succeeded(call(inside, "SendInput", "application/json", json::body(&message), false).await?).await?;
    }
    Ok(())
}

async fn call(
    inside: &Inside<'_>,
    method: &str,
    content_type: &'static str,
    body: Body,
    as_root: bool,
) -> Result<Response, Refusal> {
    let (mut head, ()) = http::Request::new(()).into_parts();
    head.method = Method::POST;
    head.headers.insert("content-type", HeaderValue::from_static(content_type));
    if as_root {
        set_user(&mut head.headers, "root")?;
    }
    let port = Port { sandbox: inside.sandbox.to_owned(), number: ENVD };
    inside.link.send(port.request(inside.link, &head, &format!("/process.Process/{method}"), body)?).await
}
