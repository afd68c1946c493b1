//! A value whose changes a thread or a task can wait for.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::util::wait::Deadline;
use crate::util::{lock, tick};

/// Runs the application's code on a thread of the engine's. Its panic must not strand the pages of other transfers.
pub(super) fn contain(work: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(work));
}

#[derive(Default)]
pub(super) struct Signal<T> {
    /// Each future has at most one waker here, under its number.
    state: Mutex<(T, Vec<(u64, Waker)>)>,
    changed: Condvar,
}

impl<T> Signal<T> {
    /// Uses the value, and wakes nobody.
    pub(super) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut lock(&self.state).0)
    }

    /// Changes the value, and wakes whoever waits.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut state = lock(&self.state);
        let (result, wakers) = (change(&mut state.0), std::mem::take(&mut state.1));
        drop(state);
        self.changed.notify_all();
        wakers.into_iter().for_each(|(_, waker)| contain(|| waker.wake()));
        result
    }

    /// Sleeps until `take` gives something, or `timeout` has passed.
    pub(super) fn wait<R>(&self, timeout: Option<Duration>, mut take: impl FnMut(&mut T) -> Option<R>) -> Option<R> {
        let (deadline, mut state) = (Deadline::after(timeout), lock(&self.state));
        loop {
            state = match (take(&mut state.0), deadline.remaining()) {
                (Some(taken), _) => return Some(taken),
                (None, Some(Duration::ZERO)) => return None,
                (None, Some(left)) => self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0,
                (None, None) => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
            };
        }
    }

    /// `future` is a number that no other future of this signal has.
    pub(super) fn poll<R>(&self, future: u64, task: &Context<'_>, take: impl FnOnce(&mut T) -> Option<R>) -> Poll<R> {
        let mut state = lock(&self.state);
        let (taken, earlier) = (take(&mut state.0), withdraw(&mut state.1, future));
        state.1.extend(taken.is_none().then(|| (future, task.waker().clone())));
        // Dropping a waker can drop a task, and with it another future of this signal.
        drop((state, earlier));
        taken.map_or(Poll::Pending, Poll::Ready)
    }

    /// The async form of [`wait`](Self::wait).
    pub(super) async fn until<R>(&self, mut take: impl FnMut(&mut T) -> Option<R>) -> R {
        let waiter = Waiter(self, tick());
        std::future::poll_fn(|task| self.poll(waiter.1, task, &mut take)).await
    }
}

fn withdraw(wakers: &mut Vec<(u64, Waker)>, future: u64) -> Option<Waker> {
    wakers.iter().position(|waker| waker.0 == future).map(|at| wakers.swap_remove(at).1)
}

/// Takes a future's waker away when that is dropped, since the value may never change again.
struct Waiter<'a, T>(&'a Signal<T>, u64);

impl<T> Drop for Waiter<'_, T> {
    fn drop(&mut self) {
        let waker = withdraw(&mut lock(&self.0.state).1, self.1);
        drop(waker);
    }
}
