//! The gateway's own calls, put together from the routes of an adapter file.

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde_json::{Value, json};

use super::Declared;
use super::definition::{Action, Route, Sandboxes, Upload};
use super::place::{Place, Side};
use super::reading::Reading;
use crate::internal_calls::{done_or_gone, fresh_name, unsupported};
use crate::wire::json::{self, Object, succeeded};
use crate::wire::{Request, empty, encode, full, multipart, outbound};
use crate::{Client, InternalCalls, Ran, Refusal};

#[async_trait]
impl InternalCalls for Declared {
    async fn create(&self, client: &dyn Client, template: Option<&str>, ttl_seconds: u32) -> Result<String, Refusal> {
        match self.0.sandboxes {
            Sandboxes::Created => {}
            Sandboxes::Named => return Ok(fresh_name()),
            // It would belong to whoever made the first call.
            Sandboxes::One => return Err(unsupported("make a second sandbox")),
        }
        let mut call = self.last_route(Action::CreateSandbox, "", "create a sandbox", |_| true)?;
        call.put("ttl_seconds", ttl_seconds.into());
        template.into_iter().for_each(|template| call.put("template", template.into()));
        let made = json::object(&succeeded(client.call(self.request(&call)?).await?).await?)?;
        let id = call.route.fields.get("sandbox").and_then(|place| place.find(&made)?.as_str());
        id.map(str::to_owned).ok_or_else(|| Refusal::failed("the provider's reply names no sandbox"))
    }

    async fn exec(&self, client: &dyn Client, sandbox: &str, line: &str) -> Result<Ran, Refusal> {
        let mut call =
            self.last_route(Action::Exec, sandbox, "run a command", |route| route.fields.contains_key("stdout"))?;
        let forms = [
            ("line", json!(line)),
            ("argv", json!(["sh", "-c", line])),
            ("program", json!("sh")),
            ("args", json!(["-c", line])),
        ];
        forms.into_iter().for_each(|(field, value)| call.put(field, value));
        let reply = succeeded(client.call(self.request(&call)?).await?).await?;
        Ok(ran(&call.route, &String::from_utf8_lossy(&reply)))
    }

    fn scratch_directory(&self) -> &str {
        ""
    }

    async fn read_file(&self, client: &dyn Client, sandbox: &str, path: &str) -> Result<Bytes, Refusal> {
        let mut call = self.last_route(Action::ReadFile, sandbox, "read a file", |route| route.path.is_none())?;
        call.put("path", path.into());
        succeeded(client.call(self.request(&call)?).await?).await
    }

    async fn write_file(&self, client: &dyn Client, sandbox: &str, path: &str, content: Bytes) -> Result<(), Refusal> {
        let takes_one =
            |route: &Route| route.path.is_none() && matches!(route.upload, Some(Upload::Raw | Upload::Multipart));
        let mut call = self.last_route(Action::WriteFile, sandbox, "write a file", takes_one)?;
        call.put("path", path.into());
        call.put("base", self.0.home.as_str().into());
        let mut request = self.request(&call)?;
        match call.route.upload {
            Some(Upload::Multipart) => multipart::attach(&mut request, path, &content)?,
            _ => *request.body_mut() = full(content),
        }
        succeeded(client.call(request).await?).await.map(drop)
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        self.about(client, Action::Inspect, sandbox).await.unwrap_or(Ok(()))
    }

    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let none = || Err(Refusal::invalid("the adapter has no deleteSandbox route that ends with the sandbox's id"));
        self.about(client, Action::DeleteSandbox, sandbox).await.unwrap_or_else(none)
    }

    async fn delete_examined(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let call = self.last_route(Action::DeleteSandbox, sandbox, "delete a sandbox", |_| true)?;
        succeeded(client.call(self.request(&call)?).await?).await.map(drop)
    }
}

impl Declared {
    /// Sends the route with this action whose path is the sandbox's own. `None` if there is no such route.
    async fn about(&self, client: &dyn Client, action: Action, sandbox: &str) -> Option<Result<(), Refusal>> {
        let route = self.1.iter().find(|route| route.action == action && route.is_the_sandbox())?;
        let (method, path) = route.method_and_path();
        let path = format!("/providers/{}{}/{}", self.0.kind, path.rsplit_once('/')?.0, encode(sandbox));
        Some(done_or_gone(client, method.parse().ok()?, &path).await)
    }

    /// A call about the sandbox, by the last route that has this action and fits.
    fn last_route(
        &self,
        action: Action,
        sandbox: &str,
        what: &str,
        fits: impl Fn(&Route) -> bool,
    ) -> Result<Reading, Refusal> {
        let route = self.1.iter().rfind(|route| route.action == action && fits(route));
        let mut call = route
            .and_then(|route| Reading::blank(route.clone(), &self.0.own_query))
            .ok_or_else(|| unsupported(what))?;
        call.put("sandbox", sandbox.into());
        Ok(call)
    }

    fn request(&self, call: &Reading) -> Result<Request, Refusal> {
        let body = if call.body.is_empty() { empty() } else { json::body(&call.body) };
        outbound(call.method.clone(), format!("/providers/{}", self.0.kind), &call.path_and_query(), body)
    }
}

/// Reads a whole reply: one JSON object, JSON lines, or server-sent events.
fn ran(route: &Route, reply: &str) -> Ran {
    let is_whole = serde_json::from_str::<Object>(reply).is_ok();
    let lines: Vec<_> = if is_whole { vec![reply] } else { reply.lines().collect() };
    let (mut ran, mut event) = (Ran::default(), "");
    for line in lines {
        event = line.strip_prefix("event:").map_or(event, str::trim);
        let data = line.strip_prefix("data:").map(str::trim);
        let object: Object = serde_json::from_str(data.unwrap_or(line)).unwrap_or_default();
        let text = |place: &Place| match place.side {
            Side::Event => BASE64_STANDARD.decode(data.filter(|_| event == place.name)?).ok(),
            _ => Some(place.find(&object)?.as_str()?.into()),
        };
        for (name, output) in [("stdout", &mut ran.stdout), ("stderr", &mut ran.stderr)] {
            output.push_str(&String::from_utf8_lossy(&route.fields.get(name).and_then(text).unwrap_or_default()));
        }
        let code = route.fields.get("exit_code").and_then(|place| place.find(&object)).and_then(Value::as_i64);
        ran.exit_code = code.map_or(ran.exit_code, |code| code as i32);
    }
    ran
}
