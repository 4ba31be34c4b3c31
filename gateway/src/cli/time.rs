//! Times as people write them.

use chrono::{DateTime, Utc};
use sandgate_policies::parse_time;

/// `7d` is seven days ago.
pub fn past(text: &str) -> Result<DateTime<Utc>, String> {
    parse(text, |span| Utc::now().checked_sub_signed(span))
}

/// `7d` is in seven days.
pub fn future(text: &str) -> Result<DateTime<Utc>, String> {
    parse(text, |span| Utc::now().checked_add_signed(span))
}

/// For a file, where a span would mean another time whenever it is read.
pub fn absolute(text: &str) -> Result<DateTime<Utc>, String> {
    parse(text, |_| None).map_err(|_| "expected a date such as 2026-01-31, or an RFC 3339 time".into())
}

/// A time with no zone is in UTC.
fn parse(text: &str, from_now: impl Fn(chrono::Duration) -> Option<DateTime<Utc>>) -> Result<DateTime<Utc>, String> {
    let span = || from_now(chrono::Duration::from_std(humantime::parse_duration(text.trim()).ok()?).ok()?);
    parse_time(text, &Utc)
        .or_else(span)
        .ok_or_else(|| "expected a span such as 7d or 90m, a date such as 2026-01-31, or an RFC 3339 time".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_usual_spellings_and_refuses_ambiguous_ones() {
        let midnight = "2026-01-31T00:00:00Z".parse::<DateTime<Utc>>().unwrap();
        for text in
            ["2026-01-31", " 2026/1/31 ", "2026-01-31 00:00", "2026-01-31t00:00:00", "2026-01-31T01:00:00+01:00"]
        {
            assert_eq!(past(text), Ok(midnight), "{text}");
        }
        assert_eq!((future("7d").unwrap() - past("7d").unwrap() + chrono::Duration::hours(1)).num_days(), 14);
        for text in ["01/02/03", "31.01.2026", "soon", "", "999999999999y"] {
            assert!(past(text).is_err(), "{text}");
        }
    }
}
