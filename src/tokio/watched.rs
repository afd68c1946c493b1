//! A descriptor that any number of tasks wait on.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::Result;
use crate::net::waiters::{Ticket, Waiters};
use crate::net::{failure, system};

/// The result must be dropped before the descriptor is closed.
pub fn register(fd: impl AsFd) -> Result<AsyncFd<RawFd>> {
    if tokio::runtime::Handle::try_current().is_err() {
        return Err(failure!(InvalidInput, "the types of rdma_verbs::tokio must be made inside a tokio runtime"));
    }
    #[allow(deprecated, reason = "its successor is unsafe, for a rule that every caller keeps")]
    let fd = AsyncFd::with_interest(fd.as_fd().as_raw_fd(), Interest::READABLE);
    fd.map_err(|error| system(error, "register a descriptor with tokio"))
}

/// Ready if `fd` has become readable since the last time, and then the caller must drain it.
pub fn poll_edge(fd: &AsyncFd<RawFd>, cx: &mut Context<'_>) -> Poll<Result<()>> {
    let edge = ready!(fd.poll_read_ready(cx));
    Poll::Ready(edge.map(|mut edge| edge.clear_ready()).map_err(|error| system(error, "wait on the runtime")))
}

/// Lets go of a task when its future ends.
struct Waiting<'a>(&'a Waiters, Ticket);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.remove(&mut self.1);
    }
}

/// It must be dropped before the descriptor is closed.
#[derive(Debug)]
pub struct Watched {
    fd: AsyncFd<RawFd>,
    waiters: Arc<Waiters>,
    /// Tokio keeps one waker for a descriptor, so it gets one that wakes all.
    all: Waker,
}

impl Watched {
    pub fn new(fd: impl AsFd, waiters: Arc<Waiters>) -> Result<Self> {
        Ok(Self { fd: register(fd)?, all: waiters.clone().into(), waiters })
    }

    /// As [`poll_edge`]. If it is not ready, the waiters are woken when it is.
    pub fn poll_edge(&self) -> Poll<Result<()>> {
        poll_edge(&self.fd, &mut Context::from_waker(&self.all))
    }

    /// Calls `next` until it gives something. It gives `None` only when it has drained the descriptor.
    pub async fn until<T>(&self, mut next: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let mut waiting = Waiting(&self.waiters, Ticket::default());
        std::future::poll_fn(|cx| {
            let budget = ready!(tokio::task::coop::poll_proceed(cx));
            loop {
                // Before looking, so that nothing which another task finds or leaves is missed.
                self.waiters.add(&mut waiting.1, cx.waker());
                if let Some(found) = next().transpose() {
                    budget.made_progress();
                    self.waiters.remove(&mut waiting.1);
                    // The descriptor may not be drained, and then no edge would come for the others.
                    self.waiters.wake_all();
                    return Poll::Ready(found);
                }
                ready!(self.poll_edge())?;
            }
        })
        .await
    }
}
