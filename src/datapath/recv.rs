//! Posting receives, to a queue pair's own queue or to a shared one.

use std::sync::Arc;

use super::direct::{Direct, DirectRq};
use super::handle::{QpHandle, RECV, SrqHandle};
use super::send::refuse;
use super::verbs::{ProviderRq, ReceiveRequest, post_shared};
use crate::completion::Op;
use crate::device::Context;
use crate::error::Error;
use crate::ledger::{Attachments, Cursor, Ledger, NoRoom, PoolPoster, Poster, QueuePair, Record, Ticket, Unclaimed};
use crate::memory::Bufs;
use crate::request::{Limits, PostError, QueueInfo, Scatter, SgList, Transport, Violation, lone};
use crate::sys::{self, ibv_sge};

/// A place for a datagram's routing header or SRD's blank segment, and then room for the segments of one receive.
struct Scratch(Box<[ibv_sge]>);

impl Scratch {
    fn new(limits: &Limits, blank: ibv_sge) -> Self {
        Self(vec![blank; limits.max_sge as usize + 1].into())
    }

    #[inline(always)]
    fn data(&mut self) -> &mut [ibv_sge] {
        self.0.get_mut(1..).unwrap_or_default()
    }

    /// What the ledger keeps of a receive whose `list` has been checked, and gathered here unless it is lone.
    #[inline(always)]
    fn record(&mut self, into: impl Scatter, list: &SgList, datagram: bool, token: u64) -> Record {
        let mut bufs = into.into_bufs();
        if !(list.lone || bufs.is_empty()) {
            bufs.note_offsets(self.data().get(..list.count as usize).unwrap_or_default());
        }
        let &SgList { uses, lone, .. } = list;
        Record { bufs, token, op: Op::Recv, uses, lone, has_header: datagram, quiet: false, all_signalled: true }
    }

    /// Puts the ledger's place for the routing header in front of a `list` that was gathered here.
    #[inline(always)]
    fn add_routing_header(&mut self, list: &mut SgList, ticket: &Ticket<'_>) {
        if let Some(header) = ticket.routing_header() {
            self.0[0] = header;
            (list.sges, list.count) = (self.0.as_ptr(), list.count + 1);
        }
    }
}

/// How a receive queue's requests reach the device.
struct Path {
    /// It is never posted to on the direct path, since its own record of the ring is stale there.
    provider: ProviderRq,
    direct: DirectRq,
}

/// The one poster of a queue pair's receive queue.
pub(crate) struct Receiver {
    poster: Poster<ReceiveRequest>,
    path: Path,
    limits: Limits,
    scratch: Scratch,
    context: Context,
    datagram: bool,
}

// SAFETY: the pointers are to the queue pair, which the poster keeps alive, and to memory that `self` owns. They are
// followed only under `&mut self`.
unsafe impl Send for Receiver {}
// SAFETY: as for `Send`.
unsafe impl Sync for Receiver {}

impl Receiver {
    /// `ledger` is that of the receive queue of `qp`, which takes `max_sge` segments besides a routing header.
    pub(crate) fn new(
        qp: Arc<impl QueuePair + AsRef<QpHandle> + 'static>,
        ledger: Arc<Ledger>,
        attachments: &Attachments,
        max_sge: u32,
    ) -> Self {
        let handle = (*qp).as_ref();
        let limits = Limits::for_receives(handle.pd(), attachments, max_sge, handle.scatters[RECV]);
        let is_pool = handle.completes_in_any_order();
        Self {
            path: Path { provider: ProviderRq::new(handle), direct: handle.direct_rq() },
            scratch: Scratch::new(&limits, handle.blank_segment()),
            context: handle.pd().context().clone(),
            datagram: handle.kind == sys::IBV_QPT_UD,
            limits,
            poster: Poster::new(qp, ledger, true, ReceiveRequest::list).pooled(is_pool),
        }
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        self.poster.ledger()
    }

    /// `T` is the queue pair's transport.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn post<T: Transport>(&mut self, into: impl Scatter, token: u64) -> Result<(), PostError> {
        if T::DATAGRAM || lone::<T>(Op::Recv, &into).is_some() {
            return self.post_any::<T>(into, token);
        }
        let (cursor, mut list) = (self.poster.cursor(), SgList::EMPTY);
        let is_ordinary = self.limits.describe_ordinary(Op::Recv, &into, self.scratch.data(), &mut list);
        if !(is_ordinary && cursor.room().admits(&self.limits.pd_key)) {
            return self.post_slowly::<T>(into, token);
        }
        // SAFETY: it has been admitted.
        unsafe { enter::<T>(cursor, (&mut self.path, &mut self.scratch), (into, list), token) }
    }

    /// Posts a receive for each of `bufs`, all at once. It stops at one that has no room or needs more checks than that
    /// of its key, and returns the rest for [`post`](Self::post). The queue pair is a connection.
    #[inline(always)]
    pub(crate) fn post_each(&mut self, mut bufs: Bufs) -> Bufs {
        // SAFETY: nothing panics before the batch is finished. A buffer with the queue's key passes every check of
        // `admit`, and the ledger keeps it alive.
        unsafe {
            let mut batch = self.poster.batch();
            while let step = batch.step()
                && bufs.iter().next().is_some_and(|buf| batch.admits(step, buf.key()))
                && let Some(buf) = bufs.next()
            {
                let list = SgList::of(&buf, true);
                let record = self.scratch.record(buf, &list, false, 0);
                batch.push(step, record, |request, ticket| request.describe(ticket.id, &list));
            }
            batch.finish(
                false,
                #[inline(always)]
                |requests| match &mut self.path.direct {
                    // The queue may be closed, and a forked child may not even have its memory.
                    _ if requests.start == requests.end => Ok(()),
                    Direct::Mlx5(direct) => {
                        let all = std::slice::from_raw_parts(
                            requests.start,
                            requests.end.offset_from_unsigned(requests.start),
                        );
                        direct.post_all(all.iter().map(ReceiveRequest::read));
                        Ok(())
                    }
                    _ => self.path.provider.post_batch(requests),
                },
            );
        }
        bufs
    }

    #[cold]
    #[inline(never)]
    fn post_slowly<T: Transport>(&mut self, into: impl Scatter, token: u64) -> Result<(), PostError> {
        self.post_any::<T>(into, token)
    }

    #[inline(always)]
    fn post_any<T: Transport>(&mut self, into: impl Scatter, token: u64) -> Result<(), PostError> {
        loop {
            let (cursor, mut list, scratch) = (self.poster.cursor(), SgList::EMPTY, self.scratch.data());
            // A datagram's segments must follow its routing header, so even one buffer's are gathered.
            let admitted = if T::DATAGRAM {
                let gathered = self.limits.gather(Op::Recv, &into, scratch, &mut list);
                gathered.and_then(|()| cursor.room().check().map_err(Violation::NoRoom))
            } else {
                self.limits.admit::<T, _>(cursor.room(), Op::Recv, &into, scratch, &mut list)
            };
            let Err(violation) = admitted else {
                // SAFETY: it has been admitted.
                return unsafe { enter::<T>(cursor, (&mut self.path, &mut self.scratch), (into, list), token) };
            };
            if !(T::ADDRESSED && matches!(violation, Violation::NoRoom(NoRoom::Full)) && self.poster.make_room()) {
                return refuse(self.explain(violation), into);
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn explain(&self, violation: Violation) -> Error {
        let (&Self { ref context, ref limits, datagram, .. }, depth) = (self, self.ledger().depth());
        if let Violation::NoRoom(NoRoom::Closed) = violation {
            return self.poster.qp().closed(Op::Recv, depth);
        }
        let sge_setting = ("QpBuilder", "max_recv_sge", context.capabilities().max_sge - u32::from(datagram));
        QueueInfo { context, limits, op: Op::Recv, depth, sge_setting, datagram }.explain(violation)
    }
}

/// Enters a receive in the ledger, and gives it to the device.
///
/// # Safety
/// The receive has been admitted where `cursor` stands, so the ledger or an attachment keeps what it names alive.
#[inline(always)]
unsafe fn enter<T: Transport>(
    cursor: Cursor<'_, ReceiveRequest>,
    (path, scratch): (&mut Path, &mut Scratch),
    (into, mut list): (impl Scatter, SgList),
    token: u64,
) -> Result<(), PostError> {
    // SAFETY: the caller's promise.
    unsafe {
        cursor.post(
            scratch.record(into, &list, T::DATAGRAM, token),
            #[inline(always)]
            |ticket| {
                if T::DATAGRAM {
                    scratch.add_routing_header(&mut list, &ticket);
                }
                if T::SCALABLE && !list.lone {
                    list.pad(&scratch.0[0]);
                }
                match &mut path.direct {
                    Direct::Mlx5(direct) if T::DIRECT && !T::SCALABLE => direct.post(ticket.id, &list),
                    Direct::Efa(direct) if T::SCALABLE => direct.post(ticket.id, &list),
                    _ => return path.provider.post(ticket.id, &list),
                }
                Ok(())
            },
        )
    }
}

/// The one poster of a shared receive queue.
pub(crate) struct SharedReceiver {
    pub(crate) pool: PoolPoster,
    pub(crate) limits: Limits,
    scratch: Scratch,
    datagram: bool,
    handle: Arc<SrqHandle>,
}

impl SharedReceiver {
    /// The queue takes `max_sge` segments besides a routing header. The pool has no slots yet.
    pub(crate) fn new(handle: Arc<SrqHandle>, max_sge: u32, datagram: bool) -> Self {
        let limits = Limits::for_receives(handle.pd(), handle.attachments(), max_sge, handle.scatters());
        Self {
            pool: PoolPoster::default(),
            scratch: Scratch::new(&limits, ibv_sge::default()),
            limits,
            datagram,
            handle,
        }
    }

    #[inline]
    pub(crate) fn post(&mut self, into: impl Scatter, token: u64) -> Result<(), PostError> {
        if let Err(error) = self.handle.raw.refuse_forked("post a receive") {
            return refuse(error, into);
        }
        let (mut list, depth) = (SgList::EMPTY, self.pool.depth());
        if let Err(violation) = self.limits.gather(Op::Recv, &into, self.scratch.data(), &mut list) {
            return refuse(self.explain(violation), into);
        }
        // SAFETY: as in `Receiver::post`, and the list has that many segments.
        unsafe {
            self.pool.post(
                self.scratch.record(into, &list, self.datagram, token),
                |ticket| {
                    self.scratch.add_routing_header(&mut list, &ticket);
                    let sges = std::slice::from_raw_parts(list.sges, list.count as usize);
                    ticket.keep(sges);
                    post_shared(&self.handle, ticket.id, sges)
                },
                |failure| match failure.errno {
                    libc::ENOMEM if failure.refused => Error::full(false, depth),
                    errno => self.handle.pd().context().failed(errno, failure.call, "post a receive"),
                },
            )
        }
    }

    #[cold]
    fn explain(&self, violation: Violation) -> Error {
        let (context, limits, datagram) = (self.handle.pd().context(), &self.limits, self.datagram);
        let sge_setting = ("SrqBuilder", "max_sge", context.capabilities().max_srq_sge - u32::from(datagram));
        QueueInfo { context, limits, op: Op::Recv, depth: self.pool.depth(), sge_setting, datagram }.explain(violation)
    }
}

/// Gives `srq` one of its receives once more. If that fails, the buffers stay until the queue is closed.
pub(crate) fn repost(srq: &SrqHandle, receive: &Unclaimed) {
    let (id, sges) = receive.request();
    // SAFETY: the receive's slot still holds what it names.
    let _ = unsafe { post_shared(srq, id, sges) };
}
