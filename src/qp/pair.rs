//! Queue pairs.

use std::ops::Deref;
use std::ptr::NonNull;

use super::batch::Batch;
use super::builder::QpBuilder;
use super::control::QpControl;
use super::recv::RecvQueue;
use super::send::{SendQueue, short_forms};
use super::shared::{RECV, SEND};
use crate::completion::Fields;
use crate::cq::Cq;
use crate::device::Features;
use crate::error::{Refused, Result, error};
use crate::memory::Pd;
use crate::request::{Carries, Gather, PostError, Reliable, Request, Scatter, Transport};
use crate::sys;
use crate::util::{Ownership, debug_as, lock};

/// A send queue and a receive queue; from [`Pd::qp`]. It derefs to [`QpControl`], which connects and inspects it.
///
/// The buffers of every request that is accepted come back in exactly one completion. That holds also when the queue
/// pair fails, or is reset or dropped: a request that had finished keeps its result, and any other is reported as
/// flushed. The device has stopped using their memory when the drop or the reset returns.
#[doc(alias("ibv_qp", "ibv_qp_ex", "ibv_destroy_qp", "rdma_destroy_qp"))]
#[doc(alias = "ibv_qp_to_qp_ex")]
pub struct Qp<T: Transport = Reliable> {
    pub(crate) send: SendQueue<T>,
    recv: RecvQueue<T>,
}

impl<T: Transport> Qp<T> {
    pub(crate) fn new(control: QpControl<T>) -> Self {
        let ledgers = lock(&control.shared().state).ledgers.clone();
        let recv = RecvQueue::new(QpControl::new(control.shared().clone()), ledgers[RECV].clone());
        Self { send: SendQueue::new(control, ledgers[SEND].clone()), recv }
    }

    /// Takes over a queue pair that C code made, connected or not. All its requests will be signalled.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if its transport is not `T` or it has a shared receive queue;
    /// [`CqTooSmall`](crate::ErrorKind::CqTooSmall). It is still the caller's then.
    ///
    /// # Safety
    /// `raw` is a queue pair of `pd` that reports to these completion queues, has never had a request posted, and is
    /// not in a thread domain. From now on only this crate uses and destroys it. On mlx5, one that takes receives of
    /// more than one segment was made with `MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE`, or its peer sends no message
    /// that is longer than its receive: the provider would copy the rest to the segments of an earlier one.
    pub unsafe fn from_raw<A: Fields, B: Fields>(
        pd: &Pd,
        raw: NonNull<sys::ibv_qp>,
        send_cq: &Cq<A>,
        recv_cq: &Cq<B>,
    ) -> Result<Self> {
        let cqs = [send_cq.shared.clone(), recv_cq.shared.clone()];
        // SAFETY: the caller's promise.
        unsafe { QpBuilder::with_defaults(pd).adopt((raw, Ownership::Owned), cqs, true) }.map(Self::new)
    }

    /// Offers memory for the next message; see [`RecvQueue::recv`].
    ///
    /// # Errors
    /// As there.
    #[inline(always)]
    #[doc(alias("ibv_post_recv", "rdma_post_recv", "rdma_post_recvv"))]
    pub fn recv(&mut self, into: impl Scatter, token: u64) -> Result<(), PostError> {
        self.recv.recv(into, token)
    }

    short_forms!();

    /// Posts a request with options; see [`SendQueue::post`].
    ///
    /// # Errors
    /// As there.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub fn post<O, S: Gather>(&mut self, request: Request<O, S>) -> Result<(), PostError>
    where
        T: Carries<O>,
    {
        self.send.post(request)
    }

    /// Posts several requests with one doorbell; see [`SendQueue::batch`].
    ///
    /// # Errors
    /// As there.
    #[inline(always)]
    #[doc(alias("ibv_wr_start", "ibv_wr_complete", "ibv_post_send"))]
    pub fn batch<'data, R>(
        &mut self,
        fill: impl FnOnce(&mut Batch<'_, 'data, T>) -> Result<R, PostError>,
    ) -> Result<R, PostError> {
        self.send.batch(fill)
    }

    /// How many requests of the send queue have not been handed back; see [`SendQueue::in_flight`].
    pub fn in_flight(&self) -> u32 {
        self.send.in_flight()
    }

    /// Separates the halves, for different threads. The queue pair lives until both are dropped.
    pub fn split(self) -> (SendQueue<T>, RecvQueue<T>) {
        (self.send, self.recv)
    }

    /// Undoes [`split`](Self::split).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the halves are of different queue pairs.
    #[allow(clippy::result_large_err, clippy::type_complexity)]
    pub fn join(send: SendQueue<T>, recv: RecvQueue<T>) -> Result<Self, Refused<(SendQueue<T>, RecvQueue<T>)>> {
        if send.as_raw() != recv.as_raw() {
            let error =
                error!(InvalidInput, "cannot join halves of queue pairs {} and {}", send.number(), recv.number());
            return Err(Refused { error, value: (send, recv) });
        }
        Ok(Self { send, recv })
    }

    /// Makes the queue pair as it was when built, to connect it anew. Requests in flight complete as flushed, the
    /// windows that were lent through it close, and its attachments stay. Its [`endpoint`](QpControl::endpoint) has a new sequence number, so give
    /// that to the peer again.
    ///
    /// It keeps its number, which rdma_cm on the peer's machine remembers while the earlier connection is open and for
    /// some seconds after. Until then a [`CmId`](crate::CmId) that connects it to that machine is
    /// [`Rejected`](crate::ErrorKind::Rejected) as stale, unseen by the listener. So with rdma_cm, build a new one.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on iWARP and on Intel's cards, where nothing changes;
    /// [`CqTooSmall`](crate::ErrorKind::CqTooSmall) if the completion queue has no room for the flushed requests on
    /// top of a full queue pair: poll, and reset again.
    #[doc(alias = "IBV_QPS_RESET")]
    pub fn reset(&mut self) -> Result<()> {
        let shared = self.shared().clone();
        shared.context().require(Features::CONNECT_BY_HAND, "resetting a queue pair; make a new one")?;
        if shared.context().quirks().cannot_reset {
            return Err(error!(Unsupported, "{} cannot reset a queue pair: make a new one", shared.context().name()));
        }
        shared.reset()?;
        *self = Self::new(QpControl::new(shared));
        self.initialise()
    }
}

impl<T: Transport> Deref for Qp<T> {
    type Target = QpControl<T>;

    fn deref(&self) -> &QpControl<T> {
        &self.send
    }
}

debug_as!([T: Transport] Qp<T>, "Qp", |this| number: this.number(), transport: T::NAME);
