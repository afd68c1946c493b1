//! The device's clock.

use std::ops::Sub;
use std::time::Duration;

/// How a device counts time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clock {
    pub(super) mask: u64,
    pub(super) kilohertz: u64,
}

impl Clock {
    pub(crate) fn at(self, ticks: u64) -> Timestamp {
        Timestamp { ticks: ticks & self.mask, clock: self }
    }
}

/// A reading of a device's free-running clock; from [`Context::now`](crate::Context::now) or from a completion.
///
/// `later - earlier` gives the time between two readings of the same device. The counter wraps around, so the result is
/// right only for readings less than one turn apart, and is never negative.
///
/// This has run on the mlx5 provider over a model, and not on a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias("ibv_wc_read_completion_ts", "IBV_WC_EX_WITH_COMPLETION_TIMESTAMP"))]
pub struct Timestamp {
    ticks: u64,
    clock: Clock,
}

impl Timestamp {
    /// The counter's value.
    pub fn ticks(self) -> u64 {
        self.ticks
    }

    /// The clock's frequency, in thousands of ticks a second.
    pub fn kilohertz(self) -> u64 {
        self.clock.kilohertz
    }
}

impl Sub for Timestamp {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        let ticks = self.ticks.wrapping_sub(earlier.ticks) & self.clock.mask;
        let nanos = u128::from(ticks) * 1_000_000 / u128::from(self.clock.kilohertz.max(1));
        Duration::new((nanos / 1_000_000_000) as u64, (nanos % 1_000_000_000) as u32)
    }
}
