//! Awaiting completions.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::watched::Watched;
use crate::net::{failure, lock};
use crate::{Completion, Fields, Result};

/// A [completion queue](crate::Cq) that any number of tasks can await. Make its queue pairs first, or later through
/// [`with`](Self::with).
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
/// A completion that nobody awaits is kept, with its buffers, until somebody does.
pub struct Cq<F: Fields = ()> {
    watched: Watched,
    state: Mutex<State<F>>,
}

struct State<F: Fields> {
    cq: crate::Cq<F>,
    /// Polled and not handed out, oldest first.
    kept: VecDeque<Completion<F>>,
    /// How many futures there are for each token.
    claims: HashMap<u64, usize>,
}

/// Keeps [`Cq::next`] from the completions with one token.
struct Claim<'a, F: Fields>(&'a Cq<F>, u64);

impl<F: Fields> Drop for Claim<'_, F> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        let count = state.claims.remove(&self.1).filter(|&count| count > 1);
        state.claims.extend(count.map(|count| (self.1, count - 1)));
        let left_behind = state.kept.iter().any(|done| done.token() == self.1);
        drop(state);
        if left_behind {
            self.0.watched.waiters.wake_all();
        }
    }
}

impl<F: Fields> Cq<F> {
    /// Registers `cq` with the current runtime.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) outside a runtime, or unless the queue has a channel of its
    /// own, as it does by default.
    pub fn new(mut cq: crate::Cq<F>) -> Result<Self> {
        let kept = cq.wait(Duration::ZERO)?.collect();
        let fd = cq.fd().ok_or_else(|| failure!(InvalidInput, "cannot await a completion queue without a channel"))?;
        let watched = Watched::new(fd, Arc::default())?;
        Ok(Self { watched, state: Mutex::new(State { cq, kept, claims: HashMap::new() }) })
    }

    /// The oldest completion of a request that was posted with `token`. From this call on, and not only once it is
    /// awaited, [`next`](Self::next) passes over it.
    ///
    /// # Errors
    /// As [`Cq::poll`](crate::Cq::poll). A failed *request* is a completion.
    pub fn completion(&self, token: u64) -> impl Future<Output = Result<Completion<F>>> {
        *lock(&self.state).claims.entry(token).or_default() += 1;
        let claim = Claim(self, token);
        async move {
            let claim = claim;
            claim.0.find(|done, _| done.token() == token).await
        }
    }

    /// The oldest completion that no [`completion`](Self::completion) is waiting for.
    ///
    /// # Errors
    /// As there.
    pub async fn next(&self) -> Result<Completion<F>> {
        self.find(|done, claims| !claims.contains_key(&done.token())).await
    }

    /// Lends out the queue, to build a queue pair on it. Do not await or use `self` in there.
    pub fn with<R>(&self, call: impl FnOnce(&crate::Cq<F>) -> R) -> R {
        call(&lock(&self.state).cq)
    }

    async fn find(&self, wanted: impl Fn(&Completion<F>, &HashMap<u64, usize>) -> bool) -> Result<Completion<F>> {
        let next = || {
            let mut state = lock(&self.state);
            let State { cq, kept, claims } = &mut *state;
            let (before, mut searched) = (kept.len(), 0);
            loop {
                if let Some(at) = kept.range(searched..).position(|done| wanted(done, claims)) {
                    return Ok(kept.remove(searched + at));
                }
                searched = kept.len();
                kept.extend(cq.wait(Duration::ZERO)?);
                if kept.len() == searched {
                    break;
                }
            }
            drop(state);
            if searched > before {
                self.watched.waiters.wake_all();
            }
            Ok(None)
        };
        self.watched.until(next).await
    }
}

impl<F: Fields> fmt::Debug for Cq<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with(|cq| cq.fmt(f))
    }
}
