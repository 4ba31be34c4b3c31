//! Calls in the forms that other systems read.

mod asciicast;
mod csv;
mod ocsf;
mod otlp;
mod vendors;

use serde::Serialize;

pub use self::asciicast::asciicast;
pub use self::csv::{cell_text, csv_line};
use crate::Call;

#[derive(Clone, Copy)]
pub enum Format {
    Jsonl,
    Csv,
    /// One event a line.
    Ocsf,
    /// One OTLP/HTTP request for logs, in JSON.
    Otlp,
    Splunk,
    Elastic,
    Datadog,
}

impl Format {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Jsonl | Self::Ocsf | Self::Elastic => "application/x-ndjson",
            Self::Csv => "text/csv; charset=utf-8",
            Self::Otlp | Self::Splunk | Self::Datadog => "application/json",
        }
    }

    /// What comes before the first call of a file.
    pub fn heading(self) -> Vec<u8> {
        if matches!(self, Self::Csv) { csv::heading().into_bytes() } else { Vec::new() }
    }

    pub fn encode(self, calls: &[Call]) -> Vec<u8> {
        let text: String = match self {
            Self::Jsonl => calls.iter().map(json_line).collect(),
            Self::Csv => calls.iter().map(csv::call).collect(),
            Self::Ocsf => calls.iter().map(|call| json_line(&ocsf::event(call))).collect(),
            Self::Otlp => json_line(&otlp::logs(calls)),
            Self::Splunk => calls.iter().map(vendors::splunk).collect(),
            Self::Elastic => calls.iter().map(vendors::elastic).collect(),
            Self::Datadog => json_line(&calls.iter().map(vendors::datadog).collect::<Vec<_>>()),
        };
        text.into_bytes()
    }
}

/// An export may be printed to a terminal, and JSON by itself escapes only the lowest control codes.
pub(crate) fn json_line(value: &impl Serialize) -> String {
    escaping(&serde_json::to_string(value).unwrap_or_default(), is_risky) + "\n"
}

/// Control codes, and the marks that reverse the direction of text.
pub fn is_risky(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escaping(text: &str, needs_it: impl Fn(char) -> bool) -> String {
    let mut safe = String::with_capacity(text.len() + 1);
    for letter in text.chars() {
        if needs_it(letter) { safe += &format!("\\u{:04x}", letter as u32) } else { safe.push(letter) }
    }
    safe
}
