//! The threads and tasks that wait for one thing.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use super::lock;

/// A set of wakers that is itself one. All are woken together, so none that is cancelled takes the wake-up with it.
#[derive(Debug, Default)]
pub struct Waiters(Mutex<Vec<Waker>>);

impl Waiters {
    pub fn add(&self, waker: &Waker) {
        let mut wakers = lock(&self.0);
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }

    /// Only for a waker that stands for a single operation.
    pub fn remove(&self, waker: &Waker) {
        lock(&self.0).retain(|known| !known.will_wake(waker));
    }

    /// Takes the wakers out, for [`wake_these`](Self::wake_these).
    pub fn take(&self) -> Vec<Waker> {
        let mut wakers = lock(&self.0);
        if wakers.is_empty() { Vec::new() } else { std::mem::take(&mut *wakers) }
    }

    /// A waker may run any code, so call this with no lock held.
    pub fn wake_these(&self, mut woken: Vec<Waker>) {
        if !woken.is_empty() {
            woken.drain(..).for_each(Waker::wake);
            // The list goes back, to spare an allocation.
            let mut wakers = lock(&self.0);
            woken.append(&mut wakers);
            *wakers = woken;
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
