//! Running an operation on the calling thread: spin for a while, then sleep.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::link::{Link, Operation, Side};
use super::signals::Bell;
use super::{failure, lock};
use crate::{Error, Result};

/// Steps between two looks at the clock. A step is pause enough: a spin-loop hint only adds latency.
const STEPS: u32 = 16;
/// How often a spinning thread looks at the descriptors, and how long one sleeps that could not get a bell.
const GLANCE: Duration = Duration::from_millis(10);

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
    #[inline]
    pub fn run<O: Operation>(&self, mut operation: O) -> Result<O::Output> {
        self.step(&mut operation, None, None).unwrap_or_else(|| {
            let timeout = self.lock().timeouts[O::SIDE as usize];
            self.run_for(operation, timeout)
        })
    }

    pub fn run_for<O: Operation>(&self, mut operation: O, timeout: Option<Duration>) -> Result<O::Output> {
        self.wait(&mut operation, timeout).unwrap_or_else(|error| {
            self.abandon(&mut operation);
            Err(error)
        })
    }

    /// The outer error is of the waiting, and the inner one the operation's.
    fn wait<O: Operation>(&self, operation: &mut O, timeout: Option<Duration>) -> Result<Result<O::Output>> {
        let spin = self.spin.min(timeout.unwrap_or(Duration::MAX));
        let start = (timeout.is_some() || !spin.is_zero()).then(Instant::now);
        let elapsed = || start.map_or(Duration::ZERO, |start| start.elapsed());
        let (mut spent, mut glanced) = (Duration::ZERO, Duration::ZERO);
        while spent < spin {
            let mut raised = None;
            if spent - glanced >= GLANCE {
                (raised, glanced) = (Some(self.raised()?), spent);
            }
            for _ in 0..STEPS {
                if let Some(outcome) = self.step(operation, raised.take(), None) {
                    return Ok(outcome);
                }
            }
            spent = elapsed();
        }
        let sleeper = self.sleepers.take();
        let outcome =
            self.sleep(operation, sleeper.as_ref(), || timeout.map(|all| (all, all.saturating_sub(elapsed()))));
        lock(&self.sleepers.0).extend(sleeper);
        outcome
    }

    /// `time` gives the timeout and what is left of it.
    fn sleep<O: Operation>(
        &self,
        operation: &mut O,
        sleeper: Option<&(Arc<Bell>, Waker)>,
        time: impl Fn() -> Option<(Duration, Duration)>,
    ) -> Result<Result<O::Output>> {
        let (bell, waker) = sleeper.map(|(bell, waker)| (&**bell, waker)).unzip();
        let (mut raised, mut expired) = (None, None);
        loop {
            if let Some(outcome) = self.step(operation, raised, waker.filter(|_| expired.is_none())) {
                return Ok(outcome);
            }
            if let Some(timeout) = expired {
                return Err(self.timed_out(O::ACTION, timeout));
            }
            let (timeout, left) = time().unzip();
            let nap = if bell.is_some() { left } else { Some(left.map_or(GLANCE, |left| left.min(GLANCE))) };
            let woken = self.signals.wait(bell, nap);
            if let Some(waker) = waker {
                self.waiters.remove(waker);
            }
            (raised, expired) = (Some(woken?), timeout.filter(|_| left == Some(Duration::ZERO)));
        }
    }

    #[cold]
    fn timed_out(&self, action: &str, timeout: Duration) -> Error {
        failure!(TimedOut, "cannot {action} {} within the timeout of {timeout:?}", self.peer)
    }
}
