//! The part of a completion queue that its queue pairs hold, and through which they reach its poller.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::budget::Budget;
use super::channel::CompletionChannel;
use crate::datapath::intake::Intake;
use crate::datapath::poll_call::Tray;
use crate::device::{Context, CqId, DeviceEventKind, Watcher};
use crate::error::Result;
use crate::ledger::ring::Ledger;
use crate::qp::loan::Closure;
use crate::sys;
use crate::util::{InChild, Object, check, lock};

/// What has become of a work queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    /// It is in the error state, and the device reports each request that it has not carried out.
    Flushing,
    /// The device has stopped working on it, and will report nothing that it has not reported yet.
    Stopped,
}

/// Tells the poller of a work queue that failed or ended.
pub(crate) struct Notice {
    pub(crate) fate: Fate,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) qp_num: u32,
    /// Lives until no entry in the completion queue can be from that work queue.
    pub(crate) _keep: Option<Box<dyn Any + Send + Sync>>,
}

#[derive(Default)]
pub(crate) struct Inbox {
    pub(crate) intake: Intake,
    pub(crate) notices: Vec<Notice>,
    /// The open windows that a message received here could close, by key.
    pub(crate) windows: HashMap<u32, Arc<Closure>>,
    /// What must stay for as long as the queue is polled.
    pub(crate) kept: Vec<Arc<dyn Any + Send + Sync>>,
    /// The poller is gone.
    pub(crate) closed: bool,
}

pub(crate) struct CqShared {
    /// Its detour is set and cleared under the inbox's lock.
    pub(crate) tray: Arc<Tray>,
    _in_child: InChild,
    pub(crate) overrun: AtomicBool,
    pub(crate) inbox: Mutex<Inbox>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) raw: Object<sys::ibv_cq>,
    pub(crate) channel: Option<CompletionChannel>,
    pub(crate) context: Context,
}

impl CqShared {
    pub(crate) fn new(
        context: &Context,
        raw: Object<sys::ibv_cq>,
        channel: Option<CompletionChannel>,
        budget: Arc<Budget>,
    ) -> Arc<Self> {
        // The header's `ibv_poll_cq` looks the provider's function up on every call.
        // SAFETY: the table is filled when the context is opened, with a stub for what the provider lacks.
        let tray = Tray::new(unsafe { (*context.as_raw()).ops.poll_cq }.unwrap_or(sys::ibv_poll_cq));
        let inherited = tray.clone();
        let shared = Arc::new(Self {
            tray,
            _in_child: InChild::new(move || inherited.set_detour()),
            overrun: AtomicBool::new(false),
            inbox: Mutex::default(),
            budget,
            raw,
            channel,
            context: context.clone(),
        });
        shared.context.hub().watch(shared.id().0, Arc::<Self>::downgrade(&shared));
        shared
    }

    pub(crate) fn id(&self) -> CqId {
        CqId(self.raw.get().addr())
    }

    /// Changes the inbox, and has the poller look at it.
    pub(crate) fn tell<R>(&self, change: impl FnOnce(&mut Inbox) -> R) -> R {
        let mut inbox = lock(&self.inbox);
        self.tray.set_detour();
        change(&mut inbox)
    }

    /// Leaves `notice` for the poller and wakes it. If there is none any more, nothing can follow a completion to its
    /// slot, and the notice is dropped.
    pub(crate) fn notify(&self, notice: Notice) {
        let mut notice = Some(notice);
        self.tell(|inbox| inbox.notices.extend(notice.take_if(|_| !inbox.closed)));
        self.wake();
    }

    /// Takes every entry out of the device's queue, for the poller to find. Any thread may call it.
    pub(crate) fn drain(&self) {
        let mut inbox = lock(&self.inbox);
        inbox.intake.drain(self);
        // SAFETY: a queue pair drains the queue after its end, and holds its ledgers until then.
        let abandoned = inbox.closed.then(|| unsafe { inbox.intake.abandon(&[]) });
        drop(inbox);
        drop(abandoned);
    }

    fn wake(&self) {
        if let Some(channel) = &self.channel {
            channel.ring(self.id());
        }
    }

    pub(crate) fn arm(&self, solicited_only: bool) -> Result<()> {
        if self.channel.is_none() {
            return Err(crate::error::error!(
                InvalidInput,
                "cannot sleep on a completion queue that has no channel: leave out CqBuilder::no_channel, or poll it"
            ));
        }
        self.raw.refuse_forked("arm a completion queue")?;
        let solicited_only = solicited_only && !self.context.quirks().ignores_solicited;
        // SAFETY: the queue is alive.
        check(unsafe { sys::ibv_req_notify_cq(self.raw.get(), solicited_only.into()) })
            .inspect_err(|&errno| {
                if errno == libc::EIO {
                    self.context.notice_removal()
                }
            })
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
        let mut code = 0;
        let destroyed = self.context.destroy(&self.raw, |raw| {
            // SAFETY: every queue pair holds this, so none is left, and every event was acknowledged as it was read.
            code = unsafe { sys::ibv_destroy_cq(raw) };
            code
        });
        if !destroyed {
            std::mem::forget((self.channel.take(), self.context.clone()));
        } else if let Some(channel) = self.channel.as_ref().filter(|_| code != 0) {
            channel.release_removed_queue();
        }
    }
}
