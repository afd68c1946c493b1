//! Queues without a ledger, for code that tracks its own work requests.

use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::Arc;

use crate::cq::{CompletionChannel, CqBuilder};
use crate::datapath::{CqShared, Domain, ProviderCq, ProviderQp, not_served};
use crate::device::CqId;
use crate::error::{Error, Refused, Result, error};
use crate::qp::{QpBuilder, QpControl};
use crate::request::{Reliable, Transport};
use crate::sys;
use crate::util::{check, debug_as};

/// A completion queue that gives C's entries as they are; from [`CqBuilder::build_raw`](crate::CqBuilder::build_raw).
/// C code may poll it, and make queue pairs that report to it.
pub struct RawCq {
    provider: ProviderCq,
    pub(super) shared: Arc<CqShared>,
}

impl CqBuilder {
    /// Creates a completion queue for [`RawQp`]s.
    ///
    /// # Errors
    /// Those of [`build`](Self::build); [`Unsupported`](crate::ErrorKind::Unsupported) with [`direct`](Self::direct).
    #[doc(alias = "ibv_create_cq")]
    pub fn build_raw(&self) -> Result<RawCq> {
        if self.direct {
            return Err(not_served("raw queues"));
        }
        self.create(None).map(RawCq::new)
    }
}

impl RawCq {
    pub(super) fn new(shared: Arc<CqShared>) -> Self {
        Self { provider: ProviderCq::new(&shared.handle), shared }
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
        // SAFETY: the queue is alive, and providers lock it while polling. They return at most `room` entries.
        unsafe {
            let count = self.provider.poll_into(room, entries.as_mut_ptr().cast());
            if count < 0 { Err(self.failed(count)) } else { Ok(entries.get_unchecked(..count as usize)) }
        }
    }

    #[cold]
    fn failed(&self, code: i32) -> Error {
        error!(
            DeviceFailed,
            "cannot poll a completion queue: {} has failed (code {code})",
            self.shared.context().name()
        )
    }

    /// Asks for one event on the [`channel`](Self::channel), at the next completion or the next solicited one.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the queue has no channel.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.shared.arm(solicited_only)
    }

    /// The channel that the queue's events go to.
    pub fn channel(&self) -> Option<&CompletionChannel> {
        self.shared.channel.as_ref()
    }

    /// The identifier by which channels and device events name this queue.
    pub fn id(&self) -> CqId {
        self.shared.handle.id()
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_cq {
        self.shared.handle.raw.get()
    }
}

debug_as!([] RawCq, "RawCq", |this| device: this.shared.context().name());

/// A queue pair that takes C's requests as they are, unchecked; from [`QpBuilder::build_raw`]. It derefs to
/// [`QpControl`], so it connects like any other. C code may post to it.
pub struct RawQp<T: Transport = Reliable> {
    provider: ProviderQp,
    control: QpControl<T>,
}

impl<T: Transport> QpBuilder<T> {
    /// Creates a queue pair for `unsafe` posting, with your own `wr_id`s and pointers.
    ///
    /// # Errors
    /// Those of [`build`](Self::build), except that the completion queues' depths are not checked;
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) with an [`srq`](Self::srq).
    #[doc(alias = "ibv_create_qp")]
    pub fn build_raw(&self, send_cq: &RawCq, recv_cq: &RawCq) -> Result<RawQp<T>> {
        if self.srq.is_some() {
            return Err(error!(InvalidInput, "a RawQp cannot use an Srq, whose receives must complete on a Cq"));
        }
        self.create(Domain::None, [send_cq.shared.clone(), recv_cq.shared.clone()], [0; 2]).map(RawQp::new)
    }
}

impl<T: Transport> RawQp<T> {
    pub(super) fn new(control: QpControl<T>) -> Self {
        Self { provider: ProviderQp::new(&control.shared().handle), control }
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
        let code = unsafe { self.provider.send_list(list, &mut bad) };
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
        let code = unsafe { self.provider.recv_list(list, &mut bad) };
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
        self.provider.ex()
    }
}

impl<T: Transport> Deref for RawQp<T> {
    type Target = QpControl<T>;

    fn deref(&self) -> &QpControl<T> {
        &self.control
    }
}

debug_as!([T: Transport] RawQp<T>, "RawQp", |this| number: this.number(), transport: T::NAME);
