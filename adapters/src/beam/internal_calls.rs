//! The gateway's own calls, worded as Beam's SDK words them.

use async_trait::async_trait;
use bytes::Bytes;

use super::api::{GATEWAY, IMAGE, POD, accepted};
use super::proto::{
    AnySandboxRequest, AnySandboxResponse, Autoscaler, BuildImageRequest, BuildImageResponse,
    CreateImageFromFilesystemRequest, CreateImageFromFilesystemResponse, CreatePodRequest, CreatePodResponse,
    DownloadFileResponse, ExecRequest, ExecResponse, GetOrCreateStubRequest as Stub, GetOrCreateStubResponse,
    PutObjectRequest, PutObjectResponse, StatusResponse, StderrResponse, StdoutResponse, TaskPolicy, UploadFileRequest,
    VerifyImageBuildResponse,
};
use super::{Beam, Look, create, sandboxes};
use crate::internal_calls::{fresh_name, until};
use crate::wire::Request;
use crate::wire::grpc::{self, Answer};
use crate::wire::proto::Message;
use crate::wire::rpc::internal_call;
use crate::{Client, InternalCalls, Ran, Refusal};

const PYTHON: &str = "python3.11";
const EMPTY_ZIP: &[u8] = b"PK\x05\x06\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

#[async_trait]
impl InternalCalls for Beam {
    /// A template is an image's id.
    async fn create(&self, client: &dyn Client, template: Option<&str>, ttl_seconds: u32) -> Result<String, Refusal> {
        let image = match template {
            Some(id) => id.to_owned(),
            None => stock_image(client).await?,
        };
        let files =
            Message::of(PutObjectRequest::OBJECT_CONTENT, Bytes::from(EMPTY_ZIP)).with(PutObjectRequest::HASH, "empty");
        let files = fetch(client, internal_call(GATEWAY, "PutObjectStream", &files)?).await?;
        let one_container = Message::of(Autoscaler::TYPE, "queue_depth")
            .with(Autoscaler::MAX_CONTAINERS, 1u64)
            .with(Autoscaler::TASKS_PER_CONTAINER, 1u64);
        let stub = Message::of(Stub::OBJECT_ID, &files.text(PutObjectResponse::OBJECT_ID)?)
            .with(Stub::IMAGE_ID, &image)
            .with(Stub::STUB_TYPE, "sandbox")
            .with(Stub::NAME, &fresh_name())
            .with(Stub::APP_NAME, "sandgate")
            .with(Stub::PYTHON_VERSION, PYTHON)
            .with(Stub::CPU, 1000u64)
            .with(Stub::MEMORY, 128u64)
            .with(Stub::KEEP_WARM_SECONDS, ttl_seconds as f32)
            .with(Stub::WORKERS, 1u64)
            .with(Stub::MAX_PENDING_TASKS, 100u64)
            .with(Stub::CONCURRENT_REQUESTS, 1u64)
            .with(Stub::EXTRA, "{}")
            .with(Stub::AUTOSCALER, one_container)
            .with(Stub::TASK_POLICY, Message::of(TaskPolicy::TIMEOUT, 3600u64).with(TaskPolicy::MAX_RETRIES, 3u64))
            .with_all(Stub::ENTRYPOINT, create::IDLE);
        let stub = fetch(client, internal_call(GATEWAY, "GetOrCreateStub", &stub)?).await?;
        let pod = Message::of(CreatePodRequest::STUB_ID, &stub.text(GetOrCreateStubResponse::STUB_ID)?);
        fetch(client, internal_call(POD, "CreatePod", &pod)?).await?.text(CreatePodResponse::CONTAINER_ID)
    }

    async fn exec(&self, client: &dyn Client, sandbox: &str, line: &str) -> Result<Ran, Refusal> {
        let command = format!("sh -c '{}'", line.replace('\'', r#"'"'"'"#));
        let started = pod(client, "SandboxExec", about(sandbox).with(ExecRequest::COMMAND, &command)).await?;
        let process = about(sandbox).with(AnySandboxRequest::PID, u64::from(started.small(ExecResponse::PID)?));
        let ask = |method| pod(client, method, process.clone());
        // A process that still runs has a negative code.
        let code = || async {
            Ok::<_, Refusal>(ask("SandboxStatus").await?.number(StatusResponse::EXIT_CODE)?.unwrap_or(0) as i32)
        };
        until("end the command", || async { Ok(code().await? >= 0) }).await?;
        let stdout = ask("SandboxStdout").await?.text(StdoutResponse::STDOUT)?;
        let stderr = ask("SandboxStderr").await?.text(StderrResponse::STDERR)?;
        Ok(Ran { exit_code: code().await?, stdout, stderr })
    }

    async fn read_file(&self, client: &dyn Client, sandbox: &str, path: &str) -> Result<Bytes, Refusal> {
        let file = about(sandbox).with(AnySandboxRequest::CONTAINER_PATH, path);
        pod(client, "SandboxDownloadFile", file).await?.bytes(DownloadFileResponse::DATA)
    }

    async fn write_file(&self, client: &dyn Client, sandbox: &str, path: &str, content: Bytes) -> Result<(), Refusal> {
        let file = about(sandbox).with(AnySandboxRequest::CONTAINER_PATH, path).with(UploadFileRequest::MODE, 0o644u64);
        pod(client, "SandboxUploadFile", file.with(UploadFileRequest::DATA, content)).await.map(drop)
    }

    async fn fork(&self, client: &dyn Client, sandbox: &str, ttl_seconds: u32) -> Result<String, Refusal> {
        let source = Message::of(CreateImageFromFilesystemRequest::CONTAINER_ID, sandbox);
        let image = pod(client, "SandboxCreateImageFromFilesystem", source).await?;
        self.create(client, Some(&image.text(CreateImageFromFilesystemResponse::IMAGE_ID)?), ttl_seconds).await
    }

    async fn network_update(&self, _: &dyn Client, sandbox: &str) -> Result<Request, Refusal> {
        internal_call(POD, "SandboxUpdateNetworkPermissions", &about(sandbox))
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let mut request = internal_call(POD, "SandboxConnect", &about(sandbox))?;
        request.extensions_mut().insert(Look);
        fetch(client, request).await.map(drop)
    }

    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        sandboxes::stopped(fetch(client, internal_call(GATEWAY, "StopContainer", &about(sandbox))?).await?)
    }
}

/// The id of Beam's own Python image, which is built if the workspace lacks it.
async fn stock_image(client: &dyn Client) -> Result<String, Refusal> {
    let image = Message::of(BuildImageRequest::PYTHON_VERSION, PYTHON).with(BuildImageRequest::IGNORE_PYTHON, true);
    let found = fetch(client, internal_call(IMAGE, "VerifyImageBuild", &image)?).await?;
    if found.is_set(VerifyImageBuildResponse::EXISTS) {
        return found.text(VerifyImageBuildResponse::IMAGE_ID);
    }
    let progress = grpc::collect(client.call(internal_call(IMAGE, "BuildImage", &image)?).await?).await?;
    let end = progress.into_iter().find(|step| step.is_set(BuildImageResponse::DONE)).unwrap_or_default();
    accepted(end, BuildImageResponse::SUCCESS, BuildImageResponse::MSG)?.text(BuildImageResponse::IMAGE_ID)
}

fn about(sandbox: &str) -> Message {
    Message::of(AnySandboxRequest::CONTAINER_ID, sandbox)
}

async fn pod(client: &dyn Client, method: &str, request: Message) -> Result<Message, Refusal> {
    let reply = fetch(client, internal_call(POD, method, &request)?).await?;
    accepted(reply, AnySandboxResponse::OK, AnySandboxResponse::ERROR_MSG)
}

async fn fetch(client: &dyn Client, request: Request) -> Result<Message, Refusal> {
    Answer::read(client.call(request).await?).await?.succeeded()
}
