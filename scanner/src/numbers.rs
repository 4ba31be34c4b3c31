//! Card numbers, by their issuer's range and Luhn's checksum, and IBANs, by their country's length and ISO 7064.

use std::ops::Range;
use std::sync::LazyLock;

use crate::bytes::{Class, from, part, starts_word};
use crate::partial::Partial;
use crate::{Finding, Kind, Kinds};

const DIGIT: Class = Class::of(b"0123456789");
const GROUPED: Class = Class::of(b"0123456789 -");

/// Each country, and the length of its IBANs.
const COUNTRIES: &str = "AD24 AE23 AL28 AT20 AZ28 BA20 BE16 BG22 BH22 BR29 BY28 CH21 CR22 CY28 CZ24 DE22 DK18 DO28 EE20 \
    EG29 ES24 FI18 FO18 FR27 GB22 GE22 GI23 GL18 GR27 GT28 HR21 HU28 IE22 IL23 IQ23 IS26 IT27 JO30 KW30 KZ20 LB28 LC32 \
    LI21 LT20 LU20 LV21 MC27 MD24 ME22 MK19 MR27 MT31 MU30 NL18 NO15 PK24 PL28 PS29 PT25 QA29 RO24 RS22 SA24 SC31 SE24 \
    SI19 SK24 SM27 ST25 SV28 TL23 TN24 TR26 UA29 VA22 VG24 XK20";

pub fn find_cards(text: &[u8], found: &mut Vec<Finding>) {
    let mut at = 0;
    while let Some(run) = GROUPED.next_run(text, at, 14) {
        at = run.start;
        while let Some(group) = DIGIT.next_run(part(text, 0..run.end), at, 4) {
            let card = card(text, group.clone());
            at = card.as_ref().map_or(group.end, |card| card.end);
            found.extend(card.map(|span| Finding::new(Kind::CARD_NUMBER, span)));
        }
        at = run.end;
    }
}

/// The card number that starts with this group of digits, written whole or in its usual groups.
fn card(text: &[u8], first: Range<usize>) -> Option<Range<usize>> {
    if !matches!(first.len(), 4 | 14..=19) || !matches!(text.get(first.start), Some(b'2'..=b'6')) {
        return None;
    }
    let layouts: &[&[usize]] = if first.len() == 4 { &[&[4, 4, 4], &[6, 5], &[6, 4]] } else { &[&[]] };
    let sign = text.get(first.end);
    let next_group = |at: usize, length: &usize| {
        let is_joined = text.get(at) == sign && matches!(sign, Some(b' ' | b'-'));
        (is_joined && DIGIT.end(text, at + 1) == at + 1 + length).then_some(at + 1 + length)
    };
    let end = layouts.iter().find_map(|groups| groups.iter().try_fold(first.end, next_group))?;
    // A fraction, or a part of a longer id, is no card number.
    let is_inside = matches!(part(text, 0..first.start), [.., b'0'..=b'9', b'.' | b'-'])
        || matches!(from(text, end), [b'.' | b'-', b'0'..=b'9', ..])
        || text.get(end).is_some_and(u8::is_ascii_alphabetic)
        || !starts_word(text, first.start);
    if is_inside {
        return None;
    }
    let digits = || part(text, first.start..end).iter().filter(|it| it.is_ascii_digit()).map(|it| u32::from(it - b'0'));
    let is_issued = match (digits().take(4).fold(0, |number, digit| 10 * number + digit), digits().count()) {
        // Visa, Discover, UnionPay and JCB; Mastercard and Mir; American Express; Diners Club.
        (4000..=4999 | 6011 | 6200..=6299 | 6440..=6599 | 3528..=3589, 16) => true,
        (6200..=6299, 19) | (5100..=5599 | 2200..=2204 | 2221..=2720, 16) => true,
        (3400..=3499 | 3700..=3799, 15) | (3000..=3059 | 3600..=3699 | 3800..=3999, 14) => true,
        _ => false,
    };
    let weigh = |(place, digit): (usize, u32)| if place % 2 == 1 { digit * 2 % 10 + digit / 5 } else { digit };
    (is_issued && digits().rev().enumerate().map(weigh).sum::<u32>().is_multiple_of(10)).then_some(first.start..end)
}

fn countries() -> impl Iterator<Item = (&'static str, &'static str)> {
    COUNTRIES.split_whitespace().filter_map(|entry| entry.split_at_checked(2))
}

fn country_codes() -> String {
    countries().map(|(code, _)| code).collect::<Vec<_>>().join("|")
}

pub fn iban_start() -> String {
    format!(r"(?:{})\d\d ?[A-Z0-9]{{4}}", country_codes())
}

pub fn iban(text: &[u8], start: usize) -> Option<Range<usize>> {
    let length = countries().find(|(code, _)| from(text, start).starts_with(code.as_bytes()))?.1.parse().ok()?;
    let (mut values, mut end) = (Vec::new(), start);
    while values.len() < length {
        end += usize::from(values.len().is_multiple_of(4) && text.get(end) == Some(&b' '));
        values.push(char::from(*text.get(end).filter(|byte| !byte.is_ascii_lowercase())?).to_digit(36)?);
        end += 1;
    }
    values.rotate_left(4);
    let remainder = values.iter().fold(0, |sum, value| (sum * if *value < 10 { 10 } else { 100 } + value) % 97);
    (remainder == 1 && !text.get(end).is_some_and(u8::is_ascii_alphanumeric)).then_some(start..end)
}

/// Shorter numbers are not waited for: a progress bar ends in them, and a card's first six digits only name its issuer.
pub fn unfinished(text: &[u8], wanted: Kinds) -> Option<usize> {
    static STARTS: LazyLock<[(Kind, usize, Option<Partial>); 2]> = LazyLock::new(|| {
        let card = r"[2-6]\d{3}(?:\d{10,15}|(?:[ -]\d{4}){3}|[ -]\d{6}[ -]\d{4,5})";
        let iban = format!(r"(?:{})\d\d(?: ?[A-Z0-9]){{11,28}}", country_codes());
        [
            (Kind::CARD_NUMBER, 7, Partial::new(card, false).ok()),
            (Kind::BANK_ACCOUNT, 5, Partial::new(&iban, false).ok()),
        ]
    });
    let may_start = |at: usize| at + 48 > text.len() && starts_word(text, at);
    let wanted = STARTS.iter().filter(|(kind, ..)| wanted.contains(*kind));
    wanted.filter_map(|(_, shortest, partial)| partial.as_ref()?.start(text, *shortest, may_start)).min()
}
