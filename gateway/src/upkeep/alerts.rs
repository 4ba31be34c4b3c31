//! Counts each new alert once among the replicas, and posts it in a message that Slack can show and a program can read.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use chrono::Utc;
use futures_util::future::join_all;
use sandgate_audit::Alert;
use serde_json::{Value, json};

use crate::jobs::{Jobs, SECOND};
use crate::pipeline::Gateway;
use crate::telemetry::METRICS;
use crate::upstream::Webhook;

/// About two days' worth.
const MOST_TRIES: i64 = 54;
const ACKNOWLEDGED_LISTED: Duration = Duration::from_secs(90 * 86_400);

struct Sender {
    gateway: Arc<Gateway>,
    webhook: Option<Webhook>,
}

pub async fn start(jobs: &mut Jobs, gateway: &Arc<Gateway>) -> anyhow::Result<()> {
    let config = &gateway.config;
    let webhook = Webhook::open(config, config.alerts.webhook.clone()).await.context("[alerts.webhook]")?;
    jobs.refresh("the alerts' delivery", SECOND, &Arc::new(Sender { gateway: gateway.clone(), webhook }), send_all);
    jobs.refresh("the list of alerts", 3600 * SECOND, &gateway.records, |records| async move {
        Ok(records.audit.alerts().forget(Utc::now() - ACKNOWLEDGED_LISTED).await?)
    });
    Ok(())
}

async fn send_all(sender: Arc<Sender>) -> anyhow::Result<()> {
    let unsent = sender.gateway.records.audit.alerts().take_unsent().await?;
    join_all(unsent.iter().map(|(alert, tries)| sender.send(alert, *tries))).await.into_iter().collect()
}

impl Sender {
    async fn send(&self, alert: &Alert, tries: i64) -> anyhow::Result<()> {
        let (config, first) = (&self.gateway.config, &alert.first);
        if tries == 0 {
            METRICS.alerted(&first.rule, first.severity);
            tracing::warn!(alert = alert.id, rule = first.rule, severity = %first.severity, "an alert was raised");
        }
        let is_wanted = Some(first.severity) >= config.alerts.send_from && tries < MOST_TRIES;
        if let Some(webhook) = self.webhook.as_ref().filter(|_| is_wanted) {
            let console = config.admin.as_ref().and_then(|admin| admin.public_url.as_ref());
            let body = message(alert, console.map(|url| url.as_str().trim_end_matches('/'))).to_string();
            webhook.post(&alert.id, "application/json", body.into_bytes()).await.context("alerts.webhook")?;
        }
        Ok(self.gateway.records.audit.alerts().sent(alert).await?)
    }
}

/// The agent's words go only into plain text, where they can neither link nor mention.
fn message(alert: &Alert, console: Option<&str>) -> Value {
    let first = &alert.first;
    let about = if first.agent.is_empty() { String::new() } else { format!(" about {}", first.agent) };
    let headline = format!("Alert ({}): {}{about}", first.severity, first.rule);
    let headline = headline.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let place = first.sandbox.as_ref().map(|id| format!(" in sandbox {id}")).unwrap_or_default();
    let what = format!("{} {}{place}: {}", first.decision, first.action, first.summary);
    let review = console.map(|url| format!("<{url}/#/alerts|See it in the console>, or run ")).unwrap_or_default();
    let next = format!("{review}`sandgate audit query --id {}`", first.record);
    let section =
        |kind, text: &str| json!({"type": "section", "text": {"type": kind, "text": format!("{text:.1400}")}});
    let blocks = [section("mrkdwn", &headline), section("plain_text", &what), section("mrkdwn", &next)];
    json!({"text": headline, "blocks": blocks, "alert": alert})
}
