//! Running an operation on the calling thread: spin for a while, then sleep.

use std::time::{Duration, Instant};

use super::descriptors::{POLL_INTERVAL, Readable};
use super::operation::Operation;
use super::socket::Socket;
use super::waiters::Ticket;
use crate::device::{Features, Protocol};
use crate::error::{Result, error};

/// A yield that lasts longer than this has given the processor to another thread.
const REAL_YIELD: Duration = Duration::from_micros(30);

impl Socket {
    /// Runs `operation` within its side's timeout.
    #[inline(always)]
    pub fn run<O: Operation>(&self, mut operation: O) -> Result<O::Output> {
        match self.shortcut(&mut operation) {
            Some(output) => Ok(output),
            None => self.run_in_steps(operation),
        }
    }

    #[inline(never)]
    pub fn run_in_steps<O: Operation>(&self, mut operation: O) -> Result<O::Output> {
        self.step(&mut operation).unwrap_or_else(|| self.wait(&mut operation, None))
    }

    /// Steps `operation` until it is done, or `limit` or else its side's timeout has passed.
    #[inline(never)]
    pub(super) fn wait<O: Operation>(&self, operation: &mut O, limit: Option<Duration>) -> Result<O::Output> {
        let outcome = self.spin_then_sleep(operation, limit);
        outcome.inspect_err(|_| self.cancel(operation))?
    }

    /// The outer error is that of the waiting, and the inner one is the operation's.
    fn spin_then_sleep<O: Operation>(&self, operation: &mut O, limit: Option<Duration>) -> Result<Result<O::Output>> {
        let limits = self.pd.context().capabilities();
        // An operation that finishes in its first steps never reads the clock. siw moves a short message without a
        // thread of its own, so an early yield would only delay the message.
        let first_runs = if limits.protocol == Protocol::IWARP { 8 } else { 1 };
        let mut steps = if self.spin.is_zero() { 0 } else { first_runs * O::STEPS - 1 };
        // `yielded` is how long other threads have had the processor. That time is not spinning.
        let (mut clock, mut served, mut yielded) = (None, Duration::ZERO, Duration::ZERO);
        loop {
            for _ in 0..std::mem::replace(&mut steps, O::STEPS) {
                if let Some(outcome) = self.step(operation) {
                    return Ok(outcome);
                }
            }
            let (start, timeout) =
                *clock.get_or_insert_with(|| (Instant::now(), limit.or_else(|| self.timeout(O::SIDE))));
            let spent = start.elapsed();
            if spent - yielded >= self.spin || timeout.is_some_and(|timeout| spent >= timeout) {
                return self.sleep(operation, start, timeout);
            } else if spent - served >= POLL_INTERVAL {
                served = spent;
                if let Some(outcome) = self.serve(operation)? {
                    return Ok(outcome);
                }
            } else if !limits.has(Features::OFFLOAD) {
                // The kernel threads of a software device need the processor.
                std::thread::yield_now();
                yielded += Some(start.elapsed() - spent).filter(|&gone| gone > REAL_YIELD).unwrap_or_default();
            }
        }
    }

    /// Every sleeping thread watches the channels, and the one that takes an event wakes the others.
    fn sleep<O: Operation>(
        &self,
        operation: &mut O,
        start: Instant,
        timeout: Option<Duration>,
    ) -> Result<Result<O::Output>> {
        let (mut readable, mut ticket) = (None::<Readable>, Ticket::default());
        loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            if let Some(timeout) = timeout.filter(|_| left == Some(Duration::ZERO)) {
                let (action, peer) = (O::ACTION, self.peer);
                let timed_out = || error!(TimedOut, "cannot {action} {peer} within the timeout of {timeout:?}");
                return self.serve(operation)?.ok_or_else(timed_out);
            }
            let (sleeper, waker) = self.descriptors.add_sleeper();
            let outcome = self.step_and_arm(
                operation,
                readable.map(|readable| readable.seen_by(&sleeper)),
                Some((&mut ticket, &waker)),
            );
            let woken = outcome.is_none().then(|| self.descriptors.wait(&sleeper, left));
            self.waiters.remove(&mut ticket);
            self.descriptors.remove_sleeper(sleeper);
            match outcome {
                Some(outcome) => return Ok(outcome),
                None => readable = woken.transpose()?,
            }
        }
    }
}
