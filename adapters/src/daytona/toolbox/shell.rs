//! Shell lines under the guard. The daemon's own shell gets only the gateway's words, and starts a second shell for the
//! agent's. Each form can be read back, for replies that repeat a command.

use crate::drivers::exec::CommandForm;
use crate::drivers::guard::is_guard;
use crate::wire::json::Object;
use crate::wire::quoting::{quote, unquote};

/// The daemon's shell, as that shell knows it.
const SAME_SHELL: &str = r#""${BASH:-$0}""#;
const IN_SESSION: &str = include_str!("in_session.sh");
/// The session's own shell keeps in this the name of the file with its state.
const STATE: &str = "__sandgate_state";
const LINE: &str = "__sandgate_line";

/// A shell, and perhaps a line for it.
#[derive(Debug, Default, PartialEq)]
pub struct ShellCall {
    /// `None` is the daemon's.
    pub shell: Option<String>,
    pub login: bool,
    pub line: Option<String>,
}

/// A line in a session. Under the guard each has a shell of its own, so what lasts between them is kept in a file.
pub struct SessionLine(pub String);

impl CommandForm for ShellCall {
    fn under(self, guard: &str) -> Self {
        let shell = self.shell.as_deref().map_or(SAME_SHELL.to_owned(), quote);
        let login = if self.login { " -l" } else { "" };
        let line = self.line.map(|line| format!(" -c {}", quote(&line))).unwrap_or_default();
        Self { line: Some(format!("exec {} run {shell}{login}{line}", quote(guard))), ..Self::default() }
    }
}

impl ShellCall {
    /// As the fields of a v2 process.
    pub fn put_in(self, process: &mut Object) {
        for (name, text) in [("shell", self.shell), ("shellCommand", self.line)] {
            match text {
                Some(text) => process.insert(name.into(), text.into()),
                None => process.remove(name),
            };
        }
        if self.login || process.contains_key("login") {
            process.insert("login".into(), self.login.into());
        }
    }

    /// What was put under the guard to make this line.
    pub fn unwrap(line: &str) -> Option<Self> {
        let rest = after_guard(line.strip_prefix("exec ")?)?;
        let (shell, rest) = match rest.strip_prefix(SAME_SHELL) {
            Some(rest) => (None, rest),
            None => unquote(rest).map(|(shell, rest)| (Some(shell), rest))?,
        };
        let (login, rest) = rest.strip_prefix(" -l").map_or((false, rest), |rest| (true, rest));
        let line = if rest.is_empty() { None } else { Some(unquote(rest.strip_prefix(" -c ")?)?.0) };
        Some(Self { shell, login, line })
    }
}

impl CommandForm for SessionLine {
    fn under(self, guard: &str) -> Self {
        Self(format!("{} run {} {}", quote(guard), own_shell(), quote(&self.0)))
    }
}

/// Runs the next word as a session's line, in a bash of its own.
fn own_shell() -> String {
    let fresh = format!("/tmp/.session-sg{:.12}", uuid::Uuid::new_v4().simple().to_string());
    format!(r#"/bin/bash -c {} bash "${{{STATE}:={fresh}}}""#, quote(IN_SESSION))
}

impl SessionLine {
    /// For a line that is not under the guard. Policy reads it as bash, and v0's session is zsh where the image has that.
    pub fn out_of_zsh(self) -> Self {
        let (line, bash) = (quote(&self.0), own_shell());
        Self(format!(r#"{LINE}={line}; if [ -n "${{ZSH_VERSION-}}" ]; then {bash} "${LINE}"; else eval "${LINE}"; fi"#))
    }

    pub fn unwrap(line: &str) -> Option<String> {
        if let Some(rest) = line.strip_prefix(LINE).and_then(|rest| rest.strip_prefix('=')) {
            return Some(unquote(rest)?.0);
        }
        let (_, rest) = unquote(after_guard(line)?.strip_prefix("/bin/bash -c ")?)?;
        Some(unquote(rest.split_once("}\" ")?.1)?.0)
    }
}

fn after_guard(line: &str) -> Option<&str> {
    unquote(line).filter(|(path, _)| is_guard(path))?.1.strip_prefix(" run ")
}

#[cfg(test)]
mod tests {
    use super::*;

    const GUARD: &str = "/var/tmp/.sandgate-0/guard";
    const LINE: &str = "echo '}\" ' \"$(a)\"\n-l";

    #[test]
    fn each_form_reads_back_as_the_agent_sent_it() {
        for (shell, login, line) in [(None, false, Some(LINE)), (Some("it's"), true, Some("")), (None, true, None)] {
            let call = || ShellCall { shell: shell.map(String::from), login, line: line.map(String::from) };
            assert_eq!(ShellCall::unwrap(&call().under(GUARD).line.unwrap()), Some(call()));
        }
        assert_eq!(SessionLine::unwrap(&SessionLine(LINE.into()).under(GUARD).0).unwrap(), LINE);
        assert_eq!(SessionLine::unwrap(&SessionLine(LINE.into()).out_of_zsh().0).unwrap(), LINE);
        assert_eq!(ShellCall::unwrap("exec '/bin/other' run 'sh'"), None);
    }
}
