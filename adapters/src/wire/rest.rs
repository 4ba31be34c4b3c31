//! A call to a JSON API, as the gateway has read it. The request to the provider is built anew from its parts.

use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::json::{self, Object, Reply};
use super::{
    Body, Query, Request, Response, bearer, copy_headers, empty, encode, outbound, read, relay, secret_header, segments,
};
use crate::{Account, Call, Credential, Intent, Link, Recognised, Refusal, Site};

const PREFIX: &str = "/providers/";

#[derive(Clone)]
pub struct JsonRequest<A = BearerApi> {
    pub api: A,
    pub head: Parts,
    pub path: Vec<String>,
    pub query: Query,
    /// The query's parameters that may repeat, which the gateway does not read.
    pub lists: Vec<String>,
    pub body: Object,
}

/// Where a provider's API is, and how a request proves itself there.
pub trait JsonApi: Sized + Send + Sync + 'static {
    /// Whether a colon in a path is sent unencoded.
    const HAS_PLAIN_COLONS: bool = false;
    /// Whether a `GET` or a `DELETE` can have a body.
    const TAKES_BODY_WITH_ANY_METHOD: bool = false;
    /// The headers of a reply to pass on, beside those that describe its body.
    const REPLY_HEADERS: &[&str] = &[];

    /// The parameters that the query of a `GET` may repeat.
    fn list_parameters(&self) -> &[&str] {
        &[]
    }

    fn base_url(&self, link: &dyn Link) -> Result<String, Refusal> {
        Ok(link.account().api_url.to_string())
    }

    /// Adds the account's credential, and those of the agent's headers that are harmless.
    fn add_headers(request: &JsonRequest<Self>, link: &dyn Link, headers: &mut HeaderMap) -> Result<(), Refusal>;
}

/// An API that the gateway serves under `/providers/<kind>`, and that takes its key as a bearer token.
#[derive(Clone, Copy)]
pub struct BearerApi;

impl JsonApi for BearerApi {
    fn add_headers(request: &JsonRequest, link: &dyn Link, headers: &mut HeaderMap) -> Result<(), Refusal> {
        copy_headers(&request.head.headers, headers, &["accept", "user-agent"]);
        add_bearer_key(link, headers)
    }
}

impl JsonRequest {
    /// With no body yet.
    pub fn new(kind: &str, head: Parts) -> Result<Self, Refusal> {
        let path = own_path(kind, &head.uri).unwrap_or_default().to_owned();
        let request = Self::parse(BearerApi, head, &path)?;
        if request.path.iter().any(|part| part.contains(['/', '\\'])) {
            return Err(Refusal::invalid("a part of the URL's path holds a slash"));
        }
        Ok(request)
    }

    /// A request of the gateway's own.
    pub fn internal(method: Method, path: &[&str]) -> Self {
        Self::internal_to(BearerApi, method, path)
    }
}

/// Reading and changing it.
impl<A: JsonApi> JsonRequest<A> {
    /// `path` is the provider's own, without the gateway's prefix. The body is still to be read.
    pub fn parse(api: A, head: Parts, path: &str) -> Result<Self, Refusal> {
        let repeatable = if head.method == Method::GET { api.list_parameters() } else { &[] };
        let (query, lists) = Query::with_lists(&head.uri, repeatable)?;
        Ok(Self { api, path: segments(path)?, query, lists, body: Object::new(), head })
    }

    pub fn internal_to(api: A, method: Method, path: &[&str]) -> Self {
        let (mut head, ()) = http::Request::new(()).into_parts();
        head.method = method;
        let path = path.iter().map(ToString::to_string).collect();
        Self { api, head, path, query: Query::default(), lists: Vec::new(), body: Object::new() }
    }

    pub async fn read(&mut self, body: Body) -> Result<(), Refusal> {
        self.body = json::object(&read(&self.head.headers, body).await?)?;
        Ok(())
    }

    /// Refuses any other query parameter.
    pub fn with_query(self, known: &[&str]) -> Result<Self, Refusal> {
        Ok(Self { query: self.query.only(known)?, ..self })
    }

    /// Reads the body, and refuses any other field.
    pub async fn with_body(mut self, body: Body, known: &[&str]) -> Result<Self, Refusal> {
        self.read(body).await?;
        json::only(&self.body, known)?;
        Ok(self)
    }

    /// Refuses any other query parameter or field.
    pub fn only(&self, query: &[&str], fields: &[&str]) -> Result<(), Refusal> {
        self.query.clone().only(query)?;
        json::only(&self.body, fields)
    }

    /// The same, but passes a field that is null or empty, or that the operator has accepted.
    pub fn only_or_accepted(&self, account: &Account, query: &[&str], fields: &[&str]) -> Result<(), Refusal> {
        self.query.clone().only(query)?;
        json::only_fields(&self.body, "", fields, account)
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Refusal> {
        json::field(&self.body, name)
    }

    pub fn get_or_default<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, Refusal> {
        Ok(self.get(name)?.unwrap_or_default())
    }

    pub fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T, Refusal> {
        self.get(name)?.ok_or_else(|| Refusal::invalid(format!("the call has no {name}")))
    }

    /// A text field, unless it is absent or empty.
    pub fn text(&self, name: &str) -> Result<Option<String>, Refusal> {
        Ok(self.get::<String>(name)?.filter(|text| !text.is_empty()))
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.body.insert(name.to_owned(), value.into());
    }

    pub fn set_path_part(&mut self, index: usize, part: &str) {
        if let Some(old) = self.path.get_mut(index) {
            part.clone_into(old);
        }
    }

    pub fn unknown_route(&self) -> Refusal {
        match self.head.uri.path() {
            path if path.starts_with(PREFIX) => {
                Refusal::unknown_route(&self.head.method, &format!("/{}", self.path.join("/")))
            }
            path => Refusal::unknown_route(&self.head.method, path),
        }
    }
}

/// Sending it.
impl<A: JsonApi> JsonRequest<A> {
    /// A call whose reply has nothing to hide.
    pub fn relayed(self, intent: impl Into<Intent>) -> Call {
        Call::new(intent, async move |link| self.send(&*link).await)
    }

    /// The reply has only the headers that the agent may see.
    pub async fn send(&self, link: &dyn Link) -> Result<Response, Refusal> {
        Ok(relay(link.send(self.to_upstream(link)?).await?, A::REPLY_HEADERS))
    }

    pub async fn open(&self, link: &dyn Link) -> Result<Reply, Refusal> {
        Reply::open(self.send(link).await?, A::REPLY_HEADERS).await
    }

    /// Sends it, and lets `edit` change a successful reply.
    pub async fn rewrite(
        &self,
        link: &dyn Link,
        edit: impl AsyncFnOnce(&mut Value) -> Result<(), Refusal>,
    ) -> Result<Response, Refusal> {
        let mut reply = self.open(link).await?;
        if let Some(value) = &mut reply.value {
            edit(value).await?;
        }
        Ok(reply.close())
    }

    /// With the provider's error as a refusal. No content is null.
    pub async fn fetch(&self, link: &dyn Link) -> Result<Value, Refusal> {
        Ok(serde_json::from_slice(&json::succeeded(self.send(link).await?).await?).unwrap_or_default())
    }

    pub fn to_upstream(&self, link: &dyn Link) -> Result<Request, Refusal> {
        let has_body = ![Method::GET, Method::HEAD, Method::DELETE].contains(&self.head.method)
            || (A::TAKES_BODY_WITH_ANY_METHOD && !self.body.is_empty());
        if has_body { self.upload(link, "application/json", json::body(&self.body)) } else { self.without_body(link) }
    }

    /// The request to the provider, with this content in place of its JSON.
    pub fn upload(&self, link: &dyn Link, content_type: &'static str, body: Body) -> Result<Request, Refusal> {
        let mut request = self.without_body(link)?.map(|_| body);
        request.headers_mut().insert("content-type", HeaderValue::from_static(content_type));
        Ok(request)
    }

    pub fn without_body(&self, link: &dyn Link) -> Result<Request, Refusal> {
        let path: String = self.path.iter().map(|part| format!("/{}", encode(part))).collect();
        let path = if A::HAS_PLAIN_COLONS { path.replace("%3A", ":") } else { path };
        let base = self.api.base_url(link)?;
        let mut target = format!("{path}{}", self.query);
        for parameter in &self.lists {
            target.push(if target.contains('?') { '&' } else { '?' });
            target.push_str(parameter);
        }
        let mut request = outbound(self.head.method.clone(), base, &target, empty())?;
        A::add_headers(self, link, request.headers_mut())?;
        Ok(request)
    }
}

/// What follows the kind's prefix. `None` if the request is for another provider.
pub fn own_path<'a>(kind: &str, uri: &'a http::Uri) -> Option<&'a str> {
    uri.path().strip_prefix(PREFIX)?.strip_prefix(kind).filter(|rest| rest.starts_with('/'))
}

/// For a [`BearerApi`].
pub fn recognise(kind: &str, head: &Parts, site: &Site, render: fn(&Refusal) -> Response) -> Option<Recognised> {
    own_path(kind, &head.uri).filter(|_| !site.names_a_port(&head.uri, &head.headers))?;
    Some(Recognised { credential: bearer(&head.headers).map(Credential::Identity), render: Box::new(render) })
}

/// A request to a [`BearerApi`], for a path that is already encoded.
pub fn api_request(
    link: &dyn Link,
    method: Method,
    path_and_query: &str,
    body: Option<Value>,
) -> Result<Request, Refusal> {
    let mut request = outbound(method, &link.account().api_url, path_and_query, empty())?;
    add_bearer_key(link, request.headers_mut())?;
    if let Some(body) = body {
        request.headers_mut().insert("content-type", json::CONTENT_TYPE);
        *request.body_mut() = json::body(&body);
    }
    Ok(request)
}

fn add_bearer_key(link: &dyn Link, headers: &mut HeaderMap) -> Result<(), Refusal> {
    let key = link.api_key().secret;
    if key.is_empty() { Ok(()) } else { secret_header(headers, "authorization", &format!("Bearer {key}")) }
}
