//! Calls in the envelopes that SIEMs' own intakes want.

use serde_json::{Value, json};

use super::json_line;
use crate::Call;

/// For the HTTP Event Collector's `/services/collector/event`.
pub fn splunk(call: &Call) -> String {
    let time = call.record.time.timestamp_millis() as f64 / 1000.0;
    json_line(&json!({"time": time, "source": "sandgate", "sourcetype": "sandgate", "event": call}))
}

/// For `_bulk`. A data stream takes only `create`, and the id makes a repeat harmless. The whole call goes as text, since its
/// operations and tags would make fields without end, of conflicting types.
pub fn elastic(call: &Call) -> String {
    let (record, outcome) = (&call.record, call.outcome.as_ref());
    let state = json!(call.state);
    let action = json!({"create": {"_id": format!("{}:{}", record.id, state.as_str().unwrap_or_default())}});
    let document = json!({
        "@timestamp": record.time,
        "message": record.summary,
        "event": {"id": record.id, "action": record.action, "original": json!(call).to_string()},
        "sandgate": {
            "agent": record.agent,
            "person": record.person,
            "provider": record.provider,
            "sandbox": record.sandbox,
            "decision": record.decision,
            "policies": record.policies,
            "hosts": record.hosts,
            "severity": record.severity(),
            "state": state,
            "exit_code": outcome.and_then(|outcome| outcome.exit_code),
        },
    });
    json_line(&action) + &json_line(&document)
}

/// One item of the array for `/api/v2/logs`. It has no `timestamp`, since Datadog takes none that is over 18 hours old.
pub fn datadog(call: &Call) -> Value {
    let status = super::otlp::severity(call).1.to_lowercase();
    json!({"ddsource": "sandgate", "service": "sandgate", "status": status, "message": call.record.summary, "sandgate": call})
}
