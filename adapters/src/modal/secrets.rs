//! Modal's secrets. The SDKs make anonymous ones to carry a call's own variables; named ones are the account's.

use std::collections::BTreeMap;

use sandgate_policies::{Exec, Operation};

use super::api::ModalRequest;
use super::proto::{ObjectCreationType, SecretGetOrCreateRequest, SecretGetOrCreateResponse, SecretSource, StringMap};
use crate::wire::proto::Message;
use crate::{Call, Caller, Refusal, account_wide};

pub const ANONYMOUS: [u32; 2] = [ObjectCreationType::ANONYMOUS_OWNED_BY_APP, ObjectCreationType::EPHEMERAL];

/// The variables that a call brings along.
#[derive(Default)]
pub struct Variables {
    pub env: BTreeMap<String, String>,
    /// Those in the agent's anonymous secrets, whose values the gateway does not keep.
    pub names: Vec<String>,
    pub uses_account_secrets: bool,
}

pub fn create(rpc: ModalRequest) -> Result<Call, Refusal> {
    let name = rpc.message.text(SecretGetOrCreateRequest::DEPLOYMENT_NAME)?;
    let kind = rpc.message.small(SecretGetOrCreateRequest::OBJECT_CREATION_TYPE)?;
    let env = rpc.message.map(SecretGetOrCreateRequest::ENV_DICT)?;
    if !name.is_empty() || !ANONYMOUS.contains(&kind) {
        return Ok(rpc.manage_provider());
    }
    let names = serde_json::json!(env.keys().collect::<Vec<_>>()).to_string();
    Ok(Call::new(Operation::Inspect, async move |link| {
        rpc.rewrite(&*link, async |reply| {
            link.sandboxes()
                .claim_name(&key(&reply.text(SecretGetOrCreateResponse::SECRET_ID)?), &names)
                .await
                .map(|()| reply)
        })
        .await
    }))
}

fn key(id: &str) -> String {
    format!("secret:{id}")
}

impl Variables {
    /// From secret ids, and from `SecretSource`s, which hold an id or the variables themselves.
    pub async fn gather(mut ids: Vec<String>, sources: Vec<Message>, caller: &dyn Caller) -> Result<Self, Refusal> {
        let mut variables = Self::default();
        for source in sources {
            variables.add(source.message(SecretSource::ENV)?.map(StringMap::CONTENTS)?);
            ids.extend(source.texts(SecretSource::SECRET_ID)?);
        }
        for id in ids {
            match caller.lookup_name(&key(&id)).await?.filter(|claim| claim.owner == caller.agent()) {
                Some(claim) => {
                    variables.names.extend(serde_json::from_str::<Vec<String>>(&claim.value).unwrap_or_default())
                }
                None => variables.uses_account_secrets = true,
            }
        }
        Ok(variables)
    }

    /// Which of two values wins is Modal's affair, so a variable that has two has none that is known.
    pub fn add(&mut self, more: BTreeMap<String, String>) {
        for (name, value) in more {
            if self.env.insert(name.clone(), value.clone()).is_some_and(|earlier| earlier != value) {
                self.names.push(name);
            }
        }
    }

    pub fn known(&self) -> BTreeMap<String, String> {
        self.env
            .iter()
            .filter(|(name, _)| !self.names.contains(name))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect()
    }

    /// What has to be allowed besides the call itself. Unknown values are decided as those of a command that does nothing.
    pub fn operations(&self) -> impl Iterator<Item = Operation> + use<> {
        let env: BTreeMap<_, _> = self.names.iter().map(|name| (name.clone(), "unknown".to_owned())).collect();
        let named = (!env.is_empty()).then(|| Operation::Exec(Exec { env, ..Exec::line("true") }));
        named.into_iter().chain(self.uses_account_secrets.then(|| account_wide("use secrets")))
    }
}
