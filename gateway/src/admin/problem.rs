//! Errors as RFC 9457 problem details.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::json;

const CONTENT_TYPE: &str = "application/problem+json";

pub struct Problem {
    pub status: StatusCode,
    pub detail: String,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl ToString) -> Self {
        Self { status, detail: detail.to_string() }
    }

    pub fn invalid(detail: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }

    pub fn unavailable(detail: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    }

    /// A body that is left unread closes the connection under the client's next request.
    pub async fn after_reading(self, body: axum::body::Body) -> Self {
        let _ = tokio::time::timeout(std::time::Duration::from_secs(1), axum::body::to_bytes(body, 64 << 10)).await;
        self
    }
}

impl From<sandgate_registry::Error> for Problem {
    fn from(error: sandgate_registry::Error) -> Self {
        Self::unavailable(error)
    }
}

impl From<sandgate_audit::Error> for Problem {
    fn from(error: sandgate_audit::Error) -> Self {
        match error {
            sandgate_audit::Error::Invalid(cause) => Self::invalid(cause),
            error => Self::unavailable(error),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let body = json!({"type": "about:blank", "title": self.status.canonical_reason(), "status": self.status.as_u16(), "detail": self.detail});
        (self.status, [("content-type", CONTENT_TYPE)], Json(body)).into_response()
    }
}

/// Gives the framework's own refusals the same shape.
pub async fn as_problem(response: Response) -> Response {
    let status = response.status();
    if !status.is_client_error() || response.headers().get("content-type").is_some_and(|kind| kind == CONTENT_TYPE) {
        return response;
    }
    let text = axum::body::to_bytes(response.into_body(), 64 << 10).await.unwrap_or_default();
    let detail = if text.is_empty() {
        status.canonical_reason().unwrap_or_default().into()
    } else {
        String::from_utf8_lossy(&text)
    };
    Problem::new(status, detail).into_response()
}
