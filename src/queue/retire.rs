//! Turning the device's entries into completions: the poller's side of the ledger.

use super::completion::{IS_DATAGRAM, Op, Source, Status};
use super::ledger::{Slot, State, class};
use super::scratch::Scratch;
use super::{Completion, Fields};
use crate::ffi::debug_as;
use crate::memory::GRH_LEN;
use crate::{Bufs, sys};

/// How many entries one poll asks for.
pub(super) const BATCH: usize = 16;

/// Stands in an entry's status while the unsignalled requests before it are handed out. Its `wr_id` walks along them.
const IN_RUN: u32 = u32::MAX;

/// The entries of the last poll, and how far they have been handed out. It lives in the `Cq`, so that an iterator
/// which is dropped or forgotten loses nothing.
pub(super) struct Polled<F> {
    at: *mut sys::ibv_wc,
    end: *mut sys::ibv_wc,
    pub(super) wcs: Scratch<sys::ibv_wc>,
    /// The `wr_id` and status that the entry at `at` had before [`IN_RUN`].
    run_end: (u64, u32),
    pub(super) fields: [Option<F>; BATCH],
}

impl<F: Fields> Polled<F> {
    pub(super) fn new() -> Self {
        let wcs = Scratch::new(BATCH);
        Self { at: wcs.start(), end: wcs.start(), wcs, run_end: (0, 0), fields: [None; BATCH] }
    }

    #[inline(always)]
    pub(super) fn is_used_up(&self) -> bool {
        self.at == self.end
    }

    /// # Safety
    /// The first `count` entries are new. Each names a slot whose ledger outlives the batch unless it is emptied, and
    /// whose memory the device will not write again.
    #[inline(always)]
    pub(super) unsafe fn refilled(&mut self, count: usize) {
        // SAFETY: `count` entries fit.
        (self.at, self.end) = (self.wcs.start(), unsafe { self.wcs.start().add(count) });
    }

    #[inline(always)]
    pub(super) fn iter(&mut self) -> Completions<'_, F> {
        Completions { at: self.at, end: self.end, polled: self }
    }

    /// Deals with an entry that is not an ordinary success. Returns whether its slot is now ready to be emptied; if
    /// not, the entry has been changed or skipped, and the caller starts again.
    ///
    /// # Safety
    /// There is an entry at `at`.
    #[cold]
    #[inline(never)]
    unsafe fn prepare(&mut self) -> bool {
        // SAFETY: the caller's promise, and that of `refilled`.
        let (wc, slot) = unsafe { (&mut *self.at, Slot::from_wr_id((*self.at).wr_id)) };
        if wc.status == IN_RUN {
            wc.status = self.run_end.1;
            return false;
        }
        let state = slot.state();
        if state.is_free() {
            // The flush of a request that was salvaged before it came.
            self.at = self.at.wrapping_add(1);
            return false;
        }
        let succeeded = wc.status == sys::IBV_WC_SUCCESS;
        if !succeeded && let Some(owner) = slot.ledger().owner.get() {
            owner.fail(|| Status(wc.status).error(state.op(), wc.qp_num, wc.vendor_err));
        }
        // SAFETY: this is the poller, with a completion for the slot.
        unsafe {
            if state.op() == Op::Recv {
                settle_receive(slot, wc);
                return true;
            }
            let first = slot.claim_run(state);
            if first != slot {
                self.run_end = (wc.wr_id, wc.status);
                (wc.wr_id, wc.status) = (first.wr_id(), IN_RUN);
                return false;
            }
            if let Some(lease) = slot.take_lease().filter(|_| succeeded && state.op() == Op::Recall) {
                lease.note_closed();
            }
        }
        true
    }
}

/// Gives a receive's buffers their lengths, and takes a datagram's routing header out of the count.
///
/// # Safety
/// The caller is the poller, and `wc` is the completion of `slot`.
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
    /// Copies of the fields of `polled`, which the compiler can keep in registers.
    at: *mut sys::ibv_wc,
    end: *mut sys::ibv_wc,
    polled: &'a mut Polled<F>,
}

// SAFETY: the pointers are into `polled`, which is borrowed uniquely and is part of a `Cq`, which is `Send`.
unsafe impl<F: Fields> Send for Completions<'_, F> {}

impl<F: Fields> Completions<'_, F> {
    /// Whether there is nothing more in the batch.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.at == self.end
    }

    /// Moves past `wc`, and returns the fields that came with it.
    #[inline(always)]
    fn advance(&mut self) -> Option<F> {
        let index = (self.at.addr() - self.polled.wcs.start().addr()) / size_of::<sys::ibv_wc>();
        self.at = self.at.wrapping_add(1);
        self.polled.at = self.at;
        if size_of::<F>() == 0 { None } else { self.polled.fields[index] }
    }
}

#[inline(always)]
fn completion<F>(wc: &sys::ibv_wc, status: u32, state: State, taken: (Bufs, u64), fields: Option<F>) -> Completion<F> {
    Completion {
        bufs: taken.0,
        token: taken.1,
        status: Status(status),
        op: state.op(),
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
        while self.at != self.end {
            let wc = self.at;
            // SAFETY: the borrow of the `Cq` makes this the poller, and `Polled::refilled` vouches for the entry. A
            // slot is emptied only on its own completion, or in the run that a later one has claimed.
            unsafe {
                let slot = Slot::from_wr_id((*wc).wr_id);
                if (*wc).status == SUCCESS {
                    let state = slot.state();
                    if state.class() == class::SIGNALLED {
                        return Some(completion(&*wc, SUCCESS, state, slot.empty(), self.advance()));
                    }
                    if state.class() == class::RECV_ONE && (*wc).opcode == sys::IBV_WC_RECV {
                        let mut done = completion(&*wc, SUCCESS, state, slot.empty(), self.advance());
                        done.len = done.bufs.first_mut().unwrap_unchecked().set_received(done.len);
                        return Some(done);
                    }
                } else if (*wc).status == IN_RUN && (*wc).wr_id != self.polled.run_end.0 {
                    (*wc).wr_id = slot.next().wr_id();
                    return Some(completion(&*wc, SUCCESS, slot.state(), slot.empty(), None));
                }
                if self.polled.prepare() {
                    return Some(completion(&*wc, (*wc).status, slot.state(), slot.empty(), self.advance()));
                }
            }
            self.at = self.polled.at;
        }
        None
    }
}

debug_as!([F: Fields] Completions<'_, F>, "Completions", |this| is_empty: this.is_empty());
