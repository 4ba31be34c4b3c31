//! Loads the roles, which are written in Cedar. They have a schema of their own, so no agent's policy can touch them.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, anyhow};
use arc_swap::ArcSwap;
use cedar_policy::{Effect, PolicySet, Schema, ValidationMode, Validator};
use miette::Diagnostic;
use parking_lot::Mutex;

use super::Role;
use crate::admin::Administrator;
use crate::config::{Config, read_text};
use crate::state::SETTLING;

pub struct Roles {
    loaded: ArcSwap<(String, Arc<PolicySet>)>,
    /// A text with fewer forbids, and since when it has been there.
    settling: Mutex<Option<(String, Instant)>>,
}

impl Roles {
    pub fn open(config: &Config) -> anyhow::Result<Self> {
        let text = read(config)?;
        let rules = compile(&name(config), &text)?;
        Ok(Self { loaded: ArcSwap::from_pointee((text, Arc::new(rules))), settling: Mutex::default() })
    }

    /// As with the agents' policies, a file that has lost a forbid may be only half saved.
    pub fn refresh(&self, config: &Config) -> anyhow::Result<()> {
        let (text, loaded, mut settling) = (read(config)?, self.loaded.load(), self.settling.lock());
        settling.take_if(|(seen, _)| *seen != text);
        if loaded.0 == text {
            return Ok(());
        }
        let rules = compile(&name(config), &text)?;
        let forbids = |rules: &PolicySet| rules.policies().filter(|rule| rule.effect() == Effect::Forbid).count();
        let (_, since) = settling.get_or_insert_with(|| (text.clone(), Instant::now()));
        if forbids(&rules) >= forbids(&loaded.1) || since.elapsed() >= SETTLING {
            *settling = None;
            self.loaded.store(Arc::new((text, Arc::new(rules))));
        }
        Ok(())
    }

    /// For the record: who has which groups by the config, and what the groups may do.
    pub fn describe(&self, config: &Config) -> String {
        let tokens = config.admin.iter().flat_map(|admin| &admin.tokens);
        let holders: String =
            tokens.map(|(name, token)| format!("; {name} is in [{}]", token.groups.join(", "))).collect();
        let is_own = config.admin.as_ref().is_some_and(|admin| admin.roles.is_some());
        let text = if is_own { format!("\n{}", self.loaded.load().0) } else { String::new() };
        format!("{}{holders}{text}", name(config))
    }

    /// `policies` say which groups are teams.
    pub fn of(&self, person: &Administrator, policies: Arc<sandgate_policies::PolicySet>) -> Role {
        Role::new(person, self.loaded.load().1.clone(), policies)
    }
}

fn read(config: &Config) -> anyhow::Result<String> {
    let file = config.admin.as_ref().and_then(|admin| admin.roles.as_ref());
    file.map_or_else(|| Ok(include_str!("roles.cedar").to_owned()), |file| read_text(&config.path(file)))
}

fn name(config: &Config) -> String {
    let file = config.admin.as_ref().and_then(|admin| admin.roles.as_ref());
    file.map_or("the built-in roles".into(), |file| file.display().to_string())
}

fn compile(name: &str, text: &str) -> anyhow::Result<PolicySet> {
    let located = |error: &dyn Diagnostic| {
        let offset = error.labels().and_then(|mut labels| labels.next()).map_or(0, |label| label.offset());
        anyhow!("{name}:{}: {error}", text.get(..offset).unwrap_or_default().matches('\n').count() + 1)
    };
    let policies: PolicySet = text.parse().map_err(|error| located(&error))?;
    let (schema, _) = Schema::from_cedarschema_str(include_str!("roles.cedarschema")).context("the roles' schema")?;
    let checked = Validator::new(schema).validate(&policies, ValidationMode::Strict);
    let first = checked.validation_errors().next().map(|error| located(error));
    first.map_or(Ok(policies), Err)
}
