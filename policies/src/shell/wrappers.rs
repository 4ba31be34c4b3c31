//! The scripts that agent frameworks put around a file call or a command. `wrappers.toml` says what each does.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use regex::Regex;
use serde::Deserialize;

use super::field::Field;
use super::output::{literal_words, only_command, text};
use super::syntax::{self, Dialect, Node, RedirectKind, plain};
use super::{Depth, quote};
use crate::{Access, Command, Exec};

/// No known script comes near this, apart from the command inside it.
const MAX_SCRIPT_BYTES: usize = 64 << 10;
const MAX_LAYERS: usize = 4;

static TABLE: LazyLock<Table> =
    LazyLock::new(|| toml::from_str(include_str!("../../wrappers.toml")).unwrap_or_default());

/// What `shape` tells apart. `varies` is what may change: a message, a number, a truth value, an encoded argument or a file's type.
static PYTHON: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let varies = r"file_type = '\w+'|b64decode\('[A-Za-z0-9+/=]*'\)|'''[^'\\{]*'''|'[^'\\{\n]* (?:[^'\\{\n]|\\n)*'|[0-9][0-9._]*\b|True\b|False\b|None\b";
    Regex::new(&format!(r#"(?<varies>{varies})|(?<comment> *#[ -~]*)|'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|\w+"#))
        .ok()
});
static SHELL: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let varies = r#"[0-9a-f]{32}|'[^'"$`\n]* [^'"$`\n]*'|[0-9]{2,}\b"#;
    Regex::new(&format!(r#"(?<varies>{varies})|(?<comment>(?m:^ *#[ -~]*$))|\\\n *\S|'[^']*'|"[^"]*"|\\.|\w+"#)).ok()
});
static RANDOM_ID: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new("[0-9a-f]{32}").ok());
static ENCODED: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r#"(?m)^ *(\w+) = base64\.b64decode\(['"]([A-Za-z0-9+/=]*)['"]\)"#).ok());

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    python: Vec<PythonWrapper>,
    shell: Vec<ShellWrapper>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PythonWrapper {
    /// Each with the variable that holds its path.
    files: Vec<(Access, String)>,
    shapes: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ShellWrapper {
    /// Text that it always holds, which spares other lines the rest.
    clue: String,
    /// Finds the user's `command` in it, and the file of that command's `input`.
    #[serde(default, deserialize_with = "regex")]
    around: Option<Regex>,
    /// A line that does as much, for a script that cannot be read.
    equivalent: Option<String>,
    shapes: Vec<String>,
}

/// What inline code is known to do.
#[derive(Default)]
pub struct Script {
    /// It does nothing else.
    pub is_known: bool,
    pub files: Vec<(Access, Depth, Field)>,
}

/// An exec without its boilerplate.
#[derive(Debug, PartialEq)]
pub struct Unwrapped {
    pub action: &'static str,
    pub summary: String,
    /// The file to which the framework has uploaded the command's standard input.
    pub input_file: Option<String>,
}

/// Whether a framework uploads its commands' input under such a name.
pub fn is_staged_input(path: &str) -> bool {
    let takes_input = |around: &Regex| around.capture_names().any(|name| name == Some("input"));
    TABLE.shell.iter().any(|it| path.starts_with(&it.clue) && it.around.as_ref().is_some_and(takes_input))
}

impl Exec {
    /// `None` unless all of it is a known wrapper.
    pub fn unwrapped(&self) -> Option<Unwrapped> {
        let has_clue =
            |text: &String| text.contains("b64decode(") || TABLE.shell.iter().any(|it| text.contains(&it.clue));
        match &self.command {
            Command::Line(line) if has_clue(line) => TABLE.unwrap_line(line, 0),
            Command::Argv(words) if words.iter().any(has_clue) => TABLE.unwrap_words(words, None, 0),
            _ => None,
        }
    }
}

pub fn python(code: &str, input: Option<&str>) -> Script {
    TABLE.python(code, input)
}

/// What to read in place of the whole script of a new shell.
pub fn equivalent(script: &str) -> Option<&'static str> {
    TABLE.equivalent(script)
}

/// A hash of a script without its comments and blank lines, and with what varies left out. `python` or `shell`.
pub fn shape(language: &str, script: &str) -> Option<String> {
    let tokens = if language == "python" { &PYTHON } else { &SHELL }.as_ref()?;
    // One may also be part of a quoted word.
    let script = RANDOM_ID.as_ref()?.replace_all(script, "0".repeat(32));
    let kept =
        tokens.replace_all(&script, |token: &regex::Captures| match (token.name("varies"), token.name("comment")) {
            (Some(_), _) => "\0".to_owned(),
            // Python takes its encoding from a comment.
            (_, Some(comment)) if !comment.as_str().contains("coding:") && !comment.as_str().contains("coding=") => {
                String::new()
            }
            _ => token.get_match().as_str().to_owned(),
        });
    let lines: Vec<_> = kept.split('\n').filter(|line| !line.is_empty()).collect();
    hex::encode(digest(&SHA256, lines.join("\n").as_bytes())).get(..32).map(str::to_owned)
}

impl Table {
    fn python(&self, code: &str, input: Option<&str>) -> Script {
        if code.len() > MAX_SCRIPT_BYTES || !code.contains("b64decode(") {
            return Script::default();
        }
        let (values, shape) = (encoded_values(code, input), shape("python", code));
        let file = |(access, names): &(Access, String)| {
            // `directory/pattern` is a search.
            let parts: Vec<_> = names.split('/').map(|name| values.get(name).cloned()).collect::<Option<_>>()?;
            let is_search = parts.len() > 1;
            let path = Field { glob: is_search, ..Field::literal(parts.join("/")) };
            Some((*access, if is_search { Depth::Inside } else { Depth::Itself }, path))
        };
        let known =
            self.python.iter().find(|wrapper| shape.as_ref().is_some_and(|shape| wrapper.shapes.contains(shape)));
        match known.and_then(|wrapper| wrapper.files.iter().map(file).collect()) {
            Some(files) => Script { is_known: true, files },
            // A release that is not known yet is still held to the files of the first wrapper that it resembles.
            None => {
                let alike = self.python.iter().find_map(|wrapper| wrapper.files.iter().map(file).collect());
                Script { is_known: false, files: alike.unwrap_or_default() }
            }
        }
    }

    fn equivalent(&self, script: &str) -> Option<&str> {
        self.shell.iter().filter(|wrapper| wrapper.is(script)).find_map(|wrapper| wrapper.equivalent.as_deref())
    }

    fn unwrap_line(&self, line: &str, layer: usize) -> Option<Unwrapped> {
        if layer == MAX_LAYERS {
            return None;
        }
        if let Some((command, input_file)) = self.shell.iter().find_map(|wrapper| wrapper.inside(line)) {
            let own = Unwrapped { action: "exec", summary: command.into(), input_file };
            return Some(self.unwrap_line(command, layer + 1).filter(|_| own.input_file.is_none()).unwrap_or(own));
        }
        // Daytona's SDK has no field for a session command's directory.
        let is_plain = |directory: &str| quote(directory) == directory;
        let moved = line.strip_prefix("cd ").and_then(|rest| rest.split_once(" && "));
        if let Some((directory, rest)) = moved.filter(|(directory, _)| is_plain(directory)) {
            let inner =
                self.unwrap_line(rest, layer + 1).filter(|it| it.action == "exec" && it.input_file.is_none())?;
            return Some(Unwrapped { summary: format!("cd {directory} && {}", inner.summary), ..inner });
        }
        let parsed = syntax::parse(line, Dialect::Bash).ok()?;
        let Node::Simple { words, redirects } = only_command(&parsed.script) else { return None };
        let mut input = None;
        for redirect in redirects {
            match (redirect.kind, plain(&redirect.target)) {
                (RedirectKind::Text, _) if redirect.is_input => input = Some(text(&redirect.target)?),
                (RedirectKind::Duplicate, Some("1")) | (RedirectKind::Write, Some("/dev/null")) => {}
                _ => return None,
            }
        }
        self.unwrap_words(&literal_words(words)?, input.as_deref(), layer)
    }

    fn unwrap_words(&self, words: &[String], input: Option<&str>, layer: usize) -> Option<Unwrapped> {
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let is_shell =
            |name: &str| matches!(name.trim_start_matches("/usr").trim_start_matches("/bin/"), "sh" | "bash");
        match words.as_slice() {
            ["python3" | "python", "-c", code] => {
                let script = self.python(code, input);
                let (access, _, path) = script.files.into_iter().next().filter(|_| script.is_known)?;
                Some(Unwrapped { action: access.action(), summary: path.text, input_file: None })
            }
            [shell, "-c" | "-lc", line] | [shell, "-l" | "--login", "-c", line] if is_shell(shell) => {
                self.unwrap_line(line, layer + 1)
            }
            [shell, "-c", script, _, arguments @ ..] if is_shell(shell) => {
                let numbered = (1..10).zip(arguments);
                let line = self.equivalent(script)?.split(' ').map(|word| {
                    let argument = numbered.clone().find(|(number, _)| word == format!("\"${number}\""));
                    argument.map_or(word.into(), |(_, argument)| quote(argument))
                });
                Some(Unwrapped { action: "exec", summary: line.collect::<Vec<_>>().join(" "), input_file: None })
            }
            ["sudo", before @ .., shell, "-c", line] if is_shell(shell) => {
                let inner = self.unwrap_line(line, layer + 1).filter(|inner| inner.action == "exec")?;
                let before: Vec<_> = before.iter().map(|word| quote(word)).collect();
                Some(Unwrapped { summary: format!("sudo {} {}", before.join(" "), inner.summary), ..inner })
            }
            _ => None,
        }
    }
}

impl ShellWrapper {
    fn is(&self, script: &str) -> bool {
        script.len() <= MAX_SCRIPT_BYTES
            && script.contains(&self.clue)
            && shape("shell", script).is_some_and(|shape| self.shapes.contains(&shape))
    }

    /// The user's command and the file of its input, if the rest of `line` is this wrapper.
    fn inside<'a>(&self, line: &'a str) -> Option<(&'a str, Option<String>)> {
        let found = self.around.as_ref()?.captures(line)?;
        let command = found.name("command")?;
        let rest = format!("{}{}", line.get(..command.start())?, line.get(command.end()..)?);
        self.is(&rest).then(|| (command.as_str(), found.name("input").map(|input| input.as_str().to_owned())))
    }
}

/// The variables that Python code sets from base64, and as `input.KEY`, the strings of base64 JSON that it reads.
fn encoded_values(code: &str, input: Option<&str>) -> BTreeMap<String, String> {
    let decode = |text: &str| String::from_utf8(BASE64_STANDARD.decode(text.trim()).ok()?).ok();
    let assignments = ENCODED.iter().flat_map(|encoded| encoded.captures_iter(code)).map(|found| found.extract().1);
    let mut values: BTreeMap<_, _> =
        assignments.filter_map(|[name, value]| Some((name.to_owned(), decode(value)?))).collect();
    let json = input.and_then(decode).and_then(|json| serde_json::from_str::<serde_json::Map<_, _>>(&json).ok());
    for (key, value) in json.unwrap_or_default() {
        values.extend(value.as_str().map(|value| (format!("input.{key}"), value.to_owned())));
    }
    values
}

fn regex<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Regex>, D::Error> {
    Regex::new(&String::deserialize(from)?).map(Some).map_err(serde::de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ: &str = "import base64\n# Shows a file.\npath = base64.b64decode('L2Ev').decode()\n\
        print(open(path, 'r').read(100) or 'it is empty')\n";
    const AROUND: &str =
        "(COMMAND) > /tmp/frame-0123456789abcdef0123456789abcdef; echo '<0123456789abcdef0123456789abcdef>' 'all done'";

    fn table() -> Table {
        let (read, around) = (shape("python", READ).unwrap(), shape("shell", &AROUND.replace("COMMAND", "")).unwrap());
        let text = format!(
            "python = [{{ files = [['read', 'path']], shapes = ['{read}'] }}]
            shell = [{{ clue = '/tmp/frame-', around = '^\\((?<command>.*)\\) > ', shapes = ['{around}'] }}]"
        );
        toml::from_str(&text).unwrap()
    }

    #[test]
    fn the_built_in_table_loads() {
        assert!(!TABLE.python.is_empty() && !TABLE.shell.is_empty());
    }

    #[test]
    fn a_reworded_script_is_known_and_one_that_does_more_is_not() {
        for (old, new, is_known) in [
            ("Shows a file.", "Prints it.\n\n# Really.", true),
            ("100", "4096", true),
            ("it is empty", "there is nothing", true),
            ("'r'", "'w'", false),
            ("\nprint", "\nimport os\nprint", false),
            ("\nprint", "; import os\nprint", false),
            ("a file.", "a file.\rimport os", false),
            ("Shows a file.", "coding: utf-7", false),
            ("'it is empty'", "f'{exit()} a'", false),
            ("it is empty", "a ' + exit() + ' b", false),
        ] {
            let script = table().python(&READ.replace(old, new), None);
            assert_eq!(script.is_known, is_known, "{new}");
            assert_eq!(script.files, [(Access::Read, Depth::Itself, Field::literal("/a/"))], "{new}");
        }
    }

    #[test]
    fn a_summary_leaves_out_only_the_wrapper() {
        let summary = |line: &str| table().unwrap_line(line, 0).map(|it| format!("{} {}", it.action, it.summary));
        let (read, make) = (format!("python3 -c \"{READ}\" 2>&1"), AROUND.replace("COMMAND", "make; ls"));
        assert_eq!(summary(&read).unwrap(), "readFile /a/");
        assert_eq!(summary(&format!("bash -c {}", quote(&read))).unwrap(), "readFile /a/");
        assert_eq!(summary(&make.replace("0123", "ffff").replace("all done", "it ended")).unwrap(), "exec make; ls");
        assert_eq!(summary(&format!("sudo -u app sh -c {}", quote(&make))).unwrap(), "exec sudo -u app make; ls");
        assert_eq!(summary(&format!("cd /a && sh -c {}", quote(&make))).unwrap(), "exec cd /a && make; ls");
        for line in [
            format!("cd $(a) && sh -c {}", quote(&make)),
            format!("{read}; ls"),
            format!("{read} > copy"),
            format!("A=1 {read}"),
            format!("{make}; ls"),
            make.replace("'all done'", "\"all $(ls)\""),
        ] {
            assert_eq!(summary(&line), None, "{line}");
        }
    }
}
