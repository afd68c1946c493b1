//! The threads and tasks that wait for one thing.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use super::lock;

/// How many of the latest wakers a new one is compared with. Twins further back go when the list would grow.
const RECENT: usize = 8;

#[derive(Debug, Default)]
struct Lists {
    waiting: Vec<Waker>,
    /// Empty; it takes the other's place while that is being woken, so that nothing is allocated.
    spare: Vec<Waker>,
}

/// A set of wakers that is itself one. All are woken together, so none that is cancelled takes the wake-up with it.
#[derive(Debug, Default)]
pub struct Waiters(Mutex<Lists>);

impl Waiters {
    pub fn add(&self, waker: &Waker) {
        let waiting = &mut lock(&self.0).waiting;
        if waiting.iter().rev().take(RECENT).any(|known| known.will_wake(waker)) {
            return;
        }
        if waiting.len() > RECENT && waiting.len() == waiting.capacity() {
            waiting.sort_unstable_by_key(Waker::data);
            waiting.dedup_by(|a, b| a.will_wake(b));
            waiting.reserve(waiting.len());
        }
        waiting.push(waker.clone());
    }

    /// Only for a waker that stands for a single operation.
    pub fn remove(&self, waker: &Waker) {
        lock(&self.0).waiting.retain(|known| !known.will_wake(waker));
    }

    /// Takes the wakers out, for [`wake_these`](Self::wake_these).
    pub fn take(&self) -> Vec<Waker> {
        let Lists { waiting, spare } = &mut *lock(&self.0);
        if waiting.is_empty() { Vec::new() } else { std::mem::replace(waiting, std::mem::take(spare)) }
    }

    /// A waker may run any code, so call this with no lock held.
    pub fn wake_these(&self, mut woken: Vec<Waker>) {
        if !woken.is_empty() {
            woken.drain(..).for_each(Waker::wake);
            lock(&self.0).spare = woken;
        }
    }

    pub fn wake_all(&self) {
        self.wake_these(self.take());
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}
