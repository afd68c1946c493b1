//! Descriptors that any number of tasks wait on.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::{Error, Result, error};
use crate::net::engine::{Ticket, Waiters};

/// The result must be dropped before the descriptor is closed.
pub fn register(fd: impl AsFd) -> Result<AsyncFd<RawFd>> {
    if tokio::runtime::Handle::try_current().is_err() {
        return Err(error!(InvalidInput, "the types of rdma_verbs::tokio must be made inside a tokio runtime"));
    }
    #[allow(deprecated, reason = "its successor is unsafe, for a rule that every caller keeps")]
    let fd = AsyncFd::with_interest(fd.as_fd().as_raw_fd(), Interest::READABLE);
    fd.map_err(|error| Error::system(error, "register a descriptor with tokio"))
}

/// Ready if `fd` has become readable since the last time, and then the caller must drain it.
pub fn poll_edge(fd: &AsyncFd<RawFd>, cx: &mut Context<'_>) -> Poll<Result<()>> {
    let edge = ready!(fd.poll_read_ready(cx));
    Poll::Ready(edge.map(|mut edge| edge.clear_ready()).map_err(|error| Error::system(error, "wait on the runtime")))
}

/// Lets go of a task when its future ends.
struct Waiting<'a>(&'a Waiters, Ticket);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.remove(&mut self.1);
    }
}

/// Tokio keeps one waker for a descriptor, so it gets this one, which wakes all the tasks.
#[derive(Debug)]
struct Edge {
    waiters: Arc<Waiters>,
    /// False while no descriptor has become readable, and tokio will call this waker when one does.
    may_be_ready: AtomicBool,
}

impl Wake for Edge {
    fn wake(self: Arc<Self>) {
        self.may_be_ready.store(true, Ordering::Relaxed);
        self.waiters.wake_all();
    }
}

/// It must be dropped before the descriptors are closed.
#[derive(Debug)]
pub struct Watched {
    fds: Vec<AsyncFd<RawFd>>,
    edge: Arc<Edge>,
    waker: Waker,
}

impl Watched {
    pub fn new<const N: usize>(fds: [BorrowedFd<'_>; N], waiters: Arc<Waiters>) -> Result<Self> {
        let edge = Arc::new(Edge { waiters, may_be_ready: AtomicBool::new(true) });
        Ok(Self { fds: fds.into_iter().map(register).collect::<Result<_>>()?, waker: edge.clone().into(), edge })
    }

    /// A cheap hint for a caller that will not sleep: whether [`poll_edge`](Self::poll_edge) is worth calling.
    #[inline(always)]
    pub fn may_be_ready(&self) -> bool {
        self.edge.may_be_ready.load(Ordering::Relaxed)
    }

    /// Like [`poll_edge`], for any of the descriptors. If it is not ready, the waiters are woken when it is.
    pub fn poll_edge(&self) -> Poll<Result<()>> {
        let (mut cx, mut any) = (Context::from_waker(&self.waker), Poll::Pending);
        self.edge.may_be_ready.store(false, Ordering::Relaxed);
        for fd in &self.fds {
            if poll_edge(fd, &mut cx)?.is_ready() {
                self.edge.may_be_ready.store(true, Ordering::Relaxed);
                any = Poll::Ready(Ok(()));
            }
        }
        any
    }

    /// Calls `next` until it gives something. It gives `None` only when it has drained the descriptor.
    pub async fn until<T>(&self, mut next: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let mut waiting = Waiting(&self.edge.waiters, Ticket::default());
        std::future::poll_fn(|cx| {
            let budget = ready!(tokio::task::coop::poll_proceed(cx));
            loop {
                // Before looking, so that nothing which another task finds or leaves is missed.
                self.edge.waiters.add(&mut waiting.1, cx.waker());
                if let Some(found) = next().transpose() {
                    budget.made_progress();
                    self.edge.waiters.remove(&mut waiting.1);
                    // The descriptor may not be drained, and then no edge would come for the others.
                    self.edge.waiters.wake_all();
                    return Poll::Ready(found);
                }
                ready!(self.poll_edge())?;
            }
        })
        .await
    }
}
