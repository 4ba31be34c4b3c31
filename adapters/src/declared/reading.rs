//! A request as its route reads it. The one to the provider is built from this, and from nothing else.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::{Method, Uri};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use sandgate_policies::{Access, Command, CreateSandbox, Exec, Operation};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::definition::{Action, Route};
use super::place::{Place, Side};
use crate::Refusal;
use crate::drivers::{exec, paths};
use crate::wire::json::Object;
use crate::wire::{Query, segments};

/// Only what has to be is escaped, since a server may take a path as it comes: Cloudflare's would write `%40types`.
const NOT_IN_A_PATH: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'#')
    .add(b'%')
    .add(b';')
    .add(b'<')
    .add(b'>')
    .add(b'?')
    .add(b'\\')
    .add(b'^')
    .add(b'`')
    .add(b'{')
    .add(b'|')
    .add(b'}');

#[derive(Clone)]
pub struct Reading {
    pub route: Arc<Route>,
    pub method: Method,
    parameters: BTreeMap<String, String>,
    query: Query,
    pub body: Object,
}

impl Reading {
    /// By the first route that matches. `path` is what follows the adapter's prefix.
    pub fn new(routes: &[Arc<Route>], method: &Method, path: &str, uri: &Uri) -> Result<Self, Refusal> {
        let parts = segments(path)?;
        let matching = |route: &Arc<Route>| Some((route.clone(), parameters(route, method, &parts)?));
        let (route, parameters) =
            routes.iter().find_map(matching).ok_or_else(|| Refusal::unknown_route(method, path))?;
        let known: Vec<_> = route.places().filter(|it| it.side == Side::Query).map(|it| it.name.as_str()).collect();
        let query = Query::parse(uri)?.only(&known)?;
        Ok(Self { route, method: method.clone(), parameters, query, body: Object::new() })
    }

    /// A call of the gateway's own, to a route that needs nothing but the sandbox's id.
    pub fn about(route: Arc<Route>, sandbox: &str) -> Option<Self> {
        let mut reading = Self::blank(route, &BTreeMap::new())?;
        reading.put("sandbox", sandbox.into());
        (!reading.path().contains('{')).then_some(reading)
    }

    /// A call to this route that has no field yet, and as much of `query` as the route passes on.
    pub fn blank(route: Arc<Route>, query: &BTreeMap<String, String>) -> Option<Self> {
        let (method, mut query) = (route.method_and_path().0.parse().ok()?, Query(query.clone()));
        query.0.retain(|name, _| route.also.iter().any(|place| place.side == Side::Query && place.name == *name));
        let mut reading = Self { route, method, parameters: BTreeMap::new(), query, body: Object::new() };
        reading.take_body(Object::new()).ok().map(|()| reading)
    }

    pub fn take_body(&mut self, body: Object) -> Result<(), Refusal> {
        self.only_known("", &body)?;
        self.body = body;
        for (place, value) in &self.route.set {
            place.put(&mut self.body, value.clone());
        }
        Ok(())
    }

    /// None for an upload of many files.
    pub fn operations(&self) -> Result<Vec<Operation>, Refusal> {
        let path = || self.route.path.clone().map_or_else(|| self.required("path"), Ok);
        Ok(vec![match self.route.action {
            Action::CreateSandbox => Operation::CreateSandbox(CreateSandbox {
                template: self.get("template")?.unwrap_or("default".into()),
                ttl_seconds: self.get("ttl_seconds")?,
                cpus: self.get("cpus")?,
                memory_mib: self.get("memory_mib")?,
                env_names: self.env()?.into_keys().collect(),
                ..CreateSandbox::default()
            }),
            Action::Exec => {
                let has = |field| self.route.fields.contains_key(field);
                let command = match (has("line"), has("argv")) {
                    (true, _) => Command::Line(self.required("line")?),
                    (_, true) => exec::argv(self.required("argv")?)?,
                    _ => exec::argv([vec![self.required("program")?], self.get("args")?.unwrap_or_default()].concat())?,
                };
                Operation::Exec(Exec {
                    cwd: self.get("cwd")?,
                    user: self.get("user")?,
                    env: self.env()?,
                    ..Exec::new(command)
                })
            }
            Action::RunCode => {
                let language = self.route.language.clone().map_or_else(|| self.required("language"), Ok)?;
                Operation::RunCode { language, code: self.required("code")? }
            }
            Action::ReadFile => self.file(Access::Read, path()?)?,
            Action::WriteFile if self.route.has_many_files() => return Ok(Vec::new()),
            Action::WriteFile => self.file(Access::Write, path()?)?,
            Action::DeleteFile => self.file(Access::Delete, path()?)?,
            Action::ListFiles => self.file(Access::List, self.get("path")?.unwrap_or(".".into()))?,
            // Moving a file also lets it be read under its new name.
            Action::MoveFile => {
                let parts = [(Access::Write, self.required("to")?), (Access::Read, path()?), (Access::Delete, path()?)];
                return parts.into_iter().map(|(access, path)| self.file(access, path)).collect();
            }
            Action::ManageSandbox => Operation::ManageSandbox { verb: self.route.verb.clone().unwrap_or_default() },
            Action::DeleteSandbox => Operation::DeleteSandbox,
            Action::Inspect => Operation::Inspect,
            Action::ManageProvider => crate::account_wide(&format!("{} {}", self.method, self.path())),
        }])
    }

    pub fn file(&self, access: Access, path: String) -> Result<Operation, Refusal> {
        let base: Option<String> = self.get("base")?;
        paths::stays_below(base.as_deref().unwrap_or_default())?;
        if !base.as_ref().is_some_and(|base| base.starts_with('/')) {
            paths::stays_below(&path)?;
        }
        Ok(Operation::File { access, path, user: None, base, bytes: None })
    }

    pub fn env(&self) -> Result<BTreeMap<String, String>, Refusal> {
        Ok(self.get("env")?.unwrap_or_default())
    }

    pub fn get<T: DeserializeOwned>(&self, field: &str) -> Result<Option<T>, Refusal> {
        let Some(place) = self.route.fields.get(field) else { return Ok(None) };
        let value = match place.side {
            Side::Path => self.parameters.get(&place.name).map(|text| text.as_str().into()),
            Side::Query => self.query.get(&place.name).map(Value::from),
            Side::Body => place.find(&self.body).cloned(),
            Side::Reply | Side::Event => None,
        };
        value.map(T::deserialize).transpose().map_err(|_| Refusal::invalid(format!("{place} has the wrong type")))
    }

    pub fn required<T: DeserializeOwned>(&self, field: &str) -> Result<T, Refusal> {
        self.get(field)?.ok_or_else(|| Refusal::invalid(format!("the call has no {field}")))
    }

    /// Does nothing if the route has no such field.
    pub fn put(&mut self, field: &str, value: Value) {
        let Some(place) = self.route.fields.get(field) else { return };
        let text = value.as_str().unwrap_or_default().to_owned();
        match place.side {
            Side::Path => drop(self.parameters.insert(place.name.clone(), text)),
            Side::Query => drop(self.query.0.insert(place.name.clone(), text)),
            Side::Body => place.put(&mut self.body, value),
            Side::Reply | Side::Event => {}
        }
    }

    pub fn path_and_query(&self) -> String {
        format!("{}{}", self.path(), self.query)
    }

    fn path(&self) -> String {
        let fill = |part: &str| match parameter(part).and_then(|(name, _)| self.parameters.get(name)) {
            Some(value) => utf8_percent_encode(value, NOT_IN_A_PATH).to_string(),
            None => part.to_owned(),
        };
        self.route.method_and_path().1.split('/').map(fill).collect::<Vec<_>>().join("/")
    }

    /// The provider may read `Command` as `command`, or take a field that the file's author did not know of.
    fn only_known(&self, parent: &str, object: &Object) -> Result<(), Refusal> {
        for (key, value) in object {
            let place = Place { side: Side::Body, name: format!("{parent}{key}") };
            let known = self.route.places().find(|known| place.contains(known)).filter(|_| !key.contains('.'));
            match (known, value) {
                (Some(known), _) if *known == place => {}
                (Some(_), Value::Object(inner)) => self.only_known(&format!("{}.", place.name), inner)?,
                _ => return Err(Refusal::invalid(format!("the field {:.50} is unknown to this gateway", place.name))),
            }
        }
        Ok(())
    }
}

/// `None` if the request is not for this route.
fn parameters(route: &Route, method: &Method, mut parts: &[String]) -> Option<BTreeMap<String, String>> {
    let ((own_method, pattern), mut found) = (route.method_and_path(), BTreeMap::new());
    for wanted in pattern.split('/').skip(1) {
        let (first, rest) = parts.split_first()?;
        parts = match parameter(wanted) {
            Some((name, true)) => {
                found.insert(name.to_owned(), parts.join("/"));
                &[]
            }
            // A slash would lead to another route.
            Some((name, false)) if !first.contains(['/', '\\']) => {
                found.insert(name.to_owned(), first.clone());
                rest
            }
            None if first == wanted => rest,
            _ => return None,
        };
    }
    (parts.is_empty() && method == own_method).then_some(found)
}

/// Its name, and whether it takes the rest of the path.
fn parameter(part: &str) -> Option<(&str, bool)> {
    let name = part.strip_prefix('{')?.strip_suffix('}')?;
    Some(name.strip_prefix('*').map_or((name, false), |name| (name, true)))
}
