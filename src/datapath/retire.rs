//! Turning the device's entries into completions: the poller's side of the ledger.

use std::ptr::NonNull;
use std::sync::Arc;

use super::poll_call::{BATCH, Tray};
use crate::completion::completion::IS_DATAGRAM;
use crate::completion::{Completion, Fields, Op, Source, Status};
use crate::ledger::ring::{Ledger, Owner, Slot};
use crate::ledger::state::{State, class};
use crate::memory::{Bufs, GRH_LEN};
use crate::sys;
use crate::util::{debug_as, rarely};

/// The entries of the last poll, and how far they have been handed out. It lives in the `Cq`, so that an iterator
/// which is dropped or forgotten loses nothing.
pub(crate) struct Polled<F> {
    at: *mut sys::ibv_wc,
    end: *mut sys::ibv_wc,
    /// Points into `_tray`, and spares the fast path an offset.
    tray: NonNull<Tray>,
    _tray: Arc<Tray>,
    pub(crate) fields: [Option<F>; BATCH],
}

impl<F: Fields> Polled<F> {
    pub(crate) fn new(tray: Arc<Tray>) -> Self {
        Self { at: tray.wcs(), end: tray.wcs(), tray: NonNull::from(&*tray), _tray: tray, fields: [None; BATCH] }
    }

    #[inline(always)]
    pub(crate) fn tray(&self) -> &Tray {
        // SAFETY: `_tray` keeps it alive.
        unsafe { self.tray.as_ref() }
    }

    /// The entries that have not been handed out.
    pub(crate) fn unread(&self) -> &[sys::ibv_wc] {
        // SAFETY: both point into the tray's entries, which only the poller touches.
        unsafe { std::slice::from_raw_parts(self.at, self.end.offset_from_unsigned(self.at)) }
    }

    #[inline(always)]
    pub(crate) fn is_used_up(&self) -> bool {
        self.at == self.end
    }

    /// # Safety
    /// The first `count` entries are new. Each names a slot whose ledger outlives the batch unless it is emptied, and
    /// whose memory the device will not write again.
    #[inline(always)]
    pub(crate) unsafe fn refilled(&mut self, count: usize) {
        // SAFETY: `count` entries fit.
        (self.at, self.end) = (self.tray().wcs(), unsafe { self.tray().wcs().add(count) });
    }

    /// Takes a new batch from the provider, and returns as [`Tray::poll`].
    ///
    /// # Safety
    /// As for [`Tray::poll`], and the entries will be as [`refilled`](Self::refilled) asks.
    #[inline(always)]
    pub(crate) unsafe fn poll(&mut self, cq: *mut sys::ibv_cq) -> i32 {
        // SAFETY: the caller's promise, and the provider fills no more entries than there are.
        unsafe {
            let tray = self.tray.as_ref();
            let count = tray.poll(cq);
            if count > 0 {
                (self.at, self.end) = (tray.wcs(), tray.wcs().add(count as usize));
            }
            count
        }
    }

    /// The rest of the batch; `any` is false only if that is nothing.
    #[inline(always)]
    pub(crate) fn iter(&mut self, any: bool) -> Completions<'_, F> {
        Completions { polled: self, any }
    }

    /// Moves past the entry at `at`, and returns the fields that came with it.
    #[inline(always)]
    fn advance(&mut self, at: *mut sys::ibv_wc) -> Option<F> {
        self.at = at.wrapping_add(1);
        let index = (at.addr() - self.tray().wcs().addr()) / size_of::<sys::ibv_wc>();
        if size_of::<F>() == 0 { None } else { self.fields[index] }
    }

    /// Passes over leading entries that yield no completion, and returns whether any other is left.
    #[inline]
    pub(crate) fn skip_markers(&mut self) -> bool {
        // SAFETY: there is an entry, for which `refilled` vouches.
        while !self.is_used_up() && unsafe { is_silent(Slot::from_wr_id((*self.at).wr_id).state()) } {
            // SAFETY: as above.
            unsafe { self.prepare() };
        }
        !self.is_used_up()
    }

    /// Deals with an entry that is not an ordinary success. Returns how many requests its slot stands for, which is
    /// then ready to be emptied; or zero, having skipped the entry.
    ///
    /// # Safety
    /// There is an entry at `at`.
    #[inline(never)]
    unsafe fn prepare(&mut self) -> u32 {
        // SAFETY: the caller's promise, and that of `refilled`.
        let (wc, slot) = unsafe { (&mut *self.at, Slot::from_wr_id((*self.at).wr_id)) };
        let state = slot.state();
        if wc.status != sys::IBV_WC_SUCCESS {
            note_failure(slot, state, wc);
        }
        // SAFETY: this is the poller, with a completion for the slot.
        unsafe {
            if is_silent(state) {
                self.advance(self.at);
                return 0;
            }
            if state.op() == Op::Recv {
                settle_receive(slot, wc);
                return 1;
            }
            if state.class() == class::LEASE {
                settle_lease(slot, state, wc);
            }
            if let Some(status) = slot.ledger().take_unreported() {
                // The entry's own code is not that of this status.
                (wc.status, wc.vendor_err) = (status, 0);
                name_cause(slot.ledger(), wc);
            }
            slot.absorb_run(state)
        }
    }
}

/// An unsignalled request has no completion of its own, and nor has one that was handed back already.
#[inline(always)]
fn is_silent(state: State) -> bool {
    state.class() == class::MARKER || state.is_free()
}

#[cold]
fn note_failure(slot: Slot, state: State, wc: &mut sys::ibv_wc) {
    // A shared receive is on the account of the queue pair that took it.
    let taker = match slot.ledger().owner.get() {
        Some(Owner::Srq(srq)) => srq.upgrade().and_then(|srq| srq.taker(wc)),
        _ => None,
    };
    let ledger = taker.as_deref().unwrap_or(slot.ledger());
    if let Some(Owner::Qp(qp)) = ledger.owner.get() {
        qp.request_failed(state.op(), wc);
    }
    if state.class() == class::MARKER {
        ledger.note_unreported(wc.status);
    }
    name_cause(ledger, wc);
}

/// Has a flushed entry say why.
#[cold]
fn name_cause(ledger: &Ledger, wc: &mut sys::ibv_wc) {
    if wc.status == sys::IBV_WC_WR_FLUSH_ERR {
        wc.vendor_err = ledger.cause().pack(wc.vendor_err);
    }
}

/// # Safety
/// The caller is the poller, and `wc` is the completion of `slot`.
#[cold]
unsafe fn settle_lease(slot: Slot, state: State, wc: &sys::ibv_wc) {
    // SAFETY: the caller's promise.
    let lease = unsafe { slot.take_lease() };
    if let Some(lease) = lease.filter(|_| wc.status == sys::IBV_WC_SUCCESS && state.op() == Op::Recall) {
        lease.note_closed();
    }
}

/// Gives a receive's buffers their lengths, and takes a datagram's routing header out of the count.
///
/// # Safety
/// The caller is the poller, and `wc` is the completion of `slot`.
#[inline(never)]
unsafe fn settle_receive(slot: Slot, wc: &mut sys::ibv_wc) {
    let got_bytes = wc.status == sys::IBV_WC_SUCCESS && wc.opcode == sys::IBV_WC_RECV;
    let mut grh = None;
    if got_bytes && let Some((headers, offset)) = slot.ledger().header(slot) {
        let _ = headers.read_at(offset, grh.insert([0; GRH_LEN]));
        wc.byte_len = wc.byte_len.saturating_sub(GRH_LEN as u32);
        wc.wc_flags |= IS_DATAGRAM;
    }
    // SAFETY: the caller's promise.
    unsafe { slot.with_bufs(|bufs| bufs.set_received(if got_bytes { wc.byte_len } else { 0 }, grh)) };
}

/// A batch of completions from [`Cq::poll`](crate::Cq::poll) or [`Cq::wait`](crate::Cq::wait). Those that are not
/// taken out come first in the next batch.
#[must_use]
pub struct Completions<'a, F = ()> {
    /// False if the batch is known to be empty, which spares an empty poll a look at `polled`.
    any: bool,
    polled: &'a mut Polled<F>,
}

// SAFETY: the pointers are into `polled`, which is borrowed uniquely and is part of a `Cq`, which is `Send`.
unsafe impl<F: Fields> Send for Completions<'_, F> {}

impl<F: Fields> Completions<'_, F> {
    /// Whether there is nothing more in the batch. While a queue pair is failing, a batch from
    /// [`poll`](crate::Cq::poll) that is not empty may yet yield nothing: it held only failed unsignalled requests, whose
    /// buffers come in a later one.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.any || self.polled.is_used_up()
    }
}

#[inline(always)]
fn completion<F>(
    wc: &sys::ibv_wc,
    (status, op, requests): (u32, Op, u32),
    taken: (Bufs, u64),
    fields: Option<F>,
) -> Completion<F> {
    Completion {
        bufs: taken.0,
        token: taken.1,
        status: Status(status),
        op,
        requests,
        qp_num: wc.qp_num,
        vendor_error: wc.vendor_err,
        opcode: wc.opcode,
        len: wc.byte_len,
        // SAFETY: both members are one plain number.
        word: unsafe { wc.__bindgen_anon_1.imm_data },
        flags: wc.wc_flags,
        source: Source { qp_num: wc.src_qp, lid: wc.slid, service_level: wc.sl, path_bits: wc.dlid_path_bits },
        fields,
    }
}

impl<F: Fields> Iterator for Completions<'_, F> {
    type Item = Completion<F>;

    #[inline(always)]
    fn next(&mut self) -> Option<Completion<F>> {
        const SUCCESS: u32 = sys::IBV_WC_SUCCESS;
        let polled = &mut *self.polled;
        while !polled.is_used_up() {
            let wc = polled.at;
            // SAFETY: the borrow of the `Cq` makes this the poller, and `Polled::refilled` vouches for the entry.
            unsafe {
                let slot = Slot::from_wr_id((*wc).wr_id);
                let state = slot.state();
                if state == State::of_entry((*wc).status, (*wc).opcode) {
                    let mut done = completion(&*wc, (SUCCESS, state.op(), 1), slot.empty(), polled.advance(wc));
                    let buf = done.bufs.only();
                    if done.opcode & sys::IBV_WC_RECV != 0 {
                        done.len = buf.set_received(done.len);
                    }
                    return Some(done);
                }
                // Reading the status again lets the comparison above take it straight from memory.
                rarely();
                let requests = match ((&raw const (*wc).status).read_volatile(), state.class()) {
                    (SUCCESS, class::SIGNALLED) => 1,
                    (SUCCESS, class::AFTER_RUN) => slot.whole_run().unwrap_or_else(|| polled.prepare()),
                    _ => polled.prepare(),
                };
                if requests > 0 {
                    return Some(completion(
                        &*wc,
                        ((*wc).status, slot.op(), requests),
                        slot.empty(),
                        polled.advance(wc),
                    ));
                }
            }
        }
        None
    }
}

debug_as!([F: Fields] Completions<'_, F>, "Completions", |this| is_empty: this.is_empty());
