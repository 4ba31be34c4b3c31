//! The HTTP side of the proxy: CONNECT, plain requests, and the requests inside an intercepted tunnel.

use std::net::IpAddr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::BoxFuture;
use http::{HeaderValue, Method, StatusCode, Uri};
use http_body_util::BodyExt;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use sandgate_adapters::wire::{Body, Request, Response, empty, end_to_end, full, header};
use sandgate_adapters::{Kind, Link, Refusal};
use sandgate_guard_protocol::AUTHORITY;
use sandgate_policies::Host;

use super::gate::{Pass, Seen, Target};
use super::session::{Login, Session, unauthenticated};
use super::tunnel::Tunnel;
use super::{Egress, Io, OPENING_TIMEOUT, guard, inject, screen};
use crate::net::serve_http;
use crate::pipeline::{Permit, Presented};

/// The last connection that one client's requests used, kept for its next.
type Kept = Arc<Mutex<Option<(Target, SendRequest<Body>)>>>;

/// Boxed, since a tunnel that this opens is served by HTTP again.
pub fn serve(egress: Arc<Egress>, io: Box<dyn Io>, source: IpAddr) -> BoxFuture<'static, ()> {
    let kept = Kept::default();
    Box::pin(serve_http(io, egress.gateway.lifecycle.halt.clone(), move |request| {
        let (login, kept) = (login(egress.clone(), &request, source), kept.clone());
        async move { proxy(login, request, kept).await.unwrap_or_else(|refusal| render(&refusal, true)) }
    }))
}

pub fn serve_inside(login: Login, io: Box<dyn Io>, target: Target, secure: bool) -> BoxFuture<'static, ()> {
    let kept = Kept::default();
    Box::pin(serve_http(io, login.egress.gateway.lifecycle.halt.clone(), move |request| {
        let (login, target, kept) = (login.clone(), target.clone(), kept.clone());
        let reply = async move { forward(&login.session().await?, &target, secure, request, kept).await };
        async move { reply.await.unwrap_or_else(|refusal| render(&refusal, false)) }
    }))
}

fn login(egress: Arc<Egress>, request: &Request, source: IpAddr) -> Option<Login> {
    let (scheme, encoded) = header(request.headers(), "proxy-authorization").ok()??.split_once(' ')?;
    // Each kind of credential is good for its own kind of request alone.
    if is_from_guard(request) {
        return Some(Login { egress, source, presented: Presented::GuardToken(encoded.to_owned()) });
    }
    let pair = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (username, password) = pair.split_once(':').filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let presented = Presented::Password { username: username.to_owned(), password: password.to_owned() };
    Some(Login { egress, source, presented })
}

fn is_from_guard(request: &Request) -> bool {
    request.method() == Method::CONNECT && request.uri().authority().is_some_and(|host| host == AUTHORITY)
}

async fn proxy(login: Option<Login>, mut request: Request, kept: Kept) -> Result<Response, Refusal> {
    let login = login.ok_or_else(|| unauthenticated("the proxy needs the credential in this command's HTTPS_PROXY"))?;
    if is_from_guard(&request) {
        return guard::accept(login, hyper::upgrade::on(&mut request)).await.map(|()| Response::new(empty()));
    }
    let (session, url) = (login.session().await?, request.uri().clone());
    match (request.method(), url.scheme_str(), url.host(), url.port_u16()) {
        (&Method::CONNECT, None, Some(host), Some(port)) => {
            let (tunnel, near_end) =
                (Tunnel::open(login, session, host, port).await?, hyper::upgrade::on(&mut request));
            tokio::spawn(async move {
                if let Ok(near_end) = near_end.await {
                    tunnel.run(Box::new(TokioIo::new(near_end))).await;
                }
            });
            Ok(Response::new(empty()))
        }
        (_, Some("http"), Some(host), port) => {
            forward(&session, &session.target(host, port.unwrap_or(80)).await?, false, request, kept).await
        }
        _ => Err(session
            .refuse(
                "an unreadable destination",
                Refusal::invalid("the proxy takes CONNECT host:port, or a whole http:// URL"),
            )
            .await),
    }
}

async fn forward(
    session: &Session,
    target: &Target,
    secure: bool,
    mut request: Request,
    kept: Kept,
) -> Result<Response, Refusal> {
    let egress = &session.egress;
    if let Err(refusal) = aim(&mut request, target, secure) {
        return Err(session.refuse(&target.to_string(), refusal).await);
    }
    let seen = Seen {
        scheme: if secure { "https" } else { "http" },
        method: request.method().to_string(),
        path: request.uri().to_string(),
    };
    let pass = session.pass(target, Some(seen)).await?;
    let permit = &pass.permit;
    let exchange = async {
        let mut request = match screen::request(permit, target, request).await {
            Ok(request) => request,
            Err(refusal) => return Err(session.tell(&target.to_string(), refusal).await),
        };
        // A secret never travels in the clear.
        let secrets = egress.secrets.iter().filter(|secret| secure && secret.is_bound(session, target));
        let scrubber = inject::apply(secrets.map(|secret| &**secret), request.headers_mut())?;
        let mut sender = connection(egress, &pass, target, secure, &kept).await?;
        let reply = sender.send_request(request.map(|body| metered(body, permit, true))).await;
        let mut reply = reply
            .map_err(|error| {
                refused_in(&error).unwrap_or_else(|| Refusal::failed(format!("{target} broke the connection")))
            })?
            .map(|body| body.map_err(Into::into).boxed_unsync());
        *kept.lock() = Some((target.clone(), sender));
        end_to_end(reply.headers_mut(), false, &[]);
        match scrubber {
            Some(scrubber) => scrubber.clean(reply),
            None => Ok(reply),
        }
    };
    let reply = tokio::select! {
        reply = exchange => reply,
        refusal = permit.cut() => Err(refusal),
    };
    Ok(permit.relay(reply.inspect_err(|refusal| permit.failed(refusal))?.map(|body| metered(body, permit, false))))
}

/// Why the gateway broke off the request's body, if it did.
fn refused_in(error: &hyper::Error) -> Option<Refusal> {
    std::error::Error::source(error)?.downcast_ref().cloned()
}

/// Leaves the request naming only the host that is decided on.
fn aim(request: &mut Request, target: &Target, secure: bool) -> Result<(), Refusal> {
    let named = header(request.headers(), "host")?.or(request.uri().authority().map(|host| host.as_str()));
    let named =
        named.map(|host| host.parse::<http::uri::Authority>().ok().and_then(|host| Host::parse(host.host()).ok()));
    if named.is_some_and(|host| host.as_ref() != Some(&target.host)) {
        return Err(Refusal::forbidden(format!("the Host header differs from the connection's host, {}", target.host)));
    }
    let path = request
        .uri()
        .path_and_query()
        .filter(|path| path.path().starts_with('/') && request.method() != Method::CONNECT);
    *request.uri_mut() = Uri::from(path.ok_or_else(|| Refusal::invalid("the request has no path"))?.clone());
    *request.version_mut() = http::Version::HTTP_11;
    // With these, a server may take the request for another method or path than the one that policy saw.
    let overrides = [
        "x-http-method-override",
        "x-http-method",
        "x-method-override",
        "x-original-url",
        "x-rewrite-url",
        "x-forwarded-host",
    ];
    end_to_end(request.headers_mut(), false, &overrides);
    let host = target.to_string();
    let host = host.strip_suffix(if secure { ":443" } else { ":80" }).unwrap_or(&host);
    request.headers_mut().insert("host", HeaderValue::from_str(host).map_err(Refusal::invalid)?);
    Ok(())
}

async fn connection(
    egress: &Egress,
    pass: &Pass,
    target: &Target,
    secure: bool,
    kept: &Kept,
) -> Result<SendRequest<Body>, Refusal> {
    let last = kept.lock().take();
    if let Some((_, sender)) = last.filter(|(host, sender)| host == target && sender.is_ready()) {
        return Ok(sender);
    }
    let mut io: Box<dyn Io> = Box::new(pass.dial(egress).await?);
    if secure {
        let name = target.host.to_string().try_into().map_err(Refusal::invalid)?;
        let stream =
            tokio::time::timeout(OPENING_TIMEOUT, egress.tls.connect(name, io)).await.map_err(Refusal::unavailable)?;
        io = Box::new(stream.map_err(|error| Refusal::failed(format!("TLS with {target} failed: {error}")))?);
    }
    let (sender, connection) = handshake(TokioIo::new(io)).await.map_err(Refusal::failed)?;
    tokio::spawn(connection);
    Ok(sender)
}

/// Counts a body's bytes, and ends it once the agent is suspended.
fn metered(body: Body, permit: &Arc<Permit>, outward: bool) -> Body {
    let counting = permit.clone();
    let body = body.map_frame(move |frame| {
        let bytes = frame.data_ref().map_or(0, |data| data.len() as u64);
        if outward {
            counting.moved(bytes, 0)
        } else {
            counting.moved(0, bytes)
        };
        frame
    });
    permit.until_cut(body.boxed_unsync())
}

fn render(refusal: &Refusal, as_proxy: bool) -> Response {
    let mut response = Response::new(full(refusal.for_agent() + "\n"));
    *response.status_mut() = match refusal.kind {
        Kind::Unauthenticated if as_proxy => StatusCode::PROXY_AUTHENTICATION_REQUIRED,
        Kind::Unauthenticated => StatusCode::FORBIDDEN,
        Kind::Failed | Kind::Broken => StatusCode::BAD_GATEWAY,
        _ => refusal.status(),
    };
    if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
        response.headers_mut().insert("proxy-authenticate", HeaderValue::from_static("Basic realm=\"Sandgate\""));
    }
    response.headers_mut().insert("content-type", HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}
