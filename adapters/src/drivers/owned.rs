//! Images and volumes that belong to an agent.
//!
//! A provider keeps them for the whole account, under names that agents choose. So an agent's own get a suffix there,
//! which the agent does not see, and the gateway stores whose each one is. An agent that policy lets make the same call
//! for the whole account acts for the account: its names stay as they are, and what it makes is shared.

use sandgate_policies::{CreateSandbox, Operation, Own};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::wire::json::Object;
use crate::wire::rest::{JsonApi, JsonRequest};
use crate::wire::scoped;
use crate::{Call, Caller, Link, NameClaim, Refusal, account_wide};

/// One provider's things of one kind.
pub struct Catalogue {
    pub kind: Own,
    /// Where the owner of a name or an id is stored. Spellings that the provider takes for the same have one key.
    pub key: fn(&str) -> String,
    /// The field of a description that holds the id.
    pub id: &'static str,
    /// Takes out of a description what no agent may see.
    pub hide: fn(&dyn Link, &mut Object),
}

/// What is stored with a thing that an agent made. A snapshot has its sandbox's id in that place.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Made {
    pub name: String,
    /// The size of the sandboxes that start from it, which their creates do not repeat.
    pub cpus: Option<u64>,
    pub memory_mib: Option<u64>,
    pub gpus: Option<u64>,
}

/// What a name or an id stands for.
pub struct Found {
    /// As the provider knows it.
    pub name: String,
    pub claim: Option<NameClaim>,
    pub is_own: bool,
}

impl Made {
    pub fn of(claim: &NameClaim) -> Option<Self> {
        serde_json::from_str(&claim.value).ok()
    }

    pub fn stored(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Another build under one name leaves the earlier ones to be started by their tags.
    fn at_least(self, other: &Self) -> Self {
        let (cpus, memory_mib) = (self.cpus.max(other.cpus), self.memory_mib.max(other.memory_mib));
        Self { cpus, memory_mib, gpus: self.gpus.max(other.gpus), ..self }
    }
}

impl Found {
    pub fn made(&self) -> Option<Made> {
        Made::of(self.claim.as_ref()?)
    }

    /// For a call in which policy could not see whose it is.
    pub fn usable(self) -> Result<Self, Refusal> {
        match self.claim.is_some() && !self.is_own {
            true => Err(Refusal::forbidden("that image or snapshot is another agent's")),
            false => Ok(self),
        }
    }

    /// `asked`, as a create that starts from this.
    pub fn started(&self, asked: CreateSandbox) -> CreateSandbox {
        let made = self.made().unwrap_or_default();
        let gpus = made.gpus.filter(|count| *count > 0);
        CreateSandbox {
            template: self.name.clone(),
            template_owner: self.claim.as_ref().map(|claim| claim.owner.clone()),
            cpus: asked.cpus.or(made.cpus),
            memory_mib: asked.memory_mib.or(made.memory_mib),
            gpu: asked.gpu.or(gpus.map(|_| "any".into())),
            gpu_count: asked.gpu_count.or(gpus),
            ..asked
        }
    }
}

pub fn acts_for_account(caller: &dyn Caller, route: &str) -> bool {
    !caller.would_deny(vec![account_wide(route)])
}

pub fn operation(kind: Own, is_own: bool, route: &str) -> Operation {
    Operation::ManageProvider { route: route.to_owned(), own: is_own.then_some(kind) }
}

pub fn volume_key(name: &str) -> String {
    format!("volume:{}", name.trim().to_lowercase())
}

/// The suffix goes before a tag.
pub fn own_name(agent: &str, chosen: &str) -> String {
    let (name, tag) = chosen.split_at(chosen.find(':').unwrap_or(chosen.len()));
    format!("{name}{}{tag}", suffix(agent))
}

pub fn shown(agent: &str, name: &str) -> String {
    name.replacen(&suffix(agent), "", 1)
}

fn suffix(agent: &str) -> String {
    format!("-{:.12}", scoped(agent, "owned"))
}

impl Catalogue {
    /// The agent's own of that name, or else whichever has that name or id at the provider.
    pub async fn find(&self, caller: &dyn Caller, given: &str) -> Result<Found, Refusal> {
        let is_own = |claim: &NameClaim| claim.owner == caller.agent();
        let name = own_name(caller.agent(), given);
        if let Some(claim) = caller.lookup_name(&(self.key)(&name)).await?.filter(is_own) {
            return Ok(Found { name, claim: Some(claim), is_own: true });
        }
        let claim = caller.lookup_name(&(self.key)(given)).await?;
        Ok(Found { name: given.to_owned(), is_own: claim.as_ref().is_some_and(is_own), claim })
    }

    /// The same for a call that reads. A name that the agent has not used is not found, which is what an SDK waits
    /// for before it makes one.
    pub async fn look_for(&self, caller: &dyn Caller, given: &str, route: &str) -> Result<Found, Refusal> {
        let (found, name) = (self.find(caller, given).await?, own_name(caller.agent(), given));
        if found.is_own || acts_for_account(caller, route) || caller.lookup_name(&(self.key)(&name)).await?.is_some() {
            return Ok(found);
        }
        Ok(Found { name, claim: None, is_own: true })
    }

    /// Puts the provider's names in a create's list of mounts.
    pub async fn mount(
        &self,
        caller: &dyn Caller,
        mounts: &mut Value,
        field: &str,
        route: &str,
    ) -> Result<Operation, Refusal> {
        let mut are_own = true;
        for mount in mounts.as_array_mut().ok_or_else(|| Refusal::invalid("the volumes to mount are not a list"))? {
            let Some(Value::String(name)) = mount.get_mut(field) else {
                return Err(Refusal::invalid(format!("a volume to mount has no {field}")));
            };
            let found = self.find(caller, name).await?;
            are_own &= found.is_own;
            *name = found.name;
        }
        Ok(operation(self.kind, are_own, route))
    }

    /// A call about the one that is named in this part of the path.
    pub async fn one<A: JsonApi>(
        &'static self,
        mut request: JsonRequest<A>,
        (index, route): (usize, &str),
        caller: &dyn Caller,
    ) -> Result<Call, Refusal> {
        let given = request.path.get(index).cloned().unwrap_or_default();
        let found = match request.head.method == http::Method::GET {
            true => self.look_for(caller, &given, route).await?,
            false => self.find(caller, &given).await?,
        };
        request.set_path_part(index, &found.name);
        Ok(self.shown(request, operation(self.kind, found.is_own, route)))
    }

    /// Sends a request as it is.
    pub fn shown<A: JsonApi>(&'static self, request: JsonRequest<A>, operation: Operation) -> Call {
        Call::new(operation, async move |link| Ok(request.open(&*link).await?.edited(|it| self.show(&*link, it))))
    }

    /// Makes one for the agent, named by the body's `name` if it has one. `steps` are decided with it.
    pub fn make<A: JsonApi>(
        &'static self,
        mut request: JsonRequest<A>,
        (route, steps): (&str, Vec<Operation>),
        mut made: Made,
        caller: &dyn Caller,
    ) -> Result<Call, Refusal> {
        if let Some(chosen) = request.text("name")? {
            made.name = own_name(caller.agent(), &chosen);
            request.set("name", made.name.as_str());
        }
        let operations: Vec<_> = std::iter::once(operation(self.kind, true, route)).chain(steps).collect();
        Ok(Call::new(operations, async move |link| {
            self.claim(&*link, &made.name, &made).await?;
            let edit = async |reply: &mut Value| {
                self.claim(&*link, reply.get(self.id).and_then(Value::as_str).unwrap_or_default(), &made).await?;
                self.show(&*link, reply);
                Ok(())
            };
            request.rewrite(&*link, edit).await
        }))
    }

    pub async fn claim(&self, link: &dyn Link, name: &str, made: &Made) -> Result<(), Refusal> {
        if name.is_empty() {
            return Ok(());
        }
        let key = (self.key)(name);
        let earlier = link.sandboxes().lookup_name(&key).await?.as_ref().and_then(Made::of).unwrap_or_default();
        link.sandboxes().claim_name(&key, &made.clone().at_least(&earlier).stored()).await
    }

    /// A list, which holds only the agent's own unless the agent acts for the account.
    pub fn list<A: JsonApi>(&'static self, request: JsonRequest<A>, route: &str, caller: &dyn Caller) -> Call {
        if acts_for_account(caller, route) {
            return self.shown(request, account_wide(route));
        }
        Call::new(operation(self.kind, true, route), async move |link| {
            let edit = async |page: &mut Value| {
                let Some(fields) = page.as_object_mut() else { return self.keep_own(&*link, page).await.map(drop) };
                let mut count = 0;
                for items in fields.values_mut().filter(|field| field.is_array()) {
                    count += self.keep_own(&*link, items).await?;
                }
                fields.entry("total").and_modify(|total| *total = count.into());
                Ok(())
            };
            request.rewrite(&*link, edit).await
        })
    }

    async fn keep_own(&self, link: &dyn Link, items: &mut Value) -> Result<usize, Refusal> {
        let mut own = Vec::new();
        for mut item in items.as_array_mut().map(std::mem::take).unwrap_or_default() {
            let key = (self.key)(item.get(self.id).and_then(Value::as_str).unwrap_or_default());
            if link.sandboxes().lookup_name(&key).await?.is_some_and(|claim| claim.owner == link.agent()) {
                self.show(link, &mut item);
                own.push(item);
            }
        }
        let count = own.len();
        *items = own.into();
        Ok(count)
    }

    /// Makes a description, or a list of them, fit for the agent.
    pub fn show(&self, link: &dyn Link, described: &mut Value) {
        match described {
            Value::Array(all) => all.iter_mut().for_each(|one| self.show(link, one)),
            Value::String(name) => *name = shown(link.agent(), name),
            Value::Object(fields) => {
                (self.hide)(link, fields);
                let names =
                    fields.iter_mut().filter(|(field, _)| ["name", "names", "aliases"].contains(&field.as_str()));
                names.for_each(|(_, names)| self.show(link, names));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_each_agents_own_and_keeps_its_tag() {
        let name = own_name("a", "team/tools:v1");
        assert!(name.starts_with("team/tools-") && name.ends_with(":v1") && name != own_name("b", "team/tools:v1"));
        assert_eq!((shown("a", &name), shown("b", &name)), ("team/tools:v1".into(), name));
    }
}
