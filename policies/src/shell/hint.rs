//! What the reader adds to a refusal: why it read a line as it did, and how to write the line instead.

use std::borrow::Cow;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Hint {
    pub cause: Cow<'static, str>,
    pub advice: Cow<'static, str>,
}

impl Hint {
    pub const COMPUTED_PROGRAM: Self = Self::new("its program is computed", "Write the program's name out.");
    pub const COMPUTED_COMMAND: Self = Self::new(
        "an alias or a computed word decides what it runs",
        "Write out the command or subcommand that it runs, with no alias.",
    );
    pub const UNQUOTED: Self = Self::new(
        "an unquoted word could turn into several, and so change what it runs",
        "Put each variable and substitution in double quotes.",
    );
    pub const COMPUTED_TEXT: Self = Self::new(
        "its shell text is computed",
        "Write the shell text out, and pass computed values as arguments, as in sh -c 'ls \"$1\"' sh \"$dir\".",
    );
    pub const OTHER_SHELL: Self = Self::new("that shell's syntax is not read", "Use bash or sh.");
    pub const SYNTAX_ERROR: Self = Self::new("it has a syntax error", "Check its quotes and keywords.");
    pub const UNREAD_SYNTAX: Self =
        Self::new("it uses shell syntax that is not read", "Do without `select`, `coproc` and `${ …; }`.");
    pub const RECURSION: Self = Self::new("the function calls itself", "Use a loop.");
    pub const EDITED_INPUT: Self = Self::new(
        "its input cannot be followed, as with cursor keys, Tab or history",
        "Press Ctrl-C, and then type the whole line without them.",
    );
    pub const PARTIAL_KEYS: Self = Self::new(
        "its keys do not make up whole lines",
        "Send each line together with its Enter, and without Tab or cursor keys.",
    );

    /// For a feature of the shell that runs code out of the reader's sight.
    pub const fn hides_code(cause: &'static str) -> Self {
        Self::new(cause, "Run the commands directly.")
    }

    pub fn glob(glob: &str) -> Self {
        Self {
            cause: format!("the glob `{glob:.200}` could match it").into(),
            advice: "Name the files, or narrow the glob so that it cannot match that path.".into(),
        }
    }

    pub fn empty_variable(name: &str) -> Self {
        Self {
            cause: format!("if ${name:.100} is empty").into(),
            advice: format!("Write \"${{{name:.100}:?}}\", which stops the command if the variable is empty.").into(),
        }
    }

    pub fn failed_cd(directory: &str) -> Self {
        Self {
            cause: format!("if `cd {directory:.200}` fails").into(),
            advice: "Follow `cd` with `&&`, so that nothing happens in the wrong directory.".into(),
        }
    }

    const fn new(cause: &'static str, advice: &'static str) -> Self {
        Self { cause: Cow::Borrowed(cause), advice: Cow::Borrowed(advice) }
    }
}
