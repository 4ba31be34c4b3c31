//! Sorts a program's arguments into flags, a subcommand, and values with roles.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::{Names, Program, Programs, Role};
use crate::path::{base_name, glob_matches};
use crate::shell::field::Field;
use crate::shell::state::ShellState;

static UNKNOWN: LazyLock<Program> = LazyLock::new(Program::default);
/// A program that is not in the table is taken to run what follows `--`, if this is its subcommand.
const RUNNING_SUBCOMMANDS: [&str; 4] = ["exec", "run", "x", "shell"];
const MAX_SUBCOMMANDS: usize = 5;

pub struct Arguments<'a> {
    /// The program's entry, then those of its subcommands.
    pub entries: Vec<&'a Program>,
    pub flags: BTreeSet<String>,
    pub subcommand: String,
    /// Its subcommands and then its operands, in lower case.
    pub first_operands: Vec<String>,
    pub values: Vec<(Role, Field)>,
    /// The commands that it runs.
    pub commands: Vec<Vec<Field>>,
    /// The paths that `find` prints.
    pub found: Vec<Field>,
    pub is_recursive: bool,
    /// A computed word decides which word is the command or subcommand.
    pub is_shifty: bool,
}

type Rest<'a> = std::slice::Iter<'a, Field>;

impl Programs {
    pub fn arguments(&self, name: &str, args: &[Field]) -> Arguments<'_> {
        let known = self.get(name);
        let mut program = known.unwrap_or(&UNKNOWN);
        let mut parsed = Arguments {
            entries: vec![program],
            flags: BTreeSet::new(),
            subcommand: String::new(),
            first_operands: Vec::new(),
            values: Vec::new(),
            commands: Vec::new(),
            found: Vec::new(),
            is_recursive: false,
            is_shifty: false,
        };
        // Git runs `git push` as the program `git-push`, which can be run directly too.
        if let Some(subcommand) = name.strip_prefix("git-") {
            parsed.commands.push([&[Field::literal("git"), Field::literal(subcommand)], args].concat());
            return parsed;
        }
        if name == "find" {
            super::find::read(args, &mut parsed);
            return parsed;
        }

        let (mut operands, mut rest, mut has_options) = (Vec::new(), args.iter(), true);
        let (mut path, mut wants_subcommand) = (self.tool_name(name).to_owned(), program.subcommands);
        let splits_before = |rest: &Rest| args.iter().take(args.len() - rest.len()).any(|arg| arg.splits);
        // In `tar czf out.tgz dir`, the first word is options, whose values follow it.
        if let Some(letters) = args.first().filter(|first| program.bundled && !first.text.starts_with('-')) {
            rest.next();
            for letter in letters.text.chars() {
                parsed.flag(&format!("-{letter}"), None, &mut rest);
            }
        }
        while let Some(arg) = rest.next() {
            let seems_to_run = known.is_none()
                && arg.text == "--"
                && parsed.first_operands.first().is_some_and(|first| RUNNING_SUBCOMMANDS.contains(&first.as_str()));
            if seems_to_run || program.command_after.contains(&arg.text) {
                parsed.commands.push(rest.cloned().collect());
                parsed.commands.retain(|words| starts_with_a_program(words));
                break;
            } else if has_options && arg.text == "--" {
                has_options = false;
            } else if has_options && arg.text.starts_with('-') && (arg.text.len() > 1 || program.switches.contains("-"))
            {
                parsed.option(arg, &mut rest);
                if parsed.take_module_or_split(&mut rest, name) {
                    break;
                }
                // What follows Python's code is the code's own.
                has_options &= !(program.options.0.get("-c") == Some(&Role::Code) && parsed.flags.contains("-c"));
            } else if wants_subcommand && arg.text.starts_with('+') {
                parsed.flags.insert(arg.text.clone());
            } else if wants_subcommand {
                parsed.is_shifty |= !arg.is_literal() || splits_before(&rest);
                parsed.note_operand(arg);
                if parsed.subcommand.is_empty() {
                    parsed.subcommand.clone_from(&arg.text);
                }
                let entry = self.subcommand(&path, &arg.text);
                wants_subcommand = entry.is_some_and(|entry| entry.subcommands);
                program = entry.unwrap_or(program);
                parsed.entries.extend(entry);
                path = format!("{path} {}", arg.text);
            } else {
                let role = program.tail_role().map(|_| parsed.next_role(program, operands.len(), arg));
                let tail = || std::iter::once(arg).chain(rest.as_slice()).cloned().collect::<Vec<_>>();
                match role {
                    Some(Role::Command) => parsed.commands.push(tail()),
                    Some(Role::Shell) if program.operands.roles.len() == 1 && program.operands.repeated.is_some() => {
                        let each = tail().into_iter().filter(|text| !text.text.starts_with('-'));
                        parsed.values.extend(each.chain([Field::join(&tail())]).map(|text| (Role::Shell, text)));
                    }
                    Some(Role::Shell) => parsed.values.push((Role::Shell, Field::join(&tail()))),
                    Some(role @ (Role::Keys | Role::Template)) => {
                        parsed.values.extend(tail().into_iter().map(|word| (role, word)));
                    }
                    Some(Role::Script) => {
                        let file = if program.in_place.holds(&parsed.flags) { Role::Edit } else { Role::Any };
                        parsed.values.push((if parsed.has(Role::Code) { file } else { Role::Script }, arg.clone()));
                        parsed.values.extend(rest.clone().map(|arg| (file, arg.clone())));
                    }
                    _ => {
                        parsed.note_operand(arg);
                        operands.push((role, arg));
                        continue;
                    }
                }
                parsed.is_shifty |=
                    role != Some(Role::Script) && args.iter().take(args.len() - rest.len() - 1).any(|arg| arg.splits);
                break;
            }
        }
        if known.is_none() {
            parsed.subcommand = operands.first().map(|(_, first)| first.text.clone()).unwrap_or_default();
        }
        // With no command in sight, a computed word could hold one.
        if matches!(program.tail_role(), Some(Role::Command | Role::Shell)) && parsed.commands.is_empty() {
            parsed.is_shifty |= args.iter().any(|arg| arg.splits);
        }
        // What follows an image's name may be options for its entrypoint, and its own options are often computed.
        if program.in_container {
            parsed
                .commands
                .retain(|words| starts_with_a_program(words) && words.first().is_some_and(|first| !first.splits));
            parsed.is_shifty = false;
        }
        let is_shell = |path: &Field| {
            let language = self.get(base_name(&path.text)).and_then(|entry| entry.language.as_deref());
            path.is_literal() && matches!(language, Some("bash" | "sh"))
        };
        let runs_a_shell = parsed.all(Role::ShellProgram).all(is_shell);
        parsed.is_shifty |= !runs_a_shell;
        parsed.is_recursive = program.recursive.holds(&parsed.flags);
        parsed.distribute(program, &operands);
        // `rg x` and `grep -r x` take the working directory if given no other.
        let repeated = program.operands.repeated.and_then(|at| program.operands.roles.get(at)).copied();
        let searches = |role: &Role| *role == Role::ReadTree || (*role == Role::Read && parsed.is_recursive);
        if let Some(role) = repeated.filter(searches).filter(|role| !parsed.has(*role)) {
            parsed.values.push((role, Field::literal(".")));
        }
        parsed
    }
}

fn starts_with_a_program(words: &[Field]) -> bool {
    words.first().is_some_and(|first| !first.text.starts_with('-'))
}

impl Program {
    /// The last role, if it takes all the arguments that are left, options too.
    fn tail_role(&self) -> Option<Role> {
        use Role::*;
        self.operands.roles.last().copied().filter(|role| matches!(role, Command | Shell | Script | Keys | Template))
    }
}

impl<'a> Arguments<'a> {
    /// Whether one of the flags that this key lists is given, in the table of the program or of a subcommand.
    pub fn is(&self, key: impl Fn(&Program) -> &Names) -> bool {
        self.entries.iter().any(|entry| key(entry).holds(&self.flags))
    }

    pub fn has(&self, wanted: Role) -> bool {
        self.all(wanted).next().is_some()
    }

    pub fn all(&self, wanted: Role) -> impl Iterator<Item = &Field> {
        self.values.iter().filter(move |(role, _)| *role == wanted).map(|(_, value)| value)
    }

    /// Gives roles to the values of `key=value` settings, and of the variables that the program reads.
    pub fn resolve_settings(&mut self, state: &ShellState) {
        let mut found = Vec::new();
        for (role, setting) in &self.values {
            let pair = match role {
                Role::Setting => setting.text.trim_start().split_once(['=', ' ', '\t']),
                Role::Address => setting.text.split(',').next().and_then(|address| address.split_once(':')),
                _ => None,
            };
            let Some((key, value)) = pair else { continue };
            let matches = |known: &str| glob_matches(&known.to_lowercase(), &key.to_lowercase());
            let role = self.entries.iter().flat_map(|entry| &entry.keys.0).find(|(known, _)| matches(known));
            let value = Field { text: value.trim_start_matches(['=', ' ']).into(), ..setting.clone() };
            found.extend(role.map(|(_, role)| (*role, value)));
        }
        for (name, role) in self.entries.iter().flat_map(|entry| &entry.variables.0) {
            if state.variables.contains_key(name.as_str()) {
                found.push((
                    *role,
                    state.get(name).map_or_else(|| Field::unknown(name, false), |value| Field::join(&value)),
                ));
            }
        }
        self.is_shifty |= found.iter().any(|(role, _)| *role == Role::Opaque) || self.has(Role::Opaque);
        self.values.extend(found);
    }

    fn note_operand(&mut self, operand: &Field) {
        if self.first_operands.len() < MAX_SUBCOMMANDS {
            self.first_operands.push(format!("{:.100}", operand.text).to_lowercase());
        }
    }

    fn option(&mut self, arg: &Field, rest: &mut Rest) {
        if arg.text.starts_with("--") || arg.text == "-" || self.entries.iter().any(|entry| entry.single_dash) {
            let (name, value) =
                arg.text.split_once('=').map_or((&*arg.text, None), |(name, value)| (name, Some(value)));
            let name = self.unabbreviated(name);
            return self.flag(&name, value.map(|value| arg.tail(value)), rest);
        }
        let mut letters = arg.text.chars();
        letters.next();
        while let Some(letter) = letters.next() {
            let name = format!("-{letter}");
            if self.role(&name).is_some() || self.entry().attached.contains(&name) {
                return self.flag(
                    &name,
                    Some(letters.as_str()).filter(|text| !text.is_empty()).map(|text| arg.tail(text)),
                    rest,
                );
            }
            self.flag(&name, None, rest);
        }
        // A program that is not in the table may have long options with one dash.
        if std::ptr::eq(self.entry(), &*UNKNOWN) {
            self.flags.insert(arg.text.split('=').next().unwrap_or("").to_owned());
        }
    }

    fn flag(&mut self, name: &str, attached: Option<Field>, rest: &mut Rest) {
        let entry = self.entry();
        let synonyms = entry.synonyms.iter().filter(|(short, long)| *short == name || *long == name);
        let names: Vec<_> = synonyms.flat_map(|(short, long)| [short.clone(), long.clone()]).collect();
        // Through a shared long name, `-R` also gives `-r`.
        let others = entry.synonyms.iter().filter(|(_, long)| names.contains(long)).map(|(short, _)| short.clone());
        let others: Vec<_> = others.collect();
        let (role, is_optional) = (self.role(name), entry.attached.contains(name));
        self.flags.extend(names.into_iter().chain(others).chain([name.to_owned()]));

        if entry.pairs.contains(name) {
            return self.values.extend(rest.take(2).map(|value| (Role::Text, value.clone())));
        }
        let value = attached.or_else(|| if role.is_some() && !is_optional { rest.next().cloned() } else { None });
        let value = value.or_else(|| (role == Some(Role::Placeholder)).then(|| Field::literal("{}")));
        let unlisted = if self.entry().operands.roles == [Role::Any] { Role::Any } else { Role::Text };
        self.values.extend(value.map(|value| (role.unwrap_or(unlisted), value)));
    }

    /// A program's options still hold after its subcommand, unless they must come first.
    fn role(&self, name: &str) -> Option<Role> {
        let entries = self.entries.iter().enumerate().rev();
        let mut in_force = entries.filter(|(at, entry)| !entry.options_first || self.first_operands.len() <= *at);
        in_force.find_map(|(_, entry)| entry.options.0.get(name)).copied()
    }

    fn entry(&self) -> &'a Program {
        self.entries.last().copied().unwrap_or(&UNKNOWN)
    }

    /// GNU programs take any unambiguous start of a long option.
    fn unabbreviated(&self, name: &str) -> String {
        let entry = self.entry();
        // Only where a misread value would hide the command are the options listed fully enough to tell.
        let options = entry.options.0.keys().filter(|_| matches!(entry.tail_role(), Some(Role::Command | Role::Shell)));
        let known: BTreeSet<_> = options.chain(entry.synonyms.values()).chain(&entry.switches.0).collect();
        let mut longer =
            known.into_iter().filter(|known| name.len() > 2 && name.starts_with("--") && known.starts_with(name));
        match (longer.next(), longer.next()) {
            (Some(only), None) if self.role(name).is_none() => only.clone(),
            _ => name.to_owned(),
        }
    }

    /// After `python -m name` or `env -S words`, what is left belongs to another command.
    fn take_module_or_split(&mut self, rest: &mut Rest, program: &str) -> bool {
        let Some((role, value)) = self.values.pop_if(|(role, _)| matches!(role, Role::Module | Role::Split)) else {
            return false;
        };
        let start = match role {
            Role::Module => vec![value],
            _ => {
                // Its quoting is not the shell's, so only plain words are followed.
                self.is_shifty |= !value.is_literal() || value.text.contains(['\'', '"', '\\', '$', '#']);
                std::iter::once(program).chain(value.text.split_whitespace()).map(Field::literal).collect()
            }
        };
        self.commands.push(start.into_iter().chain(rest.cloned()).collect());
        true
    }

    /// The role of an operand of a program that has a tail role, where operands cannot be counted first.
    fn next_role(&self, program: &Program, taken: usize, arg: &Field) -> Role {
        let roles = &program.operands.roles;
        let at = taken + usize::from(program.instead_of_first.holds(&self.flags));
        match program.operands.repeated.filter(|&repeated| at >= repeated) {
            Some(repeated) if arg.text.contains('=') => roles.get(repeated),
            Some(_) => roles.last(),
            None => {
                roles.get(at).filter(|role| **role != Role::Number || arg.text.parse::<i64>().is_ok()).or(roles.last())
            }
        }
        .copied()
        .unwrap_or(Role::Text)
    }

    fn distribute(&mut self, program: &Program, operands: &[(Option<Role>, &Field)]) {
        let (roles, repeated) = (&program.operands.roles, program.operands.repeated);
        let skipped = usize::from(program.instead_of_first.holds(&self.flags));
        // With `cp -t directory`, the last operand is a source like the others.
        let has_target = self.has(Role::WriteInto) && roles.last() == Some(&Role::WriteInto);
        let (count, last) = (operands.len() + skipped + usize::from(has_target), roles.len().saturating_sub(1));
        let is_in_place = program.in_place.holds(&self.flags);
        for (at, (role, operand)) in operands.iter().enumerate() {
            let at = at + skipped;
            let position = match repeated {
                Some(repeated) if at > repeated => last.saturating_sub(count - 1 - at).max(repeated),
                _ => at,
            };
            let role = role.or(roles.get(position).copied()).unwrap_or(Role::Text);
            self.values.push((if is_in_place && role == Role::Read { Role::Edit } else { role }, (*operand).clone()));
        }
    }
}
