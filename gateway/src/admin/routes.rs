//! Every route of the API, with the Cedar action that it needs. `openapi.yaml` describes the same routes.

use std::sync::Arc;

use axum::extract::{RawPathParams, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post, put};
use axum::{Extension, Json, Router};
use http::StatusCode;
use serde_json::Value;

use super::{Admin, Administrator, Problem, activity, agents, approvals, audit, credentials, policies, reports};

type Route = (&'static str, &'static str, MethodRouter<Arc<Admin>>);

fn table() -> Vec<Route> {
    vec![
        ("/v1/agents", "readRegistry", get(agents::list)),
        ("/v1/agents/{id}", "readRegistry", get(agents::show)),
        ("/v1/agents/{id}", "manageAgents", put(agents::register)),
        ("/v1/agents/{id}/suspend", "suspendAgents", post(agents::suspend)),
        ("/v1/agents/{id}/resume", "manageAgents", post(agents::resume)),
        ("/v1/agents/{id}/retire", "manageAgents", post(agents::retire)),
        ("/v1/agents/{id}/tokens", "issueCredentials", post(credentials::token)),
        ("/v1/agents/{id}/certificates", "issueCredentials", post(credentials::certificate)),
        ("/v1/sandboxes", "readRegistry", get(agents::sandboxes)),
        ("/v1/ca/bundle", "readRegistry", get(credentials::bundle)),
        ("/v1/ca/rotations", "issueCredentials", post(credentials::rotate)),
        ("/v1/audit/calls", "readAudit", get(audit::calls)),
        ("/v1/audit/verification", "readAudit", get(audit::verification).post(audit::verification_against)),
        ("/v1/audit/keys", "readAudit", get(audit::keys)),
        ("/v1/audit/exports/{format}", "readAudit", get(audit::export)),
        ("/v1/audit/reports/{report}", "readAudit", get(reports::report)),
        ("/v1/audit/calls/{id}/draft", "readAudit", get(policies::draft)),
        ("/v1/audit/calls/{id}/processes", "readAudit", get(activity::processes)),
        ("/v1/audit/calls/{id}/files", "readAudit", get(activity::files)),
        ("/v1/policies", "readPolicies", get(policies::show)),
        ("/v1/policies/checks", "readPolicies", post(policies::check)),
        ("/v1/approvals", "readAudit", get(approvals::list)),
        ("/v1/approvals/{id}/approve", "decideApprovals", post(approvals::approve)),
        ("/v1/approvals/{id}/reject", "decideApprovals", post(approvals::reject)),
    ]
}

/// Expects an `Administrator` in each request's extensions.
pub fn api(admin: Admin) -> Router {
    let admin = Arc::new(admin);
    let guarded = table().into_iter().fold(Router::new(), |router, (path, action, handler)| {
        router.route(path, handler.route_layer(from_fn_with_state((admin.clone(), action), authorize)))
    });
    guarded.route("/v1/me", get(me)).with_state(admin)
}

pub async fn openapi() -> Result<Json<Value>, Problem> {
    serde_saphyr::from_str(include_str!("openapi.yaml")).map(Json).map_err(Problem::unavailable)
}

/// Who is signed in, and what they may do.
async fn me(State(admin): State<Arc<Admin>>, Extension(person): Extension<Administrator>) -> Json<Value> {
    let actions: std::collections::BTreeSet<_> =
        table().into_iter().map(|(_, action, _)| action).filter(|action| admin.allows(&person, action, None)).collect();
    Json(serde_json::json!({"name": person.name, "groups": person.groups, "actions": actions}))
}

async fn authorize(
    State((admin, action)): State<(Arc<Admin>, &'static str)>,
    Extension(person): Extension<Administrator>,
    parameters: RawPathParams,
    request: Request,
    next: Next,
) -> Response {
    let named = parameters.iter().find(|(name, _)| *name == "id" && request.uri().path().starts_with("/v1/agents/"));
    let about = named.and_then(|(_, id)| agents::entry_id(id).ok());
    if admin.allows(&person, action, about.as_deref()) {
        return next.run(request).await;
    }
    let detail = format!("{} has no role that permits {action}", person.name);
    if !request.method().is_safe() {
        admin.refused(
            &person,
            (action, about.as_deref().unwrap_or_default(), format!("{} {}", request.method(), request.uri().path())),
            &detail,
        );
    }
    Problem::new(StatusCode::FORBIDDEN, detail).after_reading(request.into_body()).await.into_response()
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
            table().into_iter().map(|(path, action, _)| (path, action)).collect()
        );
    }
}
