//! Running an operation in a task.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::watched::Watched;
use crate::error::Result;
use crate::net::engine::{Flush, Operation, OwnedSocket, Ticket};

/// A connection that is registered with the runtime.
pub struct Driver {
    watched: Watched,
    pub socket: OwnedSocket,
}

/// The future of an operation. Dropping it cancels the operation, and lets go of its task.
pub struct Running<'a, O: Operation> {
    driver: &'a Driver,
    operation: O,
    ticket: Ticket,
    is_done: bool,
}

/// Nothing in an operation is pinned.
impl<O: Operation> Unpin for Running<'_, O> {}

impl<O: Operation> Future for Running<'_, O> {
    type Output = Result<O::Output>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let polled = this.driver.poll(cx, &mut this.ticket, &mut this.operation);
        // An operation that failed in a step has been cancelled, and only a dying runtime fails outside of one.
        this.is_done = polled.is_ready();
        polled
    }
}

impl<O: Operation> Drop for Running<'_, O> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_done {
            self.driver.socket.waiters.remove(&mut self.ticket);
            self.driver.socket.cancel(&mut self.operation);
        }
    }
}

impl Driver {
    pub fn new(socket: OwnedSocket) -> Result<Self> {
        Ok(Self { watched: Watched::new(socket.descriptors.each(), socket.waiters.clone())?, socket })
    }

    #[inline(always)]
    pub fn poll<O: Operation>(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        operation: &mut O,
    ) -> Poll<Result<O::Output>> {
        let budget = ready!(tokio::task::coop::poll_proceed(cx));
        // Most operations finish in their first step, which needs neither the runtime nor a waker.
        let is_quiet = !ticket.is_issued() && !self.watched.may_be_ready();
        let outcome = match if is_quiet { self.socket.shortcut(operation) } else { None } {
            Some(output) => Ok(output),
            None => ready!(self.poll_in_steps(cx, ticket, operation, is_quiet)),
        };
        budget.made_progress();
        Poll::Ready(outcome)
    }

    #[inline(never)]
    fn poll_in_steps<O: Operation>(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        operation: &mut O,
        is_quiet: bool,
    ) -> Poll<Result<O::Output>> {
        if is_quiet && let Some(outcome) = self.socket.step(operation) {
            return Poll::Ready(outcome);
        }
        // Looking before the step, too, spares the task from waking itself.
        let mut edge = self.watched.poll_edge();
        loop {
            let readable = edge?.is_ready().then(|| self.socket.descriptors.readable()).transpose()?;
            if let Some(outcome) = self.socket.step_and_arm(operation, readable, Some((ticket, cx.waker()))) {
                self.socket.waiters.remove(ticket);
                return Poll::Ready(outcome);
            }
            edge = Poll::Ready(ready!(self.watched.poll_edge()));
        }
    }

    #[inline(always)]
    pub fn run<O: Operation>(&self, operation: O) -> Running<'_, O> {
        Running { driver: self, operation, ticket: Ticket::default(), is_done: false }
    }
}

/// Closes its connection in a task when it is dropped.
pub struct Owner(pub Arc<Driver>);

impl Drop for Owner {
    fn drop(&mut self) {
        // Without a runtime, or if the runtime drops the task as it shuts down, the socket's own drop does this and
        // blocks.
        let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| self.0.socket.needs_closing()) else {
            return;
        };
        let driver = self.0.clone();
        driver.socket.start_lingering();
        runtime.spawn(async move {
            // Nobody is left to hear of an error.
            let _ = driver.run(Flush::default()).await;
            driver.socket.closed();
        });
    }
}
