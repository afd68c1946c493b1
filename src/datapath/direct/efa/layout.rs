//! Where the rings of a queue pair are, and what both have in common.

use std::ptr::null_mut;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use crate::datapath::direct::ids::IdsView;
use crate::ledger::ID_STEP;
use crate::sys;

/// The most inline bytes in an entry of 64 bytes. More would need longer entries, which this path does not write.
pub(crate) const MOST_INLINE: u32 = 32;

/// An lkey has 24 bits, and the rest of its word is for flags.
pub(super) const LKEY: u32 = 0xff_ffff;

pub(super) type SendEntry = [u64; 8];
/// One segment of a receive.
pub(super) type RecvEntry = [u64; 2];

/// `struct efadv_wq_attr`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(in crate::datapath) struct RingLayout {
    optional: u64,
    pub(super) start: *mut u8,
    stride: u32,
    pub(super) entries: u32,
    /// Takes the count of the entries that have been written, in 16 bits.
    pub(super) doorbell: *mut u32,
    /// The most entries that one doorbell may announce.
    pub(super) most_at_once: u32,
    _capabilities: u32,
}

/// The send queue's and the receive queue's.
pub(in crate::datapath) struct QpLayout(pub(in crate::datapath) [RingLayout; 2]);

impl QpLayout {
    pub(in crate::datapath) const UNKNOWN: Self = {
        let (start, doorbell) = (null_mut(), null_mut());
        Self([RingLayout { optional: 0, start, stride: 0, entries: 0, doorbell, most_at_once: 0, _capabilities: 0 }; 2])
    };

    /// How many identifiers each queue needs. Gives `None` unless the rings are as this path expects, and hold what
    /// `cap` allows.
    pub(in crate::datapath) fn ids_for(&self, cap: &sys::ibv_qp_cap) -> Option<[u32; 2]> {
        let ([send, recv], depths) = (self.0, [cap.max_send_wr, cap.max_recv_wr]);
        let fits = |ring: RingLayout, stride: usize, needed: u32| {
            ring.stride as usize == stride
                && ring.entries.is_power_of_two()
                && (needed..=1 << 15).contains(&ring.entries)
                && ring.start.addr().is_multiple_of(stride)
                && !(ring.start.is_null() || ring.doorbell.is_null())
        };
        let holds = fits(send, size_of::<SendEntry>(), cap.max_send_wr)
            && fits(recv, size_of::<RecvEntry>(), cap.max_recv_wr.saturating_mul(cap.max_recv_sge.max(1)))
            && send.most_at_once > 0
            && cap.max_inline_data <= MOST_INLINE;
        // A ledger has one slot more than its queue is deep.
        holds.then(|| depths.map(|depth| (depth + 1).next_power_of_two()))
    }
}

/// Notes a request's `wr_id`, and returns the identifier for its entry.
///
/// The `wr_id`s of a queue's slots are in a row, and there are fewer of them than `ids`. So no two requests in flight
/// get the same identifier.
#[inline(always)]
pub(super) fn identify(ids: IdsView<'_>, id: u64) -> u64 {
    let (index, place) = ids.at(id as usize / ID_STEP);
    place.store(id, Relaxed);
    index as u64 | u64::from(ids.generation)
}

/// The `wr_id` for a completion's `identifier`, unless that is of an earlier queue pair with the same number.
#[inline(always)]
pub(super) fn look_up(ids: IdsView<'_>, identifier: u16) -> Option<u64> {
    let (index, place) = ids.at(identifier.into());
    (index as u16 | ids.generation == identifier).then(|| place.load(Relaxed))
}

/// A number that differs from those of the last queue pairs with this `qp_num`.
pub(in crate::datapath) fn next_generation(qp_num: u32) -> u16 {
    static GENERATIONS: [AtomicU16; 256] = [const { AtomicU16::new(0) }; 256];
    GENERATIONS[qp_num as usize % GENERATIONS.len()].fetch_add(1, Relaxed)
}
