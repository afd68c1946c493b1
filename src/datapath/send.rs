//! Posting one work request to a send queue.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::direct::{Direct, DirectSq};
use super::handle::{QpHandle, SEND};
use super::verbs::{ProviderSq, WorkRequest};
use crate::completion::Op;
use crate::device::Context;
use crate::error::{Error, Refused};
use crate::ledger::{Cursor, Ledger, NoRoom, Poster, QueuePair, Record, Room, Uses};
use crate::memory::Bufs;
use crate::request::{Gather, Header, Limits, PostError, QueueInfo, SgList, Transport, Violation, lone};
use crate::sys;

/// How a send queue's requests reach the device.
pub(super) struct Path {
    /// It is never posted to on the direct path, since its own record of the ring is stale there.
    pub(super) provider: ProviderSq,
    pub(super) direct: DirectSq,
}

/// The one poster of a send queue.
pub(crate) struct Sender {
    pub(super) poster: Poster<WorkRequest>,
    pub(super) path: Path,
    pub(super) checks: Checks,
    /// Room for the segments of as many requests as a batch can have, and one more.
    pub(super) sges: Vec<sys::ibv_sge>,
}

// SAFETY: the pointers are to the queue pair, which the poster keeps alive, and to memory that `self` owns. They are
// followed only under `&mut self`.
unsafe impl Send for Sender {}
// SAFETY: as for `Send`.
unsafe impl Sync for Sender {}

/// What a send queue holds its requests against.
pub(super) struct Checks {
    pub(super) limits: Limits,
    /// The connection's READ depth is not zero.
    pub(super) can_read: Arc<AtomicBool>,
    blank: sys::ibv_sge,
    context: Context,
    datagram: bool,
}

impl Checks {
    /// Checks a request, completes its flags, and describes its data in `list`.
    #[inline(always)]
    pub(super) fn admit<T: Transport, S: Gather>(
        &self,
        room: Room<'_>,
        (header, data): (&mut Header, &S),
        scratch: &mut [sys::ibv_sge],
        list: &mut SgList,
    ) -> Result<(), Violation> {
        self.limits.admit::<T, S>(room, header.op, data, scratch, list)?;
        header.flags |= inline_flag::<S>(list);
        list.uses = with_route::<T>(list.uses, header);
        if T::SCALABLE {
            list.pad(&self.blank);
        }
        self.limits.check::<T>(header, list, &self.can_read)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn explain(&self, poster: &Poster<WorkRequest>, op: Op, violation: Violation) -> Error {
        let (Self { limits, context, datagram, .. }, depth) = (self, poster.ledger().depth());
        if let Violation::NoRoom(NoRoom::Closed) = violation {
            return poster.qp().closed(op, depth);
        }
        let sge_setting = ("QpBuilder", "max_send_sge", context.capabilities().max_sge);
        QueueInfo { context, limits, op, depth, sge_setting, datagram: *datagram }.explain(violation)
    }
}

impl Sender {
    /// `ledger` is that of the send queue of `qp`, which was created with at least these `limits`.
    pub(crate) fn new(
        qp: Arc<impl QueuePair + AsRef<QpHandle> + 'static>,
        ledger: Arc<Ledger>,
        (limits, can_read): (Limits, Arc<AtomicBool>),
        signal_all: bool,
    ) -> Self {
        let handle = (*qp).as_ref();
        let max_ordinary_len = limits.max_len.min(limits.max_unsignalled);
        let limits = Limits { max_ordinary_len, host_sinks: handle.scatters[SEND], ..limits };
        let (context, datagram) = (handle.pd().context().clone(), handle.kind == sys::IBV_QPT_UD);
        let is_pool = handle.completes_in_any_order();
        Self {
            path: Path { provider: ProviderSq::new(handle), direct: handle.direct_sq() },
            checks: Checks { limits, can_read, blank: handle.blank_segment(), context, datagram },
            sges: vec![sys::ibv_sge::default(); (ledger.depth() as usize + 1) * limits.max_sge as usize],
            poster: Poster::new(qp, ledger, signal_all, WorkRequest::list).pooled(is_pool),
        }
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        self.poster.ledger()
    }

    /// `T` is the queue pair's transport.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn post<T: Transport, S: Gather>(&mut self, mut header: Header, data: S) -> Result<(), PostError> {
        if lone::<T>(header.op, &data).is_some() {
            return self.post_any::<T, S>(header, data);
        }
        let (cursor, checks, mut list) = (self.poster.cursor(), &self.checks, SgList::EMPTY);
        // SAFETY: there is room for the segments of one request, and these are the checks of `admit`.
        unsafe {
            let scratch = self.sges.get_unchecked_mut(..checks.limits.max_sge as usize);
            if !(checks.limits.describe_ordinary(header.op, &data, scratch, &mut list)
                && suits_transport::<T, S>(header.op, &list)
                && cursor.room().admits(&checks.limits.pd_key)
                && checks.limits.check::<T>(&header, &list, &checks.can_read).is_ok())
            {
                return self.post_slowly::<T, S>(Header { ..header }, data);
            }
            (header.flags, list.uses) = (header.flags | inline_flag::<S>(&list), with_route::<T>(list.uses, &header));
            enter::<T>(cursor, &mut self.path, header, data.into_bufs(), &list)
        }
    }

    #[cold]
    #[inline(never)]
    fn post_slowly<T: Transport, S: Gather>(&mut self, header: Header, data: S) -> Result<(), PostError> {
        self.post_any::<T, S>(header, data)
    }

    #[inline(always)]
    fn post_any<T: Transport, S: Gather>(&mut self, mut header: Header, data: S) -> Result<(), PostError> {
        loop {
            let (cursor, mut list) = (self.poster.cursor(), SgList::EMPTY);
            // SAFETY: there is room for the segments of one request, which is entered only once it has been admitted.
            let violation = unsafe {
                let scratch = self.sges.get_unchecked_mut(..self.checks.limits.max_sge as usize);
                match self.checks.admit::<T, S>(cursor.room(), (&mut header, &data), scratch, &mut list) {
                    Ok(()) => return enter::<T>(cursor, &mut self.path, header, data.into_bufs(), &list),
                    Err(violation) => violation,
                }
            };
            if !(T::ADDRESSED && matches!(violation, Violation::NoRoom(NoRoom::Full)) && self.poster.make_room()) {
                return refuse(self.checks.explain(&self.poster, header.op, violation), data);
            }
        }
    }
}

/// Enters a request in the ledger, and gives it to the device.
///
/// # Safety
/// The request has been admitted where `cursor` stands, so the ledger or an attachment keeps what it names alive.
/// Inline data is borrowed until this returns.
#[inline(always)]
unsafe fn enter<T: Transport>(
    cursor: Cursor<'_, WorkRequest>,
    path: &mut Path,
    mut header: Header,
    bufs: Bufs,
    list: &SgList,
) -> Result<(), PostError> {
    // SAFETY: the caller's promise.
    unsafe {
        cursor.post(
            record::<T>(&header, bufs, list, !T::SCALABLE && may_be_quiet(&header, list)),
            #[inline(always)]
            |ticket| {
                header.flags |= if ticket.signalled { sys::IBV_SEND_SIGNALED } else { 0 };
                if T::SCALABLE {
                    ticket.note_address(header.route.uses);
                }
                if path.provider.can_build(&header, list) {
                    return path.provider.build::<T>(ticket.id, &header, list);
                }
                match &mut path.direct {
                    Direct::Mlx5(direct) if T::DIRECT && !T::SCALABLE => direct.post(ticket.id, &header, list),
                    Direct::Efa(direct) if T::SCALABLE => direct.post_all([(ticket.id, header, *list)]),
                    _ => return path.provider.post::<T>(ticket.id, &header, list),
                }
                Ok(())
            },
        )
    }
}

/// Whether ordinary data can go as it is. SRD needs a segment even for no bytes, and has no inline WRITE.
#[inline(always)]
pub(super) fn suits_transport<T: Transport, S: Gather>(op: Op, list: &SgList) -> bool {
    !T::SCALABLE || (list.count > 0 && !(S::INLINE && op == Op::Write))
}

/// Adds a datagram's address handle to what its data `uses`. The ledger notes that of an SRD request apart.
#[inline(always)]
pub(super) fn with_route<T: Transport>(uses: Uses, header: &Header) -> Uses {
    if T::SCALABLE { uses } else { uses.and(header.route.uses) }
}

#[inline(always)]
pub(super) fn inline_flag<S: Gather>(list: &SgList) -> u32 {
    if S::INLINE && list.count > 0 { sys::IBV_SEND_INLINE } else { 0 }
}

/// Whether the request is to go unsignalled, if its queue allows.
#[inline(always)]
pub(super) fn may_be_quiet(header: &Header, list: &SgList) -> bool {
    header.flags & sys::IBV_SEND_SIGNALED == 0 && !list.must_signal
}

#[inline(always)]
pub(super) fn record<T: Transport>(header: &Header, bufs: Bufs, list: &SgList, quiet: bool) -> Record {
    let (&Header { token, op, .. }, &SgList { uses, lone, .. }) = (header, list);
    Record { bufs, token, op, uses, lone, has_header: false, quiet, all_signalled: T::SCALABLE }
}

#[inline(always)]
pub(super) fn refuse(error: Error, data: impl Gather) -> Result<(), PostError> {
    Err(Refused { error: error.vouched(), value: data.into_bufs() })
}
