//! One command, once its words are known: what it is, and what its arguments name.

use std::rc::Rc;

use super::branches::Outcome;
use super::builtins::{hides_code, is_builtin};
use super::field::Field;
use super::programs::{Arguments, Role};
use super::state::{Input, ShellState};
use super::{Depth, Limit, Reader, Run, Tool};
use crate::{Access, path};

pub const SYSTEM_DIRECTORIES: [&str; 6] =
    ["/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin"];
/// Common commands that never consume what is typed after them.
const LEAVE_INPUT: [&str; 14] =
    [":", "[", "cd", "date", "echo", "export", "false", "ls", "mkdir", "printf", "pwd", "test", "touch", "true"];

const MAX_PRINTED: usize = 16;

impl Reader<'_> {
    pub(super) fn invoke(&mut self, words: &[Field], state: ShellState) -> Result<Outcome, Limit> {
        match words.split_first() {
            Some((name, args)) => self.nested(|reader| reader.command(name, args, state)),
            None => Ok(state.into()),
        }
    }

    fn command(&mut self, name: &Field, args: &[Field], mut state: ShellState) -> Result<Outcome, Limit> {
        let mut run = describe(name, args, &state);
        self.spend(args.len() * 32)?;
        if run.opaque.is_some() {
            self.run(*run, &state)?;
            state.blind = true;
            return Ok(state.into());
        }
        let program = run.program.clone();
        self.takes_input |= state.input == Input::Call && !LEAVE_INPUT.contains(&program.as_str());

        let mut arguments = self.programs.arguments(&program, args);
        arguments.resolve_settings(&state);
        run.flags.clone_from(&arguments.flags);
        run.subcommand.clone_from(&arguments.subcommand);
        run.opaque = hides_code(&program, args)
            .or(arguments.is_shifty.then_some("an alias or a computed word decides what it runs"));
        if arguments.entries.iter().any(|entry| entry.inert.holds(&arguments.flags)) {
            run.opaque = None;
            return self.run(*run, &state).map(|()| state.into());
        }
        let inner = self.surroundings(&arguments, &state)?;
        let program_text = self.program_text(&program, args, &arguments, &mut run, &inner);
        let by = Tool { program: program.clone(), program_path: run.program_path.clone() };
        self.run(*run, &state)?;
        self.files(&by, &arguments, &inner, &state)?;
        self.printed = match program.as_str() {
            "echo" | "printf" => {
                args.iter().filter(|arg| !matches!(arg.text.as_str(), "-n" | "-e")).take(MAX_PRINTED).cloned().collect()
            }
            "cat" if args.is_empty() => state.input.printed().to_vec(),
            _ => std::mem::take(&mut arguments.found),
        };
        self.spend(self.printed.iter().map(|word| word.text.len()).sum())?;
        self.hosts(&program, &arguments, &inner)?;

        let is_in_shell = !name.text.contains('/');
        if is_in_shell && matches!(program.as_str(), "command" | "builtin" | "time") {
            // `command cd` moves this shell, though `time` may be a program that cannot.
            let words = arguments.commands.first().map_or(&[][..], Vec::as_slice);
            let outcome = self.invoke(words, state.clone())?;
            return Ok(if program == "time" { outcome.with(state.into()) } else { outcome });
        }
        self.wrapped(&arguments, &inner)?;
        match self.interpret(program_text, inner)? {
            Some(outcome) if is_in_shell => Ok(outcome),
            _ if is_in_shell && (is_builtin(&program) || matches!(program.as_str(), "test" | "[")) => {
                self.builtin(&program, args, state)
            }
            _ => Ok(state.into()),
        }
    }

    /// The state as the program sets it up for its own files and commands: `sudo -u`, `env A=1`, `git -C`.
    fn surroundings(&mut self, arguments: &Arguments, state: &ShellState) -> Result<ShellState, Limit> {
        let mut inner = state.clone();
        let default_user = arguments.entries.iter().find_map(|entry| entry.user.as_deref());
        if let Some(user) = arguments.all(Role::User).last().map(|user| user.text.as_str()).or(default_user) {
            inner.account = Rc::new(state.account.switch(user));
        }
        // Such a wrapper may drop variables, which would make a followed value wrong.
        if default_user.is_some() || arguments.entries.iter().any(|entry| entry.clears.holds(&arguments.flags)) {
            inner.forget_all();
        }
        for (role, value) in &arguments.values {
            match (role, value.text.split_once('=')) {
                (Role::Directory, _) => {
                    self.spend(inner.cwd.len())?;
                    inner.enter(&Rc::clone(&inner.cwd), value);
                }
                (Role::Variable, Some((name, text))) => self.export(name, value.tail(text), &mut inner)?,
                _ => {}
            }
        }
        Ok(inner)
    }

    fn files(&mut self, by: &Tool, arguments: &Arguments, inner: &ShellState, outer: &ShellState) -> Result<(), Limit> {
        use Access::*;
        let (inside, everything) = match arguments.is_recursive {
            true => (Depth::Inside, Depth::Everything),
            false => (Depth::Itself, Depth::Itself),
        };
        let writes_archive =
            ["-c", "-r", "-u", "--create", "--append", "--update"].iter().any(|flag| arguments.flags.contains(*flag));
        for (role, value) in &arguments.values {
            // `tar -C` moves the members, not the archive.
            let state = if *role == Role::Archive { outer } else { inner };
            let is_remote = matches!(role, Role::CopyFrom | Role::CopyTo) && super::network::is_remote(&value.text);
            let uses: &[_] = match role {
                _ if is_remote => &[],
                Role::Any if looks_like_path(&value.text) => &[(Read, Depth::Itself)],
                Role::Read | Role::Script | Role::CopyFrom => &[(Read, inside)],
                Role::Archive if writes_archive => &[(Write, Depth::Itself)],
                Role::Archive | Role::UrlList => &[(Read, Depth::Itself)],
                Role::ReadOrLink if !value.text.contains("://") => &[(Read, Depth::Itself)],
                Role::ReadTree => &[(Read, Depth::Inside)],
                Role::Write => &[(Write, inside)],
                Role::WriteInto | Role::CopyTo => &[(Write, Depth::Inside)],
                Role::Edit => &[(Read, inside), (Write, inside)],
                Role::Delete => &[(Delete, everything)],
                Role::Move => &[(Read, Depth::Inside), (Delete, Depth::Everything)],

                _ => &[],
            };
            uses.iter().try_for_each(|&(access, depth)| self.file_of(by, access, depth, value, state))?;

            let named = match role {
                Role::Upload => uploaded(&value.text),
                Role::Url | Role::Link => {
                    value.text.strip_prefix("file:").map(|path| path.trim_start_matches("//localhost"))
                }
                _ => None,
            };
            if let Some(path) = named {
                let text = percent_encoding::percent_decode_str(path).decode_utf8_lossy().into_owned();
                self.file_of(by, Read, Depth::Itself, &Field { text, ..value.clone() }, state)?;
            }
        }
        Ok(())
    }

    /// Reads the commands that a wrapper runs.
    fn wrapped(&mut self, arguments: &Arguments, state: &ShellState) -> Result<(), Limit> {
        let adds_arguments = arguments.entries.iter().any(|entry| entry.adds_arguments);
        let placeholder = arguments.all(Role::Placeholder).last().map(|text| text.text.as_str());
        let printed = state.input.printed().iter().filter(|_| adds_arguments);
        let printed = printed
            .flat_map(|field| field.text.split_whitespace().map(|text| Field { text: text.into(), ..field.clone() }));
        let inputs: Vec<_> = printed.take(MAX_PRINTED).chain([Field::unknown("…", true)]).collect();
        for command in &arguments.commands {
            let commands = match placeholder.filter(|text| !text.is_empty()) {
                Some(placeholder) => {
                    inputs.iter().map(|input| self.fill(command, placeholder, input)).collect::<Result<_, _>>()?
                }
                None if adds_arguments => vec![[command.as_slice(), &inputs].concat()],
                None => vec![command.clone()],
            };
            commands.iter().try_for_each(|words| self.apart(|reader| reader.invoke(words, state.clone())).map(drop))?;
        }
        for text in arguments.all(Role::Shell) {
            let mut text = text.clone();
            if adds_arguments {
                text.text.push_str(" \"$@\"");
            }
            self.apart(|reader| reader.any_shell_text(&text, state.child()))?;
        }
        Ok(())
    }

    /// A command with `input` in place of each `placeholder`.
    fn fill(&mut self, command: &[Field], placeholder: &str, input: &Field) -> Result<Vec<Field>, Limit> {
        let fill = |word: &Field| {
            let count = word.text.matches(placeholder).count();
            self.spend(word.text.len() + count * input.text.len())?;
            if count == 0 {
                return Ok(word.clone());
            }
            let text = word.text.replace(placeholder, &input.text);
            let unknown_until = if word.is_known() && input.is_known() { 0 } else { text.len() };
            Ok(Field { text, unknown_until, glob: word.glob || input.glob, ..word.clone() })
        };
        command.iter().map(fill).collect()
    }
}

fn describe(name: &Field, args: &[Field], state: &ShellState) -> Box<Run> {
    let words = || std::iter::once(name).chain(args);
    let mut run = Box::new(Run {
        command: words().map(|word| word.text.as_str()).collect::<Vec<_>>().join(" "),
        args: args.iter().map(|arg| arg.text.clone()).collect(),
        fed_by: words().flat_map(|word| &word.sources).cloned().collect(),
        computed: words().any(|word| !word.is_known()),
        ..Run::default()
    });
    if let Input::Text(text) = &state.input {
        run.fed_by.extend(text.sources.iter().cloned());
    }
    let program = path::base_name(&name.text);
    // No real program starts so: an option was misread, or another shell than bash gives it a meaning.
    if name.splits || !name.has_known_name() || program.starts_with(['-', '=', '!']) || name.text.starts_with("/proc/")
    {
        run.opaque = Some("its program is computed");
        run.runs_input = !name.sources.is_empty();
        return run;
    }
    run.program = program.into();
    if name.text.contains('/') {
        let resolved = state.account.resolve(&state.cwd, &name.text);
        let is_system = resolved.rsplit_once('/').is_some_and(|(directory, _)| SYSTEM_DIRECTORIES.contains(&directory));
        if !is_system
            || !name.is_literal()
            || name.text.contains("..")
            || !(state.cwd_is_known || name.text.starts_with('/'))
        {
            run.program_path = resolved;
        }
    }
    run
}

fn looks_like_path(text: &str) -> bool {
    (text.contains('/') || (text.contains('.') && text.contains(char::is_alphabetic)))
        && !text.contains("://")
        && !text.contains(char::is_whitespace)
        && !text.starts_with('-')
}

/// The file in curl's `@file`, `name=@file;type=…` or `name=<file`.
fn uploaded(text: &str) -> Option<&str> {
    let value = text.split_once('=').filter(|_| !text.starts_with('@')).map_or(text, |(_, value)| value);
    value.strip_prefix(['@', '<'])?.split(';').next()
}
