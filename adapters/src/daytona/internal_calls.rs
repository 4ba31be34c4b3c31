//! The gateway's own calls, worded as Daytona's SDKs word them. MCP tools make their sandboxes in v2.

use async_trait::async_trait;
use bytes::Bytes;
use http::Method;
use serde_json::{Value, json};

use super::api::{Generation, text_in};
use super::control::{HARMLESS_V0, HARMLESS_V2, is_running};
use super::{Daytona, PREFIX, TOOLBOX};
use crate::internal_calls::{done_or_gone, fetch, fresh_name, required, until};
use crate::wire::json::{self, Object, succeeded};
use crate::wire::quoting::quote;
use crate::wire::{Body, Request, empty, encode, multipart, outbound};
use crate::{Client, InternalCalls, Ran, Refusal, Warm};

/// How long one request waits for a command to end.
const WAIT_MS: u32 = 30_000;

#[async_trait]
impl InternalCalls for Daytona {
    fn can_create(&self) -> bool {
        true
    }

    async fn create(&self, client: &dyn Client, template: Option<&str>, ttl_seconds: u32) -> Result<String, Refusal> {
        let body = json!({"wait_seconds": 60, "lifecycle_policy": {"timeout_seconds": ttl_seconds}});
        create(client, Generation::V2, body, template).await
    }

    fn apis(&self) -> &[&'static str] {
        &["v2", "v0"]
    }

    async fn create_to_examine(
        &self,
        client: &dyn Client,
        api: &str,
        template: Option<&str>,
        ttl_seconds: u32,
    ) -> Result<String, Refusal> {
        let (generation, minutes) = (Generation::named(api), ttl_seconds.div_ceil(60));
        let body = generation.pick(
            json!({"autoStopInterval": minutes, "autoDeleteInterval": minutes}),
            json!({"wait_seconds": 60, "persistent": true, "lifecycle_policy": {"timeout_seconds": ttl_seconds}}),
        );
        create(client, generation, body, template).await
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
        create(client, generation, body.into(), warm.template).await
    }

    async fn until_running(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let generation = Generation::of_sandbox(sandbox);
        until("start", || async { Ok(is_running(generation, &describe(client, sandbox).await?)) }).await
    }

    async fn run(&self, client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
        match (Generation::of_sandbox(sandbox), input) {
            (Generation::V2, _) => run_process(client, sandbox, line, input).await,
            (Generation::V0, Some(input)) => run_in_session(client, sandbox, line, input).await,
            (Generation::V0, None) => {
                let request = toolbox(Method::POST, sandbox, "process/execute", json::body(&json!({"command": line})))?;
                let reply = call(client, request).await?;
                let stdout = text_in(&reply, "result").unwrap_or_default().to_owned();
                Ok(Ran { exit_code: exit_code(&reply), stdout, stderr: String::new() })
            }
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
        let route =
            format!("files/{}?path={}", Generation::of_sandbox(sandbox).pick("upload-v2", "upload"), encode(path));
        let mut request = toolbox(Method::POST, sandbox, &route, empty())?;
        multipart::attach(&mut request, "file", &content)?;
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

    async fn fork(&self, client: &dyn Client, sandbox: &str, _: u32) -> Result<String, Refusal> {
        id_in(&fetch(client, Method::POST, &(route(sandbox) + "/fork"), json!({})).await?)
    }

    async fn pause(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let verb = Generation::of_sandbox(sandbox).pick("/stop", "/pause");
        fetch(client, Method::POST, &(route(sandbox) + verb), Value::Null).await?;
        until("stop", || async {
            Ok(matches!(state(sandbox, &describe(client, sandbox).await?), "stopped" | "paused"))
        })
        .await
    }

    /// The time-outs go first, since v0 deletes an ephemeral sandbox as it stops.
    async fn freeze(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        if let Generation::V0 = Generation::of_sandbox(sandbox) {
            for setting in ["/autodelete/-1", "/ttl/0"] {
                fetch(client, Method::POST, &(route(sandbox) + setting), Value::Null).await?;
            }
        } else {
            let cleared = json!({"on_timeout": "pause", "idle_expiry_seconds": -1, "wake_on_request": false});
            fetch(client, Method::PATCH, &(route(sandbox) + "/lifecycle-policy"), cleared).await?;
        }
        match state(sandbox, &describe(client, sandbox).await?) {
            "stopped" | "paused" | "archived" => Ok(()),
            _ => self.pause(client, sandbox).await,
        }
    }

    async fn restore(
        &self,
        client: &dyn Client,
        sandbox: &str,
        snapshot: &str,
        ttl_seconds: u32,
    ) -> Result<String, Refusal> {
        let api = Generation::of_sandbox(sandbox).pick("v0", "v2");
        self.create_to_examine(client, api, Some(snapshot), ttl_seconds).await
    }

    async fn resume(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let verb = Generation::of_sandbox(sandbox).pick("/start", "/resume");
        fetch(client, Method::POST, &(route(sandbox) + verb), Value::Null).await?;
        self.until_running(client, sandbox).await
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

async fn create(
    client: &dyn Client,
    generation: Generation,
    mut body: Value,
    template: Option<&str>,
) -> Result<String, Refusal> {
    if let (Value::Object(body), Some(name)) = (&mut body, template) {
        body.insert(generation.pick("snapshot", "image").into(), name.into());
    }
    id_in(
        &fetch(client, Method::POST, &format!("{PREFIX}/{}", generation.pick("v0/sandbox", "v2/sandboxes")), body)
            .await?,
    )
}

/// Refuses a sandbox that has failed, since it will reach no other state.
async fn describe(client: &dyn Client, sandbox: &str) -> Result<Value, Refusal> {
    let described = call(client, control(Method::GET, sandbox, "")?).await?;
    match state(sandbox, &described) {
        "error" | "build_failed" | "failed" => {
            let cause = text_in(&described, "errorReason").unwrap_or("Daytona gives no cause");
            Err(Refusal::failed(format!("the sandbox has failed: {cause:.300}")))
        }
        _ => Ok(described),
    }
}

fn state<'a>(sandbox: &str, described: &'a Value) -> &'a str {
    text_in(described, Generation::of_sandbox(sandbox).pick("state", "status")).unwrap_or_default()
}

async fn run_process(client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
    let mut start = Object::from_iter([("kind".into(), "exec".into()), ("shellCommand".into(), line.into())]);
    start.extend(input.map(|_| ("stdin".into(), "open".into())));
    let mut process = call(client, toolbox(Method::POST, sandbox, "processes", json::body(&start))?).await?;
    let path = format!("processes/{}", encode(&id_in(&process)?));
    if let Some(input) = input {
        let typed = json::body(&json!({"data": input, "eof": true}));
        succeeded(client.call(toolbox(Method::POST, sandbox, &format!("{path}/stdin"), typed)?).await?).await?;
    }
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
            let output = if text_in(frame, "channel") == Some("stderr") { &mut ran.stderr } else { &mut ran.stdout };
            output.push_str(text_in(frame, "data").unwrap_or_default());
        }
        if frames.is_empty() || page.get("eof") == Some(&Value::Bool(true)) {
            return Ok(ran);
        }
        cursor = format!("&cursor={}", encode(text_in(&page, "nextCursor").unwrap_or_default()));
    }
}

/// In v0, only a session's command takes input.
async fn run_in_session(client: &dyn Client, sandbox: &str, line: &str, input: &str) -> Result<Ran, Refusal> {
    let (name, routes) = (fresh_name(), toolbox_route(sandbox, "process/session"));
    fetch(client, Method::POST, &routes, json!({"sessionId": name})).await?;
    let start = json!({"command": format!("sh -c {}", quote(line)), "runAsync": true});
    let started = fetch(client, Method::POST, &format!("{routes}/{name}/exec"), start).await?;
    let command = format!("{routes}/{name}/command/{}", encode(&required(&started, "/cmdId")?));
    // The daemon answers before it has made the command's pipe.
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    fetch(client, Method::POST, &format!("{command}/input"), json!({"data": input})).await?;
    let describe = || fetch(client, Method::GET, &command, Value::Null);
    until("end the command", || async { Ok(describe().await?.get("exitCode").is_some_and(Value::is_i64)) }).await?;
    let logs = succeeded(client.call(outbound(Method::GET, "", &format!("{command}/logs"), empty())?).await?).await?;
    Ok(Ran::of(exit_code(&describe().await?).into(), &logs, &[]))
}

fn exit_code(reply: &Value) -> i32 {
    reply.get("exitCode").and_then(Value::as_i64).unwrap_or(-1) as i32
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
    outbound(method, "", &toolbox_route(sandbox, rest), body)
}

fn toolbox_route(sandbox: &str, rest: &str) -> String {
    format!("{PREFIX}/{}/{TOOLBOX}/{}/{rest}", Generation::of_sandbox(sandbox).pick("v0", "v2"), encode(sandbox))
}

async fn call(client: &dyn Client, request: Request) -> Result<Value, Refusal> {
    Ok(json::object(&succeeded(client.call(request).await?).await?)?.into())
}

fn id_in(reply: &Value) -> Result<String, Refusal> {
    text_in(reply, "id").map(String::from).ok_or_else(|| Refusal::failed("the provider's reply has no id"))
}
