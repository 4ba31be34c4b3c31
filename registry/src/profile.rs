//! What the catalog says about an agent.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use sandgate_policies::{Agent, Risk};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    /// The person or team that answers for it.
    pub owner: String,
    pub purpose: String,
    pub version: String,
    pub groups: BTreeSet<String>,
    pub risk: Risk,
    pub tags: BTreeMap<String, String>,
    /// When it stops being admitted.
    pub expires: Option<DateTime<Utc>>,
    /// The only templates and images that it may start from, if any are listed.
    pub templates: BTreeSet<String>,
    pub tools: BTreeSet<String>,
    pub mcp_servers: Vec<McpServer>,
    /// In place of the config's.
    pub refusals: Option<RefusalStyle>,
}

/// How an agent is told that a command or a piece of code is refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RefusalStyle {
    /// The SDK raises its usual exception.
    #[default]
    Error,
    /// The command exits 126 with the reason on stderr, which a framework hands to the model.
    Result,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct McpServer {
    pub name: String,
    pub url: String,
}

impl Profile {
    /// Reads what a person wrote. Unlike a stored profile, which a later release may have added to, it may have no
    /// unknown field.
    pub fn read(mut given: Value) -> Result<Self, String> {
        let known = serde_json::to_value(Self::default()).unwrap_or_default();
        let fields = given.as_object_mut().ok_or("a profile is a set of named fields")?;
        fields.retain(|_, value| !value.is_null());
        for name in ["risk", "refusals"] {
            if let Some(Value::String(word)) = fields.get_mut(name) {
                *word = word.trim().to_lowercase();
            }
        }
        for (name, value) in fields.iter() {
            if known.get(name).is_none() {
                let names: Vec<_> = known.as_object().into_iter().flatten().map(|(name, _)| name.as_str()).collect();
                return Err(format!("{name:.50} is not a field of a profile; those are {}", names.join(", ")));
            }
            serde_json::from_value::<Self>(serde_json::json!({name: value}))
                .map_err(|error| format!("{name}: {error}"))?;
        }
        let mut profile: Self = serde_json::from_value(given).map_err(|error| error.to_string())?;
        profile.groups =
            profile.groups.iter().map(|group| group.trim().to_owned()).filter(|group| !group.is_empty()).collect();
        Ok(profile)
    }

    /// The agent as policy sees it.
    pub fn principal(&self, id: &str) -> Agent {
        let Self { owner, groups, risk, tags, .. } = self.clone();
        Agent { id: id.to_owned(), owner, groups, risk, tags }
    }
}
