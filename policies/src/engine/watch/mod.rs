//! Compiles an agent's rules into the guard's watch list.
//!
//! The list passes only what `runtime` would allow with nothing to note, whatever the time, address, approval, marks, user
//! and asking program. `tests/policies/watch.rs` checks that against `decide`.

mod logic;

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, PoisonError};

use aws_lc_rs::digest::{SHA256, digest};
use sandgate_guard_protocol::{Pattern, Test, WatchList};

pub(super) use self::logic::{all, any, in_system_directory, not, size};
use self::logic::{depth, named};
use super::cedar::{ContextBuilder, Facts, Resource, Subject};
use super::requests::Stage;
use super::rule::Part;
use super::runtime::{UNNAMED, UNNAMED_PATH};
use super::{PolicySet, Rule, floor};
use crate::{Access, Question};

const MOST_CACHED: usize = 256;
/// The guard's JSON reader stops at 128 levels, and a test takes two.
const MAX_DEPTH: usize = 50;

/// Watch lists, by a hash of the facts that they were compiled from.
pub struct Cache {
    lists: Mutex<HashMap<String, WatchList>>,
    /// Unless a rule names a sandbox, all that are alike share one list.
    names_sandbox: bool,
}

struct Compiler<'a> {
    set: &'a PolicySet,
    facts: Facts<'a>,
    /// Of every file rule that could apply.
    patterns: Vec<Pattern>,
}

impl PolicySet {
    /// What the guard has to ask about, for the question's agent in its sandbox. Its operations are not read.
    pub fn watch_list(&self, question: &Question) -> WatchList {
        let Some(key) = self.watch_lists.key(question) else { return WatchList::everything() };
        let lists = || self.watch_lists.lists.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(list) = lists().get(&key) {
            return list.clone();
        }
        let list = Compiler::compile(self, question).unwrap_or_else(|_| WatchList::everything());
        let mut lists = lists();
        if lists.len() >= MOST_CACHED {
            lists.clear();
        }
        lists.insert(key, list.clone());
        list
    }
}

impl Cache {
    pub fn new(rules: &[Rule]) -> Self {
        let names_sandbox = rules.iter().flat_map(|rule| rule.condition.entities()).any(|(kind, _)| kind == "Sandbox");
        Self { lists: Mutex::default(), names_sandbox }
    }

    fn key(&self, question: &Question) -> Option<String> {
        let Question { agent, owner, person, provider, account, sandbox, .. } = question;
        let sandbox = (sandbox.as_ref()).map(|sandbox| {
            (self.names_sandbox.then_some(&sandbox.id), &sandbox.owner, &sandbox.template, &sandbox.tags)
        });
        let facts = serde_json::to_vec(&(agent, owner, person, provider, account, sandbox)).ok()?;
        Some(hex::encode(digest(&SHA256, &facts)))
    }
}

impl<'a> Compiler<'a> {
    fn compile(set: &'a PolicySet, question: &Question) -> Result<WatchList, String> {
        if set.misspelt_group(&question.agent).is_some() {
            return Ok(WatchList::everything());
        }
        let question = Question { operations: Vec::new(), ..question.clone() };
        let mut compiler = Compiler { set, facts: set.facts(&question)?, patterns: Vec::new() };
        let mut list = WatchList {
            version: String::new(),
            exec: any([compiler.exec()?, compiler.deleters()?]),
            read: compiler.file(Access::Read, Stage::Runtime)?,
            write: compiler.file(Access::Write, Stage::Runtime)?,
            delete: compiler.file(Access::Delete, Stage::Runtime)?,
            list: compiler.file(Access::List, Stage::Runtime)?,
        };
        // The guard judges a rename by the patterns, so those that folding has dropped go in a branch that never passes.
        let mut kept: HashSet<_> = list.path_patterns().into_iter().cloned().collect();
        let dropped: Vec<_> = compiler.patterns.into_iter().filter(|pattern| kept.insert(pattern.clone())).collect();
        if !dropped.is_empty() {
            let never = Test::All([Test::NEVER].into_iter().chain(dropped.into_iter().map(Test::Path)).collect());
            list.list = Test::Any(vec![list.list, never]);
        }
        let text = serde_json::to_vec(&list).map_err(|error| error.to_string())?;
        list.version = hex::encode(digest(&SHA256, &text)).chars().take(16).collect();
        Ok(list)
    }

    fn exec(&mut self) -> Result<Test, String> {
        let fixed = || {
            (self.facts.lasting_context())
                .set("stage", Stage::Runtime.name())
                .strings("env_names", [])
                .set("piped_from", "")
                .strings("fed_by", [])
                .set("runs_input", false)
                .set("computed", false)
                .set("opaque", false)
                .set("interactive", false)
        };
        let (context, unnamed) =
            (fixed(), fixed().set("program", UNNAMED).set("tool", UNNAMED).set("program_path", ""));
        let floor = all([any(floor::programs().map(named)), in_system_directory()]);
        self.test("exec", Subject::Program, context, unnamed, floor)
    }

    /// The programs that are told to delete something which the rules care about.
    fn deleters(&mut self) -> Result<Test, String> {
        let delete = self.file(Access::Delete, Stage::Command)?;
        if delete == Test::NEVER {
            return Ok(delete);
        }
        let mut names: Vec<_> = self.set.programs.deleters().collect();
        names.sort_unstable();
        Ok(any([
            all([any(names.into_iter().map(named)), Test::Operand(Box::new(delete))]),
            all([named("find"), Test::Argument(Pattern(vec!["-delete".into()]))]),
        ]))
    }

    fn file(&mut self, access: Access, stage: Stage) -> Result<Test, String> {
        let fixed =
            || self.facts.lasting_context().set("stage", stage.name()).number("bytes", None).set("computed", false);
        let (context, unnamed) = (fixed(), fixed().set("path", UNNAMED_PATH));
        let floor = if stage == Stage::Runtime { floor::paths(access) } else { &[] };
        self.test(access.action(), Subject::File, context, unnamed, any(floor.iter().cloned().map(Test::Path)))
    }

    /// When a request could be anything but plainly allowed. `unnamed` is the context of a name that no rule is about.
    fn test(
        &mut self,
        action: &str,
        subject: Subject,
        context: ContextBuilder,
        unnamed: ContextBuilder,
        floor: Test,
    ) -> Result<Test, String> {
        let agent = &self.facts.question.agent;
        let query = self.facts.query(action, Resource::Sandbox, context)?;
        let unnamed = self.facts.query(action, Resource::Sandbox, unnamed)?;
        let (evaluator, unnamed) = (query.evaluator(), unnamed.evaluator());
        let (mut anywhere, mut above_floor, mut unpermitted) = (Vec::new(), Vec::new(), Vec::new());
        let (mut not_by_team, mut over_ceiling) = (Vec::new(), Vec::new());
        // Exceptions are left out, so that the guard asks about what they lift. It is then recorded, and ends on time.
        for rule in self.set.rules_for(agent, action) {
            let outcomes = evaluator.outcomes(&rule.condition, subject);
            if subject == Subject::File && (outcomes.holds != Test::NEVER || outcomes.fails != Test::NEVER) {
                self.patterns.extend(rule.paths.iter().map(|like| like.pattern()));
            }
            anywhere.push(outcomes.fails);
            match rule.part() {
                Some(Part::Permit) => unpermitted.push(outcomes.misses),
                Some(Part::TeamPermit) => not_by_team.push(outcomes.misses),
                Some(Part::Ceiling) => over_ceiling.push(outcomes.misses),
                Some(Part::Forbid) | None => {}
            }
            if !rule.only_permits() {
                let of_unnamed = unnamed.outcomes(&rule.condition, subject);
                let is_blanket = of_unnamed.misses == Test::NEVER && of_unnamed.fails == Test::NEVER;
                if is_blanket { &mut above_floor } else { &mut anywhere }.push(outcomes.holds);
            }
        }
        unpermitted.push(any([all(not_by_team), all(over_ceiling)]));
        above_floor.push(all(unpermitted));
        let test = any([any(anywhere), all([any(above_floor), not(floor)])]);
        let is_judged = self.set.semantic.iter().any(|rule| rule.covers(agent, action));
        Ok(if is_judged || depth(&test) > MAX_DEPTH { Test::ALWAYS } else { test })
    }
}
