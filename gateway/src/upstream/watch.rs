//! Ends a wait when there is no longer anything to wait for, and never because a live command is quiet.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body::{Body, Frame, SizeHint};
use sandgate_adapters::wire::{BoxError, refusal_in};
use sandgate_adapters::{Heartbeat, Refusal};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Lease;

/// What ends a call from the gateway's side.
pub struct Interrupts {
    pub suspended: CancellationToken,
    pub halt: CancellationToken,
}

#[derive(Default)]
pub struct ByteCounts {
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

pub(super) struct Watch {
    pub lease: Lease,
    pub heartbeat: Option<Heartbeat>,
    pub interrupts: Interrupts,
    pub moved: Arc<ByteCounts>,
}

impl Interrupts {
    pub async fn any(&self) -> Refusal {
        tokio::select! {
            biased;
            () = self.suspended.cancelled() => Refusal::forbidden("the agent has been suspended"),
            () = self.halt.cancelled() => Refusal::failed("the gateway has stopped; a command that was running may still be"),
        }
    }
}

impl Watch {
    /// Pending for as long as all is well, counting silence from now.
    pub async fn trouble(&self) -> Refusal {
        tokio::select! {
            refusal = self.interrupts.any() => refusal,
            () = self.death() => Refusal::broken("the provider has stopped answering"),
        }
    }

    async fn death(&self) {
        if let Some(Heartbeat(limit)) = self.heartbeat {
            return sleep(limit).await;
        }
        loop {
            sleep(self.lease.upstream.silence).await;
            if !Box::pin(self.lease.host_lives()).await {
                return;
            }
        }
    }
}

/// A body that counts its bytes and fails on trouble. Silence counts only while the body is being read, so a slow
/// reader is not taken for a dead provider.
pub(super) struct Watched<B> {
    body: B,
    watch: Arc<Watch>,
    count: fn(&ByteCounts) -> &AtomicU64,
    waiting: Option<BoxFuture<'static, Refusal>>,
}

impl<B> Watched<B> {
    pub fn new(body: B, watch: Arc<Watch>, count: fn(&ByteCounts) -> &AtomicU64) -> Self {
        Self { body, watch, count, waiting: None }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for Watched<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, watch, count, waiting } = &mut *self;
        if !watch.interrupts.suspended.is_cancelled()
            && !watch.interrupts.halt.is_cancelled()
            && let Poll::Ready(next) = Pin::new(body).poll_frame(task)
        {
            *waiting = None;
            let data = next.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
            count(&watch.moved).fetch_add(data.map_or(0, Bytes::len) as u64, Relaxed);
            return Poll::Ready(next.map(|frame| frame.map_err(|error| refusal_in(error.into()).into())));
        }
        let trouble = waiting.get_or_insert_with(|| {
            let watch = watch.clone();
            Box::pin(async move { watch.trouble().await })
        });
        let refusal = std::task::ready!(trouble.as_mut().poll(task));
        *waiting = None;
        Poll::Ready(Some(Err(refusal.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
