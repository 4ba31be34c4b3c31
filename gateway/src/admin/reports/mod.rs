//! Reports: tables about the audit log and the registry, as JSON, CSV or one HTML file.

mod access;
mod evidence;
mod html;
mod people;
mod timeline;
mod traffic;
mod usage;

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use chrono::{DateTime, Days, Utc};
use http::StatusCode;
use sandgate_audit::export::{Format, csv_line};
use sandgate_audit::{Filter, Scope};
use serde::Serialize;
use serde_json::Value;

use self::traffic::{Traffic, Trend};
use super::audit::{CallFilter, described, download, in_words};
use super::authorize::Asking;
use super::{Admin, Problem};

pub const REPORTS: [&str; 10] = [
    "activity",
    "refusals",
    "would-refuse",
    "destinations",
    "overview",
    "timeline",
    "access",
    "people",
    "usage",
    "evidence",
];
const USUAL_DAYS: u64 = 30;

#[derive(Serialize)]
struct Report {
    name: String,
    since: Option<DateTime<Utc>>,
    until: DateTime<Utc>,
    /// The filters other than time, in words.
    filters: Vec<String>,
    /// What the reader must not miss.
    #[serde(skip_serializing_if = "Option::is_none")]
    alarm: Option<String>,
    trend: Option<Trend>,
    tables: Vec<Table>,
}

#[derive(Serialize)]
struct Table {
    name: &'static str,
    title: &'static str,
    note: String,
    columns: &'static [&'static str],
    rows: Vec<Vec<Value>>,
    /// The columns to draw as a bar for each row.
    #[serde(skip)]
    bars: &'static [&'static str],
}

/// `file` is a report's name, with `.csv` or `.html` for those forms.
pub async fn report(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Extension(scope): Extension<Arc<Scope>>,
    Path(file): Path<String>,
    Query(filter): Query<CallFilter>,
) -> Result<Response, Problem> {
    let (name, form) = file.split_once('.').unwrap_or((&file, "json"));
    if !REPORTS.contains(&name) || !["json", "csv", "html"].contains(&form) {
        return Err(Problem::new(
            StatusCode::NOT_FOUND,
            format!("the reports are {}, as .json, .csv or .html", REPORTS.join(", ")),
        ));
    }
    if matches!(name, "access" | "people" | "evidence") {
        asking.require("readPolicies", None)?;
    }
    if matches!(name, "people" | "evidence") {
        asking.require_for_all("readAudit").await?;
    }
    let (utc_offset, filter) = (60 * i64::from(filter.utc_offset), filter.read(&admin, scope).await?);
    let what = described(&format!("report {file}"), &filter);
    let mut report = build(&admin, &asking, name, filter, utc_offset).await?;
    // Scripts read this file by its one header. The people have a report of their own.
    if file == "access.csv" {
        report.tables.truncate(1);
    }
    // The console's overview draws itself from the others, every few seconds.
    if form != "json" || matches!(name, "timeline" | "access" | "people" | "evidence") {
        admin.exporting(&asking.person, what).await?;
    }
    Ok(match form {
        "csv" => download(&file, Format::Csv.content_type(), csv(&report)),
        "html" => download(&file, "text/html; charset=utf-8", html::page(&report).map_err(Problem::unavailable)?),
        _ => Json(report).into_response(),
    })
}

async fn build(
    admin: &Admin,
    asking: &Asking,
    name: &str,
    mut filter: Filter,
    utc_offset: i64,
) -> Result<Report, Problem> {
    let until = *filter.until.get_or_insert_with(Utc::now);
    let mut report = Report {
        name: name.to_owned(),
        since: filter.since,
        until,
        filters: in_words(&filter),
        alarm: None,
        trend: None,
        tables: Vec::new(),
    };
    if name == "timeline" {
        report.tables.push(timeline::table(&admin.records.reader, filter).await?);
        return Ok(report);
    }
    let since = *filter.since.get_or_insert(until.checked_sub_days(Days::new(USUAL_DAYS)).unwrap_or(until));
    if name == "people" {
        return Ok(Report { since: Some(since), tables: vec![people::table(admin, &filter).await?], ..report });
    }
    if name == "would-refuse" {
        let traffic = Traffic::count_as_enforced(&admin.records.reader, &filter, since..until).await?;
        return Ok(Report { since: Some(since), tables: vec![traffic.would_refuse()], ..report });
    }
    let traffic = Traffic::count(&admin.records.reader, &filter, since..until, utc_offset).await?;
    report.tables = match name {
        "activity" => vec![traffic.activity()],
        "refusals" => vec![traffic.refusals()],
        "destinations" => vec![traffic.destinations()],
        "overview" => vec![traffic.activity(), traffic.refusals(), traffic.destinations()],
        "access" => access::review(admin, asking, &filter, &traffic).await?,
        "usage" => vec![usage::by_provider(admin, &filter, &traffic).await?],
        _ => {
            let found = admin.verify(Default::default(), Vec::new()).await?;
            report.alarm = evidence::alarm(&found);
            evidence::pack(admin, asking, &filter, &traffic, &found).await?
        }
    };
    let has_trend = matches!(name, "activity" | "overview" | "evidence");
    Ok(Report { since: Some(since), trend: has_trend.then(|| traffic.trend()), ..report })
}

/// Several tables are set under their titles.
fn csv(report: &Report) -> Vec<u8> {
    let mut text = String::from('\u{feff}');
    text.extend(report.alarm.iter().map(|alarm| csv_line(&[alarm.as_str().into()])));
    for table in &report.tables {
        if report.tables.len() > 1 {
            text += &format!("\r\n{}", csv_line(&[table.title.into()]));
        }
        text += &csv_line(&table.columns.iter().copied().map(Value::from).collect::<Vec<_>>());
        text.extend(table.rows.iter().map(|row| csv_line(row)));
    }
    text.into_bytes()
}

/// A table's row from values of any types.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$(serde_json::json!($cell)),*] };
}
use row;
