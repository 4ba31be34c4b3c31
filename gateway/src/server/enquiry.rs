//! The routes at which an agent asks about itself.

use std::sync::Arc;

use http::{Method, StatusCode};
use sandgate_adapters::Refusal;
use sandgate_adapters::wire::{Request, Response, json, read};
use serde_json::{Value, json};

use crate::net::Peer;
use crate::pipeline::{Gateway, let_in};

pub const RIGHTS: &str = "/v1/rights";
pub const CHECK: &str = "/v1/check";

pub async fn serve(gateway: &Arc<Gateway>, request: Request, peer: &Peer) -> Response {
    match answer(gateway, request, peer).await {
        Ok(answer) => json::response(StatusCode::OK, &answer),
        Err(refusal) => json::response(refusal.status(), &json!({"message": refusal.for_agent()})),
    }
}

async fn answer(gateway: &Arc<Gateway>, mut request: Request, peer: &Peer) -> Result<Value, Refusal> {
    let caller = let_in(gateway, &mut request, peer).await?;
    let (head, body) = request.into_parts();
    match (&head.method, head.uri.path()) {
        (&Method::GET, RIGHTS) => caller.rights().await,
        (&Method::POST, CHECK) => caller.try_line(json::parse(&read(&head.headers, body).await?)?).await,
        _ => Err(Refusal::invalid(format!("the routes are GET {RIGHTS} and POST {CHECK}"))),
    }
}
