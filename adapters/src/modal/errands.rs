//! The gateway's own calls, worded as Modal's SDKs word them.

use async_trait::async_trait;
use bytes::Bytes;
use serde_json::json;

use super::rpc::{is_v1, request};
use super::{CONTROL, Modal, ROUTER, files};
use crate::wire::Response;
use crate::wire::grpc::{self, Answer};
use crate::wire::proto::Message;
use crate::{Client, InternalCalls, Ran, Refusal, Restate, Warm};

/// Below what one gRPC message may hold.
const PIECE: usize = 1 << 20;

#[async_trait]
impl InternalCalls for Modal {
    fn can_create(&self) -> bool {
        true
    }

    async fn create(&self, client: &dyn Client, template: Option<&str>, ttl_seconds: u32) -> Result<String, Refusal> {
        let app = ask(client, CONTROL, "AppGetOrCreate", Message::of(1, "sandgate").with(3, 1)).await?.text(1)?;
        let image = match template.unwrap_or("python:3.12") {
            id if id.starts_with("im-") => id.to_owned(),
            name => pull(client, &app, name).await?,
        };
        let definition =
            Message::default().with_all(1, ["sleep", "infinity"]).with(3, &image).with(7, u64::from(ttl_seconds));
        ask(client, CONTROL, "SandboxCreateV2", Message::of(1, &app).with(2, definition)).await?.text(1)
    }

    fn check_warm(&self, warm: &Warm) -> Result<(), Refusal> {
        app_and_image(warm).map(drop)
    }

    async fn create_warm(&self, client: &dyn Client, warm: &Warm<'_>) -> Result<String, Refusal> {
        let (app, image) = app_and_image(warm)?;
        let app = ask(client, CONTROL, "AppGetOrCreate", Message::of(1, app).with(3, 1)).await?.text(1)?;
        let definition = Message::of(3, image).with(7, warm.life.as_secs());
        ask(client, CONTROL, "SandboxCreateV2", Message::of(1, &app).with(2, definition)).await?.text(1)
    }

    async fn until_running(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        task(client, sandbox).await.map(drop)
    }

    async fn exec(&self, client: &dyn Client, sandbox: &str, line: &str) -> Result<Ran, Refusal> {
        let (exit_code, stdout, stderr) = run(client, sandbox, &["bash", "-c", line], None).await?;
        Ok(Ran { exit_code, stdout: String::from_utf8_lossy(&stdout).into_owned(), stderr })
    }

    async fn read_file(&self, client: &dyn Client, sandbox: &str, path: &str) -> Result<Bytes, Refusal> {
        file_tool(client, sandbox, "ReadFile", path, None).await
    }

    async fn write_file(&self, client: &dyn Client, sandbox: &str, path: &str, content: Bytes) -> Result<(), Refusal> {
        file_tool(client, sandbox, "WriteFile", path, Some(content)).await.map(drop)
    }

    async fn snapshot(&self, client: &dyn Client, sandbox: &str) -> Result<String, Refusal> {
        let request = task(client, sandbox).await?.with(2, &uuid::Uuid::new_v4().to_string());
        ask(client, ROUTER, "TaskSnapshotFilesystem", request).await?.text(1)
    }

    async fn restate_network(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let mut request = request("", ROUTER, "TaskSetNetworkAccess", grpc::body(&task(client, sandbox).await?))?;
        request.extensions_mut().insert(Restate);
        Answer::read(client.call(request).await?).await?.succeeded().map(drop)
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, "SandboxWait", sandbox).await
    }

    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, "SandboxTerminate", sandbox).await
    }
}

/// A sandbox cannot move to another app. An image's name would not do, since each SDK builds its own from a name.
fn app_and_image<'a>(warm: &Warm<'a>) -> Result<(&'a str, &'a str), Refusal> {
    warm.only(&["app"])?;
    let app = warm.options.get("app").and_then(|app| app.as_str());
    app.zip(warm.template.filter(|image| image.starts_with("im-")))
        .ok_or_else(|| Refusal::invalid("a pool at Modal needs an image's id (im-…) as template, and options.app"))
}

/// Gives the image's id once it is built.
async fn pull(client: &dyn Client, app: &str, name: &str) -> Result<String, Refusal> {
    let version =
        ask(client, CONTROL, "EnvironmentGetOrCreate", Message::default()).await?.message(2)?.message(2)?.text(1)?;
    let request = Message::of(2, Message::of(6, &format!("FROM {name}"))).with(4, app).with(9, &version);
    let image = ask(client, CONTROL, "ImageGetOrCreate", request).await?;
    let (id, mut status) = (image.text(1)?, image.message(2)?.small(1)?);
    while status == 0 {
        for progress in
            grpc::collect(send(client, CONTROL, "ImageJoinStreaming", &Message::of(1, &id).with(2, 55f32)).await?)
                .await?
        {
            status = status.max(progress.message(1)?.small(1)?);
        }
    }
    if status == 1 { Ok(id) } else { Err(Refusal::failed(format!("Modal could not pull the image {name}"))) }
}

async fn file_tool(
    client: &dyn Client,
    sandbox: &str,
    call: &str,
    path: &str,
    input: Option<Bytes>,
) -> Result<Bytes, Refusal> {
    let arguments = [files::PROGRAM, &json!({call: {"path": path}}).to_string()];
    match run(client, sandbox, &arguments, input).await? {
        (0, contents, _) => Ok(contents),
        (_, _, complaint) => Err(Refusal::failed(format!("{complaint:.500}"))),
    }
}

/// Gives the exit code, stdout and stderr.
async fn run(
    client: &dyn Client,
    sandbox: &str,
    arguments: &[&str],
    input: Option<Bytes>,
) -> Result<(i32, Bytes, String), Refusal> {
    let exec = task(client, sandbox).await?.with(2, &uuid::Uuid::new_v4().to_string());
    // Fields 4 and 5 ask for both streams.
    ask(client, ROUTER, "TaskExecStart", exec.clone().with_all(3, arguments).with(4, 1).with(5, 1)).await?;
    let (mut offset, mut has_more, mut input) = (0, input.is_some(), input.unwrap_or_default());
    while has_more {
        let piece = input.split_to(input.len().min(PIECE));
        has_more = !input.is_empty();
        let write = exec.clone().with(3, offset).with(4, piece.clone()).with(5, u64::from(!has_more));
        ask(client, ROUTER, "TaskExecStdinWrite", write).await?;
        offset += piece.len() as u64;
    }
    let mut outputs = [Vec::new(), Vec::new()];
    for (descriptor, output) in (0..).zip(&mut outputs) {
        for message in
            grpc::collect(send(client, ROUTER, "TaskExecStdioRead", &exec.clone().with(4, descriptor)).await?).await?
        {
            output.extend(message.bytes(1)?);
        }
    }
    let (code, [stdout, stderr]) = (ask(client, ROUTER, "TaskExecWait", exec).await?.number(1)?, outputs);
    Ok((code.map_or(-1, |code| code as i32), stdout.into(), String::from_utf8_lossy(&stderr).into_owned()))
}

/// The start of a router call: the sandbox's task in field 1.
async fn task(client: &dyn Client, sandbox: &str) -> Result<Message, Refusal> {
    // A sandbox that is still being placed has none yet.
    for _ in 0..120 {
        let reply = ask(client, CONTROL, &versioned("SandboxGetTaskId", sandbox), Message::of(1, sandbox)).await?;
        if reply.is_set(1) || reply.is_set(2) {
            return Ok(Message::of(1, &reply.text(1)?));
        }
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    }
    Err(Refusal::failed("the sandbox did not start within a minute"))
}

async fn done_or_gone(client: &dyn Client, method: &str, sandbox: &str) -> Result<(), Refusal> {
    let answer =
        Answer::read(send(client, CONTROL, &versioned(method, sandbox), &Message::of(1, sandbox)).await?).await?;
    if answer.is_not_found() { Ok(()) } else { answer.succeeded().map(drop) }
}

fn versioned(method: &str, sandbox: &str) -> String {
    format!("{method}{}", if is_v1(sandbox) { "" } else { "V2" })
}

async fn ask(client: &dyn Client, service: &str, method: &str, message: Message) -> Result<Message, Refusal> {
    Answer::read(send(client, service, method, &message).await?).await?.succeeded()
}

async fn send(client: &dyn Client, service: &str, method: &str, message: &Message) -> Result<Response, Refusal> {
    client.call(request("", service, method, grpc::body(message))?).await
}
