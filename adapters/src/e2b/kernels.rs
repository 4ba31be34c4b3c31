//! The code interpreter under the guard. Jupyter is made to start each kernel through the guard, and code runs only in a
//! kernel that is found to have been started so. The template's own were running before, so they are replaced.

use http::Method;
use sandgate_guard_protocol::{Installed, LAUNCH_VARIABLE};
use serde_json::{Value, json};

use super::E2b;
use super::port::Port;
use crate::drivers::exec::Env;
use crate::drivers::guard;
use crate::wire::json::{self, succeeded, text_at};
use crate::wire::{Response, empty, encode};
use crate::{Inside, Link, Refusal};

/// What is kept with the sandbox for a guarded kernel: whether it is its language's default, or the agent's own context.
const DEFAULT: &str = "default";
const OWN: &str = "own";

pub struct Kernels<'a> {
    link: &'a dyn Link,
    port: &'a Port,
    installed: Installed,
    launch: String,
    inert: Env,
}

/// Where Jupyter looks first for a kernel's spec. It runs as root, in a sandbox that has one.
pub fn spec_directory(home: &str) -> String {
    format!("{}/.local/share/jupyter/kernels", home.trim_end_matches('/'))
}

impl<'a> Kernels<'a> {
    /// `None` if the call has no guard.
    pub fn of(link: &'a dyn Link, port: &'a Port) -> Option<Self> {
        let guard = link.exec().guard()?;
        let (launch, inert) = (json!(guard.launch).to_string(), guard::inert(guard.env.keys()));
        Some(Self { link, port, installed: guard.installed?, launch, inert })
    }

    /// Has the guarded kernels ask and report for this call, and refuses a context that is not one of them.
    pub async fn check(&self, context: &str) -> Result<(), Refusal> {
        if self.take_over().await?.iter().any(|id| id == context) || self.role(context).is_some() {
            return Ok(());
        }
        Err(Refusal::forbidden(
            "that context's kernel is not under the guard. Create a new context. If this one is new, the template keeps \
             its kernel specs where the guard does not look",
        ))
    }

    /// To be called before the agent's own context is made, so that no run takes it for a default.
    pub async fn prepare(&self) -> Result<(), Refusal> {
        self.replace_unguarded().await.map(drop)
    }

    pub async fn adopt(&self, context: &str) -> Result<(), Refusal> {
        self.adopt_as(context, OWN).await
    }

    /// The context for code that names none. `is_stale` says that the one last given is gone.
    pub async fn default_context(&self, language: &str, is_stale: bool) -> Result<String, Refusal> {
        let key = format!("default-context:{language}");
        if let Some(known) = self.link.sandboxes().secret(&key).filter(|_| !is_stale) {
            return self.take_over().await.map(|_| known);
        }
        // A fork has its parent's kernels, and of two runs that each make one, both take the first.
        let first = async || {
            let is_default = |context: &&Value| {
                text_at(context, "/language") == language && self.role(text_at(context, "/id")).as_deref() != Some(OWN)
            };
            let contexts = self.replace_unguarded().await?;
            Ok::<_, Refusal>(contexts.iter().find(is_default).map(|context| text_at(context, "/id").to_owned()))
        };
        let id = match first().await? {
            Some(id) => id,
            None => {
                let made = self.send(Method::POST, "/contexts", Some(json!({"language": language}))).await?;
                let made = text_at(&json::answer(made).await?, "/id").to_owned();
                self.adopt_as(&made, DEFAULT).await?;
                first().await?.unwrap_or(made)
            }
        };
        self.link.sandboxes().store_secrets([(key, id.clone())].into()).await.map(|()| id)
    }

    async fn adopt_as(&self, context: &str, role: &str) -> Result<(), Refusal> {
        self.check(context).await?;
        self.link.sandboxes().store_secrets([(format!("kernel:{context}"), role.into())].into()).await
    }

    fn role(&self, context: &str) -> Option<String> {
        self.link.sandboxes().secret(&format!("kernel:{context}"))
    }

    /// Returns the contexts that are left, oldest first.
    async fn replace_unguarded(&self) -> Result<Vec<Value>, Refusal> {
        let listed = json::answer(self.send(Method::GET, "/contexts", None).await?).await?;
        let (guarded, mut left) = (self.take_over().await?, Vec::new());
        for context in listed.as_array().into_iter().flatten() {
            let id = text_at(context, "/id");
            if guarded.iter().any(|it| it == id) || self.role(id).is_some() {
                left.push(context.clone());
                continue;
            }
            let deleted = self.send(Method::DELETE, &format!("/contexts/{}", encode(id)), None).await?;
            // Another run may be deleting it too.
            if !deleted.status().is_server_error() && deleted.status() != http::StatusCode::NOT_FOUND {
                succeeded(deleted).await?;
            }
        }
        Ok(left)
    }

    /// Returns the ids of the guarded kernels that are running.
    async fn take_over(&self) -> Result<Vec<String>, Refusal> {
        let Installed { path, user, home, .. } = &self.installed;
        let specs = spec_directory(if user.is_some() { "/root" } else { home });
        let mut env = self.inert.clone();
        env.insert(LAUNCH_VARIABLE.to_owned(), self.launch.clone());
        let inside = Inside { link: self.link, sandbox: &self.port.sandbox, call: self.link.audit_id(), env };
        guard::report(&E2b, &inside, vec![path.clone(), "kernels".into(), specs]).await
    }

    async fn send(&self, method: Method, path: &str, body: Option<Value>) -> Result<Response, Refusal> {
        let (mut head, ()) = http::Request::new(()).into_parts();
        head.method = method;
        head.headers.insert("content-type", json::CONTENT_TYPE);
        self.link.send(self.port.request(self.link, &head, path, body.as_ref().map_or_else(empty, json::body))?).await
    }
}
