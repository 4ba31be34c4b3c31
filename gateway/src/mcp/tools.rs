//! Each tool is an internal call in the caller's name, so it is decided and recorded as the provider's SDK would be.

use std::num::NonZeroU32;
use std::sync::{Arc, LazyLock};

use sandgate_adapters::wire::json::{self, Object};
use sandgate_adapters::{Adapter, Ran, Refusal};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::pipeline::{CallContext, Gateway, InternalClient, Trial};

const USUAL_TTL: u32 = 900;
/// The most of one output or file that a model is given.
const LONGEST: usize = 100_000;

static TOOLS: LazyLock<Vec<Value>> =
    LazyLock::new(|| serde_json::from_str(include_str!("tools.json")).unwrap_or_default());

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Tool {
    CreateSandbox { provider: Option<String>, template: Option<String>, ttl_seconds: Option<NonZeroU32> },
    Exec { sandbox: String, command: String },
    ReadFile { sandbox: String, path: String },
    WriteFile { sandbox: String, path: String, content: String },
    DeleteSandbox { sandbox: String },
    CheckCommand(Trial),
    ListRights {},
}

pub fn list() -> &'static [Value] {
    &TOOLS
}

pub fn exists(name: &str) -> bool {
    TOOLS.iter().any(|tool| tool.get("name").is_some_and(|known| known == name))
}

/// A refusal is a result, so that the model reads it.
pub async fn call(gateway: &Gateway, caller: CallContext, name: &str, arguments: Object) -> Value {
    let done =
        async { run(gateway, caller, json::convert(Object::from_iter([(name.to_owned(), arguments.into())]))?).await };
    let done = done.await;
    let is_error = done.is_err();
    json!({"content": [{"type": "text", "text": done.unwrap_or_else(|refusal| refusal.for_agent())}], "isError": is_error})
}

async fn run(gateway: &Gateway, caller: CallContext, tool: Tool) -> Result<String, Refusal> {
    let adapter = match &tool {
        Tool::CreateSandbox { provider, .. } => for_new(gateway, &caller, provider.as_deref())?,
        Tool::Exec { sandbox, .. }
        | Tool::ReadFile { sandbox, .. }
        | Tool::WriteFile { sandbox, .. }
        | Tool::DeleteSandbox { sandbox } => of_sandbox(caller.clone(), sandbox).await?,
        Tool::CheckCommand(_) | Tool::ListRights {} => caller.adapter(),
    };
    let client = InternalClient::for_caller(caller.clone(), adapter.clone());
    match tool {
        Tool::CreateSandbox { template, ttl_seconds, .. } => {
            let id = adapter.create(&client, template.as_deref(), ttl_seconds.map_or(USUAL_TTL, u32::from)).await?;
            Ok(json!({"sandbox": id}).to_string())
        }
        Tool::Exec { sandbox, command } => {
            let Ran { exit_code, stdout, stderr } = adapter.exec(&client, &sandbox, &command).await?;
            Ok(json!(Ran { exit_code, stdout: shortened(stdout), stderr: shortened(stderr) }).to_string())
        }
        Tool::ReadFile { sandbox, path } => {
            let text = String::from_utf8(adapter.read_file(&client, &sandbox, &path).await?.into());
            text.map(shortened).map_err(|_| Refusal::invalid("the file is not UTF-8 text; use exec to look at it"))
        }
        Tool::WriteFile { sandbox, path, content } => {
            adapter.write_file(&client, &sandbox, &path, content.into()).await.map(|()| "Written.".into())
        }
        Tool::DeleteSandbox { sandbox } => adapter.delete(&client, &sandbox).await.map(|()| "Deleted.".into()),
        Tool::CheckCommand(trial) => caller.try_line(trial).await.map(|answer| answer.to_string()),
        Tool::ListRights {} => caller.rights().await.map(|answer| answer.to_string()),
    }
}

/// With no kind named, that of the first account which the agent may use and which can make sandboxes.
fn for_new(gateway: &Gateway, caller: &CallContext, kind: Option<&str>) -> Result<Arc<dyn Adapter>, Refusal> {
    let (providers, agent) = (&gateway.providers, caller.caller());
    let usable = |adapter: &&Arc<dyn Adapter>| {
        let own = adapter.describe().kind;
        adapter.can_create()
            && kind.is_none_or(|kind| kind.eq_ignore_ascii_case(own))
            && providers.for_agent(own, agent).is_ok()
    };
    let found = providers.all().map(|provider| &provider.adapter).find(usable).cloned();
    found.ok_or_else(|| Refusal::forbidden("this gateway has no such provider for this agent"))
}

async fn of_sandbox(mut caller: CallContext, id: &str) -> Result<Arc<dyn Adapter>, Refusal> {
    caller.select_anywhere(id).await.map(|()| caller.adapter())
}

fn shortened(mut text: String) -> String {
    let left_out = text.split_off(text.floor_char_boundary(LONGEST)).len();
    if left_out == 0 { text } else { format!("{text}\n[{left_out} more bytes are left out]") }
}
