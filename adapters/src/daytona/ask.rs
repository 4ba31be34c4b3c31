//! A request as the gateway has read it, from which the one to Daytona is built.

use std::collections::BTreeMap;

use http::Method;
use http::request::Parts;
use sandgate_policies::Operation;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{DEFAULT_API_URL, PREFIX, TOOLBOX};
use crate::wire::json::{self, Object, Reply, field};
use crate::wire::{
    Body, Query, Request, Response, copy_headers, empty, encode, header, outbound, read, relay, scoped, secret_header,
    segments,
};
use crate::{Account, Call, Intent, Kind, Link, Refusal, Site};

const DEFAULT_V0_API_URL: &str = "https://app.daytona.io/api";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Generation {
    V0,
    V2,
}

#[derive(Clone)]
pub struct Ask {
    pub generation: Generation,
    /// The sandbox whose toolbox this is for. `None` is the control plane.
    pub toolbox: Option<String>,
    pub head: Parts,
    pub path: Vec<String>,
    pub query: Query,
    pub body: Object,
}

impl Generation {
    /// The generation that a path is under, and the rest of the path.
    pub fn of(path: &str) -> Option<(Self, &str)> {
        match path.strip_prefix(PREFIX)?.strip_prefix('/')?.split_once('/')? {
            ("v0", rest) => Some((Self::V0, rest)),
            ("v2", rest) => Some((Self::V2, rest)),
            _ => None,
        }
    }

    /// A v0 sandbox's id is a UUID.
    pub fn of_sandbox(id: &str) -> Self {
        if uuid::Uuid::try_parse(id).is_ok() { Self::V0 } else { Self::V2 }
    }

    /// One generation's routes could mean something else to the other's daemon, and its 404 would prove nothing.
    pub fn check(self, sandbox: &str) -> Result<(), Refusal> {
        if Self::of_sandbox(sandbox) == self {
            return Ok(());
        }
        Err(Refusal::new(Kind::NotFound, "that sandbox belongs to the other generation of Daytona's API"))
    }

    pub fn pick<T>(self, v0: T, v2: T) -> T {
        if self == Self::V0 { v0 } else { v2 }
    }

    /// Where the gateway serves it.
    pub fn url(self, site: &Site) -> String {
        format!("{}{PREFIX}/{}", site.url, self.pick("v0", "v2"))
    }

    /// Where Daytona serves it. An API URL of the operator's own is taken to serve both.
    fn api_url(self, account: &Account) -> &str {
        match (self, account.options.get("v0_api_url")) {
            (Self::V0, Some(url)) => url,
            (Self::V0, None) if account.api_url.as_str().trim_end_matches('/') == DEFAULT_API_URL => DEFAULT_V0_API_URL,
            _ => account.api_url.as_str(),
        }
    }

    /// A control request of the gateway's own about one sandbox.
    pub fn about(self, method: Method, sandbox: &str, rest: &[&str]) -> Ask {
        Ask::own(self, method, &[&[self.pick("sandbox", "sandboxes"), sandbox], rest].concat())
    }
}

impl Ask {
    pub fn new(
        generation: Generation,
        toolbox: Option<String>,
        path: &str,
        request: Request,
    ) -> Result<(Self, Body), Refusal> {
        let (head, body) = request.into_parts();
        let (path, query) = (segments(path.strip_suffix('/').unwrap_or(path))?, Query::parse(&head.uri)?);
        Ok((Self { generation, toolbox, head, path, query, body: Object::new() }, body))
    }

    /// A control request of the gateway's own.
    pub fn own(generation: Generation, method: Method, path: &[&str]) -> Self {
        let (mut head, ()) = http::Request::new(()).into_parts();
        head.method = method;
        let path = path.iter().map(ToString::to_string).collect();
        Self { generation, toolbox: None, head, path, query: Query::default(), body: Object::new() }
    }

    pub async fn read(mut self, body: Body) -> Result<Self, Refusal> {
        self.body = json::object(&read(&self.head.headers, body).await?)?;
        Ok(self)
    }

    /// Refuses any other name in the query or the body. The daemon may read `Command` as `command`.
    pub fn only(&self, query: &[&str], body: &[&str]) -> Result<(), Refusal> {
        self.query.clone().only(query)?;
        match self.body.keys().find(|name| !body.contains(&name.as_str())) {
            Some(name) => Err(Refusal::invalid(format!("the field {name:.50} is unknown to this gateway"))),
            None => Ok(()),
        }
    }

    pub fn get<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, Refusal> {
        Ok(field(&self.body, name)?.unwrap_or_default())
    }

    /// A text field, unless it is absent or empty.
    pub fn text(&self, name: &str) -> Result<Option<String>, Refusal> {
        Ok(field::<String>(&self.body, name)?.filter(|text| !text.is_empty()))
    }

    /// Adds to the variables in the field `name`.
    pub fn add_env(&mut self, name: &str, more: BTreeMap<String, String>) -> Result<(), Refusal> {
        if !more.is_empty() {
            let env: BTreeMap<String, String> = self.get(name)?;
            self.body.insert(name.to_owned(), env.into_iter().chain(more).collect());
        }
        Ok(())
    }

    pub fn unknown(&self) -> Refusal {
        Refusal::unknown_route(&self.head.method, self.head.uri.path())
    }

    pub fn manage_provider(&self) -> Operation {
        Operation::ManageProvider { route: format!("{} /{}", self.head.method, self.path.join("/")) }
    }

    /// A call whose reply has nothing to hide.
    pub fn relayed(self, intent: impl Into<Intent>) -> Call {
        Call::new(intent, async move |link| self.send(&*link).await)
    }

    pub async fn send(&self, link: &dyn Link) -> Result<Response, Refusal> {
        let has_body = !self.body.is_empty() || ![Method::GET, Method::DELETE].contains(&self.head.method);
        let mut request = self.request(link, if has_body { json::body(&self.body) } else { empty() })?;
        if has_body {
            request.headers_mut().insert("content-type", json::CONTENT_TYPE);
        }
        Ok(relay(link.send(request).await?, &[]))
    }

    /// Sends it, and lets `edit` change a successful reply.
    pub async fn rewrite(
        &self,
        link: &dyn Link,
        edit: impl AsyncFnOnce(&mut Value) -> Result<(), Refusal>,
    ) -> Result<Response, Refusal> {
        let mut reply = Reply::open(self.send(link).await?, &[]).await?;
        if let Some(value) = &mut reply.value {
            edit(value).await?;
        }
        Ok(reply.close())
    }

    pub fn request(&self, link: &dyn Link, body: Body) -> Result<Request, Refusal> {
        // The colon of `/processes:kill` is part of its route.
        let part = |part: &String| format!("/{}", encode(part)).replace("%3A", ":");
        let path = format!("{}{}", self.path.iter().map(part).collect::<String>(), self.query);
        let mut request = outbound(self.head.method.clone(), self.base(link)?, &path, body)?;
        let headers = request.headers_mut();
        let harmless =
            ["accept", "user-agent", "if-match", "last-event-id", "range", "x-daytona-sdk-version", "x-daytona-source"];
        copy_headers(&self.head.headers, headers, &harmless);
        secret_header(headers, "authorization", &format!("Bearer {}", link.api_key().secret))?;
        if let Some(key) = header(&self.head.headers, "idempotency-key")? {
            secret_header(headers, "idempotency-key", &scoped(link.agent(), key))?;
        }
        // The region that was decided on is the body's.
        if let Some(region) = self.body.get("region_id").and_then(Value::as_str) {
            secret_header(headers, "x-daytona-region", region)?;
        }
        Ok(request)
    }

    fn base(&self, link: &dyn Link) -> Result<String, Refusal> {
        let Some(id) = &self.toolbox else { return Ok(self.generation.api_url(link.account()).to_owned()) };
        let base =
            link.account().sandbox_url.as_ref().map(ToString::to_string).or_else(|| link.sandboxes().secret(TOOLBOX));
        let base =
            base.ok_or_else(|| Refusal::unavailable("Daytona has not said yet where this sandbox's toolbox is"))?;
        self.check_url(link, &base)?;
        let id = encode(id).to_string();
        Ok(match base.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?.1))) {
            Some((before, after)) => format!("{before}{id}{after}"),
            None => format!("{}/{id}", base.trim_end_matches('/')),
        })
    }

    /// A credential goes to a URL from a reply only over TLS, unless the API itself has none.
    pub fn check_url(&self, link: &dyn Link, url: &str) -> Result<(), Refusal> {
        if url.starts_with("https://") || self.generation.api_url(link.account()).starts_with("http://") {
            return Ok(());
        }
        Err(Refusal::failed("Daytona gave an address for this sandbox that is not https"))
    }
}

pub fn text_in<'a>(value: &'a Value, name: &str) -> Option<&'a str> {
    value.get(name)?.as_str()
}
