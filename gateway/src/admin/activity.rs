//! What the guard saw one exec do, a page at a time.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use sandgate_audit::{Filter, Line, Scope, Tree, trees};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Admin, Page, Problem, page_size};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Paging {
    #[serde(default)]
    after: usize,
    limit: Option<u32>,
}

#[derive(Serialize)]
pub struct Lines {
    /// Of all that the exec did. Empty if the guard reported nothing.
    summary: String,
    total: usize,
    #[serde(flatten)]
    page: Page<Line>,
}

pub async fn processes(
    State(admin): State<Arc<Admin>>,
    Extension(scope): Extension<Arc<Scope>>,
    Path(id): Path<Uuid>,
    Query(paging): Query<Paging>,
) -> Result<Json<Lines>, Problem> {
    let tree = tree(&admin, scope, id).await?;
    Ok(paging.of(tree.summary, tree.processes))
}

pub async fn files(
    State(admin): State<Arc<Admin>>,
    Extension(scope): Extension<Arc<Scope>>,
    Path(id): Path<Uuid>,
    Query(paging): Query<Paging>,
) -> Result<Json<Lines>, Problem> {
    let tree = tree(&admin, scope, id).await?;
    Ok(paging.of(tree.summary, tree.files))
}

async fn tree(admin: &Admin, scope: Arc<Scope>, id: Uuid) -> Result<Tree, Problem> {
    let mut found =
        trees(&admin.records.reader, Filter { parent: Some(id), scope: Some(scope), ..Filter::default() }).await?;
    Ok(found.remove(&id).unwrap_or_default())
}

impl Paging {
    fn of(&self, summary: String, lines: Vec<Line>) -> Json<Lines> {
        let (total, size) = (lines.len(), page_size(self.limit) as usize);
        let next = Some(self.after.saturating_add(size)).filter(|next| *next < total).map(|next| next.to_string());
        let items = lines.into_iter().skip(self.after).take(size).collect();
        Json(Lines { summary, total, page: Page { items, next } })
    }
}
