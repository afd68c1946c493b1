//! Running an operation on the calling thread: spin for a while, then sleep.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::link::{Link, Operation, Side};
use super::signals::Bell;
use super::waiters::Ticket;
use super::{failure, lock};
use crate::device::Features;
use crate::error::{Error, Result};

/// How often a spinning thread looks at the descriptors, and how long one sleeps that could not get a bell.
const GLANCE: Duration = Duration::from_millis(10);
/// A yield that lasts longer than this has given the processor to another thread.
const LENT: Duration = Duration::from_micros(30);

/// The time of one call that has had to wait.
struct Clock {
    start: Instant,
    timeout: Option<Duration>,
    /// When it last looked at the descriptors, counted from the start.
    glanced: Duration,
    /// How long other threads have had the processor. That time has cost this one nothing, and is not spinning.
    lent: Duration,
}

impl Clock {
    fn start(timeout: Option<Duration>) -> Self {
        Self { start: Instant::now(), timeout, glanced: Duration::ZERO, lent: Duration::ZERO }
    }

    /// Lets a soft device's kernel threads run. `spent` is the time so far.
    fn give_way(&mut self, spent: Duration) {
        std::thread::yield_now();
        let gone = self.start.elapsed() - spent;
        if gone > LENT {
            self.lent += gone;
        }
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

/// A bell for each thread that has slept on a connection at the same time. All of them sleep on the device too, and
/// the one that takes an event rings the others.
#[derive(Default)]
pub(super) struct Sleepers(Mutex<Vec<(Arc<Bell>, Waker)>>);

impl Sleepers {
    fn take(&self) -> Option<(Arc<Bell>, Waker)> {
        let spare = lock(&self.0).pop();
        spare.or_else(|| Bell::new().ok().map(Arc::new).map(|bell| (bell.clone(), bell.into())))
    }
}

impl Link {
    pub fn set_timeout(&self, side: Side, timeout: Option<Duration>) {
        self.lock().timeouts[side as usize] = timeout;
    }

    /// Runs `operation` within its side's timeout.
    #[inline(always)]
    pub fn run<O: Operation>(&self, operation: O) -> Result<O::Output> {
        self.run_within(operation, || self.lock().timeouts[O::SIDE as usize])
    }

    pub fn run_for<O: Operation>(&self, operation: O, timeout: Option<Duration>) -> Result<O::Output> {
        self.run_within(operation, || timeout)
    }

    /// An operation that finishes in its first steps never looks at the clock or its timeout.
    #[inline(always)]
    fn run_within<O: Operation>(&self, mut operation: O, timeout: impl Fn() -> Option<Duration>) -> Result<O::Output> {
        let (mut steps, mut clock) = ((self.first_runs * O::STEPS).max(1), None);
        loop {
            if let Some(outcome) = self.spin(&mut operation) {
                return outcome;
            }
            steps -= 1;
            if steps == 0 {
                let clock = clock.get_or_insert_with(|| Clock::start(timeout()));
                if let Some(outcome) = self.pause(&mut operation, clock) {
                    return outcome;
                }
                steps = O::STEPS;
            }
        }
    }

    /// What is done between two runs of steps. Once the time for spinning is over, it sleeps until the end.
    #[inline(never)]
    fn pause<O: Operation>(&self, operation: &mut O, clock: &mut Clock) -> Option<Result<O::Output>> {
        let spent = clock.start.elapsed();
        let waited = if spent - clock.lent >= self.spin || clock.timeout.is_some_and(|timeout| spent >= timeout) {
            let sleeper = self.sleepers.take();
            let waited = self.sleep(operation, sleeper.as_ref(), clock).map(Some);
            lock(&self.sleepers.0).extend(sleeper);
            waited
        } else if spent - clock.glanced >= GLANCE {
            clock.glanced = spent;
            self.raised().map(|raised| self.step(operation, Some(raised), None))
        } else {
            if !self.pd.context().capabilities().has(Features::OFFLOAD) {
                clock.give_way(spent);
            }
            Ok(None)
        };
        waited.unwrap_or_else(|error| {
            self.abandon(operation);
            Some(Err(error))
        })
    }

    /// The outer error is of the waiting, and the inner one the operation's.
    fn sleep<O: Operation>(
        &self,
        operation: &mut O,
        sleeper: Option<&(Arc<Bell>, Waker)>,
        clock: &Clock,
    ) -> Result<Result<O::Output>> {
        let (bell, waker) = sleeper.map(|(bell, waker)| (&**bell, waker)).unzip();
        let (mut raised, mut expired, mut ticket) = (None, None, Ticket::default());
        loop {
            let waiter = waker.filter(|_| expired.is_none()).map(|waker| (&mut ticket, waker));
            if let Some(outcome) = self.step(operation, raised, waiter) {
                return Ok(outcome);
            }
            if let Some(timeout) = expired {
                return Err(self.timed_out(O::ACTION, timeout));
            }
            let (timeout, left) = (clock.timeout, clock.timeout.map(|all| all.saturating_sub(clock.start.elapsed())));
            let nap = if bell.is_some() { left } else { Some(left.map_or(GLANCE, |left| left.min(GLANCE))) };
            let woken = self.signals.wait(bell, nap);
            self.waiters.remove(&mut ticket);
            (raised, expired) = (Some(woken?), timeout.filter(|_| left == Some(Duration::ZERO)));
        }
    }

    #[cold]
    fn timed_out(&self, action: &str, timeout: Duration) -> Error {
        failure!(TimedOut, "cannot {action} {} within the timeout of {timeout:?}", self.peer)
    }
}
