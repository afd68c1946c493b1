//! Writing the receive queue's ring. Its entries are all of one size, and hold only data segments.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::barrier::stores_to_memory;
use super::ids::Ids;
use super::send::{QpLayout, Segment, data_segment};
use crate::request::SgList;
use crate::sys::ibv_sge;

/// Ends a list that is shorter than its entry.
const END: ibv_sge = ibv_sge { addr: 0, length: 0, lkey: 0x100 };

/// The writer of one receive queue. Whoever has it keeps the queue pair alive.
pub(in crate::datapath) struct DirectRq {
    ring: NonNull<u8>,
    stride: usize,
    ids: Ids,
    /// How many entries have been written. The card counts them in 16 bits.
    counter: u16,
    record: *mut u32,
}

impl DirectRq {
    /// For a queue pair that is new or has just been reset.
    pub(in crate::datapath) fn new(layout: &QpLayout, ids: Ids) -> Option<Self> {
        let (ring, stride) = (NonNull::new(layout.rings[1].start)?, layout.rings[1].stride as usize);
        Some(Self { ring, stride, ids, counter: 0, record: layout.records.cast() })
    }

    /// The card reads the record when a message arrives, so there is no register to write.
    ///
    /// # Safety
    /// As for [`DirectSq::write`](super::DirectSq::write).
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post(&mut self, id: u64, list: &SgList) {
        let ((index, id_place), count) = (self.ids.at(self.counter.into()), list.count as usize);
        id_place.store(id, Relaxed);
        self.counter = self.counter.wrapping_add(1);
        let counted = u32::from(self.counter).to_be();
        // SAFETY: the caller's promise. The entry is free, and has room for the list.
        unsafe {
            let entry = self.ring.as_ptr().add(index * self.stride).cast::<Segment>();
            (0..count).for_each(|at| entry.add(at).write(data_segment(*list.sges.add(at))));
            if count * size_of::<Segment>() < self.stride {
                entry.add(count).write(data_segment(END));
            }
            stores_to_memory();
            self.record.write_volatile(counted);
        }
    }
}
