//! A calendar month in UTC: the span of a chain, of a partition, and of what retention drops.

use std::fmt;

use chrono::{DateTime, Datelike, Months, NaiveDate, NaiveTime, Utc};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy)]
pub struct Month {
    first_day: NaiveDate,
    pub start: i64,
    pub end: i64,
}

impl Month {
    /// `time` is in microseconds, like `start`.
    pub fn of(time: i64) -> Self {
        let day = DateTime::from_timestamp_micros(time).unwrap_or_default().date_naive();
        let first_day = day.with_day(1).unwrap_or(day);
        let micros = |day: NaiveDate| day.and_time(NaiveTime::MIN).and_utc().timestamp_micros();
        let end = first_day.checked_add_months(Months::new(1)).map_or(i64::MAX, micros);
        Self { first_day, start: micros(first_day), end }
    }

    /// As in `2026-01`.
    pub fn named(name: &str) -> Option<Self> {
        let day = NaiveDate::parse_from_str(&format!("{name}-01"), "%Y-%m-%d").ok()?;
        Some(Self::of(day.and_time(NaiveTime::MIN).and_utc().timestamp_micros()))
    }

    pub fn holds(&self, time: i64) -> bool {
        (self.start..self.end).contains(&time)
    }
}

impl fmt::Display for Month {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04}-{:02}", self.first_day.year(), self.first_day.month())
    }
}

/// Whole months, as in `2026-01`. An end that is not given is open.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Period {
    pub first: Option<String>,
    pub last: Option<String>,
}

impl Period {
    /// The months that the span touches. `until` is exclusive.
    pub fn around(since: Option<DateTime<Utc>>, until: Option<DateTime<Utc>>) -> Self {
        let first = since.map(|time| Month::of(time.timestamp_micros()).to_string());
        Self { first, last: until.map(|time| Month::of(time.timestamp_micros() - 1).to_string()) }
    }

    pub fn is_everything(&self) -> bool {
        *self == Self::default()
    }

    pub fn holds(&self, month: &str) -> bool {
        self.first.as_deref().is_none_or(|first| first <= month)
            && self.last.as_deref().is_none_or(|last| month <= last)
    }
}
