//! An engine that many threads and tasks can use at once, and the operations that they run on it.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use super::blocking::Sleepers;
use super::close::Shutdown;
use super::engine::Engine;
use super::signals::{Raised, Signals};
use super::waiters::{Ticket, Waiters};
use super::{failure, lock};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Pd;

/// The direction that an operation belongs to, for its timeout and for an event loop's wake-ups.
#[derive(Clone, Copy, Debug)]
pub enum Side {
    Recv,
    Send,
}

/// One call of the program's, as a state machine.
pub trait Operation {
    type Output;
    const SIDE: Side;
    /// Goes between "cannot" and the peer's address.
    const ACTION: &'static str;
    /// Steps between two looks at the clock, in a blocking call. A step is pause enough: a spin-loop hint only adds
    /// latency. A call for long messages has fewer, and so yields sooner to a soft device that is moving them.
    const STEPS: u32 = 16;

    /// Goes as far as it can. `None` asks to be called again when the engine has changed.
    fn step(&mut self, engine: &mut Engine) -> Result<Option<Self::Output>>;

    /// Lets go of what it holds in the engine, after an error, a timeout or a cancellation.
    fn abandon(&mut self, _: &mut Engine) {}
}

/// What a program's event loop knows of one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Interest {
    None,
    /// It was told that a call would block, and sleeps until the descriptor is readable.
    Waiting,
    /// Another call has since used up the event for that, so the bell stands in.
    Owed,
    /// The bell was ringing when the other side last blocked, so the loop has had its chance to see it.
    Told,
}

pub(super) struct State {
    pub engine: Engine,
    /// For each side.
    pub timeouts: [Option<Duration>; 2],
    interest: [Interest; 2],
    ringing: bool,
    /// False while the bell is as it should be for `interest`, whatever changes.
    is_watched: bool,
    /// Whether a waker has been added since all were last woken.
    is_awaited: bool,
}

pub struct Link {
    state: Arc<Mutex<State>>,
    pub(super) signals: Arc<Signals>,
    pub(crate) waiters: Arc<Waiters>,
    pub(super) sleepers: Sleepers,
    pub(crate) pd: Pd,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(super) spin: Duration,
    /// How many runs of steps a blocking call makes before its first pause.
    pub(super) first_runs: u32,
    /// Whether a drop has something left to do.
    open: AtomicBool,
    process: u32,
}

impl Link {
    pub fn new(engine: Engine) -> Self {
        let spin = engine.options.spin_on(engine.queue.qp.pd().context());
        Self {
            signals: engine.signals.clone(),
            waiters: Arc::default(),
            sleepers: Sleepers::default(),
            pd: engine.queue.qp.pd().clone(),
            local: engine.id.local_addr().unwrap_or(engine.peer),
            peer: engine.peer,
            spin,
            // siw moves a short message with no thread of its own, so a yield would only delay it.
            first_runs: if spin.is_zero() {
                0
            } else if engine.is_iwarp() {
                8
            } else {
                1
            },
            open: AtomicBool::new(false),
            process: std::process::id(),
            state: Arc::new(Mutex::new(State {
                engine,
                timeouts: [None; 2],
                interest: [Interest::None; 2],
                ringing: false,
                is_watched: false,
                is_awaited: false,
            })),
        }
    }

    /// Another handle, to finish what a drop has begun. The program's event loop has no part in that.
    pub(super) fn heir(&self) -> Self {
        let mut state = self.lock();
        (state.interest, state.is_watched) = ([Interest::None; 2], false);
        self.signals.bell.silence();
        Self {
            state: self.state.clone(),
            signals: self.signals.clone(),
            waiters: Arc::default(),
            sleepers: Sleepers::default(),
            pd: self.pd.clone(),
            open: AtomicBool::new(false),
            ..*self
        }
    }

    /// Notes that the program gets the connection. Messages may have come with the handshake, so an event loop should
    /// look once.
    pub fn opened(&self) {
        self.open.store(true, Ordering::Relaxed);
        let mut state = self.lock();
        (state.interest[Side::Recv as usize], state.is_watched) = (Interest::Owed, true);
        self.unlock(state);
    }

    /// Whether it has yet to be closed, and by this process: a forked child must leave its parent's connection alone.
    pub fn needs_closing(&self) -> bool {
        self.open.load(Ordering::Relaxed) && self.process == std::process::id()
    }

    /// Leaves nothing for a drop to do.
    pub fn closed(&self) {
        self.open.store(false, Ordering::Relaxed);
    }

    /// Disconnects after a `close` with this `outcome`, as the program may still hold the connection.
    pub fn hang_up(&self, outcome: Result<()>) -> Result<()> {
        outcome.and(self.stop(failure!(Disconnected, "this side has closed the connection to {}", self.peer)))
    }

    pub fn abort(&self) -> Result<()> {
        self.stop(failure!(Disconnected, "this side has aborted the connection to {}", self.peer))
    }

    /// Disconnects, and waits until the device has stopped.
    fn stop(&self, error: Error) -> Result<()> {
        self.closed();
        self.act(|engine| {
            engine.fail(error);
            engine.await_stop()
        })
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Wakes whoever waits, if the engine has changed.
    #[inline(always)]
    fn unlock(&self, mut state: MutexGuard<'_, State>) {
        if self.take_change(&mut state) && std::mem::take(&mut state.is_awaited) {
            drop(state);
            self.waiters.wake_all();
        }
    }

    /// Says whether the engine has changed.
    #[inline(always)]
    fn take_change(&self, state: &mut State) -> bool {
        let changed = std::mem::take(&mut state.engine.changed);
        if state.is_watched {
            self.tell_event_loop(state, changed);
        }
        changed
    }

    fn tell_event_loop(&self, state: &mut State, changed: bool) {
        for interest in &mut state.interest {
            if changed && *interest != Interest::None {
                *interest = Interest::Owed;
            }
        }
        if state.interest.contains(&Interest::Owed) && !std::mem::replace(&mut state.ringing, true) {
            self.signals.bell.ring();
        }
        state.is_watched = state.interest.iter().any(|interest| matches!(interest, Interest::Waiting | Interest::Told));
    }

    /// Makes an operation that needs to look at the engine first.
    pub fn prepare<O>(&self, make: impl FnOnce(&Engine) -> Result<O>) -> Result<O> {
        make(&self.lock().engine)
    }

    /// Does something that never has to wait.
    pub fn act<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let mut state = self.lock();
        let outcome = action(&mut state.engine);
        self.unlock(state);
        outcome
    }

    /// Steps `operation` once, for a caller that does not sleep.
    #[inline(always)]
    pub(super) fn spin<O: Operation>(&self, operation: &mut O) -> Option<Result<O::Output>> {
        let mut state = self.lock();
        let outcome = step(&mut state.engine, operation, None, false);
        self.unlock(state);
        outcome
    }

    /// Steps `operation` once, after acting on `raised`. If it cannot finish, `waiter` is woken at the next change.
    pub(crate) fn step<O: Operation>(
        &self,
        operation: &mut O,
        raised: Option<Raised>,
        waiter: Option<(&mut Ticket, &Waker)>,
    ) -> Option<Result<O::Output>> {
        let mut state = self.lock();
        let outcome = step(&mut state.engine, operation, raised, raised.is_some() || waiter.is_some());
        if let (None, Some((ticket, waker))) = (&outcome, waiter) {
            // The others are woken for what this step changed, and this one only for what comes later.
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

    pub fn abandon<O: Operation>(&self, operation: &mut O) {
        self.act(|engine| operation.abandon(engine));
    }

    /// The descriptors that are readable now.
    pub(crate) fn raised(&self) -> Result<Raised> {
        self.signals.wait(None, Some(Duration::ZERO))
    }

    /// Runs `operation` if it need not wait. Otherwise the descriptor becomes readable when it is worth trying again.
    pub fn attempt<O: Operation>(&self, mut operation: O) -> Result<O::Output> {
        let (this, other) = (O::SIDE as usize, 1 - O::SIDE as usize);
        let mut state = self.lock();
        state.is_watched = true;
        let mut outcome = step(&mut state.engine, &mut operation, None, false);
        let mut interest = if state.interest[this] == Interest::None { Interest::None } else { Interest::Owed };
        if outcome.is_none() {
            match self.raised() {
                Ok(raised) => outcome = step(&mut state.engine, &mut operation, Some(raised), true),
                Err(error) => outcome = Some(Err(error)),
            }
            // After a success there may be more, whose event has just been used up.
            interest = Interest::Owed;
        }
        if outcome.is_none() {
            operation.abandon(&mut state.engine);
            // The bell rings on for the other side, but only once: a loop that holds back from it must not spin.
            state.interest[other] = match state.interest[other] {
                Interest::None => Interest::None,
                _ if state.engine.changed => Interest::Told,
                Interest::Owed => Interest::Told,
                Interest::Told | Interest::Waiting => Interest::Waiting,
            };
            let ring = state.interest[other] == Interest::Told;
            match (std::mem::replace(&mut state.ringing, ring), ring) {
                (_, true) => self.signals.bell.ring(),
                (true, false) => self.signals.bell.silence(),
                (false, false) => {}
            }
            state.interest[this] = Interest::Waiting;
            let changed = std::mem::take(&mut state.engine.changed);
            drop(state);
            if changed {
                self.waiters.wake_all();
            }
            return Err(ErrorKind::WouldBlock.into());
        }
        // Only a receiver is owed a wake-up for what it has left; a sender goes on until it would block.
        state.interest[this] = if matches!(O::SIDE, Side::Recv) { interest } else { Interest::None };
        self.unlock(state);
        outcome.unwrap_or_else(|| Err(ErrorKind::WouldBlock.into()))
    }

    /// Shuts sending down without waiting; if the frame finds no room, it goes out during a later call.
    pub fn writer_gone(&self) {
        if !self.needs_closing() {
            return;
        }
        if std::thread::panicking() {
            self.act(|engine| {
                engine.fail(failure!(Disconnected, "the thread that wrote to {} has panicked", self.peer))
            });
        } else {
            self.spin(&mut Shutdown);
        }
    }

    /// For the `Debug` of a type called `name`.
    pub fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.pd.context().name();
        f.debug_struct(name).field("device", &device).field("local", &self.local).field("peer", &self.peer).finish()
    }
}

/// If it gives `None` to a caller that `will_sleep`, the descriptors tell of whatever happens next.
#[inline(always)]
fn step<O: Operation>(
    engine: &mut Engine,
    operation: &mut O,
    raised: Option<Raised>,
    will_sleep: bool,
) -> Option<Result<O::Output>> {
    let had_spent = engine.has_spent();
    match raised {
        Some(raised) => engine.serve(raised),
        None if will_sleep => engine.pump_all(),
        None => engine.pump(),
    }
    let outcome = loop {
        match operation.step(engine) {
            Ok(None) if will_sleep && !engine.armed => engine.arm(),
            Ok(outcome) => break outcome.map(Ok),
            Err(error) => {
                operation.abandon(engine);
                break Some(Err(engine.blame(error)));
            }
        }
    };
    if had_spent {
        engine.free_spent();
    }
    // This has used up the event that others sleep for, so one of them must arm the queue.
    engine.changed |= raised.is_some() && !engine.armed;
    outcome
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.all.as_fd()
    }
}
