//! What a command prints, in the few cases where that is known without running it.

use super::field::Field;
use super::programs::{Arguments, Role};
use super::state::ShellState;
use super::syntax::{Node, Piece, RedirectKind, Word, plain};

/// Stands for the shell text by which a tool sets itself up, as in `eval "$(pyenv init -)"`. No variable has this name.
const SET_UP: &str = "set-up";

/// What the table says that this run of a program prints.
pub fn of_program(arguments: &Arguments, args: &[Field]) -> Option<Field> {
    // A program may print its arguments back.
    let is_plain = |arg: &Field| {
        arg.is_literal() && arg.text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./=:,@+".contains(&byte))
    };
    if !arguments.commands.is_empty() || !args.iter().all(is_plain) {
        None
    } else if arguments.is(|entry| &entry.prints_setup) {
        Some(Field::unknown(SET_UP, false))
    } else {
        (arguments.is(|entry| &entry.prints_word) && !arguments.has(Role::Text)).then(|| Field::word("…"))
    }
}

pub fn is_set_up(text: &Field) -> bool {
    !text.is_known() && text.text == Field::unknown(SET_UP, false).text
}

/// The value of a substitution that has just been read. `last` is [`of_program`] for the last program in it.
pub fn of_substitution(body: &Node, last: Option<Field>, state: &ShellState) -> Option<Field> {
    let node = only_command(body);
    if let Some(text) = exactly(node, state) {
        return Some(Field::literal(text.trim_end_matches('\n')));
    }
    match node {
        Node::Simple { words, .. } => match program(words, state)? {
            Some("pwd") if words.len() == 1 => Some(state.directory()),
            _ => last,
        },
        // How scripts find a user's name from a number.
        Node::Pipeline(stages) => {
            let words = |node: &Node| match node {
                Node::Simple { words, .. } => program(words, state).and(literal_words(words)),
                _ => None,
            };
            let stages = stages.iter().map(words).collect::<Option<Vec<_>>>()?;
            let is_lookup = matches!(stages.as_slice(), [getent, cut]
                if matches!(getent.as_slice(), [name, _, _] if name == "getent") && cut == &["cut", "-d:", "-f1"]);
            is_lookup.then(|| Field::word("…"))
        }
        _ => None,
    }
}

/// All that a literal `echo`, or a `cat` of a literal here-document, prints.
pub fn exactly(node: &Node, state: &ShellState) -> Option<String> {
    let Node::Simple { words, redirects } = node else { return None };
    match (program(words, state)??, words.get(1..)?, redirects.as_slice()) {
        ("cat", [], [document]) if document.kind == RedirectKind::Text && document.is_input => text(&document.target),
        ("echo", args, []) => {
            let text = literal_words(args)?.join(" ");
            // Shells differ on its options and escapes.
            (!text.starts_with('-') && !text.contains('\\')).then(|| text + "\n")
        }
        _ => None,
    }
}

/// The command of a text that has only one, or else the whole text.
pub fn only_command(script: &Node) -> &Node {
    match script {
        Node::Script(lines) if lines.len() == 1 => lines.first().unwrap_or(script),
        _ => script,
    }
}

/// The text of words that the shell passes on as they are written.
pub fn literal_words(words: &[Word]) -> Option<Vec<String>> {
    let expands = |piece: &Piece| matches!(piece, Piece::Text { text, quoted: false } if text.contains(['*', '?', '[', '(', '{', '~']));
    words.iter().map(|word| text(word).filter(|_| !word.iter().any(expands))).collect()
}

pub fn text(word: &Word) -> Option<String> {
    word.iter().map(|piece| if let Piece::Text { text, .. } = piece { Some(text.as_str()) } else { None }).collect()
}

/// `None` if a function may run instead. Otherwise the program's name, if it is written plainly.
fn program<'a>(words: &'a [Word], state: &ShellState) -> Option<Option<&'a str>> {
    let name = plain(words.first()?);
    let may_be_function = name.map_or(!state.functions.is_empty(), |name| state.functions.contains_key(name));
    let is_assignment = name.is_some_and(|name| name.contains('=')) && !state.functions.is_empty();
    (!may_be_function && !is_assignment && !state.blind).then_some(name)
}
