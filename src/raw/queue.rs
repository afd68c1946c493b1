//! Queues without a ledger, for code that keeps its own books.

use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use crate::cq::shared::CqShared;
use crate::cq::{CompletionChannel, builder};
use crate::datapath::poll_call::PollCq;
use crate::device::{Context, CqId};
use crate::error::{Error, Refused, Result, error};
use crate::memory::Pd;
use crate::qp::recv::PostRecv;
use crate::qp::send::PostSend;
use crate::qp::{QpBuilder, QpControl};
use crate::request::{Reliable, Transport};
use crate::sys;
use crate::util::{Ownership, check, debug_as};

/// A completion queue that gives C's entries as they are; from [`CqBuilder::build_raw`](crate::CqBuilder::build_raw).
/// C code may poll it, and make queue pairs that report to it.
pub struct RawCq {
    raw: *mut sys::ibv_cq,
    poll_cq: PollCq,
    pub(crate) shared: Arc<CqShared>,
}

// SAFETY: `shared` keeps the queue alive, and providers lock it while polling.
unsafe impl Send for RawCq {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawCq {}

impl RawCq {
    pub(crate) fn new(shared: Arc<CqShared>) -> Self {
        Self { raw: shared.raw.get(), poll_cq: shared.tray.provider(), shared }
    }

    /// Wraps a queue that C code made.
    ///
    /// # Safety
    /// `raw` is a queue of `context` on `channel`, not made single-threaded and not that of a [`Cq`](crate::Cq). It
    /// stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(
        context: &Context,
        raw: NonNull<sys::ibv_cq>,
        channel: Option<&CompletionChannel>,
        ownership: Ownership,
    ) -> Self {
        // SAFETY: the caller's promise.
        Self::new(unsafe { builder::adopt(context, raw, channel, ownership) })
    }

    /// Fills the start of `entries` with the completions that are ready, and returns those.
    ///
    /// # Errors
    /// If the device has failed.
    ///
    /// # Safety
    /// Providers do not write every field: siw never writes `src_qp`, and on failure only `wr_id`, `status`, `qp_num`
    /// and `vendor_err` are defined. Unless `entries` was initialised, read no other.
    #[inline(always)]
    #[doc(alias = "ibv_poll_cq")]
    pub unsafe fn poll<'a>(
        &self,
        entries: &'a mut [MaybeUninit<sys::ibv_wc>],
    ) -> Result<&'a [MaybeUninit<sys::ibv_wc>]> {
        let room = entries.len().min(i32::MAX as usize) as i32;
        // SAFETY: the queue is alive, and there is room for that many.
        let count = unsafe { (self.poll_cq)(self.raw, room, entries.as_mut_ptr().cast()) };
        // SAFETY: the provider returns at most `room`.
        if count < 0 { Err(self.failed(count)) } else { Ok(unsafe { entries.get_unchecked(..count as usize) }) }
    }

    #[cold]
    fn failed(&self, code: i32) -> Error {
        error!(DeviceFailed, "cannot poll a completion queue: {} has failed (code {code})", self.shared.context.name())
    }

    /// Asks for one event on the [`channel`](Self::channel), at the next completion or the next solicited one.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the queue has no channel.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.shared.arm(solicited_only)
    }

    /// Where its events go.
    pub fn channel(&self) -> Option<&CompletionChannel> {
        self.shared.channel.as_ref()
    }

    /// What events call this queue.
    pub fn id(&self) -> CqId {
        self.shared.id()
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_cq {
        self.raw
    }
}

debug_as!([] RawCq, "RawCq", |this| device: this.shared.context.name());

/// A queue pair that takes C's requests as they are, unchecked; from [`QpBuilder::build_raw`]. It derefs to
/// [`QpControl`], so it connects like any other. C code may post to it.
pub struct RawQp<T: Transport = Reliable> {
    raw: *mut sys::ibv_qp,
    post_send: PostSend,
    post_recv: PostRecv,
    control: QpControl<T>,
}

// SAFETY: `control` keeps the queue pair alive, and providers lock it while posting.
unsafe impl<T: Transport> Send for RawQp<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Transport> Sync for RawQp<T> {}

impl<T: Transport> RawQp<T> {
    pub(crate) fn new(control: QpControl<T>) -> Self {
        let shared = control.shared();
        Self { raw: shared.raw(), post_send: shared.post_send(), post_recv: shared.post_recv(), control }
    }

    /// Wraps a queue pair that C code made.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if its transport is not `T`. It is still the caller's then.
    ///
    /// # Safety
    /// `raw` is a queue pair of `pd` that reports to these completion queues, and stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(
        pd: &Pd,
        raw: NonNull<sys::ibv_qp>,
        send_cq: &RawCq,
        recv_cq: &RawCq,
        ownership: Ownership,
    ) -> Result<Self> {
        let cqs = [send_cq.shared.clone(), recv_cq.shared.clone()];
        // SAFETY: the caller's promise.
        unsafe { QpBuilder::with_defaults(pd).adopt((raw, ownership), cqs, false) }.map(Self::new)
    }

    /// Posts a list of requests.
    ///
    /// # Errors
    /// With the first request that was not posted. If that is null, all of them may still run.
    ///
    /// # Safety
    /// The list is valid as ibv_post_send(3) says. Until a request completes, what it names stays alive, nothing writes
    /// to its memory, and nothing reads memory that it writes to.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub unsafe fn post_send(&self, list: *mut sys::ibv_send_wr) -> Result<(), Refused<*mut sys::ibv_send_wr>> {
        let mut bad = null_mut();
        // SAFETY: the caller's promise.
        let code = unsafe { (self.post_send)(self.raw, list, &mut bad) };
        // siw returns 0 when it has taken only the start of a list.
        if code == 0 && bad.is_null() {
            Ok(())
        } else {
            Err(Refused { error: self.failed(code, "ibv_post_send"), value: bad })
        }
    }

    /// Posts a list of receives.
    ///
    /// # Errors
    /// As [`post_send`](Self::post_send).
    ///
    /// # Safety
    /// As [`post_send`](Self::post_send), and the queue pair has no shared receive queue.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub unsafe fn post_recv(&self, list: *mut sys::ibv_recv_wr) -> Result<(), Refused<*mut sys::ibv_recv_wr>> {
        let mut bad = null_mut();
        // SAFETY: the caller's promise.
        let code = unsafe { (self.post_recv)(self.raw, list, &mut bad) };
        if code == 0 { Ok(()) } else { Err(Refused { error: self.failed(code, "ibv_post_recv"), value: bad }) }
    }

    #[cold]
    fn failed(&self, code: i32, call: &str) -> Error {
        let (settings, send) = (&self.shared().settings, call == "ibv_post_send");
        match check(code) {
            Ok(()) | Err(libc::ENOMEM) => {
                Error::full(send, if send { settings.send_depth } else { settings.recv_depth })
            }
            Err(errno) => self.pd().context().failed(errno, call, "post a raw request"),
        }
    }

    /// The C object for `ibv_wr_*`; null where the crate does not use those itself.
    #[doc(alias = "ibv_qp_to_qp_ex")]
    pub fn as_raw_ex(&self) -> *mut sys::ibv_qp_ex {
        self.shared().raw_ex()
    }
}

impl<T: Transport> Deref for RawQp<T> {
    type Target = QpControl<T>;

    fn deref(&self) -> &QpControl<T> {
        &self.control
    }
}

debug_as!([T: Transport] RawQp<T>, "RawQp", |this| number: this.number(), transport: T::NAME);
