//! Writing the send queue's ring. It is in the device's own memory, and can only be written.
//!
//! An entry has eight words:
//!
//! ```text
//! 0      the identifier, the operation and its flags, the phase, the peer's queue pair, the count of segments or bytes
//! 1      the immediate value, and the number of the address handle
//! 2, 3   the Q_Key, and zeros
//! 4 - 7  two local segments, or 32 inline bytes, or the remote range and one local segment
//! ```

use std::ptr::with_exposed_provenance;

use super::layout::{LKEY, MOST_INLINE, QpLayout, RingLayout, SendEntry, identify};
use crate::datapath::direct::ids::Ids;
use crate::request::{Header, SgList};
use crate::sys::barrier::flush_stores;
use crate::sys::{self, ibv_sge};
use crate::util::{copy_short, rarely};

const READ: u64 = 1 << 16;
const WRITE: u64 = 2 << 16;
const IMMEDIATE: u64 = 1 << 20;
const INLINE: u64 = 1 << 21;
/// Flips on each lap, and is clear on the first.
const PHASE: u64 = 1 << 24;
/// The entry begins with these words, is a whole request, and is signalled.
const ALWAYS: u64 = 1 << 23 | 0b111 << 26;

/// The writer of one send queue. Whoever has it keeps the queue pair alive.
pub(in crate::datapath) struct Sq {
    ring: RingLayout,
    ids: Ids,
    /// How many entries have been written.
    counter: u32,
}

impl Sq {
    pub(in crate::datapath) fn new(layout: &QpLayout, ids: Ids) -> Self {
        Self { ring: layout.0[0], ids, counter: 0 }
    }

    /// Posts requests, each with its `wr_id`.
    ///
    /// # Safety
    /// There is at least one. The ledger has admitted each, with the checks of SRD and within the capacities that the
    /// ring [holds](QpLayout::ids_for). What a request names stays alive until it has completed.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post_all<'a>(
        &mut self,
        all: impl IntoIterator<Item = (u64, Header<'a>, SgList)>,
    ) {
        let (RingLayout { start, entries, doorbell, most_at_once, .. }, ids) = (self.ring, self.ids.view());
        let (mut counter, mut unannounced) = (self.counter, 0);
        // SAFETY: the caller's promise. The ring has as many free entries as the ledger has free slots.
        unsafe {
            let announce = |counter: u32| {
                flush_stores();
                doorbell.write_volatile(counter & 0xffff);
            };
            // The data, and the last doorbell, must not be overtaken by stores that the processor combines.
            flush_stores();
            for (id, header, list) in all {
                if unannounced == most_at_once {
                    rarely();
                    announce(counter);
                    flush_stores();
                    unannounced = 0;
                }
                let mut entry = describe(&header, &list);
                entry[0] |= identify(ids, id) | if counter & entries == 0 { 0 } else { PHASE };
                let to = start.cast::<SendEntry>().add((counter & (entries - 1)) as usize).cast::<u64>();
                // Whole and in rising order, so that the processor sends them as one write.
                (0..entry.len()).for_each(|word| to.add(word).write_volatile(entry[word]));
                (counter, unannounced) = (counter.wrapping_add(1), unannounced + 1);
            }
            self.counter = counter;
            announce(counter);
        }
    }
}

#[inline(always)]
fn segment(length: u32, key: u32, addr: u64) -> [u64; 2] {
    [u64::from(key) << 32 | u64::from(length), addr]
}

/// A request's entry, but for its identifier and its phase.
///
/// # Safety
/// The list's segments are readable, and so are their bytes if it is inline. It has at least one.
#[inline(always)]
unsafe fn describe(header: &Header, list: &SgList) -> SendEntry {
    let Header { opcode, flags, word, remote, route, .. } = *header;
    let (mut operation, immediate) = match opcode {
        sys::IBV_WR_SEND => (0, 0),
        sys::IBV_WR_SEND_WITH_IMM => (IMMEDIATE, u32::from_be(word)),
        sys::IBV_WR_RDMA_READ => (READ, 0),
        sys::IBV_WR_RDMA_WRITE => (WRITE, 0),
        _ => (WRITE | IMMEDIATE, u32::from_be(word)),
    };
    let local = |sge: &ibv_sge| segment(sge.length, sge.lkey & LKEY, sge.addr);
    // SAFETY: the caller's promise.
    let (count, [[a, b], [c, d]]) = unsafe {
        let (first, sges) = (&*list.sges, std::slice::from_raw_parts(list.sges, list.count as usize));
        if operation & (READ | WRITE) != 0 {
            (1, [segment(first.length, remote.rkey, remote.addr), local(first)])
        } else if flags & sys::IBV_SEND_INLINE == 0 {
            (list.count, [local(first), sges.get(1).map_or([0; 2], local)])
        } else {
            let (mut bytes, mut len) = ([0; MOST_INLINE as usize], 0);
            for sge in sges {
                let from = std::slice::from_raw_parts(with_exposed_provenance(sge.addr as usize), sge.length as usize);
                copy_short(bytes.get_unchecked_mut(len..len + from.len()), from);
                len += from.len();
            }
            operation |= INLINE;
            (len as u32, std::mem::transmute::<[u8; 32], [[u64; 2]; 2]>(bytes))
        }
    };
    let control = ALWAYS | operation | u64::from(route.qp_num) << 32 | u64::from(count) << 48;
    [control, u64::from(route.ah_number) << 32 | u64::from(immediate), route.qkey.into(), 0, a, b, c, d]
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::completion::Op;
    use crate::ledger::ID_STEP;

    /// The model sees only the last of several doorbells, so it cannot show this.
    #[test]
    fn no_doorbell_announces_more_entries_than_the_device_takes_at_once() {
        let (mut ring, doorbell, mut layout) = ([SendEntry::default(); 8], Cell::new(0), QpLayout::UNKNOWN);
        let send = &mut layout.0[0];
        (send.start, send.entries, send.doorbell, send.most_at_once) =
            (ring.as_mut_ptr().cast(), 8, doorbell.as_ptr(), 3);
        let (mut queue, mut seen) = (Sq::new(&layout, Ids::new(16)), Vec::new());
        let requests = (0..8).map(|slot| {
            seen.push(doorbell.get());
            (
                (slot * ID_STEP) as u64,
                Header::new(Op::Send, sys::IBV_WR_SEND, None),
                SgList { count: 1, ..SgList::EMPTY },
            )
        });
        // SAFETY: the ring has room for the requests, which name nothing.
        unsafe { queue.post_all(requests) };
        assert_eq!((seen, doorbell.get()), (vec![0, 0, 0, 0, 3, 3, 3, 6], 8));
        assert_eq!(ring.map(|entry| entry[0] as u16), [0, 1, 2, 3, 4, 5, 6, 7]);
    }
}
