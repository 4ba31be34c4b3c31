//! One port of one sandbox: how a request names it, and how the gateway reaches it.

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::request::Parts;
use http::{HeaderMap, Method};
use sandgate_policies::Operation;
use serde_json::Value;

use super::{ENVD_TOKEN, TRAFFIC_TOKEN};
use crate::drivers::paths::{Directories, Start};
use crate::wire::{Body, Request, copy_headers, empty, header, json, outbound, pass_through, secret_header};
use crate::{Call, Link, Refusal, Site};

pub const ENVD: u16 = 49983;
pub const INTERPRETER: u16 = 49999;
/// E2B's proxies take no header out of a request, so a port's program sees the tokens that opened the way to it.
pub const TOKEN_GAP: &str = "token";

#[derive(Clone, PartialEq)]
pub struct Port {
    pub sandbox: String,
    pub number: u16,
}

impl Port {
    /// From the routing headers, or from a host of the form `<port>-<id>.<domain>`. `None` is the control plane.
    pub fn of(head: &Parts, site: &Site) -> Result<Option<Self>, Refusal> {
        let number = header(&head.headers, "e2b-sandbox-port")?.map(str::parse).transpose();
        let number = number.map_err(|_| Refusal::invalid("the sandbox's port is not a number"))?;
        let sandbox = header(&head.headers, "e2b-sandbox-id")?;
        match Self::in_host(head, site) {
            Some(port) if sandbox.is_some_and(|id| id != port.sandbox) || number.is_some_and(|n| n != port.number) => {
                Err(Refusal::invalid("the host and the routing headers name different sandboxes or ports"))
            }
            Some(port) => Ok(Some(port)),
            None => Ok(sandbox.map(|id| Self { sandbox: id.to_owned(), number: number.unwrap_or(ENVD) })),
        }
    }

    fn in_host(head: &Parts, site: &Site) -> Option<Self> {
        let (number, sandbox) = site.port_in_host(&head.uri, &head.headers)?;
        Some(Self { sandbox: sandbox.to_lowercase(), number })
    }

    /// A request to envd or the interpreter, with the real tokens and those of the agent's headers that are harmless.
    pub fn request(&self, link: &dyn Link, head: &Parts, path_and_query: &str, body: Body) -> Result<Request, Refusal> {
        let mut request = outbound(head.method.clone(), self.base(link)?, path_and_query, body)?;
        let headers = request.headers_mut();
        *headers = self.routing(link)?;
        copy_headers(
            &head.headers,
            headers,
            &["content-type", "accept", "user-agent", "connect-protocol-version", "connect-timeout-ms"],
        );
        if let Some(token) = link.sandboxes().secret(ENVD_TOKEN) {
            secret_header(headers, "x-access-token", &token)?;
        }
        if let Some(user) = user(head)? {
            set_user(headers, &user)?;
        }
        Ok(request)
    }

    /// A request of the gateway's own to envd, as this user or else the default one.
    pub fn own_request(
        &self,
        link: &dyn Link,
        user: Option<&str>,
        path: &str,
        message: Option<Value>,
    ) -> Result<Request, Refusal> {
        let (mut head, ()) = http::Request::new(()).into_parts();
        if message.is_some() {
            head.method = Method::POST;
            head.headers.insert("content-type", json::CONTENT_TYPE);
        }
        user.map(|user| set_user(&mut head.headers, user)).transpose()?;
        self.request(link, &head, path, message.as_ref().map_or_else(empty, json::body))
    }

    /// E2B has no call that opens a port, so each request to one is decided as it arrives.
    pub fn expose(self, request: Request) -> Call {
        Call::new(Operation::ExposePort { port: self.number }, async move |link| {
            let risk = "E2B would hand this port's program the sandbox's real traffic token, which opens its ports with \
                        no gateway on the way";
            link.account().accepts(TOKEN_GAP, risk)?;
            let (base, routing) = (self.base(&*link)?, self.routing(&*link)?);
            let path = request.uri().path_and_query().map_or("/".into(), ToString::to_string);
            let credentials = ["x-api-key", "x-access-token", "e2b-traffic-access-token"];
            pass_through(link, request, (&base, &path), &credentials, routing).await
        })
    }

    fn routing(&self, link: &dyn Link) -> Result<HeaderMap, Refusal> {
        let mut headers = HeaderMap::new();
        headers.insert(
            "e2b-sandbox-id",
            self.sandbox.parse().map_err(|_| Refusal::invalid("the sandbox's id is not valid"))?,
        );
        headers.insert("e2b-sandbox-port", self.number.into());
        if let Some(token) = link.sandboxes().secret(TRAFFIC_TOKEN) {
            secret_header(&mut headers, "e2b-traffic-access-token", &token)?;
        }
        Ok(headers)
    }

    fn base(&self, link: &dyn Link) -> Result<String, Refusal> {
        let account = link.account();
        if let Some(url) = &account.sandbox_url {
            return Ok(url.to_string());
        }
        let domain = link
            .sandboxes()
            .secret("domain")
            .or_else(|| Some(account.api_url.domain()?.strip_prefix("api.")?.to_owned()));
        match domain.as_deref() {
            // One host for every sandbox lets them share connections.
            Some("e2b.app") if self.number == ENVD => Ok("https://sandbox.e2b.app".into()),
            Some(domain) => Ok(format!("https://{}-{}.{domain}", self.number, self.sandbox)),
            None => Err(Refusal::failed(format!("[providers.{}] needs a sandbox_url", account.name))),
        }
    }
}

/// envd starts every relative path at the home in the user's passwd entry.
#[async_trait]
impl Directories for Port {
    async fn ask(&self, link: &dyn Link, _: Start, user: Option<&str>) -> Result<String, Refusal> {
        let stat =
            self.own_request(link, user, "/filesystem.Filesystem/Stat", Some(serde_json::json!({"path": "~"})))?;
        Ok(json::text_at(&json::answer(link.send(stat).await?).await?, "/entry/path").to_owned())
    }
}

/// envd takes the Unix user from `Authorization: Basic`, which is no credential there.
pub fn user(head: &Parts) -> Result<Option<String>, Refusal> {
    let Some(value) = header(&head.headers, "authorization")? else { return Ok(None) };
    let text =
        value.strip_prefix("Basic ").and_then(|encoded| String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok());
    let text = text.ok_or_else(|| Refusal::invalid("the Authorization header does not name a user"))?;
    Ok(text.split(':').next().filter(|user| !user.is_empty()).map(str::to_owned))
}

pub fn set_user(headers: &mut HeaderMap, user: &str) -> Result<(), Refusal> {
    secret_header(headers, "authorization", &format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:"))))
}
