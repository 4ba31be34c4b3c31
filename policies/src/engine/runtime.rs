//! Turns what the guard asks into requests. `watch` compiles the same meaning into a test, so the two change together.

use std::collections::HashSet;

use sandgate_guard_protocol::{Program, Request};
use smol_str::SmolStr;

use super::cedar::{ContextBuilder, Resource};
use super::decide::Needs;
use super::floor;
use super::requests::{Decider, Stage};
use crate::shell::{Run, Tool, main_path};
use crate::{Access, path};

/// A program's or file's name that no rule is about.
pub const UNNAMED: &str = "(unnamed)";
pub const UNNAMED_PATH: &str = "/(unnamed)";

impl<'a> Decider<'a> {
    pub(super) fn runtime(&mut self, request: &Request) -> Result<(), String> {
        match request {
            Request::Exec { program, cwd, user } => self.started(program, cwd, user),
            Request::File { access, path, by } => self.opened((*access).into(), path, &self.set.programs.tool(by)),
        }
    }

    fn started(&mut self, program: &Program, cwd: &str, user: &str) -> Result<(), String> {
        let main = main_path(program).ok_or("the program has no path")?;
        let (arguments, mut seen) = (&program.arguments, HashSet::new());
        let others = program.paths.iter().chain(&program.aliases).map(String::as_str);
        for name in std::iter::once(main).chain(others).filter(|name| seen.insert(*name)) {
            let run = self.set.programs.started(name, arguments, cwd, user);
            let is_main = name == main;
            if is_main {
                self.tally.programs.insert(run.program.clone());
            }
            let context = self.started_context(&run);
            if program.is_command && floor::is_line_wrapper(name, arguments) {
                if is_main {
                    let query = self.facts.query("exec", Resource::Sandbox, context)?;
                    self.tally.add("exec", &run.command, &query, &[], self.facts.question, Needs::NoPermit);
                }
            } else if is_main && !floor::has_program(name) {
                self.evaluate("exec", &run.command, Resource::Sandbox, context)?;
                self.name_family(&run);
            } else {
                let directory = name.strip_suffix(path::base_name(name)).unwrap_or_default();
                let unnamed = self.started_context(&run.renamed(&format!("{directory}{UNNAMED}"), arguments));
                if self.evaluate_by_name("exec", &run.command, context, unnamed, is_main)? {
                    self.name_family(&run);
                }
            }
            for path in self.set.programs.to_delete(name, arguments, cwd) {
                let context = self.file_context(&path, &Tool::at(name), Stage::Command);
                self.evaluate("deleteFile", &path, Resource::Sandbox, context)?;
            }
        }
        Ok(())
    }

    fn started_context(&self, run: &Run) -> ContextBuilder<'a> {
        self.exec_context(run, &SmolStr::new(&run.command), false, Stage::Runtime)
    }

    fn opened(&mut self, access: Access, path: &str, tool: &Tool) -> Result<(), String> {
        let context = self.file_context(path, tool, Stage::Runtime);
        if !floor::has_file(access, path) {
            return self.evaluate(access.action(), path, Resource::Sandbox, context);
        }
        let unnamed = self.file_context(UNNAMED_PATH, tool, Stage::Runtime);
        self.evaluate_by_name(access.action(), path, context, unnamed, true).map(drop)
    }

    /// Decides a request that needs no permit, by the rules that are about its name: those that do not match `unnamed` too.
    /// Says whether the request was added, which it is only if it `is_main` or some rule has a say in it.
    fn evaluate_by_name(
        &mut self,
        action: &'static str,
        part: &str,
        context: ContextBuilder,
        unnamed: ContextBuilder,
        is_main: bool,
    ) -> Result<bool, String> {
        let query = self.facts.query(action, Resource::Sandbox, context)?;
        let unnamed = self.facts.query(action, Resource::Sandbox, unnamed)?;
        let mut rules = self.set.rules_for(&self.facts.question.agent, action);
        {
            let (named, unnamed) = (query.evaluator(), unnamed.evaluator());
            rules.retain(|rule| match named.matches(&rule.condition) {
                Ok(false) => false,
                Ok(true) if rule.only_permits() => is_main,
                Ok(true) => unnamed.matches(&rule.condition) != Ok(true),
                Err(_) => true,
            });
        }
        if !is_main && rules.is_empty() {
            return Ok(false);
        }
        self.tally.add(action, part, &query, &rules, self.facts.question, Needs::NoPermit);
        self.facts.mark(&self.tally.marks).map(|()| true)
    }
}
