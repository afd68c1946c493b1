//! Polling a completion queue, and handing its entries to the ledger.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, compiler_fence};

use super::cq_shared::CqShared;
use super::poll_call::{BATCH, DETOUR, PollCall};
use crate::completion::Cqe;
use crate::error::{Result, error};
use crate::ledger::{Abandoned, Completions, Poller, Reclaimer};
use crate::memory::Buf;
use crate::sys;
use crate::util::{lock, tick};

/// The one poller of a completion queue that only the crate's ledgers report to.
///
/// Every entry names a ledger that is alive: its queue holds a ledger, and then a notice does until this completion
/// queue has been found empty.
pub(crate) struct CqReader {
    poller: Poller,
    /// This and the next point into what `shared` holds, and spare the fast path a load each.
    call: NonNull<PollCall>,
    /// What the call's function polls: the C queue, or the direct path's reader.
    cq: *mut sys::ibv_cq,
    reclaimer: Reclaimer,
    /// Entries since the queue was last empty. It can only have overflowed if they reach its depth.
    streak: u64,
    /// A [`tick`] from before the queue was last found empty on the slow path.
    empty_at: u64,
    shared: Arc<CqShared>,
}

// SAFETY: the pointers are to what `shared` keeps alive, and are followed only under `&mut self`.
unsafe impl Send for CqReader {}
// SAFETY: as for `Send`.
unsafe impl Sync for CqReader {}

impl CqReader {
    /// `shared` is new, and no queue pair reports to it yet.
    pub(crate) fn new(shared: Arc<CqShared>) -> Self {
        assert!(!std::mem::replace(&mut lock(&shared.inbox).drainable, true), "a completion queue has one poller");
        let extended = shared.handle.extended().map(|_| (BATCH, shared.context().clock()));
        let poller = Poller::new(shared.call.entries(), extended);
        let cq = shared.handle.direct().map_or(shared.provider.cq, |direct| direct.poll_call::<_, Cqe>().1);
        let call = NonNull::from(&*shared.call);
        Self { poller, call, cq, reclaimer: Reclaimer::default(), streak: 0, empty_at: 0, shared }
    }

    #[inline(always)]
    pub(crate) fn shared(&self) -> &Arc<CqShared> {
        &self.shared
    }

    /// The rest of the present batch. `any` is false only if that is nothing.
    #[inline(always)]
    pub(crate) fn completions<F>(&mut self, any: bool) -> Completions<'_, F> {
        self.poller.completions(any)
    }

    /// Whether the rest of the present batch yields a completion.
    #[inline]
    pub(crate) fn has_completion(&mut self) -> bool {
        self.poller.skip_silent()
    }

    /// Takes a new batch if the last is used up. Returns whether there is something to hand out.
    #[inline(always)]
    pub(crate) fn refill(&mut self) -> Result<bool> {
        // Keeps the compiler from carrying the batch's position round the caller's loop, which costs more than a load.
        compiler_fence(Ordering::Acquire);
        // SAFETY: `&mut self` makes this the poller, and `shared` keeps the queue and the call alive. The entries are
        // refilled only once they are used up, and are as the type's invariant says.
        unsafe {
            let call = self.call.as_ref();
            if !self.poller.is_used_up() {
                return if call.is_detoured() { self.refill_slowly(DETOUR) } else { Ok(true) };
            }
            match call.poll(self.cq) {
                0 => Ok(false),
                code @ ..0 => self.refill_slowly(code),
                count => {
                    self.poller.load(call.entries(), count as usize);
                    Ok(true)
                }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn poll_message(&mut self) -> Option<Buf> {
        // SAFETY: there is something to hand out.
        self.refill().ok()?.then(|| unsafe { self.poller.take_message() })?
    }

    /// Polling for extended and overcommitted queues, and while there are failed queue pairs or open windows. `code` is
    /// what the fast path got.
    #[inline(never)]
    #[cold]
    fn refill_slowly(&mut self, code: i32) -> Result<bool> {
        self.shared.handle.raw.refuse_forked("poll a completion queue")?;
        if code != DETOUR {
            self.shared.note_error(&mut lock(&self.shared.inbox), code.saturating_abs(), 1);
        }
        // A batch that yields nothing would pass for an empty queue, with buffers still to come.
        while !self.poller.skip_silent() {
            let first = self.shared.call.entries();
            // SAFETY: as in `refill`. The reclaimer holds the ledgers of the entries that it makes, and knows that the
            // device has finished with their requests.
            let count = unsafe {
                let count = self.next_batch(std::slice::from_raw_parts_mut(first, BATCH));
                self.poller.load(first, count);
                count
            };
            if count == 0 {
                return self.check_health().map(|()| false);
            }
        }
        Ok(true)
    }

    fn next_batch(&mut self, entries: &mut [Cqe]) -> usize {
        match self.reclaimer.flush(entries) {
            0 => match self.read(entries) {
                0 => self.reclaimer.flush(entries),
                count => count,
            },
            count => count,
        }
    }

    /// Reads the inbox, and then takes entries from the backlog and the device until there are no more or no room.
    fn read(&mut self, entries: &mut [Cqe]) -> usize {
        let (shared, extras) = (&*self.shared, self.poller.extras());
        let mut inbox = lock(&shared.inbox);
        self.reclaimer.take_notices(&mut inbox.notices);
        let began = (!shared.windows.is_empty()).then(tick);

        let mut count = inbox.backlog.len().min(entries.len());
        for (at, (entry, extra)) in inbox.backlog.drain(..count).enumerate() {
            entries[at] = entry;
            extras.get_mut(at).into_iter().for_each(|place| *place = extra);
        }
        if inbox.backlog.is_empty() {
            inbox.backlog.shrink_to_fit();
        }
        // SAFETY: this is the poller, on its slow path.
        count += unsafe {
            shared.read_device(&mut inbox, &mut entries[count..], extras.get_mut(count..).unwrap_or_default())
        };

        if shared.context().quirks().misplaced_invalidate_flag {
            mend_invalidate_flags(&mut entries[..count]);
        }
        let overcommitted = shared.capacity.is_overcommitted();
        if began.is_some() {
            shared.windows.note_invalidations(&entries[..count], self.empty_at);
        } else if self.reclaimer.is_idle()
            && inbox.backlog.is_empty()
            && inbox.broken.is_none()
            && !(overcommitted || shared.handle.extended().is_some() || shared.overrun.load(Ordering::Relaxed))
        {
            inbox.unfenced = true;
            shared.call.clear_detour();
        }
        drop(inbox);

        self.streak += count as u64;
        if overcommitted && self.streak >= shared.capacity.depth().into() {
            shared.context().read_events();
        }
        if count < entries.len() {
            self.reclaimer.found_empty();
            (self.streak, self.empty_at) = (0, began.unwrap_or(self.empty_at));
        }
        count
    }

    /// The error, if any, to give once the queue has nothing more to hand out.
    fn check_health(&self) -> Result<()> {
        if self.shared.overrun.load(Ordering::Relaxed) {
            return Err(error!(
                CqOverrun,
                "a completion queue of depth {} on {} overflowed and lost completions: drop its queue pairs and poll \
                 to get their buffers back, then use a deeper one or keep fewer requests in flight",
                self.shared.capacity.depth(),
                self.shared.context().name()
            ));
        }
        lock(&self.shared.inbox).broken.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn resize(&mut self, depth: u32) -> Result<()> {
        let (shared, context) = (&self.shared, self.shared.context());
        shared.handle.refuse_direct("Cq::resize")?;
        shared.handle.raw.refuse_forked("resize a completion queue")?;
        let _no_drain = lock(&shared.inbox);
        shared.capacity.resize(depth, || {
            // SAFETY: `&mut self` and the lock keep readers away.
            unsafe { shared.handle.resize(depth) }
                .map_err(|errno| context.failed(errno, "ibv_resize_cq", "resize a completion queue"))
        })
    }
}

/// Moves rxe's mark of an invalidation to where verbs has it. Only an open window can be invalidated on rxe, and while
/// there is one, polling takes the slow path.
fn mend_invalidate_flags(entries: &mut [Cqe]) {
    for entry in entries.iter_mut().filter(|entry| entry.flags & sys::IBV_WC_IP_CSUM_OK != 0) {
        entry.flags = entry.flags & !sys::IBV_WC_IP_CSUM_OK | sys::IBV_WC_WITH_INV;
    }
}

impl Drop for CqReader {
    fn drop(&mut self) {
        if self.shared.handle.raw.is_inherited() {
            return std::mem::forget(std::mem::take(&mut self.reclaimer));
        }
        let unread = self.shared.tell(|inbox| {
            inbox.closed = true;
            let ids = self.poller.abandon().chain(inbox.backlog.drain(..).map(|(entry, _)| entry.id));
            // SAFETY: each ledger is held by its queue, or by a notice that is still here.
            (unsafe { Abandoned::among(ids) }, std::mem::take(&mut inbox.notices), std::mem::take(&mut inbox.kept))
        });
        drop(unread);
    }
}
