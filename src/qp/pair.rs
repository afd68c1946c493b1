//! Queue pairs.

use std::ops::Deref;

use super::control::QpControl;
use super::halves::{RecvQueue, SendQueue};
use super::posting::{receiving, sending};
use crate::device::Features;
use crate::error::{Refused, Result, error};
use crate::memory::Bufs;
use crate::request::{Reliable, Transport};
use crate::util::{debug_as, trace};

/// A queue pair: a send queue and a receive queue. Build one with [`Pd::qp`](crate::Pd::qp). It derefs to
/// [`QpControl`], which connects and inspects it.
///
/// Posting moves a work request's buffers into the queue, and they come back in exactly one completion. That holds even
/// if the queue pair fails, or you reset or drop it: a request that had finished keeps its result, and any other
/// completes as flushed. By the time a drop or a reset returns, the device has stopped using the buffers.
#[doc(alias("ibv_qp", "ibv_qp_ex", "ibv_destroy_qp", "rdma_destroy_qp"))]
#[doc(alias = "ibv_qp_to_qp_ex")]
pub struct Qp<T: Transport = Reliable> {
    pub(super) send: SendQueue<T>,
    pub(super) recv: RecvQueue<T>,
}

sending!(Qp, send);
receiving!(Qp, recv);

impl<T: Transport> Qp<T> {
    pub(crate) fn new(control: QpControl<T>) -> Self {
        Self { recv: RecvQueue::new(QpControl::new(control.shared().clone())), send: SendQueue::new(control) }
    }

    /// Separates the send queue from the receive queue, so that different threads can post to them.
    /// The queue pair lives until both are dropped.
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

    /// Returns the queue pair to the state in which it was built, so that you can connect it again.
    ///
    /// Work requests in flight complete as flushed, the memory windows that were lent through it close, and its
    /// attachments stay. Its [`endpoint`](QpControl::endpoint) gets a new sequence number, so send that to the peer
    /// again.
    ///
    /// With rdma_cm, build a new queue pair instead. A reset keeps the queue pair's number, which the peer's machine
    /// remembers until some seconds after the earlier connection has closed. Until then it rejects a
    /// [`CmId`](crate::CmId) that connects with that number as stale, and its listener sees nothing.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on iWARP, EFA and Intel's cards, where nothing changes;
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
        self.initialise()?;
        trace!(debug, qp = self.number(), "queue pair reset");
        Ok(())
    }
}

impl Qp<Reliable> {
    /// Posts a receive for each of `bufs`, with the token 0. Returns those that a full or failed queue has refused,
    /// and those that need more checks than their key.
    #[inline(always)]
    pub(crate) fn recv_each(&mut self, bufs: Bufs) -> Bufs {
        self.recv.receiver.post_each(bufs)
    }
}

impl<T: Transport> Deref for Qp<T> {
    type Target = QpControl<T>;

    fn deref(&self) -> &QpControl<T> {
        &self.send
    }
}

debug_as!([T: Transport] Qp<T>, "Qp", |this| number: this.number(), transport: T::NAME);
