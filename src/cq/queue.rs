//! Completion queues.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{Ordering, compiler_fence};
use std::time::Duration;

use super::shared::CqShared;
use crate::completion::{Completion, Fields};
use crate::datapath::Completions;
use crate::datapath::intake::Intake;
use crate::datapath::poll_call::{BATCH, DETOUR};
use crate::datapath::retire::Polled;
use crate::device::{Context, CqId, Features};
use crate::error::{ErrorKind, Result, error};
use crate::ledger::reclaim::Salvage;
use crate::qp::loan;
use crate::sys;
use crate::util::wait::Deadline;
use crate::util::{check, debug_as, lock, tick};

/// Where requests end and their buffers come back; from [`Context::cq`]. Any number of queue pairs can share one.
///
/// `F` is what an [extended](crate::CqBuilder::build_extended) queue adds to each completion. If the queue is dropped
/// before its queue pairs, their buffers are freed when they are, and the receives that they took from an
/// [`Srq`](crate::Srq) go back to that.
#[doc(alias("ibv_cq", "ibv_cq_ex", "ibv_destroy_cq"))]
#[doc(alias = "ibv_cq_ex_to_cq")]
pub struct Cq<F: Fields = ()> {
    polled: Polled<F>,
    raw: *mut sys::ibv_cq,
    pub(crate) shared: Arc<CqShared>,
    mode: Mode,
    salvage: Salvage,
    /// An event will come, or has come and is unread, for the next entry.
    armed: bool,
    /// Entries since the queue was last empty. It can only have overflowed if they reach its depth.
    streak: u64,
    /// A [`tick`] from before the queue was last found empty on the slow path.
    empty_at: u64,
}

pub(crate) struct Mode {
    /// The `IBV_WC_*` flags of an extended queue.
    pub(crate) extended: Option<u32>,
    pub(crate) own_channel: bool,
    pub(crate) overcommit: bool,
}

// SAFETY: the pointers are to the queue, which `shared` keeps alive, and to memory that `self` owns. They are followed
// only under `&mut self`.
unsafe impl<F: Fields> Send for Cq<F> {}
// SAFETY: as for `Send`.
unsafe impl<F: Fields> Sync for Cq<F> {}

impl<F: Fields> Cq<F> {
    pub(crate) fn new(shared: Arc<CqShared>, mode: Mode) -> Self {
        lock(&shared.inbox).intake = Intake::new::<F>(mode.extended);
        let (polled, raw) = (Polled::new(shared.tray.clone()), shared.raw.get());
        Self { polled, raw, shared, mode, salvage: Salvage::default(), armed: false, streak: 0, empty_at: 0 }
    }

    /// Takes a batch of the completions that are ready, without waiting. An empty batch means that there are none.
    /// Polling until a batch yields nothing gets back all the buffers of the queue pairs that have been dropped.
    ///
    /// # Errors
    /// [`CqOverrun`](crate::ErrorKind::CqOverrun) if an overcommitted queue has overflowed, once what it still holds
    /// has been handed out; [`InvalidInput`](crate::ErrorKind::InvalidInput) in a forked child; otherwise only if the
    /// device has failed. A failed *request* is a completion.
    #[inline(always)]
    #[doc(alias("ibv_poll_cq", "ibv_start_poll", "ibv_next_poll", "ibv_end_poll"))]
    pub fn poll(&mut self) -> Result<Completions<'_, F>> {
        let any = self.refill()?;
        Ok(self.polled.iter(any))
    }

    /// Returns whether there is something to hand out.
    #[inline(always)]
    fn refill(&mut self) -> Result<bool> {
        // Keeps the compiler from carrying the batch's position round the caller's loop, which costs more than a load.
        compiler_fence(Ordering::Acquire);
        if !self.polled.is_used_up() {
            return if self.polled.tray().is_detoured() { self.refill_slowly(DETOUR) } else { Ok(true) };
        }
        // SAFETY: `&mut self` makes this the poller, the queue is alive, and the batch is used up. Only the crate's
        // queues report here. A ledger is held by its queue, and then by a notice until this queue has been empty.
        match unsafe { self.polled.poll(self.raw) } {
            0 => Ok(false),
            code @ ..0 => self.refill_slowly(code),
            _ => Ok(true),
        }
    }

    /// Polling for extended and overcommitted queues, and while there are failed queue pairs or open windows. `code` is
    /// what the fast path got.
    #[inline(never)]
    #[cold]
    fn refill_slowly(&mut self, code: i32) -> Result<bool> {
        self.shared.raw.refuse_forked("poll a completion queue")?;
        if code != DETOUR {
            lock(&self.shared.inbox).intake.note_error(&self.shared, code.saturating_abs(), 1);
        }
        // A batch that yields nothing would pass for an empty queue, with buffers still to come.
        while !self.polled.skip_markers() {
            // SAFETY: the array has `BATCH` entries, all of which have been handed out.
            let wcs = unsafe { std::slice::from_raw_parts_mut(self.polled.tray().wcs(), BATCH) };
            self.polled.fields = [None; BATCH];
            let mut count = self.salvage.make_up(wcs);
            if count == 0 {
                count = self.fetch(wcs);
            }
            if count == 0 {
                count = self.salvage.make_up(wcs);
            }
            // SAFETY: as in `refill`; `Salvage` holds the ledgers of the entries that it made, and knows them to be done.
            unsafe { self.polled.refilled(count) };
            if count == 0 {
                return self.check_health().map(|()| false);
            }
        }
        Ok(true)
    }

    /// The error, if any, to give once the queue has nothing more to hand out.
    fn check_health(&self) -> Result<()> {
        match &lock(&self.shared.inbox).intake.broken {
            _ if self.shared.overrun.load(Ordering::Relaxed) => Err(error!(
                CqOverrun,
                "a completion queue of depth {} on {} overflowed and lost completions: drop its queue pairs and poll \
                 to get their buffers back, then use a deeper one or keep fewer requests in flight",
                self.depth(),
                self.context().name()
            )),
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Reads the inbox, then takes entries until `wcs` is full or there are no more.
    fn fetch(&mut self, wcs: &mut [sys::ibv_wc]) -> usize {
        let shared = &*self.shared;
        let mut inbox = lock(&shared.inbox);
        self.salvage.take_notices(&mut inbox.notices);
        let began = (!inbox.windows.is_empty()).then(tick);
        let count = inbox.intake.read(shared, wcs, &mut self.polled.fields);
        if shared.context.quirks().misplaced_invalidate_flag {
            loan::mend_invalidate_flags(&mut wcs[..count]);
        }
        if began.is_some() {
            loan::note_invalidations(&inbox.windows, &wcs[..count], self.empty_at);
        } else if !self.mode.overcommit && self.salvage.is_idle() && !shared.overrun.load(Ordering::Relaxed) {
            inbox.intake.open_fast_path(shared);
        }
        drop(inbox);

        self.streak += count as u64;
        if self.mode.overcommit && self.streak >= self.depth().into() {
            shared.context.read_events();
        }
        if count < wcs.len() {
            self.salvage.found_empty();
            (self.streak, self.empty_at) = (0, began.unwrap_or(self.empty_at));
        }
        count
    }

    /// Like [`poll`](Self::poll), but sleeps until there is a completion. The batch is empty once `timeout` has passed;
    /// `None` waits forever. Signals do not interrupt it.
    ///
    /// An empty batch also means that the queue is armed: its [file descriptor](Self::fd) becomes readable with the
    /// next completion. So an event loop calls `wait(Duration::ZERO)` until that happens, and then sleeps.
    ///
    /// A peer that dies while only receives are posted causes no completion on InfiniBand and RoCE. Its
    /// [`CmId`](crate::CmId) gets an event, and reading that flushes the receives. On siw the same goes for whatever is
    /// posted after the peer has gone.
    ///
    /// # Errors
    /// As [`poll`](Self::poll); [`InvalidInput`](crate::ErrorKind::InvalidInput) unless the queue has a channel of its
    /// own.
    #[doc(alias("rdma_get_send_comp", "rdma_get_recv_comp"))]
    pub fn wait(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Completions<'_, F>> {
        // A device's removal may have brought buffers back, which come before the error.
        self.sleep_until_refilled(timeout.into()).or_else(|error| match error.kind() {
            ErrorKind::DeviceFailed if self.refill()? => Ok(()),
            _ => Err(error),
        })?;
        Ok(self.polled.iter(true))
    }

    /// Sleeps until there is a completion, and takes just that one. Its [`status`](Completion::status) is still to be
    /// looked at.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) once `timeout` has passed; otherwise as [`wait`](Self::wait).
    pub fn wait_one(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Completion<F>> {
        let timeout = timeout.into();
        self.wait(timeout)?.next().ok_or_else(|| {
            error!(
                TimedOut,
                "no completion came in {:?} (an unsignalled request has none, and a receive waits for the peer)",
                timeout.unwrap_or_default()
            )
        })
    }

    fn sleep_until_refilled(&mut self, timeout: Option<Duration>) -> Result<()> {
        if self.shared.channel.is_some() && !self.mode.own_channel {
            return Err(error!(
                InvalidInput,
                "cannot wait on one completion queue of a shared channel, as that would take the others' events: use \
                 Cq::arm and CompletionChannel::wait"
            ));
        }
        let (mut deadline, mut expired) = (None, false);
        loop {
            if self.refill()? {
                if self.polled.skip_markers() {
                    return Ok(());
                }
                continue;
            }
            if !self.armed {
                // An entry that came before this raises no event, so poll once more.
                self.arm()?;
                continue;
            }
            let Some(channel) = self.shared.channel.as_ref().filter(|_| !expired) else { return Ok(()) };
            if timeout == Some(Duration::ZERO) {
                while channel.next()?.is_some() {
                    self.armed = false;
                }
                expired = true;
            } else if channel.sleep(*deadline.get_or_insert_with(|| Deadline::after(timeout)))? {
                self.armed &= channel.next()?.is_none();
            } else {
                expired = true;
            }
        }
    }

    /// Asks for one event on the queue's channel, at the next completion. Those that are there already raise none, so
    /// poll until the queue is empty afterwards. [`wait`](Self::wait) does all this by itself.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the queue has no channel.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self) -> Result<()> {
        self.shared.arm(false).map(|()| self.armed = true)
    }

    /// Like [`arm`](Self::arm), but only for a message that its sender marked as solicited. Flushes do not count on
    /// rxe. siw cannot tell such messages apart, so there every completion counts.
    ///
    /// # Errors
    /// As [`arm`](Self::arm).
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm_solicited(&mut self) -> Result<()> {
        self.shared.arm(true).map(|()| self.armed = false)
    }

    /// The descriptor of the queue's channel, for epoll and the like; see [`wait`](Self::wait).
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.shared.channel.as_ref().map(AsFd::as_fd)
    }

    /// Changes the depth. The completions in the queue stay.
    ///
    /// # Errors
    /// [`CqTooSmall`](crate::ErrorKind::CqTooSmall) below what its queue pairs need;
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on some devices, such as siw.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&mut self, depth: u32) -> Result<()> {
        let context = self.context();
        context.within("a completion queue's depth", depth, 1, context.capabilities().max_cq_depth)?;
        self.shared.raw.refuse_forked("resize a completion queue")?;
        let _no_drain = lock(&self.shared.inbox);
        self.shared.budget.resize(depth, || {
            // SAFETY: the queue is alive, and `&mut self` and the lock keep readers away.
            check(unsafe { sys::ibv_resize_cq(self.raw, depth as i32) })
                .map_err(|errno| context.failed(errno, "ibv_resize_cq", "resize a completion queue"))
        })
    }

    /// Holds each event back until `count` completions have come or `period` has passed. Run on the mlx5 provider over
    /// a model, and not on a card.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::CQ_MODERATION`];
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) past 65,535 microseconds or the device's limits.
    #[doc(alias = "ibv_modify_cq")]
    pub fn moderate(&mut self, count: u16, period: Duration) -> Result<()> {
        let context = self.context();
        context.require(Features::CQ_MODERATION, "completion moderation")?;
        let cq_period = u16::try_from(period.as_micros())
            .map_err(|_| error!(InvalidInput, "a moderation period cannot be {period:?}: the most is 65.535ms"))?;
        let moderate = sys::ibv_moderate_cq { cq_count: count, cq_period };
        let mut attr = sys::ibv_modify_cq_attr { attr_mask: sys::IBV_CQ_ATTR_MODERATE, moderate };
        // SAFETY: the queue is alive.
        check(unsafe { sys::ibv_modify_cq(self.raw, &mut attr) }).map_err(|errno| {
            context.failed(errno, "ibv_modify_cq", format_args!("moderate to {count} completions or {period:?}"))
        })
    }

    /// How many entries its queue pairs may reserve.
    pub fn depth(&self) -> u32 {
        self.shared.budget.depth()
    }

    /// What events call this queue.
    pub fn id(&self) -> CqId {
        self.shared.id()
    }

    /// The device that the queue is on.
    pub fn context(&self) -> &Context {
        &self.shared.context
    }

    /// The C object, valid while `self` lives. C code must neither poll it nor make queue pairs report to it: use a
    /// [`RawCq`](crate::RawCq) for that.
    #[doc(alias = "ibv_cq_ex_to_cq")]
    pub fn as_raw(&self) -> *mut sys::ibv_cq {
        self.raw
    }
}

impl<F: Fields> Drop for Cq<F> {
    fn drop(&mut self) {
        if self.shared.raw.is_inherited() {
            return std::mem::forget(std::mem::take(&mut self.salvage));
        }
        let unread = self.shared.tell(|inbox| {
            inbox.closed = true;
            // SAFETY: each ledger is held by its queue, or by a notice that is still here.
            let abandoned = unsafe { inbox.intake.abandon(self.polled.unread()) };
            (abandoned, std::mem::take(&mut inbox.notices), std::mem::take(&mut inbox.kept))
        });
        drop(unread);
    }
}

debug_as!([F: Fields] Cq<F>, "Cq", |this| device: this.context().name(), depth: this.depth());
