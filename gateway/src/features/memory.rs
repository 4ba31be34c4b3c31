//! A budget of bytes for the requests that are read whole, and a share of it for each agent. A large request waits for
//! room before it is read. Small ones never touch the budget, so an agent that fills it holds up only other large ones.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use sandgate_adapters::wire::{Body, BoxError, CONTROL_LIMIT};
use sandgate_adapters::{Kind, LONG_TEXT, Refusal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

const SMALL: usize = 16 << 10;
/// A request's text is in memory about this many times: as sent, as read, in the question, and in its record.
const COPIES: usize = 8;
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Semaphores here count KiB.
pub struct Budget {
    all: Arc<Semaphore>,
    /// Reading a long command takes far more than its text for a moment, so one is read at a time.
    reader: Semaphore,
}

/// What one request holds of the budget, until this is dropped.
#[derive(Default)]
pub struct Meter(Option<Arc<Mutex<State>>>);

struct State {
    read: usize,
    room: Room,
}

enum Room {
    NotNeeded(Arc<Semaphore>, Arc<Semaphore>),
    Awaited(BoxFuture<'static, Option<[OwnedSemaphorePermit; 2]>>),
    Held([OwnedSemaphorePermit; 2]),
    Refused,
    /// The rest of the body is streamed.
    Free,
}

struct Metered {
    body: Body,
    /// The most that could be read whole.
    size: usize,
    state: Arc<Mutex<State>>,
}

pub fn share(mib: u32) -> Arc<Semaphore> {
    Arc::new(Semaphore::new((mib as usize) << 10))
}

impl Budget {
    pub fn new(mib: u32) -> Self {
        Self { all: share(mib), reader: Semaphore::new(1) }
    }

    /// Counts what is read of `body` until [`Meter::stop`].
    pub fn meter(&self, share: &Arc<Semaphore>, body: Body) -> (Body, Meter) {
        let size = body.size_hint().upper().map_or(CONTROL_LIMIT, |size| CONTROL_LIMIT.min(size as usize));
        if size <= SMALL {
            return (body, Meter::default());
        }
        let state = Arc::new(Mutex::new(State { read: 0, room: Room::NotNeeded(share.clone(), self.all.clone()) }));
        (Metered { body, size, state: state.clone() }.boxed_unsync(), Meter(Some(state)))
    }

    /// To be held while a text of this length is put to the policies.
    pub async fn turn_to_read(&self, length: usize) -> Option<SemaphorePermit<'_>> {
        if length > LONG_TEXT { self.reader.acquire().await.ok() } else { None }
    }
}

impl Meter {
    /// Keeps only what has been read by now. An error is a request that found no room.
    pub fn stop(&self) -> Result<(), Refusal> {
        let Some(mut state) = self.0.as_ref().map(|state| state.lock()) else { return Ok(()) };
        let needed = cost(state.read) as usize;
        match &mut state.room {
            Room::Held(permits) => {
                permits.iter_mut().for_each(|it| drop(it.split(it.num_permits().saturating_sub(needed))))
            }
            Room::Refused => {
                let message = "too many large requests are under way. Try again when one has ended".into();
                return Err(Refusal { kind: Kind::Limited, message, retry_after: Some(Duration::from_secs(1)) });
            }
            room => *room = Room::Free,
        }
        Ok(())
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.0.iter().for_each(|state| state.lock().room = Room::Free);
    }
}

impl http_body::Body for Metered {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, task: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, size, state } = self.get_mut();
        let mut state = state.lock();
        if let (Room::NotNeeded(own, all), true) = (&state.room, state.read > SMALL) {
            // Room for all of it at once. Requests that each held a part could wait for each other for ever.
            let (own, all, cost) = (own.clone(), all.clone(), cost(*size));
            let both = async move {
                Some([own.acquire_many_owned(cost).await.ok()?, all.acquire_many_owned(cost).await.ok()?])
            };
            state.room = Room::Awaited(tokio::time::timeout(LONGEST_WAIT, both).map(|got| got.ok().flatten()).boxed());
        }
        if let Room::Awaited(room) = &mut state.room {
            state.room = ready!(room.poll_unpin(task)).map_or(Room::Refused, Room::Held);
        }
        if matches!(state.room, Room::Refused) {
            return Poll::Ready(Some(Err("there is no room for the request".into())));
        }
        let frame = ready!(Pin::new(body).poll_frame(task));
        state.read += frame.iter().flatten().filter_map(Frame::data_ref).map(Bytes::len).sum::<usize>();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

fn cost(bytes: usize) -> u32 {
    ((COPIES * bytes) >> 10) as u32
}

#[cfg(test)]
mod tests {
    use sandgate_adapters::wire::streamed;

    use super::*;

    /// Starts to read a body of so many MiB whose length is not declared. `None` if it has to wait.
    fn start(budget: &Budget, share: &Arc<Semaphore>, mib: usize) -> Option<Meter> {
        let chunks = futures_util::stream::iter(vec![Ok(Bytes::from(vec![0; 1 << 20])); mib]);
        let (body, meter) = budget.meter(share, streamed(chunks));
        body.collect().now_or_never()?.unwrap();
        meter.stop().unwrap();
        Some(meter)
    }

    #[tokio::test]
    async fn a_large_request_needs_room_in_its_agents_share_and_in_the_whole() {
        let (budget, [one, two, three]) = (Budget::new(160), [80; 3].map(share));
        let held: Vec<_> = (0..5).map_while(|_| start(&budget, &one, 1)).collect();
        assert_eq!(held.len(), 3, "each keeps 8 MiB, and the next may need 64");
        let of_two = start(&budget, &two, 8).unwrap();
        let _of_three = start(&budget, &three, 8).unwrap();
        assert!(start(&budget, &share(80), 1).is_none() && start(&budget, &one, 0).is_some());
        drop(of_two);
        assert!(start(&budget, &share(80), 1).is_some());
    }
}
