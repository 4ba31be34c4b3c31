//! What one agent may do under today's policies.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use chrono::Utc;
use sandgate_policies::{Agent, Exception, PolicySet, Reach};
use serde_json::{Value, json};

use super::agents::{self, entry_id};
use super::authorize::Asking;
use super::{Admin, Problem};

/// A fleet's member has its fleet's entry. The rights are left out for a person who may not read the policies.
pub async fn show(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Path(id): Path<String>,
) -> Result<Json<Value>, Problem> {
    let (id, registry) = (entry_id(&id)?, &admin.records.registry);
    registry.catch_up().await?;
    let entry = registry.enrolment(&id).or_else(|| registry.agent(&id)).ok_or_else(|| agents::unknown(&id))?;
    let agent = registry.principal(&id);
    if !asking.role.covers("readRegistry", &agent) {
        return Err(asking.lacks("readRegistry", Some(&id)));
    }
    let may = asking.offers(agents::CONTROLS)(&id);
    let policies = Some(admin.policies().await?).filter(|_| asking.role.allows("readPolicies", None));
    let rights = tokio::task::spawn_blocking(move || policies.map(|policies| rights(&policies, &agent))).await;
    Ok(Json(json!({"entry": admin.listed(entry), "may": may, "rights": rights.map_err(Problem::unavailable)?})))
}

fn rights(policies: &PolicySet, agent: &Arc<Agent>) -> Value {
    let rights = policies.rights(agent);
    let hosts = match policies.reach(agent) {
        Reach::Everything => None,
        Reach::Only(hosts) => Some(hosts),
    };
    let exceptions = policies.exceptions().iter().filter(|it| it.is_for(agent, Utc::now()));
    let exception = |Exception { id, rule, owner, reason, expires, .. }: &Exception| json!({"id": id, "rule": rule, "owner": owner, "reason": reason, "expires": expires});
    json!({
        "actions": rights.actions,
        "with_approval": rights.with_approval,
        "permits": rights.permits,
        "hosts": hosts,
        "exceptions": exceptions.map(exception).collect::<Vec<_>>(),
        "observed": policies.is_observed(agent),
    })
}
