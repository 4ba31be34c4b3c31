//! What the gateway learns of a sandbox's guard when it installs it. The registry stores these forms.

use serde::{Deserialize, Serialize};

use crate::Mechanism;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum Presence {
    /// The sandbox was not running yet. The first call that needs the guard installs it.
    Pending,
    Ready(Installed),
    Missing {
        why: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Installed {
    pub path: String,
    /// The directory that the gateway and the sandbox's guards share files in. No guarded process can change it.
    #[serde(rename = "state_directory")]
    pub state: String,
    pub mechanism: Mechanism,
    pub keeps_setuid: bool,
    /// The sandbox's default user, if the guard can be started as root and become that user.
    pub user: Option<String>,
    pub home: String,
    /// Where the default user's commands start.
    pub directory: String,
}
