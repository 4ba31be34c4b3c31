//! The gateway's own calls, worded as Daytona's SDKs word them. It makes its own sandboxes in v2.

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderValue, Method};
use serde_json::{Value, json};

use super::api::{Generation, text_in};
use super::control::{HARMLESS_V0, HARMLESS_V2, is_running};
use super::{Daytona, PREFIX, TOOLBOX};
use crate::internal_calls::done_or_gone;
use crate::wire::json::{self, succeeded};
use crate::wire::{Body, Request, empty, encode, full, outbound};
use crate::{Client, InternalCalls, Ran, Refusal, Warm};

/// How long one request waits for a command to end.
const WAIT_MS: u32 = 30_000;

#[async_trait]
impl InternalCalls for Daytona {
    fn can_create(&self) -> bool {
        true
    }

    async fn create(&self, client: &dyn Client, template: Option<&str>, ttl_seconds: u32) -> Result<String, Refusal> {
        let mut body = json!({"wait_seconds": 60, "lifecycle_policy": {"timeout_seconds": ttl_seconds}});
        if let (Value::Object(body), Some(image)) = (&mut body, template) {
            body.insert("image".into(), image.into());
        }
        id_in(&call(client, outbound(Method::POST, "", &format!("{PREFIX}/v2/sandboxes"), json::body(&body))?).await?)
    }

    fn check_warm(&self, warm: &Warm) -> Result<(), Refusal> {
        let fields = generation_of(warm)?.pick(HARMLESS_V0, HARMLESS_V2).iter().copied();
        let shared = fields.filter(|name| !["name", "idempotency_key"].contains(name));
        warm.only(&shared.chain(["api"]).collect::<Vec<_>>())
    }

    /// With no lifetime, since v2 cannot take one away again.
    async fn create_warm(&self, client: &dyn Client, warm: &Warm<'_>) -> Result<String, Refusal> {
        let (generation, mut body) = (generation_of(warm)?, warm.options.clone());
        body.remove("api");
        body.extend(warm.template.map(|name| (generation.pick("snapshot", "image").into(), name.into())));
        let path = format!("{PREFIX}/{}", generation.pick("v0/sandbox", "v2/sandboxes"));
        id_in(&call(client, outbound(Method::POST, "", &path, json::body(&body))?).await?)
    }

    async fn until_running(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        for _ in 0..300 {
            if is_running(Generation::of_sandbox(sandbox), &call(client, control(Method::GET, sandbox, "")?).await?) {
                return Ok(());
            }
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        }
        Err(Refusal::failed("the sandbox did not start within ten minutes"))
    }

    async fn exec(&self, client: &dyn Client, sandbox: &str, line: &str) -> Result<Ran, Refusal> {
        let exit_code = |reply: &Value| reply.get("exitCode").and_then(Value::as_i64).unwrap_or(-1) as i32;
        if Generation::of_sandbox(sandbox) == Generation::V0 {
            let reply =
                call(client, toolbox(Method::POST, sandbox, "process/execute", json::body(&json!({"command": line})))?)
                    .await?;
            let stdout = text_in(&reply, "result").unwrap_or_default().to_owned();
            return Ok(Ran { exit_code: exit_code(&reply), stdout, stderr: String::new() });
        }
        let start = json::body(&json!({"kind": "exec", "shellCommand": line}));
        let mut process = call(client, toolbox(Method::POST, sandbox, "processes", start)?).await?;
        let path = format!("processes/{}", encode(&id_in(&process)?));
        let get =
            async |rest: String| call(client, toolbox(Method::GET, sandbox, &format!("{path}{rest}"), empty())?).await;
        while text_in(&process, "state") != Some("terminal") {
            get(format!("/wait?timeoutMs={WAIT_MS}")).await?;
            process = get(String::new()).await?;
        }
        let (mut ran, mut cursor) = (Ran { exit_code: exit_code(&process), ..Ran::default() }, String::new());
        loop {
            let page = get(format!("/logs?encoding=text{cursor}")).await?;
            let frames = page.get("frames").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
            for frame in frames {
                let output =
                    if text_in(frame, "channel") == Some("stderr") { &mut ran.stderr } else { &mut ran.stdout };
                output.push_str(text_in(frame, "data").unwrap_or_default());
            }
            if frames.is_empty() || page.get("eof") == Some(&Value::Bool(true)) {
                return Ok(ran);
            }
            cursor = format!("&cursor={}", encode(text_in(&page, "nextCursor").unwrap_or_default()));
        }
    }

    async fn read_file(&self, client: &dyn Client, sandbox: &str, path: &str) -> Result<Bytes, Refusal> {
        succeeded(
            client
                .call(toolbox(Method::GET, sandbox, &format!("files/download?path={}", encode(path)), empty())?)
                .await?,
        )
        .await
    }

    async fn write_file(&self, client: &dyn Client, sandbox: &str, path: &str, content: Bytes) -> Result<(), Refusal> {
        let boundary = uuid::Uuid::new_v4().simple();
        let head = format!("--{boundary}\r\nContent-Disposition: form-data; name=\"file\"; filename=\"file\"\r\n\r\n");
        let body = [head.as_bytes(), &content, format!("\r\n--{boundary}--\r\n").as_bytes()].concat();
        let route =
            format!("files/{}?path={}", Generation::of_sandbox(sandbox).pick("upload-v2", "upload"), encode(path));
        let mut request = toolbox(Method::POST, sandbox, &route, full(body))?;
        let content_type =
            HeaderValue::try_from(format!("multipart/form-data; boundary={boundary}")).map_err(Refusal::failed)?;
        request.headers_mut().insert("content-type", content_type);
        succeeded(client.call(request).await?).await.map(drop)
    }

    /// The name serves as the id in both generations.
    async fn snapshot(&self, client: &dyn Client, sandbox: &str) -> Result<String, Refusal> {
        let name = format!("sandgate-{}", uuid::Uuid::new_v4().simple());
        let mut request =
            control(Method::POST, sandbox, Generation::of_sandbox(sandbox).pick("/snapshot", "/snapshots"))?;
        *request.body_mut() = json::body(&json!({"name": name}));
        call(client, request).await.map(|_| name)
    }

    async fn network_update(&self, _: &dyn Client, sandbox: &str) -> Result<Request, Refusal> {
        let (method, route) =
            Generation::of_sandbox(sandbox).pick((Method::POST, "/network-settings"), (Method::PUT, "/network-policy"));
        control(method, sandbox, route)
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::GET, &route(sandbox)).await
    }

    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::DELETE, &route(sandbox)).await
    }
}

fn generation_of(warm: &Warm) -> Result<Generation, Refusal> {
    match warm.options.get("api").map(Value::as_str) {
        None | Some(Some("v2")) => Ok(Generation::V2),
        Some(Some("v0")) => Ok(Generation::V0),
        _ => Err(Refusal::invalid(r#"options.api is "v0" or "v2""#)),
    }
}

fn control(method: Method, sandbox: &str, rest: &str) -> Result<Request, Refusal> {
    outbound(method, "", &(route(sandbox) + rest), empty())
}

fn route(sandbox: &str) -> String {
    let sandboxes = Generation::of_sandbox(sandbox).pick("v0/sandbox", "v2/sandboxes");
    format!("{PREFIX}/{sandboxes}/{}", encode(sandbox))
}

fn toolbox(method: Method, sandbox: &str, rest: &str, body: Body) -> Result<Request, Refusal> {
    outbound(
        method,
        "",
        &format!("{PREFIX}/{}/{TOOLBOX}/{}/{rest}", Generation::of_sandbox(sandbox).pick("v0", "v2"), encode(sandbox)),
        body,
    )
}

async fn call(client: &dyn Client, request: Request) -> Result<Value, Refusal> {
    Ok(json::object(&succeeded(client.call(request).await?).await?)?.into())
}

fn id_in(reply: &Value) -> Result<String, Refusal> {
    text_in(reply, "id").map(String::from).ok_or_else(|| Refusal::failed("the provider's reply has no id"))
}
