//! Modal's protocol: the gRPC control plane, the task command router, and the URLs that connect tokens open.

mod control;
mod execs;
mod grpc;
mod images;
mod messages;
mod network;
mod open_files;
mod router;
mod sandboxes;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use http::StatusCode;

use crate::Backend;
use crate::web::{self, Failure};
use grpc::Call;
use sandboxes::Modal;

/// Starts the path of every call.
pub const PREFIX: &str = "/modal.";
const CONTROL: &str = "/modal.client.ModalClient/";
const ROUTER: &str = "/modal.task_command_router.TaskCommandRouter/";
/// Followed by a path for the sandbox's own server.
const CONNECT: &str = "/modal.connect";

pub fn router(backend: Backend) -> Router {
    Router::new().fallback(dispatch).with_state(Arc::new(Modal::new(backend)))
}

async fn dispatch(State(modal): State<Arc<Modal>>, request: Request) -> Response {
    if request.uri().path().starts_with(CONNECT) {
        return connect(&modal, request).await.unwrap_or_else(|it| (it.status, it.message).into_response());
    }
    grpc::respond(serve(&modal, request).await)
}

async fn serve(modal: &Arc<Modal>, request: Request) -> grpc::Reply {
    let mut call = Call::read(request).await?;
    let path = call.request.uri.path().to_owned();
    let instance = modal.named_in(&path, &call.message);
    modal.backend.journal.note(
        "modal",
        &call.request,
        instance.as_ref().map(|it| it.sandbox.id()),
        Some(&call.message),
    )?;

    if let Some(method) = path.strip_prefix(ROUTER) {
        let instance = instance.ok_or_else(|| Failure::not_found("no such task"))?;
        if !web::is_secret(call.header("authorization").and_then(|it| it.strip_prefix("Bearer ")), &instance.jwt) {
            return Err(Failure::unauthenticated("invalid router token"));
        }
        return router::serve(modal, &instance, method, &mut call).await;
    }
    if !web::is_secret(call.header("x-modal-token-secret"), &modal.backend.api_key) {
        return Err(Failure::unauthenticated("invalid token secret"));
    }
    control::serve(modal, instance, path.strip_prefix(CONTROL).unwrap_or(&path), &call).await
}

async fn connect(modal: &Modal, mut request: Request) -> Result<Response, Failure> {
    let token = web::header(request.headers(), "authorization").and_then(|it| it.strip_prefix("Bearer "));
    let opened = modal.all().into_iter().find_map(|it| {
        let port = *it.connect_tokens.lock().get(token?)?;
        Some((it, port))
    });
    let (instance, port) = opened.ok_or_else(|| Failure::new(StatusCode::UNAUTHORIZED, "invalid connect token"))?;
    let rest = request.uri().path_and_query().and_then(|it| it.as_str().strip_prefix(CONNECT)).unwrap_or_default();
    *request.uri_mut() = format!("/{}", rest.trim_start_matches('/')).parse().map_err(Failure::invalid)?;
    web::forward_to_port(&instance.sandbox, port, request).await
}
