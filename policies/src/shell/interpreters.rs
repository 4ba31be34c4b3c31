//! Programs that run text: shells, `eval` and `source`, and the interpreters of other languages.

use std::rc::Rc;

use super::branches::Outcome;
use super::builtins::is_set;
use super::field::Field;
use super::programs::{Arguments, Role};
use super::state::{Input, ShellState};
use super::syntax::Dialect;
use super::wrappers::{self, Script};
use super::{Depth, Hint, Limit, Reader, Run, ShellEffect, is_stream, output};
use crate::{Access, path};

/// The text that a command runs, and how.
pub enum ProgramText {
    None,
    /// In this very shell.
    Here(Field),
    Child {
        text: Field,
        arguments: Option<Rc<[Field]>>,
        may_be_posix: bool,
        exits_on_error: bool,
    },
    Script(Field),
    /// A shell that waits for the call's later input.
    Waiting,
    Code {
        language: String,
        code: String,
    },
}

/// Where an interpreter finds its program.
enum Source {
    Text(Field),
    File(Field),
    Input,
}

impl Reader<'_> {
    /// Finds what text a command runs, and marks `run` if it cannot be read.
    pub(super) fn program_text(
        &self,
        program: &str,
        args: &[Field],
        arguments: &Arguments,
        run: &mut Run,
        state: &ShellState,
    ) -> ProgramText {
        let language = arguments.entries.iter().find_map(|entry| entry.language.as_deref());
        let operands = args.split_first().filter(|(first, _)| first.text == "--").map_or(args, |(_, rest)| rest);
        let is_bare = arguments.commands.is_empty() && !arguments.has(Role::Shell) && !arguments.has(Role::Template);
        let (source, positional) = match (program, language) {
            ("eval", _) => (Source::Text(Field::join(operands)), None),
            ("source" | ".", _) => match operands.first() {
                Some(file) => (Source::File(Field { splits: false, ..file.clone() }), None),
                None => return ProgramText::None,
            },
            (_, Some("bash" | "sh" | "other-shell")) => shell_source(args, run, state),
            (_, Some(language)) => return self.code(language, arguments, run, state),
            _ if is_bare && arguments.is(|entry| &entry.starts_shell) => (Source::Input, None),
            _ => return ProgramText::None,
        };

        let text = match source {
            Source::Text(text) | Source::File(text) if output::is_set_up(&text) => return ProgramText::None,
            Source::Text(text) => Some(text),
            Source::File(file) if !file.splits && !state.may_be_stream(&file) => return ProgramText::Script(file),
            Source::File(file) if file.text != "/dev/stdin" => None,
            Source::File(_) | Source::Input => match &state.input {
                Input::Call if !self.interactive => return ProgramText::None,
                Input::Call if language != Some("other-shell") => return ProgramText::Waiting,
                Input::File => return ProgramText::None,
                Input::Text(text) => Some(Field::clone(text)),
                Input::Pipe(feed) => feed.text.clone(),
                Input::Call => None,
            },
        };
        match text.filter(|text| text.is_literal() && language != Some("other-shell")) {
            Some(text) if matches!(program, "eval" | "source" | ".") => ProgramText::Here(text),
            Some(text) => ProgramText::Child {
                text,
                arguments: positional,
                may_be_posix: language != Some("bash"),
                exits_on_error: language.is_some() && is_set(args, 'e', "errexit") == Some(true),
            },
            None => {
                run.opaque =
                    Some(if language == Some("other-shell") { Hint::OTHER_SHELL } else { Hint::COMPUTED_TEXT });
                run.runs_input = true;
                ProgramText::None
            }
        }
    }

    fn code(&self, language: &str, arguments: &Arguments, run: &mut Run, state: &ShellState) -> ProgramText {
        let code = |code: String| ProgramText::Code { language: language.into(), code };
        if arguments.has(Role::Code) {
            run.runs_input = arguments.all(Role::Code).any(|text| !text.sources.is_empty());
            return code(arguments.all(Role::Code).map(|text| text.text.as_str()).collect::<Vec<_>>().join("\n"));
        }
        let script = arguments.all(Role::Script).next().map(|script| script.text.as_str());
        match (script, &state.input) {
            _ if !arguments.commands.is_empty() => ProgramText::None,
            (Some(script), _) if script != "-" && !is_stream(script) => ProgramText::None,
            (None | Some("-" | "/dev/stdin"), Input::Text(text)) => {
                run.runs_input = !text.sources.is_empty();
                code(text.text.clone())
            }
            (None | Some("-" | "/dev/stdin"), Input::File) => ProgramText::None,
            (None | Some("-" | "/dev/stdin"), Input::Call) if !self.interactive => ProgramText::None,
            (_, input) => {
                run.runs_input = true;
                code(input.printed().iter().map(|word| word.text.as_str()).collect::<Vec<_>>().join(" "))
            }
        }
    }

    /// Reads the text. Gives an outcome only if it ran in this shell.
    pub(super) fn interpret(&mut self, text: ProgramText, state: ShellState) -> Result<Option<Outcome>, Limit> {
        match text {
            ProgramText::None => {}
            ProgramText::Here(text) => return self.shell_text(&text, state).map(Some),
            ProgramText::Script(file) => {
                // `sh x` runs the program `x` as surely as `./x` does.
                if file.has_known_name() {
                    let (program, program_path) =
                        (path::base_name(&file.text).into(), state.account.resolve(&state.cwd, &file.text));
                    let run = Run { command: file.text.clone(), program, program_path, ..Run::default() };
                    self.run(Run { tool: self.programs.tool_name(&run.program).into(), ..run }, &state)?;
                }
                self.file(Access::Read, Depth::Itself, &file, &state)?;
            }
            ProgramText::Waiting => drop(self.shell.get_or_insert(state)),
            ProgramText::Code { language, code } => {
                self.spend(code.len())?;
                let input = if let Input::Text(input) = &state.input { Some(input.text.as_str()) } else { None };
                let Script { is_known, files } =
                    if language == "python" { wrappers::python(&code, input) } else { Script::default() };
                if !is_known {
                    self.record_effect(ShellEffect::Code { language, code })?;
                }
                for (access, depth, path) in files {
                    self.file(access, depth, &path, &state)?;
                }
            }
            ProgramText::Child { text, arguments, may_be_posix, exits_on_error } => {
                let mut child = ShellState { arguments, exits_on_error, ..state.child() };
                // A shell that reads its script from standard input leaves none for the commands in it.
                if matches!(&child.input, Input::Text(input) if **input == text)
                    || matches!(&child.input, Input::Pipe(feed) if feed.text.as_ref() == Some(&text))
                {
                    child.input = Input::File;
                }
                let text = wrappers::equivalent(&text.text).map_or(text, Field::literal);
                self.apart(|reader| {
                    if may_be_posix { reader.any_shell_text(&text, child) } else { reader.shell_text(&text, child) }
                })?;
            }
        }
        Ok(None)
    }

    pub(super) fn shell_text(&mut self, text: &Field, mut state: ShellState) -> Result<Outcome, Limit> {
        if text.is_literal() {
            return self.script(&text.text, state);
        }
        let (command, fed_by) = (text.text.clone(), text.sources.clone());
        let opaque = Some(Hint::COMPUTED_TEXT);
        self.run(Run { command, fed_by, runs_input: true, computed: true, opaque, ..Run::default() }, &state)?;
        state.blind = true;
        Ok(state.into())
    }

    /// `sh` may be bash or dash, so text that they read differently is read both ways.
    pub(super) fn any_shell_text(&mut self, text: &Field, state: ShellState) -> Result<Outcome, Limit> {
        let joined = text.text.replace("\\\n", "").replace("$((", "");
        if text.is_literal() && ["$'", "$\"", "$[", "((", "[[", "&>"].iter().any(|bashism| joined.contains(bashism)) {
            self.script_as(Dialect::Posix, &text.text, state.clone())?;
        }
        self.shell_text(text, state)
    }
}

/// Reads a shell's options, which do not follow the usual conventions. Also gives `$1` and on.
fn shell_source(args: &[Field], run: &mut Run, state: &ShellState) -> (Source, Option<Rc<[Field]>>) {
    let mut rest = args.iter().peekable();
    run.flags.clear();
    while let Some(option) = rest.next_if(|arg| arg.text.starts_with(['-', '+'])) {
        let values = match option.text.as_str() {
            "-" | "--" => break,
            long if long.starts_with("--")
                || matches!(long, "-rcfile" | "-init-file" | "-norc" | "-noprofile" | "-login" | "-posix") =>
            {
                run.flags.insert(long.into());
                usize::from(matches!(long.trim_start_matches('-'), "rcfile" | "init-file"))
            }
            letters => {
                run.flags.extend(letters.chars().skip(1).map(|letter| format!("-{letter}")));
                letters.matches(['o', 'O']).count()
            }
        };
        let values: Vec<_> = rest.by_ref().take(values).collect();
        if !option.is_literal() || values.iter().any(|value| value.splits || state.may_be_stream(value)) {
            return (Source::Text(Field::unknown("…", false)), None);
        }
    }
    let source = match (run.flags.contains("-c"), run.flags.contains("-s")) {
        (true, _) => Source::Text(rest.next().cloned().unwrap_or_default()),
        (false, true) => return (Source::Input, None),
        (false, false) => rest.next().cloned().map_or(Source::Input, Source::File),
    };
    (source, rest.next().filter(|name| !name.splits && !name.glob).map(|_| rest.cloned().collect()))
}
