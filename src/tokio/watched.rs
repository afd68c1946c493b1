//! A descriptor that any number of tasks wait on.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::Result;
use crate::net::waiters::Waiters;
use crate::net::{failure, system};

/// It must be dropped before the descriptor is closed.
#[derive(Debug)]
pub struct Watched {
    fd: AsyncFd<RawFd>,
    pub waiters: Arc<Waiters>,
    /// Tokio keeps one waker for a descriptor, so it gets one that wakes all.
    all: Waker,
}

impl Watched {
    pub fn new(fd: impl AsFd, waiters: Arc<Waiters>) -> Result<Self> {
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(failure!(InvalidInput, "the types of rdma_verbs::tokio must be made inside a tokio runtime"));
        }
        #[allow(deprecated, reason = "its successor is unsafe, for a rule that every owner of a `Watched` keeps")]
        let fd = AsyncFd::with_interest(fd.as_fd().as_raw_fd(), Interest::READABLE);
        let fd = fd.map_err(|error| system(error, "register a descriptor with tokio"))?;
        Ok(Self { fd, all: waiters.clone().into(), waiters })
    }

    /// Ready if the descriptor has become readable since the last time, and then the caller must drain it. Otherwise
    /// the waiters are woken when it does.
    pub fn poll_edge(&self) -> Poll<Result<()>> {
        let edge = ready!(self.fd.poll_read_ready(&mut Context::from_waker(&self.all)));
        Poll::Ready(edge.map(|mut edge| edge.clear_ready()).map_err(|error| system(error, "wait on the runtime")))
    }

    /// Calls `next` until it gives something. It gives `None` only when it has drained the descriptor.
    pub async fn until<T>(&self, mut next: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        std::future::poll_fn(|cx| {
            let budget = ready!(tokio::task::coop::poll_proceed(cx));
            loop {
                // Before looking, so that nothing which another task finds or leaves is missed.
                self.waiters.add(cx.waker());
                if let Some(found) = next().transpose() {
                    budget.made_progress();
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
