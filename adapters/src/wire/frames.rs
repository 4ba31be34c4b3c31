//! The framing that gRPC and Connect streams share: a flag byte, a 32-bit length, and the message.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use http::HeaderMap;
use http_body_util::BodyExt;

use super::{Body, refusal_in};
use crate::Refusal;

const PREFIX: usize = 5;

/// With its prefix, so that passing it on copies nothing.
pub struct Frame(Bytes);

pub struct Frames {
    body: Body,
    limit: usize,
    /// What has arrived and is not yet in a frame. `partial` comes first.
    partial: BytesMut,
    unread: Bytes,
    pub trailers: Option<HeaderMap>,
}

impl Frame {
    pub fn new(flags: u8, message: &[u8]) -> Self {
        let mut bytes = BytesMut::with_capacity(PREFIX + message.len());
        bytes.put_u8(flags);
        bytes.put_u32(message.len() as u32);
        bytes.put_slice(message);
        Self(bytes.freeze())
    }

    /// The one uncompressed frame that a request's body must be.
    pub fn only(bytes: Bytes) -> Result<Self, Refusal> {
        match bytes.first() {
            Some(0) if length(&bytes) == Some(bytes.len()) => Ok(Self(bytes)),
            Some(1) => Err(Refusal::invalid("a compressed message is not accepted")),
            _ => Err(Refusal::invalid("the body is not exactly one frame")),
        }
    }

    pub fn flags(&self) -> u8 {
        self.0.first().copied().unwrap_or_default()
    }

    pub fn message(&self) -> Bytes {
        self.0.slice(PREFIX..)
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }
}

impl Frames {
    pub fn new(body: Body, limit: usize) -> Self {
        Self { body, limit, partial: BytesMut::new(), unread: Bytes::new(), trailers: None }
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Frame>, Refusal> {
        loop {
            let wanted = length(if self.partial.is_empty() { &self.unread } else { &self.partial });
            match wanted {
                Some(whole) if whole > self.limit => {
                    return Err(Refusal::invalid(format!("a frame is over the limit of {} MiB", self.limit >> 20)));
                }
                Some(whole) if self.partial.is_empty() && whole <= self.unread.len() => {
                    return Ok(Some(Frame(self.unread.split_to(whole))));
                }
                Some(whole) if whole == self.partial.len() => {
                    return Ok(Some(Frame(std::mem::take(&mut self.partial).freeze())));
                }
                _ if !self.unread.is_empty() => {
                    let missing = wanted.unwrap_or(PREFIX) - self.partial.len();
                    self.partial.put((&mut self.unread).take(missing));
                }
                _ => match self.body.frame().await.transpose().map_err(refusal_in)?.map(http_body::Frame::into_data) {
                    Some(Ok(data)) => self.unread = data,
                    Some(Err(trailers)) => self.trailers = trailers.into_trailers().ok(),
                    None if self.partial.is_empty() => return Ok(None),
                    None => return Err(Refusal::broken("the stream ended inside a frame")),
                },
            }
        }
    }
}

/// The whole length of the frame that `bytes` starts with.
fn length(bytes: &[u8]) -> Option<usize> {
    let [_, size @ ..] = *bytes.first_chunk::<PREFIX>()?;
    Some(PREFIX + u32::from_be_bytes(size) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::streamed;

    async fn messages(bytes: &[u8], chunk: usize) -> Result<Vec<Bytes>, Refusal> {
        let chunks: Vec<_> = bytes.chunks(chunk).map(|chunk| Ok(Bytes::copy_from_slice(chunk))).collect();
        let (mut frames, mut found) = (Frames::new(streamed(futures_util::stream::iter(chunks)), 1 << 20), Vec::new());
        while let Some(frame) = frames.next().await? {
            found.push(frame.message());
        }
        Ok(found)
    }

    #[tokio::test]
    async fn frames_are_the_same_however_the_stream_is_cut() {
        let sent = ["first", "", "a longer third"];
        let bytes: Vec<u8> = sent.iter().flat_map(|message| Frame::new(0, message.as_bytes()).into_bytes()).collect();
        for chunk in 1..=bytes.len() {
            assert_eq!(messages(&bytes, chunk).await.unwrap(), sent);
            assert!(messages(&bytes[..bytes.len() - 1], chunk).await.is_err());
        }
    }

    #[tokio::test]
    async fn a_huge_length_is_refused_before_its_bytes_come() {
        assert!(messages(&[0, 255, 255, 255, 255], 2).await.unwrap_err().message.contains("over the limit"));
    }
}
