//! What kind of account the provider plays. With no switch on, it is an ordinary paid one at each provider's cloud.

use std::collections::HashSet;
use std::sync::Arc;

use axum::extract::State;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::Backend;
use crate::web::{self, Failure};

pub const PATH: &str = "/local/switches";

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Switch {
    /// E2B has enabled `egressProxy` for the team.
    E2bEgressProxy,
    /// Tiers 1 and 2.
    DaytonaLowTier,
    /// The open-source server, which has only v0.
    DaytonaSelfHosted,
    /// The image has zsh.
    DaytonaZsh,
    /// A change of a v2 network policy is `pending` until it has been read once.
    DaytonaSlowPolicy,
    /// A change of a v2 network policy ends as `failed`.
    DaytonaFailingPolicy,
    /// The workspace's image builder is 2024.10.
    ModalOldBuilder,
}

#[derive(Clone, Default)]
pub struct Switches(Arc<Mutex<HashSet<Switch>>>);

impl Switches {
    pub fn is_on(&self, switch: Switch) -> bool {
        self.0.lock().contains(&switch)
    }
}

/// Takes the list of all that are to be on.
pub async fn set(State(backend): State<Backend>, headers: HeaderMap, body: Bytes) -> (StatusCode, String) {
    let set = || {
        if !web::is_secret(web::header(&headers, "x-api-key"), &backend.api_key) {
            return Err(Failure::unauthenticated("invalid API key"));
        }
        web::parse(&body).map(|all| *backend.switches.0.lock() = all)
    };
    set().map_or_else(|failure| (failure.status, failure.message), |()| (StatusCode::NO_CONTENT, String::new()))
}
