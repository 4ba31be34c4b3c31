//! `[guard]`: whether commands run under the guard.

use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Guard {
    pub mode: GuardMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum GuardMode {
    #[default]
    Off,
    /// Record what processes do, and what would be refused
    Observe,
    /// Hold every process to policy
    Enforce,
}
