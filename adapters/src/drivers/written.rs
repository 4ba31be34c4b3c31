//! The hash of each file that a call writes, taken as its contents pass.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use async_compression::tokio::write::GzipDecoder;
use aws_lc_rs::digest::{self, SHA256};
use bytes::Bytes;
use futures_util::FutureExt;
use http_body::{Frame, SizeHint};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::wire::{Body, BoxError};

/// The most that the config can ask to keep of a file.
const KEPT: usize = 64 << 10;

pub struct Written {
    /// `None` is the one that the call was decided on.
    pub path: Option<String>,
    /// Where these contents start, at a provider that takes a file in several calls.
    pub offset: u64,
    pub bytes: u64,
    hash: digest::Context,
    /// All of it, unless it is long.
    pub content: Option<Vec<u8>>,
}

impl Written {
    pub fn new(path: Option<String>) -> Self {
        Self { path, offset: 0, bytes: 0, hash: digest::Context::new(&SHA256), content: Some(Vec::new()) }
    }

    pub fn of(path: Option<String>, offset: u64, content: &[u8]) -> Self {
        let mut written = Self { offset, ..Self::new(path) };
        written.add(content);
        written
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.hash.update(bytes);
        self.content.take_if(|content| content.len() + bytes.len() > KEPT);
        self.content.iter_mut().for_each(|content| content.extend_from_slice(bytes));
    }

    pub fn sha256(&self) -> String {
        hex::encode(self.hash.clone().finish())
    }

    /// For a body that is one file. `done` is called once all of it has been sent.
    pub fn tap(body: Body, is_gzip: bool, done: impl FnOnce(Self) + Send + 'static) -> Body {
        let written = Self::new(None);
        if http_body::Body::is_end_stream(&body) {
            done(written);
            return body;
        }
        let sink =
            if is_gzip { Sink::Gzip(Box::new(GzipDecoder::new(written))) } else { Sink::Plain(Box::new(written)) };
        Body::new(Tap { body, open: Some((sink, Box::new(done))) })
    }
}

enum Sink {
    Plain(Box<Written>),
    Gzip(Box<GzipDecoder<Written>>),
}

type Done = Box<dyn FnOnce(Written) + Send>;

struct Tap {
    body: Body,
    open: Option<(Sink, Done)>,
}

impl http_body::Body for Tap {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let next = ready!(Pin::new(&mut self.body).poll_frame(task));
        let data = next.iter().flatten().filter_map(Frame::data_ref).next().map_or(&[][..], |data| data);
        match &mut self.open {
            Some((Sink::Plain(written), _)) => written.add(data),
            // Its writer never waits. What cannot be unpacked is not written by the provider either.
            Some((Sink::Gzip(unpacker), _)) => drop(unpacker.write_all(data).now_or_never()),
            None => {}
        }
        // A client stops reading once a body says that it has ended.
        let has_ended = next.is_none() || self.body.is_end_stream();
        match self.open.take_if(|_| has_ended) {
            Some((Sink::Plain(written), done)) => done(*written),
            Some((Sink::Gzip(mut unpacker), done)) => {
                if let Some(Ok(())) = unpacker.shutdown().now_or_never() {
                    done(unpacker.into_inner());
                }
            }
            None => {}
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl AsyncWrite for Written {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<std::io::Result<usize>> {
        self.add(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
