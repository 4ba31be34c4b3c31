//! E2B's code interpreter, for Python, after `template/server` in github.com/e2b-dev/code-interpreter. As Jupyter does
//! there, it starts a kernel by the spec that it finds when the context is made, and keeps to that for restarts.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Path;
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use bytes::Bytes;
use chrono::Utc;
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::sync::OnceCell;

use super::{Error, Instance};
use crate::runner::{CodeEvent, Env, Interpreter, KERNEL};
use crate::web::{self, Failure};

const DEFAULT_CONTEXT: &str = "default";
const SPEC_DIRECTORY: &str = "~/.local/share/jupyter/kernels/python3";

type Api = Extension<Arc<Instance>>;
/// Oldest first. They are set up at the first request.
pub type Contexts = OnceCell<Mutex<Vec<(String, Arc<Interpreter>)>>>;

pub fn routes() -> Router {
    Router::new()
        .route("/health", get("OK"))
        .route("/execute", post(execute))
        .route("/contexts", post(create).get(list))
        .route("/contexts/{id}", delete(remove))
        .route("/contexts/{id}/restart", post(restart))
}

#[derive(Deserialize)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<Env>,
}

#[derive(Deserialize)]
struct Spec {
    argv: Vec<String>,
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

async fn execute(Extension(instance): Api, body: Bytes) -> Result<Body, Error> {
    let Execute { code, context_id, language, env_vars } = web::parse(&body)?;
    require_python(language.as_deref())?;
    let context = find(&instance, context_id.as_deref().unwrap_or(DEFAULT_CONTEXT)).await?;
    let events = web::received(context.run(code, env_vars.unwrap_or_default()));
    let events = events.chain(futures_util::stream::iter([CodeEvent::Done]));
    Ok(Body::from_stream(events.map(|event| Ok::<_, Infallible>(format!("{}\n", describe(event))))))
}

async fn create(Extension(instance): Api, body: Bytes) -> Result<Json<Value>, Error> {
    let NewContext { language, cwd } = web::parse(&body)?;
    require_python(language.as_deref())?;
    let (contexts, id) = (contexts(&instance).await?, uuid::Uuid::new_v4().to_string());
    let context = interpreter(&instance, &id, &cwd.unwrap_or_default()).await?;
    // It is ready by the time that the call returns.
    let mut events = context.run(String::new(), Env::new());
    while let Some(event) = events.recv().await {
        if let CodeEvent::Error { value, .. } = event {
            return Err(io::Error::other(format!("Failed to create context: {value}")).into());
        }
    }
    let made = (id, context);
    contexts.lock().push(made.clone());
    Ok(Json(summary(&made)))
}

async fn list(Extension(instance): Api) -> Result<Json<Vec<Value>>, Error> {
    Ok(Json(contexts(&instance).await?.lock().iter().map(summary).collect()))
}

async fn remove(Extension(instance): Api, Path(id): Path<String>) -> Result<(), Error> {
    find(&instance, &id).await?.reset().await;
    contexts(&instance).await?.lock().retain(|(own, _)| *own != id);
    Ok(())
}

async fn restart(Extension(instance): Api, Path(id): Path<String>) -> Result<(), Error> {
    find(&instance, &id).await?.reset().await;
    Ok(())
}

async fn contexts(instance: &Instance) -> io::Result<&Mutex<Vec<(String, Arc<Interpreter>)>>> {
    let set_up = async || {
        let (sandbox, program) = (&instance.sandbox, instance.sandbox.resolve(&format!("{SPEC_DIRECTORY}/kernel.py")));
        let spec = json!({"argv": ["python3", "-u", program, "{connection_file}"], "language": "python"}).to_string();
        // A fork has its parent's.
        if sandbox.stat(&program).await.is_err() {
            sandbox.write(&format!("{SPEC_DIRECTORY}/kernel.json"), Default::default(), spec.as_bytes()).await?;
            sandbox.write(&program, Default::default(), KERNEL.as_bytes()).await?;
        }
        Ok(Mutex::new(vec![(DEFAULT_CONTEXT.to_owned(), interpreter(instance, DEFAULT_CONTEXT, "~").await?)]))
    };
    instance.contexts.get_or_try_init(set_up).await
}

async fn interpreter(instance: &Instance, id: &str, cwd: &str) -> io::Result<Arc<Interpreter>> {
    let (file, mut text) = (instance.sandbox.open(&format!("{SPEC_DIRECTORY}/kernel.json")).await?, Vec::new());
    file.take(1 << 20).read_to_end(&mut text).await?;
    let Spec { argv } = serde_json::from_slice(&text)?;
    let argv = argv.iter().map(|word| word.replace("{connection_file}", &format!("kernel-{id}.json")));
    Ok(Interpreter::started_by(instance.sandbox.clone(), cwd, argv.collect()))
}

async fn find(instance: &Instance, id: &str) -> Result<Arc<Interpreter>, Error> {
    let found = contexts(instance).await?.lock().iter().find(|(own, _)| own == id).map(|(_, it)| it.clone());
    Ok(found.ok_or_else(|| Failure::not_found(format!("context {id} not found")))?)
}

fn require_python(language: Option<&str>) -> Result<(), Failure> {
    match language {
        Some(other) if !other.eq_ignore_ascii_case("python") => {
            Err(Failure::unsupported(format!("the language '{other}': it runs Python only")))
        }
        _ => Ok(()),
    }
}

fn summary((id, context): &(String, Arc<Interpreter>)) -> Value {
    json!({"id": id, "language": "python", "cwd": context.cwd()})
}

fn describe(event: CodeEvent) -> Value {
    let now = Utc::now().timestamp_nanos_opt();
    match event {
        CodeEvent::Started { count } => json!({"type": "number_of_executions", "execution_count": count}),
        CodeEvent::Stdout { text } => json!({"type": "stdout", "text": text, "timestamp": now}),
        CodeEvent::Stderr { text } => json!({"type": "stderr", "text": text, "timestamp": now}),
        CodeEvent::Result { mut formats } => {
            formats.extend([("type".into(), "result".into()), ("is_main_result".into(), true.into())]);
            formats.into()
        }
        CodeEvent::Error { name, value, traceback } => {
            json!({"type": "error", "name": name, "value": value, "traceback": traceback})
        }
        CodeEvent::Done => json!({"type": "end_of_execution"}),
    }
}
