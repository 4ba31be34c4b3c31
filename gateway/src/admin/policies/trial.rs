//! Deciding a shell line as the gateway would, and running nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use sandgate_policies::workbench::DEMO_AGENT;
use sandgate_policies::{Auth, Exec};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{apart, with_files};
use crate::admin::authorize::Asking;
use crate::admin::{Admin, Problem, entry_id, sandboxes};
use crate::pipeline::Rehearsal;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trial {
    exec: String,
    agent: Option<String>,
    person: Option<String>,
    auth: Option<Auth>,
    sandbox: Option<String>,
    template: Option<String>,
    cwd: Option<String>,
    user: Option<String>,
    guarded: Option<bool>,
    /// Cedar to try beside the policies in force.
    rules: Option<String>,
}

pub async fn check(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Json(trial): Json<Trial>,
) -> Result<Json<Value>, Problem> {
    let Trial { exec, agent, person, auth, sandbox, template, cwd, user, guarded, rules } = trial;
    let gateway = admin.access.as_ref().map(|access| access.gateway.clone());
    let gateway = gateway.ok_or_else(|| Problem::unavailable("this needs a running gateway"))?;
    let sandbox = match sandbox {
        Some(id) => Some(sandboxes::find(&admin, &asking, "readRegistry", &id, None).await?),
        None => None,
    };
    let named = agent.as_deref().map(entry_id).transpose()?;
    let named = named.or_else(|| Some(sandbox.as_ref()?.details.sandbox.owner.clone()));
    let registry = &admin.records.registry;
    registry.catch_up().await?;
    // A rule that is tried can read the agent's profile.
    if let Some(id) = named.as_ref().filter(|id| registry.enrolment(id).is_some())
        && !asking.role.covers("readRegistry", &registry.principal(id))
    {
        return Err(asking.lacks("readRegistry", Some(id)));
    }
    let rehearsal = Rehearsal {
        is_example: named.is_none(),
        agent: named.unwrap_or_else(|| DEMO_AGENT.into()),
        auth: auth.unwrap_or(Auth::Jwt),
        exec: Exec { cwd, user, ..Exec::line(exec) },
        person,
        sandbox,
        template,
        guarded,
    };
    apart(move || {
        let mut set = gateway.policies.current();
        if let Some(rules) = rules.filter(|rules| !rules.trim().is_empty()) {
            set = Arc::new(with_files(&set, BTreeMap::from([("playground.cedar".to_owned(), rules)]))?);
        }
        let (decision, notes) =
            gateway.rehearse(&set, rehearsal).map_err(|refusal| Problem::invalid(refusal.message))?;
        let mut answer = json!(decision);
        answer.as_object_mut().map(|fields| fields.insert("notes".into(), notes.into()));
        Ok(answer)
    })
    .await
}
