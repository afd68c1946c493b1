//! Getting back the requests that the device will never report.

use std::collections::VecDeque;
use std::sync::Arc;

use super::ring::Slot;
use super::state::class;
use crate::cq::shared::{Fate, Notice};
use crate::sys;

/// The poller's record of work queues that have failed or ended.
#[derive(Default)]
pub(crate) struct Salvage {
    /// Entries that the device made for these may still be in the completion queue.
    fresh: Vec<Notice>,
    /// The completion queue has been empty since these came.
    drained: Vec<Notice>,
    /// Slots to make up completions for, with their queue pair's number.
    stranded: VecDeque<(Slot, u32)>,
    /// Keeps the ledgers of those slots alive until the completions have been handed out.
    held: Vec<Notice>,
}

impl Salvage {
    pub(crate) fn is_idle(&self) -> bool {
        self.fresh.is_empty() && self.drained.is_empty() && self.held.is_empty()
    }

    pub(crate) fn take_notices(&mut self, notices: &mut Vec<Notice>) {
        self.fresh.append(notices);
    }

    /// The device's queue was found empty, after the notices so far were taken.
    pub(crate) fn found_empty(&mut self) {
        self.drained.append(&mut self.fresh);
    }

    /// Writes flushed entries for stranded slots, and returns how many.
    ///
    /// Call it only when every entry polled so far has been handed out, and poll the device only when it returns 0.
    pub(crate) fn make_up(&mut self, wcs: &mut [sys::ibv_wc]) -> usize {
        if self.stranded.is_empty() {
            self.held.clear();
            self.sweep();
        }
        let count = self.stranded.len().min(wcs.len());
        for (wc, (slot, qp_num)) in wcs.iter_mut().zip(self.stranded.drain(..count)) {
            *wc = sys::ibv_wc { wr_id: slot.wr_id(), status: sys::IBV_WC_WR_FLUSH_ERR, qp_num, ..Default::default() };
        }
        count
    }

    fn sweep(&mut self) {
        for notice in std::mem::take(&mut self.drained) {
            let ledger = &notice.ledger;
            let is_same = |other: &Notice| Arc::ptr_eq(&other.ledger, ledger);
            let slots = if self.held.iter().any(is_same) { Some(Vec::new()) } else { ledger.stranded() };
            // The batch will find the gate closed when it ends, and leave another notice.
            let Some(slots) = slots else {
                self.fresh.push(notice);
                continue;
            };
            // Unsignalled requests that went out before the failure are never flushed. They only read their memory,
            // and a queue pair in the error state sends nothing. For all others the device has the last word.
            let awaits_flush =
                notice.fate == Fate::Flushing && slots.iter().any(|slot| slot.state().class() != class::UNSIGNALLED);
            if awaits_flush {
                self.fresh.push(notice);
            } else if !slots.is_empty() {
                self.stranded.extend(slots.into_iter().map(|slot| (slot, notice.qp_num)));
                self.held.push(notice);
            }
        }
    }
}
