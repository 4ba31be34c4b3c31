//! The code interpreter, and the contexts that it keeps between runs.

use std::collections::BTreeMap;
use std::future::ready;

use http::request::Parts;
use http::{Method, StatusCode};
use sandgate_policies::{Exec, Operation};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::connect::unary;
use super::kernels::Kernels;
use super::port::{Port, TOKEN_GAP};
use crate::drivers::exec::Execution;
use crate::drivers::refused;
use crate::wire::json::{self, Object, Reply, text_at};
use crate::wire::{Body, Response, empty, lines, read, relay, segments, typed};
use crate::{Account, Call, Caller, Intent, Refusal, manage};

/// The option that lists the templates in which E2B's interpreter holds its port.
pub const TEMPLATES: &str = "interpreter_templates";
const STOCK_TEMPLATE: &str = "code-interpreter-v1";
/// In bytes.
const MOST_REASONS: usize = 4096;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Default, Serialize, Deserialize)]
struct Context {
    #[serde(skip_serializing_if = "Option::is_none")]
    language: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

/// The interpreter needs both of a sandbox's real tokens. In any other template, the agent's program could have its port.
pub fn check_template(template: &str, account: &Account) -> Result<(), Refusal> {
    let listed = account.options.get(TEMPLATES).into_iter().flat_map(|list| list.split(',')).map(str::trim);
    if listed.chain([STOCK_TEMPLATE]).any(|known| template.split(':').next() == Some(known) || template == known) {
        return Ok(());
    }
    let risk = format!(
        "options.{TEMPLATES} does not list the template {template:.100}, so any program could be on the interpreter's \
         port, and would get the sandbox's real tokens"
    );
    account.accepts(TOKEN_GAP, &risk)
}

pub async fn decode(port: Port, mut head: Parts, body: Body, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let bytes = read(&head.headers, body).await?;
    head.headers.insert("content-type", json::CONTENT_TYPE);

    let path = segments(head.uri.path())?;
    let (operation, body) = match (head.method.as_str(), path.iter().map(String::as_str).collect::<Vec<_>>().as_slice())
    {
        ("POST", ["execute"]) => return execute(port, head, json::parse(&bytes)?, caller).await,
        ("POST", ["contexts"]) => (manage("create-context"), json::body(&json::parse::<Context>(&bytes)?)),
        ("POST", ["contexts", _, "restart"]) => (manage("restart-context"), empty()),
        ("DELETE", ["contexts", _]) => (manage("delete-context"), empty()),
        ("GET", ["contexts" | "health"]) => (Operation::Inspect, empty()),
        _ => return Err(Refusal::unknown_route(&head.method, head.uri.path())),
    };
    let starts_kernel = head.method == Method::POST;
    let intent = Intent { takes_guard: starts_kernel, ..operation.into() };
    Ok(Call::new(intent, async move |link| {
        let kernels = Kernels::of(&*link, &port);
        match (&kernels, path.get(1)) {
            (Some(kernels), Some(restarted)) => kernels.check(restarted).await?,
            (Some(kernels), None) => kernels.prepare().await?,
            (None, _) => {}
        }
        let reply = unary(&*link, &port, &head, body).await?;
        if path != ["contexts"] {
            return Ok(reply);
        }
        // A run names its context and not its language, so the gateway keeps each context that it sees.
        let mut reply = Reply::open(reply, &[]).await?;
        if let Some((kernels, made)) = kernels.zip(reply.text("/id")) {
            kernels.adopt(made).await?;
        }
        let entry = |context: &mut Object| {
            Some((format!("context:{}", context.get("id")?.as_str()?), serde_json::to_string(context).ok()?))
        };
        let contexts = reply.objects().into_iter().filter_map(entry).collect();
        link.sandboxes().store_secrets(contexts).await?;
        Ok(reply.close())
    }))
}

async fn execute(port: Port, head: Parts, mut run: Execute, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let context = match (&run.context_id, &run.language) {
        (Some(_), Some(_)) => return Err(Refusal::invalid("give a context or a language, not both")),
        (Some(id), None) => match caller.secret(&format!("context:{id}")).await? {
            Some(context) => json::parse(context.as_bytes())?,
            None => return Err(Refusal::invalid("the context is unknown to this gateway; create or list it first")),
        },
        (None, language) => Context { language: language.clone(), cwd: None },
    };
    let language = match context.language.unwrap_or_default().trim().to_lowercase().as_str() {
        "" => "python".to_owned(),
        "js" => "javascript".to_owned(),
        "ts" => "typescript".to_owned(),
        other => other.to_owned(),
    };
    let shell = (language == "bash").then(|| {
        Operation::Exec(Exec {
            cwd: context.cwd,
            env: run.env_vars.clone().unwrap_or_default(),
            ..Exec::line(&run.code)
        })
    });
    let operations =
        [Operation::RunCode { language: language.clone(), code: run.code.clone() }].into_iter().chain(shell);
    let call = Call::new(operations.collect::<Vec<_>>(), async move |link| {
        // The kernel has the guard already, and gets only the proxy's variables.
        let proxy = Execution::of(&*link).proxy_variables();
        if !proxy.is_empty() {
            run.env_vars.get_or_insert_default().extend(proxy);
        }
        let send = async |run: &Execute| link.send(port.request(&*link, &head, "/execute", json::body(run))?).await;
        let reply = match (Kernels::of(&*link, &port), run.context_id.clone()) {
            (None, _) => send(&run).await?,
            (Some(kernels), Some(context)) => {
                kernels.check(&context).await?;
                send(&run).await?
            }
            (Some(kernels), None) => {
                (run.language, run.context_id) = (None, Some(kernels.default_context(&language, false).await?));
                let mut reply = send(&run).await?;
                if reply.status() == StatusCode::NOT_FOUND {
                    run.context_id = Some(kernels.default_context(&language, true).await?);
                    reply = send(&run).await?;
                }
                reply
            }
        };
        Ok(with_reasons_in_error(relay(reply, &[])))
    });
    Ok(call.taking_guard().or_result(|stderr| {
        let error = json!({"type": "error", "name": refused::ERROR_NAME, "value": stderr.trim_end(), "traceback": ""});
        typed("application/json", format!("{error}\n{}\n", json!({"type": "end_of_execution"})))
    }))
}

/// The guard gives its reasons on stderr, and frameworks show the model only the error.
fn with_reasons_in_error(reply: Response) -> Response {
    if !reply.status().is_success() {
        return reply;
    }
    let mut reasons = String::new();
    lines::map(reply, move |line| {
        let has = |word: &[u8]| line.windows(word.len()).any(|part| part == word);
        let is_of_interest = has(b"Sandgate: ") || (!reasons.is_empty() && has(b"error"));
        let mut event: Value =
            if is_of_interest { serde_json::from_slice(&line).unwrap_or_default() } else { Value::Null };
        let kind = text_at(&event, "/type").to_owned();
        if kind == "stderr" && reasons.len() < MOST_REASONS {
            reasons.extend(
                text_at(&event, "/text").lines().filter(|it| it.starts_with("Sandgate: ")).flat_map(|it| ["\n", it]),
            );
        }
        ready(Ok(match event.get_mut("value") {
            Some(Value::String(value)) if kind == "error" => {
                value.push_str(&reasons);
                format!("{event}\n").into()
            }
            _ => line,
        }))
    })
}
