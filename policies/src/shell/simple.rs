//! A simple command's assignments and redirections.

use std::rc::Rc;

use super::branches::Outcome;
use super::expand::has_subscript_code;
use super::field::Field;
use super::state::{Feed, Input, ShellState};
use super::syntax::{Piece, Redirect, RedirectKind, Word, is_assignment, leading, plain, split_name};
use super::{Depth, Hint, Limit, Reader};
use crate::Access;

/// A coarse reading forgets longer values, so that `a=$a$a` cannot grow without bound.
const MAX_COARSE_VALUE: usize = 1024;

impl Reader<'_> {
    pub(super) fn simple(
        &mut self,
        words: &[Word],
        redirects: &[Redirect],
        mut state: ShellState,
    ) -> Result<Outcome, Limit> {
        let (assignments, words) = words.split_at(words.iter().take_while(|word| is_assignment(word)).count());
        let fields = self.command_words(words, &mut state)?;
        let Some(name) = fields.first() else {
            for word in assignments {
                self.assignment(word, &mut state)?;
            }
            return self.redirected(redirects, state, |_, state| Ok(state.into()));
        };
        // With no command, `exec` keeps its redirections.
        if fields.iter().all(|field| matches!(field.text.as_str(), "exec" | "command" | "--")) {
            self.redirect(redirects, &mut state)?;
        }
        let function = state.functions.get(&name.text).filter(|_| name.is_literal()).cloned();
        let stays_in_shell = function.is_some() || super::builtins::is_builtin(&name.text);
        let has_default_ifs = function.is_none() && state.is_ambient("IFS");

        self.redirected(redirects, state, |reader, mut state| {
            let before = (!assignments.is_empty() && !stays_in_shell).then(|| state.clone());
            for word in assignments {
                reader.assignment(word, &mut state)?;
                state.mark_exported(split_name(leading(word)).0);
            }
            let names = || assignments.iter().map(|word| split_name(leading(word)).0);
            if let Some(mut before) = before {
                // The assignments last for this command only, but their expansions may have had effects.
                let mut after = state.clone();
                for name in names() {
                    let variables = Rc::make_mut(&mut after.variables);
                    match before.variables.get(name) {
                        Some(variable) => variables.insert(name.into(), variable.clone()),
                        None => variables.remove(name),
                    };
                }
                before.merge(&after);
                return reader.invoke(&fields, state).map(|_| before.into());
            }
            let outcome = match &function {
                None => reader.invoke(&fields, state)?,
                Some(function) if function.is_certain && !state.blind => reader.call(function, &fields, state)?,
                Some(function) => reader.call(function, &fields, state.clone())?.with(reader.invoke(&fields, state)?),
            };
            // Whether they outlast a builtin depends on the shell's mode. `IFS= read` is too common to lose IFS over.
            Ok(outcome.map(|state| {
                for variable in names() {
                    match (name.text.as_str(), variable) {
                        ("read", "IFS") if has_default_ifs => drop(Rc::make_mut(&mut state.variables).remove("IFS")),
                        _ => state.reset(variable),
                    }
                }
            }))
        })
    }

    /// The arguments of `export` and its kin expand as assignments do.
    fn command_words(&mut self, words: &[Word], state: &mut ShellState) -> Result<Vec<Field>, Limit> {
        if !matches!(
            words.first().and_then(|word| plain(word)),
            Some("export" | "declare" | "typeset" | "local" | "readonly")
        ) {
            return self.expand_all(words, state);
        }
        let mut fields = Vec::new();
        for word in words {
            match split_assignment(word).filter(|_| super::braces::expand(word).is_none()) {
                Some((target, value)) => {
                    let mut field = Field::literal(target);
                    field.push(&self.expand_whole(&value, state)?);
                    fields.push(field);
                }
                None => fields.extend(self.expand_all(std::slice::from_ref(word), state)?),
            }
        }
        Ok(fields)
    }

    fn assignment(&mut self, word: &Word, state: &mut ShellState) -> Result<(), Limit> {
        let name = split_name(leading(word)).0;
        let Some((target, value)) = split_assignment(word) else {
            let element = self.expand_whole(word, state)?;
            self.evaluate(&element, state);
            return self.assign(name, None, state);
        };
        let (mut values, is_array) = match value.as_slice() {
            [Piece::Array(words)] => {
                let values = self.expand_all(words, state)?;
                if words.iter().any(|word| leading(word).starts_with('[')) {
                    self.evaluate(&Field::join(&values), state);
                    return self.assign(name, None, state);
                }
                (values, true)
            }
            _ => (vec![self.expand_whole(&value, state)?], false),
        };
        let old = state.get(name);
        if target.ends_with("+=") {
            let mut all = old.as_deref().map_or_else(|| vec![Field::unknown(name, is_array)], <[Field]>::to_vec);
            match all.first_mut().filter(|_| !is_array) {
                Some(first) => values.iter().for_each(|value| first.push(value)),
                None => all.append(&mut values),
            }
            values = all;
        } else if !is_array {
            values.extend(old.iter().flat_map(|old| old.iter().skip(1).cloned()));
        }
        // Bash exports no array.
        if is_array {
            state.reset(name);
        }
        self.assign(name, Some(values), state)
    }

    /// Sets a variable, to `None` if its value is unknown, and reads any code that the shell will find in it.
    pub(super) fn assign(
        &mut self,
        name: &str,
        values: Option<Vec<Field>>,
        state: &mut ShellState,
    ) -> Result<(), Limit> {
        let value = values.as_deref().map_or_else(|| Field::unknown(name, false), Field::join);
        self.spend(value.text.len())?;
        self.has_subscript_code |= has_subscript_code(&value.text);
        let expands = ["$(", "`", "$[", "@P", "\\0", "\\1"].iter().any(|mark| value.text.contains(mark));
        let is_code = match name {
            "PS0" | "PS1" | "PS2" | "PS4" | "MAILPATH" => expands || !value.is_known(),
            "BASH_ENV" => expands || state.may_be_stream(&value),
            // Programs also use this name for `production` and the like, often computed.
            "ENV" => expands || (value.has_known_name() && state.may_be_stream(&value)),
            "BASH_ALIASES" | "BASH_CMDS" => true,
            _ => name.starts_with("BASH_FUNC_"),
        };
        if is_code {
            let hint = Hint::hides_code("the shell runs code from this variable");
            self.unreadable(&format!("{name}={}", value.text), hint, state)?;
        }
        if name == "PROMPT_COMMAND" {
            values
                .as_deref()
                .unwrap_or(std::slice::from_ref(&value))
                .iter()
                .try_for_each(|text| self.later(text, state))?;
        }
        if state.variables.get(name).is_some_and(|variable| variable.frozen) {
            self.flow.aborts.add(state.clone());
        }
        let mut values = values.filter(|_| !self.is_coarse || value.text.len() <= MAX_COARSE_VALUE);
        // What a substitution printed goes by the variable's name from here on.
        if let Some([only]) = values.as_deref_mut().filter(|_| value.text == "${…}" && !value.is_known()) {
            *only = Field { is_word: value.is_word, sources: value.sources, ..Field::unknown(name, only.splits) };
            self.checked.extend(value.is_word.then(|| name.to_owned()));
        }
        let variable = state.variable(name);
        variable.value = values.filter(|_| !variable.frozen).map(Rc::from);
        Ok(())
    }

    pub(super) fn export(&mut self, name: &str, value: Field, state: &mut ShellState) -> Result<(), Limit> {
        // A shell works these out for itself.
        let value = (!matches!(name, "PWD" | "OLDPWD")).then(|| vec![value]);
        self.assign(name, value, state)?;
        state.mark_exported(name);
        Ok(())
    }

    /// Reads `command` with these redirections in force.
    pub(super) fn redirected(
        &mut self,
        redirects: &[Redirect],
        mut state: ShellState,
        command: impl FnOnce(&mut Self, ShellState) -> Result<Outcome, Limit>,
    ) -> Result<Outcome, Limit> {
        if redirects.is_empty() {
            return command(self, state);
        }
        let before = state.clone();
        self.redirect(redirects, &mut state)?;
        let mut outcome = command(self, state)?;
        if redirects.iter().any(|redirect| redirect.is_input) {
            outcome = outcome.map(|state| state.input.clone_from(&before.input));
        }
        // When a redirection fails, the command does not run.
        if !redirects.iter().all(cannot_fail) {
            outcome.failed.add(before);
        }
        Ok(outcome)
    }

    fn redirect(&mut self, redirects: &[Redirect], state: &mut ShellState) -> Result<(), Limit> {
        for redirect in redirects {
            if let Some(name) = &redirect.variable {
                state.forget(name);
            }
            let input = match redirect.kind {
                RedirectKind::Text => Input::Text(Rc::new(self.expand_whole(&redirect.target, state)?)),
                kind => {
                    let targets = self.expand_all(std::slice::from_ref(&redirect.target), state)?;
                    targets.iter().try_fold(Input::File, |_, target| self.open(kind, target, state))?
                }
            };
            if redirect.is_input {
                state.input = input;
            }
        }
        Ok(())
    }

    /// Notes the file or host of a redirection, and gives what it would be as standard input.
    fn open(&mut self, kind: RedirectKind, target: &Field, state: &ShellState) -> Result<Input, Limit> {
        let pipe = Input::Pipe(Rc::new(Feed { all: target.sources.clone(), ..Feed::default() }));
        if kind == RedirectKind::Duplicate
            && target.text.trim_end_matches('-').bytes().all(|byte| byte.is_ascii_digit())
        {
            return Ok(pipe);
        }
        if self.socket(target)? {
            return Ok(pipe);
        }
        if matches!(kind, RedirectKind::Read | RedirectKind::ReadWrite) {
            self.file(Access::Read, Depth::Itself, target, state)?;
        }
        if kind != RedirectKind::Read {
            self.file(Access::Write, Depth::Itself, target, state)?;
        }
        Ok(if state.may_be_stream(target) { pipe } else { Input::File })
    }
}

/// The `name=` or `name+=` of an assignment with no subscript, and its value.
fn split_assignment(word: &Word) -> Option<(&str, Word)> {
    let (name, rest) = split_name(leading(word));
    let value = rest.strip_prefix('=').or_else(|| rest.strip_prefix("+=")).filter(|_| !name.is_empty())?;
    let first = (!value.is_empty()).then(|| Piece::Text { text: value.into(), quoted: false });
    Some((leading(word).strip_suffix(value)?, first.into_iter().chain(word.iter().skip(1).cloned()).collect()))
}

fn cannot_fail(redirect: &Redirect) -> bool {
    match redirect.kind {
        RedirectKind::Duplicate => matches!(plain(&redirect.target), Some("1" | "2")),
        _ => plain(&redirect.target) == Some("/dev/null"),
    }
}
