//! The poster's side: one request goes into a slot and to the device.

use std::sync::Arc;

use super::binding::Binding;
use super::ring::{Ledger, Owned, Slot};
use super::state::{Uses, class};
use crate::completion::Op;
use crate::error::{Error, Refused};
use crate::memory::{Bufs, GRH_LEN};
use crate::sys::ibv_sge;

/// The queue pair that a poster posts to. The poster keeps it alive, and calls it only when a post goes wrong.
pub(crate) trait QueuePair: Send + Sync {
    /// Why a queue of this `depth` admits no request.
    fn closed(&self, op: Op, depth: u32) -> Error;

    /// The error for a request that the provider has refused.
    fn refused(&self, op: Op, failure: PostFailure) -> Error;

    /// Fails the queue pair, since the provider may still run a request that it has reported as failed.
    fn post_failed(&self, failure: PostFailure);

    /// The queue was closed during a post, so whoever closed it may have missed the request.
    fn flush_again(&self);
}

/// What the provider said of a post that failed.
#[derive(Clone, Copy)]
pub(crate) struct PostFailure {
    pub(crate) errno: i32,
    pub(crate) call: &'static str,
    /// The device is known not to have the request. Only then are its buffers handed back.
    pub(crate) refused: bool,
}

/// What the ledger keeps of a request.
pub(crate) struct Record {
    pub(crate) bufs: Bufs,
    pub(crate) token: u64,
    pub(crate) op: Op,
    pub(crate) uses: Uses,
    /// `bufs` is exactly one buffer, which is all of the request's data.
    pub(crate) lone: bool,
    /// It is a receive that begins with a routing header.
    pub(crate) has_header: bool,
    /// It is a SEND or WRITE that may go unsignalled.
    pub(crate) quiet: bool,
    /// No request of its queue is ever quiet. It is a constant, and spares the look for unsignalled ones before it.
    pub(crate) all_signalled: bool,
}

impl Record {
    /// Its class if it is signalled, and follows no unsignalled request.
    #[inline(always)]
    pub(super) fn class(&self) -> u8 {
        // EFA's provider reports a READ as a SEND, so its entry would not equal the state of a `LONE` slot.
        if self.lone && self.uses == Uses::NONE && self.op != Op::Read {
            class::LONE
        } else if self.op == Op::Recv && (self.has_header || !self.bufs.is_empty()) {
            class::RECV
        } else {
            class::SIGNALLED
        }
    }
}

/// What the device must be told of a request that is in the ledger.
pub(crate) struct Ticket<'a> {
    /// Its `wr_id`.
    pub(crate) id: u64,
    pub(crate) signalled: bool,
    pub(super) slot: &'a Slot,
}

impl Ticket<'_> {
    /// Where the routing header of a datagram is to land.
    #[inline(always)]
    pub(crate) fn routing_header(&self) -> Option<ibv_sge> {
        let (headers, offset) = self.slot.routing_header()?;
        let region = headers.registration();
        Some(ibv_sge { addr: region.addr + offset as u64, length: GRH_LEN as u32, lkey: region.lkey })
    }

    /// Keeps the address handle of a request that has a slot to itself attached. Call it before that can be detached.
    #[inline(always)]
    pub(crate) fn note_address(&self, address: Uses) {
        self.slot.set_address(address);
    }

    /// Keeps a shared receive's segments, so that it can be posted again. Call it before the device has the request.
    #[inline]
    pub(crate) fn keep(&self, sges: &[ibv_sge]) {
        self.slot.keep_list(sges);
    }
}

/// Why a queue takes no request just now.
#[derive(Clone, Copy)]
pub(crate) enum NoRoom {
    Closed,
    Full,
}

/// Tells whether the poster may take its next step.
#[derive(Clone, Copy)]
pub(crate) struct Room<'a> {
    pub(super) ledger: &'a Ledger,
    pub(super) next: Slot,
}

impl Room<'_> {
    /// Whether it may, and the queue's protection domain has this key. That takes two comparisons. The key is a
    /// reference, so that the second can take it straight from memory.
    #[inline(always)]
    pub(crate) fn admits(self, key: &usize) -> bool {
        self.next.state().is_free() && self.ledger.open_key() == *key
    }

    /// A closed queue is reported before a full one, since waiting does not mend it.
    #[inline(always)]
    pub(crate) fn check(self) -> Result<(), NoRoom> {
        match (self.next.state().is_free(), self.ledger.open_key()) {
            (_, 0) => Err(NoRoom::Closed),
            (false, _) => Err(NoRoom::Full),
            (true, _) => Ok(()),
        }
    }
}

/// The one poster of a ring. A batch is written down as a list of `W`.
pub(crate) struct Poster<W = ()> {
    pub(super) ledger: Arc<Ledger>,
    /// How many unsignalled requests have been posted since the last signalled one, and the most there may be.
    pub(super) run: u32,
    pub(super) max_run: u32,
    /// Requests complete in any order, so the ring serves as a pool.
    is_pool: bool,
    /// The `wr_id`s of unsignalled SENDs and WRITEs.
    pub(super) markers: [u64; 2],
    /// One longer than the queue is deep, for the end of a full batch to rest on.
    pub(super) list: Vec<W>,
    pub(super) qp: Arc<dyn QueuePair>,
}

impl<W> Poster<W> {
    /// `list` makes a list of the length that it is given.
    pub(crate) fn new(
        qp: Arc<dyn QueuePair>,
        ledger: Arc<Ledger>,
        signal_all: bool,
        list: impl FnOnce(usize) -> Vec<W>,
    ) -> Self {
        ledger.appoint_poster();
        let list = list(ledger.depth() as usize + 1);
        assert!(list.len() > ledger.depth() as usize);
        // With at most half the queue in one run, a full queue always holds a request that will be reported.
        let max_run = if signal_all { 0 } else { ledger.depth() / 2 };
        let markers = [Op::Send, Op::Write].map(|op| ledger.marker(op));
        Self { run: 0, max_run, is_pool: false, markers, list, ledger, qp }
    }

    /// With `is_pool`, every request is signalled, and [`make_room`](Self::make_room) can use any free slot.
    pub(crate) fn pooled(self, is_pool: bool) -> Self {
        Self { is_pool, max_run: if is_pool { 0 } else { self.max_run }, ..self }
    }

    /// For a queue that was found full. In a pool, one slow request must not keep the poster from the slots of those
    /// that have overtaken it. Returns whether there is room now.
    #[cold]
    #[inline(never)]
    pub(crate) fn make_room(&mut self) -> bool {
        self.make_room_after(self.ledger.head())
    }

    /// The same, in a batch that has got as far as `slot`.
    pub(super) fn make_room_after(&mut self, slot: Slot) -> bool {
        // SAFETY: `&mut self` makes this the poster, and a pool's requests are all signalled.
        self.is_pool && unsafe { slot.bring_free_slot() }
    }

    pub(crate) fn may_go_unsignalled(&self) -> bool {
        self.max_run > 0
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub(crate) fn qp(&self) -> &dyn QueuePair {
        &*self.qp
    }

    #[inline(always)]
    pub(crate) fn cursor(&mut self) -> Cursor<'_, W> {
        // SAFETY: the cursor borrows `self`, which never lets go of its ledger.
        let ledger = unsafe { &*Arc::as_ptr(&self.ledger) };
        let slot = ledger.head();
        Cursor { poster: self, ledger, slot, next: slot.next() }
    }

    /// Publishes a signalled request that follows unsignalled ones.
    #[cold]
    #[inline(never)]
    fn end_run(&mut self, owned: Owned, op: Op, uses: Uses, token: u64) {
        owned.slot().set_counts(std::mem::take(&mut self.run), 1);
        owned.publish(class::AFTER_RUN, op, uses, token);
    }

    #[cold]
    #[inline(never)]
    pub(super) fn flush_again(&self) {
        self.qp.flush_again();
    }

    /// Ends a post of the request at `head` that the provider has failed. Unless the request is known to be refused it
    /// may still run, so it stays, and the queue pair is failed.
    #[cold]
    #[inline(never)]
    fn settle(&mut self, failure: PostFailure) -> Result<(), Refused<Bufs>> {
        let slot = self.ledger.head();
        if !failure.refused {
            let steps = if slot.state().class() == class::AFTER_RUN { slot.counts().1 } else { 1 };
            self.ledger.commit((0..steps).fold(slot, |slot, _| slot.next()));
            self.qp.post_failed(failure);
            return Ok(());
        }
        self.run = match slot.state().class() {
            class::UNSIGNALLED => self.run - 1,
            class::AFTER_RUN | class::WINDOW => slot.counts().0,
            _ => 0,
        };
        let error = self.qp.refused(slot.state().op(), failure);
        // SAFETY: the slot is published and not committed, so it is not the poller's, and the device never had it.
        Err(Refused { error, value: unsafe { slot.claim() }.withdraw() })
    }
}

/// Where the poster stands. It holds plain copies, which the compiler can keep in registers across the provider's call.
pub(crate) struct Cursor<'a, W> {
    pub(super) poster: &'a mut Poster<W>,
    pub(super) ledger: &'a Ledger,
    pub(super) slot: Slot,
    next: Slot,
}

impl<W> Cursor<'_, W> {
    #[inline(always)]
    pub(crate) fn room(&self) -> Room<'_> {
        Room { ledger: self.ledger, next: self.next }
    }

    /// Puts a request in the ledger, and has `give` hand it to the device. After `Ok`, its buffers come back in exactly
    /// one completion. After `Err`, nothing of it is left.
    ///
    /// # Safety
    /// The [`room`](Self::room) has admitted a request, and what `record` says of it is true. `give` posts it once, as
    /// the ticket says, and tells truly whether it was refused.
    #[inline(always)]
    pub(crate) unsafe fn post(
        mut self,
        record: Record,
        give: impl FnOnce(Ticket<'_>) -> Result<(), PostFailure>,
    ) -> Result<(), Refused<Bufs>> {
        let (class, Record { bufs, token, op, uses, quiet, all_signalled, .. }) = (record.class(), record);
        // SAFETY: the slot at `head` is free, and the caller has seen that the next one is.
        let owned = unsafe { self.slot.fill(bufs) };
        let signalled = !(quiet && self.poster.run < self.poster.max_run);
        let id = if !signalled {
            self.poster.run += 1;
            self.slot.set_counts(0, 1);
            owned.publish(class::UNSIGNALLED, op, uses, token);
            self.poster.markers[op as usize & 1]
        } else if all_signalled || self.poster.run == 0 {
            owned.publish(class, op, uses, token);
            self.slot.id()
        } else {
            self.poster.end_run(owned, op, uses, token);
            // Reading the position again spares the other branches saving it across the call.
            self = self.poster.cursor();
            self.slot.id()
        };
        let outcome = give(Ticket { id, signalled, slot: &self.slot });
        self.conclude(outcome)
    }

    /// A cursor for a group of `count` requests, if the queue [admits](Room::admits) that many. `count` is not zero.
    #[inline(always)]
    pub(crate) fn reach(mut self, count: usize, key: usize) -> Option<Self> {
        if count > self.ledger.depth() as usize {
            return None;
        }
        for _ in 1..count {
            self.next = self.next.state().is_free().then(|| self.next.next())?;
        }
        self.room().admits(&key).then_some(self)
    }

    /// As [`post`](Self::post), for a group of READs or WRITEs that have no buffers. `give` gets the `wr_id` of all but
    /// the last, which go unsignalled, and that of the last.
    ///
    /// The group is one slot, which waits for its signalled request even when the queue pair fails. That is what lets
    /// a READ go unsignalled here, and nowhere else.
    ///
    /// # Safety
    /// The cursor has [reached](Self::reach) this `count`, and the queue completes READs in order. The rest is as for
    /// [`post`](Self::post).
    #[inline(always)]
    pub(crate) unsafe fn post_group(
        self,
        (op, uses, token): (Op, Uses, u64),
        count: u32,
        give: impl FnOnce([u64; 2]) -> Result<(), PostFailure>,
    ) -> Result<(), Error> {
        // SAFETY: as in `post`.
        let owned = unsafe { self.slot.fill(Bufs::default()) };
        self.slot.set_counts(std::mem::take(&mut self.poster.run), count);
        owned.publish(class::AFTER_RUN, op, uses, token);
        let outcome = give([self.ledger.marker(op), self.slot.id()]);
        Ok(self.conclude(outcome)?)
    }

    /// As [`post`](Self::post), for a signalled request that opens or closes the window of `binding`.
    ///
    /// # Safety
    /// As there.
    pub(crate) unsafe fn post_on_window(
        self,
        (op, binding, token): (Op, &Arc<Binding>, u64),
        give: impl FnOnce(Ticket<'_>) -> Result<(), PostFailure>,
    ) -> Result<(), Error> {
        // SAFETY: as in `post`.
        let mut owned = unsafe { self.slot.fill(Bufs::default()) };
        owned.payload(|payload| payload.binding = Some(binding.clone()));
        self.slot.set_counts(std::mem::take(&mut self.poster.run), 1);
        owned.publish(class::WINDOW, op, Uses::NONE, token);
        let outcome = give(Ticket { id: self.slot.id(), signalled: true, slot: &self.slot });
        Ok(self.conclude(outcome)?)
    }

    #[inline(always)]
    fn conclude(self, outcome: Result<(), PostFailure>) -> Result<(), Refused<Bufs>> {
        if let Err(failure) = outcome {
            return self.poster.settle(failure);
        }
        self.ledger.commit(self.next);
        if self.ledger.open_key_after_store() == 0 {
            self.poster.flush_again();
        }
        Ok(())
    }
}

/// The one poster of a shared receive queue. Its receives complete in any order, so its ledgers are plain pools of
/// slots, and only a completion or the end of the queue empties one.
#[derive(Default)]
pub(crate) struct PoolPoster {
    slots: Vec<Slot>,
    /// How many of the slots are used.
    depth: usize,
    /// Where the search for a free slot begins.
    search_from: usize,
    /// The provider has failed a post without saying that it had not taken the request.
    failure: Option<Error>,
    ledgers: Vec<Arc<Ledger>>,
}

impl PoolPoster {
    pub(crate) fn depth(&self) -> u32 {
        self.depth as u32
    }

    pub(crate) fn in_flight(&self) -> u32 {
        self.slots.iter().filter(|slot| !slot.state().is_free()).count() as u32
    }

    /// Takes the slots of `more` too, and uses `depth` of them all from now on.
    pub(crate) fn resize(&mut self, more: Option<Arc<Ledger>>, depth: u32) {
        if let Some(ledger) = more {
            ledger.appoint_poster();
            self.slots.extend(ledger.slots());
            self.ledgers.push(ledger);
        }
        // The busy slots go first, so that they count against a smaller depth.
        self.slots.sort_by_cached_key(|slot| slot.state().is_free());
        (self.depth, self.search_from) = (self.slots.len().min(depth as usize), 0);
    }

    /// As [`Cursor::post`], but it looks for room by itself. `explain` words a failure of the provider. After one that
    /// is not a refusal, every later request is refused.
    ///
    /// # Safety
    /// What `record` says is true, and `give` is as for [`Cursor::post`].
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        record: Record,
        give: impl FnOnce(Ticket<'_>) -> Result<(), PostFailure>,
        explain: impl FnOnce(PostFailure) -> Error,
    ) -> Result<(), Refused<Bufs>> {
        let mut candidates = (self.search_from..self.depth).chain(0..self.search_from);
        let (None, Some(at)) = (&self.failure, candidates.find(|&at| self.slots[at].state().is_free())) else {
            let error = self.failure.clone().unwrap_or_else(|| Error::full(false, self.depth()));
            return Err(Refused { error, value: record.bufs });
        };
        let (slot, class) = (self.slots[at], record.class());
        self.search_from = at + 1;
        // SAFETY: `&mut self` makes this the poster, and the slot is free.
        unsafe { slot.fill(record.bufs) }.publish(class, Op::Recv, record.uses, record.token);
        let Err(failure) = give(Ticket { id: slot.id(), signalled: true, slot: &slot }) else { return Ok(()) };
        if !failure.refused {
            self.failure = Some(explain(failure));
            return Ok(());
        }
        // SAFETY: the device never had the request, so no completion names the slot.
        Err(Refused { error: explain(failure), value: unsafe { slot.claim() }.withdraw() })
    }
}
