//! Calls as OpenTelemetry log records, whose bodies are the calls' JSON.

use sandgate_policies::{Severity, Verdict};
use serde_json::{Value, json};

use crate::Call;

pub fn logs(calls: &[Call]) -> Value {
    json!({"resourceLogs": [{
        "resource": {"attributes": [attribute("service.name", "sandgate")]},
        "scopeLogs": [{"scope": {"name": "sandgate.audit"}, "logRecords": calls.iter().map(log_record).collect::<Vec<_>>()}],
    }]})
}

pub(super) fn severity(Call { record, .. }: &Call) -> (u8, &'static str) {
    match (record.severity(), record.decision) {
        (None, Verdict::Allow) => (9, "INFO"),
        (None | Some(Severity::Low | Severity::Medium), _) => (13, "WARN"),
        (Some(Severity::High), _) => (17, "ERROR"),
        (Some(Severity::Critical), _) => (21, "FATAL"),
    }
}

fn log_record(call: &Call) -> Value {
    let (record, (severity, severity_text)) = (&call.record, severity(call));
    json!({
        "timeUnixNano": record.time.timestamp_nanos_opt().unwrap_or(0).to_string(),
        "severityNumber": severity,
        "severityText": severity_text,
        "eventName": if call.outcome.is_some() { "sandgate.outcome" } else { "sandgate.decision" },
        "traceId": record.trace_id.as_deref().unwrap_or(""),
        "body": {"stringValue": serde_json::to_string(call).unwrap_or_default()},
        "attributes": [
            attribute("sandgate.audit_id", &record.id.to_string()),
            attribute("sandgate.agent", &record.agent),
            attribute("sandgate.provider", &record.provider),
            attribute("sandgate.action", &record.action),
            attribute("sandgate.decision", &record.decision.to_string()),
        ],
    })
}

fn attribute(key: &str, value: &str) -> Value {
    json!({"key": key, "value": {"stringValue": value}})
}
