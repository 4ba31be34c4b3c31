//! Turns what is typed at an interactive shell into the lines that it will run.

use std::collections::BTreeMap;
use std::mem::take;

use serde::{Deserialize, Serialize};

use super::state::ShellState;
use super::syntax::{self, Dialect, Error};
use super::{Account, Fuel, Limit, MAX_LINE_BYTES, Origin, Programs, Reader, ShellEffect};
use crate::{Command, Exec};

/// The sandbox's home is not known here, so this stands in for it. It is deep, so that `cd ..` can be undone.
const HOME: &str = "/\u{1}/\u{1}/\u{1}/\u{1}";
/// Each line gets a copy of the directory and the variables, so these bound what one input can cost.
const MAX_LINES: usize = 20_000;
const MAX_VARIABLES: usize = 64;
const MAX_VALUE_BYTES: usize = 1024;
const MAX_CONSTRUCTS: usize = 8;

/// The state of one interactive shell between inputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terminal {
    user: Option<String>,
    cwd: Option<String>,
    env: BTreeMap<String, String>,
    is_tty: bool,
    /// The line so far.
    typed: Vec<u8>,
    /// The unfinished construct, such as a loop. Any others start later, where the shell may have begun afresh.
    constructs: Vec<Construct>,
    /// A program may have consumed some input, so the shell may not have seen an unfinished construct's start.
    may_be_out_of_step: bool,
    /// Variables can change unseen, so none is carried from line to line.
    is_blind: bool,
    /// `stty` may have given the editing keys other meanings.
    has_other_keys: bool,
    /// Part of the line was refused, so what the shell holds is not what was meant.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    lacks_a_key: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Construct {
    text: String,
    /// The delimiter of the here-document that it is in.
    awaits: Option<String>,
}

enum Progress {
    Unfinished,
    /// The shell refuses it, and runs nothing.
    Invalid,
    Finished,
}

impl Terminal {
    /// For the shell that `exec` starts on a pseudo-terminal, where keys edit the line.
    pub fn new(exec: &Exec) -> Self {
        Self { is_tty: true, ..Self::piped(exec) }
    }

    /// For the shell that `exec` starts on a plain standard input, where every byte is text.
    pub fn piped(exec: &Exec) -> Self {
        let mut terminal = Self {
            user: exec.user.clone(),
            cwd: exec.cwd.clone(),
            env: exec.env.clone(),
            is_tty: false,
            typed: Vec::new(),
            constructs: Vec::new(),
            may_be_out_of_step: false,
            is_blind: false,
            has_other_keys: false,
            lacks_a_key: false,
        };
        let exec = Exec { interactive: true, ..exec.clone() };
        if let Some(shell) =
            terminal.read(&exec, Origin::Call, &mut Fuel::default()).ok().and_then(|(reader, _)| reader.shell)
        {
            terminal.adopt(&shell.child());
        }
        terminal
    }

    /// The state after `input`, and the lines that it completes. Keep the new state only if they are allowed.
    pub fn feed(&self, input: &[u8]) -> (Self, Vec<Exec>) {
        let (mut next, mut execs) = (self.clone(), Vec::new());
        let (mut bytes, mut fuel) = (input.iter().copied(), Fuel::default());
        fuel.add(input.len());
        while let Some(byte) = bytes.next() {
            // Ctrl-C and Ctrl-U start the line anew.
            next.lacks_a_key &= !matches!(byte, 0x03 | 0x15);
            let is_understood = match byte {
                _ if next.lacks_a_key => false,
                b'\n' | b'\r' if byte == b'\n' || next.is_tty => {
                    execs.len() < MAX_LINES && next.enter(&mut execs, &mut fuel).is_ok()
                }
                0..=0x1f | 0x7f if next.is_tty => next.edit(byte),
                _ => {
                    next.typed.push(byte);
                    true
                }
            };
            // Some keys run the line at once, so this cannot wait for Enter.
            if !is_understood {
                execs.push(next.give_up(&bytes.collect::<Vec<_>>()));
                break;
            }
        }
        if next.typed.len() > MAX_LINE_BYTES || next.constructs.iter().any(|open| open.text.len() > MAX_LINE_BYTES) {
            execs.push(next.give_up(&[]));
        }
        (next, execs)
    }

    /// The state once `input` has been refused. The rest of its line is then refused too.
    pub fn refused(&self, input: &[u8]) -> Self {
        let ends_line = matches!(input.last(), Some(b'\n' | b'\r'));
        let has_a_start = !self.typed.is_empty() && (self.lacks_a_key || input.len() > 1);
        Self { lacks_a_key: self.is_tty && (!ends_line || has_a_start), ..self.clone() }
    }

    /// What the shell would still run if its input were closed now.
    pub fn close(&self) -> Vec<Exec> {
        let typed = String::from_utf8_lossy(&self.typed);
        let starts = self.constructs.iter().map(|open| open.text.as_str()).chain(self.starts_afresh().then_some(""));
        let lines = starts.map(|start| format!("{start}{typed}")).filter(|line| !line.trim().is_empty());
        lines.map(|line| self.exec(Command::Line(line))).collect()
    }

    /// Applies a control key, if its effect is known.
    fn edit(&mut self, key: u8) -> bool {
        match key {
            _ if self.has_other_keys => return false,
            // Ctrl-C
            0x03 => (self.typed, self.constructs) = (Vec::new(), Vec::new()),
            // Ctrl-U
            0x15 => self.typed.clear(),
            // Backspace takes a byte or a character, by the sandbox's locale. Ctrl-H only does so under readline.
            0x7f | 0x08 if self.typed.last().is_none_or(u8::is_ascii) => drop(self.typed.pop()),
            // Ctrl-D, Ctrl-L and Ctrl-Z
            0x04 | 0x0c | 0x1a => return self.typed.is_empty() && self.constructs.is_empty(),
            _ => return false,
        }
        true
    }

    fn give_up(&mut self, rest: &[u8]) -> Exec {
        let mut text = take(&mut self.constructs).into_iter().next().map(|open| open.text).unwrap_or_default();
        text.push_str(&String::from_utf8_lossy(&[&take(&mut self.typed), rest].concat()));
        (self.is_blind, self.may_be_out_of_step, self.lacks_a_key) = (true, true, false);
        self.env = BTreeMap::new();
        self.exec(Command::Opaque(text))
    }

    fn starts_afresh(&self) -> bool {
        // Bash is stricter about `[[ … ]]` than the reader, and drops a line that it refuses.
        let is_in_doubt = |open: &Construct| open.awaits.is_none() && open.text.contains("[[");
        self.may_be_out_of_step || self.constructs.first().is_none_or(is_in_doubt)
    }

    fn enter(&mut self, execs: &mut Vec<Exec>, fuel: &mut Fuel) -> Result<(), Limit> {
        let line = String::from_utf8_lossy(&self.typed).into_owned();
        let is_data = self.constructs.first().is_some_and(|open| open.awaits.is_some()) && !self.may_be_out_of_step;
        if self.constructs.len() > MAX_CONSTRUCTS || (!is_data && self.is_tty && recalls_history(&line)) {
            execs.push(self.give_up(&[]));
            return Ok(());
        }
        self.typed.clear();
        if self.starts_afresh() {
            self.constructs.push(Construct::default());
        }
        let mut finished = None;
        for (at, mut construct) in take(&mut self.constructs).into_iter().enumerate() {
            match construct.add(&line, fuel)? {
                Progress::Unfinished => self.constructs.push(construct),
                Progress::Invalid if at > 0 => {}
                _ if construct.text.trim().is_empty() => {}
                _ => {
                    construct.text.pop();
                    execs.push(self.exec(Command::Line(construct.text)));
                    finished = finished.or((at == 0).then(|| execs.last().cloned()).flatten());
                }
            }
        }
        finished.map_or(Ok(()), |exec| self.follow(&exec, fuel))
    }

    /// Carries a line's working directory and variables over to the next. Each `cd` is taken to have succeeded.
    fn follow(&mut self, exec: &Exec, fuel: &mut Fuel) -> Result<(), Limit> {
        let (reader, mut states) = self.read(exec, Origin::MayBeTerminal, fuel)?;
        let runs_stty = |effect: &ShellEffect| matches!(effect, ShellEffect::Run(run) if run.program == "stty");
        self.has_other_keys |= reader.effects.iter().any(|effect| runs_stty(effect));
        self.may_be_out_of_step |= reader.takes_input;
        self.is_blind |= reader.shell.is_some() || !reader.definitions.is_empty();
        states.merge();
        if let Some(state) = reader.shell.as_ref().or(states.first()) {
            self.adopt(state);
        }
        Ok(())
    }

    fn read<'a>(
        &self,
        exec: &Exec,
        origin: Origin,
        fuel: &'a mut Fuel,
    ) -> Result<(Reader<'a>, super::ShellStates), Limit> {
        let account = Account { home: HOME.into(), ..Account::new(HOME, self.user.as_deref()) };
        Reader::read(exec, origin, &account, Programs::built_in().ok_or(Limit::Work)?, fuel)
    }

    fn adopt(&mut self, state: &ShellState) {
        self.is_blind |=
            state.blind || state.variables.iter().any(|(name, variable)| variable.frozen || &**name == "IFS");
        self.cwd = Some(with_tilde(if state.cwd.len() <= 4096 { &state.cwd } else { "/${…}" }));
        let known =
            state.variables.keys().filter(|_| !self.is_blind).filter_map(|name| match state.get(name).as_deref() {
                Some([value]) if value.is_literal() && name.len() + value.text.len() <= MAX_VALUE_BYTES => {
                    Some((name.to_string(), with_tilde(&value.text)))
                }
                _ => None,
            });
        self.env = known.take(MAX_VARIABLES).collect();
    }

    fn exec(&self, command: Command) -> Exec {
        Exec { command, user: self.user.clone(), cwd: self.cwd.clone(), env: self.env.clone(), interactive: true }
    }
}

impl Construct {
    fn add(&mut self, line: &str, fuel: &mut Fuel) -> Result<Progress, Limit> {
        let is_continued = self.text.ends_with("\\\n");
        self.text.push_str(line);
        self.text.push('\n');
        // Parsing costs the construct's whole length, so in a here-document it waits for what may be the end.
        let may_end = |end: &String| line.trim_start_matches('\t').starts_with(end.trim_start_matches('\t'));
        if !is_continued && !self.awaits.as_ref().is_none_or(may_end) {
            return Ok(Progress::Unfinished);
        }
        fuel.spend(self.text.len())?;
        self.awaits = None;
        match syntax::parse(&self.text, Dialect::Bash) {
            Ok(parsed) if parsed.open_document.is_some() => self.awaits = parsed.open_document,
            Ok(parsed) if parsed.is_continued => {}
            Err(Error::Incomplete) => {}
            Err(Error::Invalid) => return Ok(Progress::Invalid),
            Ok(_) | Err(Error::Unsupported | Error::TooDeep | Error::TooLong) => return Ok(Progress::Finished),
        }
        Ok(Progress::Unfinished)
    }
}

/// Whether bash may replace part of the line from its history, as for `!!` or `^old^new`.
fn recalls_history(line: &str) -> bool {
    let (mut quote, mut chars, mut last) = (None, line.chars().peekable(), ' ');
    while let Some(c) = chars.next() {
        match (c, quote) {
            ('\\', None | Some('"')) => drop(chars.next()),
            ('\'' | '"', None) => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            ('!', None | Some('"'))
                if last != '$' && chars.peek().is_some_and(|&next| !" \t=".contains(next) && Some(next) != quote) =>
            {
                return true;
            }
            _ => {}
        }
        last = c;
    }
    line.starts_with('^')
}

/// Writes a path at or above the stand-in home in terms of `~`.
fn with_tilde(path: &str) -> String {
    let rest = path.trim_start_matches("/\u{1}");
    match (path.len() - rest.len()) / 2 {
        0 => path.replace(HOME, "~"),
        depth => format!("~{}{rest}", "/..".repeat((HOME.len() / 2).saturating_sub(depth))),
    }
}
