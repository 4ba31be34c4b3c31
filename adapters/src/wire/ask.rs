//! A call to a JSON API that is served under `/providers/<kind>` and takes its key as a bearer token.

use http::request::Parts;
use http::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::json::{self, Object, Reply};
use super::{
    Body, Query, Request, Response, bearer, copy_headers, empty, encode, outbound, read, relay, secret_header, segments,
};
use crate::{Account, Call, Client, Credential, Intent, Link, Recognised, Refusal, Site};

/// Change its parts before it is sent: the request to the provider is built from them.
pub struct Ask {
    pub head: Parts,
    pub path: Vec<String>,
    pub query: Query,
    pub body: Object,
}

/// What follows the kind's prefix. `None` if the request is for another provider.
pub fn own_path<'a>(kind: &str, uri: &'a http::Uri) -> Option<&'a str> {
    uri.path().strip_prefix("/providers/")?.strip_prefix(kind).filter(|rest| rest.starts_with('/'))
}

pub fn recognise(kind: &str, head: &Parts, site: &Site, render: fn(&Refusal) -> Response) -> Option<Recognised> {
    own_path(kind, &head.uri).filter(|_| !site.names_a_port(&head.uri, &head.headers))?;
    Some(Recognised { credential: bearer(&head.headers).map(Credential::Identity), render: Box::new(render) })
}

impl Ask {
    /// With no body yet.
    pub fn new(kind: &str, head: Parts) -> Result<Self, Refusal> {
        let path = segments(own_path(kind, &head.uri).unwrap_or_default())?;
        if path.iter().any(|part| part.contains(['/', '\\'])) {
            return Err(Refusal::invalid("a part of the URL's path holds a slash"));
        }
        Ok(Self { path, query: Query::parse(&head.uri)?, body: Object::new(), head })
    }

    /// A call of the gateway's own.
    pub fn own(method: Method, path: &[&str]) -> Self {
        let (mut head, ()) = http::Request::new(()).into_parts();
        head.method = method;
        Self {
            head,
            path: path.iter().map(ToString::to_string).collect(),
            query: Query::default(),
            body: Object::new(),
        }
    }

    /// Refuses any other query parameter.
    pub fn with_query(self, known: &[&str]) -> Result<Self, Refusal> {
        Ok(Self { query: self.query.only(known)?, ..self })
    }

    /// Reads the body and refuses any other field, even an empty one: a server may let `cmd` overwrite `Cmd`.
    pub async fn with_body(mut self, body: Body, known: &[&str]) -> Result<Self, Refusal> {
        self.read(body).await?;
        match self.body.keys().find(|name| !known.contains(&name.as_str())) {
            Some(name) => Err(Refusal::invalid(format!("the field {name:.50} is unknown to this gateway"))),
            None => Ok(self),
        }
    }

    pub async fn read(&mut self, body: Body) -> Result<(), Refusal> {
        self.body = json::object(&read(&self.head.headers, body).await?)?;
        Ok(())
    }

    /// Refuses any other query parameter, and any other field of the body that the operator has not accepted.
    pub fn only(&mut self, account: &Account, query: &[&str], fields: &[&str]) -> Result<(), Refusal> {
        self.query = std::mem::take(&mut self.query).only(query)?;
        only_fields(&self.body, "", fields, account)
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Refusal> {
        json::field(&self.body, name)
    }

    /// A field, or its zero.
    pub fn value<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, Refusal> {
        Ok(self.get(name)?.unwrap_or_default())
    }

    /// A text field, unless it is absent or empty.
    pub fn text(&self, name: &str) -> Result<Option<String>, Refusal> {
        Ok(self.get::<String>(name)?.filter(|text| !text.is_empty()))
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.body.insert(name.to_owned(), value.into());
    }

    pub fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T, Refusal> {
        self.get(name)?.ok_or_else(|| Refusal::invalid(format!("the call has no {name}")))
    }

    /// Replaces one part of the path.
    pub fn put(&mut self, index: usize, part: &str) {
        self.path.get_mut(index).into_iter().for_each(|old| *old = part.to_owned());
    }

    pub fn unknown(&self) -> Refusal {
        Refusal::unknown_route(&self.head.method, &format!("/{}", self.path.join("/")))
    }

    pub fn request(&self, link: &dyn Link) -> Result<Request, Refusal> {
        let path: String = self.path.iter().map(|part| format!("/{}", encode(part))).collect();
        let has_body = ![Method::GET, Method::HEAD, Method::DELETE].contains(&self.head.method);
        let body = has_body.then(|| self.body.clone().into());
        let mut request = api(link, self.head.method.clone(), &format!("{path}{}", self.query), body)?;
        copy_headers(&self.head.headers, request.headers_mut(), &["accept", "user-agent"]);
        Ok(request)
    }

    pub async fn send(&self, link: &dyn Link) -> Result<Response, Refusal> {
        link.send(self.request(link)?).await
    }

    /// A call whose reply has nothing to hide.
    pub fn relayed(self, intent: impl Into<Intent>) -> Call {
        Call::new(intent, async move |link| self.relay(&*link).await)
    }

    pub async fn relay(&self, link: &dyn Link) -> Result<Response, Refusal> {
        Ok(relay(self.send(link).await?, &[]))
    }

    pub async fn open(&self, link: &dyn Link) -> Result<Reply, Refusal> {
        Reply::open(self.send(link).await?, &[]).await
    }

    /// With the provider's error as a refusal. No content is null.
    pub async fn fetch(&self, link: &dyn Link) -> Result<Value, Refusal> {
        Ok(serde_json::from_slice(&json::succeeded(self.send(link).await?).await?).unwrap_or_default())
    }

    /// The request, with content that is not JSON.
    pub fn upload(&self, link: &dyn Link, content_type: &'static str, body: Body) -> Result<Request, Refusal> {
        let mut request = self.request(link)?.map(|_| body);
        request.headers_mut().insert("content-type", http::HeaderValue::from_static(content_type));
        Ok(request)
    }
}

/// A field that is null or empty asks for nothing.
pub fn only_fields(object: &Object, parent: &str, known: &[&str], account: &Account) -> Result<(), Refusal> {
    let mut unknown = object.iter().filter(|(name, value)| !known.contains(&name.as_str()) && is_set(value));
    unknown.try_for_each(|(name, _)| account.unknown_field(&format!("{parent}{name}")))
}

pub fn is_set(value: &Value) -> bool {
    !(value.is_null() || value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(Object::is_empty))
}

/// The text at a JSON pointer.
pub fn text<'a>(value: &'a Value, pointer: &str) -> Option<&'a str> {
    value.pointer(pointer)?.as_str()
}

/// The same, or no text.
pub fn text_at<'a>(value: &'a Value, pointer: &str) -> &'a str {
    text(value, pointer).unwrap_or_default()
}

/// A request to the account's API, with its key.
pub fn api(link: &dyn Link, method: Method, path_and_query: &str, body: Option<Value>) -> Result<Request, Refusal> {
    let mut request = outbound(method, &link.account().api_url, path_and_query, empty())?;
    let key = link.api_key().secret;
    if !key.is_empty() {
        secret_header(request.headers_mut(), "authorization", &format!("Bearer {key}"))?;
    }
    if let Some(body) = body {
        request.headers_mut().insert("content-type", json::CONTENT_TYPE);
        *request.body_mut() = json::body(&body);
    }
    Ok(request)
}

/// The JSON of a reply that has to be a success.
pub async fn answer(reply: Response) -> Result<Value, Refusal> {
    serde_json::from_slice(&json::succeeded(reply).await?)
        .map_err(|_| Refusal::failed("the provider's reply is not JSON"))
}

/// An errand about a sandbox that may be gone already.
pub async fn done_or_gone(client: &dyn Client, method: Method, path: &str) -> Result<(), Refusal> {
    let reply = client.call(outbound(method, "", path, empty())?).await?;
    if reply.status() == StatusCode::NOT_FOUND { Ok(()) } else { json::succeeded(reply).await.map(drop) }
}

/// Keeps those of a list's items that are sandboxes which the agent may see.
pub async fn keep_visible(link: &dyn Link, list: Option<&mut Value>, id: fn(&Value) -> Option<&str>) -> usize {
    let Some(Value::Array(list)) = list else { return 0 };
    let visible = link.sandboxes().visible(list.iter().filter_map(id).map(str::to_owned).collect()).await;
    list.retain(|item| id(item).is_some_and(|id| visible.contains(id)));
    list.len()
}
