//! The device's clock.

use std::ops::Sub;
use std::time::Duration;

use super::context::Context;
use crate::error::Result;
use crate::provider::Features;
use crate::sys;
use crate::util::check;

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

/// A reading of a device's free-running clock. Run on the mlx5 provider over a model, and not on a card.
///
/// `later - earlier` is the time between two readings of one device. The counter wraps around, so the difference is
/// right for readings less than one turn apart, and has no sign.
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

    /// Thousands of ticks a second.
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

impl Context {
    /// Reads the clock that stamps completions. Run on the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::TIMESTAMPS`].
    #[doc(alias = "ibv_query_rt_values_ex")]
    pub fn now(&self) -> Result<Timestamp> {
        self.require(Features::TIMESTAMPS, "timestamps")?;
        let mut values = sys::ibv_values_ex { comp_mask: sys::IBV_VALUES_MASK_RAW_CLOCK, ..Default::default() };
        // SAFETY: the context is open and `values` is writable.
        check(unsafe { sys::ibv_query_rt_values_ex(self.as_raw(), &mut values) })
            .map_err(|errno| self.failed(errno, "ibv_query_rt_values_ex", "read the clock"))?;
        // Providers put ticks where a `timespec` has nanoseconds.
        let time = values.raw_clock;
        Ok(self.clock().at((time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec as u64)))
    }
}
