//! Writing the receive queue's ring. Its entries are all of one size, and hold only data segments.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::send::{QpLayout, Segment, data_segment};
use crate::datapath::direct::ids::Ids;
use crate::request::SgList;
use crate::sys::barrier::stores_to_memory;
use crate::sys::ibv_sge;

/// Ends a list that is shorter than its entry: a segment with no bytes, and an lkey that no region has.
const END: Segment = [u64::to_be(0x100), 0];

/// The writer of one receive queue. Whoever has it keeps the queue pair alive.
pub(in crate::datapath) struct Rq {
    ring: NonNull<u8>,
    stride: usize,
    ids: Ids,
    /// How many entries have been written. The card counts them in 16 bits.
    counter: usize,
    record: *mut u32,
}

impl Rq {
    /// For a queue pair that is new or has just been reset.
    pub(in crate::datapath) fn new(layout: &QpLayout, ids: Ids) -> Option<Self> {
        let (ring, stride) = (NonNull::new(layout.rings[1].start)?, layout.rings[1].stride as usize);
        Some(Self { ring, stride, ids, counter: 0, record: layout.records.cast() })
    }

    /// # Safety
    /// As for [`Writer::write`](super::send::Writer::write).
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post(&mut self, id: u64, list: &SgList) {
        // SAFETY: the caller's promise.
        unsafe { self.post_all([(id, list.sges, list.count as usize)]) }
    }

    /// Posts receives, each with its `wr_id` and so many segments. The card reads the record when a message arrives, so
    /// there is no register to write.
    ///
    /// # Safety
    /// As for [`post`](Self::post), for each.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post_all(&mut self, all: impl IntoIterator<Item = (u64, *const ibv_sge, usize)>) {
        let &mut Self { ring, stride, mut counter, record, .. } = self;
        let ids = self.ids.view();
        // SAFETY: the caller's promise. Each entry is free, and has room for its list.
        unsafe {
            for (id, sges, count) in all {
                let (index, id_place) = ids.at(counter);
                id_place.store(id, Relaxed);
                counter = counter.wrapping_add(1);
                let entry = ring.as_ptr().add(index * stride).cast::<Segment>();
                (0..count).for_each(|at| entry.add(at).write(data_segment(sges.add(at))));
                if count * size_of::<Segment>() < stride {
                    entry.add(count).write(END);
                }
            }
            self.counter = counter;
            stores_to_memory();
            record.write_volatile(u32::from(counter as u16).to_be());
        }
    }
}
