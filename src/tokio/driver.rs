//! Running an operation in a task.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::watched::Watched;
use crate::error::Result;
use crate::net::close::Flush;
use crate::net::link::{Link, Operation};
use crate::net::waiters::Ticket;

/// A connection that is registered with the runtime.
pub struct Driver {
    watched: Watched,
    pub link: Link,
}

/// Abandons an operation whose future is dropped, and lets go of its task.
struct Running<'a, O: Operation> {
    link: &'a Link,
    operation: O,
    ticket: Ticket,
    done: bool,
}

impl<O: Operation> Drop for Running<'_, O> {
    fn drop(&mut self) {
        self.link.waiters.remove(&mut self.ticket);
        if !self.done {
            self.link.abandon(&mut self.operation);
        }
    }
}

impl Driver {
    pub fn new(link: Link) -> Result<Self> {
        Ok(Self { watched: Watched::new(&link, link.waiters.clone())?, link })
    }

    pub fn poll<O: Operation>(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        operation: &mut O,
    ) -> Poll<Result<O::Output>> {
        let budget = ready!(tokio::task::coop::poll_proceed(cx));
        // Looking before the step, too, spares the task from waking itself.
        let mut edge = self.watched.poll_edge();
        loop {
            let raised = edge?.is_ready().then(|| self.link.raised()).transpose()?;
            if let Some(outcome) = self.link.step(operation, raised, Some((ticket, cx.waker()))) {
                budget.made_progress();
                return Poll::Ready(outcome);
            }
            edge = Poll::Ready(ready!(self.watched.poll_edge()));
        }
    }

    pub async fn run<O: Operation>(&self, operation: O) -> Result<O::Output> {
        let mut running = Running { link: &self.link, operation, ticket: Ticket::default(), done: false };
        let outcome = std::future::poll_fn(|cx| self.poll(cx, &mut running.ticket, &mut running.operation)).await;
        // An operation that failed in a step has been abandoned, and only a dying runtime fails outside of one.
        running.done = true;
        outcome
    }
}

/// Closes its connection in a task when it is dropped.
pub struct Owner(pub Arc<Driver>);

impl Drop for Owner {
    fn drop(&mut self) {
        // Without a runtime, or if that drops the task as it shuts down, the link's own drop does this and blocks.
        let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| self.0.link.needs_closing()) else {
            return;
        };
        let driver = self.0.clone();
        driver.link.start_lingering();
        runtime.spawn(async move {
            // Nobody is left to hear of an error.
            let _ = driver.run(Flush::default()).await;
            driver.link.closed();
        });
    }
}
