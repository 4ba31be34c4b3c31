//! CSV in which an agent's text stays text when a spreadsheet opens it.

use serde_json::{Value, json};

use super::{escaping, is_risky};
use crate::Call;

const COLUMNS: [(&str, &str); 21] = [
    ("id", "/id"),
    ("time", "/time"),
    ("agent", "/agent"),
    ("person", "/person"),
    ("provider", "/provider"),
    ("sandbox", "/sandbox"),
    ("action", "/action"),
    ("summary", "/summary"),
    ("decision", "/decision"),
    ("policies", "/policies"),
    ("policy_version", "/policy_version"),
    ("reason", "/reason"),
    ("hosts", "/hosts"),
    ("approver", "/approval/approver"),
    ("state", "/state"),
    ("exit_code", "/outcome/exit_code"),
    ("duration_ms", "/outcome/duration_ms"),
    ("would_be", "/would_be/decision"),
    ("would_be_policies", "/would_be/policies"),
    ("status", "/outcome/status"),
    ("error", "/outcome/error"),
];

/// Without the byte order mark, Excel does not read it as UTF-8.
pub fn heading() -> String {
    format!("\u{feff}{}", csv_line(&COLUMNS.map(|(name, _)| name.into())))
}

pub fn call(call: &Call) -> String {
    let fields = json!(call);
    csv_line(&COLUMNS.map(|(name, place)| match name {
        "summary" => call.record.whole_summary().into(),
        _ => fields.pointer(place).cloned().unwrap_or_default(),
    }))
}

pub fn csv_line(cells: &[Value]) -> String {
    let cell = |value: &Value| {
        let text = cell_text(value);
        if value.is_number() || text.is_empty() {
            return text;
        }
        // A spreadsheet that splits at semicolons or line ends ignores the quotes, so what follows one is guarded too.
        let mut guarded = String::new();
        for part in text.split_inclusive([';', '\t', '\n']) {
            let is_formula =
                part.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '"').starts_with(FORMULA);
            guarded.extend([if is_formula { "'" } else { "" }, part]);
        }
        format!("\"{}\"", guarded.replace('"', "\"\""))
    };
    cells.iter().map(cell).collect::<Vec<_>>().join(",") + "\r\n"
}

const FORMULA: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

/// A value for a person to read, with control codes spelled out.
pub fn cell_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => escaping(text, |letter| is_risky(letter) && !matches!(letter, '\n' | '\t')),
        Value::Array(items) => items.iter().map(cell_text).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_is_a_formula_or_an_escape_code() {
        let cells = [
            json!("=1+1"),
            json!(" @a \"b\""),
            json!("a;=b"),
            json!("\u{1b}[2J\r"),
            json!(-1),
            json!(null),
            json!(["-x", "y"]),
        ];
        assert_eq!(csv_line(&cells), "\"'=1+1\",\"' @a \"\"b\"\"\",\"a;'=b\",\"\\u001b[2J\\u000d\",-1,,\"'-x, y\"\r\n");
    }
}
