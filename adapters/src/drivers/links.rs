//! URLs that the gateway signs in a provider's place, so that a browser can use them and every request is still decided.
//!
//! A link to a port has a label, `<port>-<tag>-<secret>`, in which the adapter's tag says whose link it is. The label
//! is the host's first part under the sandbox domain, or else follows [`LINKS`] in the path.

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};
use sandgate_policies::Operation;

use crate::wire::{Request, Response, header, pass_through};
use crate::{Call, Credential, Link, Recognised, Refusal, Site};

pub const LINKS: &str = "/links/";
/// Starts the name of each secret that holds a token which URLs are signed with.
pub const SIGNER: &str = "signer:";
/// Keeps a sandbox's pages out of the gateway's own origin.
pub const ISOLATION: HeaderValue = HeaderValue::from_static("sandbox allow-scripts allow-forms allow-popups");

/// A request to a port, by a link.
pub struct Visit {
    pub label: String,
    pub port: u16,
    pub tag: String,
    /// What the port's program is asked for.
    target: String,
    has_own_host: bool,
}

impl Visit {
    /// `None` unless it is by a link whose tag starts with `tag`.
    pub fn of(uri: &http::Uri, headers: &HeaderMap, site: &Site, tag: char) -> Option<Self> {
        let whole = uri.path_and_query()?.as_str();
        let in_host = host(uri, headers).and_then(|host| site.sandbox_label(host)).map(str::to_lowercase);
        let (label, target) = match &in_host {
            Some(label) => (label.as_str(), whole),
            None if headers.contains_key("e2b-sandbox-id") => return None,
            None => whole.strip_prefix(LINKS).map(|rest| rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len())))?,
        };
        let [port, own_tag, _] = label.split('-').collect::<Vec<_>>()[..] else { return None };
        own_tag.starts_with(tag).then_some(Self {
            label: label.to_owned(),
            port: port.parse().ok()?,
            tag: own_tag.to_owned(),
            target: if target.starts_with('/') { target.to_owned() } else { format!("/{target}") },
            has_own_host: in_host.is_some(),
        })
    }

    pub fn recognised(self) -> Recognised {
        Recognised { credential: Some(Credential::Link(self.label)), render: Box::new(refuse) }
    }

    /// `locate` gives the provider's URL for the port, and the headers that open it.
    pub fn call<F>(self, request: Request, locate: impl FnOnce(Arc<dyn Link>) -> F + Send + 'static) -> Call
    where
        F: Future<Output = Result<(String, HeaderMap), Refusal>> + Send,
    {
        Call::new(Operation::ExposePort { port: self.port }, async move |link| {
            if let Some(redirect) = self.to_own_host(&request, link.site()) {
                return Ok(redirect);
            }
            stays_below(self.target.split('?').next().unwrap_or_default())?;
            let (base, headers) = locate(link.clone()).await?;
            let names: Vec<_> = headers.keys().cloned().collect();
            let mut strip: Vec<_> = names.iter().map(|name| name.as_str()).collect();
            if !self.has_own_host {
                strip.extend(["cookie", "set-cookie"]);
            }
            let mut reply = pass_through(link, request, (&base, &self.target), &strip, headers).await?;
            if !self.has_own_host {
                reply.headers_mut().append("content-security-policy", ISOLATION);
            }
            reply.headers_mut().insert("referrer-policy", HeaderValue::from_static("same-origin"));
            Ok(reply)
        })
    }

    /// A page's absolute paths work only on a host of its own. A browser finds any name under `localhost`, which most
    /// programs do not, so only a browser is sent there.
    fn to_own_host(&self, request: &Request, site: &Site) -> Option<Response> {
        let is_page = header(request.headers(), "sec-fetch-dest").ok()? == Some("document");
        let is_local = site.url.starts_with("http://127.") && site.sandbox_domain.starts_with("localhost:");
        let location = format!("http://{}.{}{}", self.label, site.sandbox_domain, self.target);
        let redirect = http::Response::builder().status(StatusCode::TEMPORARY_REDIRECT).header("location", location);
        redirect.body(Default::default()).ok().filter(|_| is_page && is_local && !self.has_own_host)
    }
}

pub fn host<'a>(uri: &'a http::Uri, headers: &'a HeaderMap) -> Option<&'a str> {
    headers.get("host").and_then(|host| host.to_str().ok()).or(uri.authority().map(|host| host.as_str()))
}

/// A provider's URL may have a path of its own, which a request must not climb out of.
pub fn stays_below(path: &str) -> Result<(), Refusal> {
    match percent_encoding::percent_decode_str(path).decode_utf8_lossy().split(['/', '\\']).any(|part| part == "..") {
        true => Err(Refusal::invalid("the URL's path has a dotted part")),
        false => Ok(()),
    }
}

/// A call by a signed file URL. Any page may use one, and the file is never a page of the gateway's.
pub fn for_browsers(mut call: Call) -> Call {
    let forward = call.forward;
    call.forward = Box::new(|link| {
        Box::pin(async {
            let mut reply = forward(link).await?;
            reply.headers_mut().insert("access-control-allow-origin", HeaderValue::from_static("*"));
            reply.headers_mut().insert("content-security-policy", HeaderValue::from_static("sandbox"));
            Ok(reply)
        })
    });
    call
}

/// Whether a signature is the expected one, and has not expired. No time is for ever.
pub fn is_valid(signature: &str, expected: &str, expires: Option<&str>) -> bool {
    let is_current = |time: &str| time.parse().is_ok_and(|time: i64| time >= chrono::Utc::now().timestamp());
    aws_lc_rs::constant_time::verify_slices_are_equal(signature.as_bytes(), expected.as_bytes()).is_ok()
        && expires.is_none_or(is_current)
}

/// Takes these parameters out of a request's query.
pub fn without_parameters(head: &mut Parts, names: &[&str]) -> Result<(), Refusal> {
    let mut query = crate::wire::Query::parse(&head.uri)?;
    query.0.retain(|name, _| !names.contains(&name.as_str()));
    head.uri = format!("{}{query}", head.uri.path()).parse().map_err(Refusal::invalid)?;
    Ok(())
}

/// For a client that is no SDK.
pub fn refuse(refusal: &Refusal) -> Response {
    let mut response = crate::wire::typed("text/plain; charset=utf-8", format!("{}\n", refusal.for_agent()));
    *response.status_mut() = refusal.status();
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn visit(url: &str) -> Option<(u16, String, bool)> {
        let site = Site { url: "https://gateway.test".into(), sandbox_domain: "sandbox.test".into() };
        Visit::of(&url.parse().unwrap(), &HeaderMap::new(), &site, 'm').map(|it| (it.port, it.target, it.has_own_host))
    }

    #[test]
    fn a_label_is_in_the_host_or_the_path() {
        assert_eq!(visit("https://80-M-ab.sandbox.test/links/x?y"), Some((80, "/links/x?y".into(), true)));
        assert_eq!(visit("https://gateway.test/links/80-m-ab?y"), Some((80, "/?y".into(), false)));
        assert_eq!(visit("https://gateway.test/links/80-m-ab/a/b"), Some((80, "/a/b".into(), false)));
        for other in ["https://80-box.sandbox.test/links/80-m-ab", "/links/80-d0-ab", "/links/x-m-ab", "/links/"] {
            assert_eq!(visit(other), None, "{other}");
        }
    }
}
