//! The checks that come before every post, since providers do not make them all.

use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};

use super::request::Header;
use super::segments::Gather;
use super::segments::sealed::{Origin, Segment};
use super::transport::Transport;
use crate::completion::Op;
use crate::device::Features;
use crate::ledger::{Attachments, NoRoom, Room, Uses};
use crate::memory::{Buf, Pd};
use crate::sys::{self, ibv_sge};
use crate::util::rarely;

/// What one work queue takes.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) pd_key: usize,
    /// The identity of its attachments.
    pub(crate) queue: u64,
    pub(crate) max_sge: u32,
    pub(crate) max_read_sge: u32,
    pub(crate) max_inline: u32,
    pub(crate) max_len: u32,
    /// The longest SEND to a destination.
    pub(crate) max_datagram: u32,
    /// The `IBV_SEND_*` flags that the provider refuses for a request with a destination.
    pub(crate) refused_flags: u32,
    pub(crate) max_unsignalled: u32,
    /// Up to this length a request fits the device, and need not be signalled.
    pub(crate) max_ordinary_len: u32,
    pub(crate) needs_segment: bool,
    pub(crate) features: Features,
    /// The provider may copy with the processor what is sent, and what arrives.
    pub(crate) host_sources: bool,
    pub(crate) host_sinks: bool,
}

const UNUSUAL_FLAGS: u32 = sys::IBV_SEND_FENCE | sys::IBV_SEND_SOLICITED;

/// What the list of a request with no bytes points to. siw and erdma use a READ's first segment whatever their count,
/// so it must not be that of another request.
static NO_BYTES: ibv_sge = ibv_sge { addr: 0, length: 0, lkey: 0 };

/// The scatter-gather list of a request that has been checked.
#[derive(Clone, Copy)]
pub(crate) struct SgList {
    pub(crate) sges: *const ibv_sge,
    pub(crate) count: u32,
    pub(crate) len: u32,
    pub(crate) uses: Uses,
    /// The data is one `Buf`, and `sges` points into it.
    pub(crate) lone: bool,
    pub(crate) must_signal: bool,
}

impl SgList {
    pub(crate) const EMPTY: Self =
        Self { sges: &raw const NO_BYTES, count: 0, len: 0, uses: Uses::NONE, lone: false, must_signal: false };

    /// Has a list with no segment name `blank`, for a transport that needs one.
    #[inline(always)]
    pub(crate) fn pad(&mut self, blank: &ibv_sge) {
        if self.count == 0 {
            (self.sges, self.count) = (blank, 1);
        }
    }

    /// The segment of one buffer, for its `whole` capacity or its length.
    #[inline(always)]
    pub(crate) fn of(buf: &Buf, whole: bool) -> Self {
        Self { sges: buf.sge_ptr(whole), count: 1, len: buf.sge(whole).length, lone: true, ..Self::EMPTY }
    }
}

/// The one buffer that is all of `data`, if its key alone shows that `op` may use it. A READ needs more checks, except
/// on SRD, which can always READ into a `Buf`.
#[inline(always)]
pub(crate) fn lone<T: Transport>(op: Op, data: &impl Gather) -> Option<&Buf> {
    data.lone().filter(|_| op != Op::Read || T::SCALABLE)
}

/// Why a request is refused. `refusal.rs` turns it into words.
#[derive(Clone, Copy)]
pub(crate) enum Violation {
    NoRoom(NoRoom),
    Segments(usize),
    Inline(u64),
    Length(u64),
    OtherDomain,
    OtherQueue,
    PastRemote {
        len: u32,
        remote: u64,
    },
    ReadSink,
    NotOnHost,
    NoReadDepth,
    AtomicResult(u32),
    AtomicTarget(u64),
    Lacks(Features),
    Flags,
    /// A WRITE on SRD is inline, or has several segments.
    NotOneSegment,
}

impl Limits {
    pub(crate) fn for_receives(pd: &Pd, attachments: &Attachments, max_sge: u32, host_sinks: bool) -> Self {
        let (device, quirks) = (pd.context().capabilities(), pd.context().quirks());
        // A receive may be larger than any message, as long as its length is not negative to a provider.
        let max_len = device.max_message.max(i32::MAX.unsigned_abs());
        Self {
            pd_key: pd.key(),
            queue: attachments.queue,
            max_sge,
            max_read_sge: 0,
            max_inline: 0,
            max_len,
            max_datagram: device.max_message,
            refused_flags: if quirks.refuses_send_flags { UNUSUAL_FLAGS } else { 0 },
            max_unsignalled: quirks.max_unsignalled,
            max_ordinary_len: max_len,
            needs_segment: quirks.needs_segment,
            features: device.features,
            host_sources: false,
            host_sinks,
        }
    }

    /// The fast path for data that is not one buffer. If nothing about `data` is out of the ordinary, this writes its
    /// segments to `scratch`, describes them in `list`, and returns true. Their count stays a constant where the type
    /// has one.
    ///
    /// The list comes back through a parameter: inside a `Result` its constant fields would be packed into registers
    /// and tested at run time.
    #[inline(always)]
    pub(crate) fn describe_ordinary<S: Gather>(
        &self,
        op: Op,
        data: &S,
        scratch: &mut [ibv_sge],
        list: &mut SgList,
    ) -> bool {
        let (most, mut count, mut len, mut uses, mut ordinary) =
            (self.most_segments(op, scratch), 0, 0u64, Uses::NONE, true);
        data.for_each_segment(
            op == Op::Recv,
            #[inline(always)]
            |segment| {
                ordinary = ordinary && count < most && self.check_segment(op, &segment, &mut uses).is_none();
                ordinary = ordinary && (1..=u32::MAX as usize).contains(&segment.len);
                if ordinary {
                    scratch[count] = ibv_sge { addr: segment.addr, length: segment.len as u32, lkey: segment.lkey };
                }
                (count, len) = (count + 1, len.wrapping_add(segment.len as u64));
            },
        );
        let sges = if count == 0 { SgList::EMPTY.sges } else { scratch.as_ptr() };
        *list = SgList { sges, count: count as u32, len: len as u32, uses, lone: false, must_signal: false };
        let fits = len <= if S::INLINE { self.max_inline } else { self.max_ordinary_len }.into();
        ordinary && fits && (count > 0 || !self.needs_segment)
    }

    #[inline(always)]
    fn most_segments(&self, op: Op, scratch: &[ibv_sge]) -> usize {
        match op {
            Op::Read => scratch.len().min(self.max_read_sge as usize),
            Op::CompareSwap | Op::FetchAdd => scratch.len().min(1),
            _ => scratch.len(),
        }
    }

    /// Checks that `op` may use this memory, and adds its attachment to `uses`.
    #[inline(always)]
    fn check_segment(&self, op: Op, segment: &Segment, uses: &mut Uses) -> Option<Violation> {
        if !segment.on_host && if matches!(op, Op::Send | Op::Write) { self.host_sources } else { self.host_sinks } {
            return Some(Violation::NotOnHost);
        }
        let needs_remote_write = op == Op::Read && !self.features.contains(Features::READ_INTO_BUF);
        match segment.origin {
            Origin::Buf { key } if key & !1 != self.pd_key => return Some(Violation::OtherDomain),
            Origin::Span { queue, .. } if queue != self.queue => return Some(Violation::OtherQueue),
            Origin::Buf { .. } | Origin::Span { remotely_writable: false, .. } if needs_remote_write => {
                return Some(Violation::ReadSink);
            }
            Origin::Span { uses: its, .. } => *uses = uses.and(its),
            Origin::Buf { .. } | Origin::Inline => {}
        }
        None
    }

    /// Checks any `data`, and that the queue has `room`. A [`lone`] buffer needs two comparisons, and no copy of its
    /// segment. Other data is [gathered](Self::gather).
    #[inline(always)]
    pub(crate) fn admit<T: Transport, S: Gather>(
        &self,
        room: Room<'_>,
        op: Op,
        data: &S,
        scratch: &mut [ibv_sge],
        list: &mut SgList,
    ) -> Result<(), Violation> {
        let Some(buf) = lone::<T>(op, data) else {
            self.gather(op, data, scratch, list)?;
            return room.check().map_err(Violation::NoRoom);
        };
        if room.admits(buf.key()) {
            *list = SgList::of(buf, op == Op::Recv);
            return Ok(());
        }
        rarely();
        // Has this branch load for itself what only it needs.
        compiler_fence(Ordering::Acquire);
        *list = SgList { must_signal: buf.len() > self.max_unsignalled as usize, ..SgList::of(buf, op == Op::Recv) };
        if buf.key() & !1 != self.pd_key {
            return Err(Violation::OtherDomain);
        }
        if list.len > if T::SCALABLE && op == Op::Send { self.max_datagram } else { self.max_len } {
            return Err(Violation::Length(list.len.into()));
        }
        room.check().map_err(Violation::NoRoom)
    }

    /// Checks `data` and writes its segments to `scratch`, which is as long as the most that the queue takes. The empty
    /// ones are left out, since some cards read a length of zero as 2 GiB.
    #[inline(always)]
    pub(crate) fn gather<S: Gather>(
        &self,
        op: Op,
        data: &S,
        scratch: &mut [ibv_sge],
        list: &mut SgList,
    ) -> Result<(), Violation> {
        let most = self.most_segments(op, scratch);
        let (mut count, mut len, mut uses, mut violation) = (0, 0u64, Uses::NONE, None);
        data.for_each_segment(op == Op::Recv, |segment| {
            violation = self.check_segment(op, &segment, &mut uses).or(violation);
            if segment.len > 0 {
                if let Some(sge) = scratch.get_mut(count) {
                    *sge = ibv_sge { addr: segment.addr, length: segment.len as u32, lkey: segment.lkey };
                }
                count += 1;
                len = len.saturating_add(segment.len as u64);
            }
        });
        let mut sges = scratch.as_ptr();
        if count == 0 {
            rarely();
            sges = SgList::EMPTY.sges;
            count = (matches!(op, Op::Read | Op::Recv) && most > 0 && self.needs_segment).into();
        }
        match violation {
            Some(violation) => Err(violation),
            None if count > most => Err(Violation::Segments(count)),
            None if S::INLINE && len > self.max_inline.into() => Err(Violation::Inline(len)),
            None if len > self.max_len.into() => Err(Violation::Length(len)),
            None => {
                let must_signal = len > self.max_unsignalled.into();
                *list = SgList { sges, count: count as u32, len: len as u32, uses, lone: false, must_signal };
                Ok(())
            }
        }
    }

    /// The checks that depend on the operation of a request for the send queue.
    #[inline(always)]
    pub(crate) fn check<T: Transport>(
        &self,
        header: &Header,
        list: &SgList,
        can_read: &AtomicBool,
    ) -> Result<(), Violation> {
        let Header { op, opcode, flags, remote, route, .. } = *header;
        let atomic = matches!(op, Op::CompareSwap | Op::FetchAdd);
        let needs = match opcode {
            // SRD always has immediate values.
            _ if T::SCALABLE => match op {
                Op::Read => Features::SCALABLE_READ,
                Op::Write => Features::SCALABLE_WRITE,
                _ => Features::empty(),
            },
            sys::IBV_WR_SEND_WITH_IMM | sys::IBV_WR_RDMA_WRITE_WITH_IMM => Features::IMMEDIATES,
            sys::IBV_WR_SEND_WITH_INV => Features::SEND_WITH_INVALIDATE,
            _ if atomic => Features::ATOMICS,
            _ => Features::empty(),
        };
        Err(if !self.features.contains(needs) {
            Violation::Lacks(needs)
        } else if T::ADDRESSED && route.queue != self.queue {
            Violation::OtherQueue
        } else if T::ADDRESSED && op == Op::Send && !(T::SCALABLE && list.lone) && list.len > self.max_datagram {
            // On SRD, one buffer's key shows that it fits a message, or else `admit` has looked.
            Violation::Length(list.len.into())
        } else if T::ADDRESSED && flags & UNUSUAL_FLAGS & self.refused_flags != 0 {
            Violation::Flags
        } else if T::SCALABLE && op == Op::Write && (list.count > 1 || flags & sys::IBV_SEND_INLINE != 0) {
            Violation::NotOneSegment
        } else if atomic && list.len != 8 {
            Violation::AtomicResult(list.len)
        } else if op != Op::Send && u64::from(list.len) > remote.len {
            Violation::PastRemote { len: list.len, remote: remote.len }
        } else if atomic && remote.addr % 8 != 0 {
            Violation::AtomicTarget(remote.addr)
        } else if !T::SCALABLE && (atomic || op == Op::Read) && !can_read.load(Ordering::Relaxed) {
            Violation::NoReadDepth
        } else {
            return Ok(());
        })
    }
}
