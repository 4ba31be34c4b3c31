//! Reads an exec into the commands that it runs, and the files, hosts and code that they name.
//!
//! `syntax` parses a line. `walk` follows it through every `state` that the shell could be in, `expand`ing its words.
//! Each simple command is then a function, one of the `builtins`, or a program to `invoke` as the `programs` table says.

mod braces;
mod branches;
mod builtins;
mod expand;
mod field;
mod files;
mod hint;
mod interpreters;
mod invoke;
mod network;
mod output;
mod programs;
mod simple;
mod sql;
mod started;
mod state;
mod syntax;
mod terminal;
mod walk;
mod wrappers;

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;

pub use hint::Hint;
pub use invoke::SYSTEM_DIRECTORIES;
pub use programs::Programs;
pub use started::{is_in_system_directory, main_path};
pub use terminal::Terminal;
pub use wrappers::{Unwrapped, is_staged_input, shape};

use crate::{Access, Command, Exec, path};
use branches::ShellStates;
use field::Field;
use state::ShellState;
use syntax::Node;

const MAX_LINE_BYTES: usize = 2 << 20;
/// As many as fit in the 128 KiB that Linux allows one argument, such as a line for `sh -c`.
const MAX_WORDS: usize = 65_536;
/// Reading one call may cost this much, in bytes handled, plus `FUEL_PER_BYTE` for each byte in it. So time is linear.
const BASE_FUEL: usize = 4 << 20;
const FUEL_PER_BYTE: usize = 128;
/// What is handled may be kept, so this bounds memory too.
const MOST_FUEL: usize = 48 << 20;
/// How deep constructs, wrappers and calls may nest in all, which bounds the stack.
const MAX_DEPTH: usize = 100;

/// Stands for a host that a command computes. It cannot be a real host's name.
pub const UNKNOWN_HOST: &str = "(unknown host)";

/// Stands in a path for any number of directories, as `find` goes through them.
pub const ANY_DEPTH: &str = "/…/";

/// What is left to spend on all the lines of one call.
pub struct Fuel {
    left: usize,
    /// As much again, for reading a line coarsely once reading it exactly has cost too much.
    spare: usize,
}

pub struct Reading {
    /// In the order met, each once.
    pub effects: Vec<Rc<ShellEffect>>,
    pub opens_shell: bool,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub enum ShellEffect {
    Run(Box<Run>),
    File(FileUse),
    Connect { host: String, port: u16, scheme: String, program: String },
    Code { language: String, code: String },
}

/// One simple command. The fields are those of the `exec` action's context.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Run {
    pub command: String,
    pub program: String,
    pub program_path: String,
    pub args: BTreeSet<String>,
    pub flags: BTreeSet<String>,
    pub subcommand: String,
    pub tool: String,
    /// Its first operands, in lower case.
    pub operands: Vec<String>,
    /// What a database client plainly gets on its standard input.
    pub input: String,
    pub statements: BTreeSet<String>,
    pub user: String,
    pub cwd: String,
    pub env_names: BTreeSet<String>,
    pub piped_from: String,
    pub fed_by: BTreeSet<String>,
    pub runs_input: bool,
    pub computed: bool,
    /// Why it cannot be read.
    pub opaque: Option<Hint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FileUse {
    pub access: Access,
    pub path: String,
    pub depth: Depth,
    pub glob: bool,
    pub computed: bool,
    pub by: Tool,
    /// Why the line reaches this path, where it was not meant to.
    pub hint: Option<Hint>,
}

/// The program that uses a file. It is empty where that is not known, as for a redirection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tool {
    pub program: String,
    pub program_path: String,
}

/// How much of a directory is touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Depth {
    Itself,
    /// Some of what it holds.
    Inside,
    Everything,
}

/// A line that is refused whatever the policies say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Limit {
    #[error("the command is over {} MiB; upload large content as a file", MAX_LINE_BYTES >> 20)]
    Size,
    #[error("the command has over {MAX_WORDS} words; upload large content as a file")]
    Words,
    #[error("the command nests too deeply; split it into simpler commands")]
    Depth,
    #[error("the command expands to too much to read; split it into simpler commands")]
    Work,
    #[error("the command holds a NUL")]
    Nul,
}

/// Whether a refusal's reason is that its command was too long to read.
pub fn is_about_size(reason: &str) -> bool {
    [Limit::Size, Limit::Words].iter().any(|limit| reason.contains(&limit.to_string()))
}

/// Who a command runs as.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    user: String,
    home: String,
    default_home: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Call,
    MayBeTerminal,
}

struct Reader<'a> {
    programs: &'a Programs,
    interactive: bool,
    fuel: &'a mut Fuel,
    /// Loops are read with unknown values, calls are not followed, and long values are forgotten.
    is_coarse: bool,
    depth: usize,
    /// How many conditions enclose the command. In one, `set -e` does not hold.
    conditions: usize,
    /// The variables that the line has tested, or that cannot be empty.
    checked: HashSet<String>,
    /// The line has run `set -u`.
    stops_at_unset: bool,
    effects: Vec<Rc<ShellEffect>>,
    seen: HashSet<Rc<ShellEffect>>,
    /// The program of each command so far, to tell what feeds a pipe or a substitution.
    ran: Vec<String>,
    /// What the last command plainly prints.
    printed: Vec<Field>,
    /// What the table says of the last command's output.
    output: Option<Field>,
    flow: walk::Flow,
    /// Functions defined, and whether each has been read at a call.
    definitions: Vec<(Rc<Node>, ShellState, bool)>,
    /// Where a shell was started that waits for the call's later input.
    shell: Option<ShellState>,
    /// Some command may itself consume the call's later input.
    takes_input: bool,
    /// Bash runs a substitution in any `a[$(…)]` that arithmetic meets, even in a variable's value. A line is opaque
    /// if it has both such text and arithmetic.
    has_subscript_code: bool,
    has_arithmetic: bool,
}

pub fn read(exec: &Exec, account: &Account, programs: &Programs, fuel: &mut Fuel) -> Result<Reading, Limit> {
    let (reader, _) = Reader::read(exec, Origin::MayBeTerminal, account, programs, fuel)?;
    Ok(Reading { opens_shell: reader.shell.is_some(), effects: reader.effects })
}

impl<'a> Reader<'a> {
    /// Also gives the states that the shell is left in, those of success first.
    fn read(
        exec: &Exec,
        origin: Origin,
        account: &Account,
        programs: &'a Programs,
        fuel: &'a mut Fuel,
    ) -> Result<(Self, ShellStates), Limit> {
        let text = exec.command.text();
        if text.len() > MAX_LINE_BYTES {
            return Err(Limit::Size);
        }
        if matches!(&exec.command, Command::Argv(argv) if argv.len() > MAX_WORDS) {
            return Err(Limit::Words);
        }
        if exec.env.keys().chain(exec.env.values()).chain(&exec.cwd).any(|text| text.contains('\0'))
            || text.contains('\0')
        {
            return Err(Limit::Nul);
        }
        fuel.add(text.len() + exec.env.len());
        let mut reader = Self {
            programs,
            interactive: exec.interactive,
            fuel,
            is_coarse: false,
            depth: 0,
            conditions: 0,
            checked: HashSet::new(),
            stops_at_unset: false,
            effects: Vec::new(),
            seen: HashSet::new(),
            ran: Vec::new(),
            printed: Vec::new(),
            output: None,
            flow: walk::Flow::default(),
            definitions: Vec::new(),
            shell: None,
            takes_input: false,
            has_subscript_code: false,
            has_arithmetic: false,
        };
        let states = match reader.call_of(exec, origin, account) {
            // What was found so far is kept.
            Err(Limit::Work) => {
                (reader.is_coarse, reader.flow, reader.conditions) = (true, walk::Flow::default(), 0);
                reader.definitions.clear();
                reader.fuel.swap();
                let states = reader.call_of(exec, origin, account);
                reader.fuel.swap();
                states
            }
            states => states,
        }?;
        Ok((reader, states))
    }

    fn call_of(&mut self, exec: &Exec, origin: Origin, account: &Account) -> Result<ShellStates, Limit> {
        let mut state = ShellState::new(account, exec.cwd.as_deref());
        for (name, value) in &exec.env {
            self.export(name, Field::literal(value), &mut state)?;
        }
        let mut start = state.child();
        // A terminal's lines get the shell's variables as their environment, exported or not.
        if origin == Origin::MayBeTerminal && exec.interactive {
            for name in exec.env.keys() {
                start.variable(name).passed_on = false;
            }
        }
        let outcome = match &exec.command {
            Command::Line(line) => self.script(line, start)?,
            Command::Argv(argv) => self.invoke(&argv.iter().map(Field::literal).collect::<Vec<_>>(), start)?,
            Command::Opaque(text) => {
                self.unreadable(text, Hint::EDITED_INPUT, &state)?;
                start.into()
            }
        };
        self.uncalled_functions()?;
        if self.has_subscript_code && self.has_arithmetic {
            let hint = Hint::hides_code("arithmetic may run a substitution in an array subscript");
            self.unreadable(&exec.command.text(), hint, &state)?;
        }
        let states = outcome.all();
        // Even a line that runs no program is an exec in somebody's sandbox.
        if self.ran.is_empty() {
            let run = Run { command: exec.command.text().into_owned(), ..Run::default() };
            self.run(run, states.first().unwrap_or(&state))?;
        }
        Ok(states)
    }

    /// Records a command, adding what the state knows about it.
    fn run(&mut self, mut run: Run, state: &ShellState) -> Result<(), Limit> {
        run.user.clone_from(&state.account.user);
        run.cwd = state.cwd.to_string();
        run.env_names = state.environment_names().collect();
        if let state::Input::Pipe(feed) = &state.input {
            run.piped_from.clone_from(&feed.last);
            run.fed_by.extend(feed.all.iter().cloned());
        }
        let names: usize = run.env_names.iter().chain(&run.fed_by).map(|name| name.len() + 16).sum();
        self.spend(run.command.len() + run.input.len() + run.cwd.len() + run.user.len() + names)?;
        self.ran.push(run.program.clone());
        self.record_effect(ShellEffect::Run(Box::new(run)))
    }

    fn unreadable(&mut self, text: &str, why: Hint, state: &ShellState) -> Result<(), Limit> {
        self.run(Run { command: text.into(), opaque: Some(why), computed: true, ..Run::default() }, state)
    }

    fn record_effect(&mut self, effect: ShellEffect) -> Result<(), Limit> {
        let effect = Rc::new(effect);
        if self.seen.insert(Rc::clone(&effect)) {
            self.effects.push(effect);
        }
        self.spend(32)
    }

    fn spend(&mut self, fuel: usize) -> Result<(), Limit> {
        self.fuel.spend(fuel)
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, Limit>) -> Result<T, Limit> {
        if self.depth == MAX_DEPTH {
            return Err(Limit::Depth);
        }
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }
}

/// Whether a resolved path names an open file descriptor rather than a file.
fn is_stream(path: &str) -> bool {
    matches!(path, "/dev/stdin" | "/dev/stdout" | "/dev/stderr")
        || path.starts_with("/dev/fd/")
        || (path.starts_with("/proc/") && path.contains("/fd/"))
}

/// Text as one word of a shell line, in quotes if it needs them.
pub fn quote(text: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./=:,@+%".contains(c);
    match !text.is_empty() && text.chars().all(is_plain) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")).into(),
    }
}

impl Run {
    /// Each chain of subcommands that it starts with: `compose`, `compose down`.
    pub fn subcommands(&self) -> BTreeSet<String> {
        (1..=self.operands.len()).filter_map(|count| Some(self.operands.get(..count)?.join(" "))).collect()
    }

    /// Its words and input in lower case, with one space before and after each.
    pub fn text(&self) -> String {
        let words = self.command.split_whitespace().chain(self.input.split_whitespace());
        words.fold(" ".to_owned(), |text, word| text + &word.to_lowercase() + " ")
    }
}

impl Default for Fuel {
    fn default() -> Self {
        Self { left: BASE_FUEL, spare: BASE_FUEL }
    }
}

impl Fuel {
    fn add(&mut self, bytes: usize) {
        for account in [&mut self.left, &mut self.spare] {
            *account = MOST_FUEL.min(*account + FUEL_PER_BYTE * bytes.min(MAX_LINE_BYTES));
        }
    }

    fn spend(&mut self, fuel: usize) -> Result<(), Limit> {
        let left = self.left.checked_sub(fuel);
        self.left = left.unwrap_or(0);
        left.map(drop).ok_or(Limit::Work)
    }

    fn swap(&mut self) {
        std::mem::swap(&mut self.left, &mut self.spare);
    }
}

impl Account {
    /// `default_home` is the home of the sandbox's default user, whose name is taken to be its last part.
    pub fn new(default_home: &str, user: Option<&str>) -> Self {
        let default_home = path::resolve("/", default_home);
        let default_user = path::base_name(&default_home);
        let user = user.filter(|user| !user.is_empty()).unwrap_or(default_user);
        let (user, home) = match user {
            _ if user == default_user => (user, default_home.clone()),
            "root" | "0" | "#0" => ("root", "/root".into()),
            _ => (user, format!("/home/{user}")),
        };
        Self { user: user.into(), home, default_home }
    }

    fn switch(&self, user: &str) -> Self {
        Self::new(&self.default_home, Some(user))
    }

    /// The directory that a call names, or else the home.
    pub fn directory(&self, directory: Option<&str>) -> String {
        self.resolve(&self.home, directory.unwrap_or(""))
    }

    /// Providers, and many programs, expand a leading `~` themselves.
    pub fn resolve(&self, cwd: &str, path: &str) -> String {
        match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
            Some(rest) => path::resolve_file(cwd, &format!("{}{rest}", self.home)),
            None => path::resolve_file(cwd, path),
        }
    }
}
