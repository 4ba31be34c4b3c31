//! One state that the shell could be in. Where a line branches, the reader carries several.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::Account;
use super::field::Field;
use super::syntax::Node;
use crate::path::{base_name, glob_matches};

#[derive(Clone, PartialEq, Eq)]
pub struct ShellState {
    pub account: Rc<Account>,
    pub cwd: Rc<str>,
    pub cwd_is_known: bool,
    /// Where the last `cd` meant to go, if it failed.
    pub missed: Option<Rc<str>>,
    /// Where `cd -` and `popd` go.
    pub previous: Option<Rc<str>>,
    pub pushed: Rc<Vec<Rc<str>>>,
    pub variables: Rc<BTreeMap<Rc<str>, Variable>>,
    /// `$1` and on.
    pub arguments: Option<Rc<[Field]>>,
    pub functions: Rc<BTreeMap<String, Function>>,
    pub input: Input,
    /// Variables may change unseen, as through `declare -n`, so none is followed.
    pub blind: bool,
    /// `set -e` is in force.
    pub exits_on_error: bool,
    /// The shell has left by now. What follows is still read, but only if there is no other way to it.
    pub ended: bool,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Variable {
    /// The elements of an array, or the one value. `None` is unknown.
    pub value: Option<Rc<[Field]>>,
    /// It may be in a program's environment.
    pub exported: bool,
    /// It surely is, so a new shell has the same value.
    pub passed_on: bool,
    /// Assignments may fail or be altered, as after `readonly` or `declare -l`.
    pub frozen: bool,
}

#[derive(Clone)]
pub struct Function {
    /// Its position among the reader's definitions.
    pub id: usize,
    pub body: Rc<Node>,
    /// If not, a program of the same name may run instead.
    pub is_certain: bool,
}

/// Where standard input comes from.
#[derive(Clone, PartialEq, Eq)]
pub enum Input {
    Call,
    File,
    Text(Rc<Field>),
    Pipe(Rc<Feed>),
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Feed {
    pub last: String,
    pub all: BTreeSet<String>,
    /// What the last program plainly prints. It only ever adds requests, so it need not be exact.
    pub printed: Vec<Field>,
    /// All that it prints, where that is certain.
    pub text: Option<Field>,
}

impl Input {
    pub fn printed(&self) -> &[Field] {
        match self {
            Self::Text(text) => std::slice::from_ref(text),
            Self::Pipe(feed) => &feed.printed,
            Self::Call | Self::File => &[],
        }
    }
}

impl ShellState {
    pub fn new(account: &Account, cwd: Option<&str>) -> Self {
        Self {
            account: Rc::new(account.clone()),
            cwd: account.directory(cwd).into(),
            cwd_is_known: true,
            missed: None,
            previous: None,
            pushed: Rc::default(),
            variables: Rc::default(),
            arguments: None,
            functions: Rc::default(),
            input: Input::Call,
            blind: false,
            exits_on_error: false,
            ended: false,
        }
    }

    /// What a new shell started from this one would know.
    pub fn child(&self) -> Self {
        let mut child = Self { arguments: None, pushed: Rc::default(), exits_on_error: false, ..self.clone() };
        for (name, variable) in self.variables.iter() {
            if !variable.passed_on || &**name == "IFS" || variable.value.as_ref().is_some_and(|value| value.len() != 1)
            {
                child.forget(name);
            }
        }
        if child.variables.contains_key("IFS") {
            Rc::make_mut(&mut child.variables).remove("IFS");
        }
        if !child.functions.is_empty() {
            for function in Rc::make_mut(&mut child.functions).values_mut() {
                function.is_certain = false;
            }
        }
        child
    }

    /// A variable's elements, if they are followed.
    pub fn get(&self, name: &str) -> Option<Rc<[Field]>> {
        let only = |text: &str| Some(Rc::from([Field::literal(text)]));
        match (self.variables.get(name), name) {
            _ if self.blind || is_special(name) => None,
            (Some(variable), _) => variable.value.clone(),
            (None, "HOME") => only(&self.account.home),
            (None, "IFS") => only(" \t\n"),
            (None, "PWD") => Some(Rc::from([self.directory()])),
            (None, "OLDPWD") => only(self.previous.as_ref().filter(|previous| !previous.contains("${"))?),
            (None, _) => None,
        }
    }

    pub fn enter(&mut self, from: &str, target: &Field) {
        let is_searched = self.variables.contains_key("CDPATH") && !target.text.starts_with(['/', '.']);
        self.cwd_is_known = target.is_literal() && !is_searched && (self.cwd_is_known || target.text.starts_with('/'));
        self.cwd = self.account.resolve(from, &target.text).into();
        self.missed = None;
    }

    /// Whether a path could lead to an open descriptor or the terminal, and so to text that is in no file.
    pub fn may_be_stream(&self, field: &Field) -> bool {
        let path = self.account.resolve(&self.cwd, &field.text);
        let (top, name) = (path.split('/').nth(1).unwrap_or(""), base_name(&path));
        let is_placed = field.is_known() && (self.cwd_is_known || field.text.starts_with('/'));
        let may_be_there = !is_placed || ["dev", "proc"].iter().any(|directory| glob_matches(top, directory));
        let is_named_so = name.bytes().all(|byte| byte.is_ascii_digit())
            || name.starts_with("std") && !name.contains('.')
            || name == "tty";
        may_be_there && (is_named_so || !field.has_known_name())
    }

    pub fn directory(&self) -> Field {
        Field { unknown_until: if self.cwd_is_known { 0 } else { self.cwd.len() }, ..Field::literal(&*self.cwd) }
    }

    /// Whether the variable comes from the sandbox's own environment, untouched by this call.
    pub fn is_ambient(&self, name: &str) -> bool {
        !self.blind && !is_special(name) && !self.variables.contains_key(name)
    }

    pub fn variable(&mut self, name: &str) -> &mut Variable {
        let exported = matches!(name, "HOME" | "PATH");
        Rc::make_mut(&mut self.variables).entry(name.into()).or_insert(Variable {
            exported,
            passed_on: exported,
            ..Variable::default()
        })
    }

    pub fn forget(&mut self, name: &str) {
        self.variable(name).value = None;
    }

    /// Forgets a variable's value, and that it is exported.
    pub fn reset(&mut self, name: &str) {
        let variable = self.variable(name);
        variable.value = None;
        variable.passed_on = false;
    }

    pub fn mark_exported(&mut self, name: &str) {
        let variable = self.variable(name);
        variable.exported = true;
        variable.passed_on = true;
    }

    pub fn forget_all(&mut self) {
        for variable in Rc::make_mut(&mut self.variables).values_mut() {
            variable.value = None;
        }
        self.arguments = None;
    }

    /// An upper-case variable may have been exported before the call, so it counts too.
    pub fn environment_names(&self) -> impl Iterator<Item = String> {
        let is_visible = |name: &str, variable: &Variable| variable.exported || !name.contains(char::is_lowercase);
        self.variables
            .iter()
            .filter(move |(name, variable)| is_visible(name, variable))
            .map(|(name, _)| name.to_string())
    }

    /// Keeps only what `other` agrees with.
    pub fn merge(&mut self, other: &Self) {
        let mine = Rc::clone(&self.variables);
        for name in
            mine.keys().chain(other.variables.keys()).filter(|name| mine.get(*name) != other.variables.get(*name))
        {
            let (variable, theirs) = (self.variable(name), other.variables.get(name).cloned().unwrap_or_default());
            *variable = Variable {
                value: None,
                exported: variable.exported | theirs.exported,
                passed_on: false,
                frozen: variable.frozen | theirs.frozen,
            };
        }
        if self.functions != other.functions {
            // Any body left out here is read as an uncalled function, and could set any variable.
            Rc::make_mut(&mut self.functions).retain(|name, function| other.functions.get(name) == Some(function));
            self.blind = true;
        }
        if self.arguments != other.arguments {
            self.arguments = None;
        }
        if self.input != other.input {
            self.input = Input::Pipe(Rc::default());
        }
        self.cwd_is_known &= other.cwd_is_known && self.cwd == other.cwd;
        self.blind |= other.blind;
        self.exits_on_error &= other.exits_on_error;
        self.ended &= other.ended;
    }
}

/// Variables that bash sets by itself.
fn is_special(name: &str) -> bool {
    const NAMES: [&str; 22] = [
        "_",
        "DIRSTACK",
        "EPOCHREALTIME",
        "EPOCHSECONDS",
        "EUID",
        "FUNCNAME",
        "GROUPS",
        "HISTCMD",
        "LINENO",
        "MAPFILE",
        "OPTARG",
        "OPTIND",
        "PIPESTATUS",
        "PPID",
        "RANDOM",
        "REPLY",
        "SECONDS",
        "SHELLOPTS",
        "SHLVL",
        "SRANDOM",
        "UID",
        "COPROC",
    ];
    name.starts_with("BASH") || NAMES.contains(&name)
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.body, &other.body) && self.is_certain == other.is_certain
    }
}

impl Eq for Function {}
