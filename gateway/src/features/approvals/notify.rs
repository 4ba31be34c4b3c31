//! Tells people of a new request, in a message that Slack can show and a program can read.

use std::sync::Arc;
use std::time::Duration;

use sandgate_registry::Approval;
use serde_json::{Value, json};
use url::Url;

use crate::upstream::Webhook;

const PAUSES_IN_SECONDS: [u64; 6] = [0, 1, 5, 30, 120, 600];

pub async fn announce(webhook: Arc<Webhook>, console: Option<Url>, approval: Approval) {
    let body = message(&approval, console.as_ref().map(|url| url.as_str().trim_end_matches('/'))).to_string();
    for pause in PAUSES_IN_SECONDS {
        tokio::time::sleep(Duration::from_secs(pause)).await;
        match webhook.post(&approval.id, "application/json", body.clone().into_bytes()).await {
            Ok(()) => return,
            Err(error) => tracing::warn!(request = approval.id, "cannot reach approvals.webhook: {error:#}"),
        }
    }
}

/// The agent's words go only into plain text, where they can neither link nor mention.
fn message(approval: &Approval, console: Option<&str>) -> Value {
    let Approval { id, agent, request, .. } = approval;
    let headline = format!("{agent} needs the approval of {}", request.approvers.join(" and "));
    let headline = headline.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let review =
        console.map(|url| format!("<{url}/#/approvals|Review it in the console>, or run ")).unwrap_or_default();
    let section = |kind, text: &str| {
        // Slack takes 3,000 characters in a section.
        let more = if text.chars().count() > 1_400 { "… (cut short here)" } else { "" };
        json!({"type": "section", "text": {"type": kind, "text": format!("{text:.1400}{more}")}})
    };
    let plain = [Some(&request.summary), request.reason.as_ref()].into_iter().flatten().filter(|text| !text.is_empty());
    let blocks: Vec<_> = std::iter::once(section("mrkdwn", &headline))
        .chain(plain.map(|text| section("plain_text", text)))
        .chain([section("mrkdwn", &format!("{review}`sandgate approvals approve {id}`"))])
        .collect();
    json!({"text": headline, "blocks": blocks, "approval": approval})
}
