//! Bodies: small ones read whole within limits, and the rest streamed.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::HeaderMap;
use http_body::{Body as _, Frame};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};

use crate::{Kind, Refusal};

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

/// The most that a request may hold if it has to be read whole.
pub const CONTROL_LIMIT: usize = 8 << 20;
const REPLY_LIMIT: usize = 64 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(30);

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(Into::into).boxed_unsync()
}

/// A successful reply of the gateway's own.
pub fn typed(content_type: &'static str, bytes: impl Into<Bytes>) -> super::Response {
    let mut response = http::Response::new(full(bytes));
    response.headers_mut().insert("content-type", http::HeaderValue::from_static(content_type));
    response
}

pub fn empty() -> Body {
    Body::default()
}

pub fn streamed(chunks: impl Stream<Item = Result<Bytes, Refusal>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map_ok(Frame::data).map_err(Into::into)).boxed_unsync()
}

pub fn chunks(body: Body) -> impl Stream<Item = Result<Bytes, Refusal>> + Send + Unpin {
    body.into_data_stream().map_err(refusal_in)
}

/// An agent's control body. A compressed one is never unpacked, so it cannot grow.
pub async fn read(headers: &HeaderMap, body: Body) -> Result<Bytes, Refusal> {
    let too_large =
        || Refusal::new(Kind::TooLarge, format!("the request's body is over the limit of {} MiB", CONTROL_LIMIT >> 20));
    if headers.get_all("content-encoding").iter().any(|encoding| encoding != "identity") {
        return Err(Refusal::invalid("a compressed body is not accepted on this route"));
    }
    if body.size_hint().lower() > CONTROL_LIMIT as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(READ_TIMEOUT, collect(body, CONTROL_LIMIT)).await {
        Ok(Ok(whole)) => whole.ok_or_else(too_large),
        Ok(Err(_)) => Err(Refusal::invalid("the request's body broke off")),
        Err(_) => {
            Err(Refusal::invalid(format!("the request's body took more than {} s to arrive", READ_TIMEOUT.as_secs())))
        }
    }
}

/// A provider's reply that has to be rewritten.
pub async fn read_reply(body: Body) -> Result<Bytes, Refusal> {
    collect(body, REPLY_LIMIT).await?.ok_or_else(|| Refusal::failed("the provider's reply is too large to check"))
}

/// Why a body ended early.
pub fn refusal_in(error: BoxError) -> Refusal {
    error.downcast().map_or_else(|_| Refusal::broken("the stream broke off"), |refusal| *refusal)
}

/// `None` past the limit.
async fn collect(body: Body, limit: usize) -> Result<Option<Bytes>, Refusal> {
    let (mut chunks, mut whole) = (chunks(body), Vec::new());
    while let Some(chunk) = chunks.try_next().await? {
        if whole.len() + chunk.len() > limit {
            return Ok(None);
        }
        whole.extend_from_slice(&chunk);
    }
    Ok(Some(whole.into()))
}
