//! Splits one word into its quoted text and expansions.

use std::rc::Rc;

use super::{Error, Lexer, Parameter, Piece, Word, is_assignment, leading, plain, push_text};

#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    None,
    Double,
    /// As in double quotes, but `"` is nothing special: a here-document.
    Document,
}

impl Lexer<'_> {
    /// Reads up to a blank or an operator. With `patterns`, `@(a|b)` and its kin are part of the word.
    pub(super) fn word(&mut self, patterns: bool) -> Result<Word, Error> {
        let (mut word, mut depth) = (Word::new(), 0_usize);
        while let Some(next) = self.peek() {
            let ends_with = |ends: &[char]| {
                word.last_chunk::<1>().and_then(|last| plain(last)).is_some_and(|text| text.ends_with(ends))
            };
            match next {
                '<' | '>' if self.at_process() => {
                    self.bump();
                    self.eat("(");
                    word.push(Piece::Process {
                        body: Rc::new(self.nested(|lexer| lexer.commands(true))?),
                        is_fed: next == '>',
                    });
                }
                '(' if depth == 0 && ends_with(&['=']) && is_assignment(&word) => {
                    word.push(Piece::Array(self.nested(Self::array)?));
                }
                '(' if depth > 0 || (patterns && ends_with(&['@', '!', '?', '+', '*'])) => {
                    depth += 1;
                    self.piece(&mut word, Quoting::None)?;
                }
                ' ' | '\t' | '\n' | ';' | '&' | '|' | '(' | ')' | '<' | '>' if depth == 0 => return Ok(word),
                _ => {
                    depth -= usize::from(next == ')');
                    self.piece(&mut word, Quoting::None)?;
                }
            }
        }
        if depth == 0 { Ok(word) } else { Err(Error::Invalid) }
    }

    pub(super) fn at_process(&mut self) -> bool {
        let start = self.rest;
        let found = self.eat("<(") || self.eat(">(");
        self.rest = start;
        found
    }

    pub(super) fn document_body(&mut self) -> Result<Word, Error> {
        let mut word = Word::new();
        while self.peek().is_some() {
            self.piece(&mut word, Quoting::Document)?;
        }
        Ok(word)
    }

    /// Reads `((…))`. Otherwise, as for `((a) | b)`, reads nothing.
    pub(super) fn arithmetic(&mut self) -> Result<Option<Word>, Error> {
        let start = self.rest;
        if !self.eat("((") {
            return Ok(None);
        }
        let word = self.nested(|lexer| lexer.enclosed(Some('('), ')', Quoting::Document))?;
        if self.eat(")") {
            return Ok(Some(word));
        }
        // Bash reads such text twice, and loses the here-documents in it.
        if start.strip_suffix(self.rest).is_some_and(|text| text.replace("\\\n", "").replace("<<<", "").contains("<<"))
        {
            return Err(Error::Unsupported);
        }
        self.rest = start;
        self.retry().map(|()| None)
    }

    /// Reads one quote, escape or expansion, or some plain text.
    fn piece(&mut self, word: &mut Word, quoting: Quoting) -> Result<(), Error> {
        let (quoted, before) = (quoting != Quoting::None, word.len());
        match self.bump().ok_or(Error::Incomplete)? {
            // Bash keeps or drops a final backslash, by where the text came from.
            '\\' if !quoted && self.rest.is_empty() => return Err(Error::Unsupported),
            '\\' => {
                let is_escaped = |c: char| !quoted || "$`\\".contains(c) || (c == '"' && quoting == Quoting::Double);
                let escaped = if self.rest.starts_with(is_escaped) { self.bump() } else { None };
                push_char(word, escaped.unwrap_or('\\'), true);
            }
            '\'' if !quoted => push_text(word, self.single_quoted()?, true),
            '"' if !quoted => self.double_quoted(word)?,
            '`' => word.push(self.backquoted(quoting)?),
            '$' => self.dollar(word, quoting)?,
            first => {
                push_char(word, first, quoted);
                push_text(word, self.take_until(|c| c.is_ascii() && !c.is_ascii_alphanumeric()), quoted);
            }
        }
        self.count_parts(word.len().saturating_sub(before))
    }

    fn single_quoted(&mut self) -> Result<&str, Error> {
        let text = self.take_until(|c| c == '\'');
        self.bump().map(|_| text).ok_or(Error::Incomplete)
    }

    fn double_quoted(&mut self, word: &mut Word) -> Result<(), Error> {
        // `""` is an empty word, but `"$@"` can be no word at all.
        if self.peek() == Some('"') {
            push_text(word, "", true);
        }
        while !self.eat("\"") {
            self.piece(word, Quoting::Double)?;
        }
        Ok(())
    }

    fn backquoted(&mut self, quoting: Quoting) -> Result<Piece, Error> {
        let mut text = String::new();
        while !self.eat("`") {
            let next = self.bump().ok_or(Error::Incomplete)?;
            let is_escaped = |c: char| "$`\\".contains(c) || (c == '"' && quoting == Quoting::Double);
            text.extend(if next == '\\' && self.rest.starts_with(is_escaped) { self.bump() } else { Some(next) });
        }
        let body = Rc::new(self.within(&text, |lexer| lexer.commands(false))?);
        Ok(Piece::Substitution { body, quoted: quoting != Quoting::None })
    }

    fn dollar(&mut self, word: &mut Word, quoting: Quoting) -> Result<(), Error> {
        let quoted = quoting != Quoting::None;
        if let Some(expression) = self.arithmetic()? {
            word.push(Piece::Arithmetic(expression));
        } else if self.eat("(") {
            word.push(Piece::Substitution { body: Rc::new(self.nested(|lexer| lexer.commands(true))?), quoted });
        } else if self.is_bash() && self.eat("[") {
            word.push(Piece::Arithmetic(self.nested(|lexer| lexer.enclosed(Some('['), ']', Quoting::Document))?));
        } else if self.eat("{") {
            word.push(Piece::Parameter(Rc::new(self.nested(|lexer| lexer.braced(quoted))?)));
        } else if !quoted && self.is_bash() && self.eat("'") {
            push_text(word, &self.ansi_c()?, true);
        } else if !quoted && self.is_bash() && self.eat("\"") {
            self.double_quoted(word)?;
        } else {
            match self.name(false) {
                name if name.is_empty() => push_text(word, "$", quoted),
                name => word.push(Piece::Parameter(Rc::new(Parameter {
                    prefix: None,
                    name,
                    rest: Word::new(),
                    braced: false,
                    quoted,
                }))),
            }
        }
        Ok(())
    }

    /// A variable's name, a number or a special character.
    fn name(&mut self, braced: bool) -> String {
        let continues: fn(char) -> bool = match self.peek() {
            Some('0'..='9') if braced => |c| c.is_ascii_digit(),
            Some(c) if c.is_ascii_digit() || "@*#?-$!".contains(c) => return self.bump().into_iter().collect(),
            _ => |c| c.is_ascii_alphanumeric() || c == '_',
        };
        std::iter::from_fn(|| self.peek().filter(|&c| continues(c)).and_then(|_| self.bump())).collect()
    }

    fn braced(&mut self, quoted: bool) -> Result<Parameter, Error> {
        let mut prefix = ['!', '#'].into_iter().find(|&prefix| self.peek() == Some(prefix) && self.bump().is_some());
        let mut name = self.name(true);
        if name.is_empty() {
            // With no name it is an error, or in bash 5.3 the substitution `${ command; }`.
            name.push(prefix.take().ok_or(Error::Unsupported)?);
        }
        if name == "$" && self.peek() != Some('}') {
            return Err(Error::Unsupported);
        }
        let is_default = [":-", "-", ":=", "=", ":+", "+"].iter().any(|operator| self.rest.starts_with(operator));
        let rest = self.enclosed(None, '}', if is_default && !quoted { Quoting::None } else { Quoting::Document })?;
        Ok(Parameter { prefix, name, rest, braced: true, quoted })
    }

    /// Reads up to and including `close`. Quotes hide `close`, but unless `quoting` is none they hide no substitution.
    fn enclosed(&mut self, open: Option<char>, close: char, quoting: Quoting) -> Result<Word, Error> {
        let (mut word, mut depth) = (Word::new(), 0_usize);
        loop {
            let next = self.peek().ok_or(Error::Incomplete)?;
            if next == close && depth == 0 {
                self.bump();
                return Ok(word);
            }
            depth = depth + usize::from(Some(next) == open) - usize::from(next == close);
            let text = if open.is_none() && self.at_process() {
                return Err(Error::Unsupported);
            } else if quoting != Quoting::None && self.is_bash() && self.eat("$'") {
                self.ansi_c()?
            } else if quoting != Quoting::None && self.eat("'") {
                self.single_quoted()?.to_owned()
            } else {
                self.piece(&mut word, if matches!(next, '"' | '\\') { Quoting::None } else { quoting })?;
                continue;
            };
            // Bash keeps or drops these quotes by operator and version, so the value is not followed.
            word.push(Piece::Unknown { splits: true });
            word.extend(self.within(&text, |lexer| lexer.document_body())?);
        }
    }

    /// The `(…)` of an array's assignment.
    fn array(&mut self) -> Result<Vec<Word>, Error> {
        self.bump();
        let mut words = Vec::new();
        loop {
            match self.peek().ok_or(Error::Incomplete)? {
                ')' if self.eat(")") => return Ok(words),
                ' ' | '\t' | '\n' => drop(self.bump()),
                '#' => drop(self.take_until(|c| c == '\n')),
                _ => match self.word(true)? {
                    word if word.is_empty() => return Err(Error::Unsupported),
                    word if leading(&word).starts_with('[')
                        && !super::unquoted(&word).any(|text| text.contains(']')) =>
                    {
                        return Err(Error::Unsupported);
                    }
                    word => words.push(word),
                },
            }
        }
    }

    /// The rest of a `$'…'`, with its escapes resolved.
    fn ansi_c(&mut self) -> Result<String, Error> {
        let start = self.rest;
        while let next @ ('\0'..='&' | '('..) = self.bump().ok_or(Error::Incomplete)? {
            if next == '\\' {
                self.bump();
            }
        }
        let quoted = start.get(..start.len() - self.rest.len() - 1).unwrap_or("");
        let mut lexer = Lexer { rest: quoted, open_document: None, ..*self };
        let mut bytes = Vec::new();
        while !lexer.rest.is_empty() {
            bytes.extend(lexer.take_until(|c| c == '\\').bytes());
            if lexer.bump().is_some() {
                lexer.escape(&mut bytes);
            }
        }
        // As a C string, it ends at a NUL.
        Ok(String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned())
    }

    fn escape(&mut self, bytes: &mut Vec<u8>) {
        if let Some(value) = self.digits(8, 3) {
            return bytes.push(value as u8);
        }
        let Some(letter) = self.bump() else { return bytes.push(b'\\') };
        let byte = match letter {
            'a' => Some(7),
            'b' => Some(8),
            'e' | 'E' => Some(27),
            'f' => Some(12),
            'n' => Some(10),
            'r' => Some(13),
            't' => Some(9),
            'v' => Some(11),
            '\\' | '\'' | '"' | '?' => Some(u32::from(letter)),
            'c' => self.bump().map(|c| if c == '?' { 127 } else { u32::from(c) & 31 }),
            'x' if self.rest.starts_with('{') => {
                self.bump();
                let value = self.digits(16, usize::MAX).unwrap_or(0);
                self.rest = self.rest.strip_prefix('}').unwrap_or(self.rest);
                Some(value)
            }
            'x' => self.digits(16, 2),
            'u' | 'U' => match self.digits(16, if letter == 'u' { 4 } else { 8 }) {
                // Bash writes nothing for a number too large to encode.
                Some(0x8000_0000..) => return,
                Some(code) => {
                    return bytes
                        .extend(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER).to_string().bytes());
                }
                None => None,
            },
            _ => None,
        };
        match byte {
            Some(byte) => bytes.push(byte as u8),
            None => bytes.extend(format!("\\{letter}").bytes()),
        }
    }

    fn digits(&mut self, radix: u32, most: usize) -> Option<u32> {
        let digits = std::iter::from_fn(|| {
            let digit = self.rest.chars().next()?.to_digit(radix)?;
            self.bump().map(|_| digit)
        });
        digits.take(most).reduce(|value, digit| value.wrapping_mul(radix).wrapping_add(digit))
    }
}

fn push_char(word: &mut Word, c: char, quoted: bool) {
    push_text(word, c.encode_utf8(&mut [0; 4]), quoted);
}
