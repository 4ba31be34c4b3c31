//! A question as Cedar's entities and values.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, LazyLock};

use cedar_policy_core::ast::{
    self, Eid, Entity, EntityType, EntityUID, EntityUIDEntry, Literal, PartialValue, Value, Var,
};
use cedar_policy_core::entities::{Entities, NoEntitiesSchema, TCComputation};
use cedar_policy_core::extensions::Extensions;
use chrono::{Datelike, SecondsFormat, Timelike};
use chrono_tz::Tz;
use smol_str::SmolStr;

use super::{Condition, attribute, is_variable};
use crate::time::WEEKDAYS;
use crate::{Agent, Auth, CreateSandbox, Host, Operation, Question, Risk, Sandbox};

pub(super) type Context = BTreeMap<SmolStr, Value>;

#[derive(Clone, Copy)]
enum EntityKind {
    Action,
    Agent,
    Allowlist,
    Domain,
    Group,
    Host,
    Provider,
    Sandbox,
    Template,
}

/// In the order of [`EntityKind`].
static TYPES: LazyLock<Vec<EntityType>> = LazyLock::new(|| {
    let names = ["Action", "Agent", "Allowlist", "Domain", "Group", "Host", "Provider", "Sandbox", "Template"];
    names.iter().filter_map(|name| name.parse().ok()).collect()
});

/// The context attributes that any rule reads. No others are built. `None` means all.
pub struct Reads(Option<Vec<SmolStr>>);

/// What a request is about.
pub enum Resource<'a> {
    Sandbox,
    Provider,
    Template(&'a CreateSandbox),
    Host(&'a Host, Vec<&'a str>),
}

/// What all of one question's requests share.
pub struct Facts<'a> {
    pub question: &'a Question,
    pub sandbox: Arc<Sandbox>,
    sandbox_uid: EntityUID,
    reads: &'a Reads,
    zone: Tz,
    principal: EntityUID,
    common: Context,
    entities: Entities,
}

/// One request, ready for rules to be evaluated against.
pub struct Query<'a> {
    pub(super) context: Arc<Context>,
    pub(super) request: ast::Request,
    pub(super) entities: std::borrow::Cow<'a, Entities>,
    /// The allowlists that its host is in.
    pub lists: Vec<String>,
}

pub struct ContextBuilder<'a> {
    reads: &'a Reads,
    context: Context,
}

impl Reads {
    pub fn of<'a>(conditions: impl Iterator<Item = &'a Condition> + Clone) -> Self {
        let exprs = || conditions.clone().flat_map(|condition| condition.whole.subexpressions());
        let names: Vec<_> = exprs().filter_map(attribute).map(SmolStr::new).collect();
        let uses = exprs().filter(|expr| is_variable(expr, Var::Context)).count();
        Self((names.len() == uses).then(|| BTreeSet::from_iter(names).into_iter().collect()))
    }

    pub fn contains(&self, name: &str) -> bool {
        // There are too few for hashing to pay.
        self.0.as_ref().is_none_or(|names| names.iter().any(|known| known == name))
    }

    pub fn has_local_time(&self) -> bool {
        self.contains("hour") || self.contains("weekday")
    }
}

impl<'a> Facts<'a> {
    pub fn new(question: &'a Question, reads: &'a Reads, zone: Tz) -> Result<Self, String> {
        Self::of(question, question.sandbox.clone().unwrap_or_else(|| Arc::new(new_sandbox(question))), reads, zone)
    }

    /// Later requests see the sandbox with these marks too.
    pub fn mark(&mut self, marks: &BTreeSet<String>) -> Result<(), String> {
        if !marks.is_subset(&self.sandbox.marks) {
            let marked = Sandbox { marks: &self.sandbox.marks | marks, ..Sandbox::clone(&self.sandbox) };
            *self = Self::of(self.question, Arc::new(marked), self.reads, self.zone)?;
        }
        Ok(())
    }

    fn of(question: &'a Question, sandbox: Arc<Sandbox>, reads: &'a Reads, zone: Tz) -> Result<Self, String> {
        let sandbox_uid = uid(EntityKind::Sandbox, &sandbox.id)?;
        let owner = ("owner", uid(EntityKind::Agent, &sandbox.owner)?.into());
        let marks = Value::set_of_lits(sandbox.marks.iter().map(|mark| Literal::from(mark.as_str())), None);
        let attributes = place(question).into_iter().chain([
            owner,
            ("marks", marks),
            ("template", sandbox.template.as_str().into()),
        ]);
        let mut entities = vec![agent(&question.agent)?, entity(sandbox_uid.clone(), attributes, [], &sandbox.tags)];
        if let Some(owner) = question.owner.as_ref().filter(|owner| owner.id != question.agent.id) {
            entities.push(agent(owner)?);
        }

        let auth = match question.auth {
            Auth::X509 => "x509",
            Auth::Jwt => "jwt",
            Auth::StandIn => "stand-in",
        };
        let mut common = ContextBuilder { reads, context: Context::new() }
            .set("auth", auth)
            .set("approved", question.approved)
            .set("person", question.person.as_deref().unwrap_or_default());
        if reads.contains("now") {
            common =
                common.set("now", extension("datetime", question.now.to_rfc3339_opts(SecondsFormat::Millis, true))?);
        }
        if reads.has_local_time() {
            let local = question.now.with_timezone(&zone);
            let weekday = WEEKDAYS.get(local.weekday().num_days_from_monday() as usize).copied().unwrap_or_default();
            common = common.set("hour", i64::from(local.hour())).set("weekday", weekday);
        }
        if reads.contains("source_ip") {
            common = common.set("source_ip", extension("ip", question.source_ip.to_canonical().to_string())?);
        }
        let principal = uid(EntityKind::Agent, &question.agent.id)?;
        Ok(Self {
            question,
            sandbox,
            sandbox_uid,
            reads,
            zone,
            principal,
            common: common.context,
            entities: store(entities)?,
        })
    }

    pub fn context(&self) -> ContextBuilder<'a> {
        ContextBuilder { reads: self.reads, context: self.common.clone() }
    }

    /// Only what stays the same for as long as a command runs.
    pub fn lasting_context(&self) -> ContextBuilder<'a> {
        let person = self.question.person.as_deref().unwrap_or_default();
        ContextBuilder { reads: self.reads, context: Context::new() }.set("person", person)
    }

    pub fn query(&self, action: &str, resource: Resource, context: ContextBuilder) -> Result<Query<'_>, String> {
        let lists = match &resource {
            Resource::Host(_, lists) => lists.iter().map(ToString::to_string).collect(),
            _ => Vec::new(),
        };
        let (resource, entities) = match self.entity(resource)? {
            None => (self.sandbox_uid.clone(), std::borrow::Cow::Borrowed(&self.entities)),
            Some(entity) => {
                (entity.uid().clone(), std::borrow::Cow::Owned(store(self.entities.iter().cloned().chain([entity]))?))
            }
        };
        let context = Arc::new(context.context);
        let [principal, action, resource] = [self.principal.clone(), uid(EntityKind::Action, action)?, resource]
            .map(|uid| EntityUIDEntry::known(uid, None));
        let request =
            ast::Request::new_unchecked(principal, action, resource, Some(ast::Context::Value(context.clone())));
        Ok(Query { context, request, entities, lists })
    }

    fn entity(&self, resource: Resource) -> Result<Option<Entity>, String> {
        let (place, no_tags) = (place(self.question), BTreeMap::new());
        Ok(Some(match resource {
            Resource::Sandbox => return Ok(None),
            Resource::Provider => entity(uid(EntityKind::Provider, &self.question.provider)?, place, [], &no_tags),
            Resource::Template(create) => {
                let owner = create.template_owner.as_ref().map(|owner| uid(EntityKind::Agent, owner)).transpose()?;
                let attributes = place.into_iter().chain([("name", create.template.as_str().into())]);
                let attributes = attributes.chain(owner.map(|owner| ("owner", owner.into())));
                entity(uid(EntityKind::Template, &create.template)?, attributes, [], &no_tags)
            }
            Resource::Host(host, lists) => {
                let domains = host.domains().map(|domain| uid(EntityKind::Domain, domain));
                let parents = domains.chain(lists.iter().map(|list| uid(EntityKind::Allowlist, list)));
                entity(uid(EntityKind::Host, &host.to_string())?, [], parents.collect::<Result<Vec<_>, _>>()?, &no_tags)
            }
        }))
    }
}

impl ContextBuilder<'_> {
    pub fn set(mut self, name: &'static str, value: impl Into<Value>) -> Self {
        if self.reads.contains(name) {
            self.context.insert(SmolStr::new_static(name), value.into());
        }
        self
    }

    pub fn sandbox(self, name: &'static str, facts: &Facts) -> Self {
        self.set(name, facts.sandbox_uid.clone())
    }

    pub fn number(self, name: &'static str, value: Option<u64>) -> Self {
        self.set(name, i64::try_from(value.unwrap_or(0)).unwrap_or(i64::MAX))
    }

    pub fn strings<'s>(self, name: &'static str, values: impl IntoIterator<Item = &'s String>) -> Self {
        if !self.reads.contains(name) {
            return self;
        }
        self.set(name, Value::set_of_lits(values.into_iter().map(|value| Literal::from(value.as_str())), None))
    }
}

fn new_sandbox(question: &Question) -> Sandbox {
    let template = question.operations.iter().find_map(|operation| match operation {
        Operation::CreateSandbox(create) => Some(create.template.clone()),
        _ => None,
    });
    let owner = question.agent.id.clone();
    Sandbox { owner, template: template.unwrap_or_default(), home: Sandbox::DEFAULT_HOME.into(), ..Sandbox::default() }
}

fn place(question: &Question) -> [(&'static str, Value); 2] {
    [("provider", question.provider.as_str().into()), ("account", question.account.as_str().into())]
}

fn agent(agent: &Agent) -> Result<Entity, String> {
    let risk = match agent.risk {
        Risk::Low => "low",
        Risk::Medium => "medium",
        Risk::High => "high",
    };
    let groups = agent.groups.iter().map(|group| uid(EntityKind::Group, group)).collect::<Result<Vec<_>, _>>()?;
    let attributes = [("owner", agent.owner.as_str().into()), ("risk", risk.into())];
    Ok(entity(uid(EntityKind::Agent, &agent.id)?, attributes, groups, &agent.tags))
}

fn entity(
    uid: EntityUID,
    attributes: impl IntoIterator<Item = (&'static str, Value)>,
    parents: impl IntoIterator<Item = EntityUID>,
    tags: &BTreeMap<String, String>,
) -> Entity {
    let attributes = attributes.into_iter().map(|(name, value)| (SmolStr::new_static(name), value.into()));
    let tags = tags.iter().map(|(name, value)| (name.into(), value.as_str().into()));
    Entity::new_with_attr_partial_value(uid, attributes, HashSet::new(), parents.into_iter().collect(), tags)
}

fn store(entities: impl IntoIterator<Item = Entity>) -> Result<Entities, String> {
    // No parent has a parent of its own, so there is no closure to compute.
    let closure = TCComputation::AssumeAlreadyComputed;
    Entities::from_entities(entities, None::<&NoEntitiesSchema>, closure, Extensions::all_available())
        .map_err(|error| error.to_string())
}

fn uid(kind: EntityKind, id: &str) -> Result<EntityUID, String> {
    let kind = TYPES.get(kind as usize).ok_or("an entity type is missing")?;
    Ok(EntityUID::from_components(kind.clone(), Eid::new(id), None))
}

/// Calls one of Cedar's constructors, such as `ip`.
fn extension(name: &'static str, argument: String) -> Result<Value, String> {
    static NAMES: LazyLock<BTreeMap<&str, ast::Name>> =
        LazyLock::new(|| ["datetime", "ip"].into_iter().filter_map(|name| Some((name, name.parse().ok()?))).collect());
    let function = NAMES.get(name).and_then(|name| Extensions::all_available().func(name).ok());
    match function.and_then(|function| function.call(&[argument.as_str().into()]).ok()) {
        Some(PartialValue::Value(value)) => Ok(value),
        _ => Err(format!("`{argument}` is not a Cedar {name}")),
    }
}
