//! The HTTP plumbing that the protocols share.

use std::io;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use bytes::Bytes;
use chrono::{DateTime, SecondsFormat, Utc};
use futures_util::{Stream, TryStreamExt};
use http::{HeaderMap, HeaderValue, StatusCode, Uri, Version, header};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::runner::{CHUNK, Sandbox};

/// The largest body or frame that is held in memory. File contents stream, and have no limit.
pub const MAX_MESSAGE: usize = 17 << 20;

/// An error that each protocol renders in its own shape.
#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthenticated(message: impl ToString) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl ToString) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("the local provider does not support {what}"))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        let status = match error.kind() {
            NotFound => StatusCode::NOT_FOUND,
            AlreadyExists => StatusCode::CONFLICT,
            PermissionDenied | ReadOnlyFilesystem => StatusCode::FORBIDDEN,
            InvalidInput | InvalidData | InvalidFilename | IsADirectory | NotADirectory | DirectoryNotEmpty
            | ArgumentListTooLong | BrokenPipe => StatusCode::BAD_REQUEST,
            NotConnected | ConnectionRefused => StatusCode::BAD_GATEWAY,
            StorageFull => StatusCode::INSUFFICIENT_STORAGE,
            QuotaExceeded => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The address by which a request reached this provider.
pub fn authority(request: &http::request::Parts) -> &str {
    request.uri.authority().map(|it| it.as_str()).or_else(|| header(&request.headers, "host")).unwrap_or_default()
}

/// Compares in constant time.
pub fn is_secret(offered: Option<&str>, secret: &str) -> bool {
    offered
        .is_some_and(|it| aws_lc_rs::constant_time::verify_slices_are_equal(it.as_bytes(), secret.as_bytes()).is_ok())
}

pub async fn buffer(body: Body) -> Result<Bytes, Failure> {
    let refuse = |error| Failure::invalid(format!("cannot read a body of at most {MAX_MESSAGE} bytes: {error}"));
    axum::body::to_bytes(body, MAX_MESSAGE).await.map_err(refuse)
}

/// Reads JSON, taking an empty body as `{}`.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(if body.is_empty() { b"{}" } else { body })
        .map_err(|error| Failure::invalid(format!("invalid request body: {error}")))
}

pub fn query_values(uri: &Uri, name: &str) -> Vec<String> {
    let pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    pairs.filter(|(key, _)| key == name).map(|(_, value)| value.into_owned()).collect()
}

pub fn query(uri: &Uri, name: &str) -> Option<String> {
    query_values(uri, name).into_iter().next()
}

/// Adds the fields of `more`, if it is an object, to `base`.
pub fn merged(mut base: Value, more: Value) -> Value {
    if let (Some(base), Value::Object(more)) = (base.as_object_mut(), more) {
        base.extend(more);
    }
    base
}

pub fn timestamp(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Millis, true)
}

pub fn reader(body: Body) -> impl tokio::io::AsyncBufRead + Send + Unpin {
    StreamReader::new(body.into_data_stream().map_err(io::Error::other))
}

pub fn streamed(source: impl AsyncRead + Send + 'static) -> Body {
    Body::from_stream(ReaderStream::with_capacity(source, CHUNK))
}

pub fn received<T: Send + 'static>(mut receiver: mpsc::Receiver<T>) -> impl Stream<Item = T> + Send + 'static {
    futures_util::stream::poll_fn(move |context| receiver.poll_recv(context))
}

/// Passes a request to a server inside the sandbox, upgrades included.
pub async fn forward_to_port(sandbox: &Sandbox, port: u16, mut request: Request) -> Result<Response, Failure> {
    let unreachable = |error: &dyn std::fmt::Display| {
        Failure::new(StatusCode::BAD_GATEWAY, format!("the sandbox is running but port {port} is not open: {error}"))
    };
    let stream = sandbox.connect(port).await.map_err(|error| unreachable(&error))?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(|error| unreachable(&error))?;
    tokio::spawn(connection.with_upgrades());

    *request.version_mut() = Version::HTTP_11;
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    request.headers_mut().entry(header::HOST).or_insert(HeaderValue::from_static("localhost"));
    let outside = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(|error| unreachable(&error))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let inside = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Ok((outside, inside)) = tokio::try_join!(outside, inside) {
                let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(outside), &mut TokioIo::new(inside)).await;
            }
        });
    }
    Ok(response.map(Body::new))
}

/// A flag byte, a length and a payload: the framing of both gRPC and Connect.
pub fn frame(flags: u8, payload: &[u8]) -> Vec<u8> {
    [&[flags], (payload.len() as u32).to_be_bytes().as_slice(), payload].concat()
}

/// The next frame's payload, or `None` at the end of the stream.
pub async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> Result<Option<Vec<u8>>, Failure> {
    let Ok(flags) = stream.read_u8().await else { return Ok(None) };
    let truncated = |_| Failure::invalid("the request ends inside a frame");
    let length = stream.read_u32().await.map_err(truncated)? as usize;
    if flags != 0 || length > MAX_MESSAGE {
        return Err(Failure::invalid(format!("frames must be uncompressed and at most {MAX_MESSAGE} bytes")));
    }
    let mut payload = vec![0; length];
    stream.read_exact(&mut payload).await.map_err(truncated)?;
    Ok(Some(payload))
}

/// The texts of a JSON list.
pub fn texts(list: Option<&Value>) -> impl Iterator<Item = &str> {
    list.and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

/// Whether this is a name of two labels or more, of letters, digits and hyphens, perhaps after `*.`.
pub fn is_domain(text: &str) -> bool {
    let name = text.strip_prefix("*.").unwrap_or(text);
    let is_label = |label: &str| !label.is_empty() && label.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    name.contains('.') && name.split('.').all(is_label)
}
