//! Dates and times as people write them.

use chrono::{DateTime, NaiveDate, NaiveDateTime, TimeZone, Utc};

pub(crate) const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// A time that states no offset is in `zone`, and a date is the start of its day. The year comes first, since
/// `01/02/2030` could be two different days.
pub fn parse_time(text: &str, zone: &impl TimeZone) -> Option<DateTime<Utc>> {
    let text = text.trim();
    let spaced = text.to_uppercase().replace('/', "-").replace('T', " ");
    let stated = || Some(DateTime::parse_from_str(&spaced, "%Y-%m-%d %H:%M%#z").ok()?.to_utc());
    let clock = || {
        ["%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M"]
            .iter()
            .find_map(|form| NaiveDateTime::parse_from_str(&spaced, form).ok())
    };
    let day = || NaiveDate::parse_from_str(&spaced, "%Y-%m-%d").ok()?.and_hms_opt(0, 0, 0);
    let local = || Some(zone.from_local_datetime(&clock().or_else(day)?).earliest()?.to_utc());
    // 01-02-03 would be the year 1.
    text.parse().ok().or_else(stated).or_else(local).filter(|time: &DateTime<Utc>| time.timestamp() >= 0)
}

/// TOML's own dates and times, or a string.
pub(crate) fn from_toml(value: &toml::Value, zone: &impl TimeZone) -> Option<DateTime<Utc>> {
    match value {
        toml::Value::Datetime(time) => parse_time(&time.to_string(), zone),
        other => parse_time(other.as_str()?, zone),
    }
}
