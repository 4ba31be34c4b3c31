//! Shell text as a tree.
//!
//! The grammar is brush-parser's. Its tokenizer and word parser are not used, because they recurse without limit, take
//! exponential time on nested expansions, and end some quotes and substitutions where bash does not. So `tokens` and
//! `words` find where each word ends, in one pass, and `grammar` hands the result to brush-parser.

mod grammar;
mod tokens;
mod words;

use std::rc::Rc;

/// How deep quotes, substitutions and compound commands may nest in one text.
const MAX_NESTING: usize = 32;
const MAX_RETRIES: usize = 16;
/// Operators, words, and the quotes and expansions in words, each of which takes some hundreds of bytes to read.
const MAX_PARTS: usize = 2 * super::MAX_WORDS;

#[derive(Debug)]
pub enum Node {
    Simple {
        words: Vec<Word>,
        redirects: Vec<Redirect>,
    },
    /// The lines of a whole text. An error in one makes the shell go on with the next.
    Script(Vec<Node>),
    Sequence(Vec<Node>),
    /// Each later command runs if the status so far is success (`true`, for `&&`) or failure.
    AndOr(Box<Node>, Vec<(bool, Node)>),
    Not(Box<Node>),
    Pipeline(Vec<Node>),
    Subshell(Box<Node>),
    If {
        arms: Vec<(Node, Node)>,
        otherwise: Box<Node>,
    },
    Case {
        words: Vec<Word>,
        bodies: Vec<Node>,
    },
    Loop {
        test: Box<Node>,
        body: Box<Node>,
    },
    For {
        name: String,
        values: Option<Vec<Word>>,
        body: Box<Node>,
    },
    Function {
        name: String,
        body: Rc<Node>,
    },
    /// `[[ … ]]` or `(( … ))`: words are expanded, and no program runs.
    Test {
        words: Vec<Word>,
        arithmetic: bool,
    },
    Redirected(Box<Node>, Vec<Redirect>),
}

pub type Word = Vec<Piece>;

#[derive(Clone, Debug)]
pub enum Piece {
    Text {
        text: String,
        quoted: bool,
    },
    Parameter(Rc<Parameter>),
    Substitution {
        body: Rc<Node>,
        quoted: bool,
    },
    /// `<(…)`, or if `is_fed`, `>(…)`.
    Process {
        body: Rc<Node>,
        is_fed: bool,
    },
    Arithmetic(Word),
    Array(Vec<Word>),
    /// Text that brace expansion makes and that is not followed.
    Unknown {
        splits: bool,
    },
}

/// `$name`, or `${` `prefix` `name` `rest` `}`.
#[derive(Debug)]
pub struct Parameter {
    pub prefix: Option<char>,
    pub name: String,
    pub rest: Word,
    pub braced: bool,
    pub quoted: bool,
}

#[derive(Debug)]
pub struct Redirect {
    pub kind: RedirectKind,
    /// It replaces standard input.
    pub is_input: bool,
    /// The `name` of `{name}>file`.
    pub variable: Option<String>,
    pub target: Word,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RedirectKind {
    Read,
    Write,
    ReadWrite,
    Duplicate,
    /// A here-document or here-string.
    Text,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Bash,
    /// Without `$'…'`, `((…))`, `[[…]]` and `&>`, which dash reads as other things.
    Posix,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Error {
    /// More text could complete it.
    Incomplete,
    Invalid,
    /// Bash may run it, but it is not read here.
    Unsupported,
    TooDeep,
    TooLong,
}

pub struct Parsed {
    pub script: Node,
    /// The delimiter that a here-document still lacked when the text ended.
    pub open_document: Option<String>,
    /// The text ends in a line continuation.
    pub is_continued: bool,
}

pub fn parse(text: &str, dialect: Dialect) -> Result<Parsed, Error> {
    let mut lexer = Lexer {
        rest: text,
        dialect,
        nesting: 0,
        cases: 0,
        retries: 0,
        parts: 0,
        open_document: None,
        is_continued: false,
    };
    let script = lexer.commands(false)?;
    Ok(Parsed { script, open_document: lexer.open_document, is_continued: lexer.is_continued })
}

/// The text of a word that has no quotes or expansions.
pub fn plain(word: &[Piece]) -> Option<&str> {
    match word {
        [Piece::Text { text, quoted: false }] => Some(text),
        _ => None,
    }
}

/// The unquoted text that a word starts with.
pub fn leading(word: &[Piece]) -> &str {
    word.get(..1).and_then(plain).unwrap_or("")
}

/// Splits off the variable name that `text` starts with, which may be empty.
pub fn split_name(text: &str) -> (&str, &str) {
    let starts_well = !text.starts_with(|c: char| c.is_ascii_digit());
    let end = text.find(|c: char| !(starts_well && (c.is_ascii_alphanumeric() || c == '_')));
    text.split_at(end.unwrap_or(text.len()))
}

/// Whether a word has the form `name=…`, `name+=…` or `name[…]=…`.
pub fn is_assignment(word: &[Piece]) -> bool {
    let (name, rest) = split_name(leading(word));
    let has_equals = || unquoted(word).any(|text| text.contains("]=") || text.contains("]+="));
    !name.is_empty() && (rest.starts_with('=') || rest.starts_with("+=") || (rest.starts_with('[') && has_equals()))
}

fn unquoted(word: &[Piece]) -> impl Iterator<Item = &str> {
    word.chunks(1).filter_map(plain)
}

pub fn push_text(word: &mut Word, more: &str, is_quoted: bool) {
    match word.last_mut() {
        Some(Piece::Text { text, quoted }) if *quoted == is_quoted => text.push_str(more),
        _ => word.push(Piece::Text { text: more.into(), quoted: is_quoted }),
    }
}

struct Lexer<'a> {
    rest: &'a str,
    dialect: Dialect,
    nesting: usize,
    /// How many `case` commands are open.
    cases: usize,
    /// How often text had to be read twice, as when a `((` turns out to be two parentheses.
    retries: usize,
    parts: usize,
    open_document: Option<String>,
    is_continued: bool,
}

impl<'a> Lexer<'a> {
    /// The next character, once any line continuations are dropped.
    fn peek(&mut self) -> Option<char> {
        while let Some(rest) = self.rest.strip_prefix("\\\n") {
            self.rest = rest;
            self.is_continued = rest.is_empty();
        }
        self.rest.chars().next()
    }

    /// Takes the next character as it stands.
    fn bump(&mut self) -> Option<char> {
        let mut chars = self.rest.chars();
        let next = chars.next();
        self.rest = chars.as_str();
        next
    }

    fn eat(&mut self, expected: &str) -> bool {
        self.peek();
        let start = self.rest;
        let found = expected.chars().all(|c| self.peek() == Some(c) && self.bump().is_some());
        if !found {
            self.rest = start;
        }
        found
    }

    /// Takes text as it stands, up to where `stops` holds.
    fn take_until(&mut self, stops: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(stops).unwrap_or(self.rest.len()));
        taken
    }

    fn skip_blanks(&mut self) {
        while matches!(self.peek(), Some(' ' | '\t')) {
            self.bump();
        }
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        if self.nesting >= MAX_NESTING {
            return Err(Error::TooDeep);
        }
        self.nesting += 1;
        let result = read(self);
        self.nesting -= 1;
        result
    }

    /// Reads text that has been cut out of this one, such as a here-document's body.
    fn within<T>(&mut self, text: &str, read: impl FnOnce(&mut Lexer) -> Result<T, Error>) -> Result<T, Error> {
        let mut inner = Lexer { rest: text, open_document: None, ..*self };
        let result = inner.nested(read);
        (self.retries, self.parts) = (inner.retries, inner.parts);
        // The shell finds such errors only as it runs, and carries on after them.
        result
            .map_err(|error| if matches!(error, Error::TooDeep | Error::TooLong) { error } else { Error::Unsupported })
    }

    fn count_parts(&mut self, more: usize) -> Result<(), Error> {
        self.parts += more;
        if self.parts > MAX_PARTS { Err(Error::TooLong) } else { Ok(()) }
    }

    fn retry(&mut self) -> Result<(), Error> {
        self.retries += 1;
        if self.retries > MAX_RETRIES { Err(Error::TooDeep) } else { Ok(()) }
    }

    fn is_bash(&self) -> bool {
        self.dialect == Dialect::Bash
    }
}
