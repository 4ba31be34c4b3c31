//! A command's captured output as an asciicast (version 2), which `asciinema play` shows at the pace that it came.

use serde_json::json;

use super::json_line;
use crate::{Call, Frame};

/// `None` if no output is on record.
pub fn asciicast(Call { record, outcome, .. }: &Call) -> Option<String> {
    let (outcome, start) = (outcome.as_ref()?, [Frame(0, 0)]);
    let output = outcome.output.as_ref()?;
    let header =
        json!({"version": 2, "width": 80, "height": 24, "timestamp": record.time.timestamp(), "title": record.summary});
    let is_terminal = !outcome.frames.is_empty();
    let frames = if is_terminal { outcome.frames.as_slice() } else { &start };
    let ends = frames.iter().skip(1).map(|frame| frame.1).chain([output.len()]);
    let events = frames.iter().zip(ends).filter_map(|(Frame(time, start), end)| {
        let text = output.get(*start..end).filter(|text| !text.is_empty())?;
        let text = if is_terminal { text.to_owned() } else { text.replace('\n', "\r\n") };
        Some(json_line(&json!([*time as f64 / 1000.0, "o", text])))
    });
    Some(std::iter::once(json_line(&header)).chain(events).collect())
}
