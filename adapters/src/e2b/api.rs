//! How a request reaches E2B's control plane.

use http::{HeaderMap, Method};

use crate::wire::rest::{JsonApi, JsonRequest};
use crate::wire::{copy_headers, header, scoped, secret_header};
use crate::{Link, Refusal};

pub const NEXT_PAGE: &str = "x-next-token";

pub type ControlRequest = JsonRequest<ControlApi>;

pub struct ControlApi;

impl JsonApi for ControlApi {
    /// A template is named as `name:tag`.
    const HAS_PLAIN_COLONS: bool = true;
    const TAKES_BODY_WITH_ANY_METHOD: bool = true;
    const REPLY_HEADERS: &[&str] = &[NEXT_PAGE];

    fn add_headers(request: &ControlRequest, link: &dyn Link, headers: &mut HeaderMap) -> Result<(), Refusal> {
        copy_headers(&request.head.headers, headers, &["user-agent"]);
        if let Some(key) = header(&request.head.headers, "idempotency-key")? {
            secret_header(headers, "idempotency-key", &scoped(link.agent(), key))?;
        }
        secret_header(headers, "x-api-key", &link.api_key().secret)
    }
}

/// A request of the gateway's own.
pub fn internal(method: Method, path: &[&str]) -> ControlRequest {
    JsonRequest::internal_to(ControlApi, method, path)
}
