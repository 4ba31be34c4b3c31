//! Sandboxes that no create announces: a caller's own machine, or a session that its first call starts.

use std::sync::Arc;

use sandgate_policies::{CreateSandbox, Operation};

use crate::wire::Response;
use crate::{Call, Caller, Intent, Kind, Link, NewSandbox, Refusal};

/// The first call about `sandbox` is decided as its create too. Nothing would tell the gateway of its end, so it has an
/// owner and marks, and is never counted as live.
pub async fn call<F>(
    caller: &mut dyn Caller,
    sandbox: NewSandbox,
    intent: impl Into<Intent>,
    forward: impl FnOnce(Arc<dyn Link>) -> F + Send + 'static,
) -> Result<Call, Refusal>
where
    F: Future<Output = Result<Response, Refusal>> + Send + 'static,
{
    let intent = intent.into();
    match caller.select(&sandbox.id).await {
        Err(unknown) if unknown.kind == Kind::NotFound => {}
        selected => return selected.map(|_| Call::new(intent, forward)),
    }
    let create = CreateSandbox { template: sandbox.template.clone(), ..CreateSandbox::default() };
    Ok(Call::new(Operation::CreateSandbox(create), async move |link| {
        link.sandboxes().adopt(sandbox).await?;
        link.sandboxes().ended().await;
        forward(link.admit(intent).await?).await
    }))
}
