//! A call as an OCSF API Activity event, with the security control profile.

use sandgate_policies::{Severity, Verdict};
use serde_json::{Value, json};

use crate::{Call, State};

const VERSION: &str = "1.5.0";
const API_ACTIVITY: u32 = 6003;

pub fn event(Call { record, state, outcome }: &Call) -> Value {
    let (activity_id, activity) = match record.action.as_str() {
        "createSandbox" | "snapshot" => (1, "Create"),
        "readFile" | "listFiles" | "inspect" => (2, "Read"),
        "writeFile" | "manageSandbox" => (3, "Update"),
        "deleteFile" | "deleteSandbox" => (4, "Delete"),
        other => (99, other),
    };
    let (action, disposition, severity) = match (record.decision, &record.approval) {
        (Verdict::Allow, Some(note)) if note.approver.is_some() => {
            ((1, "Allowed"), (8, "Approved"), (1, "Informational"))
        }
        (Verdict::Allow, _) => ((1, "Allowed"), (1, "Allowed"), (1, "Informational")),
        (Verdict::Ask, _) => ((2, "Denied"), (14, "Delayed"), (2, "Low")),
        (Verdict::Deny, _) => ((2, "Denied"), (2, "Blocked"), (3, "Medium")),
    };
    let severity = match record.severity() {
        Some(Severity::Low) => (2, "Low"),
        Some(Severity::Medium) => (3, "Medium"),
        Some(Severity::High) => (4, "High"),
        Some(Severity::Critical) => (5, "Critical"),
        None => severity,
    };
    let alerts = Some(&record.alerts).filter(|alerts| !alerts.is_empty());
    let error = outcome.as_ref().and_then(|outcome| outcome.error.as_ref());
    let (exit_code, http_status) =
        outcome.as_ref().map(|outcome| (outcome.exit_code, outcome.status)).unwrap_or_default();
    let status = match state {
        State::Running | State::Detached | State::Unknown => (0, "Unknown"),
        State::Ended if error.is_none() && exit_code.unwrap_or(0) == 0 && http_status.unwrap_or(0) < 400 => {
            (1, "Success")
        }
        State::Ended | State::Refused => (2, "Failure"),
    };
    let policy = |rule: &String| json!({"uid": rule, "name": rule, "version": record.policy_version});
    let mut event = json!({
        "category_uid": 6, "category_name": "Application Activity",
        "class_uid": API_ACTIVITY, "class_name": "API Activity",
        "activity_id": activity_id, "activity_name": activity, "type_uid": API_ACTIVITY * 100 + activity_id,
        "action_id": action.0, "action": action.1,
        "disposition_id": disposition.0, "disposition": disposition.1,
        "severity_id": severity.0, "severity": severity.1, "is_alert": alerts.map(|_| true),
        "status_id": status.0, "status": status.1,
        "status_code": http_status.map(|status| status.to_string()),
        "status_detail": error.or(record.reason.as_ref()),
        "time": record.time.timestamp_millis(),
        "duration": outcome.as_ref().map(|outcome| outcome.duration_ms),
        "message": record.summary,
        "metadata": {
            "version": VERSION,
            "profiles": ["security_control"],
            "product": {"name": "Sandgate", "vendor_name": "Sandgate", "version": env!("CARGO_PKG_VERSION")},
            "uid": format!("{}-{}", record.id, if outcome.is_some() { "outcome" } else { "decision" }),
            "correlation_uid": record.parent.unwrap_or(record.id),
        },
        "actor": {"app_uid": record.agent, "user": record.person.as_ref().map(|person| json!({"name": person}))},
        "api": {"operation": record.action, "service": {"name": record.provider}, "request": {"uid": record.id}},
        "src_endpoint": {"uid": record.agent, "ip": record.question.as_ref().map(|question| question.source_ip)},
        "dst_endpoint": record.hosts.first().map(|host| json!({"name": host})),
        "resources": record.sandbox.as_ref().map(|sandbox| json!([{"uid": sandbox, "type": "sandbox"}])),
        "policy": record.policies.first().map(policy),
        "authorizations": record.policies.iter().map(|rule| json!({"decision": record.decision, "policy": policy(rule)})).collect::<Vec<_>>(),
        "unmapped": {"state": state, "exit_code": exit_code, "hosts": record.hosts, "approval": record.approval, "trace_id": record.trace_id,
            "guard": record.guard, "activity": record.activity, "would_be": record.would_be, "alerts": alerts},
    });
    drop_nulls(&mut event);
    event
}

fn drop_nulls(value: &mut Value) {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
        fields.values_mut().for_each(drop_nulls);
    }
}
