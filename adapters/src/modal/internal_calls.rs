//! The gateway's own calls, worded as Modal's SDKs word them.

use async_trait::async_trait;
use bytes::Bytes;
use serde_json::json;

use super::api::{is_v1, versioned};
use super::proto::{
    AnyImageMessage, AnySandboxRequest, AnyTaskRequest, AppGetOrCreateRequest, AppGetOrCreateResponse,
    EnvironmentGetOrCreateResponse, EnvironmentMetadata, EnvironmentSettings, FileDescriptor, GenericResult,
    GenericStatus, Image, ImageGetOrCreateRequest, ImageGetOrCreateResponse, ImageJoinStreamingRequest,
    ImageJoinStreamingResponse, ObjectCreationType, Sandbox, SandboxCreateV2Request, SandboxCreateV2Response,
    SandboxGetTaskIdResponse, StdioConfig, TaskExecStartRequest, TaskExecStdinWriteRequest, TaskExecStdioReadRequest,
    TaskExecStdioReadResponse, TaskExecWaitResponse, TaskSnapshotFilesystemRequest,
};
use super::{CONTROL, Modal, ROUTER, files};
use crate::drivers::exec::Env;
use crate::wire::grpc::{self, Answer};
use crate::wire::proto::Message;
use crate::wire::rpc::internal_call;
use crate::wire::{Request, Response};
use crate::{Client, InternalCalls, Ran, Refusal, Warm};

/// Below what one gRPC message may hold.
const PIECE: usize = 1 << 20;

#[async_trait]
impl InternalCalls for Modal {
    fn can_create(&self) -> bool {
        true
    }

    async fn create(&self, client: &dyn Client, template: Option<&str>, ttl_seconds: u32) -> Result<String, Refusal> {
        self.create_to_examine(client, "v2", template, ttl_seconds).await
    }

    fn apis(&self) -> &[&'static str] {
        &["v2", "v1"]
    }

    async fn create_to_examine(
        &self,
        client: &dyn Client,
        api: &str,
        template: Option<&str>,
        ttl_seconds: u32,
    ) -> Result<String, Refusal> {
        let app = app_id(client, "sandgate").await?;
        let image = match template.unwrap_or("python:3.12") {
            id if id.starts_with("im-") => id.to_owned(),
            name => pull(client, &app, name).await?,
        };
        let definition = Message::default()
            .with_all(Sandbox::ENTRYPOINT_ARGS, ["sleep", "infinity"])
            .with(Sandbox::IMAGE_ID, &image)
            .with(Sandbox::TIMEOUT_SECS, u64::from(ttl_seconds));
        create(client, if api == "v1" { "SandboxCreate" } else { "SandboxCreateV2" }, &app, definition).await
    }

    fn check_warm(&self, warm: &Warm) -> Result<(), Refusal> {
        app_and_image(warm).map(drop)
    }

    async fn create_warm(&self, client: &dyn Client, warm: &Warm<'_>) -> Result<String, Refusal> {
        let (app, image) = app_and_image(warm)?;
        let app = app_id(client, app).await?;
        let definition = Message::of(Sandbox::IMAGE_ID, image).with(Sandbox::TIMEOUT_SECS, warm.life.as_secs());
        create(client, "SandboxCreateV2", &app, definition).await
    }

    async fn until_running(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        task(client, sandbox).await.map(drop)
    }

    async fn run(&self, client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
        let input = input.map(|input| input.to_owned().into());
        let (exit_code, stdout, stderr) = run(client, sandbox, &["bash", "-c", line], input).await?;
        Ok(Ran::of(exit_code.into(), &stdout, stderr.as_bytes()))
    }

    async fn read_file(&self, client: &dyn Client, sandbox: &str, path: &str) -> Result<Bytes, Refusal> {
        file_tool(client, sandbox, "ReadFile", path, None).await
    }

    async fn write_file(&self, client: &dyn Client, sandbox: &str, path: &str, content: Bytes) -> Result<(), Refusal> {
        file_tool(client, sandbox, "WriteFile", path, Some(content)).await.map(drop)
    }

    async fn snapshot(&self, client: &dyn Client, sandbox: &str) -> Result<String, Refusal> {
        let request = task(client, sandbox)
            .await?
            .with(TaskSnapshotFilesystemRequest::SNAPSHOT_ID, &uuid::Uuid::new_v4().to_string());
        fetch(client, ROUTER, "TaskSnapshotFilesystem", request).await?.text(AnyImageMessage::IMAGE_ID)
    }

    async fn fork(&self, client: &dyn Client, sandbox: &str, ttl_seconds: u32) -> Result<String, Refusal> {
        let image = self.snapshot(client, sandbox).await?;
        self.create_to_examine(client, if is_v1(sandbox) { "v1" } else { "v2" }, Some(&image), ttl_seconds).await
    }

    async fn network_update(&self, _: &dyn Client, sandbox: &str) -> Result<Request, Refusal> {
        let method = versioned("SandboxSetOutboundPolicy", sandbox);
        internal_call(CONTROL, &method, &Message::of(AnySandboxRequest::SANDBOX_ID, sandbox))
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

/// Makes the app if it is missing.
async fn app_id(client: &dyn Client, name: &str) -> Result<String, Refusal> {
    let request = Message::of(AppGetOrCreateRequest::APP_NAME, name)
        .with(AppGetOrCreateRequest::OBJECT_CREATION_TYPE, u64::from(ObjectCreationType::CREATE_IF_MISSING));
    fetch(client, CONTROL, "AppGetOrCreate", request).await?.text(AppGetOrCreateResponse::APP_ID)
}

async fn create(client: &dyn Client, method: &str, app: &str, definition: Message) -> Result<String, Refusal> {
    let request = Message::of(SandboxCreateV2Request::APP_ID, app).with(SandboxCreateV2Request::DEFINITION, definition);
    fetch(client, CONTROL, method, request).await?.text(SandboxCreateV2Response::SANDBOX_ID)
}

/// Gives the image's id once it is built.
async fn pull(client: &dyn Client, app: &str, name: &str) -> Result<String, Refusal> {
    let environment = fetch(client, CONTROL, "EnvironmentGetOrCreate", Message::default()).await?;
    let settings =
        environment.message(EnvironmentGetOrCreateResponse::METADATA)?.message(EnvironmentMetadata::SETTINGS)?;
    let request =
        Message::of(ImageGetOrCreateRequest::IMAGE, Message::of(Image::DOCKERFILE_COMMANDS, &format!("FROM {name}")))
            .with(ImageGetOrCreateRequest::APP_ID, app)
            .with(
                ImageGetOrCreateRequest::BUILDER_VERSION,
                &settings.text(EnvironmentSettings::IMAGE_BUILDER_VERSION)?,
            );
    let image = fetch(client, CONTROL, "ImageGetOrCreate", request).await?;
    let id = image.text(ImageGetOrCreateResponse::IMAGE_ID)?;
    let join = Message::of(ImageJoinStreamingRequest::IMAGE_ID, &id).with(ImageJoinStreamingRequest::TIMEOUT, 55f32);
    let mut status = image.message(ImageGetOrCreateResponse::RESULT)?.small(GenericResult::STATUS)?;
    while status == GenericStatus::UNSPECIFIED {
        for progress in grpc::collect(send(client, CONTROL, "ImageJoinStreaming", &join).await?).await? {
            status = status.max(progress.message(ImageJoinStreamingResponse::RESULT)?.small(GenericResult::STATUS)?);
        }
    }
    if status == GenericStatus::SUCCESS {
        Ok(id)
    } else {
        Err(Refusal::failed(format!("Modal could not pull the image {name}")))
    }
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
    run_in(client, task(client, sandbox).await?, arguments, Env::new(), input).await
}

/// The same, in a task that is known.
pub async fn run_in(
    client: &dyn Client,
    task: Message,
    arguments: &[&str],
    env: Env,
    input: Option<Bytes>,
) -> Result<(i32, Bytes, String), Refusal> {
    let exec = task.with(AnyTaskRequest::EXEC_ID, &uuid::Uuid::new_v4().to_string());
    let pipe = u64::from(StdioConfig::PIPE);
    let start = exec
        .clone()
        .with_all(TaskExecStartRequest::COMMAND_ARGS, arguments)
        .with_map(TaskExecStartRequest::ENV, env)
        .with(TaskExecStartRequest::STDOUT_CONFIG, pipe)
        .with(TaskExecStartRequest::STDERR_CONFIG, pipe);
    fetch(client, ROUTER, "TaskExecStart", start).await?;
    let (mut offset, mut has_more, mut input) = (0, input.is_some(), input.unwrap_or_default());
    while has_more {
        let piece = input.split_to(input.len().min(PIECE));
        has_more = !input.is_empty();
        let write = exec
            .clone()
            .with(TaskExecStdinWriteRequest::OFFSET, offset)
            .with(TaskExecStdinWriteRequest::DATA, piece.clone())
            .with(TaskExecStdinWriteRequest::EOF, !has_more);
        fetch(client, ROUTER, "TaskExecStdinWrite", write).await?;
        offset += piece.len() as u64;
    }
    let mut outputs = [Vec::new(), Vec::new()];
    for (descriptor, output) in [FileDescriptor::STDOUT, FileDescriptor::STDERR].into_iter().zip(&mut outputs) {
        let read = exec.clone().with(TaskExecStdioReadRequest::FILE_DESCRIPTOR, u64::from(descriptor));
        for message in grpc::collect(send(client, ROUTER, "TaskExecStdioRead", &read).await?).await? {
            output.extend(message.bytes(TaskExecStdioReadResponse::DATA)?);
        }
    }
    let (code, [stdout, stderr]) =
        (fetch(client, ROUTER, "TaskExecWait", exec).await?.number(TaskExecWaitResponse::CODE)?, outputs);
    Ok((code.map_or(-1, |code| code as i32), stdout.into(), String::from_utf8_lossy(&stderr).into_owned()))
}

/// The start of a router call: the sandbox's task.
async fn task(client: &dyn Client, sandbox: &str) -> Result<Message, Refusal> {
    // A sandbox that is still being placed has none yet.
    for _ in 0..120 {
        let reply = fetch(
            client,
            CONTROL,
            &versioned("SandboxGetTaskId", sandbox),
            Message::of(AnySandboxRequest::SANDBOX_ID, sandbox),
        )
        .await?;
        if reply.is_set(SandboxGetTaskIdResponse::TASK_ID) || reply.is_set(SandboxGetTaskIdResponse::TASK_RESULT) {
            return Ok(Message::of(AnyTaskRequest::TASK_ID, &reply.text(SandboxGetTaskIdResponse::TASK_ID)?));
        }
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    }
    Err(Refusal::failed("the sandbox did not start within a minute"))
}

async fn done_or_gone(client: &dyn Client, method: &str, sandbox: &str) -> Result<(), Refusal> {
    let answer = Answer::read(
        send(client, CONTROL, &versioned(method, sandbox), &Message::of(AnySandboxRequest::SANDBOX_ID, sandbox))
            .await?,
    )
    .await?;
    answer.done_or_gone()
}

async fn fetch(client: &dyn Client, service: &str, method: &str, message: Message) -> Result<Message, Refusal> {
    Answer::read(send(client, service, method, &message).await?).await?.succeeded()
}

async fn send(client: &dyn Client, service: &str, method: &str, message: &Message) -> Result<Response, Refusal> {
    client.call(internal_call(service, method, message)?).await
}
