//! Reading the completion queue's ring, and arming it.
//!
//! The device fills the ring in order. It writes an entry's phase bit last, sets it on the first lap, and flips it on
//! each. The doorbell tells it how many entries have been taken, and whether to raise an event.

use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::layout::look_up;
use crate::completion::Cqe;
use crate::datapath::direct::ids::IdTable;
use crate::sys;
use crate::sys::barrier::loads_from_memory;
use crate::util::rarely;

/// Where the ring of a completion queue is: `struct efadv_cq_attr`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(in crate::datapath) struct CqLayout {
    optional: u64,
    start: *const Entry,
    stride: u32,
    entries: u32,
    /// Null on a device that has no completion events.
    doorbell: *mut u32,
}

impl CqLayout {
    pub(in crate::datapath) const UNKNOWN: Self =
        Self { optional: 0, start: null_mut(), stride: 0, entries: 0, doorbell: null_mut() };
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Entry {
    identifier: u16,
    status: u8,
    flags: u8,
    qp_num: u16,
    // The rest is for receives.
    len: u16,
    _source: [u16; 2],
    immediate: u32,
    /// The upper half of a WRITE's length.
    len_high: u16,
    _rest: [u16; 7],
}

const _: () = assert!(size_of::<Entry>() == 32);

impl Entry {
    #[inline(always)]
    fn source(&self) -> (u8, u16) {
        (self.flags & SOURCE, self.qp_num)
    }
}

const PHASE: u8 = 0x01;
const SENT: u8 = 0x02;
const RECEIVED: u8 = 0x04;
/// The bits that tell the queue, and one that marks a WRITE which took no receive. The crate never allows those.
const SOURCE: u8 = 0x86;
const IMMEDIATE: u8 = 0x08;
const OPERATION: u8 = 0x70;
const WRITE: u8 = 0x20;

#[cold]
fn status_of(code: u8) -> u32 {
    match code {
        1 => sys::IBV_WC_WR_FLUSH_ERR,
        2..=4 => sys::IBV_WC_LOC_QP_OP_ERR,
        5 => sys::IBV_WC_LOC_PROT_ERR,
        6 => sys::IBV_WC_LOC_LEN_ERR,
        7 => sys::IBV_WC_REM_ACCESS_ERR,
        8 => sys::IBV_WC_REM_ABORT_ERR,
        9 => sys::IBV_WC_REM_INV_RD_REQ_ERR,
        10 => sys::IBV_WC_RNR_RETRY_EXC_ERR,
        11 | 18 => sys::IBV_WC_REM_INV_REQ_ERR,
        12 => sys::IBV_WC_BAD_RESP_ERR,
        13 | 15 => sys::IBV_WC_RESP_TIMEOUT_ERR,
        14 => sys::IBV_WC_REM_OP_ERR,
        _ => sys::IBV_WC_GENERAL_ERR,
    }
}

/// A completion queue whose ring the crate reads. Whoever has it keeps the queue alive.
pub(in crate::datapath) struct Cq {
    ring: CqLayout,
    /// How many entries have been taken. Only the reader changes it.
    taken: AtomicU32,
    /// libibverbs' count of the queue's acknowledged events.
    events: *const AtomicU32,
    /// For the send queues, and for the receive queues. They are the reader's.
    pub(in crate::datapath::direct) tables: UnsafeCell<[IdTable; 2]>,
}

// SAFETY: the `unsafe` methods ask that one thread reads at a time, and any may ring the doorbell.
unsafe impl Send for Cq {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cq {}
// The tables are left whole by a panic, which only a failed allocation can cause.
impl std::panic::RefUnwindSafe for Cq {}

impl Cq {
    /// Gives `None` unless the ring is as this path expects.
    ///
    /// # Safety
    /// `ring` and `events` are those of a new queue that has one ring, and to which nothing has reported yet.
    pub(in crate::datapath) unsafe fn new(ring: CqLayout, events: *const AtomicU32) -> Option<Self> {
        let is_known = ring.stride as usize == size_of::<Entry>() && ring.entries.is_power_of_two();
        (is_known && !ring.start.is_null()).then(|| Self { ring, taken: 0.into(), events, tables: Default::default() })
    }

    /// # Safety
    /// `this` is a `Cq` that no other thread reads, and there is `room` at `entries`.
    pub(in crate::datapath) unsafe extern "C" fn poll<Q, E>(this: *mut Q, room: i32, entries: *mut E) -> i32 {
        // SAFETY: the caller's promise.
        let found =
            unsafe { (*this.cast::<Self>()).read(std::slice::from_raw_parts_mut(entries.cast(), room as usize)) };
        found.map_or_else(|errno| -errno, |count| count as i32)
    }

    /// Takes the entries that are ready, as far as there is room. Returns how many, or an error number if the first is
    /// one that this path cannot have caused.
    ///
    /// # Safety
    /// No other thread reads the queue.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn read(&self, room: &mut [Cqe]) -> Result<usize, i32> {
        let (CqLayout { start, entries, .. }, first) = (self.ring, self.taken.load(Relaxed));
        // SAFETY: the tables are this thread's by the caller's promise. The entry is in the ring, and stays as it is for
        // a lap once it has its phase.
        let ([sends, receives], ready) = unsafe {
            let ready = |taken: u32| {
                let entry = start.add((taken & (entries - 1)) as usize);
                let is_ready = ((&raw const (*entry).flags).read_volatile() & PHASE != 0) == (taken & entries == 0);
                loads_from_memory();
                is_ready.then(|| &*entry)
            };
            (&*self.tables.get(), ready)
        };
        let (mut taken, all, mut room) = (first, room.len(), room.iter_mut());
        while let Some(mut entry) = ready(taken).filter(|_| room.len() > 0) {
            let source = entry.source();
            let table = match source.0 {
                SENT => sends,
                RECEIVED => receives,
                _ if taken == first => return Err(libc::EPROTO),
                _ => break,
            };
            // As the provider does, pass over an entry whose queue pair is gone, even if another has its number.
            let Some((ids, mut id)) =
                table.get(entry.qp_num.into()).and_then(|ids| Some((ids, look_up(ids, entry.identifier)?)))
            else {
                taken = taken.wrapping_add(1);
                continue;
            };
            // One search serves all the entries in a row that are of one work queue.
            for to in &mut room {
                decode(entry, id, to);
                taken = taken.wrapping_add(1);
                let Some(next) = ready(taken).filter(|next| next.source() == source) else { break };
                let Some(next_id) = look_up(ids, next.identifier) else { break };
                (entry, id) = (next, next_id);
            }
        }
        if taken != first {
            self.taken.store(taken, Relaxed);
            self.ring(false);
        }
        Ok(all - room.len())
    }

    /// Tells the device how many entries have been taken. If that is to `arm` the queue, the next entry raises an event.
    #[inline]
    pub(in crate::datapath) fn ring(&self, arm: bool) {
        if self.ring.doorbell.is_null() {
            return;
        }
        // SAFETY: the count and the doorbell live as long as the queue. libibverbs changes the count with one store, and
        // the provider too writes the doorbell with one store and no lock.
        unsafe {
            let command = u32::from(arm) << 31 | ((*self.events).load(Relaxed) % 4) << 29;
            self.ring.doorbell.write_volatile(command | self.taken.load(Relaxed) & 0xffff);
        }
    }
}

/// Fills in what the provider would.
#[inline(always)]
fn decode(entry: &Entry, id: u64, to: &mut Cqe) {
    let is_write = entry.flags & OPERATION == WRITE;
    (to.id, to.status, to.qp_num) = (id, sys::IBV_WC_SUCCESS, entry.qp_num.into());
    if entry.status != 0 {
        rarely();
        (to.status, to.vendor_error) = (status_of(entry.status), entry.status.into());
    }
    if entry.flags & RECEIVED == 0 {
        to.opcode = if is_write { sys::IBV_WC_RDMA_WRITE } else { sys::IBV_WC_SEND };
        return;
    }
    (to.opcode, to.len) = match is_write {
        true => (sys::IBV_WC_RECV_RDMA_WITH_IMM, u32::from(entry.len_high) << 16 | u32::from(entry.len)),
        false => (sys::IBV_WC_RECV, entry.len.into()),
    };
    to.flags = if entry.flags & IMMEDIATE == 0 { 0 } else { sys::IBV_WC_WITH_IMM };
    to.word = entry.immediate.to_be();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datapath::direct::efa::layout::{identify, next_generation};
    use crate::datapath::direct::ids::Ids;

    /// A ring of four entries in ordinary memory, to which queue pair 5 reports. Its `wr_id`s are 100 and up.
    struct Ring {
        /// The entries, the doorbell, and the count of events.
        memory: &'static ([UnsafeCell<Entry>; 4], AtomicU32, AtomicU32),
        written: u32,
        cq: Cq,
    }

    impl Ring {
        fn new(memory: &'static ([UnsafeCell<Entry>; 4], AtomicU32, AtomicU32)) -> Self {
            let (start, doorbell, ids) = (memory.0.as_ptr().cast(), memory.1.as_ptr(), Ids::new(8));
            (0..8).for_each(|at| ids.view().at(at).1.store(100 + at as u64, Relaxed));
            let layout = CqLayout { optional: 0, start, stride: 32, entries: 4, doorbell };
            // SAFETY: the memory is new, and is never freed.
            let mut cq = unsafe { Cq::new(layout, &memory.2) }.unwrap();
            cq.tables.get_mut().iter_mut().for_each(|table| table.insert(5, ids.clone()));
            Self { memory, written: 0, cq }
        }

        /// Adds these entries, each as its flags, queue pair and identifier, and reads the ring.
        fn pass(&mut self, entries: &[(u8, u16, u16)]) -> Result<Vec<u64>, i32> {
            let mut room = [Cqe::default(); 8];
            // SAFETY: there is one thread.
            let count = unsafe {
                for &(flags, qp_num, identifier) in entries {
                    let flags = flags | u8::from(self.written & 4 == 0);
                    *self.memory.0[self.written as usize % 4].get() =
                        Entry { flags, qp_num, identifier, ..Entry::default() };
                    self.written += 1;
                }
                self.cq.read(&mut room)?
            };
            Ok(room[..count].iter().map(|entry| entry.id).collect())
        }
    }

    #[test]
    fn entries_are_read_once_on_every_lap_and_the_doorbell_counts_them_in_16_bits() {
        let mut ring = Ring::new(Box::leak(Box::default()));
        for round in 0..22_000 {
            ring.memory.2.store(round, Relaxed);
            assert_eq!(ring.pass(&[(SENT, 5, 7), (RECEIVED, 5, 0), (SENT, 5, 3)]), Ok(vec![107, 100, 103]));
            assert_eq!(ring.pass(&[]), Ok(vec![]));
            assert_eq!(ring.memory.1.load(Relaxed), (round % 4) << 29 | ring.written & 0xffff);
        }
    }

    #[test]
    fn an_entry_of_a_queue_pair_that_is_gone_is_passed_over() {
        let mut ring = Ring::new(Box::leak(Box::default()));
        assert_eq!(ring.pass(&[(SENT, 6, 0), (RECEIVED, 5, 1), (RECEIVED, 6, 2)]), Ok(vec![101]));
        assert_eq!(ring.memory.1.load(Relaxed), 3);
    }

    #[test]
    fn a_late_entry_is_not_credited_to_the_next_queue_pair_with_its_number() {
        let mut ring = Ring::new(Box::leak(Box::default()));
        let [first, second] = [(); 2].map(|()| Ids::new(8).of_generation(next_generation(5)));
        let [late, own] = [(&first, 0x1040), (&second, 0x2040)].map(|(ids, id)| identify(ids.view(), id) as u16);
        ring.cq.tables.get_mut()[0].insert(5, second);
        assert_eq!(ring.pass(&[(SENT, 5, late), (SENT, 5, own), (SENT, 5, late)]), Ok(vec![0x2040]));
        assert_eq!(ring.memory.1.load(Relaxed), 3);
    }

    #[test]
    fn an_entry_that_this_path_cannot_have_caused_is_an_error_and_names_no_request() {
        for flags in [0, SENT | RECEIVED, RECEIVED | 0x80] {
            let mut ring = Ring::new(Box::leak(Box::default()));
            assert_eq!([ring.pass(&[(SENT, 5, 0), (flags, 5, 1)]), ring.pass(&[])], [Ok(vec![100]), Err(libc::EPROTO)]);
        }
    }
}
