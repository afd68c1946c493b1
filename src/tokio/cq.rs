//! Awaiting completions.

use std::fmt;
use std::os::fd::RawFd;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::task::coop::{poll_proceed, unconstrained};

use super::mailbox::{Claim, Mailbox};
use super::watched::{poll_edge, register};
use crate::completion::{Completion, Fields};
use crate::cq;
use crate::error::{Result, error};
use crate::util::lock;

/// A [completion queue](crate::Cq) that any number of tasks can await.
///
/// Build its queue pairs before you wrap the queue, or later inside [`with`](Self::with).
///
/// ```no_run
/// # use rdma_verbs::{Buf, Qp, Result};
/// # async fn demo(mut qp: Qp, cq: rdma_verbs::Cq, request: Buf, reply: Buf) -> Result<()> {
/// let cq = rdma_verbs::tokio::Cq::new(cq)?;
/// qp.recv(reply, 1)?;
/// qp.send(request, 2)?;
/// let (received, sent) = tokio::try_join!(cq.completion(1), cq.completion(2))?;
/// # Ok(()) }
/// ```
///
/// A completion wakes one future, however many are waiting. A completion that no future is waiting for is kept, with
/// its buffers, until a future takes it.
pub struct Cq<F: Fields = ()> {
    state: Arc<Dispatcher<F>>,
    /// The same, for the runtime.
    waker: Waker,
}

/// As the descriptor's waker it polls the queue itself, and wakes the tasks that the completions are for. So no future
/// depends on another's being polled. It is empty once the [`Cq`] has been dropped.
struct Dispatcher<F: Fields>(Mutex<Option<State<F>>>);

struct State<F: Fields> {
    /// Dropped before the queue, whose descriptor it is.
    fd: AsyncFd<RawFd>,
    cq: cq::Cq<F>,
    mailbox: Mailbox<F>,
}

impl<F: Fields> State<F> {
    /// Takes in every completion that is there, and has the runtime call `dispatcher` for the next.
    fn collect(&mut self, dispatcher: &Waker) -> Result<()> {
        let drained = self.drain(dispatcher);
        if drained.is_err() {
            // Each meets the error for itself.
            self.mailbox.wake_all();
        }
        drained
    }

    fn drain(&mut self, dispatcher: &Waker) -> Result<()> {
        loop {
            // A task's budget must not apply, as running out of it may call the dispatcher, whose lock is held.
            let edge = unconstrained(std::future::poll_fn(|cx| poll_edge(&self.fd, cx)));
            let mut is_quiet = pin!(edge).poll(&mut Context::from_waker(dispatcher))?.is_pending();
            while self.cq.wait(Duration::ZERO)?.map(|done| self.mailbox.add(done)).count() > 0 {
                is_quiet = false;
            }
            if is_quiet {
                return Ok(());
            }
        }
    }
}

impl<F: Fields> Dispatcher<F> {
    /// Wakers are called and dropped after the lock is released, as that may run any code.
    fn update<R>(&self, change: impl FnOnce(&mut State<F>) -> R) -> Option<R> {
        let mut guard = lock(&self.0);
        let state = guard.as_mut()?;
        let (result, due) = (change(state), state.mailbox.take_due());
        drop(guard);
        due.wake();
        Some(result)
    }
}

impl<F: Fields> Wake for Dispatcher<F> {
    fn wake(self: Arc<Self>) {
        self.update(|state| state.mailbox.is_awaited().then(|| state.collect(&self.clone().into())));
    }
}

/// What one future holds in the queue: its claim on a token, and its turn among those that wait.
struct Waiter<'a, F: Fields>(&'a Cq<F>, Claim);

impl<F: Fields> Waiter<'_, F> {
    async fn wait(mut self) -> Result<Completion<F>> {
        std::future::poll_fn(|cx| self.poll(cx)).await
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion<F>>> {
        let (Self(cq, claim), budget) = (self, ready!(poll_proceed(cx)));
        let (_former, found) = cq.update(|state| {
            let former = state.mailbox.stop_waiting(claim);
            let found = state.mailbox.take(claim).map(Ok).or_else(|| {
                let collected = state.collect(&cq.waker);
                state.mailbox.take(claim).map(Ok).or(collected.err().map(Err))
            });
            if found.is_none() {
                state.mailbox.wait(claim, cx.waker());
            }
            (former, found)
        });
        found.inspect(|_| budget.made_progress()).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<F: Fields> Drop for Waiter<'_, F> {
    fn drop(&mut self) {
        self.0.update(|state| state.mailbox.leave(&self.1));
    }
}

impl<F: Fields> Cq<F> {
    /// Registers `cq` with the current runtime.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) outside a runtime, or unless the queue has a channel of its
    /// own, as it does by default.
    pub fn new(mut cq: cq::Cq<F>) -> Result<Self> {
        let mut mailbox = Mailbox::new();
        cq.wait(Duration::ZERO)?.for_each(|done| mailbox.add(done));
        let fd = cq.fd().ok_or_else(|| error!(InvalidInput, "cannot await a completion queue without a channel"))?;
        let state = Arc::new(Dispatcher(Mutex::new(Some(State { fd: register(fd)?, cq, mailbox }))));
        Ok(Self { waker: state.clone().into(), state })
    }

    /// Waits for the oldest completion of a work request that was posted with `token`.
    ///
    /// [`next`](Self::next) skips that completion from this call on, even before you await the future.
    ///
    /// # Errors
    /// As [`Cq::poll`](crate::Cq::poll). A work request that failed gives a completion, not an error.
    pub fn completion(&self, token: u64) -> impl Future<Output = Result<Completion<F>>> {
        self.enter(Some(token)).wait()
    }

    /// Waits for the oldest completion that no [`completion`](Self::completion) is waiting for.
    ///
    /// # Errors
    /// As `completion`.
    pub async fn next(&self) -> Result<Completion<F>> {
        self.enter(None).wait().await
    }

    /// Passes the queue to `call`, so that you can build a queue pair on it. `call` must not use `self`.
    pub fn with<R>(&self, call: impl FnOnce(&cq::Cq<F>) -> R) -> R {
        self.update(|state| call(&state.cq))
    }

    fn enter(&self, token: Option<u64>) -> Waiter<'_, F> {
        Waiter(self, self.update(|state| state.mailbox.enter(token)))
    }

    fn update<R>(&self, change: impl FnOnce(&mut State<F>) -> R) -> R {
        self.state.update(change).expect("only a drop empties it")
    }
}

impl<F: Fields> Drop for Cq<F> {
    fn drop(&mut self) {
        // The runtime holds the dispatcher for as long as the descriptor is registered.
        let state = lock(&self.state.0).take();
        drop(state);
    }
}

impl<F: Fields> fmt::Debug for Cq<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with(|cq| cq.fmt(f))
    }
}
