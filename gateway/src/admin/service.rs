//! The admin listener: the API behind sign-in, and the few things that come before it.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use http::HeaderValue;
use http_body_util::BodyExt;
use sandgate_adapters::wire;
use tower::ServiceExt;

use super::access::{self, Access};
use super::{Admin, console, problem, routes};
use crate::jobs::{Jobs, SECOND};
use crate::net::Peer;
use crate::pipeline::Gateway;

const HEADERS: [(&str, &str); 4] = [
    ("content-security-policy", "default-src 'none'; frame-ancestors 'none'"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

#[derive(Clone)]
pub struct Service(Router);

impl Service {
    pub async fn open(gateway: &Arc<Gateway>, jobs: &mut Jobs) -> anyhow::Result<Self> {
        let settings = gateway.config.admin.as_ref().ok_or_else(|| anyhow::anyhow!("the config has no [admin]"))?;
        let access = Arc::new(Access::open(gateway, settings).await?);
        jobs.refresh(
            "the admin API's tokens and roles",
            SECOND,
            &access,
            |access| async move { access.refresh().await },
        );
        jobs.refresh("the sign-in issuer's keys", 10 * SECOND, &access, |access| async move {
            access.refresh_issuer().await
        });
        let admin = Admin::new(gateway.config.clone(), gateway.records.clone(), Some(access.clone()));
        let router = routes::api(admin)
            .route_layer(from_fn_with_state(access.clone(), sign_in))
            .route("/openapi.json", get(routes::openapi))
            .merge(console::routes())
            .merge(access::routes(access));
        Ok(Self(router.layer(map_response(problem::as_problem))))
    }

    pub async fn handle(self, mut request: wire::Request, peer: Arc<Peer>) -> wire::Response {
        request.extensions_mut().insert(peer);
        let Ok(mut response) = self.0.oneshot(request.map(axum::body::Body::new)).await;
        for (name, value) in HEADERS {
            response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
        }
        response.map(|body| body.map_err(Into::into).boxed_unsync())
    }
}

async fn sign_in(
    State(access): State<Arc<Access>>,
    Extension(peer): Extension<Arc<Peer>>,
    request: Request,
    next: Next,
) -> Response {
    let (mut head, body) = request.into_parts();
    match access.identify(&head.method, &head.headers, &peer).await {
        Ok(person) => {
            crate::net::welcome();
            head.extensions.insert(person);
            next.run(Request::from_parts(head, body)).await
        }
        Err(problem) => ([("www-authenticate", "Bearer")], problem.after_reading(body).await).into_response(),
    }
}
