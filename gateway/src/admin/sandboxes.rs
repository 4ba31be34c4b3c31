//! Incident commands on one sandbox. Each is stored for a running gateway to carry out, and answered once that has.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use http::StatusCode;
use sandgate_audit::DecisionRecord;
use sandgate_registry::{Order, OrderedTask, Quarantine, SandboxRecord, StepState};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::agents::CONTROLS;
use super::authorize::Asking;
use super::{Admin, Offered, Problem};

const POLL: Duration = Duration::from_millis(100);
/// For a quarantine or a kill, which go on after the answer, and for an order to be taken.
const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_ORDER: Duration = Duration::from_secs(600);

type Answer = Result<Json<Shown>, Problem>;

#[derive(Serialize)]
pub struct Shown {
    #[serde(flatten)]
    record: Arc<SandboxRecord>,
    state: &'static str,
}

impl From<Arc<SandboxRecord>> for Shown {
    fn from(record: Arc<SandboxRecord>) -> Self {
        Self { state: record.state(chrono::Utc::now()), record }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Account {
    /// Needed only if two accounts have a sandbox of that id.
    provider: Option<String>,
    #[serde(default)]
    may: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Instruction {
    pub reason: Option<String>,
    /// For a restore, as is `ttl_seconds`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u32>,
}

/// A sandbox that the person may act on.
struct Case {
    admin: Arc<Admin>,
    asking: Asking,
    sandbox: Arc<SandboxRecord>,
    given: Instruction,
}

pub async fn show(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Path(id): Path<String>,
    Query(account): Query<Account>,
) -> Result<Json<Offered<Shown>>, Problem> {
    let sandbox = find(&admin, &asking, "readRegistry", &id, account.provider.as_ref()).await?;
    let may = account.may.then(|| asking.offers(CONTROLS)(&sandbox.details.sandbox.owner));
    Ok(Json(Offered { item: sandbox.into(), may }))
}

/// A handler that opens the case with this right, and then runs the method of its own name.
macro_rules! handlers {
    ($($name:ident: $right:literal),*) => {$(
        pub async fn $name(
            State(admin): State<Arc<Admin>>,
            Extension(asking): Extension<Asking>,
            Path(id): Path<String>,
            Query(account): Query<Account>,
            Json(given): Json<Instruction>,
        ) -> Answer {
            let sandbox = find(&admin, &asking, $right, &id, account.provider.as_ref()).await?;
            let given = Instruction { reason: admin.remark(given.reason)?, ..given };
            Case { admin, asking, sandbox, given }.$name().await.map(|sandbox| Json(sandbox.into()))
        }
    )*};
}

handlers!(quarantine: "suspendAgents", snapshot: "suspendAgents", kill: "suspendAgents", release: "manageAgents", restore: "manageAgents");

pub async fn find(
    admin: &Admin,
    asking: &Asking,
    right: &'static str,
    id: &str,
    account: Option<&String>,
) -> Result<Arc<SandboxRecord>, Problem> {
    let (registry, mut found) = (&admin.records.registry, Vec::new());
    for name in admin.config.providers.keys().filter(|name| account.is_none_or(|it| it == *name)) {
        found.extend(registry.fetch_sandbox(name, id.trim()).await?);
    }
    let Some(first) = found.first().cloned() else {
        return Err(Problem::new(StatusCode::NOT_FOUND, format!("no sandbox {id:.200} is known")));
    };
    registry.catch_up().await?;
    found.retain(|sandbox| asking.role.covers(right, &registry.principal(&sandbox.details.sandbox.owner)));
    match found.as_slice() {
        [] => Err(asking.lacks(right, Some(&first.details.sandbox.owner))),
        [only] => Ok(only.clone()),
        several => {
            let names: Vec<_> = several.iter().map(|sandbox| sandbox.provider.as_str()).collect();
            Err(conflict(format!("the accounts {} each have a sandbox {id}; name the provider", names.join(" and "))))
        }
    }
}

impl Case {
    async fn quarantine(&self) -> Result<Arc<SandboxRecord>, Problem> {
        self.require_live()?;
        let new = Quarantine::new(self.asking.person.name.clone(), self.given.reason.clone());
        let store = async { Ok(self.admin.records.registry.quarantine(&self.sandbox, &new).await?) };
        self.on_record("quarantineSandbox", "", store).await?;
        self.wait(|it| it.details.quarantine.as_ref().is_none_or(|state| !state.has(StepState::Pending))).await
    }

    async fn kill(&self) -> Result<Arc<SandboxRecord>, Problem> {
        self.require_live()?;
        let request = |sandbox: &mut SandboxRecord| {
            (sandbox.details.kill_requested, sandbox.details.over_quota) = (true, false);
            Ok(())
        };
        self.on_record("killSandbox", "", self.admin.records.registry.edit_sandbox(&self.sandbox, request)).await?;
        self.wait(|_| false).await
    }

    async fn snapshot(&self) -> Result<Arc<SandboxRecord>, Problem> {
        self.require_live()?;
        self.on_record("snapshotSandbox", "", self.order(OrderedTask::Snapshot)).await?;
        self.fetch(&self.sandbox.details.sandbox.id).await
    }

    async fn release(&self) -> Result<Arc<SandboxRecord>, Problem> {
        self.require_live()?;
        match &self.sandbox.details.quarantine {
            None => return Err(conflict("the sandbox is not in quarantine")),
            Some(state) if state.has(StepState::Pending) => return Err(conflict("its quarantine is still under way")),
            Some(_) => self.on_record("releaseSandbox", "", self.order(OrderedTask::Release)).await?,
        };
        self.fetch(&self.sandbox.details.sandbox.id).await
    }

    /// Answers with the new sandbox. Policy is not asked, so only a snapshot of this very sandbox will do.
    async fn restore(&self) -> Result<Arc<SandboxRecord>, Problem> {
        let details = &self.sandbox.details;
        let mut newest_first = details.snapshots.iter().rev();
        let snapshot = match &self.given.snapshot {
            Some(id) => newest_first
                .find(|it| it.id == *id)
                .ok_or_else(|| conflict(format!("the gateway took no snapshot {id:.200} of this sandbox"))),
            None => newest_first.find(|it| details.quarantine.as_ref().is_none_or(|state| it.time < state.time)).ok_or_else(|| {
                conflict("the gateway has no snapshot of this sandbox from before any quarantine. To let it run as it is, release it")
            }),
        }?;
        let task =
            OrderedTask::Restore { snapshot: snapshot.id.clone(), ttl_seconds: self.given.ttl_seconds.unwrap_or(3600) };
        let made = self.on_record("restoreSandbox", &format!("from {}", snapshot.id), self.order(task)).await?;
        self.fetch(&made).await
    }

    fn require_live(&self) -> Result<(), Problem> {
        if self.given.snapshot.is_some() || self.given.ttl_seconds.is_some() {
            return Err(Problem::invalid("snapshot and ttl_seconds are for a restore"));
        }
        if self.sandbox.ended { Err(conflict("the sandbox has ended")) } else { Ok(()) }
    }

    async fn on_record<T>(
        &self,
        action: &str,
        detail: &str,
        work: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let facts = &self.sandbox.details.sandbox;
        let summary = format!("{detail} {}", self.given.reason.as_deref().unwrap_or_default()).trim().to_owned();
        let record = self.asking.person.allowed(action, &facts.owner, summary);
        self.admin.recorded(DecisionRecord { sandbox: Some(facts.id.clone()), ..record }, work).await
    }

    async fn order(&self, task: OrderedTask) -> Result<String, Problem> {
        let (registry, id, began) = (&self.admin.records.registry, Uuid::now_v7().to_string(), Instant::now());
        let (provider, sandbox) = (self.sandbox.provider.clone(), self.sandbox.details.sandbox.id.clone());
        registry.give_order(&id, &Order { provider, sandbox, task }).await?;
        while began.elapsed() < LONGEST_ORDER {
            tokio::time::sleep(POLL).await;
            if let Some(result) = registry.order_result(&id).await? {
                return result.map_err(|cause| Problem::new(StatusCode::BAD_GATEWAY, cause));
            }
            if began.elapsed() > PATIENCE && registry.withdraw_order(&id).await? {
                return Err(Problem::unavailable("this needs a running gateway, and none took it. Nothing was done"));
            }
        }
        Err(Problem::new(
            StatusCode::GATEWAY_TIMEOUT,
            "a gateway took this, and has not said how it went; see the audit log",
        ))
    }

    /// The sandbox once it has ended or `is_done`, or else as it is when patience runs out.
    async fn wait(&self, is_done: impl Fn(&SandboxRecord) -> bool) -> Result<Arc<SandboxRecord>, Problem> {
        let began = Instant::now();
        loop {
            let sandbox = self.fetch(&self.sandbox.details.sandbox.id).await?;
            if sandbox.ended || is_done(&sandbox) || began.elapsed() > PATIENCE {
                return Ok(sandbox);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn fetch(&self, id: &str) -> Result<Arc<SandboxRecord>, Problem> {
        let found = self.admin.records.registry.fetch_sandbox(&self.sandbox.provider, id).await?;
        found.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, format!("no sandbox {id} is known")))
    }
}

fn conflict(detail: impl ToString) -> Problem {
    Problem::new(StatusCode::CONFLICT, detail)
}
