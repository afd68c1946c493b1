//! The part of a shared receive queue that its queue pairs hold.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use crate::completion::{Cause, Cqe, Op};
use crate::datapath::{CqShared, SrqHandle, repost};
use crate::error::{Result, error};
use crate::ledger::{Ledger, Owner, Reservation, SharedReservation, Unclaimed};
use crate::memory::Pd;
use crate::sys;
use crate::util::{lock, tick};

pub(crate) struct SrqShared {
    pub(crate) handle: Arc<SrqHandle>,
    pub(super) datagram: bool,
    pub(super) state: Mutex<State>,
    /// For a queue in an XRC domain: its completion queue, and its entries there.
    pub(super) xrc: Option<(Arc<CqShared>, Reservation)>,
}

#[derive(Default)]
pub(super) struct State {
    /// Growing the queue adds one.
    pub(super) ledgers: Vec<Arc<Ledger>>,
    /// The most that the depth has been, which is the number of slots.
    pub(super) depth: u32,
    /// One for each completion queue that its receives complete on.
    pub(super) reservations: Vec<Weak<Mutex<Reservation>>>,
    /// The empty receive ledger of each queue pair, by its number and a [`tick`]. Such a ledger lives until the last
    /// entry from its queue pair has been handed out, so an entry belongs to the oldest with that number.
    consumers: BTreeMap<(u32, u64), Weak<Ledger>>,
    /// How many consumers there were after those that are gone were last removed.
    consumers_left: usize,
}

/// What a queue pair holds of its shared receive queue. After its end its completion queue does, until it has been
/// empty.
#[derive(Clone)]
pub(crate) struct SrqLink {
    pub(crate) reservation: SharedReservation,
    pub(crate) srq: Arc<SrqShared>,
}

impl SrqShared {
    /// Links a queue pair of `pd` whose receives complete on `cq`.
    pub(crate) fn link(self: &Arc<Self>, pd: &Pd, cq: &CqShared, datagram: bool) -> Result<SrqLink> {
        self.handle.raw.refuse_forked("create a queue pair on a shared receive queue")?;
        if pd.key() != self.handle.pd().key() {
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
        state.reservations.retain(|reservation| reservation.strong_count() > 0);
        let on_cq = |reservation: &SharedReservation| Arc::ptr_eq(lock(reservation).capacity(), &cq.capacity);
        if let Some(reservation) = state.reservations.iter().filter_map(Weak::upgrade).find(on_cq) {
            return Ok(SrqLink { reservation, srq: self.clone() });
        }
        let action = &format!("create a queue pair on a shared receive queue of depth {}", state.depth);
        let reservation = Arc::new(Mutex::new(cq.capacity.reserve(state.depth, action)?));
        state.reservations.push(Arc::downgrade(&reservation));
        Ok(SrqLink { reservation, srq: self.clone() })
    }

    /// Notes a queue pair that is new or has been reset, so that the failure of a receive can be traced to it.
    pub(crate) fn add_consumer(&self, qp_num: u32, ledger: &Arc<Ledger>) {
        let mut state = lock(&self.state);
        if state.consumers.len() > 2 * state.consumers_left {
            state.consumers.retain(|_, ledger| ledger.strong_count() > 0);
            state.consumers_left = state.consumers.len();
        }
        state.consumers.insert((qp_num, tick()), Arc::downgrade(ledger));
    }
}

impl Owner for SrqShared {
    /// A receive that `srq_recovery.rs` had rxe refuse is marked as flushed.
    fn request_failed(&self, _: &Ledger, _: Op, entry: &mut Cqe) -> Option<Arc<Ledger>> {
        let numbered = (entry.qp_num, 0)..=(entry.qp_num, u64::MAX);
        let ledger = lock(&self.state).consumers.range(numbered).find_map(|(_, ledger)| ledger.upgrade())?;
        let is_recovering =
            self.handle.pd().context().quirks().holds_shared_receive && ledger.cause() != Cause::Unknown;
        if is_recovering && entry.status == sys::IBV_WC_REM_INV_REQ_ERR {
            entry.status = sys::IBV_WC_WR_FLUSH_ERR;
        }
        Some(ledger)
    }

    fn repost(&self, receive: &Unclaimed) {
        if self.xrc.is_none() {
            repost(&self.handle, receive);
        }
    }
}

impl Drop for SrqShared {
    /// A queue in an XRC domain that has receives ends only once nobody polls. Its entries may stay behind in the
    /// completion queue, so the queue pairs that end later must not read that either.
    fn drop(&mut self) {
        if let Some((cq, _)) = self.xrc.as_ref().filter(|_| !self.handle.raw.is_inherited())
            && lock(&self.state).ledgers.iter().any(|ledger| ledger.in_flight() > 0)
        {
            cq.seal();
        }
    }
}
