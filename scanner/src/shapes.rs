//! One pass over a text for all that a fixed start gives away. Each hit is then looked at more closely.

use std::ops::Range;
use std::sync::LazyLock;

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

use crate::assignment::{self, Assignment};
use crate::bytes::{Class, compile, from, is_wordy, part, starts_word};
use crate::partial::Partial;
use crate::starts::Starts;
use crate::tokens::{self, PLAIN_ALPHABET, WIDE_ALPHABET};
use crate::{Finding, Kind, Kinds, numbers, private_key};

#[derive(Clone, Copy)]
enum Shape {
    PlainToken,
    WideToken,
    Landmark,
    Webhook,
    PrivateKey,
    UrlPassword,
    BankAccount,
    Assignment,
    /// The start of a JWT that goes nowhere. It is read once, and not again from each such start inside it.
    DeadEnd,
}

const URL_USER: &str = r#"://[^/\s:@'"\\]*:"#;
const URL_PASSWORD: &str = r#"[^/\s'"\\]"#;

static SHAPES: LazyLock<(Vec<Shape>, Regex, Starts)> = LazyLock::new(|| {
    let shapes = [
        (Shape::PlainToken, tokens::PLAIN.join("|")),
        (Shape::WideToken, tokens::WIDE.join("|")),
        (Shape::Landmark, tokens::LANDMARKS.into()),
        (Shape::Webhook, tokens::WEBHOOK.into()),
        (Shape::PrivateKey, private_key::HEADER.into()),
        (Shape::UrlPassword, format!("{URL_USER}{URL_PASSWORD}+@")),
        (Shape::BankAccount, numbers::iban_start()),
        (Shape::Assignment, assignment::NAME.into()),
        (Shape::DeadEnd, r"eyJ[\w-]{64,}".into()),
    ];
    let patterns: Vec<_> = shapes.iter().map(|(_, pattern)| pattern.as_str()).collect();
    (shapes.iter().map(|(shape, _)| *shape).collect(), compile(&patterns), Starts::of(&patterns))
});

/// Calls `each` with every hit. It returns where the search goes on.
fn hits(text: &[u8], mut each: impl FnMut(Shape, Range<usize>) -> usize) {
    let ((shapes, regex, starts), mut at) = (&*SHAPES, 0);
    while let Some(start) = starts.next(text, at) {
        let hit = regex.search_half(&Input::new(text).range(start..).anchored(Anchored::Yes));
        let next = hit.and_then(|hit| Some(each(*shapes.get(hit.pattern().as_usize())?, start..hit.offset())));
        at = next.unwrap_or(0).max(start + 1);
    }
}

/// The token that a landmark is part of.
fn around(text: &[u8], landmark: usize) -> Option<Range<usize>> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| compile(&[&tokens::UNMARKED.join("|")]));
    let starts = (landmark.saturating_sub(tokens::LANDMARK_AFTER)..=landmark).filter(|at| starts_word(text, *at));
    let mut tokens = starts.filter_map(|at| TOKEN.search(&Input::new(text).range(at..).anchored(Anchored::Yes)));
    tokens.find(|token| token.end() > landmark).map(|token| token.range())
}

pub fn find(text: &[u8], found: &mut Vec<Finding>) {
    let mut read_to = 0;
    hits(text, |shape, hit| {
        let (shape, hit) = match shape {
            Shape::Landmark => around(text, hit.start).map_or((shape, hit), |token| (Shape::WideToken, token)),
            _ => (shape, hit),
        };
        let mut secret = |span: Range<usize>| {
            found.push(Finding { kind: Kind::SECRET, span: span.clone(), anchor: hit.start });
            span.end
        };
        match shape {
            Shape::PlainToken | Shape::WideToken | Shape::BankAccount if !starts_word(text, hit.start) => 0,
            Shape::PlainToken | Shape::WideToken => {
                let alphabet = if matches!(shape, Shape::PlainToken) { &PLAIN_ALPHABET } else { &WIDE_ALPHABET };
                let end = alphabet.end(text, hit.end);
                let end = end - usize::from(end > hit.end && text.get(end - 1) == Some(&b'.'));
                if is_name(part(text, hit.start..end)) { end } else { secret(hit.start..end) }
            }
            Shape::Landmark => 0,
            Shape::DeadEnd => hit.end,
            Shape::Webhook => match WIDE_ALPHABET.end(text, hit.end) {
                end if end - hit.end >= 20 => secret(hit.end..end),
                _ => hit.end,
            },
            Shape::UrlPassword => {
                let user = from(text, hit.start + 3).iter().take_while(|byte| **byte != b':').count();
                let password = hit.start + user + 4..hit.end - 1;
                if assignment::is_placeholder(part(text, password.clone())) { 0 } else { secret(password) }
            }
            Shape::PrivateKey => private_key::read(text, hit, found),
            Shape::BankAccount => {
                found.extend(numbers::iban(text, hit.start).map(|span| Finding::new(Kind::BANK_ACCOUNT, span)));
                hit.end
            }
            // A long value is not read again for each name that is inside it.
            Shape::Assignment if hit.end + 256 < read_to => 0,
            Shape::Assignment => {
                if let Some(assigned) = Assignment::read(text, hit.clone()) {
                    read_to = assigned.value.end;
                    if assigned.is_certain(text) {
                        secret(assigned.value);
                    }
                }
                0
            }
        }
    });
}

/// Whether what starts like a token is a name in code, such as `npm_config_global_prefix`.
fn is_name(token: &[u8]) -> bool {
    let words = || token.split(|byte| b"_-".contains(byte));
    let is_number = |word: &[u8]| word.len() > 5 && word.iter().all(u8::is_ascii_digit);
    words().count() > 2 && words().all(|word| word.len() < 16 && !is_number(word)) && is_wordy(token)
}

/// Where a secret may have begun that the text ends in. What leads up to one, such as a prompt, is not part of it.
pub fn unfinished(text: &[u8], wanted: Kinds) -> Option<usize> {
    let mut starts = vec![numbers::unfinished(text, wanted)];
    if wanted.contains(Kind::PRIVATE_KEY) {
        starts.push(private_key::unfinished(text));
    }
    if wanted.contains(Kind::SECRET) {
        starts.extend([unfinished_token(text), unfinished_url(text)]);
        hits(text, |shape, hit| {
            if matches!(shape, Shape::Assignment) {
                starts.push(Assignment::read(text, hit).and_then(|assigned| assigned.unfinished(text)));
            }
            0
        });
    }
    starts.into_iter().flatten().min()
}

fn unfinished_token(text: &[u8]) -> Option<usize> {
    static TOKEN: LazyLock<Option<Partial>> = LazyLock::new(|| {
        let (plain, wide) = (tokens::PLAIN.join("|"), tokens::WIDE.join("|"));
        Partial::new(&format!(r"(?:{plain})[\w-]*|(?:{wide})[\w.+/=~-]*"), false).ok()
    });
    // No token has its whole prefix, and more than a character or two of its secret, in fewer bytes.
    let start = TOKEN.as_ref()?.start(text, 5, |at| starts_word(text, at))?;
    // Many prefixes start like a word, so one counts only once it has more than lowercase letters.
    from(text, start).iter().any(|byte| !byte.is_ascii_lowercase()).then_some(start)
}

fn unfinished_url(text: &[u8]) -> Option<usize> {
    const DIGIT: Class = Class::of(b"0123456789");
    static URL: LazyLock<Regex> =
        LazyLock::new(|| compile(&[&format!(r"(?:{URL_USER}({URL_PASSWORD}+)|{}([\w/-]+))\z", tokens::WEBHOOK)]));
    let groups = URL.captures_iter(text).next()?;
    let start = groups.iter().skip(1).flatten().next()?.start;
    // Digits alone are a port.
    (DIGIT.end(text, start) < text.len()).then_some(start)
}
