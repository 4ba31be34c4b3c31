//! Why a call stopped. Each adapter renders it in its provider's error shape.

use std::time::Duration;

use http::StatusCode;

/// The message goes to the agent and the audit log, so it never holds a secret or a provider's address.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: Kind,
    pub message: String,
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    TooLarge,
    /// Over a quota or a rate.
    Limited,
    /// Nothing reached the provider, so the call is safe to repeat.
    Unavailable,
    /// The call may have taken effect, so it must not be repeated blindly.
    Failed,
    /// The same, because the connection to the provider broke. A client that would retry that directly may do so.
    Broken,
}

impl Refusal {
    pub fn new(kind: Kind, message: impl ToString) -> Self {
        Self {
            kind,
            message: message.to_string(),
            retry_after: (kind == Kind::Unavailable).then_some(Duration::from_secs(1)),
        }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(Kind::Invalid, message)
    }

    pub fn forbidden(message: impl ToString) -> Self {
        Self::new(Kind::Forbidden, message)
    }

    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(Kind::Unavailable, message)
    }

    pub fn failed(message: impl ToString) -> Self {
        Self::new(Kind::Failed, message)
    }

    pub fn broken(message: impl ToString) -> Self {
        Self::new(Kind::Broken, message)
    }

    /// For a route that is neither mapped nor refused on purpose. The coverage tests look for these words.
    pub fn unknown_route(method: &http::Method, path: &str) -> Self {
        Self::forbidden(format!("this gateway does not know the route {method} {path:.200}"))
    }

    /// The same, with the record that tells more.
    pub fn with_audit_id(self, id: uuid::Uuid) -> Self {
        Self { message: format!("{} (audit id {id})", self.message), ..self }
    }

    pub fn status(&self) -> StatusCode {
        match self.kind {
            Kind::Invalid => StatusCode::BAD_REQUEST,
            Kind::Unauthenticated => StatusCode::UNAUTHORIZED,
            Kind::Forbidden => StatusCode::FORBIDDEN,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Kind::Limited => StatusCode::TOO_MANY_REQUESTS,
            Kind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Kind::Failed | Kind::Broken => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// The message as an agent reads it, which has to tell the gateway's word from the provider's.
    pub fn for_agent(&self) -> String {
        format!("Sandgate: {}", self.message)
    }
}
