//! A provider lists the whole account's sandboxes, and an agent sees only those that policy lets it inspect.

use serde_json::Value;

use crate::Link;

/// Takes the others out of `list`, and returns how many are left.
pub async fn retain_visible(link: &dyn Link, list: Option<&mut Value>, id: fn(&Value) -> Option<&str>) -> usize {
    let Some(Value::Array(list)) = list else { return 0 };
    let visible = link.sandboxes().visible(list.iter().filter_map(id).map(str::to_owned).collect()).await;
    list.retain(|item| id(item).is_some_and(|id| visible.contains(id)));
    list.len()
}
