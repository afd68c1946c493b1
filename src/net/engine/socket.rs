//! An engine that many threads and tasks can use at once.

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use super::descriptors::{Descriptors, Readable};
use super::operation::{Operation, Side, step, step_and_arm};
use super::reactor::Engine;
use super::readiness::Readiness;
use super::waiters::{Ticket, Waiters};
use crate::error::{ErrorKind, Result};
use crate::memory::Pd;
use crate::util::lock;

struct State {
    engine: Engine,
    /// The limit on a blocking call, for each side.
    timeouts: [Option<Duration>; 2],
    readiness: Readiness,
    /// Whether a waker has been added since all were last woken.
    is_awaited: bool,
}

/// An engine behind a lock, and those who wait for it to change. Every public type wraps one.
pub struct Socket {
    state: Mutex<State>,
    pub descriptors: Arc<Descriptors>,
    pub waiters: Arc<Waiters>,
    pub pd: Pd,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// How long a blocking call polls before it sleeps.
    pub spin: Duration,
    is_direct: bool,
}

impl Socket {
    pub fn new(mut engine: Engine) -> Self {
        Self {
            descriptors: engine.descriptors.clone(),
            waiters: Arc::default(),
            pd: engine.queue().qp.pd().clone(),
            local: engine.id.local_addr().unwrap_or(engine.peer),
            peer: engine.peer,
            spin: engine.options.spin_on(engine.context()),
            is_direct: engine.is_direct(),
            state: Mutex::new(State {
                engine,
                timeouts: [None; 2],
                readiness: Readiness::default(),
                is_awaited: false,
            }),
        }
    }

    pub fn timeout(&self, side: Side) -> Option<Duration> {
        lock(&self.state).timeouts[side as usize]
    }

    pub fn set_timeout(&self, side: Side, timeout: Option<Duration>) {
        lock(&self.state).timeouts[side as usize] = timeout;
    }

    /// Starts or stops signalling an event loop.
    pub fn serve_event_loop(&self, serves: bool) {
        let mut state = lock(&self.state);
        state.readiness = if serves { Readiness::opened() } else { Readiness::default() };
        self.descriptors.signal(false);
        self.unlock(state);
    }

    /// Wakes whoever waits, if the engine has changed.
    #[inline(always)]
    fn unlock(&self, mut state: MutexGuard<'_, State>) {
        if state.is_awaited | state.readiness.needs_update {
            self.unlock_and_wake(state);
        } else {
            state.engine.protocol.session.changed = false;
        }
    }

    #[cold]
    #[inline(never)]
    fn unlock_and_wake(&self, mut state: MutexGuard<'_, State>) {
        if self.take_change(&mut state) && std::mem::take(&mut state.is_awaited) {
            drop(state);
            self.waiters.wake_all();
        }
    }

    /// Returns whether the engine has changed.
    fn take_change(&self, state: &mut State) -> bool {
        let changed = std::mem::take(&mut state.engine.protocol.session.changed);
        if state.readiness.needs_update {
            state.readiness.update(&self.descriptors, changed);
        }
        changed
    }

    /// Does something that never has to wait.
    pub fn with<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let mut state = lock(&self.state);
        let outcome = action(&mut state.engine);
        self.unlock(state);
        outcome
    }

    /// Does all of `operation`, if its shortcut applies.
    #[inline(always)]
    pub fn shortcut<O: Operation>(&self, operation: &mut O) -> Option<O::Output> {
        if !operation.has_shortcut() {
            return None;
        }
        let mut state = lock(&self.state);
        let Some(output) = operation.shortcut(&mut state.engine) else {
            self.unlock_and_wake(state);
            return None;
        };
        self.unlock(state);
        Some(output)
    }

    /// Steps `operation` once, for a caller that does not sleep.
    #[inline(never)]
    pub fn step<O: Operation>(&self, operation: &mut O) -> Option<Result<O::Output>> {
        let mut state = lock(&self.state);
        let outcome = step(&mut state.engine, operation);
        self.unlock(state);
        outcome
    }

    /// Steps `operation` once, after acting on `readable`. If it cannot finish, the descriptors tell of the next event,
    /// and `waiter` is woken when another caller changes the engine.
    pub fn step_and_arm<O: Operation>(
        &self,
        operation: &mut O,
        readable: Option<Readable>,
        waiter: Option<(&mut Ticket, &Waker)>,
    ) -> Option<Result<O::Output>> {
        let mut state = lock(&self.state);
        let outcome = step_and_arm(&mut state.engine, operation, readable);
        if let (None, Some((ticket, waker))) = (&outcome, waiter) {
            // The others are woken for what this step changed, and this waiter only for what comes later.
            let others = self.take_change(&mut state).then(|| self.waiters.take());
            let replaced = self.waiters.add(ticket, waker);
            state.is_awaited = true;
            drop((state, replaced));
            others.into_iter().for_each(|others| self.waiters.wake_these(others));
        } else {
            self.unlock(state);
        }
        outcome
    }

    /// Like [`step_and_arm`](Self::step_and_arm), for the channels that are readable now.
    pub fn serve<O: Operation>(&self, operation: &mut O) -> Result<Option<Result<O::Output>>> {
        Ok(self.step_and_arm(operation, Some(self.descriptors.readable()?), None))
    }

    pub fn cancel(&self, operation: &mut impl Operation) {
        self.with(|engine| operation.cancel(engine));
    }

    /// Runs `operation` if it need not wait. Otherwise the descriptor becomes readable when it is worth trying again.
    pub fn try_run<O: Operation>(&self, mut operation: O) -> Result<O::Output> {
        let mut state = lock(&self.state);
        let State { engine, readiness, .. } = &mut *state;
        let mut used_event = false;
        let quickly = operation.has_shortcut().then(|| operation.shortcut(engine)).flatten();
        let outcome = quickly.map(Ok).or_else(|| step(engine, &mut operation)).or_else(|| {
            used_event = true;
            match self.descriptors.readable() {
                Ok(readable) => step_and_arm(engine, &mut operation, Some(readable)),
                Err(error) => Some(Err(error)),
            }
        });
        if let Some(outcome) = outcome {
            readiness.finished(O::SIDE, used_event);
            self.unlock(state);
            return outcome;
        }
        operation.cancel(engine);
        let changed = std::mem::take(&mut engine.protocol.session.changed);
        readiness.blocked(&self.descriptors, O::SIDE, changed);
        drop(state);
        if changed {
            self.waiters.wake_all();
        }
        Err(ErrorKind::WouldBlock.into())
    }

    /// For the `Debug` of a type called `name`.
    pub fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.pd.context().name();
        f.debug_struct(name)
            .field("device", &device)
            .field("local", &self.local)
            .field("peer", &self.peer)
            .field("direct", &self.is_direct)
            .finish()
    }
}
