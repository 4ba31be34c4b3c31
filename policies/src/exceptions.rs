//! `exceptions.toml`: one rule lifted for one agent or group, for a time, with somebody who answers for it.

use std::collections::{BTreeSet, HashMap};

use chrono::{DateTime, Utc};
use serde::Deserialize;
use toml::Spanned;

use crate::allowlists::{Allowlists, patterns};
use crate::error::{File, Problem, did_you_mean};
use crate::organisation::Organisation;
use crate::{Agent, LoadError, Particulars, Question, Rule, SemanticRule, Sources, layout, time};

const MAX_EXCEPTIONS: usize = 10_000;
const FILE_ACTIONS: [&str; 4] = ["readFile", "writeFile", "deleteFile", "listFiles"];
const EXAMPLE: &str =
    "write each as a line [[exception]], and under it id, rule, agent or group, owner, reason and expires";

#[derive(Clone)]
#[non_exhaustive]
pub struct Exception {
    pub id: String,
    /// The id of the rule that it lifts.
    pub rule: String,
    pub holder: Holder,
    pub owner: String,
    pub reason: String,
    pub expires: DateTime<Utc>,
    pub file: String,
    pub line: usize,
    /// The allowlist that its `hosts` are kept as, if it is only for some.
    pub(crate) list: Option<String>,
    /// The only files that it is for, with what they hold.
    paths: Option<Vec<String>>,
    /// The operations of the only call that it is for.
    call: Option<Vec<Particulars>>,
}

#[derive(Clone)]
pub enum Holder {
    /// A SPIFFE ID, or a pattern that ends in `/*`.
    Agent(String),
    Group(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entries {
    #[serde(default)]
    exception: Vec<Spanned<Entry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    id: String,
    rule: Spanned<String>,
    agent: Option<Spanned<String>>,
    group: Option<Spanned<String>>,
    owner: String,
    reason: String,
    expires: Spanned<toml::Value>,
    hosts: Option<Vec<Spanned<String>>>,
    paths: Option<Vec<String>>,
    call: Option<Vec<Spanned<Particulars>>>,
}

/// What exceptions are checked against.
pub(crate) struct Known<'a> {
    pub organisation: &'a Organisation,
    pub rules: &'a [Rule],
    pub by_id: &'a HashMap<String, usize>,
    pub semantic: &'a [SemanticRule],
}

/// Each exception's hosts are added to `allowlists`. One that has ended is a warning.
pub(crate) fn load(
    sources: &Sources,
    known: &Known,
    allowlists: &mut Allowlists,
    warnings: &mut Vec<Problem>,
) -> Result<Vec<Exception>, LoadError> {
    let (mut exceptions, mut problems) = (Vec::new(), Vec::new());
    let mut ids: BTreeSet<_> = known.ids().map(str::to_owned).collect();
    for (team, file) in sources.of_everyone(layout::EXCEPTIONS) {
        for entry in file.toml_like::<Entries>(Some(EXAMPLE))?.exception {
            if exceptions.len() + problems.len() >= MAX_EXCEPTIONS {
                return Err(file.problem(entry.span(), "there can be at most 10,000 exceptions").into());
            }
            let exception = match known.read(&file, team, &entry) {
                Ok(exception) => exception,
                Err(problem) => {
                    problems.push(*problem);
                    continue;
                }
            };
            if !ids.insert(exception.id.clone()) || exception.list.iter().any(|list| allowlists.get(list).is_some()) {
                problems.push(file.problem(entry.span(), format!("the id `{}` is already used", exception.id)));
            }
            if let Some((list, hosts)) = exception.list.clone().zip(entry.get_ref().hosts.as_ref()) {
                allowlists.add(list, patterns(&file, hosts, &mut problems));
            }
            if exception.expires <= Utc::now() {
                let message = format!("the exception `{}` has ended, and lifts nothing", exception.id);
                warnings.push(file.problem(entry.get_ref().expires.span(), message));
            }
            exceptions.push(exception);
        }
    }
    LoadError::unless_empty(problems).map(|()| exceptions)
}

impl Exception {
    pub fn is_for(&self, agent: &Agent, now: DateTime<Utc>) -> bool {
        now < self.expires
            && match &self.holder {
                Holder::Agent(id) => agent.is_among(std::slice::from_ref(id), &BTreeSet::new()),
                Holder::Group(group) => agent.groups.contains(group),
            }
    }

    /// One that is pinned to a call also covers what the guard and the proxy see that call's command do.
    pub(crate) fn covers(&self, question: &Question) -> bool {
        self.is_for(&question.agent, question.now)
            && self
                .call
                .as_ref()
                .is_none_or(|call| question.inherited.contains(&self.id) || *call == question.particulars())
    }

    pub(crate) fn covers_path(&self, path: &str) -> bool {
        self.paths.as_ref().is_none_or(|paths| paths.iter().any(|own| std::path::Path::new(path).starts_with(own)))
    }

    #[cfg(feature = "prove")]
    pub(crate) fn has_paths(&self) -> bool {
        self.paths.is_some()
    }

    pub fn is_pinned(&self) -> bool {
        self.call.is_some()
    }
}

impl Known<'_> {
    fn ids(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().map(|rule| rule.id.as_str()).chain(self.semantic.iter().map(|rule| rule.id.as_str()))
    }

    fn read(&self, file: &File, team: Option<&str>, spanned: &Spanned<Entry>) -> Result<Exception, Box<Problem>> {
        let refuse = |span, message: &str, help| Box::new(file.problem(span, message).with_help(help));
        let entry = spanned.get_ref();
        let [id, rule, owner, reason] =
            [&entry.id, entry.rule.get_ref(), &entry.owner, &entry.reason].map(|text| text.trim().to_owned());
        if id.is_empty() || owner.is_empty() || reason.is_empty() {
            return Err(refuse(spanned.span(), "an exception needs an id, an owner and a reason", None));
        }
        if id.starts_with(Rule::RESERVED) {
            return Err(refuse(spanned.span(), "ids that start with `sandgate.` are the gateway's own", None));
        }
        if let Some((message, help)) = self.cannot_lift(&rule, team, entry) {
            return Err(refuse(entry.rule.span(), &message, help));
        }
        let holder = match (&entry.agent, &entry.group) {
            (Some(agent), None) => match agent.get_ref().trim() {
                id if id.starts_with("spiffe://") && !id.trim_end_matches("/*").contains('*') => {
                    Holder::Agent(id.into())
                }
                _ => return Err(refuse(agent.span(), "an agent is a SPIFFE ID, or a pattern that ends in /*", None)),
            },
            (None, Some(group)) => match self.organisation.undeclared(group.get_ref().trim()) {
                Some((message, help)) => return Err(refuse(group.span(), &message, help)),
                None => Holder::Group(group.get_ref().trim().into()),
            },
            _ => return Err(refuse(spanned.span(), "an exception is for one `agent` or one `group`", None)),
        };
        let expires = time::from_toml(entry.expires.get_ref(), &self.organisation.zone).ok_or_else(|| {
            let help = "write the year first, as in 2030-01-31 or 2030-01-31T17:00:00Z";
            refuse(entry.expires.span(), "`expires` is not a date or a time", Some(help.into()))
        })?;
        let lacks_a_key =
            |it: &&Spanned<Particulars>| !["action", "text"].iter().all(|key| it.get_ref().contains_key(*key));
        if let Some(operation) = entry.call.iter().flatten().find(lacks_a_key) {
            return Err(refuse(operation.span(), "each [[exception.call]] needs an `action` and a `text`", None));
        }
        if entry.paths.iter().flatten().any(|path| !path.starts_with('/')) {
            return Err(refuse(spanned.span(), "each of `paths` must start with `/`", None));
        }
        let call = entry.call.as_ref().map(|call| call.iter().map(|it| it.get_ref().clone()).collect());
        let list = entry.hosts.as_ref().map(|_| format!("exception:{id}"));
        let (file, line) = (file.name.to_owned(), file.line_of(spanned.span().start));
        Ok(Exception { id, rule, holder, owner, reason, expires, file, line, list, paths: entry.paths.clone(), call })
    }

    /// Why an exception in the file of `team`, or of the organisation, cannot lift the rule `id`.
    fn cannot_lift(&self, id: &str, team: Option<&str>, entry: &Entry) -> Option<(String, Option<String>)> {
        let rule = self.by_id.get(id).and_then(|at| self.rules.get(*at));
        if rule.is_none() && !self.semantic.iter().any(|rule| rule.id == id) {
            return Some((format!("there is no rule `{id}`"), did_you_mean(id, self.ids())));
        }
        let why = if team.is_some() && rule.and_then(|rule| rule.team.as_deref()) != team {
            "is not this team's own, so only the organisation's exceptions.toml can lift it"
        } else if rule.is_some_and(|rule| rule.only_marks || !(rule.forbids || rule.ceiling)) {
            "refuses nothing: an exception lifts a forbid, a ceiling or a plain-language rule"
        } else if entry.hosts.is_some() && !rule.is_some_and(|rule| rule.covers("connect")) {
            "is not a Cedar rule about connections, so its exception takes no `hosts`"
        } else if entry.paths.is_some() && !rule.is_some_and(|rule| FILE_ACTIONS.iter().any(|it| rule.covers(it))) {
            "is not a Cedar rule about files, so its exception takes no `paths`"
        } else {
            return None;
        };
        Some((format!("the rule `{id}` {why}"), None))
    }
}
