//! Paths, queries and headers. A request to a provider is built anew from what was read, never passed on as it came.

use std::collections::BTreeMap;

use http::header::HeaderValue;
use http::{HeaderMap, Method};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::{Body, Request, Response};
use crate::Refusal;

/// The decoded parts of a path.
pub fn segments(path: &str) -> Result<Vec<String>, Refusal> {
    let plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains(char::is_control);
    let decode = |raw| percent_decode_str(raw).decode_utf8().ok().filter(|text| text.split(['/', '\\']).all(plain));
    let parts = path.strip_prefix('/').unwrap_or(path).split('/').map(|raw| decode(raw).map(Into::into));
    parts
        .collect::<Option<_>>()
        .ok_or_else(|| Refusal::invalid("the URL's path has an empty, dotted or unreadable part"))
}

/// Text as one part of a path or a query.
pub fn encode(text: &str) -> impl std::fmt::Display {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    utf8_percent_encode(text, RESERVED)
}

pub fn bearer(headers: &HeaderMap) -> Option<String> {
    let (scheme, token) = header(headers, "authorization").ok()??.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim().to_owned())
}

/// A query in which no name is repeated. It displays with its `?`, or as nothing.
#[derive(Clone, Default)]
pub struct Query(pub BTreeMap<String, String>);

impl Query {
    pub fn parse(uri: &http::Uri) -> Result<Self, Refusal> {
        Self::with_lists(uri, &[]).map(|(query, _)| query)
    }

    /// Sets aside the parameters that may repeat, encoded again as `name=value`.
    pub fn with_lists(uri: &http::Uri, repeatable: &[&str]) -> Result<(Self, Vec<String>), Refusal> {
        let (mut query, mut lists) = (Self::default(), Vec::new());
        for (name, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
            if repeatable.contains(&&*name) {
                lists.push(format!("{name}={}", encode(&value)));
            } else if query.0.insert(name.to_string(), value.into_owned()).is_some() {
                return Err(Refusal::invalid(format!("the query repeats {name:.50}")));
            }
        }
        Ok((query, lists))
    }

    pub fn only(self, known: &[&str]) -> Result<Self, Refusal> {
        match self.0.keys().find(|name| !known.contains(&name.as_str())) {
            Some(name) => Err(Refusal::invalid(format!("the query's {name:.50} is unknown to this gateway"))),
            None => Ok(self),
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }
}

impl std::fmt::Display for Query {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.iter().enumerate().try_for_each(|(index, (name, value))| {
            write!(out, "{}{}={}", if index == 0 { '?' } else { '&' }, encode(name), encode(value))
        })
    }
}

/// A header that may appear once.
pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a str>, Refusal> {
    let mut values = headers.get_all(name).iter();
    match (values.next().map(HeaderValue::to_str), values.next()) {
        (None, _) => Ok(None),
        (Some(Ok(value)), None) => Ok(Some(value).filter(|value| !value.is_empty())),
        _ => Err(Refusal::invalid(format!("the {name} header is repeated or not text"))),
    }
}

/// Copies the named headers. A name that ends in `-` is a prefix.
pub fn copy_headers(from: &HeaderMap, to: &mut HeaderMap, names: &[&str]) {
    let wanted =
        |name: &str| names.iter().any(|known| name == *known || known.ends_with('-') && name.starts_with(known));
    for (name, value) in from.iter().filter(|(name, _)| wanted(name.as_str())) {
        to.insert(name, value.clone());
    }
}

pub fn secret_header(headers: &mut HeaderMap, name: &'static str, value: &str) -> Result<(), Refusal> {
    let mut value = HeaderValue::from_str(value)
        .map_err(|_| Refusal::failed(format!("the value for {name} is not valid in a header")))?;
    value.set_sensitive(true);
    headers.insert(name, value);
    Ok(())
}

/// A request for `base` followed by `path_and_query`. For an internal call, `base` is empty.
pub fn outbound(method: Method, base: impl AsRef<str>, path_and_query: &str, body: Body) -> Result<Request, Refusal> {
    let url = format!("{}{path_and_query}", base.as_ref().trim_end_matches('/'));
    http::Request::builder()
        .method(method)
        .uri(url)
        .body(body)
        .map_err(|_| Refusal::invalid("the URL is too long or not valid"))
}

/// A provider's reply with only the headers that describe its body, and `also`. Others could hold a cookie or a URL.
pub fn relay(mut reply: Response, also: &[&str]) -> Response {
    const DESCRIBING: [&str; 11] = [
        "content-type",
        "content-length",
        "content-encoding",
        "content-disposition",
        "content-range",
        "accept-ranges",
        "etag",
        "last-modified",
        "retry-after",
        "cache-control",
        "x-request-id",
    ];
    let all = std::mem::take(reply.headers_mut());
    copy_headers(&all, reply.headers_mut(), &DESCRIBING);
    copy_headers(&all, reply.headers_mut(), also);
    reply
}

/// Puts text in an HTTP/1 status line.
pub fn with_reason(mut response: Response, text: &str) -> Response {
    let text: String = text.chars().map(|c| if matches!(c, ' '..='~') { c } else { '?' }).take(2000).collect();
    if let Ok(reason) = hyper::ext::ReasonPhrase::try_from(text) {
        response.extensions_mut().insert(reason);
    }
    response
}

/// A key or name that an agent chose, made its own: the account is shared, and another agent may choose the same.
pub fn scoped(agent: &str, chosen: impl AsRef<[u8]>) -> String {
    let digest =
        aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &[agent.as_bytes(), b"\0", chosen.as_ref()].concat());
    hex::encode(digest.as_ref().get(..16).unwrap_or_default())
}
