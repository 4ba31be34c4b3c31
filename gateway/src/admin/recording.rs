//! One command's captured output, to be played back.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Path, State};
use axum::response::Response;
use http::StatusCode;
use sandgate_audit::export::asciicast;
use sandgate_audit::{Filter, Scope, query};
use uuid::Uuid;

use super::audit::download;
use super::{Admin, Administrator, Problem};

pub async fn cast(
    State(admin): State<Arc<Admin>>,
    Extension(person): Extension<Administrator>,
    Extension(scope): Extension<Arc<Scope>>,
    Path(id): Path<Uuid>,
) -> Result<Response, Problem> {
    let missing = |detail: String| Problem::new(StatusCode::NOT_FOUND, detail);
    let filter = Filter { id: Some(id), scope: Some(scope), ..Filter::default() };
    let call = query(&admin.records.reader, &filter, 1)
        .await?
        .pop()
        .ok_or_else(|| missing(format!("there is no call {id}")))?;
    let cast = asciicast(&call).ok_or_else(|| {
        missing(format!(
            "no output of {id} is on record. It is stored when a command ends, if audit.capture_output_bytes is set"
        ))
    })?;
    admin.exporting(&person, format!("asciicast, id {id}")).await?;
    Ok(download(&format!("{id}.cast"), "application/x-asciicast", cast))
}
