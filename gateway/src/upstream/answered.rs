//! An outside service's refusal, with the start of what it said, since that usually names the setting to change.

use std::sync::LazyLock;
use std::time::Duration;

use http::StatusCode;
use http_body_util::BodyExt;
use sandgate_adapters::wire::{Request, Response};
use sandgate_audit::{MASK, Redactor};

const READ_BYTES: usize = 8 << 10;
const SHOWN_LETTERS: usize = 300;
/// A shorter word is a scheme such as `Bearer`, or an ordinary part of a path.
const SHORTEST_SECRET: usize = 12;

static REDACTOR: LazyLock<Option<Redactor>> = LazyLock::new(|| Redactor::new(&[]).ok());

#[derive(Debug, thiserror::Error)]
#[error("it answered {status}{}{said}", if said.is_empty() { "" } else { ": " })]
pub struct Answered {
    pub status: StatusCode,
    pub said: String,
    pub retry_after: Option<Duration>,
}

/// The parts of a request that may be secret, and that an answer may quote. A webhook's URL is one.
pub struct Sent(Vec<String>);

impl Sent {
    pub fn of(request: &Request) -> Self {
        let headers = request.headers().values().filter(|value| value.is_sensitive()).flat_map(|value| value.to_str());
        let texts = headers.chain(request.uri().path_and_query().map(|path| path.as_str()));
        let words = texts.flat_map(|text| text.split([' ', '/', '?', '&', '=']));
        Self(words.filter(|word| word.len() >= SHORTEST_SECRET).map(str::to_owned).collect())
    }
}

impl Answered {
    pub async fn read(reply: Response, sent: Sent) -> Self {
        let ((head, mut body), mut bytes) = (reply.into_parts(), Vec::new());
        while bytes.len() < READ_BYTES
            && let Some(Ok(frame)) = body.frame().await
        {
            bytes.extend(frame.data_ref().into_iter().flatten().take(READ_BYTES));
        }
        let said = sent.0.iter().fold(String::from_utf8_lossy(&bytes).into_owned(), |text, it| text.replace(it, MASK));
        let retry_after = head.headers.get("retry-after").and_then(|value| pause(value.to_str().ok()?));
        Self { retry_after, ..Self::saying(head.status, said) }
    }

    pub fn saying(status: StatusCode, mut said: String) -> Self {
        match &*REDACTOR {
            Some(redactor) => redactor.redact(&mut said),
            None => said.clear(),
        }
        let words: Vec<_> =
            said.split(|it: char| it.is_whitespace() || it.is_control()).filter(|it| !it.is_empty()).collect();
        Self { status, said: words.join(" ").chars().take(SHOWN_LETTERS).collect(), retry_after: None }
    }

    /// Whether the service works, and objects to this very request.
    pub fn is_about_the_request(&self) -> bool {
        [400, 413, 422].contains(&self.status.as_u16())
    }
}

/// Seconds, or a date.
fn pause(text: &str) -> Option<Duration> {
    let until = || (chrono::DateTime::parse_from_rfc2822(text).ok()?.to_utc() - chrono::Utc::now()).to_std().ok();
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

#[cfg(test)]
mod tests {
    use sandgate_adapters::wire::{empty, full, secret_header};

    use super::*;

    #[tokio::test]
    async fn it_quotes_the_start_of_the_answer_without_a_secret() {
        let mut request = http::Request::post("https://hooks.test/services/a-long-path-secret").body(empty()).unwrap();
        secret_header(request.headers_mut(), "authorization", "Splunk plain-words-of-a-token").unwrap();
        let said = "no index\n\x1b for a-long-path-secret with plain-words-of-a-token, password=hunter2hunter2 ";
        let reply = http::Response::builder().status(403).header("retry-after", "7");
        let reply = reply.body(full(format!("{said}{}", "x ".repeat(9000)))).unwrap();
        let answered = Answered::read(reply, Sent::of(&request)).await;
        let expected = "it answered 403 Forbidden: no index for REDACTED with REDACTED, password=REDACTED x x";
        assert!(answered.to_string().starts_with(expected), "{answered}");
        assert_eq!((answered.said.len(), answered.retry_after), (300, Some(Duration::from_secs(7))));
    }
}
