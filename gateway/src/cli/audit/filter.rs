//! The options that choose calls.

use chrono::{DateTime, Utc};
use sandgate_adapters::wire::Query;

use crate::cli::time;

#[derive(Clone, Default, clap::Args)]
pub struct Filter {
    /// The audit id from a refusal
    #[arg(long)]
    pub id: Option<String>,
    /// The call that they are part of, such as the exec behind what the guard saw
    #[arg(long, value_name = "ID")]
    pub parent: Option<uuid::Uuid>,
    #[arg(long, value_name = "SPIFFE_ID")]
    agent: Option<String>,
    /// A group that the agent was in at the time
    #[arg(long)]
    group: Option<String>,
    /// Whom the agent acted for, or who made a change
    #[arg(long)]
    person: Option<String>,
    /// The account's name in the config
    #[arg(long)]
    provider: Option<String>,
    #[arg(long)]
    sandbox: Option<String>,
    #[arg(long)]
    action: Option<String>,
    #[arg(long, value_parser = ["allow", "deny", "ask"], ignore_case = true)]
    decision: Option<String>,
    /// The id of a rule that decided
    #[arg(long)]
    rule: Option<String>,
    /// A host that was connected to, or named in a command
    #[arg(long)]
    host: Option<String>,
    /// Part of the command, code, path or reason, in any case
    #[arg(long, allow_hyphen_values = true)]
    text: Option<String>,
    /// Only calls that observe mode or shadow mode let through. --rule is then one that would have refused
    #[arg(long)]
    would_refuse: bool,
    /// Leave out the allowed calls by which SDKs poll
    #[arg(long)]
    no_polls: bool,
    /// 7d, 2026-01-31, or an RFC 3339 time
    #[arg(long, value_name = "WHEN", value_parser = time::past)]
    pub since: Option<DateTime<Utc>>,
    /// Up to, and not including
    #[arg(long, value_name = "WHEN", value_parser = time::past)]
    until: Option<DateTime<Utc>>,
}

impl Filter {
    pub fn pairs(&self) -> Vec<(&'static str, Option<String>)> {
        let Self {
            id,
            parent,
            agent,
            group,
            person,
            provider,
            sandbox,
            action,
            decision,
            rule,
            host,
            text,
            would_refuse,
            no_polls,
            since,
            until,
        } = self.clone();
        let [since, until] = [since, until].map(|time| time.map(|time| time.to_rfc3339()));
        vec![
            ("id", id),
            ("parent", parent.map(|id| id.to_string())),
            ("agent", agent),
            ("group", group),
            ("person", person),
            ("provider", provider),
            ("sandbox", sandbox),
            ("action", action),
            ("decision", decision.map(|decision| decision.to_lowercase())),
            ("rule", rule),
            ("host", host),
            ("text", text),
            ("would_refuse", would_refuse.then(|| "true".into())),
            ("no_polls", no_polls.then(|| "true".into())),
            ("since", since),
            ("until", until),
        ]
    }

    pub fn query(&self) -> Query {
        Query(self.pairs().into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect())
    }
}
