//! Tells an answer to a program's prompt from a command, among the lines that are typed at a shell.
//!
//! The gateway cannot see who reads a line, and what a terminal prints is the agent's to forge. So every line is decided as
//! a command, and one is kept out of the record only if it comes straight after a program that may ask for input, and
//! names no program, path or option.

use sandgate_policies::{Command, Exec, Invocation, PolicySet};
use sandgate_scanner::may_prompt;

use crate::state::Prompt;

/// A name, a password, and that twice more.
const MOST_ANSWERS: u8 = 4;
const NEVER_ASK: &str = ": [ cd date echo export false ls mkdir printf pwd test touch true";
/// Programs that are usual alone on a line, and that the shell reader may have no table for.
const USUAL: &str = "clear reset history jobs fg bg logout id whoami hostname uname uptime ps top htop free mount sync \
    reboot shutdown halt poweroff pytest tox nox mypy ruff tsc jest vitest mvn gradle ninja vi vim nano tmux screen quit";

impl Prompt {
    /// Those of these lines that are answers. It is left as it stands after the last.
    pub fn answers(&mut self, lines: &[Exec], policies: &PolicySet) -> Vec<String> {
        let mut answers = Vec::new();
        for line in lines {
            let (Command::Line(text) | Command::Opaque(text)) = &line.command else { continue };
            let runs = line.invocations();
            if self.answers_left > 0 && self.fits(text) && !runs.iter().any(|run| is_program(run, policies)) {
                self.answers_left -= 1;
                answers.push(text.clone());
                continue;
            }
            let may_ask = runs.is_empty() || runs.iter().any(|run| !has(NEVER_ASK, &run.program));
            let speaks_of_it = ["getpass", "password", "passphrase"].iter().any(|it| text.to_lowercase().contains(it));
            *self = Self {
                answers_left: if may_ask { MOST_ANSWERS } else { 0 },
                is_for_secret: speaks_of_it || runs.iter().any(|run| may_prompt(&run.program)),
            };
        }
        answers
    }

    fn fits(&self, text: &str) -> bool {
        let is_variable = |name: &str| name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
        let is_of_command = |word: &str| {
            ["/", "./", "../", "~/", "-", "$(", "${", "`"].iter().any(|start| word.starts_with(start))
                || word.strip_prefix('$').is_some_and(is_variable)
                || word.split_once('=').is_some_and(|(name, _)| is_variable(name))
        };
        let words: Vec<_> = text.split_whitespace().collect();
        let is_plain = |word: &&str| !word.contains([';', '|', '&', '<', '>']);
        let is_phrase = self.is_for_secret && words.iter().all(is_plain);
        !text.contains('\n')
            && (words.len() == 1 || is_phrase)
            && !text.split([' ', ';', '|', '&', '<', '>']).any(is_of_command)
    }
}

fn is_program(run: &Invocation, policies: &PolicySet) -> bool {
    policies.knows_program(&run.program) || has(USUAL, &run.program) || may_prompt(&run.program)
}

fn has(list: &str, name: &str) -> bool {
    list.split(' ').any(|known| known == name)
}
