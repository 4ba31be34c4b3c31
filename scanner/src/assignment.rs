//! Values whose name says that they are secret: `DB_PASS=x`, `password: x`, `"api_key": "x"`, `<token>x</token>`.

use std::ops::Range;
use std::sync::LazyLock;

use regex_automata::meta::Regex;

use crate::bytes::{Class, compile, from, is_wordy, part, starts_word};

/// Every name that has a [`Strength`] holds one of these, or `pat` or `pin`.
macro_rules! stems {
    () => {
        "pass|pw|secret|token|key|cred|auth|sig|sid|session|cookie|salt|psk|jwt|bearer"
    };
}

/// A name that may be a secret's, up to the sign that follows it.
pub const NAME: &str = concat!("(?i:", stems!(), r#"|[_.-]pat|[_.-]pin)[\w.-]{0,24}(?:\\*["']\]?)?[ \t]*[:=>]"#);

const NAME_ALPHABET: Class = Class::alphanumeric_and(b"_.-");
const BARE_ALPHABET: Class = Class::alphanumeric_and(b"_.-+/=~!@#%^*?:$");
const SPACE: Class = Class::of(b" \t");
const LONGEST_VALUE: usize = 8 << 10;

/// These also end a longer word, as in `PGPASSWORD`.
const PASSWORDS: &str = "password passwd passphrase passcode sshpass requirepass storepass keypass";
const SECRETS: &str = "secret token apikey accesskey secretkey privatekey authkey credential credentials";
/// With one of these before it, a `key` is a secret.
const KEY_KINDS: &str = "api access private secret account auth license licence master encryption signing client app \
    subscription shared admin service";
const HINTS: &str = "key auth authorization sig signature sid session sessionid jsessionid phpsessid cookie pat pin salt \
    psk jwt bearer cred creds";
/// A name that ends so is about a secret, and does not hold one.
const ABOUT: &str = "file path dir url uri endpoint name names id ids type kind length len size count limit ttl expiry \
    expires lifetime timeout stdin fd env var field header prefix suffix format mode method policy prompt helper command \
    cmd class arn ref version enabled required regex re pattern list index store provider validators hashers usage";
/// Tokens and keys that open nothing.
const HARMLESS: &str = "page next continuation cursor sync csrf xsrf idempotency cache public pub primary foreign sort \
    partition no max min eos bos pad unk sep cls mask ask";
/// What stands in code and examples where a secret would.
const STAND_INS: &str = "none null nil true false undefined str string bytes int bool optional any required yes no \
    redacted password pass passwd pwd secret token bearer basic await new lambda not self this";

/// How surely a name is a secret's.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Strength {
    /// Only with a value that looks generated.
    Hint,
    Secret,
    /// People choose these, so any word can be one.
    Password,
}

pub struct Assignment {
    pub value: Range<usize>,
    strength: Strength,
    /// It is quoted, or written as a shell or a URL would have it. Otherwise it may be an expression.
    is_literal: bool,
    is_closed: bool,
}

/// Whether a variable, option or field of this name is taken to hold a secret.
pub fn is_secret_name(name: &str) -> bool {
    strength(name) >= Some(Strength::Secret)
}

pub fn strength(name: &str) -> Option<Strength> {
    // Most names have no stem, and are spared the lists.
    static STEMS: LazyLock<Regex> = LazyLock::new(|| compile(&[concat!("(?i:", stems!(), "|pat|pin)")]));
    STEMS.is_match(name).then(|| strength_by_words(name))?
}

fn strength_by_words(name: &str) -> Option<Strength> {
    let goes_on = |one: &u8, next: &u8| !(one.is_ascii_lowercase() && next.is_ascii_uppercase());
    let words = name.as_bytes().split(|byte| !byte.is_ascii_alphabetic()).flat_map(|word| word.chunk_by(goes_on));
    let words: Vec<_> = words.map(|word| String::from_utf8_lossy(word).to_ascii_lowercase()).collect();
    let (last, before) = words.split_last()?;
    let ends_in = |list: &str| words.iter().any(|word| list.split(' ').any(|ending| word.ends_with(ending)));
    let is_variable = !name.bytes().any(|byte| byte.is_ascii_lowercase());
    let qualifier = before.last().map_or("", String::as_str);
    let is_vault_id = last == "id" && qualifier == "secret" && is_variable;
    Some(match last.as_str() {
        _ if (has(ABOUT, last) && !is_vault_id) || has(HARMLESS, qualifier) || name == "PWD" => return None,
        _ if ends_in(PASSWORDS) => Strength::Password,
        "pass" | "pwd" | "pw" => Strength::Password,
        _ if ends_in(SECRETS) => Strength::Secret,
        "key" if has(KEY_KINDS, qualifier) => Strength::Secret,
        "key" | "pat" | "auth" | "pin" | "psk" if is_variable && !before.is_empty() => Strength::Secret,
        "authorization" | "bearer" => Strength::Secret,
        _ if has(HINTS, last) || last.ends_with("key") || last.ends_with("pass") => Strength::Hint,
        _ if is_variable && before.iter().any(|word| has("key pass", word)) => Strength::Hint,
        _ => return None,
    })
}

pub fn has(list: &str, word: &str) -> bool {
    !word.is_empty()
        && list.as_bytes().split(|byte| *byte == b' ').any(|known| known.eq_ignore_ascii_case(word.as_bytes()))
}

/// Whether it stands for a secret that is elsewhere: a variable, a template's slot, a mask.
pub fn is_placeholder(value: &[u8]) -> bool {
    matches!(value, [] | [b'$' | b'{' | b'<' | b'[' | b'`', ..] | [b'%', b's' | b'(', ..] | [b'*', b'*', ..])
        || value.starts_with(b"sandgate-placeholder-")
        || (value.len() > 2 && value.iter().all(|byte| b"xX.*".contains(byte)))
        || has(STAND_INS, String::from_utf8_lossy(value).trim_end_matches(['.', ':']))
}

pub fn looks_generated(value: &[u8]) -> bool {
    let has_digit = value.iter().any(u8::is_ascii_digit);
    value.len() >= if has_digit { 8 } else { 12 } && value.iter().any(u8::is_ascii_alphabetic) && !is_wordy(value)
}

impl Assignment {
    /// `hit` is a match of [`NAME`].
    pub fn read(text: &[u8], hit: Range<usize>) -> Option<Self> {
        let near = hit.start.saturating_sub(64);
        let name = near + NAME_ALPHABET.start(from(text, near), hit.start - near)..NAME_ALPHABET.end(text, hit.start);
        let before = part(text, 0..name.start).last();
        // The end of an escape, such as `\n`, `%3D` or a colour's `31m`, is no part of the name.
        let follows_escape =
            |at: &usize| text.get(at - 1).is_some_and(u8::is_ascii_alphanumeric) && starts_word(text, *at);
        let first = (name.start + 1..=hit.start.min(name.start + 5)).rfind(follows_escape).unwrap_or(name.start);
        let spelled = str::from_utf8(part(text, first..name.end)).ok()?;
        let after_sign = match from(text, hit.end - 1) {
            [b'=', b'=', ..] | [b':', b':' | b'/', ..] => return None,
            [b'>', ..] if before != Some(&b'<') => return None,
            [b'=', b'>', ..] | [b':', b'=', ..] => hit.end + 1,
            _ => hit.end,
        };
        // A test's verdict is written so.
        let is_verdict = matches!(spelled, "PASS" | "Pass") && text.get(name.end) == Some(&b':');
        let strength = if is_verdict { Strength::Hint } else { strength(spelled)? };
        let start = SPACE.end(text, after_sign);
        let is_tight = hit.end == name.end + 1 && text.get(name.end) != Some(&b':');
        if is_tight && start > after_sign {
            return None;
        }
        let escapes = Class::of(b"\\").end(text, start);
        let quote = text.get(escapes).filter(|byte| b"\"'".contains(byte));
        let mut start = if quote.is_some() { escapes + 1 } else { start };
        let scheme = Class::alphanumeric_and(b"").end(part(text, 0..text.len().min(start + 8)), start);
        let has_scheme = text.get(scheme) == Some(&b' ')
            && has("bearer basic token apikey bot splunk", &String::from_utf8_lossy(part(text, start..scheme)));
        start = if has_scheme { scheme + 1 } else { start };

        let rest = part(text, start..text.len().min(start + LONGEST_VALUE));
        let length = match quote {
            // The quote closes a text that ends in the name, as a prompt does.
            Some(_) if matches!(rest, [b' ' | b',' | b')' | b';', ..]) => return None,
            Some(quote) => rest.iter().take_while(|byte| ![*quote, b'\n', b'\r', b'\\'].contains(byte)).count(),
            None => rest.iter().take_while(|byte| BARE_ALPHABET.has(**byte) || !byte.is_ascii()).count(),
        };
        let is_expression = quote.is_none() && matches!(rest.get(length), Some(b'(' | b'['));
        let is_in_call = quote.is_none() && (matches!(rest.get(length), Some(b',' | b')')) || before == Some(&b'('));
        (!is_expression).then_some(Self {
            value: start..start + length,
            strength,
            is_literal: quote.is_some() || has_scheme || (is_tight && !is_in_call),
            is_closed: length < rest.len(),
        })
    }

    /// Sure enough to change what an agent reads, which is often source code.
    pub fn is_certain(&self, text: &[u8]) -> bool {
        let value = part(text, self.value.clone());
        let is_chosen = self.strength == Strength::Password
            && self.is_literal
            && value.len() >= 7
            && value.iter().any(u8::is_ascii_digit)
            && value.iter().any(u8::is_ascii_alphabetic);
        let is_generated = looks_generated(value) && (self.is_literal || !value.contains(&b'.'));
        self.strength > Strength::Hint
            && !value.contains(&b' ')
            && !is_placeholder(value)
            && (is_chosen || is_generated)
    }

    /// Likely enough to keep out of a record.
    pub fn is_suspect(&self, text: &[u8]) -> bool {
        let value = part(text, self.value.clone());
        // In code, a secret is most often given another that has a name.
        let is_reference = || value.contains(&b'.') || strength(&String::from_utf8_lossy(value)).is_some();
        !is_placeholder(value)
            && match self.strength {
                _ if looks_generated(value) => !value.contains(&b' ') || self.strength > Strength::Hint,
                Strength::Password => self.is_literal || !is_reference() || value.iter().any(u8::is_ascii_digit),
                Strength::Secret => self.is_literal || (value.len() > 5 && value.iter().any(u8::is_ascii_digit)),
                Strength::Hint => value.len() >= 16 && value.iter().all(u8::is_ascii_alphanumeric),
            }
    }

    /// Its value's start, if the text ends in that. A count, as in a progress line, is not waited for.
    pub fn unfinished(&self, text: &[u8]) -> Option<usize> {
        let value = part(text, self.value.clone());
        let is_count = value.len() < 7 && value.iter().all(u8::is_ascii_digit);
        let is_open = !self.is_closed && !is_count && !value.contains(&b' ');
        (is_open && self.strength > Strength::Hint).then_some(self.value.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_listed_word_lacks_a_stem() {
        for word in [PASSWORDS, SECRETS, HINTS, "pass pwd pw authorization"].iter().flat_map(|list| list.split(' ')) {
            for name in [word.to_owned(), format!("MY_{}", word.to_uppercase())] {
                assert!(strength(&name).is_some() && strength(&name) == strength_by_words(&name), "{name}");
            }
        }
    }
}
