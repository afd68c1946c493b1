//! The queues of the direct path, on either kind of card.

use super::ids::{IdTable, Ids};
use super::{efa, mlx5};
use crate::completion::{Cqe, Extras};
use crate::sys;

/// A work queue's writer on the direct path, if it has one. Its own tag makes asking for either kind one comparison.
#[repr(u8)]
pub(in crate::datapath) enum Direct<M, E> {
    No,
    Mlx5(M),
    Efa(E),
}

pub(in crate::datapath) type DirectSq = Direct<mlx5::Sq, efa::Sq>;
pub(in crate::datapath) type DirectRq = Direct<mlx5::Rq, efa::Rq>;

pub(in crate::datapath) enum Layout {
    Mlx5 { layout: mlx5::QpLayout, owns_register: bool },
    Efa { layout: efa::QpLayout, generation: u16 },
}

/// What the direct path needs of a queue pair.
pub(in crate::datapath) struct Rings {
    layout: Layout,
    /// For the send queue and the receive queue, if it reports to a direct completion queue.
    pub(in crate::datapath) ids: [Option<Ids>; 2],
}

// SAFETY: the layout's pointers are followed only by a queue's one poster.
unsafe impl Send for Rings {}
// SAFETY: as for `Send`.
unsafe impl Sync for Rings {}

impl Rings {
    /// Gives `None` unless the rings are as this path expects, and hold as many of the largest entries as `cap` allows.
    pub(in crate::datapath) fn new(
        layout: Layout,
        kind: u32,
        cap: &sys::ibv_qp_cap,
        is_direct: [bool; 2],
    ) -> Option<Self> {
        let (counts, generation) = match &layout {
            Layout::Mlx5 { layout, .. } => (layout.holds(kind, cap).then(|| layout.rings.map(|ring| ring.entries))?, 0),
            Layout::Efa { layout, generation } => (layout.ids_for(cap)?, *generation),
        };
        let ids = [0, 1].map(|side| is_direct[side].then(|| Ids::new(counts[side]).of_generation(generation)));
        Some(Self { layout, ids })
    }

    /// The writer of a send queue that is new or has just been reset.
    pub(in crate::datapath) fn sq(&self, qp_num: u32) -> DirectSq {
        let [Some(ids), _] = self.ids.clone() else { return Direct::No };
        match &self.layout {
            Layout::Mlx5 { layout, owns_register } => {
                mlx5::Sq::new(layout, ids, qp_num, *owns_register).map_or(Direct::No, Direct::Mlx5)
            }
            Layout::Efa { layout, .. } => Direct::Efa(efa::Sq::new(layout, ids)),
        }
    }

    /// The same for the receive queue.
    pub(in crate::datapath) fn rq(&self) -> DirectRq {
        let [_, Some(ids)] = self.ids.clone() else { return Direct::No };
        match &self.layout {
            Layout::Mlx5 { layout, .. } => mlx5::Rq::new(layout, ids).map_or(Direct::No, Direct::Mlx5),
            Layout::Efa { layout, .. } => Direct::Efa(efa::Rq::new(layout, ids)),
        }
    }
}

/// A completion queue whose ring the crate reads. Whoever has it keeps the queue alive.
pub(in crate::datapath) enum DirectCq {
    Mlx5(mlx5::Cq),
    Efa(efa::Cq),
}

impl DirectCq {
    /// A function with the type of a provider's `poll_cq`, and its first argument. So the poller's fast path need not
    /// know which it calls. One thread may use it at a time.
    pub(in crate::datapath) fn poll_call<Q, E>(&self) -> (unsafe extern "C" fn(*mut Q, i32, *mut E) -> i32, *mut Q) {
        match self {
            Self::Mlx5(cq) => (mlx5::Cq::poll, cq.reader().cast()),
            Self::Efa(cq) => (efa::Cq::poll, std::ptr::from_ref(cq).cast_mut().cast()),
        }
    }

    /// Takes some of the entries that are ready, and returns how many or an error number. On mlx5 it fills `extras`.
    ///
    /// # Safety
    /// No other thread reads the queue.
    pub(in crate::datapath) unsafe fn read(&self, entries: &mut [Cqe], extras: &mut [Extras]) -> Result<usize, i32> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Mlx5(cq) => (*cq.reader()).read(entries, extras),
                Self::Efa(cq) => cq.read(entries),
            }
        }
    }

    /// Notes that the work queue on this `side` of a queue pair `reports` here, or no longer does. No entry may be left
    /// of an earlier queue pair with its number.
    ///
    /// # Safety
    /// No other thread reads the queue.
    pub(in crate::datapath) unsafe fn set_reporting(&self, side: usize, (qp_num, ids): (u32, &Ids), reports: bool) {
        // SAFETY: the caller's promise.
        let tables: &mut [IdTable; 2] = unsafe {
            match self {
                Self::Mlx5(cq) => &mut (*cq.reader()).tables,
                Self::Efa(cq) => &mut *cq.tables.get(),
            }
        };
        if reports { tables[side].insert(qp_num, ids.clone()) } else { tables[side].remove(qp_num, ids) }
    }

    /// Asks for an event at the first entry that has not been taken. The card ignores this unless it has the right
    /// count of the queue's earlier `events`.
    pub(in crate::datapath) fn arm(&self, solicited_only: bool, events: u32) {
        match self {
            Self::Mlx5(cq) => cq.arm(solicited_only, events),
            Self::Efa(cq) => cq.ring(true),
        }
    }
}
