//! The poller's side: the device's entries become completions, and take the buffers out of their slots.

use std::marker::PhantomData;
use std::sync::Arc;

use super::ring::{Ledger, Owned, Owner, Slot, Unclaimed};
use super::state::{State, class};
use crate::completion::{Completion, Cqe, Extras, Fields, IS_DATAGRAM, Op};
use crate::device::Clock;
use crate::memory::{Buf, GRH_LEN};
use crate::sys;
use crate::util::{debug_as, rarely};

const SUCCESS: u32 = sys::IBV_WC_SUCCESS;

/// The entries of the last poll, and how far they have been handed out. It lives in the completion queue, so that an
/// iterator which is dropped or forgotten loses nothing.
pub(crate) struct Poller {
    at: *mut Cqe,
    end: *mut Cqe,
    start: *mut Cqe,
    /// For an extended queue: what came with each entry from `start` on, and the clock of its timestamps.
    extended: Option<(Box<[Extras]>, Clock)>,
}

// SAFETY: the entries are the poller's alone, and are reached only under `&mut self`.
unsafe impl Send for Poller {}
// SAFETY: as for `Send`.
unsafe impl Sync for Poller {}

impl Poller {
    /// Every batch will be at `start`. An `extended` queue has room for so many entries there.
    pub(crate) fn new(start: *mut Cqe, extended: Option<(usize, Clock)>) -> Self {
        let extended = extended.map(|(room, clock)| (vec![Extras::default(); room].into(), clock));
        Self { at: start, end: start, start, extended }
    }

    pub(crate) fn extras(&mut self) -> &mut [Extras] {
        self.extended.as_mut().map_or(&mut [], |(extras, _)| extras)
    }

    #[inline(always)]
    pub(crate) fn is_used_up(&self) -> bool {
        self.at == self.end
    }

    /// Begins a batch of `count` entries.
    ///
    /// # Safety
    /// The entries are the poller's until they are used up. Each is the one report on a request that was posted with
    /// its `wr_id`, whose memory the device will not use again. Its ledger outlives the batch unless the slot is
    /// emptied, and has no other poller.
    #[inline(always)]
    pub(crate) unsafe fn load(&mut self, entries: *mut Cqe, count: usize) {
        (self.at, self.end) = (entries, entries.wrapping_add(count));
    }

    /// The rest of the batch. `any` is false only if that is nothing.
    #[inline(always)]
    pub(crate) fn completions<F>(&mut self, any: bool) -> Completions<'_, F> {
        Completions { poller: self, any, fields: PhantomData }
    }

    /// The next entry, and the slot or marker that it names.
    #[inline(always)]
    fn peek(&mut self) -> Option<(&mut Cqe, Slot)> {
        // SAFETY: the promise made to `load`.
        (!self.is_used_up()).then(|| unsafe { (&mut *self.at, Slot::from_id((*self.at).id)) })
    }

    /// Passes over leading entries that yield no completion, and returns whether any other is left.
    #[inline]
    pub(crate) fn skip_silent(&mut self) -> bool {
        while self.peek().is_some_and(|(_, slot)| is_silent(slot.state())) {
            self.prepare();
        }
        !self.is_used_up()
    }

    /// Takes the next entry if it is a SEND's arrival in a receive of one buffer, and returns that buffer.
    ///
    /// # Safety
    /// The batch is not used up.
    #[inline(always)]
    pub(crate) unsafe fn take_message(&mut self) -> Option<Buf> {
        const ARRIVED: State = State::expecting(SUCCESS, sys::IBV_WC_RECV);
        let at = self.at;
        // SAFETY: the caller's promise, and that made to `load`. A slot in this state is busy, with exactly one buffer.
        unsafe {
            let slot = Slot::from_id((*at).id);
            let state = slot.state();
            if state != State::expecting((*at).status, (*at).opcode) || state != ARRIVED {
                return None;
            }
            let (len, mut bufs) = ((*at).len, slot.claim().empty().0);
            self.at = at.add(1);
            bufs.only().set_received(len);
            bufs.next()
        }
    }

    /// Ends the batch, and returns the `wr_id`s that were not handed out.
    pub(crate) fn abandon(&mut self) -> impl Iterator<Item = u64> {
        std::iter::from_fn(|| self.peek().map(|(entry, _)| entry.id).inspect(|_| self.at = self.at.wrapping_add(1)))
    }

    /// Deals with a next entry that is not an ordinary success. Returns how many requests its slot stands for, which
    /// is then ready to be emptied; or zero, having skipped the entry.
    #[inline(never)]
    fn prepare(&mut self) -> u32 {
        let Some((entry, slot)) = self.peek() else { return 0 };
        let state = slot.state();
        if entry.status != SUCCESS {
            note_failure(slot, state, entry);
        }
        if is_silent(state) {
            self.at = self.at.wrapping_add(1);
            return 0;
        }
        // SAFETY: the slot is busy, and this is its completion, as `load` was promised.
        let mut owned = unsafe { slot.claim() };
        if state.op() == Op::Recv {
            return settle_receive(&mut owned, entry);
        }
        if state.class() == class::WINDOW {
            settle_window(&mut owned, state, entry);
        }
        if let Some(status) = slot.ledger().take_unreported() {
            // The entry's own code is not that of this status.
            (entry.status, entry.vendor_error) = (status, 0);
            name_cause(slot.ledger(), entry);
        }
        owned.absorb_run(state)
    }

    /// Moves past the entry at `at`, and returns the fields that came with it.
    #[inline(always)]
    fn advance<F: Fields>(&mut self, at: *mut Cqe, status: u32) -> Option<F> {
        self.at = at.wrapping_add(1);
        let (extras, clock) = self.extended.as_ref().filter(|_| size_of::<F>() > 0 && status == SUCCESS)?;
        Some(F::from_extras(extras.get((at.addr() - self.start.addr()) / size_of::<Cqe>())?, *clock))
    }
}

/// An unsignalled request has no completion of its own, and nor has one that was handed back already.
#[inline(always)]
fn is_silent(state: State) -> bool {
    state.class() == class::MARKER || state.is_free()
}

#[cold]
fn note_failure(slot: Slot, state: State, entry: &mut Cqe) {
    let mut tell = |ledger: &Ledger| ledger.owner()?.request_failed(ledger, state.op(), entry);
    // A shared receive is on the account of the queue pair that took it.
    let consumer = tell(slot.ledger()).inspect(|consumer| drop(tell(consumer)));
    let ledger = consumer.as_deref().unwrap_or(slot.ledger());
    if state.class() == class::MARKER {
        ledger.note_unreported(entry.status);
    }
    name_cause(ledger, entry);
}

/// Has a flushed entry say why.
#[cold]
fn name_cause(ledger: &Ledger, entry: &mut Cqe) {
    if entry.status == sys::IBV_WC_WR_FLUSH_ERR {
        entry.vendor_error = ledger.cause().pack(entry.vendor_error);
    }
}

#[cold]
fn settle_window(owned: &mut Owned, state: State, entry: &Cqe) {
    let binding = owned.payload(|payload| payload.binding.take());
    if let Some(binding) = binding.filter(|_| entry.status == SUCCESS && state.op() == Op::Recall) {
        binding.note_closed();
    }
}

/// Gives a receive's buffers their lengths. Returns the one request that it stands for.
#[inline(never)]
fn settle_receive(owned: &mut Owned, entry: &mut Cqe) -> u32 {
    let got_bytes = entry.status == SUCCESS && entry.opcode == sys::IBV_WC_RECV;
    if got_bytes && owned.slot().routing_header().is_some() {
        settle_datagram(owned, entry);
    } else {
        owned.payload(|payload| payload.bufs.set_received(if got_bytes { entry.len } else { 0 }, None));
    }
    1
}

/// Also takes the routing header out of the count, and gives it to the first buffer.
#[inline(never)]
fn settle_datagram(owned: &mut Owned, entry: &mut Cqe) {
    let mut grh = [0; GRH_LEN];
    if let Some((headers, offset)) = owned.slot().routing_header() {
        let _ = headers.read_at(offset, &mut grh);
    }
    (entry.len, entry.flags) = (entry.len.saturating_sub(GRH_LEN as u32), entry.flags | IS_DATAGRAM);
    owned.payload(|payload| payload.bufs.set_received(entry.len, Some(grh)));
}

/// An iterator over the completions of one call to [`Cq::poll`](crate::Cq::poll) or [`Cq::wait`](crate::Cq::wait).
///
/// You need not use it up. The completions that you leave come first in the next batch.
#[must_use]
pub struct Completions<'a, F = ()> {
    /// False if the batch is known to be empty, which spares an empty poll a look at `poller`.
    any: bool,
    poller: &'a mut Poller,
    fields: PhantomData<F>,
}

impl<F: Fields> Completions<'_, F> {
    /// Whether the batch has no more completions.
    ///
    /// While a queue pair is failing, a batch from [`poll`](crate::Cq::poll) that is not empty may still yield nothing.
    /// It then held only failed unsignalled requests, whose buffers come in a later batch.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.any || self.poller.is_used_up()
    }

    /// Whether a batch that is not empty is the rest of an earlier poll's, so that the device has not been asked.
    #[inline(always)]
    pub(crate) fn is_left_over(&self) -> bool {
        self.poller.at != self.poller.start
    }
}

impl<F: Fields> Iterator for Completions<'_, F> {
    type Item = Completion<F>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn next(&mut self) -> Option<Completion<F>> {
        let poller = &mut *self.poller;
        while !poller.is_used_up() {
            let at = poller.at;
            // SAFETY: the promise made to `load`. A slot is claimed only in a busy state, and one whose state equals
            // an entry's status and opcode is of the class `LONE`, which has exactly one buffer.
            unsafe {
                let slot = Slot::from_id((*at).id);
                let state = slot.state();
                if state == State::expecting((*at).status, (*at).opcode) {
                    let (taken, fields) = (slot.claim().empty(), poller.advance(at, SUCCESS));
                    let mut done = Completion::new(&*at, (SUCCESS, state.op(), 1), taken, fields);
                    let buf = done.bufs.only();
                    if done.opcode & sys::IBV_WC_RECV != 0 {
                        done.len = buf.set_received(done.len);
                    }
                    return Some(done);
                }
                // Reading the status again lets the comparison above take it straight from memory.
                rarely();
                let requests = match ((&raw const (*at).status).read_volatile(), state.tag()) {
                    (SUCCESS, class::SIGNALLED) => 1,
                    (SUCCESS, class::RECV) => settle_receive(&mut slot.claim(), &mut *at),
                    (SUCCESS, class::AFTER_RUN) => slot.claim().whole_run().unwrap_or_else(|| poller.prepare()),
                    _ => poller.prepare(),
                };
                if requests > 0 {
                    let (owned, status) = (slot.claim(), (*at).status);
                    let outcome = (status, owned.op(), requests);
                    return Some(Completion::new(&*at, outcome, owned.empty(), poller.advance(at, status)));
                }
            }
        }
        None
    }
}

debug_as!([F: Fields] Completions<'_, F>, "Completions", |this| is_empty: this.is_empty());

/// Receives of shared queues whose completions nobody will see. Dropping this posts them again, so that their queues
/// do not run dry. Do that with no lock held.
#[must_use]
pub(crate) struct Abandoned(Vec<(Arc<dyn Owner>, Unclaimed)>);

impl Abandoned {
    /// Picks the shared receives out of `ids`.
    ///
    /// # Safety
    /// Each `wr_id` is from an entry that will not be handed out, and its ledger is alive.
    pub(crate) unsafe fn among(ids: impl Iterator<Item = u64>) -> Self {
        // SAFETY: the caller's promise.
        let slots = ids.map(|id| unsafe { Slot::from_id(id) });
        Self(slots.filter_map(|slot| slot.unclaimed().and_then(|one| Some((slot.ledger().owner()?, one)))).collect())
    }
}

impl Drop for Abandoned {
    fn drop(&mut self) {
        self.0.iter().for_each(|(queue, receive)| queue.repost(receive));
    }
}
