//! What programs do with their arguments: the built-in table, and a policy directory's `programs.toml`.

mod arguments;
mod find;
mod typed;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};

use serde::Deserialize;
use serde::de::IntoDeserializer;
use toml::Spanned;

pub use arguments::Arguments;

use super::field::Field;
use super::{Run, sql};
use crate::LoadError;
use crate::error::File;

static BUILT_IN: LazyLock<Result<Programs, LoadError>> = LazyLock::new(|| {
    Programs::default().extend(&File::new("builtin:programs.toml", include_str!("../../../programs.toml")))
});

#[derive(Clone, Default)]
pub struct Programs {
    /// By name, or by name, a space and a subcommand.
    entries: HashMap<String, Arc<Program>>,
}

/// One table of `programs.toml`. docs/shell.md describes each key.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Program {
    options: ByName,
    variables: ByName,
    keys: ByName,
    operands: Operands,
    switches: Names,
    attached: Names,
    pairs: Names,
    command_after: Names,
    instead_of_first: Names,
    pub moves: Names,
    pub mirrors: Names,
    pub prints_word: Names,
    pub prints_setup: Names,
    recursive: Names,
    in_place: Names,
    pub inert: Names,
    pub starts_shell: Names,
    pub clears: Names,
    pub listens: Names,
    synonyms: BTreeMap<String, String>,
    single_dash: bool,
    bundled: bool,
    subcommands: bool,
    options_first: bool,
    in_container: bool,
    input: Option<InputKind>,
    pub adds_arguments: bool,
    pub language: Option<String>,
    pub user: Option<String>,
    pub scheme: Option<String>,
}

/// What a database client takes in its arguments and on its standard input.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum InputKind {
    Sql,
    Commands,
}

/// What an argument is to its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Text,
    /// Text before a command, which may be left out.
    Number,
    /// A file to read if it looks like a path.
    Any,
    Read,
    ReadTree,
    Write,
    WriteInto,
    Edit,
    Delete,
    Move,
    /// Written with `-c`, `-r` or `-u`, and otherwise read, as by tar.
    Archive,
    /// `@file`, as curl takes it.
    Upload,
    Url,
    /// A URL only if it has a scheme or the form `user@host:path`.
    Link,
    ReadOrLink,
    /// A file of URLs, whose hosts are unknown.
    UrlList,
    /// `host:path`, or else a local file to read.
    CopyFrom,
    CopyTo,
    Host,
    Port,
    Proxy,
    /// Hosts among colons, as in `--resolve` or `ssh -L`.
    Route,
    Command,
    Shell,
    /// The shell that runs its text, as in `su -s`. Any other program there makes it opaque.
    ShellProgram,
    /// What is typed at a shell, as by `tmux send-keys`.
    Keys,
    /// Shell text with `{}` for each value, and then the values after `:::`, as GNU parallel takes them.
    Template,
    /// Words to put before the other arguments, as `env -S` takes them.
    Split,
    Script,
    Module,
    Code,
    Directory,
    User,
    Variable,
    /// Text that is replaced in the command, as in `xargs -I`.
    Placeholder,
    /// `key=value`, where the program's `keys` give the value's role.
    Setting,
    /// A setting written `key:value,options`, as socat takes it.
    Address,
    /// It changes what runs in a way that is not followed, as a git alias does.
    Opaque,
}

/// Names written in one string, with blanks between.
#[derive(Default, Deserialize)]
#[serde(from = "String")]
pub struct Names(Vec<String>);

#[derive(Default, Deserialize)]
#[serde(from = "BTreeMap<Role, Names>")]
struct ByName(BTreeMap<String, Role>);

/// Roles by position. One may repeat.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Operands {
    roles: Vec<Role>,
    repeated: Option<usize>,
}

impl Programs {
    /// The built-in table, with the entries of `file` added or put in place of its own.
    pub fn load(file: Option<File>) -> Result<Self, LoadError> {
        let built_in = BUILT_IN.clone()?;
        file.iter().try_fold(built_in, Self::extend)
    }

    pub fn built_in() -> Option<&'static Self> {
        BUILT_IN.as_ref().ok()
    }

    fn extend(mut self, file: &File) -> Result<Self, LoadError> {
        let mut added = std::collections::HashSet::new();
        for (names, program) in file.toml::<BTreeMap<Spanned<String>, Program>>()? {
            if let Some(option) = program.options.0.keys().find(|option| !option.starts_with('-')) {
                return Err(file
                    .problem(names.span(), format!("the option `{option}` does not start with `-`"))
                    .into());
            }
            let program = Arc::new(program);
            for name in names.get_ref().split(',').map(|name| name.split_whitespace().collect::<Vec<_>>().join(" ")) {
                if name.is_empty() || name.contains('/') || !added.insert(name.clone()) {
                    let message = format!("`{name}` must be a program's base name, and have one table");
                    return Err(file.problem(names.span(), message).into());
                }
                self.entries.insert(name, Arc::clone(&program));
            }
        }
        Ok(self)
    }

    pub fn is_deleter(&self, name: &str) -> bool {
        !name.contains(' ')
            && self.entries.get(name).is_some_and(|program| program.operands.roles.contains(&Role::Delete))
    }

    pub fn get(&self, name: &str) -> Option<&Program> {
        self.entries.get(self.tool_name(name)).map(Arc::as_ref)
    }

    /// A program's name without a version: `python` for `python3.12`, and `prisma` for `prisma@5`.
    pub fn tool_name<'a>(&self, name: &'a str) -> &'a str {
        let name = name.split_once('@').map_or(name, |(name, _)| name);
        let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        if !self.entries.contains_key(name) && self.entries.contains_key(unversioned) { unversioned } else { name }
    }

    /// Adds to `run` what its arguments and its plain `input` say.
    pub fn describe(&self, run: &mut Run, arguments: &Arguments, input: &[Field]) {
        run.tool = self.tool_name(&run.program).into();
        run.flags.clone_from(&arguments.flags);
        run.subcommand.clone_from(&arguments.subcommand);
        run.operands.clone_from(&arguments.first_operands);
        let Some(kind) = arguments.entries.iter().find_map(|entry| entry.input) else { return };
        // As `printf` and `echo -e` print it.
        run.input = Field::join(input).text.replace("\\n", "\n");
        if kind == InputKind::Sql {
            let texts = arguments.values.iter().map(|(_, value)| &value.text).chain([&run.input]);
            run.statements = texts
                .filter(|text| !text.chars().all(char::is_alphanumeric))
                .flat_map(|text| sql::statements(text))
                .collect();
        }
    }

    /// The programs whose operands are files to delete.
    pub fn deleters(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str).filter(|name| self.is_deleter(name))
    }

    fn subcommand(&self, name: &str, subcommand: &str) -> Option<&Program> {
        let names = [name, self.tool_name(name)];
        names.iter().find_map(|name| self.entries.get(&format!("{name} {subcommand}"))).map(Arc::as_ref)
    }
}

impl Names {
    fn contains(&self, name: &str) -> bool {
        self.0.iter().any(|known| known == name)
    }

    /// Whether one of these flags is given, or the list says `always`.
    fn holds(&self, flags: &std::collections::BTreeSet<String>) -> bool {
        self.0.iter().any(|name| name == "always" || flags.contains(name))
    }
}

impl From<String> for Names {
    fn from(text: String) -> Self {
        Self(text.split_whitespace().map(str::to_owned).collect())
    }
}

impl From<BTreeMap<Role, Names>> for ByName {
    fn from(by_role: BTreeMap<Role, Names>) -> Self {
        Self(by_role.into_iter().flat_map(|(role, names)| names.0.into_iter().map(move |name| (name, role))).collect())
    }
}

impl Default for Operands {
    fn default() -> Self {
        Self { roles: vec![Role::Any], repeated: Some(0) }
    }
}

impl TryFrom<String> for Operands {
    type Error = serde::de::value::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let mut operands = Self { roles: Vec::new(), repeated: None };
        for (at, word) in text.split_whitespace().enumerate() {
            let name = word.strip_suffix("...");
            if name.is_some() && operands.repeated.replace(at).is_some() {
                return Err(serde::de::Error::custom("only one role may repeat"));
            }
            operands
                .roles
                .push(Role::deserialize(name.unwrap_or(word).into_deserializer()).map_err(|e: Self::Error| e)?);
        }
        Ok(operands)
    }
}
