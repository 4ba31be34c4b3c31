//! The egress proxy's refusals for an exec whose end and whose output come in separate calls, in either order.

use crate::{Link, Refusal};

/// Keeps what an exec had still to be told when it ended.
pub async fn hold(link: &dyn Link, process: &str, notices: String) -> Result<(), Refusal> {
    if notices.is_empty() { Ok(()) } else { link.sandboxes().store_secrets([(key(process), notices)].into()).await }
}

/// All that the exec has still to be told, for the end of its stderr.
pub async fn take(link: &dyn Link, process: &str) -> Result<String, Refusal> {
    let held = link.sandboxes().secret(&key(process)).unwrap_or_default();
    link.sandboxes().store_secrets([(key(process), String::new())].into()).await?;
    Ok(held + &link.sandboxes().pending_exec(process).map(|exec| exec.notices().concat()).unwrap_or_default())
}

fn key(process: &str) -> String {
    format!("notices:{process}")
}
