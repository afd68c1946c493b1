//! Keeping a region or an address handle alive while requests use it, without counting a reference for each request.

use std::sync::{Arc, Mutex};

use super::ring::Ledger;
use super::state::Uses;
use crate::util::{lock, tick};

/// What is attached to one queue pair or shared receive queue.
pub(crate) struct Attachments {
    /// No other queue has it.
    pub(crate) queue: u64,
    process: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ledgers: Vec<Arc<Ledger>>,
    last_number: u32,
    /// What was attached by holds that are gone, and may still be used by a request.
    detached: Vec<(Uses, Box<dyn Send + Sync>)>,
}

impl Attachments {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { queue: tick(), process: std::process::id(), state: Mutex::default() })
    }

    /// From now on only requests in `ledgers` can be in the device's hands.
    pub(crate) fn set_ledgers(&self, ledgers: Vec<Arc<Ledger>>) {
        self.update(|state| std::mem::replace(&mut state.ledgers, ledgers));
    }

    /// False once the queue has been destroyed.
    pub(crate) fn has_ledgers(&self) -> bool {
        !lock(&self.state).ledgers.is_empty()
    }

    /// Changes the state, and lets go of what is no longer used. Nothing is dropped under the lock, as that can run
    /// the application's code.
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        let State { ledgers, detached, .. } = &mut *state;
        let unused: Vec<_> =
            detached.extract_if(.., |(number, _)| !ledgers.iter().any(|ledger| ledger.uses(*number))).collect();
        drop(state);
        drop(unused);
        result
    }

    /// Attaches `value`.
    pub(crate) fn hold(self: &Arc<Self>, value: impl Send + Sync + 'static) -> Hold {
        // Two attachments with one number only keep each other alive for longer.
        let uses = self.update(|state| {
            state.last_number = state.last_number % (Uses::ANY.0 - 1) + 1;
            Uses(state.last_number)
        });
        Hold { value: Mutex::new(Some(Box::new(value))), uses, queue: self.queue, attachments: self.clone() }
    }
}

/// Keeps a value alive until this is dropped and no request that `uses` it is in flight.
pub(crate) struct Hold {
    /// The lock only keeps the types that contain this unwind safe.
    value: Mutex<Option<Box<dyn Send + Sync>>>,
    pub(crate) uses: Uses,
    pub(crate) queue: u64,
    attachments: Arc<Attachments>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        // In a forked child the lock may be held by a thread that is not there, and nothing is freed anyway.
        if self.attachments.process == std::process::id() {
            let value = lock(&self.value).take();
            self.attachments.update(|state| state.detached.extend(value.map(|value| (self.uses, value))));
        }
    }
}
