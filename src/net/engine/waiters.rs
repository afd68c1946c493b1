//! The threads and tasks that wait for one thing.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use crate::util::lock;

/// One waiter's entry among the [`Waiters`], until it is woken or removed.
#[derive(Debug, Default)]
pub struct Ticket(Option<(u64, usize)>);

impl Ticket {
    #[cfg(feature = "tokio")]
    #[inline]
    pub fn is_issued(&self) -> bool {
        self.0.is_some()
    }
}

#[derive(Debug, Default)]
struct Lists {
    /// Counts the times that all were woken, which voids their tickets.
    round: u64,
    waiting: Vec<Option<Waker>>,
    /// The indices that waiters have left in this round.
    vacant: Vec<usize>,
    /// Empty; it replaces `waiting` while that is being woken, so that nothing is allocated.
    spare: Vec<Option<Waker>>,
}

/// A set of wakers, which is itself a waker. All are woken together, so none that is cancelled, or is no longer polled,
/// takes the wake-up with it.
///
/// Waking or dropping a waker may run any code, so neither is done under a lock.
#[derive(Debug, Default)]
pub struct Waiters(Mutex<Lists>);

impl Waiters {
    /// Returns the waker that the ticket stood for until now, if that was another.
    pub fn add(&self, ticket: &mut Ticket, waker: &Waker) -> Option<Waker> {
        let Lists { round, waiting, vacant, .. } = &mut *lock(&self.0);
        let held = ticket.0.filter(|(issued, _)| issued == round).map(|(_, at)| at);
        let at = held.or_else(|| vacant.pop()).unwrap_or_else(|| {
            waiting.push(None);
            waiting.len() - 1
        });
        ticket.0 = Some((*round, at));
        let is_known = waiting[at].as_ref().is_some_and(|known| known.will_wake(waker));
        if is_known { None } else { waiting[at].replace(waker.clone()) }
    }

    #[inline]
    pub fn remove(&self, ticket: &mut Ticket) {
        if let Some((issued, at)) = ticket.0.take() {
            self.vacate(issued, at);
        }
    }

    fn vacate(&self, issued: u64, at: usize) {
        let mut lists = lock(&self.0);
        if issued == lists.round {
            lists.vacant.push(at);
            let waker = lists.waiting[at].take();
            drop((lists, waker));
        }
    }

    /// Takes the wakers out, for [`wake_these`](Self::wake_these).
    pub fn take(&self) -> Vec<Option<Waker>> {
        let Lists { round, waiting, vacant, spare } = &mut *lock(&self.0);
        *round += 1;
        if vacant.len() == waiting.len() {
            waiting.clear();
        }
        vacant.clear();
        if waiting.is_empty() { Vec::new() } else { std::mem::replace(waiting, std::mem::take(spare)) }
    }

    pub fn wake_these(&self, mut woken: Vec<Option<Waker>>) {
        if !woken.is_empty() {
            woken.drain(..).flatten().for_each(Waker::wake);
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
