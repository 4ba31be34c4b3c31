//! Volumes. An agent reaches the contents of its own by mounting them, where policy sees each path.

use sandgate_policies::{Operation, Own};

use crate::daytona::api::DaytonaRequest;
use crate::drivers::owned::{self, Catalogue, Made};
use crate::wire::json::is_truthy;
use crate::{Call, Caller, Refusal};

static VOLUMES: Catalogue = Catalogue { kind: Own::Volume, key: owned::volume_key, id: "id", hide: |_, _| {} };
/// Any other field, such as an existing bucket, could reach the account's data.
const PLAIN: [&str; 4] = ["name", "size_gib", "type", "region_id"];

/// `rest` follows `volumes` in the path.
pub async fn decode(request: DaytonaRequest, rest: &[&str], caller: &dyn Caller) -> Result<Call, Refusal> {
    let route = request.route();
    let is_plain = request.body.iter().all(|(name, value)| PLAIN.contains(&name.as_str()) || !is_truthy(value));
    match (request.head.method.as_str(), rest) {
        ("GET", [] | ["search"]) => Ok(VOLUMES.list(request, &route, caller)),
        ("POST", []) if is_plain && !owned::acts_for_account(caller, &route) => {
            VOLUMES.make(request, (&route, Vec::new()), Made::default(), caller)
        }
        ("GET", ["by-name", _]) => VOLUMES.one(request, (2, &route), caller).await,
        ("GET" | "DELETE", [_]) => VOLUMES.one(request, (1, &route), caller).await,
        _ => Ok(request.relayed(crate::account_wide(&route))),
    }
}

/// What a create's mounts need, if it has any.
pub async fn mount(create: &mut DaytonaRequest, caller: &dyn Caller) -> Result<Option<Operation>, Refusal> {
    let field = create.generation().pick("volumeId", "volume");
    let Some(mounts) = create.body.get_mut("volumes").filter(|mounts| is_truthy(mounts)) else { return Ok(None) };
    VOLUMES.mount(caller, mounts, field, "create with volumes").await.map(Some)
}
