//! Holds each request to the role of the person who makes it.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{RawPathParams, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use sandgate_audit::Scope;
use sandgate_policies::Agent;

use super::access::Role;
use super::{Admin, Administrator, Problem, agents};

/// What a route's action must be permitted on.
#[derive(Clone, Copy)]
pub enum On {
    Gateway,
    /// The one that the path names.
    Agent,
    /// The handler is given the `Scope` of those that it is permitted on, and shows nothing of any other.
    SomeAgents,
    /// The handler finds out which agent the request is about, and asks the role.
    AnAgent,
    /// As `AnAgent`, and the right to decide approvals will do as well.
    Approvals,
}

/// A request that has passed its route's check, for its handler to ask more about.
#[derive(Clone)]
pub struct Asking {
    admin: Arc<Admin>,
    pub person: Administrator,
    pub role: Role,
    /// Its method and path.
    request: String,
    is_read: bool,
}

pub async fn authorize(
    State((admin, action, on)): State<(Arc<Admin>, &'static str, On)>,
    Extension(person): Extension<Administrator>,
    parameters: RawPathParams,
    mut request: Request,
    next: Next,
) -> Response {
    let (line, is_read) = (format!("{} {}", request.method(), request.uri().path()), request.method().is_safe());
    let asking = Asking { role: admin.role(&person), admin, person, request: line, is_read };
    let named = parameters.iter().find(|(name, _)| *name == "id" && request.uri().path().starts_with("/v1/agents/"));
    match asking.check(action, on, named.and_then(|(_, id)| agents::entry_id(id).ok())).await {
        Ok(scope) => {
            if let Some(scope) = scope {
                request.extensions_mut().insert(scope);
            }
            request.extensions_mut().insert(asking);
            next.run(request).await
        }
        Err(problem) => problem.after_reading(request.into_body()).await.into_response(),
    }
}

impl On {
    /// Whether the role could pass it, for some agent.
    pub fn is_open_to(self, role: &Role, action: &str) -> bool {
        match self {
            Self::Gateway => role.allows(action, None),
            Self::Agent | Self::SomeAgents | Self::AnAgent => role.might(action),
            Self::Approvals => role.might(action) || role.might("decideApprovals"),
        }
    }
}

impl Admin {
    pub(super) fn role(&self, person: &Administrator) -> Role {
        match &self.access {
            Some(access) => access.roles.of(person, access.gateway.policies.current()),
            None => Role::unlimited(person),
        }
    }
}

impl Asking {
    async fn check(&self, action: &'static str, on: On, named: Option<String>) -> Result<Option<Arc<Scope>>, Problem> {
        match on {
            On::Agent => {
                // Another replica may have just moved the agent. A store that is away must not hold up the kill switch.
                if !self.role.allows(action, None) && self.role.might(action) {
                    self.admin.records.registry.catch_up().await?;
                }
                self.require(action, named.map(|id| self.admin.records.registry.principal(&id)).as_deref())?;
            }
            _ if !on.is_open_to(&self.role, action) => return Err(self.lacks(action, named.as_deref())),
            On::SomeAgents => return self.scope(action).await.map(Some),
            On::Gateway | On::AnAgent | On::Approvals => {}
        }
        Ok(None)
    }

    pub async fn scope(&self, action: &'static str) -> Result<Arc<Scope>, Problem> {
        let (role, registry) = (self.role.clone(), self.admin.records.registry.clone());
        if !role.covers_everything(action) {
            registry.catch_up().await?;
        }
        tokio::task::spawn_blocking(move || Arc::new(role.scope(action, &registry))).await.map_err(Problem::unavailable)
    }

    /// On this agent, or with none on the gateway.
    pub fn require(&self, action: &str, about: Option<&Agent>) -> Result<(), Problem> {
        match self.role.allows(action, about) {
            true => Ok(()),
            false => Err(self.lacks(action, about.map(|agent| agent.id.as_str()))),
        }
    }

    /// Tells which of `actions` the person may take on an agent.
    pub fn offers<const N: usize>(&self, actions: [&'static str; N]) -> impl Fn(&str) -> Vec<&'static str> {
        let alike = actions.map(|action| (action, self.role.covers_everything(action), self.role.might(action)));
        move |agent| {
            let covers = |action| self.role.covers(action, &self.admin.records.registry.principal(agent));
            let permitted = alike.iter().filter(|(action, always, might)| *always || (*might && covers(action)));
            permitted.map(|(action, ..)| *action).collect()
        }
    }

    /// For an answer that cannot be cut down to some agents.
    pub async fn require_for_all(&self, action: &'static str) -> Result<(), Problem> {
        match self.scope(action).await?.is_everything() {
            true => Ok(()),
            false => Err(self.refuse(action, "", "for every agent")),
        }
    }

    pub fn lacks(&self, action: &str, agent: Option<&str>) -> Problem {
        let is_scoped = self.role.might(action);
        let limit = match agent {
            _ if !is_scoped => "",
            Some(_) => "for this agent",
            None => "for the whole gateway",
        };
        self.refuse(action, agent.unwrap_or_default(), limit)
    }

    /// Records the refusal. `limit` ends the sentence that says why.
    pub fn refuse(&self, action: &str, agent: &str, limit: &str) -> Problem {
        let detail = format!("{} has no role that permits {action} {limit}", self.person.name).trim_end().to_owned();
        let record = self.person.refused(action, agent, self.request.clone(), &detail);
        match self.admin.access.as_ref().filter(|_| self.is_read) {
            Some(access) => access.journal.read_refused(record),
            None => drop(self.admin.records.note(record)),
        }
        Problem::new(StatusCode::FORBIDDEN, detail)
    }
}
