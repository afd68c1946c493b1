//! What an extended completion queue can add to its completions, and how it is polled.

use std::time::{Duration, SystemTime};

use crate::device::{Clock, Context, Timestamp};
use crate::sys;

pub(crate) mod sealed {
    use super::{Clock, sys};

    pub trait Fields: Sized {
        /// The `IBV_WC_EX_WITH_*` flags.
        const FLAGS: u32;

        /// # Safety
        /// `cq` was created with `FLAGS`, and stands on a successful completion.
        unsafe fn read(cq: *mut sys::ibv_cq_ex, clock: Clock) -> Self;
    }
}

/// What [`CqBuilder::build_extended`](crate::CqBuilder::build_extended) can be asked for: [`Timestamp`],
/// [`WallClock`], [`Vlan`], [`FlowTag`], a tuple of those, or `()`. A field that is not in the type cannot be read.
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
    ($type:ty, $flag:ident, $reader:ident, |$value:ident, $clock:pat_param| $make:expr) => {
        impl sealed::Fields for $type {
            const FLAGS: u32 = sys::$flag;

            unsafe fn read(cq: *mut sys::ibv_cq_ex, $clock: Clock) -> Self {
                // SAFETY: the caller's promise.
                let $value = unsafe { (*cq).$reader.map_or(0, |read| read(cq)) };
                $make
            }
        }

        impl Fields for $type {}
    };
}

field!(Timestamp, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP, read_completion_ts, |ticks, clock| clock.at(ticks));
field!(WallClock, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK, read_completion_wallclock_ns, |nanos, _| Self(
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)
));
field!(Vlan, IBV_WC_EX_WITH_CVLAN, read_cvlan, |tag, _| Self(tag));
field!(FlowTag, IBV_WC_EX_WITH_FLOW_TAG, read_flow_tag, |tag, _| Self(tag));

macro_rules! tuple {
    ($($part:ident)*) => {
        impl<$($part: Fields),*> sealed::Fields for ($($part,)*) {
            const FLAGS: u32 = 0 $(| $part::FLAGS)*;

            #[allow(unused_variables, clippy::unused_unit)]
            unsafe fn read(cq: *mut sys::ibv_cq_ex, clock: Clock) -> Self {
                // SAFETY: the caller's promise covers every part.
                ($(unsafe { $part::read(cq, clock) },)*)
            }
        }

        impl<$($part: Fields),*> Fields for ($($part,)*) {}
    };
}

tuple!();
tuple!(A B);
tuple!(A B C);
tuple!(A B C D);

/// The part of a datagram's source that is only on InfiniBand.
const LID_AND_LEVEL: u32 = sys::IBV_WC_EX_WITH_SLID | sys::IBV_WC_EX_WITH_SL;

/// What an extended queue is created with: what every completion has, and `F`.
pub(crate) fn flags<F: Fields>(context: &Context) -> u32 {
    let is_hidden = context.quirks().timestamp_hides_source && F::FLAGS & sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP != 0;
    sys::IBV_WC_EX_WITH_BYTE_LEN
        | sys::IBV_WC_EX_WITH_IMM
        | sys::IBV_WC_EX_WITH_QP_NUM
        | sys::IBV_WC_EX_WITH_SRC_QP
        | sys::IBV_WC_EX_WITH_DLID_PATH_BITS
        | if is_hidden { 0 } else { LID_AND_LEVEL }
        | F::FLAGS
}

/// Polls an extended queue into `wcs` and `fields`, as `ibv_poll_cq` would. Returns the count or an error number.
///
/// # Safety
/// `cq` is a live queue of `context`, created with the [`flags`] for `F`, that no other thread polls.
pub(crate) unsafe fn poll<F: Fields>(
    context: &Context,
    (cq, flags): (*mut sys::ibv_cq_ex, u32),
    wcs: &mut [sys::ibv_wc],
    fields: &mut [Option<F>],
) -> Result<usize, i32> {
    let one_at_a_time = context.quirks().broken_next_poll;
    let (mut count, mut started, mut code) = (0, false, 0);
    // SAFETY: this is the sequence of ibv_create_cq_ex(3): `end_poll` follows exactly each `start_poll` that succeeded.
    unsafe {
        for (wc, fields) in wcs.iter_mut().zip(fields) {
            code = if started { sys::ibv_next_poll(cq) } else { sys::ibv_start_poll(cq, &mut Default::default()) };
            if code != 0 {
                break;
            }
            *wc = read(cq, flags);
            *fields = (wc.status == sys::IBV_WC_SUCCESS).then(|| F::read(cq, context.clock()));
            (count, started) = (count + 1, !one_at_a_time);
            if one_at_a_time {
                sys::ibv_end_poll(cq);
            }
        }
        if started {
            sys::ibv_end_poll(cq);
        }
    }
    if count > 0 || code == libc::ENOENT { Ok(count) } else { Err(code.saturating_abs()) }
}

/// # Safety
/// `cq` was created with these [`flags`], and stands on a completion.
unsafe fn read(cq: *mut sys::ibv_cq_ex, flags: u32) -> sys::ibv_wc {
    // SAFETY: the caller's promise. Only a successful completion is asked for more than a failed one defines.
    unsafe {
        let mut wc = sys::ibv_wc { wr_id: (*cq).wr_id, status: (*cq).status, ..Default::default() };
        wc.qp_num = sys::ibv_wc_read_qp_num(cq);
        if wc.status != sys::IBV_WC_SUCCESS {
            wc.vendor_err = sys::ibv_wc_read_vendor_err(cq);
            return wc;
        }
        wc.opcode = sys::ibv_wc_read_opcode(cq);
        if wc.opcode & sys::IBV_WC_RECV != 0 {
            (wc.byte_len, wc.wc_flags) = (sys::ibv_wc_read_byte_len(cq), sys::ibv_wc_read_wc_flags(cq));
            wc.__bindgen_anon_1.imm_data = sys::ibv_wc_read_imm_data(cq);
            (wc.src_qp, wc.dlid_path_bits) = (sys::ibv_wc_read_src_qp(cq), sys::ibv_wc_read_dlid_path_bits(cq));
            if flags & LID_AND_LEVEL != 0 {
                (wc.slid, wc.sl) = (sys::ibv_wc_read_slid(cq) as u16, sys::ibv_wc_read_sl(cq));
            }
        }
        wc
    }
}
