//! The part of a completion queue that its queue pairs hold, and through which they reach its poller.
//!
//! Most providers delete a queue pair's entries as they destroy or reset it. mlx5's also copies short messages to their
//! receives only when it is polled, and EFA's cannot read an entry whose queue pair is gone. So a queue pair that is
//! about to end *drains* the completion queue. The entries wait in a backlog, in their order, and the poller takes
//! those before any newer one.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::channel::CompletionChannel;
use super::handle::{CqHandle, QpHandle};
use super::poll_call::{BATCH, PollCall};
use super::verbs::ProviderCq;
use crate::completion::{Cqe, Extras};
use crate::device::{Context, DeviceEventKind, Watcher};
use crate::error::{Error, Result, error};
use crate::ledger::{Abandoned, Binding, Capacity, Notice, OpenWindows, Owner};
use crate::util::{InChild, lock, trace};

/// What other threads leave for the poller. Whoever holds its lock, with the poller off its fast path, may read the
/// device's queue.
#[derive(Default)]
pub(super) struct Inbox {
    pub(super) backlog: VecDeque<(Cqe, Extras)>,
    pub(super) notices: Vec<Notice>,
    /// The shared receive queues that must stay for as long as the queue is polled.
    pub(super) kept: Vec<Arc<dyn Owner>>,
    /// The entries name slots of ledgers. They do not in a raw queue, and may not in a [sealed](CqShared::seal) one.
    pub(super) drainable: bool,
    /// The poller is gone.
    pub(super) closed: bool,
    /// The fast path has been open since a thread last waited for the poller to leave it.
    pub(super) unfenced: bool,
    /// After the provider has failed once it is not asked again, since ledgers are then freed without draining it.
    pub(super) broken: Option<Error>,
}

pub(crate) struct CqShared {
    /// Its detour is set and cleared under the inbox's lock.
    pub(super) call: Arc<PollCall>,
    _in_child: InChild,
    pub(super) overrun: AtomicBool,
    pub(super) inbox: Mutex<Inbox>,
    pub(super) provider: ProviderCq,
    pub(crate) windows: Arc<OpenWindows>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) handle: Arc<CqHandle>,
    pub(crate) channel: Option<CompletionChannel>,
}

impl CqShared {
    pub(crate) fn new(handle: CqHandle, channel: Option<CompletionChannel>, capacity: Arc<Capacity>) -> Arc<Self> {
        let provider = ProviderCq::new(&handle);
        let call = PollCall::new(handle.direct().map_or(provider.poll, |direct| direct.poll_call().0));
        let inherited = call.clone();
        let shared = Arc::new(Self {
            call,
            _in_child: InChild::new(move || inherited.set_detour()),
            overrun: AtomicBool::new(false),
            inbox: Mutex::default(),
            provider,
            windows: OpenWindows::new(),
            capacity,
            handle: Arc::new(handle),
            channel,
        });
        shared.context().dispatcher().watch(shared.handle.id().0, Arc::<Self>::downgrade(&shared));
        shared
    }

    pub(crate) fn context(&self) -> &Context {
        self.handle.context()
    }

    /// Changes the inbox, and has the poller look at it.
    pub(super) fn tell<R>(&self, change: impl FnOnce(&mut Inbox) -> R) -> R {
        let mut inbox = lock(&self.inbox);
        self.call.set_detour();
        change(&mut inbox)
    }

    /// Leaves `notice` for the poller and wakes it. If there is none any more, nothing can follow a completion to its
    /// slot, and the notice is dropped.
    pub(crate) fn notify(&self, notice: Notice) {
        let mut notice = Some(notice);
        self.tell(|inbox| inbox.notices.extend(notice.take_if(|_| !inbox.closed)));
        self.wake();
    }

    /// Has the poller look out for a message that closes the window of `binding`.
    pub(crate) fn watch_window(&self, binding: &Binding) {
        self.tell(|_| self.windows.insert(binding));
    }

    /// Keeps `srq` alive as long as the queue is polled.
    pub(crate) fn keep(&self, srq: Arc<dyn Owner>) {
        let mut srq = Some(srq);
        self.tell(|inbox| inbox.kept.extend(srq.take_if(|_| !inbox.closed)));
    }

    /// Whether anybody can still poll the queue.
    pub(crate) fn is_polled(&self) -> bool {
        !lock(&self.inbox).closed
    }

    /// Moves every entry of the device's queue to the backlog. Any thread may call it, as long as it holds the ledgers
    /// that have no notice here yet.
    pub(crate) fn drain(&self) {
        self.drain_and(|| ());
    }

    /// Notes that the queue on this `side` of a new queue pair reports here, or that it no longer does since the queue
    /// pair has been destroyed. Only the direct path needs to know.
    ///
    /// Its entries name a queue pair by a number that the card gives out again. So the ring is drained first, while the
    /// number still means the queue pair that made the entries.
    pub(crate) fn set_reporting(&self, qp: &QpHandle, side: usize, reports: bool) {
        let (Some(direct), Some(ids)) = (self.handle.direct(), qp.ids(side)) else { return };
        // SAFETY: the poller is off its fast path, and this thread holds the lock.
        self.drain_and(|| unsafe { direct.set_reporting(side, (qp.number, ids), reports) });
    }

    /// Drains the queue, and calls `then` before anybody can read it again.
    fn drain_and(&self, then: impl FnOnce()) {
        let mut inbox = lock(&self.inbox);
        if !inbox.drainable {
            return;
        }
        self.call.set_detour();
        if std::mem::take(&mut inbox.unfenced) {
            self.call.wait_until_detoured();
        }
        // Nothing is handed out meanwhile, so posting comes to a halt and this ends.
        let mut count = BATCH;
        while count == BATCH {
            let (mut entries, mut extras) = ([Cqe::default(); BATCH], [Extras::default(); BATCH]);
            // SAFETY: the poller is off its fast path, and this thread holds the lock.
            count = unsafe { self.read_device(&mut inbox, &mut entries, &mut extras) };
            inbox.backlog.extend(entries.into_iter().zip(extras).take(count));
        }
        then();
        let abandoned = inbox.closed.then(|| {
            // SAFETY: there is no poller. A queue pair drains the queue after its end, and holds its ledgers until
            // then.
            unsafe { Abandoned::among(inbox.backlog.drain(..).map(|(entry, _)| entry.id)) }
        });
        drop(inbox);
        drop(abandoned);
    }

    /// Drains a queue whose poller is gone for the last time, since entries may be left in it that name no ledger.
    pub(crate) fn seal(&self) {
        self.drain();
        lock(&self.inbox).drainable = false;
    }

    /// Polls until `entries` is full or the device has nothing. An extended queue needs as many `extras`.
    ///
    /// # Safety
    /// `inbox` is this queue's, and the poller is not on its fast path.
    pub(super) unsafe fn read_device(&self, inbox: &mut Inbox, entries: &mut [Cqe], extras: &mut [Extras]) -> usize {
        let (mut count, mut errors) = (0, 0);
        while count < entries.len() && inbox.broken.is_none() {
            let (entries, extras) = (&mut entries[count..], extras.get_mut(count..).unwrap_or_default());
            // SAFETY: the caller's promise keeps other readers away.
            let found = unsafe {
                match self.handle.direct() {
                    Some(direct) => direct.read(entries, extras),
                    None => self.provider.read(&self.handle, entries, extras),
                }
            };
            match found {
                Ok(0) => break,
                Ok(found) => count += found,
                Err(code) => {
                    errors += 1;
                    self.note_error(inbox, code, errors);
                }
            }
        }
        count
    }

    /// The provider has answered a poll with `code`, and has failed this many polls since the queue was last read.
    pub(super) fn note_error(&self, inbox: &mut Inbox, code: i32, errors: u32) {
        if !(code == libc::EINVAL && self.context().quirks().stale_entries && errors <= self.capacity.depth()) {
            let name = self.context().name();
            inbox.broken =
                Some(error!(DeviceFailed, "cannot poll a completion queue: {name} has failed (code {code})"));
            self.call.set_detour();
            trace!(error, device = name, code, "polling a completion queue failed");
        }
    }

    fn wake(&self) {
        if let Some(channel) = &self.channel {
            channel.wake(self.handle.id());
        }
    }

    pub(crate) fn arm(&self, solicited_only: bool) -> Result<()> {
        if self.channel.is_none() {
            return Err(error!(
                InvalidInput,
                "cannot sleep on a completion queue that has no channel: leave out CqBuilder::no_channel, or poll it"
            ));
        }
        self.handle.raw.refuse_forked("arm a completion queue")?;
        // On EFA a drain writes the same doorbell, and could undo the arming. New direct queue pairs drain too.
        let no_drain = self.handle.is_direct().then(|| lock(&self.inbox));
        let armed = self.handle.arm(solicited_only && !self.context().quirks().ignores_solicited);
        drop(no_drain);
        armed.map_err(|errno| {
            if errno == libc::EIO {
                self.context().notice_removal();
            }
            self.context().failed(errno, "ibv_req_notify_cq", "arm a completion queue")
        })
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
