//! Shared receive queues.

use std::sync::{Arc, Weak};

use super::shared::SrqShared;
use crate::datapath::{CqShared, SharedReceiver};
use crate::device::{Features, SrqId};
use crate::error::{Refused, Result, error};
use crate::ledger::{Ledger, SharedReservation};
use crate::memory::{Bufs, Pd};
use crate::request::{Attachable, Attached, PostError, Scatter};
use crate::sys;
use crate::util::{debug_as, lock};

/// A shared receive queue's attributes, as the device reports them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(alias = "ibv_srq_attr")]
pub struct SrqInfo {
    /// How many requests it has room for, which may be more than was asked.
    pub depth: u32,
    /// The [limit](Srq::set_limit); 0 once it has been reached.
    pub limit: u32,
}

/// A shared receive queue (SRQ): one pool of receives for many queue pairs. Build it with [`Pd::srq`], and give it to
/// each queue pair with [`QpBuilder::srq`](crate::QpBuilder::srq).
///
/// A receive completes on the completion queue of the queue pair that consumed it. When a queue pair fails, the unused
/// receives are not flushed. They stay for the other queue pairs, until [`close`](Self::close) returns their buffers.
///
/// A receive that a queue pair was filling comes back as flushed, at the latest when you reset or drop that queue pair.
/// On a card, the reset or drop waits up to a second for the device to report it. On rxe, the half-filled receive of an
/// unreliable (UC) queue pair comes back only from `close`.
///
/// ```
/// # use rdma_verbs::*;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let mut contexts = Device::list()?.into_iter().filter_map(|device| device.open().ok());
/// # let Some(context) = contexts.find(|context| context.capabilities().has(Features::SRQ | Features::CONNECT_BY_HAND)) else { return Ok(()) };
/// let (pd, mut cq) = (context.alloc_pd()?, context.cq(256).build()?);
/// let mut srq = pd.srq(64).build()?;
/// for buf in pd.alloc(64 * 1024)?.into_bufs(1024)? {
///     srq.recv(buf, 0)?;
/// }
/// // One such for each connection.
/// let qp = pd.qp().srq(&srq).build(&cq, &cq)?;
/// # let theirs = context.cq(32).build()?;
/// # let mut peer = pd.qp().build(&theirs, &theirs)?;
/// # qp.connect(&peer.endpoint()?)?;
/// # peer.connect(&qp.endpoint()?)?;
///
/// peer.send(b"hello", 0)?;
/// let done = cq.wait_one(timeout)?;
/// assert_eq!((done.qp_num(), done.received()), (qp.number(), 5));
/// srq.recv(done.into_bufs(), 0)?;
/// # Ok::<(), Error>(())
/// ```
#[doc(alias("ibv_srq", "ibv_destroy_srq", "rdma_destroy_srq"))]
pub struct Srq {
    receiver: SharedReceiver,
    shared: Arc<SrqShared>,
}

impl Srq {
    pub(super) fn new(shared: Arc<SrqShared>, depth: u32, max_sge: u32) -> Result<Self> {
        let mut srq = Self { receiver: SharedReceiver::new(shared.handle.clone(), max_sge, shared.datagram), shared };
        lock(&srq.shared.state).depth = depth;
        srq.use_slots(Some(srq.slots(depth)?), depth);
        Ok(srq)
    }

    pub(crate) fn shared(&self) -> &Arc<SrqShared> {
        &self.shared
    }

    /// A ledger of `count` slots, which is at least one.
    fn slots(&self, count: u32) -> Result<Arc<Ledger>> {
        let datagram = self.shared.datagram;
        Ledger::for_receives(self.pd(), count - 1, datagram, self.receiver.limits.max_sge + u32::from(datagram))
    }

    /// Takes the slots of `more` too, and uses `depth` of them all.
    fn use_slots(&mut self, more: Option<Arc<Ledger>>, depth: u32) {
        if let Some(ledger) = &more {
            ledger.set_owner(Arc::<SrqShared>::downgrade(&self.shared));
            lock(&self.shared.state).ledgers.push(ledger.clone());
            let ledgers = lock(&self.shared.state).ledgers.clone();
            self.shared.handle.attachments().set_ledgers(ledgers);
        }
        self.receiver.pool.resize(more, depth);
    }

    /// The completion queue of a queue in an XRC domain, if a completion of this queue's may yet be polled there.
    fn awaiting_cq(&self) -> Option<&CqShared> {
        let (cq, _) = self.shared.xrc.as_ref().filter(|_| !self.shared.handle.raw.is_inherited())?;
        (self.receiver.pool.in_flight() > 0 && cq.is_polled()).then_some(cq)
    }

    /// Posts a receive, for the next message to any of the queue pairs.
    ///
    /// # Errors
    /// As [`RecvQueue::recv`](crate::RecvQueue::recv). Should the provider fail a post and not say whether it has taken
    /// the request, that one counts as posted, and every later one is refused with the provider's error.
    #[inline]
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn recv(&mut self, into: impl Scatter, token: u64) -> Result<(), PostError> {
        self.receiver.post(into, token)
    }

    /// Lets receives on this queue name [`Span`](crate::Span)s of a region.
    ///
    /// # Errors
    /// As [`QpControl::attach`](crate::QpControl::attach).
    pub fn attach<R: Attachable>(&self, region: &R) -> Result<Attached<R>> {
        Attached::new(self.shared.handle.attachments(), self.pd(), region)
    }

    /// Asks for one [`SRQ_LIMIT_REACHED`](crate::DeviceEventKind::SRQ_LIMIT_REACHED) event when fewer than `limit`
    /// receives are left.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) above the depth.
    #[doc(alias = "ibv_modify_srq")]
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        let depth = self.receiver.pool.depth();
        if limit > depth {
            return Err(error!(InvalidInput, "a limit of {limit} is above the queue's depth of {depth}"));
        }
        self.modify(
            sys::ibv_srq_attr { srq_limit: limit, ..Default::default() },
            sys::IBV_SRQ_LIMIT,
            "set the limit of",
        )
    }

    fn modify(&self, attr: sys::ibv_srq_attr, mask: u32, verb: &str) -> Result<()> {
        self.shared.handle.raw.refuse_forked(format_args!("{verb} a shared receive queue"))?;
        self.shared.handle.raw.modify(&mut { attr }, mask as i32).map_err(|errno| {
            self.pd().context().failed(errno, "ibv_modify_srq", format_args!("{verb} a shared receive queue"))
        })
    }

    /// Changes the depth. The receives in the queue stay.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::SRQ_RESIZE`];
    /// [`CqTooSmall`](crate::ErrorKind::CqTooSmall) if a completion queue that it reports to has no room;
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) below the number of receives posted.
    #[doc(alias = "ibv_modify_srq")]
    pub fn resize(&mut self, depth: u32) -> Result<()> {
        let (context, shared) = (self.pd().context(), &self.shared);
        context.require(Features::SRQ_RESIZE, "resizing shared receive queues")?;
        if shared.xrc.is_some() {
            return Err(error!(Unsupported, "cannot resize an Srq in an XRC domain: make another"));
        }
        let posted = self.receiver.pool.in_flight();
        context.within("this queue's depth", depth, posted.max(1), context.capabilities().max_srq_depth)?;
        let mut state = lock(&shared.state);
        let more = depth.saturating_sub(state.depth);
        let ledger = (more > 0).then(|| self.slots(more)).transpose()?;
        let reservations: Vec<_> = state.reservations.iter().filter_map(Weak::upgrade).collect();
        let action = &format!("grow a shared receive queue to {depth}");
        let grow = |reservation: &SharedReservation| lock(reservation).capacity().clone().reserve(more, action);
        let extras = reservations.iter().map(grow).collect::<Result<Vec<_>>>()?;
        self.modify(sys::ibv_srq_attr { max_wr: depth, ..Default::default() }, sys::IBV_SRQ_MAX_WR, "resize")?;
        reservations.iter().zip(extras).for_each(|(reservation, extra)| lock(reservation).absorb(extra));
        state.depth += more;
        drop(state);
        self.use_slots(ledger, depth);
        Ok(())
    }

    /// Asks the device for the queue's attributes.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on some devices, such as siw.
    #[doc(alias = "ibv_query_srq")]
    pub fn query(&self) -> Result<SrqInfo> {
        let attr = self
            .shared
            .handle
            .raw
            .query()
            .map_err(|errno| self.pd().context().failed(errno, "ibv_query_srq", "query a shared receive queue"))?;
        Ok(SrqInfo { depth: attr.max_wr, limit: attr.srq_limit })
    }

    /// Destroys the queue, and returns the buffers of the receives that were not used.
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) until its queue pairs and builders have been dropped, and their completion
    /// queues have then been polled until empty. In an XRC domain: while it has receives and its completion queue
    /// lives.
    #[allow(clippy::result_large_err)]
    pub fn close(self) -> Result<Bufs, Refused<Self>> {
        if self.awaiting_cq().is_some() {
            let error =
                error!(Busy, "cannot close an XRC queue that has receives posted: drop its completion queue first");
            return Err(Refused { error, value: self });
        }
        // Only `self` can give out another reference now.
        if Arc::strong_count(&self.shared) > 1 {
            let error = error!(
                Busy,
                "cannot close a shared receive queue that is in use: drop its queue pairs, then poll their completion \
                 queues until they are empty"
            );
            return Err(Refused { error, value: self });
        }
        let ledgers = lock(&self.shared.state).ledgers.clone();
        drop(self);
        // A queue that could not be destroyed has leaked a reference to each.
        Ok(ledgers.into_iter().filter_map(Arc::into_inner).flat_map(|mut ledger| ledger.take_all()).flatten().collect())
    }

    /// The number by which peers name a queue in an XRC domain, in [`Request::to_srq`](crate::Request::to_srq). Run on
    /// the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless it is from
    /// [`SrqBuilder::build_xrc`](crate::SrqBuilder::build_xrc).
    #[doc(alias = "ibv_get_srq_num")]
    pub fn xrc_number(&self) -> Result<u32> {
        let number = self.shared.handle.number();
        let number =
            number.ok_or_else(|| error!(InvalidInput, "only an Srq from SrqBuilder::build_xrc has a number"))?;
        number.map_err(|errno| self.pd().context().failed(errno, "ibv_get_srq_num", "get an XRC queue's number"))
    }

    /// The identifier by which device events name this queue.
    pub fn id(&self) -> SrqId {
        SrqId(self.as_raw().addr())
    }

    /// The domain that the queue is in.
    pub fn pd(&self) -> &Pd {
        self.shared.handle.pd()
    }

    /// The C object, valid while `self` lives. C code must not post to it or make queue pairs on it.
    pub fn as_raw(&self) -> *mut sys::ibv_srq {
        self.shared.handle.raw.get()
    }
}

impl Drop for Srq {
    /// In an XRC domain a message can come at any moment, through another process's queue pair too, so the completion
    /// queue is never known to be rid of this queue's entries. mlx5 leaves them there as it destroys the queue, and
    /// would then read them as those of whichever queue has its index next. So the completion queue keeps this one.
    fn drop(&mut self) {
        if let Some(cq) = self.awaiting_cq() {
            cq.keep(self.shared.clone());
        }
    }
}

debug_as!([] Srq, "Srq", |this| depth: this.receiver.pool.depth());
