//! The other reports in one, with the controls that each can be evidence for.

use sandgate_audit::{Call, Filter, Verification};

use super::traffic::{Traffic, listed};
use super::{Table, access, row, usage};
use crate::admin::access::SIGN_IN;
use crate::admin::authorize::Asking;
use crate::admin::{Admin, Problem};
use crate::state::ADMINISTRATION;

/// The subject and the tables that bear on it, then SOC 2 (2017 criteria), ISO/IEC 27001:2022 and 45 CFR.
const CONTROLS: [[&str; 5]; 7] = [
    [
        "Activity is recorded and reviewed",
        "Activity by agent",
        "CC7.2",
        "A.8.15, A.8.16",
        "164.312(b), 164.308(a)(1)(ii)(D)",
    ],
    ["Records are protected and kept", "Integrity of the log", "CC7.2", "A.5.33, A.8.15", "164.312(b)"],
    [
        "Each agent has its own identity and an owner",
        "Access review",
        "CC6.1, CC6.2",
        "A.5.16",
        "164.312(a)(2)(i), 164.312(d)",
    ],
    [
        "Rights are limited and reviewed",
        "Access review; Refusals by rule",
        "CC6.3",
        "A.5.15, A.5.18",
        "164.312(a)(1), 164.308(a)(4)(ii)(C)",
    ],
    [
        "Changes and exceptions are authorised",
        "Administrative changes and approvals",
        "CC6.3, CC8.1",
        "A.8.2, A.8.32",
        "164.308(a)(4)(ii)(B)",
    ],
    ["Outbound traffic is restricted", "Destinations", "CC6.6, CC6.7", "A.8.20, A.8.23", "164.312(e)(1)"],
    ["Use of providers is tracked", "Usage and estimated cost", "CC9.2", "A.5.22, A.5.23", ""],
];

pub fn alarm(found: &Verification) -> Option<String> {
    let first = found.breaks.first()?;
    Some(format!(
        "The log FAILED verification, so nothing in this pack can be relied on. Chain {}, record {}: {}",
        first.chain, first.seq, first.problem
    ))
}

pub async fn pack(
    admin: &Admin,
    asking: &Asking,
    filter: &Filter,
    traffic: &Traffic,
    found: &Verification,
) -> Result<Vec<Table>, Problem> {
    let controls = Table {
        name: "controls",
        title: "Controls",
        note:
            "Where to look for evidence about each control. This is no claim of compliance: an auditor decides what a \
               control needs, and only calls through the gateway are seen."
                .into(),
        columns: &["subject", "evidence", "soc_2", "iso_27001", "hipaa"],
        rows: CONTROLS.iter().map(|control| control.iter().copied().map(Into::into).collect()).collect(),
        bars: &[],
    };
    let unenforced = Traffic::count_as_enforced(&admin.records.reader, filter, traffic.period()).await?;
    let mut tables = vec![
        controls,
        integrity(admin, found).await?,
        traffic.activity(),
        traffic.refusals(),
        unenforced.would_refuse(),
        traffic.destinations(),
    ];
    tables.extend(access::review(admin, asking, filter, traffic).await?);
    tables.extend([changes(admin, filter).await?, usage::by_provider(admin, filter, traffic).await?]);
    Ok(tables)
}

async fn integrity(admin: &Admin, found: &Verification) -> Result<Table, Problem> {
    let retention =
        admin.config.audit.retention.map_or("for ever".into(), |time| format!("{} days", time.as_secs() / 86_400));
    let mut rows = vec![
        row!["result", if found.breaks.is_empty() { "whole" } else { "TAMPERED WITH" }],
        row!["records", found.records],
        row!["chains", found.chains],
        row!["signed checkpoints", found.checkpoints],
        row!["checkpoints from outside the database", found.outside],
        row!["records after the last checkpoint", found.unsigned],
        row!["public keys", admin.records.proof.keys.public_keys().map(|key| key.to_string()).collect::<Vec<_>>()],
        row!["records are kept", retention],
        row!["first month kept", found.kept_from],
        row!["policy version in force", admin.policies().await?.version()],
    ];
    rows.extend(
        found.breaks.iter().map(|found| row![format!("chain {}, record {}", found.chain, found.seq), found.problem]),
    );
    Ok(Table {
        name: "integrity",
        title: "Integrity of the log",
        note: "The whole log, verified as this report was made. To check it yourself, ask for `sandgate audit export --format proof`.".into(),
        columns: &["check", "found"],
        rows,
        bars: &[],
    })
}

async fn changes(admin: &Admin, filter: &Filter) -> Result<Table, Problem> {
    let filter = Filter { provider: Some(ADMINISTRATION.into()), ..filter.clone() };
    // The people's table sums the sign-ins up. Here they would crowd the changes out.
    let (calls, more) = listed(&admin.records.reader, filter, |call| call.record.action != SIGN_IN).await?;
    let line = |Call { record, outcome, .. }: Call| {
        row![
            record.time,
            record.person,
            record.action,
            record.agent,
            record.decision,
            outcome.and_then(|outcome| outcome.error),
            record.summary
        ]
    };
    Ok(Table {
        name: "changes",
        title: "Administrative changes and approvals",
        note: format!("Each was recorded before it was made.{more}"),
        columns: &["time", "person", "action", "agent", "decision", "error", "summary"],
        rows: calls.into_iter().map(line).collect(),
        bars: &[],
    })
}
