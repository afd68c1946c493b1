//! What an extended completion queue can add to its completions.

use std::time::{Duration, SystemTime};

use super::cqe::Extras;
use crate::device::{Clock, Timestamp};
use crate::sys;

mod sealed {
    use super::{Clock, Extras};

    pub trait Fields: Sized {
        /// The `IBV_WC_EX_WITH_*` flags.
        const FLAGS: u32;

        fn from_extras(extras: &Extras, clock: Clock) -> Self;
    }
}

/// Extra values that an extended completion queue reports with each completion: [`Timestamp`], [`WallClock`], [`Vlan`],
/// [`FlowTag`], a tuple of those, or `()` for none.
///
/// Name them in [`CqBuilder::build_extended`](crate::CqBuilder::build_extended), and read them with
/// [`Completion::fields`](crate::Completion::fields).
#[doc(alias = "ibv_create_cq_wc_flags")]
pub trait Fields: sealed::Fields + Copy + Send + Sync + 'static {}

/// When a request completed, by the device's idea of the real time. Run on the mlx5 provider over a model, and not on a
/// card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[doc(alias = "ibv_wc_read_completion_wallclock_ns")]
pub struct WallClock(pub SystemTime);

/// A later time less an earlier one; zero the other way round.
impl std::ops::Sub for WallClock {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.duration_since(earlier.0).unwrap_or_default()
    }
}

/// The VLAN tag that the device stripped from a packet. Not run on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_wc_read_cvlan")]
pub struct Vlan(pub u16);

/// The tag of the steering rule that a packet matched. Not run on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_wc_read_flow_tag")]
pub struct FlowTag(pub u32);

macro_rules! field {
    ($type:ty, $flag:ident, |$extras:ident, $clock:pat_param| $make:expr) => {
        impl sealed::Fields for $type {
            const FLAGS: u32 = sys::$flag;

            #[inline]
            fn from_extras($extras: &Extras, $clock: Clock) -> Self {
                $make
            }
        }

        impl Fields for $type {}
    };
}

field!(Timestamp, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP, |extras, clock| clock.at(extras.ticks));
field!(WallClock, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK, |extras, _| Self(
    SystemTime::UNIX_EPOCH + Duration::from_nanos(extras.wall_clock_nanos)
));
field!(Vlan, IBV_WC_EX_WITH_CVLAN, |extras, _| Self(extras.vlan));
field!(FlowTag, IBV_WC_EX_WITH_FLOW_TAG, |extras, _| Self(extras.flow_tag));

macro_rules! tuple {
    ($($part:ident)*) => {
        impl<$($part: Fields),*> sealed::Fields for ($($part,)*) {
            const FLAGS: u32 = 0 $(| $part::FLAGS)*;

            #[allow(unused_variables, clippy::unused_unit)]
            #[inline]
            fn from_extras(extras: &Extras, clock: Clock) -> Self {
                ($($part::from_extras(extras, clock),)*)
            }
        }

        impl<$($part: Fields),*> Fields for ($($part,)*) {}
    };
}

tuple!();
tuple!(A B);
tuple!(A B C);
tuple!(A B C D);
