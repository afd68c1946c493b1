//! The part of a shared receive queue that its queue pairs hold.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};

use crate::completion::cause::Cause;
use crate::cq::budget::Reservation;
use crate::cq::shared::CqShared;
use crate::error::{Result, error};
use crate::ledger::ring::{Ledger, Slot};
use crate::memory::Pd;
use crate::qp::ext::xrc::Membership;
use crate::qp::shared::receive_ledger;
use crate::request::attach::Attachments;
use crate::sys;
use crate::util::{Object, lock, tick};

/// A ledger of `count` slots, which is at least one.
pub(crate) fn slots(pd: &Pd, count: u32, max_sge: u32, datagram: bool) -> Result<Arc<Ledger>> {
    receive_ledger(pd, count - 1, datagram, max_sge + u32::from(datagram))
}

pub(crate) struct SrqShared {
    pub(crate) raw: Object<sys::ibv_srq>,
    pub(crate) datagram: bool,
    pub(crate) state: Mutex<State>,
    pub(crate) attachments: Arc<Attachments>,
    pub(crate) xrc: Option<Membership>,
    pub(crate) pd: Pd,
}

pub(crate) struct State {
    /// Used as plain pools of slots, since receives complete in any order. Growing the queue adds one.
    pub(crate) ledgers: Vec<Arc<Ledger>>,
    /// The most that the depth has been.
    pub(crate) depth: u32,
    pub(crate) seats: Vec<Weak<Seat>>,
    /// The empty receive ledger of each queue pair, by its number and a [`tick`]. Such a ledger lives until the last
    /// entry from its queue pair has been handed out, so an entry belongs to the oldest with that number.
    takers: BTreeMap<(u32, u64), Weak<Ledger>>,
    /// How many takers there were after those that are gone were last removed.
    takers_left: usize,
}

/// The queue's entries in one completion queue. Each queue pair that links the two holds it, and after its end that
/// completion queue does, until it has been empty.
pub(crate) struct Seat {
    pub(crate) reservation: Mutex<Reservation>,
    srq: Arc<SrqShared>,
}

impl Seat {
    /// Notes a queue pair that is new or has been reset, so that the failure of a receive can be traced to it.
    pub(crate) fn enrol(&self, qp_num: u32, ledger: &Arc<Ledger>) {
        let mut state = lock(&self.srq.state);
        if state.takers.len() > 2 * state.takers_left {
            state.takers.retain(|_, ledger| ledger.strong_count() > 0);
            state.takers_left = state.takers.len();
        }
        state.takers.insert((qp_num, tick()), Arc::downgrade(ledger));
    }
}

impl SrqShared {
    pub(crate) fn new(
        raw: Object<sys::ibv_srq>,
        pd: &Pd,
        (depth, datagram): (u32, bool),
        xrc: Option<Membership>,
    ) -> Arc<Self> {
        let state = State { ledgers: Vec::new(), depth, seats: Vec::new(), takers: BTreeMap::new(), takers_left: 0 };
        Arc::new(Self { raw, datagram, state: Mutex::new(state), attachments: Attachments::new(), xrc, pd: pd.clone() })
    }

    /// The receive ledger of the queue pair whose receive has failed with `wc`. A receive that was
    /// [dislodged](super::dislodge) is marked as flushed.
    pub(crate) fn taker(&self, wc: &mut sys::ibv_wc) -> Option<Arc<Ledger>> {
        let numbered = (wc.qp_num, 0)..=(wc.qp_num, u64::MAX);
        let ledger = lock(&self.state).takers.range(numbered).find_map(|(_, ledger)| ledger.upgrade())?;
        let may_be_dislodged = self.pd.context().quirks().holds_shared_receive && ledger.cause() != Cause::Unknown;
        if may_be_dislodged && wc.status == sys::IBV_WC_REM_INV_REQ_ERR {
            wc.status = sys::IBV_WC_WR_FLUSH_ERR;
        }
        Some(ledger)
    }

    /// Gives the device a receive once more. If that fails, the buffers stay until the queue is closed.
    ///
    /// # Safety
    /// `slot` is a busy slot of this queue, whose completion has been read and will not be handed out.
    pub(crate) unsafe fn post_again(&self, slot: Slot) {
        if let Some(mut wr) = slot.kept_request().filter(|_| self.xrc.is_none()) {
            // SAFETY: the slot still holds what the request names, and providers lock the queue while posting.
            unsafe { sys::ibv_post_srq_recv(self.raw(), &mut wr, &mut null_mut()) };
        }
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_srq {
        self.raw.get()
    }

    /// What a queue pair holds whose receives come from here and complete on `cq`.
    pub(crate) fn join(self: &Arc<Self>, pd: &Pd, cq: &CqShared, datagram: bool) -> Result<Arc<Seat>> {
        self.raw.refuse_forked("create a queue pair on a shared receive queue")?;
        if pd.key() != self.pd.key() {
            return Err(error!(InvalidInput, "the shared receive queue is of another protection domain"));
        }
        if self.xrc.is_some() {
            return Err(error!(
                InvalidInput,
                "an Srq in an XRC domain serves that domain, and no queue pair of its own"
            ));
        }
        if datagram != self.datagram {
            return Err(error!(
                InvalidInput,
                "an Srq serves datagram queue pairs if made with SrqBuilder::datagram, and otherwise connected ones"
            ));
        }
        let mut state = lock(&self.state);
        state.seats.retain(|seat| seat.strong_count() > 0);
        let on_cq = |seat: &Arc<Seat>| Arc::ptr_eq(lock(&seat.reservation).budget(), &cq.budget);
        if let Some(seat) = state.seats.iter().filter_map(Weak::upgrade).find(on_cq) {
            return Ok(seat);
        }
        let action = &format!("create a queue pair on a shared receive queue of depth {}", state.depth);
        let seat =
            Arc::new(Seat { reservation: Mutex::new(cq.budget.reserve(state.depth, action)?), srq: self.clone() });
        state.seats.push(Arc::downgrade(&seat));
        Ok(seat)
    }
}

impl Drop for SrqShared {
    fn drop(&mut self) {
        let context = self.pd.context();
        if !self.raw.is_inherited() {
            context.hub().unwatch(self.raw().addr());
            let has_receives = lock(&self.state).ledgers.iter().any(|ledger| ledger.busy() > 0);
            if let Some(xrc) = self.xrc.as_ref().filter(|_| has_receives) {
                xrc.seal_cq();
            }
        }
        // SAFETY: every queue pair holds this, so none is left.
        if context.destroy(&self.raw, |raw| unsafe { sys::ibv_destroy_srq(raw) }) {
            self.attachments.set_ledgers(Vec::new());
        } else {
            // The attachments hold the ledgers.
            std::mem::forget((self.attachments.clone(), self.xrc.take(), self.pd.clone()));
        }
    }
}
