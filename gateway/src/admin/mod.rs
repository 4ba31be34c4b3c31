//! The admin API. The command line and the console are its clients.

mod access;
mod activity;
mod agents;
mod alerts;
mod approvals;
mod archived;
mod audit;
mod authorize;
mod change;
mod console;
mod credentials;
mod policies;
mod problem;
mod profile_change;
mod recording;
mod reports;
mod rights;
mod routes;
mod sandboxes;
mod service;

use std::sync::Arc;

use axum::Router;
use sandgate_policies::PolicySet;
use serde::{Deserialize, Serialize};

pub use self::access::{Roles, new_terminal_secret, session_id};
pub use self::agents::{StatusChange, entry_id};
pub use self::alerts::Comment;
pub use self::approvals::Reply;
pub use self::audit::{Outside, read_checkpoints};
pub use self::credentials::{CertificateRequest, Rotation, TokenRequest};
pub use self::policies::{Push, Rollback};
pub use self::problem::Problem;
pub use self::reports::REPORTS;
pub use self::sandboxes::Instruction;
pub use self::service::Service;
use crate::config::Config;
use crate::state::Records;

pub struct Admin {
    config: Arc<Config>,
    records: Arc<Records>,
    /// `None` inside the command line's own process, where no role applies.
    access: Option<Arc<access::Access>>,
    /// There too, the policies, which are loaded when they are first needed.
    own_policies: tokio::sync::OnceCell<Result<Arc<PolicySet>, String>>,
}

/// Who is using the API. Whatever lets a request in adds this to its extensions.
#[derive(Clone, Serialize, Deserialize)]
pub struct Administrator {
    pub name: String,
    pub groups: Vec<String>,
}

/// One page of a list. `next` is the `after` for the page that follows.
#[derive(Serialize, Deserialize)]
pub struct Page<T> {
    pub items: Vec<T>,
    pub next: Option<String>,
}

/// An item of a list, with what the person may do about it if they asked. The console offers no more than that.
#[derive(Serialize)]
pub struct Offered<T> {
    #[serde(flatten)]
    item: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    may: Option<Vec<&'static str>>,
}

/// The API with no listener and no roles.
pub fn in_process(config: Arc<Config>, records: Arc<Records>) -> Router {
    routes::api(Admin::new(config, records, None)).layer(axum::middleware::map_response(problem::as_problem))
}

impl Admin {
    fn new(config: Arc<Config>, records: Arc<Records>, access: Option<Arc<access::Access>>) -> Self {
        Self { config, records, access, own_policies: Default::default() }
    }
}

fn page_size(asked: Option<u32>) -> u32 {
    asked.unwrap_or(100).clamp(1, 1_000)
}

impl<T> Page<T> {
    /// `items` holds one more than a page, if there is more.
    fn of(mut items: Vec<T>, size: u32, cursor: impl Fn(&T) -> String) -> Self {
        let more = items.len() > size as usize;
        items.truncate(size as usize);
        Self { next: items.last().filter(|_| more).map(cursor), items }
    }

    fn offering(self, is_asked: bool, may: impl Fn(&T) -> Vec<&'static str>) -> Page<Offered<T>> {
        let items = self.items.into_iter().map(|item| Offered { may: is_asked.then(|| may(&item)), item });
        Page { items: items.collect(), next: self.next }
    }
}
