//! Every route of the API, with the Cedar action that it needs. `openapi.yaml` describes the same routes.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::middleware::from_fn_with_state;
use axum::routing::{MethodRouter, get, post, put};
use axum::{Extension, Json, Router};
use serde_json::Value;

use super::authorize::{On, authorize};
use super::policies::rollout;
use super::{
    Admin, Administrator, Problem, activity, agents, alerts, approvals, audit, credentials, policies, recording,
    reports, rights, sandboxes,
};

type Route = (&'static str, &'static str, On, MethodRouter<Arc<Admin>>);

fn table() -> Vec<Route> {
    let push = post(rollout::push).layer(DefaultBodyLimit::max(rollout::LARGEST_PUSH));
    vec![
        ("/v1/agents", "readRegistry", On::SomeAgents, get(agents::list)),
        ("/v1/agents/{id}", "readRegistry", On::AnAgent, get(agents::show)),
        ("/v1/agents/{id}", "manageAgents", On::AnAgent, put(agents::register)),
        ("/v1/agents/{id}/rights", "readRegistry", On::AnAgent, get(rights::show)),
        ("/v1/agents/{id}/checks", "manageAgents", On::AnAgent, post(agents::check)),
        ("/v1/agents/{id}/suspend", "suspendAgents", On::Agent, post(agents::suspend)),
        ("/v1/agents/{id}/resume", "manageAgents", On::Agent, post(agents::resume)),
        ("/v1/agents/{id}/retire", "manageAgents", On::Agent, post(agents::retire)),
        ("/v1/agents/{id}/tokens", "issueCredentials", On::Agent, post(credentials::token)),
        ("/v1/agents/{id}/certificates", "issueCredentials", On::Agent, post(credentials::certificate)),
        ("/v1/sandboxes", "readRegistry", On::SomeAgents, get(agents::sandboxes)),
        ("/v1/sandboxes/{id}", "readRegistry", On::AnAgent, get(sandboxes::show)),
        ("/v1/sandboxes/{id}/quarantine", "suspendAgents", On::AnAgent, post(sandboxes::quarantine)),
        ("/v1/sandboxes/{id}/snapshot", "suspendAgents", On::AnAgent, post(sandboxes::snapshot)),
        ("/v1/sandboxes/{id}/kill", "suspendAgents", On::AnAgent, post(sandboxes::kill)),
        ("/v1/sandboxes/{id}/release", "manageAgents", On::AnAgent, post(sandboxes::release)),
        ("/v1/sandboxes/{id}/restore", "manageAgents", On::AnAgent, post(sandboxes::restore)),
        ("/v1/alerts", "readAudit", On::SomeAgents, get(alerts::list)),
        ("/v1/alerts/{id}/acknowledge", "acknowledgeAlerts", On::AnAgent, post(alerts::acknowledge)),
        ("/v1/audit/calls/{id}/cast", "readAudit", On::SomeAgents, get(recording::cast)),
        ("/v1/ca/bundle", "readRegistry", On::AnAgent, get(credentials::bundle)),
        ("/v1/ca/rotations", "issueCredentials", On::Gateway, post(credentials::rotate)),
        ("/v1/audit/calls", "readAudit", On::SomeAgents, get(audit::calls)),
        (
            "/v1/audit/verification",
            "readAudit",
            On::Gateway,
            get(audit::verification).post(audit::verification_against),
        ),
        ("/v1/audit/keys", "readAudit", On::Gateway, get(audit::keys)),
        ("/v1/audit/exports/{format}", "readAudit", On::SomeAgents, get(audit::export)),
        ("/v1/audit/reports/{report}", "readAudit", On::SomeAgents, get(reports::report)),
        ("/v1/audit/calls/{id}/draft", "readAudit", On::SomeAgents, get(policies::draft)),
        ("/v1/audit/calls/{id}/processes", "readAudit", On::SomeAgents, get(activity::processes)),
        ("/v1/audit/calls/{id}/files", "readAudit", On::SomeAgents, get(activity::files)),
        ("/v1/policies", "readPolicies", On::Gateway, get(policies::show)),
        ("/v1/policies/checks", "readPolicies", On::Gateway, post(policies::trial::check)),
        ("/v1/policies/versions/{version}", "readPolicies", On::Gateway, get(policies::version)),
        ("/v1/policies/status", "readPolicies", On::Gateway, get(rollout::status)),
        ("/v1/policies/releases", "readPolicies", On::Gateway, get(rollout::releases)),
        ("/v1/policies/releases", "pushPolicies", On::Gateway, push),
        ("/v1/policies/rollbacks", "rollBackPolicies", On::Gateway, post(rollout::roll_back)),
        ("/v1/approvals", "readAudit", On::Approvals, get(approvals::list)),
        ("/v1/approvals/{id}/approve", "decideApprovals", On::AnAgent, post(approvals::approve)),
        ("/v1/approvals/{id}/reject", "decideApprovals", On::AnAgent, post(approvals::reject)),
    ]
}

/// Expects an `Administrator` in each request's extensions.
pub fn api(admin: Admin) -> Router {
    let admin = Arc::new(admin);
    let guarded = table().into_iter().fold(Router::new(), |router, (path, action, on, handler)| {
        router.route(path, handler.route_layer(from_fn_with_state((admin.clone(), action, on), authorize)))
    });
    guarded.route("/v1/me", get(me)).with_state(admin)
}

pub async fn openapi() -> Result<Json<Value>, Problem> {
    serde_saphyr::from_str(include_str!("openapi.yaml")).map(Json).map_err(Problem::unavailable)
}

/// Who is signed in, and what they may do to some agent at least.
async fn me(State(admin): State<Arc<Admin>>, Extension(person): Extension<Administrator>) -> Json<Value> {
    let role = admin.role(&person);
    let routes =
        table().into_iter().filter(|(_, action, on, _)| !matches!(on, On::Approvals) && on.is_open_to(&role, action));
    let actions: std::collections::BTreeSet<_> = routes.map(|(_, action, ..)| action).collect();
    let everywhere: Vec<_> = actions.iter().filter(|action| role.covers_everything(action)).collect();
    let Administrator { name, groups } = person;
    Json(
        serde_json::json!({"name": name, "groups": groups, "teams": role.teams(), "actions": actions, "everywhere": everywhere}),
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[tokio::test]
    async fn the_openapi_document_has_exactly_these_routes_and_actions() {
        let document = openapi().await.ok().unwrap().0;
        let operations = document["paths"].as_object().unwrap().iter().flat_map(|(path, methods)| {
            methods
                .as_object()
                .unwrap()
                .values()
                .filter_map(move |operation| Some((path.as_str(), operation.get("x-action")?.as_str()?)))
        });
        assert_eq!(
            operations.collect::<BTreeSet<_>>(),
            table().into_iter().map(|(path, action, ..)| (path, action)).collect()
        );
    }
}
