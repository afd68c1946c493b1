//! The clock that times a round. One reading of it is inside every figure, so all else is put off until afterwards.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

#[derive(Clone, Copy)]
pub struct Reading(Timespec);

impl Reading {
    #[inline(always)]
    pub fn now() -> Self {
        Self(clock_gettime(ClockId::Monotonic))
    }

    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        let nanoseconds = |Self(time)| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
        Duration::from_nanos(nanoseconds(self).saturating_sub(nanoseconds(earlier)))
    }
}

/// Turns later readings into instants.
pub struct Stopwatch(Instant, Reading);

impl Stopwatch {
    pub fn start() -> Self {
        Self(Instant::now(), Reading::now())
    }

    #[inline]
    pub fn instant(&self, reading: Reading) -> Instant {
        self.0 + reading.since(self.1)
    }
}
