//! Warm pools: sandboxes made ahead of time, each of which can answer one create that asks for the same thing.

use std::time::Duration;

use serde_json::Value;

use crate::wire::json::Object;
use crate::wire::scoped;
use crate::{Link, Refusal};

/// The secret that holds a new sandbox's shape: a digest of all that its create asked for and that cannot be changed later.
pub const SHAPE: &str = "shape";

/// What a pool's sandboxes are.
pub struct Warm<'a> {
    pub template: Option<&'a str>,
    /// How long the provider has to let one live: in the pool, and then with its agent.
    pub life: Duration,
    pub options: &'a Object,
}

impl Warm<'_> {
    pub(crate) fn only(&self, known: &[&str]) -> Result<(), Refusal> {
        match self.options.keys().find(|name| !known.contains(&name.as_str())) {
            Some(name) => Err(Refusal::invalid(format!("there is no option {name:?}; there are {}", known.join(", ")))),
            None => Ok(()),
        }
    }
}

/// Absent, null and empty fields are the same, as SDKs differ in which they send.
pub(crate) fn shape(fields: Object) -> String {
    let mut fields = Value::from(pruned(fields));
    fields.sort_all_objects();
    scoped(SHAPE, fields.to_string())
}

/// Takes a ready sandbox and has `prepare` make it what was asked for. `None` leaves the create to the provider.
pub(crate) async fn take<T, F>(
    link: &dyn Link,
    shape: &str,
    ttl_seconds: Option<u64>,
    prepare: impl FnOnce(String) -> F,
) -> Option<T>
where
    F: Future<Output = Result<T, Refusal>>,
{
    match prepare(link.sandboxes().claim_warm(shape, ttl_seconds).await?).await {
        Ok(prepared) => Some(prepared),
        Err(cause) => {
            link.sandboxes().discard_warm(&cause).await;
            None
        }
    }
}

fn pruned(mut fields: Object) -> Object {
    fields.retain(|_, value| match value {
        Value::Array(list) => !list.is_empty(),
        Value::Object(inner) => !inner.is_empty(),
        value => !value.is_null(),
    });
    fields
}
