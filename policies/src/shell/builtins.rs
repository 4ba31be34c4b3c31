//! The builtins that change the shell's state, or run text in it.

use std::rc::Rc;

use super::branches::Outcome;
use super::expand::has_subscript_code;
use super::field::{Field, unknown_names};
use super::state::ShellState;
use super::syntax::split_name;
use super::{Hint, Limit, Reader};

/// Directories that every sandbox has, so that `cd` to them cannot fail.
const ALWAYS_THERE: [&str; 7] = ["/tmp", "/etc", "/usr", "/var", "/var/tmp", "/home", "/dev"];

/// Whether a command can change the state of the shell that runs it.
pub fn is_builtin(name: &str) -> bool {
    const NAMES: [&str; 36] = [
        ".",
        ":",
        "alias",
        "break",
        "builtin",
        "cd",
        "command",
        "compgen",
        "continue",
        "declare",
        "enable",
        "eval",
        "exec",
        "exit",
        "export",
        "getopts",
        "hash",
        "let",
        "local",
        "mapfile",
        "popd",
        "printf",
        "pushd",
        "read",
        "readarray",
        "readonly",
        "return",
        "set",
        "shift",
        "shopt",
        "source",
        "time",
        "trap",
        "typeset",
        "unset",
        "wait",
    ];
    NAMES.contains(&name)
}

/// Why a builtin's effect cannot be read, if it cannot.
pub fn hides_code(name: &str, args: &[Field]) -> Option<Hint> {
    let has_flag = |letters: &str| split_flags(args).0.contains(|letter| letters.contains(letter));
    let has_callback = || args.iter().any(|arg| arg.text.starts_with('-') && arg.text.contains(['C', 'F', 'W']));
    let cause = match name {
        "fc" if !has_flag("l") => Some("it runs commands from the history"),
        "enable" | "bind" if !args.is_empty() => Some("it changes what the shell's commands or keys do"),
        "mapfile" | "readarray" | "compgen" | "complete" if has_callback() => Some("it runs a callback"),
        "hash" if has_flag("p") => Some("it gives a program another name"),
        _ => None,
    };
    cause.map(Hint::hides_code)
}

impl Reader<'_> {
    pub(super) fn builtin(&mut self, name: &str, args: &[Field], mut state: ShellState) -> Result<Outcome, Limit> {
        let (flags, operands) = split_flags(args);
        match name {
            "cd" | "pushd" | "popd" => return Ok(change_directory(name, operands, state)),
            "export" | "declare" | "typeset" | "local" | "readonly" => {
                return self.declare(name, &flags, operands, state);
            }
            "exit" => state.ended |= args.len() <= 1 && args.iter().all(|arg| !arg.splits && arg.text != "--help"),
            "break" | "continue" | "return" => {
                let stays_in_loop = name == "continue" && args.is_empty() && self.flow.loops > 0;
                if stays_in_loop { &mut self.flow.continues } else { &mut self.flow.jumps }.add(state.clone());
                let is_valid = if name == "return" { self.flow.locals.is_some() } else { self.flow.loops > 0 };
                state.ended |= is_valid && flags.is_empty();
            }
            "set" => {
                state.exits_on_error = is_set(args, 'e', "errexit").unwrap_or(state.exits_on_error);
                self.stops_at_unset = is_set(args, 'u', "nounset").unwrap_or(self.stops_at_unset);
                set(args, &mut state);
            }
            "shift" => {
                let count = args.first().map_or(Ok(1), |count| count.text.parse::<usize>()).ok();
                let is_exact =
                    |all: &Rc<[Field]>| args.len() < 2 && all.iter().all(|field| !field.splits && !field.glob);
                state.arguments =
                    state.arguments.take().filter(is_exact).and_then(|all| all.get(count?..).map(Rc::from));
            }
            "let" => args.iter().for_each(|expression| self.evaluate(expression, &mut state)),
            "test" | "[" => {
                self.has_arithmetic |= args.iter().any(|arg| arg.text == "-v");
                self.checked.extend(args.iter().flat_map(|arg| unknown_names(&arg.text)).map(str::to_owned));
            }
            "unset" => {
                for operand in operands {
                    if !state.functions.is_empty() {
                        let functions = Rc::make_mut(&mut state.functions).iter_mut();
                        functions
                            .filter(|(name, _)| **name == operand.text || !operand.is_literal())
                            .for_each(|(_, f)| f.is_certain = false);
                    }
                    if let Some(name) = self.target(operand, &mut state) {
                        state.reset(&name);
                    }
                }
            }
            "read" | "mapfile" | "readarray" | "getopts" | "printf" | "wait" => {
                for target in targets(name, args) {
                    if let Some(name) = self.target(&target, &mut state) {
                        self.assign(&name, None, &mut state)?;
                    }
                }
            }
            "trap" if operands.len() > 1 || operands.iter().any(|operand| operand.splits) => {
                operands
                    .iter()
                    .take(1)
                    .filter(|text| text.text != "-")
                    .try_for_each(|text| self.later(text, &mut state))?;
            }
            "alias" => {
                for operand in operands {
                    let text = operand.text.split_once('=').map(|(_, text)| operand.tail(text));
                    let Some(mut text) = text.or_else(|| (!operand.is_literal()).then(|| operand.clone())) else {
                        continue;
                    };
                    text.text.push_str(" \"$@\"");
                    self.later(&text, &mut state)?;
                }
            }
            // The last command of a pipeline would run in this shell.
            "shopt" => {
                state.blind |= operands.iter().any(|option| !option.is_literal() || option.text == "lastpipe");
                state.exits_on_error &= !flags.contains('o');
            }
            _ => {}
        }
        Ok(state.into())
    }

    /// Reads text that this shell will run at some time that cannot be known.
    pub(super) fn later(&mut self, text: &Field, state: &mut ShellState) -> Result<(), Limit> {
        let mut then = state.clone();
        then.forget_all();
        let mut changes_state = false;
        self.apart(|reader| {
            let after = reader.shell_text(text, then.clone())?.all();
            changes_state =
                after.into_iter().any(|after| after.variables != then.variables || after.functions != then.functions);
            Ok(())
        })?;
        // Forgetting a variable twice looks like no change, so any assignment at all counts.
        state.blind |=
            changes_state || text.text.contains("read") || text.text.contains("set") || text.text.contains('=');
        Ok(())
    }

    fn declare(
        &mut self,
        builtin: &str,
        flags: &str,
        operands: &[Field],
        mut state: ShellState,
    ) -> Result<Outcome, Limit> {
        if flags.contains(['f', 'F', 'p']) {
            // A read-only function outlives any attempt to define it anew.
            if builtin == "readonly" || flags.contains('r') {
                state.functions = Rc::default();
                state.blind = true;
                self.reread_functions();
            }
            for (name, _) in operands.iter().filter_map(|operand| operand.text.split_once('=')) {
                state.forget(name);
            }
            return Ok(state.into());
        }
        state.blind |= flags.contains('n') && builtin != "export";
        self.has_arithmetic |= flags.contains(['i', 'n']);
        // Outside a function, `local` is an error, as is an unknown flag.
        let is_plain = flags.chars().all(|flag| "xg".contains(flag) && builtin != "export")
            && (builtin != "local" || self.flow.locals.is_some());
        for operand in operands {
            let Some(name) = self.target(operand, &mut state) else { continue };
            let value =
                operand.text.strip_prefix(&name).and_then(|rest| rest.strip_prefix('=')).map(|text| operand.tail(text));
            if value.as_ref().is_some_and(|value| {
                value.text.starts_with('(') && (value.text.contains("$(") || value.text.contains('`'))
            }) {
                self.unreadable(&operand.text, Hint::hides_code("the shell expands this array again"), &state)?;
            }
            if operand.text != name || !matches!(builtin, "export" | "readonly") {
                let value =
                    value.filter(|value| (is_plain || flags == "r") && !value.glob && !value.text.starts_with('('));
                self.assign(&name, value.map(|value| vec![value]), &mut state)?;
            }
            if builtin == "export" || flags.contains('x') {
                state.mark_exported(&name);
            }
            let variable = state.variable(&name);
            variable.passed_on &= is_plain && !flags.contains('+');
            if builtin == "readonly" || flags.contains(['r', 'i', 'l', 'u', 'c', 'A']) {
                variable.frozen = true;
            }
            if let Some(locals) = self.flow.locals.as_mut().filter(|_| builtin != "export") {
                locals.push(name);
            }
        }
        Ok(state.into())
    }

    /// The variable that a builtin's operand names. If that is computed, any could change.
    fn target(&mut self, operand: &Field, state: &mut ShellState) -> Option<String> {
        let (name, rest) = split_name(&operand.text);
        if rest.starts_with('[') {
            self.evaluate(operand, state);
        } else if !operand.is_literal() && (operand.splits || !(rest.starts_with('=') || rest.starts_with("+="))) {
            state.blind = true;
            self.has_arithmetic = true;
        }
        self.has_subscript_code |= has_subscript_code(&operand.text);
        (!name.is_empty()).then(|| name.into())
    }

    /// Makes every function so far be read again with nothing known of its arguments.
    fn reread_functions(&mut self) {
        for (_, _, is_read) in &mut self.definitions {
            *is_read = false;
        }
    }
}

/// The letters of a builtin's leading options, and the words after them.
fn split_flags(args: &[Field]) -> (String, &[Field]) {
    let is_flag = |arg: &&Field| arg.text.len() > 1 && arg.text != "--" && arg.text.starts_with(['-', '+']);
    let (flags, rest) = args.split_at(args.iter().take_while(is_flag).count());
    let rest = rest.split_first().filter(|(first, _)| first.text == "--").map_or(rest, |(_, rest)| rest);
    (flags.iter().flat_map(|flag| flag.text.strip_prefix('-').unwrap_or(&flag.text).chars()).collect(), rest)
}

/// The words that may name variables for a builtin to set.
fn targets(builtin: &str, args: &[Field]) -> Vec<Field> {
    // The options whose value is a variable, and those whose value is something else.
    let (naming, other) = match builtin {
        "printf" => ('v', ""),
        "wait" => ('p', ""),
        "read" => ('a', "dinNptu"),
        "getopts" => return args.iter().skip(1).take(1).cloned().collect(),
        _ => ('\0', "dnOsuc"),
    };
    let (mut targets, mut args) = (Vec::new(), args.iter().peekable());
    while let Some(option) = args.next_if(|arg| arg.text.starts_with('-')) {
        let Some((before, attached)) = option.text.split_once(|c| c == naming || other.contains(c)) else { continue };
        let value = if attached.is_empty() { args.next().cloned() } else { Some(option.tail(attached)) };
        targets.extend(value.filter(|_| option.text.chars().nth(before.chars().count()) == Some(naming)));
    }
    if !matches!(builtin, "printf" | "wait") {
        targets.extend(args.cloned());
    }
    targets
}

/// What `set` or a shell's own arguments make of an option. It counts as off if a computed word could turn it off.
pub fn is_set(args: &[Field], letter: char, name: &str) -> Option<bool> {
    let (mut words, mut is_on) = (args.iter(), None);
    while let Some(word) = words.next().filter(|word| word.text != "--") {
        let named = word.text.ends_with('o').then(|| words.next()).flatten();
        if !word.is_literal() || named.is_some_and(|named| !named.is_literal()) {
            return Some(false);
        } else if !word.text.starts_with(['-', '+']) {
            break;
        } else if !word.text.starts_with("--")
            && (word.text.contains(letter) || named.is_some_and(|it| it.text == name))
        {
            is_on = Some(word.text.starts_with('-'));
        }
    }
    is_on
}

fn set(args: &[Field], state: &mut ShellState) {
    let is_option = |at: usize, arg: &Field| {
        let follows_o = at
            .checked_sub(1)
            .and_then(|at| args.get(at))
            .is_some_and(|o| o.text.starts_with(['-', '+']) && o.text.ends_with('o'));
        arg.is_literal()
            && (follows_o || (arg.text.starts_with(['-', '+']) && !matches!(arg.text.as_str(), "-" | "--")))
    };
    match args.split_first() {
        Some((first, rest)) if first.text == "--" => state.arguments = Some(rest.into()),
        _ if args.iter().enumerate().all(|(at, arg)| is_option(at, arg)) => {}
        _ => state.arguments = None,
    }
}

fn change_directory(builtin: &str, operands: &[Field], before: ShellState) -> Outcome {
    let mut after = before.clone();
    let variable = |name| before.get(name).and_then(|value| value.first().cloned());
    let target = match (builtin, operands.first()) {
        ("popd", _) => Rc::make_mut(&mut after.pushed).pop().map(|directory| Field::literal(&*directory)),
        ("cd", None) => variable("HOME"),
        (_, Some(target)) if target.text == "-" => variable("OLDPWD"),
        (_, target) => target.cloned(),
    };
    let target = target.unwrap_or_else(|| Field::unknown("…", false));
    if builtin == "pushd" && after.pushed.len() < 16 {
        Rc::make_mut(&mut after.pushed).push(Rc::clone(&before.cwd));
    }
    for name in ["PWD", "OLDPWD"].into_iter().filter(|name| before.variables.contains_key(*name)) {
        after.forget(name);
    }
    // `cd a; …; cd ..` is taken to come back even if `cd a` failed, or each such pair would add a stray directory.
    let from = before.missed.as_ref().filter(|_| target.text.starts_with("..")).unwrap_or(&before.cwd);
    after.enter(from, &target);
    after.previous = Some(Rc::clone(&before.cwd));

    let is_above = |directory: &str| {
        directory
            .strip_prefix(after.cwd.trim_end_matches('/'))
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    };
    let exists = ALWAYS_THERE.contains(&&*after.cwd) || is_above(from) || is_above(&before.account.home);
    let ended = before.ended || (exists && after.cwd_is_known && operands.len() < 2);
    let failed = ShellState { missed: Some(Rc::clone(&after.cwd)), ended, ..before };
    Outcome { ok: after.into(), failed: failed.into() }
}
