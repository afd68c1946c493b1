//! Shared receive queues.

use std::any::Any;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};

use super::admit::{Fault, Rules, Scene};
use super::attach::Attachments;
use super::budget::Reservation;
use super::completion::Op;
use super::cq_shared::CqShared;
use super::ledger::{Ledger, Slot};
use super::qp_shared::receive_ledger;
use super::xrc::Membership;
use super::{Attachable, Attached, Cq, Fields, PostError, Scatter, XrcDomain, recv};
use crate::error::error;
use crate::ffi::{Object, check, debug_as, lock};
use crate::{Bufs, Error, Features, Pd, Refused, Result, SrqId, sys};

/// The settings of a shared receive queue; from [`Pd::srq`].
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "ibv_srq_init_attr")]
pub struct SrqBuilder {
    pd: Pd,
    depth: u32,
    max_sge: u32,
    datagram: bool,
}

impl Pd {
    /// Starts a receive queue of `depth` requests that many queue pairs can share.
    pub fn srq(&self, depth: u32) -> SrqBuilder {
        SrqBuilder { pd: self.clone(), depth, max_sge: 1, datagram: false }
    }
}

impl SrqBuilder {
    /// The most segments in a receive; 1 by default.
    pub fn max_sge(mut self, max_sge: u32) -> Self {
        self.max_sge = max_sge;
        self
    }

    /// Makes it a queue for datagram queue pairs, rather than for connected ones.
    pub fn datagram(mut self) -> Self {
        self.datagram = true;
        self
    }

    /// Creates the queue.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::SRQ`];
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the setting and its limit.
    #[doc(alias("ibv_create_srq", "ibv_create_srq_ex", "rdma_create_srq", "rdma_create_srq_ex"))]
    pub fn build(&self) -> Result<Srq> {
        self.create(None)
    }

    /// Creates a queue in an XRC domain. It serves every peer of the domain that names its
    /// [number](Srq::xrc_number), and its receives complete on `cq`. Not run on a device.
    ///
    /// If it is dropped with receives posted, it goes on until `cq` is dropped too.
    ///
    /// # Errors
    /// As [`build`](Self::build); [`CqTooSmall`](crate::ErrorKind::CqTooSmall);
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) with [`datagram`](Self::datagram), or another context's objects.
    #[doc(alias("ibv_create_srq_ex", "IBV_SRQT_XRC"))]
    pub fn build_xrc<F: Fields>(&self, domain: &XrcDomain, cq: &Cq<F>) -> Result<Srq> {
        self.pd.context().same_as(domain.context(), "the XRC domain")?;
        self.pd.context().same_as(cq.context(), "the completion queue")?;
        if self.datagram {
            return Err(error!(
                InvalidInput,
                "an Srq in an XRC domain takes no datagrams: leave out SrqBuilder::datagram"
            ));
        }
        let action = &format!("create an XRC shared receive queue of depth {}", self.depth);
        let entries = Arc::new(cq.shared.budget.reserve(self.depth, action)?);
        self.create(Some(Membership { domain: domain.clone(), cq: cq.shared.clone(), _entries: entries }))
    }

    fn create(&self, xrc: Option<Membership>) -> Result<Srq> {
        let Self { ref pd, depth, max_sge, datagram } = *self;
        let (context, header) = (pd.context(), u32::from(datagram));
        let limits = context.capabilities();
        context.require(Features::SRQ, "shared receive queues")?;
        context.within("a shared receive queue's depth", depth, 1, limits.max_srq_depth)?;
        context.within("SrqBuilder::max_sge", max_sge, 1, limits.max_srq_sge.saturating_sub(header))?;
        let ledger = receive_ledger(pd, depth - 1, datagram)?;
        let attr = sys::ibv_srq_attr { max_wr: depth, max_sge: max_sge + header, srq_limit: 0 };
        let mut attr = sys::ibv_srq_init_attr_ex {
            attr,
            comp_mask: sys::IBV_SRQ_INIT_ATTR_PD,
            pd: pd.as_raw(),
            ..Default::default()
        };
        if let Some(Membership { domain, cq, .. }) = &xrc {
            attr.comp_mask |= sys::IBV_SRQ_INIT_ATTR_TYPE | sys::IBV_SRQ_INIT_ATTR_XRCD | sys::IBV_SRQ_INIT_ATTR_CQ;
            (attr.srq_type, attr.xrcd, attr.cq) = (sys::IBV_SRQT_XRC, domain.as_raw(), cq.raw.get());
        }
        // SAFETY: everything that `attr` points to is alive. With only a domain in its mask, this is `ibv_create_srq`.
        let raw = Object::created(unsafe { sys::ibv_create_srq_ex(context.as_raw(), &mut attr) })
            .map_err(|errno| context.failed(errno, "ibv_create_srq", "create a shared receive queue"))?;
        let attachments = Attachments::new();
        let builder = recv::Builder::new(Rules::for_receives(pd, &attachments, max_sge));
        let state = Mutex::new(State { ledgers: Vec::new(), depth, seats: Vec::new() });
        let shared = Arc::new(SrqShared { raw, datagram, state, attachments, xrc, pd: pd.clone() });
        let mut srq = Srq { slots: Vec::new(), depth: depth as usize, cursor: 0, builder, shared };
        srq.add(ledger);
        Ok(srq)
    }
}

pub(super) struct SrqShared {
    raw: Object<sys::ibv_srq>,
    datagram: bool,
    state: Mutex<State>,
    attachments: Arc<Attachments>,
    xrc: Option<Membership>,
    pd: Pd,
}

struct State {
    /// Used as plain pools of slots, since receives complete in any order. Growing the queue adds one.
    ledgers: Vec<Arc<Ledger>>,
    /// The most that the depth has been.
    depth: u32,
    seats: Vec<Weak<Seat>>,
}

/// The queue's entries in one completion queue. Each queue pair that links the two holds it, and after its end that
/// completion queue does, until it has been empty.
struct Seat {
    reservation: Mutex<Reservation>,
    _srq: Arc<SrqShared>,
}

impl SrqShared {
    pub(super) fn raw(&self) -> *mut sys::ibv_srq {
        self.raw.get()
    }

    /// What a queue pair holds whose receives come from here and complete on `cq`.
    pub(super) fn join(self: &Arc<Self>, pd: &Pd, cq: &CqShared, datagram: bool) -> Result<Arc<dyn Any + Send + Sync>> {
        if pd.key() != self.pd.key() {
            return Err(error!(InvalidInput, "the shared receive queue is of another protection domain"));
        }
        if self.xrc.is_some() {
            return Err(error!(
                InvalidInput,
                "an Srq in an XRC domain serves that domain, and no queue pair of its own"
            ));
        }
        if datagram != self.datagram {
            return Err(error!(
                InvalidInput,
                "an Srq serves datagram queue pairs if made with SrqBuilder::datagram, and otherwise connected ones"
            ));
        }
        let mut state = lock(&self.state);
        state.seats.retain(|seat| seat.strong_count() > 0);
        let on_cq = |seat: &Arc<Seat>| Arc::ptr_eq(lock(&seat.reservation).budget(), &cq.budget);
        if let Some(seat) = state.seats.iter().filter_map(Weak::upgrade).find(on_cq) {
            return Ok(seat);
        }
        let action = &format!("create a queue pair on a shared receive queue of depth {}", state.depth);
        let seat =
            Arc::new(Seat { reservation: Mutex::new(cq.budget.reserve(state.depth, action)?), _srq: self.clone() });
        state.seats.push(Arc::downgrade(&seat));
        Ok(seat)
    }
}

impl Drop for SrqShared {
    fn drop(&mut self) {
        // SAFETY: every queue pair holds this, so none is left.
        if self.raw.destroy(|raw| unsafe { sys::ibv_destroy_srq(raw) }) {
            self.attachments.set_ledgers(Vec::new());
        } else {
            // The attachments hold the ledgers.
            std::mem::forget((self.attachments.clone(), self.xrc.take(), self.pd.clone()));
        }
    }
}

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
/// gone.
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
    shared: Arc<SrqShared>,
}

// SAFETY: the pointers are to memory that `self` owns or keeps alive, and are followed only under `&mut self`.
unsafe impl Send for Srq {}
// SAFETY: as for `Send`.
unsafe impl Sync for Srq {}

impl Srq {
    pub(super) fn shared(&self) -> &Arc<SrqShared> {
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
    /// As [`RecvQueue::recv`](crate::RecvQueue::recv).
    #[inline]
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn recv(&mut self, into: impl Scatter, token: u64) -> Result<(), PostError> {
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
            sys::ibv_post_srq_recv(self.as_raw(), wr, &mut bad)
        });
        posted.map_err(|errno| Refused {
            error: match errno {
                libc::ENOMEM => self.explain(Fault::Full),
                _ => self.pd().context().failed(errno, "ibv_post_srq_recv", "post a receive"),
            },
            // SAFETY: the provider refused the request. If it did not say so, the buffers stay.
            value: if bad.is_null() { Bufs::default() } else { unsafe { slot.withdraw() } },
        })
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
        let ledger = (more > 0).then(|| receive_ledger(&shared.pd, more - 1, shared.datagram)).transpose()?;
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

    /// The number by which peers name a queue in an XRC domain, in [`Request::to_srq`](crate::Request::to_srq). Not run
    /// on a device.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless it is from [`SrqBuilder::build_xrc`].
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
