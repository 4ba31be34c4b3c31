//! Reads a program that the guard sees starting. It is one program: the guard also sees whatever it starts in turn.

use super::field::Field;
use super::invoke::SYSTEM_DIRECTORIES;
use super::programs::Role;
use super::{Programs, Run, Tool};
use crate::path::{self, base_name};
use sandgate_guard_protocol::Program;

/// Interpreters whose scripts are installed as tools of their own.
const TOOL_LANGUAGES: [&str; 5] = ["python", "javascript", "perl", "ruby", "php"];

/// The name that a program is decided by: the first that is in a system directory, or else its real path.
pub fn main_path(program: &Program) -> Option<&str> {
    program.paths.iter().find(|path| is_in_system_directory(path)).or(program.paths.last()).map(String::as_str)
}

pub fn is_in_system_directory(path: &str) -> bool {
    path.rsplit_once('/').is_some_and(|(directory, _)| SYSTEM_DIRECTORIES.contains(&directory))
}

impl Tool {
    pub fn at(path: &str) -> Self {
        let program_path = if is_in_system_directory(path) { "" } else { path };
        Self { program: base_name(path).into(), program_path: program_path.into() }
    }
}

impl Run {
    /// The same command with the program at `path`.
    pub fn renamed(&self, path: &str, arguments: &[String]) -> Self {
        let Tool { program, program_path } = Tool::at(path);
        let name = if program_path.is_empty() { &program } else { &program_path };
        let command = std::iter::once(name).chain(arguments).map(String::as_str).collect::<Vec<_>>().join(" ");
        Self { command, tool: program.clone(), program, program_path, ..self.clone() }
    }
}

impl Programs {
    /// The program at `path`, as an exec request.
    pub fn started(&self, path: &str, arguments: &[String], cwd: &str, user: &str) -> Run {
        let parsed = self.arguments(base_name(path), &fields(arguments));
        let args = arguments.iter().cloned().collect();
        let mut run = Run { args, user: user.into(), cwd: cwd.into(), ..Run::default() }.renamed(path, arguments);
        self.describe(&mut run, &parsed, &[]);
        run
    }

    /// The paths that it is told to delete. A tree is deleted from the bottom up, so by the time that the guard asks
    /// about its top, nothing is left to save.
    ///
    /// The watch list relies on each being a whole argument of one of [`Self::deleters`], except with `find -delete`.
    pub fn to_delete(&self, path: &str, arguments: &[String], cwd: &str) -> Vec<String> {
        let name = base_name(path);
        if name != "find" && !self.is_deleter(name) {
            return Vec::new();
        }
        let given: std::collections::HashSet<_> = arguments.iter().collect();
        let counts = |text: &String| match name {
            "find" => text.ends_with("/*"),
            _ => !text.is_empty() && given.contains(text),
        };
        let parsed = self.arguments(name, &fields(arguments));
        let named = parsed.all(Role::Delete).filter(|field| counts(&field.text));
        named.map(|field| path::resolve(cwd, &field.text)).collect()
    }

    /// Who asks for a file. For an interpreter that runs a script or a module, that is the script or module.
    pub fn tool(&self, by: &Program) -> Tool {
        let own = Tool::at(main_path(by).unwrap_or_default());
        let language = self.get(&own.program).and_then(|entry| entry.language.as_deref());
        if !language.is_some_and(|language| TOOL_LANGUAGES.contains(&language)) {
            return own;
        }
        let parsed = self.arguments(&own.program, &fields(&by.arguments));
        let module = parsed.commands.first().and_then(|words| words.first());
        match (module, parsed.all(Role::Script).next()) {
            _ if parsed.has(Role::Code) => own,
            // A module may come from the working directory, so it must not pass for a system program.
            (Some(module), _) => Tool { program: module.text.clone(), program_path: format!("module:{}", module.text) },
            (None, Some(script)) if script.text != "-" => Tool::at(&script.text),
            _ => own,
        }
    }
}

fn fields(arguments: &[String]) -> Vec<Field> {
    arguments.iter().map(Field::literal).collect()
}
