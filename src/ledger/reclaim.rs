//! Getting back the requests that the device will never report.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::capacity::Reservation;
use super::ring::{Ledger, Owner, Slot};
use super::state::class;
use crate::completion::Cqe;
use crate::sys;

/// How far the device is with a work queue that has failed or ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    /// The queue is in the error state, and the device reports each request that it has not carried out.
    Flushing,
    /// The device has stopped working on the queue, and will report nothing that it has not reported yet.
    Stopped,
}

/// A shared receive queue's entries in one completion queue. Every queue pair that links the two holds it.
pub(crate) type SharedReservation = Arc<Mutex<Reservation>>;

/// Tells the poller of a work queue that has failed or ended. The poller keeps it, and so all that it holds, until no
/// entry in the completion queue can be from that work queue.
pub(crate) struct Notice {
    pub(crate) progress: Progress,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) qp_num: u32,
    /// The entries that a queue pair which has ended may still take up.
    pub(crate) _reservation: Option<Reservation>,
    /// The shared receive queue that those entries may name.
    pub(crate) _srq: Option<(SharedReservation, Arc<dyn Owner>)>,
}

/// The poller's record of the work queues that have failed or ended.
#[derive(Default)]
pub(crate) struct Reclaimer {
    /// Entries that the device made for these may still be in the completion queue.
    fresh: Vec<Notice>,
    /// The completion queue has been empty since these came.
    drained: Vec<Notice>,
    /// The slots to flush, with their queue pair's number.
    outstanding: VecDeque<(Slot, u32)>,
    /// Keeps the ledgers of those slots alive until their completions have been handed out.
    held: Vec<Notice>,
}

impl Reclaimer {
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

    /// Writes flushed entries for the requests that the device has left behind, and returns how many.
    ///
    /// Call it only when every entry polled so far has been handed out, and poll the device only when it returns 0.
    pub(crate) fn flush(&mut self, entries: &mut [Cqe]) -> usize {
        if self.outstanding.is_empty() {
            self.held.clear();
            self.search();
        }
        let count = self.outstanding.len().min(entries.len());
        for (entry, (slot, qp_num)) in entries.iter_mut().zip(self.outstanding.drain(..count)) {
            *entry = Cqe { id: slot.id(), status: sys::IBV_WC_WR_FLUSH_ERR, qp_num, ..Cqe::default() };
        }
        count
    }

    fn search(&mut self) {
        for notice in std::mem::take(&mut self.drained) {
            let ledger = &notice.ledger;
            let is_same = |other: &Notice| Arc::ptr_eq(&other.ledger, ledger);
            let slots = if self.held.iter().any(is_same) { Some(Vec::new()) } else { ledger.outstanding() };
            // A batch is under way. It will find the queue closed when it ends, and leave another notice.
            let Some(slots) = slots else {
                self.fresh.push(notice);
                continue;
            };
            // Unsignalled requests that went out before the failure are never flushed. They only read their memory,
            // and a queue pair in the error state sends nothing. Refused requests of a batch, receives too, have the
            // same class, and the device never had them. For all others the device has the last word.
            let awaits_flush = notice.progress == Progress::Flushing
                && slots.iter().any(|slot| slot.state().class() != class::UNSIGNALLED);
            if awaits_flush {
                self.fresh.push(notice);
            } else if !slots.is_empty() {
                self.outstanding.extend(slots.into_iter().map(|slot| (slot, notice.qp_num)));
                self.held.push(notice);
            }
        }
    }
}
