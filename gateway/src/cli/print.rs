//! Output for a terminal. An agent's text stays text in it, whatever escape codes it holds.

use std::io::Write;

use sandgate_audit::export::is_risky;
use serde_json::Value;

/// The widest that a table's cell gets.
const CELL: usize = 100;

/// A line on standard output. A closed pipe ends the program quietly, as it does any other filter.
pub fn line(text: impl std::fmt::Display) {
    if super::progress::without_line(|| writeln!(std::io::stdout(), "{text}")).is_err() {
        std::process::exit(141);
    }
}

/// One JSON object a line, or a table of `columns`: each a heading and a JSON pointer.
pub fn list(json: bool, items: &[Value], columns: &[(&str, &str)]) {
    if json {
        return items.iter().for_each(self::json);
    }
    let headings = columns.iter().map(|(heading, _)| (*heading).to_owned()).collect();
    let cells =
        |item: &Value| columns.iter().map(|(_, pointer)| cell(item.pointer(pointer).unwrap_or(&Value::Null))).collect();
    table(&std::iter::once(headings).chain(items.iter().map(cells)).collect::<Vec<_>>());
}

/// One more line of a table whose length is not known.
pub fn row(item: &Value, columns: &[(&str, &str)]) {
    table(&[columns.iter().map(|(_, pointer)| cell(item.pointer(pointer).unwrap_or(&Value::Null))).collect()]);
}

/// As JSON, or one field a line.
pub fn object(json: bool, item: &Value) {
    match item.as_object().filter(|_| !json) {
        Some(fields) => table(&fields.iter().map(|(name, value)| vec![name.clone(), text(value)]).collect::<Vec<_>>()),
        None => self::json(item),
    }
}

/// JSON escapes only the lowest control codes by itself.
pub fn json(item: &Value) {
    let escape = |letter: char| if is_risky(letter) { format!("\\u{:04x}", letter as u32) } else { letter.into() };
    line(item.to_string().chars().map(escape).collect::<String>());
}

/// Those in an answer of the admin API, on standard error.
pub fn warnings(answer: &Value) {
    let warnings = answer.get("warnings").and_then(Value::as_array).into_iter().flatten();
    warnings.filter_map(Value::as_str).for_each(|warning| eprintln!("warning: {}", plain(warning)));
}

pub fn plain(text: &str) -> String {
    text.chars()
        .flat_map(|letter| if is_risky(letter) { letter.escape_default().collect() } else { vec![letter] })
        .collect()
}

fn table(rows: &[Vec<String>]) {
    let width = |column| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell: &String| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    for row in rows {
        line(row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>().trim_end());
    }
}

fn cell(value: &Value) -> String {
    let text = text(value);
    if text.chars().count() > CELL { format!("{text:.0$}…", CELL - 1) } else { text }
}

fn text(value: &Value) -> String {
    let text = match value {
        Value::Null => String::new(),
        Value::String(text) => match text.parse::<chrono::DateTime<chrono::Utc>>() {
            Ok(time) => time.to_rfc3339_opts(chrono::SecondsFormat::Secs, true),
            Err(_) => plain(text),
        },
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
        Value::Object(fields) => {
            fields.iter().map(|(name, value)| format!("{}={}", plain(name), text(value))).collect::<Vec<_>>().join(",")
        }
        other => other.to_string(),
    };
    if text.is_empty() { "-".into() } else { text }
}
