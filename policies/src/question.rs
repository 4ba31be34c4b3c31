//! Everything that a decision depends on, apart from the policies.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::Operation;

/// May this agent do all of these operations? Audit records store it, so that a call can be decided again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub agent: Arc<Agent>,
    /// Whom the agent acts for, if its token says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub person: Option<String>,
    /// The kind of provider, such as `e2b`.
    pub provider: String,
    /// The config's name for the provider account.
    pub account: String,
    /// Operations that run while a sandbox is made (an entrypoint, an image build) have none. They are decided as if
    /// in a new sandbox of the agent's own.
    pub sandbox: Option<Arc<Sandbox>>,
    /// The agent that owns the sandbox or template, when that is not `agent`. Rules on `resource.owner` read it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Arc<Agent>>,
    pub operations: Vec<Operation>,
    pub now: DateTime<Utc>,
    pub source_ip: IpAddr,
    pub auth: Auth,
    pub approved: bool,
    /// An enforcing guard holds whatever the call's processes go on to do.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub guarded: bool,
    /// The typed lines that a program's prompt is taken to read. They are decided as commands, and never recorded.
    #[serde(skip)]
    pub answers: Vec<String>,
    /// For what the guard or the proxy asks, the exceptions that are pinned to the command behind it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inherited: Vec<String>,
}

impl Agent {
    /// Whether it is one of these ids or `/*` patterns, or in one of these groups. With neither, every agent is.
    pub fn is_among(&self, ids: &[String], groups: &BTreeSet<String>) -> bool {
        let names = |id: &String| *id == self.id || id.ends_with("/*") && self.id.starts_with(id.trim_end_matches('*'));
        (ids.is_empty() && groups.is_empty()) || ids.iter().any(names) || !groups.is_disjoint(&self.groups)
    }
}

impl Question {
    /// Whether it is about a sandbox, or a snapshot, that belongs to another agent.
    pub fn is_about_anothers(&self) -> bool {
        let templates = self.operations.iter().filter_map(|operation| match operation {
            Operation::CreateSandbox(create) => create.template_owner.as_ref(),
            _ => None,
        });
        self.sandbox.iter().map(|sandbox| &sandbox.owner).chain(templates).any(|owner| *owner != self.agent.id)
    }

    /// The action and the summary that name the call, with a framework's wrapper left out.
    pub fn described(&self) -> Option<(&'static str, String)> {
        let unwrapped = if let [Operation::Exec(exec)] = self.operations.as_slice() { exec.unwrapped() } else { None };
        let plain = || Some((self.operations.first()?.action(), Operation::summary_of(&self.operations)));
        unwrapped.map(|it| (it.action, it.summary)).or_else(plain)
    }

    /// What `agent` would ask, right now, of a new sandbox of its own on the local provider.
    pub fn new(agent: Arc<Agent>, operations: Vec<Operation>) -> Self {
        Self {
            agent,
            person: None,
            provider: "e2b".into(),
            account: "local".into(),
            sandbox: None,
            owner: None,
            operations,
            now: Utc::now(),
            source_ip: std::net::Ipv4Addr::LOCALHOST.into(),
            auth: Auth::Jwt,
            approved: false,
            guarded: false,
            answers: Vec::new(),
            inherited: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Agent {
    /// Its SPIFFE ID.
    pub id: String,
    /// The person or team that answers for it.
    pub owner: String,
    pub groups: BTreeSet<String>,
    pub risk: Risk,
    pub tags: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Risk {
    Low,
    #[default]
    Medium,
    High,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: String,
    /// The SPIFFE ID of the agent that made it.
    pub owner: String,
    pub template: String,
    /// The metadata or labels that it was made with. The agent chooses these.
    pub tags: BTreeMap<String, String>,
    /// The default user's home, where relative paths start.
    pub home: String,
    /// What `@mark` rules have left on it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub marks: BTreeSet<String>,
}

impl Sandbox {
    /// The home in a sandbox that does not exist yet.
    pub const DEFAULT_HOME: &str = "/home/user";
}

/// How the agent proved who it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Auth {
    X509,
    Jwt,
    /// A token that the gateway issued for one sandbox or one exec.
    StandIn,
}
