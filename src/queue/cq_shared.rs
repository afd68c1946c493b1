//! The part of a completion queue that its queue pairs hold, and through which they reach its poller.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::CompletionChannel;
use super::budget::Budget;
use super::ledger::Ledger;
use super::loan::Closure;
use crate::device::Watcher;
use crate::ffi::{Object, check, lock};
use crate::{Context, CqId, DeviceEventKind, Result, sys};

pub(super) type PollCq = unsafe extern "C" fn(*mut sys::ibv_cq, i32, *mut sys::ibv_wc) -> i32;

/// What has become of a work queue.
pub(super) enum Fate {
    /// It is in the error state, and the device reports each request that it has not carried out.
    Flushing(Arc<Ledger>),
    /// The device has stopped working on it, and will report nothing that it has not reported yet.
    Stopped(Arc<Ledger>),
    /// It took its receives from a shared queue, and has stopped.
    Left,
}

impl Fate {
    pub(super) fn ledger(&self) -> Option<&Arc<Ledger>> {
        match self {
            Self::Flushing(ledger) | Self::Stopped(ledger) => Some(ledger),
            Self::Left => None,
        }
    }
}

/// Tells the poller of a work queue that failed or ended.
pub(super) struct Notice {
    pub(super) fate: Fate,
    pub(super) qp_num: u32,
    /// Lives until no entry in the completion queue can be from that work queue.
    pub(super) _keep: Option<Box<dyn Any + Send + Sync>>,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub(super) notices: Vec<Notice>,
    /// The open windows that a message received here could close, by key.
    pub(super) windows: HashMap<u32, Arc<Closure>>,
    /// What must stay for as long as the queue is polled.
    pub(super) kept: Vec<Arc<dyn Any + Send + Sync>>,
    /// The poller is gone.
    pub(super) closed: bool,
}

pub(super) struct CqShared {
    /// Sends the poller down its slow path. Raised under the inbox's lock, and lowered under it.
    pub(super) attention: AtomicBool,
    pub(super) overrun: AtomicBool,
    pub(super) inbox: Mutex<Inbox>,
    pub(super) budget: Arc<Budget>,
    pub(super) raw: Object<sys::ibv_cq>,
    pub(super) channel: Option<CompletionChannel>,
    pub(super) context: Context,
}

impl CqShared {
    pub(super) fn new(
        context: &Context,
        raw: Object<sys::ibv_cq>,
        channel: Option<CompletionChannel>,
        budget: Arc<Budget>,
    ) -> Arc<Self> {
        let (attention, overrun) = (AtomicBool::new(true), AtomicBool::new(false));
        let context = context.clone();
        let shared = Arc::new(Self { attention, overrun, inbox: Mutex::default(), budget, raw, channel, context });
        shared.context.hub().watch(shared.id().0, Arc::<Self>::downgrade(&shared));
        shared
    }

    pub(super) fn id(&self) -> CqId {
        CqId(self.raw.get().addr())
    }

    /// The provider's function, which the header's `ibv_poll_cq` looks up on every call.
    pub(super) fn poll_cq(&self) -> PollCq {
        // SAFETY: the table is filled when the context is opened, with a stub for what the provider lacks.
        unsafe { (*self.context.as_raw()).ops.poll_cq }.unwrap_or(sys::ibv_poll_cq)
    }

    /// Changes the inbox, and has the poller look at it.
    pub(super) fn tell<R>(&self, change: impl FnOnce(&mut Inbox) -> R) -> R {
        let mut inbox = lock(&self.inbox);
        self.attention.store(true, Ordering::Relaxed);
        change(&mut inbox)
    }

    /// Leaves `notice` for the poller and wakes it. If there is none any more, nothing can follow a completion to its
    /// slot, and the notice is dropped.
    pub(super) fn notify(&self, notice: Notice) {
        let mut notice = Some(notice);
        self.tell(|inbox| inbox.notices.extend(notice.take_if(|_| !inbox.closed)));
        self.wake();
    }

    fn wake(&self) {
        if let Some(channel) = &self.channel {
            channel.ring(self.id());
        }
    }

    pub(super) fn arm(&self, solicited_only: bool) -> Result<()> {
        if self.channel.is_none() {
            return Err(crate::error::error!(
                InvalidInput,
                "cannot sleep on a completion queue that has no channel: leave out CqBuilder::no_channel, or poll it"
            ));
        }
        let solicited_only = solicited_only && !self.context.quirks().ignores_solicited;
        // SAFETY: the queue is alive.
        check(unsafe { sys::ibv_req_notify_cq(self.raw.get(), solicited_only.into()) })
            .map_err(|errno| self.context.failed(errno, "ibv_req_notify_cq", "arm a completion queue"))
    }
}

impl Watcher for CqShared {
    fn failed(&self, event: DeviceEventKind) {
        if event == DeviceEventKind::CQ_ERROR {
            self.tell(|_| self.overrun.store(true, Ordering::Relaxed));
            self.wake();
        }
    }
}

impl Drop for CqShared {
    fn drop(&mut self) {
        if !self.raw.is_inherited() {
            self.context.hub().unwatch(self.id().0);
        }
        // SAFETY: every queue pair holds this, so none is left, and every event was acknowledged as it was read.
        if !self.raw.destroy(|raw| unsafe { sys::ibv_destroy_cq(raw) }) {
            std::mem::forget((self.channel.take(), self.context.clone()));
        }
    }
}
