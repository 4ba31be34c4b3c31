//! An adapter file, and the checks that keep it from leaving something undecided. `docs/adapters.md` describes each key.

use std::collections::BTreeMap;

use http::{HeaderName, Method};
use serde::Deserialize;
use serde_json::Value;

use super::place::{Place, Side};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Definition {
    pub(super) kind: String,
    pub(super) home: String,
    pub(super) sandboxes: Sandboxes,
    #[serde(default)]
    pub(super) credential: KeySlot,
    pub(super) error: Value,
    /// What the gateway's own calls put in their query, where their route takes it.
    #[serde(default)]
    pub(super) own_query: BTreeMap<String, String>,
    #[serde(rename = "route")]
    pub(super) routes: Vec<Route>,
    #[serde(default, rename = "sample")]
    pub(super) samples: Vec<Sample>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sandboxes {
    /// By a route, whose reply has the id.
    Created,
    /// By the caller, on first use.
    Named,
    /// The server is the sandbox.
    One,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeySlot {
    pub header: String,
    #[serde(default)]
    pub prefix: String,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Action {
    CreateSandbox,
    Exec,
    RunCode,
    ReadFile,
    WriteFile,
    DeleteFile,
    ListFiles,
    MoveFile,
    ManageSandbox,
    DeleteSandbox,
    Inspect,
    ManageProvider,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    /// A method and a path, with `{name}` for a part and `{*name}` for the rest.
    pub request: String,
    pub action: Action,
    /// Where each thing that the action needs is, by its name.
    #[serde(default)]
    pub fields: BTreeMap<String, Place>,
    /// Passed on unread. Any other field is refused.
    #[serde(default)]
    pub also: Vec<Place>,
    /// Overwritten with these values.
    #[serde(default)]
    pub set: BTreeMap<Place, Value>,
    /// The names of fields to take out of the reply, at any depth.
    #[serde(default)]
    pub hide: Vec<String>,
    pub language: Option<String>,
    pub path: Option<String>,
    pub verb: Option<String>,
    pub upload: Option<Upload>,
    /// The reply for a refusal that is to be a result: JSON, or if it is text, server-sent events.
    pub refused: Option<Value>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Upload {
    Raw,
    Multipart,
    Tar,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sample {
    pub request: String,
    pub body: Option<Value>,
    pub expect: String,
}

impl Default for KeySlot {
    fn default() -> Self {
        Self { header: "authorization".into(), prefix: "Bearer ".into() }
    }
}

impl Definition {
    pub(super) fn check(&self) -> Result<(), String> {
        let is_plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '-';
        need(!self.kind.is_empty() && self.kind.chars().all(is_plain), "kind is lowercase letters, digits and -")?;
        need(self.home.starts_with('/'), "home must be an absolute path")?;
        need(HeaderName::try_from(&self.credential.header).is_ok(), "credential.header is not a header's name")?;
        need(self.error.to_string().contains("{message}"), "error needs {message} somewhere")?;
        let creates = self.routes.iter().any(|route| route.action == Action::CreateSandbox);
        let is_consistent = creates == (self.sandboxes == Sandboxes::Created);
        need(is_consistent, r#"a createSandbox route and sandboxes = "created" go together"#)?;
        for name in self.own_query.keys() {
            let place = Place { side: Side::Query, name: name.clone() };
            let is_taken = self.routes.iter().any(|route| route.also.contains(&place));
            need(is_taken, &format!("own_query has {name}, and no route has {place} in its also"))?;
        }
        let check = |route: &Route| {
            route.check(self.sandboxes).map_err(|cause| format!("the route {}: {cause}", route.request))
        };
        self.routes.iter().try_for_each(check)
    }
}

impl Route {
    pub fn method_and_path(&self) -> (&str, &str) {
        self.request.trim().split_once(' ').map_or(("", ""), |(method, path)| (method, path.trim()))
    }

    /// Its path ends with the sandbox's id, so a 404 means that the sandbox is gone.
    pub fn is_the_sandbox(&self) -> bool {
        self.fields
            .get("sandbox")
            .is_some_and(|id| id.side == Side::Path && self.request.ends_with(&format!("/{{{}}}", id.name)))
    }

    /// Its upload names its own files, which are decided one by one.
    pub fn has_many_files(&self) -> bool {
        matches!(self.upload, Some(Upload::Multipart | Upload::Tar))
    }

    fn check(&self, sandboxes: Sandboxes) -> Result<(), String> {
        let ((method, path), has) = (self.method_and_path(), |name: &str| self.fields.contains_key(name));
        let methods = [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
        need(methods.iter().any(|known| known == method) && path.starts_with('/'), "a request is like GET /path")?;
        need(
            !path.rsplit_once('/').is_some_and(|(start, _)| start.contains("{*")),
            "only the last part can be {*name}",
        )?;
        let (required, optional): (&[&str], &[&str]) = match self.action {
            Action::CreateSandbox => (&[], &["template", "env", "ttl_seconds", "cpus", "memory_mib", "allowed_hosts"]),
            Action::Exec if has("line") => (&["line"], &["cwd", "user", "env", "exit_code", "stdout", "stderr"]),
            Action::Exec if has("argv") => (&["argv"], &["cwd", "user", "env", "exit_code", "stdout", "stderr"]),
            Action::Exec => (&["program"], &["args", "cwd", "user", "env", "exit_code", "stdout", "stderr"]),
            Action::RunCode if self.language.is_some() => (&["code"], &["exit_code", "stdout", "stderr"]),
            Action::RunCode => (&["code", "language"], &["exit_code", "stdout", "stderr"]),
            Action::WriteFile if self.has_many_files() => (&[], &["base"]),
            Action::ReadFile | Action::WriteFile | Action::DeleteFile if self.path.is_some() => (&[], &[]),
            Action::ReadFile | Action::WriteFile | Action::DeleteFile => (&["path"], &["base"]),
            Action::ListFiles => (&[], &["path", "base"]),
            Action::MoveFile => (&["path", "to"], &["base"]),
            Action::ManageSandbox | Action::DeleteSandbox | Action::Inspect | Action::ManageProvider => (&[], &[]),
        };
        let names_one = sandboxes != Sandboxes::One && self.action != Action::ManageProvider;
        let required: Vec<_> = required.iter().copied().chain(names_one.then_some("sandbox")).collect();
        required.iter().try_for_each(|name| need(has(name), &format!("fields.{name} is missing")))?;
        for (name, place) in &self.fields {
            let known = [required.as_slice(), optional].concat();
            need(known.contains(&name.as_str()), &format!("it has no fields.{name}; it has {}", known.join(", ")))?;
            let is_stream = name == "stdout" || name == "stderr";
            let is_output =
                is_stream || name == "exit_code" || (name == "sandbox" && self.action == Action::CreateSandbox);
            let side = if is_output { "must be in the reply" } else { "must be in the request" };
            need(is_output == matches!(place.side, Side::Reply | Side::Event), &format!("fields.{name} {side}"))?;
            need(is_stream || place.side != Side::Event, &format!("fields.{name} cannot be an event"))?;
            let is_structured = ["env", "args", "argv", "allowed_hosts"].contains(&name.as_str());
            need(!is_structured || place.side == Side::Body, &format!("fields.{name} must be in the body"))?;
        }
        need(self.set.keys().all(|place| place.side == Side::Body), "set takes only places in the body")?;
        for place in self.places() {
            let in_path = [format!("{{{}}}", place.name), format!("{{*{}}}", place.name)];
            let exists = place.side != Side::Path || path.split('/').any(|part| in_path.iter().any(|it| it == part));
            need(exists, &format!("its path has no {{{}}}", place.name))?;
            need(place.side != Side::Body || self.upload.is_none(), "an upload has no fields in its body")?;
            // What is passed on or overwritten must not hold, or be, something that was decided on.
            let holds = |other: &Place| !std::ptr::eq(other, place) && place.contains(other);
            need(!self.places().any(holds), &format!("{place} overlaps another place"))?;
        }
        need(self.upload.is_none() || self.action == Action::WriteFile, "only writeFile takes an upload")?;
        if let Some(reply) = self.refused.as_ref().map(Value::to_string) {
            need(matches!(self.action, Action::Exec | Action::RunCode), "only exec and runCode take refused")?;
            need(reply.contains("{message}") || reply.contains("{base64}"), "refused needs {message} or {base64}")?;
        }
        let has_one_file = matches!(self.action, Action::ReadFile | Action::WriteFile | Action::DeleteFile);
        need(
            self.path.is_none() || (has_one_file && !self.has_many_files()),
            "only a route for one file takes a path",
        )?;
        need(self.verb.is_some() == (self.action == Action::ManageSandbox), "verb and manageSandbox go together")
    }

    pub fn places(&self) -> impl Iterator<Item = &Place> {
        self.fields.values().chain(&self.also).chain(self.set.keys())
    }
}

fn need(holds: bool, rule: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(rule.to_owned()) }
}
