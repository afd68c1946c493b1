//! The posting half of a receive queue.

use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::Arc;

use super::control::QpControl;
use crate::completion::Op;
use crate::error::{Error, Refused};
use crate::ledger::ring::{Ledger, Place, Slot};
use crate::ledger::scratch::Scratch;
use crate::ledger::state::class;
use crate::memory::GRH_LEN;
use crate::request::admit::{Fault, List, Rules, Scene, refuse, vacancy};
use crate::request::{PostError, Reliable, Scatter, Transport};
use crate::sys;
use crate::util::{check, debug_as};

pub(crate) type PostRecv =
    unsafe extern "C" fn(*mut sys::ibv_qp, *mut sys::ibv_recv_wr, *mut *mut sys::ibv_recv_wr) -> i32;

/// Builds receive requests, for queue pairs and shared receive queues alike.
pub(crate) struct Builder {
    pub(crate) rules: Rules,
    /// For one `Buf`, and for everything else.
    wr: sys::ibv_recv_wr,
    many: sys::ibv_recv_wr,
    /// A place for the routing header, then `max_sge` segments.
    sges: Scratch<sys::ibv_sge>,
}

impl Builder {
    pub(crate) fn new(rules: Rules) -> Self {
        let wr = sys::ibv_recv_wr { num_sge: 1, ..Default::default() };
        Self { rules, wr, many: sys::ibv_recv_wr::default(), sges: Scratch::new(rules.max_sge as usize + 1) }
    }

    /// Where to gather segments.
    #[inline(always)]
    pub(crate) fn sges(&self) -> *mut sys::ibv_sge {
        self.sges.start().wrapping_add(1)
    }

    /// Puts the request in `slot` and describes it. A datagram's routing header goes to the ledger's own memory.
    ///
    /// # Safety
    /// The caller is the poster and may fill `slot`. `list` was checked for `into`, and gathered into `sges()` if the
    /// queue is for datagrams.
    #[inline(always)]
    pub(crate) unsafe fn enter(
        &mut self,
        slot: Slot,
        datagram: bool,
        (into, mut list): (impl Scatter, List),
        token: u64,
    ) -> *mut sys::ibv_recv_wr {
        let mut bufs = into.into_bufs();
        if !list.lone {
            // SAFETY: the list has that many segments.
            bufs.note_offsets(unsafe { std::slice::from_raw_parts(list.sges, list.count as usize) });
        }
        if datagram && let Some((headers, offset)) = slot.ledger().header(slot) {
            let region = headers.registration();
            let sge = sys::ibv_sge { addr: region.addr + offset as u64, length: GRH_LEN as u32, lkey: region.lkey };
            // SAFETY: the first element is kept for this.
            unsafe { self.sges.start().write(sge) };
            (list.sges, list.count) = (self.sges.start(), list.count + 1);
        }
        let class = match (datagram, list.lone, bufs.is_empty()) {
            (false, true, _) => class::LONE,
            (false, _, true) => class::SIGNALLED,
            _ => class::RECV,
        };
        // SAFETY: the caller's promise.
        unsafe { slot.fill(class, Op::Recv, list.pin, bufs, token) };
        if list.lone {
            (self.wr.wr_id, self.wr.sg_list) = (slot.wr_id(), list.sges);
            return &raw mut self.wr;
        }
        (self.many.wr_id, self.many.sg_list, self.many.num_sge) = (slot.wr_id(), list.sges, list.count as i32);
        &raw mut self.many
    }
}

/// The half of a queue pair that receives; from [`Qp::split`](crate::Qp::split). It derefs to the queue pair's
/// [`QpControl`].
pub struct RecvQueue<T: Transport = Reliable> {
    ledger: Arc<Ledger>,
    qp: *mut sys::ibv_qp,
    post_recv: PostRecv,
    builder: Builder,
    /// Where the provider names a request that it refuses; null between posts.
    bad: *mut sys::ibv_recv_wr,
    pub(crate) control: QpControl<T>,
}

// SAFETY: the pointers are to the queue pair, which `control` keeps alive, and to memory that `self` owns. They are
// followed only under `&mut self`.
unsafe impl<T: Transport> Send for RecvQueue<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Transport> Sync for RecvQueue<T> {}

impl<T: Transport> RecvQueue<T> {
    pub(crate) fn new(control: QpControl<T>, ledger: Arc<Ledger>) -> Self {
        let shared = control.shared();
        let (qp, post_recv, builder) = (shared.raw(), shared.post_recv(), Builder::new(shared.recv_rules()));
        Self { ledger, qp, post_recv, builder, bad: null_mut(), control }
    }

    /// Offers memory for the next message, before or after connecting. A buffer offers its whole capacity.
    ///
    /// Once this has returned `Ok` the request gets exactly one completion, which has its buffers. A message that finds
    /// no receive is retried on InfiniBand and RoCE, but ends an iWARP connection; one that does not fit ends any.
    ///
    /// # Errors
    /// With the buffers: [`QueueFull`](crate::ErrorKind::QueueFull), the only one worth a retry;
    /// [`QpFailed`](crate::ErrorKind::QpFailed); [`TooManySegments`](crate::ErrorKind::TooManySegments);
    /// [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) for 2 GiB or more;
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for memory of another domain or queue, or if the queue pair
    /// uses a shared receive queue.
    #[inline(always)]
    #[doc(alias("ibv_post_recv", "ibv_recv_wr", "rdma_post_recv", "rdma_post_recvv"))]
    pub fn recv(&mut self, into: impl Scatter, token: u64) -> Result<(), PostError> {
        // SAFETY: `&mut self` makes this the poster, which stands at `head`. Once the request has been checked, the
        // ledger or an attachment keeps what it names alive.
        unsafe {
            let (place, mut list, rules) =
                (Place::of(&self.ledger), List::at(self.builder.sges()), &self.builder.rules);
            let admitted = if T::DATAGRAM {
                rules.gather_into(Op::Recv, &into, &mut list).and_then(|()| vacancy(place.ledger(), place.slot))
            } else {
                rules.admit(place, Op::Recv, &into, &mut list)
            };
            if let Err(fault) = admitted {
                return refuse(self.explain(fault), into);
            }
            let wr = self.builder.enter(place.slot, T::DATAGRAM, (into, list), token);
            let code = (self.post_recv)(self.qp, wr, &raw mut self.bad);
            if code != 0 {
                return self.recover(code);
            }
            place.ledger().commit(place.next);
            if !place.ledger().is_still_open() {
                self.control.shared().flush_again();
            }
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn explain(&self, fault: Fault) -> Error {
        let (context, depth) = (self.control.pd().context(), self.ledger.depth());
        if let Fault::Closed = fault {
            return self.control.shared().closed(Op::Recv, depth);
        }
        let sge_setting = ("QpBuilder", "max_recv_sge", context.capabilities().max_sge - u32::from(T::DATAGRAM));
        Scene { context, rules: &self.builder.rules, op: Op::Recv, depth, sge_setting, datagram: T::DATAGRAM }
            .explain(fault)
    }

    /// Cleans up after the provider returned `code`. Unless it named the request as refused, that may still run.
    ///
    /// # Safety
    /// The slot at `head` has been filled and passed to the provider.
    #[cold]
    #[inline(never)]
    unsafe fn recover(&mut self, code: i32) -> Result<(), PostError> {
        let (errno, slot) = (check(code).err().unwrap_or(0), self.ledger.head());
        if !std::mem::replace(&mut self.bad, null_mut()).is_null() {
            let error = self.control.shared().refused(Op::Recv, errno, "ibv_post_recv");
            // SAFETY: the slot is filled and not committed.
            return Err(Refused { error, value: unsafe { slot.withdraw() } });
        }
        // SAFETY: the provider has returned.
        unsafe { self.ledger.commit(slot.next()) };
        self.control.shared().post_failed(errno, "ibv_post_recv");
        Ok(())
    }
}

impl<T: Transport> Deref for RecvQueue<T> {
    type Target = QpControl<T>;

    fn deref(&self) -> &QpControl<T> {
        &self.control
    }
}

debug_as!([T: Transport] RecvQueue<T>, "RecvQueue", |this| qp: this.number(), depth: this.ledger.depth());
