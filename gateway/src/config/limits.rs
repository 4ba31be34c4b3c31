//! `[limits]`, `[quotas.NAME]`, `[auto_suspend]` and `[judge]`: what limits agents beyond Cedar.

use std::collections::BTreeSet;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use serde::Deserialize;
use url::Url;

use super::{Source, web_url_with_query};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub calls_per_agent: NonZeroUsize,
    pub pending_execs_per_agent: NonZeroUsize,
    /// For the large requests under way, and for those of one agent.
    pub memory_mib: u32,
    pub memory_mib_per_agent: u32,
}

impl Default for Limits {
    fn default() -> Self {
        let usual = const { NonZeroUsize::new(2_000).unwrap() };
        Self { calls_per_agent: usual, pending_execs_per_agent: usual, memory_mib: 160, memory_mib_per_agent: 80 }
    }
}

impl Limits {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        ensure!(
            64 <= self.memory_mib_per_agent
                && self.memory_mib_per_agent <= self.memory_mib
                && self.memory_mib <= 1 << 20,
            "limits.memory_mib_per_agent must be from 64, which the largest request takes, to limits.memory_mib, \
             and that at most 1048576"
        );
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    /// With neither these nor groups, it is for every agent.
    #[serde(default)]
    pub agents: Vec<String>,
    #[serde(default)]
    pub groups: BTreeSet<String>,
    /// One allowance for all of them together, instead of one each.
    #[serde(default)]
    pub shared: bool,
    pub live_sandboxes: Option<u64>,
    pub calls_per_minute: Option<u32>,
    #[serde(default, with = "humantime_serde")]
    pub lifetime: Option<Duration>,
    pub cpus: Option<u64>,
    pub memory_mib: Option<u64>,
    pub gpus: Option<u64>,
    pub usd_per_day: Option<f64>,
    pub usd_per_month: Option<f64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AutoSuspend {
    pub refusals: NonZeroU16,
    #[serde(with = "humantime_serde")]
    pub within: Duration,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Judge {
    /// What comes before `/chat/completions`, and a query for after it.
    #[serde(deserialize_with = "web_url_with_query")]
    pub url: Option<Url>,
    pub model: String,
    pub api_key: Option<Source>,
    pub ca_file: Option<PathBuf>,
    #[serde(default, with = "humantime_serde")]
    pub timeout: Option<Duration>,
    /// Sent with every request, in place of the usual temperature and length.
    pub parameters: Option<serde_json::Map<String, serde_json::Value>>,
}

impl Quota {
    pub(super) fn check(&self, has_prices: bool) -> anyhow::Result<()> {
        ensure!(
            self.agents.iter().all(|id| id.starts_with("spiffe://")),
            "agents are SPIFFE IDs, or patterns that end in /*"
        );
        for budget in self.usd_per_day.iter().chain(&self.usd_per_month) {
            ensure!(budget.is_finite() && *budget >= 0.0, "a budget is a number of dollars, 0 or more");
            ensure!(
                has_prices,
                "a budget needs a [prices.NAME] table for every provider, or some sandboxes would be free"
            );
        }
        Ok(())
    }
}
