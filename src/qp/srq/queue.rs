//! Shared receive queues.

use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use super::shared::{Seat, SrqShared, slots};
use crate::completion::Op;
use crate::device::{Features, SrqId};
use crate::error::{Error, Refused, Result, error};
use crate::ledger::ring::{Ledger, Owner, Slot};
use crate::memory::{Bufs, Pd};
use crate::qp::ext::xrc::Membership;
use crate::qp::recv;
use crate::qp::scatter_to_cqe::{self, Unscattered};
use crate::request::admit::{Fault, Rules, Scene};
use crate::request::{Attachable, Attached, PostError, Scatter};
use crate::sys;
use crate::util::{check, debug_as, lock};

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

/// Receives that any of several queue pairs can use; from [`Pd::srq`], for [`QpBuilder::srq`](crate::QpBuilder::srq).
///
/// A receive completes on the completion queue of the queue pair that used it. Those that none has used are not
/// flushed when a queue pair fails: they stay for the others, and are freed when the queue and all its queue pairs are
/// gone. One that a queue pair was filling comes back as flushed, at the latest when that is reset or dropped. On a
/// card those two wait for the device to report it, for at most a second. rxe does not give back that of an unreliable
/// (UC) queue pair, which stays until the queue is closed.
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
    slots: Vec<Slot>,
    /// How many of the slots are used.
    depth: usize,
    cursor: usize,
    builder: recv::Builder,
    /// The provider has failed a post without saying that it had not taken the request.
    failure: Option<Error>,
    shared: Arc<SrqShared>,
}

// SAFETY: the pointers are to memory that `self` owns or keeps alive, and are followed only under `&mut self`.
unsafe impl Send for Srq {}
// SAFETY: as for `Send`.
unsafe impl Sync for Srq {}

impl Srq {
    pub(crate) fn new(shared: Arc<SrqShared>, ledger: Arc<Ledger>, max_sge: u32) -> Self {
        let context = shared.pd.context();
        let scatters = scatter_to_cqe::is_on(context) && Unscattered::of(context).is_none();
        let builder = recv::Builder::new(Rules::for_receives(&shared.pd, &shared.attachments, max_sge, scatters));
        let depth = ledger.slots().count();
        let mut srq = Self { slots: Vec::new(), depth, cursor: 0, builder, failure: None, shared };
        srq.add(ledger);
        srq
    }

    pub(crate) fn shared(&self) -> &Arc<SrqShared> {
        &self.shared
    }

    fn posted(&self) -> u32 {
        self.slots.iter().filter(|slot| !slot.state().is_free()).count() as u32
    }

    /// Its place in an XRC domain, if a completion of its own may yet be polled.
    fn awaited(&self) -> Option<&Membership> {
        self.shared.xrc.as_ref().filter(|xrc| !self.shared.raw.is_inherited() && self.posted() > 0 && xrc.is_polled())
    }

    fn add(&mut self, ledger: Arc<Ledger>) {
        ledger.owner.get_or_init(|| Owner::Srq(Arc::downgrade(&self.shared)));
        self.slots.extend(ledger.slots());
        let mut state = lock(&self.shared.state);
        state.ledgers.push(ledger);
        let ledgers = state.ledgers.clone();
        drop(state);
        self.shared.attachments.set_ledgers(ledgers);
    }

    /// Offers memory for the next message to any of the queue pairs.
    ///
    /// # Errors
    /// As [`RecvQueue::recv`](crate::RecvQueue::recv). Should the provider fail a post and not say whether it has taken
    /// the request, that one counts as posted, and every later one is refused with the provider's error.
    #[inline]
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn recv(&mut self, into: impl Scatter, token: u64) -> Result<(), PostError> {
        let usable = self.shared.raw.refuse_forked("post a receive").and(self.failure.clone().map_or(Ok(()), Err));
        if let Err(error) = usable {
            return Err(Refused { error, value: into.into_bufs() });
        }
        // SAFETY: the builder has room for `max_sge` segments.
        let list = unsafe { self.builder.rules.gather(Op::Recv, &into, self.builder.sges()) };
        let free = (self.cursor..self.depth).chain(0..self.cursor).find(|&at| self.slots[at].state().is_free());
        let (list, at) = match list.and_then(|list| Ok((list, free.ok_or(Fault::Full)?))) {
            Ok(found) => found,
            Err(fault) => return Err(Refused { error: self.explain(fault), value: into.into_bufs() }),
        };
        let (slot, mut bad) = (self.slots[at], null_mut());
        self.cursor = at + 1;
        // SAFETY: `&mut self` makes this the poster, the slot is free, and the request was checked.
        let posted = check(unsafe {
            let wr = self.builder.enter(slot, self.shared.datagram, (into, list), token);
            slot.keep_list(&*wr);
            sys::ibv_post_srq_recv(self.as_raw(), wr, &mut bad)
        });
        let Err(errno) = posted else { return Ok(()) };
        let error = match errno {
            libc::ENOMEM if !bad.is_null() => self.explain(Fault::Full),
            _ => self.pd().context().failed(errno, "ibv_post_srq_recv", "post a receive"),
        };
        if bad.is_null() {
            self.failure = Some(error);
            return Ok(());
        }
        // SAFETY: the slot is filled, and the provider has refused the request.
        Err(Refused { error, value: unsafe { slot.withdraw() } })
    }

    #[cold]
    fn explain(&self, fault: Fault) -> Error {
        let (context, datagram) = (self.pd().context(), self.shared.datagram);
        let sge_setting = ("SrqBuilder", "max_sge", context.capabilities().max_srq_sge - u32::from(datagram));
        Scene { context, rules: &self.builder.rules, op: Op::Recv, depth: self.depth as u32, sge_setting, datagram }
            .explain(fault)
    }

    /// Lets receives on this queue name [`Span`](crate::Span)s of a region.
    ///
    /// # Errors
    /// As [`QpControl::attach`](crate::QpControl::attach).
    pub fn attach<R: Attachable>(&self, region: &R) -> Result<Attached<R>> {
        self.shared.attachments.attach(self.pd(), region)
    }

    /// Asks for one [`SRQ_LIMIT_REACHED`](crate::DeviceEventKind::SRQ_LIMIT_REACHED) event when fewer than `limit`
    /// receives are left.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) above the depth.
    #[doc(alias = "ibv_modify_srq")]
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        if limit as usize > self.depth {
            return Err(error!(InvalidInput, "a limit of {limit} is above the queue's depth of {}", self.depth));
        }
        self.modify(
            sys::ibv_srq_attr { srq_limit: limit, ..Default::default() },
            sys::IBV_SRQ_LIMIT,
            "set the limit of",
        )
    }

    fn modify(&self, mut attr: sys::ibv_srq_attr, mask: u32, verb: &str) -> Result<()> {
        self.shared.raw.refuse_forked(format_args!("{verb} a shared receive queue"))?;
        // SAFETY: the queue is alive.
        check(unsafe { sys::ibv_modify_srq(self.as_raw(), &mut attr, mask as i32) }).map_err(|errno| {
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
        context.within("this queue's depth", depth, self.posted().max(1), context.capabilities().max_srq_depth)?;
        let mut state = lock(&shared.state);
        let more = depth.saturating_sub(state.depth);
        let ledger =
            (more > 0).then(|| slots(&shared.pd, more, self.builder.rules.max_sge, shared.datagram)).transpose()?;
        let seats: Vec<_> = state.seats.iter().filter_map(Weak::upgrade).collect();
        let action = &format!("grow a shared receive queue to {depth}");
        let grow = |seat: &Arc<Seat>| lock(&seat.reservation).budget().clone().reserve(more, action);
        let extras = seats.iter().map(grow).collect::<Result<Vec<_>>>()?;
        self.modify(sys::ibv_srq_attr { max_wr: depth, ..Default::default() }, sys::IBV_SRQ_MAX_WR, "resize")?;
        seats.iter().zip(extras).for_each(|(seat, extra)| lock(&seat.reservation).absorb(extra));
        state.depth += more;
        drop(state);
        if let Some(ledger) = ledger {
            self.add(ledger);
        }
        // The busy slots go first, so that they count against a smaller depth.
        self.slots.sort_by_cached_key(|slot| slot.state().is_free());
        (self.depth, self.cursor) = (depth as usize, 0);
        Ok(())
    }

    /// Asks the device for the queue's attributes.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on some devices, such as siw.
    #[doc(alias = "ibv_query_srq")]
    pub fn query(&self) -> Result<SrqInfo> {
        let mut attr = sys::ibv_srq_attr::default();
        // SAFETY: the queue is alive and `attr` is writable.
        check(unsafe { sys::ibv_query_srq(self.as_raw(), &mut attr) })
            .map_err(|errno| self.pd().context().failed(errno, "ibv_query_srq", "query a shared receive queue"))?;
        Ok(SrqInfo { depth: attr.max_wr, limit: attr.srq_limit })
    }

    /// Destroys the queue, and returns the buffers of the receives that were not used.
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) until its queue pairs and builders have been dropped, and their completion
    /// queues have then been polled until empty. In an XRC domain: while it has receives and its completion queue lives.
    #[allow(clippy::result_large_err)]
    pub fn close(self) -> Result<Bufs, Refused<Self>> {
        if self.awaited().is_some() {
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
        if self.shared.xrc.is_none() {
            return Err(error!(InvalidInput, "only an Srq from SrqBuilder::build_xrc has a number"));
        }
        let mut number = 0;
        // SAFETY: the queue is alive and `number` is writable.
        check(unsafe { sys::ibv_get_srq_num(self.as_raw(), &mut number) })
            .map_err(|errno| self.pd().context().failed(errno, "ibv_get_srq_num", "get an XRC queue's number"))?;
        Ok(number)
    }

    /// What events call this queue.
    pub fn id(&self) -> SrqId {
        SrqId(self.as_raw().addr())
    }

    /// The domain that the queue is in.
    pub fn pd(&self) -> &Pd {
        &self.shared.pd
    }

    /// The C object, valid while `self` lives. C code must not post to it or make queue pairs on it.
    pub fn as_raw(&self) -> *mut sys::ibv_srq {
        self.shared.raw()
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        if let Some(xrc) = self.awaited() {
            xrc.keep(self.shared.clone());
        }
    }
}

debug_as!([] Srq, "Srq", |this| depth: this.depth);
