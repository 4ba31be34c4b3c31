//! A report as one file, with no script and nothing to fetch. The template escapes all that it is given.

use askama::Template;
use chrono::{DateTime, Utc};
use sandgate_audit::Activity;
use sandgate_audit::export::cell_text;
use serde_json::Value;

use super::traffic::{Point, Trend};
use super::{Report, Table};

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    title: &'a str,
    style: &'a str,
    scope: String,
    alarm: Option<&'a str>,
    chart: Option<Chart>,
    sections: Vec<Section<'a>>,
}

struct Chart {
    most: u64,
    columns: Vec<Column>,
    first: String,
    last: String,
}

struct Column {
    label: String,
    pieces: Vec<Piece>,
}

struct Section<'a> {
    table: &'a Table,
    headings: Vec<Cell>,
    rows: Vec<Row>,
}

struct Row {
    cells: Vec<Cell>,
    bar: Vec<Piece>,
}

struct Cell {
    class: &'static str,
    text: String,
    /// Shown only when the reader unfolds it.
    folded: String,
}

/// One colour's part of a bar.
struct Piece {
    class: &'static str,
    percent: String,
}

pub fn page(report: &Report) -> askama::Result<String> {
    let title = match (report.name.as_str(), &report.tables[..]) {
        (_, [only]) => only.title,
        ("evidence", _) => "Evidence pack",
        _ => "Overview",
    };
    let period = format!("{} to {}", report.since.map_or("From the start".into(), minute), minute(report.until));
    let page = Page {
        title,
        style: include_str!("report.css"),
        scope: std::iter::once(period).chain(report.filters.clone()).collect::<Vec<_>>().join(" · "),
        alarm: report.alarm.as_deref(),
        chart: report.trend.as_ref().map(chart),
        sections: report.tables.iter().map(section).collect(),
    };
    page.render()
}

fn chart(Trend { points, .. }: &Trend) -> Chart {
    let most = points.iter().map(|point| point.calls.total()).max().unwrap_or(0);
    let column = |Point { time, calls }: &Point| {
        let parts = [("denied", calls.denied), ("asked", calls.asked), ("allowed", calls.allowed)];
        Column {
            label: format!(
                "{}: {} allowed, {} asked, {} denied",
                minute(*time),
                calls.allowed,
                calls.asked,
                calls.denied
            ),
            pieces: pieces(parts.map(|(class, count)| (class, count as f64)), most as f64),
        }
    };
    let time = |point: Option<&Point>| point.map(|point| minute(point.time)).unwrap_or_default();
    Chart { most, columns: points.iter().map(column).collect(), first: time(points.first()), last: time(points.last()) }
}

fn section(table: &Table) -> Section<'_> {
    let Table { columns, rows, bars, .. } = table;
    let drawn = |row: &[Value]| -> Vec<(&'static str, f64)> {
        let cells = columns.iter().zip(row).filter(|(column, _)| bars.contains(column));
        cells.map(|(column, value)| (*column, value.as_f64().unwrap_or(0.0))).collect()
    };
    let most = rows.iter().map(|row| drawn(row).iter().map(|(_, value)| value).sum()).fold(0.0, f64::max);
    let row = |row: &Vec<Value>| {
        let mut cells: Vec<_> = row.iter().map(cell).collect();
        if table.name == "timeline"
            && row.iter().zip(*columns).any(|(value, column)| *column == "action" && value == Activity::ACTION)
        {
            cells.iter_mut().for_each(Cell::fold);
        }
        Row { cells, bar: pieces(drawn(row), most) }
    };
    let heading = |(at, column): (usize, &&str)| {
        let is_number = rows.iter().any(|row| row.get(at).is_some_and(Value::is_number)) && columns.len() > 2;
        Cell::new(if is_number { "number" } else { "" }, column.replace('_', " "))
    };
    Section { table, headings: columns.iter().enumerate().map(heading).collect(), rows: rows.iter().map(row).collect() }
}

fn cell(value: &Value) -> Cell {
    match value.as_str().and_then(|text| text.parse::<DateTime<Utc>>().ok()) {
        Some(time) => Cell::new("time", time.format("%Y-%m-%d %H:%M:%S UTC").to_string()),
        None if value.is_number() => Cell::new("number", value.to_string()),
        None => Cell::new("", cell_text(value)),
    }
}

impl Cell {
    fn new(class: &'static str, text: String) -> Self {
        Self { class, text, folded: String::new() }
    }

    /// Leaves only the first line in view.
    fn fold(&mut self) {
        if let Some((first, rest)) = self.text.split_once('\n') {
            (self.text, self.folded) = (first.to_owned(), rest.to_owned());
        }
    }
}

fn pieces(parts: impl IntoIterator<Item = (&'static str, f64)>, most: f64) -> Vec<Piece> {
    let shown = parts.into_iter().filter(|(_, value)| *value > 0.0);
    shown.map(|(class, value)| Piece { class, percent: format!("{:.2}", 100.0 * value / most) }).collect()
}

fn minute(time: DateTime<Utc>) -> String {
    time.format("%Y-%m-%d %H:%M UTC").to_string()
}
