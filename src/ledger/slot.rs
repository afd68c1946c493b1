//! What the poster and the poller do with one slot.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};

use super::ring::{Entry, Ledger, NO_PIN, Pin, Slot};
use super::state::{State, class};
use crate::completion::Op;
use crate::memory::Bufs;
use crate::qp::loan::Lease;
use crate::sys;

impl Slot {
    /// # Safety
    /// `wr_id` came from [`wr_id`](Self::wr_id), and the ledger is alive as long as the result is used.
    #[inline(always)]
    pub(crate) unsafe fn from_wr_id(wr_id: u64) -> Self {
        // SAFETY: a slot's address is not zero.
        Self(unsafe { NonNull::new_unchecked(std::ptr::with_exposed_provenance_mut(wr_id as usize)) })
    }

    #[inline(always)]
    pub(crate) fn wr_id(self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    #[inline(always)]
    pub(crate) fn entry(&self) -> &Entry {
        // SAFETY: the type's invariant.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub(crate) fn ledger(&self) -> &Ledger {
        // SAFETY: the type's invariant.
        unsafe { &*self.entry().ledger }
    }

    #[inline(always)]
    pub(crate) fn next(self) -> Self {
        self.entry().next
    }

    #[inline(always)]
    pub(crate) fn state(self) -> State {
        State(self.entry().state.load(Acquire))
    }

    /// Whether the poster, standing at this slot, may fill it.
    #[inline(always)]
    pub(crate) fn has_room(self) -> bool {
        self.next().state().is_free()
    }

    /// Sets the slot's `run` and `count`, before it is filled.
    #[inline(always)]
    pub(crate) fn tally(self, run: u32, count: u32) {
        self.entry().run.store(run, Relaxed);
        self.entry().count.store(count, Relaxed);
    }

    /// # Safety
    /// The caller is the poster, and the slot is free.
    pub(crate) unsafe fn put_lease(self, lease: Arc<Lease>) {
        // SAFETY: a free slot's load is the poster's.
        self.entry().load.with_mut(|load| unsafe { (*load).lease = Some(lease) });
    }

    /// Puts `bufs` in the slot, which stays free until it is [sealed](Self::seal). Returns where they are.
    ///
    /// # Safety
    /// The caller is the poster, and the slot is free.
    #[inline(always)]
    pub(crate) unsafe fn put_bufs(self, bufs: Bufs) -> *mut Bufs {
        // SAFETY: a free slot's load is the poster's.
        self.entry().load.with_mut(|load| unsafe {
            (*load).bufs = ManuallyDrop::new(bufs);
            (&raw mut (*load).bufs).cast()
        })
    }

    /// Where the slot's list is kept, and how many segments fit there.
    fn list_place(self) -> Option<(*mut sys::ibv_sge, usize)> {
        let (lists, room) = self.ledger().lists.as_ref()?;
        Some((lists.start().wrapping_add(self.ledger().index_of(self) * room), *room))
    }

    /// Keeps a copy of the request's segments, so that it can be posted again.
    ///
    /// # Safety
    /// The caller is the poster, and has filled the slot for `wr`, which the provider has not had yet.
    #[inline]
    pub(crate) unsafe fn keep_list(self, wr: &sys::ibv_recv_wr) {
        if let Some((place, room)) = self.list_place() {
            let count = room.min(wr.num_sge as usize);
            // SAFETY: the place is the poster's until the request completes, and both have that many segments.
            unsafe { place.copy_from_nonoverlapping(wr.sg_list, count) };
            self.entry().count.store(count as u32, Release);
        }
    }

    /// The request whose list was [kept](Self::keep_list).
    pub(crate) fn kept_request(self) -> Option<sys::ibv_recv_wr> {
        let ((sg_list, _), num_sge) = (self.list_place()?, self.entry().count.load(Acquire) as i32);
        Some(sys::ibv_recv_wr { wr_id: self.wr_id(), sg_list, num_sge, ..Default::default() })
    }

    /// Makes the slot busy.
    ///
    /// # Safety
    /// The caller is the poster, has put the buffers in, and in a ring the slot [has room](Self::has_room).
    #[inline(always)]
    pub(crate) unsafe fn seal(self, class: u8, op: Op, pin: Pin, token: u64) {
        let entry = self.entry();
        // SAFETY: a free slot's load is the poster's.
        entry.load.with_mut(|load| unsafe { (*load).token = token });
        if pin != NO_PIN {
            entry.pin.store(pin, Release);
        }
        entry.state.store(State::new(class, op, pin != NO_PIN).0, Release);
    }

    /// # Safety
    /// The caller is the poster, the slot is free, and in a ring it [has room](Self::has_room).
    #[inline(always)]
    pub(crate) unsafe fn fill(self, class: u8, op: Op, pin: Pin, bufs: Bufs, token: u64) {
        // SAFETY: the caller's promise.
        unsafe {
            self.put_bufs(bufs);
            self.seal(class, op, pin, token);
        }
    }

    /// The operation, for the slot's owner. Unlike an atomic load, this costs nothing when the result is not used.
    ///
    /// # Safety
    /// The slot is busy, and the caller owns it, so nobody writes its state.
    #[inline(always)]
    pub(crate) unsafe fn op(self) -> Op {
        #[cfg(all(test, loom))]
        return self.state().op();
        // SAFETY: the caller's promise.
        #[cfg(not(all(test, loom)))]
        State(unsafe { self.entry().state.as_ptr().read() }).op()
    }

    /// Takes the buffers and the token. The ledger may end as soon as this returns.
    ///
    /// # Safety
    /// The slot is busy, the caller owns it, and the device will not write to its memory again.
    #[inline(always)]
    pub(crate) unsafe fn empty(self) -> (Bufs, u64) {
        // SAFETY: the load is the caller's, and is not read again before it is filled anew.
        let taken =
            self.entry().load.with_mut(|load| unsafe { (ManuallyDrop::take(&mut (*load).bufs), (*load).token) });
        self.entry().state.store(State::FREE.0, Release);
        taken
    }

    /// # Safety
    /// The slot is busy, and the caller owns it.
    pub(crate) unsafe fn take_lease(self) -> Option<Arc<Lease>> {
        // SAFETY: the load is the caller's.
        self.entry().load.with_mut(|load| unsafe { (*load).lease.take() })
    }

    /// # Safety
    /// The slot is busy, and the caller owns it.
    pub(crate) unsafe fn with_bufs<R>(self, access: impl FnOnce(&mut Bufs) -> R) -> R {
        // SAFETY: the load is the caller's.
        self.entry().load.with_mut(|load| access(unsafe { &mut (*load).bufs }))
    }

    /// How many requests this `AFTER_RUN` slot stands for, if it holds them all and none has failed.
    #[inline(always)]
    pub(crate) fn whole_run(self) -> Option<u32> {
        let entry = self.entry();
        (entry.run.load(Relaxed) | self.ledger().unreported.load(Relaxed) == 0).then(|| entry.count.load(Relaxed))
    }

    /// Moves the buffers of the unsignalled slots before this one into it, and frees those. Returns how many requests
    /// it then stands for.
    ///
    /// # Safety
    /// The caller is the poller, and has a completion for this busy slot of a send queue.
    #[inline]
    pub(crate) unsafe fn absorb_run(self, state: State) -> u32 {
        let (entry, ledger) = (self.entry(), self.ledger());
        let run = match state.class() {
            class::AFTER_RUN | class::LEASE => entry.run.load(Relaxed),
            class::UNSIGNALLED => 0,
            _ => return 1,
        };
        let mut count = entry.count.load(Relaxed);
        // Backwards, so that the oldest keeps the poster away until the end.
        for back in 1..=run as usize {
            let at = ledger.index_of(self);
            let earlier = ledger.slot(if at >= back { at - back } else { at + ledger.ring - back });
            if earlier.state().class() == class::UNSIGNALLED {
                count += earlier.entry().count.load(Relaxed);
                // SAFETY: the queue is ordered, so the device has finished with what came before this slot.
                unsafe { self.with_bufs(|bufs| *bufs = earlier.empty().0.append(std::mem::take(bufs))) };
            }
        }
        count
    }

    /// How many unsignalled requests came before the one in this slot, if there are `run` after it.
    pub(crate) fn run_before(self, run: u32) -> u32 {
        match self.state().class() {
            class::UNSIGNALLED => run - 1,
            class::AFTER_RUN | class::LEASE => self.entry().run.load(Relaxed),
            _ => 0,
        }
    }

    /// Takes back a request that the provider refused.
    ///
    /// # Safety
    /// The caller is the poster, and has filled the slot but not moved `head` past it.
    pub(crate) unsafe fn withdraw(self) -> Bufs {
        let _no_salvage = self.ledger().withdrawing.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the poller does not own the slot yet, and the device never had it.
        unsafe {
            drop(self.take_lease());
            self.empty().0
        }
    }

    /// Notes that the slot's signalled request never reached the device, so that no completion is waited for.
    ///
    /// # Safety
    /// The caller is the poster, and has filled the slot in a batch that it has not ended.
    pub(crate) unsafe fn demote(self) {
        let state = self.state();
        if state.class() != class::AFTER_RUN {
            self.tally(0, 1);
        }
        self.entry().state.store(State::new(class::UNSIGNALLED, state.op(), state.is_pinned()).0, Release);
    }
}
