//! A value whose changes a thread or a task can wait for.

use std::sync::{Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::util::lock;
use crate::util::wait::Deadline;

#[derive(Default)]
pub(super) struct Signal<T> {
    state: Mutex<(T, Vec<Waker>)>,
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
        wakers.into_iter().for_each(Waker::wake);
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

    pub(super) fn poll<R>(&self, task: &Context<'_>, take: impl FnOnce(&mut T) -> Option<R>) -> Poll<R> {
        let (value, wakers) = &mut *lock(&self.state);
        let taken = take(value);
        if taken.is_none() && !wakers.iter().any(|waker| waker.will_wake(task.waker())) {
            wakers.push(task.waker().clone());
        }
        taken.map_or(Poll::Pending, Poll::Ready)
    }

    /// The async form of [`wait`](Self::wait).
    pub(super) async fn until<R>(&self, mut take: impl FnMut(&mut T) -> Option<R>) -> R {
        std::future::poll_fn(|task| self.poll(task, &mut take)).await
    }
}
