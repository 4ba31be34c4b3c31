//! Expands words into fields as bash would, reading the commands inside them on the way.

use std::rc::Rc;

use super::field::{Field, unknown_names};
use super::state::{Input, ShellState};
use super::syntax::{Node, Parameter, Piece, Word, split_name};
use super::{Hint, Limit, Reader, braces, output};

/// About what a field takes in memory, beside its text.
const FIELD_FUEL: usize = 64;

/// The fields of one word so far.
#[derive(Default)]
struct Fields {
    done: Vec<Field>,
    open: Option<Field>,
    /// How much of the open field's text stands for unquoted words that may be empty.
    may_vanish: usize,
    /// No splitting and no globs, as in an assignment.
    is_whole: bool,
}

impl Reader<'_> {
    pub(super) fn expand_all(&mut self, words: &[Word], state: &mut ShellState) -> Result<Vec<Field>, Limit> {
        let mut fields = Vec::new();
        for word in words {
            let alternatives = braces::expand(word);
            for word in alternatives.as_deref().unwrap_or(std::slice::from_ref(word)) {
                self.spend(FIELD_FUEL)?;
                let mut expanded = Fields::default();
                self.pieces(word, &mut expanded, state)?;
                expanded.close();
                fields.append(&mut expanded.done);
            }
        }
        self.has_subscript_code |= fields.iter().any(|field| has_subscript_code(&field.text));
        Ok(fields)
    }

    /// Expands a word to exactly one field.
    pub(super) fn expand_whole(&mut self, word: &[Piece], state: &mut ShellState) -> Result<Field, Limit> {
        let mut expanded = Fields { is_whole: true, ..Fields::default() };
        self.pieces(word, &mut expanded, state)?;
        Ok(expanded.open.unwrap_or_default())
    }

    /// Notes that text is evaluated as arithmetic, which can assign to the variables that it names.
    pub(super) fn evaluate(&mut self, expression: &Field, state: &mut ShellState) {
        self.has_arithmetic = true;
        self.has_subscript_code |= has_subscript_code(&expression.text);
        self.flow.aborts.add(state.clone());
        if ["=", "++", "--"].iter().any(|operator| expression.text.contains(operator)) {
            let names = expression.text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            for name in names.filter(|name| !split_name(name).0.is_empty()) {
                state.forget(name);
            }
        }
    }

    fn pieces(&mut self, word: &[Piece], fields: &mut Fields, state: &mut ShellState) -> Result<(), Limit> {
        for (at, piece) in word.iter().enumerate() {
            self.spend(8)?;
            match piece {
                Piece::Text { text, quoted } => {
                    self.spend(text.len())?;
                    let home = (at == 0 && !quoted).then(|| tilde(text, word.len() == 1, state)).flatten();
                    if let Some((home, _)) = &home {
                        fields.push(home);
                    }
                    fields.text(home.map_or(text.as_str(), |(_, rest)| rest), *quoted);
                }
                Piece::Parameter(parameter) => self.nested(|reader| reader.parameter(parameter, fields, state))?,
                Piece::Substitution { body, quoted } => {
                    let value = self.substitution(body, state)?;
                    fields.value(&value, *quoted, state);
                }
                Piece::Process { body, is_fed } => {
                    let input = if *is_fed { Input::Pipe(Rc::default()) } else { state.input.clone() };
                    let value = self.substitution(body, &ShellState { input, ..state.clone() })?;
                    let file = Field { sources: value.sources.clone(), ..Field::literal("/dev/fd/63") };
                    fields.push(if output::is_set_up(&value) { &value } else { &file });
                }
                Piece::Arithmetic(expression) => {
                    let expression = self.nested(|reader| reader.expand_whole(expression, state))?;
                    self.evaluate(&expression, state);
                    fields.push(&Field::word("…"));
                }
                Piece::Array(words) => {
                    self.nested(|reader| reader.expand_all(words, state))?;
                    fields.push(&Field::unknown("…", false));
                }
                Piece::Unknown { splits } => fields.push(&Field::unknown("…", *splits)),
            }
        }
        Ok(())
    }

    fn substitution(&mut self, body: &Node, state: &ShellState) -> Result<Field, Limit> {
        let inner = ShellState { exits_on_error: false, ..state.clone() };
        self.output = None;
        let sources = self.apart(|reader| reader.walk(body, inner.into()))?.iter().cloned().collect();
        let value = output::of_substitution(body, self.output.take(), state);
        Ok(Field { sources, ..value.unwrap_or_else(|| Field::unknown("…", false)) })
    }

    fn parameter(&mut self, parameter: &Parameter, fields: &mut Fields, state: &mut ShellState) -> Result<(), Limit> {
        let Parameter { name, rest, quoted, .. } = parameter;
        // Whether each element is a word of its own, as in "$@".
        let is_list = name == "@" || literal(rest).is_some_and(|rest| rest == "[@]");
        let Some(values) = self.values(parameter, state)? else {
            let is_number = matches!(name.as_str(), "#" | "?" | "$" | "RANDOM") || parameter.prefix == Some('#');
            // The sandbox's own environment is trusted not to add words. So only one that could vanish shifts others.
            let has_default = literal(rest).and_then(|rest| rest.strip_prefix(":-")).is_some_and(|word| {
                !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"./_".contains(&byte))
            });
            let is_required = matches!(rest.first(), Some(Piece::Text { text, .. }) if text.starts_with(":?"));
            self.checked.extend((has_default || is_required).then(|| name.clone()));
            let is_word = (has_default || is_required || rest.is_empty())
                && parameter.prefix.is_none()
                && !split_name(name).0.is_empty()
                && state.is_ambient(name);
            if is_word {
                let stays = state.is_ambient("IFS") && (!rest.is_empty() || name == "USER");
                fields.value(&Field::word(name), *quoted || stays, state);
            } else {
                fields.push(&Field::unknown(name, !fields.is_whole && (is_list || !(*quoted || is_number))));
            }
            return Ok(());
        };
        let words =
            |value: &Field| if *quoted || fields.is_whole { 1 } else { value.text.split([' ', '\t', '\n']).count() };
        self.spend(
            values.iter().map(|value| value.text.len() + FIELD_FUEL * (value.sources.len() + words(value))).sum(),
        )?;
        if fields.is_whole || (*quoted && !is_list) {
            // "$*" joins with the first character of IFS.
            let is_joined_plainly = values.len() < 2 || state.is_ambient("IFS");
            fields.push(&if is_joined_plainly { Field::join(&values) } else { Field::unknown(name, false) });
            return Ok(());
        }
        for (at, value) in values.iter().enumerate() {
            if at > 0 {
                fields.close();
            }
            fields.value(value, *quoted, state);
        }
        Ok(())
    }

    /// What a parameter expands to, if that is known.
    fn values(&mut self, parameter: &Parameter, state: &mut ShellState) -> Result<Option<Vec<Field>>, Limit> {
        let Parameter { prefix, name, rest, .. } = parameter;
        let (all, position) = match (name.as_str(), name.parse::<usize>()) {
            ("@" | "*", _) => (state.arguments.clone(), None),
            (_, Ok(number)) => (state.arguments.clone().filter(|_| number > 0), Some(number.saturating_sub(1))),
            _ => (state.get(name), Some(0)),
        };
        let element = |at: usize| {
            let all =
                all.as_ref().filter(|all| at == 0 || all.iter().take(at).all(|field| !field.splits && !field.glob))?;
            Some(vec![all.get(at).cloned().unwrap_or_default()])
        };
        let value = position.map_or_else(|| all.as_deref().map(<[Field]>::to_vec), element);
        if prefix.is_none() && rest.is_empty() {
            return Ok(value);
        }

        // The words in `${x:-word}` may or may not be expanded.
        let mut inner = state.clone();
        let operation = self.expand_whole(rest, &mut inner)?;
        state.merge(&inner);
        let text = operation.text.as_str();
        if let (None, Some(subscript)) = (prefix, text.strip_prefix('[').and_then(|text| text.strip_suffix(']'))) {
            match (subscript, subscript.parse::<usize>()) {
                ("@" | "*", _) => return Ok(all.as_deref().map(<[Field]>::to_vec)),
                (_, Ok(at)) if subscript == at.to_string() => return Ok(element(at)),
                _ => {}
            }
        }
        if text.ends_with("@P") {
            let hint = Hint::hides_code("it expands a variable as a prompt");
            self.unreadable(&format!("${{{name}{text}}}"), hint, state)?;
        }
        let has_default = [":-", "-", ":=", "=", ":+", "+"].iter().any(|operator| text.starts_with(operator));
        if *prefix == Some('!') || text.starts_with('[') || (text.starts_with(':') && !has_default) {
            self.evaluate(&operation, state);
        }
        if !has_default {
            self.flow.aborts.add(state.clone());
        }
        // A value that is set and not empty is its own default.
        let is_set =
            |value: &Vec<Field>| value.first().is_some_and(|first| first.is_literal() && !first.text.is_empty());
        let operator = text.strip_prefix(':').unwrap_or(text).chars().next();
        let value =
            value.filter(|value| prefix.is_none() && matches!(operator, Some('-' | '=' | '?')) && is_set(value));
        if value.is_none() && (operator == Some('=') || (text.starts_with('[') && text.contains('='))) {
            state.blind |= prefix.is_some();
            self.has_subscript_code |= has_subscript_code(text);
            self.assign(name, None, state)?;
        }
        Ok(value)
    }
}

impl Fields {
    fn push(&mut self, field: &Field) {
        self.open.get_or_insert_default().push(field);
    }

    fn text(&mut self, text: &str, quoted: bool) {
        let open = self.open.get_or_insert_default();
        let closes_bracket = || text.contains(']') && (text.contains('[') || open.text.contains('['));
        open.glob |= !quoted && !self.is_whole && (text.contains(['*', '?', '(']) || closes_bracket());
        open.text.push_str(text);
    }

    /// Adds the result of an expansion, which unless quoted is split into words.
    fn value(&mut self, value: &Field, quoted: bool, state: &ShellState) {
        if quoted || self.is_whole {
            return self.push(value);
        }
        if value.is_word && state.is_ambient("IFS") && !value.text.contains([' ', '\t', '\n', '*', '?', '[']) {
            self.may_vanish += unknown_names(&value.text).map(|name| name.len() + 3).sum::<usize>();
            return self.push(value);
        }
        let separators = state.get("IFS").and_then(|ifs| ifs.first().filter(|ifs| ifs.is_literal()).cloned());
        let is_blank = |c: char| " \t\n".contains(c);
        // Other separators than blanks have rules of their own, which are not followed.
        let splits_plainly = |ifs: &Field| !value.text.contains(|c| !is_blank(c) && ifs.text.contains(c));
        let Some(separators) = separators.filter(|ifs| ifs.text.len() <= 16 && value.is_known() && splits_plainly(ifs))
        else {
            let unknown_until = value.text.len().max(1);
            return self.push(&Field { splits: true, is_word: false, unknown_until, ..value.clone() });
        };
        for (at, part) in value.text.split(|c| separators.text.contains(c)).enumerate() {
            if at > 0 {
                self.close();
            }
            if !part.is_empty() {
                self.text(part, false);
            }
        }
    }

    fn close(&mut self) {
        let may_vanish = std::mem::take(&mut self.may_vanish);
        self.done.extend(self.open.take().map(|mut field| {
            field.splits |= may_vanish > 0 && may_vanish >= field.text.len();
            field
        }));
    }
}

/// The directory that a leading `~` stands for, and the text after it.
fn tilde<'a>(text: &'a str, is_whole_word: bool, state: &ShellState) -> Option<(Field, &'a str)> {
    let after = text.strip_prefix('~')?;
    let (user, rest) = after.split_at(after.find('/').or(is_whole_word.then_some(after.len()))?);
    let variable =
        |name| state.get(name).and_then(|value| value.first().cloned()).unwrap_or_else(|| Field::unknown(name, false));
    let home = match user {
        "" => variable("HOME"),
        "+" | "0" | "+0" => variable("PWD"),
        "-" => variable("OLDPWD"),
        _ if user.starts_with(|c: char| c.is_ascii_alphabetic()) => Field::literal(state.account.switch(user).home),
        _ => Field::unknown("…", false),
    };
    Some((home, rest))
}

/// The text of a word that has no expansions.
fn literal(word: &[Piece]) -> Option<&str> {
    match word {
        [Piece::Text { text, .. }] => Some(text),
        _ => None,
    }
}

/// Whether text has the like of `a[$(…)]`. The `[` of a test has a space on either side, and a subscript's follows a name.
pub fn has_subscript_code(text: &str) -> bool {
    let (mut last, mut open, mut is_quoted) = (None, 0, false);
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        let follows_name =
            last.map_or(chars.peek() != Some(&' '), |last: char| last.is_alphanumeric() || "_}".contains(last));
        match c {
            '[' if open > 0 || follows_name => open += 1,
            '`' if open > 0 => return true,
            '$' if open > 0 && chars.peek() == Some(&'(') => return true,
            // These can hide the bracket that would end it.
            '"' | '\'' | '\\' | '{' if open > 0 => is_quoted = true,
            ']' if open > 0 && !is_quoted => open -= 1,
            _ => {}
        }
        last = Some(c);
    }
    false
}
