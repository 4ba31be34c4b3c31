//! What the guard saw an exec's processes do. It comes in batches, so that a large build makes few records.

use sandgate_guard_protocol::Event;
use sandgate_policies::Verdict;
use serde::{Deserialize, Serialize};

use crate::DecisionRecord;

/// Whether a call ran under the guard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Guarded {
    Enforce,
    Observe,
    Unguarded,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    pub events: Vec<Event>,
    /// How many events were lost while the guard could not reach the gateway.
    pub dropped: u64,
}

impl Activity {
    /// The `action` of a record that holds a batch. Such a record is not a call.
    pub const ACTION: &str = "activity";

    pub fn summary(&self) -> String {
        let (mut started, mut written, mut deleted, mut closed, mut hashed) = (0, 0, 0, 0, 0);
        for event in &self.events {
            match event {
                Event::Started { .. } => started += 1,
                Event::Written { .. } => written += 1,
                Event::Deleted { .. } => deleted += 1,
                Event::Closed { .. } => closed += 1,
                Event::Hashed { .. } => hashed += 1,
            }
        }
        let count = |number: u64, noun: &str, verb: &str| match number {
            0 => None,
            1 => Some(format!("1 {noun} {verb}")),
            _ => Some(format!("{number} {noun}s {verb}")),
        };
        let parts = [
            count(started, "program", "started"),
            count(written, "file", "written"),
            if written > 0 && deleted > 0 {
                Some(format!("{deleted} deleted"))
            } else {
                count(deleted, "file", "deleted")
            },
            count(hashed, "file", "hashed").filter(|_| written == 0),
            count(closed, "closed call", "refused"),
            count(self.dropped, "event", "lost"),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        if parts.is_empty() { "nothing".into() } else { parts.join(", ") }
    }
}

impl DecisionRecord {
    /// One batch. The caller fills in `parent` and `sandbox`, by which it is found. It gets no outcome.
    pub fn activity(agent: &str, provider: &str, activity: Activity) -> Self {
        let blank = Self::new(agent, provider, Activity::ACTION, activity.summary());
        Self { decision: Verdict::Allow, activity: Some(activity), ..blank }
    }
}
