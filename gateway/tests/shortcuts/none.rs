// The whole way, which compiles. Every other file here leaves out a part of it.

use std::sync::Arc;

use sandgate::pipeline::*;

async fn govern(gateway: &Arc<Gateway>, origin: Origin, presented: &Presented) -> Option<Arc<Permit>> {
    let (identity, _) = authenticate_proxy_user(gateway, presented).await.ok()?;
    let within_limits = limit(gateway, identity, origin, Charge::Call).await.ok()?;
    let context = admit(within_limits).await.ok()?;
    record(decide(context, Default::default()).await).await.ok()
}
