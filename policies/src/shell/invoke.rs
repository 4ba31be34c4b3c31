//! One command, once its words are known: what it is, and what its arguments name.

use std::rc::Rc;

use super::branches::Outcome;
use super::builtins::{hides_code, is_builtin};
use super::field::Field;
use super::programs::{Arguments, Role};
use super::state::{Input, ShellState};
use super::{Hint, Limit, Reader, Run, Tool, output};
use crate::path;

pub const SYSTEM_DIRECTORIES: [&str; 6] =
    ["/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin"];
/// Common commands that never consume what is typed after them.
const LEAVE_INPUT: [&str; 14] =
    [":", "[", "cd", "date", "echo", "export", "false", "ls", "mkdir", "printf", "pwd", "test", "touch", "true"];

const MAX_PRINTED: usize = 16;
/// A command is read with and without each word that may vanish, which doubles the work.
const MAX_VANISHING: usize = 4;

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
        if arguments.is_shifty {
            let quoted: Vec<_> = args.iter().map(|arg| Field { splits: false, ..arg.clone() }).collect();
            let would_quoting_do = !self.programs.arguments(&program, &quoted).is_shifty && quoted != args;
            if would_quoting_do && self.without_vanishing_words(name, args, &state)? {
                return self.command(name, &quoted, state);
            }
            run.opaque = Some(if would_quoting_do { Hint::UNQUOTED } else { Hint::COMPUTED_COMMAND });
        }
        run.opaque = hides_code(&program, args).or(run.opaque.take());
        self.programs.describe(&mut run, &arguments, state.input.printed());
        self.output = None;
        if arguments.is(|entry| &entry.inert) {
            run.opaque = None;
            return self.run(*run, &state).map(|()| state.into());
        }
        let inner = self.surroundings(&arguments, &state)?;
        let program_text = self.program_text(&program, args, &arguments, &mut run, &inner);
        let by = Tool { program: program.clone(), program_path: run.program_path.clone() };
        self.ran.extend((arguments.entries.len() > 1).then(|| format!("{program} {}", arguments.subcommand)));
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
        let outcome = self.interpret(program_text, inner)?;
        self.output = output::of_program(&arguments, args);
        match outcome {
            Some(outcome) if is_in_shell => Ok(outcome),
            _ if is_in_shell && (is_builtin(&program) || matches!(program.as_str(), "test" | "[")) => {
                self.builtin(&program, args, state)
            }
            _ => Ok(state.into()),
        }
    }

    /// Reads a command as it is when some of its unquoted words are empty. False if one could be several words instead.
    fn without_vanishing_words(&mut self, name: &Field, args: &[Field], state: &ShellState) -> Result<bool, Limit> {
        let vanishing = args.iter().filter(|arg| arg.splits).count();
        if vanishing > MAX_VANISHING || args.iter().any(|arg| arg.splits && !arg.is_word) {
            return Ok(false);
        }
        // The sandbox's own environment is trusted not to name a program.
        let is_trusted = args.iter().all(|arg| !arg.glob && (arg.is_known() || arg.is_word));
        for mut gone in 1..1_u32 << vanishing {
            let stays = |arg: &&Field| {
                let stays = !arg.splits || gone & 1 == 0;
                gone >>= u32::from(arg.splits);
                stays
            };
            let fewer: Vec<_> = args.iter().filter(stays).map(|arg| Field { splits: false, ..arg.clone() }).collect();
            let arguments = self.programs.arguments(path::base_name(&name.text), &fewer);
            let names_nothing = arguments.is_shifty
                || arguments.commands.iter().filter_map(|words| words.first()).any(|first| !first.has_known_name());
            if !(is_trusted && names_nothing) {
                self.apart(|reader| reader.command(name, &fewer, state.clone()))?;
            }
        }
        Ok(true)
    }

    /// The state as the program sets it up for its own files and commands: `sudo -u`, `env A=1`, `git -C`.
    fn surroundings(&mut self, arguments: &Arguments, state: &ShellState) -> Result<ShellState, Limit> {
        let mut inner = state.clone();
        let default_user = arguments.entries.iter().find_map(|entry| entry.user.as_deref());
        if let Some(user) = arguments.all(Role::User).last().map(|user| user.text.as_str()).or(default_user) {
            inner.account = Rc::new(state.account.switch(user));
        }
        // Such a wrapper may drop variables, which would make a followed value wrong.
        if default_user.is_some() || arguments.is(|entry| &entry.clears) {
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
        if arguments.has(Role::Keys) || arguments.has(Role::Template) {
            let (texts, hint) = match arguments.has(Role::Keys) {
                true => (arguments.typed_lines().map(|lines| vec![lines]), Hint::PARTIAL_KEYS),
                false => (arguments.jobs(&inputs), Hint::COMPUTED_TEXT),
            };
            if texts.is_none() {
                let words = arguments.all(Role::Keys).chain(arguments.all(Role::Template));
                self.unreadable(&Field::join(&words.cloned().collect::<Vec<_>>()).text, hint, state)?;
            }
            for text in texts.unwrap_or_default() {
                self.apart(|reader| reader.any_shell_text(&text, state.child()))?;
            }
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
            Ok(Field { text, unknown_until, glob: word.glob || input.glob, is_word: false, ..word.clone() })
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
        run.opaque = Some(if name.splits && name.has_known_name() { Hint::UNQUOTED } else { Hint::COMPUTED_PROGRAM });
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
