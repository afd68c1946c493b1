//! Completions that have been polled, sorted to the futures that wait for them. No step walks over the others.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::task::Waker;

use crate::completion::{Completion, Fields};

/// One future: the token that it claims, or none if it takes what is unclaimed, and its number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim(Option<u64>, u64);

pub struct Mailbox<F> {
    /// Numbers the completions and the futures, in the order in which they come.
    count: u64,
    /// By token, and then by number.
    kept: BTreeMap<(u64, u64), Completion<F>>,
    /// The number and token of the oldest completion of each token that has no claim.
    unclaimed: BTreeSet<(u64, u64)>,
    /// How many futures there are for each token.
    claims: HashMap<u64, usize>,
    waiting: BTreeMap<Claim, Waker>,
    due: Due,
}

/// Wakers for the caller to wake. There is usually one, which takes no allocation.
#[derive(Default)]
pub struct Due(Option<Waker>, Vec<Waker>);

impl Due {
    fn extend(&mut self, wakers: impl IntoIterator<Item = Waker>) {
        for waker in wakers {
            if self.0.is_none() { self.0 = Some(waker) } else { self.1.push(waker) }
        }
    }

    pub fn wake(self) {
        self.0.into_iter().chain(self.1).for_each(Waker::wake);
    }
}

impl<F: Fields> Mailbox<F> {
    pub fn new() -> Self {
        let (kept, unclaimed, claims, waiting, due) = Default::default();
        Self { count: 0, kept, unclaimed, claims, waiting, due }
    }

    fn number(&mut self) -> u64 {
        self.count += 1;
        self.count
    }

    /// The number and token of the oldest completion for a future that wants `token`.
    fn oldest(&self, token: Option<u64>) -> Option<(u64, u64)> {
        let Some(token) = token else { return self.unclaimed.first().copied() };
        self.kept.range((token, 0)..=(token, u64::MAX)).next().map(|(&(_, number), _)| (number, token))
    }

    /// Wakes the future that has waited longest for `token`, if there is something for it.
    fn wake_one(&mut self, token: Option<u64>) {
        let first = self.waiting.range(Claim(token, 0)..=Claim(token, u64::MAX)).next().map(|(&claim, _)| claim);
        if let Some(claim) = first.filter(|_| self.oldest(token).is_some()) {
            self.due.extend(self.waiting.remove(&claim));
        }
    }

    pub fn wake_all(&mut self) {
        self.due.extend(std::mem::take(&mut self.waiting).into_values());
    }

    pub fn take_due(&mut self) -> Due {
        std::mem::take(&mut self.due)
    }

    pub fn is_awaited(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn add(&mut self, done: Completion<F>) {
        let (token, number) = (done.token(), self.number());
        self.kept.insert((token, number), done);
        let claimed = Some(token).filter(|token| self.claims.contains_key(token));
        if claimed.is_none() {
            self.unclaimed.extend(self.oldest(Some(token)));
        }
        self.wake_one(claimed);
    }

    /// Adds a future, which must [`leave`](Self::leave).
    pub fn enter(&mut self, token: Option<u64>) -> Claim {
        if let Some(token) = token {
            *self.claims.entry(token).or_default() += 1;
            if let Some(oldest) = self.oldest(Some(token)) {
                self.unclaimed.remove(&oldest);
            }
        }
        Claim(token, self.number())
    }

    pub fn take(&mut self, claim: &Claim) -> Option<Completion<F>> {
        let (number, token) = self.oldest(claim.0)?;
        let done = self.kept.remove(&(token, number));
        if self.unclaimed.remove(&(number, token)) {
            self.unclaimed.extend(self.oldest(Some(token)));
        }
        done
    }

    /// The future must not be waiting already.
    pub fn wait(&mut self, claim: &Claim, waker: &Waker) {
        self.waiting.insert(*claim, waker.clone());
    }

    pub fn stop_waiting(&mut self, claim: &Claim) -> Option<Waker> {
        self.waiting.remove(claim)
    }

    /// Removes a future, and returns its waker. If it was woken for a completion that is still there, another is.
    pub fn leave(&mut self, claim: &Claim) -> Option<Waker> {
        let (waker, mut wanted) = (self.stop_waiting(claim), claim.0);
        if let Some(token) = claim.0 {
            let others = self.claims.remove(&token).map(|count| count - 1).filter(|&others| others > 0);
            self.claims.extend(others.map(|others| (token, others)));
            if others.is_none() {
                self.unclaimed.extend(self.oldest(Some(token)));
                wanted = None;
            }
        }
        self.wake_one(wanted);
        waker
    }
}
