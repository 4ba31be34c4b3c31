//! What a provider's folder implements.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::request::Parts;
use sandgate_policies::Operation;

use crate::wire::{Request, Response};
use crate::{Account, Caller, Guest, InternalCalls, Link, Network, Refusal, RefusedRun, Site};

#[async_trait]
pub trait Adapter: InternalCalls + Send + Sync {
    fn describe(&self) -> Description<'_>;

    /// Refuses options that have a value which the adapter does not know.
    fn check_options(&self, _: &Account) -> Result<(), Refusal> {
        Ok(())
    }

    /// Refuses as any create in that API would be refused, if the sandbox were to have these rules.
    fn check_create(&self, _api: &str, _: &Network, _: &Account) -> Result<(), Refusal> {
        Ok(())
    }

    /// False if calls end at the gateway, so that an account has no key and no sandboxes to look after.
    fn is_proxied(&self) -> bool {
        true
    }

    /// Set if `api_key` may be a service account's key file: the OAuth scope of the access tokens to get with it.
    fn access_token_scope(&self) -> Option<&str> {
        None
    }

    /// False if an account may have no `api_key`.
    fn needs_key(&self) -> bool {
        self.is_proxied()
    }

    /// `None` if the gateway cannot put the guard in this provider's sandboxes.
    fn guest(&self) -> Option<&dyn Guest> {
        None
    }

    /// The variables that point the provider's SDKs at the gateway, with the token as the agent's identity.
    fn sdk_env(&self, _site: &Site, _token: &str) -> Vec<(String, String)> {
        Vec::new()
    }

    /// `None` if the request is for another provider.
    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised>;

    /// Reads what the call would do. Nothing has been decided yet, and the provider cannot be reached.
    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal>;
}

pub struct Description<'a> {
    /// The config's `kind`, and the provider's name in policies.
    pub kind: &'a str,
    /// Empty if the config has to give one.
    pub default_api_url: &'a str,
    /// The names that `accept_gaps` may hold.
    pub gaps: &'a [&'a str],
    /// The keys that `options` may hold.
    pub options: &'a [&'a str],
}

pub struct Recognised {
    pub credential: Option<Credential>,
    /// Puts a refusal in the shape that makes the SDK raise its usual exception.
    pub render: Box<dyn Fn(&Refusal) -> Response + Send + Sync>,
}

pub enum Credential {
    /// A JWT from the SDK's API-key slot.
    Identity(String),
    /// What the gateway handed out in place of a provider's token, with [`Link::issue_token`].
    Issued { token: String, purpose: &'static str },
    /// The label of a [`Link::issue_link`].
    Link(String),
    /// A URL that was signed with a [`Link::issue_signing_token`]. It may not say which sandbox's.
    Signed { sandbox: Option<String>, purpose: &'static str, is_signed_with: Box<dyn Fn(&str) -> bool + Send + Sync> },
}

pub struct Call {
    pub intent: Intent,
    pub forward: Forward,
    /// For a command or a piece of code: its refusal as a run that failed.
    pub refused_run: Option<RefusedRun>,
}

pub type Forward = Box<dyn FnOnce(Arc<dyn Link>) -> BoxFuture<'static, Result<Response, Refusal>> + Send>;

/// What is decided and recorded. The first operation names the call in the audit log.
#[derive(Default)]
pub struct Intent {
    pub operations: Vec<Operation>,
    /// The gateway adds `sendInput`, and an `exec` for each line that this would make a shell run.
    pub input: Option<Input>,
    /// The network rules as they will be sent to the provider, with credentials left out.
    pub network: Option<serde_json::Value>,
    /// The adapter starts all that the call runs under the guard, if it is given one.
    pub takes_guard: bool,
    /// For a call that resumes or extends a sandbox, in how many seconds the provider will end it.
    pub lives_for: Option<u64>,
}

pub struct Input {
    /// As given to [`crate::ExecHandle::started`].
    pub process: String,
    pub data: Bytes,
    /// The input ends here, which makes a shell run an unfinished line.
    pub eof: bool,
}

impl Call {
    /// `forward` runs only once the intent is allowed and on record.
    pub fn new<F>(intent: impl Into<Intent>, forward: impl FnOnce(Arc<dyn Link>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Response, Refusal>> + Send + 'static,
    {
        Self { intent: intent.into(), forward: Box::new(|link| Box::pin(forward(link))), refused_run: None }
    }

    /// Runs `step` first, once the call is allowed. If that gives a response, the call ends with it.
    pub(crate) fn after<F>(self, step: impl FnOnce(Arc<dyn Link>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Option<Response>, Refusal>> + Send + 'static,
    {
        let call = Self::new(self.intent, async move |link| match step(link.clone()).await? {
            Some(response) => Ok(response),
            None => (self.forward)(link).await,
        });
        Self { refused_run: self.refused_run, ..call }
    }

    /// For a call that launches its command in a form which the guard can be put in front of.
    pub(crate) fn taking_guard(mut self) -> Self {
        self.intent.takes_guard = true;
        self
    }
}

impl From<Operation> for Intent {
    fn from(operation: Operation) -> Self {
        vec![operation].into()
    }
}

impl From<Vec<Operation>> for Intent {
    fn from(operations: Vec<Operation>) -> Self {
        Self { operations, ..Self::default() }
    }
}

impl From<Input> for Intent {
    fn from(input: Input) -> Self {
        Self { input: Some(input), ..Self::default() }
    }
}

pub(crate) fn manage(verb: &str) -> Operation {
    Operation::ManageSandbox { verb: verb.into() }
}

/// For links that lead to these ports with no gateway on the way.
pub(crate) fn publish(ports: Vec<u16>) -> Vec<Operation> {
    let published = (!ports.is_empty()).then(|| manage("publish-port"));
    ports.into_iter().map(|port| Operation::ExposePort { port }).chain(published).collect()
}

pub(crate) fn account_wide(route: &str) -> Operation {
    Operation::ManageProvider { route: route.to_owned(), own: None }
}
