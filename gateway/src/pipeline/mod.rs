//! The way of a call. [`govern`] lists the steps.
//!
//! Each step returns a value whose fields are private to that step's module, and the next step demands that value. So a
//! step cannot be skipped or reordered, and `tests/shortcuts` shows that each attempt fails to compile. The egress proxy
//! and the gateway's own calls have other ways to be read and forwarded, and take the same steps in between.

mod admit;
mod authenticate;
mod context;
mod decide;
mod enquiry;
mod forward;
mod gateway;
mod guarded;
mod internal;
mod limit;
mod permit;
mod prepare;
mod providers;
mod record;
mod refused_run;
mod rehearsal;

use std::sync::Arc;

use http::{HeaderValue, StatusCode};
use sandgate_adapters::wire::{Request, Response};
use sandgate_adapters::{Credential, Refusal, Site};

pub use self::admit::{DOCTOR, Mandate, admit};
pub use self::authenticate::{Identity, authenticate, authenticate_proxy_user};
pub use self::context::{CallContext, Origin};
pub use self::decide::{Allowed, Denied, decide};
pub use self::enquiry::{Trial, let_in};
pub use self::gateway::{Addresses, Gateway};
pub use self::guarded::GuardedExec;
pub use self::internal::InternalClient;
pub use self::limit::{Charge, WithinLimits, limit};
pub use self::permit::Permit;
pub use self::providers::Provider;
pub use self::record::record;
pub use self::rehearsal::Rehearsal;
pub use crate::features::proxy_credentials::Presented;
use crate::net::{Peer, text};

/// Answers one call from an SDK. The steps return refusals, and this is the one place that renders them.
pub async fn handle(gateway: &Arc<Gateway>, request: Request, peer: &Peer, site: Arc<Site>) -> Response {
    let (head, body) = request.into_parts();
    let Some((adapter, recognised)) = gateway.providers.recognise(&head, &site) else {
        return text(StatusCode::NOT_FOUND, "no provider has this route");
    };
    let request = Request::from_parts(head, body);
    let origin = Origin::of_request(&request, adapter, peer, site);
    govern(gateway, origin, peer, recognised.credential, request).await.unwrap_or_else(|refusal| {
        let mut response = (recognised.render)(&refusal);
        if let Some(wait) = refusal.retry_after {
            response.headers_mut().insert("retry-after", HeaderValue::from(wait.as_secs().max(1)));
        }
        response
    })
}

async fn govern(
    gateway: &Arc<Gateway>,
    origin: Origin,
    peer: &Peer,
    credential: Option<Credential>,
    request: Request,
) -> Result<Response, Refusal> {
    // Limits need a name to count by. Checking a signature gives one, and reads neither the body nor the store.
    let identity = authenticate(gateway, &origin, peer, credential).await?;
    let within_limits = limit(gateway, identity, origin, Charge::Call).await?;
    let mut context = admit(within_limits).await?;
    let (call, _memory) = context.decode(request).await?;
    let fallback = refused_run::Fallback::new(&context, call.refused_run);
    // Boxed, so that the memory of a step is freed while the later ones wait.
    let decided = Box::pin(decide(context, call.intent)).await;
    let answer = match Box::pin(record(decided)).await {
        Ok(permit) => forward::forward(permit, call.forward).await,
        Err(refusal) => Err(refusal),
    };
    match (answer, fallback) {
        (Err(refusal), Some(fallback)) => Box::pin(fallback.answer(refusal)).await,
        (answer, _) => answer,
    }
}
