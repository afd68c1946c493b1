//! The checks that come before every post, since providers do not make them all, and what their failures say.

use super::attach::Attachments;
use super::request::PostError;
use super::segments::sealed::{Origin, Segments};
use crate::completion::Op;
use crate::device::{Context, Features};
use crate::error::{Error, Refused, error};
use crate::ledger::ring::{EVERY_PIN, Ledger, NO_PIN, Pin, Place, Slot};
use crate::memory::{Buf, Pd};
use crate::sys;
use crate::util::rarely;

/// What one work queue takes.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    pub(crate) pd_key: usize,
    /// The identity of its attachments.
    pub(crate) queue: u64,
    pub(crate) max_sge: u32,
    pub(crate) max_read_sge: u32,
    pub(crate) max_inline: u32,
    pub(crate) max_len: u32,
    pub(crate) max_unsignalled: u32,
    pub(crate) needs_segment: bool,
    pub(crate) features: Features,
    /// The provider may copy with the processor what is sent, and what arrives.
    pub(crate) host_sources: bool,
    pub(crate) host_sinks: bool,
}

/// What the list of a request with no bytes points to. siw and erdma use a READ's first segment whatever their count,
/// so it must not be that of another request. Providers only read a list.
static NO_BYTES: sys::ibv_sge = sys::ibv_sge { addr: 0, length: 0, lkey: 0 };

/// A request's segments, checked and in the provider's form.
#[derive(Clone, Copy)]
pub(crate) struct List {
    pub(crate) sges: *mut sys::ibv_sge,
    pub(crate) count: u32,
    pub(crate) len: u32,
    pub(crate) pin: Pin,
    /// The data is one `Buf`, and `sges` points into it.
    pub(crate) lone: bool,
    pub(crate) must_signal: bool,
}

impl List {
    /// The segment of one buffer, for its `whole` capacity or its length.
    #[inline(always)]
    pub(crate) fn of(buf: &Buf, whole: bool) -> Self {
        Self { count: 1, len: buf.sge(whole).length, lone: true, ..Self::at(buf.sge_ptr(whole)) }
    }

    /// An empty list, to be gathered into `sges`.
    #[inline(always)]
    pub(crate) fn at(sges: *mut sys::ibv_sge) -> Self {
        Self { sges, count: 0, len: 0, pin: NO_PIN, lone: false, must_signal: false }
    }
}

/// Why a request is refused. It is turned into words off the fast path.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    Closed,
    Full,
    Segments(usize),
    Inline(u64),
    Length(u64),
    OtherDomain,
    OtherQueue,
    PastRemote { len: u32, remote: u64 },
    ReadSink,
    NotOnHost,
    NoReadDepth,
    AtomicResult(u32),
    AtomicTarget(u64),
    Lacks(Features),
}

#[inline(always)]
pub(crate) fn merge_pins(a: Pin, b: Pin) -> Pin {
    match (a, b) {
        (NO_PIN, pin) | (pin, NO_PIN) => pin,
        _ if a == b => a,
        _ => EVERY_PIN,
    }
}

impl Rules {
    pub(crate) fn for_receives(pd: &Pd, attachments: &Attachments, max_sge: u32, host_sinks: bool) -> Self {
        let limits = pd.context().capabilities();
        Self {
            pd_key: pd.key(),
            queue: attachments.id,
            max_sge,
            max_read_sge: 0,
            max_inline: 0,
            // A receive may be larger than any message, as long as its length is not negative to a provider.
            max_len: limits.max_message.max(i32::MAX.unsigned_abs()),
            max_unsignalled: pd.context().quirks().max_unsignalled,
            needs_segment: pd.context().quirks().needs_segment,
            features: limits.features,
            host_sources: false,
            host_sinks,
        }
    }

    #[inline(always)]
    fn segment_limit(&self, op: Op) -> u32 {
        match op {
            Op::Read => self.max_read_sge,
            Op::CompareSwap | Op::FetchAdd => 1,
            _ => self.max_sge,
        }
    }

    /// Checks `data` and writes its segments, leaving out the empty ones: some cards read a length of zero as 2 GiB.
    ///
    /// # Safety
    /// `list.sges` has room for `max_sge` segments.
    #[inline(always)]
    pub(crate) unsafe fn gather_into<S: Segments>(&self, op: Op, data: &S, list: &mut List) -> Result<(), Fault> {
        let limit = self.segment_limit(op) as usize;
        let needs_remote_write = op == Op::Read && !self.features.contains(Features::READ_INTO_BUF);
        let (mut count, mut len, mut pins, mut fault) = (0, 0u64, NO_PIN, None);
        data.visit(op == Op::Recv, &mut |segment| {
            match segment.origin {
                Origin::Buf { key } if key & !1 != self.pd_key => fault = Some(Fault::OtherDomain),
                Origin::Span { queue, .. } if queue != self.queue => fault = Some(Fault::OtherQueue),
                Origin::Buf { .. } | Origin::Span { remotely_writable: false, .. } if needs_remote_write => {
                    fault = Some(Fault::ReadSink);
                }
                Origin::Span { pin, .. } => pins = merge_pins(pins, pin),
                Origin::Buf { .. } | Origin::Inline => {}
            }
            if !segment.on_host && if matches!(op, Op::Send | Op::Write) { self.host_sources } else { self.host_sinks }
            {
                fault = Some(Fault::NotOnHost);
            }
            if segment.len > 0 {
                if count < limit {
                    let sge = sys::ibv_sge { addr: segment.addr, length: segment.len as u32, lkey: segment.lkey };
                    // SAFETY: no limit is above `max_sge`.
                    unsafe { list.sges.add(count).write(sge) };
                }
                count += 1;
                len = len.saturating_add(segment.len as u64);
            }
        });
        if count == 0 {
            rarely();
            list.sges = (&raw const NO_BYTES).cast_mut();
            count = (matches!(op, Op::Read | Op::Recv) && limit > 0 && self.needs_segment).into();
        }
        match fault {
            Some(fault) => Err(fault),
            None if count > limit => Err(Fault::Segments(count)),
            None if S::INLINE && len > self.max_inline.into() => Err(Fault::Inline(len)),
            None if len > self.max_len.into() => Err(Fault::Length(len)),
            None => {
                (list.count, list.len, list.pin) = (count as u32, len as u32, pins);
                list.must_signal = len > self.max_unsignalled.into();
                Ok(())
            }
        }
    }

    /// Checks `data`, and that the slot may be filled. One buffer needs two comparisons, and no copy of its segment.
    ///
    /// The list comes back through a parameter: inside a `Result` its constant fields would be packed into registers
    /// and tested at run time.
    ///
    /// # Safety
    /// As for [`gather_into`](Self::gather_into).
    #[inline(always)]
    pub(crate) unsafe fn admit<S: Segments>(
        &self,
        place: Place,
        op: Op,
        data: &S,
        list: &mut List,
    ) -> Result<(), Fault> {
        if let Some(buf) = data.lone().filter(|_| op != Op::Read) {
            let whole = op == Op::Recv;
            *list = List::of(buf, whole);
            if !(place.has_room() && place.ledger().gate() == buf.key()) {
                rarely();
                if buf.key() & !1 != self.pd_key {
                    return Err(Fault::OtherDomain);
                }
                if list.len > self.max_len {
                    return Err(Fault::Length(list.len.into()));
                }
                vacancy(place.ledger(), place.slot)?;
                list.must_signal = buf.len() > self.max_unsignalled as usize;
            }
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.gather_into(op, data, list) }?;
        vacancy(place.ledger(), place.slot)
    }

    /// [`gather_into`](Self::gather_into), for paths that are not the fastest.
    ///
    /// # Safety
    /// `sges` has room for `max_sge` segments.
    #[inline(always)]
    pub(crate) unsafe fn gather<S: Segments>(&self, op: Op, data: &S, sges: *mut sys::ibv_sge) -> Result<List, Fault> {
        let mut list = List::at(sges);
        // SAFETY: the caller's promise.
        unsafe { self.gather_into(op, data, &mut list) }.map(|()| list)
    }
}

#[inline(always)]
pub(crate) fn refuse(error: Error, data: impl Segments) -> Result<(), PostError> {
    Err(Refused { error: error.vouched(), value: data.into_bufs() })
}

/// A closed queue is reported before a full one, since waiting does not mend it.
#[inline(always)]
pub(crate) fn vacancy(ledger: &Ledger, slot: Slot) -> Result<(), Fault> {
    match (slot.has_room(), ledger.gate()) {
        (_, 0) => Err(Fault::Closed),
        (false, _) => Err(Fault::Full),
        (true, _) => Ok(()),
    }
}

/// What a refusal needs to know of its queue.
pub(crate) struct Scene<'a> {
    pub(crate) context: &'a Context,
    pub(crate) rules: &'a Rules,
    pub(crate) op: Op,
    pub(crate) depth: u32,
    /// The builder's type and method that set `max_sge`, and the most that the device allows there.
    pub(crate) sge_setting: (&'static str, &'static str, u32),
    pub(crate) datagram: bool,
}

impl Scene<'_> {
    #[cold]
    pub(crate) fn explain(&self, fault: Fault) -> Error {
        let Self { context, rules, op, .. } = *self;
        let device = context.name();
        match fault {
            Fault::Closed => error!(NotConnected, "cannot post {op}: the queue is closed"),
            Fault::Full => Error::full(op != Op::Recv, self.depth),
            Fault::Segments(count) => self.too_many(count),
            Fault::Inline(len) => error!(
                InlineTooLarge,
                "cannot post {op} with {len} bytes inline: a plain slice goes inline, and this queue pair was created \
                 with max_inline = {} (post a Buf or a Span; for some hundred bytes at most, raise it with \
                 QpBuilder::max_inline, up to the Pd::max_inline of {device})",
                rules.max_inline
            ),
            Fault::Length(len) if self.datagram && op != Op::Recv => error!(
                MessageTooLarge,
                "cannot post a datagram of {len} bytes: the MTU on {device} is {} (split it, or use a connection)",
                rules.max_len
            ),
            Fault::Length(len) => error!(
                MessageTooLarge,
                "cannot post {op} of {len} bytes: {device} takes at most {} in one request (split it into several)",
                rules.max_len
            ),
            Fault::OtherDomain => error!(
                InvalidInput,
                "cannot post {op}: a buffer belongs to another protection domain (allocate it from the queue's Pd)"
            ),
            Fault::OtherQueue => error!(
                InvalidInput,
                "cannot post {op}: a span or destination is attached to another queue (attach it to this one too)"
            ),
            Fault::PastRemote { len, remote } => error!(
                OutOfBounds,
                "cannot post {op} of {len} bytes: the remote slice has only {remote} (shorten the local data, with \
                 Buf::set_len or a smaller span)"
            ),
            Fault::ReadSink => error!(
                Unsupported,
                "cannot post a READ into memory that peers cannot write: {device} lacks Features::READ_INTO_BUF (read \
                 into a span of a Shared from Pd::alloc_for_reads, or one with Access::REMOTE_WRITE)"
            ),
            Fault::NotOnHost if op == Op::Recv => error!(
                Unsupported,
                "cannot post a receive into a DeviceRegion: the provider of {device} copies short messages with the \
                 processor (raise QpBuilder::max_recv_sge to 2, run with MLX5_SCATTER_TO_CQE=0, or fill the region by \
                 WRITE or READ)"
            ),
            Fault::NotOnHost if !matches!(op, Op::Send | Op::Write) => error!(
                Unsupported,
                "cannot post {op} into a DeviceRegion: for a queue pair that C code made, the provider of {device} may \
                 copy the result with the processor (run with MLX5_SCATTER_TO_CQE=0, or use QpBuilder::build)"
            ),
            Fault::NotOnHost => error!(
                Unsupported,
                "cannot send a raw packet from a DeviceRegion: the provider of {device} may read it with the processor"
            ),
            Fault::NoReadDepth => error!(
                Unsupported,
                "cannot post {op}: this connection's READ depth is 0 (raise QpBuilder::read_depth on both sides)"
            ),
            Fault::AtomicResult(len) => {
                error!(InvalidInput, "cannot post {op}: its result needs exactly 8 bytes, and was given {len}")
            }
            Fault::AtomicTarget(addr) => {
                error!(InvalidInput, "cannot post {op}: the remote address {addr:#x} is not a multiple of 8")
            }
            Fault::Lacks(feature @ Features::ATOMICS) => context.lacks(feature, "atomics"),
            Fault::Lacks(feature @ Features::IMMEDIATES) => context.lacks(feature, "immediate values"),
            Fault::Lacks(feature) => context.lacks(feature, "send with invalidate"),
        }
    }

    fn too_many(&self, count: usize) -> Error {
        let (op, device, max_sge_rd) = (self.op, self.context.name(), self.context.capabilities().max_sge_rd);
        let (builder, setting, most) = self.sge_setting;
        let reason = match op {
            Op::CompareSwap | Op::FetchAdd => "its result is one segment of 8 bytes".to_owned(),
            Op::Read if count > max_sge_rd as usize => {
                format!("{device} has max_sge_rd = {max_sge_rd} (post a READ for each segment)")
            }
            _ => format!(
                "this queue was created with {setting} = {} ({device} allows up to {most}; raise it with \
                 {builder}::{setting})",
                self.rules.max_sge
            ),
        };
        error!(TooManySegments, "cannot post {op} of {count} segments: {reason}")
    }
}
