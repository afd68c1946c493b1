//! Lending a buffer to a peer through a memory window.

use std::collections::HashMap;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::pair::Qp;
use super::send::SendQueue;
use super::shared::RECV;
use crate::completion::Op;
use crate::cq::shared::CqShared;
use crate::error::{Error, Refused, Result, error};
use crate::ledger::ring::{NO_PIN, Place};
use crate::ledger::state::class;
use crate::memory::{Access, Buf, Bufs, Mw, MwType, Registration, RemoteSlice};
use crate::request::Connected;
use crate::request::admit::vacancy;
use crate::sys;
use crate::util::{debug_as, lock};

/// Whether a window is known to be closed.
pub(crate) struct Closure {
    closed: AtomicBool,
    /// A tick by which every earlier use of the same key had ended.
    key_is_fresh_since: u64,
}

/// Marks the windows that the messages in `wcs` closed. The completion queue was empty after the tick `empty_at`.
///
/// Keys come round again, so an entry that may be older than the key's last use proves nothing, and is passed over.
pub(crate) fn note_invalidations(windows: &HashMap<u32, Arc<Closure>>, wcs: &[sys::ibv_wc], empty_at: u64) {
    for wc in wcs {
        // SAFETY: both members are one plain number.
        let key = unsafe { wc.__bindgen_anon_1.invalidated_rkey };
        if (wc.status, wc.opcode) == (sys::IBV_WC_SUCCESS, sys::IBV_WC_RECV)
            && wc.wc_flags & sys::IBV_WC_WITH_INV != 0
            && let Some(window) = windows.get(&key).filter(|window| window.key_is_fresh_since < empty_at)
        {
            window.closed.store(true, Ordering::Release);
        }
    }
}

/// Moves rxe's mark of an invalidation to where verbs has it. Only an open window can be invalidated there, and while
/// there is one, polling takes the slow path.
pub(crate) fn mend_invalidate_flags(wcs: &mut [sys::ibv_wc]) {
    for wc in wcs.iter_mut().filter(|wc| wc.wc_flags & sys::IBV_WC_IP_CSUM_OK != 0) {
        wc.wc_flags = wc.wc_flags & !sys::IBV_WC_IP_CSUM_OK | sys::IBV_WC_WITH_INV;
    }
}

/// A buffer that a peer may reach. The [`Loan`] holds it, and so does each request on its window.
pub(crate) struct Lease {
    /// A region of just the lent bytes, where a window opens its whole region. It ends before they are handed back.
    fence: Mutex<Option<Registration>>,
    /// Empty once handed back.
    parts: Mutex<Option<(Mw, Buf)>>,
    closure: Arc<Closure>,
    /// A recall has been posted. Only the poster uses it.
    recalled: AtomicBool,
    remote: RemoteSlice,
    kind: MwType,
    /// The identity of the queue pair, and where its receives complete.
    queue: u64,
    cq: Weak<CqShared>,
}

impl Lease {
    pub(crate) fn kind(&self) -> MwType {
        self.kind
    }

    pub(crate) fn note_closed(&self) {
        self.closure.closed.store(true, Ordering::Release);
    }

    /// Deallocates the window unless it is known to be closed.
    pub(crate) fn revoke(&self) {
        if !self.closure.closed.load(Ordering::Acquire) && lock(&self.parts).as_mut().is_some_and(|(mw, _)| mw.end()) {
            self.note_closed();
        }
    }

    /// Closes the window if need be, and takes it and the buffer out. No request may be in flight on it.
    fn settle(&self) -> Option<(Mw, Buf)> {
        self.revoke();
        let parts = lock(&self.parts).take_if(|_| self.closure.closed.load(Ordering::Acquire));
        parts.inspect(|_| *lock(&self.fence) = None)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(cq) = self.cq.upgrade().filter(|cq| !cq.raw.is_inherited()) {
            let windows = &mut lock(&cq.inbox).windows;
            if windows.get(&self.remote.rkey).is_some_and(|closure| Arc::ptr_eq(closure, &self.closure)) {
                windows.remove(&self.remote.rkey);
            }
        }
        drop(self.settle());
        // What is left is still open to the peer.
        std::mem::forget(lock(&self.parts).take());
    }
}

/// A [`Buf`] that a peer can reach; from [`SendQueue::lend`]. Dropping it closes the window and frees the buffer.
///
/// ```
/// # use rdma_verbs::*;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let mut contexts = Device::list()?.into_iter().filter_map(|device| device.open().ok());
/// # let Some(context) = contexts.find(|context| context.capabilities().has(Features::WINDOWS_TYPE_2 | Features::CONNECT_BY_HAND)) else { return Ok(()) };
/// # let (pd, mut cq) = (context.alloc_pd()?, context.cq(64).build()?);
/// # let (mut qp, mut peer) = (pd.qp().build(&cq, &cq)?, pd.qp().build(&cq, &cq)?);
/// # qp.connect(&peer.endpoint()?)?;
/// # peer.connect(&qp.endpoint()?)?;
/// let mut finish = || cq.wait_one(timeout)?.status();
/// let loan = qp.lend(pd.alloc_mw(MwType::Two)?, pd.alloc(6)?.into_buf()?, Access::REMOTE_WRITE, 0)?;
/// finish()?;
/// peer.write(b"filled", loan.remote(), 0)?;
/// finish()?;
/// qp.recall(&loan, 0)?;
/// finish()?;
/// let (buf, window) = loan.reclaim()?;
/// assert!(*buf == *b"filled" && window.is_some());
/// # Ok::<(), Error>(())
/// ```
#[must_use]
pub struct Loan(Arc<Lease>);

impl Loan {
    /// What the peer needs to reach the buffer. It is valid for whatever is posted after the loan, such as the SEND
    /// that carries it.
    pub fn remote(&self) -> RemoteSlice {
        self.0.remote
    }

    /// Takes the buffer back, with no copy. The peer can no longer reach it.
    ///
    /// If the window is known to be closed, from the completion of a [`recall`](SendQueue::recall) or of the peer's
    /// [invalidating](crate::Request::invalidate) SEND, it comes back too, for the next loan. Otherwise it is
    /// deallocated, which takes a system call.
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) until the completions of `lend` and of any `recall` have been polled.
    pub fn reclaim(self) -> Result<(Buf, Option<Mw>), Refused<Self>> {
        // Only the loan can start a request, so the count cannot rise for one.
        if Arc::strong_count(&self.0) > 1 {
            let error = error!(Busy, "cannot reclaim a loan before its lend and recall have completed: poll for them");
            return Err(Refused { error, value: self });
        }
        std::sync::atomic::fence(Ordering::Acquire);
        match self.0.settle() {
            Some((mw, buf)) => Ok((buf, Some(mw).filter(|mw| !mw.as_raw().is_null()))),
            None => Err(Refused {
                error: error!(Busy, "cannot reclaim a loan: the device keeps its window open"),
                value: self,
            }),
        }
    }
}

debug_as!([] Loan, "Loan", |this| remote: this.remote());

/// A region of just the bytes of `buf`, if the device needs one to keep a peer within them and to shut it out.
///
/// # Safety
/// `buf` outlives the result.
unsafe fn fence(buf: &Buf) -> Result<Option<Registration>> {
    if !buf.pd().context().quirks().unbounded_windows {
        return Ok(None);
    }
    let flags = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_MW_BIND;
    // SAFETY: the caller's promise, and the flags give peers no rights.
    unsafe { Registration::new(buf.pd(), NonNull::from(&**buf), flags) }.map(Some)
}

impl<T: Connected> SendQueue<T> {
    /// Opens `window` on the length of `buf`, so that the peer can use those bytes, and no others, as `access` says.
    /// The request completes as [`Op::Lend`].
    ///
    /// rxe lets a window's key reach its whole region, and lets a packet land just after the window has closed. So
    /// there the buffer is registered once more for the time of the loan, which takes two system calls and counts
    /// against the locked-memory limit.
    ///
    /// # Errors
    /// With the window and the buffer: as [`post`](Self::post); [`InvalidInput`](crate::ErrorKind::InvalidInput) for an
    /// empty buffer; on rxe, [`LockedMemory`](crate::ErrorKind::LockedMemory).
    #[doc(alias("ibv_bind_mw", "ibv_wr_bind_mw", "ibv_inc_rkey", "IBV_WR_BIND_MW"))]
    pub fn lend(&mut self, mut window: Mw, buf: Buf, access: Access, token: u64) -> Result<Loan, Refused<(Mw, Buf)>> {
        let key = self.pd().key();
        let checked = if window.pd().key() != key || buf.pd().key() != key {
            Err(error!(InvalidInput, "cannot lend: the window, the buffer and the queue pair must be in one domain"))
        } else if buf.is_empty() {
            Err(error!(InvalidInput, "cannot lend an empty buffer: set its length first"))
        } else {
            self.window_room(Op::Lend)
        };
        // SAFETY: the lease holds the buffer for longer than the fence, or leaks it.
        let fence = match checked.and_then(|()| unsafe { fence(&buf) }) {
            Ok(fence) => fence,
            Err(error) => return Err(Refused { error, value: (window, buf) }),
        };
        let (raw, kind, sge) = (window.as_raw(), window.kind(), buf.sge(false));
        // SAFETY: the window is alive, and is ours alone.
        let rkey = unsafe { sys::ibv_inc_rkey((*raw).rkey) };
        let (addr, length) = (sge.addr, sge.length.into());
        let mr = fence.as_ref().map_or(buf.as_raw(), Registration::as_raw);
        let info = sys::ibv_mw_bind_info { mr, addr, length, mw_access_flags: access.to_c() };
        let closure = Arc::new(Closure { closed: AtomicBool::new(false), key_is_fresh_since: window.count_binding() });
        let shared = self.control.shared().clone();
        let lease = Arc::new(Lease {
            fence: Mutex::new(fence),
            parts: Mutex::new(Some((window, buf))),
            closure: closure.clone(),
            recalled: AtomicBool::new(false),
            remote: RemoteSlice { addr, len: length, rkey },
            kind,
            queue: shared.attachments.id,
            cq: Arc::downgrade(&shared.parents.cqs[RECV]),
        });
        let mut wr = sys::ibv_send_wr { opcode: sys::IBV_WR_BIND_MW, ..Default::default() };
        wr.__bindgen_anon_2.bind_mw.bind_info = info;
        (wr.__bindgen_anon_2.bind_mw.mw, wr.__bindgen_anon_2.bind_mw.rkey) = (raw, rkey);
        // SAFETY: there is room, and nobody else can reach the lease to end its window.
        if let Err(error) = unsafe { self.post_on_window(Op::Lend, &lease, wr, token) } {
            let value = lock(&lease.parts).take().expect("nobody else has had the lease");
            return Err(Refused { error, value });
        }
        if kind == MwType::Two {
            // SAFETY: as above. The next binding must name this key, and providers update only windows of type 1.
            unsafe { (*raw).rkey = rkey };
            shared.parents.cqs[RECV].tell(|inbox| inbox.windows.insert(rkey, closure));
        }
        let leases = &mut lock(&shared.state).leases;
        leases.retain(|lease| lease.strong_count() > 0);
        leases.push(Arc::downgrade(&lease));
        Ok(Loan(lease))
    }

    /// Closes a loan's window without a system call, once earlier READs have finished. The request completes as
    /// [`Op::Recall`], after which the loan can be [reclaimed](Loan::reclaim).
    ///
    /// If the peer may [invalidate](crate::Request::invalidate) the window, just reclaim the loan: rxe's kernel driver
    /// does not check that a window is open before it closes it.
    ///
    /// # Errors
    /// As [`post`](Self::post); [`InvalidInput`](crate::ErrorKind::InvalidInput) for a loan of another queue pair, or
    /// one that has been recalled, or whose window the peer or a reset is known to have closed.
    #[doc(alias("ibv_wr_local_inv", "IBV_WR_LOCAL_INV"))]
    pub fn recall(&mut self, loan: &Loan, token: u64) -> Result<()> {
        let lease = &loan.0;
        let raw = lock(&lease.parts).as_ref().map_or(null_mut(), |(mw, _)| mw.as_raw());
        if lease.queue != self.control.shared().attachments.id || raw.is_null() {
            return Err(error!(InvalidInput, "cannot recall a loan that this queue pair does not have: reclaim it"));
        }
        if lease.recalled.load(Ordering::Relaxed) || lease.closure.closed.load(Ordering::Acquire) {
            return Err(error!(InvalidInput, "cannot recall a loan that is recalled or closed already: reclaim it"));
        }
        self.window_room(Op::Recall)?;
        let mut wr = sys::ibv_send_wr { send_flags: sys::IBV_SEND_FENCE, ..Default::default() };
        match lease.kind {
            // A binding of no length closes it.
            MwType::One => {
                let mr = lock(&lease.parts).as_ref().map_or(null_mut(), |(_, buf)| buf.as_raw());
                (wr.__bindgen_anon_2.bind_mw.mw, wr.__bindgen_anon_2.bind_mw.bind_info.mr) = (raw, mr);
            }
            MwType::Two => {
                (wr.opcode, wr.__bindgen_anon_1.invalidate_rkey) = (sys::IBV_WR_LOCAL_INV, lease.remote.rkey)
            }
        }
        // SAFETY: there is room. The window is ended only through the loan, which is borrowed, or by a reset or drop
        // of this queue pair.
        unsafe { self.post_on_window(Op::Recall, lease, wr, token) }?;
        lease.recalled.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn window_room(&self, op: Op) -> Result<()> {
        vacancy(&self.ledger, self.ledger.head()).map_err(|fault| self.explain(op, fault))
    }

    /// Posts `wr`, through `ibv_bind_mw` for a window of type 1.
    ///
    /// # Safety
    /// There is [room](Self::window_room), and `wr` is on the window of `lease`, which stays alive through the call.
    unsafe fn post_on_window(
        &mut self,
        op: Op,
        lease: &Arc<Lease>,
        mut wr: sys::ibv_send_wr,
        token: u64,
    ) -> Result<(), Error> {
        // SAFETY: `self` holds the ledger.
        let (place, run) = (unsafe { Place::of(&self.ledger) }, std::mem::take(&mut self.run));
        let slot = place.slot;
        (wr.wr_id, wr.send_flags) = (slot.wr_id(), wr.send_flags | sys::IBV_SEND_SIGNALED);
        // SAFETY: the caller's promise, and `&mut self` makes this the poster.
        unsafe {
            slot.tally(run, 1);
            slot.put_lease(lease.clone());
            slot.fill(class::LEASE, op, NO_PIN, Bufs::default(), token);
            let (code, call) = if lease.kind == MwType::One {
                let bind = wr.__bindgen_anon_2.bind_mw;
                let mut request =
                    sys::ibv_mw_bind { wr_id: wr.wr_id, send_flags: wr.send_flags, bind_info: bind.bind_info };
                (sys::ibv_bind_mw(self.qp, bind.mw, &mut request), "ibv_bind_mw")
            } else {
                ((self.post_send)(self.qp, &mut wr, &raw mut self.bad), "ibv_post_send")
            };
            Ok(self.conclude(place, code, call)?)
        }
    }
}

impl<T: Connected> Qp<T> {
    /// Lets the peer use a buffer; see [`SendQueue::lend`].
    ///
    /// # Errors
    /// As there.
    #[doc(alias("ibv_bind_mw", "ibv_wr_bind_mw", "ibv_inc_rkey"))]
    pub fn lend(&mut self, window: Mw, buf: Buf, access: Access, token: u64) -> Result<Loan, Refused<(Mw, Buf)>> {
        self.send.lend(window, buf, access, token)
    }

    /// Closes a loan's window; see [`SendQueue::recall`].
    ///
    /// # Errors
    /// As there.
    #[doc(alias = "ibv_wr_local_inv")]
    pub fn recall(&mut self, loan: &Loan, token: u64) -> Result<()> {
        self.send.recall(loan, token)
    }
}
