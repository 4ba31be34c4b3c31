//! The gateway's own calls, worded as Google's SDK words them. It makes shell sandboxes, since code has no network.

use async_trait::async_trait;
use http::Method;
use serde_json::{Value, json};

use super::{Google, KIND, SANDBOXES, VERSION, create, execute, id_of};
use crate::internal_calls::{done_or_gone, fetch, fresh_name};
use crate::wire::encode;
use crate::wire::json::text_at;
use crate::{Client, InternalCalls, Ran, Refusal};

#[async_trait]
impl InternalCalls for Google {
    async fn create(&self, client: &dyn Client, template: Option<&str>, ttl_seconds: u32) -> Result<String, Refusal> {
        let body = json!({
            "displayName": fresh_name(),
            "spec": {"shellEnvironment": {}},
            "sandboxEnvironmentTemplate": template.unwrap_or(create::SHELL),
            "ttl": format!("{ttl_seconds}s"),
        });
        let operation = fetch(client, Method::POST, &collection(), body).await?;
        let id = operation.get("response").and_then(id_of).map(str::to_owned);
        id.ok_or_else(|| Refusal::failed("the provider's reply names no sandbox"))
    }

    async fn exec(&self, client: &dyn Client, sandbox: &str, line: &str) -> Result<Ran, Refusal> {
        let inputs = json!({"inputs": execute::bash_inputs(&json!({"command": line}))});
        let result = execute::result(&fetch(client, Method::POST, &(route(sandbox) + ":execute"), inputs).await?);
        let exit_code = result.get("returncode").and_then(Value::as_i64).unwrap_or(-1);
        Ok(Ran::of(exit_code, text_at(&result, "/stdout").as_bytes(), text_at(&result, "/stderr").as_bytes()))
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::GET, &route(sandbox)).await
    }

    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::DELETE, &route(sandbox)).await
    }
}

fn collection() -> String {
    format!("/providers/{KIND}/{VERSION}/reasoningEngines/any/{SANDBOXES}")
}

fn route(sandbox: &str) -> String {
    format!("{}/{}", collection(), encode(sandbox))
}
