//! How a request reaches Daytona: the control plane or a sandbox's toolbox, in either generation of the API.

use async_trait::async_trait;
use http::{HeaderMap, Method};
use sandgate_policies::Operation;
use serde_json::{Value, json};

use super::{DEFAULT_API_URL, PREFIX, TOOLBOX, guest};
use crate::drivers::exec::{self, CommandForm, Execution, Launch};
use crate::drivers::paths::{Directories, Start};
use crate::wire::rest::{JsonApi, JsonRequest};
use crate::wire::{Body, Request, copy_headers, encode, header, scoped, secret_header};
use crate::{Account, Kind, Link, Refusal, Site};

const DEFAULT_V0_API_URL: &str = "https://app.daytona.io/api";
/// The filters that the SDKs send once for each value.
const LIST_FILTERS: [&str; 6] = ["states", "snapshots", "regionIds", "sandboxClasses", "severities", "metricNames"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Generation {
    V0,
    V2,
}

pub type DaytonaRequest = JsonRequest<Endpoint>;

#[derive(Clone)]
pub struct Endpoint {
    pub generation: Generation,
    /// The sandbox whose toolbox it is. `None` is the control plane.
    pub toolbox: Option<String>,
}

impl Generation {
    pub fn named(api: &str) -> Self {
        if api == "v0" { Self::V0 } else { Self::V2 }
    }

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
    pub fn api_url(self, account: &Account) -> &str {
        match (self, account.options.get("v0_api_url")) {
            (Self::V0, Some(url)) => url,
            (Self::V0, None) if account.api_url.as_str().trim_end_matches('/') == DEFAULT_API_URL => DEFAULT_V0_API_URL,
            _ => account.api_url.as_str(),
        }
    }

    /// A control request of the gateway's own.
    pub fn internal(self, method: Method, path: &[&str]) -> DaytonaRequest {
        JsonRequest::internal_to(Endpoint { generation: self, toolbox: None }, method, path)
    }

    /// The same, about one sandbox.
    pub fn about(self, method: Method, sandbox: &str, rest: &[&str]) -> DaytonaRequest {
        self.internal(method, &[&[self.pick("sandbox", "sandboxes"), sandbox], rest].concat())
    }

    /// A credential goes to a URL from a reply only over TLS, unless the API itself has none.
    pub fn check_url(self, link: &dyn Link, url: &str) -> Result<(), Refusal> {
        if url.starts_with("https://") || self.api_url(link.account()).starts_with("http://") {
            return Ok(());
        }
        Err(Refusal::failed("Daytona gave an address for this sandbox that is not https"))
    }
}

impl Endpoint {
    /// With the body, which is still to be read.
    pub fn parse(self, path: &str, request: Request) -> Result<(DaytonaRequest, Body), Refusal> {
        let (head, body) = request.into_parts();
        Ok((JsonRequest::parse(self, head, path.strip_suffix('/').unwrap_or(path))?, body))
    }
}

impl JsonApi for Endpoint {
    /// The colon of `/processes:kill` is part of its route.
    const HAS_PLAIN_COLONS: bool = true;
    const TAKES_BODY_WITH_ANY_METHOD: bool = true;
    const REPLY_HEADERS: &[&str] = &["x-ratelimit-", "retry-after-"];

    fn list_parameters(&self) -> &[&str] {
        if self.toolbox.is_none() { &LIST_FILTERS } else { &[] }
    }

    fn base_url(&self, link: &dyn Link) -> Result<String, Refusal> {
        let Some(id) = &self.toolbox else { return Ok(self.generation.api_url(link.account()).to_owned()) };
        let base =
            link.account().sandbox_url.as_ref().map(ToString::to_string).or_else(|| link.sandboxes().secret(TOOLBOX));
        let base =
            base.ok_or_else(|| Refusal::unavailable("Daytona has not said yet where this sandbox's toolbox is"))?;
        self.generation.check_url(link, &base)?;
        let id = encode(id).to_string();
        Ok(match base.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?.1))) {
            Some((before, after)) => format!("{before}{id}{after}"),
            None => format!("{}/{id}", base.trim_end_matches('/')),
        })
    }

    fn add_headers(request: &DaytonaRequest, link: &dyn Link, headers: &mut HeaderMap) -> Result<(), Refusal> {
        let harmless =
            ["accept", "user-agent", "if-match", "last-event-id", "range", "x-daytona-sdk-version", "x-daytona-source"];
        copy_headers(&request.head.headers, headers, &harmless);
        secret_header(headers, "authorization", &format!("Bearer {}", link.api_key().secret))?;
        if let Some(key) = header(&request.head.headers, "idempotency-key")? {
            secret_header(headers, "idempotency-key", &scoped(link.agent(), key))?;
        }
        // The region that was decided on is the body's.
        if let Some(region) = request.body.get("region_id").and_then(Value::as_str) {
            secret_header(headers, "x-daytona-region", region)?;
        }
        Ok(())
    }
}

#[async_trait]
impl Directories for Endpoint {
    async fn ask(&self, link: &dyn Link, start: Start, _: Option<&str>) -> Result<String, Refusal> {
        let route = match start {
            Start::Home => "user-home-dir",
            Start::WorkingDirectory => "work-dir",
        };
        let reply = JsonRequest::internal_to(self.clone(), Method::GET, &[route]).fetch(link).await?;
        Ok(text_in(&reply, "dir").unwrap_or_default().to_owned())
    }
}

impl DaytonaRequest {
    pub fn generation(&self) -> Generation {
        self.api.generation
    }

    pub fn route(&self) -> String {
        format!("{} /{}", self.head.method, self.path.join("/"))
    }

    pub fn manage_provider(&self) -> Operation {
        crate::account_wide(&self.route())
    }

    /// Launches the exec of a request that has its variables in the field `env_field`, and writes them back.
    pub fn launch<C: CommandForm>(
        &mut self,
        link: &dyn Link,
        command: C,
        env_field: &str,
    ) -> Result<Launch<C>, Refusal> {
        let launch = exec::launch(link, command, self.get_or_default(env_field)?);
        if !launch.env.is_empty() {
            self.set(env_field, json!(launch.env));
        }
        Ok(launch)
    }

    /// The same for a v0 request that has the daemon start a shell of its own choosing.
    pub fn launch_shell(&mut self, link: &dyn Link, is_terminal: bool) -> Result<Execution, Refusal> {
        let Launch { env, exec, .. } = guest::launch_shell(link, self.get_or_default("envs")?, is_terminal)?;
        if !env.is_empty() {
            self.set("envs", json!(env));
        }
        Ok(exec)
    }
}

pub fn text_in<'a>(value: &'a Value, name: &str) -> Option<&'a str> {
    value.get(name)?.as_str()
}
