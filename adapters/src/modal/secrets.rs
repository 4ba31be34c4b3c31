//! Modal's secrets. The SDKs make anonymous ones to carry a call's own variables; named ones are the account's.

use std::collections::BTreeMap;

use sandgate_policies::{Exec, Operation};

use super::rpc::Rpc;
use crate::wire::proto::Message;
use crate::{Call, Caller, Refusal, account_wide};

/// The values of `object_creation_type` for a secret that belongs to an app, and for one that belongs to nothing.
const ANONYMOUS: [u32; 2] = [4, 5];

/// The variables that a call brings along.
#[derive(Default)]
pub struct Variables {
    pub env: BTreeMap<String, String>,
    /// Those in the agent's anonymous secrets, whose values the gateway does not keep.
    pub names: Vec<String>,
    pub uses_account_secrets: bool,
}

pub fn create(rpc: Rpc) -> Result<Call, Refusal> {
    let (name, kind, env) = (rpc.message.text(1)?, rpc.message.small(4)?, rpc.message.map(5)?);
    if !name.is_empty() || !ANONYMOUS.contains(&kind) {
        return Ok(rpc.manage_provider());
    }
    let names = serde_json::json!(env.keys().collect::<Vec<_>>()).to_string();
    Ok(Call::new(Operation::Inspect, async move |link| {
        rpc.rewrite(&*link, async |reply| {
            link.sandboxes().claim_name(&key(&reply.text(1)?), &names).await.map(|()| reply)
        })
        .await
    }))
}

fn key(id: &str) -> String {
    format!("secret:{id}")
}

impl Variables {
    /// From secret ids, and from `SecretSource`s, which hold an id (1) or the variables themselves (2).
    pub async fn gather(mut ids: Vec<String>, sources: Vec<Message>, caller: &dyn Caller) -> Result<Self, Refusal> {
        let mut variables = Self::default();
        for source in sources {
            variables.add(source.message(2)?.map(1)?);
            ids.extend(source.texts(1)?);
        }
        for id in ids {
            match caller.lookup_name(&key(&id)).await?.filter(|note| note.owner == caller.agent()) {
                Some(note) => {
                    variables.names.extend(serde_json::from_str::<Vec<String>>(&note.value).unwrap_or_default())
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
