//! Writing the receive queue's ring. Each segment of a receive takes an entry: its address, and then the identifier,
//! the length, the lkey and two marks.

use super::layout::{LKEY, QpLayout, RecvEntry, RingLayout, identify};
use crate::datapath::direct::ids::Ids;
use crate::request::SgList;
use crate::sys::barrier::stores_to_memory;

const FIRST: u64 = 1 << 62;
const LAST: u64 = 1 << 63;

/// The writer of one receive queue. Whoever has it keeps the queue pair alive.
pub(in crate::datapath) struct Rq {
    ring: RingLayout,
    ids: Ids,
    /// How many entries have been written.
    counter: u32,
}

impl Rq {
    pub(in crate::datapath) fn new(layout: &QpLayout, ids: Ids) -> Self {
        Self { ring: layout.0[1], ids, counter: 0 }
    }

    /// # Safety
    /// As for [`Sq::post_all`](super::send::Sq::post_all), and the list has at least one segment.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post(&mut self, id: u64, list: &SgList) {
        let (RingLayout { start, entries, doorbell, .. }, mut counter) = (self.ring, self.counter);
        let (identifier, count) = (identify(self.ids.view(), id), list.count as usize);
        // SAFETY: the caller's promise. The ring has room for the longest list of each free slot of the ledger.
        unsafe {
            for at in 0..count {
                let sge = *list.sges.add(at);
                let marks = if at == 0 { FIRST } else { 0 } | if at + 1 == count { LAST } else { 0 };
                // No message is that long, so nothing is lost by offering less.
                let length = u64::from(sge.length.min(u16::MAX.into()));
                let entry = [sge.addr, marks | u64::from(sge.lkey & LKEY) << 32 | length << 16 | identifier];
                start.cast::<RecvEntry>().add((counter & (entries - 1)) as usize).write(entry);
                counter = counter.wrapping_add(1);
            }
            self.counter = counter;
            stores_to_memory();
            doorbell.write_volatile(counter & 0xffff);
        }
    }
}
