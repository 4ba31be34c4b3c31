//! Splits a list of commands into operators, keywords, words and redirections.

use super::grammar::{Entry, Tokens};
use super::{Error, Lexer, MAX_NESTING, Node, Piece, Redirect, RedirectKind, Word};
use super::{is_assignment, leading, plain, split_name, unquoted};

/// The grammar backtracks over each `case`, so its time doubles with each that is nested.
const MAX_NESTED_CASES: usize = 4;
const OPERATORS: [&str; 12] = [";;&", ";;", ";&", ";", "&&", "&", "||", "|&", "|", "(", ")", "\n"];

/// What the next word would be. A keyword is only one in certain positions.
#[derive(Clone, Copy, PartialEq)]
enum Position {
    Command,
    /// After a command's assignments or redirections, before its name.
    Prefix,
    Argument,
    FunctionName,
    ForName,
    ForIn,
    CaseWord,
    CaseIn,
    FirstPattern,
    Pattern,
}

struct List {
    tokens: Tokens,
    position: Position,
    /// The token that ends each open construct.
    closers: Vec<&'static str>,
    /// Here-documents whose bodies start after the next newline.
    documents: Vec<Document>,
    is_substitution: bool,
}

struct Document {
    entry: usize,
    delimiter: String,
    quoted: bool,
    strips_tabs: bool,
}

impl Lexer<'_> {
    /// Reads to the end of the text, or of a substitution and its `)`.
    pub(super) fn commands(&mut self, is_substitution: bool) -> Result<Node, Error> {
        let (tokens, position) = (Tokens::default(), Position::Command);
        let mut list = List { tokens, position, closers: Vec::new(), documents: Vec::new(), is_substitution };
        let (nesting, cases) = (self.nesting, self.cases);
        let result = self.tokens(&mut list);
        self.nesting = nesting;
        self.cases = cases;
        match result {
            // More text cannot mend an error that comes before the unfinished part.
            Err(Error::Incomplete) => Err(list.tokens.parse().err().unwrap_or(Error::Incomplete)),
            Err(error) => Err(error),
            Ok(()) => list.tokens.parse(),
        }
    }

    fn tokens(&mut self, list: &mut List) -> Result<(), Error> {
        loop {
            self.skip_blanks();
            let Some(next) = self.peek() else {
                self.documents(list)?;
                return if list.is_substitution { Err(Error::Incomplete) } else { Ok(()) };
            };
            self.count_parts(1)?;
            if next == '#' {
                self.take_until(|c| c == '\n');
            } else if next == ')' && list.is_substitution && list.closers.is_empty() {
                self.bump();
                return if list.documents.is_empty() { Ok(()) } else { Err(Error::Unsupported) };
            } else if self.redirect(list, None)? || self.arithmetic_command(list)? {
            } else if let Some(operator) = OPERATORS.into_iter().find(|op| op.starts_with(next) && self.eat(op)) {
                self.operator(list, operator)?;
            } else {
                let word =
                    self.word(matches!(list.position, Position::Argument | Position::FirstPattern | Position::Pattern));
                let word = word.inspect_err(|_| list.tokens.entry(Entry::Word(Word::new())))?;
                if !list.documents.is_empty() && word.iter().any(|piece| matches!(piece, Piece::Array(_))) {
                    return Err(Error::Unsupported);
                }
                if !self.numbered_redirect(list, &word)? && !self.keyword(list, &word)? {
                    list.position = position_after(list.position, &word)?;
                    list.tokens.entry(Entry::Word(word));
                }
            }
        }
    }

    fn operator(&mut self, list: &mut List, operator: &'static str) -> Result<(), Error> {
        use Position::*;
        list.position = match (operator, list.position) {
            ("\n", ForIn | CaseIn | FirstPattern) => list.position,
            ("(" | "|", FirstPattern | Pattern) => Pattern,
            (")", Pattern) => Command,
            (_, FirstPattern | Pattern) => return Err(Error::Invalid),
            (";;" | ";&" | ";;&", _) if list.closers.last() == Some(&"esac") => FirstPattern,
            ("(", _) => self.open(list, ")").map(|()| Command)?,
            (")", _) => self.close(list, ")").map(|()| Command)?,
            _ => Command,
        };
        list.tokens.operator(if operator == "|&" { "|" } else { operator });
        if operator == "\n" { self.documents(list) } else { Ok(()) }
    }

    fn keyword(&mut self, list: &mut List, word: &Word) -> Result<bool, Error> {
        use Position::*;
        let Some(text) = plain(word) else { return Ok(false) };
        list.position = match (list.position, text) {
            (Command, "time") => return Ok(self.time()),
            (Command, "[[") if self.is_bash() => {
                list.tokens.entry(Entry::Test(self.test(list.documents.is_empty())?));
                return Ok(true);
            }
            (Command, "select" | "coproc") => return Err(Error::Unsupported),
            (Command, "!" | "then" | "elif" | "else") | (Command | ForIn, "do") => Command,
            (Command, "function") => FunctionName,
            (Command, "{") => self.open(list, "}").map(|()| Command)?,
            (Command, "if") => self.open(list, "fi").map(|()| Command)?,
            (Command, "while" | "until") => self.open(list, "done").map(|()| Command)?,
            (Command, "for") => self.open(list, "done").map(|()| ForName)?,
            (Command, "case") => self.open(list, "esac").map(|()| CaseWord)?,
            (Command, "}" | "fi" | "done") | (Command | FirstPattern, "esac") => {
                self.close(list, text).map(|()| Command)?
            }
            (ForIn, "in") => Argument,
            (CaseIn, "in") => FirstPattern,
            _ => return Ok(false),
        };
        list.tokens.keyword(text);
        Ok(true)
    }

    fn open(&mut self, list: &mut List, closer: &'static str) -> Result<(), Error> {
        list.closers.push(closer);
        self.nesting += 1;
        self.cases += usize::from(closer == "esac");
        if self.nesting > MAX_NESTING || self.cases > MAX_NESTED_CASES { Err(Error::TooDeep) } else { Ok(()) }
    }

    fn close(&mut self, list: &mut List, closer: &str) -> Result<(), Error> {
        if list.closers.pop() != Some(closer) {
            return Err(Error::Unsupported);
        }
        self.nesting -= 1;
        self.cases -= usize::from(closer == "esac");
        Ok(())
    }

    /// Drops the keyword `time`, which changes nothing. With other options, or alone, it is left to be a program.
    fn time(&mut self) -> bool {
        let start = self.rest;
        for option in ["-p ", "-p\t", "-- ", "--\t"] {
            self.skip_blanks();
            self.eat(option);
        }
        self.skip_blanks();
        let is_keyword = self.peek().is_some_and(|next| !"-;&|)\n#\\'\"$".contains(next));
        if !is_keyword {
            self.rest = start;
        }
        is_keyword
    }

    fn arithmetic_command(&mut self, list: &mut List) -> Result<bool, Error> {
        if !self.is_bash() || !matches!(list.position, Position::Command | Position::ForName) {
            return Ok(false);
        }
        let Some(word) = self.arithmetic()? else { return Ok(false) };
        list.tokens.entry(Entry::Test(Node::Test { words: vec![word], arithmetic: true }));
        list.position = Position::Command;
        Ok(true)
    }

    /// The rest of a `[[ … ]]`.
    fn test(&mut self, may_span_lines: bool) -> Result<Node, Error> {
        let (mut words, mut depth) = (Vec::new(), 0_usize);
        loop {
            self.skip_blanks();
            match self.peek() {
                Some('\n') if may_span_lines => drop(self.bump()),
                None | Some(';' | '#' | '\n') => return Err(Error::Unsupported),
                Some(c @ ('(' | ')' | '&' | '|' | '<' | '>')) if !self.at_process() => {
                    depth = (depth + usize::from(c == '(')).saturating_sub(usize::from(c == ')'));
                    self.bump();
                }
                Some(_) => match self.word(true)? {
                    word if plain(&word) == Some("]]") && depth == 0 => break,
                    word => words.push(word),
                },
            }
        }
        let evaluates = |word: &Word| matches!(plain(word), Some("-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge" | "-v"));
        Ok(Node::Test { arithmetic: words.iter().any(evaluates), words })
    }

    /// Reads a redirection if `word` is the `2` of `2>file` or the `{name}` of `{name}>file`.
    fn numbered_redirect(&mut self, list: &mut List, word: &Word) -> Result<bool, Error> {
        let Some(text) = plain(word).filter(|_| matches!(self.peek(), Some('<' | '>'))) else { return Ok(false) };
        let variable = text.strip_prefix('{').filter(|_| text.ends_with('}')).map(split_name);
        let is_variable =
            variable.is_some_and(|(name, rest)| !name.is_empty() && (rest == "}" || rest.starts_with('[')));
        let is_number = text.bytes().all(|b| b.is_ascii_digit()) && text.parse::<i32>().is_ok();
        if is_variable || is_number { self.redirect(list, Some(text)) } else { Ok(false) }
    }

    fn redirect(&mut self, list: &mut List, descriptor: Option<&str>) -> Result<bool, Error> {
        use RedirectKind::*;
        if !matches!(self.peek(), Some('<' | '>' | '&')) || self.at_process() {
            return Ok(false);
        }
        let operators = [
            ("<<<", Text),
            ("<<-", Text),
            ("<<", Text),
            ("<>", ReadWrite),
            ("<&", Duplicate),
            ("<", Read),
            (">>", Write),
            (">|", Write),
            (">&", Duplicate),
            (">", Write),
            ("&>>", Write),
            ("&>", Write),
        ];
        let found = operators.into_iter().find(|(op, _)| (self.is_bash() || !op.starts_with('&')) && self.eat(op));
        let Some((operator, kind)) = found else { return Ok(false) };
        self.skip_blanks();
        let target = match self.peek() {
            Some('#') => Word::new(),
            // After `<&` or `>&`, a `-` is a whole word, whatever follows it.
            Some('-') if kind == Duplicate && self.eat("-") => vec![Piece::Text { text: "-".into(), quoted: false }],
            _ => self.word(false)?,
        };
        if target.is_empty() {
            return Err(Error::Invalid);
        }
        if matches!(operator, "<<" | "<<-") {
            list.documents.push(Document::new(list.tokens.next_entry(), &target, operator == "<<-")?);
        }
        let is_input = descriptor.map_or(operator.starts_with('<'), |number| number.parse() == Ok(0));
        let variable = descriptor.and_then(|text| text.strip_prefix('{')).map(|name| split_name(name).0.to_owned());
        list.tokens.entry(Entry::Redirect(Redirect { kind, is_input, variable, target }));
        if list.position == Position::Command {
            list.position = Position::Prefix;
        }
        Ok(true)
    }

    fn documents(&mut self, list: &mut List) -> Result<(), Error> {
        for document in std::mem::take(&mut list.documents) {
            let text = self.document(&document, list.is_substitution)?;
            let body = match document.quoted {
                true => vec![Piece::Text { text, quoted: true }],
                false => self.within(&text, |lexer| lexer.document_body())?,
            };
            list.tokens.fill(document.entry, body);
        }
        Ok(())
    }

    fn document(&mut self, document: &Document, is_substitution: bool) -> Result<String, Error> {
        let mut body = String::new();
        while !self.rest.is_empty() {
            let (mut line, start) = (String::new(), self.rest);
            loop {
                let part = self.take_until(|c| c == '\n');
                line.push_str(part);
                let is_continued = !document.quoted && (part.len() - part.trim_end_matches('\\').len()) % 2 == 1;
                if self.bump().is_none() || !is_continued {
                    break;
                }
                line.pop();
            }
            let stripped = if document.strips_tabs { line.trim_start_matches('\t') } else { &line };
            if stripped == document.delimiter || line == document.delimiter {
                return Ok(body);
            }
            // Bash lets `EOF)` end both the document and its substitution. Other shells look for a later `EOF`.
            if is_substitution && stripped.strip_prefix(&document.delimiter).is_some_and(|rest| rest.contains(')')) {
                self.retry()?;
                let rest = start.strip_prefix(&document.delimiter).filter(|rest| rest.starts_with(')'));
                self.rest = rest.filter(|rest| !rest.contains(&document.delimiter)).ok_or(Error::Unsupported)?;
                return Ok(body);
            }
            body.push_str(stripped);
            body.push('\n');
        }
        self.open_document.get_or_insert_with(|| document.delimiter.clone());
        Ok(body)
    }
}

fn position_after(position: Position, word: &Word) -> Result<Position, Error> {
    use Position::*;
    Ok(match position {
        Command | Prefix => {
            // Here bash reads `name[` on to its `]`, across blanks, operators and comments.
            let (name, rest) = split_name(leading(word));
            let count = |bracket| unquoted(word).map(|text| text.matches(bracket).count()).sum::<usize>();
            if !name.is_empty() && rest.starts_with('[') && count('[') > count(']') {
                return Err(Error::Unsupported);
            }
            if is_assignment(word) { Prefix } else { Argument }
        }
        Argument | ForIn | CaseIn => Argument,
        FunctionName => Command,
        ForName => ForIn,
        CaseWord => CaseIn,
        FirstPattern | Pattern => Pattern,
    })
}

impl Document {
    fn new(entry: usize, word: &Word, strips_tabs: bool) -> Result<Self, Error> {
        let mut document = Self { entry, delimiter: String::new(), quoted: false, strips_tabs };
        for piece in word {
            let Piece::Text { text, quoted } = piece else { return Err(Error::Unsupported) };
            // Bash marks its own quoting with control characters, and mistakes them in a delimiter.
            if text.contains(|c: char| c.is_ascii_control() && c != '\r' || c == char::REPLACEMENT_CHARACTER) {
                return Err(Error::Unsupported);
            }
            document.delimiter.push_str(text);
            document.quoted |= quoted;
        }
        Ok(document)
    }
}
