//! What the scanner finds, in whole texts and however a stream is cut. Every value here is made up.

#![allow(clippy::indexing_slicing, clippy::unwrap_used, clippy::string_slice)]

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use rand::prelude::*;
use sandgate_scanner::{Kinds, Scanner, Stream};

const BODY: &str = "q7Lm2XbV9tRz4KwPc5Hd8NfJ3sYa6GuE1oTi";
const DECOY: &str = "never-use-this-word";

fn scanner() -> Arc<Scanner> {
    let mut scanner = Scanner::default();
    scanner.add_pattern("customer-id", r"CUST-(\d{8})\b").unwrap();
    scanner.add_decoy(DECOY).unwrap();
    Arc::new(scanner)
}

fn kinds(text: &str) -> Vec<String> {
    let scanner = scanner();
    let found: Kinds = scanner.find(text.as_bytes(), Kinds::ALL).iter().map(|finding| finding.kind).collect();
    scanner.kinds().filter(|(kind, _)| found.contains(*kind)).map(|(_, name)| name.to_owned()).collect()
}

fn masked<'a>(scanner: &Arc<Scanner>, pieces: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut stream = Stream::new(scanner.clone(), Kinds::ALL);
    let mut bytes: Vec<u8> =
        pieces.into_iter().flat_map(|piece| stream.push(piece, false).masked(Kinds::ALL)).collect();
    bytes.extend(stream.push(b"", true).masked(Kinds::ALL));
    String::from_utf8(bytes).unwrap()
}

fn private_key(lines: usize) -> String {
    let mut bytes = vec![0; 48 * lines + 7];
    StdRng::seed_from_u64(1).fill_bytes(&mut bytes);
    let body: String = bytes.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN RSA {0}-----\n{body}-----END RSA {0}-----\n", "PRIVATE KEY")
}

/// Each with its kind, and the part of it that must not get through.
fn samples() -> Vec<(&'static str, String, String)> {
    let tokens = ["ghp_", "sk-proj-", "sk_live_", "xoxb-", "glpat-", "hvs.", "ya29.", "npm_", "AIza", "whsec_"];
    let tokens = tokens.map(|prefix| ("secret", format!("{prefix}{BODY}"), BODY[2..].to_owned()));
    let others = [
        ("secret", format!("AKIA{}", "Q7LM2XBV5TRZ4KWP"), "Q7LM2XBV5TRZ4KWP"),
        ("secret", format!("aws_secret_access_key = {BODY}/x+y"), BODY),
        ("secret", format!(r#"{{"apiKey": "{BODY}"}}"#), BODY),
        ("secret", format!("api_key={BODY}"), BODY),
        ("secret", format!("Authorization: Bearer {BODY}"), BODY),
        ("secret", "DB_PASSWORD=hunter2hunter".into(), "hunter2hunter"),
        ("secret", "postgres://app:s3cr3tpw@db/shop".into(), "s3cr3tpw"),
        ("secret", format!("eyJhbGciOiJub25lIn0.eyJzdWIiOiJhbm4ifQ.{BODY}"), BODY),
        ("card-number", "4242 4242 4242 4242".into(), "42 4242 4242"),
        ("card-number", "378282246310005".into(), "246310005"),
        ("bank-account", "DE89 3704 0044 0532 0130 00".into(), "3704 0044 0532 0130 00"),
        ("bank-account", "GB82WEST12345698765432".into(), "WEST12345698765432"),
        ("customer-id", "CUST-20240917".into(), "20240917"),
        ("decoy", DECOY.into(), &DECOY[3..]),
    ];
    tokens.into_iter().chain(others.map(|(kind, text, secret)| (kind, text, secret.to_owned()))).collect()
}

#[test]
fn each_kind_is_found_as_it_is_and_in_base64_at_any_offset() {
    for (kind, text, _) in samples().into_iter().chain([("private-key", private_key(3), String::new())]) {
        for before in ["", "a ", "ab ", "abc ", "\x1b[1;31m", r"a\n", "a%3D"] {
            let text = format!("{before}{text}");
            assert_eq!(kinds(&text), [kind], "{text}");
            let padded = format!("{text}\nthe end");
            assert_eq!(kinds(&format!("path/to/{}", BASE64_URL_SAFE_NO_PAD.encode(&padded))), [kind], "{text}");
            assert_eq!(kinds(&BASE64_STANDARD.encode(&text)), [kind], "{text}");
        }
    }
}

#[test]
fn code_and_ordinary_numbers_are_not_findings() {
    for text in [
        "password = get_password(user2)",
        "token = self.tokens[0]; api_key = os.environ['API_KEY']",
        r#"{"max_tokens": 4096, "next_page_token": "q7Lm2XbV9tRz4KwP"}"#,
        "class=\"sk-toggleable-label-arrow-fitted\" npm_config_global_prefix_path",
        "postgres://app:${PASSWORD}@db http://localhost:8000/a@b",
        "Authorization: Bearer sandgate-placeholder-S3_KEY2-0",
        "if text.startswith('-----BEGIN PRIVATE KEY-----'):\n    return load_the_private_key_from_text(text)",
        "4242 4242 4242 4243, 0.4242424242424242, 1700000000000000, 14242424242424242",
        "DE89 3704 0044 0532 0130 01",
    ] {
        assert_eq!(kinds(text), [""; 0], "{text}");
    }
}

#[test]
fn a_value_is_masked_wherever_the_stream_is_cut() {
    let scanner = scanner();
    for (_, text, secret) in samples() {
        let text = format!("one {text} two\n");
        let place = text.rfind(&secret).map(|start| start..start + secret.len()).unwrap();
        let cuts = (0..text.len()).map(|at| masked(&scanner, <[_; 2]>::from(text.as_bytes().split_at(at))));
        for shown in cuts.chain([masked(&scanner, text.as_bytes().chunks(1))]) {
            assert_eq!(shown[place.clone()], "*".repeat(secret.len()), "{text}: {shown}");
            assert!(shown.len() == text.len() && shown.starts_with("one ") && shown.ends_with(" two\n"), "{shown}");
        }
    }
}

#[test]
fn a_long_private_key_is_masked_line_by_line_in_pieces_of_any_size() {
    let (scanner, key) = (scanner(), private_key(100) + "done\n");
    let hidden = |line: &str| {
        if line.starts_with(['-', 'd']) && line.len() != 64 { line.into() } else { "*".repeat(line.len()) }
    };
    let expected: String = key.lines().map(|line| hidden(line) + "\n").collect();
    for size in [37, 65, 1000, 100_000] {
        assert_eq!(masked(&scanner, key.as_bytes().chunks(size)), expected, "{size}");
    }
}

#[test]
fn wrapped_base64_is_masked_wherever_the_stream_is_cut() {
    let (scanner, token) = (scanner(), format!("ghp_{BODY}"));
    let encoded = BASE64_STANDARD.encode(format!("{}{token}\nend", "some text ".repeat(4)));
    let text = format!("{}\r\n{}\r\n", &encoded[..76], &encoded[76..]);
    for size in 1..text.len() {
        let shown = masked(&scanner, text.as_bytes().chunks(size));
        // The token starts at letter 53, and its first few bytes are only its prefix.
        assert!(shown[62..76].bytes().chain(shown[78..108].bytes()).all(|byte| byte == b'*'), "{size}: {shown}");
        assert!(shown.starts_with(&text[..52]) && shown[76..78] == *"\r\n", "{shown}");
    }
}

#[test]
fn a_prompt_or_a_progress_bar_is_not_held_back() {
    let scanner = scanner();
    for text in [
        "Password: ",
        "Enter your API token:",
        "[sudo] password for ann: ",
        ">>> ",
        "user@box:~/src$ ",
        "Continue? [y/N] ",
        "\r 45%|####      | 450/1000",
        "Downloading......",
        "\rReceived 52428",
        "pass: 12",
        "Serving on http://localhost:8000",
        "s",
        "ls",
        "patch",
        "secret",
        "done\n",
    ] {
        assert_eq!(
            Stream::new(scanner.clone(), Kinds::ALL).push(text.as_bytes(), false).bytes,
            text.as_bytes(),
            "{text}"
        );
    }
}

#[test]
fn any_bytes_come_out_as_long_as_they_went_in() {
    let (scanner, rng) = (scanner(), &mut StdRng::seed_from_u64(2));
    let key = private_key(1);
    let parts =
        ["ghp_", BODY, "\n", "=", "'", "\\", "token", ": ", "://a:", "@", "4242", " ", "é", "QUtJQ", "%", &key[..100]];
    for _ in 0..300 {
        let text: String = (0..rng.random_range(0..60)).map(|_| *parts.choose(rng).unwrap()).collect();
        let shown = masked(&scanner, text.as_bytes().chunks(rng.random_range(1..200)));
        assert!(
            shown.len() == text.len()
                && shown.bytes().zip(text.bytes()).all(|(out, given)| out == given || out == b'*')
        );
        assert!(scanner.suspects(&text).iter().all(|span| span.end <= text.len()), "{text:?}");
    }
}
