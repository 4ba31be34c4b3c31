//! Which calls are wanted, and that as SQL.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use sandgate_guard_protocol::Event;
use sandgate_policies::{Operation, Verdict};
use sandgate_store::Store;
use sqlx::FromRow;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use uuid::Uuid;

use crate::paging::{self, Bounds, Page};
use crate::record::{host_name, indexable, term, verdict_name};
use crate::table::SLOT;
use crate::{Activity, Call, Scope};

/// These stand for a rule where a refusal has none, in reports and in a filter.
pub const NO_PERMIT: &str = "(no rule permits it)";
pub const NOT_DECIDED: &str = "(refused before policy)";

#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub id: Option<Uuid>,
    /// The call that they are part of.
    pub parent: Option<Uuid>,
    pub agent: Option<String>,
    /// A group that the agent was in at the time.
    pub group: Option<String>,
    pub person: Option<String>,
    pub provider: Option<String>,
    pub sandbox: Option<String>,
    pub action: Option<String>,
    pub decision: Option<Verdict>,
    pub rule: Option<String>,
    pub host: Option<String>,
    /// In the command, code, path, reason or captured output, or in a written file or its hash, in either case of the ASCII letters.
    pub text: Option<String>,
    /// Only those with a refusal that was not enforced. `rule` is then one that would have refused.
    pub would_refuse: bool,
    /// Leaves out the records of this provider's name.
    pub except_provider: Option<String>,
    /// Leaves out the allowed `inspect` calls by which SDKs poll.
    pub no_polls: bool,
    /// Whose records the reader may see. `None` is everybody's.
    pub scope: Option<Arc<Scope>>,
    pub since: Option<DateTime<Utc>>,
    /// Exclusive.
    pub until: Option<DateTime<Utc>>,
    /// Activity records are not calls, so they are left out unless this is set, or `id`, `parent` or `action` asks for them.
    pub with_activity: bool,
    pub oldest_first: bool,
    /// The last call of the page before.
    pub before: Option<(DateTime<Utc>, Uuid)>,
}

/// A statement's text parameters. Numbers are written into it.
pub(super) struct Sql<'a> {
    store: &'a Store,
    parameters: Vec<String>,
}

impl Filter {
    /// A call matches if it meets one of these. None meets two, and each can be read off an index in order.
    pub(super) fn conditions(&self, sql: &mut Sql) -> Vec<String> {
        let is_postgres = matches!(sql.store, Store::Postgres(_));
        let mut all = self.period();
        all.extend(self.id.map(|id| format!("id = '{id}'")));
        all.extend(self.agent.as_ref().map(|agent| format!("agent = {}", sql.text(indexable(agent)))));
        all.extend(self.decision.map(|verdict| match verdict {
            Verdict::Allow => "decision = 'allow'".into(),
            // SQLite uses a partial index only if the query repeats its condition.
            refusal if !is_postgres => format!("decision <> 'allow' AND decision = '{}'", verdict_name(refusal)),
            refusal => format!("decision = '{}'", verdict_name(refusal)),
        }));
        all.extend((self.action.as_deref() == Some("exec")).then(|| "action = 'exec'".into()));
        for term in self.terms().map(|term| sql.text(format!("\n{term}\n"))) {
            all.push(match is_postgres {
                true => format!("strpos(chr(10) || terms || chr(10), {term}) > 0"),
                false => format!("instr(char(10) || terms || char(10), {term}) > 0"),
            });
        }
        if !self.with_activity && self.id.is_none() && self.parent.is_none() && self.action.is_none() {
            all.push(format!("action <> '{}'", Activity::ACTION));
        }
        all.extend(self.scope.as_ref().filter(|scope| !scope.is_everything()).map(|scope| sql.within(scope)));
        let find = if is_postgres { "strpos" } else { "instr" };
        all.extend(self.except_provider.clone().map(|name| format!("provider <> {}", sql.text(name))));
        all.extend(self.no_polls.then(|| "(action <> 'inspect' OR decision <> 'allow')".into()));
        if self.wants_no_rule() && !self.would_refuse {
            let is = if self.rule.as_deref() == Some(NOT_DECIDED) { "=" } else { "<>" };
            let no_rule = format!("{find}(terms, {}) = 0", sql.text(format!("\n{}", term("rule", ""))));
            all.push(format!("decision <> 'allow' AND action {is} 'unknown' AND {no_rule}"));
        }
        // A term for this would make an older release's `audit verify` report new records as changed.
        all.extend(self.would_refuse.then(|| format!("{find}(body, '\"would_be\":') > 0")));
        if let Some(parent) = self.parent {
            all.push(format!("{find}(body, '\"parent\":\"{parent}\"') > 0"));
        }
        if let Some(stored) = self.stored_text().map(|text| sql.text(text)) {
            let has = |body: &str| match is_postgres {
                true => format!("strpos(lower({body} COLLATE \"C\"), {stored}) > 0"),
                false => format!("instr(lower({body}), {stored}) > 0"),
            };
            let outcome = "SELECT 1 FROM audit_records e WHERE e.id = audit_records.id AND e.kind = 'outcome'";
            all.push(format!("({} OR EXISTS ({outcome} AND {}))", has("body"), has("e.body")));
        }
        let all = all.join(" AND ");
        let Some(sandbox) = self.sandbox.as_ref().map(|sandbox| sql.text(indexable(sandbox))) else { return vec![all] };
        // The call that made a sandbox names it only in its outcome.
        let made = format!("SELECT id FROM audit_records WHERE sandbox = {sandbox} AND kind = 'outcome'");
        vec![
            format!("{all} AND sandbox = {sandbox}"),
            format!("{all} AND coalesce(sandbox, '') <> {sandbox} AND id IN ({made})"),
        ]
    }

    /// The conditions for any decision in its period, and past the page before.
    pub(super) fn period(&self) -> Vec<String> {
        let mut all = vec!["kind = 'decision'".to_owned()];
        all.extend(self.since.map(|since| format!("time >= {}", since.timestamp_micros())));
        all.extend(self.until.map(|until| format!("time < {}", until.timestamp_micros())));
        all.extend(self.before.map(|(time, id)| {
            let (time, past) = (time.timestamp_micros(), if self.oldest_first { ">" } else { "<" });
            format!("time {past}= {time} AND (time {past} {time} OR id {past} '{id}')")
        }));
        all
    }

    /// Its text as a body in lower case has it.
    pub(super) fn stored_text(&self) -> Option<String> {
        let quoted = serde_json::Value::from(self.text.as_ref()?.to_ascii_lowercase()).to_string();
        quoted.get(1..quoted.len() - 1).map(str::to_owned)
    }

    fn wants_no_rule(&self) -> bool {
        matches!(self.rule.as_deref(), Some(NO_PERMIT | NOT_DECIDED))
    }

    /// The one that is likely to be rarest comes first.
    fn terms(&self) -> impl Iterator<Item = String> {
        let host = self.host.as_ref().map(|host| host_name(host.trim()).unwrap_or_else(|| host.clone()));
        let terms = [
            ("host", host),
            ("person", self.person.clone()),
            ("rule", self.rule.clone().filter(|_| !self.would_refuse && !self.wants_no_rule())),
            ("action", self.action.clone().filter(|action| action != "exec")),
            ("group", self.group.clone()),
            ("provider", self.provider.clone()),
        ];
        terms.into_iter().filter_map(|(kind, value)| Some(term(kind, &value?)))
    }

    /// The condition on `audit_terms` that finds the slots to look in, unless an index of the records serves better.
    pub(super) fn slots(&self, sql: &mut Sql) -> Option<String> {
        let is_narrow = self.host.is_some() || self.person.is_some() || self.rule.is_some();
        let has_own_index = self.id.is_some()
            || self.agent.is_some()
            || self.sandbox.is_some()
            || (!is_narrow && self.decision.is_some_and(|verdict| verdict != Verdict::Allow));
        let term = self.terms().next().filter(|_| !has_own_index && matches!(sql.store, Store::Postgres(_)))?;
        let before = self.before.map(|(time, _)| time);
        let starts = self.since.into_iter().chain(before.filter(|_| self.oldest_first));
        let ends = self.until.into_iter().chain(before.filter(|_| !self.oldest_first));
        let bounds = (starts.map(|time| format!(" AND time > {}", time.timestamp_micros() - SLOT)))
            .chain(ends.map(|time| format!(" AND time <= {}", time.timestamp_micros())));
        Some(format!("term = {}{}", sql.text(term), bounds.collect::<String>()))
    }

    /// The store can only narrow a search by text, parent or unenforced refusal down.
    pub(super) fn confirms(&self, Call { record, outcome, .. }: &Call) -> bool {
        if self.parent.is_some() && record.parent != self.parent {
            return false;
        }
        let is_by_rule = |rules: &[String]| {
            self.rule.as_ref().is_none_or(|rule| rules.contains(rule) || (rules.is_empty() && rule == NO_PERMIT))
        };
        if self.would_refuse && !record.would_be.as_ref().is_some_and(|would_be| is_by_rule(&would_be.policies)) {
            return false;
        }
        let Some(wanted) = self.text.as_ref().map(|text| text.to_ascii_lowercase()) else { return true };
        let has = |text: &String| text.to_ascii_lowercase().contains(&wanted);
        let mut operations = record.question.iter().flat_map(|question| &question.operations);
        let is_in = |operation: &Operation| match operation {
            Operation::Connect(connect) if connect.path.iter().any(has) => true,
            _ => has(&operation.summary()),
        };
        let files = outcome.iter().flat_map(|outcome| &outcome.files);
        let mut kept = (files.flat_map(|file| [&file.path, &file.sha256].into_iter().chain(&file.content)))
            .chain(outcome.iter().flat_map(|outcome| &outcome.output));
        let mut events = record.activity.iter().flat_map(|activity| &activity.events);
        let is_hashed = |event: &Event| matches!(event, Event::Hashed { path, sha256, .. } if has(path) || has(sha256));
        events.any(is_hashed)
            || has(&record.summary)
            || record.reason.iter().any(has)
            || operations.any(is_in)
            || kept.any(has)
    }
}

impl<'a> Sql<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, parameters: Vec::new() }
    }

    /// The placeholder for `value`.
    pub fn text(&mut self, value: String) -> String {
        self.parameters.push(value);
        format!("${}", self.parameters.len())
    }

    /// A pattern overrides the shorter ones around it, and an id's own entry overrides them all.
    fn within(&mut self, scope: &Scope) -> String {
        let (mut fleets, mut ids) = (Vec::new(), [BTreeMap::new(), BTreeMap::new()]);
        for (id, &is_in) in &scope.entries {
            match (id.strip_suffix("/*"), &mut ids) {
                (Some(prefix), _) => fleets.push((prefix.matches('/').count(), is_in, prefix)),
                (None, [outside, inside]) => drop(if is_in { inside } else { outside }.insert(id, "")),
            }
        }
        fleets.sort_unstable();
        let mut condition = scope.others.to_string();
        let mut apply = |is_in: bool, test: String| {
            condition = format!("({condition} {} ({test}))", if is_in { "OR" } else { "AND NOT" });
        };
        for level in fleets.chunk_by(|one, other| (one.0, one.1) == (other.0, other.1)) {
            // `0` is the character after `/`.
            let mut range = |prefix| {
                format!("agent >= {} AND agent < {}", self.text(format!("{prefix}/")), self.text(format!("{prefix}0")))
            };
            let ranges: Vec<_> = level.iter().map(|(_, _, prefix)| range(prefix)).collect();
            apply(level.iter().all(|(_, is_in, _)| *is_in), any_of(&ranges));
        }
        for (is_in, ids) in [false, true].into_iter().zip(ids).filter(|(_, ids)| !ids.is_empty()) {
            let ids = self.text(serde_json::json!(ids).to_string());
            apply(is_in, format!("agent IN (SELECT key FROM {} AS ids)", self.store.json_pairs(&ids)));
        }
        condition
    }

    pub async fn fetch<T>(self, statement: String, bounds: Bounds<T>) -> Result<Page<T>, sqlx::Error>
    where
        T: for<'r> FromRow<'r, PgRow> + for<'r> FromRow<'r, SqliteRow> + Send + Unpin + 'static,
    {
        paging::fetch(self.store, statement, self.parameters, bounds).await
    }
}

/// Joined as a tree, since SQLite takes no chain of more than 1,000.
fn any_of(conditions: &[String]) -> String {
    match conditions.split_at(conditions.len() / 2) {
        ([], rest) => rest.concat(),
        (left, right) => format!("({} OR {})", any_of(left), any_of(right)),
    }
}
