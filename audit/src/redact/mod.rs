//! Takes secrets out of a record before it is stored. The scanner says what may be one, and `mask` what may be hidden.

mod mask;

use std::ops::Range;
use std::sync::Arc;

use sandgate_guard_protocol::{Event, Program, Request};
use sandgate_policies::{Command, Exec, Operation};
use sandgate_scanner::{Kinds, Scanner, is_secret_name};

use self::mask::Masks;
pub use self::mask::may_mask_value;
use crate::record::DecisionRecord;

/// A plain word to a shell, so that a redacted line can still be read and decided again.
pub const MASK: &str = "REDACTED";
const SUMMARY_BYTES: usize = 1_000;

#[derive(Clone)]
pub struct Redactor {
    scanner: Arc<Scanner>,
    shows_lengths: bool,
}

/// The redaction of one record. What is masked in its command may also be quoted in its reason, or be part of a host.
struct Pass<'a> {
    redactor: &'a Redactor,
    /// The values of its variables that have a secret's name.
    known: Vec<String>,
    masked: Vec<String>,
}

impl Redactor {
    /// The known shapes, and `extra` regular expressions.
    pub fn new(extra: &[String]) -> Result<Self, sandgate_scanner::Error> {
        let mut scanner = Scanner::default();
        extra.iter().try_for_each(|pattern| scanner.add_pattern("secret", pattern))?;
        Ok(Self { scanner: Arc::new(scanner), shows_lengths: false })
    }

    /// The same for a person who decides on the call. A mask then says how much it hides, as in `[REDACTED:16]`.
    pub fn showing_lengths(&self) -> Self {
        Self { shows_lengths: true, ..self.clone() }
    }

    pub fn redact(&self, text: &mut String) {
        self.apply(&Masks::of(text, self.scanner.suspects(text)), text);
    }

    /// The parts of a text that [`Self::redact`] would mask, with each of `values` too. They are in order.
    pub(crate) fn parts(&self, text: &str, values: &[String]) -> Vec<Range<usize>> {
        let mut spans = self.scanner.suspects(text);
        spans = Masks::of(text, spans).into_parts();
        spans.extend(values.iter().flat_map(|value| mask::occurrences(text, value)));
        mask::merged(spans)
    }

    /// The value of one of a command's variables, as it may be shown. What the command runs of it is not masked.
    pub fn variable(&self, exec: &Exec, name: &str) -> Option<String> {
        let mut value = exec.env.get(name)?.clone();
        let assigned = format!("{name}={value}");
        let is_secret =
            is_secret_name(name) || self.scanner.suspects(&assigned).iter().any(|it| it.start == name.len() + 1);
        let spans = if is_secret { Vec::from_iter(Some(0..value.len())) } else { self.scanner.suspects(&value) };
        let mut masks = Masks::of(&value, spans);
        masks.spare_programs(&value, exec, |masked| {
            let mut exec = exec.clone();
            exec.env.insert(name.to_owned(), masked);
            exec
        });
        self.apply(&masks, &mut value);
        Some(value)
    }

    pub fn decision(&self, record: &mut DecisionRecord) {
        let mut pass = Pass { redactor: self, known: Vec::new(), masked: Vec::new() };
        let mut is_summed_up = false;
        if let Some(question) = &mut record.question {
            is_summed_up = record.summary == Operation::summary_of(&question.operations);
            question.operations.iter_mut().for_each(|operation| pass.learn(operation));
            for operation in &mut question.operations {
                pass.operation(operation, &question.answers);
            }
            question.answers.clear();
            if is_summed_up {
                record.summary = Operation::summary_of(&question.operations);
            }
            if let Some(sandbox) = question.sandbox.as_mut().filter(|sandbox| !sandbox.tags.is_empty()) {
                for (name, value) in &mut Arc::make_mut(sandbox).tags {
                    if is_secret_name(name) { *value = MASK.into() } else { pass.quotation(value) }
                }
            }
        }
        if !is_summed_up {
            pass.quotation(&mut record.summary);
        }
        // Cut only after redacting: half a key no longer has its shape.
        if record.summary.len() > SUMMARY_BYTES {
            record.summary.truncate(record.summary.floor_char_boundary(SUMMARY_BYTES));
            record.summary.push('…');
        }
        record.reason.iter_mut().chain(&mut record.hosts).for_each(|text| pass.quotation(text));
        for event in record.activity.iter_mut().flat_map(|activity| &mut activity.events) {
            match event {
                Event::Started { path, arguments, .. } => pass.arguments(path, arguments),
                Event::Written { path: text, .. }
                | Event::Deleted { path: text, .. }
                | Event::Hashed { path: text, .. }
                | Event::Closed { what: text, .. } => pass.path(text),
            }
        }
    }

    fn apply(&self, masks: &Masks, text: &mut String) {
        if !masks.is_empty() {
            *text = masks.applied(text, self.shows_lengths);
        }
    }
}

impl Pass<'_> {
    fn learn(&mut self, operation: &mut Operation) {
        match operation {
            Operation::Runtime(Request::Exec { program, .. } | Request::File { by: program, .. }) => {
                self.known.append(&mut program.secrets);
            }
            Operation::Exec(exec) => {
                self.known.extend(exec.env.iter().filter(|(name, _)| is_secret_name(name)).map(|(_, it)| it.clone()));
            }
            _ => return,
        }
        self.known.retain(|value| may_mask_value(value));
        self.known.sort_unstable();
        self.known.dedup();
    }

    fn operation(&mut self, operation: &mut Operation, answers: &[String]) {
        match operation {
            Operation::Exec(exec) => {
                match &mut exec.command {
                    Command::Line(text) | Command::Opaque(text) if answers.contains(text) => {
                        // A refusal may quote a part of it.
                        self.masked
                            .extend(Masks::of(text, Masks::whole(text).into_parts()).hidden(text).map(String::from));
                        let masks = Masks::whole(text);
                        self.apply(&masks, text);
                    }
                    _ => self.command(exec),
                }
                exec.env.values_mut().for_each(|value| *value = MASK.into());
            }
            Operation::RunCode { code: text, .. } | Operation::ManageProvider { route: text, .. } => self.text(text),
            Operation::File { path, .. } => self.path(path),
            Operation::Disclose(disclose) => self.path(&mut disclose.path),
            Operation::Connect(connect) => {
                self.path(&mut connect.host);
                connect.path.iter_mut().for_each(|path| self.text(path));
            }
            Operation::CreateSandbox(create) => self.text(&mut create.template),
            Operation::Runtime(Request::Exec { program, cwd: path, .. } | Request::File { by: program, path, .. }) => {
                self.path(path);
                let Program { paths, arguments, .. } = program;
                self.arguments(paths.first().map_or("", String::as_str), arguments);
            }
            _ => {}
        }
    }

    fn arguments(&mut self, program: &str, arguments: &mut Vec<String>) {
        let argv = std::iter::once(program.to_owned()).chain(std::mem::take(arguments));
        let mut exec = Exec::new(Command::Argv(argv.collect()));
        self.command(&mut exec);
        if let Command::Argv(argv) = exec.command {
            arguments.extend(argv.into_iter().skip(1));
        }
    }

    fn command(&mut self, exec: &mut Exec) {
        // Some secrets are known by the argument before them, so arguments are read as one line. No NUL is in any.
        let (text, line) = match &exec.command {
            Command::Line(text) | Command::Opaque(text) => (text.clone(), None),
            Command::Argv(argv) => {
                let quoted: Vec<_> = argv.iter().map(|word| format!("'{}'", word.replace('\'', "\""))).collect();
                (argv.iter().map(|word| format!("\0{word}\0")).collect::<Vec<_>>().join(" "), Some(quoted.join(" ")))
            }
        };
        let mut spans = self.redactor.scanner.suspects(line.as_ref().unwrap_or(&text));
        if let (Command::Argv(argv), false) = (&exec.command, line.is_none() || !text.contains('\'')) {
            // An argument's own quotes were changed in that line.
            let mut at = 1;
            for word in argv {
                spans.extend(self.redactor.scanner.suspects(word).into_iter().map(|it| at + it.start..at + it.end));
                at += word.len() + 3;
            }
        }
        let spelled = self.spelled(&text);
        if spans.is_empty() && spelled.is_empty() {
            return;
        }
        let invocations = if spelled.is_empty() { Vec::new() } else { exec.invocations() };
        let is_subcommand = |word: &str| {
            word.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-')
                && invocations.iter().any(|it| it.subcommand == word && !["echo", "printf"].contains(&&*it.program))
        };
        spans.extend(spelled.into_iter().filter(|span| !text.get(span.clone()).is_some_and(is_subcommand)));

        let form = exec.command.clone();
        let rebuild = |text: String| match &form {
            Command::Line(_) => Command::Line(text),
            Command::Opaque(_) => Command::Opaque(text),
            Command::Argv(_) => Command::Argv(text.split('\0').skip(1).step_by(2).map(String::from).collect()),
        };
        let mut masks = Masks::of(&text, spans);
        masks.spare_programs(&text, exec, |masked| Exec { command: rebuild(masked), ..exec.clone() });
        let mut text = text;
        self.apply(&masks, &mut text);
        exec.command = rebuild(text);
    }

    fn text(&mut self, text: &mut String) {
        let spans = [self.redactor.scanner.suspects(text), self.spelled(text)].concat();
        self.apply(&Masks::of(text, spans), text);
    }

    /// A build writes thousands of these, and none has options.
    fn path(&mut self, text: &mut String) {
        let found = self.redactor.scanner.find(text.as_bytes(), Kinds::ALL).into_iter().map(|finding| finding.span);
        let spans = found.chain(self.spelled(text)).collect();
        self.apply(&Masks::of(text, spans), text);
    }

    /// A text that may quote the command: in another case, as a host is, or cut short.
    fn quotation(&mut self, text: &mut String) {
        let (lowercase, mut spans) = (text.to_ascii_lowercase(), self.redactor.scanner.suspects(text));
        for secret in self.masked.iter().map(|secret| secret.to_ascii_lowercase()) {
            let is_whole = |span: &Range<usize>| secret.len() >= 6 || mask::is_whole_word(&lowercase, span);
            spans.extend(mask::occurrences(&lowercase, &secret).filter(is_whole));
            for (end, _) in lowercase.match_indices('…') {
                let starts = (end.saturating_sub(secret.len())..end.saturating_sub(3)).map(|start| start..end);
                spans.extend(
                    starts.into_iter().find(|it| lowercase.get(it.clone()).is_some_and(|it| secret.starts_with(it))),
                );
            }
        }
        self.redactor.apply(&Masks::of(text, spans), text);
    }

    /// Where the text spells out the value of a secret variable.
    fn spelled(&self, text: &str) -> Vec<Range<usize>> {
        let spans = self.known.iter().flat_map(|value| mask::occurrences(text, value));
        spans.filter(|span| mask::is_argument(text, span)).collect()
    }

    fn apply(&mut self, masks: &Masks, text: &mut String) {
        // A reason quotes one command, so a few are enough.
        let room = 256_usize.saturating_sub(self.masked.len());
        self.masked.extend(masks.hidden(text).take(room).map(String::from));
        self.redactor.apply(masks, text);
    }
}
